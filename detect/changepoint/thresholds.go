package changepoint

import "math"

// longPauseFactor times MinEffect is the effect above which a pause counts as an outlier at any noise level.
const longPauseFactor = 5

// Thresholds parameterizes the tests for one step of one subject.
type Thresholds struct {
	// MinEffect is the smallest effect that is reported.
	MinEffect float64
	// StdDev is the standard deviation of a healthy subject's effect.
	StdDev float64
	// OutlierCount counts the other subjects' transient outliers in their StepCount steps.
	OutlierCount, StepCount float64
	// ConsecutiveHits, if set, replaces the run test's probability with that many hits in a row.
	ConsecutiveHits int
	// ConsecutiveSignificance is a minimum for the significance level of hits in consecutive steps.
	ConsecutiveSignificance float64
	// IgnoresIntermittent is set for a subject whose effects are harmless unless they occur in consecutive steps.
	IgnoresIntermittent bool
	// CusumLimit, if set, lowers the CUSUM's decision threshold.
	CusumLimit float64
	// ExtraHits is added to MinHits for estimates that another subject's fault can distort.
	ExtraHits int
}

// referenceValue returns the effect above which the CUSUM grows. Healthy subjects
// may differ permanently by two thirds of MinEffect.
func (t *Thresholds) referenceValue() float64 { return max(t.MinEffect, t.MinEffect*2/3+0.8*t.StdDev) }

// decisionLimit returns the value of the CUSUM at which a change is detected.
func (t *Thresholds) decisionLimit() float64 {
	if t.CusumLimit > 0 {
		return min(t.CusumLimit, cusumLimit)
	}
	return float64(max(cusumLimit, maxIncrement*t.ConsecutiveHits))
}

// IsSignificant reports whether effect exceeds both referenceValue + 2*StdDev and 4*StdDev.
func (t *Thresholds) IsSignificant(effect float64) bool {
	return effect > max(t.referenceValue()+2*t.StdDev, 4*t.StdDev)
}

// isTransient reports whether s was an outlier, given the next step's effect. A long
// pause counts even if it is insignificant, since the next one may be longer, and
// even if noise keeps nextEffect above MinEffect.
func (t *Thresholds) isTransient(s *Sample, nextEffect float64) bool {
	if s.Class == ClassPause && s.Effect > longPauseFactor*t.MinEffect {
		return nextEffect <= t.MinEffect || nextEffect < s.Effect/2 && !t.IsSignificant(nextEffect)
	}
	return nextEffect <= t.MinEffect && t.IsSignificant(s.Effect)
}

// cusumIncrement returns effect - reference in standard deviations, clipped.
func (t *Thresholds) cusumIncrement(effect, reference float64) float64 {
	if (t.ConsecutiveHits > 0 || t.IgnoresIntermittent) && effect < t.MinEffect/2 {
		return -maxDecrement // intermittent pauses must not add up to a persistent change
	}
	return max(min((effect-reference)/max(t.StdDev, t.MinEffect/100), maxIncrement), -maxDecrement)
}

// outlierRate returns an upper confidence bound on the probability of an outlier
// per step, and the significance level to use with it.
func (t *Thresholds) outlierRate(class Class) (rate, significance float64) {
	prior := float64(priorSteps)
	if class == ClassPause {
		prior = pausePriorSteps
	}
	rate = (t.OutlierCount + 2*math.Sqrt(t.OutlierCount) + 1) / (t.StepCount + prior)
	if t.OutlierCount > 0 {
		return rate, significanceWithOutliers
	}
	return rate, significanceWithoutOutliers
}
