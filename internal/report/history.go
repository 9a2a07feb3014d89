// Package report keeps a bounded history of the engine's output, and renders it as a JSON document and as
// text.
package report

import (
	"cmp"
	"reflect"
	"slices"
	"sync"
	"time"

	"monitord/internal/alert"
	"monitord/internal/engine"
	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
)

const (
	// maxEvictedJobs limits the evicted jobs in the history. Jobs without a fault are dropped first.
	maxEvictedJobs = 500
	// Of the evicted jobs, the latest and the costliest with a fault keep their statistics.
	latestDetailCount    = 8
	costliestDetailCount = 16
	unlistedJobTimeout   = time.Hour
)

// fleetJobName is the job name of alerts that concern no single job.
const fleetJobName = ""

// Scope describes the process and the input that a History belongs to.
type Scope struct {
	// Live is set in a daemon, and unset for finished output.
	Live bool
	// Watching lists the input directories or other sources.
	Watching []string
	// InputFormats names the kinds of input, as profile.Format.Name does.
	InputFormats []string
	// Silenced, if set, reports whether an active silence matches an alert. It is called with the History
	// locked, and must not call its methods.
	Silenced func(alert.Alert) bool
}

// History accumulates the engine's output in bounded memory. It is safe for concurrent use.
type History struct {
	now func() time.Time

	// documentMu serializes readers, which bounds the memory for copies of large jobs' statistics.
	documentMu sync.Mutex

	mu                sync.Mutex
	settings          Settings
	scope             Scope
	jobs              map[string]*jobHistory
	problems          problemLog
	problemsSaveState saveState
	activeProblems    []profile.InputError
	// deletedKeys holds the keys that the next Save removes from the store.
	deletedKeys []string
	// hasNewEvictions is set when the next Save must call trimEvicted.
	hasNewEvictions bool
}

type jobHistory struct {
	jobSummary
	// details is nil before the first statistics, and after dropDetails.
	details                            *jobDetails
	summarySaveState, detailsSaveState saveState
	goodput                            jobGoodput
	// lastEventTime is the wall time of the latest log event. It is not stored.
	lastEventTime time.Time
}

// hasOnlyEvents reports whether the job is known only from log events, such as a process start.
// It is not listed, and is dropped after unlistedJobTimeout.
func (job *jobHistory) hasOnlyEvents() bool { return job.LastReadTime.IsZero() && job.details == nil }

// jobSummary is the small part of a job's history, which is kept the longest.
type jobSummary struct {
	Counts Counts    `cbor:"Counts"`
	Alerts alertList `cbor:"Alerts"`
	// LastReadTime is the wall time of the job's latest update.
	LastReadTime time.Time `cbor:"Read"`
	Evicted      bool      `cbor:"Retired"`
}

type jobDetails struct {
	Feeds map[profile.Feed]*feedTotals `cbor:"Feeds"`
	Log   *logTotals                   `cbor:"Log"`
}

// NewHistory returns an empty History whose clock is now.
func NewHistory(settings Settings, now func() time.Time) *History {
	return &History{
		now: now, settings: settings,
		jobs: map[string]*jobHistory{}, problems: problemLog{Paths: map[string]*pathProblems{}},
	}
}

// Configure replaces the settings.
func (h *History) Configure(settings Settings) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.settings = settings
}

// SetScope replaces the scope.
func (h *History) SetScope(scope Scope) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.scope = scope
}

// SetActiveProblems replaces the list of input problems that currently apply. It is not stored.
func (h *History) SetActiveProblems(problems []profile.InputError) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.activeProblems = problems
}

func (h *History) getOrCreateJob(name string) *jobHistory {
	if h.jobs[name] == nil {
		h.jobs[name] = &jobHistory{}
	}
	return h.jobs[name]
}

// markUpdated marks a job as active and changed, and creates its details if necessary.
func (h *History) markUpdated(name string) *jobHistory {
	job := h.getOrCreateJob(name)
	if job.details == nil {
		job.details = &jobDetails{Feeds: map[profile.Feed]*feedTotals{}}
	}
	job.LastReadTime, job.Evicted, job.detailsSaveState.changed = h.now(), false, true
	return job
}

// Apply records the engine's events.
func (h *History) Apply(events ...engine.Event) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, event := range events {
		switch e := event.(type) {
		case engine.FrameClosed:
			h.addFrame(e.Frame, e.Attempt)
		case engine.StepsLogged:
			h.addLogSteps(e)
		case engine.LogEventAccepted:
			h.addLogEvent(e)
		case engine.AlertHeld:
			h.changeAlert(e.Alert)
		case engine.AlertChanged:
			h.changeAlert(e.Alert)
		case engine.ProblemsFound:
			h.addProblems(e.Job, e.Problems)
		case engine.JobEnded:
			h.markEnded(e.Job)
		case engine.JobEvicted:
			h.markEvicted(e.Job)
		}
	}
}

func (h *History) addFrame(frame *join.Frame, attempt int) {
	job := h.markUpdated(frame.Job)
	feed := job.details.Feeds[frame.Feed]
	if feed == nil {
		feed = newFeedTotals(frame.Feed)
		job.details.Feeds[frame.Feed] = feed
	}
	feed.add(frame)
	job.goodput.addFrame(frame, attempt)
	for i := range job.Alerts {
		if a := &job.Alerts[i]; a.isFiring() && !frame.Late {
			feed.addToIncident(a.ID, a.comparedRanks(), false)
		}
	}
}

func (h *History) addLogSteps(event engine.StepsLogged) {
	if len(event.Steps) == 0 {
		return
	}
	job := h.markUpdated(event.Job)
	if job.details.Log == nil {
		job.details.Log = newLogTotals()
	}
	for i := range event.Steps {
		job.details.Log.add(&event.Steps[i])
	}
	job.goodput.addLogSteps(event.Attempt, event.Steps)
}

func (h *History) addLogEvent(event engine.LogEventAccepted) {
	job := h.getOrCreateJob(event.Job)
	job.lastEventTime = h.now()
	job.goodput.addLogEvent(event.Feed, &event.Event)
}

func (h *History) changeAlert(a alert.Alert) {
	job := h.getOrCreateJob(a.Job)
	job.LastReadTime = h.now()
	job.Alerts.upsert(a)
	job.summarySaveState.forceSave()
	job.goodput.updateAlert(&a)
	ranks := job.Alerts.find(a.ID).comparedRanks()
	dropped := job.Alerts.trim()
	if job.details == nil {
		return
	}
	job.detailsSaveState.changed = true
	for _, feed := range job.details.Feeds {
		feed.addToIncident(a.ID, ranks, true)
		for _, id := range dropped {
			delete(feed.Incidents, id)
		}
	}
}

// Update copies the jobs' counts and their alerts' current values from the engine's statuses.
// Jobs that are not listed keep their values. Call it before Document and before Save.
func (h *History) Update(statuses []engine.Status) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for i := range statuses {
		status := &statuses[i]
		job := h.getOrCreateJob(status.Job)
		if counts := newCounts(status); job.Evicted || job.hasOnlyEvents() || !reflect.DeepEqual(counts, job.Counts) {
			job.Counts, job.LastReadTime, job.Evicted = counts, h.now(), false
			job.summarySaveState.changed = true
		}
		for _, a := range status.Alerts {
			// Do not restore a resolved alert that trim or expire removed.
			if a.State == alert.Firing || job.Alerts.find(a.ID) != nil {
				job.Alerts.upsert(a)
				job.goodput.updateAlert(&a)
			}
		}
		if status.Job == fleetJobName && len(job.Alerts) == 0 {
			delete(h.jobs, fleetJobName)
		}
	}
}

func (h *History) addProblems(job string, problems []profile.InputError) {
	for _, problem := range problems {
		h.problems.add(job, problem, h.now())
		h.problemsSaveState.changed = true
	}
}

// markEnded makes the next Save write all of the job's state.
func (h *History) markEnded(name string) {
	if job := h.jobs[name]; job != nil {
		job.Counts.Ended = true
		job.summarySaveState.forceSave()
		job.detailsSaveState.due = time.Time{}
		job.goodput.saveState.due = time.Time{}
	}
}

// markEvicted starts the job's retention time.
func (h *History) markEvicted(name string) {
	job := h.jobs[name]
	if job == nil {
		return
	}
	job.Evicted, job.Counts.Ended = true, true
	if job.Counts.Outcome == model.OutcomeRunning {
		job.Counts.Outcome = model.OutcomeUnknown
	}
	job.summarySaveState.forceSave()
	h.hasNewEvictions = true
}

// trimEvicted applies the limits on evicted jobs and on their statistics.
func (h *History) trimEvicted() {
	var names []string
	for name, job := range h.jobs {
		if job.Evicted {
			names = append(names, name)
		}
	}
	slices.SortFunc(names, func(a, b string) int {
		return cmp.Or(h.jobs[b].LastReadTime.Compare(h.jobs[a].LastReadTime), cmp.Compare(b, a))
	})
	older := names[min(len(names), latestDetailCount):]

	// The stable sorts keep the newest first among equals.
	withDetails := slices.DeleteFunc(slices.Clone(older), func(name string) bool { return h.jobs[name].details == nil })
	slices.SortStableFunc(withDetails, func(a, b string) int { return cmp.Compare(h.jobs[b].cost(), h.jobs[a].cost()) })
	for i, name := range withDetails {
		if i >= costliestDetailCount || !h.jobs[name].hasFault() {
			h.dropDetails(name)
		}
	}
	slices.SortStableFunc(older, func(a, b string) int {
		return compareBool(h.jobs[b].hasFault(), h.jobs[a].hasFault())
	})
	for _, name := range older[min(len(older), maxEvictedJobs-latestDetailCount):] {
		h.dropJob(name)
	}
}

func (job *jobHistory) hasFault() bool {
	return slices.ContainsFunc(job.Alerts, func(a Alert) bool { return a.isFault() })
}

// cost returns the lost rank-seconds of a job with a fault, or -1 for a job without one.
func (job *jobHistory) cost() float64 {
	if !job.hasFault() {
		return -1
	}
	report := job.goodput.report(job.Counts.World)
	if report == nil {
		return 0
	}
	return (report.WallSeconds - report.ProductiveSeconds) * float64(max(job.Counts.World, job.Counts.Ranks))
}

// compareBool orders false before true.
func compareBool(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return 1
	default:
		return -1
	}
}

func (h *History) dropDetails(name string) {
	if job := h.jobs[name]; job.details != nil {
		job.details, job.detailsSaveState = nil, saveState{}
		h.deletedKeys = append(h.deletedKeys, detailsPrefix+name)
	}
}

func (h *History) dropJob(name string) {
	h.dropDetails(name)
	delete(h.jobs, name)
	h.deletedKeys = append(h.deletedKeys, summaryPrefix+name, goodputPrefix+name)
}

// expire removes the evicted jobs and the problems that are older than Settings.Retention.
func (h *History) expire(now time.Time) {
	if h.hasNewEvictions {
		h.trimEvicted()
		h.hasNewEvictions = false
	}
	cutoff := now.Add(-h.settings.Retention.Duration)
	for name, job := range h.jobs {
		isFinished := job.Evicted ||
			name == fleetJobName && !slices.ContainsFunc(job.Alerts, func(a Alert) bool { return a.isFiring() })
		isAbandoned := job.hasOnlyEvents() && now.Sub(job.lastEventTime) > unlistedJobTimeout
		if isAbandoned || isFinished && job.LastReadTime.Before(cutoff) {
			h.dropJob(name)
		}
	}
	if h.problems.expire(cutoff) {
		h.problemsSaveState.changed = true
	}
}
