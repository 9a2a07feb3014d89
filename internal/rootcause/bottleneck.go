package rootcause

import (
	"fmt"
	"iter"
	"slices"

	"monitord/internal/interval"
	"monitord/internal/profile"
)

// maxBottlenecks is the number of a rank's longest collectives that are explained.
const maxBottlenecks = 10

// maxHops is the maximum number of earlier collectives through which a delay is traced.
const maxHops = 4

// The prefixes of a Bottleneck's reason.
const (
	hostVerdict      = "[Host-bound]"
	deviceVerdict    = "[Device-bound]"
	completedVerdict = "[Completed]"
	failedVerdict    = "[Failed]"
)

// Bottleneck explains one long collective of the chosen rank.
type Bottleneck struct {
	interval.Span
	Operation string
	// Slow arrived last and Fast first. Both are profile.Unknown when no rank was late.
	Slow, Fast int
	Reason     string
}

func (j *job) listBottlenecks() []Bottleneck {
	longest := topList[member]{limit: maxBottlenecks}
	for m := range j.partsOfRank(j.options.RankID) {
		longest.insert(m, float64(m.duration))
	}
	rows := make([]Bottleneck, len(longest.items))
	for i, m := range longest.items {
		o := j.operationOf(m)
		rows[i] = Bottleneck{Start: m.start, End: m.end(), Operation: j.formatKey(o), Slow: profile.Unknown, Fast: profile.Unknown}
		slow, fast := j.findExtremes(o)
		switch gap := j.options.Settings.SlowRankGap; {
		case o.unmatched:
			rows[i].Reason = failedVerdict + " The ranks recorded different collectives in this step, so they cannot be paired."
		case o.memberCount == 1:
			rows[i].Reason = completedVerdict + " No slow rank: no other rank in the input has this operation."
		case fast.duration == 0 || float64(fast.duration-slow.duration) < gap*float64(fast.duration):
			rows[i].Reason = fmt.Sprintf("%s No slow rank: the durations differ by less than %.4g%%.", completedVerdict, 100*gap)
		default:
			verdict, text := j.explainDelay(slow, fast, maxHops)
			rows[i].Slow, rows[i].Fast, rows[i].Reason = slow.in.rank, fast.in.rank, verdict+" "+text
		}
	}
	return rows
}

// partsOfRank yields the parts of all of a rank's recordings.
func (j *job) partsOfRank(rank int) iter.Seq[member] {
	return func(yield func(member) bool) {
		for _, r := range j.recordings {
			if r.rank != rank {
				continue
			}
			for _, p := range r.parts.all() {
				if !yield(member{p, r}) {
					return
				}
			}
		}
	}
}

// explainDelay explains why slow arrived after fast. If slow was itself waiting
// in an earlier collective, it explains that one instead.
func (j *job) explainDelay(slow, fast member, remainingHops int) (verdict, text string) {
	for _, m := range [...]member{slow, fast} {
		if !m.getStep().hasWork() {
			return failedVerdict, fmt.Sprintf("Rank %d has no kernels in this step, so the two ranks cannot be aligned.", m.in.rank)
		}
	}
	c := j.compare(slow, fast)
	device, host, waiting := c.excess()
	if waiting <= device+host {
		return c.describe()
	}
	earlier, found := j.findLongestWait(slow, c.slow.window)
	if !found {
		return c.describe()
	}
	text = fmt.Sprintf("Rank %d came %s after rank %d because it spent %s longer in earlier communication, most in %s.",
		slow.in.rank, formatDuration(c.delay), fast.in.rank, formatDuration(waiting), j.describeOperation(j.operationOf(earlier)))
	if awaited := j.findAwaitedMember(earlier); awaited.duration < earlier.duration && remainingHops > 0 {
		verdict, cause := j.explainDelay(awaited, earlier, remainingHops-1)
		return verdict, text + " There: " + cause
	}
	return failedVerdict, text + " The input does not show which rank it waited for there."
}

// findLongestWait returns the part within window in which m's rank waited longest.
func (j *job) findLongestWait(m member, window interval.Span) (longest member, found bool) {
	var longestWait int64
	for _, p := range m.in.parts.all() {
		wait := min(p.end(), window.End) - max(p.start, window.Start)
		if o := &j.operations[p.operation]; wait > longestWait && o.memberCount > 1 {
			slow, _ := j.findExtremes(o)
			wait = min(wait, p.duration-slow.duration)
		}
		if wait > longestWait {
			longest, longestWait = member{p, m.in}, wait
		}
	}
	return longest, longestWait > 0
}

// findAwaitedMember returns the member of m's operation that arrived last. A send
// or receive has no other members, but in a group of two its peer is the other
// rank's operation with the opposite direction and the same index.
func (j *job) findAwaitedMember(m member) member {
	last, _ := j.findExtremes(j.operationOf(m))
	if ranks := j.groupOf(j.operationOf(m)).ranks; (m.op() == profile.Send || m.op() == profile.Recv) && len(ranks) == 2 {
		own := j.listTransfers(m.in.rank, m, m.op())
		other := j.listTransfers(ranks[0]+ranks[1]-m.in.rank, m, profile.Send+profile.Recv-m.op())
		if len(own) == len(other) {
			last = other[slices.Index(own, m)]
		}
	}
	return last
}

// listTransfers lists a rank's operations of one type in the group and step of reference.
func (j *job) listTransfers(rank int, reference member, op profile.Op) (list []member) {
	g := j.groupOf(j.operationOf(reference))
	for m := range j.partsOfRank(rank) {
		if m.op() == op && m.getStep().Step == reference.getStep().Step && j.groupOf(j.operationOf(m)) == g {
			list = append(list, m)
		}
	}
	return list
}
