package rootcause

import (
	"cmp"
	"iter"
	"slices"

	"monitord/internal/profile"
)

// part is one rank's part in a collective, send or receive. A job can have
// tens of millions, so it is small and holds no pointers.
type part struct {
	start, duration int64
	// number is the label or the sequence number, depending on its class.
	number uint32
	// These index recording.classes, recording.steps and matching.operations.
	class, step, operation uint32
}

func (p *part) end() int64 { return p.start + p.duration }

// matchKey selects the field that identifies a part's operation on the other ranks.
type matchKey uint8

const (
	byOrder matchKey = iota
	byLabel
	bySequence
)

// partClass holds the attributes that many parts of a recording share.
type partClass struct {
	// kind is the operation's type as the input formats it.
	kind, group profile.Name
	op          profile.Op
	key         matchKey
}

const partsPerChunk = 4096

// partList is a list that does not copy its elements as it grows.
type partList struct {
	chunks [][]part
	count  int
}

func (l *partList) add(p part) {
	if l.count%partsPerChunk == 0 {
		l.chunks = append(l.chunks, make([]part, 0, min(l.count, partsPerChunk)))
	}
	last := &l.chunks[len(l.chunks)-1]
	*last = append(*last, p)
	l.count++
}

func (l *partList) at(index uint32) *part {
	return &l.chunks[index/partsPerChunk][index%partsPerChunk]
}

// all yields the parts with their indexes.
func (l *partList) all() iter.Seq2[uint32, *part] {
	return func(yield func(uint32, *part) bool) {
		for index := range uint32(l.count) {
			if !yield(index, l.at(index)) {
				return
			}
		}
	}
}

// addParts adds the Comm records of the newest step, in the order of their starts.
func (r *recording) addParts(records []profile.Record) {
	namesCollectives := r.source.Feed.Info().NamesCollectives
	r.stepParts = r.stepParts[:0]
	for i := range records {
		c := &records[i]
		if c.Kind != profile.Comm {
			continue
		}
		class, number := partClass{kind: c.Name, group: c.Group, op: c.Op}, uint32(0)
		switch {
		case namesCollectives && c.Label != 0 && r.names[c.Label] != profile.Overflow:
			class.key, number = byLabel, uint32(c.Label)
		case c.Seq != profile.NoSeq && !c.Op.PointToPoint():
			class.key, number = bySequence, uint32(c.Seq)
		}
		index, known := r.classIndexes[class]
		if !known {
			index = uint32(len(r.classes))
			r.classIndexes[class], r.classes = index, append(r.classes, class)
		}
		r.stepParts = append(r.stepParts, part{start: c.Start, duration: c.Duration(), number: number, class: index, step: uint32(len(r.steps) - 1)})
	}
	slices.SortStableFunc(r.stepParts, func(a, b part) int { return cmp.Compare(a.start, b.start) })
	for _, p := range r.stepParts {
		r.parts.add(p)
	}
}
