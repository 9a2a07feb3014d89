package ascend

import (
	"fmt"
	"io"
	"runtime"
	"slices"
	"unsafe"

	"monitord/internal/profile"
)

const (
	// maxRetainedBytes bounds what one directory's text files and summaries keep in memory
	// until they are joined. The summaries have the lowest priority, and are limited to half.
	maxRetainedBytes = 176 << 20
	// Once collectAbove bytes are held, garbage is collected after each
	// collectEvery bytes of input, since the heap would otherwise double between collections.
	collectAbove, collectEvery = 48 << 20, 8 << 20
	// mapEntrySize is the approximate size of a numeric map's entry, and mapSize that of an empty map.
	mapEntrySize, mapSize = 64, 256
	// stepSize is the approximate size of a step, including its summary.
	stepSize = 1024
)

// budget counts the bytes that are held. Names count as they are added to the stream.
type budget struct {
	names            *profile.Names
	usedBytes, limit int
}

func (b *budget) isExhausted() bool { return b.usedBytes+b.names.Size() > b.limit }

// check returns an error if the limit is exceeded.
func (b *budget) check() error {
	if !b.isExhausted() {
		return nil
	}
	return fmt.Errorf("needs more than the limit of %d MiB of memory; profile fewer steps, or use the database export", b.limit>>20)
}

// release restores an earlier byte count, after the data read since then has been discarded.
func (b *budget) release(held int) {
	if b.usedBytes-held > collectEvery {
		runtime.GC()
	}
	b.usedBytes = held
}

// meteredReader fails a read once the budget is exhausted or the context is cancelled.
type meteredReader struct {
	*decoder
	in          io.Reader
	uncollected int
}

func (m *meteredReader) Read(p []byte) (int, error) {
	if err := m.ctx.Err(); err != nil {
		return 0, err
	}
	if err := m.budget.check(); err != nil {
		return 0, err
	}
	if m.uncollected >= collectEvery && m.budget.usedBytes+m.out.Names.Size() > collectAbove {
		m.uncollected = 0
		runtime.GC()
	}
	n, err := m.in.Read(p)
	m.uncollected += n
	return n, err
}

// chunkedList is a list that is charged to a budget. Unlike a slice, it is never copied while it grows.
type chunkedList[T any] struct{ chunks [][]T }

// add appends an item, which points to extra bytes.
func (l *chunkedList[T]) add(b *budget, item T, extra int) {
	if n := len(l.chunks); n == 0 || len(l.chunks[n-1]) == cap(l.chunks[n-1]) {
		l.chunks = append(l.chunks, make([]T, 0, 64<<min(n, 7)))
	}
	last := &l.chunks[len(l.chunks)-1]
	*last = append(*last, item)
	b.usedBytes += int(unsafe.Sizeof(item)) + extra
}

// drain moves the items into a slice, and leaves the list empty.
func (l *chunkedList[T]) drain() []T {
	items := slices.Concat(l.chunks...)
	l.chunks = nil
	return items
}

// extraSize returns the approximate number of bytes that an entry references.
func (e *Entry) extraSize() int { return len(e.Name) + len(e.Group) + 16 }

func (l *MatrixLink) extraSize() int {
	return l.Entry.extraSize() + len(l.Transport) + len(l.Operation)
}

func (o *Operation) extraSize() int {
	size := o.Entry.extraSize() + cap(o.Transports)*int(unsafe.Sizeof(Transport{}))
	for _, t := range o.Transports {
		if size += len(t.Name); t.Packets != nil {
			size += mapSize + (len(t.Packets)-1)*mapEntrySize
		}
	}
	return size
}
