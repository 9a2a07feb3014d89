package aggregate

import (
	"monitord/internal/codec"
	"monitord/internal/interval"
	"monitord/internal/profile"
)

// Checkpoint is the state from which a new Aggregator resumes with identical output. It holds the ordinals
// of the open records, which the caller replays, and not the records.
type Checkpoint struct {
	// OldestOrdinal is the ordinal of the oldest open record, and RecordCount that of the next new record.
	OldestOrdinal int64 `cbor:"Oldest"`
	RecordCount   int64 `cbor:"Added"`
	// Open holds the ranges of open ordinals.
	Open interval.Spans `cbor:"Open"`
	// State is encoded, so that the checkpoint shares no memory with the Aggregator.
	State []byte `cbor:"State"`
}

// Checkpoint returns the Aggregator's state.
func (agg *Aggregator) Checkpoint() Checkpoint {
	if agg.replay != nil {
		return *agg.replay
	}
	c := Checkpoint{OldestOrdinal: agg.state.RecordCount, RecordCount: agg.state.RecordCount}
	for i := range agg.metadata {
		c.Open = c.Open.Extend(interval.Span{Start: agg.metadata[i].ordinal, End: agg.metadata[i].ordinal + 1})
	}
	if len(c.Open) > 0 {
		c.OldestOrdinal = c.Open[0].Start
	}
	c.State, _ = codec.Marshal(&agg.state) // numbers and strings always encode
	return c
}

// Restore loads c into a new Aggregator. The caller must then replay the stream from ordinal next, which
// is at most c.OldestOrdinal. If c cannot be decoded, the state is reset.
func (agg *Aggregator) Restore(c Checkpoint, next int64) {
	if codec.Unmarshal(c.State, &agg.state) != nil {
		agg.state = aggregatorState{RecordCount: next}
		return
	}
	if next < c.RecordCount {
		agg.state.RecordCount, agg.replay = next, &c
	}
}

// Replaying reports whether records from before the checkpoint remain to be replayed.
func (agg *Aggregator) Replaying() bool { return agg.replay != nil }

// replayRecord buffers r if it was open at the checkpoint.
func (agg *Aggregator) replayRecord(r *profile.Record) {
	ordinal := agg.state.RecordCount - 1
	if agg.replay.Open.Within(interval.Span{Start: ordinal, End: ordinal + 1}) > 0 {
		agg.open, agg.metadata = append(agg.open, *r), append(agg.metadata, recordMetadata{ordinal: ordinal})
	}
	if agg.state.RecordCount == agg.replay.RecordCount {
		agg.replay = nil
	}
}
