package hang

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"monitord/internal/alert"
	"monitord/internal/profile"
)

const (
	// maxStallAge is how long a stall report shows that its process is alive.
	maxStallAge = 3 * profile.StallInterval
	// minStallIdle is the Idle below which a rank was active when it reported, whatever the timeout.
	minStallIdle = 2 * time.Second
	// maxKnownPause extends the timeout of a rank that is known to save, evaluate or compile.
	maxKnownPause = 20 * time.Minute
)

// stallReport is a rank's latest stall.
type stallReport struct {
	Stall profile.Stall `cbor:"Stall"`
	// ReceivedAt is the value of Inactivity.Clock when it arrived.
	ReceivedAt time.Duration `cbor:"ReceivedAt"`
	WorldSize  int           `cbor:"WorldSize"`
	HasDevice  bool          `cbor:"HasDevice,omitempty"`
	// HasFailed is set when the process ended abnormally after the report, which then neither ages nor expires.
	HasFailed bool `cbor:"HasFailed,omitempty"`
}

// AddStall replaces a rank's stall report. clock is on the scale of Inactivity.Clock.
func (d *Detector) AddStall(origin *profile.Origin, stall *profile.Stall, clock time.Duration) {
	report := &stallReport{Stall: *stall, ReceivedAt: clock, WorldSize: origin.World, HasDevice: origin.Device >= 0}
	if previous := d.Stalls[origin.Rank]; previous != nil {
		if stall.Step == previous.Stall.Step && stall.Time == previous.Stall.Time {
			return
		}
		report.Stall.InheritDump(&previous.Stall)
	}
	if d.Stalls == nil {
		d.Stalls = make(map[int]*stallReport)
	}
	d.Stalls[origin.Rank] = report
}

// DropStall discards the report of a rank that has completed a step or finished.
func (d *Detector) DropStall(rank int) { delete(d.Stalls, rank) }

// FreezeStall keeps the report of a rank that has failed as the last known state of that rank.
func (d *Detector) FreezeStall(rank int) {
	if report := d.Stalls[rank]; report != nil {
		report.HasFailed = true
	}
}

// stallSnapshot classifies the ranks whose reports are current. Each list is ascending.
type stallSnapshot struct {
	reports map[int]*stallReport
	// waiting ranks are blocked in a collective, and idle ranks certainly are not. The undecided
	// ones have a busy device, or a state that can result from waiting for one.
	waiting, idle, undecided []int
	// unseenCount is the number of ranks without a current report.
	unseenCount int
	// idleTime is the time since the last activity of any rank, or zero if one is active.
	idleTime time.Duration
}

func (d *Detector) takeStallSnapshot(clock time.Duration) *stallSnapshot {
	s := &stallSnapshot{reports: make(map[int]*stallReport)}
	worldSize := 0
	for _, rank := range slices.Sorted(maps.Keys(d.Stalls)) {
		report := d.Stalls[rank]
		stall, age := &report.Stall, clock-report.ReceivedAt
		if report.HasFailed {
			age = 0
		}
		if age > maxStallAge {
			continue
		}
		idleTime := stall.Idle + age
		if stall.Idle < minStallIdle {
			idleTime = 0
		}
		if len(s.reports) == 0 || idleTime < s.idleTime {
			s.idleTime = idleTime
		}
		s.reports[rank], worldSize = report, max(worldSize, report.WorldSize)
		switch {
		case stall.Collective != "":
			s.waiting = append(s.waiting, rank)
		// A launch into a full device queue blocks with the GIL held, and a synchronize call waits for any stream.
		case stall.DeviceBusy || report.HasDevice && (stall.HoldsGIL || hasPendingCollective(stall.Dump)):
			s.undecided = append(s.undecided, rank)
		default:
			s.idle = append(s.idle, rank)
		}
	}
	s.unseenCount = max(worldSize-len(s.reports), 0)
	return s
}

func hasPendingCollective(dump *profile.Dump) bool {
	return dump != nil && slices.ContainsFunc(dump.Pending, func(p profile.PendingOp) bool { return !p.Op.PointToPoint() })
}

func (s *stallSnapshot) anyStall(ranks []int, matches func(*profile.Stall) bool) bool {
	return slices.ContainsFunc(ranks, func(rank int) bool { return matches(&s.reports[rank].Stall) })
}

// isPause reports whether a rank that waits for no other is in an activity that is expected to be long.
func (s *stallSnapshot) isPause() bool {
	isTraining := func(stall *profile.Stall) bool { return stall.Activity == profile.Training }
	// A rank that has left the training loop while others wait within it will never join them.
	isAwaitedInLoop := s.anyStall(s.waiting, isTraining)
	return s.anyStall(slices.Concat(s.idle, s.undecided), func(stall *profile.Stall) bool {
		return !isTraining(stall) && (stall.Activity != profile.OutsideLoop || !isAwaitedInLoop)
	})
}

// isOverdue reports whether the reports show a hang.
func (s *stallSnapshot) isOverdue(in *Inactivity, hasReportedEvidence bool) bool {
	isTrainable := func(stall *profile.Stall) bool { return stall.Activity != profile.OutsideLoop && !stall.Stopped }
	switch {
	case len(s.reports) == 0 || s.idleTime == 0:
		return false
	case hasReportedEvidence:
		return true
	case len(s.waiting) == 0 && !s.anyStall(slices.Concat(s.idle, s.undecided), isTrainable):
		return false // training is over, or the job is suspended
	case s.isPause():
		return s.idleTime >= in.Timeout+maxKnownPause
	case s.unseenCount > 0:
		// The missing reports may be in transit, and may show a pause.
		return s.idleTime >= in.Timeout+profile.StallInterval && (len(s.idle) > 0 || in.exceedsPause())
	default:
		// The last activity follows the last step, so the job is overdue slightly before its ranks are.
		return s.idleTime >= in.Timeout || in.IsOverdue && s.idleTime >= in.Timeout-minStallIdle
	}
}

// analyzeDumps returns the root cause that the reports' dumps show, or nil.
func (s *stallSnapshot) analyzeDumps() *rootCause {
	dumps := make(map[int]*profile.Dump)
	for rank, report := range s.reports {
		// A dump without pending operations would make a rank look idle that waits in an unrecorded one.
		if dump := report.Stall.Dump; dump != nil && (report.Stall.Collective == "" || len(dump.Pending) > 0) {
			dumps[rank] = dump
		}
	}
	if cause, isStuck := findHangRootCause(dumps); isStuck {
		return &cause
	}
	return nil
}

// findRootInStalls reports the ranks that wait for no other rank while others wait.
func (d *Detector) findRootInStalls(in *Inactivity) *finding {
	s := in.stalls
	if !s.isOverdue(in, d.HasReportedEvidence()) {
		return nil
	}
	result, root := s.newFinding()
	var ranks []int
	isOnlyRank := len(s.reports) == 1 && s.unseenCount == 0
	switch {
	case len(s.idle) > 0 && (len(s.idle) < len(s.reports) || isOnlyRank):
		ranks, result.bound, result.cause = s.idle, alert.HostBound, "stopped launching"
		result.next = "find out why that call does not return, from the stack in the evidence, and then restart the job."
	case root != nil && len(root.Ranks) > 0:
		ranks, result.cause, result.sentences = root.Ranks, root.Collective, root.describe()
	case len(s.undecided) == 1 && s.unseenCount == 0:
		ranks, result.bound, result.cause = s.undecided, alert.HostBound, "stopped launching"
	default:
		return nil
	}
	first := &s.reports[ranks[0]].Stall
	switch {
	case first.Stopped:
		result.sentences = append(result.sentences, "The process has been stopped by a signal or a debugger.")
		result.next = "continue the process with SIGCONT, or restart the job."
	case first.HoldsGIL:
		result.sentences = append(result.sentences, "A call holds the GIL, so no Python thread of the process runs.")
	case first.DeviceBusy && len(s.undecided) == 1:
		result.bound, result.cause = alert.DeviceBound, "stuck kernel"
		result.sentences = append(result.sentences, "Its device has not finished a kernel.")
		result.next = "check its device and kernel log, and then restart the job."
	}
	for _, rank := range ranks {
		result.faulty = append(result.faulty, in.LookUpMember(rank))
	}
	result.step, result.waitingCount = first.Step, len(s.reports)-len(ranks)
	return result
}

// findBlockedStalls reports a job whose live ranks are all stalled, none of them distinctly.
func (d *Detector) findBlockedStalls(in *Inactivity) *finding {
	s := in.stalls
	if !s.isOverdue(in, d.HasReportedEvidence()) {
		return nil
	}
	result, _ := s.newFinding()
	result.cause, result.waitingCount = cmp.Or(result.evidence.Collective, "no progress"), len(s.waiting)
	result.next = "compare the stacks in the evidence, and then restart the job."
	if len(s.idle) == len(s.reports) {
		result.bound = alert.HostBound
	}
	for _, report := range s.reports {
		result.step = max(result.step, report.Stall.Step)
	}
	for rank := 0; len(result.evidence.Unseen) < s.unseenCount; rank++ {
		if s.reports[rank] == nil {
			result.evidence.Unseen = append(result.evidence.Unseen, rank)
		}
	}
	if s.unseenCount > 0 {
		result.sentences = []string{"There is no report from " + alert.FormatRanks(result.evidence.Unseen) + "."}
	}
	return result
}

// newFinding returns a finding with the evidence on the blocked ranks, and the dumps' root cause or nil.
func (s *stallSnapshot) newFinding() (*finding, *rootCause) {
	result, root := new(finding), s.analyzeDumps()
	if root != nil {
		result.evidence = alert.Evidence{Group: root.Group, Collective: root.Collective, Waits: root.Waits}
	} else if len(s.waiting) > 0 {
		result.evidence.Collective = s.reports[s.waiting[0]].Stall.Collective
	}
	return result, root
}
