package slowrank

import (
	"cmp"
	"slices"
	"time"

	"monitord/detect"
	"monitord/internal/alert"
	"monitord/internal/model"
)

// When all hosts slow down, the faster ones queue their work while their devices wait
// for the slowest, so in one step that rank looks exactly like a faulty one. Only the
// sequence of steps distinguishes them: a fault raises the self time of a fixed set of
// ranks by a steady amount, and a job-wide cause raises that of a changing set.

// episode is a run of steps in which some rank's self time is significantly increased.
type episode struct {
	StepCount int `cbor:"Episode,omitempty"`
	// IsRelative is set when the step time has not grown against a baseline. An increase
	// is then the excess over the peer, and otherwise over the rank's own baseline.
	IsRelative bool `cbor:"Relative,omitempty"`
	// MaxIncrease is the largest increase of any rank in any step, in nanoseconds.
	MaxIncrease float64 `cbor:"MaxIncrease,omitempty"`
	// JobWideStepTime is zero until the slowdown is classified as job-wide, and then its step time.
	JobWideStepTime float64 `cbor:"Level"`
}

// episodeRank holds a rank's increases in the current episode.
type episodeRank struct {
	// HitCount counts the consecutive steps with a significant increase.
	HitCount int `cbor:"Hits,omitempty"`
	// StepCount counts the steps since it is tracked. Max is its largest increase in them, and
	// Min the smallest after the first, in which a launch queue may still have hidden a part.
	StepCount int     `cbor:"Steps,omitempty"`
	Max       float64 `cbor:"Max,omitempty"`
	Min       float64 `cbor:"Min,omitempty"`
}

// bounds is an interval of nanoseconds.
type bounds struct{ low, high float64 }

// measureIncrease bounds a rank's increase, given the bounds of the step time.
func (e *episode) measureIncrease(o *observation, frameTime float64, stepTime bounds) bounds {
	if e.IsRelative {
		return bounds{o.SelfLowerBound - o.Expected, o.Excess()}
	}
	baseline := o.state.Baseline.Self + frameTime // self times include frameTime, which stepTime replaces
	return bounds{o.SelfLowerBound + stepTime.low - baseline, o.Self + stepTime.high - baseline}
}

// update adds a step, and returns the episode's members: the ranks with a substantial increase.
func (e *episode) update(c *detect.Context, in *ruleInput, all []*observation, stepTime bounds) []*observation {
	floor, frameTime := c.Settings.SlowRankFloor, float64(c.Frame.Duration)
	baseline := c.Baseline.StepTimeBefore(c.Run.TrainingStepCount)
	if isRelative := e.selectReference(all, stepTime, baseline, floor); isRelative != e.IsRelative {
		e.reset(all)
		e.IsRelative = isRelative
	}
	// The noise estimate is too wide in the first steps, which are all that a fault from the start has.
	isHit := func(o *observation, increase float64) bool {
		return o.isSignificant(increase, floor) || e.IsRelative && increase > tuning.collectives.maxOffsetFactor*floor*o.scale
	}
	var lead float64
	for _, o := range all {
		increase := e.measureIncrease(o, frameTime, stepTime)
		value := increase.low
		if e.StepCount > 0 {
			value = increase.high // an episode starts and ends only if that is certain
		}
		if o.isSignificant(value, floor) || !o.state.hasBaseline() && isHit(o, value) {
			lead = max(lead, value)
		}
	}
	isStillSlow := e.JobWideStepTime > 0 && !e.IsRelative && 2*(stepTime.high-baseline) >= e.JobWideStepTime-baseline
	if lead <= tuning.collectives.minContinuedShare*e.MaxIncrease && !isStillSlow {
		e.reset(all)
		if lead == 0 {
			return nil
		}
	}
	e.StepCount++
	e.MaxIncrease = max(e.MaxIncrease, lead)

	var members []*observation
	for _, o := range all {
		increase := e.measureIncrease(o, frameTime, stepTime)
		o.state.Episode.add(increase, increase.low > tuning.collectives.minMemberShare*lead && isHit(o, increase.low), o.isImputed())
		if o.state.Episode.Max > tuning.collectives.minMemberShare*e.MaxIncrease {
			members = append(members, o)
		}
	}
	switch {
	case e.JobWideStepTime == 0 && !e.isJobWide(all, members, floor) && !hasUnequalMembers(in, members):
	case e.JobWideStepTime == 0 || e.StepCount <= tuning.collectives.rampSteps:
		e.JobWideStepTime = max(e.JobWideStepTime, c.StepTime, stepTime.low)
	default:
		e.JobWideStepTime += max(c.StepTime-e.JobWideStepTime, 0) / tuning.collectives.stepTimeWindow
	}
	return members
}

// selectReference returns the value of IsRelative for this step. baseline is the healthy step time, or zero.
func (e *episode) selectReference(all []*observation, stepTime bounds, baseline, floor float64) (isRelative bool) {
	switch {
	case baseline == 0 || !all[0].state.hasBaseline():
		return true
	case e.StepCount == 0:
		return stepTime.low < (1+floor)*baseline
	default:
		return e.IsRelative && stepTime.low < (1+tuning.collectives.minOnsetGrowth)*baseline
	}
}

func (e *episode) reset(all []*observation) {
	*e = episode{IsRelative: e.IsRelative}
	for _, o := range all {
		o.state.Episode = episodeRank{}
	}
}

// isImputed reports whether some of the rank's collectives were lost in this step.
func (o *observation) isImputed() bool { return o.Unmatched > 0 || o.MissingCollectiveTime > 0 }

// isConfirmed reports whether the latest step is a hit. An imputed duration can
// hide a wait, so a step with one counts only after another hit.
func (r *episodeRank) isConfirmed(isImputed bool) bool {
	return r.HitCount > 1 || r.HitCount == 1 && !isImputed
}

// add adds a step.
func (r *episodeRank) add(increase bounds, isHit, isImputed bool) {
	r.HitCount++
	if !isHit {
		r.HitCount = 0
	}
	switch {
	case r.StepCount > 0:
		if r.StepCount == 1 || increase.high < r.Min {
			r.Min = increase.high
		}
		r.Max = max(r.Max, increase.low)
		r.StepCount++
	case r.isConfirmed(isImputed):
		r.StepCount, r.Max, r.Min = 1, increase.low, increase.low
	}
}

// isJobWide reports whether an episode has several members and either one of them is
// unsteady, or they are half of the job without being exactly one node.
func (e *episode) isJobWide(all, members []*observation, floor float64) bool {
	if len(members) < 2 {
		return false
	}
	slowedCount, hasReportedRank := 0, false
	for _, o := range members {
		r := &o.state.Episode
		variation := r.Max - r.Min
		if o.state.isReported() {
			hasReportedRank = true
		} else if variation > tuning.collectives.maxVariation*e.MaxIncrease && o.isSignificant(variation, floor) {
			return true
		}
		// Against a peer, a faulty rank's partners have an increase too, so only the leaders count.
		if !e.IsRelative || r.Max > tuning.collectives.minLeaderShare*e.MaxIncrease {
			slowedCount++
		}
	}
	isWholeNode := isOneNode(members) && len(members) < len(all) &&
		len(members) == countByNode(all)[detect.NodeKey(members[0].Member)]
	return !hasReportedRank && !isWholeNode && slowedCount > 1 && 2*slowedCount >= len(all)
}

// hasUnequalMembers reports whether several unreported members are late by unequal amounts. A faulty node
// slows its ranks equally and that many independent faults are improbable, but slow hosts fall behind unequally.
func hasUnequalMembers(in *ruleInput, members []*observation) bool {
	var increases []float64
	for _, o := range members {
		if o.state.isReported() {
			return false
		}
		isBlocked := o.peer != nil && o.Excess() > 0 && excuseBlockedRank(in, o) > 0
		if o.state.Episode.isConfirmed(o.isImputed()) && !isBlocked {
			increases = append(increases, o.state.Episode.Max)
		}
	}
	slices.Sort(increases)
	index := len(increases) - tuning.collectives.minUnequalRanks
	return index >= 0 && increases[index] < tuning.collectives.maxUnequalShare*increases[len(increases)-1]
}

// listSuspects returns the members with the largest increases, unless every rank is a member.
func listSuspects(all, members []*observation) []alert.Suspect {
	members = slices.SortedFunc(slices.Values(members), func(a, b *observation) int {
		return cmp.Or(cmp.Compare(b.state.Episode.Max, a.state.Episode.Max), a.Rank-b.Rank)
	})
	if len(members) == len(all) &&
		members[len(members)-1].state.Episode.Max > tuning.collectives.minLeaderShare*members[0].state.Episode.Max {
		return nil
	}
	suspects := make([]alert.Suspect, min(len(members), maxSuspects))
	for i := range suspects {
		suspects[i] = alert.Suspect{Rank: members[i].Rank, ExcessMs: alert.RoundMillis(members[i].state.Episode.Max)}
	}
	return suspects
}

const (
	// averagedSteps is the number of steps over which a frame's Duration is averaged if its times are not exact.
	averagedSteps = 4
	// minDumpInterval is the difference from which two records' times belong to different dumps.
	minDumpInterval = int64(time.Millisecond)
)

// stepTimer bounds the time of a single step in a feed that has only the times of its dumps.
type stepTimer struct {
	// Resolution is the shortest interval between two dumps so far, in nanoseconds, or zero.
	Resolution int64 `cbor:"Resolution,omitempty"`
}

// measureStepTime bounds the step's time. steadySteps is the number of steps before it that had a similar time.
func (t *stepTimer) measureStepTime(c *detect.Context, all []*observation, steadySteps int) bounds {
	mean := float64(c.Frame.Duration)
	if all[0].Capabilities.Has(model.HasCommTimes) {
		return bounds{mean, mean}
	}
	collectives := all[0].Collectives
	for i := 1; i < len(collectives); i++ {
		if gap := collectives[i].End - collectives[i-1].End; gap > minDumpInterval {
			t.Resolution = min(cmp.Or(t.Resolution, gap), gap)
		}
	}
	var intervals []float64
	for _, o := range all {
		if previous := o.state.LastEnd; previous.Time != 0 && previous.Step+1 == c.Frame.Step {
			intervals = append(intervals, float64(o.End()-previous.Time))
		}
		o.state.LastEnd = alert.Position{Step: c.Frame.Step, Time: o.End()}
	}
	if len(intervals) == 0 || t.Resolution == 0 {
		return bounds{mean, mean}
	}
	interval, resolution := lowerMedian(intervals), float64(t.Resolution)
	if steadySteps >= averagedSteps-1 && mean >= interval-resolution && mean <= interval+resolution {
		return bounds{mean - resolution/averagedSteps, mean + resolution/averagedSteps}
	}
	return bounds{interval - resolution, interval + resolution}
}
