package aggregate

import (
	"cmp"
	"fmt"
	"math"
	"os"
	"slices"
	"unsafe"

	"monitord/internal/interval"
	"monitord/internal/profile"
)

// spillBlockRecords is the number of records that are read back at a time.
const spillBlockRecords = 2048

// maxOverlap is the maximum mean fraction of one write's blocks that cover the same instant.
const maxOverlap = 1.0 / 32

// spillFile stores records on disk in blocks, and returns them approximately in start order.
type spillFile struct {
	dir    string
	file   *os.File
	blocks []spillBlock
	size   int64
	err    error
}

type spillBlock struct {
	start  int64 // of its earliest record
	offset int64
	count  int
}

func (s *spillFile) isUsed() bool { return s.file != nil || s.err != nil }

// write stores records, which it may reorder. An error is deferred until read.
func (s *spillFile) write(records []profile.Record) {
	if s.file == nil && s.err == nil {
		s.file, s.err = os.CreateTemp(s.dir, "monitord-spill-")
		if s.err == nil {
			s.err = os.Remove(s.file.Name())
		}
	}
	if s.err != nil {
		return
	}
	// Each table or thread is usually in time order already, and sorting is expensive.
	if !isNearlySorted(records) {
		slices.SortFunc(records, func(a, b profile.Record) int { return cmp.Compare(a.Start, b.Start) })
	}
	for chunk := range slices.Chunk(records, spillBlockRecords) {
		s.blocks = append(s.blocks, spillBlock{startRange(chunk).Start, s.size, len(chunk)})
		s.size += int64(len(bytesOf(chunk)))
	}
	_, s.err = s.file.Write(bytesOf(records))
}

// isNearlySorted reports whether few blocks of records overlap in time.
func isNearlySorted(records []profile.Record) bool {
	var covered float64
	for chunk := range slices.Chunk(records, spillBlockRecords) {
		covered += float64(interval.Spans{startRange(chunk)}.Length())
	}
	total := float64(interval.Spans{startRange(records)}.Length())
	return covered <= maxOverlap*float64(len(records)/spillBlockRecords)*total
}

// startRange returns the minimum and maximum start time of records.
func startRange(records []profile.Record) (span interval.Span) {
	for i := range records {
		if start := records[i].Start; i == 0 {
			span = interval.Span{Start: start, End: start}
		} else {
			span = interval.Span{Start: min(span.Start, start), End: max(span.End, start)}
		}
	}
	return span
}

// read calls take with each block and a lower bound on the start times in later blocks.
func (s *spillFile) read(take func(records []profile.Record, next int64)) error {
	slices.SortStableFunc(s.blocks, func(a, b spillBlock) int { return cmp.Compare(a.start, b.start) })
	buffer := make([]profile.Record, spillBlockRecords)
	for i := 0; i < len(s.blocks) && s.err == nil; i++ {
		b, next := s.blocks[i], int64(math.MaxInt64)
		if i+1 < len(s.blocks) {
			next = s.blocks[i+1].start
		}
		_, s.err = s.file.ReadAt(bytesOf(buffer[:b.count]), b.offset)
		if s.err == nil {
			take(buffer[:b.count], next)
		}
	}
	if s.err != nil {
		return fmt.Errorf("spill records to a temporary file: %w", s.err)
	}
	return nil
}

func (s *spillFile) close() {
	if s.file != nil {
		_ = s.file.Close() // the file is unlinked and no longer read
	}
}

// bytesOf views records as bytes. They hold no pointers, and only this process reads them back.
func bytesOf(records []profile.Record) []byte {
	size := len(records) * int(unsafe.Sizeof(profile.Record{}))
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(records))), size) //nolint:gosec // see above
}
