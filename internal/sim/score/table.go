package score

import (
	"fmt"
	"slices"
	"strings"

	"monitord/internal/alert"
	"monitord/internal/stat"
)

// totals sums results.
type totals struct {
	jobs, correct, healthyReported int
	delays                         []int
	lostErrors                     []float64
}

func (t *totals) add(r *Result) {
	t.jobs++
	if r.Miss == "" {
		t.correct++
	}
	if r.ReportsHealthyRank {
		t.healthyReported++
	}
	if r.Delay > 0 {
		t.delays, t.lostErrors = append(t.delays, r.Delay), append(t.lostErrors, r.LostError)
	}
}

func (t *totals) formatShare() string {
	if t.jobs == 0 {
		return "-"
	}
	return fmt.Sprintf("%d of %d", t.correct, t.jobs)
}

func (t *totals) formatMedians() string {
	if len(t.delays) == 0 {
		return "- | -"
	}
	return fmt.Sprintf("%d | %.3f", stat.Median(t.delays), stat.Median(t.lostErrors))
}

// row holds the totals for each of Views.
type row struct {
	name  string
	views [3]totals
}

func (r *row) add(result *Result) { r.views[slices.Index(Views, result.View)].add(result) }

// FormatTable returns the scoreboard as Markdown.
func FormatTable(results []Result) string {
	var rows []row
	faulty, faultless, all := row{name: "**With faulty ranks**"}, row{name: "**Without**"}, row{name: "**All**"}
	smallest, largest := 0, 0
	for i := range results {
		r := &results[i]
		if len(rows) == 0 || rows[len(rows)-1].name != r.Scenario {
			rows = append(rows, row{name: r.Scenario})
		}
		rows[len(rows)-1].add(r)
		all.add(r)
		if len(r.Label.Ranks) > 0 {
			faulty.add(r)
		} else {
			faultless.add(r)
		}
		if ranks := r.Job.Ranks(); i == 0 || ranks < smallest {
			smallest = ranks
		}
		largest = max(largest, r.Job.Ranks())
	}
	var b strings.Builder
	b.WriteString("| Scenario | Profiler | Median delay (steps) | Median `lost_fraction` error | " +
		"Inspector | Inspector, 10% of lines lost |\n")
	b.WriteString("|---|--:|--:|--:|--:|--:|\n")
	for _, r := range append(rows, faulty, faultless, all) {
		v := &r.views
		fmt.Fprintf(&b, "| %s | %s | %s | %s | %s |\n", r.name, v[0].formatShare(), v[0].formatMedians(), v[1].formatShare(), v[2].formatShare())
	}
	fmt.Fprintf(&b, "\nJobs of %d to %d ranks.\n", smallest, largest)
	for i, t := range all.views {
		if t.jobs > 0 {
			fmt.Fprintf(&b, "- %s: %.1f%% correct; %d of %d jobs had a healthy rank reported.\n",
				Views[i], 100*float64(t.correct)/float64(t.jobs), t.healthyReported, t.jobs)
		}
	}
	return b.String()
}

// FormatFalsePositives returns one line that counts the false positives in jobs without fault.
func FormatFalsePositives(results []Result) string {
	var rankSteps, healthyReported, falseAlarms int
	for i := range results {
		r := &results[i]
		rankSteps += r.Job.Ranks() * r.Job.Steps
		if r.ReportsHealthyRank {
			healthyReported++
		} else if r.HasFalseAlarm {
			falseAlarms++
		}
	}
	return fmt.Sprintf("%d rank-steps in %d jobs without fault: %d had a rank reported, and %d more another false alarm.\n",
		rankSteps, len(results), healthyReported, falseAlarms)
}

// Describe returns the scoreboard's flags for the case and what is wrong, then
// the job, its label and its alerts, a line each.
func (r *Result) Describe() string {
	j, l := &r.Job, &r.Label
	var b strings.Builder
	fmt.Fprintf(&b, "-scenario %s -view %s -seed %d -count 1 -v  # %s\n", r.Scenario, r.View, r.Seed, r.Miss)
	fmt.Fprintf(&b, "  job: tp %d, dp %d, pp %d, %d layers, %d microbatches, %d steps of %v, %v; "+
		"host load %.2f, comm load %.2f, jitter %.3f",
		j.TP, j.DP, j.PP, j.Layers, j.Microbatches, j.Steps, j.StepTime, j.Reduction, j.HostLoad, j.CommLoad, j.Jitter)
	for _, option := range []struct {
		set  bool
		name string
	}{
		{j.PP > 1 && j.GPipe, "GPipe"}, {j.PP > 1 && j.BatchedSends, "batched sends"},
		{j.PP > 1 && j.PairGroups, "pair groups"},
		{j.Chunks > 1, "interleaved"}, {j.JobWideReduction, "job-wide reduction"},
		{j.Contention > 0, fmt.Sprintf("contention %.2f", j.Contention)},
		{j.HostNoise > 0, fmt.Sprintf("host noise %.4f", j.HostNoise)},
		{j.Experts, "experts"}, {j.RunAhead, "runs ahead"},
		{j.Recording.NoMarkers, "no markers"}, {j.Recording.Verbose, "verbose"},
		{j.Recording.NoTransfers, "no transfers"},
		{j.HeavyStage > 0, fmt.Sprintf("heavy stage %.2f", j.HeavyStage)},
		{j.Uneven > 0, fmt.Sprintf("uneven %.2f", j.Uneven)},
	} {
		if option.set {
			b.WriteString("; " + option.name)
		}
	}
	for _, f := range j.Faults {
		fmt.Fprintf(&b, "\n  fault: %+v", f)
	}
	fmt.Fprintf(&b, "\n  label: %s %s %s %s, steps %d to %d, lost %.3f\n",
		l.Kind, alert.FormatRankRanges(l.Ranks), l.Bound, l.Cause, l.FirstStep, l.LastStep, l.LostFraction)
	for _, a := range r.Incidents {
		fmt.Fprintf(&b, "  alert: %s %s %s %s %s, steps %d to %d, lost %.3f, raised at %d: %.200s\n",
			a.Severity, a.Kind, alert.FormatRankRanges(a.Ranks), a.Bound, a.Cause, a.FirstStep, a.LastStep,
			a.LostFraction, a.RaisedStep, a.Summary)
	}
	return b.String()
}
