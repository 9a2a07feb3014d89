package engine

import (
	"cmp"
	"path/filepath"
	"slices"
	"strings"
	"time"
	"unicode"

	"monitord/internal/model"
	"monitord/internal/profile"
)

// maxDeferredEvents bounds logFile.Deferred.
const maxDeferredEvents = 16

// The words in a log's name that identify its writer: the job or its launcher, or another program.
var (
	ownLogWords = []string{
		"train", "training", "pretrain", "finetune", "slurm", "torchrun", "msrun", "launch", "launcher", "scheduler",
		"stdout", "stderr", "nohup", "err", "error", "worker", "rank", "node",
	}
	auxiliaryLogWords = []string{
		"eval", "evaluate", "evaluation", "infer", "inference", "test", "convert", "export", "serve", "server",
		"bench", "benchmark", "preprocess", "download", "upload",
	}
)

// splitLogName returns the runs of letters in a log's file name, without its extension.
func splitLogName(unit string) []string {
	name := strings.ToLower(filepath.Base(unit))
	return strings.FieldsFunc(strings.TrimSuffix(name, filepath.Ext(name)), func(r rune) bool { return !unicode.IsLetter(r) })
}

func containsAny(words, candidates []string) bool {
	return slices.ContainsFunc(words, func(word string) bool { return slices.Contains(candidates, word) })
}

// isOwnEvent reports whether an event was written by the job's own processes, its launcher or its
// scheduler. Another program's log in the directory must not end the job or report its hang.
func (j *job) isOwnEvent(source *model.Source, file *logFile, event *profile.LogEvent) bool {
	if file.IsTrusted {
		return true
	}
	words := splitLogName(source.Unit)
	hasOwnName, isAuxiliary := containsAny(words, ownLogWords) || source.Rank >= 0, containsAny(words, auxiliaryLogWords)
	if hasOwnName && !isAuxiliary || source.Launch.Agent != "" || event.Failure != nil && j.hasProcess(event.Failure.PID) {
		file.IsTrusted = true
		return true
	}
	// A sibling's name differs only in its numbers or its extension. hasOtherSteps ignores the file and its siblings.
	hasSteps, hasOtherSteps := false, false
	for unit, other := range j.Logs.Files {
		if !other.HasNoSteps {
			isSibling := slices.Equal(words, splitLogName(unit))
			hasSteps, hasOtherSteps = hasSteps || isSibling, hasOtherSteps || !isSibling
		}
	}
	switch {
	case hasSteps && (hasOwnName || !isAuxiliary):
		file.IsTrusted = true
	case hasSteps:
		return !hasOtherSteps && (len(j.Joiners) == 0 || source.SchedulerID != "")
	case isAuxiliary:
		return hasOwnName && len(j.Evidence.Progress) == 0
	case hasOtherSteps:
		return source.SchedulerID != "" && (j.Attempts.SchedulerID == "" || source.SchedulerID == j.Attempts.SchedulerID)
	case source.SchedulerID != "", event.FromTraining && len(j.Evidence.Progress) == 0:
		file.IsTrusted = true
	default:
		// The job's only log has an unknown name and step format. Only its scheduler's messages and its timeouts count.
		isTerminated := event.Kind == profile.JobEnded && event.End != profile.EndFinished && event.End != profile.EndFailed
		return isTerminated || event.Kind == profile.CollectiveTimedOut && event.FromTraining
	}
	return file.IsTrusted
}

// processLogEvent assigns a log's event to an attempt, and applies it if it is the job's own.
func (j *job) processLogEvent(m *model.Message, file *logFile, event *profile.LogEvent, now time.Time) {
	if !j.isOwnEvent(&m.Source, file, event) {
		if s := j.newStamp(m, event.Time, now); !j.Evidence.isSuperseded(&s) {
			j.observeCrashEvent(m, event, j.Attempts.Logs.Latest, false, now)
		}
		if len(j.Evidence.Progress) == 0 && len(file.Deferred) < maxDeferredEvents {
			file.Deferred = append(file.Deferred, *event)
		}
		return
	}
	if len(j.Evidence.Progress) == 0 {
		for i := range file.Deferred {
			j.processOwnLogEvent(m, file, &file.Deferred[i], now)
		}
	}
	file.Deferred = nil
	j.processOwnLogEvent(m, file, event, now)
}

func (j *job) processOwnLogEvent(m *model.Message, file *logFile, event *profile.LogEvent, now time.Time) {
	t, s := &j.Attempts, j.newStamp(m, event.Time, now)
	t.recordSchedulerID(m.Source.SchedulerID)
	if event.Kind == profile.AttemptStarted {
		file.StatesAttempt, file.CountsAttempts, file.IsAtAttemptStart = true, true, true
		file.startAttempt(max(file.Attempt, file.BaseAttempt+min(event.Attempt, maxAttempts)))
	} else if event.Kind == profile.ProcessStarted && file.Exit != nil {
		file.IsAtAttemptStart = true
		file.startAttempt(t.getNextAttempt(file.Attempt, s.IsGrowing))
	}
	// A file without steps, such as a launcher's log, has no position among the job's steps.
	isSuperseded := j.Evidence.isSuperseded(&s)
	isEarlierLaunch := m.Source.SchedulerID != "" && m.Source.SchedulerID != t.Logs.SchedulerID
	countsAttempts := file.CountsAttempts || m.Source.Launch.Agent != "" ||
		slices.ContainsFunc(m.LogEvents, func(other profile.LogEvent) bool { return other.Kind == profile.AttemptStarted })
	if file.HasNoSteps && !countsAttempts && !isEarlierLaunch && !isSuperseded {
		file.Attempt = max(file.Attempt, t.Logs.Latest)
	}
	if !file.HasNoSteps && j.Logs.LastFile == m.Source.Unit {
		// The event follows the job's last logged step, so the file's modification time is not that step's.
		j.Evidence.Progress[profile.TrainingLog].ModifiedAt = 0
		isSuperseded = j.Evidence.isSupersededByProfile(&s)
	}
	j.HasOutput = j.HasOutput || event.FromTraining && event.Kind != profile.ProcessStarted
	if file.Attempt < t.First {
		return
	}
	j.advanceLogsToAttempt(file.Attempt, s.IsGrowing)
	if record := t.getRecord(file.Attempt); !file.HasNoSteps || !record.Log.HasSteps {
		t.addLogTime(file.Attempt, event.Source, event.Time)
	}
	if exit := newExitReport(event, &m.Source, s); exit != nil && exit.Outcome != model.OutcomeFinished {
		file.Exit = &s
	}
	isLatest := file.Attempt == t.Logs.Latest && !isSuperseded
	if isLatest || file.Attempt < t.Latest {
		j.observeCrashEvent(m, event, file.Attempt, true, now)
		j.applyEvent(m, event, file.Attempt, isLatest, s)
	}
}

// processProfileEvent applies an event that a rank has written to its own stream.
func (j *job) processProfileEvent(m *model.Message, event *profile.LogEvent, now time.Time) {
	t, s := &j.Attempts, j.newStamp(m, event.Time, now)
	j.HasOutput = true
	attempt := j.assignProcessAttempt(&m.Source, &s)
	t.getRecord(attempt).Profile.addTime(event.Time)
	isLatest := attempt >= t.LatestProcessAttempt && !j.Evidence.isSuperseded(&s)
	if exit := newExitReport(event, &m.Source, s); isLatest && exit != nil && exit.Outcome == model.OutcomeFinished {
		exit.Attempt = attempt
		j.Evidence.ProcessFinished = exit
		isLatest = false
	}
	j.observeCrashEvent(m, event, attempt, true, now)
	j.applyEvent(m, event, attempt, isLatest, s)
}

// applyEvent records an event of the job's own processes. isLatest is set if no later progress is known.
func (j *job) applyEvent(m *model.Message, event *profile.LogEvent, attempt int, isLatest bool, s stamp) {
	// A start precedes the output that shows a training job.
	if j.HasOutput || event.FromTraining {
		j.engine.emit(LogEventAccepted{Job: j.Name, Feed: m.Source.Feed, Attempt: clampAttempt(attempt), Event: *event})
	}
	record := j.Attempts.getRecord(attempt)
	record.World = max(record.World, m.Source.World)
	if event.Failure != nil {
		j.Logs.MinWorld = max(j.Logs.MinWorld, min(event.Failure.Rank+1, profile.MaxRanks))
	}
	if !isLatest {
		return
	}
	j.Evidence.LastEvent, j.Evidence.LastEventAttempt = &s, attempt
	switch exit := newExitReport(event, &m.Source, s); {
	case exit != nil:
		exit.Attempt = attempt
		j.recordExit(*exit)
	case event.Kind == profile.CollectiveTimedOut:
		j.recordTimeout(report{Stamp: s, Feed: m.Source.Feed, Unit: m.Source.Unit})
	case event.Kind == profile.CheckpointStarted, event.Kind == profile.CheckpointFinished:
		j.Evidence.IsCheckpointing = event.Kind == profile.CheckpointStarted
	}
}

// newExitReport returns the report for an event that states the end of an attempt, or nil.
func newExitReport(event *profile.LogEvent, source *model.Source, s stamp) *report {
	exit := report{Stamp: s, Feed: source.Feed, Unit: source.Unit, Reason: event.Reason}
	switch {
	case event.Kind == profile.ProcessFailed && event.Failure != nil && event.Failure.Certainty == profile.Exited:
		exit.Reason = cmp.Or(exit.Reason, processFailedReason)
		exit.Outcome = model.OutcomeFailed
	case event.Kind != profile.JobEnded:
		return nil
	case event.End == profile.EndFinished:
		exit.Outcome = model.OutcomeFinished
	case event.End == profile.EndFailed:
		exit.Outcome = model.OutcomeFailed
	case event.End == profile.EndUnknown:
		exit.Outcome = model.OutcomeUnknown
	default:
		exit.Outcome = model.OutcomeCancelled
	}
	return &exit
}
