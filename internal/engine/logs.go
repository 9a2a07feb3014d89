package engine

import (
	"cmp"
	"slices"
	"time"

	"monitord/detect"
	"monitord/detect/crash"
	"monitord/internal/logseries"
	"monitord/internal/model"
	"monitord/internal/profile"
)

// logMerger merges a job's logs into one series of steps.
type logMerger struct {
	Files map[string]*logFile `cbor:"Files"`
	// Steps counts the distinct steps of all attempts.
	Steps int `cbor:"Steps"`
	// MinWorld is the number of ranks that the logs show the job to have at least.
	MinWorld int `cbor:"MinWorld,omitempty"`
	// Attempt is the attempt that the remaining fields describe.
	Attempt int `cbor:"Attempt"`
	// LastFile is the unit that logged the latest step.
	LastFile string `cbor:"LastFile,omitempty"`
	logseries.Series
}

// processLog applies a log's steps and events in the order in which they were written.
func (j *job) processLog(m *model.Message, now time.Time) {
	if len(m.Logged)+len(m.LogEvents) == 0 {
		return
	}
	file := j.getOrAddLogFile(m, now)
	if file == nil {
		return
	}
	arrivalStepTime := file.Arrival.Measure(m.Logged, m.ArrivalTime)
	batch := StepsLogged{Job: j.Name, ReceivedAt: now}
	flush := func() {
		if len(batch.Steps) > 0 {
			j.engine.emit(batch)
			batch.Steps = batch.Steps[len(batch.Steps):] // All batches of m share one allocation.
		}
	}
	for logged, event := range profile.InterleaveLog(m.Logged, m.LogEvents) {
		if event != nil {
			flush()
			j.processLogEvent(m, file, event, now)
			continue
		}
		step := *logged
		step.StepTime = cmp.Or(step.StepTime, arrivalStepTime)
		if !j.processLogStep(m, file, &step, now) {
			continue
		}
		if attempt := clampAttempt(file.Attempt); attempt != batch.Attempt {
			flush()
			batch.Attempt = attempt
		}
		if batch.Steps == nil {
			batch.Steps = make([]profile.LogStep, 0, len(m.Logged))
		}
		batch.Steps = append(batch.Steps, step)
	}
	flush()
}

// processLogStep evaluates a step, and reports whether it adds to the job's series.
func (j *job) processLogStep(m *model.Message, file *logFile, step *profile.LogStep, now time.Time) bool {
	l, settings, s := &j.Logs, &j.engine.settings, j.newStamp(m, step.Time, now)
	if !j.assignStepAttempt(m, file, step, &s) || file.Attempt < j.Attempts.First {
		return false
	}
	j.Detectors.Crash.ObserveStep(crash.Step{
		Attempt: file.Attempt, Unit: m.Source.Unit, Number: step.Step, Time: step.Time, Duration: step.StepTime,
	})
	if file.Attempt < l.Attempt {
		return false
	}
	if file.Attempt > l.Attempt {
		*l = logMerger{Files: l.Files, Steps: l.Steps, MinWorld: l.MinWorld, Attempt: file.Attempt}
	}
	wasStarted, previousStep := l.Started, l.Step
	result := l.Add(logseries.Stream{Unit: m.Source.Unit, Rank: file.Rank}, step, now, settings.Grace.Duration)
	isMerged := result == logseries.Merged
	if isMerged && !step.Supplement {
		l.Steps++
		if wasStarted {
			j.recordLogInterval(step, step.Step-previousStep)
		}
		j.recordLoggedProgress(m, step, s, now)
	}
	if j.Lifecycle.Phase == phaseEnded {
		return isMerged
	}
	j.prepareTracker(profile.TrainingLog)
	j.Detectors.IsProfiled = j.isProfiled(now)
	if isMerged {
		j.Detectors.ObserveLogStep(settings, l.Attempt, *step, now)
	} else if result == logseries.RankLocal {
		j.Detectors.ObserveNonFiniteLoss(settings, l.Attempt, *step, now)
	}
	return isMerged
}

// isProfiled returns the value of detect.JobState.IsProfiled.
func (j *job) isProfiled(now time.Time) bool {
	return j.engine.isLive && slices.ContainsFunc(j.feeds, func(feed profile.Feed) bool {
		latest, joiner := j.Evidence.Progress[feed], j.Joiners[feed]
		if latest == nil || j.Stopped[feed] || !joiner.IsStreaming() || joiner.FrameCount == 0 {
			return false
		}
		return j.Paging.IsCatchingUp || now.Sub(time.Unix(0, latest.ReceivedAt)) < maxFlushDelay
	})
}

// recordLogInterval updates the inputs of the inactivity timeout from a line that covers stepCount steps.
func (j *job) recordLogInterval(step *profile.LogStep, stepCount int64) {
	if step.StepTime <= 0 {
		return
	}
	if j.Detectors.Log.StepCount >= detect.WarmUpSteps {
		j.Lifecycle.StepTime = step.StepTime
	}
	if stepCount < int64(maxLogInterval/step.StepTime) {
		j.Lifecycle.MaxGap = max(j.Lifecycle.MaxGap, time.Duration(stepCount)*step.StepTime)
	}
}

func (j *job) recordLoggedProgress(m *model.Message, step *profile.LogStep, s stamp, now time.Time) {
	t, attempt := &j.Attempts, j.Logs.Attempt
	record := t.getRecord(attempt)
	record.Log.addStep(step.Step)
	record.World = max(record.World, m.Source.World)
	t.addLogTime(attempt, step.Source, step.Time)
	t.recordSchedulerID(m.Source.SchedulerID)
	j.Logs.LastFile, j.Evidence.IsCheckpointing = m.Source.Unit, false
	if timeout := j.Evidence.Timeout; timeout != nil && timeout.Unit == m.Source.Unit {
		j.dropHangEvidence(progressReason)
	}
	j.recordStamp(profile.TrainingLog, s)
	j.recordProgress(now)
}
