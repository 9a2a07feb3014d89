// Package goodput divides a job's wall time, across all its attempts, into
// productive time and categories of lost time that do not overlap. It does no
// I/O and reads no clock. docs/report.md defines the categories.
//
// Timestamps of different sources are not comparable, so each source has its own
// timeline, and the report comes from one of them.
package goodput

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

// maxIncidents limits the incidents per job. The one with the smallest cost is dropped.
const maxIncidents = 256

// Source describes a series of steps and events that share a clock and a step counter.
type Source struct {
	Name string `cbor:"Name"`
	// Priority selects among sources that cover about the same time. The highest is used.
	Priority  int       `cbor:"Priority"`
	Numbering Numbering `cbor:"Numbering"`
}

// Numbering describes how a source's step numbers relate across attempts.
type Numbering uint8

// The numberings. The values are persisted.
const (
	// Global step numbers count from the start of training.
	Global Numbering = iota
	// PerAttemptWithCheckpoints numbers may restart with each attempt. The source reports
	// checkpoints, and an attempt is assumed to resume from the latest one.
	PerAttemptWithCheckpoints
	// PerAttempt numbers may restart with each attempt, from an unknown checkpoint.
	PerAttempt
)

// Step is the completion of a training step. A source may omit steps.
type Step struct {
	Attempt int
	Number  int64
	// Start and End are in epoch nanoseconds. Start is zero if unknown.
	Start, End int64
	// Checkpoint and Evaluation are the measured time that the step spent on them, or zero.
	Checkpoint, Evaluation time.Duration
	// RankExcess is the largest self time of a rank beyond its peers', and HostDelay the time
	// in the data loader and the garbage collector. They explain a step that is an outlier.
	RankExcess, HostDelay time.Duration
}

// EventKind is the type of an Event.
type EventKind uint8

// The event kinds. The values are persisted.
const (
	ProcessStarted EventKind = iota
	// ProcessEnded is an exit or a cancellation without a failure.
	ProcessEnded
	ProcessFailed
	// TimedOut is a collective's timeout, which ends a hang.
	TimedOut
	CheckpointStarted
	CheckpointFinished
)

// Event is a timestamped change of the job's state. Events may be repeated by each
// rank, and may arrive before or after the steps around them.
type Event struct {
	Kind EventKind `cbor:"Kind"`
	// Time is in epoch nanoseconds.
	Time int64 `cbor:"Time"`
	// Duration is the stated duration of a CheckpointFinished, or zero.
	Duration time.Duration `cbor:"Duration,omitempty"`
}

// Incident is a sustained slowdown that a detector measured.
type Incident struct {
	// Category is SlowRank, Stall or Unknown.
	Category Category `cbor:"Category"`
	// Since is the time of FirstStep in epoch nanoseconds.
	Since int64 `cbor:"Since"`
	// FirstStep and LastStep are inclusive.
	FirstStep int64 `cbor:"FirstStep"`
	LastStep  int64 `cbor:"LastStep"`
	// LostFraction is the share of those steps' time that was lost.
	LostFraction float64 `cbor:"LostFraction"`
}

func (i Incident) cost() float64 { return float64(i.LastStep-i.FirstStep+1) * i.LostFraction }

// Tracker accumulates one job's time in bounded memory. The zero value is empty, and
// the exported fields are the stored state. It is not safe for concurrent use.
type Tracker struct {
	Timelines map[string]*timeline `cbor:"Timelines"`
	Incidents map[string]Incident  `cbor:"Incidents,omitempty"`
}

func (t *Tracker) getOrCreateTimeline(source Source) *timeline {
	line := t.Timelines[source.Name]
	if line == nil {
		if t.Timelines == nil {
			t.Timelines = make(map[string]*timeline)
		}
		line = &timeline{Source: source}
		t.Timelines[source.Name] = line
	}
	return line
}

// AddStep records a step. A step without a timestamp is ignored.
func (t *Tracker) AddStep(source Source, step Step) {
	if step.End <= 0 {
		return
	}
	line := t.getOrCreateTimeline(source)
	line.addStep(step)
	if len(line.Runs) > maxRuns {
		line.foldOldestRun(t.Incidents)
	}
}

// AddEvent records an event. An event without a timestamp is ignored.
func (t *Tracker) AddEvent(source Source, event Event) {
	if event.Time > 0 {
		t.getOrCreateTimeline(source).addEvent(event)
	}
}

// SetIncident adds or updates the incident with the given id, and reports whether it changed.
func (t *Tracker) SetIncident(id string, incident Incident) bool {
	isValid := incident.LostFraction > 0 && incident.LostFraction <= 1 && incident.LastStep >= incident.FirstStep
	if !isValid || t.Incidents[id] == incident {
		return false
	}
	if t.Incidents == nil {
		t.Incidents = make(map[string]Incident)
	}
	t.Incidents[id] = incident
	if len(t.Incidents) > maxIncidents {
		delete(t.Incidents, slices.MinFunc(slices.Collect(maps.Keys(t.Incidents)), func(a, b string) int {
			return cmp.Or(cmp.Compare(t.Incidents[a].cost(), t.Incidents[b].cost()), cmp.Compare(a, b))
		}))
	}
	return true
}

// MarkHang records that the latest attempt hangs after its last step. idle is how long
// it has been silent so far, or zero if unknown. The hang lasts until the next step or
// the end of the attempt.
func (t *Tracker) MarkHang(idle time.Duration) {
	for _, line := range t.Timelines {
		if len(line.Runs) > 0 {
			latest := line.Runs[len(line.Runs)-1]
			latest.IsHung = true
			latest.HangTime = max(latest.HangTime, idle)
		}
	}
}

// Report returns the job's goodput, or nil if no source has steps with timestamps.
// worldSize is zero if unknown.
func (t *Tracker) Report(worldSize int) *Report {
	line := t.selectTimeline()
	if line == nil {
		return nil
	}
	return newReport(line.Source.Name, line.account(t.Incidents), worldSize)
}

// minCoverage is the share of the longest timeline's duration that another must cover
// to be selected for its priority.
const minCoverage = 0.8

func (t *Tracker) selectTimeline() *timeline {
	var longest time.Duration
	for _, line := range t.Timelines {
		longest = max(longest, line.stepSpan())
	}
	var selected *timeline
	for _, name := range slices.Sorted(maps.Keys(t.Timelines)) {
		line := t.Timelines[name]
		if len(line.Runs) == 0 || float64(line.stepSpan()) < minCoverage*float64(longest) {
			continue
		}
		if selected == nil || line.Source.Priority > selected.Source.Priority {
			selected = line
		}
	}
	return selected
}
