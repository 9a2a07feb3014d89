package engine_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/setting"
	"monitord/internal/sim"
)

var hangOfRank5 = sim.Fault{Kind: sim.Hang, Ranks: []int{5}, From: 20}

func TestHang_ReportsRankWithNoOutstandingLaunch(t *testing.T) {
	h := newHarness(t)
	h.playSteps(recordJob("j", job(hangOfRank5)))
	h.advanceClock(80 * time.Second)
	assert.Empty(t, h.alerts(), "an idle writer may not have flushed yet")

	h.advanceClock(20 * time.Second)
	hang := h.requireSingleAlert(alert.Hang)
	assert.Equal(t, []int{5}, hang.Ranks)
	assert.Equal(t, []string{"node000"}, hang.Hosts)
	assert.Equal(t, alert.Critical, hang.Severity)
	assert.EqualValues(t, 20, hang.FirstStep)

	h.advanceClock(time.Hour)
	assert.Len(t, h.changesOfKind(alert.Hang), 1, "the alert must fire only once")
}

func TestHang_HangAfterOverridesTimeout(t *testing.T) {
	h := newHarness(t)
	h.settings.HangAfter = setting.For(5 * time.Second)
	h.engine.Configure(h.settings)
	h.playSteps(recordJob("j", job(hangOfRank5)))
	h.advanceClock(6 * time.Second)
	h.requireSingleAlert(alert.Hang)
}

func TestHang_TimeoutScalesWithStepTime(t *testing.T) {
	slow := job(hangOfRank5)
	slow.StepTime = 30 * time.Second
	h := newHarness(t)
	h.playSteps(recordJob("j", slow))
	h.advanceClock(3 * time.Minute)
	assert.Empty(t, h.alerts())
	h.advanceClock(4 * time.Minute)
	h.requireSingleAlert(alert.Hang)
}

func TestHang_ResolvesOnProgress(t *testing.T) {
	h := newHarness(t)
	h.playSteps(recordJob("j", job(hangOfRank5)))
	h.advanceClock(2 * time.Minute)
	h.playSteps(recordJob("j", job())[20:30])
	hang := h.requireSingleAlert(alert.Hang)
	assert.Equal(t, alert.Resolved, hang.State)
	assert.Contains(t, hang.Reason, "progress")
}

func TestHang_NotRaisedAfterCleanExit(t *testing.T) {
	h := newHarness(t)
	h.playSteps(recordJob("j", job(throttleFault(3, 20))))
	slow := h.requireSingleAlert(alert.SlowRank)
	assert.Equal(t, alert.Resolved, slow.State)
	assert.Contains(t, slow.Reason, "finished")

	h.advanceClock(time.Hour)
	assert.Len(t, h.changes, 2)
	assert.Equal(t, []string{"j"}, h.evicted)
	h.restart()
	assert.Empty(t, h.saved, "an evicted job must leave no state")
}

func TestHang_NotRaisedForKilledJob(t *testing.T) {
	for seed := range uint64(20) {
		killed := job(sim.Fault{Kind: sim.Kill, From: 20})
		killed.Seed = seed
		h := newHarness(t)
		h.playSteps(recordJob("j", killed))
		h.advanceClock(10 * time.Minute)
		require.Empty(t, h.alerts(), "seed %d", seed)
		require.Len(t, h.changesOfKind(alert.Blind), 1)
		assert.Equal(t, "silence", h.changesOfKind(alert.Blind)[0].Cause)

		h.advanceClock(time.Hour)
		assert.Equal(t, []string{"j"}, h.evicted)
	}
}

func TestHang_NotRaisedForCancelledJob(t *testing.T) {
	h := newHarness(t)
	h.playSteps(recordJob("j", job(hangOfRank5)))
	h.accept(&model.Message{Source: logSource("slurm.out", profile.Unknown), LogEvents: []profile.LogEvent{{Kind: profile.JobEnded, End: profile.EndCancelled, Reason: "cancelled by Slurm"}}})
	h.advanceClock(5 * time.Minute)
	assert.Empty(t, h.changes)
	assert.True(t, h.engine.Jobs()[0].Ended)
}

func TestHang_NotRaisedWhileLogProgresses(t *testing.T) {
	h := newHarness(t)
	h.logSteps("train.log", profile.Unknown, 1, 5, nil)
	h.playSteps(recordJob("j", job()))
	for step := range int64(30) {
		h.advanceClock(20 * time.Second)
		h.logSteps("train.log", profile.Unknown, 6+step, 6+step, nil)
	}
	assert.Empty(t, h.changes)
	assert.False(t, h.engine.Jobs()[0].Ended)
}

// checkpointProgress is the progress of a job whose rank 0 has stopped between two steps
// while the others wait for it in a barrier.
func checkpointProgress(steps []recordedStep) []*model.Message {
	var notes []*model.Message
	for _, m := range steps[len(steps)-1].messages {
		if m.Progress != nil {
			p := *m.Progress
			if p.Records++; m.Source.Rank > 0 {
				p.Outstanding, p.AtComm = 1, true
			}
			notes = append(notes, &model.Message{Source: m.Source, Progress: &p})
		}
	}
	return notes
}

func TestHang_NotRaisedDuringCheckpoint(t *testing.T) {
	steps := recordJob("j", job())
	for name, barrier := range map[string][]*model.Message{"on all ranks": nil, "on rank 0": checkpointProgress(steps[:20])} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			h.playSteps(steps[:20])
			h.accept(barrier...)
			h.advanceClock(7 * time.Minute)
			h.playSteps(steps[20:])
			assert.Empty(t, h.changesOfKind(alert.Hang))
			assert.Empty(t, h.alerts())
		})
	}
}

func TestHang_EndlessCheckpointIsWarningUntilSchedulerConfirms(t *testing.T) {
	steps := recordJob("j", job())[:20]
	h := newHarness(t)
	h.playSteps(steps)
	h.accept(checkpointProgress(steps)...)
	h.advanceClock(10 * time.Minute)
	assert.Equal(t, alert.Warning, h.requireSingleAlert(alert.Hang).Severity)

	h.recordEvents(h.engine.SetSchedulerState("j", true)...)
	h.advanceClock(time.Second)
	assert.Equal(t, alert.Critical, h.requireSingleAlert(alert.Hang).Severity)
}

func TestHang_NotRaisedBetweenProfilingWindows(t *testing.T) {
	windows := job()
	windows.Feed = profile.Kineto
	steps := recordJob("j", windows)
	h := newHarness(t)
	h.playSteps(steps[:10])
	h.advanceClock(20 * time.Minute)
	assert.Empty(t, h.engine.OverdueJobs())
	h.playSteps(steps[30:])
	assert.Empty(t, h.changes)
}

func TestHang_NotRaisedWhileReaderLags(t *testing.T) {
	h := newHarness(t)
	h.playSteps(recordJob("j", job(hangOfRank5)))
	h.lagging = true
	h.advanceClock(time.Hour)
	assert.Empty(t, h.changes)

	h.lagging = false
	h.advanceClock(2 * time.Minute)
	h.requireSingleAlert(alert.Hang)
}

func TestHang_NotRaisedAtEndOfInput(t *testing.T) {
	h := newHarness(t)
	for _, s := range recordJob("j", job(hangOfRank5)) {
		h.accept(s.messages...)
	}
	h.finish()
	assert.Empty(t, h.changes)
}

func TestHang_SchedulerStateDecidesInactiveLog(t *testing.T) {
	for _, running := range []bool{true, false} {
		h := newHarness(t)
		h.logSteps("train.log", profile.Unknown, 1, 30, nil)
		assert.Empty(t, h.engine.OverdueJobs())
		h.advanceClock(2 * time.Minute)
		require.Equal(t, []string{"j"}, h.engine.OverdueJobs())
		h.recordEvents(h.engine.SetSchedulerState("j", running)...)
		h.advanceClock(time.Minute)
		assert.Empty(t, h.alerts(), "the job may be saving a checkpoint")

		h.advanceClock(6 * time.Minute)
		if running {
			assert.Empty(t, h.requireSingleAlert(alert.Hang).Ranks)
		} else {
			assert.Empty(t, h.alerts())
			assert.True(t, h.engine.Jobs()[0].Ended)
		}
	}
}

func TestHang_RaisedByCollectiveTimeout(t *testing.T) {
	h := newHarness(t)
	h.logSteps("train.log", profile.Unknown, 1, 30, nil)
	h.accept(&model.Message{Source: logSource("train.log", profile.Unknown), LogEvents: []profile.LogEvent{{Kind: profile.CollectiveTimedOut, After: 30}}})
	h.advanceClock(time.Second)
	assert.Equal(t, "collective timeout", h.requireSingleAlert(alert.Hang).Cause)
}

func TestOutage_SimultaneousInactivityRaisesOneAlert(t *testing.T) {
	h := newHarness(t)
	var rest []recordedStep
	for i := range 5 {
		steps := recordJob(fmt.Sprint("job", i), job())
		h.playSteps(steps[:20])
		rest = append(rest, steps[20])
	}
	h.restart()
	h.advanceClock(5 * time.Minute)
	h.restart()
	h.advanceClock(5 * time.Minute)
	require.Len(t, h.changes, 1)
	assert.Equal(t, "fleet", h.requireSingleAlert(alert.Blind).Subject)
	assert.WithinDuration(t, h.now.Add(-10*time.Minute), h.changes[0].Since, time.Minute)

	h.playSteps(rest)
	h.advanceClock(time.Second)
	assert.Equal(t, alert.Resolved, h.requireSingleAlert(alert.Blind).State)
}

func TestHang_InOldOutputIsHistoric(t *testing.T) {
	h := newHarness(t)
	for _, s := range recordJob("j", job(hangOfRank5)) {
		for _, m := range s.messages {
			m.Historic = true
			h.accept(m)
		}
	}
	h.advanceClock(5 * time.Minute)
	hang := h.requireSingleAlert(alert.Hang)
	assert.True(t, hang.Historic)
	assert.Equal(t, alert.Critical, hang.Severity)
	assert.Equal(t, alert.Resolved, hang.State)
}

// withProgress returns the ranks' last progress messages, changed by edit.
func withProgress(steps []recordedStep, edit func(rank int, p *model.Progress)) []*model.Message {
	notes := checkpointProgress(steps)
	for _, m := range notes {
		edit(m.Source.Rank, m.Progress)
	}
	return notes
}

func TestHang_StaleStreamIsNotReportedInKilledJob(t *testing.T) {
	steps := recordJob("j", job())[:30]
	h := newHarness(t)
	h.playSteps(filterMessages(steps, func(index int, m *model.Message) bool { return index < 10 || m.Source.Rank != 0 }))
	h.accept(checkpointProgress(steps)[1:]...)
	h.advanceClock(20 * time.Minute)
	assert.Empty(t, h.changesOfKind(alert.Hang))
}

func TestHang_DetectedDespiteStaleStream(t *testing.T) {
	h := newHarness(t)
	h.playSteps(filterMessages(recordJob("j", job(hangOfRank5)), func(index int, m *model.Message) bool { return index < 10 || m.Source.Rank != 2 }))
	h.advanceClock(2 * time.Minute)
	require.Len(t, h.changesOfKind(alert.Hang), 1)
	assert.Equal(t, []int{5}, h.changesOfKind(alert.Hang)[0].Ranks)
}

func TestHang_RepeatedInOneStepGetsNewID(t *testing.T) {
	steps := recordJob("j", job())[:20]
	h := newHarness(t)
	h.playSteps(steps)
	for more := range int64(2) {
		h.accept(withProgress(steps, func(rank int, p *model.Progress) {
			if p.Records, p.BetweenSteps = p.Records+more, false; rank == 1 {
				p.Outstanding = 0
			}
		})...)
		h.advanceClock(5 * time.Minute)
	}
	hangs := h.changesOfKind(alert.Hang)
	require.Len(t, hangs, 3)
	assert.NotEqual(t, hangs[0].ID, hangs[2].ID)
	assert.Contains(t, hangs[0].Summary, "hang the job at step 20. They have no collective outstanding. 6 other ranks are blocked by them.")
}

func timeoutMessage(eventTime int64) *model.Message {
	return &model.Message{Source: logSource("train.log", profile.Unknown), LogEvents: []profile.LogEvent{{Kind: profile.CollectiveTimedOut, Time: eventTime, FromTraining: true}}}
}

func TestHang_TimeoutReportsNoRankUntilProgressIsRead(t *testing.T) {
	steps := recordJob("j", job(hangOfRank5))
	h := newHarness(t)
	h.playSteps(steps[:10])
	h.accept(checkpointProgress(steps[:10])...)
	h.accept(timeoutMessage(steps[9].messages[len(steps[9].messages)-1].Progress.Time + int64(10*time.Minute)))
	h.advanceClock(time.Second)
	assert.Empty(t, h.requireSingleAlert(alert.Hang).Ranks)

	for _, s := range steps[10:] {
		h.accept(s.messages...)
	}
	h.advanceClock(5 * time.Second)
	assert.Equal(t, []int{5}, h.requireSingleAlert(alert.Hang).Ranks)
}

// dumpMessages returns the dumps of four ranks, of which all but faultyRank wait in a collective.
func dumpMessages(faultyRank int, eventTime time.Time) (messages []*model.Message) {
	for rank := range 4 {
		group := profile.DumpGroup{Name: "0", Issued: 9, Finished: 9}
		dump := &profile.Dump{Time: eventTime.UnixNano()}
		if rank != faultyRank {
			group.Issued, dump.Pending = 10, []profile.PendingOp{{Op: profile.AllReduce, Seq: 10}}
		}
		dump.Groups = []profile.DumpGroup{group}
		messages = append(messages, &model.Message{Source: model.Source{Job: "j", Feed: profile.FlightRecorder, Origin: profile.Origin{Rank: rank}}, Dump: dump})
	}
	return messages
}

func TestHang_DumpsAddRanksToTimeout(t *testing.T) {
	h := newHarness(t)
	h.accept(timeoutMessage(h.now.UnixNano()))
	h.accept(dumpMessages(2, h.now.Add(-10*time.Minute))...)
	h.advanceClock(5 * time.Second)
	assert.Equal(t, []int{2}, h.requireSingleAlert(alert.Hang).Ranks)
}

func TestHang_NotRaisedByDumpsBeforeLatestStep(t *testing.T) {
	h := newHarness(t)
	h.logSteps("train.log", profile.Unknown, 1, 30, func(s *profile.LogStep) { s.Time = h.now.UnixNano() })
	h.accept(dumpMessages(2, h.now.Add(-2*time.Minute))...)
	h.advanceClock(5 * time.Second)
	assert.Empty(t, h.changes)
}

func TestHang_DumpsOfLaterAttemptRaiseNewAlert(t *testing.T) {
	h := newHarness(t)
	for _, faultyRank := range []int{2, 1} {
		h.accept(dumpMessages(faultyRank, h.now)...)
		h.advanceClock(time.Hour)
	}
	require.Len(t, h.changes, 3)
	assert.Equal(t, []int{2}, h.changes[1].Ranks)
	assert.Equal(t, []int{1}, h.changes[2].Ranks)
	assert.NotEqual(t, h.changes[0].ID, h.changes[2].ID)
}

func TestHang_NotRaisedByTimeoutOfEarlierAttempt(t *testing.T) {
	t.Run("in a log that was restarted since", func(t *testing.T) {
		h := newHarness(t)
		h.logSteps("train.log", profile.Unknown, 1, 30, nil)
		h.logSteps("other.log", profile.Unknown, 1, 30, nil)
		h.logSteps("other.log", profile.Unknown, 21, 25, nil)
		h.accept(timeoutMessage(0))
		assert.Empty(t, h.changes)
	})
	t.Run("in an old log, whichever is read first", func(t *testing.T) {
		old := timeoutMessage(0)
		old.Historic = true
		h := newHarness(t)
		h.accept(old)
		h.playSteps(recordJob("j", job())[:20])
		h.accept(old)
		h.advanceClock(time.Minute)
		hang := h.requireSingleAlert(alert.Hang)
		assert.True(t, hang.Historic)
		assert.Equal(t, alert.Resolved, hang.State)
	})
}

func TestInactivityTimeout_ScalesWithLogInterval(t *testing.T) {
	h := newHarness(t)
	h.logSteps("train.log", profile.Unknown, 1000, 1000, nil)
	h.logSteps("train.log", profile.Unknown, 2000, 2000, nil)
	h.advanceClock(1000 * time.Second)
	assert.Empty(t, h.engine.OverdueJobs())
}

func TestOutage_ExcludesHungJobs(t *testing.T) {
	h := newHarness(t)
	h.playSteps(recordJob("silent", job())[:20])
	for i := range 2 {
		h.playSteps(recordJob(fmt.Sprint("job", i), job(hangOfRank5)))
	}
	h.advanceClock(5 * time.Minute)
	require.Len(t, h.changesOfKind(alert.Blind), 1)
	assert.Equal(t, "silent", h.changesOfKind(alert.Blind)[0].Job)
}

func TestHang_DetectedWithDroppedRecords(t *testing.T) {
	found := 0
	for seed := range uint64(40) {
		lossy := job(hangOfRank5)
		lossy.Seed, lossy.Recording.Dropped = seed, 0.01
		h := newHarness(t)
		h.playSteps(recordJob("j", lossy))
		h.advanceClock(2 * time.Minute)
		for _, hang := range h.changesOfKind(alert.Hang) {
			assert.Equal(t, []int{5}, hang.Ranks, "seed %d", seed)
			found++
		}
	}
	assert.GreaterOrEqual(t, found, 38)
}

// fakeReachability holds the time at which each unreachable node sent its last heartbeat.
type fakeReachability struct {
	harness *harness
	lostAt  map[string]time.Time
}

func (*fakeReachability) IsJobUnreachable(string) bool { return false }

func (r *fakeReachability) GetNodeSilence(node string) time.Duration {
	if lostAt, isLost := r.lostAt[node]; isLost {
		return r.harness.now.Sub(lostAt)
	}
	return 0
}

func TestHang_LostNode(t *testing.T) {
	for name, c := range map[string]struct {
		// lastStep is the last one that node001 delivers. The job stops in step 60.
		lastStep      int
		fault         sim.Fault
		expectedHosts []string
	}{
		"node loses power":           {58, sim.Fault{Kind: sim.Hang, Ranks: []int{4, 5, 6, 7}}, []string{"node001"}},
		"its monitord died long ago": {10, sim.Fault{Kind: sim.Hang, Ranks: []int{1}}, []string{"node000"}},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			reachability := &fakeReachability{h, map[string]time.Time{}}
			h.engine.SetReachability(reachability)
			c.fault.From = 60
			twoNodes := job(c.fault)
			twoNodes.RanksPerHost, twoNodes.StepTime, twoNodes.Steps = 4, 5*time.Second, 70
			steps := filterMessages(recordJob("j", twoNodes), func(index int, m *model.Message) bool {
				m.Source.Node = m.Source.Host
				return index <= c.lastStep || m.Source.Node != "node001"
			})
			h.playSteps(steps[:c.lastStep+1])
			reachability.lostAt["node001"] = h.now
			h.playSteps(steps[c.lastStep+1:])
			h.advanceClock(4 * time.Minute)
			hangs := h.changesOfKind(alert.Hang)
			require.Len(t, hangs, 1)
			assert.Equal(t, alert.Critical, hangs[0].Severity)
			assert.Equal(t, c.expectedHosts, hangs[0].Hosts)
			assert.Equal(t, c.fault.Ranks, hangs[0].Ranks)
		})
	}
}

func TestCoverage_UnreachableNodeIsSilentBeforeFlushTimeout(t *testing.T) {
	const lastStep = 10
	h := newHarness(t)
	reachability := &fakeReachability{h, map[string]time.Time{}}
	h.engine.SetReachability(reachability)
	twoNodes := job(keepRunning(30))
	twoNodes.RanksPerHost, twoNodes.StepTime = 4, 2*time.Second
	steps := filterMessages(recordJob("j", twoNodes), func(at int, m *model.Message) bool {
		m.Source.Node = m.Source.Host
		return at <= lastStep || m.Source.Node != "node001"
	})
	h.playSteps(steps[:lastStep+1])
	reachability.lostAt["node001"] = h.now
	h.playSteps(steps[lastStep+1:])
	assert.Equal(t, []string{"node001"}, h.requireSingleAlert(alert.Blind).Hosts)
}

func TestHang_NotRaisedDuringCheckpointWithDroppedRecords(t *testing.T) {
	for seed := range uint64(20) {
		saving := job(sim.Fault{Kind: sim.Hang, Ranks: []int{0}, From: 12, AtStepStart: true})
		saving.Seed, saving.Recording = seed, sim.Recording{Dropped: 0.01, NoMarkers: seed%2 == 0}
		h := newHarness(t)
		h.playSteps(recordJob("j", saving))
		h.advanceClock(150 * time.Second)
		assert.Empty(t, h.changesOfKind(alert.Hang), "seed %d", seed)
	}
}

func TestHang_DumpsFromHostsWithDifferentClocks(t *testing.T) {
	h := newHarness(t)
	messages := dumpMessages(2, h.now)
	for _, m := range messages {
		m.Dump.Written = h.now.UnixNano()
	}
	messages[2].Dump.Time -= int64(3 * time.Hour)
	h.accept(messages...)
	h.advanceClock(5 * time.Second)
	assert.Equal(t, []int{2}, h.requireSingleAlert(alert.Hang).Ranks)
}
