package model

import (
	"time"

	"monitord/internal/profile"
)

// Source identifies the stream that produced a Message.
type Source struct {
	Job  string       `cbor:"Job"`
	Feed profile.Feed `cbor:"Feed"`
	// Unit is the stream's profile.PathMatch.Unit.
	Unit string `cbor:"Unit"`
	profile.Origin
	// Node is the node that has relayed the message. A hub sets it on receipt.
	Node string `cbor:"-"`
}

// ResolveRank gives a source whose data states no rank its device index as its rank, or else 0.
// It has been called on the Source of every step summary that reaches the engine.
func (s *Source) ResolveRank() {
	if s.Rank < 0 {
		s.Rank = max(s.Device, 0)
	}
}

// Message is the only type that passes from ingest to the engine, within a process or through a hub. A
// message with only a Source announces a stream, so that frames wait for its rank. Processing a message is
// idempotent.
type Message struct {
	Source Source `cbor:"Source"`
	// Historic marks output that was already old when it was first read.
	Historic bool `cbor:"Historic,omitempty"`
	// State is the state of the message's stream or unit after this message.
	State StreamState `cbor:"State,omitempty"`
	// StateCause is the error text of an excluded State.
	StateCause string `cbor:"StateCause,omitempty"`
	// ArrivalTime is when the message's last record was written, in epoch nanoseconds on the reading
	// node's clock. It is set only in StreamGrowing. Records written between two reads share it.
	ArrivalTime int64 `cbor:"ArrivalTime,omitempty"`
	// Age is the reading node's time minus the file's modification time. It includes the offset of the
	// file server's clock, so it is comparable only with the Age of another file of the job.
	Age time.Duration `cbor:"Age,omitempty"`

	Summary   *StepSummary         `cbor:"Digest,omitempty"`
	Progress  *Progress            `cbor:"Progress,omitempty"`
	Logged    []profile.LogStep    `cbor:"Logged,omitempty"`
	LogEvents []profile.LogEvent   `cbor:"Notices,omitempty"`
	Dump      *profile.Dump        `cbor:"Dump,omitempty"`
	Stall     *profile.Stall       `cbor:"Stall,omitempty"`
	Problems  []profile.InputError `cbor:"Problems,omitempty"`
}

// Progress is the position of a tailed stream within a step that has not closed. Each value replaces the
// previous one.
type Progress struct {
	// Records is the stream's record count, which orders Progress values.
	Records int64 `cbor:"Records"`
	// Time is the newest event time, on the rank's clock.
	Time int64 `cbor:"Time"`
	// Step is the number of the open step, or profile.Unknown.
	Step int64 `cbor:"Step"`
	// SeesLaunches is set when the stream records launches.
	SeesLaunches bool `cbor:"SeesLaunches"`
	// Outstanding counts launches, later than the last finished one, that have
	// no device record.
	Outstanding int `cbor:"Outstanding"`
	// Lossy is set when the stream has dropped records. Overtaken counts the outstanding launches that precede
	// finished work: each is a pending asynchronous collective or a dropped record.
	Lossy     bool `cbor:"Lossy,omitempty"`
	Overtaken int  `cbor:"Overtaken,omitempty"`
	// AtComm is set when earlier steps had a collective at the index of the oldest outstanding launch, and
	// AtKernel when they had a kernel at that index.
	AtComm   bool `cbor:"AtComm"`
	AtKernel bool `cbor:"AtKernel"`
	// Awaited is the group of that collective.
	Awaited string `cbor:"Awaited"`
	// BetweenSteps is set when the rank's launches end at a step boundary, as before a checkpoint or an
	// evaluation.
	BetweenSteps bool `cbor:"BetweenSteps"`
	// Finished is set when the producer stopped cleanly.
	Finished bool `cbor:"Finished"`
	// Exhausted is set when nothing more will be read, for whatever reason.
	Exhausted bool `cbor:"Exhausted"`
}
