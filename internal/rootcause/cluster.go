package rootcause

import (
	"cmp"
	"iter"
	"maps"
	"slices"
	"time"

	"monitord/internal/profile"
	"monitord/internal/profile/ascend"
)

// Cluster holds the profilers' own summaries of all ranks. A rank whose profiler
// wrote none gets them from its records.
type Cluster struct {
	StepTraces  []StepTrace
	Parallelism ascend.Parallelism
	// Communicators lists a group twice if it has both kinds of operation.
	Communicators []*Communicator
}

// StepTrace is one rank's row of step_trace_time.csv.
type StepTrace struct {
	Rank, Stage int // Stage may be profile.Unknown
	ascend.StepTime
}

// Communicator is a group's collectives, or its sends and receives.
type Communicator struct {
	ID, Name, Purpose string
	PointToPoint      bool
	Ranks             []int
	// Links has global ranks. A link to a rank that cannot be identified is omitted.
	Links []ascend.MatrixLink

	// Both are by step.
	summarized map[int64][]RankOperation
	matched    map[int64][]uint32
	matching   *matching
}

// RankOperation is one rank's part in an operation.
type RankOperation struct {
	Rank int
	*ascend.Operation
}

func (c *Communicator) addRank(rank int) {
	if index, found := slices.BinarySearch(c.Ranks, rank); !found {
		c.Ranks = slices.Insert(c.Ranks, index, rank)
	}
}

// Steps lists the steps that have operations.
func (c *Communicator) Steps() []int64 {
	return slices.AppendSeq(slices.Collect(maps.Keys(c.summarized)), maps.Keys(c.matched))
}

// Operations yields the parts of each operation of a step. They are valid until
// the next is yielded.
func (c *Communicator) Operations(step int64) iter.Seq[[]RankOperation] {
	return func(yield func([]RankOperation) bool) {
		for rest := c.summarized[step]; len(rest) > 0; {
			n := 1
			for n < len(rest) && rest[n].Entry == rest[0].Entry && rest[n].Rank != rest[n-1].Rank {
				n++
			}
			if !yield(rest[:n]) {
				return
			}
			rest = rest[n:]
		}
		var parts []RankOperation
		values := make([]ascend.Operation, len(c.Ranks))
		for _, index := range c.matched[step] {
			o := &c.matching.operations[index]
			entry := ascend.Entry{Step: step, Name: c.matching.formatKey(o), Group: c.ID, PointToPoint: c.PointToPoint}
			slow, _ := c.matching.findExtremes(o)
			parts = parts[:0]
			for m := range c.matching.membersOf(o) {
				value := &values[len(parts)]
				*value = ascend.Operation{
					Entry: entry, Start: m.start, Elapsed: float64(m.duration) / 1e6,
					Transit: float64(slow.duration) / 1e6, Wait: float64(m.duration-slow.duration) / 1e6,
				}
				parts = append(parts, RankOperation{m.in.rank, value})
			}
			if !yield(parts) {
				return
			}
		}
	}
}

// findDeclaredGroup returns what any rank declares about the group with an id.
func (j *job) findDeclaredGroup(id string) profile.Group {
	if j.declarations == nil {
		j.declarations = map[string]profile.Group{}
		for _, r := range j.recordings {
			for _, g := range r.groups {
				id := ascend.GroupID(g.Name)
				if g.Name == id && g.Ranks == nil && r.detail != nil {
					continue // Only its size is known, from the link matrix.
				}
				if r.detail != nil {
					g.Name = cmp.Or(r.detail.GroupNames[id], g.Name)
				}
				j.declarations[id] = g
			}
		}
	}
	return j.declarations[id]
}

func (j *job) buildCluster() Cluster {
	var cluster Cluster
	type key struct {
		id           string
		pointToPoint bool
	}
	communicators := map[key]*Communicator{}
	join := func(id string, pointToPoint bool, rank int) *Communicator {
		c := communicators[key{id, pointToPoint}]
		if c == nil {
			declared := j.findDeclaredGroup(id)
			c = &Communicator{ID: id, Name: declared.Name, Purpose: declared.Purpose, PointToPoint: pointToPoint, matching: j.matching}
			c.summarized, c.matched = map[int64][]RankOperation{}, map[int64][]uint32{}
			communicators[key{id, pointToPoint}], cluster.Communicators = c, append(cluster.Communicators, c)
		}
		c.addRank(rank)
		return c
	}
	for _, r := range j.recordings {
		cluster.StepTraces = append(cluster.StepTraces, r.stepTraces(j.options)...)
		if r.detail == nil {
			continue
		}
		cluster.Parallelism = cmp.Or(cluster.Parallelism, r.detail.Parallelism)
		for i := range r.detail.Operations {
			if o := &r.detail.Operations[i]; j.options.coversStep(o.Step) {
				c := join(o.Group, o.PointToPoint, r.rank)
				c.summarized[o.Step] = append(c.summarized[o.Step], RankOperation{r.rank, o})
			}
		}
	}
	if len(communicators) == 0 {
		for i := range j.operations {
			o := &j.operations[i]
			if o.unmatched {
				continue
			}
			first, g := j.firstMemberOf(o), j.groupOf(o)
			c := join(g.id, first.op().PointToPoint(), first.in.rank)
			for m := range j.membersOf(o) {
				c.addRank(m.in.rank)
			}
			step := first.getStep().Step
			c.Name, c.matched[step] = cmp.Or(c.Name, g.name), append(c.matched[step], uint32(i))
		}
	}
	for _, link := range j.globalLinks() {
		if c := communicators[key{link.Group, link.PointToPoint}]; c != nil {
			c.Links = append(c.Links, link)
		}
	}
	for _, c := range cluster.Communicators {
		for _, parts := range c.summarized {
			slices.SortStableFunc(parts, func(a, b RankOperation) int { return cmp.Compare(a.Name, b.Name) })
		}
	}
	return cluster
}

// globalLinks renumbers the matrices' group-local ranks. A rank's own number in
// a group shows in its link to itself; the others' only in the group's declaration.
func (j *job) globalLinks() (links []ascend.MatrixLink) {
	global := map[string]map[int]int{}
	for _, r := range j.recordings {
		if r.detail == nil {
			continue
		}
		for _, link := range r.detail.Matrix {
			if global[link.Group] == nil {
				global[link.Group] = maps.Collect(slices.All(slices.Sorted(slices.Values(j.findDeclaredGroup(link.Group).Ranks))))
			}
			if _, known := global[link.Group][link.From]; !known && link.From == link.To {
				global[link.Group][link.From] = r.rank
			}
			if j.options.coversStep(link.Step) {
				links = append(links, link)
			}
		}
	}
	kept := links[:0]
	for _, link := range links {
		var from, to bool
		link.From, from = global[link.Group][link.From]
		if link.To, to = global[link.Group][link.To]; from && to {
			kept = append(kept, link)
		}
	}
	return kept
}

func (r *recording) stepTraces(options *Options) (rows []StepTrace) {
	if r.detail != nil && len(r.detail.StepTimes) > 0 {
		for _, row := range r.detail.StepTimes {
			if options.coversStep(row.Step) {
				rows = append(rows, StepTrace{r.rank, r.source.Stage, row})
			}
		}
		return rows
	}
	for i := range r.steps {
		s := &r.steps[i]
		if !s.covered || !s.timed {
			continue
		}
		row := ascend.StepTime{Step: s.Step}
		exposed := s.Comm - s.Overlap
		for column, value := range [...]time.Duration{
			ascend.Computing: s.Compute, ascend.NotOverlapped: exposed, ascend.Overlapped: s.Overlap,
			ascend.Communication: s.Comm, ascend.Free: s.Idle, ascend.Stage: s.Compute + exposed + s.Idle - s.receiving,
			ascend.Bubble: s.receiving, ascend.NotOverlappedNorReceiving: max(exposed-s.receiving, 0), ascend.Preparing: s.preparing,
		} {
			row.Microseconds[column] = float64(value) / 1e3
		}
		rows = append(rows, StepTrace{r.rank, r.source.Stage, row})
	}
	return rows
}
