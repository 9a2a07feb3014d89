// Package e2e tests the built binary, on real files and with a real InfluxDB.
package e2e

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/profile"
	"monitord/internal/servertest"
)

// testTimeout bounds every wait. It is reached only when a test fails.
const testTimeout = 4 * time.Minute

var binary string

func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == natsCommand {
		serveNATS(os.Args[2])
		return
	}
	if len(os.Args) == 3 && os.Args[1] == getCommand {
		printResponse(os.Args[2])
		return
	}
	// The tests mostly wait for timeouts, so more can run concurrently than there are cores.
	if err := flag.Set("test.parallel", strconv.Itoa(2*runtime.GOMAXPROCS(0)+1)); err != nil {
		panic(err)
	}
	servertest.Main(m, &binary)
}

// output is a process's stdout or stderr so far.
type output struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.Write(p)
}

func (o *output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.String()
}

// process is a monitord that the test started.
type process struct {
	t              *testing.T
	cmd            *exec.Cmd
	stdout, stderr output
	exited         chan struct{}
}

// start runs the binary with a temporary home directory. Leading NAME=value arguments are added to its
// environment.
func start(t *testing.T, args ...string) *process {
	t.Helper()
	return prepare(t, args...).launch()
}

func prepare(t *testing.T, args ...string) *process {
	t.Helper()
	home := t.TempDir()
	env := []string{"PATH=" + os.Getenv("PATH"), "HOME=" + home, "XDG_STATE_HOME=" + home, "TMPDIR=" + home}
	for len(args) > 0 && strings.Contains(args[0], "=") {
		env, args = append(env, args[0]), args[1:]
	}
	p := &process{t: t, cmd: exec.Command(binary, args...), exited: make(chan struct{})}
	p.cmd.Env, p.cmd.Dir, p.cmd.Stdout, p.cmd.Stderr = env, home, &p.stdout, &p.stderr
	return p
}

func (p *process) launch() *process {
	p.t.Helper()
	require.NoError(p.t, p.cmd.Start())
	go func() {
		defer close(p.exited)
		_ = p.cmd.Wait()
	}()
	p.t.Cleanup(p.kill)
	return p
}

// execute runs a command until it exits.
func execute(t *testing.T, args ...string) *process {
	t.Helper()
	p := start(t, args...)
	p.waitForExit()
	return p
}

// mustSucceed runs a command that must exit with 0, and returns its stdout.
func mustSucceed(t *testing.T, args ...string) string {
	t.Helper()
	p := execute(t, args...)
	require.Zero(t, p.waitForExit(), "%s%s", &p.stdout, &p.stderr)
	return p.stdout.String()
}

// startDaemon starts `run` or `hub` on a free port, with alerts as JSON lines.
func startDaemon(t *testing.T, args ...string) *process {
	t.Helper()
	p := start(t, append(args, "--listen", "127.0.0.1:0", "--json")...)
	p.getURL()
	return p
}

func (p *process) waitForExit() int {
	p.t.Helper()
	select {
	case <-p.exited:
	case <-time.After(testTimeout):
		p.t.Fatalf("still running:\n%s", &p.stderr)
	}
	return p.cmd.ProcessState.ExitCode()
}

func (p *process) signal(signal os.Signal) {
	p.t.Helper()
	require.NoError(p.t, p.cmd.Process.Signal(signal), "%s", &p.stderr)
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill()
	<-p.exited
}

// stop sends SIGTERM, and requires exit status 0.
func (p *process) stop() {
	p.t.Helper()
	p.signal(syscall.SIGTERM)
	require.Zero(p.t, p.waitForExit(), "%s", &p.stderr)
}

// waitUntil polls done. The test fails if the process exits first.
func (p *process) waitUntil(description string, done func() bool) {
	p.t.Helper()
	defer func(startTime time.Time) {
		if elapsed := time.Since(startTime); elapsed > 5*time.Second {
			p.t.Logf("waited %s for %s", elapsed.Round(time.Second), description)
		}
	}(time.Now())
	deadline := time.After(testTimeout)
	for pause := 5 * time.Millisecond; !done(); pause = min(2*pause, 200*time.Millisecond) {
		select {
		case <-p.exited:
			p.t.Fatalf("exited before %s:\n%s%s", description, &p.stdout, &p.stderr)
		case <-deadline:
			p.t.Fatalf("timed out waiting for %s:\n%s%s", description, &p.stdout, &p.stderr)
		case <-time.After(pause):
		}
	}
}

// waitForLog waits for a log line, and returns the pattern's last group.
func (p *process) waitForLog(pattern string) string {
	p.t.Helper()
	expression := regexp.MustCompile(pattern)
	var found []string
	p.waitUntil("the log line "+pattern, func() bool {
		found = expression.FindStringSubmatch(p.stderr.String())
		return found != nil
	})
	return found[len(found)-1]
}

func (p *process) getURL() string {
	p.t.Helper()
	return p.waitForLog(`serving .*?(http://[0-9.:]+)`)
}

func (p *process) get(path string) (int, string) {
	p.t.Helper()
	response, err := http.Get(p.getURL() + path)
	require.NoError(p.t, err, "%s", &p.stderr)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(p.t, err)
	return response.StatusCode, string(body)
}

// document is the part of the report that the tests compare.
type document struct {
	Jobs     []job
	Problems []profile.InputError
}

type job struct {
	Job          string
	Ranks, Steps int
	Alerts       []alert.Alert
}

// clearHistoric clears the one field that depends on whether the daemon read an incident before it ended.
func clearHistoric(j job) job {
	for i := range j.Alerts {
		j.Alerts[i].Historic = false
	}
	return j
}

func decode[T any](t *testing.T, text string) (value T) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(text), &value), text)
	return value
}

func analyze(t *testing.T, args ...string) document {
	t.Helper()
	return decode[document](t, mustSucceed(t, append([]string{"analyze", "--json"}, args...)...))
}

func (p *process) getReport() document {
	p.t.Helper()
	code, body := p.get("/api/v1/report")
	require.Equal(p.t, http.StatusOK, code, body)
	return decode[document](p.t, body)
}

// waitForSteps waits until the daemon's only job has that many steps, and returns the job.
func (p *process) waitForSteps(steps int) (seen job) {
	p.t.Helper()
	p.waitUntil(fmt.Sprint(steps, " steps"), func() bool {
		if jobs := p.getReport().Jobs; len(jobs) > 0 {
			seen = jobs[0]
		}
		return seen.Steps >= steps
	})
	return seen
}

// getPrintedAlerts returns the alerts on stdout so far.
func (p *process) getPrintedAlerts() (alerts []alert.Alert) {
	p.t.Helper()
	for line := range strings.Lines(p.stdout.String()) {
		if strings.HasSuffix(line, "\n") {
			alerts = append(alerts, decode[alert.Alert](p.t, line))
		}
	}
	return alerts
}

// waitForAlert waits for the first printed firing alert of kind, other than info alerts.
func (p *process) waitForAlert(kind alert.Kind) (found alert.Alert) {
	p.t.Helper()
	p.waitUntil(fmt.Sprint("a ", kind, " alert"), func() bool {
		for _, found = range excludeInfo(p.getPrintedAlerts()) {
			if found.Kind == kind && found.State == alert.Firing {
				return true
			}
		}
		return false
	})
	return found
}

// excludeInfo returns the warning and critical alerts.
func excludeInfo(alerts []alert.Alert) (kept []alert.Alert) {
	for _, a := range alerts {
		if a.Severity != alert.Info {
			kept = append(kept, a)
		}
	}
	return kept
}

func writeFile(t *testing.T, path, text string) string {
	t.Helper()
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func writeConfig(t *testing.T, text string) string {
	t.Helper()
	return writeFile(t, filepath.Join(t.TempDir(), "monitord.toml"), text)
}
