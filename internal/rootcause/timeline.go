package rootcause

import (
	"cmp"
	"slices"
	"sort"

	"monitord/internal/interval"
	"monitord/internal/profile"
)

// timeline is one rank's events during a step and the one before, each list by start.
type timeline struct {
	// runtimeVerdict is the prefix of a gap's reason when the device runtime is late.
	runtimeVerdict string
	names          []string
	// calls holds launches and other calls into the device runtime.
	tasks, calls, operators, ranges []event
	// These hold the events that have a correlation id, sorted by it.
	launches, correlatedOperators []event
}

// loadEvents returns the events of a step and the one before, in buffer if that is large enough.
func (r *recording) loadEvents(a *recordStore, step uint32, buffer []event) []event {
	steps := r.steps[max(step, 1)-1 : step+1]
	events := slices.Grow(buffer[:0], steps[0].events.count+steps[len(steps)-1].events.count)
	for _, s := range steps {
		events = a.get(events, s.events)
	}
	return events
}

// maxCachedEvents bounds a timelineCache, at about 64 bytes for each event.
const maxCachedEvents = 1 << 19

// timelineCache keeps recent timelines, since the explanations of several collectives often share a step.
type timelineCache struct {
	timelines  map[timelineKey]*timeline
	eventCount int
	buffer     []event
}

type timelineKey struct {
	recording *recording
	step      uint32
}

// load returns the timeline of m's step.
func (c *timelineCache) load(a *recordStore, m member) *timeline {
	key := timelineKey{m.in, m.step}
	if c.timelines[key] == nil {
		c.buffer = m.in.loadEvents(a, m.step, c.buffer)
		if c.timelines == nil || c.eventCount+len(c.buffer) > maxCachedEvents {
			c.timelines, c.eventCount = map[timelineKey]*timeline{}, 0
		}
		c.timelines[key] = m.in.newTimeline(c.buffer)
		c.eventCount += len(c.buffer)
	}
	return c.timelines[key]
}

// newTimeline overwrites events, and does not retain it.
func (r *recording) newTimeline(events []event) *timeline {
	var counts [profile.Range + 1]int
	for i := range events {
		counts[events[i].kind]++
	}
	t := &timeline{
		runtimeVerdict: "Abnormal runtime layer: ", names: r.names,
		tasks:     make([]event, 0, counts[profile.Compute]+counts[profile.Comm]+counts[profile.Copy]),
		calls:     make([]event, 0, counts[profile.Launch]+counts[profile.Call]),
		operators: make([]event, 0, counts[profile.Operator]),
	}
	for _, e := range events {
		switch e.kind {
		case profile.Launch, profile.Call:
			t.calls = append(t.calls, e)
		case profile.Operator:
			t.operators = append(t.operators, e)
		case profile.Range:
			t.ranges = append(t.ranges, e)
		default:
			t.tasks = append(t.tasks, e)
		}
	}
	for _, list := range [][]event{t.tasks, t.calls, t.operators, t.ranges} {
		sortEvents(list, events, isEarlier)
	}
	t.launches, t.correlatedOperators = sortByCorrelation(t.calls, events, profile.Launch), sortByCorrelation(t.operators, events, profile.Operator)
	if r.source.Feed.Info().Ascend {
		t.runtimeVerdict = "Abnormal CANN layer: "
	}
	return t
}

// isEarlier orders events by start, and breaks ties independently of the input order.
func isEarlier(a, b *event) bool {
	if a.start != b.start {
		return a.start < b.start
	}
	return cmp.Or(cmp.Compare(b.end, a.end), cmp.Compare(a.corr, b.corr), cmp.Compare(a.name, b.name)) < 0
}

// sortByCorrelation returns a sorted copy of the events of kind that have a correlation id.
func sortByCorrelation(events, scratch []event, kind profile.Kind) []event {
	list := make([]event, 0, len(events))
	for _, e := range events {
		if e.kind == kind && e.corr != 0 {
			list = append(list, e)
		}
	}
	sortEvents(list, scratch, func(a, b *event) bool { return a.corr < b.corr })
	return list
}

// sortEvents is a merge sort that skips ordered halves. A profiler writes a few sorted runs, one for each
// table or stream, on which it is several times as fast as slices.SortFunc. scratch has at least len(list)/2 events.
func sortEvents(list, scratch []event, isLess func(a, b *event) bool) {
	sortedCount := 1
	for sortedCount < len(list) && !isLess(&list[sortedCount], &list[sortedCount-1]) {
		sortedCount++
	}
	if sortedCount >= len(list) {
		return
	}
	left, right := list[:len(list)/2], list[len(list)/2:]
	if sortedCount < len(left) {
		sortEvents(left, scratch, isLess)
	}
	sortEvents(right, scratch, isLess)
	left = scratch[:copy(scratch, left)]
	for i := 0; len(left) > 0; i++ {
		if len(right) > 0 && isLess(&right[0], &left[0]) {
			list[i], right = right[0], right[1:]
		} else {
			list[i], left = left[0], left[1:]
		}
	}
}

// findLaunch returns the call that queued a task, or nil.
func (t *timeline) findLaunch(task *event) *event {
	if launch := findByCorrelation(t.launches, task.corr); launch != nil && launch.corr == task.corr {
		return launch
	}
	return nil
}

// findOperator returns the operator that issued a task, or nil. An operator that
// launches several carries only the first one's correlation.
func (t *timeline) findOperator(task *event) *event {
	return findByCorrelation(t.correlatedOperators, task.corr)
}

func findByCorrelation(byCorr []event, corr int64) *event {
	index := sort.Search(len(byCorr), func(i int) bool { return byCorr[i].corr > corr })
	if index == 0 || corr == 0 {
		return nil
	}
	return &byCorr[index-1]
}

// eventsBefore returns the events that start before a time.
func eventsBefore(byStart []event, time int64) []event {
	return byStart[:sort.Search(len(byStart), func(i int) bool { return byStart[i].start >= time })]
}

// unionOfKind is the union of the events of one kind.
func unionOfKind(events []event, kind profile.Kind) interval.Spans {
	spans := make(interval.Spans, 0, len(events))
	for i := range events {
		if events[i].kind == kind {
			spans = append(spans, interval.Span{Start: events[i].start, End: events[i].end})
		}
	}
	return spans.Union()
}

// sumOverlapByName adds to sums, by name, sign times the part of spans that each event covers.
func (t *timeline) sumOverlapByName(sums map[string]int64, events []event, spans interval.Spans, sign int64) {
	for i := range events {
		if covered := spans.Within(interval.Span{Start: events[i].start, End: events[i].end}); covered > 0 {
			sums[t.names[events[i].name]] += sign * int64(covered)
		}
	}
}

// findLargest returns the name with the largest positive sum.
func findLargest(sums map[string]int64) (name string, sum int64) {
	for n, s := range sums {
		if s > sum || s == sum && n < name {
			name, sum = n, s
		}
	}
	return name, sum
}
