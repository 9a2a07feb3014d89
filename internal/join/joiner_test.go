package join

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/model"
	"monitord/internal/profile"
)

func TestFrame_ClosesWhenAllRanksReachStep(t *testing.T) {
	h := newHarness(profile.MsMonitor, 3)
	h.sendStep(1, 2, 0)
	assert.Empty(t, h.drainFrames())
	h.sendStep(1, 1)
	h.sendStep(2, 0, 1)
	assert.Equal(t, "1:0,1,2", h.drainFrames())
	h.sendStep(3, 2, 0, 1)
	assert.Equal(t, "2:0,1; 3:0,1,2", h.drainFrames())
}

func TestRankDiscovery_WaitsWithoutWorldSize(t *testing.T) {
	h := newHarness(profile.MsMonitor, 0)
	h.sendStep(1, 0, 2)
	h.advanceClock(rankDiscoveryDelay)
	assert.Empty(t, h.drainFrames(), "rank 1 must exist")
	h.sendStep(1, 1)
	h.advanceClock(rankDiscoveryDelay)
	assert.Equal(t, "1:0,1,2", h.drainFrames())

	h.sendStep(1, 3)
	h.sendStep(2, 0, 1, 2, 3)
	h.advanceClock(rankDiscoveryDelay)
	assert.Equal(t, "late 1:3; 2:0,1,2,3", h.drainFrames())
}

func TestRankTimeout_RankResumes(t *testing.T) {
	h := newHarness(profile.MsMonitor, 3)
	h.sendStep(1, 0, 1, 2)
	h.sendStep(2, 0, 1)
	h.advanceClock(grace - 1)
	assert.Equal(t, "1:0,1,2", h.drainFrames())
	h.advanceClock(1)
	h.sendStep(3, 0, 1)
	assert.Equal(t, "2:0,1 -2; 3:0,1 -2", h.drainFrames(), "a timed-out rank does not block later frames")

	h.sendStep(2, 2)
	h.sendStep(3, 2)
	h.sendStep(4, 0, 1, 2)
	assert.Equal(t, "late 2:2; late 3:2; 4:0,1,2", h.drainFrames())
	h.sendStep(5, 0, 1)
	h.advanceClock(9 * grace)
	assert.Empty(t, h.drainFrames(), "the timeout is extended")
	h.advanceClock(3 * grace)
	assert.Equal(t, "5:0,1 -2", h.drainFrames())
}

func TestFinishedRank_IsNotAwaitedOrMissing(t *testing.T) {
	h := newHarness(profile.MsMonitor, 2)
	h.sendStep(1, 0, 1)
	h.sendStep(2, 0)
	h.send(newFinishedMessage(1))
	assert.Equal(t, "1:0,1; 2:0", h.drainFrames())
	assert.False(t, h.Finished())
	h.send(newFinishedMessage(0))
	assert.True(t, h.Finished())
	assert.Len(t, h.Members(), 2)
}

func TestPendingCount_IsBounded(t *testing.T) {
	h := newHarness(profile.MsMonitor, 2)
	for step := range int64(h.maxPending() + 1) {
		h.sendStep(step, 0)
	}
	assert.Zero(t, h.PendingCount)
}

func TestRestart_NewProcessStartsAttempt(t *testing.T) {
	h := newHarness(profile.MsMonitor, 2)
	h.sendStep(7, 0, 1)
	h.sendStep(8, 0)
	h.send(withRestartedProcess(newStepMessage(0, 5)), withRestartedProcess(newStepMessage(1, 5)))
	assert.Equal(t, "7:0,1; 8:0; 5':0,1", h.drainFrames())

	h.sendStep(8, 1)
	h.sendStep(7, 0, 1)
	assert.Equal(t, "late 8':1", h.drainFrames(), "late summaries of the old attempt must not start an attempt")
}

func TestRestart_FewerRanks(t *testing.T) {
	h := newHarness(profile.MsMonitor, 3)
	h.sendStep(7, 0, 1, 2)
	h.world = 2
	h.send(withRestartedProcess(newStepMessage(0, 8)), withRestartedProcess(newStepMessage(1, 8)))
	h.advanceClock(grace)
	assert.Equal(t, 2, h.frames[1].World)
	assert.Equal(t, "7:0,1,2; 8':0,1", h.drainFrames())
}

func TestRestart_MoreRanksReadOutOfOrder(t *testing.T) {
	for _, pause := range []time.Duration{time.Second, time.Hour} {
		h := &harness{Joiner: New("job", profile.MsMonitor)}
		resume := func(rank int) {
			for step := int64(2); step <= 4; step++ {
				m := newStepMessage(rank, step)
				m.Source.PID, m.Summary.Start = m.Source.PID+1000, m.Summary.Start+int64(pause)
				h.world = 3
				h.send(m)
			}
		}
		resume(2)
		h.world = 2
		for step := int64(1); step <= 3; step++ {
			h.sendStep(step, 0, 1)
		}
		resume(0)
		resume(1)
		h.Flush(h.emit)
		assert.Equal(t, []int{2, 3}, []int{h.frames[0].World, h.frames[len(h.frames)-1].World})
		assert.Equal(t, "1:0,1; 2:0,1; 3:0,1; 2':0,1,2; 3':0,1,2; 4':0,1,2", h.drainFrames(), pause)
	}
}

func TestRestart_AddedRanksAreAssignedByStartTime(t *testing.T) {
	h := newHarness(profile.MsMonitor, 0)
	for step := int64(1); step <= 2; step++ {
		h.sendStep(step, 0, 1)
		for rank := range 3 {
			m := newStepMessage(rank, step)
			m.Source.PID, m.Summary.Start = m.Source.PID+1000, m.Summary.Start+int64(time.Minute)
			h.send(m)
		}
	}
	h.Flush(h.emit)
	assert.Equal(t, "1:0,1; 2:0,1; 1':0,1,2; 2':0,1,2", h.drainFrames())
}

func TestRestart_ProfilerCounterResetKeepsAttempt(t *testing.T) {
	h := newHarness(profile.Kineto, 2)
	h.sendStep(2, 0, 1)
	for rank := range 2 {
		m := newStepMessage(rank, 2)
		m.Summary.Start += int64(time.Minute)
		h.send(m)
	}
	assert.Equal(t, "2:0,1; 2:0,1", h.drainFrames())
}

func TestFlush_TerminatesWithNewRankAtStepZero(t *testing.T) {
	h := newHarness(profile.Kineto, 1)
	h.sendStep(0, 0)
	h.send(withRestartedProcess(newStepMessage(1, 0)))
	h.Flush(h.emit)
	assert.Equal(t, "0:0; 0:1", h.drainFrames())
}

func TestDeduplication_KeepsOutOfOrderWindows(t *testing.T) {
	h := newHarness(profile.Kineto, 2)
	for _, step := range []int64{1, 3, 2} {
		h.sendStep(step, 0)
	}
	for _, step := range []int64{1, 2, 3} {
		h.sendStep(step, 1)
	}
	assert.Equal(t, "1:0,1; 2:0,1; 3:0,1", h.drainFrames())
}

func TestDeduplication_KeepsStepOverlappingSlice(t *testing.T) {
	h := newHarness(profile.MsMonitor, 1)
	slice := withoutStep(newStepMessage(0, 2))
	slice.Summary.Start += int64(10 * ms)
	h.send(newStepMessage(0, 1), slice, newStepMessage(0, 2), slice, newStepMessage(0, 3))
	assert.Equal(t, "1:0; 2:0; late -1:0; 3:0", h.drainFrames())
}

func TestSlices_AreEmittedAfterGracePeriod(t *testing.T) {
	h := newHarness(profile.MsMonitor, 2)
	h.send(withoutStep(newStepMessage(0, 1)), withoutStep(newStepMessage(1, 1)))
	h.advanceClock(grace)
	assert.Equal(t, "late -1:0; late -1:1", h.drainFrames())
}

func TestConflict_RankIsExcluded(t *testing.T) {
	h := newHarness(profile.MsMonitor, 2)
	for step := range int64(2) {
		conflict := newStepMessage(1, step)
		conflict.Source.PID++
		h.send(newStepMessage(1, step), conflict, newStepMessage(0, step))
	}
	h.advanceClock(grace)
	assert.Equal(t, "late 0:1; late 0:1; late 1:1; late 1:1; 0:0; 1:0", h.drainFrames())
	assert.Len(t, h.problems, 1)
}

func TestInvalidStepNumber_DoesNotBlockRank(t *testing.T) {
	h := newHarness(profile.MsMonitor, 2)
	h.sendStep(1, 0, 1)
	wrong := newStepMessage(1, 2)
	wrong.Summary.Step = 99_999
	h.send(newStepMessage(0, 2), wrong)
	h.sendStep(3, 1, 0)
	h.sendStep(4, 1, 0)
	assert.Equal(t, "1:0,1; 2:0; late 99999:1; 3:0,1; 4:0,1", h.drainFrames())
}

func TestClockStep_LosesNoSteps(t *testing.T) {
	h := newHarness(profile.MsMonitor, 2)
	for step, off := range []time.Duration{0, 0, 0, -250 * ms, 1000 * time.Hour, 0, 0} {
		m := newStepMessage(1, int64(step))
		m.Summary.Start += int64(off)
		if h.send(m, m); step%2 == 1 {
			h.sendStep(int64(step-1), 0)
			h.sendStep(int64(step), 0)
		}
	}
	h.sendStep(6, 0)
	assert.Equal(t, "0:0,1; 1:0,1; 2:0,1; 3:0,1; 4:0,1; 5:0,1; 6:0,1", h.drainFrames())
}

// playUnnumbered runs 3 ranks whose clocks differ by offset and which start at different steps. Compute holds
// the true step number.
func playUnnumbered(offset time.Duration, alter func(rank, step int, summary *model.StepSummary)) *harness {
	r, random, now := newHarness(profile.MsMonitor, 3), rand.New(rand.NewPCG(1, 1)), epoch
	for step := range 100 {
		length := 100*ms + time.Duration(random.IntN(int(3*ms)))
		for rank := range min(3, step+1) {
			m := newStepMessage(rank, profile.Unknown)
			summary := m.Summary
			summary.Boundary, summary.Start, summary.Duration, summary.Compute = model.Inferred, now+int64(rank)*int64(offset), length, time.Duration(step)
			alter(rank, step, summary)
			r.send(m)
		}
		now += int64(length)
	}
	return r
}

func requireAligned(t *testing.T, frames []*Frame) {
	t.Helper()
	require.Greater(t, len(frames), 60)
	for _, f := range frames[len(frames)-30:] {
		expected := f.Ranks[0].Compute
		require.Equal(t, []time.Duration{expected, expected, expected}, mapRanks(f, func(r RankStep) time.Duration { return r.Compute }))
	}
}

func TestUnnumberedSteps_AlignUnderClockOffset(t *testing.T) {
	for offset := -800 * ms; offset <= 800*ms; offset += 37 * ms {
		t.Run(offset.String(), func(t *testing.T) {
			requireAligned(t, playUnnumbered(offset, func(int, int, *model.StepSummary) {}).frames)
		})
	}
}

func TestUnnumberedSteps_InvalidEndDoesNotBlockRank(t *testing.T) {
	for faultyRank := range 3 {
		h := playUnnumbered(30*ms, func(rank, step int, summary *model.StepSummary) {
			if rank == faultyRank && step == 20 {
				summary.Duration = 30 * time.Minute
			}
		})
		requireAligned(t, h.frames)
	}
}

func TestRestart_RemovedRanksAreNotAwaited(t *testing.T) {
	h := newHarness(profile.MsMonitor, 3)
	h.sendStep(7, 0, 1, 2)
	h.world = 2
	h.send(withRestartedProcess(newStepMessage(0, 8)), withRestartedProcess(newStepMessage(1, 8)))
	assert.Equal(t, "7:0,1,2; 8':0,1", h.drainFrames())

	for rank := range 2 {
		finished := newFinishedMessage(rank)
		finished.Source.PID += 1000
		h.send(finished)
	}
	assert.True(t, h.Finished())
}

func TestRestart_ReplacementWithEarlierClock(t *testing.T) {
	h := newHarness(profile.MsMonitor, 2)
	h.sendStep(7, 0, 1)
	h.advanceClock(replacementDelay)
	for rank := range 2 {
		m := withRestartedProcess(newStepMessage(rank, 5))
		m.State = model.StreamGrowing
		m.Summary.Start -= int64(3 * time.Hour)
		h.send(m)
	}
	assert.Equal(t, "7:0,1; 5':0,1", h.drainFrames())
}

func TestConflict_EndsWhenOneProcessContinuesAlone(t *testing.T) {
	h := newHarness(profile.MsMonitor, 2)
	sendSuccessor := func(step int64) {
		for rank := range 2 {
			m := newStepMessage(rank, step)
			m.Source.PID += 1000
			h.send(m)
		}
	}
	for step := range int64(100) {
		if step < 50 {
			h.sendStep(step, 0, 1)
		}
		if step >= 10 {
			sendSuccessor(step)
		}
	}
	assert.Contains(t, h.drainFrames(), "75':0,1; 76':0,1")

	// The first process was only buffering.
	for step := int64(50); step < 100; step++ {
		h.sendStep(step, 0, 1)
	}
	for step := int64(100); step < 200; step++ {
		sendSuccessor(step)
	}
	for _, frame := range h.frames {
		require.True(t, frame.Late, "step %d", frame.Step)
	}
}

func TestExcludedRank_IsMissingAndNotAwaited(t *testing.T) {
	h := newHarness(profile.MsMonitor, 3)
	h.send(&model.Message{Source: newStepMessage(1, 0).Source, State: model.StreamUnreadable})
	h.sendStep(1, 0, 2)
	assert.Equal(t, []int{1}, h.frames[0].Excluded)
	assert.Equal(t, "1:0,2 -1", h.drainFrames())

	h.send(&model.Message{Source: newStepMessage(1, 0).Source, State: model.StreamBacklog})
	h.sendStep(2, 0, 2, 1)
	assert.Equal(t, "2:0,1,2", h.drainFrames())
}

func TestMissingRank_IsSilentOnlyAfterFlushTimeout(t *testing.T) {
	h := newHarness(profile.MsMonitor, 3)
	h.sendStep(1, 0, 1, 2)
	for step := range int64(flushTimeoutFactor) {
		h.sendStep(2+step, 0, 1)
		h.advanceClock(grace)
	}
	for _, frame := range h.frames {
		require.Empty(t, frame.Silent, "step %d", frame.Step)
	}
	h.sendStep(2+flushTimeoutFactor, 0, 1)
	assert.Equal(t, []int{2}, h.frames[len(h.frames)-1].Silent)
}

func TestExhaustedRanks_AreAwaitedAgainWhenOneResumes(t *testing.T) {
	h := newHarness(profile.MsMonitor, 2)
	h.sendStep(1, 0, 1)
	for rank := range 2 {
		h.send(&model.Message{Source: newStepMessage(rank, 0).Source, Historic: true, Progress: &model.Progress{Exhausted: true}})
	}
	h.sendStep(2, 0, 1)
	assert.Equal(t, "1:0,1; 2:0,1", h.drainFrames())
}
