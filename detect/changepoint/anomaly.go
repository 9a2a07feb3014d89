package changepoint

import "math"

// costDecay is the weight that the cost totals keep at each affected step.
const costDecay = 0.995

// Anomaly is a detected change, from its onset to its recovery.
type Anomaly struct {
	Onset Sample `cbor:"Onset"`
	// LastIndex is the Index of the latest affected step, and MaxGap the longest distance between two.
	LastIndex     int `cbor:"Last"`
	MaxGap        int `cbor:"Gap"`
	AffectedSteps int `cbor:"Affected"`
	// RecoveryScore is the CUSUM of the effects below the reference value.
	RecoveryScore float64 `cbor:"Calm"`
	// HealthyStepTime is the step time before the onset, or zero if unknown.
	HealthyStepTime float64 `cbor:"Usual"`
	// LostTime and TotalTime are exponentially decayed sums since the onset, in nanoseconds.
	LostTime  float64 `cbor:"Lost"`
	TotalTime float64 `cbor:"Total"`
}

// add counts an affected step, and the unaffected steps since the previous one.
func (a *Anomaly) add(s Sample) {
	lost := min(max(s.Excess, 0), 0.99*s.StepTime)
	healthy := s.StepTime - lost
	if a.HealthyStepTime > 0 {
		// The growth of the step time is the cost, as far as the subject's excess can account for it.
		healthy = a.HealthyStepTime
		lost = max(min(s.StepTime-healthy, 1.5*s.Excess), -s.Excess)
	}
	gap := s.Index - a.LastIndex
	a.LostTime = costDecay*a.LostTime + lost
	a.TotalTime = costDecay*a.TotalTime + lost + healthy*float64(gap)
	a.LastIndex = s.Index
	a.MaxGap = min(max(a.MaxGap, gap), WindowSteps)
	a.AffectedSteps++
}

// LostFraction returns the fraction of the time since the onset that the anomaly has cost, to four decimals.
func (a *Anomaly) LostFraction() float64 {
	if a.TotalTime <= 0 {
		return 0
	}
	return math.Round(max(a.LostTime/a.TotalTime, 0)*1e4) / 1e4
}
