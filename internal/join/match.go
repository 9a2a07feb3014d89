package join

import (
	"math"
	"slices"
	"time"

	"monitord/internal/model"
	"monitord/internal/profile"
)

// collectiveEndTolerance is the maximum difference between the members' end times of one collective, after its
// transfer time and the clock offset are subtracted.
const collectiveEndTolerance = int64(500 * time.Microsecond)

// memberOperations is one member's operations on one group.
type memberOperations struct {
	rank        int // index into Frame.Ranks
	collectives []model.Collective
	// matchIndexes maps each collective to its index in matcher.operations. It is valid only if paired is set.
	matchIndexes []int32
	paired       bool
}

// matchedOperation aggregates one operation over the members that recorded it.
type matchedOperation struct {
	op            profile.Op
	bytes         int64
	memberCount   int
	shortest, sum time.Duration
	// lastMember is the index of the member that arrived last.
	lastMember int
}

// matcher pairs the members' collectives. It holds only scratch space.
type matcher struct {
	collectives  []model.Collective
	ids          []int32
	operations   []matchedOperation
	nanosPerByte []float64
	keys         []opKey
	index        map[opKey]int32
	// identityIndexes holds 0, 1, 2, ...: the matchIndexes of a member that is paired by order.
	identityIndexes []int32
}

// matchCollectives sets the frame's Groups and its ranks' Wait. All members complete a collective at the same
// time, so its shortest duration is the transfer time and the remainder of each member's duration is wait
// time. No timestamps are compared.
func (m *matcher) matchCollectives(frame *Frame) {
	members := splitChains(frame, m.splitByGroup(frame))
	for g := range frame.Groups {
		group := &frame.Groups[g]
		m.operations, m.ids = m.operations[:0], m.ids[:0]
		if len(members[g]) > 1 {
			m.pairOperations(frame, group, members[g])
		} else {
			group.PointToPoint = slices.ContainsFunc(members[g][0].collectives, isTransfer)
		}
		m.computeWaits(frame, group, members[g])
	}
	for i := range frame.Ranks {
		// Concurrent collectives can count the same wait twice: subtract their overlap to get a lower bound.
		r := &frame.Ranks[i]
		doubleCounted := -r.Comm
		for _, g := range r.Groups {
			doubleCounted += g.Time
		}
		r.Wait = max(min(r.Wait-max(doubleCounted, 0), r.Comm), 0)
	}
}

func isTransfer(c model.Collective) bool { return c.Op.PointToPoint() }

// counterpart is the operation at the other end of op.
func counterpart(op profile.Op) profile.Op {
	switch op {
	case profile.Send:
		return profile.Recv
	case profile.Recv:
		return profile.Send
	default:
		return op
	}
}

// splitByGroup fills frame.Groups, and returns the members' operations for each group.
func (m *matcher) splitByGroup(frame *Frame) [][]memberOperations {
	total := 0
	for i := range frame.Ranks {
		total += len(frame.Ranks[i].Collectives)
	}
	m.collectives = slices.Grow(m.collectives[:0], total)[:total]
	free := m.collectives
	index := make(map[string]int)
	var members [][]memberOperations
	var counts []int
	var own [][]model.Collective
	for i := range frame.Ranks {
		r := &frame.Ranks[i]
		r.WaitKnown = r.Capabilities.Has(model.HasComm) && !frame.Feed.Info().PhasesOnly
		counts, own = append(counts[:0], make([]int, len(r.Groups))...), own[:0]
		for c := range r.Collectives {
			counts[r.Collectives[c].Group]++
		}
		for _, count := range counts {
			own, free = append(own, free[:0:count]), free[count:]
		}
		for _, c := range r.Collectives {
			own[c.Group] = append(own[c.Group], c)
		}
		for position, declared := range r.Groups {
			g, known := index[declared.Name]
			if !known {
				g, index[declared.Name] = len(members), len(members)
				members, frame.Groups = append(members, nil), append(frame.Groups, GroupStep{Name: declared.Name})
			}
			group := &frame.Groups[g]
			if known && group.Members[len(group.Members)-1] == i {
				r.WaitKnown = false // the summary lists the group twice
				continue
			}
			group.Members, group.Size = append(group.Members, i), max(group.Size, declared.Size)
			members[g] = append(members[g], memberOperations{rank: i, collectives: own[position]})
		}
	}
	return members
}

// pairOperations sets the members' matchIndexes: by direction for sends and receives, by sequence number if
// all operations have one, and otherwise by order.
func (m *matcher) pairOperations(frame *Frame, group *GroupStep, members []memberOperations) {
	numbered, directed, batched := true, false, false
	for memberIndex := range members {
		for c := range members[memberIndex].collectives {
			collective := &members[memberIndex].collectives[c]
			numbered = numbered && collective.Seq != profile.NoSeq
			directed = directed || collective.Op == profile.Send || collective.Op == profile.Recv
			batched = batched || collective.Op == profile.SendRecv
		}
	}
	switch {
	case directed:
		group.PointToPoint = true
		if len(members) == 2 {
			m.pairSendsWithReceives(members)
		}
	case numbered && !batched:
		m.pairBySequenceNumber(members)
	default:
		paired := m.pairByOrder(frame, members, batched && group.Name != "")
		// A batch that many members all take part in is an all-to-all.
		group.PointToPoint = batched && (paired < len(members) || len(members) == 2)
	}
}

type opKey struct {
	op    profile.Op
	order int64
}

// pairByKey matches operations that have equal keys.
func (m *matcher) pairByKey(members []memberOperations, keyOf func(member int, c *model.Collective) opKey) {
	keys, index := m.keys[:0], m.index
	// clear is linear in the map's capacity, so an oversized map is replaced.
	if index == nil || len(index) > 8*len(members[0].collectives)+64 {
		index = make(map[opKey]int32)
	}
	clear(index)
	for memberIndex := range members {
		from := len(m.ids)
		for c := range members[memberIndex].collectives {
			key, id := keyOf(memberIndex, &members[memberIndex].collectives[c]), int32(c)
			if c >= len(keys) || keys[c] != key {
				var known bool
				if id, known = index[key]; !known {
					id, index[key] = int32(len(keys)), int32(len(keys))
					keys, m.operations = append(keys, key), append(m.operations, matchedOperation{})
				}
			}
			m.ids = append(m.ids, id)
		}
		members[memberIndex].matchIndexes, members[memberIndex].paired = m.ids[from:], true
	}
	m.keys, m.index = keys, index
}

func (m *matcher) pairBySequenceNumber(members []memberOperations) {
	m.pairByKey(members, func(_ int, c *model.Collective) opKey { return opKey{c.Op, c.Seq} })
}

// pairSendsWithReceives pairs the k-th send of each of two members with the other's k-th receive.
func (m *matcher) pairSendsWithReceives(members []memberOperations) {
	counts := [2]map[profile.Op]int64{{}, {}}
	m.pairByKey(members, func(l int, c *model.Collective) opKey {
		op := c.Op
		if l == 1 {
			op = counterpart(op)
		}
		counts[l][op]++
		return opKey{op, counts[l][op]}
	})
	if len(members[0].collectives) != len(m.operations) || len(members[1].collectives) != len(m.operations) {
		members[0].paired, members[1].paired = false, false
	}
}

// pairByOrder pairs by position the members that have the median operation count, and returns their number. If
// records may have been dropped or steps are unmarked, the end times must also match.
func (m *matcher) pairByOrder(frame *Frame, members []memberOperations, checkEndTimes bool) (paired int) {
	lengths := make([]int, len(members))
	for memberIndex := range members {
		lengths[memberIndex] = len(members[memberIndex].collectives)
	}
	slices.Sort(lengths)
	length := lengths[len(lengths)/2]
	for len(m.identityIndexes) < length {
		m.identityIndexes = append(m.identityIndexes, int32(len(m.identityIndexes)))
	}
	m.operations = append(m.operations, make([]matchedOperation, length)...)
	var first *memberOperations
	for memberIndex := range members {
		if len(members[memberIndex].collectives) != length {
			continue
		}
		if first == nil {
			first = &members[memberIndex]
		}
		a, b := &frame.Ranks[first.rank], &frame.Ranks[members[memberIndex].rank]
		timed := (a.Capabilities & b.Capabilities).Has(model.HasCommTimes)
		check := timed && (checkEndTimes || a.Boundary != model.Marked || a.Unmatched+b.Unmatched > 0 && len(a.Collectives) != len(b.Collectives))
		if haveSameOperations(first.collectives, members[memberIndex].collectives, check) {
			members[memberIndex].matchIndexes, members[memberIndex].paired = m.identityIndexes[:length], true
			paired++
		}
	}
	return paired
}

// haveSameOperations reports whether a and b hold the same sequence of operations and, if timed is set,
// whether one clock offset aligns all their end times.
func haveSameOperations(a, b []model.Collective, timed bool) bool {
	low, high := int64(math.MinInt64), int64(math.MaxInt64)
	for i := range a {
		if a[i].Op != b[i].Op {
			return false
		}
		if timed {
			endDifference, tolerance := a[i].End-b[i].End, collectiveEndTolerance+int64(min(a[i].Duration, b[i].Duration))
			low, high = max(low, endDifference-tolerance), min(high, endDifference+tolerance)
		}
	}
	return low <= high
}
