// Package detect defines the contract between the detectors, one per subpackage,
// and the driver that runs them. Detection does no I/O and reads no clock.
package detect

import (
	"monitord/internal/alert"
	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
)

// WarmUpSteps is the number of an attempt's first steps that may compile and autotune.
const WarmUpSteps = join.WarmUpSteps

// Detector evaluates one attempt of one feed, and reports findings of one kind
// through Context.Raise and Context.Resolve. Its zero value must be ready to use,
// and its exported fields are its stored state.
type Detector interface {
	Kind() alert.Kind
	// Observe evaluates Context.Frame or Context.LogStep, whichever the detector is registered for.
	Observe(*Context)
}

// Finisher is a Detector with findings that are known only at the end of its input.
// Finish may be called more than once.
type Finisher interface {
	Finish(*Context)
}

// Context is the input of one evaluation. Detectors must not retain it.
type Context struct {
	Settings *Settings
	Job      *JobState
	// Feed owns the alerts that are raised through this Context.
	Feed profile.Feed
	// Now is the step under evaluation, at the event time of its end.
	Now alert.Position
	// Detectors holds the feed's detectors, in evaluation order.
	Detectors []Detector

	// LogStep is set when a step of the training log is evaluated. LogStepCount counts
	// the attempt's logged steps, that one included.
	LogStep      *profile.LogStep
	LogStepCount int

	// Run, Baseline and Pauses are set for a feed of frames.
	Run      *Run
	Baseline StepBaseline
	Pauses   PauseCounter

	// Frame is set when a frame is evaluated.
	Frame *join.Frame
	// IsTrainingStep is false for warm-up, checkpoint, evaluation and partial steps.
	IsTrainingStep bool
	// StepTime is the median step time of a training step, in nanoseconds.
	StepTime float64
	// LatestRecordTime returns the event time of a rank's latest record, or zero.
	LatestRecordTime func(rank int) int64

	// Stages holds the comparable ranks of each pipeline stage, by ascending self time.
	// MaxExcess is the largest significant excess of a rank over its peers, in
	// nanoseconds. The slowrank detector sets both for the detectors that follow it.
	Stages    [][]*RankTime
	MaxExcess float64
	// From collectives alone, slowrank also sets IsSlowdownSustained while some rank's self time
	// has been increased for several steps in a row, and lists the slowed ranks in Suspects.
	IsSlowdownSustained bool
	Suspects            []alert.Suspect
	// MaxStepTime bounds this one step's time where StepTime is a mean over several, or is zero.
	MaxStepTime float64
}

// FrameStart returns the frame's step, at the event time of its start.
func (c *Context) FrameStart() alert.Position {
	return alert.Position{Step: c.Frame.Step, Time: c.Frame.Start}
}

// Run describes the frames of one attempt of one feed, the current one included.
type Run struct {
	Attempt int `cbor:"Attempt"`
	// First is the start of the first frame, and Last the end of the latest.
	First alert.Position `cbor:"First"`
	Last  alert.Position `cbor:"Last"`
	// FrameCount counts all frames, and TrainingStepCount those of training steps.
	FrameCount        int `cbor:"Seen"`
	TrainingStepCount int `cbor:"Frames"`
	// RankCount is the largest number of ranks in a frame, and WorldSize the declared number.
	RankCount int `cbor:"Size"`
	WorldSize int `cbor:"World"`
}

// RankTime is one rank's self time in a frame, and what it is compared with. Times are nanoseconds.
type RankTime struct {
	*join.RankStep
	// Self is the time not spent waiting for other ranks, and SelfLowerBound the part
	// of it that cannot be an unrecorded wait. Peers are measured by the first and a
	// candidate by the second, so that lost records cause no false positive.
	Self, SelfLowerBound float64
	// Expected is the self time of the rank's peers or, failing that, of its own baseline.
	Expected float64
	// IsOnlyRank is set in a job of one rank.
	IsOnlyRank bool
	// IsElevated is set when the rank is reported as slow, or exceeded the minimum effect in this step.
	IsElevated bool
}

// Excess returns the self time above the expected one.
func (r *RankTime) Excess() float64 { return r.Self - r.Expected }

// StepBaseline describes a feed's healthy steps. The steptime detector maintains it.
type StepBaseline interface {
	// StepTimeBefore returns the median healthy step time before the training step
	// with the given ordinal, or zero if there are too few.
	StepTimeBefore(ordinal int) float64
	// RecentStepTime returns the median of current and the two step times before it.
	RecentStepTime(current float64) float64
	// HealthyStep returns a healthy step of a pipeline stage's median rank, or nil.
	HealthyStep(stage int) *model.StepSummary
}

// PauseCounter totals the transient host pauses that raised no slow_rank alert.
type PauseCounter interface {
	// CountPauses returns their number, the number of ranks that had one, and their
	// total excess in nanoseconds.
	CountPauses() (pauseCount, rankCount int, excess float64)
}
