package slowrank

import (
	"cmp"

	"monitord/detect/changepoint"
)

// classTime returns the part of the self time that belongs to a class. ClassDefault is compute.
func (t timeBreakdown) classTime(class changepoint.Class) float64 {
	switch class {
	case changepoint.ClassLoader:
		return t.LoaderIdle
	case changepoint.ClassPause:
		return t.Self - t.Compute - t.LoaderIdle
	default:
		return t.Compute
	}
}

// referenceBreakdown returns the peer's times or, without a peer, the baseline.
func (o *observation) referenceBreakdown() timeBreakdown {
	if o.peer != nil {
		return o.peer.breakdown()
	}
	return o.state.Baseline
}

func (o *observation) classExcess(class changepoint.Class) float64 {
	return o.breakdown().classTime(class) - o.referenceBreakdown().classTime(class)
}

// classifyExcess returns the class with the largest excess.
func (o *observation) classifyExcess() changepoint.Class {
	largest := changepoint.ClassPause
	for _, class := range [...]changepoint.Class{changepoint.ClassLoader, changepoint.ClassDefault} {
		if o.classExcess(class) > max(o.classExcess(largest), 0) {
			largest = class
		}
	}
	return largest
}

// classNoise tracks the step-to-step variation of a rank's relative excess in one class.
type classNoise struct {
	Last  float64           `cbor:"Last"`
	Noise changepoint.Noise `cbor:"Noise"`
}

// addClassNoiseSamples records the step's excess by class. hasPrevious is false if the previous step is not
// comparable.
func (s *rankState) addClassNoiseSamples(o *observation, hasPrevious bool) {
	if o.peer == nil && s.HealthySteps == 0 {
		return
	}
	step, reference := o.breakdown(), o.referenceBreakdown()
	for class := range changepoint.ClassCount {
		noise := &s.ClassNoise[class]
		current := (step.classTime(class) - reference.classTime(class)) / o.scale
		if hasPrevious {
			noise.Noise.Add(current - noise.Last)
		}
		noise.Last = current
	}
}

// narrowToClass tests an excess against the noise of its own class, if that is lower than the noise of the
// whole self time. Uneven batches then cannot hide a slow loader, nor a noisy host a slow kernel.
func (o *observation) narrowToClass() {
	class := o.classifyExcess()
	noise := &cmp.Or(o.peer, o).state.ClassNoise[class].Noise
	stdDev := changepoint.SmallSampleFactor(float64(noise.Count)) * max(noise.StdDev(), tuning.minStdDev)
	if stdDev < o.stdDev/tuning.minNarrowingRatio {
		o.stdDev = stdDev
		o.excused += max(o.Excess()-o.classExcess(class), 0)
	}
}
