package goodput

import (
	"cmp"
	"math"
	"slices"
	"time"
)

// maxEventDistance is how far an event may be before a job's first step or after an attempt's
// last one, unless it ends a hang. A more distant event probably has another time zone.
const maxEventDistance = time.Hour

// progress is the training position across attempts, in the step numbers of the first attempt.
type progress struct {
	HasSteps bool `cbor:"HasSteps"`
	// FirstStep is the first attempt's first step, and HighestStep the highest step of any attempt.
	FirstStep   int64 `cbor:"FirstStep"`
	HighestStep int64 `cbor:"HighestStep"`
	// ResumeStep is the last step in the latest checkpoint.
	ResumeStep int64 `cbor:"ResumeStep"`
}

// stepRange is an incident in the step numbers of one run: the steps in (after, last].
type stepRange struct {
	after, last  float64
	category     Category
	lostFraction float64
}

// account assigns each instant of a timeline to one category, in time order.
type account struct {
	line *timeline
	// runs are the timeline's runs with all intervals classified, and incidents[i] belongs to runs[i].
	runs      []*run
	incidents [][]stepRange
	// Time from start to cursor is in segments.
	start, cursor int64
	segments      []breakdown
	attempts      []Attempt
	progress      progress
}

func (t *timeline) account(incidents map[string]Incident) *account {
	a := newAccount(t, incidents)
	for index := range a.runs {
		a.addRun(index)
	}
	a.addRestarts(math.MaxInt64)
	return a
}

func newAccount(line *timeline, incidents map[string]Incident) *account {
	a := &account{line: line, incidents: make([][]stepRange, len(line.Runs))}
	for _, r := range line.Runs {
		a.runs = append(a.runs, r.classifyAll())
	}
	for _, incident := range incidents {
		a.locateIncident(incident)
	}
	if line.Folded != nil {
		a.start, a.cursor, a.progress = line.Folded.End, line.Folded.End, line.Folded.Progress
	}
	return a
}

func (a *account) totals() breakdown {
	var sum breakdown
	if a.line.Folded != nil {
		sum = a.line.Folded.Time
	}
	for i := range a.segments {
		sum.add(&a.segments[i])
	}
	return sum
}

// locateIncident finds an incident's steps. Its detector may have used a source with another
// step counter, so the onset's time decides, or its step number if no run contains that time.
func (a *account) locateIncident(incident Incident) {
	add := func(index int, after float64) {
		last := after + float64(incident.LastStep-incident.FirstStep+1)
		a.incidents[index] = append(a.incidents[index], stepRange{after, last, incident.Category, incident.LostFraction})
	}
	if a.line.Folded != nil && incident.Since < a.line.Folded.End {
		return
	}
	after := incident.FirstStep - 1
	for index, r := range slices.Backward(a.runs) {
		if incident.Since < cmp.Or(r.FirstStart, r.FirstEnd) || incident.Since > r.LastEnd {
			continue
		}
		bucketIndex := r.findBucket(incident.Since)
		if bucketIndex < 0 {
			add(index, float64(min(max(after, r.FirstStep-1), r.LastStep)))
			return
		}
		b := &r.Buckets[bucketIndex]
		if b.AfterStep-1 <= after && after <= b.LastStep {
			add(index, float64(after))
		} else {
			elapsedShare := float64(incident.Since-b.start()) / float64(b.Time.total())
			add(index, float64(b.AfterStep)+elapsedShare*float64(b.LastStep-b.AfterStep))
		}
		return
	}
	for index, r := range slices.Backward(a.runs) {
		if r.FirstStep <= incident.LastStep && incident.FirstStep <= r.LastStep {
			add(index, float64(after))
			return
		}
	}
}

// advance assigns the time from the cursor to end to one category.
func (a *account) advance(category Category, end int64) {
	if a.cursor == 0 {
		a.start, a.cursor = end, end
	}
	if end > a.cursor {
		var segment breakdown
		segment[category] = time.Duration(end - a.cursor)
		a.segments, a.cursor = append(a.segments, segment), end
	}
}

// addRestarts accounts for the lifecycle events between the cursor and limit: start-up from a
// start to the next end, and downtime from an end to the next start. It reports whether a
// process is starting at limit.
func (a *account) addRestarts(limit int64) (isStarting bool) {
	earliest := a.cursor
	if a.cursor == 0 {
		earliest = limit - int64(maxEventDistance)
	}
	for _, event := range a.line.Lifecycle {
		switch {
		case event.Time < earliest || event.Time > limit:
		case event.Kind == ProcessStarted && !isStarting:
			a.advance(Downtime, event.Time)
			isStarting = true
		case event.Kind != ProcessStarted && isStarting && event.Time > a.cursor:
			a.advance(Startup, event.Time)
			isStarting = false
		}
	}
	return isStarting
}

// addRun accounts for the time from the cursor to the end of runs[index].
func (a *account) addRun(index int) {
	r := a.runs[index]
	first := a.estimateFirstBucket(index)
	redoneUntil, redoneCategory := a.resume(r, first.AfterStep)

	// Without a start event, start-up before the first step cannot be distinguished from downtime.
	if !a.addRestarts(r.FirstEnd - 1) {
		a.advance(Downtime, min(first.start(), cmp.Or(r.FirstStart, r.FirstEnd)))
	}
	attempt := Attempt{StartSeconds: a.elapsedSeconds(), FirstStep: r.FirstStep, LastStep: r.LastStep}
	a.advance(Startup, first.start())
	for _, b := range slices.Concat([]bucket{first}, r.Buckets) {
		a.addBucket(b, a.incidents[index], redoneUntil, redoneCategory)
	}

	nextStep := int64(math.MaxInt64)
	if index+1 < len(a.runs) {
		next := a.estimateFirstBucket(index + 1)
		nextStep = next.start()
	}
	a.addRunEnd(r, nextStep)
	attempt.EndSeconds = a.elapsedSeconds()
	a.attempts = append(a.attempts, attempt)
}

func (a *account) elapsedSeconds() float64 { return time.Duration(a.cursor - a.start).Seconds() }

// estimateFirstBucket returns the steps that a run's first report covers, at their expected
// duration. Any additional time, as for compilation, is start-up.
func (a *account) estimateFirstBucket(index int) bucket {
	r := a.runs[index]
	stepTime := r.FirstStepTime
	for _, other := range a.runs {
		stepTime = cmp.Or(stepTime, other.FirstStepTime)
	}
	stepCount := max(1, min(r.Stride, r.FirstStep))
	duration := stepTime * time.Duration(stepCount)
	if r.FirstStart != 0 {
		measured := max(0, time.Duration(r.FirstEnd-r.FirstStart))
		stepCount, duration = 1, min(cmp.Or(stepTime, measured), measured)
	}
	return bucket{
		AfterStep: r.FirstStep - stepCount,
		LastStep:  r.FirstStep,
		End:       r.FirstEnd,
		Time:      breakdown{Productive: duration},
	}
}

// resume updates a.progress with a run whose first step follows afterStep. It returns the last
// of the run's steps that an earlier attempt had completed, and the category of those steps.
func (a *account) resume(r *run, afterStep int64) (redoneUntil int64, category Category) {
	p := &a.progress
	if !p.HasSteps {
		*p = progress{HasSteps: true, FirstStep: r.FirstStep, HighestStep: afterStep, ResumeStep: afterStep}
	}
	category = Redone
	var offset int64
	if numbering := a.line.Source.Numbering; numbering != Global && r.FirstStep <= p.FirstStep {
		offset = p.ResumeStep - afterStep
		if numbering == PerAttempt {
			category = Unknown
		}
	}
	redoneUntil = p.HighestStep - offset
	p.HighestStep = max(p.HighestStep, r.LastStep+offset)
	if r.CheckpointStep != nil {
		p.ResumeStep = *r.CheckpointStep + offset
	}
	for _, event := range a.line.Checkpoints {
		if event.Kind == CheckpointFinished && event.Time >= r.LastEnd && !a.hasRunBetween(r.LastEnd, event.Time) {
			p.ResumeStep = r.LastStep + offset
		}
	}
	return redoneUntil, category
}

func (a *account) hasRunBetween(start, end int64) bool {
	return slices.ContainsFunc(a.runs, func(r *run) bool { return start < r.FirstEnd && r.FirstEnd <= end })
}

// addBucket applies redone steps, then incidents, to a bucket's productive time. Both are
// interpolated linearly within the bucket.
func (a *account) addBucket(b bucket, incidents []stepRange, redoneUntil int64, redoneCategory Category) {
	if b.End <= a.cursor {
		return
	}
	// Attempts can overlap in time. The overlap belongs to the earlier one.
	overlap := time.Duration(a.cursor - b.start())
	for category := range b.Time {
		removed := max(0, min(overlap, b.Time[category]))
		b.Time[category] -= removed
		overlap -= removed
	}
	share := func(after, last float64) float64 {
		return max(0, min(last, float64(b.LastStep))-max(after, float64(b.AfterStep))) / float64(b.LastStep-b.AfterStep)
	}
	stepTime := float64(b.Time[Productive])
	b.Time.move(Productive, redoneCategory, time.Duration(stepTime*share(math.Inf(-1), float64(redoneUntil))))

	// Concurrent incidents of one category delay the same steps, so the largest counts. Its
	// lostFraction includes the outliers that are already in that category.
	var lost breakdown
	for _, incident := range incidents {
		var outliers float64
		if incident.category != Unknown {
			outliers = float64(b.Time[incident.category])
		}
		perStep := incident.lostFraction*(stepTime+outliers) - outliers
		duration := time.Duration(perStep * share(max(incident.after, float64(redoneUntil)), incident.last))
		lost[incident.category] = max(lost[incident.category], duration)
	}
	b.Time.move(Productive, SlowRank, lost[SlowRank])
	b.Time.move(Productive, Stall, lost[Stall])
	b.Time.move(Productive, Unknown, lost[Unknown]-b.Time[SlowRank]-b.Time[Stall])
	a.segments, a.cursor = append(a.segments, b.Time), b.End
}

// addRunEnd accounts for the time from a run's last step to the end of its attempt, which is before limit.
func (a *account) addRunEnd(r *run, limit int64) {
	hasNextRun := limit != math.MaxInt64
	var end *Event
	isHung := r.IsHung
	for i := range a.line.Lifecycle {
		event := &a.line.Lifecycle[i]
		if event.Time < r.LastEnd || event.Time > limit {
			continue
		}
		if event.Kind == ProcessStarted {
			limit = event.Time
			break
		}
		isHung = isHung || event.Kind == TimedOut
		if end == nil {
			end = event
		}
	}
	if end != nil && !isHung && time.Duration(end.Time-r.LastEnd) > maxEventDistance {
		end = nil
	}

	// A timeout that follows another rank's failure is not a hang.
	if isHung && (r.IsHung || end.Kind == TimedOut) {
		switch {
		case end != nil:
			a.advance(Hang, end.Time)
		case r.HangTime == 0 && hasNextRun:
			a.advance(Hang, limit)
		default:
			a.advance(Hang, min(r.LastEnd+int64(r.HangTime), limit))
		}
		return
	}
	until := r.LastEnd + int64(maxEventDistance)
	if end != nil {
		until = end.Time
	}
	first, last := a.line.findCheckpoints(r.LastEnd, min(until, limit))
	if last > first {
		checkpoints := a.line.Checkpoints[first:last]
		measured, isIncomplete := measureCheckpoints(checkpoints, r.LastEnd)
		switch {
		case !isIncomplete:
			a.advance(Checkpoint, r.LastEnd+int64(measured))
		case end != nil && checkpoints[len(checkpoints)-1].Kind == CheckpointStarted:
			a.advance(Checkpoint, end.Time)
		default:
			a.advance(Checkpoint, checkpoints[len(checkpoints)-1].Time)
		}
	}
	if end == nil {
		return
	}
	// The steps after the last reported one are lost if the job restarts.
	unreportedEnd := min(end.Time, a.cursor+int64(r.LastStepTime)*r.Stride)
	if hasNextRun {
		a.advance(Redone, unreportedEnd)
	}
	if end.Kind == ProcessFailed || hasNextRun {
		a.advance(Downtime, end.Time)
	} else {
		a.advance(Unknown, end.Time)
	}
}
