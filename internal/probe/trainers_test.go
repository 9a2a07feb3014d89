package probe_test

import (
	"encoding/json"
	"flag"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/profile/probefeed"
)

var device = flag.String("device", "cpu", "the device of the overhead benchmark: cpu or cuda")

func TestProbe_NamesTheSlowRankOfAnUnmodifiedTrainer(t *testing.T) {
	t.Parallel()
	for _, trainer := range []string{"trainer", "lightning"} {
		t.Run(trainer, func(t *testing.T) {
			directory := t.TempDir()
			mustSucceed(t, newExecCommand(t, directory, "torchrun", "--standalone", "--local-addr", "127.0.0.1",
				"--nproc-per-node", "2", "python/tests/trainers.py", trainer, directory))
			steps := readRecords(t, directory, "step")
			assert.Len(t, steps, 2*30)
			for _, phase := range []string{"checkpoint", "evaluation", "dataloader"} {
				assert.True(t, slices.ContainsFunc(steps, func(r *probefeed.Record) bool { return r.Phases[phase].Host > 0 }), phase)
			}
			job := analyzeJob(t, directory)
			assert.Equal(t, "finished", job.Outcome)
			require.Len(t, job.Alerts, 1)
			assert.Equal(t, alert.SlowRank, job.Alerts[0].Kind)
			assert.Equal(t, []int{1}, job.Alerts[0].Ranks)
			assert.Equal(t, alert.HostBound, job.Alerts[0].Bound)
		})
	}
}

func TestProbe_LeavesLossesAndCompiledGraphsUnchanged(t *testing.T) {
	t.Parallel()
	arguments := []string{"python/tests/losses.py", "cpu", "eager", "compile-model", "compile-step"}
	directory := t.TempDir()
	probed := newExecCommand(t, directory, append([]string{python}, arguments...)...)
	plain := exec.CommandContext(t.Context(), python, arguments...)
	plain.Env = probed.Env
	expected, actual := mustSucceed(t, plain), mustSucceed(t, probed)
	assert.Equal(t, 3, strings.Count(expected.stdout, "losses"))
	assert.Equal(t, expected.stdout, actual.stdout)
	assert.Equal(t, strings.Count(expected.stderr, "\n"), strings.Count(actual.stderr, "\n"), actual.stderr)
	assert.Len(t, readRecords(t, directory, "step"), 3*30)
}

// BenchmarkOverhead reports the CPU time per step that the probe adds to the training process, and that of its writer.
func BenchmarkOverhead(b *testing.B) {
	for name, loop := range map[string][]string{"back-to-back": {"5000", "0"}, "100ms": {"100", "0.1"}} {
		b.Run(name, func(b *testing.B) {
			arguments := append([]string{python, "python/tests/overhead.py", *device}, loop...)
			var jobTime, writerTime float64
			for b.Loop() {
				var times map[string]float64
				output := mustSucceed(b, newExecCommand(b, b.TempDir(), arguments...)).stdout
				require.NoError(b, json.Unmarshal([]byte(output), &times))
				jobTime, writerTime = jobTime+times["job_us"], writerTime+times["writer_us"]
			}
			b.ReportMetric(jobTime/float64(b.N), "job-us/step")
			b.ReportMetric(writerTime/float64(b.N), "writer-us/step")
		})
	}
}
