package detect

import (
	"monitord/internal/alert"
	"monitord/internal/profile"
)

// JobState is the state that all of a job's detectors share.
type JobState struct {
	Tracker alert.Tracker `cbor:"Ledger"`
	// Owners maps the key of a firing alert to the feed that may update and resolve it.
	// A key without an entry belongs to the training log.
	Owners map[string]profile.Feed `cbor:"Owners"`
	// Last is the newest step, at the event time of the job's newest output of any kind.
	Last alert.Position `cbor:"Last"`
	// LastStepEnd is the event time at which that step ended.
	LastStepEnd int64 `cbor:"Stepped"`
	// IsProfiled is set while a profile feed delivers the steps that the log reports, possibly later.
	IsProfiled bool `cbor:"-"`
	// RestartTime is the event time at which the attempt began, or zero for the first attempt.
	RestartTime int64 `cbor:"Began"`
	// WindowSteps holds the recent steps of short profiler windows, in the order of their arrival.
	WindowSteps []WindowStep `cbor:"WindowSteps,omitempty"`
}

// NewJobState returns the state of a job with no steps and no alerts.
func NewJobState(name string) JobState {
	return JobState{
		Tracker: alert.Tracker{Job: name},
		Owners:  make(map[string]profile.Feed),
		Last:    alert.Position{Step: profile.Unknown},
	}
}

// Owner returns the feed that owns the firing alert under key.
func (j *JobState) Owner(key string) profile.Feed {
	if feed, ok := j.Owners[key]; ok {
		return feed
	}
	return profile.TrainingLog
}

// Firing returns the firing alert under key, or nil. Callers must not modify it.
func (c *Context) Firing(key string) *alert.Alert { return c.Job.Tracker.Firing[key] }

// Raise starts or updates the incident under key; see alert.Tracker.Raise. Feeds
// that find the same key share one alert, which only its owner updates. A feed
// that knows the bound takes ownership from one that does not.
func (c *Context) Raise(key string, finding alert.Alert, onset alert.Position) {
	if c.acquire(key, finding.Bound) {
		c.Job.Tracker.Raise(key, finding, onset, c.Now)
	}
}

// Amend is Raise for evidence that completes an alert; see alert.Tracker.Amend.
func (c *Context) Amend(key string, finding alert.Alert, onset alert.Position) {
	if c.acquire(key, finding.Bound) {
		c.Job.Tracker.Amend(key, finding, onset, c.Now)
	}
}

// acquire makes c.Feed the owner of key, if it may be, and reports whether it is.
func (c *Context) acquire(key string, bound alert.Bound) bool {
	if current := c.Firing(key); current != nil && c.Job.Owner(key) != c.Feed {
		addsBound := current.Bound == alert.UnknownBound && bound != alert.UnknownBound
		if !addsBound {
			return false
		}
	}
	c.Job.Owners[key] = c.Feed
	return true
}

// Resolve ends the incident under key, if it is firing and c.Feed owns it.
func (c *Context) Resolve(key, reason string) {
	if c.Firing(key) != nil && c.Job.Owner(key) == c.Feed {
		delete(c.Job.Owners, key)
		c.Job.Tracker.Resolve(key, reason, c.Now)
	}
}
