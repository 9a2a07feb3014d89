package advisor

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/profile/probefeed"
)

const milli = time.Millisecond

// newHealthyFrame is a step of 100 ms on two stages of two ranks.
func newHealthyFrame(step int64) *join.Frame {
	f := &join.Frame{Job: "job", Feed: profile.Ascend, Step: step, Duration: 100 * milli, Stages: 2}
	for rank := range 4 {
		f.Ranks = append(f.Ranks, join.RankStep{Rank: rank, Stage: rank / 2, StepSummary: &model.StepSummary{
			Capabilities: model.HasCompute | model.HasLaunches, Duration: f.Duration, Compute: 70 * milli, Comm: 20 * milli, MemoryCalls: 1, ClockMHz: 1800, PeakClockMHz: 1800,
			Kernels:     []model.NameTime{{Name: "MatMul", Time: 50 * milli}, {Name: "Attention", Time: 20 * milli}},
			IdleIn:      []model.NameTime{{Name: model.CauseQueued, Time: 10 * milli}},
			Links:       []profile.Link{{From: rank, To: rank ^ 1, Transport: "RDMA", Bytes: 1e8, Transit: 10 * milli}},
			Collectives: model.Collectives{{Op: profile.AllReduce, Duration: 10 * milli}, {Op: profile.AllGather, Duration: 10 * milli}},
		}})
	}
	for stage, name := range []string{"a", "b"} {
		f.Groups = append(f.Groups, join.GroupStep{
			Name: name, Members: []int{2 * stage, 2*stage + 1}, Complete: true,
			Ops: []join.OpStep{{Op: profile.AllReduce, Count: 1, Bytes: 1e8, Transfer: 10 * milli}},
		})
	}
	return f
}

// A fault costs rank 3, or its stage or group, the given time.
type fault func(f *join.Frame, cost time.Duration)

func slowKernel(f *join.Frame, cost time.Duration) {
	f.Ranks[3].Compute += cost
	f.Ranks[3].Kernels[1].Time += cost
}

func idleIn(cause string) fault {
	return func(f *join.Frame, cost time.Duration) {
		f.Ranks[3].IdleIn = []model.NameTime{{Name: cause, Time: cost}}
	}
}

var faults = map[string]fault{
	"kernels": slowKernel,
	"stage_imbalance": func(f *join.Frame, cost time.Duration) {
		f.Ranks[2].Compute += 2 * cost
		f.Ranks[3].Compute += 2 * cost
	},
	"clock": func(f *join.Frame, cost time.Duration) { f.Ranks[3].ClockMHz -= int(1800 * cost / (70 * milli)) },
	"expert_load": func(f *join.Frame, cost time.Duration) {
		f.Ranks[2].ExpertTokens, f.Ranks[3].ExpertTokens = 1000, 3000
		f.Ranks[3].Kernels[1] = model.NameTime{Name: "GroupedMatmul", Time: 3 * cost}
	},
	"aicpu": func(f *join.Frame, cost time.Duration) {
		f.Ranks[3].AICPU = []model.NameTime{{Name: "Cast", Time: cost}}
	},
	"dataloader": idleIn(model.CauseLoader), "gc": idleIn(model.CauseGC), "synchronize": idleIn(model.CauseSync),
	"compile": idleIn(model.CauseCompile), "checkpoint": idleIn(model.CauseCheckpoint), "dispatch": idleIn("aten::index"),
	"allocation":     func(f *join.Frame, cost time.Duration) { f.Ranks[3].MemoryCalls = cost },
	"bandwidth":      func(f *join.Frame, cost time.Duration) { f.Ranks[3].Links[0].Transit += cost },
	"group_transfer": func(f *join.Frame, cost time.Duration) { f.Groups[1].Ops[0].Transfer += cost },
	"small_packets":  func(f *join.Frame, cost time.Duration) { f.Ranks[3].Links[0].SmallTransit = cost },
	"retries": func(f *join.Frame, cost time.Duration) {
		f.Ranks[3].Collectives, f.Ranks[3].Retries = make(model.Collectives, 200), int(10*cost/milli)
	},
}

func addFrames(a *Advisor, steps int64, change func(*join.Frame)) *Advisor {
	for step := range steps {
		f := newHealthyFrame(step)
		change(f)
		a.Frame(f)
	}
	return a
}

func TestAdvise_FindingNeedsMinimumShare(t *testing.T) {
	for _, c := range checks {
		if c.kind == "environment" || c.kind == "exposed_communication" {
			continue // They have thresholds and tests of their own.
		}
		t.Run(c.kind, func(t *testing.T) {
			apply := faults[c.kind]
			require.NotNil(t, apply)
			a := addFrames(New(), 3, func(f *join.Frame) { apply(f, time.Duration(7+f.Step%2*3)*milli) })
			advice := a.Advise("job")
			assert.Empty(t, advice.Skipped)
			require.Len(t, advice.Findings, 1)
			f := advice.Findings[0]
			assert.Equal(t, []any{c.kind, int64(1)}, []any{f.Kind, f.Step})
			assert.True(t, f.Rank == 3 || (f.Common && f.Rank == 2), f.Summary)
			assert.InDelta(t, 8, f.AtStakeMs, 0.1)
			assert.InDelta(t, 0.08, f.Share, 0.001)
			assert.NotContains(t, f.Summary, "%!")
			assert.Empty(t, a.AdviseRanks("job", []int{0}))

			assert.Empty(t, addFrames(New(), 3, func(f *join.Frame) { apply(f, 9*milli/10) }).Advise("job").Findings)
		})
	}
}

func TestAdvise_IgnoresGapUnderFivePercent(t *testing.T) {
	assert.Empty(t, addFrames(New(), 3, func(f *join.Frame) { slowKernel(f, 3*milli) }).Advise("job").Findings)
}

func TestAdvise_SortsAndFiltersByDimension(t *testing.T) {
	a := addFrames(New(), 3, func(f *join.Frame) { slowKernel(f, 10*milli); idleIn(model.CauseGC)(f, 20*milli) })
	all := a.Advise("job").Findings
	require.Len(t, all, 2)
	assert.Equal(t, "gc", all[0].Kind)
	assert.Equal(t, all[1:], a.Advise("job", Computation, Memory).Findings)
	assert.Equal(t, "Rank 3 computes for 80.0 ms a step, against 70.0 ms on rank 2.", all[1].Summary)
	assert.Equal(t, new(1), all[1].Stage)
	assert.Equal(t, []Change{{Name: "Attention", ActualMs: 30, ExpectedMs: 20, ChangeMs: 10}}, all[1].Details)
}

func TestAdvise_MarksCommonCost(t *testing.T) {
	a := addFrames(New(), 3, func(f *join.Frame) {
		for _, s := range f.Ranks {
			s.IdleIn[0].Name = model.CauseLoader
		}
	})
	findings := a.Advise("job").Findings
	require.Len(t, findings, 1)
	assert.True(t, findings[0].Common)
	assert.Empty(t, a.AdviseRanks("job", []int{0}))
}

func TestAdvise_ExcludesWarmUpAndPartialSteps(t *testing.T) {
	a := addFrames(New(), 6, func(f *join.Frame) {
		switch f.Step {
		case 0, 1:
			f.Duration *= 10
		case 3:
			f.Late = true
		case 4:
			f.Ranks[3].Partial = true
		default:
			return
		}
		idleIn(model.CauseCompile)(f, 900*milli)
	})
	assert.Empty(t, a.Advise("job").Findings)
}

func TestNewRecent_DecaysOldSteps(t *testing.T) {
	a := addFrames(NewRecent(), 1000, func(f *join.Frame) {
		if f.Step < 900 {
			idleIn(model.CauseGC)(f, 50*milli)
		} else if f.Step >= 997 {
			slowKernel(f, 10*milli)
		}
	})
	findings := a.AdviseRanks("job", []int{3})
	require.Len(t, findings, 1)
	assert.Equal(t, "kernels", findings[0].Kind)
	a.RemoveJob("job")
	assert.Empty(t, a.AdviseRanks("job", []int{3}))
}

func TestAdvise_ListsSkippedAnalyses(t *testing.T) {
	advice := addFrames(New(), 1, func(f *join.Frame) {
		for _, s := range f.Ranks {
			s.Links = nil
		}
	}).Advise("job")
	require.Len(t, advice.Skipped, 1)
	assert.Contains(t, advice.Skipped[0].Collect, "level 1")
	text, err := json.Marshal(advice)
	require.NoError(t, err)
	assert.Contains(t, string(text), `"findings":[]`)
}

func TestAdvise_ListsUnsupportedAnalysisOnlyWhenSelected(t *testing.T) {
	a := addFrames(New(), 1, func(f *join.Frame) {
		f.Feed = profile.Kineto
		for _, s := range f.Ranks {
			s.Links, s.ClockMHz, s.MemoryCalls = nil, 0, 0
		}
	})
	assert.Empty(t, a.Advise("job").Skipped)
	assert.Len(t, a.Advise("job", Communication).Skipped, 1)
}

func TestSmallPackets_NoLossAtFullRate(t *testing.T) {
	assert.Empty(t, addFrames(New(), 1, func(f *join.Frame) {
		f.Ranks[3].Links[0].SmallBytes, f.Ranks[3].Links[0].SmallTransit = 5e7, 5*milli
	}).Advise("job").Findings)
}

func TestAdvise_RankWithoutDataIsNoReference(t *testing.T) {
	findings := addFrames(New(), 1, func(f *join.Frame) {
		for _, s := range f.Ranks[1:] {
			s.IdleIn[0].Name = model.CauseDispatch
		}
		f.Ranks[0].Capabilities, f.Ranks[0].IdleIn = model.HasCompute, nil
	}).Advise("job").Findings
	require.Len(t, findings, 1)
	assert.True(t, findings[0].Common)
}

func TestParseDimensions(t *testing.T) {
	dimensions, err := ParseDimensions("Memory, schedule", "computation")
	require.NoError(t, err)
	assert.Equal(t, []Dimension{Memory, Schedule, Computation}, dimensions)
	_, err = ParseDimensions("all", "speed")
	assert.EqualError(t, err, `unknown dimension "speed": use computation, schedule, memory, communication or all`)
}

func TestCompare(t *testing.T) {
	baselineRun := addFrames(New(), 3, func(f *join.Frame) {
		f.Job = "good"
		f.Ranks[0].HostOps = []model.NameTime{{Name: "gone", Time: 8 * milli}}
	})
	a := addFrames(New(), 5, func(f *join.Frame) {
		f.Duration += 40 * milli
		slowKernel(f, 40*milli)
		f.Ranks[0].Collectives[0].Duration += 4 * milli
	})
	c, err := a.Compare("job", baselineRun)
	require.NoError(t, err)
	assert.Equal(t, []Change{{"step", 140, 100, 40}, {"compute", 80, 70, 10}, {"Attention", 30, 20, 10}, {"gone", 0, 8, -8}, {"all_reduce", 11, 10, 1}},
		[]Change{c.Step, c.Breakdown[0], c.Kernels[0], c.HostOperators[0], c.Collectives[0]})

	_, err = a.Compare("job", New())
	assert.ErrorIs(t, err, ErrNoProfile)
	_, err = a.Compare("job", addFrames(baselineRun, 1, func(f *join.Frame) { f.Job = "other" }))
	assert.ErrorContains(t, err, "good, other")
}

func BenchmarkFrameOfTenThousandRanks(b *testing.B) {
	f, a := newHealthyFrame(0), NewRecent()
	for rank := len(f.Ranks); rank < 10_000; rank++ {
		f.Ranks = append(f.Ranks, join.RankStep{Rank: rank, StepSummary: f.Ranks[0].StepSummary})
	}
	b.ReportAllocs()
	for b.Loop() {
		a.Frame(f)
	}
}

func TestAdvise_ComparesClockWithPeers(t *testing.T) {
	findings := addFrames(New(), 2, func(f *join.Frame) { f.Ranks[3].ClockMHz, f.Ranks[3].PeakClockMHz = 900, 900 }).Advise("job").Findings
	require.Len(t, findings, 1)
	assert.Equal(t, []any{"clock", 3, 35.0}, []any{findings[0].Kind, findings[0].Rank, findings[0].AtStakeMs})
	assert.Contains(t, findings[0].Summary, "900 MHz, against 1800 MHz")
}

func TestAdvise_ExposedCommunicationExcludesWaiting(t *testing.T) {
	advise := func(wait time.Duration) []Finding {
		return addFrames(New(), 2, func(f *join.Frame) {
			for i := range f.Ranks {
				f.Ranks[i].Comm, f.Ranks[i].Wait, f.Ranks[i].WaitKnown = 60*milli, wait, true
			}
		}).Advise("job").Findings
	}
	assert.Empty(t, advise(40*milli))
	findings := advise(10 * milli)
	require.Len(t, findings, 1)
	assert.Equal(t, []any{"exposed_communication", 50.0}, []any{findings[0].Kind, findings[0].AtStakeMs})
}

func TestAdvise_HarmfulSettings(t *testing.T) {
	a := addFrames(New(), 1, func(f *join.Frame) {
		for _, s := range f.Ranks {
			s.Settings = map[string]string{"ASCEND_GLOBAL_LOG_LEVEL": "3", "HCCL_RDMA_TC": "132"}
		}
		f.Ranks[1].Settings["ASCEND_LAUNCH_BLOCKING"] = "1"
		f.Ranks[2].Settings["HCCL_RDMA_TC"] = "0"
	})
	findings := a.Advise("job").Findings
	require.Len(t, findings, 2)
	assert.Equal(t, "ASCEND_LAUNCH_BLOCKING=1 on rank 1 (1 of 4 ranks) makes the host wait for each kernel.", findings[0].Summary)
	assert.Equal(t, `HCCL_RDMA_TC is "0" on rank 2 and "132" on rank 0.`, findings[1].Summary)
	assert.Equal(t, findings[:1], a.AdviseRanks("job", []int{1}))
}

func TestAdvise_GPUJobHasNoAscendTerms(t *testing.T) {
	advice := addFrames(New(), 1, func(f *join.Frame) {
		f.Feed = profile.Kineto
		idleIn(model.CauseCompile)(f, 10*milli)
		for _, s := range f.Ranks {
			s.Links, s.ClockMHz, s.MemoryCalls, s.Collectives = nil, 0, 0, nil
		}
	}).Advise("job", Computation, Schedule, Memory, Communication)
	require.Len(t, advice.Skipped, 4)
	assert.NotRegexp(t, "(?i)ascend|npu\\b|msmonitor|hccl|level 1", fmt.Sprint(advice))
}

func TestAdvise_MakesNoDeviceClaimsFromPhases(t *testing.T) {
	a := New()
	for step := range int64(5) {
		f := newHealthyFrame(step)
		f.Feed, f.Groups = probefeed.Feed, nil
		for i := range f.Ranks {
			f.Ranks[i].Collectives = nil
		}
		slowKernel(f, 20*milli)
		idleIn("forward")(f, 20*milli)
		a.Frame(f)
	}
	advice := a.Advise("job")
	assert.Empty(t, advice.Skipped)
	actions := make(map[string]string)
	for _, finding := range advice.Findings {
		actions[finding.Kind] = finding.Action
	}
	assert.Contains(t, actions["kernels"], "monitord profile")
	assert.NotContains(t, actions, "dispatch")
}
