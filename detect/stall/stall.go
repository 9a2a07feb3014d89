// Package stall reports a job in which one host activity keeps most devices idle.
package stall

import (
	"fmt"
	"slices"
	"time"

	"monitord/detect"
	"monitord/detect/changepoint"
	"monitord/internal/alert"
	"monitord/internal/model"
)

const (
	// dispatchFactor multiplies StallShare for idle time that no host range explains.
	dispatchFactor = 2.5
	// minStalledSteps is the streak that raises an alert. Compilation and dispatch are
	// slow during warm-up, so they need minWarmUpCauseSteps.
	minStalledSteps     = 3
	minWarmUpCauseSteps = 12
	// shareWindow is the time constant of the reported share, in steps.
	shareWindow = 32

	alertKey = string(alert.Stall)
)

var (
	// markedCauses are the causes that a host range identifies.
	markedCauses = []string{model.CauseLoader, model.CauseGC, model.CauseCompile, model.CauseMemory}
	allCauses    = append(slices.Clone(markedCauses), model.CauseDispatch)
)

// Detector raises stall alerts.
type Detector struct {
	Streak changepoint.Streak `cbor:"Streak"`
	Cause  string             `cbor:"Cause"`
	// Share is the running mean of the fraction of the step that Cause stalls.
	Share float64 `cbor:"Share"`
}

// Kind implements detect.Detector.
func (*Detector) Kind() alert.Kind { return alert.Stall }

// Observe implements detect.Detector.
func (d *Detector) Observe(c *detect.Context) {
	if !c.IsTrainingStep {
		return
	}
	cause, share, score := findTopCause(c)
	isStalled := score >= c.Settings.StallShare/2 // hysteresis
	if c.Firing(alertKey) == nil {
		isStalled = score >= c.Settings.StallShare && !c.IsInhibited(alert.Stall, c.Frame.Step) && !isSlowRankOnly(c)
	}
	minLength := minStalledSteps
	if cause == model.CauseCompile || cause == model.CauseDispatch {
		minLength = minWarmUpCauseSteps
	}
	if !d.Streak.Observe(isStalled, minLength, c.FrameStart()) {
		if d.Streak.Count == 0 {
			*d = Detector{}
			c.Resolve(alertKey, "the devices' idle time is below the threshold again")
		}
		return
	}
	if d.Share == 0 || cause != d.Cause {
		d.Cause, d.Share = cause, share
	}
	d.Share += (share - d.Share) / float64(min(d.Streak.HitCount, shareWindow))
	d.raiseStall(c)
}

func (d *Detector) raiseStall(c *detect.Context) {
	onset := d.Streak.Onset
	if int64(c.Run.TrainingStepCount) == d.Streak.HitCount {
		onset = c.Run.First
	}
	finding := alert.Alert{
		Kind: alert.Stall, Severity: alert.Warning, Subject: "job", Bound: alert.HostBound, Cause: d.Cause,
		LostFraction: alert.Round(min(d.Share, 1)),
		Next:         alert.Remediation(alert.HostBound, d.Cause),
		Evidence: alert.Evidence{Numbers: map[string]float64{
			"held_fraction": alert.Round(d.Share), "step_ms": alert.RoundMillis(c.StepTime),
		}},
	}
	finding.AddSentences(
		fmt.Sprintf("The whole job is host-bound since step %d.", onset.Step),
		fmt.Sprintf("%s stalls it for %s of each step (%s).",
			alert.DescribeHostCause(d.Cause), alert.FormatPercent(d.Share), alert.FormatNanos(d.Share*c.StepTime)))
	c.Raise(alertKey, finding, onset)
}

// findTopCause returns the cause with the highest score in any stage. The score is
// its share of the step, divided by dispatchFactor for dispatch.
func findTopCause(c *detect.Context) (cause string, share, score float64) {
	for _, stage := range c.Stages {
		isSmall := 4*len(stage)*len(c.Stages) < len(c.Frame.Ranks) // under a quarter of the mean size
		isSlowRank := len(stage) == 1 && stage[0].IsElevated       // slower than its baseline, unlike the job
		if len(stage) == 0 || isSmall || isSlowRank {
			continue
		}
		for _, candidate := range allCauses {
			candidateShare := measureStalledShare(stage, candidate, c.StepTime)
			candidateScore := candidateShare
			if candidate == model.CauseDispatch {
				candidateScore /= dispatchFactor
			}
			if candidateScore > score {
				cause, share, score = candidate, candidateShare, candidateScore
			}
		}
	}
	return cause, share, score
}

// isSlowRankOnly reports whether every stage has one rank and one of them is reported as slow.
func isSlowRankOnly(c *detect.Context) bool {
	hasPeers := slices.ContainsFunc(c.Stages, func(stage []*detect.RankTime) bool { return len(stage) > 1 })
	return !hasPeers && c.Level(alert.SlowRank) == detect.Detected
}

// measureStalledShare returns the fraction of stepTime for which cause stalls three quarters of a stage.
func measureStalledShare(stage []*detect.RankTime, cause string, stepTime float64) float64 {
	idleTimes := make([]time.Duration, len(stage))
	for i, r := range stage {
		idleTimes[i] = measureIdleTime(r, cause)
	}
	slices.Sort(idleTimes)
	stalled := idleTimes[(len(stage)-1)/4]
	if cause == model.CauseLoader {
		// If all loaders are slow, the idle time overlaps with waiting on all ranks but the slowest.
		stalled = max(stalled, idleTimes[len(stage)-1]-measureLoaderSpread(stage))
	}
	return float64(stalled) / stepTime
}

// measureLoaderSpread returns the longest loader time minus the lower quartile, or zero if they count as equal.
func measureLoaderSpread(stage []*detect.RankTime) time.Duration {
	times := make([]time.Duration, len(stage))
	for i, r := range stage {
		times[i] = r.Loader
	}
	slices.Sort(times)
	quartile, longest := times[(len(times)-1)/4], times[len(times)-1]
	if detect.HostTimeTolerance*float64(quartile) >= float64(longest) {
		return 0
	}
	return longest - quartile
}

func measureIdleTime(r *detect.RankTime, cause string) time.Duration {
	if cause != model.CauseDispatch {
		return model.TimeOf(r.IdleIn, cause)
	}
	// Without launches, or without the collectives of a job that has them, idle time may be waiting.
	if !r.Capabilities.Has(model.HasLaunches) || !r.Capabilities.Has(model.HasComm) && !r.IsOnlyRank {
		return 0
	}
	idle := r.Idle() - r.ScheduledIdle() - model.TimeOf(r.IdleIn, model.CauseQueued)
	for _, marked := range markedCauses {
		idle -= model.TimeOf(r.IdleIn, marked)
	}
	return idle
}
