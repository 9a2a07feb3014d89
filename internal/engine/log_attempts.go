package engine

import (
	"path/filepath"
	"slices"
	"time"

	"monitord/detect/loss"
	"monitord/internal/logseries"
	"monitord/internal/model"
	"monitord/internal/profile"
)

const (
	// maxLogFiles bounds the logs of one job, and maxLogRuns the runs that are retained per kind of log.
	maxLogFiles = 1 << 14
	maxLogRuns  = 64
	// maxRankSkew is the maximum difference between the times at which two ranks log the same step.
	maxRankSkew = 5 * time.Second
	// maxStepsAfterExit is the number of steps that a process can log after it has been signalled to exit.
	maxStepsAfterExit = 20
)

// logAttempts holds the state that assigns log files to attempts.
type logAttempts struct {
	// Latest is the latest attempt that any log has shown.
	Latest int `cbor:"Latest,omitempty"`
	// Runs holds the recent attempts of each kind of log, in order. The kinds report the same attempts.
	Runs map[profile.StepSource][]*logRun `cbor:"Runs,omitempty"`
	// Launches maps a scheduler job id, or the directory of a torchrun agent, to its first attempt.
	Launches map[string]int `cbor:"Launches,omitempty"`
	// SchedulerID is the highest id of any log.
	SchedulerID string `cbor:"SchedulerID,omitempty"`
	// Clock is the kind of log whose times the attempt records hold, if HasClock is set.
	Clock    profile.StepSource `cbor:"Clock,omitempty"`
	HasClock bool               `cbor:"HasClock,omitempty"`
}

// logRun describes the steps that one kind of log has reported for one attempt.
type logRun struct {
	Attempt int  `cbor:"Attempt"`
	Span    span `cbor:"Span"`
	// Ranks holds the ranks whose logs belong to the run.
	Ranks map[int]bool `cbor:"Ranks,omitempty"`
	// Last is the stamp of the latest step.
	Last stamp `cbor:"Last"`
}

// logFile is the read state of one log.
type logFile struct {
	Rank    int `cbor:"Rank"`
	Attempt int `cbor:"Attempt"`
	// Step and Time are those of the last step, unless HasNoSteps is set.
	Step       int64 `cbor:"Step"`
	Time       int64 `cbor:"Time"`
	HasNoSteps bool  `cbor:"HasNoSteps,omitempty"`
	// BaseAttempt is the attempt that the file's AttemptStarted events count from.
	BaseAttempt int `cbor:"BaseAttempt,omitempty"`
	// StatesAttempt is set if the path or an event has stated the attempt, and IsAtAttemptStart until
	// the first step after such an event.
	StatesAttempt    bool `cbor:"StatesAttempt,omitempty"`
	IsAtAttemptStart bool `cbor:"IsAtAttemptStart,omitempty"`
	// Exit is the stamp of a failure or a cancellation that the file has reported in this attempt, or nil.
	// StepsAfterExit counts the steps that have followed it.
	Exit           *stamp `cbor:"Exit,omitempty"`
	StepsAfterExit int    `cbor:"StepsAfterExit,omitempty"`
	// Source is the kind of the last step. A text log changes to a better kind when one appears.
	Source profile.StepSource `cbor:"Source,omitempty"`
	// Arrival measures the step times of a log that has no timestamps.
	Arrival logseries.ArrivalTimer `cbor:"Arrival,omitzero"`
	// CountsAttempts is set if the file has reported an AttemptStarted event.
	CountsAttempts bool `cbor:"CountsAttempts,omitempty"`
	// IsTrusted is set once the file is known to be the output of the job's own processes.
	IsTrusted bool `cbor:"IsTrusted,omitempty"`
	// Deferred holds the first events of a job without steps, until a later event shows that they are its own.
	Deferred []profile.LogEvent `cbor:"Deferred,omitempty"`
}

func (f *logFile) startAttempt(attempt int) {
	f.Attempt, f.Exit, f.StepsAfterExit = attempt, nil, 0
}

// isResumedAfterExit reports whether the step with stamp s is from a new process that continues the step count.
func (f *logFile) isResumedAfterExit(s *stamp) bool {
	isUndated := f.Exit != nil && (s.EventTime == 0 || f.Exit.EventTime == 0) && !s.IsGrowing
	return f.Exit != nil && f.Exit.precedes(s) || isUndated && f.StepsAfterExit >= maxStepsAfterExit
}

// getOrAddLogFile returns the state of m's file, or nil if the job has too many.
func (j *job) getOrAddLogFile(m *model.Message, now time.Time) *logFile {
	l := &j.Logs
	if file := l.Files[m.Source.Unit]; file != nil || len(l.Files) >= maxLogFiles {
		return file
	}
	if l.Files == nil {
		l.Files = make(map[string]*logFile)
	}
	file := &logFile{Rank: m.Source.Rank, HasNoSteps: true}
	l.Files[m.Source.Unit] = file
	origin, t, isGrowing := &m.Source.Origin, &j.Attempts, m.State == model.StreamGrowing

	file.BaseAttempt = t.getInitialAttempt(isGrowing)
	if exit := j.Evidence.Exit; isGrowing && exit != nil && now.Sub(time.Unix(0, exit.Stamp.ReceivedAt)) > orderTolerance {
		file.BaseAttempt++ // The job was submitted again.
	}
	logs := &t.Logs
	if id := origin.SchedulerID; id != "" {
		if logs.SchedulerID != "" && compareSchedulerIDs(id, logs.SchedulerID) > 0 {
			file.BaseAttempt = max(t.getNextAttempt(logs.Latest, isGrowing), logs.Launches[logs.SchedulerID]+1)
		}
		if compareSchedulerIDs(id, logs.SchedulerID) > 0 {
			logs.SchedulerID = id
		}
		file.BaseAttempt, file.StatesAttempt = logs.getOrAddLaunch(id, file.BaseAttempt), true
	}
	file.Attempt = file.BaseAttempt
	if launch := origin.Launch; launch.Agent != "" {
		file.BaseAttempt, file.StatesAttempt = logs.getOrAddLaunch(launch.Agent, file.BaseAttempt), true
		file.Attempt = file.BaseAttempt + max(launch.Attempt, 0)
	}
	return file
}

func (l *logAttempts) getOrAddLaunch(key string, attempt int) int {
	if first, known := l.Launches[key]; known {
		return first
	}
	if l.Launches == nil {
		l.Launches = make(map[string]int)
	}
	l.Launches[key] = attempt
	return attempt
}

// advanceLogsToAttempt records that a log has shown attempt. The earlier reports are then obsolete.
func (j *job) advanceLogsToAttempt(attempt int, isGrowing bool) {
	if attempt <= j.Attempts.Logs.Latest {
		return
	}
	j.Attempts.Logs.Latest = attempt
	if !isGrowing || attempt > j.Attempts.Latest {
		j.dropAttemptReports()
	}
	j.advanceToAttempt(attempt, isGrowing)
}

// assignStepAttempt sets the attempt of the file's next step. It reports false for a repeated step.
func (j *job) assignStepAttempt(m *model.Message, file *logFile, step *profile.LogStep, s *stamp) bool {
	t := &j.Attempts
	switch {
	case file.HasNoSteps:
		j.assignFirstStepAttempt(m, file, step, s)
	case file.IsAtAttemptStart, step.Source != file.Source:
	case step.Step < file.Step && (step.Time == 0 || step.Time > file.Time), step.Step > file.Step && file.isResumedAfterExit(s):
		file.startAttempt(t.getNextAttempt(file.Attempt, s.IsGrowing))
	case step.Step <= file.Step:
		addsLoss := step.Loss != nil && step.Step == file.Step && (!j.Logs.HasLoss || j.Logs.LossStep < step.Step)
		return addsLoss || loss.HasNonFiniteLoss(step)
	case s.IsGrowing && !file.StatesAttempt && j.Lifecycle.Clock-t.StartedAt > maxFlushDelay:
		file.Attempt = max(file.Attempt, t.Logs.Latest) // The file did not record the earlier attempts.
	}
	file.Step, file.Time, file.Source = step.Step, step.Time, step.Source
	file.HasNoSteps, file.IsAtAttemptStart = false, false
	if file.Exit != nil {
		file.StepsAfterExit++
	}
	j.advanceLogsToAttempt(file.Attempt, s.IsGrowing)

	run := t.Logs.getOrAddRun(step.Source, file.Attempt)
	if !run.Span.HasSteps || step.Step >= run.Span.LastStep {
		run.Last = *s
	}
	run.Span.addStep(step.Step)
	run.Span.addTime(step.Time)
	if file.Rank >= 0 && !run.Ranks[file.Rank] {
		if run.Ranks == nil {
			run.Ranks = make(map[int]bool)
		}
		run.Ranks[file.Rank] = true
	}
	return true
}

// assignFirstStepAttempt decides whether a new file is a copy of a known run, as another rank's log is,
// continues the latest run, or starts an attempt.
func (j *job) assignFirstStepAttempt(m *model.Message, file *logFile, step *profile.LogStep, s *stamp) {
	t := &j.Attempts
	runs := t.Logs.Runs[step.Source]
	if len(runs) == 0 {
		return
	}
	latest := runs[len(runs)-1]
	isRenamed := step.Step > latest.Span.LastStep && m.Source.Launch.Agent == "" && j.isRenamedLog(m.Source.Unit, latest)
	if file.Attempt > latest.Attempt && !isRenamed {
		return
	}
	if s.IsGrowing {
		runs = runs[len(runs)-1:]
	}
	index := slices.IndexFunc(runs, func(run *logRun) bool {
		return (!file.StatesAttempt || run.Attempt == file.Attempt) && run.includes(file.Rank, step, s) &&
			(file.StatesAttempt || !j.followsExit(run, step, s))
	})
	attempt := latest.Attempt
	isEarlier := step.Time != 0 && step.Time < latest.Span.Start && !s.IsGrowing
	switch {
	case isRenamed:
	case index >= 0:
		attempt = runs[index].Attempt
	case isEarlier, file.StatesAttempt && (step.Time <= latest.Span.End || file.Attempt < latest.Attempt && m.Source.Launch.Agent == ""):
		// The file is older than one that was read before it, or its stated attempt stands.
		if isEarlier && !file.StatesAttempt {
			file.Attempt = min(file.Attempt, latest.Attempt-1)
		}
		return
	case step.Step <= latest.Span.LastStep || j.Evidence.Exit != nil:
		attempt = t.getNextAttempt(latest.Attempt, s.IsGrowing)
	}
	if attempt == j.Logs.Attempt && step.Step > latest.Span.LastStep {
		j.Logs.ContinueIn(logseries.Stream{Unit: m.Source.Unit, Rank: file.Rank}, step.Source)
	}
	file.BaseAttempt += attempt - file.Attempt
	file.Attempt = attempt
	if agent := m.Source.Launch.Agent; agent != "" {
		t.Logs.Launches[agent] = file.BaseAttempt
	}
}

// followsExit reports whether step, the first of a file, was written after the reported exit of run. It
// detects a restart that is too quick for logRun.includes, which allows for the skew of two hosts' clocks.
func (j *job) followsExit(run *logRun, step *profile.LogStep, s *stamp) bool {
	if exit := j.Evidence.Exit; exit == nil || exit.Attempt != run.Attempt {
		return false
	}
	hasEnded := s.IsGrowing && j.Lifecycle.Phase == phaseEnded
	if step.Time == 0 || run.Span.End == 0 {
		return hasEnded
	}
	lead := time.Duration(step.Time - run.Span.End)
	return lead > 0 && lead <= orderTolerance && (hasEnded || lead > maxRankSkew)
}

// isRenamedLog reports whether unit continues the file that logged the run's last step, in a renamed directory.
func (j *job) isRenamedLog(unit string, run *logRun) bool {
	for otherUnit, other := range j.Logs.Files {
		if !other.HasNoSteps && other.Step == run.Span.LastStep && filepath.Base(otherUnit) == filepath.Base(unit) {
			return true
		}
	}
	return false
}

// includes reports whether step, the first of a file of rank, was written as part of the run.
func (r *logRun) includes(rank int, step *profile.LogStep, s *stamp) bool {
	isOtherRank := rank >= 0 && len(r.Ranks) > 0 && !r.Ranks[rank]
	isSameStart := step.Step == r.Span.FirstStep
	if isOtherRank && isSameStart {
		return true
	}
	if step.Step < r.Span.FirstStep || step.Step > r.Span.LastStep {
		return false
	}
	if step.Time == 0 || r.Span.Start == 0 {
		return isOtherRank || isSameStart && !r.Ranks[rank] && !r.Last.precedes(s)
	}
	if s.IsGrowing && r.Last.precedes(s) {
		return false
	}
	isWithinRun := step.Time >= r.Span.Start-int64(maxRankSkew) && step.Time <= r.Span.End+int64(maxRankSkew)
	return isWithinRun || isSameStart && !r.Ranks[rank] && isZoneOffset(time.Duration(step.Time-r.Span.Start), orderTolerance)
}

func (l *logAttempts) getOrAddRun(source profile.StepSource, attempt int) *logRun {
	runs := l.Runs[source]
	index, found := slices.BinarySearchFunc(runs, attempt, func(run *logRun, attempt int) int { return run.Attempt - attempt })
	if found {
		return runs[index]
	}
	if l.Runs == nil {
		l.Runs = make(map[profile.StepSource][]*logRun)
	}
	run := &logRun{Attempt: attempt}
	runs = slices.Insert(runs, index, run)
	l.Runs[source] = runs[max(0, len(runs)-maxLogRuns):]
	return run
}

// addLogTime extends an attempt's span by a time of the given kind of log, if the spans use its clock.
func (t *attemptTable) addLogTime(attempt int, source profile.StepSource, eventTime int64) {
	if eventTime != 0 && !t.Logs.HasClock {
		t.Logs.Clock, t.Logs.HasClock = source, true
	}
	if source == t.Logs.Clock {
		t.getRecord(attempt).Log.addTime(eventTime)
	}
}
