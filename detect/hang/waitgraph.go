package hang

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"monitord/internal/profile"
)

// waitGraph indexes a job's dumps by the groups in which ranks wait.
type waitGraph struct {
	dumps  map[int]*profile.Dump
	stuck  []int // ranks with unfinished operations, in order
	oldest map[int]groupWait
	groups []*stuckGroup
	stale  map[int]bool // ranks whose dumps are of another attempt

	roots   map[int]groupWait
	missing map[int]bool
}

// stuckGroup is a process group with an unfinished operation.
type stuckGroup struct {
	label   string
	members []int
	// isComplete is set when the members are listed and all have written a dump.
	isComplete             bool
	progress               map[int]profile.DumpGroup
	finished               []int64 // the members' newest finished collectives, sorted
	collectives, transfers []groupWait
}

// groupWait is one rank's unfinished operation.
type groupWait struct {
	profile.PendingOp
	group *stuckGroup
	rank  int
	// position is its index among the rank's unfinished operations.
	position int
}

// isMoreDirect prefers a collective to a transfer, which may be posted long ahead;
// then the wait that its rank entered first; then the smaller group.
func (w groupWait) isMoreDirect(other groupWait) bool {
	if w.Op.PointToPoint() != other.Op.PointToPoint() {
		return other.Op.PointToPoint()
	}
	return cmp.Or(w.position-other.position, len(w.group.members)-len(other.group.members)) < 0
}

func newWaitGraph(dumps map[int]*profile.Dump) *waitGraph {
	graph := &waitGraph{
		dumps: dumps, oldest: map[int]groupWait{}, roots: map[int]groupWait{},
		missing: map[int]bool{}, stale: map[int]bool{},
	}
	ranks := slices.Sorted(maps.Keys(dumps))
	byID := make(map[profile.GroupID]*stuckGroup)
	for _, rank := range ranks {
		if dump := dumps[rank]; dump != nil && !dump.Running {
			graph.addWaits(rank, dump, byID)
		}
	}
	for _, rank := range ranks {
		if graph.hasValidDump(rank) && dumps[rank].Time == 0 && countsDisagree(dumps[rank], byID) {
			graph.stale[rank] = true
		}
		if !graph.hasValidDump(rank) {
			continue
		}
		for _, progress := range dumps[rank].Groups {
			if g := byID[progress.GroupID]; g != nil {
				g.progress[rank] = progress
				g.finished = append(g.finished, progress.Finished)
			}
		}
	}
	for _, g := range graph.groups {
		slices.Sort(g.finished)
		graph.checkMemberDumps(g)
	}
	return graph
}

func (graph *waitGraph) addWaits(rank int, dump *profile.Dump, byID map[profile.GroupID]*stuckGroup) {
	for position, op := range dump.Pending {
		if op.Group < 0 || op.Group >= len(dump.Groups) {
			continue
		}
		declared := &dump.Groups[op.Group]
		g := byID[declared.GroupID]
		if g == nil {
			g = &stuckGroup{
				label: declared.Name, members: slices.Collect(declared.Members.All()), progress: map[int]profile.DumpGroup{},
			}
			if declared.Purpose != "" {
				g.label = fmt.Sprintf("%s (%s)", declared.Name, declared.Purpose)
			}
			byID[declared.GroupID] = g
			graph.groups = append(graph.groups, g)
		}
		w := groupWait{PendingOp: op, group: g, rank: rank, position: position}
		if op.Op.PointToPoint() {
			g.transfers = append(g.transfers, w)
		} else {
			g.collectives = append(g.collectives, w)
		}
		if _, seen := graph.oldest[rank]; !seen {
			graph.oldest[rank] = w
			graph.stuck = append(graph.stuck, rank)
		}
	}
}

// countsDisagree reports whether a dump's counts are far from those of the stuck
// ranks in every group that they share. It dates a dump that has no entries.
func countsDisagree(dump *profile.Dump, byID map[profile.GroupID]*stuckGroup) (disagree bool) {
	const maxCountGap = 64 // a broadcast's sender can be a few collectives ahead
	for _, progress := range dump.Groups {
		g := byID[progress.GroupID]
		// Transfers overwrite the counts.
		if g == nil || len(g.collectives) == 0 || len(g.transfers) > 0 || progress.Issued == 0 {
			continue
		}
		if gap := progress.Issued - g.collectives[0].Seq; max(gap, -gap) <= maxCountGap {
			return false
		}
		disagree = true
	}
	return disagree
}

// checkMemberDumps records the members of g without a dump. Where no dump lists the
// members, they are the ranks that have used the group.
func (graph *waitGraph) checkMemberDumps(g *stuckGroup) {
	for _, w := range g.transfers {
		if w.Peer != profile.Unknown && !graph.hasValidDump(w.Peer) {
			graph.missing[w.Peer] = true
		}
	}
	if len(g.members) == 0 {
		g.members = slices.Sorted(maps.Keys(g.progress))
		return
	}
	g.isComplete = true
	for _, rank := range g.members {
		if !graph.hasValidDump(rank) {
			g.isComplete = false
			if len(g.collectives) > 0 {
				graph.missing[rank] = true
			}
		}
	}
}

// hasValidDump reports whether rank has a dump of this attempt that was taken while
// it was blocked. One taken while it ran does not show where it stopped.
func (graph *waitGraph) hasValidDump(rank int) bool {
	dump := graph.dumps[rank]
	return dump != nil && !dump.Running && !graph.stale[rank]
}

func (graph *waitGraph) isIdle(rank int) bool {
	return graph.hasValidDump(rank) && len(graph.dumps[rank].Pending) == 0
}

// findMostCommonWait returns a wait in the group that most ranks entered first.
func (graph *waitGraph) findMostCommonWait() groupWait {
	var busiest groupWait
	counts := make(map[*stuckGroup]int)
	for _, rank := range graph.stuck {
		w := graph.oldest[rank]
		if counts[w.group]++; counts[w.group] > counts[busiest.group] {
			busiest = w
		}
	}
	return busiest
}

// isBlocking reports whether a rank waits in g for an operation that no member has
// finished. In a dump of a healthy job, a rank can lag by one that others have finished.
func (g *stuckGroup) isBlocking() bool {
	return len(g.transfers) > 0 || slices.ContainsFunc(g.collectives, func(w groupWait) bool {
		issued := g.progress[w.rank].Issued
		return g.finishedUpTo(issued) < issued
	})
}

// finishedUpTo returns the newest collective that a member has finished, of
// those up to issued. A count beyond what another member has issued is one of
// transfers, which share PyTorch's counter.
func (g *stuckGroup) finishedUpTo(issued int64) int64 {
	i, found := slices.BinarySearch(g.finished, issued)
	switch {
	case found:
		return issued
	case i == 0:
		return 0
	}
	return g.finished[i-1]
}

// findMajorityWait returns the call in which more than half of the listed members wait.
func (g *stuckGroup) findMajorityWait() (groupWait, bool) {
	counts := make(map[profile.PendingOp]int)
	for _, w := range g.collectives {
		call := profile.PendingOp{Op: w.Op, Seq: w.Seq, Shape: w.Shape}
		counts[call]++
		if size := g.progress[w.rank].Size; size > 0 && 2*counts[call] > size {
			return w, true
		}
	}
	return groupWait{}, false
}
