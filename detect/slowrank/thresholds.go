package slowrank

// thresholds holds the parameters that users cannot set. "Floor" stands for
// Settings.SlowRankFloor, and "growth" for the change against a rank's baseline.
type thresholds struct {
	// baselineSteps is the number of healthy steps after which a rank's baseline is used.
	baselineSteps int
	// provisionalBaselineSteps replaces it for a rank with measured compute and no peer.
	provisionalBaselineSteps int
	// baselineWindow is the time constant of the baseline, in steps.
	baselineWindow int
	// maxBaselineChange clips one step's difference from the baseline, as a fraction of its self time.
	maxBaselineChange float64
	// fewerCollectivesSteps is the number of steps in a row after which fewer collectives are normal.
	fewerCollectivesSteps int
	// minStdDev is the lower bound of the noise estimate, as a fraction of the self time.
	minStdDev float64
	// incidentMergeSteps is the largest distance between the onsets of one node's ranks in one incident.
	incidentMergeSteps int
	// maxContention is the fraction of overlapped compute time that communication can have added.
	maxContention float64
	// maxPreemptionCost is the self time that preemption can have added, as a fraction of the run-queue time.
	// Healthy ranks of real jobs on two cores showed up to 0.15.
	maxPreemptionCost float64
	// minNarrowingRatio is the factor by which a class's noise must be below the total to replace it.
	minNarrowingRatio float64
	// healthyStdDevs is the excess, in standard deviations, up to which a step updates a baseline that is in use.
	healthyStdDevs float64
	// After n rank-steps, consecutive hits are tested at the significance level
	// min(maxEarlySignificance, earlySignificanceScale/n²), if that exceeds the usual level.
	maxEarlySignificance, earlySignificanceScale float64
	// The CUSUM's limit is max(minCusumLimit, cusumLimitPerDecade * log10(n)), up to its usual value.
	minCusumLimit, cusumLimitPerDecade float64
	// minContinuedShare is the fraction of the onset's effect from which an excess of another class continues an anomaly.
	minContinuedShare float64
	// maxShortRunSteps is the largest number of steps for which suspects are listed in place of an alert.
	maxShortRunSteps int
	// maxOthersGrowth is the fraction of a stage's growth that the other ranks may show
	// while that stage is compared with its baseline.
	maxOthersGrowth float64

	collectives collectiveThresholds
}

var tuning = thresholds{
	baselineSteps:            5,
	provisionalBaselineSteps: 3,
	baselineWindow:           64,
	maxBaselineChange:        0.1,
	fewerCollectivesSteps:    6,
	minStdDev:                1e-4,
	incidentMergeSteps:       12,
	maxContention:            0.3,
	maxPreemptionCost:        0.2,
	minNarrowingRatio:        1.25,
	healthyStdDevs:           2,
	minCusumLimit:            10,
	cusumLimitPerDecade:      5,
	minContinuedShare:        0.5,
	maxEarlySignificance:     2e-5,
	earlySignificanceScale:   0.05,
	maxShortRunSteps:         4,
	maxOthersGrowth:          0.25,
	collectives:              collectiveTuning,
}
