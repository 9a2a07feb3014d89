package aggregate

import (
	"math"
	"time"

	"monitord/internal/model"
	"monitord/internal/profile"
)

// The timeouts, in event time after a step's end, for a kind of record that the stream has never
// contained, and for a kind whose records have stopped.
const (
	unseenKindTimeout  = int64(5 * time.Second)
	stalledKindTimeout = int64(90 * time.Second)
)

// A track is a kind of record that a step must have received before it closes.
const (
	computeTrack = iota
	commTrack
	launchTrack
	trackCount
)

func trackOf(kind profile.Kind) int {
	switch kind {
	case profile.Compute:
		return computeTrack
	case profile.Comm:
		return commTrack
	case profile.Launch:
		return launchTrack
	default:
		return trackCount
	}
}

// recordCounts counts one step's records.
type recordCounts struct {
	Counts [trackCount]int `cbor:"Counts"`
	// Unpaired counts launches with no device record.
	Unpaired int `cbor:"Unpaired"`
	// HasEarlierRecords is set when records from before the step are open. They are not counted.
	HasEarlierRecords bool `cbor:"Spilled"`
	HasDeviceStep     bool `cbor:"DeviceStep"`
	// FirstStart is the issue time of the earliest record that is not a marker.
	FirstStart int64 `cbor:"First"`
}

func (c *recordCounts) deviceRecordCount() int { return c.Counts[computeTrack] + c.Counts[commTrack] }

// usesGraphLaunches reports whether device records outnumber launches by more than 9:8.
func (c *recordCounts) usesGraphLaunches() bool {
	return 8*c.deviceRecordCount() > 9*c.Counts[launchTrack]
}

// unboundedCount is the MissingCount of a step whose completeness cannot be shown by counting.
const unboundedCount = math.MaxInt32

// watermarkTracker decides, in constant time per record, when to check whether the oldest open step of a
// tailed stream can close.
type watermarkTracker struct {
	// LatestEnd is each track's latest end time, and MaxLateness the largest amount by which one of its
	// records ended before that.
	LatestEnd   [trackCount]int64 `cbor:"Newest"`
	MaxLateness [trackCount]int64 `cbor:"Disorder"`
	// MaxDeviceCorr is the highest Corr of a device record.
	MaxDeviceCorr int64 `cbor:"Done"`
	// Expected holds the counts of the last closed step, if it was complete.
	Expected recordCounts `cbor:"Usual"`
	// HadNoDeviceRecords is set if that step closed without a device record.
	HadNoDeviceRecords bool `cbor:"Workless"`

	// Waiting is set while a marked step is open. The step is incomplete until MissingCount more records
	// arrive that start before IssueLimit or have a Corr up to MaxLaunchCorr. It closes regardless when
	// the watermark passes Deadline or the event clock passes TimeoutAt.
	Waiting       bool  `cbor:"Waiting"`
	MissingCount  int   `cbor:"Need"`
	IssueLimit    int64 `cbor:"Limit"`
	MaxLaunchCorr int64 `cbor:"Corr"`
	Deadline      int64 `cbor:"Deadline"`
	TimeoutAt     int64 `cbor:"GiveUp"`
}

// observe records r's arrival, and reports whether a step may now close.
func (w *watermarkTracker) observe(r *profile.Record, now int64) bool {
	track := trackOf(r.Kind)
	if track == trackCount {
		return r.Kind == profile.Step || r.Kind == profile.DeviceStep && w.Waiting
	}
	end := min(r.End, now)
	w.MaxLateness[track] = min(max(w.MaxLateness[track], w.LatestEnd[track]-end), stalledKindTimeout)
	w.LatestEnd[track] = max(w.LatestEnd[track], end)
	if track != launchTrack {
		w.MaxDeviceCorr = max(w.MaxDeviceCorr, r.Corr)
	}
	if !w.Waiting {
		return false
	}
	if r.Start < w.IssueLimit || track != launchTrack && r.Corr != 0 && r.Corr <= w.MaxLaunchCorr {
		w.MissingCount--
		if w.MissingCount == 0 {
			return true
		}
	}
	return now > w.TimeoutAt || w.isPastDeadline(now)
}

// isPastDeadline reports whether the watermark has passed the open step's deadline. It is false while the
// device still runs the step's launches, however far the host is ahead.
func (w *watermarkTracker) isPastDeadline(now int64) bool {
	deviceDone := w.MaxDeviceCorr > w.MaxLaunchCorr || w.MaxDeviceCorr == 0 || w.MaxLaunchCorr == 0
	return deviceDone && w.watermark(now) > w.Deadline
}

// watermark returns the event time up to which all records are expected to have arrived.
func (w *watermarkTracker) watermark(now int64) int64 {
	watermark := int64(math.MaxInt64)
	for track := range trackCount {
		switch {
		case w.LatestEnd[track] != 0:
			watermark = min(watermark, w.LatestEnd[track]-w.MaxLateness[track])
		case track != launchTrack:
			watermark = min(watermark, now-unseenKindTimeout)
		}
	}
	return watermark
}

// closeReadySteps closes the oldest steps of a tailed stream while they are complete by count or past
// their deadline.
func (agg *Aggregator) closeReadySteps() {
	s, watermarks := &agg.state, &agg.state.Watermarks
	watermarks.Waiting = false
	for len(s.Boundaries) > 0 {
		steps := s.closeBatchSize()
		boundary := &s.Boundaries[steps-1]
		if boundary.End > s.EventClock.Now {
			// The event clock has not confirmed the marker's end time.
			watermarks.Waiting, watermarks.MissingCount, watermarks.Deadline, watermarks.TimeoutAt = true, unboundedCount, math.MaxInt64, boundary.End-1
			return
		}
		agg.pairLaunches()
		counts, end := agg.countRecords(steps)
		watermarks.MissingCount = watermarks.countMissing(&counts, steps, boundary.End)
		length := boundary.End - boundary.Start
		if boundary.Source == model.Unsegmented {
			length = 0 // an unsegmented interval has no start time
		}
		watermarks.Deadline = end + length/4
		watermarks.TimeoutAt = watermarks.Deadline + stalledKindTimeout + 3*length
		stalled := s.EventClock.Now > watermarks.TimeoutAt
		if stalled {
			watermarks.resetStalledTracks(end)
		} else if watermarks.MissingCount > 0 && !watermarks.isPastDeadline(s.EventClock.Now) {
			watermarks.Waiting = true
			return
		}
		agg.closeCountedSteps(steps, counts, stalled)
	}
}

// isAfterGap reports whether the records before boundary belong to no known step.
func (s *aggregatorState) isAfterGap(boundary *stepBoundary) bool {
	return boundary.Source == model.Marked && (s.ClosedCount == 0 || !boundary.follows(&s.LastClosed))
}

// closeBatchSize returns the number of steps to close at a time. Closing scans all open records, so the
// batch grows with the backlog.
func (s *aggregatorState) closeBatchSize() int { return 1 + len(s.Boundaries)/32 }

// closeCountedSteps closes the oldest steps. If stalled is set, they may be missing records.
func (agg *Aggregator) closeCountedSteps(steps int, counts recordCounts, stalled bool) {
	s, watermarks := &agg.state, &agg.state.Watermarks
	first, last := &s.Boundaries[0], &s.Boundaries[steps-1]
	if s.ClosedCount == 0 && first.Source == model.Marked && counts.FirstStart > first.Start+(first.End-first.Start)/20 {
		first.Partial = true // the recording began within it
	}
	lacksTenPercent := 10*counts.deviceRecordCount() < 9*steps*watermarks.Expected.deviceRecordCount() ||
		10*(counts.Unpaired-steps*watermarks.Expected.Unpaired) > counts.Counts[launchTrack]
	if stalled && lacksTenPercent {
		last.Partial = true
	}
	if watermarks.HadNoDeviceRecords && counts.HasEarlierRecords && s.HasDevice {
		first.Partial = true // it includes late device records of earlier steps
	}
	watermarks.Expected, watermarks.HadNoDeviceRecords = recordCounts{HasDeviceStep: counts.HasDeviceStep}, counts.deviceRecordCount() == 0
	if !first.Partial && !last.Partial && (s.FlushedUntil == 0 || first.Start >= s.FlushedUntil) {
		watermarks.Expected.Unpaired = counts.Unpaired / steps
		for track := range trackCount {
			watermarks.Expected.Counts[track] = counts.Counts[track] / steps
		}
		if steps == 1 && !counts.HasEarlierRecords {
			s.Template.update(agg, first)
		}
	}
	for track := range trackCount {
		watermarks.MaxLateness[track] -= watermarks.MaxLateness[track] / 64 // exponential decay after one late record
	}
	agg.closeSteps(steps)
}

// countRecords counts the open records of the oldest steps, and returns the end time of their work.
func (agg *Aggregator) countRecords(steps int) (counts recordCounts, end int64) {
	s, watermarks := &agg.state, &agg.state.Watermarks
	boundary := &s.Boundaries[steps-1]
	host, device := agg.stepLimits(boundary)
	watermarks.IssueLimit, watermarks.MaxLaunchCorr, end = device, 0, device
	_, counts.HasDeviceStep = s.DeviceEnds[boundary.Number]
	counts.FirstStart = host
	from := int64(math.MinInt64)
	if first := &s.Boundaries[0]; s.isAfterGap(first) {
		from = first.Start
	} else if s.ClosedCount > 0 {
		from = s.LastClosed.End
	}
	for i := range agg.open {
		r, meta := &agg.open[i], &agg.metadata[i]
		if r.Kind != profile.Step && r.Kind != profile.DeviceStep {
			counts.FirstStart = min(counts.FirstStart, meta.issuedAt)
		}
		track := trackOf(r.Kind)
		if track == trackCount || meta.issuedAt >= host && (meta.issuedAt >= device || !usesDeviceTime(r, meta)) {
			continue
		}
		if meta.issuedAt < from {
			counts.HasEarlierRecords = true
			continue
		}
		counts.Counts[track]++
		if r.End <= s.EventClock.Now {
			end = max(end, r.End)
		}
		if track == launchTrack {
			watermarks.MaxLaunchCorr = max(watermarks.MaxLaunchCorr, r.Corr)
			if !meta.paired {
				counts.Unpaired++
			}
		}
	}
	return counts, end
}

// countMissing returns a lower bound on the records that the steps ending at end still need. They are
// complete when every launch has its device record, and either launches have passed end or each step has
// the expected counts.
func (w *watermarkTracker) countMissing(counts *recordCounts, steps int, end int64) int {
	expected := &w.Expected
	launched, known := counts.Counts[launchTrack] > 0, expected.Counts != [trackCount]int{}
	if launched && counts.Unpaired == 0 && w.LatestEnd[launchTrack]-w.MaxLateness[launchTrack] > end &&
		!counts.usesGraphLaunches() && (known && !expected.usesGraphLaunches() || w.MaxDeviceCorr > w.MaxLaunchCorr) {
		return 0
	}
	missing, surplus := 0, false
	for track := range trackCount {
		deficit := steps*expected.Counts[track] - counts.Counts[track]
		missing, surplus = missing+max(deficit, 0), surplus || deficit < 0
	}
	allowed := steps * expected.allowedUnpaired()
	if counts.HasEarlierRecords {
		allowed = 0 // a kind of record that seemed disabled may only be late
	}
	missing = max(missing, counts.Unpaired-allowed)
	// Without one launch per device record, completeness requires counts that match exactly.
	unverified := (!launched || counts.usesGraphLaunches()) &&
		(surplus || counts.HasEarlierRecords || expected.HasDeviceStep && !counts.HasDeviceStep)
	if missing == 0 && (!known || unverified) {
		return unboundedCount
	}
	return missing
}

// allowedUnpaired returns the number of launches that may lack a device record in a complete step: zero,
// unless recording of kernels or collectives is disabled.
func (c *recordCounts) allowedUnpaired() int {
	if c.Counts[computeTrack] == 0 || c.Counts[commTrack] == 0 {
		return c.Unpaired
	}
	return 0
}

// resetStalledTracks removes from the watermark the tracks that have not reached end.
func (w *watermarkTracker) resetStalledTracks(end int64) {
	for track := range trackCount {
		if w.LatestEnd[track]-w.MaxLateness[track] <= end {
			w.LatestEnd[track], w.MaxLateness[track] = 0, 0
		}
	}
}
