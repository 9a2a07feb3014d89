package report

import "slices"

// maxColumns is the length of timeline.Recent, and approximately the maximum length of timeline.Whole.
const maxColumns = 120

// Span is the range of steps that a chart column covers.
type Span struct {
	First int64 `json:"first" cbor:"first"`
	Last  int64 `json:"last" cbor:"last"`
	Steps int   `json:"steps" cbor:"steps"`
}

func (s Span) span() Span { return s }

func (s Span) extendTo(next Span) Span {
	return Span{First: s.First, Last: next.Last, Steps: s.Steps + next.Steps}
}

// column is an immutable aggregate of one or more steps.
type column[C any] interface {
	span() Span
	// mergeNext aggregates a column with the next, which has the same step count.
	mergeNext(next C) C
}

// timeline keeps the latest steps individually, and the whole run at a resolution that halves whenever it
// exceeds maxColumns.
type timeline[C column[C]] struct {
	Recent []C `cbor:"Recent"`
	// Whole has columns of Stride steps, followed by columns of decreasing step counts. It is empty while
	// Recent holds all steps.
	Whole  []C `cbor:"Whole"`
	Stride int `cbor:"Stride"`
}

func (t *timeline[C]) add(c C) {
	if len(t.Recent) < maxColumns {
		t.Recent = append(t.Recent, c)
		return
	}
	if t.Stride == 0 {
		t.Whole, t.Stride = slices.Clone(t.Recent), 1
	}
	t.Recent = append(t.Recent[1:], c)
	t.appendAndMerge(c)
	if len(t.Whole) > maxColumns {
		finer := t.Whole
		t.Whole, t.Stride = nil, 2*t.Stride
		for _, c := range finer {
			t.appendAndMerge(c)
		}
	}
}

func (t *timeline[C]) appendAndMerge(c C) {
	for last := len(t.Whole) - 1; last >= 0; last-- {
		if steps := c.span().Steps; steps >= t.Stride || steps != t.Whole[last].span().Steps {
			break
		}
		c = t.Whole[last].mergeNext(c)
		t.Whole = slices.Delete(t.Whole, last, last+1)
	}
	t.Whole = append(t.Whole, c)
}

// all returns the whole run at the highest available resolution.
func (t *timeline[C]) all() []C {
	if t.Stride == 0 {
		return t.Recent
	}
	return t.Whole
}
