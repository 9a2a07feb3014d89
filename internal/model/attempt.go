package model

import "time"

// Outcome is the state of one attempt of a job. The values appear in the report.
type Outcome string

// The outcomes.
const (
	OutcomeRunning   Outcome = "running"
	OutcomeFinished  Outcome = "finished"
	OutcomeFailed    Outcome = "failed"
	OutcomeCancelled Outcome = "cancelled"
	// OutcomeUnknown is the outcome of an attempt whose output stops without stating why.
	OutcomeUnknown Outcome = "unknown"
)

// Attempt is one launch of a job's processes.
type Attempt struct {
	// Start and End are the earliest and the latest event time, or zero if the input has no
	// timestamps. All attempts of a job take them from the same clock.
	Start time.Time `cbor:"Start"`
	End   time.Time `cbor:"End"`
	// FirstStep and LastStep are profile.Unknown until the attempt completes a step.
	FirstStep int64 `cbor:"FirstStep"`
	LastStep  int64 `cbor:"LastStep"`
	// World is the declared number of ranks, or zero.
	World   int     `cbor:"World"`
	Outcome Outcome `cbor:"Outcome"`
}
