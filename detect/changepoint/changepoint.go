// Package changepoint detects a persistent increase in a series of per-step effects.
//
// Two sequential tests run side by side. A run test accepts a few significant
// effects whose pattern is improbable at the observed rate of transient outliers.
// A clipped one-sided CUSUM accepts a long series of effects that are each within
// the noise. After a detection, a second CUSUM in the other direction detects recovery.
package changepoint

import (
	"math"
	"slices"

	"monitord/internal/alert"
)

const (
	// WindowSteps is the number of steps for which a Detector keeps a sample.
	WindowSteps = 24
	// MinHits is the smallest number of significant effects (hits) that the run test accepts.
	MinHits = 3
	// MinRecoverySteps is the smallest number of unaffected steps that end an anomaly.
	MinRecoverySteps = 5

	// cusumLimit is the CUSUM's decision threshold, in standard deviations.
	cusumLimit = 20
	// A step adds at most maxIncrement to the CUSUM, and subtracts at most maxDecrement.
	maxIncrement = 2
	maxDecrement = 4

	// The run test's significance levels, without and with outliers among the other subjects.
	significanceWithoutOutliers = 1e-6
	significanceWithOutliers    = 3e-9
	// The prior outlier rate is one in that many steps. Pauses are the most frequent class.
	priorSteps      = 100
	pausePriorSteps = 30

	// recoveryHysteresis scales the reference value while an anomaly is active.
	recoveryHysteresis = 0.85
	// An anomaly ends after recoveryGapFactor times its longest gap without an affected step, if
	// its recovery score has reached minRecoveryScore or maxQuietSteps have passed. In a noisy job
	// healthy steps count as affected too, so a score of maxRecoveryScore ends it regardless.
	recoveryGapFactor  = 3
	minRecoveryScore   = cusumLimit / 2
	maxUnaffectedSteps = 4 * WindowSteps
	maxRecoveryScore   = 2 * maxIncrement * WindowSteps
)

// Class separates effects that cannot have one cause, so that outliers of one
// class neither add to nor mask a fault of another.
type Class uint8

// The classes. Their values are stored.
const (
	ClassDefault Class = iota
	ClassLoader
	ClassPause
	ClassCount
)

// Sample is one step of a subject.
type Sample struct {
	At alert.Position `cbor:"At"`
	// Index counts the subject's evaluated steps. Observe sets it.
	Index int `cbor:"Index"`
	// Effect is the excess as a fraction of the expected value.
	Effect float64 `cbor:"Effect"`
	// Excess and StepTime are nanoseconds.
	Excess   float64 `cbor:"Excess"`
	StepTime float64 `cbor:"Duration"`
	// Ordinal counts the feed's training steps.
	Ordinal int   `cbor:"Frame"`
	Class   Class `cbor:"Cause"`
	// HitFrameCount counts the feed's earlier frames in which any subject had a hit.
	HitFrameCount int `cbor:"Struck"`
}

// Outcome is the result of one step.
type Outcome uint8

// The outcomes.
const (
	Unchanged Outcome = iota
	// Affected: an anomaly is active, and this step is part of it.
	Affected
	// Outlier: the previous step was a transient outlier.
	Outlier
	// Recovered: the anomaly has ended.
	Recovered
)

// Detector tests one subject: a rank, a group or a job. The zero value is ready to use.
type Detector struct {
	StepCount int `cbor:"Steps"`
	// Samples holds the steps of the last WindowSteps whose effect exceeded the minimum.
	Samples []Sample `cbor:"Samples,omitempty"`
	// Cusum is the cumulative sum, and CusumStart the Index at which it left zero.
	Cusum      float64 `cbor:"Sum,omitempty"`
	CusumStart int     `cbor:"SumFrom,omitempty"`
	// Active is set from a detection until the recovery.
	Active *Anomaly `cbor:"Case,omitempty"`
}

// Observe adds the next step. On a detection it calls stepTimeBefore with the onset's
// Ordinal for the healthy step time, which is zero if unknown.
func (d *Detector) Observe(s Sample, t *Thresholds, stepTimeBefore func(ordinal int) float64) Outcome {
	d.StepCount++
	s.Index = d.StepCount
	if d.Active != nil {
		return d.observeActive(s, t)
	}
	if d.Cusum == 0 {
		d.CusumStart = d.StepCount
	}
	d.Cusum = max(d.Cusum+t.cusumIncrement(s.Effect, t.referenceValue()), 0)
	if len(d.Samples) > 0 && d.Samples[0].Index <= d.StepCount-WindowSteps {
		d.Samples = slices.Delete(d.Samples, 0, 1)
	}
	outcome := Unchanged
	if previous := d.PreviousSample(); previous != nil && t.isTransient(previous, s.Effect) {
		outcome = Outlier
	}
	if s.Effect <= t.MinEffect {
		return outcome
	}
	d.Samples = append(d.Samples, s)
	first := d.findSignificantRun(t)
	if first < 0 && d.Cusum >= t.decisionLimit() {
		first = slices.IndexFunc(d.Samples, func(s Sample) bool { return s.Index >= d.CusumStart })
	}
	if first < 0 {
		return outcome
	}
	onset := d.Samples[first]
	d.Active = &Anomaly{Onset: onset, LastIndex: onset.Index - 1, HealthyStepTime: stepTimeBefore(onset.Ordinal)}
	for _, s := range d.Samples[first:] {
		d.Active.add(s)
	}
	d.Samples = nil
	d.Cusum = 0
	return Affected
}

// PreviousSample returns the sample of the step before the latest, or nil if its
// effect did not exceed the minimum. After the outcome Outlier it is the outlier.
func (d *Detector) PreviousSample() *Sample {
	for i := len(d.Samples) - 1; i >= 0 && d.Samples[i].Index >= d.StepCount-1; i-- {
		if d.Samples[i].Index == d.StepCount-1 {
			return &d.Samples[i]
		}
	}
	return nil
}

// IsElevated reports whether an anomaly is active or the latest effect exceeded the minimum.
func (d *Detector) IsElevated() bool {
	return d.Active != nil || len(d.Samples) > 0 && d.Samples[len(d.Samples)-1].Index == d.StepCount
}

// IsAccumulating reports whether no anomaly is active, the latest effect exceeded
// the minimum, and the CUSUM has reached the equivalent of MinHits hits.
func (d *Detector) IsAccumulating() bool {
	return d.Active == nil && d.Cusum >= MinHits*maxIncrement && d.IsElevated()
}

// findSignificantRun returns the index in Samples at which a significant series
// of hits starts that ends with the latest sample, or -1.
func (d *Detector) findSignificantRun(t *Thresholds) int {
	latest := &d.Samples[len(d.Samples)-1]
	if !t.IsSignificant(latest.Effect) {
		return -1
	}
	rate, significance := t.outlierRate(latest.Class)
	hitCount, laterIndex, maxGap, isPeriodic, totalEffect := 0, d.StepCount, 0, true, 0.0
	for i, s := range slices.Backward(d.Samples) {
		if !t.IsSignificant(s.Effect) || s.Class != latest.Class {
			continue
		}
		hitCount++
		gap := laterIndex - s.Index
		isPeriodic = isPeriodic && (hitCount <= 2 || gap == maxGap)
		maxGap = max(maxGap, gap)
		laterIndex = s.Index
		totalEffect += s.Effect

		span := d.StepCount - s.Index + 1
		// Step numbers, unlike indexes, also count the steps that were not evaluated.
		if t.IgnoresIntermittent && latest.At.Step-s.At.Step >= int64(hitCount) {
			break
		}
		if hitCount < max(MinHits+t.ExtraHits, t.ConsecutiveHits) || totalEffect < t.MinEffect*float64(span) {
			continue
		}
		// With ExtraHits, the subject must have a hit in two thirds of the frames that had any.
		if t.ExtraHits > 0 && 3*hitCount < 2*(latest.HitFrameCount-s.HitFrameCount+1) {
			continue
		}
		isSignificant := span == hitCount
		if t.ConsecutiveHits == 0 {
			probability := countHitPatterns(hitCount, span, isPeriodic) * math.Pow(rate, float64(hitCount))
			isSignificant = probability <= significance || span == hitCount && probability <= t.ConsecutiveSignificance
		}
		if isSignificant {
			return d.extendOnset(i, maxGap, t)
		}
	}
	return -1
}

// countHitPatterns returns the number of patterns of hitCount hits within span
// steps that the run test would accept as readily: its Bonferroni factor.
func countHitPatterns(hitCount, span int, isPeriodic bool) float64 {
	switch {
	case hitCount == span:
		return 1
	case isPeriodic:
		return WindowSteps / 2
	}
	count := float64(WindowSteps * WindowSteps / 2) // up to two hits may be the subject's own outliers
	for k := 1; k < hitCount; k++ {
		count *= float64(span-k) / float64(k)
	}
	return count
}

// extendOnset moves first back over the samples that are at most maxGap steps
// apart, and significant or at least half as large as their successor.
func (d *Detector) extendOnset(first, maxGap int, t *Thresholds) int {
	for first > 0 {
		earlier, onset := &d.Samples[first-1], &d.Samples[first]
		if onset.Index-earlier.Index > maxGap || !t.IsSignificant(earlier.Effect) && earlier.Effect < onset.Effect/2 {
			break
		}
		first--
	}
	return first
}

// observeActive adds a step while an anomaly is active.
func (d *Detector) observeActive(s Sample, t *Thresholds) Outcome {
	a := d.Active
	reference := recoveryHysteresis * t.referenceValue()
	a.RecoveryScore = max(a.RecoveryScore-t.cusumIncrement(s.Effect, reference), 0)
	// An insignificant effect below a third of the onset's does not prolong the anomaly.
	if s.Effect > reference && (t.IsSignificant(s.Effect) || s.Effect > a.Onset.Effect/3) {
		if t.IsSignificant(s.Effect) {
			a.RecoveryScore = 0
		}
		a.add(s)
		return Affected
	}
	unaffectedSteps := d.StepCount - a.LastIndex
	isGapLongEnough := unaffectedSteps >= max(MinRecoverySteps, recoveryGapFactor*a.MaxGap)
	if isGapLongEnough && (a.RecoveryScore >= minRecoveryScore || unaffectedSteps >= maxUnaffectedSteps) ||
		a.RecoveryScore >= maxRecoveryScore {
		d.Active = nil
		return Recovered
	}
	return Unchanged
}
