// Package slowrank reports the ranks whose self time exceeds their peers', or their own baseline.
//
// An estimator, chosen per frame, derives each rank's excess: kernelEstimator for
// inputs that record compute, collectiveEstimator for those with collectives only.
// A change-point test per rank then decides, and slow ranks of one node share an incident.
package slowrank

import (
	"maps"
	"slices"

	"monitord/detect"
	"monitord/detect/changepoint"
	"monitord/internal/alert"
)

// Detector raises slow_rank alerts. It also sets Context.Stages and Context.MaxExcess.
type Detector struct {
	Ranks map[int]*rankState `cbor:"Ranks"`
	// RankStepCount counts the evaluated steps of all ranks, and OutlierCounts their transient outliers.
	RankStepCount int                         `cbor:"RankSteps"`
	OutlierCounts [changepoint.ClassCount]int `cbor:"Strays"`
	// HitFrameCount counts the frames in which some rank had a significant excess.
	HitFrameCount int `cbor:"Struck"`
	// PauseExcess sums the excess of the transient loader and pause outliers, in nanoseconds.
	PauseExcess float64 `cbor:"StrayLoss"`
	// Incidents holds the active incidents by alert key.
	Incidents map[string]*incident `cbor:"Slow"`
	// HasWarmUpStats is set while the ranks' shortRunStats hold a warm-up step.
	HasWarmUpStats bool `cbor:"HasWarmUpStats,omitempty"`

	Collectives collectiveEstimator `cbor:"Shared"`
}

// Kind implements detect.Detector.
func (*Detector) Kind() alert.Kind { return alert.SlowRank }

// Observe implements detect.Detector.
func (d *Detector) Observe(c *detect.Context) {
	if d.Ranks == nil {
		d.Ranks, d.Incidents = make(map[int]*rankState), make(map[string]*incident)
	}
	if c.Feed.Info().PhasesOnly {
		c.ExpireWindowSteps()
	}
	e := d.selectEstimator(c.Frame)
	stages := d.observeRanks(c.Frame, e)
	d.addShortRunStats(c, stages)
	if c.IsTrainingStep {
		d.evaluateRanks(c, e, stages)
	}
	c.Stages = make([][]*detect.RankTime, len(stages))
	for s, stage := range stages {
		c.Stages[s] = make([]*detect.RankTime, len(stage))
		for i, o := range stage {
			o.IsElevated = o.state.Change.IsElevated()
			c.Stages[s][i] = &o.RankTime
		}
	}
}

func (d *Detector) evaluateRanks(c *detect.Context, e estimator, stages [][]*observation) {
	all := slices.Concat(stages...)
	e.assignBaselines(all, c.Settings.SlowRankFloor)
	for _, stage := range stages {
		estimateNoise(stage)
	}
	e.adjust(c, stages, all)
	slices.SortFunc(all, func(a, b *observation) int { return a.Rank - b.Rank })
	costliest := make(map[string]*observation) // by incident key
	for _, o := range all {
		switch d.updateRankScore(c, e, o) {
		case changepoint.Affected:
			key := d.addToIncident(c, o)
			if other := costliest[key]; other == nil || o.state.Change.Active.LostTime > other.state.Change.Active.LostTime {
				costliest[key] = o
			}
		case changepoint.Recovered:
			d.removeFromIncident(c, o.state)
		case changepoint.Outlier:
			d.countOutlier(o.state)
		case changepoint.Unchanged:
		}
		updatePending(c, o)
	}
	d.RankStepCount += len(all)
	if c.MaxExcess > 0 {
		d.HitFrameCount++
	}
	for _, key := range slices.Sorted(maps.Keys(costliest)) {
		d.raiseIncident(c, key, costliest[key], stages[costliest[key].Stage])
	}
}

// updateRankScore adds a step to a rank's change-point test, and to its baseline if it is healthy.
func (d *Detector) updateRankScore(c *detect.Context, e estimator, o *observation) changepoint.Outcome {
	state, floor := o.state, c.Settings.SlowRankFloor
	effect := o.effect()
	if effect <= floor && (o.Excess()-o.excused)/o.scale > floor {
		return changepoint.Unchanged // lost records leave the step undecided
	}
	if effect > floor/3 && state.hasBaseline() {
		// A rank that was faster than its peers has slowed by that much more.
		effect += min(max(-state.BaselineOffset, 0), floor*2/3)
	}
	if effect > floor {
		state.Class = o.classifyExcess()
		if a := state.Change.Active; a != nil && state.Class != a.Onset.Class && effect < tuning.minContinuedShare*a.Onset.Effect {
			effect = 0 // a small excess of another class is noise, and must not delay the recovery
		}
	}
	// Excluding every step above the floor would keep a noisy rank's baseline too low.
	isHealthy := effect <= floor || o.usesBaseline && effect <= tuning.healthyStdDevs*o.stdDev
	if isHealthy && !state.isReported() {
		state.updateBaseline(o, floor)
	}
	t := changepoint.Thresholds{
		MinEffect:    floor,
		StdDev:       o.stdDev,
		OutlierCount: float64(d.OutlierCounts[state.Class] - state.OutlierCounts[state.Class]),
		StepCount:    float64(d.RankStepCount - state.Change.StepCount),
	}
	t.IgnoresIntermittent = c.Feed.Info().PhasesOnly && mayBeLeaderTask(o, floor)
	e.adjustThresholds(o, &t)
	if t.IsSignificant(effect) {
		c.MaxExcess = max(c.MaxExcess, effect*o.scale)
	}
	sample := c.NewSample(effect, effect*o.scale)
	sample.Class, sample.HitFrameCount = state.Class, d.HitFrameCount
	return state.Change.Observe(sample, &t, func(ordinal int) float64 {
		if state.HealthySteps < changepoint.MinHits {
			return 0 // the steps before the onset may have been undecided, not healthy
		}
		return c.Baseline.StepTimeBefore(ordinal)
	})
}

func (d *Detector) countOutlier(state *rankState) {
	outlier := state.Change.PreviousSample()
	state.OutlierCounts[outlier.Class]++
	d.OutlierCounts[outlier.Class]++
	if outlier.Class != changepoint.ClassDefault {
		d.PauseExcess += outlier.Excess
	}
}

// Level implements detect.LevelReporter.
func (d *Detector) Level() detect.Level {
	if len(d.Incidents) > 0 {
		return detect.Detected
	}
	for _, state := range d.Ranks {
		if state.Change.IsAccumulating() {
			return detect.Accumulating
		}
	}
	return detect.NoEvidence
}

// CountPauses implements detect.PauseCounter.
func (d *Detector) CountPauses() (pauseCount, rankCount int, excess float64) {
	pauseCount = d.OutlierCounts[changepoint.ClassPause] + d.OutlierCounts[changepoint.ClassLoader]
	if pauseCount == 0 {
		return 0, 0, d.PauseExcess
	}
	for _, state := range d.Ranks {
		if state.OutlierCounts[changepoint.ClassPause]+state.OutlierCounts[changepoint.ClassLoader] > 0 {
			rankCount++
		}
	}
	return pauseCount, rankCount, d.PauseExcess
}
