package steptime

import (
	"monitord/detect"
	"monitord/detect/changepoint"
	"monitord/internal/alert"
)

// A log's step times include evaluations and other unmarked pauses, so a regression
// must be logFloorFactor times as large as in a profile, and last logMinSlowSteps lines.
const (
	logFloorFactor  = 2
	logMinSlowSteps = 10
)

// LogDetector raises step_regression alerts from a training log's step times.
type LogDetector struct {
	series
}

// Kind implements detect.Detector.
func (*LogDetector) Kind() alert.Kind { return alert.StepRegression }

// HasStepTimes reports whether the log has stated a step time after its warm-up.
func (d *LogDetector) HasStepTimes() bool { return d.Latest != nil }

// Observe implements detect.Detector.
func (d *LogDetector) Observe(c *detect.Context) {
	if c.LogStep.StepTime <= 0 || c.LogStepCount <= detect.WarmUpSteps {
		return
	}
	t := changepoint.Thresholds{MinEffect: logFloorFactor * c.Settings.RegressionFloor, ConsecutiveHits: logMinSlowSteps}
	sample := changepoint.Sample{At: c.Now, StepTime: float64(c.LogStep.StepTime), Ordinal: c.LogStepCount}
	switch d.observe(sample, &t, c.HasLocalizedFault()) {
	case changepoint.Affected:
		if onset := d.Change.Active.Onset.At; !c.IsInhibited(alert.StepRegression, onset.Step) {
			c.Raise(alertKey, d.describeRegression(onset), onset)
		}
	case changepoint.Recovered:
		c.Resolve(alertKey, recoveredReason)
	case changepoint.Unchanged, changepoint.Outlier:
	}
}
