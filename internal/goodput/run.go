package goodput

import (
	"slices"
	"time"
)

const (
	// filterRadius is the number of intervals on each side of the median filter that gives an
	// interval's expected duration. A centered median follows a level shift without delay, so only
	// slowdowns of up to filterRadius intervals are outliers. Longer ones are measured by detectors.
	filterRadius = 4
	// An interval is an outlier if it exceeds its expected duration by more than
	// minOutlierSteps step times and by more than minOutlierRatio of that duration.
	minOutlierSteps = 2
	minOutlierRatio = 0.25
	// maxBuckets limits a run's buckets.
	maxBuckets = 96
)

// interval is the time between two step completions with different timestamps.
type interval struct {
	// Steps in (AfterStep, LastStep] ran between Start and End.
	AfterStep int64 `cbor:"AfterStep"`
	LastStep  int64 `cbor:"LastStep"`
	Start     int64 `cbor:"Start"`
	End       int64 `cbor:"End"`

	Checkpoint time.Duration `cbor:"Checkpoint,omitempty"`
	Evaluation time.Duration `cbor:"Evaluation,omitempty"`
	RankExcess time.Duration `cbor:"RankExcess,omitempty"`
	HostDelay  time.Duration `cbor:"HostDelay,omitempty"`
	// ExcessCategory is Checkpoint or Hang if an event of unknown duration explains
	// any time beyond the expected duration. Otherwise it is Productive.
	ExcessCategory Category `cbor:"ExcessCategory,omitempty"`
}

func (v *interval) stepCount() int64 { return v.LastStep - v.AfterStep }

// trainingTime is the duration without measured checkpoints and evaluations.
func (v *interval) trainingTime() time.Duration {
	return max(0, time.Duration(v.End-v.Start)-v.Checkpoint-v.Evaluation)
}

// classify divides the interval's duration, given the expected time per step.
func (v *interval) classify(stepTime time.Duration) breakdown {
	var result breakdown
	result[Productive] = time.Duration(v.End - v.Start)
	result.move(Productive, Checkpoint, v.Checkpoint)

	expected := stepTime * time.Duration(v.stepCount())
	excess := v.trainingTime() - expected
	threshold := max(minOutlierSteps*stepTime, time.Duration(minOutlierRatio*float64(expected)))
	if v.Start%int64(time.Second) == 0 && v.End%int64(time.Second) == 0 {
		threshold = max(threshold, time.Second) // the rounding error of whole-second timestamps
	}
	switch {
	case v.ExcessCategory != Productive:
		result.move(Productive, v.ExcessCategory, excess)
	case excess > threshold:
		result.move(Productive, Unknown, excess)
		// The other ranks wait for the rank that saves or evaluates, which is not slow.
		result.move(Unknown, SlowRank, v.RankExcess-v.Checkpoint-v.Evaluation)
		result.move(Unknown, Stall, v.HostDelay)
	}
	return result
}

// bucket is the sum of consecutive classified intervals. Redone steps and incidents are
// applied when a report is built, so Time[Productive] still includes them.
type bucket struct {
	AfterStep int64     `cbor:"AfterStep"`
	LastStep  int64     `cbor:"LastStep"`
	End       int64     `cbor:"End"`
	Time      breakdown `cbor:"Time"`
}

func (b *bucket) start() int64 { return b.End - int64(b.Time.total()) }

// run holds the steps of one attempt.
type run struct {
	Attempt int `cbor:"Attempt"`
	// FirstStep is the first reported step. FirstStart is zero if unknown.
	FirstStep  int64 `cbor:"FirstStep"`
	FirstStart int64 `cbor:"FirstStart"`
	FirstEnd   int64 `cbor:"FirstEnd"`
	// FirstStepTime and LastStepTime are the expected times per step in the first and the
	// latest classified interval. Stride is the step count of the first interval.
	FirstStepTime time.Duration `cbor:"FirstStepTime"`
	LastStepTime  time.Duration `cbor:"LastStepTime"`
	Stride        int64         `cbor:"Stride"`
	// LastStep is the latest step, and LastEnd its timestamp. OpenAfterStep is
	// the first step with that timestamp, after which the next interval starts.
	LastStep      int64 `cbor:"LastStep"`
	LastEnd       int64 `cbor:"LastEnd"`
	OpenAfterStep int64 `cbor:"OpenAfterStep"`
	// CheckpointStep is the last step before the latest checkpoint, if there was one.
	CheckpointStep *int64 `cbor:"CheckpointStep,omitempty"`
	// IsHung is set from a hang until the next step. HangTime is its duration so far.
	IsHung   bool          `cbor:"IsHung,omitempty"`
	HangTime time.Duration `cbor:"HangTime,omitempty"`

	// Window holds the latest intervals. The last PendingCount of them are not classified yet.
	Window       []interval `cbor:"Window"`
	PendingCount int        `cbor:"PendingCount"`
	// Buckets merges intervals up to a duration of BucketWidth.
	Buckets     []bucket      `cbor:"Buckets"`
	BucketWidth time.Duration `cbor:"BucketWidth"`
}

func newRun(step Step) *run {
	return &run{
		Attempt: step.Attempt, FirstStep: step.Number, FirstStart: step.Start, FirstEnd: step.End,
		LastStep: step.Number, LastEnd: step.End, OpenAfterStep: step.Number,
	}
}

// addInterval appends an interval, and classifies the one that now has filterRadius successors.
func (r *run) addInterval(next interval) {
	if r.IsHung {
		next.ExcessCategory = Hang
	}
	r.IsHung, r.HangTime = false, 0
	if next.Checkpoint > 0 || next.ExcessCategory == Checkpoint {
		r.setCheckpointStep(next.AfterStep)
	}
	r.LastStep, r.OpenAfterStep, r.LastEnd = next.LastStep, next.LastStep, next.End

	if len(r.Window) > 2*filterRadius {
		r.Window = slices.Delete(r.Window, 0, 1)
	}
	r.Window = append(r.Window, next)
	r.PendingCount++
	if r.PendingCount > filterRadius {
		r.classifyNext()
	}
}

func (r *run) setCheckpointStep(step int64) {
	if r.CheckpointStep == nil || step > *r.CheckpointStep {
		r.CheckpointStep = &step
	}
}

// classifyNext adds the oldest pending interval to the buckets.
func (r *run) classifyNext() {
	index := len(r.Window) - r.PendingCount
	current := &r.Window[index]
	r.PendingCount--
	r.LastStepTime = r.medianStepTime(r.Window[max(0, index-filterRadius):])
	if len(r.Buckets) == 0 {
		r.FirstStepTime, r.Stride = r.LastStepTime, current.stepCount()
	}
	r.appendBucket(bucket{
		AfterStep: current.AfterStep, LastStep: current.LastStep, End: current.End, Time: current.classify(r.LastStepTime),
	})
	if len(r.Buckets) > maxBuckets {
		r.compact(maxBuckets)
	}
}

// medianStepTime returns the lower median of the time per step in the intervals whose duration
// no event explains. If there is none, it returns the previous estimate, or else the minimum.
func (r *run) medianStepTime(intervals []interval) time.Duration {
	var buffer [2*filterRadius + 1]time.Duration
	stepTimes := buffer[:0]
	shortest := intervals[0].trainingTime()
	for i := range intervals {
		stepTime := intervals[i].trainingTime() / time.Duration(intervals[i].stepCount())
		shortest = min(shortest, stepTime)
		if intervals[i].ExcessCategory == Productive {
			stepTimes = append(stepTimes, stepTime)
		}
	}
	if len(stepTimes) == 0 {
		if r.LastStepTime > 0 {
			return r.LastStepTime
		}
		return shortest
	}
	slices.Sort(stepTimes)
	return stepTimes[(len(stepTimes)-1)/2]
}

func (r *run) appendBucket(next bucket) {
	if count := len(r.Buckets); count > 0 {
		last := &r.Buckets[count-1]
		if last.Time.total()+next.Time.total() <= r.BucketWidth {
			last.LastStep, last.End = next.LastStep, next.End
			last.Time.add(&next.Time)
			return
		}
	}
	r.Buckets = append(r.Buckets, next)
}

// compact doubles BucketWidth until at most limit buckets remain.
func (r *run) compact(limit int) {
	for len(r.Buckets) > limit {
		r.BucketWidth = max(2*r.BucketWidth, time.Duration(r.LastEnd-r.FirstEnd)/time.Duration(limit), 1)
		finer := r.Buckets
		r.Buckets = r.Buckets[:0]
		for _, next := range finer {
			r.appendBucket(next)
		}
	}
}

// addLateCheckpoint applies a checkpoint event whose time is before LastEnd. It can
// only reassign the excess of its interval, so a repeated event is not counted twice.
func (r *run) addLateCheckpoint(event Event) {
	for i := len(r.Window) - r.PendingCount; i < len(r.Window); i++ {
		pending := &r.Window[i]
		if pending.Start <= event.Time && event.Time < pending.End {
			r.setCheckpointStep(pending.AfterStep)
			if pending.Checkpoint == 0 && pending.ExcessCategory == Productive {
				pending.ExcessCategory = Checkpoint
			}
			return
		}
	}
	if index := r.findBucket(event.Time); index >= 0 {
		containing := &r.Buckets[index]
		r.setCheckpointStep(containing.AfterStep)
		containing.Time.move(Unknown, Checkpoint, containing.Time[Unknown])
	}
}

// findBucket returns the index of the bucket that contains timestamp, or -1.
func (r *run) findBucket(timestamp int64) int {
	return slices.IndexFunc(r.Buckets, func(b bucket) bool { return timestamp < b.End && b.start() <= timestamp })
}

// classifyAll returns a copy of the run in which no interval is pending.
func (r *run) classifyAll() *run {
	clone := *r
	clone.Buckets = slices.Clone(r.Buckets)
	for clone.PendingCount > 0 {
		clone.classifyNext()
	}
	return &clone
}
