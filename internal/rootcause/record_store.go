package rootcause

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"monitord/internal/profile"
)

// memoryBudget is the maximum size of the packed records in memory, in bytes.
const memoryBudget = 48 << 20

// recordStore keeps every step's records, packed to about a dozen bytes each: the
// steps to explain are known only after all ranks have been read.
type recordStore struct {
	dir    string
	budget int

	mu           sync.Mutex
	file         *os.File // unlinked
	spilledBytes int64
	err          error // the first failure to write or read
}

// packedRecords is one step's records, in memory or in the store's file.
type packedRecords struct {
	data        []byte
	offset      int64
	size, count int
}

// event holds the fields of a record that the analyses use.
type event struct {
	start, end, corr int64
	name             profile.Name
	kind             profile.Kind
}

func (e *event) duration() int64 { return e.end - e.start }

// pack appends the records that explanations read to dst.
func pack(dst []byte, records []profile.Record) (data []byte, count int) {
	var start, corr int64
	for i := range records {
		r := &records[i]
		if r.Kind > profile.Range {
			continue
		}
		dst = append(dst, byte(r.Kind))
		dst = binary.AppendVarint(dst, r.Start-start)
		dst = binary.AppendVarint(dst, r.Duration())
		dst = binary.AppendVarint(dst, r.Corr-corr)
		dst = binary.AppendVarint(dst, int64(r.Name))
		start, corr = r.Start, r.Corr
		count++
	}
	return dst, count
}

// put keeps a copy of data.
func (s *recordStore) put(data []byte, count int) packedRecords {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(data) <= s.budget {
		s.budget -= len(data)
		return packedRecords{data: slices.Clone(data), count: count}
	}
	if s.file == nil && s.err == nil {
		if s.file, s.err = os.CreateTemp(s.dir, "monitord-records-"); s.err == nil {
			s.err = os.Remove(s.file.Name())
		}
	}
	if s.err != nil {
		return packedRecords{}
	}
	p := packedRecords{offset: s.spilledBytes, size: len(data), count: count}
	_, s.err = s.file.WriteAt(data, p.offset)
	s.spilledBytes += int64(len(data))
	return p
}

// get appends p's events to dst. After a failure there are none, and getError returns the cause.
func (s *recordStore) get(dst []event, p packedRecords) []event {
	data := p.data
	if p.size > 0 {
		data = make([]byte, p.size)
		if _, err := s.file.ReadAt(data, p.offset); err != nil {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.err = errors.Join(s.err, err)
			return dst
		}
	}
	offset := 0
	// next is binary.Varint without its validation, so that it is inlined.
	next := func() int64 {
		var zigzag uint64
		for shift := 0; ; shift += 7 {
			b := data[offset]
			offset++
			zigzag |= uint64(b&0x7f) << (shift & 63)
			if b < 0x80 {
				return int64(zigzag>>1) ^ -int64(zigzag&1)
			}
		}
	}
	dst = slices.Grow(dst, p.count)
	var e event
	for offset < len(data) {
		e.kind = profile.Kind(data[offset])
		offset++
		e.start += next()
		e.end = e.start + next()
		e.corr += next()
		e.name = profile.Name(next())
		dst = append(dst, e)
	}
	return dst
}

func (s *recordStore) getError() error {
	if s.err != nil {
		return fmt.Errorf("keep records in a temporary file: %w", s.err)
	}
	return nil
}

func (s *recordStore) close() {
	if s.file != nil {
		_ = s.file.Close() // The file is unlinked, so a write error loses nothing.
	}
}
