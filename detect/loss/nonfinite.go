package loss

import (
	"fmt"

	"monitord/detect"
	"monitord/internal/alert"
	"monitord/internal/profile"
)

const (
	nonFiniteKey = "loss nan"
	// nanRecoverySteps finite losses end a NaN alert, so that recurring ones are one incident.
	nanRecoverySteps = 20
	// A run of non-finite values is critical from minLastingLines logged steps that span minLastingSteps steps.
	minLastingLines = 3
	minLastingSteps = 5
	// maxScalerSkips is the number of consecutive logged steps that an unlogged loss scaler
	// may skip. Within the first maxSettlingSteps steps, it may skip all.
	maxScalerSkips = 4
)

// CheckNonFinite evaluates c.LogStep for a rank whose losses are not part of the job's series.
func (d *Detector) CheckNonFinite(c *detect.Context) { d.checkNonFinite(c, true) }

// hasAppliedNonFiniteNorm reports whether a non-finite gradient norm may have reached the weights. A loss scaler skips such a step.
func hasAppliedNonFiniteNorm(step *profile.LogStep) bool {
	if step.Overflow != nil {
		return !*step.Overflow && isNonFinite(step.GradNorm)
	}
	return step.LossScale == nil && isNonFinite(step.GradNorm)
}

func (d *Detector) checkNonFinite(c *detect.Context, isRankLocal bool) {
	step := c.LogStep
	quantity, value := "loss", step.Loss
	if !isNonFinite(value) && hasAppliedNonFiniteNorm(step) {
		quantity, value = "gradient norm", step.GradNorm
	}
	if !isNonFinite(value) {
		// Only the stream that had the non-finite loss can show a recovery.
		if (step.Loss != nil || step.GradNorm != nil) && (isRankLocal == d.IsRankLocal || d.NonFiniteCount == 0) {
			d.recordFiniteStep(c)
		}
		return
	}
	if d.RunLength == 0 {
		d.RunOnset = c.Now
	}
	d.RunLength++
	isSettling := step.Step <= maxSettlingSteps && d.RunLength == d.StepCount
	if step.ScalerUnknown && !isNonFinite(step.Loss) && d.NonFiniteCount == 0 && (d.RunLength <= maxScalerSkips || isSettling) {
		return
	}
	d.NonFiniteCount = max(d.NonFiniteCount+1, d.RunLength)
	d.FiniteCount, d.IsRankLocal = 0, isRankLocal

	finding := newFinding("loss value", "nan", map[string]float64{"non_finite_steps": float64(d.NonFiniteCount)})
	finding.Summary = fmt.Sprintf("The %s is %v at step %d.", quantity, *value, step.Step)
	finding.Next = "check that step's data and gradient norm; if it lasts, restart from the checkpoint before it."
	previous := c.Firing(nonFiniteKey)
	if d.RunLength >= minLastingLines && step.Step-d.RunOnset.Step+1 >= minLastingSteps {
		finding.Severity = alert.Critical
		finding.Summary = fmt.Sprintf("The %s has not been finite since step %d.", quantity, d.RunOnset.Step)
		finding.Next = "stop the job, which no longer learns, and restart it from a checkpoint before that step."
	} else if previous != nil {
		finding.Summary, finding.Next = previous.Summary, previous.Next
	}
	c.Raise(nonFiniteKey, finding, d.RunOnset)
}

func (d *Detector) recordFiniteStep(c *detect.Context) {
	d.RunLength = 0
	d.FiniteCount++
	if d.NonFiniteCount > 0 && d.FiniteCount >= nanRecoverySteps {
		d.NonFiniteCount, d.IsRankLocal = 0, false
		c.Resolve(nonFiniteKey, "the loss is finite again")
	}
}
