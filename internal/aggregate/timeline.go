package aggregate

import (
	"cmp"
	"slices"
	"sort"

	"monitord/internal/interval"
)

// hostSpan is one operator or range on a host thread.
type hostSpan struct {
	interval.Span
	label      *label
	thread     uint32
	isOperator bool
	// hasChildren is set if another span is nested in this one, and issuesComm if one of those, at any
	// depth, issues a collective.
	hasChildren, issuesComm bool
	// computeTime is the part of the span's exclusive time that counts as compute.
	computeTime int64
}

// segment is a maximal interval in which spans[index] is the innermost span of its thread.
type segment struct {
	interval.Span
	index  int32
	thread uint32
}

// hostTimeline flattens a step's nested operators and ranges into their exclusive intervals.
type hostTimeline struct {
	// After flatten, spans and segments are sorted by thread and start time.
	spans    []hostSpan
	segments []segment
	stack    []int32
}

// flatten builds t.segments, and adds each range and each outermost operator to totals.
func (t *hostTimeline) flatten(totals *timeAccumulator) {
	slices.SortFunc(t.spans, compareSpans)
	t.segments = t.segments[:0]
	var cursor, outermostEnd int64
	for i := range t.spans {
		span := &t.spans[i]
		if i == 0 || span.thread != t.spans[i-1].thread {
			t.advance(cursor, maxTime)
			cursor, outermostEnd = span.Start, span.Start
		}
		cursor = t.advance(cursor, span.Start)
		if depth := len(t.stack); depth > 0 {
			t.spans[t.stack[depth-1]].hasChildren = true
		}
		span.issuesComm = span.label.issuesComm
		t.stack = append(t.stack, int32(i))
		if !span.isOperator {
			totals.add(span.label, span.End-span.Start)
		} else if span.Start >= outermostEnd {
			totals.add(span.label, span.End-span.Start)
			outermostEnd = span.End
		}
	}
	t.advance(cursor, maxTime)
}

// compareSpans orders spans by thread and start time, with outer spans before the spans that they contain.
func compareSpans(a, b hostSpan) int {
	switch {
	case a.thread != b.thread:
		return cmp.Compare(a.thread, b.thread)
	case a.Start != b.Start:
		return cmp.Compare(a.Start, b.Start)
	case a.End != b.End:
		return cmp.Compare(b.End, a.End)
	default:
		return cmp.Compare(a.label.text, b.label.text) // independent of the records' order
	}
}

// advance emits the segments between cursor and until, pops the spans that have ended, and returns until.
func (t *hostTimeline) advance(cursor, until int64) int64 {
	for len(t.stack) > 0 {
		index := t.stack[len(t.stack)-1]
		span := &t.spans[index]
		if end := min(span.End, until); end > cursor {
			t.segments = append(t.segments, segment{interval.Span{Start: cursor, End: end}, index, span.thread})
			cursor = end
		}
		if span.End > until {
			break
		}
		t.stack = t.stack[:len(t.stack)-1]
		if depth := len(t.stack); depth > 0 && span.issuesComm {
			t.spans[t.stack[depth-1]].issuesComm = true
		}
	}
	return until
}

// findLastEvent returns the latest time before limit at which a span of thread started or ended.
func (t *hostTimeline) findLastEvent(thread uint32, limit int64) (timestamp int64, found bool) {
	next := sort.Search(len(t.segments), func(i int) bool {
		s := &t.segments[i]
		return s.thread > thread || s.thread == thread && s.Start >= limit
	})
	if next == 0 || t.segments[next-1].thread != thread {
		return 0, false
	}
	last := &t.segments[next-1]
	if last.End < limit {
		return last.End, true
	}
	return last.Start, true
}
