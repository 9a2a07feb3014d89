package rootcause

import (
	"cmp"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strconv"

	"monitord/internal/profile"
	"monitord/internal/profile/ascend"
)

// member is a rank's part in an operation.
type member struct {
	*part
	in *recording
}

func (m member) getStep() *step { return &m.in.steps[m.step] }

func (m member) op() profile.Op { return m.in.classes[m.class].op }

// partRef locates a part by its indexes in matching.recordings and recording.parts.
type partRef struct{ recording, part uint32 }

// operation is one collective, send or receive. It holds no pointers.
type operation struct {
	// series indexes matching.series. number is the position in the series, unless that is matched by label.
	series, number uint32
	// Its members are matching.members[firstMember:][:memberCount], by rank.
	firstMember, memberCount uint32
	lastRank                 int32
	// unmatched is set when the other ranks' parts could not be identified, so that it has one member.
	unmatched bool
}

// series is the operations of a group that share a key space: those of one type, or all that have labels.
type series struct {
	seriesKey
	// These map keys to operations, during matching.
	byNumber map[uint32]uint32
	byLabel  map[string]uint32
}

type seriesKey struct {
	group    *group
	op       profile.Op
	labelled bool
}

// group is a communicator, with the ranks that have parts on it.
type group struct {
	name, id string
	ranks    []int
}

// digits is the part of the id that operation names carry.
func (g *group) digits() string { return ("00" + g.id)[len(g.id)-1:] }

// matching assigns the parts of all ranks to operations.
type matching struct {
	recordings    []*recording
	groups        map[string]*group
	series        []series
	seriesIndexes map[seriesKey]uint32
	operations    []operation
	members       []partRef
}

// orderedBatch holds the parts that are matched by their order: those of one group in one step.
type orderedBatch struct {
	group        *group
	step         int64
	pointToPoint bool
}

// match takes recordings in the order of their ranks.
func match(recordings []*recording) *matching {
	m := &matching{recordings: recordings, groups: map[string]*group{}, seriesIndexes: map[seriesKey]uint32{}}
	rounds := map[orderedBatch][][]partRef{} // by rank
	for recordingIndex, r := range recordings {
		seriesOfClass := make([]uint32, len(r.classes))
		for i, class := range r.classes {
			seriesOfClass[i] = m.getSeries(m.joinGroup(r.names[class.group], r.rank), class.op, class.key == byLabel)
		}
		for index, p := range r.parts.all() {
			s := &m.series[seriesOfClass[p.class]]
			switch class := &r.classes[p.class]; class.key {
			case byLabel:
				addByKey(m, s.byLabel, r.names[p.number], seriesOfClass[p.class], p.number, member{p, r})
			case bySequence:
				addByKey(m, s.byNumber, p.number, seriesOfClass[p.class], p.number, member{p, r})
			case byOrder:
				key := orderedBatch{s.group, r.steps[p.step].Step, class.op.PointToPoint()}
				lists := rounds[key]
				if len(lists) == 0 || m.resolve(lists[len(lists)-1][0]).in.rank != r.rank {
					lists = append(lists, nil)
					rounds[key] = lists
				}
				lists[len(lists)-1] = append(lists[len(lists)-1], partRef{uint32(recordingIndex), index})
			}
		}
	}
	m.matchByOrder(rounds)
	for i := range m.series {
		m.series[i].byNumber, m.series[i].byLabel = nil, nil
	}
	m.indexMembers()
	return m
}

func (m *matching) joinGroup(name string, rank int) *group {
	id := ascend.GroupID(name)
	g := m.groups[id]
	if g == nil {
		g = &group{name: name, id: id}
		m.groups[id] = g
	}
	if len(g.ranks) == 0 || g.ranks[len(g.ranks)-1] != rank {
		g.ranks = append(g.ranks, rank)
	}
	return g
}

func (m *matching) getSeries(g *group, op profile.Op, labelled bool) uint32 {
	key := seriesKey{group: g, op: op}
	if labelled {
		key = seriesKey{group: g, labelled: true}
	}
	index, known := m.seriesIndexes[key]
	if !known {
		index = uint32(len(m.series))
		m.seriesIndexes[key] = index
		m.series = append(m.series, series{key, map[uint32]uint32{}, map[string]uint32{}})
	}
	return index
}

// addByKey adds a member to the operation with its key. A key that a rank repeats, as after a restart, stays unmatched.
func addByKey[K comparable](m *matching, operations map[K]uint32, key K, series, number uint32, added member) {
	index, known := operations[key]
	switch {
	case !known:
		m.addOperation(series, number, added, false)
		operations[key] = added.operation
	case int(m.operations[index].lastRank) == added.in.rank:
		m.addOperation(series, number, added, true)
	default:
		added.operation = index
		m.operations[index].memberCount++
		m.operations[index].lastRank = int32(added.in.rank)
	}
}

func (m *matching) addOperation(series, number uint32, first member, unmatched bool) {
	first.operation = uint32(len(m.operations))
	m.operations = append(m.operations, operation{series: series, number: number, memberCount: 1, lastRank: int32(first.in.rank), unmatched: unmatched})
}

func (m *matching) matchByOrder(rounds map[orderedBatch][][]partRef) {
	next := map[orderedBatch]uint32{} // the number of each group's next operation; the keys have no step
	for _, key := range slices.SortedFunc(maps.Keys(rounds), func(a, b orderedBatch) int {
		if order := cmp.Or(cmp.Compare(a.group.id, b.group.id), cmp.Compare(a.step, b.step)); order != 0 {
			return order
		}
		return cmp.Compare(m.resolve(rounds[a][0][0]).op(), m.resolve(rounds[b][0][0]).op())
	}) {
		lists, counter := rounds[key], orderedBatch{group: key.group, pointToPoint: key.pointToPoint}
		agree, longest, first := m.isSameSequence(lists, key.pointToPoint), 0, next[counter]
		for _, list := range lists {
			longest = max(longest, len(list))
			for i, ref := range list {
				added, number := m.resolve(ref), first+uint32(i)
				series := m.getSeries(key.group, added.op(), false)
				if agree {
					addByKey(m, m.series[series].byNumber, number, series, number, added)
				} else {
					m.addOperation(series, number, added, true)
				}
			}
		}
		next[counter] += uint32(longest)
	}
}

// isSameSequence reports whether the n-th part of each list is certain to be the same operation.
func (m *matching) isSameSequence(lists [][]partRef, pointToPoint bool) bool {
	if pointToPoint && len(lists) > 2 {
		return false
	}
	return !slices.ContainsFunc(lists[1:], func(list []partRef) bool {
		return !slices.EqualFunc(list, lists[0], func(a, b partRef) bool { return pointToPoint || m.resolve(a).op() == m.resolve(b).op() })
	})
}

// indexMembers fills members by a counting sort on the parts' operations.
func (m *matching) indexMembers() {
	var total uint32
	for i := range m.operations {
		o := &m.operations[i]
		o.firstMember = total
		total += o.memberCount
		o.memberCount = 0
	}
	m.members = make([]partRef, total)
	for recordingIndex, r := range m.recordings {
		for index, p := range r.parts.all() {
			o := &m.operations[p.operation]
			m.members[o.firstMember+o.memberCount] = partRef{uint32(recordingIndex), index}
			o.memberCount++
		}
	}
}

func (m *matching) resolve(ref partRef) member {
	r := m.recordings[ref.recording]
	return member{r.parts.at(ref.part), r}
}

func (m *matching) operationOf(of member) *operation { return &m.operations[of.operation] }

func (m *matching) groupOf(o *operation) *group { return m.series[o.series].group }

func (m *matching) firstMemberOf(o *operation) member { return m.resolve(m.members[o.firstMember]) }

// membersOf yields the operation's members by rank.
func (m *matching) membersOf(o *operation) iter.Seq[member] {
	return func(yield func(member) bool) {
		for _, ref := range m.members[o.firstMember:][:o.memberCount] {
			if !yield(m.resolve(ref)) {
				return
			}
		}
	}
}

// findExtremes returns the members that arrived last and first. The duration of
// slow is the transfer, and the rest of another member's duration is waiting.
func (m *matching) findExtremes(o *operation) (slow, fast member) {
	slow = m.firstMemberOf(o)
	fast = slow
	for other := range m.membersOf(o) {
		if other.duration < slow.duration {
			slow = other
		}
		if other.duration > fast.duration {
			fast = other
		}
	}
	return slow, fast
}

var ascendTypes = map[profile.Op]string{
	profile.AllReduce: "allReduce", profile.AllGather: "allGather", profile.ReduceScatter: "reduceScatter",
	profile.AllToAll: "alltoall", profile.Recv: "receive", profile.SendRecv: "batchSendRecv",
}

// formatKey returns the operation's key in the tables: the profiler's name for it, or one in Ascend's format.
func (m *matching) formatKey(o *operation) string {
	s := &m.series[o.series]
	if s.labelled {
		return m.firstMemberOf(o).in.names[o.number]
	}
	kind := cmp.Or(ascendTypes[s.op], s.op.String())
	return "hcom_" + kind + "__" + s.group.digits() + "_" + strconv.FormatUint(uint64(o.number), 10) + "_1"
}

// describeOperation names the operation in a sentence, in its own producer's terms.
func (m *matching) describeOperation(o *operation) string {
	s := &m.series[o.series]
	switch {
	case s.labelled:
		return m.formatKey(o)
	case s.group.name == "":
		return fmt.Sprintf("%s #%d", s.op, o.number)
	}
	return fmt.Sprintf("%s #%d of group %q", s.op, o.number, s.group.name)
}
