package points

import (
	"encoding/json"
	"slices"
	"strconv"
	"strings"

	"monitord/internal/alert"
)

const (
	// maxRecentAlertPoints is the number of alert points per job that are checked for timestamp
	// collisions.
	maxRecentAlertPoints = 256
	// maxFaultyHostPoints limits the points of the "culprit" measurement per alert change.
	maxFaultyHostPoints = 64
)

// pointIdentity is InfluxDB's primary key: a later point with the same series and time overwrites the
// earlier one.
type pointIdentity struct {
	_      struct{} `cbor:",toarray"`
	Series uint64
	Time   int64
}

// RecordAlert records a change of an alert.
func (r *Recorder) RecordAlert(a alert.Alert) {
	j, l := r.getOrCreateJob(a.Job), &r.alerts
	eventTime := a.Time
	if eventTime.IsZero() {
		eventTime = a.Since
	}
	var timestamp int64
	if !eventTime.IsZero() {
		timestamp = eventTime.UnixNano()
	}

	l.begin("alert")
	l.addTag("job", a.Job)
	l.addTag("kind", string(a.Kind))
	l.addTag("subject", a.Subject)
	reserved := j.reserveTimestamp(l.seriesHash(), timestamp)
	l.addString("state", string(a.State))
	l.addString("ranks", joinRanks(a.Ranks))
	l.addString("hosts", strings.Join(a.Hosts, ","))
	l.addAlertFields(&a)
	l.addInt64("first_step", a.FirstStep)
	l.addInt64("detected_step", a.DetectedStep)
	l.addInt64("last_step", a.LastStep)
	if evidence, err := json.Marshal(a.Evidence); err == nil {
		l.addString("evidence", string(evidence))
	}
	if a.Reason != "" {
		l.addString("reason", a.Reason)
	}
	l.addFlag("historic", a.Historic)
	l.end(reserved)

	r.writeHardware(j, &a, timestamp)

	// InfluxQL groups by tags only, so each faulty host gets a separate point.
	if a.State != alert.Firing || a.Severity == alert.Info || a.Kind == alert.Blind {
		return
	}
	for _, host := range a.Hosts[:min(len(a.Hosts), maxFaultyHostPoints)] {
		l.begin("culprit")
		l.addTag("host", host)
		l.addTag("job", a.Job)
		l.addTag("kind", string(a.Kind))
		reserved := j.reserveTimestamp(l.seriesHash(), timestamp)
		l.addString("id", a.ID)
		l.addString("job_name", a.Job)
		l.addString("severity", string(a.Severity))
		l.addFloat("lost_fraction", a.LostFraction)
		l.end(reserved)
	}
}

// addAlertFields writes the fields that the "alert" and "monitord" measurements share.
func (l *lineEncoder) addAlertFields(a *alert.Alert) {
	l.addString("id", a.ID)
	l.addString("severity", string(a.Severity))
	l.addString("bound", string(a.Bound))
	l.addString("cause", a.Cause)
	l.addString("summary", a.Summary)
	l.addString("next", a.Next)
	l.addFloat("lost_fraction", a.LostFraction)
	if !a.Since.IsZero() {
		l.addInt64("since_ms", a.Since.UnixMilli())
	}
}

// reserveTimestamp returns the first unused timestamp of the series that is not before at, so that changes
// with equal event times do not overwrite each other.
func (j *jobState) reserveTimestamp(series uint64, timestamp int64) int64 {
	candidate := pointIdentity{Series: series, Time: timestamp}
	for slices.Contains(j.RecentAlertPoints, candidate) {
		candidate.Time++
	}
	dropCount := max(0, len(j.RecentAlertPoints)+1-maxRecentAlertPoints)
	j.RecentAlertPoints = append(j.RecentAlertPoints[dropCount:], candidate)
	j.changed = true
	return candidate.Time
}

func joinRanks(ranks []int) string {
	numbers := make([]string, len(ranks))
	for i, rank := range ranks {
		numbers[i] = strconv.Itoa(rank)
	}
	return strings.Join(numbers, ",")
}
