// Package interval implements sets of half-open time intervals.
package interval

import (
	"cmp"
	"slices"
	"time"
)

// Span is the interval [Start, End) in nanoseconds.
type Span struct {
	Start int64 `cbor:"Start"`
	End   int64 `cbor:"End"`
}

// Spans is a set of intervals. Except for Union, its methods need and return
// disjoint intervals in ascending order.
type Spans []Span

// Union sorts and merges s in place.
func (s Spans) Union() Spans {
	byStart := func(a, b Span) int { return cmp.Compare(a.Start, b.Start) }
	if !slices.IsSortedFunc(s, byStart) {
		slices.SortFunc(s, byStart)
	}
	merged := s[:0]
	for _, span := range s {
		merged = merged.Extend(span)
	}
	return merged
}

// Extend adds a span that starts no earlier than the last one.
func (s Spans) Extend(span Span) Spans {
	if span.End <= span.Start {
		return s
	}
	if last := len(s) - 1; last >= 0 && span.Start <= s[last].End {
		s[last].End = max(s[last].End, span.End)
		return s
	}
	return append(s, span)
}

// Merge appends the union of s and other to the empty dst.
func (s Spans) Merge(other, dst Spans) Spans {
	for len(s) > 0 || len(other) > 0 {
		if len(s) == 0 || len(other) > 0 && other[0].Start < s[0].Start {
			s, other = other, s
		}
		dst, s = dst.Extend(s[0]), s[1:]
	}
	return dst
}

// Gaps appends to dst the parts of within that s does not cover.
func (s Spans) Gaps(within Span, dst Spans) Spans {
	for _, span := range s {
		if span.Start >= within.End {
			break
		}
		if span.Start > within.Start {
			dst = append(dst, Span{within.Start, span.Start})
		}
		within.Start = max(within.Start, span.End)
	}
	if within.End > within.Start {
		dst = append(dst, within)
	}
	return dst
}

// Subtract appends to dst the parts of s that other does not cover.
func (s Spans) Subtract(other, dst Spans) Spans {
	for _, span := range s {
		for len(other) > 0 && other[0].End <= span.Start {
			other = other[1:]
		}
		dst = other.Gaps(span, dst)
	}
	return dst
}

// From returns the intervals of s that end at or after timestamp.
func (s Spans) From(timestamp int64) Spans {
	first, _ := slices.BinarySearchFunc(s, timestamp, func(span Span, t int64) int {
		return cmp.Compare(span.End, t)
	})
	return s[first:]
}

// Length is the time that s covers.
func (s Spans) Length() time.Duration {
	var total int64
	for _, span := range s {
		total += span.End - span.Start
	}
	return time.Duration(total)
}

// Within is the time of one interval that s covers.
func (s Spans) Within(within Span) time.Duration {
	var total int64
	for _, span := range s.From(within.Start) {
		if span.Start >= within.End {
			break
		}
		total += min(span.End, within.End) - max(span.Start, within.Start)
	}
	return time.Duration(total)
}
