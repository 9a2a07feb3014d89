package ingest

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/profile"
)

// buildTimedLines returns the step lines first to last, one a second from start.
func buildTimedLines(first, last int, start time.Time) string {
	var text strings.Builder
	for step := first; step <= last; step++ {
		timestamp := start.Add(time.Duration(step-first) * time.Second).Local()
		fmt.Fprintf(&text, "[%s] step: %d loss: 2.5\n", timestamp.Format("2006-01-02 15:04:05.000"), step)
	}
	return text.String()
}

func buildUntimedLines(first, last int) string {
	text, _ := buildStepLines(first, last)
	return text
}

// describeLogOrder returns "job=file" for each run of logged steps from one file, sorted by job and then by delivery.
func (r *received) describeLogOrder() string {
	var entries []string
	for _, m := range r.messages {
		if len(m.Logged) > 0 {
			entries = append(entries, m.Source.Job+"="+filepath.Base(m.Source.Unit))
		}
	}
	slices.SortStableFunc(entries, func(a, b string) int {
		jobA, _, _ := strings.Cut(a, "=")
		jobB, _, _ := strings.Cut(b, "=")
		return strings.Compare(jobA, jobB)
	})
	return strings.Join(slices.Compact(entries), " ")
}

func TestAllocations_ExistingLogs(t *testing.T) {
	start := time.Date(1999, 12, 31, 0, 0, 0, 0, time.UTC)
	later := start.Add(time.Hour)
	const cancelled = "slurmstepd: error: *** JOB 99 ON node1 CANCELLED AT 1999-12-31T00:10:00 DUE TO TIME LIMIT ***\n"
	for name, c := range map[string]struct {
		files    map[string]string
		expected string
	}{
		"timestamps follow each other": {
			map[string]string{"slurm-99.out": buildTimedLines(1, 20, start), "slurm-100.out": buildTimedLines(1, 20, later)},
			"run=slurm-99.out run=slurm-100.out",
		},
		"the higher id ran first": {
			map[string]string{"slurm-1.out": buildTimedLines(1, 20, later), "slurm-2.out": buildTimedLines(1, 20, start)},
			"run=slurm-2.out run=slurm-1.out",
		},
		"timestamps overlap": {
			map[string]string{
				"slurm-1.out": buildTimedLines(1, 20, start), "slurm-2.out": buildTimedLines(1, 20, start.Add(5*time.Second)),
				"slurm-3.out": buildTimedLines(1, 20, later),
			},
			"run=slurm-3.out run/slurm-1=slurm-1.out run/slurm-2=slurm-2.out",
		},
		"resumed from a checkpoint, in several batches": {
			map[string]string{"slurm-1.out": buildUntimedLines(1, 120_000), "slurm-2.out": buildUntimedLines(119_001, 119_500)},
			"run=slurm-1.out run=slurm-2.out",
		},
		"restarted after a time limit": {
			map[string]string{"slurm-99.out": buildUntimedLines(1, 20) + cancelled, "slurm-100.out": buildUntimedLines(1, 20)},
			"run=slurm-99.out run=slurm-100.out",
		},
		"no evidence of an order": {
			map[string]string{"slurm-1.out": buildUntimedLines(1, 20), "slurm-2.out": buildUntimedLines(1, 20)},
			"run/slurm-1=slurm-1.out run/slurm-2=slurm-2.out",
		},
		"different job names": {
			map[string]string{"bert-123456.out": buildTimedLines(1, 20, start), "gpt-123457.out": buildTimedLines(1, 20, later)},
			"run/bert-123456=bert-123456.out run/gpt-123457=gpt-123457.out",
		},
		"beside another program's log": {
			map[string]string{"train-123456.out": buildTimedLines(1, 20, start), "eval-123457.out": "accuracy 0.7\n"},
			"run=train-123456.out",
		},
		"torchrun attempts": {
			map[string]string{
				"none_abcd1234/attempt_9/0/stdout.log": buildUntimedLines(1, 40_000), "none_abcd1234/attempt_10/0/stderr.log": buildUntimedLines(1, 9),
			},
			"run=stdout.log run=stderr.log",
		},
		"concurrent torchrun jobs in one log directory": {
			map[string]string{
				"a_abcd1234/attempt_0/0/stdout.log": buildTimedLines(1, 20, start), "b_abcd1234/attempt_0/0/stdout.log": buildTimedLines(1, 20, start),
			},
			"run/a=stdout.log run/b=stdout.log",
		},
		"logs without ids, by first step": {
			map[string]string{"a.log": buildUntimedLines(21, 40), "b.log": buildUntimedLines(1, 20)},
			"run=b.log run=a.log",
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				dir := t.TempDir()
				for name, text := range c.files {
					appendFile(t, dir+"/run/"+name, text)
				}
				assert.Equal(t, c.expected, runAnalyze(t, realFormatOptions(t, dir)).describeLogOrder())
				assert.Equal(t, c.expected, startHarness(t, realFormatOptions(t, dir)).advanceClock(time.Minute).describeLogOrder())
			})
		})
	}
}

func TestAllocations_LiveLogs(t *testing.T) {
	for _, isTimed := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			dir := t.TempDir()
			h := startHarness(t, realFormatOptions(t, dir))
			time.Sleep(writePhase)
			steps := map[string]int{}
			writeSteps := func(ids ...string) {
				for range 10 {
					for _, id := range ids {
						steps[id]++
						line := buildUntimedLines(steps[id], steps[id])
						if isTimed {
							line = buildTimedLines(steps[id], steps[id], time.Now())
						}
						appendFile(t, dir+"/run/slurm-"+id+".out", line)
					}
					h.advanceClock(time.Second)
				}
			}
			writeSteps("1")
			writeSteps("1", "2")
			h.restart()
			writeSteps("2")
			h.advanceClock(time.Minute)
			writeSteps("3")
			assert.Equal(t, "run=slurm-1.out run=slurm-3.out run/slurm-2=slurm-2.out", h.advanceClock(time.Second).describeLogOrder())

			require.NoError(t, os.RemoveAll(dir+"/run"))
			h.advanceClock(time.Hour)
			assert.Empty(t, h.live.allocations.groups)
			assert.Empty(t, h.store)
		})
	}
}

func TestParseLocation_SchedulerID(t *testing.T) {
	for path, expected := range map[string]string{
		"slurm-4815162.out": "4815162", "slurm-101_3.err.gz": "101_3", "slurm-101-node3.out": "101", "slurm-7/train.log": "7",
		"llama-70b-4815162.out": "4815162", "4815162.out": "4815162", "4815162_0_log.err": "4815162", "train.o4815": "4815",
		"nccl-inspector-102/alpha-pid7.log": "102",

		"gpt3/train.log": "", "run-4815162/train.log": "", "train-20270109.out": "", "train_20270109_121347.out": "",
		"seed-123456.out": "", "ckpt_20000.out": "", "4815162_abcd1234/attempt_0/0/stdout.log": "",
	} {
		assert.Equal(t, expected, parseLocation("/w", "/w/"+path, "").schedulerID, path)
	}
}

func TestAnalyze_SourceHasLaunchPathAndSchedulerID(t *testing.T) {
	dir := t.TempDir()
	appendFile(t, dir+"/slurm-7/none_abcd1234/attempt_2/5/stdout.log", buildUntimedLines(1, 2))
	source := runAnalyze(t, realFormatOptions(t, dir)).messages[0].Source
	assert.Equal(t, profile.LaunchPath{Agent: dir + "/slurm-7/none_abcd1234", Attempt: 2, LocalRank: 5}, source.Launch)
	assert.Equal(t, "7", source.SchedulerID)
	assert.Equal(t, "slurm-7", source.Job)
}

func TestLive_LaterLightningVersionIsSeparateJob(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		for range 2 {
			for _, version := range []string{"0", "1"} {
				appendFile(t, dir+"/run/lightning_logs/version_"+version+"/v"+version+".lines", "1\n")
				h.advanceClock(2 * pollDelay)
			}
			h.restart()
		}
		assert.Equal(t, "run=v0.lines run/lightning_logs/version_1=v1.lines", h.advanceClock(pollDelay).describeLogOrder())
	})
}

func TestAnalyze_KubernetesPodLogs(t *testing.T) {
	dir := t.TempDir() + "/pods"
	for _, pod := range []string{"ml_llama-70b-master-0_0a1b", "ml_llama-70b-worker-0_2c3d"} {
		appendFile(t, dir+"/"+pod+"/pytorch/0.log", "2027-01-09T12:00:00.123456789Z stdout F step: 1 loss: 2.5\n")
	}
	o := realFormatOptions(t, dir)
	o.Settings.PathPatterns = []string{`/pods/(?P<job>[^/]+?)-(?:master|launcher|worker)-\d+_[^/]+/`}
	assert.Equal(t, "ml_llama-70b=0.log", runAnalyze(t, o).describeLogOrder())
}
