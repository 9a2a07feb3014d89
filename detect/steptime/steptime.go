// Package steptime reports a job whose step time has grown with no rank or link at fault.
package steptime

import (
	"cmp"
	"slices"

	"monitord/detect"
	"monitord/detect/changepoint"
	"monitord/detect/diagnosis"
	"monitord/internal/alert"
	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/stat"
)

const (
	// An input without exact end times gives the step time only as a mean over
	// coarseWindow steps. One pause then lasts several steps, so more must be slow.
	coarseWindow       = 3
	coarseMinSlowSteps = 15
	// sameIncidentSteps is the largest distance between the onsets of a regression and of the fault that causes it.
	sameIncidentSteps = 12
	// referenceInterval is the number of steps between two updates of the reference steps.
	referenceInterval = 5
	// minSelfTimeShare is the part of the lost fraction by which self time must grow to be
	// the cause. It is below a half because a pipeline's rank computes for only part of the step.
	minSelfTimeShare = 1.0 / 3
)

// referenceStep is a healthy step of a stage's median rank, without its collectives.
type referenceStep struct {
	Summary  model.StepSummary `cbor:"Digest"`
	SelfTime float64           `cbor:"Own"`
}

// Detector raises step_regression alerts from frames. It implements detect.StepBaseline.
type Detector struct {
	series
	// CoarseTimes holds the last coarseWindow step times of an input without exact end times.
	CoarseTimes []float64 `cbor:"Coarse,omitempty"`
	// MeanMaxExcess is, for such an input, the running mean of the largest excess of any rank.
	MeanMaxExcess float64 `cbor:"Held,omitempty"`
	// OtherWorkSteps counts the steps in a row whose kernel count differs from the reference's.
	OtherWorkSteps int `cbor:"Other"`
	// References and NextReferences are indexed by stage. A step moves from the second
	// to the first after referenceInterval steps, so that it precedes any undetected onset.
	References     map[int]*referenceStep `cbor:"Older"`
	NextReferences map[int]*referenceStep `cbor:"Newer"`
	Diagnosis      diagnosis.Diagnosis    `cbor:"Why"`
}

// Kind implements detect.Detector.
func (*Detector) Kind() alert.Kind { return alert.StepRegression }

// HealthyStep implements detect.StepBaseline.
func (d *Detector) HealthyStep(stage int) *model.StepSummary {
	if step := d.References[stage]; step != nil {
		return &step.Summary
	}
	return nil
}

// Observe implements detect.Detector.
func (d *Detector) Observe(c *detect.Context) {
	stageIndex := slices.IndexFunc(c.Stages, func(stage []*detect.RankTime) bool { return len(stage) > 0 })
	if !c.IsTrainingStep || stageIndex < 0 {
		return
	}
	median := medianRank(c.Stages[stageIndex])
	if reference := d.HealthyStep(stageIndex); reference != nil &&
		!join.IsSimilarKernelCount(median.KernelCount, reference.KernelCount) {
		d.OtherWorkSteps++
		if d.OtherWorkSteps >= rebaselineSteps || c.Run.TrainingStepCount <= minSlowSteps {
			*d = Detector{}
			c.Resolve(alertKey, "the job's steps now run different work")
		}
		return
	}
	d.OtherWorkSteps = 0

	sample := c.NewSample(0, 0)
	if expected := d.StepTimeBefore(sample.Ordinal); expected > 0 {
		// One rank's excess is no job-wide slowdown.
		sample.StepTime = max(sample.StepTime-c.MaxExcess, min(sample.StepTime, expected))
	}
	t := changepoint.Thresholds{MinEffect: c.Settings.RegressionFloor, ConsecutiveHits: minSlowSteps}
	if !median.Capabilities.Has(model.HasCompute) && !median.Capabilities.Has(model.HasCommTimes) {
		d.CoarseTimes = appendBounded(d.CoarseTimes, sample.StepTime, coarseWindow)
		sample.StepTime = stat.Summarize(slices.Clone(d.CoarseTimes)).Mean
		sample.StepTime = min(sample.StepTime, cmp.Or(c.MaxStepTime, sample.StepTime)) // the mean outlasts a checkpoint
		t.ConsecutiveHits = coarseMinSlowSteps
		d.MeanMaxExcess += (findMaxExcess(c.Stages) - d.MeanMaxExcess) / coarseMinSlowSteps
	}
	switch d.observe(sample, &t, c.HasLocalizedFault()) {
	case changepoint.Affected:
		if c.HasLocalizedFaultNear(d.Change.Active.Onset.At.Step, sameIncidentSteps) {
			c.Resolve(alertKey, "a slow rank or link explains it")
		} else if c.Firing(alertKey) != nil || !d.isExplained(c) {
			d.raiseRegression(c)
		}
	case changepoint.Recovered:
		d.Diagnosis = diagnosis.Diagnosis{}
		c.Resolve(alertKey, recoveredReason)
	case changepoint.Unchanged, changepoint.Outlier:
		if !d.Change.IsElevated() && (d.References == nil || sample.Ordinal%referenceInterval == 0) {
			d.updateReferences(c.Stages)
		}
	}
}

func medianRank(stage []*detect.RankTime) *detect.RankTime { return stage[(len(stage)-1)/2] }

func findMaxExcess(stages [][]*detect.RankTime) (excess float64) {
	for _, stage := range stages {
		for _, r := range stage {
			excess = max(excess, r.Excess())
		}
	}
	return excess
}

func (d *Detector) updateReferences(stages [][]*detect.RankTime) {
	if d.References == nil {
		d.References, d.NextReferences = make(map[int]*referenceStep), make(map[int]*referenceStep)
	}
	for s, stage := range stages {
		if len(stage) == 0 || medianRank(stage).IsElevated {
			continue
		}
		median := medianRank(stage)
		next := &referenceStep{Summary: *median.StepSummary, SelfTime: median.Self}
		next.Summary.Collectives, next.Summary.Groups, next.Summary.Links, next.Summary.HostOps = nil, nil, nil, nil
		d.References[s] = cmp.Or(d.NextReferences[s], next)
		d.NextReferences[s] = next
	}
}

// isExplained reports whether single ranks' pauses account for half of the slowdown, or another kind inhibits it.
func (d *Detector) isExplained(c *detect.Context) bool {
	anomaly := d.Change.Active
	isPauses := !c.IsSlowdownSustained && 2*d.MeanMaxExcess > anomaly.LostFraction()*anomaly.HealthyStepTime
	return isPauses || c.IsInhibited(alert.StepRegression, anomaly.Onset.At.Step)
}

// findMostSlowedRank returns the rank whose self time exceeds its stage's reference most, or nil if there is
// no reference. Slow hosts show only on the rank that the others wait for, which can be in any stage.
func (d *Detector) findMostSlowedRank(stages [][]*detect.RankTime) (slowest *detect.RankTime) {
	var maxGrowth float64
	for s, stage := range stages {
		if len(stage) == 0 || d.References[s] == nil {
			continue
		}
		last := stage[len(stage)-1]
		if growth := last.SelfLowerBound - d.References[s].SelfTime; slowest == nil || growth > maxGrowth {
			slowest, maxGrowth = last, growth
		}
	}
	return slowest
}

// raiseRegression raises the alert, with the part of the step that has grown.
func (d *Detector) raiseRegression(c *detect.Context) {
	onset := c.Run.Onset(d.Change.Active.Onset)
	finding := d.describeRegression(onset)
	if slowest := d.findMostSlowedRank(c.Stages); slowest != nil && slowest.Capabilities.Has(model.HasCompute) {
		reference := d.References[slowest.Stage]
		d.Diagnosis.Add(slowest.StepSummary, &reference.Summary,
			diagnosis.Comparison{Actual: slowest.SelfLowerBound, Expected: reference.SelfTime},
			diagnosis.CompareDeviceTime(slowest.StepSummary, &reference.Summary))
		d.addCause(&finding, slowest.Capabilities)
	}
	addSuspects(&finding, c.Suspects)
	c.Raise(alertKey, finding, onset)
}

// addSuspects lists the ranks that collectives alone cannot distinguish from a job-wide cause.
func addSuspects(finding *alert.Alert, suspects []alert.Suspect) {
	if len(suspects) == 0 {
		return
	}
	ranks := make([]int, len(suspects))
	for i, suspect := range suspects {
		ranks[i] = suspect.Rank
	}
	slices.Sort(ranks)
	finding.Evidence.Suspects = suspects
	finding.AddSentences("Time outside collectives has grown most on " + alert.FormatRanks(ranks) +
		", but collectives alone cannot distinguish a fault there from a cause on all hosts.")
	finding.Next = "profile a few steps on all ranks, and " + finding.Next
}

func (d *Detector) addCause(finding *alert.Alert, capabilities model.Capabilities) {
	if selfTime := d.Diagnosis.SelfTime; selfTime.Excess() < minSelfTimeShare*finding.LostFraction*selfTime.Actual {
		finding.Cause = "communication"
		finding.AddSentences("The added time is in communication: a slow network, or waiting for a rank that is not monitored.")
		return
	}
	finding.Bound = d.Diagnosis.ClassifyBound(capabilities)
	explanation := d.Diagnosis.Explain(finding.Bound, diagnosis.Reference{})
	finding.Cause, finding.Evidence.Differences = explanation.Cause, explanation.Differences
	finding.AddSentences("On one of the ranks: " + explanation.Sentences[0])
	finding.AddSentences(explanation.Sentences[1:]...)
	if finding.Bound == alert.HostBound {
		finding.Next = alert.Remediation(finding.Bound, finding.Cause)
	}
}
