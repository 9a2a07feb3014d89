package join

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"monitord/internal/model"
)

// transferEndTolerance is the minimum tolerance when the end times of a send and its receive are compared.
const transferEndTolerance = int64(50 * time.Microsecond)

// splitChains replaces each group that spans a whole pipeline with one group per pair of adjacent stages (a
// hop), if its transfers can be assigned to hops.
func splitChains(frame *Frame, members [][]memberOperations) [][]memberOperations {
	for g := range members {
		whole := frame.Groups[g]
		if len(members[g]) < 3 || whole.Name == "" {
			continue
		}
		for h, hop := range splitIntoHops(members[g], whole.Size) {
			a, b := hop[0].rank, hop[1].rank
			name := fmt.Sprintf("%s (ranks %d and %d)", whole.Name, frame.Ranks[a].Rank, frame.Ranks[b].Rank)
			group := GroupStep{Name: name, Members: []int{a, b}, Size: 2}
			if h == 0 {
				frame.Groups[g], members[g] = group, hop
			} else {
				frame.Groups, members = append(frame.Groups, group), append(members, hop)
			}
		}
	}
	return members
}

// splitIntoHops splits the operations of a pipeline group of the declared size into hops. It returns nil if
// the group is not a pipeline.
func splitIntoHops(members []memberOperations, size int) [][]memberOperations {
	named := len(members) == size
	for _, member := range members {
		for _, c := range member.collectives {
			if !isTransfer(c) {
				return nil
			}
			named = named && c.Peer > 0
		}
	}
	if named {
		return splitHopsByPeer(members)
	}
	return splitHopsByEndTime(members)
}

// splitHopsByPeer handles transfers that record their peer. An interleaved pipeline forms a ring; a ring of 3
// members is indistinguishable from an all-to-all, and yields nil.
func splitHopsByPeer(members []memberOperations) [][]memberOperations {
	n := len(members)
	all := make([][]memberOperations, n)
	for memberIndex := range members {
		all[memberIndex] = []memberOperations{{rank: members[memberIndex].rank}, {rank: members[(memberIndex+1)%n].rank}}
	}
	for memberIndex := range members {
		before := (memberIndex + n - 1) % n
		for _, c := range members[memberIndex].collectives {
			switch int(c.Peer) - 1 {
			case (memberIndex + 1) % n:
				all[memberIndex][0].collectives = append(all[memberIndex][0].collectives, c)
			case before:
				all[before][1].collectives = append(all[before][1].collectives, c)
			default:
				return nil
			}
		}
	}
	unused := func(hop []memberOperations) bool { return len(hop[0].collectives)+len(hop[1].collectives) == 0 }
	if n == 3 && !unused(all[n-1]) {
		return nil
	}
	slices.Reverse(all[n-1]) // keep members in ascending order
	return slices.DeleteFunc(all, unused)
}

// splitHopsByEndTime handles transfers that record no peer. A send and its receive end at the same time, and a
// stage's first transfer is with the previous stage. That pair gives the clock offset, which matches the
// remaining transfers.
func splitHopsByEndTime(members []memberOperations) [][]memberOperations {
	byEnd := func(collectives []model.Collective) []model.Collective {
		return slices.SortedStableFunc(slices.Values(collectives), func(a, b model.Collective) int { return cmp.Compare(a.End, b.End) })
	}
	var all [][]memberOperations
	upper := byEnd(members[0].collectives)
	for memberIndex := 1; memberIndex < len(members); memberIndex++ {
		lower := byEnd(members[memberIndex].collectives)
		if len(upper) == 0 || len(lower) == 0 {
			return nil
		}
		offset := lower[0].End - upper[0].End
		var shared, rest []model.Collective
		for _, c := range lower {
			if n := len(shared); n < len(upper) && haveMatchingEndTimes(&upper[n], &c, offset) {
				shared = append(shared, c)
			} else {
				rest = append(rest, c)
			}
		}
		if len(shared) < len(upper) {
			return nil
		}
		all, upper = append(all, []memberOperations{{rank: members[memberIndex-1].rank, collectives: upper}, {rank: members[memberIndex].rank, collectives: shared}}), rest
	}
	if len(upper) > 0 {
		return nil
	}
	return all
}

func haveMatchingEndTimes(a, b *model.Collective, offset int64) bool {
	endDifference := b.End - offset - a.End
	return a.Op == counterpart(b.Op) && max(endDifference, -endDifference) <= transferEndTolerance+int64(min(a.Duration, b.Duration))/4
}
