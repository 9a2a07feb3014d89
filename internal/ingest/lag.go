package ingest

import (
	"fmt"
	"time"

	"monitord/internal/profile"
)

const (
	// exclusionDelay is how long an unreadable or incomplete input delays the evaluation of its job.
	exclusionDelay = 10 * time.Second
	// minShedBytes is the smallest backlog that is skipped.
	minShedBytes = 64 << 20
	// suspensionThreshold is the interval between two tasks above which the process is assumed to
	// have been suspended, and not to be too slow.
	suspensionThreshold = 20 * time.Second
)

// backlogMonitor detects a backlog that grows faster than it is read.
type backlogMonitor struct {
	// growingSince is when the backlog was first at least minShedBytes, and startBytes its size then.
	growingSince, checkedAt time.Time
	startBytes              int64
}

// shouldDrop is called before each task. It reports whether the backlog has grown for timeout, unless that is zero.
func (m *backlogMonitor) shouldDrop(backlogBytes int64, now time.Time, timeout time.Duration) bool {
	wasSuspended := now.Sub(m.checkedAt) > suspensionThreshold
	m.checkedAt = now
	switch {
	case backlogBytes < minShedBytes:
		m.growingSince = time.Time{}
	case m.growingSince.IsZero() || backlogBytes < m.startBytes || wasSuspended:
		m.growingSince, m.startBytes = now, backlogBytes
	case timeout > 0 && now.Sub(m.growingSince) >= timeout && backlogBytes > m.startBytes:
		m.growingSince = time.Time{}
		return true
	}
	return false
}

func (l *Live) recordShedBytes(path string, count int64) profile.InputError {
	l.shedBytes.Add(count)
	return profile.InputError{Path: path, Message: fmt.Sprintf(
		"output arrives faster than it can be read; %d MiB skipped across the job's ranks", count>>20)}
}

// isLagging reports whether the job has output that has not been delivered. An unreadable stream
// counts for exclusionDelay, and after that only while no other input of the job is readable.
func (j *job) isLagging(now time.Time) bool {
	var excludedAt time.Time
	hasReadableStream := false
	for _, entry := range j.streams {
		switch {
		case entry.excludedAt.IsZero() && entry.hasUndeliveredOutput():
			return true
		case !entry.isConfirmed:
		case entry.excludedAt.IsZero():
			hasReadableStream = true
		case now.Sub(entry.excludedAt) < exclusionDelay:
			return true
		default:
			excludedAt = earliestTime(excludedAt, entry.excludedAt)
		}
	}
	if hasReadableStream {
		j.deliveredAt = now
	}
	for _, p := range j.units {
		if p.hasUndeliveredOutput(now) {
			return true
		}
	}
	return j.deliveredAt.Before(excludedAt)
}

func (j *job) unreadBytes() (count int64) {
	for _, entry := range j.streams {
		count += entry.unreadBytes
	}
	return count + j.pendingUnitBytes()
}
