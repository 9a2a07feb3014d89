package goodput

import (
	"cmp"
	"slices"
	"time"
)

const (
	// maxRuns limits the attempts that are kept individually. Older ones are added to timeline.Folded.
	maxRuns = 32
	// Runs before the latest detailedRunCount are compacted to compactBucketCount buckets.
	detailedRunCount   = 3
	compactBucketCount = 8
	// maxEvents limits each of a timeline's event lists.
	maxEvents = 512
	// duplicateWindow is the distance within which two events of one kind are taken
	// to be the same event on different ranks.
	duplicateWindow = 200 * time.Millisecond
)

// timeline holds the steps and events of one source.
type timeline struct {
	Source Source `cbor:"Source"`
	// Runs is sorted by time.
	Runs []*run `cbor:"Runs"`
	// Lifecycle holds process starts and ends. Checkpoints holds the checkpoint
	// events that are not part of an interval yet. Both are sorted by time.
	Lifecycle   []Event `cbor:"Lifecycle,omitempty"`
	Checkpoints []Event `cbor:"Checkpoints,omitempty"`
	// ClockOffset is added to timestamps. It compensates for a clock that was set back.
	ClockOffset int64 `cbor:"ClockOffset,omitempty"`
	// Folded is nil until there have been more than maxRuns runs.
	Folded *folded `cbor:"Folded,omitempty"`
}

// folded is the sum of the runs that were removed from a timeline.
type folded struct {
	Time     breakdown `cbor:"Time"`
	End      int64     `cbor:"End"`
	Progress progress  `cbor:"Progress"`
}

// stepSpan returns the time from the first step to the last.
func (t *timeline) stepSpan() time.Duration {
	if len(t.Runs) == 0 {
		return 0
	}
	span := time.Duration(t.Runs[len(t.Runs)-1].LastEnd - t.Runs[0].FirstEnd)
	if t.Folded != nil {
		span += t.Folded.Time.total()
	}
	return span
}

func (t *timeline) addStep(step Step) {
	step.End += t.ClockOffset
	if step.Start != 0 {
		step.Start += t.ClockOffset
	}
	current := t.findRun(step)
	switch {
	case current == nil:
		t.insertRun(newRun(step))
	case step.Number <= current.LastStep:
		// A duplicate.
	case step.End < current.LastEnd-int64(maxClockSkew):
		stepTime := current.classifyAll().LastStepTime
		correction := current.LastEnd + int64(stepTime)*(step.Number-current.LastStep) - step.End
		t.ClockOffset += correction
		step.End += correction
		t.extendRun(current, step)
	default:
		t.extendRun(current, step)
	}
}

// maxClockSkew is how far a later step's timestamp may be behind an earlier one's,
// as between two hosts, before the clock is taken to have been set back.
const maxClockSkew = 10 * time.Second

// findRun returns the run that step belongs to, or nil if it starts a new one.
func (t *timeline) findRun(step Step) *run {
	for index, candidate := range slices.Backward(t.Runs) {
		if candidate.Attempt != step.Attempt {
			continue
		}
		// Attempt indexes start again from zero when the engine has evicted the job in between.
		isRestart := step.Number <= candidate.LastStep && step.End > candidate.LastEnd+int64(maxClockSkew)
		isSuperseded := index+1 < len(t.Runs) && step.End > t.Runs[index+1].LastEnd+int64(maxClockSkew)
		if isRestart || isSuperseded {
			return nil
		}
		return candidate
	}
	return nil
}

func (t *timeline) insertRun(added *run) {
	index, _ := slices.BinarySearchFunc(t.Runs, added.FirstEnd+1, func(r *run, timestamp int64) int {
		return cmp.Compare(r.FirstEnd, timestamp)
	})
	t.Runs = slices.Insert(t.Runs, index, added)
	if old := len(t.Runs) - detailedRunCount - 1; old >= 0 {
		t.Runs[old].compact(compactBucketCount)
	}
}

func (t *timeline) extendRun(current *run, step Step) {
	if step.End <= current.LastEnd {
		current.LastStep = step.Number
		return
	}
	next := interval{
		AfterStep: current.OpenAfterStep, LastStep: step.Number, Start: current.LastEnd, End: step.End,
		Evaluation: step.Evaluation, RankExcess: step.RankExcess, HostDelay: step.HostDelay,
	}
	first, last := t.findCheckpoints(next.Start, next.End)
	measured, isIncomplete := measureCheckpoints(t.Checkpoints[first:last], next.Start)
	t.Checkpoints = slices.Delete(t.Checkpoints, first, last)
	next.Checkpoint = max(step.Checkpoint, measured)
	if isIncomplete && step.Checkpoint == 0 {
		next.ExcessCategory = Checkpoint
	}
	current.addInterval(next)
}

// findCheckpoints returns the index range of the checkpoint events between start and end. With
// whole-second timestamps, a checkpoint starts at the previous step's time, and ends at the next one's.
func (t *timeline) findCheckpoints(start, end int64) (first, last int) {
	first, _ = slices.BinarySearchFunc(t.Checkpoints, start, func(e Event, timestamp int64) int {
		return cmp.Compare(e.Time, timestamp)
	})
	for last = first; last < len(t.Checkpoints); last++ {
		event := t.Checkpoints[last]
		if event.Time > end || event.Time == end && event.Kind == CheckpointStarted {
			break
		}
	}
	return first, last
}

// measureCheckpoints returns the length of the union of the checkpoints that events delimit, from
// start on. isIncomplete is set if a checkpoint has only one end, as an asynchronous one does.
func measureCheckpoints(events []Event, start int64) (measured time.Duration, isIncomplete bool) {
	var openedAt int64
	measuredUntil := start
	for _, event := range events {
		if event.Kind == CheckpointStarted {
			openedAt = cmp.Or(openedAt, event.Time)
			continue
		}
		if event.Duration > 0 && event.Time-int64(event.Duration) >= start-int64(time.Second) {
			openedAt = event.Time - int64(event.Duration)
		}
		if openedAt == 0 {
			isIncomplete = isIncomplete || measured == 0
			continue
		}
		measured += time.Duration(event.Time - max(openedAt, measuredUntil))
		openedAt, measuredUntil = 0, event.Time
	}
	return measured, isIncomplete || openedAt != 0
}

func (t *timeline) addEvent(event Event) {
	event.Time += t.ClockOffset
	if event.Kind != CheckpointStarted && event.Kind != CheckpointFinished {
		t.Lifecycle = insertEvent(t.Lifecycle, event)
		return
	}
	for _, candidate := range t.Runs {
		if candidate.FirstEnd <= event.Time && event.Time < candidate.LastEnd {
			candidate.addLateCheckpoint(event)
			return
		}
	}
	t.Checkpoints = insertEvent(t.Checkpoints, event)
}

// insertEvent adds event to a sorted list. Of two duplicates it keeps the earlier.
// Above maxEvents it drops the event that is closest to its predecessor of the same
// kind, or else the oldest.
func insertEvent(events []Event, event Event) []Event {
	index, _ := slices.BinarySearchFunc(events, event.Time+1, func(e Event, timestamp int64) int {
		return cmp.Compare(e.Time, timestamp)
	})
	isDuplicate := func(other Event) bool {
		return other.Kind == event.Kind && time.Duration(other.Time-event.Time).Abs() <= duplicateWindow
	}
	if index > 0 && isDuplicate(events[index-1]) {
		return events
	}
	if index < len(events) && isDuplicate(events[index]) {
		events[index] = event
		return events
	}
	events = slices.Insert(events, index, event)
	if len(events) <= maxEvents {
		return events
	}
	dropIndex, smallestGap := 0, int64(0)
	for i := 1; i < len(events); i++ {
		gap := events[i].Time - events[i-1].Time
		if events[i].Kind == events[i-1].Kind && (dropIndex == 0 || gap < smallestGap) {
			dropIndex, smallestGap = i, gap
		}
	}
	return slices.Delete(events, dropIndex, dropIndex+1)
}

// foldOldestRun adds the oldest run, and the time before it, to t.Folded.
func (t *timeline) foldOldestRun(incidents map[string]Incident) {
	a := newAccount(t, incidents)
	a.addRun(0)
	t.Folded = &folded{Time: a.totals(), End: a.cursor, Progress: a.progress}
	t.Runs = slices.Delete(t.Runs, 0, 1)
	isFolded := func(e Event) bool { return e.Time < a.cursor }
	t.Lifecycle = slices.DeleteFunc(t.Lifecycle, isFolded)
	t.Checkpoints = slices.DeleteFunc(t.Checkpoints, isFolded)
}
