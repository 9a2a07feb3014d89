package logstep

import "time"

// MinCoarseSpan is the shortest span that a clock in whole seconds measures to within 10%.
const MinCoarseSpan = 10 * time.Second

// Timer derives step times from the readings of one clock. The zero value is ready to use.
type Timer struct {
	// Step and Clock are the start of the open measurement, if Started.
	Step    int64 `cbor:"Step"`
	Clock   int64 `cbor:"Clock"`
	Started bool  `cbor:"Started"`
}

// Measure returns the mean step time since the last measurement, or zero, given the
// clock in nanoseconds at step. Readings in whole seconds accumulate until they span
// MinCoarseSpan, so that short steps are measured as well as long pauses.
func (t *Timer) Measure(step, clock int64) time.Duration {
	span := time.Duration(clock - t.Clock)
	if !t.Started || step < t.Step || span < 0 {
		*t = Timer{Step: step, Clock: clock, Started: true}
		return 0
	}
	isCoarse := clock%1e9 == 0 && t.Clock%1e9 == 0
	if step == t.Step || span == 0 || isCoarse && span < MinCoarseSpan {
		return 0
	}
	mean := span / time.Duration(step-t.Step)
	t.Step, t.Clock = step, clock
	return mean
}
