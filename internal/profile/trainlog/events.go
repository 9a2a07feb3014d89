package trainlog

import (
	"bytes"
	"cmp"
	"slices"
	"time"

	"monitord/internal/profile"
	"monitord/internal/profile/internal/logstep"
)

const (
	// maxFailuresPerClass bounds the failures of each class that are emitted between two steps.
	maxFailuresPerClass = 256
	// maxStepsAfterCancellation is the number of steps that a cancelled job may still print while it shuts down.
	maxStepsAfterCancellation = 100
	// minRestartGap is the pause after a cancellation beyond which a step belongs to a new attempt.
	minRestartGap = 2 * time.Minute
	// maxBufferAge bounds the age of a buffered step line. It is less than any difference between time zones.
	maxBufferAge = 25 * time.Minute
	// maxBufferedSteps bounds the step lines in a process's stdout buffer.
	maxBufferedSteps = 256
	// maxStartupLines bounds the lines that are searched for an attempt's first timestamp.
	maxStartupLines = 200
)

// attemptState holds the parser state that a restart resets.
type attemptState struct {
	// StartTime is the first timestamp. HasStartTime is also set when the search was abandoned.
	StartTime        int64 `cbor:"StartTime,omitempty"`
	HasStartTime     bool  `cbor:"HasStartTime,omitempty"`
	StartupLineCount int   `cbor:"StartupLineCount,omitempty"`
	// IsAnnounced is set once the events that open the attempt were emitted.
	IsAnnounced bool `cbor:"IsAnnounced,omitempty"`

	// HasEnded is set once a launcher or a scheduler has reported a failure or a cancellation, and End is the first cause.
	HasEnded bool             `cbor:"HasEnded,omitempty"`
	End      profile.EndCause `cbor:"End,omitempty"`
	// EndTime is the timestamp of that report, or zero.
	EndTime int64 `cbor:"EndTime,omitempty"`
	// HasExitingRank is set from an uncaught exception after that report until a launcher reports another exit.
	HasExitingRank bool `cbor:"HasExitingRank,omitempty"`
	// IsTerminated is set if the first failure is an exit by SIGTERM.
	IsTerminated bool `cbor:"IsTerminated,omitempty"`
	// ReportedEnds has a bit for each EndCause that was emitted since the last step.
	ReportedEnds  uint8 `cbor:"ReportedEnds,omitempty"`
	StepsSinceEnd int   `cbor:"StepsSinceEnd,omitempty"`
	// NextStartTime is the first timestamp after the last event of an ended attempt. It becomes
	// the next attempt's StartTime if only a step reveals that attempt.
	NextStartTime int64 `cbor:"NextStartTime,omitempty"`
	// FailureCounts counts the failures since the last step: logged, secondary and primary ones.
	FailureCounts [3]int `cbor:"FailureCounts,omitzero"`

	Tracebacks tracebackState `cbor:"Tracebacks,omitzero"`
	Launcher   launcherState  `cbor:"Launcher,omitzero"`
}

func (a *attemptState) recordStep() {
	a.ReportedEnds, a.FailureCounts, a.HasStartTime = 0, [3]int{}, true
	a.Tracebacks.ContinuationLines = 0
	if a.HasEnded {
		a.StepsSinceEnd++
	}
}

func (a *attemptState) isCancelled() bool { return a.HasEnded && a.End != profile.EndFailed }

// hasReportedEnd reports whether the attempt's end was emitted. A ProcessStarted event would then start another attempt.
func (a *attemptState) hasReportedEnd() bool { return a.HasEnded || a.ReportedEnds != 0 }

// readEvents parses a line that may report a change in the job's state.
func (d *decoder) readEvents(line []byte, hasExceptionName bool) {
	found, phraseIndex := d.markers.find(line)
	isCustom := len(d.customSignatures) > 0 && d.matchesCustomSignature(line)
	isKilled := string(line) == "Killed"
	if found == nil && !hasExceptionName && !isCustom && !isKilled && !d.state.Attempt.Tracebacks.isActive() {
		return
	}
	l := eventLine{line: line}
	l.prefix, l.body = parsePrefix(line)
	if found != nil {
		bodyStart := len(line) - len(l.body)
		l.before, l.after = line[bodyStart:max(bodyStart, phraseIndex)], line[phraseIndex+len(found.phrase):]
	}
	isHeader := found != nil && found.phrase == tracebackHeader
	switch {
	case !isHeader && d.readTracebackLine(&l, hasExceptionName):
	case isKilled:
		d.readFatalSignal(&l)
	case found != nil:
		found.read(d, &l)
	case isCustom:
		d.readLoggedError(&l)
	}
}

func (d *decoder) matchesCustomSignature(line []byte) bool {
	return slices.ContainsFunc(d.customSignatures, func(p pattern) bool {
		return bytes.Contains(line, p.requiredLiteral) && p.Match(line)
	})
}

// isQuoted reports whether the phrase follows a quotation mark or the "FILE:LINE:" of grep.
func (l *eventLine) isQuoted() bool {
	if bytes.ContainsAny(l.before, "\"'`") {
		return true
	}
	name, _, found := bytes.Cut(l.before, []byte(":"))
	return found && bytes.IndexByte(name, ' ') < 0 && slices.ContainsFunc(logExtensions, func(extension string) bool {
		return hasSuffix(name, extension)
	})
}

func (d *decoder) readStartTime(line []byte) {
	a := &d.state.Attempt
	a.StartupLineCount++
	a.StartTime = d.findLeadingTimestamp(line)
	a.HasStartTime = a.StartTime != 0 || a.StartupLineCount >= maxStartupLines
	// torchrun's own lines announce the attempt earlier, but their timestamps have no year.
	if a.StartTime != 0 && a.IsAnnounced {
		d.addEvent(profile.LogEvent{Kind: profile.ProcessStarted, Time: a.StartTime})
	}
}

// findLeadingTimestamp ignores a timestamp in the middle of a line, which is data such as a build date.
func (d *decoder) findLeadingTimestamp(line []byte) int64 {
	const maxTimestampEnd = 64
	if d.findTimestamp(line[:min(len(line), maxTimestampEnd)]) == 0 {
		return 0
	}
	return d.findTimestamp(line)
}

// setFromTraining marks the log as training output, and emits the events that open the attempt.
func (d *decoder) setFromTraining() {
	d.state.FromTraining = true
	a := &d.state.Attempt
	if a.IsAnnounced {
		return
	}
	a.IsAnnounced = true
	if launch := d.out.Origin.Launch; launch.Agent != "" && d.state.AttemptIndex == 0 {
		d.addEvent(profile.LogEvent{Kind: profile.AttemptStarted, Attempt: launch.Attempt})
	}
	if a.StartTime != 0 && !a.hasReportedEnd() {
		d.addEvent(profile.LogEvent{Kind: profile.ProcessStarted, Time: a.StartTime})
	}
}

// isRestart reports whether step belongs to a new attempt.
func (d *decoder) isRestart(step *logstep.Builder) bool {
	s, a := &d.state, &d.state.Attempt
	isSameSeries := s.HasSteps && step.Source == s.Source && s.Step >= 0
	isContiguous := s.Time == 0 || step.Time-s.Time < int64(minRestartGap)
	switch {
	case isSameSeries && step.Step < s.Step:
		// A line that is also older is a repetition, not a restart.
		return step.Time == 0 || step.Time > s.Time
	case !a.HasEnded || isSameSeries && step.Step == s.Step && a.End != profile.EndFailed:
		return false
	case step.Time != 0 && step.Time < a.EndTime && a.EndTime-step.Time < int64(maxBufferAge),
		a.End == profile.EndFailed && a.HasExitingRank && isContiguous && a.StepsSinceEnd < maxBufferedSteps:
		return false // Another node's process flushes its stdout as it exits.
	case a.End == profile.EndFailed || a.End == profile.EndPreempted || !s.HasSteps:
		return true
	default:
		return s.Time != 0 && step.Time-s.Time > int64(minRestartGap) || a.StepsSinceEnd >= maxStepsAfterCancellation
	}
}

// startAttempt emits a restart. Under torchrun's --log-dir, the path alone states the attempt.
func (d *decoder) startAttempt() {
	s := &d.state
	s.AttemptIndex++
	s.Attempt = attemptState{Launcher: launcherState{IsPresent: s.Attempt.Launcher.IsPresent}}
	s.Step, s.Time, s.ReportedKinds = profile.Unknown, 0, 0
	s.WallTimer, s.ElapsedTimer = logstep.Timer{}, logstep.Timer{}
	if d.out.Origin.Launch.Agent == "" {
		d.addEvent(profile.LogEvent{Kind: profile.AttemptStarted, Attempt: s.AttemptIndex})
	}
}

func (d *decoder) addEvent(event profile.LogEvent) {
	event.After, event.Path, event.FromTraining = max(0, d.state.Step), d.path, d.state.FromTraining
	if event.Line == 0 {
		event.Line = d.lineNumber
	}
	d.state.Attempt.NextStartTime = 0
	d.out.AddEvent(event)
}

// addEventOnce emits event unless one of its kind was emitted since the last step.
func (d *decoder) addEventOnce(event profile.LogEvent) {
	if bit := uint8(1) << event.Kind; d.state.ReportedKinds&bit == 0 {
		d.state.ReportedKinds |= bit
		d.addEvent(event)
	}
}

// addEnd emits a JobEnded, once for each cause between two steps.
func (d *decoder) addEnd(cause profile.EndCause, reason string, timestamp int64) {
	a := &d.state.Attempt
	a.HasExitingRank = false
	// The first cause counts: a scheduler cancels the rest of a failed job, and a cancelled job's workers fail.
	// A worker may also receive a cancellation's signal before the scheduler reports it.
	isLateCancellation := a.IsTerminated && cause >= profile.EndCancelled
	if a.HasEnded && cause != a.End && !isLateCancellation || a.ReportedEnds&(1<<cause) != 0 {
		return
	}
	if d.state.ReportedKinds&(1<<profile.CollectiveTimedOut) != 0 {
		d.setFromTraining() // A file that only quotes a timeout has no exit report after it.
	}
	a.ReportedEnds |= 1 << cause
	if cause != profile.EndFinished && cause != profile.EndUnknown {
		a.HasEnded, a.End, a.EndTime = true, cause, cmp.Or(a.EndTime, timestamp)
	}
	d.addEvent(profile.LogEvent{Kind: profile.JobEnded, End: cause, Reason: reason, Time: timestamp})
}

// addFailure emits a copy of failure, which line lineNumber reports.
func (d *decoder) addFailure(failure profile.Failure, lineNumber, timestamp int64) {
	a := &d.state.Attempt
	class := 2
	if failure.Certainty == profile.Logged {
		class = 0
	} else if failure.Secondary {
		class = 1
	}
	if a.isCancelled() || a.FailureCounts[class] >= maxFailuresPerClass {
		return
	}
	a.FailureCounts[class]++
	if launch := d.out.Origin.Launch; launch.Agent != "" {
		d.setFromTraining()
		failure.LocalRank = launch.LocalRank
	}
	if d.pathRank != profile.Unknown && (failure.Rank == profile.Unknown || failure.RankInGroup) {
		d.setFromTraining()
		failure.Rank, failure.RankInGroup = d.pathRank, false
	}
	d.addEvent(profile.LogEvent{Kind: profile.ProcessFailed, Failure: &failure, Line: lineNumber, Time: timestamp})
	if failure.Cause == profile.CauseTimeout && failure.Certainty != profile.Logged {
		d.addTimeout(timestamp)
	}
}

func (d *decoder) addTimeout(timestamp int64) {
	if d.out.Origin.SchedulerID != "" || d.hasTrainingName() {
		d.setFromTraining()
	}
	d.addEventOnce(profile.LogEvent{Kind: profile.CollectiveTimedOut, Reason: "a collective timed out", Time: timestamp})
}

// readTrainerEnd reads a trainer's or launcher's last line.
func (d *decoder) readTrainerEnd(l *eventLine, cause profile.EndCause, reason string) {
	// verl prints its last line as a quoted string, so only a mark within the line is a quotation.
	if len(l.before) <= len(`("`) || !l.isQuoted() {
		d.addEnd(cause, reason, d.findTimestamp(l.line))
	}
}

// readWorldSize reads the rank count that Megatron, DeepSpeed's launcher and Lightning print at their start.
func (d *decoder) readWorldSize(l *eventLine) {
	if size, _, ok := cutRank(l.after); ok {
		d.state.WorldSize, d.out.Origin.World = size, size
	}
}

func (d *decoder) readCheckpoint(l *eventLine, kind profile.LogEventKind) {
	// Before the first step, such phrases are part of a configuration or a message about loading.
	if !d.state.HasSteps || bytes.Contains(l.before, []byte("oad")) {
		return
	}
	if hasSuffix(bytes.ToLower(l.before), "finished s") {
		kind = profile.CheckpointFinished
	}
	event := profile.LogEvent{Kind: kind, Time: d.findTimestamp(l.line)}
	if _, text, found := bytes.Cut(l.after, []byte(" in ")); found && kind == profile.CheckpointFinished {
		const maxSeconds = 24 * 3600
		if seconds, unit, ok := cutNumber(text); ok && seconds > 0 && seconds < maxSeconds && hasPrefix(skipSpaces(unit), "s") {
			event.Duration = time.Duration(seconds * float64(time.Second))
		}
	}
	d.addEventOnce(event)
}
