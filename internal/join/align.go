package join

import (
	"cmp"
	"slices"
	"time"

	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/stat"
)

// maxClockSkew is the tolerance for clock differences between the hosts of one feed when restarts are
// detected.
const maxClockSkew = int64(5 * time.Second)

// closeFrame emits the earliest pending step, after any stale entries that precede it.
func (j *Joiner) closeFrame(emit func(*Frame)) {
	j.initClockOffsets()
	j.updateRestartReference()
	if j.emitStaleEntries(emit) {
		return // a queue may now be empty and block the frame again
	}
	lead := j.findLeadingRank()
	if lead == nil {
		j.beginEpoch()
		j.updateRestartReference()
		if lead = j.findLeadingRank(); lead == nil {
			return
		}
	}
	first := lead.head()
	start := first.Summary.Start - lead.HostOffset
	end := first.Summary.End() - lead.Clock.Offset
	frame := &Frame{Job: j.Job, Feed: j.Feed, Attempt: j.Attempt, Step: first.Summary.Step, World: cmp.Or(first.World, j.World), Historic: true}
	if !first.hasStepNumber() {
		frame.Step = j.Step + 1
	}
	var states, missing []*rankState
	for _, s := range j.Ranks {
		e := s.head()
		switch {
		case e == nil:
			isMember := s.Joined && s.Epoch == j.Epoch || s.Excluded && !s.Removed
			if isMember && !s.isFinished() && s.LastConflictTime == 0 {
				missing = append(missing, s)
			}
		case j.epochOf(s) > j.Epoch:
			if e.Summary.Start-s.HostOffset+maxClockSkew < start {
				s.Epoch-- // the other ranks continue, so only this rank was restarted
			}
		case s == lead || e.isSameStep(first, end-e.Summary.End()+s.Clock.Offset):
			s.recordDequeued(j.dequeue(s), j.Epoch)
			s.HostOffset = e.Summary.Start - start
			frame.Ranks = append(frame.Ranks, RankStep{Member: s.Member, StepSummary: withStepNumber(e.Summary, frame.Step), Stage: e.Stage})
			frame.World, frame.Historic = max(frame.World, e.World), frame.Historic && e.Historic
			states = append(states, s)
		default:
			s.Clock.SkippedFrameCount++
			s.Clock.StepTimings = nil // a sequence with a gap would match at a wrong shift
		}
	}
	for _, s := range states {
		s.Joined = s.Joined || len(states) > 1
	}
	j.recordMissing(frame, missing, first.ArrivedAt)
	j.Step = frame.Step
	j.FrameCount++
	j.TotalFrameCount++
	j.deriveFrameFields(frame, states)
	j.updateClockOffsets(frame, states, end)
	emit(frame)
}

// isSameStep reports whether e and first cover the same step. endDifference is the difference of their end times.
func (e *entry) isSameStep(first *entry, endDifference int64) bool {
	if e.hasStepNumber() {
		return e.Summary.Step == first.Summary.Step
	}
	return 2*max(endDifference, -endDifference) <= int64(min(first.Summary.Duration, e.Summary.Duration))
}

func withStepNumber(summary *model.StepSummary, step int64) *model.StepSummary {
	if summary.Step == step {
		return summary
	}
	copied := *summary
	copied.Step = step
	return &copied
}

// epochOf returns the epoch of the entry at the head of the rank's queue.
func (j *Joiner) epochOf(s *rankState) int {
	e := s.head()
	switch {
	case s.isRestart(e):
		return max(s.Epoch+1, j.Epoch)
	case s.Reported && s.Epoch < j.Epoch && j.isInStepWithFrames(e):
		return j.Epoch
	case s.Reported:
		return s.Epoch
	case j.restartReference.precedesAttemptOf(e):
		return j.Epoch + 1
	case j.LastContinuation > e.ArrivedAt+rankDiscoveryDelay:
		return j.Epoch // The known processes still run, so a later time is only another host's clock.
	case len(j.StepTimings) > 0 && e.hasStepNumber() && e.Summary.Step <= j.Step && e.Summary.Start > j.StepTimings[len(j.StepTimings)-1].End+maxClockSkew:
		return j.Epoch + 1
	default:
		return j.Epoch
	}
}

// isInStepWithFrames reports whether a process is still running rejoinDelay after the epoch began, at about
// the step of the frames or of the pending summaries. It then belongs to this epoch.
func (j *Joiner) isInStepWithFrames(e *entry) bool {
	const rejoinDelay, maxStepDistance = 10 * time.Second, 3
	lead := e.Summary.Step - j.Step
	return e.IsGrowing && e.hasStepNumber() && e.ArrivedAt-j.EpochStartedAt >= rejoinDelay &&
		lead >= -maxStepDistance && lead <= maxStepDistance+int64(j.PendingCount)
}

// emitStaleEntries emits as late frames the entries that belong to no future frame. It reports whether one of
// them belonged to a closed frame.
func (j *Joiner) emitStaleEntries(emit func(*Frame)) (missed bool) {
	for _, s := range j.Ranks {
		for len(s.Queue) > 0 {
			if e := s.Queue[0]; !e.hasNoStep() && !s.hasInvalidStepNumber() {
				epoch := j.epochOf(s)
				if !j.isFrameClosed(s, e, epoch) {
					break
				}
				s.recordDequeued(e, epoch)
				missed, s.Clock.Initialized, s.Clock.StepTimings = true, s.Clock.Estimated, nil // the offset may be wrong
			}
			j.emitLate(s, j.dequeue(s), emit)
		}
	}
	return missed
}

func (j *Joiner) isFrameClosed(s *rankState, e *entry, epoch int) bool {
	switch {
	case epoch != j.Epoch:
		return epoch < j.Epoch
	case len(j.StepTimings) == 0:
		return false
	case e.hasStepNumber():
		return e.Summary.Step <= j.Step
	default:
		// The start time is used so that a step with an invalid end time cannot block the queue.
		last := j.StepTimings[len(j.StepTimings)-1]
		return e.Summary.Start-s.Clock.Offset+int64(min(e.Summary.Duration, last.Duration))/2 < last.End
	}
}

// findLeadingRank returns the rank whose head entry is the earliest of this epoch, or nil.
func (j *Joiner) findLeadingRank() (lead *rankState) {
	var first *entry
	hasReportedRank, restarted := false, false
	for _, s := range j.Ranks {
		e := s.head()
		if e == nil {
			continue
		}
		if j.epochOf(s) > j.Epoch {
			restarted = restarted || s.Reported || !j.restartReference.precedesAttemptOf(e)
			continue
		}
		hasReportedRank = hasReportedRank || s.Reported
		switch {
		case lead == nil, e.hasStepNumber() && (!first.hasStepNumber() || e.Summary.Step < first.Summary.Step):
		case !e.hasStepNumber() && !first.hasStepNumber() && e.Summary.End()-s.Clock.Offset < first.Summary.End()-lead.Clock.Offset:
		default:
			continue
		}
		lead, first = s, e
	}
	if restarted && !hasReportedRank {
		return nil // new ranks belong to the attempt of the restarted ranks
	}
	return lead
}

// beginEpoch starts the next epoch of step numbers. It also starts a new attempt, unless the same processes
// have only restarted their profiler.
func (j *Joiner) beginEpoch() {
	if !slices.ContainsFunc(j.Ranks, func(s *rankState) bool { return s.head() != nil }) {
		return
	}
	j.Epoch++
	j.EpochStartedAt = j.Clock
	j.Step, j.StepTimings = 0, nil
	newProcess := func(s *rankState) bool { return s.head() != nil && s.Reported && s.Process.differs(s.head().Process) }
	if j.IsStreaming() || slices.ContainsFunc(j.Ranks, newProcess) {
		j.Attempt++
		j.FrameCount, j.World, j.GroupSizes = 0, 0, nil
		for _, s := range j.Ranks {
			s.Stage = profile.Unknown
			s.Removed = s.head() == nil && (s.TimedOut || s.isStopped())
			if e := s.head(); e != nil {
				j.World = max(j.World, e.World)
			}
		}
	}
}

// emitLate emits an entry in a frame of its own, for its metrics.
func (j *Joiner) emitLate(s *rankState, e *entry, emit func(*Frame)) {
	member := Member{Rank: s.Rank, Host: e.Process.Host, Device: e.Device}
	emit(&Frame{
		Job: j.Job, Feed: j.Feed, Attempt: j.Attempt, Step: e.Summary.Step, Start: e.Summary.Start, Duration: e.Summary.Duration,
		World: j.World, Ranks: []RankStep{{Member: member, StepSummary: e.Summary}}, Stages: 1, Late: true, Historic: e.Historic,
	})
}

// deriveFrameFields computes the frame's duration, groups, wait times and stages.
func (j *Joiner) deriveFrameFields(frame *Frame, states []*rankState) {
	durations := make([]time.Duration, len(frame.Ranks))
	for i := range frame.Ranks {
		durations[i] = frame.Ranks[i].Duration
	}
	frame.Start, frame.Duration = frame.Ranks[0].Start, stat.Median(durations)
	j.matcher.matchCollectives(frame)
	j.markIncompleteGroups(frame)
	j.assignStages(frame, states)
	reclassifySpinningKernels(frame)
	frame.AssignPeers()
	frame.WarmUp = j.FrameCount <= WarmUpSteps && frame.Step <= WarmUpSteps && frame.mayBeWarmUp()
}
