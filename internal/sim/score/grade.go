package score

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"monitord/internal/alert"
	"monitord/internal/sim"
)

// grade compares the incidents with the label.
func (r *Result) grade() {
	var matching []Incident
	for _, incident := range r.Incidents {
		if healthy := r.findHealthyNamed(&incident); healthy != "" {
			r.ReportsHealthyRank = true
			r.Miss = fmt.Sprintf("%s reported healthy %s", incident.Kind, healthy)
			return
		}
		switch {
		case string(incident.Kind) == r.Label.Kind && (incident.Paged || len(r.Label.Ranks) == 0):
			matching = append(matching, incident)
		case incident.Kind == alert.StepRegression && r.Label.Kind == string(alert.Stall) && r.View != Profiler:
			// Collectives show the slowdown, but not its cause.
		case incident.Paged && incident.Kind != alert.Imbalance:
			r.Miss = "a false " + string(incident.Kind)
			r.HasFalseAlarm = r.Label.LostFraction == 0
		}
	}
	if !r.requiresAlert() {
		return
	}
	if len(matching) == 0 {
		r.Miss = "no " + r.Label.Kind
		return
	}
	r.Miss = cmp.Or(r.Miss, r.findMismatch(matching))
	if r.Miss != "" || r.Label.LostFraction == 0 {
		return
	}
	var lostFraction float64
	for _, a := range matching {
		step := a.FirstDetectedStep
		if r.View != Profiler || r.Job.Recording.NoMarkers {
			step = a.RaisedStep // inferred step numbers differ from the job's
		}
		r.Delay = max(r.Delay, step-r.Label.FirstStep+1)
		lostFraction = max(lostFraction, a.LostFraction)
	}
	r.LostError = math.Abs(lostFraction - r.Label.LostFraction)
}

// requiresAlert reports whether the label's alert must be raised. From collectives
// alone, only an alert that names ranks is required.
func (r *Result) requiresAlert() bool {
	return len(r.Label.Ranks) > 0 || r.Label.Kind != "" && r.View == Profiler
}

// findHealthyNamed describes the healthy ranks or hosts that an incident names, or returns "".
func (r *Result) findHealthyNamed(incident *Incident) string {
	if !incident.Paged || incident.Kind == alert.Blind {
		return ""
	}
	faulty := r.Label
	if incident.RaisedStep < faulty.FirstStep {
		faulty = sim.Label{}
	}
	if ranks := subtract(incident.NamedRanks, faulty.Ranks); len(ranks) > 0 {
		return alert.FormatRanks(ranks)
	}
	if hosts := subtract(incident.Hosts, faulty.Hosts); len(hosts) > 0 {
		return "hosts " + alert.FormatHosts(hosts)
	}
	return ""
}

// findMismatch describes how the alerts of the expected kind differ from the label, or returns "".
func (r *Result) findMismatch(matching []Incident) string {
	label := &r.Label
	recovers := label.LastStep < r.Job.Steps-1 && label.LostFraction > 0
	var ranks []int
	for _, a := range matching {
		ranks = union(ranks, a.Ranks)
		switch {
		case a.RaisedStep < label.FirstStep && a.Paged:
			return fmt.Sprintf("raised at step %d, before the fault", a.RaisedStep)
		case label.Bound != "" && string(a.Bound) != label.Bound:
			return fmt.Sprintf("bound %s, not %s", a.Bound, label.Bound)
		case !strings.Contains(a.Cause, label.Cause):
			return fmt.Sprintf("cause %q, not %s", a.Cause, label.Cause)
		case recovers && !a.ResolvedWhileRunning:
			return "never resolved"
		case !recovers && a.ResolvedWhileRunning && len(label.Ranks) > 0:
			return "resolved while the fault lasted"
		}
	}
	if missed := subtract(label.Ranks, ranks); len(missed) > 0 {
		return "missed " + alert.FormatRanks(missed)
	}
	maxCount := 1
	if r.Scenario == "two-slow-ranks" {
		maxCount = 2
	}
	if len(matching) > maxCount && label.Kind != string(alert.Blind) {
		return fmt.Sprintf("%d alerts for one incident", len(matching))
	}
	return ""
}

func union(a, b []int) []int {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))
}

func subtract[T comparable](all, excluded []T) []T {
	return slices.DeleteFunc(slices.Clone(all), func(v T) bool { return slices.Contains(excluded, v) })
}
