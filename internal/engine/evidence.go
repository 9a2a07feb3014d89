package engine

import (
	"cmp"
	"time"

	"monitord/detect"
	"monitord/detect/coverage"
	"monitord/detect/hang"
	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
)

const (
	progressReason      = "the job makes progress again"
	processFailedReason = "a process failed"
	crashTimeoutReason  = "the timeout is the consequence of a crash"
)

// evidence holds a job's latest progress, and the reports that the job has stopped. A report is valid until
// progress supersedes it: a later step in its own file, or one in another stream by stamp.precedes.
type evidence struct {
	// Progress holds the stamp of each feed's latest step.
	Progress map[profile.Feed]*stamp `cbor:"Progress"`
	// LastEvent is the stamp of the latest event from the job's own processes, and LastEventAttempt its attempt.
	LastEvent        *stamp `cbor:"LastEvent,omitempty"`
	LastEventAttempt int    `cbor:"LastEventAttempt,omitempty"`

	Exit    *report `cbor:"Exit,omitempty"`
	Timeout *report `cbor:"Timeout,omitempty"`
	// Dump is the stamp of the newest Flight Recorder dump.
	Dump *stamp `cbor:"Dump,omitempty"`
	// ProcessFinished is one rank's clean exit. It becomes Exit when all ranks have stopped.
	ProcessFinished *report `cbor:"ProcessFinished,omitempty"`
	// IsCheckpointing is set from a CheckpointStarted event until the checkpoint's end or the next logged step.
	IsCheckpointing bool `cbor:"IsCheckpointing,omitempty"`
	// HasEndedHang is set when the attempt has ended with a hang, which later dumps must not page for again.
	HasEndedHang bool `cbor:"HasEndedHang,omitempty"`
}

// report is a process's statement that the job has exited or that a collective has timed out.
type report struct {
	Stamp stamp        `cbor:"Stamp"`
	Feed  profile.Feed `cbor:"Feed"`
	Unit  string       `cbor:"Unit"`
	// The remaining fields describe an exit. Other events can override Outcome; see getExitOutcome.
	Attempt int           `cbor:"Attempt,omitempty"`
	Reason  string        `cbor:"Reason,omitempty"`
	Outcome model.Outcome `cbor:"Outcome,omitempty"`
}

// isSuperseded reports whether the job has made progress since s.
func (e *evidence) isSuperseded(s *stamp) bool {
	for _, progress := range e.Progress {
		if s.precedes(progress) {
			return true
		}
	}
	return false
}

// isSupersededByProfile is isSuperseded without regard to the logs.
func (e *evidence) isSupersededByProfile(s *stamp) bool {
	for feed, progress := range e.Progress {
		if feed != profile.TrainingLog && s.precedes(progress) {
			return true
		}
	}
	return false
}

// recordProfileStamp updates a profile feed's latest stamp, unless s is from older output.
func (j *job) recordProfileStamp(feed profile.Feed, s stamp) {
	if latest := j.Evidence.Progress[feed]; latest == nil || s.IsGrowing || s.EventTime >= latest.EventTime {
		j.recordStamp(feed, s)
	}
}

// recordClockSpread updates stamp.ClockSpread of the frame's feed. Ranks end a step together.
func (j *job) recordClockSpread(frame *join.Frame) {
	earliest, latest := frame.Ranks[0].End(), frame.Ranks[0].End()
	for i := range frame.Ranks {
		earliest, latest = min(earliest, frame.Ranks[i].End()), max(latest, frame.Ranks[i].End())
	}
	if progress := j.Evidence.Progress[frame.Feed]; progress != nil {
		progress.ClockSpread = max(time.Duration(latest-earliest), 0)
		j.dropSupersededReports(progress)
	}
}

// recordStamp sets a feed's latest stamp, and drops the reports that it supersedes.
func (j *job) recordStamp(feed profile.Feed, s stamp) {
	e := &j.Evidence
	latest := e.Progress[feed]
	if latest == nil {
		latest = new(stamp)
		if feed != profile.TrainingLog {
			latest.ClockSpread = maxClockOffset // until a frame measures it
		}
		e.Progress[feed] = latest
	}
	// Output that continues current output is current, even if the daemon was down while it was written.
	isContinuation := latest.ReceivedAt != 0 && !latest.IsHistoric && j.Paging.HasGrown &&
		time.Duration(s.ReceivedAt-latest.ReceivedAt) < maxHangDuration && s.EventTime >= latest.EventTime
	s.IsHistoric = s.IsHistoric && !isContinuation
	s.ClockSpread = latest.ClockSpread
	*latest = s
	j.Paging.HasGrown = j.Paging.HasGrown || s.IsGrowing
	// The clock spread of a backlog is known only from its frames; see recordClockSpread.
	if !j.Paging.IsCatchingUp || feed == profile.TrainingLog {
		j.dropSupersededReports(latest)
	}
}

// dropSupersededReports drops the reports that precede latest.
func (j *job) dropSupersededReports(latest *stamp) {
	e := &j.Evidence
	if e.Exit != nil && e.Exit.Stamp.precedes(latest) {
		j.dropExit()
	}
	if e.Timeout != nil && e.Timeout.Stamp.precedes(latest) {
		j.dropHangEvidence(progressReason)
	}
	if e.Dump != nil && e.Dump.precedes(latest) {
		j.dropDumps(progressReason)
	}
}

func (j *job) dropExit() {
	j.Evidence.Exit, j.Evidence.ProcessFinished, j.Evidence.HasEndedHang = nil, nil, false
	j.setPhase(phaseRunning)
}

func (j *job) dropHangEvidence(reason string) {
	j.Evidence.Timeout = nil
	j.Detectors.Hang.Clear(j.newHangContext(), reason)
}

func (j *job) dropDumps(reason string) {
	if j.Detectors.Hang.RootCause != nil && j.Evidence.Timeout == nil {
		j.dropHangEvidence(reason)
	}
	j.Evidence.Dump = nil
	j.Detectors.Hang.DropDumps()
}

// recordExit enters phaseExiting, unless the job has already ended or an earlier report is still valid.
func (j *job) recordExit(exit report) {
	if j.Evidence.Exit == nil {
		j.Evidence.Exit = &exit
	}
	if j.Lifecycle.Phase != phaseEnded {
		j.setPhase(phaseExiting)
	}
}

func (j *job) recordTimeout(timeout report) {
	if j.Lifecycle.Phase == phaseEnded && j.Evidence.Exit != nil {
		return
	}
	j.resumeForHangEvidence(&timeout.Stamp)
	j.Evidence.Timeout = &timeout
	j.Detectors.Hang.HasTimedOut = true
}

func (j *job) processDump(m *model.Message, now time.Time) {
	if m.Dump == nil || m.Source.Rank < 0 {
		return
	}
	e, s := &j.Evidence, j.newStamp(m, m.Dump.Time, now)
	j.HasOutput, j.DumpRanks[m.Source.Rank] = true, true
	if j.Detectors.Hang.AddDump(m.Source.Rank, m.Dump) && j.Detectors.Hang.RootCause != nil {
		j.dropHangEvidence("the job has run since")
	}
	if e.Dump != nil && s.EventTime < e.Dump.EventTime {
		return
	}
	if e.Exit != nil && e.Exit.Stamp.precedes(&s) && time.Duration(s.ReceivedAt-e.Exit.Stamp.ReceivedAt) > maxFlushDelay {
		j.dropExit()
	}
	if e.isSuperseded(&s) {
		return
	}
	e.Dump, j.LastSeen = &s, now
	if len(e.Progress) == 0 {
		j.Lifecycle.IdleTime = 0
	}
	j.resumeForHangEvidence(&s)
}

// resumeForHangEvidence leaves phaseEnded so that a timeout or a dump is evaluated, and dates the alert.
func (j *job) resumeForHangEvidence(s *stamp) {
	last := &j.Detectors.Last
	last.Time = cmp.Or(max(last.Time, s.EventTime), s.ReceivedAt)
	if j.Lifecycle.Phase != phaseEnded {
		return
	}
	j.Lifecycle.IdleTime = 0
	if j.Evidence.Exit != nil {
		j.setPhase(phaseExiting)
	} else {
		j.Evidence.HasEndedHang = false
		j.setPhase(phaseRunning)
	}
}

// analyzeDumps evaluates the dumps, unless even the newest one is superseded.
func (j *job) analyzeDumps() {
	if j.Evidence.Dump == nil {
		j.Detectors.Hang.DropDumps()
		return
	}
	j.Detectors.Hang.AnalyzeDumps(j.Detectors.RestartTime)
}

func (j *job) isHung() bool { return j.Detectors.Tracker.Firing[hang.Key] != nil }

func (j *job) newHangContext() *detect.Context {
	j.prepareTracker(hang.Owner)
	return j.Detectors.NewHangContext(&j.engine.settings)
}

// isUnreachable reports whether the job's output ends because none of its nodes reaches the hub.
func (j *job) isUnreachable() bool {
	return j.engine.reachability != nil && j.engine.reachability.IsJobUnreachable(j.Name)
}

func (j *job) evaluateHang() {
	detector, l := &j.Detectors.Hang, &j.Lifecycle
	if !j.HasOutput {
		return
	}
	if detector.RootCause == nil && j.hasCrashed() {
		j.dropHangEvidence(crashTimeoutReason)
		return
	}
	inactivity := hang.Inactivity{
		Clock: l.Clock, IdleTime: l.IdleTime, Timeout: j.getInactivityTimeout(), IsOverdue: l.Phase == phaseInactive,
		IsScheduled: l.IsScheduled, IsCheckpointing: j.Evidence.IsCheckpointing,
		IsUnobserved: j.newUnobservedFilter(), LostRanks: j.listLostRanks(), LookUpMember: j.lookUpMember,
	}
	if j.isUnreachable() && !detector.HasReportedEvidence() {
		return
	}
	c := j.newHangContext()
	detector.Evaluate(c, &inactivity)
	if j.isHung() {
		c.Resolve(coverage.SilenceKey, "it is a hang")
		j.engine.changedJobs[j.Name] = j // The alert's idle time has changed.
	}
}
