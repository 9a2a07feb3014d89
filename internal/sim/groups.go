package sim

import "strconv"

// axis selects the group of a rank on which an operation runs.
type axis uint8

const (
	noAxis axis = iota
	tensorAxis
	dataAxis
	expertAxis
	upstream   // to the previous stage
	downstream // to the next stage
	worldAxis
	axisCount
)

// expertGroupSize is the largest number of data-parallel ranks that share their experts.
const expertGroupSize = 8

// group is a set of ranks that complete an operation together.
type group struct {
	*communicator
	// members are all of the communicator's, or two neighbours in a pipeline.
	members []int
	remote  bool
	// speed is the constant factor on its transfer times.
	speed float64
}

// communicator is a group as the recorders name it.
type communicator struct {
	id      int
	name    string
	purpose string
	ranks   []int
}

// buildGroups returns each rank's groups, and the list of all groups.
func (j *Job) buildGroups() (byRank [][axisCount]*group, all []*group) {
	byRank = make([][axisCount]*group, j.Ranks())
	communicators := 0
	declare := func(purpose string, first, count, stride int) *communicator {
		c := &communicator{id: communicators, name: strconv.Itoa(communicators), purpose: purpose}
		if !j.isNVIDIA() {
			c.name = "group_name_" + c.name
		}
		for i := range count {
			c.ranks = append(c.ranks, first+i*stride)
		}
		communicators++
		return c
	}
	add := func(c *communicator, members []int) *group {
		random := newRandom(j.Seed, linkSeed, len(all))
		g := &group{communicator: c, members: members, speed: 1 + 0.02*random.signed()}
		g.remote = members[0]/j.RanksPerHost != members[len(members)-1]/j.RanksPerHost
		all = append(all, g)
		return g
	}
	join := func(a axis, purpose string, first, count, stride int) {
		c := declare(purpose, first, count, stride)
		g := add(c, c.ranks)
		for _, rank := range c.ranks {
			byRank[rank][a] = g
		}
	}
	perStage := j.TP * j.DP
	if j.Ranks() > 1 {
		join(worldAxis, "default_group", 0, j.Ranks(), 1)
	}
	for rank := range byRank {
		replica := rank % perStage / j.TP
		if j.TP > 1 && rank%j.TP == 0 {
			join(tensorAxis, "tp", rank, j.TP, 1)
		}
		if j.DP > 1 && replica == 0 {
			join(dataAxis, "dp", rank, j.DP, j.TP)
		}
		if j.Experts && j.DP > 1 && replica%j.ranksPerExpertGroup() == 0 {
			join(expertAxis, "exp", rank, j.ranksPerExpertGroup(), j.TP)
		}
		if rank+perStage < len(byRank) || j.Chunks > 1 {
			next := (rank + perStage) % len(byRank)
			var c *communicator
			switch {
			case j.PairGroups && next > rank:
				c = declare("pp", rank, 2, perStage)
			case j.PairGroups && j.PP > 2:
				c = declare("pp", next, 2, rank-next)
			case rank < perStage:
				c = declare("pp", rank, j.PP, perStage)
			default:
				c = byRank[rank][upstream].communicator
			}
			g := add(c, []int{rank, next})
			byRank[rank][downstream], byRank[next][upstream] = g, g
		}
	}
	return byRank, all
}

// ranksPerExpertGroup returns the number of data-parallel ranks that share their experts.
func (j *Job) ranksPerExpertGroup() int {
	if j.DP%expertGroupSize == 0 {
		return expertGroupSize
	}
	return j.DP
}
