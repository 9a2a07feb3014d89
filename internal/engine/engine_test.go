package engine_test

import (
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/engine"
	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/setting"
	"monitord/internal/sim"
)

// recordThreeIncidents has a rank that recovers, a slow link, and a rank that stays slow.
func recordThreeIncidents() []recordedStep {
	j := job(
		sim.Fault{Kind: sim.Throttle, Ranks: []int{3}, From: 12, Until: 22, Factor: 1.4},
		sim.Fault{Kind: sim.SlowLink, Ranks: []int{0}, Over: sim.DataLinks, From: 35, Until: 45, Factor: 6},
		sim.Fault{Kind: sim.SlowLoader, Ranks: []int{6}, From: 55, Delay: 80 * time.Millisecond},
	)
	j.Steps = 70
	return recordJob("j", j)
}

func TestEngine_ConsecutiveIncidentsDoNotFlap(t *testing.T) {
	h := newHarness(t)
	h.playSteps(recordThreeIncidents())
	type change struct {
		kind        alert.Kind
		state       alert.State
		ranks       []int
		first, last int64
	}
	var actual []change
	for _, a := range h.changes {
		actual = append(actual, change{a.Kind, a.State, a.Ranks, a.FirstStep, a.LastStep})
	}
	assert.Equal(t, []change{
		{alert.SlowRank, alert.Firing, []int{3}, 12, 14}, {alert.SlowRank, alert.Resolved, []int{3}, 12, 21},
		{alert.SlowLink, alert.Firing, []int{0, 2, 4, 6}, 35, 37}, {alert.SlowLink, alert.Resolved, []int{0, 2, 4, 6}, 35, 44},
		{alert.SlowRank, alert.Firing, []int{6}, 55, 57}, {alert.SlowRank, alert.Resolved, []int{6}, 55, 69},
	}, actual)
}

func TestEngine_InvariantUnderReloadsDuplicatesAndRankOrder(t *testing.T) {
	steps := recordThreeIncidents()
	undisturbed := newHarness(t)
	undisturbed.playSteps(steps)

	for seed := range uint64(5) {
		random, b := rand.New(rand.NewPCG(seed, 0)), newHarness(t)
		for index, s := range steps {
			b.advanceClock(s.duration)
			for _, rank := range random.Perm(8) {
				for _, m := range s.messages {
					if m.Source.Rank == rank {
						b.accept(m)
					}
				}
				if random.IntN(20) == 0 {
					b.restart()
				}
			}
			if index > 3 && index < len(steps)-1 && random.IntN(5) == 0 {
				b.accept(steps[index-3].messages...)
			}
		}
		require.Equal(t, undisturbed.changes, b.changes, "seed %d", seed)
		require.Len(t, b.frames, len(undisturbed.frames))
	}
}

func TestLateRank_DoesNotDelayDetectionAndIsNotReported(t *testing.T) {
	long := job(throttleFault(3, 20))
	long.StepTime, long.Steps = time.Second, 60
	steps := recordJob("j", long)
	late := func(index int, m *model.Message) bool { return m.Source.Rank == 6 && index >= 15 }

	h := newHarness(t)
	h.playSteps(filterMessages(steps[:40], func(index int, m *model.Message) bool { return !late(index, m) }))
	require.Len(t, h.changesOfKind(alert.SlowRank), 1)
	assert.Equal(t, []int{3}, h.changesOfKind(alert.SlowRank)[0].Ranks)
	require.Len(t, h.changesOfKind(alert.Blind), 1)
	assert.Equal(t, []int{6}, h.changesOfKind(alert.Blind)[0].Ranks)

	for _, s := range filterMessages(steps[:40], late) {
		h.accept(s.messages...)
	}
	h.playSteps(steps[40:45])
	lateFrames := slices.DeleteFunc(h.frames, func(f *join.Frame) bool { return !f.Late })
	assert.Len(t, lateFrames, 25, "late summaries must be emitted for their metrics")
	assert.Equal(t, alert.Resolved, h.changesOfKind(alert.Blind)[1].State)
	assert.Len(t, h.changesOfKind(alert.SlowRank), 1)
}

func TestSetEventHandler_ReceivesOneFrameAtATime(t *testing.T) {
	long := job(throttleFault(3, 20))
	long.StepTime, long.Steps = time.Second, 40
	steps := filterMessages(recordJob("j", long), func(index int, m *model.Message) bool { return m.Source.Rank != 6 || index < 15 })
	buffered, streamed := newHarness(t), newHarness(t)
	streamed.engine.SetEventHandler(func(events ...engine.Event) {
		frameCount := len(streamed.frames)
		streamed.recordEvents(events...)
		assert.Len(t, streamed.frames, frameCount+1)
	})
	buffered.playSteps(steps)
	streamed.playSteps(steps)
	require.NotEmpty(t, buffered.changes)
	assert.Equal(t, buffered.changes, streamed.changes)
	assert.Len(t, streamed.frames, len(buffered.frames))
}

func TestSlowRank_BlockedPeersOfUnmonitoredRankAreNotReported(t *testing.T) {
	for _, layout := range []sim.Job{{TP: 2, DP: 4}, {DP: 8}, {TP: 2, DP: 2, PP: 2}, {DP: 2, PP: 4, Reduction: sim.Overlapped}} {
		layout.Faults = []sim.Fault{throttleFault(5, 20)}
		h := newHarness(t)
		h.playSteps(filterMessages(recordJob("j", layout), func(_ int, m *model.Message) bool { return m.Source.Rank != 5 }))
		h.finish()
		require.NotEmpty(t, h.alerts(), "the slowdown must be reported")
		for _, a := range h.alerts() {
			assert.Empty(t, a.Ranks, "%+v: %s", layout, a.Summary)
		}
	}
}

func TestJobRestart_ResolvesAlertsAndDetectsFaultAgain(t *testing.T) {
	restarted := job(throttleFault(3, 10), sim.Fault{Kind: sim.Restart, From: 25, Until: 26})
	h := newHarness(t)
	h.playSteps(recordJob("j", restarted))
	h.finish()
	changes := h.changesOfKind(alert.SlowRank)
	require.GreaterOrEqual(t, len(changes), 3)
	assert.Equal(t, "the job was restarted", changes[1].Reason)
	assert.Equal(t, []int{3}, changes[2].Ranks)
	assert.NotEqual(t, changes[0].ID, changes[2].ID)
}

func TestSlowRank_TwoFeedsRaiseOneAlert(t *testing.T) {
	other := job(throttleFault(3, 20))
	other.Feed = profile.Kineto
	live, traces := recordJob("j", job(throttleFault(3, 20))), recordJob("j", other)
	h := newHarness(t)
	for index := range 35 {
		h.playSteps([]recordedStep{live[index], traces[index]})
	}
	assert.Equal(t, []int{3}, h.requireSingleAlert(alert.SlowRank).Ranks)
	assert.Len(t, h.changes, 1)
	assert.Equal(t, 35, h.engine.Jobs()[0].Steps)
}

func TestConflictingProcesses_AreNotCompared(t *testing.T) {
	slower := job()
	slower.StepTime = 300 * time.Millisecond
	firstRun, secondRun := recordJob("j", job()), recordJob("j", slower)
	h := newHarness(t)
	for index := range firstRun {
		for _, m := range secondRun[index].messages {
			m.Source.PID += 5000
		}
		h.playSteps([]recordedStep{firstRun[index], secondRun[index]})
	}
	h.finish()
	assert.Empty(t, h.alerts())
	require.Len(t, h.problems, 8)
	assert.Contains(t, h.problems[0].Message, "two processes")
}

func TestProcess_RejectsMalformedSummary(t *testing.T) {
	steps := recordJob("j", job(throttleFault(3, 20)))
	source := steps[0].messages[0].Source
	huge := source
	huge.Rank = profile.MaxRanks + 1
	steps[5].messages = slices.Insert(steps[5].messages, 0,
		&model.Message{Source: source, Summary: &model.StepSummary{Collectives: model.Collectives{{Group: 9}}}},
		&model.Message{Source: huge, Summary: &model.StepSummary{}})
	h := newHarness(t)
	h.playSteps(steps)
	assert.Len(t, h.problems, 2)
	assert.Equal(t, []int{3}, h.requireSingleAlert(alert.SlowRank).Ranks)
}

func TestSave_StateSizeIsBounded(t *testing.T) {
	long := job(throttleFault(3, 20))
	long.Steps, long.Uneven = 1500, 0.2
	steps := recordJob("j", long)
	h := newHarness(t)
	size := func() int {
		h.restart()
		return len(h.saved["job/j"])
	}
	h.playSteps(steps[:300])
	early := size()
	h.playSteps(steps[300:1400])
	assert.Less(t, size(), early+early/4)
}

func TestEvictedJob_GetsNewAlertIDs(t *testing.T) {
	h := newHarness(t)
	for run := range 2 {
		steps := recordJob("j", job(throttleFault(3, 0)))
		for _, s := range steps {
			for _, m := range s.messages {
				if m.Summary != nil {
					m.Summary.Start += int64(run) * int64(time.Hour)
				}
			}
		}
		h.playSteps(steps)
		h.advanceClock(time.Hour)
	}
	require.Len(t, h.changes, 4)
	assert.NotEqual(t, h.changes[0].ID, h.changes[2].ID)
}

// corruptSummary sets the part of a summary that fieldIndex selects to extremeValue.
func corruptSummary(summary *model.StepSummary, fieldIndex int, extremeValue time.Duration) {
	times := []*time.Duration{&summary.Duration, &summary.Compute, &summary.Comm, &summary.Overlap, &summary.LeadingIdle, &summary.Dispatch, &summary.Loader}
	switch fieldIndex -= len(times); fieldIndex {
	case 0:
		summary.Kernels, summary.KernelCount, summary.IdleIn = nil, 0, nil
	case 1:
		summary.Collectives, summary.Groups = nil, nil
	case 2:
		for i := range summary.Collectives {
			summary.Collectives[i].Duration = extremeValue
		}
	case 3:
		for i := range summary.Collectives {
			summary.Collectives[i].Bytes = int64(extremeValue)
		}
	case 4:
		summary.Capabilities = model.Capabilities(extremeValue)
	case 5:
		*summary = model.StepSummary{Step: summary.Step, Start: summary.Start, Capabilities: summary.Capabilities, Duration: max(extremeValue, 0)}
	case 6:
		for i := range summary.Kernels {
			summary.Kernels[i].Time = extremeValue
		}
	default:
		*times[fieldIndex+len(times)] = extremeValue
	}
}

func TestProcess_ExtremeValuesYieldValidAlerts(t *testing.T) {
	layout := sim.Job{Seed: 7, TP: 2, DP: 2, PP: 2, Steps: 30, Faults: []sim.Fault{throttleFault(3, 10)}}
	steps := recordJob("j", layout)
	for seed := range uint64(300) {
		random, b := rand.New(rand.NewPCG(seed, 0)), newHarness(t)
		fieldIndex, ranks, from := random.IntN(14), random.IntN(256)|-random.IntN(2), 12*random.IntN(2)
		extremeValue := []time.Duration{0, 1, 2, -time.Second, math.MaxInt64, math.MinInt64}[random.IntN(6)]
		for index, s := range steps {
			b.advanceClock(s.duration)
			for _, m := range s.messages {
				if m.Summary != nil && index >= from && ranks>>m.Source.Rank&1 == 1 {
					d := *m.Summary
					d.Collectives, d.Kernels = slices.Clone(d.Collectives), slices.Clone(d.Kernels)
					corruptSummary(&d, fieldIndex, extremeValue)
					m = &model.Message{Source: m.Source, Summary: &d}
				}
				b.accept(m)
			}
		}
		b.restart()
		for _, a := range b.changes {
			text, err := json.Marshal(a)
			require.NoError(t, err, "seed %d: %+v", seed, a)
			require.NotRegexp(t, `NaN|Inf`, string(text), "seed %d", seed)
			require.InDelta(t, 0.5, a.LostFraction, 0.5, "seed %d: %+v", seed, a)
		}
	}
}

func TestSlowLink_ResolvesWhenGroupDisappears(t *testing.T) {
	long := job(sim.Fault{Kind: sim.SlowLink, Ranks: []int{0}, Over: sim.DataLinks, From: 15, Until: 30, Factor: 6})
	long.Steps = 160
	steps := recordJob("j", long)
	for _, s := range steps[30:] {
		for _, m := range s.messages {
			for g := 0; m.Summary != nil && g < len(m.Summary.Groups); g++ {
				m.Summary.Groups[g].Name += " recreated"
			}
		}
	}
	h := newHarness(t)
	h.playSteps(steps[:150])
	assert.Equal(t, "the slow transfers no longer occur", h.requireSingleAlert(alert.SlowLink).Reason)
}

func TestSlowLink_SingleRankFaultNeverReportsGroup(t *testing.T) {
	h := newHarness(t)
	h.playSteps(recordJob("j", job(
		sim.Fault{Kind: sim.SlowLink, Ranks: []int{3}, Over: sim.DataLinks, From: 20, Factor: 6},
		sim.Fault{Kind: sim.SlowLink, Ranks: []int{3}, Over: sim.TensorLinks, From: 21, Factor: 6},
	)))
	require.NotEmpty(t, h.changes)
	for _, a := range h.changes {
		assert.Equal(t, []int{3}, a.Ranks)
	}
}

// BenchmarkIdleSecond measures one second of ticks with 8,000 idle jobs.
func BenchmarkIdleSecond(bm *testing.B) {
	b := newHarness(bm)
	b.settings.HangAfter = setting.For(24 * time.Hour)
	b.engine.Configure(b.settings)
	for i := range 8000 {
		source := model.Source{Job: fmt.Sprint("job", i), Feed: profile.TrainingLog, Unit: "train.log"}
		b.accept(&model.Message{Source: source, Logged: []profile.LogStep{{Step: 1, StepTime: time.Second}}})
	}
	for bm.Loop() {
		for range 4 {
			b.now = b.now.Add(250 * time.Millisecond)
			b.engine.Tick(b.now, func(string) bool { return false })
			b.engine.ChangedJobs()
		}
	}
}

func TestCoverage_RankWithProgressButLateSummariesIsNotSilent(t *testing.T) {
	long := job()
	long.StepTime = 4 * time.Second
	h := newHarness(t)
	h.playSteps(filterMessages(recordJob("j", long)[:30], func(index int, m *model.Message) bool { return index < 15 || m.Source.Rank != 6 || m.Summary == nil }))
	assert.Empty(t, h.changes)
}

func TestCoverage_OnlyPartialSteps(t *testing.T) {
	steps := recordJob("j", job())
	for _, s := range steps[:30] {
		for _, m := range s.messages {
			if m.Summary != nil {
				m.Summary.Partial = true
			}
		}
	}
	h := newHarness(t)
	h.playSteps(steps[:30])
	assert.Equal(t, "no whole steps", h.requireSingleAlert(alert.Blind).Cause)
	h.playSteps(steps[30:35])
	assert.Equal(t, alert.Resolved, h.requireSingleAlert(alert.Blind).State)
}
