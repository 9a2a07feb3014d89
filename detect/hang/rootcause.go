package hang

import (
	"fmt"
	"maps"
	"slices"

	"monitord/internal/alert"
	"monitord/internal/profile"
)

// rootCause is the result of analyzing a job's Flight Recorder dumps.
type rootCause struct {
	// Ranks cause the hang. It is empty when the dumps identify no rank.
	Ranks []int `cbor:"Ranks"`
	// Group and Collective identify the operation at which the hang starts or, with no Ranks, in which most ranks
	// wait.
	Group      string `cbor:"Group"`
	Collective string `cbor:"Collective"`
	// WaitingCount counts the other blocked ranks.
	WaitingCount int `cbor:"Waiting"`
	// MissingRanks are the ranks that others wait for and whose dumps are absent.
	MissingRanks []int        `cbor:"Undecided"`
	Waits        []alert.Wait `cbor:"Waits,omitempty"`
}

// findHangRootCause analyzes the dumps of one attempt, by rank. It reports false when
// no rank is blocked. Each rule needs positive evidence from the reported rank's own
// dump, so that an absent dump delays the result and never shifts it to a blocked rank.
func findHangRootCause(dumps map[int]*profile.Dump) (rootCause, bool) {
	graph := newWaitGraph(dumps)
	if !slices.ContainsFunc(graph.groups, (*stuckGroup).isBlocking) {
		return rootCause{}, false
	}
	for _, g := range graph.groups {
		graph.findLaggingDevices(g)
		graph.findMismatchedCalls(g)
	}
	// These rules need to know which unfinished operations belong to a root.
	for _, g := range graph.groups {
		graph.findIdleMembers(g)
		graph.findUnstartedCollectives(g)
		graph.findSkippedCollective(g)
	}

	result := rootCause{Ranks: slices.Sorted(maps.Keys(graph.roots)), MissingRanks: slices.Sorted(maps.Keys(graph.missing))}
	for _, rank := range graph.stuck {
		if _, root := graph.roots[rank]; !root {
			result.WaitingCount++
		}
	}
	result.Waits = graph.listWaits()
	rootWait := graph.findMostCommonWait()
	if len(result.Ranks) > 0 {
		rootWait = graph.roots[result.Ranks[0]]
	}
	result.Group, result.Collective = rootWait.group.label, rootWait.Op.String()
	return result, true
}

// describe returns the sentences that state the result.
func (r *rootCause) describe() []string {
	sentences := []string{
		fmt.Sprintf("Flight Recorder dumps show that the hang starts at %s in group %s.", r.Collective, r.Group),
	}
	if len(r.Ranks) == 0 && len(r.MissingRanks) > 0 {
		sentences = append(sentences,
			fmt.Sprintf("The others wait for %s, which wrote no dump.", alert.FormatRanks(r.MissingRanks)))
	}
	return sentences
}

// dumpLead returns by how many nanoseconds dump a is later than b.
func dumpLead(a, b *profile.Dump) int64 {
	if a.Time == 0 || b.Time == 0 {
		return a.Written - b.Written
	}
	return a.Time - b.Time
}

// markRoot makes rank a root cause, and keeps the most direct wait that points to it.
func (graph *waitGraph) markRoot(rank int, at groupWait) {
	if old, ok := graph.roots[rank]; !ok || at.isMoreDirect(old) {
		graph.roots[rank] = at
	}
}

// findLaggingDevices finds ranks that have not finished a collective that other
// members have: their devices have stopped.
func (graph *waitGraph) findLaggingDevices(g *stuckGroup) {
	var within []groupWait
	for _, w := range g.collectives {
		finished := g.finishedUpTo(g.progress[w.rank].Issued)
		switch {
		case w.NextMutual != 0 && finished >= w.NextMutual:
			graph.markRoot(w.rank, w)
		case w.Op.Mutual() && finished >= w.Seq:
			within = append(within, w)
		}
	}
	// A member that dies within a collective can block others in it, so a lag of that
	// one collective counts only for a minority of a group with all its dumps.
	if g.isComplete && 2*len(within) <= len(g.members) {
		for _, w := range within {
			graph.markRoot(w.rank, w)
		}
	}
}

// findMismatchedCalls finds ranks whose operation or shape differs from the majority's.
func (graph *waitGraph) findMismatchedCalls(g *stuckGroup) {
	majority, ok := g.findMajorityWait()
	if !ok {
		return
	}
	for _, w := range g.collectives {
		if w.Seq == majority.Seq && (w.Op != majority.Op || w.Shape != majority.Shape) {
			graph.markRoot(w.rank, majority)
		}
	}
}

// findIdleMembers finds ranks with no pending operation that other ranks wait for.
func (graph *waitGraph) findIdleMembers(g *stuckGroup) {
	for _, w := range g.transfers {
		if _, root := graph.roots[w.rank]; !root && w.Peer != profile.Unknown && graph.isIdle(w.Peer) {
			graph.markRoot(w.Peer, w)
		}
	}
	waits := slices.DeleteFunc(slices.Clone(g.collectives), func(w groupWait) bool {
		_, root := graph.roots[w.rank]
		return root
	})
	if len(waits) == 0 {
		return
	}
	first := slices.MinFunc(waits, func(a, b groupWait) int { return a.position - b.position })
	var idle []int
	for _, rank := range g.members {
		// An idle member that has finished this collective blocks no rank.
		finished := g.progress[rank].Finished
		if graph.isIdle(rank) && (finished < first.Seq || finished > g.progress[first.rank].Issued) {
			idle = append(idle, rank)
		}
	}
	// A single rank that waits for many may be making a call that no other rank makes.
	if len(graph.stuck) == 1 && len(idle) > 1 {
		return
	}
	for _, rank := range idle {
		graph.markRoot(rank, first)
	}
}

// findUnstartedCollectives finds ranks whose device has not started a collective that
// other members' have, with no earlier operation pending. Only dumps with timing show this.
func (graph *waitGraph) findUnstartedCollectives(g *stuckGroup) {
	started := make(map[int64]bool)
	for _, w := range g.collectives {
		started[w.Seq] = started[w.Seq] || w.Started
	}
	for _, w := range g.collectives {
		if w.position == 0 && !w.Started && started[w.Seq] {
			graph.markRoot(w.rank, w)
		}
	}
}

// findSkippedCollective finds the one member that skipped a collective and now waits,
// in another group, for the ranks that wait for it in g.
func (graph *waitGraph) findSkippedCollective(g *stuckGroup) {
	majority, ok := g.findMajorityWait()
	if !ok || !g.isComplete || len(g.collectives) != len(g.members)-1 {
		return
	}
	isBlockedHere := func(rank int) bool { return graph.oldest[rank].group == g }
	skipper := g.members[max(0, slices.IndexFunc(g.members, func(rank int) bool { return !isBlockedHere(rank) }))]
	elsewhere, stuck := graph.oldest[skipper]
	if !stuck || elsewhere.group == g || elsewhere.Op.PointToPoint() ||
		len(elsewhere.group.collectives) != 1 || g.progress[skipper].Issued >= majority.Seq {
		return
	}
	for _, rank := range slices.Concat(g.members, elsewhere.group.members) {
		if rank != skipper && !isBlockedHere(rank) {
			return
		}
	}
	graph.markRoot(skipper, majority)
}
