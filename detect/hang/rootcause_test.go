package hang

import (
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/corpustest"
	"monitord/internal/profile"
	"monitord/internal/profile/flightrec"
)

// dumpSet builds the dumps of a job whose ranks are initially idle.
type dumpSet map[int]*profile.Dump

func newIdleDumps(world int) dumpSet {
	job := dumpSet{}
	for rank := range world {
		job[rank] = &profile.Dump{}
	}
	return job
}

func newDumpGroup(name string, members ...int) profile.DumpGroup {
	g := profile.DumpGroup{Name: name, First: members[0], Size: len(members)}
	for _, rank := range members {
		g.Members = g.Members.Append(rank)
	}
	return g
}

// wait leaves ranks with op unfinished in g, and all before it finished.
func (job dumpSet) wait(g profile.DumpGroup, op profile.PendingOp, ranks ...int) dumpSet {
	g.Issued, g.Finished = max(op.Seq, op.NextMutual), op.Seq-1
	for _, rank := range ranks {
		dump := job[rank]
		op.Group = len(dump.Groups)
		dump.Groups, dump.Pending = append(dump.Groups, g), append(dump.Pending, op)
	}
	return job
}

func (job dumpSet) finished(g profile.DumpGroup, seq int64, ranks ...int) dumpSet {
	g.Issued, g.Finished = seq, seq
	for _, rank := range ranks {
		job[rank].Groups = append(job[rank].Groups, g)
	}
	return job
}

func (job dumpSet) without(ranks ...int) dumpSet {
	for _, rank := range ranks {
		delete(job, rank)
	}
	return job
}

func TestFindHangRootCause(t *testing.T) {
	all, low, high := newDumpGroup("all", 0, 1, 2, 3), newDumpGroup("low", 0, 1), newDumpGroup("high", 2, 3)
	reduce := profile.PendingOp{Op: profile.AllReduce, Seq: 5}
	later := profile.PendingOp{Op: profile.AllReduce, Seq: 6}
	started := profile.PendingOp{Op: profile.AllReduce, Seq: 5, Started: true}
	broadcast := profile.PendingOp{Op: profile.Broadcast, Seq: 5}
	recvFrom := func(peer int) profile.PendingOp { return profile.PendingOp{Op: profile.Recv, Peer: peer} }
	four := func() dumpSet { return newIdleDumps(4) }

	for name, c := range map[string]struct {
		job            dumpSet
		ranks, missing []int
		group          string
	}{
		"host stopped, partner blocked by it": {four().wait(high, reduce, 3).wait(all, reduce, 0, 1), []int{2}, nil, "high"},
		"faulty rank writes no dump":          {four().wait(high, reduce, 3).wait(all, reduce, 0, 1).without(2), nil, []int{2}, "all"},
		"empty dump of another attempt":       {four().wait(all, reduce, 0, 1, 3).finished(all, 900, 2), nil, []int{2}, "all"},
		"down a pipeline":                     {four().wait(all, recvFrom(1), 0).wait(all, recvFrom(2), 1).wait(all, recvFrom(3), 2), []int{3}, nil, "all"},
		"device stopped": {
			four().wait(all, profile.PendingOp{Op: profile.AllReduce, Seq: 4, NextMutual: 5}, 1).wait(all, later, 0, 2, 3), []int{1}, nil, "all",
		},
		"device stopped in one collective": {four().wait(all, reduce, 1).wait(all, later, 0, 2, 3), []int{1}, nil, "all"},
		"most blocked in one collective":   {four().wait(all, reduce, 1, 2, 3).wait(all, later, 0), nil, nil, "all"},
		"sender of a broadcast runs ahead": {four().wait(low, broadcast, 1).finished(low, 5, 0).wait(all, reduce, 0).without(2, 3), nil, []int{2, 3}, "all"},
		"device never began":               {four().wait(all, started, 0, 1, 3).wait(all, reduce, 2), []int{2}, nil, "all"},
		"other arguments":                  {four().wait(all, profile.PendingOp{Op: profile.AllReduce, Seq: 5, Shape: 1}, 0).wait(all, reduce, 1, 2, 3), []int{0}, nil, "all"},
		"two that disagree":                {newIdleDumps(2).wait(low, reduce, 0).wait(low, broadcast, 1), nil, nil, "low"},
		"skipped a collective":             {four().wait(all, reduce, 0, 1, 2).wait(high, reduce, 3), []int{3}, nil, "all"},
		"all in one collective":            {four().wait(all, reduce, 0, 1, 2, 3), nil, nil, "all"},
		"call that only one rank makes":    {four().wait(all, reduce, 0), nil, nil, "all"},
	} {
		t.Run(name, func(t *testing.T) {
			result, stuck := findHangRootCause(c.job)
			require.True(t, stuck)
			assert.Equal(t, c.ranks, result.Ranks)
			assert.Equal(t, c.missing, result.MissingRanks)
			assert.Equal(t, c.group, result.Group)
		})
	}

	running := four().wait(all, reduce, 0, 1)
	for _, dump := range running {
		dump.Running = true
	}
	for name, job := range map[string]dumpSet{
		"no dumps": {}, "all finished": four(), "running": running, "one collective behind": four().wait(all, reduce, 0).finished(all, 5, 1, 2, 3),
	} {
		_, stuck := findHangRootCause(job)
		assert.False(t, stuck, name)
	}
}

func readCorpusDumps(t *testing.T, set string) dumpSet {
	t.Helper()
	job := dumpSet{}
	for rank := range 16 {
		out := profile.NewStream()
		path := corpustest.Path(t, fmt.Sprintf("flight-recorder/%s/_dump_%d", set, rank))
		require.NoError(t, flightrec.Format.DecodeFiles(t.Context(), os.Open, []string{path}, out))
		job[rank] = out.Dump
	}
	return job
}

func TestFindHangRootCause_CorpusWithMissingDumps(t *testing.T) {
	for set, expected := range map[string]rootCause{
		"gpu_error_1st": {Ranks: []int{12, 14}, Group: "41 (TENSOR_MODEL_PARALLEL_GROUP)", Collective: "all_gather", WaitingCount: 14},
		"lock_gil_1st":  {Ranks: []int{9, 14}, Group: "72 (EXPERT_MODEL_PARALLEL_GROUP)", Collective: "all_to_all", WaitingCount: 14},
	} {
		job := readCorpusDumps(t, set)
		result, stuck := findHangRootCause(job)
		require.True(t, stuck)
		var rankCount int
		var awaited []int
		for _, wait := range result.Waits {
			rankCount, awaited = rankCount+wait.RankCount, append(awaited, wait.WaitsFor...)
		}
		assert.Equal(t, len(job), rankCount)
		assert.Subset(t, awaited, expected.Ranks)
		result.Waits = nil
		assert.Equal(t, expected, result)

		for present := 1; present < 1<<16; present += 11 {
			subset := dumpSet{}
			for rank, dump := range job {
				if present>>rank&1 == 1 {
					subset[rank] = dump
				}
			}
			result, _ := findHangRootCause(subset)
			require.Subset(t, expected.Ranks, result.Ranks, "%s with dumps %016b", set, present)
		}
		result, _ = findHangRootCause(job.without(expected.Ranks...))
		assert.Equal(t, expected.Ranks, result.MissingRanks)
	}
}

func BenchmarkFindHangRootCause(b *testing.B) {
	const world, faultyRank = 10240, 5000
	ranks := make([]int, world)
	for rank := range ranks {
		ranks[rank] = rank
	}
	job, all := newIdleDumps(world), newDumpGroup("all", ranks...)
	for node := range slices.Chunk(ranks, 8) {
		job.wait(newDumpGroup(fmt.Sprint(node[0]), node...), profile.PendingOp{Op: profile.AllGather, Seq: 9}, node...)
	}
	job.wait(all, profile.PendingOp{Op: profile.AllReduce, Seq: 5}, ranks...)
	job[faultyRank] = &profile.Dump{}
	for b.Loop() {
		result, _ := findHangRootCause(job)
		require.Equal(b, []int{faultyRank}, result.Ranks)
	}
}
