package engine

import (
	"cmp"
	"time"

	"monitord/detect/crash"
	"monitord/internal/model"
	"monitord/internal/profile"
)

// observeCrashEvent passes an event to the crash detector. isOwn is the result of isOwnEvent.
func (j *job) observeCrashEvent(m *model.Message, event *profile.LogEvent, attempt int, isOwn bool, now time.Time) {
	// A log with any other name may be another node's, and explain this node's failure.
	if !isOwn && containsAny(splitLogName(m.Source.Unit), auxiliaryLogWords) {
		return
	}
	j.Detectors.Crash.ObserveEvent(crash.Event{
		LogEvent: event, Source: &m.Source, Attempt: attempt, IsTrusted: isOwn,
		IsHistoric: m.Historic || j.Paging.IsCatchingUp, Arrival: now,
	})
}

// applyCrashResults records the outcomes that the crash detector has determined. An uncaught exception
// that no step follows ends the attempt without an exit report.
func (j *job) applyCrashResults() {
	t, e := &j.Attempts, &j.Evidence
	for attempt := max(t.First, t.Latest-crash.MaxAttempts); attempt <= t.Latest; attempt++ {
		record := t.getRecord(attempt)
		if outcome := j.Detectors.Crash.Outcome(attempt); outcome != model.OutcomeUnknown {
			record.Outcome = outcome
		}
		if record.TimeoutAlertID != "" && j.Detectors.Crash.HasCrashed(attempt) {
			j.Detectors.Tracker.Retract(record.TimeoutAlertID, crashTimeoutReason)
			record.TimeoutAlertID = ""
		}
	}
	if e.Exit == nil && e.LastEvent != nil && !e.isSuperseded(e.LastEvent) &&
		j.Detectors.Crash.Outcome(e.LastEventAttempt) == model.OutcomeFailed {
		j.recordExit(report{Stamp: *e.LastEvent, Attempt: e.LastEventAttempt, Reason: processFailedReason})
	}
	j.markChanged()
}

// getExitOutcome returns the outcome that Evidence.Exit and the other events of its attempt show.
func (j *job) getExitOutcome() model.Outcome {
	exit := j.Evidence.Exit
	if outcome := j.Detectors.Crash.Outcome(exit.Attempt); outcome != model.OutcomeUnknown {
		return outcome
	}
	return cmp.Or(exit.Outcome, model.OutcomeUnknown)
}

// hasCrashed reports whether the latest attempt has a failure that explains its collectives' timeouts.
func (j *job) hasCrashed() bool {
	return j.Evidence.LastEvent != nil && j.Detectors.Crash.HasCrashed(j.Evidence.LastEventAttempt)
}
