package profile

import (
	"iter"
	"time"
)

// LogStep holds the values that a log reports for one step. A nil value was not
// reported; a reported one may be NaN or infinite.
type LogStep struct {
	// Step counts from the start of training, across epochs.
	Step int64 `cbor:"Step"`
	// Time is in epoch nanoseconds, or zero when the log has no timestamps.
	Time int64 `cbor:"Time"`
	// StepTime is the mean over the steps that the line covers, or zero.
	StepTime time.Duration `cbor:"StepTime"`

	Loss         *float64 `cbor:"Loss"`
	LearningRate *float64 `cbor:"LearningRate"`
	GradNorm     *float64 `cbor:"GradNorm"`
	LossScale    *float64 `cbor:"LossScale"`
	Throughput   *float64 `cbor:"Throughput"`
	// Overflow reports whether the optimizer skipped a step that the line covers.
	// It is nil if the log does not state it.
	Overflow *bool `cbor:"Overflow"`
	// Skipped is the number of skipped steps, or zero when the log does not count them.
	Skipped int64 `cbor:"Skipped"`
	// Source is the kind of output that the step was read from.
	Source StepSource `cbor:"Source,omitempty"`
	// PolicyLoss is set when Loss is a reinforcement learning objective, whose level shows nothing.
	PolicyLoss bool `cbor:"PolicyLoss,omitempty"`
	// ScalerUnknown is set when the trainer may use a loss scaler without logging it, so
	// that a non-finite GradNorm may be a skipped step.
	ScalerUnknown bool `cbor:"ScalerUnknown,omitempty"`
	// Supplement is set by the engine when the job's series already holds the step, and
	// this value adds only the loss or the step time. It does not count as another step.
	Supplement bool `cbor:"-"`
}

// StepSource is a kind of output that reports steps. One attempt may write several
// kinds at once, so a step that repeats in another kind is not a restart.
type StepSource uint8

// The step sources. The values are persisted.
const (
	// StepLine is a line of a text log that states its step number.
	StepLine StepSource = iota
	// EventFile is a TensorBoard event file. Its timestamps are exact epoch times.
	EventFile
	// MetricsTable is a CSV file such as Lightning's metrics.csv.
	MetricsTable
	// ProgressBar is a progress bar that counts batches, which need not equal optimizer steps.
	ProgressBar
	// AuxiliaryLine is a line without the trainer's own step number: DeepSpeed's engine line,
	// or a Trainer line with no progress bar, which is numbered by its position.
	AuxiliaryLine
)

// LogEventKind is the type of a LogEvent.
type LogEventKind uint8

// The kinds of LogEvent. The values are persisted.
const (
	// JobEnded is a trainer's, launcher's or scheduler's statement that the attempt has ended. End gives the cause.
	JobEnded LogEventKind = iota + 1
	// CollectiveTimedOut is a communication library's timeout message.
	CollectiveTimedOut
	// ProcessFailed is an error or an abnormal exit of one process. Failure describes it.
	ProcessFailed
	// AttemptStarted states that the stream's later steps and events belong to the attempt with index Attempt.
	AttemptStarted
	// CheckpointStarted and CheckpointFinished delimit the saving of a checkpoint. Some trainers log only one of them.
	CheckpointStarted
	CheckpointFinished
	// ProcessStarted gives the earliest known Time of an attempt, before its first step. It is no evidence of a restart.
	ProcessStarted
)

// EndCause is the reason for a JobEnded event.
type EndCause uint8

// The end causes. The values are persisted.
const (
	// EndUnknown is an end whose cause is not stated. It is also the value in events from state format 1.
	EndUnknown EndCause = iota
	EndFinished
	EndFailed
	EndCancelled
	// EndPreempted covers pre-emption and requeueing.
	EndPreempted
	EndTimeLimit
)

// LogEvent is a change in a job's state, as one stream reports it. It holds no log text.
type LogEvent struct {
	Kind LogEventKind `cbor:"Kind"`
	// Reason is a fixed description, such as "cancelled by Slurm".
	Reason string `cbor:"Reason"`
	// Time is in epoch nanoseconds on the stream's own clock, or zero.
	Time int64 `cbor:"Time"`
	// After is the last step that the stream reported before the event, or zero.
	After int64 `cbor:"After"`
	// Order is 1 plus the number of steps that precede the event in the same batch, or
	// zero when all do. Stream.AddEvent sets it, and InterleaveLog reads it.
	Order int `cbor:"Order,omitempty"`
	// Path and Line locate the event. Line counts from 1, and is zero when unknown.
	Path string `cbor:"Path,omitempty"`
	Line int64  `cbor:"Line,omitempty"`
	// FromTraining is set when the stream is known to be the output of a trainer or its
	// launcher. Without it, the event must not create a job.
	FromTraining bool `cbor:"FromTraining,omitempty"`
	// Source is the kind of output that the event was read from, which determines the clock of Time.
	Source StepSource `cbor:"Source,omitempty"`

	// End is set for JobEnded.
	End EndCause `cbor:"End,omitempty"`
	// Failure is set for ProcessFailed.
	Failure *Failure `cbor:"Failure,omitempty"`
	// Attempt is set for AttemptStarted. It counts from 0 at the start of the log, or is
	// the launcher's restart count where the path or the data states that.
	Attempt int `cbor:"Attempt,omitempty"`
	// Duration is the stated duration of a CheckpointFinished, or zero.
	Duration time.Duration `cbor:"Duration,omitempty"`
}

// FailureCause classifies a Failure. Except for CauseTimeout and CauseNaN, the values are the causes of the crash alert.
type FailureCause string

// The failure causes.
const (
	CauseHardware    FailureCause = "hardware"
	CauseOutOfMemory FailureCause = "out_of_memory"
	CauseDeviceError FailureCause = "device_error"
	CauseNetwork     FailureCause = "network"
	CauseStorage     FailureCause = "storage"
	CauseSignal      FailureCause = "signal"
	CauseException   FailureCause = "exception"
	// CauseTimeout is a collective's timeout, which is reported as a hang.
	CauseTimeout FailureCause = "timeout"
	// CauseNaN is an exception that a trainer raises for a non-finite loss or gradient.
	CauseNaN FailureCause = "nan"
)

// Certainty grades the evidence that a Failure ended its process.
type Certainty uint8

// The certainties, in ascending order. The values are persisted.
const (
	// Logged is an error that the process may have handled. It can only explain a failure that other evidence shows.
	Logged Certainty = iota
	// Uncaught is an unhandled exception or an abort message. It is a failure unless the job makes further progress.
	Uncaught
	// Exited is an exit status that a launcher, a scheduler or the process itself reports.
	Exited
)

// Failure describes an error or an abnormal exit of one process. NewFailure returns the empty value.
type Failure struct {
	Cause     FailureCause `cbor:"Cause"`
	Certainty Certainty    `cbor:"Certainty"`
	// Secondary is set for the usual consequences of another process's failure: a closed
	// connection, a timeout, or the launcher's termination signal.
	Secondary bool `cbor:"Secondary,omitempty"`
	// Rank is the global rank, and LocalRank the index on its host. Either may be Unknown.
	Rank      int    `cbor:"Rank"`
	LocalRank int    `cbor:"LocalRank"`
	Host      string `cbor:"Host,omitempty"`
	PID       int    `cbor:"PID,omitempty"`
	// RankInGroup is set when Rank may be the index within a process group instead of the global rank.
	RankInGroup bool `cbor:"RankInGroup,omitempty"`
	// RootCause is set when a launcher reports the exit as the first on its node.
	RootCause bool `cbor:"RootCause,omitempty"`
	// Exception is the exception's type name, such as "torch.OutOfMemoryError", or empty.
	Exception string `cbor:"Exception,omitempty"`
	// Signature is the name of the matching entry of the signature table, or empty.
	Signature string `cbor:"Signature,omitempty"`
	// ExitCode and Signal are zero when unknown.
	ExitCode int `cbor:"ExitCode,omitempty"`
	Signal   int `cbor:"Signal,omitempty"`
	// Step is the step that the error message names, or zero.
	Step int64 `cbor:"Step,omitempty"`
}

// NewFailure returns a Failure whose ranks are Unknown.
func NewFailure(cause FailureCause, certainty Certainty) *Failure {
	return &Failure{Cause: cause, Certainty: certainty, Rank: Unknown, LocalRank: Unknown}
}

// AddEvent appends event, and records its position among s.Logged.
func (s *Stream) AddEvent(event LogEvent) {
	event.Order = len(s.Logged) + 1
	s.LogEvents = append(s.LogEvents, event)
}

// InterleaveLog yields the steps and events of one batch in the order in which they
// were written. Exactly one value of each pair is not nil.
func InterleaveLog(steps []LogStep, events []LogEvent) iter.Seq2[*LogStep, *LogEvent] {
	return func(yield func(*LogStep, *LogEvent) bool) {
		stepIndex, eventIndex := 0, 0
		for stepIndex < len(steps) || eventIndex < len(events) {
			var more bool
			if eventIndex < len(events) && (stepIndex == len(steps) || events[eventIndex].precedes(stepIndex)) {
				more = yield(nil, &events[eventIndex])
				eventIndex++
			} else {
				more = yield(&steps[stepIndex], nil)
				stepIndex++
			}
			if !more {
				return
			}
		}
	}
}

func (e *LogEvent) precedes(stepIndex int) bool { return e.Order > 0 && e.Order <= stepIndex+1 }
