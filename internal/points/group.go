package points

import (
	"slices"
	"strconv"
	"time"

	"github.com/cespare/xxhash/v2"

	"monitord/internal/join"
)

// maxGroups is the number of distinct communicators per rank. Further ones share the number maxGroups.
const maxGroups = 32

// groupNumber returns the tag value of a communicator: its index in the rank's order of first use. Names
// are often hashes that change with each attempt. Ranks run the same program, so equal numbers usually
// mean the same kind of parallelism.
func (j *jobState) groupNumber(state *feedState, rank int, name string) int {
	hash, used := xxhash.Sum64String(name), state.Groups[rank]
	if number := slices.Index(used, hash); number >= 0 {
		return number
	}
	if len(used) < maxGroups {
		state.Groups[rank], j.changed = append(used, hash), true
	}
	return len(used)
}

// writeGroups identifies a communicator by its first member and that rank's number for it.
func (r *Recorder) writeGroups(j *jobState, state *feedState, f *join.Frame) {
	l := &r.points
	for i := range f.Groups {
		g := &f.Groups[i]
		if len(g.Ops) == 0 || len(g.Members) == 0 {
			continue
		}
		first := f.Ranks[g.Members[0]].Rank
		number := j.groupNumber(state, first, g.Name)
		if number == maxGroups {
			r.budget.shedPointCount++
			continue
		}
		l.begin("comm_group")
		l.addTag("feed", string(f.Feed))
		l.addIntTag("first_rank", first)
		l.addIntTag("group", number)
		l.addTag("job", f.Job)
		if r.admit(j, groupBudgetShare) {
			l.addGroupFields(f, g)
			l.end(f.Start)
		}
	}
}

func (l *lineEncoder) addGroupFields(f *join.Frame, g *join.GroupStep) {
	var count int
	var bytes int64
	var transfer, sizedTransfer time.Duration
	for _, op := range g.Ops {
		count, transfer = count+op.Count, transfer+op.Transfer
		if op.Bytes > 0 {
			bytes, sizedTransfer = bytes+op.Bytes, sizedTransfer+op.Transfer
		}
	}
	l.addStep(f.Step)
	l.addString("name", g.Name)
	l.addString("members", formatMembers(f, g))
	l.addInt("size", len(g.Members))
	l.addInt("count", count)
	l.addMillis("transfer_ms", transfer)
	l.addTraffic(bytes, sizedTransfer)
	if len(g.Waits) > 0 {
		var sum time.Duration
		for _, wait := range g.Waits {
			sum += wait
		}
		l.addMillis("wait_ms", sum/time.Duration(len(g.Waits)))
		l.addMillis("max_wait_ms", slices.Max(g.Waits))
	}
}

// addTraffic writes bytes and bandwidth, or nothing if bytes is unknown (zero).
func (l *lineEncoder) addTraffic(bytes int64, duration time.Duration) {
	if bytes > 0 {
		l.addInt64("bytes", bytes)
		l.addRatio("bandwidth_gb_s", float64(bytes), float64(duration))
	}
}

// formatMembers lists a group's ranks. Above 8 members, it lists the first 7 and the last.
func formatMembers(f *join.Frame, g *join.GroupStep) string {
	const listed = 8
	var text []byte
	for i, member := range g.Members {
		if i < listed-1 || i == len(g.Members)-1 {
			text = append(strconv.AppendInt(text, int64(f.Ranks[member].Rank), 10), ',')
		} else if i == listed-1 {
			text = append(text, "...,"...)
		}
	}
	return string(text[:len(text)-1])
}

// writeLinks writes each rank's outgoing links only, because both ends report a link.
func (r *Recorder) writeLinks(j *jobState, f *join.Frame) {
	l := &r.points
	for i := range f.Ranks {
		s := &f.Ranks[i]
		for _, link := range s.Links {
			if link.From != s.Rank && link.From >= 0 || link.Bytes <= 0 {
				continue
			}
			l.begin("link")
			l.addTag("feed", string(f.Feed))
			l.addTag("host", s.Host)
			l.addTag("job", f.Job)
			l.addIntTag("peer", link.To)
			l.addIntTag("rank", s.Rank)
			l.addTag("transport", link.Transport)
			if r.admit(j, groupBudgetShare) {
				l.addStep(f.Step)
				l.addMillis("transit_ms", link.Transit)
				l.addTraffic(link.Bytes, link.Transit)
				l.end(s.Start)
			}
		}
	}
}
