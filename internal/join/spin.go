package join

import (
	"slices"
	"time"

	"monitord/internal/model"
)

const (
	// minSpinShare is the fraction of the step by which a kernel's time must differ between two ranks.
	minSpinShare = 0.03
	// spinTolerance is the fraction of that difference within which their self times, and the kernel's end
	// times, count as equal.
	spinTolerance = 0.25
	// spinCandidateRanks is the number of ranks, by descending self time, whose kernels are examined.
	spinCandidateRanks = 3
)

// reclassifySpinningKernels turns the kernels that wait for other ranks, but were not recognized by name or
// caller, from compute into communication. It replaces the affected ranks' summaries by modified copies.
func reclassifySpinningKernels(f *Frame) {
	// A phase is no kernel, and its device time is only a lower bound, which varies with the host's lead.
	if len(f.Ranks) < 2 || !f.Ranks[0].Capabilities.Has(model.HasDevice|model.HasCompute) || f.Feed.Info().PhasesOnly {
		return
	}
	var names []string
	for _, waiter := range listLongestRanks(f) {
		for _, kernel := range waiter.Kernels {
			if float64(kernel.Time) < minSpinShare*float64(f.Duration) {
				break
			}
			if !slices.Contains(names, kernel.Name) && isSpinning(f, waiter, kernel) {
				names = append(names, kernel.Name)
			}
		}
	}
	for _, name := range names {
		for i := range f.Ranks {
			f.Ranks[i].StepSummary = moveToComm(f.Ranks[i].StepSummary, name)
		}
	}
}

// listLongestRanks returns the spinCandidateRanks complete ranks with the longest self time.
func listLongestRanks(f *Frame) []*RankStep {
	longest := make([]*RankStep, 0, spinCandidateRanks+1)
	for i := range f.Ranks {
		r := &f.Ranks[i]
		if !r.IsComplete() {
			continue
		}
		index := len(longest)
		for index > 0 && longest[index-1].SelfTime() < r.SelfTime() {
			index--
		}
		longest = slices.Insert(longest, index, r)
		longest = longest[:min(len(longest), spinCandidateRanks)]
	}
	return longest
}

// isSpinning reports whether waiter's kernel waits for a late rank. That rank runs the same kernels and
// has the same self time, but spends less of it in this kernel. Because a slow kernel beside a spinning one
// fits that too, the kernel must also end on both ranks together, which only one host's clock can show, or
// be as long on most of the stage.
func isSpinning(f *Frame, waiter *RankStep, kernel model.NameTime) bool {
	var stageSize, longCount int
	var hasLateRank, endsTogether bool
	for i := range f.Ranks {
		other := &f.Ranks[i]
		if other.Stage != waiter.Stage || !other.IsComplete() {
			continue
		}
		stageSize++
		difference := float64(kernel.Time - model.TimeOf(other.Kernels, kernel.Name))
		if difference < max(minSpinShare*float64(f.Duration), spinTolerance*float64(kernel.Time)) {
			longCount++
			continue
		}
		if other.Shape != waiter.Shape || float64((waiter.SelfTime()-other.SelfTime()).Abs()) > spinTolerance*difference {
			continue
		}
		hasLateRank = true
		if distance, known := measureEndDistance(waiter, other, kernel.Name); known {
			endsTogether = endsTogether || float64(distance)*float64(kernel.Count) < spinTolerance*difference
		}
	}
	return endsTogether || hasLateRank && 2*longCount > stageSize
}

// measureEndDistance returns the distance between a kernel's mean end times on two ranks of one host.
func measureEndDistance(a, b *RankStep, name string) (distance time.Duration, known bool) {
	hasName := func(k model.NameTime) bool { return k.Name == name }
	indexA, indexB := slices.IndexFunc(a.Kernels, hasName), slices.IndexFunc(b.Kernels, hasName)
	if a.Host != b.Host || indexB < 0 || indexA >= len(a.KernelEnds) || indexB >= len(b.KernelEnds) {
		return 0, false
	}
	return (time.Duration(int32(a.KernelEnds[indexA]-b.KernelEnds[indexB])) * time.Microsecond).Abs(), true
}

// moveToComm returns a copy of s in which the named kernel is communication. The remaining compute is
// estimated as the sum of the other kernels, within the bounds that the union allows.
func moveToComm(s *model.StepSummary, name string) *model.StepSummary {
	moved := *s
	moved.Capabilities |= model.HasComm
	index := slices.IndexFunc(s.Kernels, func(k model.NameTime) bool { return k.Name == name })
	if index < 0 {
		return &moved
	}
	moved.Kernels, moved.KernelEnds = slices.Delete(slices.Clone(s.Kernels), index, index+1), nil
	var otherTime time.Duration
	for _, k := range moved.Kernels {
		otherTime += k.Time
	}
	moved.Compute = min(s.Compute, max(otherTime, s.Compute-s.Kernels[index].Time))
	moved.Comm += s.Compute - moved.Compute
	return &moved
}
