package hang

import (
	"cmp"
	"maps"
	"slices"

	"monitord/detect"
	"monitord/internal/alert"
	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
)

const (
	// maxLagSteps is the number of steps behind the newest rank from which a position is stale.
	maxLagSteps = 3
	// minBlockedLaunches is the number of trailing launches without device records that dropped records do not explain.
	minBlockedLaunches = 3
	// lossyBlockedRatio is the number of blocked ranks per rank that dropped records can show as computing.
	lossyBlockedRatio = 5
)

// position is a rank's progress within its open step.
type position struct {
	join.Member
	PID int `cbor:"PID"`
	model.Progress
}

// countTrailingLaunches returns the number of launches after the last finished device record.
func (p *position) countTrailingLaunches() int { return p.Outstanding - p.Overtaken }

// UpdatePosition records a rank's progress, and reports whether it has advanced. isGrowing states
// that the writer is running, so that it replaces another process even if its clock is behind.
func (d *Detector) UpdatePosition(member join.Member, pid int, p *model.Progress, isGrowing bool) (advanced bool) {
	old := d.Positions[member.Rank]
	if old != nil {
		isReplay := old.PID == pid && p.Records < old.Records && p.Time <= old.Time
		isEarlierProcess := old.PID != pid && p.Time < old.Time && !isGrowing
		if isReplay || isEarlierProcess {
			return false
		}
	}
	if d.Positions == nil {
		d.Positions = make(map[int]*position)
	}
	d.Positions[member.Rank] = &position{member, pid, *p}
	return p.Records > 0 && (old == nil || old.PID != pid || p.Time > old.Time || p.Records > old.Records)
}

// LatestRecordTime returns the event time of a rank's latest record, or zero.
func (d *Detector) LatestRecordTime(rank int) int64 {
	if p := d.Positions[rank]; p != nil {
		return p.Time
	}
	return 0
}

// HasIdleRanks reports whether all other ranks wait for a few with nothing
// outstanding, and whether one of those stopped between two steps.
func (d *Detector) HasIdleRanks(isUnobserved func(rank int) bool) (hasIdle, isBetweenSteps bool) {
	s := d.takeSnapshot(isUnobserved)
	return len(s.idle) > 0, s.isBetweenSteps
}

// progressSnapshot classifies the ranks of an inactive job. When a job is killed its
// ranks stop anywhere; when it hangs, all but the faulty ones reach a collective.
type progressSnapshot struct {
	// At most one of these is set: the few ranks that all others wait for, and
	// that have nothing outstanding or have not finished a kernel.
	idle, computing []join.Member
	// rankCount counts the classified ranks, and waitingCount those that are blocked in a collective.
	rankCount, waitingCount int
	// awaitedGroup is the group of a blocked rank's collective, or empty.
	awaitedGroup string
	waits        []alert.Wait
	// allWaiting is set when every classified rank is blocked.
	allWaiting      bool
	hasFinishedRank bool
	// isBetweenSteps is set when an idle rank stopped where a checkpoint or an evaluation would be.
	isBetweenSteps bool
	// step is an idle rank's open step.
	step int64
}

func (s *progressSnapshot) newJobWideFinding(cause, sentence string) *finding {
	return &finding{
		waitingCount: s.waitingCount, cause: cause, sentences: []string{sentence},
		evidence: alert.Evidence{Group: s.awaitedGroup, Waits: s.waits},
	}
}

// listCurrentPositions returns, by rank, the observed positions that are not stale: a stale one shows where
// a stream ended, not where its rank stopped. It returns nil unless three quarters of them are current.
func (d *Detector) listCurrentPositions(isUnobserved func(rank int) bool) []*position {
	var observed []*position
	var newestStep int64
	for _, rank := range slices.Sorted(maps.Keys(d.Positions)) {
		if p := d.Positions[rank]; (p.Records > 0 || p.Finished) && !isUnobserved(rank) {
			observed = append(observed, p)
			newestStep = max(newestStep, p.Step)
		}
	}
	observedCount := len(observed)
	current := slices.DeleteFunc(observed, func(p *position) bool {
		return p.Step != profile.Unknown && newestStep-p.Step >= maxLagSteps
	})
	if 4*len(current) < 3*observedCount {
		return nil
	}
	return current
}

// findIdleLossyRank returns the only position whose outstanding launches can all be dropped records, or nil.
func findIdleLossyRank(positions []*position) (candidate *position) {
	for _, p := range positions {
		switch trailing := p.countTrailingLaunches(); {
		case trailing >= minBlockedLaunches:
		case candidate == nil && p.Lossy && trailing <= 1:
			candidate = p
		default:
			return nil
		}
	}
	return candidate
}

func (d *Detector) takeSnapshot(isUnobserved func(rank int) bool) *progressSnapshot {
	positions := d.listCurrentPositions(isUnobserved)
	s := &progressSnapshot{hasFinishedRank: slices.ContainsFunc(positions, func(p *position) bool { return p.Finished })}
	if s.hasFinishedRank || slices.ContainsFunc(positions, func(p *position) bool { return !p.SeesLaunches }) {
		return s
	}
	var idle, computing []join.Member
	table, idleLossyRank := waitTable{}, findIdleLossyRank(positions)
	for _, p := range positions {
		switch {
		case p.Outstanding == 0 || p == idleLossyRank:
			idle = append(idle, p.Member)
			s.isBetweenSteps = s.isBetweenSteps || p.BetweenSteps
			s.step = p.Step
			table.addRank(operationKey{}, p.Rank)
		case p.AtKernel:
			computing = append(computing, p.Member)
			table.addRank(operationKey{}, p.Rank)
		default:
			s.waitingCount++
			s.awaitedGroup = cmp.Or(s.awaitedGroup, p.Awaited)
			table.addRank(operationKey{group: p.Awaited, collective: "collective"}, p.Rank)
		}
	}
	// A blocked rank looks like that if the record of its last kernel was dropped.
	isLossy := slices.ContainsFunc(positions, func(p *position) bool { return p.Lossy })
	if isLossy && len(idle) == 1 && lossyBlockedRatio*len(computing) <= s.waitingCount {
		s.waitingCount, computing = s.waitingCount+len(computing), nil
	}
	s.rankCount, s.waits = len(positions), table.listWaits()
	spansNodes := slices.ContainsFunc(idle, func(m join.Member) bool { return detect.NodeKey(m) != detect.NodeKey(idle[0]) })
	switch {
	case s.waitingCount == 0:
	case len(idle)+len(computing) == 0:
		s.allWaiting = true
	case len(idle) == 0 && len(computing) == 1:
		s.computing = computing
	case len(computing) == 0 && len(idle) <= s.waitingCount && (len(idle) <= 2 || !spansNodes):
		s.idle = idle
	}
	return s
}
