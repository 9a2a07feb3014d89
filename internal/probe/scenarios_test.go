package probe_test

import (
	"encoding/json"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/probe"
	"monitord/internal/servertest"
)

// scenarioResult holds the exit statuses of a scenario's ranks, and their standard error.
type scenarioResult struct {
	Name     string
	Statuses []int
	Stderr   string
}

// runScenarios runs the named jobs of scenarios.py concurrently, each in root/NAME.
func runScenarios(t *testing.T, root string, names ...string) map[string]scenarioResult {
	t.Helper()
	command := newExecCommand(t, t.TempDir(), append([]string{python, "python/tests/scenarios.py", root}, names...)...)
	decoder := json.NewDecoder(strings.NewReader(mustSucceed(t, command).stdout))
	results := make(map[string]scenarioResult)
	for {
		var result scenarioResult
		if err := decoder.Decode(&result); err != nil {
			require.ErrorIs(t, err, io.EOF)
			break
		}
		results[result.Name] = result
	}
	require.Len(t, results, len(names))
	return results
}

func TestProbe_NeverHarmsTheJob(t *testing.T) {
	t.Parallel()
	const anyCount = -1
	expectations := map[string]struct {
		warning   string
		stepCount int
	}{
		"full_disk":                {"cannot write to .*: File too large", anyCount},
		"unwritable_directory":     {"cannot write to .*: Not a directory", 0},
		"blocked_directory":        {"the output directory is too slow", 0},
		"killed_writer":            {"the writer process has exited", anyCount},
		"internal_error":           {"disabled after an internal error", 10},
		"deleted_directory":        {"", anyCount},
		"signal_handler_exception": {"", 20},
		"own_profiler":             {"", anyCount},
		"evaluation_in_window":     {"", 40},
		"inference_in_window":      {"", 40},
		"fork_in_window":           {"", 40},
		"windows_disabled":         {"", anyCount},
		"loader_workers":           {"", 10},
		"no_training":              {"", 0},
		"several_optimizers":       {"", 10},
		"no_optimizer":             {"", 10},
		"store_subclass":           {"", 20},
		"suspended":                {"", 20},
		"bounded_output":           {"", 0},
		"window_budget":            {"", 0},
	}
	root := t.TempDir()
	results := runScenarios(t, root, slices.Sorted(maps.Keys(expectations))...)
	for name, expected := range expectations {
		t.Run(name, func(t *testing.T) {
			result := results[name]
			require.Equal(t, []int{0}, result.Statuses, result.Stderr)
			if expected.warning == "" {
				assert.Empty(t, result.Stderr)
			} else {
				assert.Regexp(t, "^monitord probe: "+expected.warning+".*\n$", result.Stderr)
			}
			if expected.stepCount != anyCount {
				assert.Len(t, readRecords(t, filepath.Join(root, name), "step"), expected.stepCount)
			}
		})
	}
	assert.NoDirExists(t, filepath.Join(root, "no_training"))
	assert.NotEmpty(t, readRecords(t, filepath.Join(root, "deleted_directory"), "step"))
	assert.Equal(t, "disabled", readRecords(t, filepath.Join(root, "windows_disabled"), "window")[0].Refusal)
	assert.Equal(t, "interrupted", readRecords(t, filepath.Join(root, "evaluation_in_window"), "window")[0].Refusal)
	for _, stall := range readRecords(t, filepath.Join(root, "suspended"), "stall") {
		assert.False(t, stall.HoldsGIL, "faulthandler must not dump the stacks of a process that was only stopped")
	}
}

func TestProbe_NamesOnlyTheSlowRank(t *testing.T) {
	t.Parallel()
	root := t.TempDir()
	runScenarios(t, root, "slow_device", "slow_host", "reentrant_checkpoint")
	// These two run on a simulated accelerator, which has no profiler windows.
	for name, bound := range map[string]alert.Bound{"slow_device": alert.DeviceBound, "slow_host": alert.UnknownBound} {
		t.Run(name, func(t *testing.T) {
			job := analyzeJob(t, filepath.Join(root, name))
			require.Len(t, job.Alerts, 1)
			assert.Equal(t, []int{1}, job.Alerts[0].Ranks)
			assert.Equal(t, bound, job.Alerts[0].Bound)
			assert.Equal(t, "simulated", job.Alerts[0].Evidence.Processes[0].DeviceUUID)
		})
	}
	t.Run("reentrant_checkpoint", func(t *testing.T) {
		job := analyzeJob(t, filepath.Join(root, "reentrant_checkpoint"))
		require.Len(t, job.Alerts, 1)
		assert.Equal(t, []int{1}, job.Alerts[0].Ranks)
	})
}

func TestProbe_ReportsFaultsLive(t *testing.T) {
	t.Parallel()
	root := t.TempDir()
	daemon := startDaemon(t, "run", root, "--hang-after", "6s")
	pauses := []string{"checkpoint", "evaluation", "after_training"}
	results := runScenarios(t, root, append(pauses,
		"hang", "hang_alone", "hang_with_gil", "exception", "killed", "loader_stall", "gc_stall",
		"stuck_kernel")...)

	for name, expected := range map[string]struct {
		rank               int
		function, sentence string
	}{
		"hang":          {1, "read_shard", `1 rank in read_shard \(scenarios.py:\d+\), 2 in all_reduce\.`},
		"hang_alone":    {0, "read_shard", `1 rank in read_shard \(scenarios.py:\d+\)\.`},
		"hang_with_gil": {2, "decode_sample", `holds the GIL`},
	} {
		t.Run(name, func(t *testing.T) {
			assert.Equal(t, make([]int, len(results[name].Statuses)), results[name].Statuses, results[name].Stderr)
			hang := daemon.waitForAlert(t, name, alert.Hang)
			assert.Equal(t, []int{expected.rank}, hang.Ranks)
			assert.Regexp(t, expected.sentence, hang.Summary)
			require.NotEmpty(t, hang.Evidence.Stacks)
			assert.Equal(t, hang.Ranks, hang.Evidence.Stacks[0].Ranks)
			assert.Equal(t, expected.function, hang.Evidence.Stacks[0].Frames[0].Function)
			assert.Len(t, hang.Evidence.Stacks, min(len(results[name].Statuses), 2))
		})
	}
	for name, expected := range map[string]alert.Alert{
		"exception": {Ranks: []int{1}, Cause: "exception"},
		"killed":    {Ranks: []int{2}, Cause: "signal"},
	} {
		t.Run(name, func(t *testing.T) {
			crash := daemon.waitForAlert(t, name, alert.Crash)
			assert.Equal(t, expected.Ranks, crash.Ranks)
			assert.Equal(t, expected.Cause, crash.Cause)
			assert.Equal(t, "failed", analyzeJob(t, filepath.Join(root, name)).Outcome)
		})
	}
	// This one runs on a simulated accelerator.
	t.Run("stuck_kernel", func(t *testing.T) {
		hang := daemon.waitForAlert(t, "stuck_kernel", alert.Hang)
		assert.Equal(t, []int{1}, hang.Ranks)
		assert.Equal(t, alert.DeviceBound, hang.Bound)
	})
	t.Run("no message text", func(t *testing.T) {
		grep := runCommand(t, exec.CommandContext(t.Context(), "grep", "-r", "secret text", root))
		assert.Equal(t, commandResult{exitCode: 1}, grep)
	})
	for name, cause := range map[string]string{"loader_stall": "dataloader", "gc_stall": "gc"} {
		t.Run(name, func(t *testing.T) {
			job := analyzeJob(t, filepath.Join(root, name))
			require.Len(t, job.Alerts, 1)
			assert.Equal(t, alert.Stall, job.Alerts[0].Kind)
			assert.Equal(t, cause, job.Alerts[0].Cause)
		})
	}
	for _, name := range pauses {
		t.Run(name, func(t *testing.T) {
			assert.NotEmpty(t, readRecords(t, filepath.Join(root, name), "stall"))
			assert.False(t, slices.ContainsFunc(daemon.listChanges(name), func(a alert.Alert) bool { return a.Kind == alert.Hang }))
			assert.Equal(t, "finished", analyzeJob(t, filepath.Join(root, name)).Outcome)
		})
	}
}

func TestProbe_WindowCompletesTheAlertThroughAHub(t *testing.T) {
	t.Parallel()
	root := t.TempDir()
	address, err := servertest.FreeAddr()
	require.NoError(t, err)
	hub := startDaemon(t, "hub", "--nats-listen", address)
	startDaemon(t, "run", root, "--hub", "nats://"+address)
	runScenarios(t, root, "slow_operator")

	first := hub.waitForAlert(t, "slow_operator", alert.SlowRank)
	assert.Equal(t, []int{1}, first.Ranks)
	waitUntil(t, "the operator in the same alert", func() bool {
		return slices.ContainsFunc(hub.listChanges("slow_operator"), func(a alert.Alert) bool {
			return a.ID == first.ID && a.Cause == "scenario::attention" && a.Bound == alert.HostBound
		})
	})
	job := analyzeJob(t, filepath.Join(root, "slow_operator"))
	require.Len(t, job.Alerts, 1)
	assert.Equal(t, "scenario::attention", job.Alerts[0].Cause)
	assert.Positive(t, job.Alerts[0].Evidence.Processes[0].PID)
}

func TestProfile_RecordsTheSameStepsOnAllRanks(t *testing.T) {
	t.Parallel()
	root := t.TempDir()
	directory := filepath.Join(root, "until_profiled")
	job := newExecCommand(t, t.TempDir(), python, "python/tests/scenarios.py", root, "until_profiled")
	require.NoError(t, job.Start())
	waitUntil(t, "steps on both ranks", func() bool { return len(readRecords(t, directory, "step")) > 20 })

	output := mustSucceed(t, exec.CommandContext(t.Context(), monitord, "profile", directory, "--wait", waitTimeout.String())).stdout
	require.NoError(t, os.WriteFile(filepath.Join(root, "stop"), nil, 0o600))
	require.NoError(t, job.Wait())
	paths := strings.Split(strings.TrimSpace(output), "\n")[1:]
	require.Len(t, paths, 2)
	for _, path := range paths {
		assert.FileExists(t, path)
		assert.Equal(t, filepath.Join(directory, probe.Subdirectory), filepath.Dir(path))
	}
	_, firstSuffix, _ := strings.Cut(filepath.Base(paths[0]), ".step")
	assert.True(t, strings.HasSuffix(paths[1], ".step"+firstSuffix), output)
}
