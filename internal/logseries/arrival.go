package logseries

import (
	"slices"
	"time"

	"monitord/internal/profile"
)

// ArrivalTimer measures the step times of one stream that states none, from when its
// lines are written. The zero value is ready to use.
type ArrivalTimer struct {
	// Step is the last step of the previous batch, and Time its arrival in epoch nanoseconds, or zero.
	Step int64 `cbor:"Step"`
	Time int64 `cbor:"Time"`
}

// Measure returns the mean step time of a batch of steps that arrived at arrivalTime, or
// zero. arrivalTime is zero for output that existed before it was read.
func (t *ArrivalTimer) Measure(steps []profile.LogStep, arrivalTime int64) time.Duration {
	if len(steps) == 0 {
		return 0
	}
	previous := *t
	last := steps[len(steps)-1].Step
	if last == previous.Step && previous.Time != 0 {
		return 0 // Another rank's copy of the line.
	}
	*t = ArrivalTimer{Step: last, Time: arrivalTime}
	hasOwnClock := slices.ContainsFunc(steps, func(step profile.LogStep) bool {
		return step.Time != 0 || step.StepTime != 0 || step.Source == profile.ProgressBar
	})
	if hasOwnClock || previous.Time == 0 || arrivalTime <= previous.Time || steps[0].Step < previous.Step || last < steps[0].Step {
		return 0
	}
	return time.Duration((arrivalTime - previous.Time) / (last - previous.Step))
}
