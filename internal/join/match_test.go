package join

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/model"
	"monitord/internal/profile"
)

func TestMatch_TransferIsShortestDuration(t *testing.T) {
	f := joinOneStep(3, func(rank int, m *model.Message) {
		addCollective(m, "dp", profile.AllReduce, time.Duration([]int{10, 4, 7}[rank])*ms, 20*ms)
		addCollective(m, "dp", profile.AllGather, time.Duration([]int{2, 3, 9}[rank])*ms, 50*ms)
	})
	assert.Equal(t, []int{6, 1, 10}, waitMillis(f))
	assert.Equal(t, []GroupStep{{
		Name: "dp", Members: []int{0, 1, 2}, Complete: true, Matched: true, Waits: []time.Duration{6 * ms, ms, 10 * ms}, LastArrivalCounts: []int{1, 1, 0},
		Ops: []OpStep{{profile.AllReduce, 1, 1000, 4 * ms, 4000}, {profile.AllGather, 1, 1000, 2 * ms, 2000}},
	}}, f.Groups)
}

func TestMatch_ConcurrentWaitsAreBoundedByCommTime(t *testing.T) {
	f := joinOneStep(2, func(rank int, m *model.Message) {
		duration := time.Duration([]int{30, 1}[rank]) * ms
		addCollective(m, "a", profile.AllReduce, duration, 50*ms)
		addCollective(m, "b", profile.AllReduce, duration, 50*ms)
		m.Summary.Comm = duration
	})
	assert.Equal(t, []int{28, 0}, waitMillis(f))
}

func TestMatch_ExcludesMemberWithDroppedCollective(t *testing.T) {
	f := joinOneStep(3, func(rank int, m *model.Message) {
		addCollective(m, "dp", profile.AllReduce, time.Duration(5+rank)*ms, 20*ms)
		if rank > 0 {
			addCollective(m, "dp", profile.AllReduce, 5*ms, 50*ms)
		}
	})
	assert.Equal(t, []int{-1, 0, 1}, waitMillis(f))
	assert.False(t, f.Groups[0].Complete)
}

func TestMatch_InferredStepsRequireMatchingEndTimes(t *testing.T) {
	f := joinOneStep(2, func(rank int, m *model.Message) {
		m.Summary.Boundary = model.Inferred
		for i := range 4 {
			if i != 1+rank {
				addCollective(m, "dp", profile.AllReduce, time.Duration(1+i)*ms, time.Duration(20+20*i)*ms)
			}
		}
	})
	assert.Equal(t, []int{-1, -1}, waitMillis(f))
}

func TestMatch_PairsBySequenceNumberAcrossGaps(t *testing.T) {
	f := joinOneStep(3, func(rank int, m *model.Message) {
		for seq := range int64(3) {
			if rank > 0 || seq != 1 {
				addCollective(m, "dp", profile.AllReduce, time.Duration(10+2*rank)*ms, 0).Seq = seq
			}
		}
	})
	assert.Equal(t, []int{0, 4, 10}, waitMillis(f))
	assert.Equal(t, 13*ms, f.Ranks[0].MissingCollectiveTime)
}

func TestMatch_GroupWithUnmonitoredMembersIsIncomplete(t *testing.T) {
	f := joinOneStep(2, func(_ int, m *model.Message) {
		addCollective(m, "dp", profile.AllReduce, ms, 20*ms)
		m.Summary.Groups[0].Size = 4
	})
	assert.True(t, f.Groups[0].Matched)
	assert.False(t, f.Groups[0].Complete)
}

func TestMatch_PairsSendsWithReceives(t *testing.T) {
	f := joinOneStep(2, func(rank int, m *model.Message) {
		addCollective(m, "pp", profile.Send+profile.Op(rank), time.Duration([]int{1, 21}[rank])*ms, 21*ms)
		addCollective(m, "pp", profile.Recv-profile.Op(rank), time.Duration([]int{42, 2}[rank])*ms, 80*ms)
	})
	assert.Equal(t, []int{40, 20}, waitMillis(f))
	assert.Equal(t, []int{0, 1}, stageNumbers(f))
	assert.Equal(t, []OpStep{{profile.Send, 2, 2000, 3 * ms, 1000}}, f.Groups[0].Ops)
}

func TestSplitChains_ByEndTime(t *testing.T) {
	f := joinOneStep(3, func(rank int, m *model.Message) {
		if rank > 0 {
			addCollective(m, "pp", profile.Recv, time.Duration(10*rank)*ms, time.Duration(10*rank)*ms)
		}
		if rank < 2 {
			addCollective(m, "pp", profile.Send, ms, time.Duration(10*rank+10)*ms)
			addCollective(m, "pp", profile.Recv, time.Duration(70-30*rank)*ms, time.Duration(80-20*rank)*ms)
		}
		if rank > 0 {
			addCollective(m, "pp", profile.Send, ms, time.Duration(100-20*rank)*ms)
		}
	})
	require.Len(t, f.Groups, 2)
	assert.Equal(t, "pp (ranks 1 and 2)", f.Groups[1].Name)
	assert.Equal(t, []int{69, 48, 19}, waitMillis(f))
	assert.Equal(t, []int{0, 1, 2}, stageNumbers(f))
}

func TestSplitChains_ByPeer(t *testing.T) {
	hopsOf := func(ranks int, sendsTo func(from, to int) bool) (names []string) {
		f := joinOneStep(ranks, func(rank int, m *model.Message) {
			for peer := range ranks {
				if peer != rank && sendsTo(rank, peer) {
					addCollective(m, "pp", profile.Send, ms, 0).Peer = uint32(peer + 1)
				}
				if peer != rank && sendsTo(peer, rank) {
					addCollective(m, "pp", profile.Recv, 5*ms, 0).Peer = uint32(peer + 1)
				}
			}
			m.Summary.Groups[0].Size = ranks
		})
		for _, g := range f.Groups {
			names = append(names, fmt.Sprint(g.Members, g.Matched))
		}
		return names
	}
	assert.Equal(t, []string{"[0 1] true", "[1 2] true"}, hopsOf(3, func(from, to int) bool { return to == from+1 }))
	assert.Equal(t, []string{"[0 1] true", "[1 2] true", "[2 3] true", "[0 3] true"}, hopsOf(4, func(from, to int) bool { return to == (from+1)%4 }))
	assert.Equal(t, []string{"[0 1 2] false"}, hopsOf(3, func(int, int) bool { return true }), "an all-to-all")
	assert.Equal(t, []string{"[0 1 2 3] false"}, hopsOf(4, func(int, int) bool { return true }), "an all-to-all")
}

func TestMatch_EstimatesWaitsOfUnpairedTransfers(t *testing.T) {
	f := joinOneStep(2, func(rank int, m *model.Message) {
		for i := range 3 + rank {
			addCollective(m, "pp", profile.Send+profile.Op(rank), time.Duration(2+5*rank)*ms, time.Duration(20*i)*ms)
		}
	})
	assert.False(t, f.Groups[0].Matched)
	assert.Equal(t, []int{0, 20}, waitMillis(f))
}
