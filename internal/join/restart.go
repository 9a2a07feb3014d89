package join

import "math"

// restartReference describes the rank with the earliest step in this epoch. A rank that a later attempt adds
// has no earlier process whose change would reveal the restart, so its attempt is determined by comparison
// with this rank.
type restartReference struct {
	// world is the declared world size, and start the start time of the step.
	world int
	start int64
	// restartTime and lastEndTime bound the rank's pending steps after a restart, if it has any.
	restartTime, lastEndTime int64
}

// updateRestartReference selects the earliest step among the queue heads and the ranks' last steps before a
// restart.
func (j *Joiner) updateRestartReference() {
	var oldest *rankState
	hasNewRank := false
	j.restartReference = restartReference{start: math.MaxInt64}
	for _, s := range j.Ranks {
		e := s.head()
		if e == nil {
			continue
		}
		hasNewRank = hasNewRank || !s.Reported
		candidate := restartReference{world: e.World, start: e.Summary.Start}
		if s.isRestart(e) && s.Epoch == j.Epoch {
			candidate = restartReference{world: s.LastWorld, start: s.LastStart, restartTime: e.Summary.Start}
		}
		if candidate.start < j.restartReference.start {
			oldest, j.restartReference = s, candidate
		}
	}
	if !hasNewRank || oldest == nil {
		return
	}
	var last *entry
	for _, e := range oldest.Queue {
		if e.hasNoStep() {
			continue
		}
		if j.restartReference.restartTime == 0 && last != nil && e.restartsAfter(last.Process, last.Summary.Step) {
			j.restartReference.restartTime = e.Summary.Start
		}
		last = e
	}
	j.restartReference.lastEndTime = last.Summary.End()
}

// precedesAttemptOf reports whether e, a new rank's first step, belongs to a later attempt: it declares a
// larger world size, or starts within the steps that follow the restart.
func (r *restartReference) precedesAttemptOf(e *entry) bool {
	start := e.Summary.Start
	overlapsRestart := r.restartTime > r.start && start-r.start > r.restartTime-start && start > r.restartTime-maxClockSkew && start < r.lastEndTime+maxClockSkew
	return overlapsRestart || r.world > 0 && e.World > r.world
}
