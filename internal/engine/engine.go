// Package engine is the second half of the pipeline. It routes messages to each job's joiners and
// detectors, and owns the job's state machine: attempts, outcome, inactivity, and whether an alert is
// current. It does no I/O and reads no clock.
package engine

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"monitord/detect"
	"monitord/internal/model"
	"monitord/internal/profile"
)

const (
	// MaxJobs bounds the jobs in memory.
	MaxJobs = 10_000
	// maxTickInterval bounds the time that one Tick counts. A longer interval means that the process was suspended.
	maxTickInterval = time.Minute
)

// Engine evaluates all jobs. It is not safe for concurrent use.
type Engine struct {
	settings detect.Settings
	isLive   bool
	jobs     map[string]*job
	// events holds the results of the current call.
	events []Event
	// handleEvents, if set, takes the events after each frame.
	handleEvents func(...Event)

	// clock sums the intervals between calls of Tick, the last of which was at lastTick.
	clock    time.Duration
	lastTick time.Time
	timers   timerQueue

	inactiveJobs map[string]*job
	outage       outageDetector
	reachability Reachability
	evicted      evictedJobs

	// changedJobs holds the jobs for ChangedJobs, and dirtyKeys the keys for Save.
	changedJobs map[string]*job
	dirtyKeys   map[string]bool
	// pageKeys holds, by job, the keys under which its pending summaries are saved.
	pageKeys map[string][]string
}

// Reachability is a hub's knowledge of its nodes.
type Reachability interface {
	// IsJobUnreachable reports whether none of the job's nodes sends heartbeats.
	IsJobUnreachable(job string) bool
	// GetNodeSilence returns the time since the node's last heartbeat.
	GetNodeSilence(node string) time.Duration
}

// New returns an Engine that reports each alert change immediately.
func New(settings detect.Settings) *Engine {
	return &Engine{
		settings: settings, jobs: make(map[string]*job), inactiveJobs: make(map[string]*job), evicted: make(evictedJobs),
		changedJobs: make(map[string]*job), dirtyKeys: make(map[string]bool), pageKeys: make(map[string][]string),
	}
}

// NewLive returns an Engine whose alerts can page. It holds a job's alert changes while it reads a
// backlog, and then marks as Historic those whose incident is over. The caller must call Tick.
func NewLive(settings detect.Settings) *Engine {
	e := New(settings)
	e.isLive = true
	return e
}

// Configure replaces the settings. Alerts keep their state.
func (e *Engine) Configure(settings detect.Settings) {
	e.settings = settings
	for _, j := range e.jobs {
		e.timers.schedule(j, e.clock)
	}
}

// SetReachability enables the rules that depend on a hub's heartbeats.
func (e *Engine) SetReachability(reachability Reachability) { e.reachability = reachability }

// SetEventHandler passes the events up to the end of each frame to handle, which must not call e. Calls then
// return only the rest. One timeout can close many frames, which need far more memory than while they were pending.
func (e *Engine) SetEventHandler(handle func(...Event)) { e.handleEvents = handle }

func (e *Engine) flushEvents() {
	if e.handleEvents != nil {
		e.handleEvents(e.takeEvents()...)
	}
}

func (e *Engine) emit(event Event) { e.events = append(e.events, event) }

func (e *Engine) takeEvents() []Event {
	events := e.events
	e.events = nil
	return events
}

// Process applies a message that arrived at the wall time now.
func (e *Engine) Process(m *model.Message, now time.Time) []Event {
	if m.Summary != nil {
		m.Source.ResolveRank() // A node with relay envelope 1 sends unresolved ranks.
	}
	name := m.Source.Job
	if len(m.Problems) > 0 {
		e.emit(ProblemsFound{name, m.Problems})
	}
	if err := validateMessage(m); err != nil {
		e.rejectMessage(m, err)
		return e.takeEvents()
	}
	j := e.jobs[name]
	if j == nil && needsJobState(m) {
		if len(e.jobs) >= MaxJobs && !e.evictEndedJobs() {
			e.rejectMessage(m, fmt.Errorf("more than %d jobs at a time", MaxJobs))
			return e.takeEvents()
		}
		j = newJob(e, name)
		j.restoreEvictedAttempts()
		e.jobs[name] = j
	}
	if j != nil {
		j.process(m, now)
		e.timers.schedule(j, e.clock)
	}
	return e.takeEvents()
}

func (e *Engine) rejectMessage(m *model.Message, err error) {
	e.emit(ProblemsFound{m.Source.Job, []profile.InputError{{Path: m.Source.Unit, Message: err.Error() + "; skipped"}}})
}

// needsJobState reports whether m holds anything that must be retained. Files are read in any order, so
// this includes log events that arrive before the job is known to be a training job; see job.HasOutput.
func needsJobState(m *model.Message) bool {
	if m.Summary != nil || m.Dump != nil || len(m.Logged)+len(m.LogEvents) > 0 || m.State.IsExcluded() {
		return true
	}
	return m.Source.Feed.Info().Payload != profile.LogEntries && m.Source.Rank >= 0 && len(m.Problems) == 0
}

// validateMessage checks the fields that a hub receives from the network.
func validateMessage(m *model.Message) error {
	if o := &m.Source.Origin; max(o.Rank, o.World, o.Device) > profile.MaxRanks {
		return fmt.Errorf("a rank or world size above %d", profile.MaxRanks)
	}
	if m.Summary != nil {
		return m.Summary.Validate()
	}
	return nil
}

// evictEndedJobs evicts all jobs that have ended, and reports whether there were any.
func (e *Engine) evictEndedJobs() bool {
	var ended []*job
	for _, j := range e.jobs {
		if j.Lifecycle.Phase == phaseEnded {
			ended = append(ended, j)
		}
	}
	for _, j := range sortJobs(ended) {
		e.evictJob(j)
	}
	return len(ended) > 0
}

func (e *Engine) evictJob(j *job) {
	delete(e.jobs, j.Name)
	delete(e.changedJobs, j.Name)
	e.timers.cancel(j)
	e.dirtyKeys[j.key] = true
	j.releaseHeldAlerts()
	j.saveEvictedAttempts()
	if j.isReported() {
		e.emit(JobEvicted{j.Name})
	}
}

// Tick advances the clock to now. No time is counted against a job while isLagging reports that its
// output cannot be read or has not all been read. The cost is proportional to the number of jobs
// whose timer has expired.
func (e *Engine) Tick(now time.Time, isLagging func(job string) bool) []Event {
	if !e.lastTick.IsZero() {
		interval := max(now.Sub(e.lastTick), 0)
		e.clock += min(interval, maxTickInterval)
		if interval > maxTickInterval {
			for _, j := range e.jobs {
				j.beginCatchUp()
			}
		}
	}
	e.lastTick = now
	due := e.timers.popExpired(e.clock)
	for _, j := range due {
		j.tick(isLagging(j.Name))
	}
	e.detectOutage(now)
	for _, j := range due {
		if j.isEvictable() {
			e.evictJob(j)
			continue
		}
		j.reportSilence()
		e.timers.schedule(j, e.clock+j.getTickInterval())
	}
	return e.takeEvents()
}

// OverdueJobs returns, in order, the names of the inactive jobs, whose state the scheduler can clarify.
func (e *Engine) OverdueJobs() []string { return slices.Sorted(maps.Keys(e.inactiveJobs)) }

// SetSchedulerState applies the scheduler's statement of whether an inactive job still runs.
func (e *Engine) SetSchedulerState(name string, isRunning bool) []Event {
	j := e.inactiveJobs[name]
	if j == nil {
		return nil
	}
	j.Lifecycle.IsScheduled = isRunning
	if !isRunning {
		j.end("the scheduler no longer runs the job", model.OutcomeUnknown)
	}
	j.markChanged()
	e.timers.schedule(j, e.clock)
	return e.takeEvents()
}

// Finish closes all pending frames at the end of the input. Alerts keep their state, unless the input
// states that their job has ended.
func (e *Engine) Finish() []Event {
	for _, j := range sortJobs(slices.Collect(maps.Values(e.jobs))) {
		for _, feed := range j.feeds {
			j.Joiners[feed].Flush(j.processFrame)
		}
		j.finishInput()
	}
	return e.takeEvents()
}

// sortJobs sorts jobs by name, in place, so that the order of events is deterministic.
func sortJobs(jobs []*job) []*job {
	slices.SortFunc(jobs, func(a, b *job) int { return strings.Compare(a.Name, b.Name) })
	return jobs
}
