package driver

import (
	"time"

	"monitord/detect"
	"monitord/internal/alert"
	"monitord/internal/profile"
)

// ObserveLogStep evaluates the next step of the job's log, in the given attempt.
// readTime is used if the step has no timestamp.
func (j *Job) ObserveLogStep(s *detect.Settings, attempt int, step profile.LogStep, readTime time.Time) {
	c := j.prepareLogContext(s, attempt, &step, readTime)
	j.Log.StepCount++
	c.LogStepCount = j.Log.StepCount
	for _, d := range c.Detectors {
		d.Observe(c)
	}
}

// ObserveNonFiniteLoss evaluates a step of a log other than the job's primary one, whose loss is or was not finite.
func (j *Job) ObserveNonFiniteLoss(s *detect.Settings, attempt int, step profile.LogStep, readTime time.Time) {
	j.Log.Loss.CheckNonFinite(j.prepareLogContext(s, attempt, &step, readTime))
}

// prepareLogContext returns the context for step, which is valid until the next call.
func (j *Job) prepareLogContext(s *detect.Settings, attempt int, step *profile.LogStep, readTime time.Time) *detect.Context {
	now := alert.Position{Step: step.Step, Time: step.Time}
	if step.Time == 0 {
		now.Time = readTime.UnixNano()
	}
	if attempt != j.Log.Attempt.Number {
		j.restart(s, profile.TrainingLog, now)
		j.Log = logState{}
	}
	if j.Log.StepCount == 0 {
		j.Log.Attempt = alert.Attempt{Number: attempt, StartTime: step.Time}
	}
	j.recordStep(now)
	j.initContext(&j.logContext, s, profile.TrainingLog, now)
	j.logStep, j.logContext.LogStep = *step, &j.logStep
	return &j.logContext
}
