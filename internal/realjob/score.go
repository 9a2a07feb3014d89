package realjob

import (
	"fmt"
	"slices"
	"strings"

	"monitord/internal/alert"
	"monitord/internal/model"
)

// acceptedCauses lists the correct causes for each kind of fault. A trace without Python
// stacks shows garbage collection only as a pause, and GIL contention as a delay of the whole host.
var acceptedCauses = map[string][]string{
	"forward":  {"realjob::gemm"},
	"backward": {"realjob::gemm_backward"},
	"loader":   {model.CauseLoader},
	"gc":       {model.CauseGC, model.CausePause},
	"gil":      {model.CauseDispatch, model.CausePause, "all operators", "several operators"},
}

// Result compares a job's alerts with its label.
type Result struct {
	Spec Spec
	// Errors describes each difference. It is empty when the verdict is wholly right.
	Errors []string
	// MissedRanks counts the faulty ranks that no alert names, and FalseRanks the healthy ranks that one does.
	MissedRanks, FalseRanks int
}

// Score checks the final state of each of a job's alerts. Each faulty rank needs a slow_rank alert with
// its cause, a heavy stage needs an imbalance notice, and no other alert may be above info.
func Score(spec Spec, alerts []alert.Alert) Result {
	result := Result{Spec: spec}
	reported := make(map[int]bool)
	for i := range alerts {
		current := &alerts[i]
		if current.Severity == alert.Info {
			continue
		}
		if current.Kind != alert.SlowRank {
			result.addError("unexpected %s (%s)", current.Kind, current.Cause)
		}
		for _, rank := range current.Ranks {
			index := slices.IndexFunc(spec.Faults, func(f Fault) bool { return f.Rank == rank })
			if index < 0 {
				result.FalseRanks++
				result.addError("healthy rank %d reported (%s)", rank, current.Cause)
			} else if current.Kind == alert.SlowRank {
				reported[rank] = true
				result.checkDiagnosis(spec.Faults[index], current)
			}
		}
	}
	for _, fault := range spec.Faults {
		if !reported[fault.Rank] {
			result.MissedRanks++
			result.addError("rank %d (%s) not reported", fault.Rank, fault.Kind)
		}
	}
	isHeavyStage := func(a alert.Alert) bool { return a.Kind == alert.Imbalance && a.Cause == "heavy stage" }
	if spec.Scenario == "heavy-stage" && !slices.ContainsFunc(alerts, isHeavyStage) {
		result.addError("no imbalance notice")
	}
	return result
}

func (r *Result) checkDiagnosis(fault Fault, actual *alert.Alert) {
	expectedBound, causes := alert.HostBound, acceptedCauses[fault.Kind]
	isCauseCorrect := slices.Contains(causes, actual.Cause)
	if r.Spec.Device == "cuda" && (fault.Kind == "forward" || fault.Kind == "backward") {
		expectedBound, causes = alert.DeviceBound, []string{"spin_kernel"}
		isCauseCorrect = strings.Contains(actual.Cause, causes[0])
	}
	if !isCauseCorrect || actual.Bound != expectedBound {
		r.addError("rank %d: %s-bound %q, expected %s-bound %q", fault.Rank, actual.Bound, actual.Cause, expectedBound, causes)
	}
	if hasRecovered := fault.EndStep < r.Spec.Steps; hasRecovered && actual.State != alert.Resolved {
		r.addError("rank %d: not resolved after recovery", fault.Rank)
	}
}

func (r *Result) addError(format string, args ...any) {
	r.Errors = append(r.Errors, fmt.Sprintf(format, args...))
}

// FormatTable returns a Markdown table with a row for each value of key, and a total.
func FormatTable(title string, results []Result, key func(*Spec) string) string {
	groups := make(map[string][]Result)
	var names []string
	for _, result := range results {
		name := key(&result.Spec)
		if groups[name] == nil {
			names = append(names, name)
		}
		groups[name] = append(groups[name], result)
	}
	slices.Sort(names)
	groups["All"] = results
	var table strings.Builder
	fmt.Fprintf(&table, "| %s | Jobs | Wholly right | Faulty ranks missed | Healthy ranks reported |\n", title)
	table.WriteString("|---|--:|--:|--:|--:|\n")
	for _, name := range append(names, "All") {
		var rightCount, missedCount, falseCount int
		for _, result := range groups[name] {
			if len(result.Errors) == 0 {
				rightCount++
			}
			missedCount += result.MissedRanks
			falseCount += result.FalseRanks
		}
		fmt.Fprintf(&table, "| %s | %d | %d | %d | %d |\n", name, len(groups[name]), rightCount, missedCount, falseCount)
	}
	return table.String()
}
