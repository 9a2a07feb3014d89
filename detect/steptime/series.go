package steptime

import (
	"fmt"
	"slices"

	"monitord/detect/changepoint"
	"monitord/internal/alert"
	"monitord/internal/stat"
)

const (
	// The baseline holds baselineSteps healthy step times. Once it is full, only every
	// baselineInterval-th step is added, so that it does not follow a gradual slowdown.
	baselineSteps    = 31
	baselineInterval = 8
	// minSlowSteps is the number of slow steps in a row that make a regression.
	minSlowSteps = 5
	// rebaselineSteps is the number of steps in a row with other work, or a shorter
	// time, after which the baseline is discarded.
	rebaselineSteps = 20

	alertKey        = string(alert.StepRegression)
	recoveredReason = "the step time is back at its baseline"
)

type baselineStep struct {
	Ordinal  int     `cbor:"Frame"`
	StepTime float64 `cbor:"Duration"`
}

// series tests a sequence of step times, in nanoseconds, against their own baseline.
type series struct {
	Baseline []baselineStep `cbor:"Usual"`
	// Latest holds the last minSlowSteps step times.
	Latest []float64            `cbor:"Latest"`
	Noise  changepoint.Noise    `cbor:"Noise"`
	Change changepoint.Detector `cbor:"Trend"`
	// FasterSteps counts the steps in a row that were significantly faster than the baseline.
	FasterSteps int `cbor:"Faster"`

	// median caches the median of all of Baseline, or is zero.
	median float64
}

// StepTimeBefore implements detect.StepBaseline.
func (s *series) StepTimeBefore(ordinal int) float64 {
	if len(s.Baseline) < changepoint.MinHits || s.Baseline[len(s.Baseline)-1].Ordinal >= ordinal {
		return s.computeMedianBefore(ordinal)
	}
	if s.median == 0 {
		s.median = s.computeMedianBefore(ordinal)
	}
	return s.median
}

func (s *series) computeMedianBefore(ordinal int) float64 {
	stepTimes := make([]float64, 0, baselineSteps)
	for _, step := range s.Baseline {
		if step.Ordinal < ordinal {
			stepTimes = append(stepTimes, step.StepTime)
		}
	}
	if len(stepTimes) < changepoint.MinHits {
		return 0
	}
	return stat.Median(stepTimes)
}

// RecentStepTime implements detect.StepBaseline.
func (s *series) RecentStepTime(current float64) float64 {
	return stat.Median(append(slices.Clone(s.Latest[max(0, len(s.Latest)-2):]), current))
}

// observe adds a step time, and sets t.StdDev. While isExplained is set, a step
// neither starts a regression nor enters the baseline.
func (s *series) observe(sample changepoint.Sample, t *changepoint.Thresholds, isExplained bool) changepoint.Outcome {
	if len(s.Latest) > 0 && !isExplained {
		previous := s.Latest[len(s.Latest)-1]
		// The clip keeps a regression or a recovery out of the noise estimate.
		s.Noise.Add(min(max(sample.StepTime, previous)/min(sample.StepTime, previous)-1, 4*t.MinEffect))
	}
	s.Latest = appendBounded(s.Latest, sample.StepTime, minSlowSteps)
	t.StdDev = s.Noise.StdDev() * changepoint.SmallSampleFactor(float64(2*s.Noise.Count))
	if expected := s.StepTimeBefore(sample.Ordinal); expected > 0 && (!isExplained || s.Change.Active != nil) {
		sample.Effect, sample.Excess = sample.StepTime/expected-1, sample.StepTime-expected
	}
	s.FasterSteps++
	if !t.IsSignificant(-sample.Effect) {
		s.FasterSteps = 0
	}
	// A short baseline may be warm-up, so fewer fast steps replace it than a long one.
	if s.FasterSteps >= min(max(minSlowSteps, len(s.Baseline)-s.FasterSteps), rebaselineSteps) {
		s.Baseline = nil
		s.FasterSteps = 0
	}
	isDue := len(s.Baseline) < baselineSteps || sample.Ordinal%baselineInterval == 0
	if isDue && !isExplained && s.Change.Active == nil && !t.IsSignificant(sample.Effect) {
		s.Baseline = appendBounded(s.Baseline, baselineStep{sample.Ordinal, sample.StepTime}, baselineSteps)
		s.median = 0
	}
	return s.Change.Observe(sample, t, s.StepTimeBefore)
}

// appendBounded appends value, and drops the oldest elements beyond maxLength.
func appendBounded[T any](list []T, value T, maxLength int) []T {
	return append(list[max(0, len(list)+1-maxLength):], value)
}

// describeRegression returns the finding for the active anomaly, from step times alone.
func (s *series) describeRegression(onset alert.Position) alert.Alert {
	anomaly := s.Change.Active
	lostFraction := anomaly.LostFraction()
	stepTime := anomaly.HealthyStepTime / (1 - min(lostFraction, 0.999))
	finding := alert.Alert{
		Kind: alert.StepRegression, Severity: alert.Warning, Subject: "job", Bound: alert.UnknownBound,
		Cause: "step time", LostFraction: lostFraction,
		Next: "look for what changed for all ranks at that step: " +
			"the data, the batch or sequence size, power limits, or shared storage and network.",
		Evidence: alert.Evidence{Numbers: map[string]float64{
			"step_ms": alert.RoundMillis(stepTime), "usual_step_ms": alert.RoundMillis(anomaly.HealthyStepTime),
		}},
	}
	finding.AddSentences(
		fmt.Sprintf("The whole job is slower since step %d: a step takes %s, up from %s.",
			onset.Step, alert.FormatNanos(stepTime), alert.FormatNanos(anomaly.HealthyStepTime)),
		alert.FormatCost(lostFraction, 0, 0))
	return finding
}
