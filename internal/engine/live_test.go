package engine_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/model"
	"monitord/internal/sim"
)

const (
	slowRankPage = "critical slow_rank [2]"
	hangPage     = "critical hang [2]"
	week         = 7 * 24 * time.Hour
)

var hangOfRank2 = sim.Fault{Kind: sim.Hang, Ranks: []int{2}, From: 12}

func newSlowJob() sim.Job { return newLiveJob(60, throttleFault(2, 20), keepRunning(50)) }

func TestLive_UnreadableFileDoesNotBlockOtherRanks(t *testing.T) {
	t.Run("rank", func(t *testing.T) {
		runLive(t, func(h *liveHarness) {
			writes := recordProfile(newSlowJob())
			h.makeUnreadable(writes, func(path string) bool { return isRankFile(path, 1) })
			h.startDaemon()
			h.playAllWrites(writes)
			assert.ElementsMatch(h.t, []string{slowRankPage, "warning blind [1]"}, h.listPages())
			excluded := h.getStatus().Excluded
			require.Len(h.t, excluded, 1)
			assert.Contains(h.t, excluded[0].Message, "permission denied")
		})
	})
	t.Run("log", func(t *testing.T) {
		runLive(t, func(h *liveHarness) {
			writes := mergeWrites(recordProfile(newSlowJob()), recordLog(newSlowJob(), "worker_0.log", 0))
			h.makeUnreadable(writes, func(path string) bool { return path == "worker_0.log" })
			h.startDaemon()
			h.playAllWrites(writes)
			assert.Equal(h.t, []string{slowRankPage}, h.listPages())
		})
	})
}

// formatDump returns a Flight Recorder dump of a job in which all ranks but rank 2 wait in a collective.
func formatDump(rank int, issuedAt time.Time) string {
	const entry = `{"pg_id": 0, "process_group": ["0", "default_pg"], "collective_seq_id": %d, "profiling_name": "nccl:all_reduce",
		"time_created_ns": %d, "state": %q, "timeout_ms": 600000}`
	entries := fmt.Sprintf(entry, 9, issuedAt.UnixNano(), "completed")
	if rank != 2 {
		entries += "," + fmt.Sprintf(entry, 10, issuedAt.UnixNano(), "scheduled")
	}
	return `{"pg_config": {"0": {"desc": "default_pg", "ranks": "[0, 1, 2, 3]"}}, "entries": [` + entries + `]}`
}

func (h *liveHarness) writeDumps(issuedAt time.Time) {
	for rank := range 4 {
		h.appendFile(fmt.Sprintf("nccl_trace_rank_%d.json", rank), formatDump(rank, issuedAt))
	}
}

func TestLive_DumpsBesideLogInAnotherTimeZone(t *testing.T) {
	for _, zoneOffset := range []time.Duration{-8 * time.Hour, 0, time.Hour, 330 * time.Minute, 8 * time.Hour} {
		for _, isDaemonRunning := range []bool{true, false} {
			t.Run(fmt.Sprint(zoneOffset, isDaemonRunning), func(t *testing.T) {
				runLive(t, func(h *liveHarness) {
					if isDaemonRunning {
						h.startDaemon()
					}
					h.playAllWrites(recordLog(newLiveJob(30, hangOfRank2), "train.log", zoneOffset))
					stoppedAt := time.Now()
					h.advanceClock(2 * time.Minute)
					h.writeDumps(stoppedAt)
					if !isDaemonRunning {
						h.startDaemon()
					}
					h.advanceClock(20 * time.Second)
					assert.Equal(h.t, []string{hangPage}, h.listPages())
				})
			})
		}
	}
}

func TestLive_DumpsOfEarlierAttemptDoNotPage(t *testing.T) {
	for _, age := range []time.Duration{time.Hour, 200 * time.Minute, week} {
		runLive(t, func(h *liveHarness) {
			h.writeDumps(time.Now().Add(-10 * time.Minute))
			h.advanceClock(age - 10*time.Minute - 20*time.Second)
			writes := recordLog(newLiveJob(60, keepRunning(40)), "train.log", 0)
			h.playWrites(writes, 0, 20*time.Second)
			h.startDaemon()
			h.playWrites(writes, 20*time.Second, getEndTime(writes))
			assert.Empty(h.t, h.listPages(), age)
		})
	}
}

func TestLive_UnrelatedLogDoesNotEndJob(t *testing.T) {
	for _, name := range []string{"eval.log", "eval_rank0.log", "train_eval.log", "sidecar.log"} {
		runLive(t, func(h *liveHarness) {
			h.startDaemon()
			h.playAllWrites(recordProfile(newLiveJob(30, hangOfRank2)))
			h.appendFile(name, childFailedLine)
			h.advanceClock(2 * time.Minute)
			assert.Equal(h.t, []string{hangPage}, h.listPages(), name)
			assert.Equal(h.t, model.OutcomeRunning, h.getStatus().Outcome)
		})
	}
}

// recordOverlap returns the writes of an attempt that runs until overlap after the start of job, which is
// delayed for that purpose.
func recordOverlap(job sim.Job, overlap time.Duration) (writes []fileWrite, delay time.Duration) {
	earlier := job
	earlier.Faults = []sim.Fault{keepRunning(10)}
	writes = recordProfile(earlier)
	delay = writes[len(writes)-1].offset - overlap
	job.Attempt, job.Start = 1, job.Start.Add(delay)
	return mergeWrites(writes, delayWrites(recordProfile(job), delay)), delay
}

func delayWrites(writes []fileWrite, delay time.Duration) []fileWrite {
	for i := range writes {
		writes[i].offset += delay
	}
	return writes
}

func TestLive_OverlappingAttempts(t *testing.T) {
	runLive(t, func(h *liveHarness) {
		h.startDaemon()
		writes, _ := recordOverlap(newSlowJob(), 12*time.Second)
		h.playAllWrites(writes)
		assert.Equal(h.t, []string{slowRankPage}, h.listPages())
		status := h.getStatus()
		assert.Len(h.t, status.Attempts, 2)
		assert.Empty(h.t, status.Excluded)
	})
}

func TestLive_GrowingFilesWithOldModificationTimes(t *testing.T) {
	for _, clockOffset := range []time.Duration{0, -20 * time.Minute} {
		runLive(t, func(h *liveHarness) {
			h.mtimeOffset = -20 * time.Minute
			job := newSlowJob()
			job.Start = job.Start.Add(clockOffset)
			writes := recordProfile(job)
			h.playWrites(writes, 0, 20*time.Second)
			h.startDaemon()
			h.playWrites(writes, 20*time.Second, getEndTime(writes))
			assert.Equal(h.t, []string{slowRankPage}, h.listPages(), clockOffset)
		})
	}
}

func TestLive_HangDuringDowntimePages(t *testing.T) {
	runLive(t, func(h *liveHarness) {
		writes := recordProfile(newLiveJob(30, hangOfRank2))
		h.startDaemon()
		h.playWrites(writes, 0, 20*time.Second)
		h.stopDaemon()
		h.playWrites(writes, 20*time.Second, 21*time.Minute)
		h.startDaemon()
		h.advanceClock(10 * time.Minute)
		assert.Equal(h.t, []string{hangPage}, h.listPages())
		assert.Equal(h.t, alert.Firing, h.getStatus().Alerts[0].State)
	})
}

func TestLive_CancelledHangDoesNotPage(t *testing.T) {
	for name, c := range map[string]struct {
		stepLog, schedulerLog string
		zoneOffset            time.Duration
	}{
		"scheduler log only":       {schedulerLog: "slurm-101.out"},
		"one log, 8 h ahead":       {"slurm-101.out", "slurm-101.out", 8 * time.Hour},
		"separate logs, 8 h ahead": {"train.log", "slurm-101.out", 8 * time.Hour},
	} {
		for _, isDaemonRunning := range []bool{true, false} {
			t.Run(fmt.Sprint(name, " ", isDaemonRunning), func(t *testing.T) {
				runLive(t, func(h *liveHarness) {
					job := newLiveJob(30, hangOfRank2)
					writes := recordProfile(job)
					if c.stepLog != "" {
						writes = mergeWrites(writes, recordLog(job, c.stepLog, c.zoneOffset))
					}
					if isDaemonRunning {
						h.startDaemon()
					}
					h.playWrites(writes, 0, getEndTime(writes)+20*time.Second)
					h.appendFile(c.schedulerLog, formatCancellation(time.Now()))
					if !isDaemonRunning {
						h.startDaemon()
					}
					h.advanceClock(3 * time.Minute)
					assert.Empty(h.t, h.listPages())
					status := h.getStatus()
					assert.Equal(h.t, model.OutcomeCancelled, status.Outcome)
					assert.Equal(h.t, "101", status.SchedulerID)
				})
			})
		}
	}
}

func TestLive_CheckpointWithoutMarkersDoesNotPage(t *testing.T) {
	for _, reduction := range []sim.Reduction{sim.AfterBackward, sim.Overlapped, sim.Sharded} {
		runLive(t, func(h *liveHarness) {
			job := newLiveJob(30, sim.Fault{Kind: sim.Hang, Ranks: []int{0}, From: 12, AtStepStart: true})
			job.Reduction, job.Recording.NoMarkers = reduction, true
			h.startDaemon()
			h.playAllWrites(recordProfile(job))
			h.advanceClock(150 * time.Second)
			assert.Empty(h.t, h.listPages(), reduction)
		})
	}
}

func TestLive_FirstStartPagesOnlyCurrentIncidents(t *testing.T) {
	// playRest starts the daemon before the last 10 s of writes.
	playRest := func(h *liveHarness, writes []fileWrite) {
		end := getEndTime(writes)
		h.playWrites(writes, 0, end-10*time.Second)
		h.startDaemon()
		h.playWrites(writes, end-10*time.Second, end+5*time.Second)
	}
	for _, logName := range []string{"train.log", "train_old.log"} {
		t.Run("old timeout in "+logName, func(t *testing.T) {
			runLive(t, func(h *liveHarness) {
				h.playAllWrites(recordLog(newLiveJob(30, hangOfRank2), logName, 0))
				h.appendFile(logName, formatTimeout(time.Now()))
				h.advanceClock(48 * time.Hour)
				playRest(h, recordLog(newLiveJob(60, keepRunning(40)), "train.log", 0))
				assert.Empty(h.t, h.listPages())
				status := h.getStatus()
				assert.Equal(h.t, model.OutcomeRunning, status.Outcome)
				assert.Len(h.t, status.Attempts, 2)
			})
		})
	}
	t.Run("recovered rank", func(t *testing.T) {
		runLive(t, func(h *liveHarness) {
			fault := throttleFault(2, 10)
			fault.Until = 20
			playRest(h, recordProfile(newLiveJob(60, fault, keepRunning(50))))
			assert.Empty(h.t, h.listPages())
			require.Len(h.t, h.changes, 2)
			assert.True(h.t, h.changes[0].Historic)
		})
	})
	t.Run("rank that is still slow", func(t *testing.T) {
		runLive(t, func(h *liveHarness) {
			playRest(h, recordProfile(newSlowJob()))
			assert.Equal(h.t, []string{slowRankPage}, h.listPages())
			assert.Len(h.t, h.changes, 1)
		})
	})
}

func TestLive_CopyOfOldRunDoesNotPage(t *testing.T) {
	for _, isDaemonRunning := range []bool{true, false} {
		runLive(t, func(h *liveHarness) {
			job := newLiveJob(60, throttleFault(2, 10), sim.Fault{Kind: sim.Hang, Ranks: []int{2}, From: 30})
			job.Start = job.Start.Add(-week)
			if isDaemonRunning {
				h.startDaemon()
				h.advanceClock(5 * time.Second)
			}
			h.copyWrites(recordProfile(job))
			h.appendFile("train.log", "step: 1  loss: 2.0\nstep: 2  loss: 1.9\nstep: 3  loss: nan\n")
			if !isDaemonRunning {
				h.startDaemon()
			}
			h.advanceClock(4 * time.Minute)
			assert.Empty(h.t, h.listPages(), isDaemonRunning)
			assert.True(h.t, slices.ContainsFunc(h.changes, func(a alert.Alert) bool { return a.Kind == alert.Hang }))
		})
	}
}

func TestLive_NodesThatFlushApartAreNotSilent(t *testing.T) {
	for _, interval := range []time.Duration{time.Minute, 85 * time.Second} {
		runLive(t, func(h *liveHarness) {
			writes := recordProfile(newLiveJob(200, keepRunning(190)))
			for i := range writes {
				var phase time.Duration
				if isRankFile(writes[i].path, 2, 3) {
					phase = 30 * time.Second
				}
				writes[i].offset = (writes[i].offset - phase + interval).Truncate(interval) + phase
			}
			h.startDaemon()
			h.playAllWrites(mergeWrites(writes))
			assert.Empty(h.t, h.changes, interval)
		})
	}
}

func TestLive_LogThatEndsWithoutMessageRaisesNothing(t *testing.T) {
	runLive(t, func(h *liveHarness) {
		h.startDaemon()
		for step := range 40 {
			h.appendFile("train.log", fmt.Sprintf("step: %d  loss: 2.3  step_time: 1000ms\n", step+1))
			h.advanceClock(time.Second)
		}
		assert.Equal(h.t, model.OutcomeRunning, h.getStatus().Outcome)
		h.advanceClock(2 * time.Minute)
		assert.Empty(h.t, h.changes)
		assert.Equal(h.t, model.OutcomeUnknown, h.getStatus().Outcome)
	})
}

func TestLive_QuotedTimeoutStartsNoJob(t *testing.T) {
	runLive(t, func(h *liveHarness) {
		h.startDaemon()
		h.appendFile("grep.out", "train.log:812:"+formatTimeout(time.Now()))
		h.advanceClock(time.Minute)
		assert.Empty(h.t, h.changes)
		assert.Empty(h.t, h.engine.Jobs())
	})
}
