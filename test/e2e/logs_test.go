package e2e

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
)

// logJob is the part of a job's report that its logs determine.
type logJob struct {
	Outcome  string
	Attempts int
	Training struct{ Steps int }
	Alerts   []alert.Alert
}

func (j *logJob) String() string {
	var alerts []string
	for _, a := range excludeInfo(j.Alerts) {
		alerts = append(alerts, fmt.Sprintf("; %s %s %s %v at %d", a.Severity, a.Kind, a.Cause, a.Ranks, a.FirstStep))
	}
	slices.Sort(alerts)
	return fmt.Sprintf("%s, attempt %d, %d steps%s", j.Outcome, j.Attempts, j.Training.Steps, strings.Join(alerts, ""))
}

// extractLogSamples returns a directory with one job for each entry of TestAnalyze_LogSamples.
func extractLogSamples(t *testing.T) string {
	t.Helper()
	directory := t.TempDir()
	output, err := exec.CommandContext(t.Context(), "tar", "-xzf", "testdata/logs.tar.gz", "-C", directory).CombinedOutput()
	require.NoError(t, err, string(output))
	return directory
}

func TestAnalyze_LogSamples(t *testing.T) {
	const oom = "; warning crash out_of_memory [2] at 20"
	directory := extractLogSamples(t)
	for name, expected := range map[string]string{
		"crash-oom":              "failed, attempt 1, 20 steps" + oom,
		"crash-restarts":         "unknown, attempt 3, 60 steps" + oom + oom,
		"crash-restarts-log-dir": "unknown, attempt 3, 60 steps" + oom + oom,
		"crash-ecc":              "failed, attempt 1, 12 steps; critical crash hardware [1] at 12",
		"crash-nan-abort":        "failed, attempt 1, 12 steps; warning crash exception [3] at 12; warning loss nan [] at 13",

		"timeout-before-first-step": "failed, attempt 1, 0 steps; critical hang collective timeout [] at -1",

		"hf-trainer":          "finished, attempt 1, 60 steps; critical loss nan [] at 51; warning step_regression step time [] at 21",
		"hf-trainer-log-only": "unknown, attempt 1, 12 steps; critical loss nan [] at 100",
		"lightning":           "finished, attempt 1, 40 steps; critical loss nan [] at 35; warning step_regression step time [] at 15",

		"mindformers-pynative":    "unknown, attempt 1, 40 steps; critical loss nan [] at 31",
		"megatron-seconds":        "unknown, attempt 1, 30 steps",
		"titan-placeholder-loss":  "unknown, attempt 1, 80 steps",
		"titan-infinite-norm":     "unknown, attempt 1, 40 steps; warning loss nan [] at 25",
		"whole-second-timestamps": "unknown, attempt 1, 60 steps",
	} {
		jobs := decode[struct{ Jobs []*logJob }](t, mustSucceed(t, "analyze", "--json", filepath.Join(directory, name))).Jobs
		require.Len(t, jobs, 1, name)
		assert.Equal(t, expected, jobs[0].String(), name)
	}
}

func TestAnalyze_CrashFailsAndQuotesNoLogText(t *testing.T) {
	p := execute(t, "analyze", "--json", "--fail-on", "warning", filepath.Join(extractLogSamples(t), "crash-oom"))
	assert.NotZero(t, p.waitForExit())
	assert.NotContains(t, p.stdout.String(), "Tried to allocate")
	failure := decode[struct{ Jobs []logJob }](t, p.stdout.String()).Jobs[0].Alerts[0].Evidence.Failure
	assert.Equal(t, []any{"torch.OutOfMemoryError", 1, "train.log", int64(30)},
		[]any{failure.Exception, failure.ExitCode, filepath.Base(failure.Path), failure.Line})
}
