package engine_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/model"
)

const (
	eccCrashPage = "critical crash [1]"
	timeoutPage  = "critical hang []"
)

// formatStepLine returns a step line, with a timestamp unless at is zero.
func formatStepLine(step int, at time.Time) string {
	line := fmt.Sprintf("step: %d  loss: 2.3\n", step)
	if at.IsZero() {
		return line
	}
	return at.Local().Format("2006-01-02 15:04:05,000 ") + line
}

// logSteps appends the steps from 1 to stepCount to path, one a second.
func (h *liveHarness) logSteps(path string, stepCount int, hasTimestamps bool) {
	for step := 1; step <= stepCount; step++ {
		var at time.Time
		if hasTimestamps {
			at = time.Now()
		}
		h.appendFile(path, formatStepLine(step, at))
		h.advanceClock(time.Second)
	}
}

// formatWorkerFailure returns torchrun's report of the exit of rank.
func formatWorkerFailure(rank, exitCode int, at time.Time) string {
	return fmt.Sprintf(`E%s 99 torch/distributed/elastic/multiprocessing/api.py:986] failed (exitcode: %d) local_rank: %d (pid: 7)
%sRoot Cause (first observed failure):
[0]:
  time      : %s
  host      : node-a
  rank      : %[3]d (local_rank: %[3]d)
  exitcode  : %[2]d (pid: 7)
`, at.Local().Format("0102 15:04:05.000000"), exitCode, rank, childFailedLine, at.Local().Format("2006-01-02_15:04:05"))
}

func formatECCFailure(at time.Time) string {
	return "[rank1]: Traceback (most recent call last):\n[rank1]:   File \"main.py\", line 9, in <module>\n" +
		"[rank1]: RuntimeError: CUDA error: uncorrectable ECC error encountered\n" + formatWorkerFailure(1, 1, at)
}

func TestLive_FailureInLogWithoutStepsIsOneCrash(t *testing.T) {
	for _, c := range []struct{ stepLog, errorLog string }{
		{"", "llama.log"}, {"train.out", "train.err"}, {"out.log", "err.log"}, {"test-123456.out", "test-123456.err"},
	} {
		t.Run(c.errorLog, func(t *testing.T) {
			runLive(t, func(h *liveHarness) {
				h.startDaemon()
				h.appendFile(c.errorLog, "loading\n")
				if c.stepLog != "" {
					h.logSteps(c.stepLog, 10, true)
				}
				h.appendFile(c.errorLog, formatECCFailure(time.Now()))
				h.advanceClock(time.Minute)
				assert.Equal(h.t, []string{eccCrashPage}, h.listPages())
				assert.Len(h.t, h.getStatus().Attempts, 1)
			})
		})
	}
}

func TestLive_TimeoutBeforeFirstStepIsHang(t *testing.T) {
	for _, c := range []struct{ name, path, laterOutput string }{
		{"torchrun", "llama.log", formatWorkerFailure(0, -6, time.Date(2000, 1, 1, 0, 2, 0, 0, time.UTC))},
		{"srun", "llama.log", "srun: error: node-a: task 0: Aborted\n"},
		{"trainer's log", "train.log", ""},
		{"scheduler's log", "slurm-101.out", ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			runLive(t, func(h *liveHarness) {
				h.startDaemon()
				h.appendFile(c.path, formatTimeout(time.Now()))
				h.advanceClock(time.Minute)
				h.stopDaemon()
				h.startDaemon()
				h.appendFile(c.path, c.laterOutput)
				h.advanceClock(time.Minute)
				assert.Equal(h.t, []string{timeoutPage}, h.listPages())
			})
		})
	}
}

func TestLive_FatalTimeoutDuringDowntimePages(t *testing.T) {
	runLive(t, func(h *liveHarness) {
		h.startDaemon()
		h.logSteps("train.log", 10, true)
		h.stopDaemon()
		h.advanceClock(10 * time.Minute)
		h.appendFile("train.log", formatTimeout(time.Now())+formatWorkerFailure(0, -6, time.Now()))
		h.advanceClock(10 * time.Minute)
		h.startDaemon()
		h.advanceClock(5 * time.Second)
		assert.Equal(h.t, []string{timeoutPage}, h.listPages())
	})
}

func TestLive_StepsFlushedAfterAnotherNodeFailedAreNoAttempt(t *testing.T) {
	const lostConnection = "[rank0]: Traceback (most recent call last):\n[rank0]:   File \"main.py\", line 9, in <module>\n" +
		"[rank0]: RuntimeError: Connection closed by peer [10.0.0.1]:22700\n"
	for _, hasTimestamps := range []bool{true, false} {
		runLive(t, func(h *liveHarness) {
			h.startDaemon()
			h.logSteps("slurm-101.out", 10, hasTimestamps)
			bufferedLine := formatStepLine(11, time.Now())
			if !hasTimestamps {
				bufferedLine = lostConnection + formatStepLine(11, time.Time{})
			}
			h.advanceClock(2 * time.Second)
			h.appendFile("slurm-101.out", formatECCFailure(time.Now()))
			h.advanceClock(time.Second)
			h.appendFile("slurm-101.out", bufferedLine+"srun: error: node-b: task 1: Exited with exit code 1\n")
			h.advanceClock(time.Minute)
			assert.Equal(h.t, []string{eccCrashPage}, h.listPages(), hasTimestamps)
			assert.Len(h.t, h.getStatus().Attempts, 1, hasTimestamps)
		})
	}
}

func TestLive_QuickRestartInNewLogIsAnAttempt(t *testing.T) {
	for _, hasTimestamps := range []bool{true, false} {
		runLive(t, func(h *liveHarness) {
			h.startDaemon()
			h.logSteps("train1.log", 8, hasTimestamps)
			h.appendFile("train1.log", formatECCFailure(time.Now()))
			h.advanceClock(4 * time.Second)
			h.logSteps("train2.log", 8, hasTimestamps)
			h.appendFile("train2.log", formatTimeout(time.Now()))
			h.advanceClock(5 * time.Second)
			assert.Equal(h.t, []string{eccCrashPage, timeoutPage}, h.listPages(), hasTimestamps)
			status := h.getStatus()
			assert.Len(h.t, status.Attempts, 2)
			for _, a := range status.Alerts {
				if a.Kind == alert.Crash {
					assert.InDelta(h.t, 4, a.Evidence.Numbers["downtime_s"], 1.5)
				}
			}
		})
	}
}

func TestLive_TimeoutOfCrashedAttemptInBacklogIsNoHang(t *testing.T) {
	runLive(t, func(h *liveHarness) {
		formatSteps := func(start time.Time) string {
			var text strings.Builder
			for step := 1; step <= 10; step++ {
				text.WriteString(formatStepLine(step, start.Add(time.Duration(step)*time.Second)))
			}
			return text.String()
		}
		failedAt, restartedAt := time.Now().Add(-12*time.Minute), time.Now().Add(-time.Minute)
		firstAttempt := formatSteps(failedAt.Add(-10 * time.Second))
		timedOutAt := failedAt.Add(10 * time.Minute)
		h.appendFile("node0.log", firstAttempt+formatTimeout(timedOutAt)+formatWorkerFailure(0, -6, timedOutAt)+formatSteps(restartedAt))
		h.appendFile("node1.log", firstAttempt+formatECCFailure(failedAt)+formatSteps(restartedAt))
		h.startDaemon()
		h.advanceClock(20 * time.Second)
		status := h.getStatus()
		require.NotEmpty(h.t, status.Alerts)
		assert.Equal(h.t, model.OutcomeFailed, status.Attempts[0].Outcome)
		for _, a := range status.Alerts {
			assert.Equal(h.t, a.Kind == alert.Crash, a.Severity != alert.Info, a.Kind)
		}
	})
}
