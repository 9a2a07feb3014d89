package detect

import (
	"slices"

	"monitord/detect/changepoint"
	"monitord/internal/alert"
)

// HostTimeTolerance is the ratio up to which two ranks' loader or dispatch times count as equal.
const HostTimeTolerance = 1.15

// NewSample returns the change-point sample of the current training step.
func (c *Context) NewSample(effect, excess float64) changepoint.Sample {
	return changepoint.Sample{
		At: c.FrameStart(), Effect: effect, Excess: excess, StepTime: c.StepTime, Ordinal: c.Run.TrainingStepCount,
	}
}

// Onset returns the start of an incident whose first sample is s. One that is
// present in the first training step is assumed to include the warm-up.
func (r *Run) Onset(s changepoint.Sample) alert.Position {
	if s.Ordinal <= 1 {
		return r.First
	}
	return s.At
}

// IndexSkipping converts an index into a list without its element at skipped to an index into the whole list.
func IndexSkipping(index, skipped int) int {
	if index >= skipped {
		return index + 1
	}
	return index
}

// MedianOfOthers returns the upper median of sorted without one element equal to
// value, or value if that is the only element.
func MedianOfOthers(sorted []float64, value float64) float64 {
	if len(sorted) == 1 {
		return value
	}
	skipped, _ := slices.BinarySearch(sorted, value)
	return sorted[IndexSkipping((len(sorted)-1)/2, skipped)]
}
