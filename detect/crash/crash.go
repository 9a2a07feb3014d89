// Package crash determines how each attempt of a job ended, and reports the first failure of one that failed.
//
// Logs are read in any order and each node reports its own first failure, so the
// detector collects the evidence of an attempt and evaluates all of it after each change.
package crash

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"monitord/internal/alert"
	"monitord/internal/model"
	"monitord/internal/profile"
)

const (
	// settleTime is the wait for other nodes' reports after a failure. It is
	// secondarySettleTime while all reports are consequences of an unseen failure.
	settleTime          = 1500 * time.Millisecond
	secondarySettleTime = 15 * time.Second
	// An uncaught exception with no exit status counts once no step has followed for
	// confirmationIntervals logging intervals, and at least minConfirmationTime.
	// Before the first step, the wait is startupConfirmationTime.
	confirmationIntervals   = 3
	minConfirmationTime     = 4 * time.Second
	startupConfirmationTime = time.Minute
	// reorderWindow is how much later than a report an earlier step of another stream may arrive.
	reorderWindow = 2 * time.Second

	// An alert fires for at least minFiringTime, which outlasts a receiver's grouping
	// delay. It resolves when a later attempt makes progress, or after maxFiringTime.
	minFiringTime = 5 * time.Minute
	maxFiringTime = 24 * time.Hour

	// A crash is critical after criticalRunTime, or as the criticalFailureCount-th in a row without progress.
	criticalRunTime      = time.Hour
	criticalFailureCount = 3

	// MaxAttempts bounds the attempts whose evidence is kept.
	MaxAttempts = 16
	keyPrefix   = "crash "
	downtimeKey = "downtime_s"
)

// Detector evaluates one job. The zero value is ready to use, and the exported fields are its stored state.
type Detector struct {
	// Attempts is in ascending order of Index.
	Attempts []*attempt `cbor:"Attempts,omitempty"`
	// RankOffsets holds the global rank of local rank 0 for each node that has stated it, or profile.Unknown if it varies.
	RankOffsets map[string]int `cbor:"RankOffsets,omitempty"`
}

// Event is a log event, with the engine's metadata.
type Event struct {
	*profile.LogEvent
	Source *model.Source
	// Attempt is the index of the job's attempt. It may be an earlier one than the current.
	Attempt int
	// IsTrusted is set for the output of the job's own processes. Other events can only explain a failure.
	IsTrusted  bool
	IsHistoric bool
	// Arrival is used when the event has no time.
	Arrival time.Time
}

// Step is a completed step of any feed.
type Step struct {
	Attempt int
	// Unit is the stream that reported it, or empty for a frame.
	Unit   string
	Number int64
	// Time is in epoch nanoseconds, or zero. Duration is the mean step time, or zero.
	Time     int64
	Duration time.Duration
}

// OwnsKey reports whether the detector raised the alert under a tracker's key. Only
// the detector resolves those: they outlast the end of their attempt.
func OwnsKey(key string) bool { return strings.HasPrefix(key, keyPrefix) }

func (d *Detector) findAttempt(index int) (position int, found bool) {
	return slices.BinarySearchFunc(d.Attempts, index, func(a *attempt, index int) int { return cmp.Compare(a.Index, index) })
}

func (d *Detector) getOrAddAttempt(index int) *attempt {
	if count := len(d.Attempts); count > 0 && d.Attempts[count-1].Index == index {
		return d.Attempts[count-1]
	}
	position, found := d.findAttempt(index)
	if !found {
		d.Attempts = slices.Insert(d.Attempts, position, &attempt{Index: index})
	}
	return d.Attempts[position]
}

// ObserveEvent adds an event to the evidence of its attempt.
func (d *Detector) ObserveEvent(event Event) {
	a := d.getOrAddAttempt(event.Attempt)
	switch {
	case event.Kind == profile.ProcessFailed && event.Failure != nil:
		report := newReport(&event)
		d.recordRankOffset(&report)
		a.addReport(report)
	case event.Kind == profile.JobEnded && event.IsTrusted:
		a.addEnd(&event)
	case event.Kind == profile.ProcessStarted && event.IsTrusted && a.StartTime == 0:
		a.StartTime, a.StartUnit = event.Time, event.Source.Unit
	}
}

// ObserveStep records progress. Call it for the steps of every stream, also those that another stream has reported.
func (d *Detector) ObserveStep(step Step) { d.getOrAddAttempt(step.Attempt).addStep(&step) }

// Outcome returns how an attempt ended, or model.OutcomeUnknown if the evidence does not show an end.
func (d *Detector) Outcome(index int) model.Outcome {
	position, found := d.findAttempt(index)
	if !found {
		return model.OutcomeUnknown
	}
	return d.evaluate(d.Attempts[position]).outcome
}

// HasCrashed reports whether an attempt has a failure that is no timeout. Its timeouts are then consequences, and no hang.
func (d *Detector) HasCrashed(index int) bool {
	position, found := d.findAttempt(index)
	if !found {
		return false
	}
	v := d.evaluate(d.Attempts[position])
	return v.outcome == model.OutcomeFailed && v.priority > secondaryPriority
}

// IsActive reports whether the job must stay in memory and receive Tick: evidence is waiting, or an alert fires.
func (d *Detector) IsActive() bool {
	return slices.ContainsFunc(d.Attempts, func(a *attempt) bool { return a.IsModified || a.IsFiring })
}

// IsSettling reports whether evidence awaits its evaluation by Tick.
func (d *Detector) IsSettling() bool {
	return slices.ContainsFunc(d.Attempts, func(a *attempt) bool { return a.IsModified })
}

// MarkCurrent clears the historic flag of an attempt, and reports whether key is that of one of its alerts.
func (d *Detector) MarkCurrent(index int, key string) bool {
	position, found := d.findAttempt(index)
	if !found || key != d.Attempts[position].formatKey() && key != d.Attempts[position].formatLossKey() {
		return false
	}
	d.Attempts[position].IsHistoric = false
	return true
}

// Tick advances the clock by elapsed, and raises or resolves alerts. It reports whether the stored state changed.
func (d *Detector) Tick(tracker *alert.Tracker, elapsed time.Duration) (changed bool) {
	for position, a := range d.Attempts {
		if a.IsFiring {
			a.FiringTime += elapsed
			changed = d.recordDowntime(tracker, position) || changed
			changed = d.resolveIfOver(tracker, position) || changed
		}
		a.advanceClock(elapsed)
		if !a.IsModified {
			continue
		}
		wait := settleTime
		if v := d.evaluate(a); v.outcome == model.OutcomeFailed && v.priority == secondaryPriority {
			wait = secondarySettleTime
		}
		if !a.awaitsConfirmation() && (a.HasAlert || a.FailureAge >= wait || d.evaluate(a).outcome != model.OutcomeFailed) {
			d.publish(tracker, position)
			changed = true
		}
	}
	d.evictAttempts(tracker)
	return changed
}

// Finish evaluates the evidence at the end of the input, without waiting.
func (d *Detector) Finish(tracker *alert.Tracker) {
	for _, a := range d.Attempts {
		a.confirm()
	}
	for position, a := range d.Attempts {
		if a.IsModified {
			d.publish(tracker, position)
		}
	}
}

func (d *Detector) evictAttempts(tracker *alert.Tracker) {
	for len(d.Attempts) > MaxAttempts && !d.Attempts[0].IsModified {
		d.Attempts[0].resolve(tracker, "the job was restarted")
		d.Attempts = slices.Delete(d.Attempts, 0, 1)
	}
}

// hasResumed reports whether an attempt after position has made progress.
func (d *Detector) hasResumed(position int) bool {
	return slices.ContainsFunc(d.Attempts[position+1:], func(later *attempt) bool { return later.StepCount > 0 })
}

// recordDowntime adds the time from a current crash to the job's next step to its alert, once that is known.
func (d *Detector) recordDowntime(tracker *alert.Tracker, position int) (changed bool) {
	a := d.Attempts[position]
	if a.Downtime > 0 || a.IsHistoric || !d.hasResumed(position) {
		return false
	}
	a.Downtime = a.FailureAge
	if firing := tracker.Firing[a.formatKey()]; firing != nil {
		firing.Evidence.Numbers = maps.Clone(firing.Evidence.Numbers) // Published copies share the map.
		firing.Evidence.Numbers[downtimeKey] = alert.Round(a.Downtime.Seconds())
	}
	return true
}

func (d *Detector) resolveIfOver(tracker *alert.Tracker, position int) bool {
	a := d.Attempts[position]
	switch {
	case a.FiringTime >= minFiringTime && d.hasResumed(position):
		a.resolve(tracker, "the job was restarted")
	case a.FiringTime >= maxFiringTime, a.FiringTime >= minFiringTime && a.IsHistoric:
		a.resolve(tracker, "the alert has expired; the job was not restarted")
	default:
		return false
	}
	return true
}

// publish raises, updates or withdraws the alerts of one attempt.
func (d *Detector) publish(tracker *alert.Tracker, position int) {
	a := d.Attempts[position]
	a.IsModified = false
	v := d.evaluate(a)
	if !v.isCrash() {
		a.resolve(tracker, "later output shows that the job did not crash")
		return
	}
	if a.HasAlert && !a.IsFiring {
		return
	}
	if !a.HasAlert {
		a.Onset = alert.Position{Step: profile.Unknown, Time: v.time}
		if a.StepCount > 0 {
			a.Onset.Step = a.LastStep
		}
	}
	a.HasAlert, a.IsFiring = true, true
	finding := describeCrash(v, a, d.countConsecutiveFailures(position))
	// The tracker describes the current attempt, which may be a later one.
	currentAttempt, wasHistoric := tracker.Attempt, tracker.Historic
	tracker.Attempt, tracker.Historic = alert.Attempt{Number: a.Index, StartTime: a.Onset.Time}, a.IsHistoric
	raiseOrAmend(tracker, a.formatKey(), finding, a.Onset)
	if v.failure.Cause == profile.CauseNaN && !hasNaNAlert(tracker, a) {
		onset := alert.Position{Step: cmp.Or(v.failure.Step, a.Onset.Step+1), Time: a.Onset.Time}
		tracker.Raise(a.formatLossKey(), describeNaNAbort(onset.Step, finding), onset, onset)
	}
	tracker.Attempt, tracker.Historic = currentAttempt, wasHistoric
}

func raiseOrAmend(tracker *alert.Tracker, key string, finding alert.Alert, onset alert.Position) {
	previous := tracker.Firing[key]
	if previous != nil && previous.Summary != finding.Summary {
		tracker.Amend(key, finding, onset, alert.Position{Step: onset.Step, Time: previous.Time.UnixNano() + 1})
	} else if previous == nil {
		tracker.Raise(key, finding, onset, onset)
	}
}

// hasNaNAlert reports whether the loss detector has already reported the NaN that ended the attempt.
func hasNaNAlert(tracker *alert.Tracker, a *attempt) bool {
	return a.StepCount > 0 && slices.ContainsFunc(tracker.Alerts(), func(other alert.Alert) bool {
		return other.Kind == alert.Loss && other.Cause == string(profile.CauseNaN) && other.Evidence.Failure == nil &&
			other.FirstStep <= a.LastStep && other.LastStep >= a.LastStep
	})
}

// countConsecutiveFailures counts the failed attempts up to position, of which none but the first reached a new step.
func (d *Detector) countConsecutiveFailures(position int) int {
	count, highestStep := 0, int64(profile.Unknown)
	for _, a := range d.Attempts[:position+1] {
		if a.StepCount > 0 && a.LastStep > highestStep {
			count, highestStep = 0, a.LastStep
		}
		count++
		if d.evaluate(a).outcome != model.OutcomeFailed {
			count = 0
		}
	}
	return count
}

func (a *attempt) formatKey() string     { return fmt.Sprint(keyPrefix, a.Index) }
func (a *attempt) formatLossKey() string { return a.formatKey() + " nan" }

func (a *attempt) resolve(tracker *alert.Tracker, reason string) {
	if a.IsFiring {
		a.IsFiring = false
		now := alert.Position{Step: a.Onset.Step, Time: a.Onset.Time + int64(a.FiringTime)}
		tracker.Resolve(a.formatKey(), reason, now)
		tracker.Resolve(a.formatLossKey(), reason, now)
	}
}
