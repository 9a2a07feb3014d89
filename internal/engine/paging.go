package engine

import (
	"slices"
	"time"

	"monitord/detect"
	"monitord/detect/crash"
	"monitord/detect/hang"
	"monitord/internal/alert"
	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
)

const (
	// catchUpLagTime is how long the reader must be behind for a job's output to count as a backlog.
	catchUpLagTime = 10 * time.Second
	// maxHoldTime bounds the delay of a firing alert if the reader never catches up.
	maxHoldTime = 2 * time.Minute
	// maxHeldAlerts bounds pagingState.Held. The oldest change is then released as Historic.
	maxHeldAlerts = 256
)

// pagingState decides whether an alert is current. An alert is raised as Historic unless its source is
// current and the job has caught up. The flag is cleared if both hold later, while the alert still fires.
type pagingState struct {
	// HasGrown is set once any of the job's streams has been seen being written.
	HasGrown bool `cbor:"HasGrown,omitempty"`
	// GrowingAge is the Age of the latest such output, which is the offset of the file server's clock.
	GrowingAge time.Duration `cbor:"GrowingAge,omitempty"`
	// IsCatchingUp is set while a backlog is processed. Held holds the Historic alert changes until
	// the first tick after it.
	IsCatchingUp bool          `cbor:"IsCatchingUp,omitempty"`
	Held         []alert.Alert `cbor:"Held,omitempty"`
	// Processes holds the faulty ranks' processes by the id of a firing alert, because a restart replaces
	// job.Ranks before it resolves the alert.
	Processes map[string][]alert.Process `cbor:"Processes,omitempty"`

	// caughtUpTime is the part of the catch-up in which the reader was not behind, and holdTime the time since
	// a firing alert was held.
	caughtUpTime, holdTime time.Duration
}

// detectFreshFile returns m in StreamGrowing if it is the first read of a file that a running job has just created.
func (j *job) detectFreshFile(m *model.Message) *model.Message {
	p := &j.Paging
	if m.State == model.StreamGrowing {
		p.GrowingAge = m.Age
	}
	isFirstRead := m.State == model.StreamBacklog || m.State == model.StreamCaughtUp
	if !isFirstRead || m.Historic || !p.HasGrown || p.IsCatchingUp || (m.Age-p.GrowingAge).Abs() > orderTolerance {
		return m
	}
	fresh := *m
	fresh.State = model.StreamGrowing
	return &fresh
}

// isBacklog reports whether m holds data that was written well before now.
func (j *job) isBacklog(m *model.Message, now time.Time) bool {
	switch m.State {
	case model.StreamBacklog, model.StreamCaughtUp:
		return true
	case model.StreamGrowing:
		// If the node's clock is behind, this only delays alerts until the next tick.
		return m.ArrivalTime != 0 && now.Sub(time.Unix(0, m.ArrivalTime)) > maxFlushDelay
	default:
		return !j.HasOutput
	}
}

func (j *job) beginCatchUp() {
	if p := &j.Paging; j.engine.isLive && !p.IsCatchingUp {
		p.IsCatchingUp, p.caughtUpTime, p.holdTime = true, 0, 0
	}
}

// isCurrent reports whether s shows recent output. An undated record of a job that was never seen growing has
// only its modification time, which a copy resets, so any old dated record of the job overrides it.
func (j *job) isCurrent(s *stamp) bool {
	if s == nil || s.IsHistoric {
		return false
	}
	if s.EventTime != 0 || s.IsGrowing || j.Paging.HasGrown {
		return true
	}
	return !j.hasStamp(func(other *stamp) bool { return other.EventTime != 0 && other.IsHistoric })
}

func (j *job) hasStamp(matches func(*stamp) bool) bool {
	e := &j.Evidence
	for _, s := range e.Progress {
		if matches(s) {
			return true
		}
	}
	return e.LastEvent != nil && matches(e.LastEvent) || e.Dump != nil && matches(e.Dump)
}

// isHistoric reports whether the job has output, all of which is old.
func (j *job) isHistoric() bool {
	return !j.Lifecycle.IsScheduled && j.hasStamp(func(*stamp) bool { return true }) && !j.hasStamp(j.isCurrent)
}

// isOwnerCurrent reports whether the alerts that a feed or hang.Owner raises now can be current.
func (j *job) isOwnerCurrent(owner profile.Feed) bool {
	e := &j.Evidence
	if progress := e.Progress[owner]; progress != nil {
		return j.isCurrent(progress)
	}
	if owner == hang.Owner && e.Exit != nil {
		outcome := j.getExitOutcome()
		if e.HasEndedHang || outcome == model.OutcomeCancelled || outcome == model.OutcomeFinished {
			return false
		}
	}
	return !j.isHistoric()
}

// prepareTracker sets the Historic flag for the alerts that owner raises next.
func (j *job) prepareTracker(owner profile.Feed) {
	j.Detectors.Tracker.Historic = j.Paging.IsCatchingUp || !j.isOwnerCurrent(owner)
}

// publishAlerts emits or holds the alert changes since the previous call. frame caused them, or is nil.
func (j *job) publishAlerts(frame *join.Frame) {
	p := &j.Paging
	for _, change := range j.Detectors.TakeChanges() {
		j.markChanged()
		j.recordProcesses(&change)
		if !j.engine.isLive || !change.Historic {
			p.dropHeld(change.ID)
			j.engine.emit(AlertChanged{change, frame})
			continue
		}
		if len(p.Held) == maxHeldAlerts {
			j.engine.emit(AlertChanged{Alert: p.Held[0]})
			p.Held = slices.Delete(p.Held, 0, 1)
		}
		p.Held = append(p.Held, change)
		held := AlertHeld{Alert: change}
		if frame != nil && j.isOwnerCurrent(frame.Feed) {
			held.Frame = frame
		}
		j.engine.emit(held)
	}
}

// updatePaging ends the catch-up when it is complete, and then clears Historic on the alerts that are current.
func (j *job) updatePaging(elapsed time.Duration, isLagging bool) {
	p := &j.Paging
	if p.IsCatchingUp {
		if !isLagging {
			p.caughtUpTime += elapsed
		}
		if len(p.Held) > 0 && len(j.Detectors.Tracker.Firing) > 0 {
			p.holdTime += elapsed
		}
		if (isLagging || !j.isBacklogEvaluated()) && p.holdTime < maxHoldTime {
			return
		}
		p.IsCatchingUp = false
		j.engine.dirtyKeys[j.key] = true
	}
	promoted := j.promoteCurrentAlerts()
	j.releaseHeldAlerts()
	for _, change := range promoted {
		j.engine.emit(change)
	}
}

// isBacklogEvaluated reports whether all that was read during the catch-up has taken effect.
func (j *job) isBacklogEvaluated() bool {
	for _, feed := range j.feeds {
		if joiner := j.Joiners[feed]; joiner.PendingCount > 0 && joiner.OldestPendingAge() >= j.Paging.caughtUpTime {
			return false
		}
	}
	// A hang that the job died of is as current as a crash, so it must be promoted before the job's end resolves it.
	l := &j.Lifecycle
	hasSettledHang := j.isHung() && l.PhaseTime >= j.engine.settings.Grace.Duration/drainDivisor
	return (l.Phase != phaseExiting || hasSettledHang) && !j.Detectors.Hang.HasNewDumps
}

// promoteCurrentAlerts clears Historic on the firing alerts that are current. The returned changes
// replace those alerts' held ones.
func (j *job) promoteCurrentAlerts() (promoted []AlertChanged) {
	p, firing := &j.Paging, j.Detectors.Tracker.Firing
	var keys []string
	for key, a := range firing {
		if a.Historic && j.isIncidentCurrent(key) {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	for _, key := range keys {
		firing[key].Historic = false
		current := *firing[key]
		j.addIdentity(&current)
		p.dropHeld(current.ID)
		promoted = append(promoted, AlertChanged{Alert: current})
		j.markChanged()
	}
	return promoted
}

// isIncidentCurrent reports whether the firing alert under key is current. A crash alert outlasts its
// attempt, but is history once the job has been restarted.
func (j *job) isIncidentCurrent(key string) bool {
	if !crash.OwnsKey(key) {
		// The feeds of a backlog are read in any order, so an alert can precede the one that inhibits it.
		a, c := j.Detectors.Tracker.Firing[key], detect.Context{Job: &j.Detectors.JobState}
		isExplained := a.Kind == alert.StepRegression && c.HasLocalizedFault()
		hasExited := key != hang.Key && j.Lifecycle.Phase == phaseExiting
		return !isExplained && !hasExited && j.isOwnerCurrent(j.Detectors.Owner(key))
	}
	exit := j.Evidence.Exit
	return exit != nil && !j.isHistoric() && j.Detectors.Crash.MarkCurrent(exit.Attempt, key)
}

func (p *pagingState) dropHeld(id string) {
	p.Held = slices.DeleteFunc(p.Held, func(held alert.Alert) bool { return held.ID == id })
}

func (j *job) releaseHeldAlerts() {
	if len(j.Paging.Held) > 0 {
		j.engine.dirtyKeys[j.key] = true
	}
	for _, held := range j.Paging.Held {
		j.engine.emit(AlertChanged{Alert: held})
	}
	j.Paging.Held = nil
}
