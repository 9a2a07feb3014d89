package join

import (
	"cmp"
	"slices"
	"time"

	"monitord/internal/model"
	"monitord/internal/stat"
)

const (
	// WarmUpSteps is the number of an attempt's first steps that may compile and autotune.
	WarmUpSteps = 1
	// maxKernelCountRatio is the ratio up to which two steps count as the same work.
	maxKernelCountRatio = 1.25
)

// IsComplete reports whether the rank's summary covers exactly the frame's step.
func (r RankStep) IsComplete() bool { return !r.Partial && !r.Misaligned }

// IsSimilarKernelCount reports whether two steps ran about the same number of kernels.
func IsSimilarKernelCount(a, b int) bool {
	return float64(max(a, b)) <= maxKernelCountRatio*float64(min(a, b))
}

// IsSingleRankJob reports whether the frame's only rank is the whole job.
func (f *Frame) IsSingleRankJob() bool {
	return len(f.Ranks) == 1 && f.World <= 1 && len(f.Missing) == 0
}

// AssignPeers sets f.Comparable, and each rank's ComparedTime and Peer. It requires the stages.
func (f *Frame) AssignPeers() {
	required := model.HasComm
	if slices.ContainsFunc(f.Ranks, func(r RankStep) bool { return r.Capabilities.Has(model.HasCompute) }) {
		required = model.HasCompute
	}
	f.Comparable = make([][]int, f.Stages)
	for i := range f.Ranks {
		r := &f.Ranks[i]
		r.ComparedTime, r.Peer = f.measureComparedTime(r.StepSummary), nil
		if r.IsComplete() && r.Capabilities.Has(required) {
			f.Comparable[r.Stage] = append(f.Comparable[r.Stage], i)
		}
	}
	for s := range f.Comparable {
		stage := f.filterByKernelCount(f.Comparable[s])
		slices.SortStableFunc(stage, func(a, b int) int { return cmp.Compare(f.Ranks[a].ComparedTime, f.Ranks[b].ComparedTime) })
		f.Comparable[s] = stage
		if len(stage) < 2 {
			continue
		}
		quantile := (len(stage) - 1) / 2
		if f.AmbiguousStages {
			quantile = (len(stage) - 1) * 3 / 4
		}
		for position, i := range stage {
			if quantile >= position {
				f.Ranks[i].Peer = &f.Ranks[stage[quantile+1]]
			} else {
				f.Ranks[i].Peer = &f.Ranks[stage[quantile]]
			}
		}
	}
}

// measureComparedTime returns the part of a step that cannot be waiting for another rank, as far as the
// input shows, without checkpoints, evaluation and compilation.
func (f *Frame) measureComparedTime(s *model.StepSummary) time.Duration {
	if !s.Capabilities.Has(model.HasCompute) {
		return f.Duration - s.Comm
	}
	if s.Capabilities.Has(model.HasComm) || f.IsSingleRankJob() {
		return s.SelfTime() - s.ScheduledIdle()
	}
	// Communication is unrecorded, so it may be any idle time that is not marked, and any host operator.
	marked := model.TimeOf(s.IdleIn, model.CauseLoader) + model.TimeOf(s.IdleIn, model.CauseGC)
	if s.Capabilities.Has(model.HasDevice) {
		return s.Compute + marked
	}
	return marked
}

// filterByKernelCount drops the ranks whose kernel count is far from their stage's median, which indicates
// lost records or a wrong step boundary. In a marked step, additional kernels are real work.
func (f *Frame) filterByKernelCount(stage []int) []int {
	var counts []int
	for _, i := range stage {
		if count := f.Ranks[i].KernelCount; count > 0 {
			counts = append(counts, count)
		}
	}
	median := stat.Median(counts)
	return slices.DeleteFunc(stage, func(i int) bool {
		r := &f.Ranks[i]
		hasTotalsOnly := r.KernelCount == 0 && r.Compute != 0 // a producer's own breakdown
		hasExtraWork := r.KernelCount > median && r.Boundary == model.Marked && r.Capabilities.Has(model.HasComm)
		return !hasTotalsOnly && !hasExtraWork && !IsSimilarKernelCount(r.KernelCount, median)
	})
}

// mayBeWarmUp reports whether a rank idles or waits for most of the step, or has no device records to show it.
func (f *Frame) mayBeWarmUp() bool {
	return slices.ContainsFunc(f.Ranks, func(r RankStep) bool {
		return !r.Capabilities.Has(model.HasDevice) || 2*(r.Idle()+r.Wait) > f.Duration
	})
}

// PeerSelfTimes returns, for each element of Ranks, its peer's ComparedTime, or zero if it has no peer.
func (f *Frame) PeerSelfTimes() []time.Duration {
	times := make([]time.Duration, len(f.Ranks))
	for i := range f.Ranks {
		if peer := f.Ranks[i].Peer; peer != nil {
			times[i] = peer.ComparedTime
		}
	}
	return times
}
