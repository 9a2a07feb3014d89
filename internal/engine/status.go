package engine

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"monitord/internal/alert"
	"monitord/internal/model"
	"monitord/internal/profile"
)

// Status is a snapshot of a job. Receivers must not modify its Feeds, Hosts and Excluded.
type Status struct {
	// Job is empty for the alerts that concern all jobs.
	Job string
	// Ranks counts the ranks seen, World those declared, and Steps the distinct steps of the feed that has most.
	Ranks, World, Steps int
	// IsRankCountUnknown is set if the input is a log that names no rank. Ranks is then 1.
	IsRankCountUnknown bool
	Feeds              []profile.Feed
	Hosts              []string
	Ended              bool
	// Outcome is that of the latest attempt. Attempts has at least one element.
	Outcome  model.Outcome
	Attempts []model.Attempt
	// SchedulerID is the scheduler's job id if the data states it, or empty.
	SchedulerID string
	// Excluded lists the streams that are currently not evaluated, each with the cause.
	Excluded []profile.InputError
	// NotEvaluated is the reason why no step of the job could be evaluated, or empty.
	NotEvaluated string
	// LastSeen is the wall time of the job's latest output.
	LastSeen time.Time
	// LostFraction is the maximum over the firing alerts.
	LostFraction float64
	// Alerts holds the current values, the most severe first.
	Alerts []alert.Alert
}

// Jobs returns the status of each job that has produced output, in order of name.
func (e *Engine) Jobs() []Status { return e.listStatuses(e.jobs, true) }

// ChangedJobs is Jobs restricted to the jobs that may have changed since its previous call.
func (e *Engine) ChangedJobs() []Status {
	statuses := e.listStatuses(e.changedJobs, e.outage.isChanged)
	e.changedJobs, e.outage.isChanged = make(map[string]*job), false
	return statuses
}

func (e *Engine) listStatuses(jobs map[string]*job, includesOutage bool) []Status {
	var statuses []Status
	if includesOutage {
		if alerts := e.outage.Tracker.Alerts(); len(alerts) > 0 {
			statuses = append(statuses, Status{Alerts: alerts})
		}
	}
	for _, j := range sortJobs(slices.Collect(maps.Values(jobs))) {
		if j.isReported() {
			statuses = append(statuses, j.getStatus())
		}
	}
	return statuses
}

// Job returns one job's status.
func (e *Engine) Job(name string) (Status, bool) {
	j := e.jobs[name]
	if j == nil {
		return Status{}, false
	}
	return j.getStatus(), true
}

// isReported reports whether the job is known to be a training job.
func (j *job) isReported() bool {
	if j.HasOutput {
		return true
	}
	for _, stream := range j.Excluded {
		if stream.Feed.Info().Payload != profile.LogEntries {
			return true
		}
	}
	return false
}

func (j *job) getStatus() Status {
	if j.cachedStatus == nil {
		j.cachedStatus = new(j.buildStatus())
	}
	s := *j.cachedStatus
	s.Ended, s.LastSeen, s.SchedulerID = j.Lifecycle.Phase == phaseEnded, j.LastSeen, j.Attempts.SchedulerID
	s.Outcome, s.Attempts, s.Alerts = j.getOutcome(), j.listAttempts(), j.Detectors.Alerts()
	for i := range s.Alerts {
		if a := &s.Alerts[i]; a.State == alert.Firing {
			j.addIdentity(a)
			s.LostFraction = max(s.LostFraction, a.LostFraction)
		}
	}
	return s
}

func (j *job) buildStatus() Status {
	s := Status{Job: j.Name, Steps: j.Logs.Steps}
	ranks, hosts := maps.Clone(j.DumpRanks), make(map[string]bool)
	for _, feed := range j.feeds {
		joiner := j.Joiners[feed]
		members := joiner.Members()
		for _, m := range members {
			ranks[m.Rank], hosts[m.Host] = true, true
		}
		if len(members) > 0 {
			s.Feeds = append(s.Feeds, feed)
			s.World, s.Steps = max(s.World, joiner.World), max(s.Steps, joiner.TotalFrameCount)
		}
		for unit, cause := range joiner.ConflictingRanks() {
			s.Excluded = append(s.Excluded, profile.InputError{Path: unit, Message: cause})
		}
	}
	for _, file := range j.Logs.Files {
		if file.Rank >= 0 && (!file.HasNoSteps || file.IsTrusted) {
			ranks[file.Rank] = true
		}
	}
	s.Ranks = len(ranks)
	hasLogEvents := j.Evidence.LastEvent != nil && j.Evidence.LastEvent.IsLocalTime && len(s.Feeds)+len(j.DumpRanks) == 0
	if j.Logs.Steps > 0 || hasLogEvents {
		if len(s.Feeds) == 0 {
			// One log can hold the output of all ranks.
			s.World = j.Attempts.getLatest().World
			s.Ranks = max(s.Ranks, s.World, j.Logs.MinWorld)
		}
		s.Feeds, s.IsRankCountUnknown = append(s.Feeds, profile.TrainingLog), s.Ranks == 0
		s.Ranks = max(s.Ranks, 1)
	}
	if len(j.DumpRanks) > 0 {
		s.Feeds = append(s.Feeds, profile.FlightRecorder)
	}
	delete(hosts, "")
	s.Hosts = slices.Sorted(maps.Keys(hosts))
	for unit, stream := range j.Excluded {
		s.Excluded = append(s.Excluded, profile.InputError{Path: unit, Message: stream.Cause})
	}
	slices.SortFunc(s.Excluded, func(a, b profile.InputError) int { return cmp.Compare(a.Path, b.Path) })
	s.NotEvaluated = j.explainNoSteps(&s)
	return s
}

// explainNoSteps returns Status.NotEvaluated.
func (j *job) explainNoSteps(s *Status) string {
	switch {
	case s.Steps > 0 || len(j.DumpRanks) > 0 || j.Evidence.Exit != nil || j.Evidence.Timeout != nil:
		return ""
	case len(s.Excluded) > 0:
		return "its streams are excluded"
	case j.countPendingSummaries() > 0:
		return ""
	default:
		return "its output has no complete step"
	}
}
