// Package aggregate reduces one rank's records to one summary per step. It does not depend on other ranks'
// data.
package aggregate

import (
	"cmp"
	"math"
	"slices"

	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/stat"
)

const (
	// maxOpenRecords bounds the records that an Aggregator buffers. A larger step is emitted as partial
	// summaries, which produce metrics and no alerts.
	maxOpenRecords = 1 << 20
	// A stream whose markers stop, as in an evaluation, is flushed earlier: at maxUnmarkedSteps times the
	// record count of its last step, and at least minFlushRecords.
	maxUnmarkedSteps = 8
	minFlushRecords  = 1 << 15
)

// Emit receives a closed step and its records, which are unordered and valid only during the call. The
// receiver owns the summary.
type Emit func(summary *model.StepSummary, records []profile.Record)

// Aggregator reduces one stream's records to summaries. Its output depends only on the sequence of
// records, and not on how they were batched.
type Aggregator struct {
	stream *profile.Stream
	emit   Emit
	state  aggregatorState

	open []profile.Record
	// metadata[i] describes open[i].
	metadata []recordMetadata
	// maxOpen is maxOpenRecords, except in tests.
	maxOpen int
	// replay is set while records from before a checkpoint are replayed.
	replay *Checkpoint

	launches      []int32 // indexes into open, by Corr
	order         []int32 // indexes into open, by step
	seriesRecords [][]profile.Record
	seriesStep    stepBuffers
	summarizer    stepSummarizer
}

// aggregatorState is the Aggregator's persisted state, apart from its open records.
type aggregatorState struct {
	RecordCount int64 `cbor:"Added"`
	// HasMarkers is set after the stream's first step marker, and HasRanges after its first range.
	HasMarkers bool `cbor:"Marked"`
	HasRanges  bool `cbor:"Annotated"`
	// LastClosed is the newest closed step. ClosedCount counts the closed steps.
	LastClosed  stepBoundary `cbor:"Last"`
	ClosedCount int64        `cbor:"Closed"`
	// Boundaries holds the open steps in time order. They do not nest.
	Boundaries []stepBoundary `cbor:"Marks"`
	// DeviceEnds holds the end of each open step's DeviceStep record.
	DeviceEnds map[int64]int64 `cbor:"DeviceEnds"`
	// FlushedUntil is the time up to which records were last flushed because of a limit, or zero.
	FlushedUntil int64 `cbor:"CutAt"`
	// LastMarkerOrdinal is RecordCount at the newest marker, and RecordsPerStep its difference from the
	// previous marker's.
	LastMarkerOrdinal int64 `cbor:"MarkedAt"`
	RecordsPerStep    int64 `cbor:"StepRecords"`
	// WindowEnd is the end of the device time that closed steps cover.
	WindowEnd int64 `cbor:"WindowEnd"`
	ClockMHz  int   `cbor:"ClockMHz"`
	PeakMHz   int   `cbor:"PeakMHz"`
	HasDevice bool  `cbor:"HasDevice"`

	EventClock        eventClock         `cbor:"Time"`
	ScanLimiter       scanLimiter        `cbor:"Thrift"`
	Watermarks        watermarkTracker   `cbor:"Arrival"`
	PeriodSegmenter   periodSegmenter    `cbor:"Pattern"`
	Template          launchTemplate     `cbor:"Template"`
	SequenceSegmenter *sequenceSegmenter `cbor:"Counters,omitempty"`
}

// stepBoundary is the interval of a step, in issue time.
type stepBoundary struct {
	Number int64                `cbor:"Number"`
	Source model.BoundarySource `cbor:"Cover"`
	// Partial is set for an interval that is not a complete step.
	Partial bool  `cbor:"Partial"`
	Start   int64 `cbor:"Start"`
	End     int64 `cbor:"End"`
	// deviceEnd is, for the gap before a marked step, the previous step's end on the device.
	deviceEnd int64
}

// recordMetadata holds the derived properties of an open record.
type recordMetadata struct {
	ordinal int64
	// issuedAt is when the host issued the record's work. It determines the record's step.
	issuedAt int64
	// queuedAt is when a device record's launch returned.
	queuedAt int64
	// paired is set on a launch and a device record with the same Corr.
	paired bool
	// hasLaunchTime is set when issuedAt is a launch's time and not the device record's start.
	hasLaunchTime bool
	// target is the index of a paired launch's device record.
	target int32
}

// New returns an Aggregator for a tailed stream, and installs it as s.Drain.
func New(s *profile.Stream, emit Emit) *Aggregator {
	agg := &Aggregator{stream: s, emit: emit, maxOpen: maxOpenRecords}
	agg.summarizer.names = &s.Names
	s.Drain = agg.addRecords
	return agg
}

// RecordCount returns the number of records received.
func (agg *Aggregator) RecordCount() int64 { return agg.state.RecordCount }

func (agg *Aggregator) addRecords(records []profile.Record) {
	s := &agg.state
	for i := range records {
		r := &records[i]
		s.RecordCount++
		if agg.replay != nil {
			agg.replayRecord(r)
			continue
		}
		if !hasValidTimes(r) || !agg.admitRecord(r) {
			continue
		}
		agg.appendRecord(r)
		s.selectSegmenter().observe(agg, r)
		if len(agg.open) >= min(minFlushRecords, agg.maxOpen) {
			agg.enforceRecordLimit()
		}
	}
}

// admitRecord reports whether r is consistent with the event clock. After a discontinuity (a long pause or
// a clock reset) it closes all open steps and resets the state.
func (agg *Aggregator) admitRecord(r *profile.Record) bool {
	s := &agg.state
	if s.EventClock.OutlierCount >= clockResetThreshold {
		s.selectSegmenter().finish(agg)
		*s = aggregatorState{RecordCount: s.RecordCount, HasMarkers: s.HasMarkers, FlushedUntil: r.End}
	}
	if s.EventClock.Now == 0 && r.Kind == profile.Comm && r.Seq != profile.NoSeq {
		s.SequenceSegmenter = &sequenceSegmenter{}
	}
	return s.EventClock.admit(r.End)
}

// appendRecord appends r to the open records and updates the state that depends on its kind.
func (agg *Aggregator) appendRecord(r *profile.Record) {
	s := &agg.state
	if count := len(agg.open); count == cap(agg.open) {
		// Doubling allocates less than half as much in total as append's growth by a quarter.
		agg.open, agg.metadata = slices.Grow(agg.open, count), slices.Grow(agg.metadata, count)
	}
	agg.open = append(agg.open, *r)
	agg.metadata = append(agg.metadata, recordMetadata{ordinal: s.RecordCount - 1})
	switch r.Kind {
	case profile.Step:
		agg.addStepMarker(r)
	case profile.DeviceStep:
		if s.DeviceEnds == nil {
			s.DeviceEnds = make(map[int64]int64)
		}
		s.DeviceEnds[r.Seq] = max(s.DeviceEnds[r.Seq], r.End)
	case profile.Range:
		s.HasRanges = true
	case profile.Compute:
		s.HasDevice = true
		if !s.HasMarkers && agg.summarizer.lookupLabel(r.Name).isOptimizer {
			s.PeriodSegmenter.observeOptimizer(s.RecordCount)
		}
	default:
	}
}

// addStepMarker inserts the step that r marks. Of two nested markers the inner one is kept, unless both
// have the same number, in which case they are merged.
func (agg *Aggregator) addStepMarker(r *profile.Record) {
	s := &agg.state
	if !s.HasMarkers {
		s.HasMarkers, s.Boundaries = true, s.Boundaries[:0]
	}
	boundary := stepBoundary{Number: r.Seq, Source: model.Marked, Start: r.Start, End: r.End}
	if boundary.End == boundary.Start || boundary.Number < 0 || s.isClosed(&boundary) {
		return
	}
	index, _ := slices.BinarySearchFunc(s.Boundaries, boundary, func(a, b stepBoundary) int {
		return cmp.Or(cmp.Compare(a.Start, b.Start), cmp.Compare(b.End, a.End))
	})
	for i := max(index-1, 0); i < min(index+1, len(s.Boundaries)); i++ {
		if near := &s.Boundaries[i]; near.duplicates(&boundary) {
			near.Start, near.End = min(near.Start, boundary.Start), max(near.End, boundary.End)
			return
		}
	}
	if index < len(s.Boundaries) && boundary.contains(&s.Boundaries[index]) {
		return
	}
	from := index
	for from > 0 && s.Boundaries[from-1].contains(&boundary) {
		from--
	}
	s.Boundaries = slices.Replace(s.Boundaries, from, index, boundary)
	s.LastMarkerOrdinal, s.RecordsPerStep = s.RecordCount, s.RecordCount-s.LastMarkerOrdinal
}

// isClosed reports whether boundary precedes, contains or duplicates the last closed step.
func (s *aggregatorState) isClosed(boundary *stepBoundary) bool {
	last := &s.LastClosed
	return s.ClosedCount > 0 && (boundary.End <= last.End || last.Source == model.Marked && (boundary.contains(last) || boundary.duplicates(last)))
}

func (boundary *stepBoundary) contains(other *stepBoundary) bool {
	return boundary.Start <= other.Start && other.End <= boundary.End
}

// duplicates reports whether boundary and other are overlapping markers of one step, from two threads.
func (boundary *stepBoundary) duplicates(other *stepBoundary) bool {
	return boundary.Number == other.Number && boundary.Start <= other.End && other.Start <= boundary.End
}

// Finish closes all open steps at the end of the stream.
func (agg *Aggregator) Finish() {
	agg.stream.Flush()
	agg.replay = nil
	agg.state.selectSegmenter().finish(agg)
}

// closeStream closes the open steps of a tailed stream, whose last records may be missing.
func (agg *Aggregator) closeStream() {
	s := &agg.state
	for len(s.Boundaries) > 0 {
		agg.pairLaunches()
		steps := s.closeBatchSize()
		counts, _ := agg.countRecords(steps)
		agg.closeCountedSteps(steps, counts, !agg.stream.Finished)
	}
	agg.closeAll()
}

// closeAll closes all steps, and emits the remaining records as an unsegmented summary.
func (agg *Aggregator) closeAll() {
	s := &agg.state
	s.selectSegmenter().findBoundaries(agg, true)
	agg.pairLaunches()
	rest := newPartialBoundary(math.MaxInt64)
	rest.Partial = s.ClosedCount > 0 || len(s.Boundaries) > 0 || s.FlushedUntil != 0
	s.Boundaries = append(s.Boundaries, rest)
	agg.closeSteps(len(s.Boundaries))
}

func newPartialBoundary(end int64) stepBoundary {
	return stepBoundary{Number: profile.Unknown, Source: model.Unsegmented, Partial: true, End: end}
}

// enforceRecordLimit keeps a tailed stream's open records within their bounds.
func (agg *Aggregator) enforceRecordLimit() {
	s := &agg.state
	limit := min(agg.maxOpen, s.selectSegmenter().recordLimit())
	switch {
	case len(agg.open) >= limit:
		agg.closeBefore(math.MaxInt64)
		if len(agg.open) > limit/2 {
			agg.flushOlderHalf()
		}
	case s.HasMarkers && s.ClosedCount > 0 && len(s.Boundaries) == 0 &&
		int64(len(agg.open)) >= maxUnmarkedSteps*s.RecordsPerStep:
		agg.flushOlderHalf()
	}
}

// closeBefore closes the steps whose successors end before t. A step's kernels can run during the next
// step, but rarely after it.
func (agg *Aggregator) closeBefore(t int64) {
	s := &agg.state
	s.selectSegmenter().findBoundaries(agg, false)
	ready := 0
	for ready+1 < len(s.Boundaries) && s.Boundaries[ready+1].End < t {
		ready++
	}
	if ready > 0 {
		agg.pairLaunches()
		agg.closeSteps(ready)
	}
}

// flushOlderHalf closes the older half of the open records: complete steps normally, and the remainder as
// a partial summary.
func (agg *Aggregator) flushOlderHalf() {
	s := &agg.state
	agg.pairLaunches()
	times := make([]int64, len(agg.metadata))
	for i := range agg.metadata {
		times[i] = agg.metadata[i].issuedAt
	}
	flushed, index := newPartialBoundary(stat.Median(times)+1), 0
	for index < len(s.Boundaries) && s.Boundaries[index].End <= flushed.End {
		index++
	}
	s.Boundaries = slices.Insert(s.Boundaries, index, flushed)
	agg.closeSteps(index + 1)
	s.FlushedUntil, s.Watermarks.Waiting = flushed.End, false
}
