package slowrank

import (
	"math"
	"slices"
	"time"

	"monitord/detect"
	"monitord/detect/changepoint"
	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
)

// kernelEstimator serves inputs that record compute: kernels, or host operators.
// Self time is measured directly, as all but exposed communication.
type kernelEstimator struct{}

// kernelRules are the suppression rules of kernelEstimator. Each is a pure function that returns the part
// of a rank's excess that is no evidence of a fault. The results are added.
var kernelRules = []func(*observation) float64{
	excuseCommonDispatchDelay, excuseCommonLoaderDelay, excuseContention, excuseTaskBeforeBarrier,
	excusePauseBesideCheckpoint, excusePreemption,
}

// measure lowers SelfLowerBound by the idle time in which a lost collective may have run.
func (kernelEstimator) measure(f *join.Frame, o *observation) {
	hasAllCollectives := o.state.observeCollectiveCount(len(o.Collectives))
	hasBarrier := slices.ContainsFunc(o.Collectives, func(c model.Collective) bool { return c.Op == profile.Barrier })
	o.hasNewBarrier, o.state.HadBarrier = hasBarrier && !o.state.HadBarrier, hasBarrier
	idleIn := func(cause string) time.Duration { return model.TimeOf(o.IdleIn, cause) }
	hasComm, hasDevice := o.Capabilities.Has(model.HasComm), o.Capabilities.Has(model.HasDevice)
	switch {
	case hasAllCollectives || !hasComm || !hasDevice || o.IsOnlyRank: // only device tracers lose records
		o.SelfLowerBound = o.Self
	case o.Capabilities.Has(model.HasLaunches):
		o.SelfLowerBound = o.Self - float64(idleIn(model.CauseQueued)+idleIn(model.CauseSync))
	default:
		o.SelfLowerBound = float64(o.Compute + idleIn(model.CauseLoader) + idleIn(model.CauseGC))
	}
	if !hasComm && !hasDevice && !o.IsOnlyRank {
		o.minScale = float64(f.Duration) / 2 // self time is only the marked ranges
	}
}

// assignBaselines compares each rank that is alone in its stage with its own baseline. The baseline is
// scaled by the growth of the other ranks, so that a change of the whole job is no excess.
func (kernelEstimator) assignBaselines(all []*observation, floor float64) {
	if !slices.ContainsFunc(all, func(o *observation) bool { return o.peer == nil }) {
		return
	}
	var selfGrowths, hostGrowths []float64
	for _, o := range all {
		if growth, known := o.growthSince(tuning.provisionalBaselineSteps); known {
			selfGrowths, hostGrowths = append(selfGrowths, growth.Self), append(hostGrowths, growth.Host)
		}
	}
	if len(selfGrowths) < 2 {
		return
	}
	slices.Sort(selfGrowths)
	slices.Sort(hostGrowths)
	for _, o := range all {
		own, known := o.growthSince(tuning.provisionalBaselineSteps)
		// When all hosts slow down, one stage shows the idle time and the others' overlaps with their waits.
		if o.peer != nil || !known || !isHostSteady(lowerMedianOfOthers(hostGrowths, own.Host), own.Host, floor) {
			continue
		}
		othersGrowth := lowerMedianOfOthers(selfGrowths, own.Self)
		o.useBaseline(o.state.Baseline.Self * (1 + othersGrowth))
		// A rank is not slow because the others have become faster.
		o.excused = max(o.state.Baseline.Self-o.Expected, 0)
	}
}

func isHostSteady(othersGrowth, ownGrowth, floor float64) bool {
	return othersGrowth < max(2*floor, tuning.maxOthersGrowth*ownGrowth)
}

// lowerMedianOfOthers returns the lower median of sorted without one element equal to value.
func lowerMedianOfOthers(sorted []float64, value float64) float64 {
	skipped, _ := slices.BinarySearch(sorted, value)
	return sorted[detect.IndexSkipping((len(sorted)-2)/2, skipped)]
}

func (kernelEstimator) adjust(c *detect.Context, stages [][]*observation, all []*observation) {
	for _, stage := range stages {
		if len(stage) > 1 {
			compareSlowedStageWithBaseline(stage, all, c.Settings.SlowRankFloor)
		}
	}
	for _, o := range all {
		if o.Excess() <= 0 {
			continue
		}
		for _, rule := range kernelRules {
			o.excused += rule(o)
		}
		o.narrowToClass()
	}
}

// adjustThresholds lets a run of consecutive hits spend more of the false-alarm budget early in a job, when few
// tests have been made. The levels that it allows sum to a small constant over any job's length.
func (kernelEstimator) adjustThresholds(_ *observation, t *changepoint.Thresholds) {
	t.ConsecutiveSignificance = min(tuning.maxEarlySignificance, tuning.earlySignificanceScale/(t.StepCount*t.StepCount+1))
	t.CusumLimit = max(tuning.minCusumLimit, tuning.cusumLimitPerDecade*math.Log10(t.StepCount+1))
}

// excuseCommonDispatchDelay returns the excess idle time between launches if the peer's host needs as long
// to dispatch. When all hosts are slow, the slowest shows all the idle time, and the others' overlaps with
// their wait for it.
func excuseCommonDispatchDelay(o *observation) float64 {
	if o.peer == nil || !o.Capabilities.Has(model.HasComm) || !isSimilarHostTime(o.Dispatch, o.peer.Dispatch) {
		return 0
	}
	return float64(max(o.DispatchIdle-o.peer.DispatchIdle, 0))
}

// excuseCommonLoaderDelay returns the excess idle time in the loader if the peer's loader takes as long.
func excuseCommonLoaderDelay(o *observation) float64 {
	if o.peer == nil || !isSimilarHostTime(o.Loader, o.peer.Loader) {
		return 0
	}
	return max(o.classExcess(changepoint.ClassLoader), 0)
}

func isSimilarHostTime(own, peer time.Duration) bool {
	return peer > 0 && float64(own) < detect.HostTimeTolerance*float64(peer)
}

// excuseContention returns the excess compute time that longer overlap with communication explains.
// Collectives occupy part of a device, so kernels run slower beside them, as behind a slow link.
func excuseContention(o *observation) float64 {
	if !o.Capabilities.Has(model.HasDevice) {
		return 0
	}
	extraOverlap := float64(o.Overlap) - o.referenceBreakdown().Overlap
	return max(min(o.classExcess(changepoint.ClassDefault), tuning.maxContention*extraOverlap), 0)
}

// excuseTaskBeforeBarrier returns the excess pause in a step with a barrier that the previous step lacked.
// That is how a job waits for one rank to write an unmarked checkpoint.
func excuseTaskBeforeBarrier(o *observation) float64 {
	if !o.hasNewBarrier {
		return 0
	}
	return max(o.classExcess(changepoint.ClassPause), 0)
}

// excusePauseBesideCheckpoint returns the excess pause in a step in which the rank saves a checkpoint. Only the
// save itself is marked, and not the copying of the state before it or the upload after it.
func excusePauseBesideCheckpoint(o *observation) float64 {
	if o.hasNewBarrier || model.TimeOf(o.IdleIn, model.CauseCheckpoint) == 0 {
		return 0
	}
	return max(o.classExcess(changepoint.ClassPause), 0)
}

// excusePreemption returns the excess that CPU contention can have added: the refilling of caches, waits for
// a preempted thread that holds the GIL and, if a device may have idled for it, the time in the run queue.
func excusePreemption(o *observation) float64 {
	if o.Capabilities.Has(model.HasDevice) {
		return (1 + tuning.maxPreemptionCost) * float64(o.RunQueue)
	}
	return tuning.maxPreemptionCost * float64(o.RunQueue)
}

// mayBeLeaderTask reports whether the rank's latest excess may be work that jobs give to rank 0 in some steps:
// logging, or an unmarked evaluation or checkpoint. It requires an input that measures garbage collection.
func mayBeLeaderTask(o *observation, floor float64) bool {
	if o.Rank != 0 || float64(model.TimeOf(o.IdleIn, model.CauseGC)) > max(o.Excess()/2, floor*o.scale) {
		return false
	}
	// Without a device and a loader, the time between two steps is part of the forward phase's compute.
	isPauseInCompute := o.Loader == 0 && !o.Capabilities.Has(model.HasDevice)
	return o.state.Class == changepoint.ClassPause || o.state.Class == changepoint.ClassDefault && isPauseInCompute
}

// compareSlowedStageWithBaseline covers a stage that lies on one node and slows as a whole, so that its
// ranks hide each other. While the rest of the job is unchanged, they are compared with their baselines.
func compareSlowedStageWithBaseline(stage, all []*observation, floor float64) {
	hasComputeGrowth := func(o *observation) bool {
		growth := o.growth()
		return growth.Compute > max(floor, growth.LoaderIdle)
	}
	// Idle time outside the loader does not count: it can be a wait for the slow peer.
	growthOf := func(o *observation) float64 {
		growth := o.growth()
		return min(growth.Self, max(growth.Compute, growth.LoaderIdle))
	}
	slowed := findSlowedMajority(stage, floor, growthOf)
	computeCount := 0
	for _, o := range slowed {
		if hasComputeGrowth(o) {
			computeCount++
		}
	}
	// A stage's ranks can share a slow loader, so at least half of them must have slowed in compute.
	if computeCount == 0 || 2*computeCount < len(slowed) {
		return
	}
	subject := slowed[slices.IndexFunc(slowed, hasComputeGrowth)]
	own := subject.growth()
	others, ok := measureOthersGrowth(all, subject)
	isComputeSteady := others.Compute > -floor && others.Compute < max(floor/2, tuning.maxOthersGrowth*own.Compute)
	if !ok || !isComputeSteady || !isHostSteady(others.Host, own.Host, floor) {
		return
	}
	for _, o := range slowed {
		if expected := o.SelfLowerBound - growthOf(o)*o.state.Baseline.Self; expected < o.Expected {
			o.useBaseline(expected)
		}
	}
}
