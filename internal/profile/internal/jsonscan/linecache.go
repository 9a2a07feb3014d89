package jsonscan

import (
	"cmp"
	"slices"
)

// VariableCount is the number of integers in which the lines of one LineCache entry may differ.
const VariableCount = 3

// The bounds of a LineCache.
const (
	cacheSetCount    = 128
	cacheWayCount    = 16
	maxCachedLength  = 1024
	maxCachedEntries = 1024
)

// LineCache memoizes the result of decoding lines that differ only in the digits of a few integers, such as
// timestamps. Comparing such a line with a cached one is several times as fast as scanning it.
// The zero value is ready to use.
type LineCache[T any] struct {
	// sets is indexed by a line's length. A hit moves its entry forward, and a miss replaces the last.
	sets       [cacheSetCount][]*cachedLine[T]
	entryCount int
}

type cachedLine[T any] struct {
	text []byte
	// literals holds the spans around the variables, longest first, since that one usually holds a name.
	literals  [VariableCount + 1]span
	variables [VariableCount]span
	result    T
}

type span struct{ start, end uint16 }

// Lookup returns the result of a stored line that equals line outside its variables, or nil. It sets
// values to the variables of line.
func (c *LineCache[T]) Lookup(line []byte, values *[VariableCount]int64) *T {
	set := c.sets[len(line)%cacheSetCount]
	for i, entry := range set {
		if len(entry.text) != len(line) || !entry.hasLiterals(line) {
			continue
		}
		for k, variable := range &entry.variables {
			n, ok := parseDigits(line[variable.start:variable.end])
			if !ok || n > MaxNumber {
				return nil
			}
			values[k] = int64(n)
		}
		if i > 0 {
			set[i-1], set[i] = entry, set[i-1]
		}
		return &entry.result
	}
	return nil
}

func (e *cachedLine[T]) hasLiterals(line []byte) bool {
	for _, literal := range &e.literals {
		if string(line[literal.start:literal.end]) != string(e.text[literal.start:literal.end]) {
			return false
		}
	}
	return true
}

// Store adds a line, unless one of its variables is not an unsigned integer. Those must be distinct
// values that a Scanner has returned from line, and result must not depend on their digits.
func (c *LineCache[T]) Store(line []byte, variables [VariableCount]Value, result T) {
	if len(line) > maxCachedLength {
		return
	}
	var spans [VariableCount]span
	for i, variable := range variables {
		if _, ok := parseDigits(variable); !ok || len(variable) > maxDigits {
			return
		}
		start := cap(line) - cap(variable)
		spans[i] = span{uint16(start), uint16(start + len(variable))}
	}
	set := &c.sets[len(line)%cacheSetCount]
	if len(*set) == 0 || len(*set) < cacheWayCount && c.entryCount < maxCachedEntries {
		*set = append(*set, new(cachedLine[T]))
		c.entryCount++
	}
	entry := (*set)[len(*set)-1]
	*entry = cachedLine[T]{text: append(entry.text[:0], line...), variables: spans, result: result}
	slices.SortFunc(spans[:], func(a, b span) int { return cmp.Compare(a.start, b.start) })
	for i, variable := range spans {
		entry.literals[i].end, entry.literals[i+1].start = variable.start, variable.end
	}
	entry.literals[VariableCount].end = uint16(len(line))
	slices.SortFunc(entry.literals[:], func(a, b span) int { return cmp.Compare(b.end-b.start, a.end-a.start) })
}
