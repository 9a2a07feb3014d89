package ingest

import (
	"maps"
	"sync"
	"time"

	"monitord/internal/model"
)

const (
	// maxClockSkew is the largest difference between two time zones, and so between two sources' clocks.
	maxClockSkew = 26 * time.Hour
	// minEventTime is 1990-01-01 in epoch nanoseconds. A smaller timestamp has another origin, such as the boot.
	minEventTime = 631152000 * int64(time.Second)

	// A copy also makes files grow. Growth is attributed to a running job once it has lasted for
	// minGrowthDuration at less than maxWriteRate bytes a second, with event time advancing less than
	// maxEventTimeRatio times as fast as the clock.
	minGrowthDuration = 2 * time.Second
	maxWriteRate      = 8 << 20
	maxEventTimeRatio = 1000
	// copyDuration is how long after a copied file others of its job are assumed to be copies.
	copyDuration = time.Minute
)

// growthMeter distinguishes the growth that a running job causes from that of a copy.
type growthMeter struct {
	startedAt      time.Time
	firstEventTime int64
	byteCount      int64
	// isProven is set once the growth was attributed to a running job.
	isProven bool
}

// addGrowth records byteCount new bytes whose newest timestamp is eventTime, or zero. It reports
// whether a running job wrote them. An eventTime within tolerance of now is sufficient evidence.
func (m *growthMeter) addGrowth(byteCount, eventTime int64, now time.Time, tolerance time.Duration) bool {
	m.byteCount += byteCount
	if m.firstEventTime == 0 {
		m.firstEventTime = eventTime
	}
	elapsed := now.Sub(m.startedAt)
	isGradual := elapsed >= minGrowthDuration && float64(m.byteCount) < maxWriteRate*elapsed.Seconds() &&
		time.Duration(eventTime-m.firstEventTime)/maxEventTimeRatio < elapsed
	m.isProven = m.isProven || isGradual || isNear(eventTime, now, tolerance)
	return m.isProven
}

func isNear(eventTime int64, now time.Time, tolerance time.Duration) bool {
	return eventTime != 0 && now.Sub(time.Unix(0, eventTime)).Abs() < tolerance
}

func validEventTime(timestamp int64) int64 {
	if timestamp < minEventTime {
		return 0
	}
	return timestamp
}

// newestEventTime returns the newest timestamp in messages, or zero.
func newestEventTime(messages []model.Message) (newest int64) {
	for i := range messages {
		m := &messages[i]
		if m.Summary != nil {
			newest = max(newest, m.Summary.End())
		}
		if m.Dump != nil {
			newest = max(newest, m.Dump.Time)
		}
		if m.Stall != nil {
			newest = max(newest, m.Stall.Time)
		}
		for j := range m.Logged {
			newest = max(newest, m.Logged[j].Time)
		}
		for j := range m.LogEvents {
			newest = max(newest, m.LogEvents[j].Time)
		}
	}
	return validEventTime(newest)
}

// freshnessEvidence holds the evidence of the age of one batch.
type freshnessEvidence struct {
	modTime time.Time
	// eventTime is the newest timestamp, or zero.
	eventTime int64
	// isGrowing is set when a running job wrote the batch under observation.
	isGrowing bool
	// isOutput is set when the file is training output. No other file is evidence about its job.
	isOutput bool
}

// jobActivity holds the evidence, from a job's output, that the job is running.
type jobActivity struct {
	// liveModTime is the newest modification time of output that was not historic.
	liveModTime time.Time
	// grewAt is when a running writer was last observed, and copiedAt when a copy of old output was.
	grewAt, copiedAt time.Time
	usedAt           time.Time
	// units measures the arrival of whole-file units.
	units growthMeter
}

// activityTable decides which output is historic. It is safe for concurrent use.
type activityTable struct {
	historicAfter time.Duration

	mu   sync.Mutex
	jobs map[string]*jobActivity
}

func newActivityTable(historicAfter time.Duration) *activityTable {
	return &activityTable{historicAfter: historicAfter, jobs: map[string]*jobActivity{}}
}

// getOrCreate returns the activity of job. That of a job beyond maxStreams is not retained.
func (t *activityTable) getOrCreate(job string, now time.Time) *jobActivity {
	activity := t.jobs[job]
	if activity == nil {
		activity = new(jobActivity)
		if len(t.jobs) < maxStreams {
			t.jobs[job] = activity
		}
	}
	activity.usedAt = now
	return activity
}

// classify reports whether a batch of job is historic, and records it as evidence about the job.
func (t *activityTable) classify(job string, evidence freshnessEvidence, now time.Time) (isHistoric bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !evidence.isOutput && t.jobs[job] == nil {
		return t.isHistoric(new(jobActivity), evidence, now)
	}
	activity := t.getOrCreate(job, now)
	isHistoric = t.isHistoric(activity, evidence, now)
	if !evidence.isOutput {
		return isHistoric
	}
	if evidence.isGrowing {
		activity.grewAt = now
	}
	if isHistoric && now.Sub(evidence.modTime) < copyDuration {
		activity.copiedAt = now
	}
	if !isHistoric && evidence.modTime.After(activity.liveModTime) {
		activity.liveModTime = evidence.modTime
	}
	return isHistoric
}

func (t *activityTable) isHistoric(activity *jobActivity, evidence freshnessEvidence, now time.Time) bool {
	// Modification times of one job are on one clock, so they are compared with each other.
	followsLiveOutput := now.Sub(activity.liveModTime) < maxClockSkew &&
		activity.liveModTime.Sub(evidence.modTime) < t.historicAfter
	switch {
	case evidence.isGrowing, isNear(evidence.eventTime, now, t.historicAfter):
		return false
	case followsLiveOutput && now.Sub(activity.grewAt) < t.historicAfter:
		return false
	case evidence.eventTime != 0 && now.Sub(time.Unix(0, evidence.eventTime)) > maxClockSkew:
		return true
	case evidence.eventTime == 0 && now.Sub(activity.copiedAt) < copyDuration:
		return true
	}
	return now.Sub(evidence.modTime) > t.historicAfter && !followsLiveOutput
}

// addUnit records a whole-file unit of job that was discovered at discoveredAt, and reports whether a
// running job wrote it. isNew is unset for a unit of the initial scan.
func (t *activityTable) addUnit(job string, size, eventTime int64, discoveredAt time.Time, isNew bool) (isGrowing bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	meter := &t.getOrCreate(job, discoveredAt).units
	if meter.startedAt.IsZero() || !isNew {
		*meter = growthMeter{startedAt: discoveredAt, firstEventTime: eventTime}
	}
	return isNew && meter.addGrowth(size, eventTime, discoveredAt, t.historicAfter)
}

// restore records that job had live output with modTime before a restart.
func (t *activityTable) restore(job string, modTime, now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if now.Sub(modTime) >= maxClockSkew {
		return
	}
	if activity := t.getOrCreate(job, modTime); modTime.After(activity.liveModTime) {
		activity.liveModTime = modTime
	}
}

// hasJob reports whether job has had output within maxClockSkew.
func (t *activityTable) hasJob(job string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.jobs[job] != nil
}

// expire removes the jobs that have had no output for maxClockSkew.
func (t *activityTable) expire(now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	maps.DeleteFunc(t.jobs, func(_ string, activity *jobActivity) bool {
		return now.Sub(activity.usedAt) > maxClockSkew && now.Sub(activity.liveModTime) > maxClockSkew
	})
}
