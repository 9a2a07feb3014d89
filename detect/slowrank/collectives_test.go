package slowrank

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"monitord/detect"
	"monitord/detect/internal/detecttest"
	"monitord/internal/alert"
	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
)

const millis = float64(time.Millisecond)

// newLatePair returns rank 1, with 20 ms more self time in a step of 100 ms than its peer, rank 0.
func newLatePair() *observation {
	f := detecttest.NewFrame(2, 8, 100*time.Millisecond, model.HasComm)
	f.Ranks[0].Groups = []model.Group{{Name: "tp0", Time: 20 * time.Millisecond}, {Name: "dp0", Time: 30 * time.Millisecond}}
	f.Ranks[1].Groups = []model.Group{{Name: "tp1", Time: 10 * time.Millisecond}, {Name: "dp1", Time: 20 * time.Millisecond}}
	return &observation{
		RankTime: detect.RankTime{RankStep: &f.Ranks[1], Self: 70 * millis, SelfLowerBound: 70 * millis, Expected: 50 * millis},
		peer:     &observation{RankTime: detect.RankTime{RankStep: &f.Ranks[0]}},
		state:    &rankState{HealthySteps: tuning.baselineSteps}, scale: 50 * millis,
	}
}

func TestSuppressionRules(t *testing.T) {
	setSmallExcess := func(o *observation) { o.Self, o.state.BaselineOffset = 54*millis, 0.06 }
	for name, c := range map[string]struct {
		rule      string
		edit      func(*ruleInput, *observation)
		excusedMs float64
	}{
		"waits longer in one group": {"blocked rank", func(_ *ruleInput, o *observation) {
			o.Groups[0].Time, o.Groups[1].Time = 28*time.Millisecond, 2*time.Millisecond
		}, 20},
		"waits slightly longer in one group": {"blocked rank", func(_ *ruleInput, o *observation) {
			o.Groups[0].Time, o.Groups[1].Time = 22*time.Millisecond, 8*time.Millisecond
		}, 0},
		"a part is proven": {"unrecorded transfers", func(in *ruleInput, _ *observation) {
			in.provenLeads = map[int]float64{1: 15 * millis}
		}, 5},
		"peer's step is twice as long": {"misaligned peer", func(_ *ruleInput, o *observation) { o.peer.Duration *= 2 }, 20},
		"small excess":                 {"constant offset", func(_ *ruleInput, o *observation) { setSmallExcess(o) }, 3},
		"peer's collective exceeds the step": {"impossible duration", func(_ *ruleInput, o *observation) {
			o.peer.Comm, o.peer.Collectives = 150*time.Millisecond, model.Collectives{{Duration: 120 * time.Millisecond}}
		}, 20},
		"peer's collectives overlap": {"impossible duration", func(_ *ruleInput, o *observation) {
			o.peer.Comm, o.peer.Collectives = 150*time.Millisecond, model.Collectives{{Duration: 75 * time.Millisecond}}
		}, 0},
		"small excess without a baseline": {"constant offset", func(_ *ruleInput, o *observation) {
			setSmallExcess(o)
			o.state.HealthySteps = 0
		}, 4},
		"large excess":                    {"constant offset", func(_ *ruleInput, o *observation) { o.state.BaselineOffset = 0.06 }, 3},
		"large excess without a baseline": {"constant offset", func(_ *ruleInput, o *observation) { o.state.HealthySteps = 0 }, 0},
		"one lag in ten reductions": {"constant offset", func(_ *ruleInput, o *observation) {
			o.state.HealthySteps = 0
			o.Collectives = slices.Repeat(model.Collectives{{Op: profile.AllReduce, Group: 1, Duration: time.Millisecond}}, 10)
			o.peer.Collectives = slices.Repeat(model.Collectives{{Op: profile.AllReduce, Group: 1, Duration: 3 * time.Millisecond}}, 10)
		}, 20},
		"coupled node": {"coupled node", func(in *ruleInput, _ *observation) {
			in.coupledSelfTimes = map[int]float64{1: 65 * millis}
		}, 15},
		"scattered": {"scattered ranks", func(in *ruleInput, _ *observation) { in.scattered = map[int]bool{1: true} }, 20},
		"slow link": {"slow link", func(in *ruleInput, _ *observation) { in.hasSlowLink = true }, 20},
		"at the job-wide step time": {"job-wide slowdown", func(in *ruleInput, _ *observation) {
			in.jobWideStepTime = 98 * millis
		}, 20},
		"above the job-wide step time": {"job-wide slowdown", func(in *ruleInput, _ *observation) {
			in.jobWideStepTime = 85 * millis
		}, 0},
	} {
		in, o := &ruleInput{floor: 0.03, stepTime: 100 * millis, maxStepTime: 100 * millis}, newLatePair()
		in.roles = map[string]groupRole{"tp0": {2, 1}, "tp1": {2, 1}, "dp0": {2, 2}, "dp1": {2, 2}}
		c.edit(in, o)
		for _, rules := range [][]suppressionRule{peerRules, onsetRules} {
			for _, rule := range rules {
				expected := 0.0
				if rule.name == c.rule {
					expected = c.excusedMs
				}
				assert.InDelta(t, expected, rule.excuse(in, o)/millis, 1e-6, "%s: rule %q", name, rule.name)
			}
		}
	}
}

func TestFindScatteredRanks(t *testing.T) {
	for name, c := range map[string]struct{ late, expected []int }{
		"three ranks":            {[]int{0, 4, 8}, nil},
		"one node":               {[]int{0, 1, 2, 3}, nil},
		"four on several nodes":  {[]int{0, 1, 4, 8}, []int{0, 1, 4, 8}},
		"a node and other ranks": {[]int{0, 1, 2, 4}, []int{4}},
	} {
		f := detecttest.NewFrame(12, 4, 100*time.Millisecond, model.HasComm)
		all := make([]*observation, len(f.Ranks))
		for i := range all {
			all[i] = &observation{RankTime: detect.RankTime{RankStep: &f.Ranks[i]}, scale: 1}
		}
		for _, rank := range c.late {
			all[rank].SelfLowerBound = 0.5
		}
		var actual []int
		scattered := findScatteredRanks(all, 0.03)
		for rank := range all {
			if scattered[rank] {
				actual = append(actual, rank)
			}
		}
		assert.Equal(t, c.expected, actual, name)
	}
}

func TestMeasureProvenLeads(t *testing.T) {
	// Two stages of 2 x 2 ranks. Rank 0 is 20 late; its partner 1 is as late in its other group.
	newGroup := func(late, other int, wait time.Duration) join.GroupStep {
		return join.GroupStep{Matched: true, Members: []int{late, other}, Waits: []time.Duration{0, wait}}
	}
	f := detecttest.NewFrame(8, 8, time.Second, model.HasComm)
	f.Stages = 2
	for i := 4; i < 8; i++ {
		f.Ranks[i].Stage = 1
	}
	f.Groups = []join.GroupStep{
		newGroup(0, 1, 20), newGroup(2, 3, 0), newGroup(0, 2, 20), newGroup(1, 3, 20),
		newGroup(4, 5, 3), newGroup(6, 7, 0), newGroup(4, 6, 20), newGroup(5, 7, 20),
	}
	assert.Equal(t, map[int]float64{0: 17, 1: 0, 2: 0, 3: 0, 4: 0, 5: 0, 6: 0, 7: 0}, measureProvenLeads(f))
}

// runCollectives evaluates a data-parallel job of 8 ranks on 2 hosts, with 90 ms of self time and a
// 10 ms all-reduce. After healthySteps steps, getIncrease gives each rank's increase in milliseconds for
// stepCount steps. It returns the reported ranks and the last step's suspects.
func runCollectives(healthySteps, stepCount int, getIncrease func(rank, step int) int) (reported, suspects []int) {
	h, d := detecttest.New(), &Detector{}
	for step := -healthySteps; step < stepCount; step++ {
		selfTimes, longest := make([]time.Duration, 8), time.Duration(0)
		for rank := range selfTimes {
			selfTimes[rank] = 90*time.Millisecond + time.Duration((rank*7+step*step)%5)*100*time.Microsecond
			if step >= 0 {
				selfTimes[rank] += time.Duration(getIncrease(rank, step)) * time.Millisecond
			}
			longest = max(longest, selfTimes[rank])
		}
		f := detecttest.NewFrame(8, 4, longest+10*time.Millisecond, model.HasComm|model.HasCommTimes)
		f.Groups = []join.GroupStep{{Name: "dp", Size: 8, Members: []int{0, 1, 2, 3, 4, 5, 6, 7}}}
		for rank, r := range f.Ranks {
			r.Comm = f.Duration - selfTimes[rank]
			r.Groups = []model.Group{{Name: "dp", Time: r.Comm}}
		}
		f.AssignPeers()
		if h.Run.FrameCount == 3 {
			h.Baseline = detecttest.ConstantBaseline(f.Duration)
		}
		c := h.NextStep(f)
		d.Observe(c)
		suspects = nil
		for _, suspect := range c.Suspects {
			suspects = append(suspects, suspect.Rank)
		}
	}
	for _, a := range h.Alerts() {
		if a.Severity != alert.Info {
			reported = append(reported, a.Ranks...)
		}
	}
	return reported, suspects
}

func TestCollectiveEstimator_DistinguishesFaultFromJobWideCause(t *testing.T) {
	steady := func(increases map[int]int) func(rank, step int) int {
		return func(rank, _ int) int { return increases[rank] }
	}
	for name, c := range map[string]struct {
		healthySteps       int
		getIncrease        func(rank, step int) int
		reported, suspects []int
	}{
		"one rank":                {20, steady(map[int]int{5: 40}), []int{5}, nil},
		"one rank from the start": {0, steady(map[int]int{5: 40}), []int{5}, nil},
		"two steady ranks":        {20, steady(map[int]int{1: 25, 5: 40}), []int{1, 5}, nil},
		"one node":                {20, steady(map[int]int{4: 40, 5: 40, 6: 40, 7: 40}), []int{4, 5, 6, 7}, nil},
		"half of each node":       {20, steady(map[int]int{0: 40, 1: 40, 4: 40, 5: 40}), nil, []int{0, 1, 4, 5}},
		"all ranks":               {20, func(int, int) int { return 40 }, nil, nil},
		"three unequal ranks":     {20, steady(map[int]int{1: 12, 2: 25, 5: 40}), nil, []int{1, 2, 5}},
		"others fall in behind the slowest": {20, func(rank, step int) int {
			if rank == 5 || rank == 2 && step == 0 {
				return 40
			}
			return 0
		}, nil, []int{2, 5}},
		"a second rank varies": {20, func(rank, step int) int {
			return map[int]int{5: 40, 2: 10 + 20*(step%2)}[rank]
		}, nil, []int{2, 5}},
	} {
		reported, suspects := runCollectives(c.healthySteps, 16, c.getIncrease)
		assert.ElementsMatch(t, c.reported, reported, name)
		if c.reported == nil {
			assert.ElementsMatch(t, c.suspects, suspects, name)
		}
	}
}

func TestCollectiveEstimator_ComparesCoupledNodeWithinItself(t *testing.T) {
	// From step 20 on, the second node takes 40 ms longer and its rank 6 another extraMs.
	newIncrease := func(extraMs int, getNoise func(rank, step int) int) func(rank, step int) int {
		return func(rank, step int) int {
			increase := getNoise(rank, step)
			if step >= 20 && rank >= 4 {
				increase += 40 + map[int]int{6: extraMs}[rank]
			}
			return increase
		}
	}
	getNodeNoise := func(rank, step int) int { return 2 * ((rank/4 + step) % 2) }
	getRankNoise := func(rank, step int) int { return 2 * ((rank + step) % 2) }
	for name, c := range map[string]struct {
		getIncrease func(rank, step int) int
		reported    []int
	}{
		"independent ranks":          {newIncrease(0, getRankNoise), []int{4, 5, 6, 7}},
		"coupled ranks":              {newIncrease(0, getNodeNoise), nil},
		"one coupled rank is slower": {newIncrease(20, getNodeNoise), []int{6}},
	} {
		reported, _ := runCollectives(0, 36, c.getIncrease)
		assert.ElementsMatch(t, c.reported, reported, name)
	}
}

func TestStepTimer_BoundsSingleStepFromDumpTimes(t *testing.T) {
	h, timer, state := detecttest.New(), &stepTimer{}, &rankState{}
	measure := func(endMs, meanMs int64, steadySteps int) bounds {
		f := detecttest.NewFrame(1, 1, time.Duration(meanMs)*time.Millisecond, model.HasComm)
		r := &f.Ranks[0]
		r.Start = (endMs - meanMs) * 1e6
		r.Collectives = model.Collectives{{End: (endMs - 20) * 1e6}, {End: endMs * 1e6}, {End: endMs * 1e6}}
		o := &observation{RankTime: detect.RankTime{RankStep: r}, state: state}
		return timer.measureStepTime(h.NextStep(f), []*observation{o}, steadySteps)
	}
	assert.Equal(t, bounds{100 * millis, 100 * millis}, measure(1000, 100, 0), "no earlier step")
	assert.Equal(t, bounds{180 * millis, 220 * millis}, measure(1200, 125, 0), "the mean lags")
	assert.Equal(t, bounds{190 * millis, 200 * millis}, measure(1400, 195, 3), "the mean has converged")
}
