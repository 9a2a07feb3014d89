package alert

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"
)

// maxResolved is the number of resolved alerts that a Tracker keeps.
const maxResolved = 200

// Position is a step of a job and an event time.
type Position struct {
	Step int64 `cbor:"Step"` // negative when unknown
	Time int64 `cbor:"Time"` // epoch nanoseconds
}

// Attempt identifies one run of a job. StartTime keeps alert ids distinct after
// the job has been evicted and Number restarts at zero.
type Attempt struct {
	Number    int   `cbor:"Number"`
	StartTime int64 `cbor:"Began"` // epoch nanoseconds, or zero
}

// Tracker deduplicates findings into one alert per incident. A detector
// identifies an incident by a key of its choice, and raises it while it lasts.
type Tracker struct {
	Job     string  `cbor:"Job"`
	Attempt Attempt `cbor:"Attempt"`
	// Historic is copied to the alerts that are raised while it is set.
	Historic bool              `cbor:"Historic"`
	Firing   map[string]*Alert `cbor:"Firing"`
	Resolved []Alert           `cbor:"Resolved"`

	changes []Alert
}

// Raise starts the incident under key, or updates it. The finding's id, state,
// job, steps and times are ignored, and onset is used only by the first call.
// Severity never decreases, so that an alert does not flap.
//
// An update is recorded as a change if it raises the severity, changes the ranks or
// hosts, or clears Historic. Any other update is visible only through Alerts.
func (t *Tracker) Raise(key string, finding Alert, onset, now Position) {
	t.upsert(key, finding, onset, now, false)
}

// Amend is Raise for later evidence that completes an alert, such as its cause: it
// always records a change. The alert keeps its id, and pages again only if its
// severity, ranks or hosts have changed.
func (t *Tracker) Amend(key string, finding Alert, onset, now Position) {
	t.upsert(key, finding, onset, now, true)
}

func (t *Tracker) upsert(key string, finding Alert, onset, now Position, isAmended bool) {
	if finding.Ranks == nil {
		finding.Ranks = []int{}
	}
	if finding.Hosts == nil {
		finding.Hosts = []string{}
	}
	maps.DeleteFunc(finding.Evidence.Numbers, func(_ string, value float64) bool {
		return math.IsNaN(value) || math.IsInf(value, 0)
	})
	finding.Job = t.Job
	finding.State = Firing
	finding.LastStep, finding.Time = now.Step, toTime(now.Time)
	finding.Historic = t.Historic

	changed := true
	if previous := t.Firing[key]; previous == nil {
		finding.ID = t.newID(&finding, onset)
		finding.FirstStep, finding.Since = onset.Step, toTime(onset.Time)
		finding.DetectedStep = now.Step
	} else {
		finding.inherit(previous)
		changed = isAmended || finding.Severity != previous.Severity || finding.Historic != previous.Historic ||
			!slices.Equal(finding.Ranks, previous.Ranks) || !slices.Equal(finding.Hosts, previous.Hosts)
		if !changed {
			finding.Time = previous.Time
		}
	}
	if t.Firing == nil {
		t.Firing = make(map[string]*Alert)
	}
	t.Firing[key] = &finding
	if changed {
		t.changes = append(t.changes, finding)
	}
}

// inherit copies the fields that an update must not change.
func (a *Alert) inherit(previous *Alert) {
	a.ID, a.Subject = previous.ID, previous.Subject
	a.FirstStep, a.DetectedStep, a.Since = previous.FirstStep, previous.DetectedStep, previous.Since
	if previous.Severity.AtLeast(a.Severity) {
		a.Severity = previous.Severity
	}
	a.Historic = a.Historic && previous.Historic
}

// newID returns an unused id. An incident that recurs with the same onset, as a
// hang can within one step, gets a different one.
func (t *Tracker) newID(a *Alert, onset Position) string {
	for repeat := 0; ; repeat++ {
		sum := sha256.Sum256(fmt.Appendf(nil, "%q %d %s %q %d %d", t.Job, t.Attempt, a.Kind, a.Subject, onset.Step, repeat))
		id := hex.EncodeToString(sum[:8])
		used := slices.ContainsFunc(t.Resolved, func(other Alert) bool { return other.ID == id })
		for _, other := range t.Firing {
			used = used || other.ID == id
		}
		if !used {
			return id
		}
	}
}

// Resolve ends the incident under key, if there is one.
func (t *Tracker) Resolve(key, reason string, now Position) {
	current := t.Firing[key]
	if current == nil {
		return
	}
	delete(t.Firing, key)
	current.State, current.Reason = Resolved, reason
	// InfluxDB identifies a point by its time, so this must differ from the firing alert's.
	current.Time = toTime(max(now.Time, current.Time.UnixNano()+1))
	t.Resolved = append(t.Resolved[max(0, len(t.Resolved)+1-maxResolved):], *current)
	t.changes = append(t.changes, *current)
}

// Retract lowers a resolved alert to Info, after later evidence has shown that it was no incident of its own.
func (t *Tracker) Retract(id, reason string) {
	if index := slices.IndexFunc(t.Resolved, func(a Alert) bool { return a.ID == id }); index >= 0 {
		a := &t.Resolved[index]
		a.Severity, a.Reason, a.Time = Info, reason, a.Time.Add(1)
		t.changes = append(t.changes, *a)
	}
}

func toTime(nanos int64) time.Time { return time.Unix(0, nanos).UTC() }

// TakeChanges returns the alerts that have changed since the previous call.
func (t *Tracker) TakeChanges() []Alert {
	changes := t.changes
	t.changes = nil
	return changes
}

// Alerts returns the firing and the recently resolved alerts, the most severe first.
func (t *Tracker) Alerts() []Alert {
	alerts := slices.Clone(t.Resolved)
	for _, a := range t.Firing {
		alerts = append(alerts, *a)
	}
	order := []Severity{Critical, Warning, Info}
	slices.SortFunc(alerts, func(a, b Alert) int {
		return cmp.Or(slices.Index(order, a.Severity)-slices.Index(order, b.Severity),
			cmp.Compare(a.State, b.State), a.Since.Compare(b.Since), cmp.Compare(a.ID, b.ID))
	})
	return alerts
}
