package engine

import (
	"time"

	"monitord/internal/alert"
	"monitord/internal/join"
	"monitord/internal/profile"
)

// Event is a result of the Engine: one of the struct types in this file.
// Consumers must handle events in order, and must not modify them.
type Event interface{ isEvent() }

// FrameClosed carries a frame. It precedes the AlertChanged events that the frame causes.
type FrameClosed struct {
	Frame *join.Frame
	// Attempt is an index into Status.Attempts, whereas Frame.Attempt counts the restarts of one feed.
	Attempt int
}

// StepsLogged carries logged steps of one attempt. A step that several ranks log occurs once.
type StepsLogged struct {
	Job string
	// Attempt is an index into Status.Attempts.
	Attempt int
	Steps   []profile.LogStep
	// ReceivedAt is the wall time at which the steps arrived.
	ReceivedAt time.Time
}

// LogEventAccepted carries a log event of the job's own processes, in file order relative to StepsLogged.
type LogEventAccepted struct {
	Job  string
	Feed profile.Feed
	// Attempt is an index into Status.Attempts.
	Attempt int
	Event   profile.LogEvent
}

// AlertChanged reports that an alert fired, resolved, or changed its severity, ranks or Historic flag.
type AlertChanged struct {
	// Alert.Job is empty if the alert concerns all jobs.
	Alert alert.Alert
	// Frame is the frame whose evaluation caused the change, or nil.
	Frame *join.Frame
}

// AlertHeld reports a change that is withheld while the job's backlog is processed. An AlertChanged event for
// the same alert follows. Only consumers that need the alert's frames handle it.
type AlertHeld struct {
	Alert alert.Alert
	// Frame is the frame that caused the change if that is recent output, or nil.
	Frame *join.Frame
}

// ProblemsFound carries input errors.
type ProblemsFound struct {
	Job      string
	Problems []profile.InputError
}

// JobEnded reports that a job has exited or timed out. Further output can resume it.
type JobEnded struct{ Job string }

// JobEvicted reports that the Engine has deleted a job's state.
type JobEvicted struct{ Job string }

func (FrameClosed) isEvent()      {}
func (StepsLogged) isEvent()      {}
func (LogEventAccepted) isEvent() {}
func (AlertChanged) isEvent()     {}
func (AlertHeld) isEvent()        {}
func (ProblemsFound) isEvent()    {}
func (JobEnded) isEvent()         {}
func (JobEvicted) isEvent()       {}
