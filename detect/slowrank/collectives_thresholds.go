package slowrank

// collectiveThresholds holds the parameters of collectiveEstimator.
type collectiveThresholds struct {
	// minScaleShare is the lower bound of the denominator of a relative excess, as a fraction of the step.
	minScaleShare float64
	// extraHits is added to the change-point test's minimum number of hits.
	extraHits int
	// baselineHits is the number of hits in a row that a comparison with a baseline needs.
	baselineHits int

	// maxWaitShare is the fraction of its excess by which a rank may wait longer than its peer.
	maxWaitShare float64
	// maxStepTimeRatio is the ratio up to which a rank's and its peer's step times are of the same step.
	maxStepTimeRatio float64
	// maxOffsetFactor times the floor is the largest excess that can be an artifact of overlap.
	maxOffsetFactor float64
	// minScatteredRanks is the number of late ranks on several nodes that indicates a job-wide cause.
	minScatteredRanks int

	// A stage is compared with its baseline if the other ranks' waiting has grown by minOthersWait times its own
	// growth, the step by minStepGrowth times that and, if it has several ranks, minSlowNodeShare of its node has slowed.
	minOthersWait, minStepGrowth, minSlowNodeShare float64

	// A node of at least minCoupledRanks ranks is coupled if, after minCouplingSteps steps, the noise between
	// its ranks is at most maxCoupledNoise times their noise against their peers. Independent ranks have about 1.
	minCoupledRanks, minCouplingSteps int
	maxCoupledNoise                   float64

	// The remaining shares are fractions of an episode's largest increase. A rank is a member from
	// minMemberShare and a leader from minLeaderShare. It is unsteady if its increase varies by
	// maxVariation. The episode ends when no rank reaches minContinuedShare.
	minMemberShare, minLeaderShare, maxVariation, minContinuedShare float64
	// minUnequalRanks is the number of members with unequal increases that indicates a job-wide cause.
	minUnequalRanks int
	// maxUnequalShare is the fraction of the largest increase below which an increase is unequal to it.
	maxUnequalShare float64
	// rampSteps is the number of steps in which a job-wide slowdown reaches its step time.
	rampSteps int
	// stepTimeWindow is the time constant, in steps, with which that step time rises afterwards.
	stepTimeWindow float64
	// minOnsetGrowth is the growth of the step time that starts a new episode during one without a baseline.
	minOnsetGrowth float64
	// minSustainedSteps is the number of steps in a row from which an increase is not a transient pause.
	minSustainedSteps int
}

var collectiveTuning = collectiveThresholds{
	minScaleShare:     0.5,
	extraHits:         1,
	baselineHits:      6,
	maxWaitShare:      0.25,
	maxStepTimeRatio:  1.5,
	maxOffsetFactor:   3,
	minScatteredRanks: 4,
	minOthersWait:     0.5,
	minStepGrowth:     0.25,
	minSlowNodeShare:  0.75,
	minCoupledRanks:   4,
	minCouplingSteps:  6,
	maxCoupledNoise:   0.4,
	minUnequalRanks:   3,
	maxUnequalShare:   0.5,
	minMemberShare:    0.1,
	minLeaderShare:    0.8,
	maxVariation:      0.25,
	minContinuedShare: 0.25,
	rampSteps:         8,
	stepTimeWindow:    32,
	minOnsetGrowth:    0.2,
	minSustainedSteps: 5,
}
