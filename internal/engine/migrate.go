package engine

import (
	"time"

	"monitord/internal/codec"
	"monitord/internal/model"
	"monitord/internal/profile"
)

// format1Job holds the keys under which a job without a Lifecycle key stored its state machine.
type format1Job struct {
	ExitReason string        `cbor:"Ending"`
	EndedTime  time.Duration `cbor:"EndedFor"`
	Detectors  struct {
		EndReason  string `cbor:"Ended"`
		Inactivity struct {
			IdleTime    time.Duration `cbor:"Silence"`
			MaxGap      time.Duration `cbor:"Gap"`
			StepTime    time.Duration `cbor:"Step"`
			IsScheduled bool          `cbor:"Scheduled"`
			InOutage    bool          `cbor:"InOutage"`
		} `cbor:"Quiet"`
	} `cbor:"Judge"`
}

// migrateFormat1 derives the state machine, the attempts and the evidence of a job that was saved without them.
func (j *job) migrateFormat1(saved []byte) error {
	var old format1Job
	if err := codec.Unmarshal(saved, &old); err != nil {
		return err
	}
	inactivity := old.Detectors.Inactivity
	j.Lifecycle = lifecycle{
		Phase: phaseRunning, IdleTime: inactivity.IdleTime, MaxGap: inactivity.MaxGap, StepTime: inactivity.StepTime,
		IsScheduled: inactivity.IsScheduled, InOutage: inactivity.InOutage,
	}
	j.migrateSources()
	switch last := j.newMigratedStamp(j.Detectors.Last.Time, true); {
	case old.Detectors.EndReason != "":
		j.Lifecycle.Phase, j.Lifecycle.PhaseTime, j.Lifecycle.Outcome = phaseEnded, old.EndedTime, j.inferOutcome()
	case old.ExitReason != "":
		j.Lifecycle.Phase = phaseExiting
		j.Evidence.Exit = &report{Stamp: *last, Reason: old.ExitReason, Outcome: model.OutcomeUnknown}
	case j.Detectors.Hang.HasTimedOut:
		j.Evidence.Timeout, j.Evidence.LastEvent = &report{Stamp: *last}, last
	}
	if len(j.Detectors.Hang.Dumps) > 0 {
		j.Evidence.Dump = j.newMigratedStamp(j.Detectors.Last.Time, false)
	}
	j.HasOutput = j.hasStamp(func(*stamp) bool { return true }) || len(j.Detectors.Alerts()) > 0
	j.Paging.HasGrown = !j.Detectors.Tracker.Historic
	return nil
}

func (j *job) newMigratedStamp(eventTime int64, isLocalTime bool) *stamp {
	s := &stamp{EventTime: eventTime, IsLocalTime: isLocalTime, IsHistoric: j.Detectors.Tracker.Historic}
	if !j.LastSeen.IsZero() {
		s.ReceivedAt = j.LastSeen.UnixNano()
	}
	return s
}

// migrateSources takes each source's restart count as its attempt.
func (j *job) migrateSources() {
	t, l := &j.Attempts, &j.Logs
	t.Latest, t.Logs.Latest = l.Attempt, l.Attempt
	for feed, joiner := range j.Joiners {
		t.Latest = max(t.Latest, joiner.Attempt)
		t.Feeds[feed] = &feedCursor{FrameAttempt: joiner.Attempt, Attempt: joiner.Attempt}
		if len(joiner.Members()) > 0 || len(j.Detectors.Hang.Positions) > 0 {
			j.Evidence.Progress[feed] = j.newMigratedStamp(j.Detectors.LastStepEnd, false)
		}
	}
	t.Records = make([]attemptRecord, clampAttempt(t.Latest)+1)
	if !l.Started {
		return
	}
	last := j.newMigratedStamp(l.Time, true)
	j.Evidence.Progress[profile.TrainingLog] = last
	run := t.Logs.getOrAddRun(profile.StepLine, l.Attempt)
	run.Last = *last
	run.Span.addStep(l.Step)
	run.Span.addTime(l.Time)
}
