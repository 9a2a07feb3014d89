// Package model defines the messages that pass between the stages of the
// pipeline and through the relay. Their CBOR keys are the wire format.
package model

import (
	"fmt"
	"time"

	"monitord/internal/profile"
)

// Capabilities is the set of measurements that a summary's input provides. Alerts use only those.
type Capabilities uint8

const (
	// HasCompute is set when Compute, Overlap and the idle times are known.
	HasCompute Capabilities = 1 << iota
	// HasComm is set when communication records were identified.
	HasComm
	// HasLaunches is set when device records could be paired with their launches.
	HasLaunches
	// HasDevice is set when compute is a device's kernels, not host operators.
	HasDevice
	// HasCommTimes is set when collectives' end times are exact.
	HasCommTimes
)

// Has reports whether c includes all of required.
func (c Capabilities) Has(required Capabilities) bool { return c&required == required }

// BoundarySource is the origin of a summary's start and end.
type BoundarySource uint8

const (
	// Marked is a step that the producer marked and numbered.
	Marked BoundarySource = iota
	// Inferred is one period of the stream's repeating pattern.
	Inferred
	// Unsegmented is an interval with no known relation to steps.
	Unsegmented
)

// The causes of device idle time, as named in StepSummary.IdleIn and in an alert's cause. Any other name
// there is that of a host operator or range.
const (
	CauseLoader     = "dataloader"
	CauseGC         = "gc"
	CauseCheckpoint = "checkpoint"
	CauseEval       = "evaluation"
	CauseSync       = "synchronize"
	CauseCompile    = "compile"
	CauseMemory     = "memory"
	// CauseDispatch is idle time in short gaps outside any operator or range.
	CauseDispatch = "dispatch"
	// CausePause is idle time in a long gap outside any operator or range.
	CausePause = "pause"
	// CauseQueued is idle time during which the next kernel was already launched.
	CauseQueued = "queued"
)

// NameTime is the total time of the records that share a name.
type NameTime struct {
	_     struct{} `cbor:",toarray"`
	Name  string
	Count int
	Time  time.Duration
}

// ShapedKernel is the total time of the kernels that share a name and input shapes.
type ShapedKernel struct {
	_            struct{} `cbor:",toarray"`
	Name, Shapes string
	Time         time.Duration
}

// Collective is one collective, send or receive.
type Collective struct {
	End      int64 // epoch nanoseconds on the rank's clock
	Duration time.Duration
	Bytes    int64
	Seq      int64  // or profile.NoSeq
	Peer     uint32 // as in profile.Record
	Group    uint16 // index into StepSummary.Groups
	Op       profile.Op
}

// Collectives lists collectives in the order in which they were issued.
type Collectives []Collective

// Group is a communicator that a summary's collectives ran on.
type Group struct {
	_    struct{} `cbor:",toarray"`
	Name string   // empty if unknown
	Size int      // declared members, or zero
	// Time sums the collectives' durations, including imputed durations of lost numbered ones.
	Time time.Duration
}

// StepSummary is the fixed-size aggregate of one rank's step, plus its collectives. It is stored and
// relayed: fields may be added, but their CBOR keys must not change.
type StepSummary struct {
	// Step is the step's number. For an inferred or unsegmented interval it is profile.Unknown until join
	// aligns the ranks.
	Step         int64          `cbor:"Step"`
	Boundary     BoundarySource `cbor:"Cover"`
	Capabilities Capabilities   `cbor:"Shows"`
	// Partial is set when the recording began or ended within the step.
	Partial bool `cbor:"Partial"`
	// Start is when the step began, in epoch nanoseconds on the rank's clock.
	Start int64 `cbor:"Start"`
	// Duration is the step's length on the host.
	Duration time.Duration `cbor:"Duration"`

	// Compute and Comm are the lengths of unions of intervals, and Overlap is
	// their intersection. Waiting is part of Comm.
	Compute time.Duration `cbor:"Compute"`
	Comm    time.Duration `cbor:"Comm"`
	Overlap time.Duration `cbor:"Overlap"`
	// Copies sums memory copies; ExposedCopies is their part outside compute
	// and communication.
	Copies        time.Duration `cbor:"Copies"`
	ExposedCopies time.Duration `cbor:"ExposedCopies"`
	// The device's idle time before its first record, between records, and after its last.
	LeadingIdle  time.Duration `cbor:"LeadingIdle"`
	InteriorIdle time.Duration `cbor:"InteriorIdle"`
	TrailingIdle time.Duration `cbor:"TrailingIdle"`

	// Kernels holds the kernel names with the largest total time, in descending order. Without a device it
	// holds the operators, by exclusive time.
	Kernels []NameTime `cbor:"Kernels"`
	// KernelEnds holds the mean end time of the first device kernels in Kernels, in epoch microseconds
	// modulo 2^32.
	KernelEnds []uint32 `cbor:"KernelEnds,omitempty"`
	// KernelCount counts all kernels.
	KernelCount int `cbor:"KernelCount"`
	// Shape hashes the set of kernel names: ranks that run the same operations
	// have the same one.
	Shape uint64 `cbor:"Shape"`
	// IdleIn splits the idle time by what the host was doing, largest first.
	IdleIn []NameTime `cbor:"IdleIn"`
	// HostOps holds the outermost host operators and ranges with the largest total time, in descending
	// order, whether or not the device was idle during them.
	HostOps []NameTime `cbor:"HostOps"`
	// Launches counts device records whose launch is known. Starved counts those that started immediately
	// because the launch queue was empty.
	Launches int `cbor:"Launches"`
	Starved  int `cbor:"Starved"`
	// QueueDelay sums the time from the end of a launch to the start of its work.
	QueueDelay time.Duration `cbor:"QueueDelay"`
	// Dispatch is the host time between launches, excluding long gaps, and DispatchIdle the device's idle
	// time within it. Loader is the host time in the data loader. Dispatch and Loader include time that
	// overlaps communication.
	Dispatch     time.Duration `cbor:"Dispatch"`
	DispatchIdle time.Duration `cbor:"DispatchIdle"`
	Loader       time.Duration `cbor:"Loader"`
	// RunQueue is the time for which the rank awaited a core, on a host with no more cores than ranks.
	// Without a device it is part of Comm.
	RunQueue time.Duration `cbor:"RunQueue,omitempty"`
	// Unmatched counts launches whose device record is missing, and the reverse.
	Unmatched int `cbor:"Unmatched"`

	// AICPU holds the kernels that ran on Ascend's AI CPU.
	AICPU []NameTime `cbor:"AICPU,omitempty"`
	// ShapedKernels holds the pairs of kernel name and input shapes with the largest total time, in
	// descending order. ExpertTokens counts the tokens that the expert layers' kernels received.
	ShapedKernels []ShapedKernel `cbor:"ShapedKernels,omitempty"`
	ExpertTokens  int64          `cbor:"ExpertTokens,omitempty"`
	// Settings is profile.Stream.Settings, and must not be modified.
	Settings map[string]string `cbor:"Settings,omitempty"`
	// MemoryCalls is the host time in device allocation and release calls.
	MemoryCalls time.Duration `cbor:"MemoryCalls,omitempty"`
	// ClockMHz is the mean core clock, weighted by kernel time, and PeakClockMHz the highest of the stream
	// so far. Both are zero when unknown.
	ClockMHz     int `cbor:"ClockMHz,omitempty"`
	PeakClockMHz int `cbor:"PeakClockMHz,omitempty"`
	// Retries counts collectives that the transport retransmitted.
	Retries int            `cbor:"Retries,omitempty"`
	Links   []profile.Link `cbor:"Links,omitempty"`

	Groups      []Group     `cbor:"Groups"`
	Collectives Collectives `cbor:"Colls"`
}

// End is when the step ended on the rank's clock.
func (s *StepSummary) End() int64 { return s.Start + int64(s.Duration) }

// Idle is the total time in which the device ran nothing.
func (s *StepSummary) Idle() time.Duration {
	return s.LeadingIdle + s.InteriorIdle + s.TrailingIdle
}

// ExposedComm is the communication time that does not overlap compute.
func (s *StepSummary) ExposedComm() time.Duration { return s.Comm - s.Overlap }

// SelfTime is the time that does not depend on other ranks: all except exposed communication.
func (s *StepSummary) SelfTime() time.Duration {
	if !s.Capabilities.Has(HasCompute) {
		return s.Duration - s.Comm
	}
	return s.Compute + s.ExposedCopies + s.Idle()
}

// ScheduledIdle is the idle time in checkpoints, evaluation and compilation, which is no fault.
func (s *StepSummary) ScheduledIdle() time.Duration {
	return TimeOf(s.IdleIn, CauseCheckpoint) + TimeOf(s.IdleIn, CauseEval) + TimeOf(s.IdleIn, CauseCompile)
}

// TimeOf returns the time listed under name, or zero.
func TimeOf(list []NameTime, name string) time.Duration {
	for i := range list {
		if list[i].Name == name {
			return list[i].Time
		}
	}
	return 0
}

// Validate returns an error if a decoded summary violates the invariants that consumers rely on.
func (s *StepSummary) Validate() error {
	if s.Duration < 0 || s.Boundary > Unsegmented {
		return fmt.Errorf("invalid step summary: duration %v, boundary source %d", s.Duration, s.Boundary)
	}
	for i := range s.Collectives {
		if int(s.Collectives[i].Group) >= len(s.Groups) {
			return fmt.Errorf("invalid step summary: group index %d, group count %d", s.Collectives[i].Group, len(s.Groups))
		}
	}
	return nil
}
