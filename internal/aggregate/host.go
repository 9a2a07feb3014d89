package aggregate

import (
	"sort"
	"time"

	"monitord/internal/interval"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/stat"
)

// hostActivity holds the host's records of one step.
type hostActivity struct {
	causes   [noCause]interval.Spans
	timeline hostTimeline
	launches interval.Spans
	// unattributed is the idle time that no cause has been assigned yet.
	unattributed, scratch interval.Spans
}

func (h *hostActivity) reset() {
	for c := range h.causes {
		h.causes[c] = h.causes[c][:0]
	}
	h.timeline.spans, h.launches = h.timeline.spans[:0], h.launches[:0]
}

func (h *hostActivity) add(r *profile.Record, l *label) {
	span := interval.Span{Start: r.Start, End: r.End}
	if l.cause != noCause {
		h.causes[l.cause] = append(h.causes[l.cause], span)
	}
	if r.Kind != profile.Call {
		h.timeline.spans = append(h.timeline.spans, hostSpan{
			Span: span, label: l, thread: r.TrackID, isOperator: r.Kind == profile.Operator,
		})
	}
}

// finalize sorts the records, and adds each range and each outermost operator to totals.
func (h *hostActivity) finalize(totals *timeAccumulator) {
	for c := range h.causes {
		h.causes[c] = h.causes[c].Union()
	}
	h.timeline.flatten(totals)
}

// A gap between launches is long if it exceeds longGapFactor times the median of gapSamples gaps.
const (
	longGapFactor = 30
	gapSamples    = 31
)

// measureDispatch sums the short gaps between launches, and the time outside busy from
// the first launch to the last, excluding long gaps.
func (h *hostActivity) measureDispatch(busy interval.Spans, window interval.Span) (total, idle time.Duration) {
	h.launches = h.launches.Union()
	if len(h.launches) < 2 {
		return 0, 0
	}
	gaps := h.launches.Gaps(interval.Span{Start: h.launches[0].End, End: h.launches[len(h.launches)-1].Start}, h.scratch[:0])
	var samples [gapSamples]int64
	for i := range samples {
		gap := gaps[i*len(gaps)/gapSamples]
		samples[i] = gap.End - gap.Start
	}
	limit := longGapFactor * stat.Median(samples[:])
	idleIn := func(span interval.Span) time.Duration {
		span.Start = min(max(span.Start, window.Start), span.End)
		return interval.Spans{span}.Length() - busy.Within(span)
	}
	total, idle = gaps.Length(), idleIn(interval.Span{Start: h.launches[0].Start, End: h.launches[len(h.launches)-1].End})
	for _, gap := range gaps {
		if length := time.Duration(gap.End - gap.Start); int64(length) > limit {
			total, idle = total-length, idle-idleIn(gap)
		}
	}
	h.scratch = gaps
	return total, idle
}

// minPause is the shortest gap that is a pause, and not the dispatch time between two operators.
const minPause = int64(10 * time.Millisecond)

// attributeIdle divides s.gaps among their causes, in this order of precedence: queued work, the known
// causes, the innermost operator, the innermost range, and finally pauses and dispatch.
func (s *stepSummarizer) attributeIdle(window interval.Span) {
	h := &s.host
	s.subtractQueued()
	for c, spans := range h.causes {
		s.attributeSpans(s.internLabel(causeKeywords[c].name), spans)
	}
	s.attributeSegments(func(span *hostSpan, _ interval.Span) bool {
		return span.isOperator && !span.label.waitsForComm
	})
	// Short gaps between the children of a range are dispatch time, which the range does not explain.
	s.attributeSegments(func(span *hostSpan, segment interval.Span) bool {
		return !span.isOperator && (!span.hasChildren || h.unattributed.Within(segment) >= time.Duration(minPause))
	})
	pause, dispatch := s.internLabel(model.CausePause), s.internLabel(model.CauseDispatch)
	for _, gap := range h.unattributed {
		if length := gap.End - gap.Start; length >= max(minPause, (window.End-window.Start)/20) {
			s.idleIn.add(pause, length)
		} else {
			s.idleIn.add(dispatch, length)
		}
	}
}

// attributeSegments assigns the unattributed time within each selected segment to its span's label.
// Where threads overlap, the one with the lowest id takes precedence.
func (s *stepSummarizer) attributeSegments(isSelected func(*hostSpan, interval.Span) bool) {
	h, segments := &s.host, s.host.timeline.segments
	attributed := s.work[:0]
	for i, segment := range segments {
		if span := &h.timeline.spans[segment.index]; isSelected(span, segment.Span) {
			if idle := h.unattributed.Within(segment.Span); idle > 0 {
				s.idleIn.add(span.label, int64(idle))
				attributed = attributed.Extend(segment.Span)
			}
		}
		if len(attributed) > 0 && (i+1 == len(segments) || segments[i+1].thread != segment.thread) {
			h.remove(attributed)
			attributed = attributed[:0]
		}
	}
	s.work = attributed
}

// subtractQueued sets host.unattributed to the idle time during which the launch queue was empty.
func (s *stepSummarizer) subtractQueued() {
	h := &s.host
	h.unattributed = append(h.unattributed[:0], s.gaps...)
	index := 0
	for _, wait := range s.queued {
		// Records are mostly in order, so check the current and the next gap before a binary search.
		if index < len(s.gaps) && s.gaps[index].End < wait.End {
			index++
		}
		if index < len(s.gaps) && s.gaps[index].End < wait.End || index > 0 && s.gaps[index-1].End >= wait.End {
			index = sort.Search(len(s.gaps), func(i int) bool { return s.gaps[i].End >= wait.End })
		}
		if index < len(s.gaps) && s.gaps[index].End == wait.End {
			h.unattributed[index].End = min(h.unattributed[index].End, max(wait.Start, h.unattributed[index].Start))
		}
	}
	h.unattributed = h.unattributed.Union()
	queued := int64(s.gaps.Length() - h.unattributed.Length())
	if queued > 0 {
		s.idleIn.add(s.internLabel(model.CauseQueued), queued)
	}
}

// attributeSpans assigns the unattributed time within spans to l.
func (s *stepSummarizer) attributeSpans(l *label, spans interval.Spans) {
	h := &s.host
	if len(spans) == 0 || h.unattributed.Within(interval.Span{Start: spans[0].Start, End: spans[len(spans)-1].End}) == 0 {
		return
	}
	before := h.unattributed.Length()
	h.remove(spans)
	if idle := before - h.unattributed.Length(); idle > 0 {
		s.idleIn.add(l, int64(idle))
	}
}

// remove subtracts spans from h.unattributed.
func (h *hostActivity) remove(spans interval.Spans) {
	h.unattributed, h.scratch = h.unattributed.Subtract(spans, h.scratch[:0]), h.unattributed
}
