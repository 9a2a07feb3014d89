// Package imbalance reports, at info severity, time that the workload's distribution
// costs: a heavy pipeline stage, uneven batches, or pauses that move between ranks.
package imbalance

import (
	"fmt"
	"slices"

	"monitord/detect"
	"monitord/internal/alert"
	"monitord/internal/model"
	"monitord/internal/stat"
)

const (
	// A stage is heavy after minHeavySteps steps in a row with heavyStageRatio times the lightest stage's compute.
	heavyStageRatio = 1.15
	minHeavySteps   = 6
	// Batches are uneven after minUnevenSteps steps, if the busiest rank changes in over minChangeRate of them.
	minUnevenSteps = 12
	minChangeRate  = 0.25
	// Pauses are reported from minPauseCount of them, on two ranks or more, that cost minPauseLoss.
	minPauseCount = 3
	minPauseLoss  = 0.005
	// meanWindow is the time constant of the running means, in steps.
	meanWindow = 32
	// updateInterval is the number of steps between two evaluations of a firing alert.
	updateInterval = 8
	// minBalancedEvaluations is the number of consecutive evaluations without a finding that resolve it.
	minBalancedEvaluations = 3

	alertKey = string(alert.Imbalance)
)

// Detector raises imbalance alerts. Times are nanoseconds.
type Detector struct {
	StepCount int `cbor:"Steps"`
	// StepTime is a running mean.
	StepTime float64 `cbor:"Duration"`
	// HeavySteps counts the steps in a row in which the stage whose lowest rank is HeavyRank was heavy.
	HeavySteps int `cbor:"Heavy"`
	HeavyRank  int `cbor:"HeavyRank"`
	// The largest, smallest and mean of the stages' median compute times in the latest step.
	MaxCompute  float64 `cbor:"Most"`
	MinCompute  float64 `cbor:"Least"`
	MeanCompute float64 `cbor:"Mean"`
	// Spread is the running mean of the compute time by which a stage's busiest rank exceeds its median.
	Spread float64 `cbor:"Spread"`
	// ChangeRate is the fraction of steps with a large spread on another rank than BusiestRank.
	ChangeRate  float64 `cbor:"Moves"`
	BusiestRank int     `cbor:"Busiest"`
	// IsOnHost is set for a job without a device.
	IsOnHost bool `cbor:"IsOnHost,omitempty"`
	// BalancedCount counts the consecutive evaluations of a firing alert that found no imbalance.
	BalancedCount int `cbor:"BalancedCount,omitempty"`
}

// Kind implements detect.Detector.
func (*Detector) Kind() alert.Kind { return alert.Imbalance }

// Level implements detect.LevelReporter for a heavy stage.
func (d *Detector) Level() detect.Level {
	if d.HeavySteps > 0 {
		return detect.Accumulating
	}
	return detect.NoEvidence
}

// Observe implements detect.Detector.
func (d *Detector) Observe(c *detect.Context) {
	d.addStep(c.Stages, c.Settings.SlowRankFloor)
	if c.IsTrainingStep {
		d.evaluate(c, false)
	}
}

// Finish implements detect.Finisher: a short profile's stage is heavy if it was so in every step.
func (d *Detector) Finish(c *detect.Context) { d.evaluate(c, true) }

func (d *Detector) addStep(stages [][]*detect.RankTime, floor float64) {
	var medians []float64
	var lowestRanks []int
	var isAboveBaseline []bool // the stage has slowed down, which the workload does not explain
	var spread, stepTime float64
	var busiestRank int
	for _, stage := range stages {
		if len(stage) == 0 || !hasWorkTime(stage[0]) {
			continue
		}
		d.IsOnHost = !stage[0].Capabilities.Has(model.HasDevice)
		median, busiest, lowestRank := summarizeStage(stage)
		medians, lowestRanks = append(medians, median), append(lowestRanks, lowestRank)
		isAboveBaseline = append(isAboveBaseline, stage[0].IsElevated && stage[0].Excess() > (heavyStageRatio-1)*stage[0].Expected)
		stepTime = float64(busiest.Duration)
		if excess := measureWork(busiest) - median; excess > spread {
			spread, busiestRank = excess, busiest.Rank
		}
	}
	if len(medians) == 0 || stepTime <= 0 || slices.Min(medians) <= 0 {
		return
	}
	d.StepCount++
	weight := 1 / float64(min(d.StepCount, meanWindow))
	if d.StepCount <= detect.WarmUpSteps+1 {
		d.StepTime = stepTime
	}
	d.StepTime += (min(stepTime, 2*d.StepTime) - d.StepTime) * weight
	d.Spread += (spread - d.Spread) * weight
	d.ChangeRate -= d.ChangeRate * weight
	if spread > floor*d.StepTime && busiestRank != d.BusiestRank {
		d.BusiestRank = busiestRank
		d.ChangeRate += weight
	}

	d.MaxCompute, d.MinCompute = slices.Max(medians), slices.Min(medians)
	d.MeanCompute = stat.Summarize(slices.Clone(medians)).Mean
	heaviest := slices.Index(medians, d.MaxCompute)
	heavyRank := lowestRanks[heaviest]
	switch {
	case d.MaxCompute < heavyStageRatio*d.MinCompute || isAboveBaseline[heaviest]:
		d.HeavySteps = 0
	case heavyRank != d.HeavyRank:
		d.HeavySteps = 1
	default:
		d.HeavySteps++
	}
	d.HeavyRank = heavyRank
}

// hasWorkTime reports whether the input separates work from waiting.
func hasWorkTime(r *detect.RankTime) bool {
	return r.Capabilities.Has(model.HasDevice) || r.Capabilities.Has(model.HasCompute|model.HasComm)
}

// measureWork returns the compute time. Without a device that includes Python code outside operators.
func measureWork(r *detect.RankTime) float64 {
	if r.Capabilities.Has(model.HasDevice) {
		return float64(r.Compute)
	}
	return r.Self - float64(model.TimeOf(r.IdleIn, model.CauseLoader)+model.TimeOf(r.IdleIn, model.CauseGC))
}

func (d *Detector) getBound() alert.Bound {
	if d.IsOnHost {
		return alert.HostBound
	}
	return alert.DeviceBound
}

// summarizeStage returns the lower median of the compute times, the rank with the most compute, and the lowest rank.
func summarizeStage(stage []*detect.RankTime) (median float64, busiest *detect.RankTime, lowestRank int) {
	times := make([]float64, len(stage))
	busiest, lowestRank = stage[0], stage[0].Rank
	for i, r := range stage {
		times[i] = measureWork(r)
		lowestRank = min(lowestRank, r.Rank)
		if times[i] > measureWork(busiest) {
			busiest = r
		}
	}
	slices.Sort(times)
	return times[(len(times)-1)/2], busiest, lowestRank
}

// evaluate raises the job's one alert, for the costliest cause.
func (d *Detector) evaluate(c *detect.Context, isFinal bool) {
	isFiring := c.Firing(alertKey) != nil
	if isFiring && c.Run.TrainingStepCount%updateInterval != 0 || c.IsInhibited(alert.Imbalance, c.Run.First.Step) {
		return
	}
	finding := d.findHeavyStage(isFinal)
	if uneven := d.findUnevenBatches(c.Settings.SlowRankFloor); uneven.LostFraction > finding.LostFraction {
		finding = uneven
	}
	if finding.Cause == "" {
		finding = d.findMovingPauses(c)
	}
	if finding.Cause == "" {
		if isFiring && !isFinal {
			d.observeBalanced(c)
		}
		return
	}
	d.BalancedCount = 0
	finding.Kind, finding.Severity, finding.Subject = alert.Imbalance, alert.Info, "job"
	finding.LostFraction = alert.Round(min(finding.LostFraction, 1))
	finding.AddSentences("No machine is at fault.", alert.FormatCost(finding.LostFraction, 0, 0))
	c.Raise(alertKey, finding, c.Run.First)
}

// observeBalanced resolves the alert after minBalancedEvaluations calls in a row.
func (d *Detector) observeBalanced(c *detect.Context) {
	d.BalancedCount++
	if d.BalancedCount >= minBalancedEvaluations {
		d.BalancedCount = 0
		c.Resolve(alertKey, "the work is balanced again")
	}
}

func (d *Detector) findHeavyStage(isFinal bool) alert.Alert {
	isAlwaysHeavy := d.HeavySteps > 0 && d.HeavySteps == d.StepCount
	if d.HeavySteps < minHeavySteps && (!isFinal || !isAlwaysHeavy) {
		return alert.Alert{}
	}
	finding := alert.Alert{
		Cause: "heavy stage", Bound: d.getBound(), LostFraction: (d.MaxCompute - d.MeanCompute) / d.StepTime,
		Next: "move layers from the heavy stage to the others.",
		Evidence: alert.Evidence{Numbers: map[string]float64{
			"heaviest_compute_ms": alert.RoundMillis(d.MaxCompute), "lightest_compute_ms": alert.RoundMillis(d.MinCompute),
		}},
	}
	finding.AddSentences(fmt.Sprintf("The pipeline stage that rank %d belongs to computes %s a step, and the lightest stage %s.",
		d.HeavyRank, alert.FormatNanos(d.MaxCompute), alert.FormatNanos(d.MinCompute)))
	return finding
}

func (d *Detector) findUnevenBatches(floor float64) alert.Alert {
	if d.StepCount < minUnevenSteps || d.ChangeRate <= minChangeRate || d.Spread <= floor*d.StepTime {
		return alert.Alert{}
	}
	finding := alert.Alert{
		Cause: "uneven batches", Bound: d.getBound(), LostFraction: d.Spread / d.StepTime,
		Next:     "balance the batches by tokens, or pack sequences to equal lengths.",
		Evidence: alert.Evidence{Numbers: map[string]float64{"excess_compute_ms": alert.RoundMillis(d.Spread)}},
	}
	finding.AddSentences(fmt.Sprintf("The rank with the most work changes from step to step, and computes on average "+
		"%s longer than its peers, as with uneven sequence lengths.", alert.FormatNanos(d.Spread)))
	return finding
}

func (d *Detector) findMovingPauses(c *detect.Context) alert.Alert {
	pauseCount, rankCount, excess := c.Pauses.CountPauses()
	totalTime := float64(c.Run.TrainingStepCount) * d.StepTime
	if pauseCount < minPauseCount || rankCount < 2 || totalTime <= 0 || excess < minPauseLoss*totalTime || excess > totalTime {
		return alert.Alert{}
	}
	finding := alert.Alert{
		Cause: "moving pauses", Bound: alert.HostBound, LostFraction: excess / totalTime,
		Next:     alert.Remediation(alert.HostBound, model.CauseGC),
		Evidence: alert.Evidence{Numbers: map[string]float64{"pauses": float64(pauseCount), "ranks": float64(rankCount)}},
	}
	finding.AddSentences(fmt.Sprintf("Pauses move from rank to rank: %d on %s in %s, as with garbage collection.",
		pauseCount, alert.FormatCount(rankCount, "rank"), alert.FormatCount(c.Run.TrainingStepCount, "step")))
	return finding
}
