package slowrank

import (
	"slices"
	"time"

	"monitord/detect"
	"monitord/detect/changepoint"
	"monitord/internal/alert"
	"monitord/internal/join"
	"monitord/internal/model"
)

// collectiveEstimator serves inputs that record only collectives. It estimates self
// time as the step time minus the rank's time in collectives. That is too low where
// collectives overlap with compute or with each other, and where a host queues work
// while its device waits, so a healthy rank can exceed its peers. The rules in
// collectives_rules.go excuse those cases.
type collectiveEstimator struct {
	episode
	stepTimer
}

// collectiveRankState is the part of rankState that collectiveEstimator maintains.
type collectiveRankState struct {
	Episode episodeRank `cbor:"Episode,omitzero"`
	// LastEnd is the end of the rank's previous step, in a feed without exact times.
	LastEnd alert.Position `cbor:"LastEnd,omitzero"`
	// NodeOffset is the previous step's relative excess over the median of the rank's node, and NodeNoise its noise.
	NodeOffset float64           `cbor:"NodeOffset,omitempty"`
	NodeNoise  changepoint.Noise `cbor:"NodeNoise,omitzero"`
}

func (*collectiveEstimator) measure(f *join.Frame, o *observation) {
	hasAllCollectives := o.state.observeCollectiveCount(len(o.Collectives))
	maxComm := o.Comm
	if o.MissingCollectiveTime > 0 {
		maxComm = max(maxComm, o.MissingCollectiveTime+sumDurations(o.Collectives))
	}
	// The aggregator imputes lost records only in a feed of numbered collectives.
	if hasAllCollectives || f.Feed.Info().CollectivesOnly {
		o.SelfLowerBound = float64(f.Duration - maxComm)
	}
	o.minScale = tuning.collectives.minScaleShare * float64(f.Duration)
}

func (*collectiveEstimator) assignBaselines([]*observation, float64) {}

// sumDurations counts the duration of sends and receives that ran in one kernel once.
func sumDurations(collectives model.Collectives) (total time.Duration) {
	for i, c := range collectives {
		previous := collectives[max(i-1, 0)]
		if i == 0 || !c.Op.PointToPoint() || c.Duration != previous.Duration || c.Group != previous.Group {
			total += c.Duration
		}
	}
	return total
}

func (*collectiveEstimator) adjustThresholds(o *observation, t *changepoint.Thresholds) {
	t.ExtraHits = tuning.collectives.extraHits
	if o.peer == nil {
		t.ConsecutiveHits = tuning.collectives.baselineHits
	}
}

func (e *collectiveEstimator) adjust(c *detect.Context, stages [][]*observation, all []*observation) {
	if len(all) == 0 {
		return
	}
	floor := c.Settings.SlowRankFloor
	stepTime := e.measureStepTime(c, all, e.StepCount)
	c.MaxStepTime = stepTime.high
	in := newRuleInput(c.Frame, floor, stepTime.high)
	members := e.update(c, in, all, stepTime)
	c.IsSlowdownSustained = slices.ContainsFunc(members, isSustained)
	if e.StepCount >= tuning.collectives.minSustainedSteps {
		c.Suspects = listSuspects(all, members)
	}
	for _, o := range members {
		// A transient pause is no job-wide slowdown, even if a rule excuses it.
		if excess := o.SelfLowerBound - o.Expected; !c.IsSlowdownSustained && o.isSignificant(excess, floor) {
			c.MaxExcess = max(c.MaxExcess, excess)
		}
	}

	in.coupledSelfTimes = findCoupledNodes(c.Frame, stages)
	for _, o := range all {
		if o.peer != nil {
			applyRules(peerRules, in, o)
		}
	}
	in.scattered = findScatteredRanks(all, floor)
	in.hasSlowLink = c.Level(alert.SlowLink) == detect.Detected || c.IsFiring(alert.SlowLink)
	in.stepTime, in.jobWideStepTime = c.StepTime, e.JobWideStepTime
	if !hasUnrecordedTransfers(c.Frame) { // otherwise self time includes the waiting between stages
		for _, stage := range stages {
			compareCollectivesWithBaseline(stage, all, floor)
		}
	}
	for _, o := range all {
		if !o.state.isReported() {
			applyRules(onsetRules, in, o)
		}
	}
}

func isSustained(o *observation) bool {
	return o.state.Episode.HitCount >= tuning.collectives.minSustainedSteps
}

// compareCollectivesWithBaseline covers a stage that has one rank, or lies on one
// node, and slows as a whole. If the rest of the job is unchanged and waits for
// it, its ranks are compared with their own baselines.
func compareCollectivesWithBaseline(stage, all []*observation, floor float64) {
	slowed := findSlowedMajority(stage, floor, func(o *observation) float64 { return o.growth().Self })
	if slowed == nil {
		return
	}
	first, own := slowed[0], slowed[0].growth()
	others, ok := measureOthersGrowth(all, first)
	othersWait := others.Comm-own.Comm > tuning.collectives.minOthersWait*own.Self
	isStepLonger := own.Self+own.Comm > tuning.collectives.minStepGrowth*own.Self
	if !ok || others.Self >= tuning.maxOthersGrowth*own.Self || !othersWait || !isStepLonger {
		return
	}
	// Slow hosts in every stage can look like one slow stage, but not like one slow node.
	if len(slowed) > 1 && !isMostOfNodeSlow(all, detect.NodeKey(first.Member), floor) {
		return
	}
	for _, o := range slowed {
		if expected := o.SelfLowerBound - o.growth().Self*o.scale; expected < o.Expected {
			o.peer = nil
			o.Expected = expected
			o.excused = 0
		}
	}
}

// isMostOfNodeSlow reports whether minSlowNodeShare of a node's ranks exceed their baselines by floor.
func isMostOfNodeSlow(all []*observation, node string, floor float64) bool {
	slowCount, rankCount := 0, 0
	for _, o := range all {
		if detect.NodeKey(o.Member) != node {
			continue
		}
		rankCount++
		if o.Self > (1+floor)*o.state.Baseline.Self {
			slowCount++
		}
	}
	return float64(slowCount) >= tuning.collectives.minSlowNodeShare*float64(rankCount)
}
