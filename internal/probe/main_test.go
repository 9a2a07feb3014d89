package probe_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/probe"
	"monitord/internal/profile/probefeed"
	"monitord/internal/realjob"
	"monitord/internal/servertest"
)

const waitTimeout = 2 * time.Minute

var (
	monitord string
	python   = realjob.FindPython()
)

func TestMain(m *testing.M) { servertest.Main(m, &monitord) }

// newExecCommand returns `monitord exec --dir directory -- arguments`.
func newExecCommand(tb testing.TB, directory string, arguments ...string) *exec.Cmd {
	tb.Helper()
	command := exec.CommandContext(tb.Context(), monitord, append([]string{"exec", "--dir", directory, "--"}, arguments...)...)
	command.Env = append(os.Environ(), "OMP_NUM_THREADS=1", "GLOO_SOCKET_IFNAME=lo", "HF_HUB_OFFLINE=1")
	return command
}

type commandResult struct {
	stdout, stderr string
	exitCode       int
}

func runCommand(tb testing.TB, command *exec.Cmd) commandResult {
	tb.Helper()
	var stdout, stderr strings.Builder
	command.Stdout, command.Stderr = &stdout, &stderr
	err := command.Run()
	if _, hasExited := errors.AsType[*exec.ExitError](err); !hasExited {
		require.NoError(tb, err)
	}
	return commandResult{stdout.String(), stderr.String(), command.ProcessState.ExitCode()}
}

func mustSucceed(tb testing.TB, command *exec.Cmd) commandResult {
	tb.Helper()
	result := runCommand(tb, command)
	require.Zero(tb, result.exitCode, result.stderr)
	return result
}

func writeFile(t *testing.T, path, content string) {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o750))
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
}

// readRecords returns the complete records of one kind, of all ranks of the job in directory.
func readRecords(t *testing.T, directory, kind string) (records []*probefeed.Record) {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join(directory, probe.Subdirectory, "*.jsonl"))
	require.NoError(t, err)
	for _, path := range paths {
		content, err := os.ReadFile(path)
		require.NoError(t, err)
		for line := range bytes.Lines(content) {
			if record, err := probefeed.ParseRecord(line); err == nil && record.Kind == kind {
				records = append(records, record)
			}
		}
	}
	return records
}

func waitUntil(t *testing.T, description string, isDone func() bool) {
	t.Helper()
	require.Eventually(t, isDone, waitTimeout, 50*time.Millisecond, description)
}

type jobReport struct {
	Steps   int
	Outcome string
	Alerts  []alert.Alert
}

// analyzeJob returns the only job in directory, without its notices.
func analyzeJob(t *testing.T, directory string) jobReport {
	t.Helper()
	var report struct {
		Jobs     []jobReport
		Problems []any
	}
	output := mustSucceed(t, exec.CommandContext(t.Context(), monitord, "analyze", "--json", directory)).stdout
	require.NoError(t, json.Unmarshal([]byte(output), &report))
	require.Empty(t, report.Problems)
	require.Len(t, report.Jobs, 1)
	job := report.Jobs[0]
	job.Alerts = slices.DeleteFunc(job.Alerts, func(a alert.Alert) bool { return a.Severity == alert.Info })
	return job
}

// daemon is a running monitord. Its Write method receives the alerts that it prints.
type daemon struct {
	mutex  sync.Mutex
	output []byte
}

func startDaemon(t *testing.T, arguments ...string) *daemon {
	t.Helper()
	d := new(daemon)
	arguments = append(arguments, "--json", "--state-dir", t.TempDir(), "--listen", "127.0.0.1:0")
	command := exec.Command(monitord, arguments...)
	command.Stdout, command.Stderr = d, t.Output()
	require.NoError(t, command.Start())
	t.Cleanup(func() {
		require.NoError(t, command.Process.Signal(os.Interrupt))
		require.NoError(t, command.Wait())
	})
	return d
}

func (d *daemon) Write(data []byte) (int, error) {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	d.output = append(d.output, data...)
	return len(data), nil
}

// listChanges returns a job's printed alert changes above info.
func (d *daemon) listChanges(job string) (changes []alert.Alert) {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	for line := range bytes.Lines(d.output) {
		var change alert.Alert
		if json.Unmarshal(line, &change) == nil && change.Job == job && change.Severity != alert.Info {
			changes = append(changes, change)
		}
	}
	return changes
}

// waitForAlert returns the first firing alert of a job and kind.
func (d *daemon) waitForAlert(t *testing.T, job string, kind alert.Kind) (found alert.Alert) {
	t.Helper()
	waitUntil(t, "an alert of kind "+string(kind), func() bool {
		changes := d.listChanges(job)
		index := slices.IndexFunc(changes, func(a alert.Alert) bool { return a.Kind == kind && a.State == alert.Firing })
		if index >= 0 {
			found = changes[index]
		}
		return index >= 0
	})
	require.False(t, found.Historic)
	return found
}
