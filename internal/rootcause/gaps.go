package rootcause

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"time"

	"monitord/internal/interval"
	"monitord/internal/profile"
)

// gapsPerRank is the number of idle gaps that are listed for each rank.
const gapsPerRank = 10

// runtimeLag is the minimum growth, across a gap, of the runtime's lag behind the framework for the runtime to
// be the gap's cause.
const runtimeLag = 50 * time.Microsecond

// Gap is an interval in which a device neither computed nor communicated.
type Gap struct {
	Rank int
	interval.Span
	// FrameworkIdle and RuntimeIdle run from the host's request for the task
	// before the gap to that for the task after it. They are nil when unknown.
	FrameworkIdle, RuntimeIdle *time.Duration
	Reason                     string
}

type gap struct {
	interval.Span
	in   *recording
	step uint32
}

func compareGapLength(a, b gap) int { return cmp.Compare(b.End-b.Start, a.End-a.Start) }

func (r *recording) addGap(span interval.Span) {
	g := gap{span, r, uint32(len(r.steps) - 1)}
	if len(r.gaps) == gapsPerRank && compareGapLength(g, r.gaps[gapsPerRank-1]) >= 0 {
		return
	}
	index, _ := slices.BinarySearchFunc(r.gaps, g, compareGapLength)
	r.gaps = slices.Insert(r.gaps, index, g)
	r.gaps = r.gaps[:min(len(r.gaps), gapsPerRank)]
}

// explainLongestGaps explains the longest gaps of one rank's recordings.
func explainLongestGaps(a *recordStore, recordings []*recording) []Gap {
	var gaps []gap
	for _, r := range recordings {
		gaps = append(gaps, r.gaps...)
	}
	slices.SortStableFunc(gaps, compareGapLength)
	explained := make([]Gap, min(len(gaps), gapsPerRank))
	var events []event
	for i := range explained {
		if explained[i].Reason != "" {
			continue
		}
		// The events are decoded once for all gaps of their step.
		events = gaps[i].in.loadEvents(a, gaps[i].step, events)
		for k, g := range gaps[:len(explained)] {
			if g.in == gaps[i].in && g.step == gaps[i].step {
				explained[k] = Gap{Rank: g.in.rank, Span: g.Span}
				g.in.newTimeline(selectGapEvents(events, g.Span)).explainGap(&explained[k])
			}
		}
	}
	return explained
}

// selectGapEvents returns the events that explainGap reads, in linear time: those that overlap gap, the
// tasks on both sides of it, and the launches and operators of those two.
func selectGapEvents(events []event, gap interval.Span) (selected []event) {
	var last, next *event
	for i := range events {
		switch e := &events[i]; {
		case !e.kind.OnDevice() && e.kind != profile.Range:
		case e.start < gap.End && e.end > gap.Start:
			selected = append(selected, *e)
		case e.kind == profile.Range:
		case e.start >= gap.End:
			if next == nil || isEarlier(e, next) {
				next = e
			}
		case last == nil || e.end > last.end || e.end == last.end && isEarlier(e, last):
			last = e
		}
	}
	for _, task := range []*event{last, next} {
		if task == nil {
			continue
		}
		var operator event
		for i := range events {
			if e := &events[i]; e.kind == profile.Launch && e.corr == task.corr && e.corr != 0 {
				selected = append(selected, *e)
			} else if e.kind == profile.Operator && e.corr >= operator.corr && e.corr <= task.corr {
				operator = *e
			}
		}
		selected = append(selected, *task)
		if operator.corr != 0 {
			selected = append(selected, operator)
		}
	}
	return selected
}

func (t *timeline) explainGap(g *Gap) {
	g.Reason = t.classifyGap(g)
	inRanges := map[string]int64{}
	t.sumOverlapByName(inRanges, t.ranges, interval.Spans{g.Span}, 1)
	if name, covered := findLargest(inRanges); 2*covered > g.End-g.Start {
		g.Reason += fmt.Sprintf("; the host spent %s of it in %s", formatDuration(covered), name)
	}
}

// classifyGap sets g's idle times and identifies the software layer that was late.
func (t *timeline) classifyGap(g *Gap) string {
	earlier := eventsBefore(t.tasks, g.End)
	var last *event
	var copies []event
	for i := range earlier {
		if task := &earlier[i]; task.start > g.Start && task.end < g.End {
			copies = append(copies, *task)
		} else if task.end <= g.Start && (last == nil || task.end > last.end) {
			last = task
		}
	}
	if len(copies) > 0 {
		var longest int64
		for _, free := range unionOfKind(copies, profile.Copy).Gaps(g.Span, nil) {
			longest = max(longest, free.End-free.Start)
		}
		return fmt.Sprintf("Device task running: %d %s, around which at most %s are free",
			len(copies), t.names[copies[0].name], formatDuration(longest))
	}
	const unknown = "The input does not show the launches on both sides of this gap"
	if last == nil || len(earlier) == len(t.tasks) {
		return unknown
	}
	next := &t.tasks[len(earlier)]
	lastLaunch, nextLaunch := t.findLaunch(last), t.findLaunch(next)
	if lastLaunch == nil || nextLaunch == nil {
		return unknown
	}
	g.RuntimeIdle = new(time.Duration(nextLaunch.end - lastLaunch.end))
	lastIssuer, nextIssuer := t.findOperator(last), t.findOperator(next)
	if lastIssuer != nil && nextIssuer != nil {
		g.FrameworkIdle = new(time.Duration(nextIssuer.end - lastIssuer.end))
	}
	between, longer := nextLaunch.start-lastLaunch.end, max(lastLaunch.duration(), nextLaunch.duration())
	switch {
	case nextLaunch.end <= g.Start:
		return "Device waiting: " + t.names[next.name] + " had been launched before the gap began"
	case g.FrameworkIdle == nil:
		return "Idle host: nothing was launched for " + formatDuration(between)
	case time.Duration(nextLaunch.start-lastLaunch.start)-*g.FrameworkIdle < runtimeLag:
		return "Idle Pytorch layer: the framework asked for nothing for " + formatDuration(int64(*g.FrameworkIdle))
	case between >= longer:
		return t.runtimeVerdict + formatDuration(between) + " passed between two launches"
	}
	return "Abnormal CANN layer: one launch took " + formatDuration(longer)
}

// formatDuration has three significant digits, in us, ms or s.
func formatDuration(nanos int64) string {
	value, unit := float64(nanos)/1e3, " us"
	for _, next := range []string{" ms", " s"} {
		if math.Abs(value) >= 999.5 {
			value, unit = value/1e3, next
		}
	}
	if math.Abs(value) >= 999.5 {
		return strconv.FormatFloat(value, 'f', 0, 64) + unit
	}
	return strconv.FormatFloat(value, 'g', 3, 64) + unit
}
