package slowrank

import (
	"slices"

	"monitord/detect"
	"monitord/internal/join"
)

// NCCL before 2.30 records no all-to-all. If an expert group is one node, its ranks wait for a slow
// member in an unrecorded collective, and all of them appear equally slow. That collective shows in the
// noise: the ranks' self times vary together from step to step, although no recorded group explains it.

// findCoupledNodes adds a step to each rank's NodeNoise. It returns, for each rank whose
// node is synchronized by an unrecorded collective, the node's median self time.
func findCoupledNodes(f *join.Frame, stages [][]*observation) map[int]float64 {
	if hasTransfers(f) || hasIntraNodeGroup(f) {
		return nil
	}
	selfTimes := make(map[int]float64)
	for _, stage := range stages {
		nodes := make(map[string][]*observation)
		for _, o := range stage {
			key := detect.NodeKey(o.Member)
			nodes[key] = append(nodes[key], o)
		}
		for _, node := range nodes {
			if len(node) < tuning.collectives.minCoupledRanks || len(node) == len(stage) {
				continue
			}
			median := node[len(node)/2].Self // a stage is sorted by self time
			if !updateNodeNoise(node, median) {
				continue
			}
			for _, o := range node {
				selfTimes[o.Rank] = median
			}
		}
	}
	return selfTimes
}

// updateNodeNoise adds the ranks' offsets from medianSelf, and reports whether the node is coupled.
func updateNodeNoise(node []*observation, medianSelf float64) (isCoupled bool) {
	ratios := make([]float64, 0, len(node))
	for _, o := range node {
		state, offset := o.state, (o.Self-medianSelf)/o.scale
		if state.SelfNoise.Count > 0 {
			state.NodeNoise.Add(offset - state.NodeOffset)
		}
		state.NodeOffset = offset
		if state.NodeNoise.Count >= tuning.collectives.minCouplingSteps && state.stdDev() > 0 {
			ratios = append(ratios, state.NodeNoise.StdDev()/state.stdDev())
		}
	}
	return len(ratios) > 0 && lowerMedian(ratios) <= tuning.collectives.maxCoupledNoise
}

// hasIntraNodeGroup reports whether a recorded group lies within one node, as in tensor
// parallelism. Its members vary together because they share a batch, and their waits are recorded.
func hasIntraNodeGroup(f *join.Frame) bool {
	return slices.ContainsFunc(f.Groups, func(g join.GroupStep) bool {
		return len(g.Members) > 1 && !slices.ContainsFunc(g.Members[1:], func(m int) bool {
			return detect.NodeKey(f.Ranks[m].Member) != detect.NodeKey(f.Ranks[g.Members[0]].Member)
		})
	})
}
