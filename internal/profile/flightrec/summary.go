package flightrec

import (
	"cmp"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"time"

	"monitord/internal/profile"
)

const (
	// runningThreshold is the maximum age of the newest entry, at the time of writing, in the dump of a
	// running job. A collective timeout takes minutes.
	runningThreshold = 10 * time.Second
	maxPending       = 256
)

// transferName matches "send 0->3" and "recv 0<-3", whose ranks are the group's own.
var transferName = regexp.MustCompile(`\d+(?:->|<-)(\d{1,7})$`)

// batch identifies the entries that were launched together. Only the last of
// them ever changes its state.
type batch struct {
	group                string
	collective, transfer int64
}

// summaryBuilder builds a profile.Dump.
type summaryBuilder struct {
	*recording
	dump         profile.Dump
	groupIndexes map[string]int // of groups in dump.Groups
}

// summarize reduces the recording of rank, written at the given time. It also
// returns the job's size, or zero.
func (r *recording) summarize(rank int, written time.Time) (*profile.Dump, int) {
	s := summaryBuilder{recording: r, groupIndexes: map[string]int{}}
	finished := make(map[batch]bool)
	lastCompleted := make(map[string]int)
	running := runningThreshold
	for i := range r.entries {
		e := &r.entries[i]
		if e.group == "" {
			e.group = strconv.FormatInt(e.groupID, 10)
		}
		if e.finished && e.name == "nccl:coalesced" {
			finished[batch{e.group, e.collective, e.transfer}] = true
		}
		if e.finished {
			lastCompleted[e.group] = i
		}
		if e.timeout > 0 {
			running = min(running, e.timeout/2)
		}
		s.dump.Time = max(s.dump.Time, e.created)
	}
	s.dump.Written = written.UnixNano()
	s.dump.Running = s.dump.Time > 0 && written.Sub(time.Unix(0, s.dump.Time)).Abs() < running

	// Counters are exact where no entry is left, but a transfer overwrites them.
	names := r.groupNames()
	for _, e := range r.entries {
		if e.isTransfer() {
			delete(names, e.groupID)
		}
	}
	for _, id := range slices.Sorted(maps.Keys(names)) {
		g := &s.dump.Groups[s.getOrAddGroup(names[id])]
		g.Issued, g.Finished = r.counters[id].issued, r.counters[id].finished
	}
	for i := range r.entries {
		e := &r.entries[i]
		// A retired entry has timed out unless the group has continued past it.
		isFinished := e.finished || finished[batch{e.group, e.collective, e.transfer}] || e.retired && i < lastCompleted[e.group]
		if e.retired && !isFinished {
			s.dump.Running = false
		}
		if _, seen := s.groupIndexes[e.group]; seen || len(s.groupIndexes) < maxGroups {
			s.addEntry(e, isFinished, rank)
		}
	}

	world := 0
	for _, config := range r.configs {
		if config.purpose == "default_pg" {
			world = config.size
		}
	}
	return &s.dump, world
}

func (e *entry) isTransfer() bool {
	return e.p2p || e.name != "nccl:coalesced" && profile.ParseOp(e.name).PointToPoint()
}

// groupNames maps process-local group ids to job-wide group names. Entries state that mapping, but the faulty
// rank may have none. Ids and names both increase with group creation, so they are also paired in order unless
// an entry contradicts that.
func (r *recording) groupNames() map[int64]string {
	explicit := make(map[int64]string)
	for _, e := range r.entries {
		if _, counted := r.counters[e.groupID]; counted {
			explicit[e.groupID] = e.group
		}
	}
	ids := slices.Sorted(maps.Keys(r.counters))
	names := slices.SortedFunc(maps.Keys(r.configs), func(a, b string) int { return cmp.Compare(asInteger(a), asInteger(b)) })
	if len(ids) != len(names) {
		return explicit
	}
	paired := make(map[int64]string)
	for i, id := range ids {
		name, known := explicit[id]
		if _, err := strconv.ParseUint(names[i], 10, 31); err != nil || known && name != names[i] {
			return explicit
		}
		paired[id] = names[i]
	}
	return paired
}

// getOrAddGroup returns the index of a group in dump.Groups, and adds the group if it is absent.
func (s *summaryBuilder) getOrAddGroup(name string) int {
	index, ok := s.groupIndexes[name]
	if !ok {
		index = len(s.dump.Groups)
		s.groupIndexes[name] = index
		id := profile.GroupID{Name: name}
		if config := s.configs[name]; config.size > 0 {
			id.First, id.Size = config.members[0][0], config.size
		}
		s.dump.Groups = append(s.dump.Groups, profile.DumpGroup{GroupID: id})
	}
	return index
}

func (s *summaryBuilder) addEntry(e *entry, finished bool, rank int) {
	index := s.getOrAddGroup(e.group)
	g := &s.dump.Groups[index]
	g.Issued = max(g.Issued, e.collective)
	transfer := e.isTransfer()
	if finished {
		if !transfer {
			g.Finished = max(g.Finished, e.collective)
		}
		return
	}
	if e.name == "nccl:coalesced" || len(s.dump.Pending) >= maxPending {
		return // a batch is represented by its member entries
	}
	op := profile.PendingOp{Group: index, Op: profile.ParseOp(e.name), Peer: profile.Unknown, Started: e.started}
	if transfer {
		if !op.Op.PointToPoint() {
			op.Op = profile.SendRecv
		}
		op.Peer = peerOf(e.name, s.configs[e.group].members, rank)
	} else {
		op.Seq, op.Shape = e.collective, e.hashInputs(op.Op)
	}
	older := slices.IndexFunc(s.dump.Pending, func(p profile.PendingOp) bool {
		return p.Group == index && p.Peer == op.Peer && p.Op.PointToPoint() == transfer
	})
	if older >= 0 {
		if first := &s.dump.Pending[older]; first.NextMutual == 0 && op.Op.Mutual() && op.Seq > first.Seq {
			first.NextMutual = op.Seq
		}
		return
	}
	if !transfer {
		g.Finished = max(0, op.Seq-1)
	}
	if g.Members = s.configs[e.group].members; e.purpose != "undefined" {
		g.Purpose = e.purpose
	}
	s.dump.Pending = append(s.dump.Pending, op)
}

// peerOf returns the global rank at the other end of rank's transfer, or Unknown.
func peerOf(name string, members profile.RankRuns, rank int) int {
	match := transferName.FindStringSubmatch(name)
	if match == nil {
		return profile.Unknown
	}
	local, _ := strconv.Atoi(match[1]) // at most seven digits
	for _, run := range members {
		if local < run[2] {
			if peer := run[0] + local*run[1]; peer != rank {
				return peer
			}
			break
		}
		local -= run[2]
	}
	return profile.Unknown
}
