package points

import (
	"cmp"
	"time"

	"monitord/internal/profile"
)

// RecordLogSteps records a training log's steps. seen is the timestamp of steps that have none.
func (r *Recorder) RecordLogSteps(job string, steps []profile.LogStep, seen time.Time) {
	l := &r.points
	for _, s := range steps {
		l.begin("training")
		l.addTag("job", job)
		l.addInt64("step", s.Step)
		if s.StepTime > 0 {
			l.addMillis("step_time_ms", s.StepTime)
		}
		for _, number := range []struct {
			field string
			value *float64
		}{
			{"loss", s.Loss}, {"learning_rate", s.LearningRate}, {"grad_norm", s.GradNorm},
			{"loss_scale", s.LossScale}, {"throughput", s.Throughput},
		} {
			if number.value != nil {
				l.addFloat(number.field, *number.value)
			}
		}
		l.addFlag("loss_not_finite", s.Loss != nil && !isFinite(*s.Loss))
		if s.Overflow != nil {
			l.addBool("overflow", *s.Overflow)
		}
		// Steps can share a timestamp. Adding the step number as nanoseconds makes the points distinct.
		l.end(cmp.Or(s.Time, seen.UnixNano()) + s.Step%int64(10*time.Millisecond))
	}
}
