package slowrank

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"monitord/internal/join"
	"monitord/internal/model"
)

// observeSummary returns an observation of a device job whose Self is the summary's self time.
func observeSummary(s model.StepSummary) *observation {
	s.Capabilities |= model.HasCompute | model.HasComm | model.HasDevice
	o := &observation{state: &rankState{}}
	o.RankStep = &join.RankStep{StepSummary: &s}
	o.Self, o.SelfLowerBound = float64(s.SelfTime()), float64(s.SelfTime())
	o.Expected, o.scale = o.Self, o.Self
	return o
}

func TestKernelRules(t *testing.T) {
	type step = model.StepSummary
	loading := func(host, idle time.Duration) step {
		return step{Loader: host, LeadingIdle: idle, IdleIn: []model.NameTime{{Name: model.CauseLoader, Time: idle}}}
	}
	for name, test := range map[string]struct {
		rule          func(*observation) float64
		rank, peer    step
		hasNewBarrier bool
		expected      time.Duration
	}{
		"equally slow dispatch": {
			rule: excuseCommonDispatchDelay, expected: 25,
			rank: step{Dispatch: 105, DispatchIdle: 30}, peer: step{Dispatch: 100, DispatchIdle: 5},
		},
		"slower dispatch": {
			rule: excuseCommonDispatchDelay,
			rank: step{Dispatch: 130, DispatchIdle: 30}, peer: step{Dispatch: 100, DispatchIdle: 5},
		},
		"equally slow loaders": {rule: excuseCommonLoaderDelay, rank: loading(105, 40), peer: loading(100, 10), expected: 30},
		"slower loader":        {rule: excuseCommonLoaderDelay, rank: loading(130, 40), peer: loading(100, 10)},
		"more overlap": {
			rule: excuseContention, rank: step{Compute: 110, Overlap: 60}, peer: step{Compute: 100, Overlap: 10}, expected: 10,
		},
		"more compute than overlap explains": {
			rule: excuseContention, rank: step{Compute: 150, Overlap: 20}, peer: step{Compute: 100, Overlap: 10}, expected: 3,
		},
		"less overlap":             {rule: excuseContention, rank: step{Compute: 150}, peer: step{Compute: 100, Overlap: 10}},
		"pause with a new barrier": {rule: excuseTaskBeforeBarrier, rank: step{TrailingIdle: 70}, hasNewBarrier: true, expected: 70},
		"pause without one":        {rule: excuseTaskBeforeBarrier, rank: step{TrailingIdle: 70}},
		"compute with one":         {rule: excuseTaskBeforeBarrier, rank: step{Compute: 70}, hasNewBarrier: true},
		"pause beside a checkpoint": {
			rule: excusePauseBesideCheckpoint, expected: 70,
			rank: step{TrailingIdle: 70, IdleIn: []model.NameTime{{Name: model.CauseCheckpoint, Time: 1}}},
		},
		"a preempted host":           {rule: excusePreemption, rank: step{InteriorIdle: 70, RunQueue: 50}, expected: 60},
		"pause without a checkpoint": {rule: excusePauseBesideCheckpoint, rank: step{TrailingIdle: 70}},
	} {
		o := observeSummary(test.rank)
		o.peer, o.hasNewBarrier = observeSummary(test.peer), test.hasNewBarrier
		assert.InDelta(t, float64(test.expected), test.rule(o), 1e-6, name)
	}
}

func TestAssignBaselines_RemovesCommonGrowth(t *testing.T) {
	baselines := []time.Duration{100, 100, 100, 200}
	for name, test := range map[string]struct{ current, expectedExcess []time.Duration }{
		"a heavy stage":       {baselines, []time.Duration{0, 0, 0, 0}},
		"one slow rank":       {[]time.Duration{100, 150, 100, 200}, []time.Duration{0, 50, 0, 0}},
		"two slow ranks":      {[]time.Duration{130, 150, 100, 200}, []time.Duration{30, 50, 0, 0}},
		"a slow job":          {[]time.Duration{150, 150, 150, 300}, []time.Duration{0, 0, 0, 0}},
		"one slower than all": {[]time.Duration{150, 190, 150, 300}, []time.Duration{0, 40, 0, 0}},
		"the others speed up": {[]time.Duration{50, 100, 50, 100}, []time.Duration{0, 0, 0, 0}},
	} {
		var all []*observation
		for i, baseline := range baselines {
			o := observeSummary(model.StepSummary{Compute: test.current[i]})
			o.state.HealthySteps, o.state.Baseline.Self = tuning.provisionalBaselineSteps, float64(baseline)
			all = append(all, o)
		}
		kernelEstimator{}.assignBaselines(all, 0.03)
		for i, o := range all {
			assert.InDelta(t, float64(test.expectedExcess[i]), max(o.Excess()-o.excused, 0), 1e-6, "%s, rank %d", name, i)
		}
	}
}
