package profile

import "time"

// StackFrame is one frame of a Python stack. It holds no variables and no source text.
type StackFrame struct {
	Function string `json:"function" cbor:"function"`
	File     string `json:"file" cbor:"file"`
	Line     int    `json:"line" cbor:"line"`
}

// StallActivity classifies what a stalled rank is doing.
type StallActivity uint8

// The stall activities. The values are persisted.
const (
	// Training is any position inside the training loop that has no other activity.
	Training StallActivity = iota
	Checkpointing
	Evaluating
	Compiling
	// OutsideLoop is a position before or after the training loop.
	OutsideLoop
)

// Stall is a live process's report that it has completed no step for some time. The
// process repeats it every StallInterval, and each report replaces the previous one.
type Stall struct {
	// Time is when the report was written, in epoch nanoseconds on the rank's clock.
	Time int64 `cbor:"Time"`
	// Step is the number of the open step, and Duration the time since the previous step ended.
	Step     int64         `cbor:"Step"`
	Duration time.Duration `cbor:"Duration"`
	// Idle is the time since the rank last loaded a batch, ran a backward pass or completed a wait.
	Idle     time.Duration `cbor:"Idle"`
	Activity StallActivity `cbor:"Activity,omitempty"`
	// Collective is the operation that the rank or its device is blocked in, or empty.
	Collective string `cbor:"Collective,omitempty"`
	// DeviceBusy is set when the device has unfinished work that is not known to be a collective.
	DeviceBusy bool `cbor:"DeviceBusy,omitempty"`
	// HoldsGIL is set when no Python thread of the process could run, and Stopped when a signal or a debugger stopped it.
	HoldsGIL bool `cbor:"HoldsGIL,omitempty"`
	Stopped  bool `cbor:"Stopped,omitempty"`
	// Stack is the training thread's stack, innermost frame first. It may be empty.
	Stack []StackFrame `cbor:"Stack,omitempty"`
	// Dump summarizes the Flight Recorder's ring, or is nil. Unlike a dump that PyTorch
	// writes after a timeout, it is no evidence of a hang by itself.
	Dump *Dump `cbor:"Dump,omitempty"`
}

// StallInterval is the period at which a stalled process repeats its Stall.
const StallInterval = 5 * time.Second

// InheritDump copies the dump of the same rank's previous report, which may be nil, if s has
// none and the rank has not moved since. A rank does not attach a dump to every report.
func (s *Stall) InheritDump(previous *Stall) {
	if s.Dump == nil && previous != nil && previous.Step == s.Step && s.Idle >= time.Duration(s.Time-previous.Time) {
		s.Dump = previous.Dump
	}
}
