package sim

import (
	"slices"
	"time"
)

// FaultKind is the type of a Fault. Some kinds are benign events.
type FaultKind string

// The kinds of fault, with the fields of Fault that each one reads.
const (
	// Throttle makes every kernel take Factor times as long.
	Throttle FaultKind = "throttle"
	// SlowKernel makes the forward attention kernel take Factor times as long.
	SlowKernel FaultKind = "slow kernel"
	// SlowLoader adds Delay to the data loader.
	SlowLoader FaultKind = "slow loader"
	// SlowDispatch makes the host take Factor times as long for each launch.
	SlowDispatch FaultKind = "slow dispatch"
	// Pause stops the host for Delay, somewhere in the step, to collect garbage.
	Pause FaultKind = "pause"
	// SlowLink makes transfers take Factor times as long in the groups that contain one of Ranks and match Over.
	SlowLink FaultKind = "slow link"
	// Hang stops the host permanently, at a random op of step From.
	Hang FaultKind = "hang"
	// Kill stops every process at the same time in step From.
	Kill FaultKind = "kill"
	// Restart kills the job in step From, and resumes it from an earlier step
	// with new process ids.
	Restart FaultKind = "restart"
	// Silence stops the recording from step From, while the rank continues.
	Silence FaultKind = "silence"
	// NaNLoss makes a training log print a loss that is not a number.
	NaNLoss FaultKind = "nan loss"
	// Checkpoint saves for Delay at the step's end.
	Checkpoint FaultKind = "checkpoint"
	// Evaluation adds forward passes on all ranks at the step's end.
	Evaluation FaultKind = "evaluation"
)

// Links selects the groups that a SlowLink affects. The zero value is all.
type Links string

// The selections.
const (
	TensorLinks Links = "tp"
	DataLinks   Links = "dp"
	// RemoteLinks are those of groups that span hosts.
	RemoteLinks Links = "remote"
)

// Fault is an event that is injected into a job.
type Fault struct {
	Kind FaultKind
	// Ranks are the affected ranks; nil means all.
	Ranks []int
	// From is its first step, and Until the first without it, or zero for never.
	From, Until int
	// Every, when above 1, makes it happen only once per that many steps.
	Every int
	// Ramp, when set, is the number of steps over which Factor or Delay grows linearly to its value.
	Ramp int
	// Chance, when set, is its probability for each rank and step.
	Chance float64

	Factor float64
	Delay  time.Duration
	Over   Links
	// AtStepStart places a Hang before the first operation of the step, where it looks like a checkpoint in progress.
	AtStepStart bool
}

func (f *Fault) isActive(step int) bool {
	return step >= f.From && (f.Until == 0 || step < f.Until) && (step-f.From)%max(f.Every, 1) == 0
}

// strengthAt returns the fraction of the fault's full effect in a step.
func (f *Fault) strengthAt(step int) float64 {
	return min(float64(step-f.From+1)/float64(max(f.Ramp, 1)), 1)
}

func (f *Fault) factorAt(step int) float64 {
	if f.Ramp == 0 {
		return f.Factor
	}
	return 1 + (f.Factor-1)*f.strengthAt(step)
}

func (f *Fault) affects(rank int) bool { return f.Ranks == nil || slices.Contains(f.Ranks, rank) }

// slowsGroup reports whether f, a SlowLink, affects g.
func (f *Fault) slowsGroup(g *group) bool {
	fits := f.Over == "" || f.Over == RemoteLinks && g.remote || string(f.Over) == g.purpose
	return fits && slices.ContainsFunc(g.members, f.affects)
}

// hasFault reports whether a fault of this kind is active in a step.
func (j *Job) hasFault(kind FaultKind, step int) bool {
	return slices.ContainsFunc(j.Faults, func(f Fault) bool { return f.Kind == kind && f.isActive(step) })
}

// faultEffect is the effect of all faults on one rank in one step.
type faultEffect struct {
	device, attention, dispatch float64 // factors
	loader, checkpoint, pause   int64   // nanoseconds
	// pauseIndex is the index of the op that the pause precedes.
	pauseIndex int
}

func (j *Job) computeFaultEffect(rank, step, ops int) faultEffect {
	c := faultEffect{device: 1, attention: 1, dispatch: 1}
	for i := range j.Faults {
		f := &j.Faults[i]
		if !f.isActive(step) || !f.affects(rank) {
			continue
		}
		random := newRandom(j.Seed, faultSeed, rank, step, f.From)
		if f.Chance > 0 && random.uniform() >= f.Chance {
			continue
		}
		delay := int64(f.strengthAt(step) * float64(f.Delay) * (1 + 0.1*random.signed()))
		switch f.Kind {
		case Throttle:
			c.device *= f.factorAt(step)
		case SlowKernel:
			c.attention *= f.factorAt(step)
		case SlowDispatch:
			c.dispatch *= f.factorAt(step)
		case SlowLoader:
			c.loader += delay
		case Checkpoint:
			c.checkpoint += delay
		case Pause:
			c.pause, c.pauseIndex = delay, random.intN(ops)
		case Hang:
			c.pause, c.pauseIndex = infinity, random.intN(ops)
			if f.AtStepStart {
				c.pauseIndex = 0
			}
		default: // the other kinds do not act on one rank's timing
		}
	}
	return c
}
