package aggregate

import (
	"sync"

	"monitord/internal/model"
	"monitord/internal/profile"
)

// fileBufferPool reuses fileBuffers across files.
var fileBufferPool sync.Pool

type fileBuffers struct {
	open            []profile.Record
	metadata        []recordMetadata
	launches, order []int32
}

// SummarizeFile aggregates the records that decode adds to s, in any order, and emits the steps in time
// order. Above half of maxOpenRecords, records spill to an unlinked file under spillDir. Nothing is
// emitted if decode fails.
func SummarizeFile(s *profile.Stream, spillDir string, decode func() error, emit Emit) error {
	return New(s, emit).aggregateFile(spillDir, decode)
}

func (agg *Aggregator) aggregateFile(spillDir string, decode func() error) error {
	s := agg.stream
	if b, ok := fileBufferPool.Get().(*fileBuffers); ok {
		agg.open, agg.metadata, agg.launches, agg.order = b.open[:0], b.metadata[:0], b.launches[:0], b.order
	}
	defer func() { fileBufferPool.Put(&fileBuffers{agg.open, agg.metadata, agg.launches, agg.order}) }()

	overflow := spillFile{dir: spillDir}
	defer overflow.close()
	s.Drain = func(records []profile.Record) {
		if len(agg.open)+len(records) > cap(agg.open) {
			// A growth factor of 4 saves copies, and untouched pages use no memory.
			capacity := min(4*len(agg.open), agg.maxOpen/2) + len(records)
			agg.open = append(make([]profile.Record, 0, capacity), agg.open...)
			agg.metadata = append(make([]recordMetadata, 0, capacity), agg.metadata...)
		}
		for i := range records {
			if hasValidTimes(&records[i]) {
				agg.appendRecord(&records[i])
			}
		}
		if len(agg.open) >= agg.maxOpen/2 {
			overflow.write(agg.open)
			agg.open, agg.metadata = agg.open[:0], agg.metadata[:0]
		}
	}
	if err := decode(); err != nil {
		return err
	}
	s.Flush()
	if overflow.isUsed() {
		if err := agg.aggregateSpilled(&overflow); err != nil {
			return err
		}
	}
	agg.closeAll()
	agg.emitBreakdownsOnly()
	return nil
}

// aggregateSpilled reads the spilled records back approximately in time order, and closes steps
// incrementally.
func (agg *Aggregator) aggregateSpilled(overflow *spillFile) error {
	overflow.write(agg.open)
	agg.open, agg.metadata = agg.open[:0], agg.metadata[:0]
	closeAt := agg.maxOpen / 2
	return overflow.read(func(records []profile.Record, next int64) {
		agg.open = append(agg.open, records...)
		agg.metadata = append(agg.metadata, make([]recordMetadata, len(records))...)
		if len(agg.open) < closeAt {
			return
		}
		agg.closeBefore(next)
		if len(agg.open) >= agg.maxOpen {
			agg.flushOlderHalf()
		}
		closeAt = min(len(agg.open)+agg.maxOpen/4, agg.maxOpen)
	})
}

// emitBreakdownsOnly emits the steps of an input that has per-step totals and no records.
func (agg *Aggregator) emitBreakdownsOnly() {
	if agg.state.ClosedCount > 0 {
		return
	}
	start := agg.stream.Shift
	for _, b := range agg.stream.Breakdowns {
		summary := &model.StepSummary{Step: b.Step, Start: start}
		if b.Step == profile.Unknown {
			summary.Boundary = model.Unsegmented
		}
		agg.addProducerMetadata(summary)
		start = summary.End()
		agg.emit(summary, nil)
	}
}
