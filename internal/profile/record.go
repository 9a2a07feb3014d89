// Package profile defines what every input format decodes into. Each
// subpackage reads one format and computes no statistics.
package profile

// Kind is the type of a Record.
type Kind uint8

// The kinds of record. The first three ran on the device.
const (
	// Compute is a kernel that is not communication. Seq is zero, or from Stream.AddVariant.
	Compute Kind = iota + 1
	// Comm is a collective, a send or a receive. Its duration includes waiting.
	Comm
	// Copy is an asynchronous memory copy or fill.
	Copy
	// Launch is the host call that queued the device record with the same Corr.
	Launch
	// Call is any other call into the device runtime, such as a synchronise.
	Call
	// Operator is a framework operator on the host, such as aten::matmul.
	Operator
	// Range is a named span on the host: an annotation, the loader, "gc".
	Range
	// Step is one training step in host time. Seq is its number.
	Step
	// DeviceStep is the span of one step's device work. Seq is its number.
	DeviceStep
	// Clock is a sample of the device's core clock at Start. Seq is in MHz.
	Clock
)

// OnDevice reports whether records of this kind occupy the device.
func (k Kind) OnDevice() bool { return k >= Compute && k <= Copy }

// Flags qualify a Record.
type Flags uint8

const (
	// OnHost marks a Comm that ran on host threads, as gloo's do.
	OnHost Flags = 1 << iota
	// Truncated marks a record that the end of the profiling window truncated.
	Truncated
	// Untimed marks a Comm whose duration is exact but whose End is only the
	// time at which it was logged.
	Untimed
	// AICPU marks a Compute that ran on Ascend's AI CPU and not on its cores.
	AICPU
	// Retried marks a Comm that the transport had to send again.
	Retried
)

// NoSeq is the Seq of a Comm whose format does not number collectives.
const NoSeq = -1

// Record is one timed event of one rank. It holds no pointers, so that
// millions of them add no garbage collection work.
type Record struct {
	// Start and End are epoch nanoseconds on the writer's own clock.
	Start, End int64
	// Corr correlates a device record with its Launch and, if the format records it, with the Operator that issued
	// it. Zero means none.
	Corr int64
	// Seq is, for a Comm, a number that is equal on all members and unique
	// within Group and Op, or NoSeq. Other kinds give it their own meaning.
	Seq int64
	// Bytes is the size of a Comm's message, or zero when unknown.
	Bytes int64
	// Name is the type of the record: a kernel's or collective's type as the
	// format writes it, or an operator's name.
	Name Name
	// Label names this one instance, as in hcom_allReduce__210_3_1, or is zero.
	Label Name
	// Group is a Comm's communicator, or zero if unknown.
	Group Name
	// TrackID is the device stream or the host thread.
	TrackID uint32
	// Peer is one more than the index, within Group, of a send's or receive's
	// other end, or zero if unknown.
	Peer  uint32
	Kind  Kind
	Op    Op
	Flags Flags
}

// Duration is the record's length in nanoseconds.
func (r *Record) Duration() int64 { return r.End - r.Start }
