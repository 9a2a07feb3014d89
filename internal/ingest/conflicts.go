package ingest

import (
	"fmt"
	"path/filepath"
	"slices"
	"sync"

	"monitord/internal/model"
	"monitord/internal/profile"
)

// maxDurationMismatch is the largest relative difference between two exports of one step.
const maxDurationMismatch = 0.001

// windowKey identifies a profiling window of one rank by its first step.
type windowKey struct {
	rankKey
	step int64
}

// windowRecord describes the first step of a profiling window.
type windowRecord struct {
	unit            string
	pid             int
	start, duration int64
}

// conflictDetector finds whole-file units that hold different data for the same rank and step, as
// when two runs write to one directory. It is safe for concurrent use.
type conflictDetector struct {
	mu      sync.Mutex
	windows map[windowKey]windowRecord
	// reportedJobs holds the jobs for which a repeated step has been reported.
	reportedJobs map[string]bool
}

// filter returns the messages of one unit, or an exclusion if they contradict those of an earlier unit.
// With reportsRepeats, it also adds a problem if another process has recorded the same step at another time.
func (d *conflictDetector) filter(messages []model.Message, reportsRepeats bool) []model.Message {
	index := slices.IndexFunc(messages, func(m model.Message) bool { return m.Summary != nil })
	if index < 0 || messages[index].Summary.Step == profile.Unknown {
		return messages
	}
	source, summary := messages[index].Source, messages[index].Summary
	key := windowKey{rankKey{source.Job, source.Feed, source.Rank}, summary.Step}
	window := windowRecord{source.Unit, source.PID, summary.Start, int64(summary.Duration)}

	d.mu.Lock()
	defer d.mu.Unlock()
	if d.windows == nil || len(d.windows) >= maxStreams {
		d.windows, d.reportedJobs = map[windowKey]windowRecord{}, map[string]bool{}
	}
	other, exists := d.windows[key]
	if !exists || other.unit == window.unit {
		d.windows[key] = window
		return messages
	}
	describe := func(cause string) profile.InputError {
		return profile.InputError{Path: source.Unit, Message: fmt.Sprintf(
			"%s also holds step %d of rank %d, %s; give each run its own directory", filepath.Base(other.unit), key.step, key.rank, cause)}
	}
	overlaps := window.start < other.start+other.duration && other.start < window.start+window.duration
	mismatch := float64(max(window.duration-other.duration, other.duration-window.duration))
	if overlaps {
		// Two processes that claim one rank at once are the engine's to report.
		if window.pid != other.pid || mismatch <= maxDurationMismatch*float64(other.duration) {
			return messages
		}
		return []model.Message{newExclusionMessage(source, model.StreamConflicting, describe("with other data, so this file is skipped"))}
	}
	d.windows[key] = window
	if reportsRepeats && window.pid != other.pid && !d.reportedJobs[key.job] {
		d.reportedJobs[key.job] = true
		problem := describe("from another process, so the two are read as attempts of one job")
		return append(messages, model.Message{Source: source, Problems: []profile.InputError{problem}})
	}
	return messages
}
