// Package loss reports non-finite losses, overflows, spikes, divergence and
// deviations from a baseline run, from a training log.
package loss

import (
	"fmt"
	"math"

	"monitord/detect"
	"monitord/detect/changepoint"
	"monitord/internal/alert"
	"monitord/internal/profile"
)

// Lengths, in logged steps.
const (
	// minOverflowSteps is the streak of overflows that raises an alert.
	minOverflowSteps = 5
	// A loss scale may fall until settledSteps steps have been applied, and for at
	// most maxSettlingSteps, which is enough to halve 2^32 down to 1.
	settledSteps     = 5
	maxSettlingSteps = 40
	// A line that covers many steps overflows when one in skippedShare was skipped.
	skippedShare = 10
)

// Detector raises one attempt's loss alerts.
type Detector struct {
	// StepCount counts the logged steps, of which LastStep is the newest.
	StepCount int64 `cbor:"Lines"`
	LastStep  int64 `cbor:"Last"`
	// NonFiniteCount counts the non-finite steps of the firing alert, and FiniteCount the finite ones since.
	NonFiniteCount int64 `cbor:"NaNs"`
	FiniteCount    int64 `cbor:"Calm"`
	// RunLength counts the consecutive non-finite steps, which began at RunOnset.
	RunLength int64          `cbor:"RunLength,omitempty"`
	RunOnset  alert.Position `cbor:"RunOnset,omitzero"`
	// IsRankLocal is set while the non-finite loss is that of a rank outside the job's series.
	IsRankLocal bool `cbor:"IsRankLocal,omitempty"`

	Overflows changepoint.Streak `cbor:"Overflows"`
	// CleanCount counts the steps without an overflow, and Scale is the newest loss scale.
	CleanCount int64   `cbor:"Clean"`
	Scale      float64 `cbor:"Scale"`

	Level    levelCheck    `cbor:"Level"`
	Baseline baselineCheck `cbor:"Baseline"`
}

// Kind implements detect.Detector.
func (*Detector) Kind() alert.Kind { return alert.Loss }

// Observe implements detect.Detector.
func (d *Detector) Observe(c *detect.Context) {
	step := c.LogStep
	if step.Supplement && step.Loss == nil {
		return
	}
	if !step.Supplement || step.Step != d.LastStep {
		d.StepCount++
	}
	d.checkNonFinite(c, false)
	d.checkOverflows(c)
	if step.Loss != nil && isFinite(*step.Loss) && !step.PolicyLoss {
		d.Level.observe(c, *step.Loss)
	}
	key := step.Step
	if c.Settings.Loss.BaselineInOrder {
		key = d.StepCount
	}
	d.Baseline.observe(c, key, step.Loss)
	d.LastStep = step.Step
}

// Finish implements detect.Finisher.
func (d *Detector) Finish(c *detect.Context) {
	if d.StepCount > 0 && len(c.Settings.Loss.Baseline) > 0 && d.Baseline.ComparedCount == 0 {
		raiseUnchecked(c)
	}
}

func (d *Detector) checkOverflows(c *detect.Context) {
	const key = "loss overflow"
	step := c.LogStep
	overflow := step.LossScale != nil && isNonFinite(step.GradNorm)
	if step.Overflow != nil {
		overflow = *step.Overflow && (step.Skipped == 0 || step.Skipped*skippedShare >= step.Step-d.LastStep)
	}
	falling := step.LossScale == nil || *step.LossScale < d.Scale
	if step.LossScale != nil && isFinite(*step.LossScale) {
		d.Scale = *step.LossScale
	}
	if !overflow {
		d.CleanCount++
	}
	settling := falling && d.CleanCount < settledSteps && d.StepCount <= maxSettlingSteps
	// A NaN loss makes every step overflow, which is part of the same incident.
	if d.Overflows.Observe(overflow && !settling, minOverflowSteps, c.Now) && d.NonFiniteCount == 0 {
		finding := newFinding("loss scale", "overflow", map[string]float64{"overflowed_steps": float64(d.Overflows.HitCount)})
		finding.Summary = fmt.Sprintf("%d logged steps have overflowed or been skipped since step %d.",
			d.Overflows.HitCount, d.Overflows.Onset.Step)
		finding.Next = "check the loss scale, the learning rate and the gradient norm before that step."
		if d.Scale > 0 {
			finding.Evidence.Numbers["loss_scale"] = d.Scale
		}
		c.Raise(key, finding, d.Overflows.Onset)
	}
	if d.Overflows.Count == 0 {
		c.Resolve(key, "the optimizer no longer skips steps")
	}
}

func newFinding(subject, cause string, numbers map[string]float64) alert.Alert {
	return alert.Alert{
		Kind: alert.Loss, Severity: alert.Warning, Subject: subject, Bound: alert.UnknownBound, Cause: cause,
		Evidence: alert.Evidence{Numbers: numbers},
	}
}

func isFinite(v float64) bool { return !math.IsNaN(v) && !math.IsInf(v, 0) }

// HasNonFiniteLoss reports whether a logged step has a loss that is NaN or infinite.
func HasNonFiniteLoss(step *profile.LogStep) bool { return isNonFinite(step.Loss) }

// isNonFinite reports whether a value was printed and is NaN or infinite.
func isNonFinite(v *float64) bool { return v != nil && !isFinite(*v) }
