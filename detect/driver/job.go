// Package driver registers the detectors and runs them for one job.
package driver

import (
	"maps"
	"slices"

	"monitord/detect"
	"monitord/detect/crash"
	"monitord/detect/hang"
	"monitord/detect/steptime"
	"monitord/internal/alert"
	"monitord/internal/profile"
)

// Job evaluates one job. Each feed is evaluated separately, and their alerts merge
// by key. Its exported fields are its stored state.
type Job struct {
	detect.JobState
	Feeds map[profile.Feed]*feedState `cbor:"Feeds"`
	Log   logState                    `cbor:"Log"`
	Hang  hang.Detector               `cbor:"Quiet"`
	Crash crash.Detector              `cbor:"Crash,omitzero"`

	// These are reused for each logged step, which saves their allocations.
	logDetectors []detect.Detector
	logContext   detect.Context
	logStep      profile.LogStep
}

// NewJob returns a Job with no steps and no alerts.
func NewJob(name string) *Job {
	return &Job{JobState: detect.NewJobState(name), Feeds: make(map[profile.Feed]*feedState)}
}

// NewContext returns the context in which a feed's detectors evaluate at now, and
// makes that feed's attempt the one that new alert ids hash.
func (j *Job) NewContext(s *detect.Settings, feed profile.Feed, now alert.Position) *detect.Context {
	c := new(detect.Context)
	j.initContext(c, s, feed, now)
	return c
}

func (j *Job) initContext(c *detect.Context, s *detect.Settings, feed profile.Feed, now alert.Position) {
	j.Tracker.Attempt = j.Log.Attempt
	for name, state := range j.Feeds {
		if name == feed || feed == hang.Owner && state.First.Time > j.Tracker.Attempt.StartTime {
			j.Tracker.Attempt = alert.Attempt{Number: state.Attempt, StartTime: state.First.Time}
		}
	}
	*c = detect.Context{Settings: s, Job: &j.JobState, Feed: feed, Now: now}
	if state := j.Feeds[feed]; state != nil {
		c.Detectors = state.listDetectors()
		c.Run, c.Baseline, c.Pauses = &state.Run, &state.StepTime, &state.Detector
	} else if feed == profile.TrainingLog {
		if j.logDetectors == nil {
			j.logDetectors = j.Log.listDetectors()
		}
		c.Detectors = j.logDetectors
	}
}

// NewHangContext returns the context for the alerts that result from inactivity.
func (j *Job) NewHangContext(s *detect.Settings) *detect.Context {
	return j.NewContext(s, hang.Owner, j.Last)
}

// recordStep advances Last, which only dates the alerts that concern the whole job.
func (j *Job) recordStep(end alert.Position) {
	if end.Time >= j.LastStepEnd {
		j.Last = alert.Position{Step: end.Step, Time: max(end.Time, j.Last.Time)}
		j.LastStepEnd = end.Time
	}
}

// RestartReason is the reason with which a restart resolves alerts.
const RestartReason = "the job was restarted"

// restart resolves a feed's alerts about the attempt that has ended.
func (j *Job) restart(s *detect.Settings, feed profile.Feed, now alert.Position) {
	if state := j.Feeds[feed]; state != nil {
		finishDetectors(j.NewContext(s, feed, state.Last))
	}
	j.resolveFeed(feed, RestartReason, now)
	j.RestartTime = now.Time
}

// EndFeed resolves a feed's alerts, after all its writers have stopped cleanly.
func (j *Job) EndFeed(s *detect.Settings, feed profile.Feed, reason string) {
	if state := j.Feeds[feed]; state != nil {
		finishDetectors(j.NewContext(s, feed, state.Last))
		j.resolveFeed(feed, reason, state.Last)
		// If profiling starts again, a rank that is still slow must be reported again.
		delete(j.Feeds, feed)
	}
}

func (j *Job) resolveFeed(feed profile.Feed, reason string, now alert.Position) {
	for _, key := range slices.Sorted(maps.Keys(j.Tracker.Firing)) {
		if j.Owner(key) == feed && !crash.OwnsKey(key) {
			delete(j.Owners, key)
			j.Tracker.Resolve(key, reason, now)
		}
	}
}

func finishDetectors(c *detect.Context) {
	for _, d := range c.Detectors {
		if finisher, ok := d.(detect.Finisher); ok {
			finisher.Finish(c)
		}
	}
}

// Finish raises the findings that are known only at the end of the input. Firing alerts stay firing.
func (j *Job) Finish(s *detect.Settings) {
	for _, feed := range slices.Sorted(maps.Keys(j.Feeds)) {
		finishDetectors(j.NewContext(s, feed, j.Feeds[feed].Last))
	}
	finishDetectors(j.NewContext(s, profile.TrainingLog, j.Last))
}

// End resolves all alerts but those of crashes with reason, and resets the detectors.
func (j *Job) End(s *detect.Settings, reason string) {
	j.Finish(s)
	for _, key := range slices.Sorted(maps.Keys(j.Tracker.Firing)) {
		if !crash.OwnsKey(key) {
			j.Tracker.Resolve(key, reason, j.Last)
		}
	}
	clear(j.Owners)
	clear(j.Feeds)
	j.Log.StepTime = steptime.LogDetector{}
	j.Hang = hang.Detector{}
}

// TakeChanges returns the alerts that have changed since the previous call.
func (j *Job) TakeChanges() []alert.Alert { return j.Tracker.TakeChanges() }

// Alerts returns the firing and the recently resolved alerts.
func (j *Job) Alerts() []alert.Alert { return j.Tracker.Alerts() }
