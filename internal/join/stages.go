package join

import (
	"slices"
	"time"

	"monitord/internal/model"
	"monitord/internal/profile"
)

const (
	// maxStagesPerSet bounds the number of stages into which splitByKernels splits one set of ranks.
	maxStagesPerSet = 64
	// largeMessageBytes separates gradients from losses, norms and metrics.
	largeMessageBytes = 1 << 20
	// maxEmbeddingGroupSize is the largest number of stages that share a tied embedding.
	maxEmbeddingGroupSize = 3
	// Two ranks do different work if their kernel counts differ by more than the ratio, or if more than the
	// fraction of their kernel time is in kernels that the other does not run.
	stageCountRatio, stageUnsharedFraction   = 1.5, 0.5
	strictCountRatio, strictUnsharedFraction = 1.1, 0.01
)

// assignStages sets each rank's Stage. Stages are inferred again when FrameCount is a power of two or a
// multiple of 64, whenever a rank has no stage, and from then on until a frame is complete.
func (j *Joiner) assignStages(frame *Frame, states []*rankState) {
	isDeclared := !slices.ContainsFunc(frame.Ranks, func(r RankStep) bool { return r.Stage == profile.Unknown })
	frame.AmbiguousStages = !isDeclared && hasUnidentifiedTransfers(frame)
	isDue := j.FrameCount&(j.FrameCount-1) == 0 || j.FrameCount%64 == 0
	isComplete := len(frame.Missing) == 0 && !slices.ContainsFunc(frame.Ranks, func(r RankStep) bool { return r.Partial })
	if isDue && isComplete || j.HasProvisionalStages || slices.ContainsFunc(states, func(s *rankState) bool { return s.Stage == profile.Unknown }) {
		j.HasProvisionalStages = !isComplete
		var roots []int
		if isDeclared {
			roots = groupByKey(frame, func(r *RankStep) uint64 { return uint64(r.Stage) })
		} else {
			roots = inferStages(frame)
		}
		for i, root := range roots {
			states[i].Stage = frame.Ranks[root].Rank
		}
	}
	numbers := make(map[int]int)
	for i, s := range states {
		if _, known := numbers[s.Stage]; !known {
			numbers[s.Stage] = len(numbers)
		}
		frame.Ranks[i].Stage = numbers[s.Stage]
	}
	frame.Stages = len(numbers)
}

// hasUnidentifiedTransfers reports whether a pipeline may exist whose stages the transfers do not identify:
// device traces lack all communication, or batches of sends and receives have no group.
func hasUnidentifiedTransfers(frame *Frame) bool {
	if !slices.ContainsFunc(frame.Ranks, func(r RankStep) bool { return r.Capabilities.Has(model.HasComm) }) {
		return frame.Ranks[0].Capabilities.Has(model.HasDevice)
	}
	return hasUnnamedTransfers(frame) && !hasDirectedTransfers(frame)
}

func hasUnnamedTransfers(frame *Frame) bool {
	return slices.ContainsFunc(frame.Groups, func(g GroupStep) bool { return g.PointToPoint && g.Name == "" })
}

// hasDirectedTransfers reports whether the first rank records individual sends or receives.
func hasDirectedTransfers(frame *Frame) bool {
	return slices.ContainsFunc(frame.Ranks[0].Collectives, func(c model.Collective) bool {
		return c.Op == profile.Send || c.Op == profile.Recv
	})
}

// groupByKey returns, for each rank, the index of the lowest rank with the same key.
func groupByKey(frame *Frame, keyOf func(*RankStep) uint64) []int {
	roots, first := make([]int, len(frame.Ranks)), make(map[uint64]int)
	for i := range frame.Ranks {
		key := keyOf(&frame.Ranks[i])
		if _, known := first[key]; !known {
			first[key] = i
		}
		roots[i] = first[key]
	}
	return roots
}

// inferStages returns, for each rank, the index of its stage's lowest rank. Ranks are separated only by
// positive evidence: transfers between them, or different kernels on both sides.
func inferStages(frame *Frame) []int {
	var roots []int
	switch {
	case hasUnnamedTransfers(frame) && hasDirectedTransfers(frame):
		roots = groupBySchedule(frame)
	case slices.ContainsFunc(frame.Groups, func(g GroupStep) bool { return g.PointToPoint }):
		roots = groupPipelineRanks(frame)
	case !frame.Ranks[0].Capabilities.Has(model.HasCompute):
		roots = groupBySubgroups(frame)
	default:
		roots = make([]int, len(frame.Ranks))
	}
	hasUnseenPeer := slices.ContainsFunc(frame.Groups, func(g GroupStep) bool { return g.PointToPoint && len(g.Members) == 1 })
	return splitByKernels(frame, roots, frame.AmbiguousStages || hasUnseenPeer)
}

// hashSchedule hashes the sequence of a rank's sends and receives, which its position in a pipeline
// determines.
func hashSchedule(r *RankStep) (hash uint64) {
	const fnvPrime = 1099511628211
	for _, c := range r.Collectives {
		if c.Op.PointToPoint() {
			hash = (hash ^ uint64(c.Op)) * fnvPrime
		}
	}
	return hash
}

// groupBySchedule serves transfers that name neither group nor peer, as gloo's. Replicas of a stage have
// the same schedule, but so can several middle stages. The smallest such class is one stage. Ranks are laid
// out on a mesh, so every other stage is that set of ranks plus an offset.
func groupBySchedule(frame *Frame) []int {
	classes := groupByKey(frame, hashSchedule)
	sizes := make([]int, len(classes))
	for _, class := range classes {
		sizes[class]++
	}
	smallest := 0
	for class, size := range sizes {
		if size > 0 && size < sizes[smallest] {
			smallest = class
		}
	}
	var offsets []int
	for i, class := range classes {
		if class == smallest {
			offsets = append(offsets, i-smallest)
		}
	}
	roots := slices.Repeat([]int{-1}, len(classes))
	for i, class := range classes {
		if roots[i] >= 0 {
			continue
		}
		for _, offset := range offsets {
			if member := i + offset; member < len(classes) && classes[member] == class && roots[member] < 0 {
				roots[member] = i
			}
		}
	}
	return roots
}

// groupPipelineRanks joins the members of each collective group, unless two of them are stages of one
// pipeline. Transfers within a stage, such as those of ring attention or an all-to-all, are no evidence of
// that: their ranks run the same program and reduce gradients together.
func groupPipelineRanks(frame *Frame) []int {
	pipelines, stages := newDisjointSets(len(frame.Ranks)), newDisjointSets(len(frame.Ranks))
	for _, g := range frame.Groups {
		if g.PointToPoint && g.Name != "" {
			pipelines.unionAll(g.Members)
		}
	}
	for i := range frame.Groups {
		g := &frame.Groups[i]
		if g.PointToPoint && g.Name != "" {
			continue
		}
		if pipelines.areDisjoint(g.Members) || !g.PointToPoint && reducesGradients(frame, g) && haveSameProgram(frame, g.Members) {
			stages.unionAll(g.Members)
		}
	}
	return stages.roots()
}

// haveSameProgram reports whether members run the same schedule and the same set of kernels.
func haveSameProgram(frame *Frame, members []int) bool {
	first := &frame.Ranks[members[0]]
	schedule := hashSchedule(first)
	return !slices.ContainsFunc(members[1:], func(i int) bool {
		return hashSchedule(&frame.Ranks[i]) != schedule || frame.Ranks[i].Shape != first.Shape
	})
}

// groupBySubgroups serves a feed of collectives, which may omit a pipeline's transfers. Ranks are peers if
// a subgroup with several collectives per step links them, or a group that reduces gradients.
func groupBySubgroups(frame *Frame) []int {
	stages := newDisjointSets(len(frame.Ranks))
	hasSubgroup := slices.ContainsFunc(frame.Groups, func(g GroupStep) bool { return isSubgroup(frame, &g) })
	for i := range frame.Groups {
		g := &frame.Groups[i]
		isLinked := reducesGradients(frame, g)
		if isSubgroup(frame, g) {
			isLinked = isLinked || countCollectives(frame, g, 0) > 1
		} else if !hasSubgroup {
			// Data parallelism is then the only layout besides a pipeline, whose job-wide messages are few and small.
			isLinked = countCollectives(frame, g, minGradientBytes) > 0 || countCollectives(frame, g, minBucketBytes) > 1 ||
				countCollectives(frame, g, 1) == 0
		}
		if isLinked {
			stages.unionAll(g.Members)
		}
	}
	if len(frame.Groups) == 0 {
		return make([]int, len(frame.Ranks))
	}
	return stages.roots()
}

// A job-wide collective is classified as a reduction of gradients if it has minGradientBytes, or if several have
// minBucketBytes.
const (
	minGradientBytes = 8 << 20
	minBucketBytes   = 8 << 10
)

func isSubgroup(frame *Frame, g *GroupStep) bool {
	return len(g.Members) > 1 && max(len(g.Members), g.Size) < max(len(frame.Ranks), frame.World)
}

// countCollectives counts a group's operations of at least minBytes. It is the upper median over the members,
// since any one of them may have lost its records.
func countCollectives(frame *Frame, g *GroupStep, minBytes int64) int {
	counts := make([]int, len(g.Members))
	for i, member := range g.Members {
		summary := frame.Ranks[member].StepSummary
		for _, c := range summary.Collectives {
			if c.Bytes >= minBytes && summary.Groups[c.Group].Name == g.Name {
				counts[i]++
			}
		}
	}
	slices.Sort(counts)
	return counts[len(counts)/2]
}

// reducesGradients reports whether a group runs several collectives of at least largeMessageBytes per step. One
// is enough if the group is neither the whole job nor as small as a tied embedding's.
func reducesGradients(frame *Frame, g *GroupStep) bool {
	isOneEnough := len(g.Members) > maxEmbeddingGroupSize && len(g.Members) < len(frame.Ranks)
	largeCount := countCollectives(frame, g, largeMessageBytes)
	return largeCount > 1 || largeCount == 1 && isOneEnough
}

// splitByKernels splits each set into ranks that run the same kernels. strict tightens the tolerances, for
// input whose groups do not identify the pipeline.
func splitByKernels(frame *Frame, roots []int, strict bool) []int {
	kinds := make(map[int][]int)
	for i, root := range roots {
		index := slices.IndexFunc(kinds[root], func(other int) bool {
			return haveSameKernels(frame.Ranks[i].StepSummary, frame.Ranks[other].StepSummary, strict)
		})
		switch {
		case index >= 0:
			roots[i] = kinds[root][index]
		case len(kinds[root]) < maxStagesPerSet:
			kinds[root] = append(kinds[root], i)
			fallthrough
		default:
			roots[i] = i
		}
	}
	return roots
}

// haveSameKernels ignores kernels that only one of the ranks adds, unless strict is set.
func haveSameKernels(a, b *model.StepSummary, strict bool) bool {
	if a.KernelCount == 0 || b.KernelCount == 0 {
		return true
	}
	// A launch without a device record is a kernel that the trace lost.
	countA, countB := a.KernelCount+a.Unmatched, b.KernelCount+b.Unmatched
	countRatio := min(ratio(a.KernelCount, b.KernelCount), ratio(countA, countB))
	var onlyA, onlyB float64
	if a.Shape != b.Shape {
		onlyA, onlyB = unsharedKernelFraction(a, b), unsharedKernelFraction(b, a)
	}
	if strict {
		return countRatio <= strictCountRatio && max(onlyA, onlyB) <= strictUnsharedFraction
	}
	hasSameCollectives := len(a.Collectives) > 0 && len(a.Collectives) == len(b.Collectives)
	return (hasSameCollectives || countRatio <= stageCountRatio) && min(onlyA, onlyB) <= stageUnsharedFraction
}

func ratio(a, b int) float64 { return float64(max(a, b)) / float64(min(a, b)) }

// unsharedKernelFraction returns the fraction of a's kernel time in kernels that b does not run.
func unsharedKernelFraction(a, b *model.StepSummary) float64 {
	var unshared, total time.Duration
	for _, k := range a.Kernels {
		total += k.Time
		if model.TimeOf(b.Kernels, k.Name) == 0 {
			unshared += k.Time
		}
	}
	return float64(unshared) / float64(max(total, 1))
}
