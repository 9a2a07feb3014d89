package ingest

import (
	"cmp"
	"slices"
	"sync"

	"monitord/internal/archive"
	"monitord/internal/model"
)

// allocationFamily is the issuer of an allocation's id. Only allocations of one family are compared.
type allocationFamily uint8

const (
	schedulerFamily allocationFamily = iota
	launcherFamily
	familyCount
)

// allocationName is what a path states about an allocation. id is empty if it names none.
type allocationName struct {
	family allocationFamily
	id     string
	// prefix is the scheduler's name for the job, such as "train" in train-123456.out, or empty.
	prefix string
	// jobName is the last component of the job's name if the allocation is a separate job.
	jobName string
}

// placement is the job that an allocation belongs to. The values are persisted.
type placement uint8

const (
	unplaced placement = iota
	// placedAsAttempt makes the allocation an attempt of its directory's job.
	placedAsAttempt
	// placedProvisionally makes an allocation without steps a separate job until its first step.
	placedProvisionally
	placedSeparately
)

// allocationState is stored in the checkpoint of each stream of an allocation.
type allocationState struct {
	Extent    extent    `cbor:"Extent"`
	Placement placement `cbor:"Placement"`
	// Sequence orders the attempts of a directory's job. It counts from 1.
	Sequence int `cbor:"Sequence"`
	// Revision counts the changes, and so identifies the newest of the stored copies.
	Revision int64 `cbor:"Revision"`
}

// allocation is the output of one scheduler job id, or one torchrun run id, in one run directory.
// Allocations that follow each other are attempts of the directory's job. One that overlaps with
// another, or has another prefix, is a separate job.
type allocation struct {
	allocationName
	allocationState
	group       *allocationGroup
	separateJob string
	streamCount int
}

type allocationGroupKey struct {
	job    string
	family allocationFamily
}

// allocationGroup holds the allocations of one family in one run directory.
type allocationGroup struct {
	allocationGroupKey
	allocations map[string]*allocation
	// current is the latest attempt of the directory's job, or nil.
	current *allocation
	// isShared is set for a root in which allocations have overlapped. It holds unrelated runs,
	// so every later allocation is a separate job.
	isRoot, isShared bool
}

// allocationTable assigns allocations to jobs. It is safe for concurrent use.
type allocationTable struct {
	mu     sync.Mutex
	groups map[allocationGroupKey]*allocationGroup
	byUnit map[string]*allocation
}

func newAllocationTable() *allocationTable {
	return &allocationTable{groups: map[allocationGroupKey]*allocationGroup{}, byUnit: map[string]*allocation{}}
}

// acquire returns the allocation of the stream unit, whose directory has the given job.
func (t *allocationTable) acquire(job string, request *allocationRequest, unit string) *allocation {
	t.mu.Lock()
	defer t.mu.Unlock()
	if a := t.byUnit[unit]; a != nil {
		return a
	}
	name, separateJob := request.name, request.separateJob
	key := allocationGroupKey{job, name.family}
	group := t.groups[key]
	if group == nil {
		group = &allocationGroup{allocationGroupKey: key, allocations: map[string]*allocation{}, isRoot: request.isRoot}
		t.groups[key] = group
	}
	a := group.allocations[name.id]
	if a == nil {
		a = &allocation{allocationName: name, group: group, separateJob: separateJob}
		group.allocations[name.id] = a
	} else if a.prefix == "" && name.prefix != "" && a.Placement == unplaced {
		a.allocationName, a.separateJob = name, separateJob // The log's name is preferred to NCCL Inspector's.
	}
	a.streamCount++
	t.byUnit[unit] = a
	return a
}

// release removes the stream unit, and its allocation if that has no other stream.
func (t *allocationTable) release(unit string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	a := t.byUnit[unit]
	if a == nil {
		return
	}
	delete(t.byUnit, unit)
	a.streamCount--
	if a.streamCount == 0 {
		delete(a.group.allocations, a.id)
	}
	if len(a.group.allocations) == 0 {
		delete(t.groups, a.group.allocationGroupKey)
	}
}

// restore applies a stored copy of a's state if it is newer, and returns a's job.
func (t *allocationTable) restore(a *allocation, stored *allocationState) string {
	t.mu.Lock()
	defer t.mu.Unlock()
	if stored.Revision > a.Revision {
		a.allocationState = *stored
	}
	group := a.group
	if a.Placement == placedAsAttempt && (group.current == nil || a.Sequence > group.current.Sequence) {
		group.current = a
	}
	group.isShared = group.isShared || group.isRoot && a.Placement == placedSeparately
	return a.resolveJob()
}

// getState returns a's job and state, and whether its directory has other allocations.
func (t *allocationTable) getState(a *allocation) (job string, state allocationState, hasSiblings bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return a.resolveJob(), a.allocationState, len(a.group.allocations) > 1
}

func (a *allocation) resolveJob() string {
	if a.Placement == placedProvisionally || a.Placement == placedSeparately {
		return a.separateJob
	}
	return a.group.job
}

// extend adds messages to a's extent, without placing a.
func (t *allocationTable) extend(a *allocation, messages []model.Message, modTime int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	a.Extent.addMessages(messages, modTime)
}

// observe adds messages to a's extent, places a if they allow it, and returns a's job.
// isGrowing is set when the messages were written while the stream was followed.
func (t *allocationTable) observe(a *allocation, messages []model.Message, modTime int64, isGrowing bool) string {
	t.mu.Lock()
	defer t.mu.Unlock()
	hasStep := a.Extent.addMessages(messages, modTime)
	a.Revision++
	switch group := a.group; {
	case a.Placement == unplaced, a.Placement == placedProvisionally && hasStep:
		group.place(a, isGrowing)
	case a.Placement == placedAsAttempt && a != group.current && hasStep && isGrowing:
		group.separate(a) // It has outlived the start of its successor.
	}
	return a.resolveJob()
}

// placeAll places allocations that were discovered together. Of two that overlap, both become separate jobs.
func (t *allocationTable) placeAll(allocations []*allocation) {
	t.mu.Lock()
	defer t.mu.Unlock()
	byGroup := map[*allocationGroup][]*allocation{}
	for _, a := range allocations {
		if a.Placement == unplaced {
			byGroup[a.group] = append(byGroup[a.group], a)
		}
	}
	for group, members := range byGroup {
		group.placeAll(members)
	}
}

func (g *allocationGroup) placeAll(members []*allocation) {
	sortAllocations(members)
	// latest is the member that ends last among those so far.
	var latest *allocation
	for _, a := range members {
		if !a.Extent.hasSteps() {
			continue
		}
		if latest != nil && latest.conflictsWith(a, false) {
			g.separate(latest)
			g.separate(a)
			if compareEnds(&a.Extent, &latest.Extent) < 0 {
				continue
			}
		}
		latest = a
	}
	for _, a := range members {
		if a.Placement == unplaced {
			g.place(a, false)
		}
		a.Revision++
	}
}

// sortAllocations sorts by first timestamp if all have one. Otherwise it sorts a scheduler's by id,
// and a launcher's, whose ids have no order, by modification time.
func sortAllocations(allocations []*allocation) {
	areTimed := !slices.ContainsFunc(allocations, func(a *allocation) bool { return a.Extent.Logged.FirstTime == 0 })
	slices.SortFunc(allocations, func(a, b *allocation) int {
		order := 0
		if areTimed {
			order = cmp.Compare(a.Extent.Logged.FirstTime, b.Extent.Logged.FirstTime)
		} else if a.family == launcherFamily {
			order = cmp.Compare(a.Extent.ModTime, b.Extent.ModTime)
		}
		if order != 0 {
			return order
		}
		return archive.CompareNatural(a.id, b.id)
	})
}

func compareEnds(a, b *extent) int {
	return cmp.Or(cmp.Compare(a.Logged.LastTime, b.Logged.LastTime), cmp.Compare(a.Recorded.LastTime, b.Recorded.LastTime),
		cmp.Compare(a.ModTime, b.ModTime))
}

// place makes a the next attempt of the directory's job, or else a separate job.
func (g *allocationGroup) place(a *allocation, isGrowing bool) {
	previous := g.current
	switch {
	case g.isShared:
		a.Placement = placedSeparately
	case previous == nil:
		a.Placement, a.Sequence, g.current = placedAsAttempt, 1, a
	case !a.Extent.hasSteps() && (!previous.Extent.Ended || previous.hasOtherPrefix(a)):
		// It may be another program's log, which must not end a running attempt.
		a.Placement = placedProvisionally
	case a.Extent.hasSteps() && previous.Extent.hasSteps() && previous.conflictsWith(a, isGrowing):
		g.separate(a)
	default:
		a.Placement, a.Sequence, g.current = placedAsAttempt, previous.Sequence+1, a
	}
}

func (g *allocationGroup) separate(a *allocation) {
	a.Placement, g.isShared = placedSeparately, g.isRoot
}

func (a *allocation) hasOtherPrefix(other *allocation) bool {
	return a.prefix != other.prefix && a.prefix != "" && other.prefix != ""
}

func (a *allocation) conflictsWith(next *allocation, isGrowing bool) bool {
	return a.hasOtherPrefix(next) || a.Extent.overlaps(&next.Extent, isGrowing)
}
