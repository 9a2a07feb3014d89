package profile

import "iter"

// Dump summarizes one rank's Flight Recorder dump.
type Dump struct {
	// Time is that of the newest entry, in epoch nanoseconds, or zero when the
	// dump has no entries, which is possible for the faulty rank.
	Time int64 `cbor:"Time"`
	// Written is the file's modification time. A copy loses it, so it only orders
	// dumps that have no Time.
	Written int64 `cbor:"Written"`
	// Running is set when the rank issued an operation just before it wrote the
	// dump, so that its unfinished operations were in progress and not blocked.
	Running bool        `cbor:"Running,omitempty"`
	Groups  []DumpGroup `cbor:"Groups,omitempty"`
	// Pending holds, oldest first, the oldest unfinished collective of each
	// group and the oldest unfinished transfer with each peer.
	Pending []PendingOp `cbor:"Pending,omitempty"`
}

// DumpGroup holds a rank's progress in one process group.
type DumpGroup struct {
	_ struct{} `cbor:",toarray"`
	GroupID
	// Issued and Finished are the numbers of the newest such collectives, or
	// zero if unknown.
	Issued, Finished int64
	// Purpose and Members are kept only for a group with a pending operation.
	Purpose string
	Members RankRuns
}

// GroupID identifies a process group. First and Size are zero when the dump
// does not list the members.
type GroupID struct {
	Name  string `cbor:"Name"`
	First int    `cbor:"First"`
	Size  int    `cbor:"Size"`
}

// PendingOp is an operation that a rank has issued and not finished.
type PendingOp struct {
	_ struct{} `cbor:",toarray"`
	// Group is an index into Dump.Groups.
	Group int
	Op    Op
	// Peer is the global rank at the other end of a transfer, or Unknown.
	Peer int
	// Seq is a collective's number in its group.
	Seq int64
	// NextMutual is the number of the first later unfinished collective of the
	// group that is Mutual, or zero.
	NextMutual int64
	// Shape hashes the arguments that must be equal on all members.
	Shape uint64
	// Started is set when the device is known to have begun it.
	Started bool
}

// Mutual reports whether no member can finish o before all have begun it.
func (o Op) Mutual() bool {
	return o == AllReduce || o == AllGather || o == ReduceScatter || o == AllToAll || o == Barrier
}

// RankRuns is a list of ranks, as runs of first rank, stride and count. Process
// groups are regular, so that thousands of members take a few bytes.
type RankRuns [][3]int

// Append adds a rank at the end.
func (r RankRuns) Append(rank int) RankRuns {
	if len(r) > 0 {
		last := &r[len(r)-1]
		if last[2] == 1 {
			last[1] = rank - last[0]
		}
		if rank == last[0]+last[1]*last[2] {
			last[2]++
			return r
		}
	}
	return append(r, [3]int{rank, 0, 1})
}

// All yields the ranks in order, and at most MaxRanks of them.
func (r RankRuns) All() iter.Seq[int] {
	return func(yield func(int) bool) {
		remaining := MaxRanks
		for _, run := range r {
			for i := range run[2] {
				if remaining--; remaining < 0 || !yield(run[0]+i*run[1]) {
					return
				}
			}
		}
	}
}
