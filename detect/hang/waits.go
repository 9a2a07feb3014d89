package hang

import (
	"cmp"
	"maps"
	"slices"

	"monitord/internal/alert"
	"monitord/internal/profile"
)

// Limits of alert.Evidence.Waits.
const (
	maxWaits     = 32
	maxWaitRanks = 256
)

// operationKey identifies the operation that a rank is blocked in. The zero value stands for none.
type operationKey struct {
	group, collective string
	seq               int64
}

// waitTable groups ranks by the operation that they are blocked in.
type waitTable map[operationKey]*alert.Wait

// addRank must be called in ascending order of rank.
func (t waitTable) addRank(key operationKey, rank int) *alert.Wait {
	wait := t[key]
	if wait == nil {
		wait = &alert.Wait{Group: key.group, Collective: key.collective, Seq: key.seq}
		t[key] = wait
	}
	wait.RankCount++
	if len(wait.Ranks) < maxWaitRanks {
		wait.Ranks = append(wait.Ranks, rank)
	}
	return wait
}

// listWaits returns up to maxWaits entries: the ranks that are not blocked, then the largest sets.
func (t waitTable) listWaits() []alert.Wait {
	var waits []alert.Wait
	for _, wait := range t {
		waits = append(waits, *wait)
	}
	slices.SortFunc(waits, func(a, b alert.Wait) int {
		return cmp.Or(min(len(a.Collective), 1)-min(len(b.Collective), 1), b.RankCount-a.RankCount, a.Ranks[0]-b.Ranks[0])
	})
	return waits[:min(len(waits), maxWaits)]
}

// listWaits groups the ranks with a dump by their oldest unfinished operation.
func (graph *waitGraph) listWaits() []alert.Wait {
	table := waitTable{}
	for _, rank := range slices.Sorted(maps.Keys(graph.dumps)) {
		oldest, isBlocked := graph.oldest[rank]
		if !isBlocked {
			if !graph.dumps[rank].Running && !graph.stale[rank] {
				table.addRank(operationKey{}, rank)
			}
			continue
		}
		wait := table.addRank(operationKey{oldest.group.label, oldest.Op.String(), oldest.Seq}, rank)
		switch {
		case !oldest.Op.PointToPoint() && wait.RankCount == 1:
			wait.WaitsFor = oldest.group.listAbsentMembers(oldest.Seq)
		case oldest.Peer != profile.Unknown && oldest.Op.PointToPoint() && len(wait.WaitsFor) < maxWaitRanks:
			wait.WaitsFor = append(wait.WaitsFor, oldest.Peer)
		}
	}
	return table.listWaits()
}

// listAbsentMembers returns the members that are not known to have issued the collective seq.
func (g *stuckGroup) listAbsentMembers(seq int64) (absent []int) {
	for _, rank := range g.members {
		if g.progress[rank].Issued < seq && len(absent) < maxWaitRanks {
			absent = append(absent, rank)
		}
	}
	return absent
}
