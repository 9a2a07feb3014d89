package engine

import (
	"slices"
	"strings"
	"time"

	"monitord/detect/coverage"
	"monitord/internal/alert"
	"monitord/internal/profile"
)

const (
	// minOutageJobs jobs that become inactive within outageWindow of each other are one alert.
	minOutageJobs = 3
	outageWindow  = time.Minute

	outageAlertKey = string(alert.Blind)
)

// outageDetector raises one alert for many jobs that become inactive together, which
// indicates a fault in the path of their data rather than in the jobs.
type outageDetector struct {
	Tracker alert.Tracker `cbor:"Ledger"`
	// isStale is set when a job has become inactive or active since the last evaluation.
	isStale bool
	// isChanged is set until ChangedJobs has returned the alert.
	isChanged bool
}

// isSilenceUnexplained reports whether the job has stopped writing with no evidence of a hang or an end.
func (j *job) isSilenceUnexplained() bool {
	l := &j.Lifecycle
	if l.Phase > phaseInactive || l.IdleTime <= j.getInactivityTimeout()/2 || !j.writesContinuously() || j.isHung() || j.isHistoric() {
		return false
	}
	if len(j.Detectors.Hang.Positions) == 0 || j.isUnreachable() {
		return true
	}
	hasIdleRanks, isBetweenSteps := j.Detectors.Hang.HasIdleRanks(j.newUnobservedFilter())
	return !hasIdleRanks || isBetweenSteps
}

// listOutageJobs returns the jobs that stopped writing at about the same time as the latest inactive one.
func (e *Engine) listOutageJobs() (affected []*job, idleTime time.Duration) {
	var latest *job
	for _, j := range e.inactiveJobs {
		if !j.isHung() && !j.isHistoric() && (latest == nil || j.Lifecycle.IdleTime < latest.Lifecycle.IdleTime) {
			latest = j
		}
	}
	if latest == nil {
		return nil, 0
	}
	idleTime = latest.Lifecycle.IdleTime
	for _, j := range e.jobs {
		if l := &j.Lifecycle; (l.InOutage || (l.IdleTime-idleTime).Abs() <= outageWindow) && j.isSilenceUnexplained() {
			affected = append(affected, j)
		}
	}
	if len(affected) < minOutageJobs {
		return nil, 0
	}
	return affected, idleTime
}

func (e *Engine) detectOutage(now time.Time) {
	o := &e.outage
	if !o.isStale {
		return
	}
	o.isStale = false
	affected, idleTime := e.listOutageJobs()
	isAffected := make(map[*job]bool, len(affected))
	for _, j := range affected {
		isAffected[j] = true
	}
	for _, j := range e.jobs {
		if j.Lifecycle.InOutage != isAffected[j] {
			j.Lifecycle.InOutage = isAffected[j]
			e.dirtyKeys[j.key] = true
		}
	}
	// The jobs' clocks can differ, so the alert is dated by the wall clock, which also makes its id unique.
	position := alert.Position{Step: profile.Unknown, Time: now.UnixNano()}
	if len(affected) == 0 {
		o.Tracker.Resolve(outageAlertKey, "the jobs report again, or have ended", position)
	} else {
		onset := alert.Position{Step: profile.Unknown, Time: now.Add(-idleTime).UnixNano()}
		o.Tracker.Attempt = alert.Attempt{StartTime: onset.Time}
		example := slices.MinFunc(affected, func(a, b *job) int { return strings.Compare(a.Name, b.Name) })
		o.Tracker.Raise(outageAlertKey, coverage.NewOutageFinding(len(affected), example.Name), onset, position)
		o.isChanged = true
	}
	for _, change := range o.Tracker.TakeChanges() {
		e.dirtyKeys[outageKey], o.isChanged = true, true
		e.emit(AlertChanged{Alert: change})
	}
}
