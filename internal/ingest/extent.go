package ingest

import (
	"time"

	"monitord/internal/model"
	"monitord/internal/profile"
)

// stepRange holds the first and last step of some output. Times are in epoch nanoseconds, or zero.
type stepRange struct {
	HasSteps  bool  `cbor:"HasSteps,omitempty"`
	FirstStep int64 `cbor:"FirstStep,omitempty"`
	LastStep  int64 `cbor:"LastStep,omitempty"`
	FirstTime int64 `cbor:"FirstTime,omitempty"`
	LastTime  int64 `cbor:"LastTime,omitempty"`
	// Stride is the difference between the last two step numbers, and StepTime the last known duration of a step.
	Stride   int64         `cbor:"Stride,omitempty"`
	StepTime time.Duration `cbor:"StepTime,omitempty"`
}

// addStep extends the range. Adding a step twice changes nothing.
func (r *stepRange) addStep(step, eventTime int64, stepTime time.Duration) {
	if !r.HasSteps {
		r.HasSteps, r.FirstStep, r.LastStep = true, step, step
	}
	if step > r.LastStep {
		r.Stride, r.LastStep = step-r.LastStep, step
	}
	if eventTime != 0 && (r.FirstTime == 0 || eventTime < r.FirstTime) {
		r.FirstTime = eventTime
	}
	r.LastTime = max(r.LastTime, eventTime)
	if stepTime > 0 {
		r.StepTime = stepTime
	}
}

// extent holds the steps and times that the output of a stream or an allocation covers. Logs and
// profiler records have separate ranges, because their timestamps may be in different zones.
type extent struct {
	Logged   stepRange `cbor:"Logged,omitzero"`
	Recorded stepRange `cbor:"Recorded,omitzero"`
	// FirstModTime and ModTime are the modification times at the first and at the latest read with steps.
	FirstModTime int64 `cbor:"FirstModTime,omitempty"`
	ModTime      int64 `cbor:"ModTime,omitempty"`
	// WriteInterval is the difference between the modification times at the last two such reads.
	WriteInterval time.Duration `cbor:"WriteInterval,omitempty"`
	// Ended is set when the output reports an end or a failure after its last step, and Interrupted
	// when that is anything but a normal end.
	Ended       bool `cbor:"Ended,omitempty"`
	Interrupted bool `cbor:"Interrupted,omitempty"`
}

func (e *extent) hasSteps() bool { return e.Logged.HasSteps || e.Recorded.HasSteps }

// addMessages extends e by messages from a file with modTime, and reports whether they held a step.
func (e *extent) addMessages(messages []model.Message, modTime int64) (hasStep bool) {
	for i := range messages {
		m := &messages[i]
		if m.Summary != nil {
			e.Recorded.addStep(m.Summary.Step, m.Summary.Start, time.Duration(m.Summary.End()-m.Summary.Start))
			hasStep = true
		}
		for step, event := range profile.InterleaveLog(m.Logged, m.LogEvents) {
			switch {
			case step != nil:
				e.Logged.addStep(step.Step, step.Time, step.StepTime)
				e.Ended, e.Interrupted, hasStep = false, false, true
			case event.Kind == profile.JobEnded:
				e.Ended, e.Interrupted = true, event.End != profile.EndFinished
			case event.Kind == profile.CollectiveTimedOut, event.Failure != nil && event.Failure.Certainty > profile.Logged:
				e.Ended, e.Interrupted = true, true
			}
		}
	}
	if hasStep && modTime > e.ModTime {
		if e.ModTime == 0 {
			e.FirstModTime = modTime
		} else {
			e.WriteInterval = time.Duration(modTime - e.ModTime)
		}
		e.ModTime = modTime
	}
	return hasStep
}

// copyTolerance is the largest difference between the modification times of files that were copied together.
const copyTolerance = int64(time.Second)

// overlaps reports whether the runs behind e and next, which both have steps, ran at the same time.
// isGrowing is set when next is being written, so that e may still be between two steps.
//
// It uses the first evidence that both have: timestamps, a resumption from a checkpoint, or modification times.
func (e *extent) overlaps(next *extent, isGrowing bool) bool {
	a, b := &e.Logged, &next.Logged
	if !a.HasSteps || !b.HasSteps {
		a, b = &e.Recorded, &next.Recorded
	}
	var nextStepDelay int64
	if isGrowing && !e.Ended {
		interval := a.StepTime * time.Duration(max(1, a.Stride))
		if interval == 0 {
			interval = e.WriteInterval
		}
		nextStepDelay = 2 * int64(interval)
	}
	switch {
	case a.FirstTime != 0 && b.FirstTime != 0:
		return a.FirstTime == b.FirstTime || b.FirstTime < a.LastTime+nextStepDelay && a.FirstTime < b.LastTime
	case isGrowing:
		return !e.Ended && next.FirstModTime <= e.ModTime+nextStepDelay
	case b.FirstStep > max(a.FirstStep, b.Stride) && b.FirstStep <= a.LastStep+2*max(1, a.Stride):
		return false
	case max(e.ModTime-next.ModTime, next.ModTime-e.ModTime) < copyTolerance:
		return !e.Interrupted
	}
	return next.estimateStart(b) < e.ModTime && e.estimateStart(a) < next.ModTime
}

// estimateStart returns the modification time that the file had at the first step of r.
func (e *extent) estimateStart(r *stepRange) int64 {
	return min(e.FirstModTime, e.ModTime-int64(r.StepTime)*(r.LastStep-r.FirstStep))
}
