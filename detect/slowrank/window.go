package slowrank

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"monitord/detect"
	"monitord/detect/diagnosis"
	"monitord/internal/alert"
	"monitord/internal/model"
)

const (
	// A window explains an incident only if it shows at least minWindowShare of the incident's excess.
	minWindowShare = 0.5
	// maxClockOffset bounds how far a window may precede the start of the attempt on another host's clock.
	maxClockOffset = int64(time.Minute)
)

// windowDiagnosis is what a profiler window shows about an incident of a feed that has only phases.
type windowDiagnosis struct {
	Diagnosis diagnosis.Diagnosis `cbor:"Diagnosis"`
	Bound     alert.Bound         `cbor:"Bound"`
	FirstStep int64               `cbor:"FirstStep"`
	LastStep  int64               `cbor:"LastStep"`
}

// refinePhases replaces a cause that is only a phase by a profiler window's kernel or operator, and sets in.Bound.
func (in *incident) refinePhases(c *detect.Context, o *observation, e diagnosis.Explanation) diagnosis.Explanation {
	if e.Cause == model.CauseLoader || e.Cause == model.CauseGC {
		return addWaitTimes(e, o)
	}
	if window := in.diagnoseWindow(c, o); window != nil {
		in.Window = window
	}
	phase := ""
	if slices.Contains(model.WorkPhases, e.Cause) {
		phase = e.Cause
	}
	switch window := in.Window; {
	case window != nil:
		in.Bound = window.Bound
		refined := window.Diagnosis.Explain(window.Bound, diagnosis.Reference{PeerCount: 1})
		// The self times cover the whole incident, and the rest only the window.
		for _, key := range []string{"own_ms", "expected_own_ms", "excess_ms"} {
			refined.Numbers[key] = e.Numbers[key]
		}
		source := fmt.Sprintf("That is from a profile of steps %d to %d", window.FirstStep, window.LastStep)
		if phase != "" {
			source += fmt.Sprintf("; the time is lost in the %s phase", phase)
		}
		refined.Sentences = append(refined.Sentences, source+".")
		e = refined
	case phase != "":
		// A device that runs at the host's pace may be idle, or may be blocking the host's launches.
		if in.Bound == alert.HostBound && o.Capabilities.Has(model.HasDevice) {
			in.Bound = alert.UnknownBound
		}
		e.Sentences = []string{fmt.Sprintf("Its %s phase takes %s a step longer than expected, not counting waits for other ranks.",
			phase, alert.FormatNanos(e.Numbers["excess_ms"]*1e6))}
	}
	return addWaitTimes(e, o)
}

// addWaitTimes adds the latest step's time blocked in collectives, of the rank and of its peer.
func addWaitTimes(e diagnosis.Explanation, o *observation) diagnosis.Explanation {
	e.Numbers["blocked_ms"] = alert.RoundMillis(float64(o.Comm))
	if o.peer != nil {
		e.Numbers["peer_blocked_ms"] = alert.RoundMillis(float64(o.peer.Comm))
	}
	return e
}

// diagnoseWindow compares the rank's stored window steps since the onset with the same steps of a
// healthy rank. It returns nil if there are none, or if they do not show the excess. Each window is compared
// only once, since the reference rank can change with every frame, and the cause with it.
func (in *incident) diagnoseWindow(c *detect.Context, o *observation) *windowDiagnosis {
	stepsByRank := make(map[int][]*model.StepSummary)
	for _, w := range c.Job.WindowSteps {
		s := w.Summary
		if s.Step >= in.Onset.At.Step && s.Step <= o.Step && s.Start >= c.Run.First.Time-maxClockOffset && s.Start < o.End()+maxClockOffset {
			stepsByRank[w.Rank] = append(stepsByRank[w.Rank], s)
		}
	}
	own := stepsByRank[o.Rank]
	if len(own) == 0 || in.Window != nil && own[len(own)-1].Step <= in.Window.LastStep {
		return nil
	}
	reference := stepsByRank[selectReferenceRank(c, o, stepsByRank)]
	if len(reference) == 0 {
		return nil
	}
	window := &windowDiagnosis{FirstStep: own[0].Step, LastStep: own[len(own)-1].Step}
	for _, step := range own {
		// A rank that read the request late has profiled later steps.
		index := slices.IndexFunc(reference, func(other *model.StepSummary) bool { return other.Step == step.Step })
		other := reference[max(index, 0)]
		selfTime := diagnosis.Comparison{Actual: float64(step.SelfTime()), Expected: float64(other.SelfTime())}
		window.Diagnosis.Add(step, other, selfTime, diagnosis.CompareDeviceTime(step, other))
	}
	d := &window.Diagnosis
	if d.SelfTime.Excess()/d.Weight < minWindowShare*in.Diagnosis.SelfTime.Excess()/in.Diagnosis.Weight {
		return nil
	}
	window.Bound = d.ClassifyBound(own[0].Capabilities)
	if d.Explain(window.Bound, diagnosis.Reference{}).Cause == diagnosis.CauseUnexplained {
		return nil // the phase is more informative
	}
	return window
}

// selectReferenceRank returns the profiled rank that is most like a healthy o: one of its stage if
// possible, and of those the one whose self time in this frame is closest to the expected one.
func selectReferenceRank(c *detect.Context, o *observation, stepsByRank map[int][]*model.StepSummary) int {
	costs := make(map[int]float64)
	for i := range c.Frame.Ranks {
		if r := &c.Frame.Ranks[i]; r.Rank != o.Rank && len(stepsByRank[r.Rank]) > 0 {
			costs[r.Rank] = math.Abs(float64(r.SelfTime()) - o.Expected)
			if r.Stage != o.Stage {
				costs[r.Rank] += o.Excess() / 2
			}
		}
	}
	if len(costs) == 0 {
		return -1
	}
	return slices.MinFunc(slices.Sorted(maps.Keys(costs)), func(a, b int) int { return cmp.Compare(costs[a], costs[b]) })
}
