package sim

import (
	"slices"

	"monitord/internal/profile"
)

// Label is a job's ground truth, in the terms of an alert.
type Label struct {
	// Kind is empty when there is nothing to report.
	Kind string `json:"kind"`
	// Ranks and Hosts are the faulty ones, ascending. For a slow link they are
	// those that belong to the most slowed groups.
	Ranks []int    `json:"ranks"`
	Hosts []string `json:"hosts"`
	// Bound and Cause are empty if several values are correct.
	Bound string `json:"bound"`
	Cause string `json:"cause"`
	// FirstStep and LastStep are the first and last affected.
	FirstStep int `json:"first_step"`
	LastStep  int `json:"last_step"`
	// LostFraction is the share of those steps' time that the fault adds to the
	// same job. It excludes step 0, checkpoints and evaluation.
	LostFraction float64 `json:"lost_fraction"`
}

// minHeavyStage and minUneven are the values from which a workload counts as imbalanced.
const (
	minHeavyStage = 0.25
	minUneven     = 0.15
)

// Label returns the ground truth of the job's first incident. Later faults of the
// same kind add their ranks to it.
func (j Job) Label() Label {
	j = j.withDefaults()
	var label Label
	var allFaults, otherFaults []Fault
	for _, f := range j.Faults {
		if f.Kind == Checkpoint || f.Kind == Evaluation {
			continue
		}
		allFaults = append(allFaults, f)
		switch faultLabel := j.labelFault(&f); {
		case faultLabel.Kind == "" || label.Kind != "" && faultLabel.Kind != label.Kind:
			otherFaults = append(otherFaults, f)
		case label.Kind == "":
			label = faultLabel
		default:
			label.Ranks = append(label.Ranks, faultLabel.Ranks...)
		}
	}
	if label.Kind == "" {
		hasTransientPauses := slices.ContainsFunc(j.Faults, func(f Fault) bool { return f.Kind == Pause && f.Chance > 0 })
		if hasTransientPauses || j.HeavyStage >= minHeavyStage && j.PP > 1 || j.Uneven >= minUneven && j.DP > 1 {
			return Label{Kind: "imbalance", LastStep: j.Steps - 1}
		}
		return Label{}
	}
	slices.Sort(label.Ranks)
	for _, rank := range label.Ranks {
		label.Hosts = append(label.Hosts, j.Host(rank))
	}
	label.Hosts = slices.Compact(label.Hosts)
	if first := max(label.FirstStep, 1); label.Kind != "hang" && first <= label.LastStep {
		label.LostFraction = 1 - j.measureElapsed(otherFaults, first, label.LastStep)/j.measureElapsed(allFaults, first, label.LastStep)
	}
	return label
}

// labelFault labels one fault, except for its hosts and cost. A benign one has no Kind.
func (j *Job) labelFault(f *Fault) Label {
	l := Label{Kind: "slow_rank", Ranks: slices.Clone(f.Ranks), Bound: "host", FirstStep: f.From, LastStep: j.Steps - 1}
	if f.Until > 0 {
		l.LastStep = min(l.LastStep, f.Until-1)
	}
	if f.Ranks == nil {
		l.Kind = "step_regression"
	}
	switch f.Kind {
	case Throttle:
		l.Bound = "device"
	case SlowKernel:
		l.Bound, l.Cause = "device", j.activityName(attention)
	case SlowLoader:
		if !j.Recording.NoMarkers {
			l.Cause = "dataloader"
		}
		if f.Ranks == nil {
			l.Kind = "stall"
		}
	case SlowDispatch:
	case Pause:
		if f.Ranks == nil || l.LastStep-l.FirstStep < 2 {
			return Label{}
		}
		if !j.isStreaming() && !j.Recording.NoLaunches {
			l.Cause = "gc"
		}
	case SlowLink:
		return Label{
			Kind: "slow_link", Ranks: j.findSlowLinkRanks(f), Bound: "network",
			FirstStep: l.FirstStep, LastStep: l.LastStep,
		}
	case Hang:
		return Label{Kind: "hang", Ranks: l.Ranks, FirstStep: f.From, LastStep: f.From}
	case NaNLoss:
		return Label{Kind: "loss", FirstStep: f.From, LastStep: l.LastStep}
	case Silence:
		return Label{Kind: "blind", FirstStep: f.From, LastStep: l.LastStep}
	default:
		return Label{}
	}
	if j.Feed == profile.Inspector {
		l.Bound, l.Cause = "unknown", ""
	} else if j.Recording.NoKernels {
		l.Bound, l.Cause = "", ""
	}
	return l
}

// findSlowLinkRanks returns the ranks that belong to the most slowed, recorded groups. The
// world's only message is too small to show anything.
func (j *Job) findSlowLinkRanks(f *Fault) []int {
	_, groups := j.buildGroups()
	counts := make([]int, j.Ranks())
	for _, g := range groups {
		isRecorded := !j.Recording.NoTransfers || g.purpose != "pp" && g.purpose != "exp"
		if g.id != 0 && isRecorded && f.slowsGroup(g) {
			for _, rank := range g.members {
				counts[rank]++
			}
		}
	}
	var ranks []int
	maxCount := slices.Max(counts)
	for rank, count := range counts {
		if count == maxCount {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// measureElapsed returns the time that steps first to last take with these faults.
func (j Job) measureElapsed(faults []Fault, first, last int) float64 {
	j.Faults = faults
	sim := newSimulator(&j, 0)
	var start int64
	for step := range last + 1 {
		if step == first {
			start = sim.stepEnd()
		}
		sim.simulateStep(step)
	}
	return float64(sim.stepEnd() - start)
}
