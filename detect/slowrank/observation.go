package slowrank

import (
	"slices"

	"monitord/detect"
	"monitord/detect/changepoint"
	"monitord/internal/join"
	"monitord/internal/model"
)

// observation is one rank's measurements in one frame. Times are nanoseconds.
type observation struct {
	detect.RankTime
	state *rankState
	// peer is the rank with the median self time among the others of the stage. It
	// is nil if there are none, or if the rank is compared with its own baseline.
	peer *observation
	// scale is the denominator of a relative excess, and minScale its lower bound.
	scale, minScale float64
	// stdDev is the noise of the relative excess.
	stdDev float64
	// excused is the part of the excess that suppression rules attribute to something else.
	excused float64
	// usesBaseline is set when Expected derives from the rank's own baseline.
	usesBaseline bool
	// hasNewBarrier is set when the step has a barrier and the previous one had none.
	hasNewBarrier bool
}

// effect returns the relative excess that the change-point test sees.
func (o *observation) effect() float64 { return (o.SelfLowerBound - o.excused - o.Expected) / o.scale }

// isSignificant reports whether an excess, in nanoseconds, is a hit at the rank's noise level.
func (o *observation) isSignificant(excess, floor float64) bool {
	t := changepoint.Thresholds{MinEffect: floor, StdDev: o.stdDev}
	return t.IsSignificant(excess / o.scale)
}

// estimator derives each rank's excess from one kind of input.
type estimator interface {
	// measure sets o's SelfLowerBound and minScale.
	measure(f *join.Frame, o *observation)
	// assignBaselines sets the expected time of ranks that have no peer, before the noise is estimated.
	assignBaselines(all []*observation, floor float64)
	// adjust applies the suppression rules, which set excused, and replaces the peer
	// by the rank's baseline where a whole stage has slowed. all is the stages' concatenation.
	adjust(c *detect.Context, stages [][]*observation, all []*observation)
	// adjustThresholds adapts the change-point thresholds to the reliability of the estimate.
	adjustThresholds(o *observation, t *changepoint.Thresholds)
}

func (d *Detector) selectEstimator(f *join.Frame) estimator {
	if slices.ContainsFunc(f.Ranks, func(r join.RankStep) bool { return r.Capabilities.Has(model.HasCompute) }) {
		return kernelEstimator{}
	}
	return &d.Collectives
}

// observeRanks returns the frame's comparable ranks by stage, each with its peer.
func (d *Detector) observeRanks(f *join.Frame, e estimator) [][]*observation {
	all := make([]observation, len(f.Ranks))
	for i := range f.Ranks {
		o := &all[i]
		o.RankStep = &f.Ranks[i]
		o.state = d.getRankState(o.Rank)
		o.IsOnlyRank = f.IsSingleRankJob()
		o.Self, o.Expected = float64(o.ComparedTime), float64(o.ComparedTime)
	}
	stages := make([][]*observation, len(f.Comparable))
	for s, indexes := range f.Comparable {
		stages[s] = make([]*observation, len(indexes))
		for position, i := range indexes {
			o := &all[i]
			stages[s][position] = o
			e.measure(f, o)
			if o.Peer != nil {
				peerIndex, _ := slices.BinarySearchFunc(f.Ranks, o.Peer.Rank, func(r join.RankStep, rank int) int { return r.Rank - rank })
				o.peer, o.Expected = &all[peerIndex], float64(o.Peer.ComparedTime)
			}
			o.scale = max(o.Expected, o.minScale, 1)
		}
	}
	return stages
}

// estimateNoise updates each rank's noise, and sets its stdDev to the median of the other ranks'.
func estimateNoise(stage []*observation) {
	stdDevs := make([]float64, len(stage))
	sampleCount := 0
	for i, o := range stage {
		o.state.addNoiseSample(o)
		stdDevs[i] = o.state.stdDev()
		sampleCount = max(sampleCount, o.state.SelfNoise.Count)
	}
	slices.Sort(stdDevs)
	// Ranks that share their batches are correlated, so four ranks count as one series, up to three.
	seriesCount := min(max(float64(len(stage))/4, 1), 3)
	factor := changepoint.SmallSampleFactor(float64(sampleCount) * seriesCount)
	for _, o := range stage {
		o.stdDev = factor * max(detect.MedianOfOthers(stdDevs, o.state.stdDev()), tuning.minStdDev)
	}
}

func isOneNode(ranks []*observation) bool {
	return !slices.ContainsFunc(ranks, func(o *observation) bool {
		return detect.NodeKey(o.Member) != detect.NodeKey(ranks[0].Member)
	})
}
