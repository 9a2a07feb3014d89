package profile

import (
	"fmt"
	"time"
)

// Unknown is the value of a rank, device or step that the data does not give.
const Unknown = -1

// MaxRanks bounds rank numbers and world sizes.
const MaxRanks = 1 << 20

// Origin identifies the process that wrote a stream, as far as the data states it.
type Origin struct {
	Rank   int    `cbor:"Rank"`   // global rank, or Unknown
	World  int    `cbor:"World"`  // ranks in the job, or zero
	Host   string `cbor:"Host"`   // or empty
	PID    int    `cbor:"PID"`    // or zero
	Device int    `cbor:"Device"` // or Unknown
	Stage  int    `cbor:"Stage"`  // pipeline stage where the producer declares it, or Unknown
	// OneHost is set when the producer declares that all World ranks share a host.
	OneHost bool `cbor:"OneHost,omitempty"`
	// DeviceUUID and PCIAddress identify the device independently of its index, or are empty.
	DeviceUUID string `cbor:"DeviceUUID,omitempty"`
	PCIAddress string `cbor:"PCIAddress,omitempty"`
	// SchedulerID is the scheduler's job id, such as "4815162" or "4815162_3", or empty.
	// Package ingest sets it when the path states it, and a decoder when the data does.
	SchedulerID string `cbor:"SchedulerID,omitempty"`
	// Launch is set by package ingest, before decoding, for a file under torchrun's --log-dir.
	Launch LaunchPath `cbor:"Launch,omitzero"`
}

// LaunchPath holds the components of a path AGENT/attempt_N/LOCAL_RANK/FILE under torchrun's --log-dir.
type LaunchPath struct {
	// Agent is the absolute path of the agent's directory. Each node and each invocation of
	// torchrun has its own. It is empty for any other path, and the other fields are then invalid.
	Agent     string `cbor:"Agent"`
	Attempt   int    `cbor:"Attempt"`
	LocalRank int    `cbor:"LocalRank"`
}

// Group is a communicator whose members the producer declares.
type Group struct {
	Name    string
	Purpose string // such as "dp" or "tp", or empty
	Ranks   []int  // global ranks in group order, or nil when only Size is known
	Size    int
}

// Breakdown is a step's time as the producer itself summed it. A decoder gives
// it when the input has no kernels to derive it from.
type Breakdown struct {
	Step                         int64 // or Unknown
	Compute, Comm, Overlap, Idle time.Duration
}

// Link is the traffic between two ranks over one transport during one step.
type Link struct {
	Step      int64         `cbor:"Step"` // or Unknown
	From      int           `cbor:"From"`
	To        int           `cbor:"To"`        // global ranks; To is Unknown for a rank's total
	Transport string        `cbor:"Transport"` // such as RDMA, SDMA, HCCS
	Bytes     int64         `cbor:"Bytes"`
	Transit   time.Duration `cbor:"Transit"`
	// SmallBytes and SmallTransit are the part in packets too small for the transport's bandwidth.
	SmallBytes   int64         `cbor:"SmallBytes"`
	SmallTransit time.Duration `cbor:"SmallTransit"`
	// Elapsed is the wall time of a rank's total, or zero. It is less than Transit when links run in parallel.
	Elapsed time.Duration `cbor:"Elapsed,omitempty"`
}

// InputError describes input that was skipped.
type InputError struct {
	Path    string `json:"path" cbor:"path"`
	Message string `json:"message" cbor:"message"`
}

// MaxProblems is the maximum number of problems that a Stream lists between two calls of TakeProblems.
// The rest are counted.
const MaxProblems = 20

// drainBatchSize is the number of records that are passed to Drain at a time. They fit in the L1 cache.
const drainBatchSize = 256

// Stream receives the data decoded from one rank's output: a whole file, a
// profiler directory, or a run of tailed files.
type Stream struct {
	Origin Origin
	Names  Names
	// Records holds the records that have not been drained yet.
	Records []Record
	// Drain, when set, receives batches of records, which it must not retain.
	Drain func([]Record)
	// Shift is added to the times of all the stream's records, drained or not,
	// by the aggregator. It serves formats that give their time base last.
	Shift int64

	// Variants is indexed through VariantOf.
	Variants []KernelVariant
	// Settings holds the profiler options and environment variables that the producer recorded.
	Settings map[string]string

	Groups     []Group
	Breakdowns []Breakdown
	Links      []Link
	Logged     []LogStep
	LogEvents  []LogEvent
	Dump       *Dump
	// Finished is set when the producer has recorded a clean stop.
	Finished bool
	// Detail holds format-specific data, for the exports that
	// mirror that format's own tools.
	Detail any

	problems          []InputError
	omittedErrorCount int
}

// NewStream returns a Stream whose origin is unknown.
func NewStream() *Stream {
	return &Stream{Origin: Origin{Rank: Unknown, Device: Unknown, Stage: Unknown}}
}

// Add appends a record.
func (s *Stream) Add(r *Record) {
	s.Records = append(s.Records, *r)
	if len(s.Records) >= drainBatchSize {
		s.Flush()
	}
}

// Flush passes the buffered records to Drain, if that is set.
func (s *Stream) Flush() {
	if s.Drain != nil && len(s.Records) > 0 {
		s.Drain(s.Records)
		s.Records = s.Records[:0]
	}
}

// Problemf records skipped input. The message starts with the location, as in
// "line 812: not JSON; skipped".
func (s *Stream) Problemf(path, format string, args ...any) {
	if len(s.problems) >= MaxProblems {
		s.omittedErrorCount++
		return
	}
	s.problems = append(s.problems, InputError{Path: path, Message: fmt.Sprintf(format, args...)})
}

// TakeProblems returns the problems recorded since the last call.
func (s *Stream) TakeProblems() []InputError {
	inputErrors := s.problems
	if s.omittedErrorCount > 0 {
		inputErrors = append(inputErrors, InputError{
			Path:    inputErrors[len(inputErrors)-1].Path,
			Message: fmt.Sprintf("%d more problems like these; skipped", s.omittedErrorCount),
		})
	}
	s.problems, s.omittedErrorCount = nil, 0
	return inputErrors
}
