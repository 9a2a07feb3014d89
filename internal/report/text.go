package report

import (
	"cmp"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"

	"monitord/internal/alert"
	"monitord/internal/model"
	"monitord/internal/profile"
)

// Limits on the lists in the text report. The JSON document is complete.
const (
	maxTextRanks    = 32
	maxTextGroups   = 8
	maxTextAlerts   = 20
	maxTextProblems = 40
)

// WriteText writes the report for a terminal: each job's verdict first, then
// its alerts and statistics, and last the problems.
func (d *Document) WriteText(w io.Writer) error {
	var p printer
	jobs := d.JobsByUrgency()
	for _, job := range jobs {
		p.printLine("%s: %s", job.Job, job.Verdict)
	}
	if len(jobs) == 0 {
		p.printLine("No job was seen.")
	}
	p.printAlerts(d.FleetAlerts)
	for i := range jobs {
		p.printJob(&jobs[i])
	}
	p.printList("Notes on this report", d.Notes)
	p.printProblems(d.Problems, maxTextProblems)
	_, err := io.WriteString(w, p.String())
	return err
}

// JobsByUrgency returns the jobs with the most urgent first. In a batch report, resolved alerts count too.
func (d *Document) JobsByUrgency() []Job {
	urgency := func(job Job) int {
		if len(job.Alerts) > 0 && job.Alerts[0].isFault() && (job.Alerts[0].isFiring() || !d.Live) {
			return job.Alerts[0].urgencyOrder()
		}
		switch {
		case job.NotEvaluated != "" && (!job.Ended || !d.Live):
			return math.MaxInt - 2
		case !job.Ended:
			return math.MaxInt - 1
		default:
			return math.MaxInt
		}
	}
	return slices.SortedStableFunc(slices.Values(d.Jobs), func(a, b Job) int {
		return cmp.Or(cmp.Compare(urgency(a), urgency(b)), cmp.Compare(b.faultCost(), a.faultCost()))
	})
}

// faultCost returns the LostFraction of the job's most urgent fault, or -1 if it has none.
func (job *Job) faultCost() float64 {
	if len(job.Alerts) == 0 || !job.Alerts[0].isFault() {
		return -1
	}
	return job.Alerts[0].LostFraction
}

func (p *printer) printJob(job *Job) {
	if len(job.Alerts) > 0 {
		p.printAlerts(job.Alerts)
	}
	p.printHeading("Job %s: %s", job.Job, job.formatSize())
	p.printExcluded(job.Excluded)
	p.printGoodput(job.Goodput)
	if job.Stats != nil {
		p.printRanks(job)
		p.printCommOps(&job.Stats.CommOps)
		p.printTransports(job.Stats.Transports)
	}
	if job.Training != nil {
		p.printTraining(job.Training)
	}
	p.printBaseline(job.Baseline)
	notes := job.Notes
	if job.Advice != nil {
		p.printAdvice(job.Advice.Findings)
		notes = slices.Concat(notes, formatSkippedAnalyses(job.Advice))
	}
	p.printList("Notes", notes)
}

func (job *Job) formatSize() string {
	parts := []string{alert.FormatCount(job.Ranks, "rank")}
	if job.World > job.Ranks {
		parts[0] = strconv.Itoa(job.Ranks) + " of " + alert.FormatCount(job.World, "rank")
	}
	if job.Hosts > 0 {
		parts[0] += " on " + alert.FormatCount(job.Hosts, "host")
	}
	if job.IsRankCountUnknown || job.Ranks == 0 {
		parts = nil
	}
	parts = append(parts, alert.FormatCount(job.Steps, "step"))
	for i, feed := range job.Feeds {
		if i == 0 {
			feed = "from " + feed
		}
		parts = append(parts, string(feed))
	}
	if job.Attempts > 1 {
		parts = append(parts, alert.FormatCount(job.Attempts, "attempt"))
	}
	if job.SchedulerID != "" {
		parts = append(parts, "scheduler id "+job.SchedulerID)
	}
	if job.Outcome != model.OutcomeUnknown && job.Outcome != "" {
		parts = append(parts, string(job.Outcome))
	}
	return strings.Join(parts, ", ")
}

func (p *printer) printExcluded(excluded []profile.InputError) {
	for _, input := range excluded[:min(len(excluded), maxTextProblems)] {
		p.printLine("  Excluded: %s: %s", input.Path, input.Message)
	}
	p.printOmittedCount(len(excluded)-maxTextProblems, "more excluded input")
}

func (p *printer) printAlerts(alerts []Alert) {
	for i := range alerts[:min(len(alerts), maxTextAlerts)] {
		a := &alerts[i]
		p.printLine("")
		p.WriteString(a.FormatText())
		if a.RootCause.Status != "" {
			p.printLine("  Root cause analysis (%s): %s", a.RootCause.Status, a.RootCause.Text)
		}
		if a.Silenced {
			p.printLine("  Silenced: it sends no notification.")
		}
	}
	p.printOmittedCount(len(alerts)-maxTextAlerts, "more alert")
}

func (p *printer) printOmittedCount(n int, noun string) {
	if n > 0 {
		p.printLine("  ... and %s; --json lists all.", alert.FormatCount(n, noun))
	}
}

func (p *printer) printRanks(job *Job) {
	faultyRanks := make(map[int]string)
	for _, a := range slices.Backward(job.Alerts) {
		for _, rank := range a.Ranks {
			if a.isFault() {
				faultyRanks[rank] = "<- " + string(a.Kind)
			}
		}
	}
	ranks := job.Stats.Ranks
	if len(ranks) <= maxTextRanks {
		p.printHeading("Mean step per rank, in ms (wait is part of communication; self is all but exposed communication)")
	} else {
		p.printHeading("Mean step in ms, for the ranks with the most self time against their peers, and the least")
		ranks = selectExtremeRanks(ranks, faultyRanks)
	}
	var rows [][]string
	for _, r := range ranks {
		stage := unknownCell
		if job.Stats.Stages > 1 {
			stage = strconv.Itoa(r.Stage)
		}
		rows = append(rows, slices.Concat(
			[]string{
				strconv.Itoa(r.Rank),
				cmp.Or(r.Host, unknownCell),
				stage,
			},
			r.formatCells(),
			[]string{faultyRanks[r.Rank]},
		))
	}
	if len(ranks) > 1 {
		all := job.Stats.Mean
		all.Excess = unknown
		rows = append(rows, slices.Concat([]string{"all", "", ""}, all.formatCells(), []string{""}))
	}
	p.printTable(
		[]string{
			"rank",
			"<host",
			"stage",
			"step",
			"compute",
			"comm exposed",
			"overlap",
			"wait",
			"idle",
			"self",
			"vs peers",
			"<",
		},
		rows,
	)
	p.printOmittedCount(len(job.Stats.Ranks)-len(ranks), "more rank")
}

// selectExtremeRanks returns the 12 faulty or slowest ranks, and the 3 fastest.
func selectExtremeRanks(ranks []Rank, faultyRanks map[int]string) []Rank {
	const slowest, fastest = 12, 3
	sorted := slices.SortedStableFunc(slices.Values(ranks), func(a, b Rank) int {
		return cmp.Or(cmp.Compare(faultyRanks[b.Rank], faultyRanks[a.Rank]), cmp.Compare(b.Excess, a.Excess))
	})
	return slices.Delete(sorted, slowest, len(sorted)-fastest)
}

func (b *Breakdown) formatCells() []string {
	return []string{
		b.DurationMs.String(), b.ComputeMs.String(), b.CommExposedMs.String(), b.OverlapMs.String(),
		b.WaitMs.String(), b.IdleMs.String(), b.SelfTimeMs.String(), (100 * b.Excess).format("%+.1f%%"),
	}
}

func (p *printer) printCommOps(ops *CommOps) {
	if len(ops.ByType) == 0 {
		return
	}
	p.printHeading("Communication operations over all ranks, in ms (waiting included)")
	p.printOpTable(ops.ByType)
	if len(ops.ByGroup) > len(ops.ByType) {
		p.printHeading("The costliest groups")
		p.printOpTable(ops.ByGroup[:min(len(ops.ByGroup), maxTextGroups)])
		p.printOmittedCount(len(ops.ByGroup)-maxTextGroups, "more row")
	}
	if slices.ContainsFunc(ops.ByType, func(op CommOp) bool { return op.Estimated }) {
		p.printLine("  ~ marks quartiles estimated from a histogram.")
	}
}

func (p *printer) printOpTable(ops []CommOp) {
	var rows [][]string
	for _, op := range ops {
		var prefix string
		if op.Estimated {
			prefix = "~"
		}
		rows = append(rows, []string{
			op.Op, op.Group, strconv.FormatInt(op.Count, 10), op.MeanMs.String(), op.StdMs.String(), op.MinMs.String(),
			prefix + op.Q1Ms.String(), prefix + op.MedianMs.String(), prefix + op.Q3Ms.String(), op.MaxMs.String(),
			op.SumMs.String(), (op.Bytes / 1e9).String(), op.Bandwidth.String(),
		})
	}
	p.printTable(
		[]string{
			"<op",
			"<group",
			"count",
			"mean",
			"std",
			"min",
			"q1",
			"median",
			"q3",
			"max",
			"sum",
			"GB",
			"GB/s with waiting",
		},
		rows,
	)
}

func (p *printer) printTraining(t *Training) {
	p.printHeading("Training log: %s, from %d to %d", alert.FormatCount(t.Steps, "step"), t.FirstStep, t.LastStep)
	if t.FirstLoss.Known() {
		p.printLine(
			"  Loss: first %.6g, last %.6g, lowest %.6g.",
			float64(t.FirstLoss),
			float64(t.LastLoss),
			float64(t.MinLoss),
		)
	}
	if t.LastLossNotFinite {
		p.printLine("  The latest loss is NaN or infinite.")
	}
	if t.FirstNotFinite != nil {
		p.printLine("  NaN or infinite in %s, first in step %d.", alert.FormatCount(t.NotFinite, "step"), *t.FirstNotFinite)
	}
	if t.Overflows > 0 {
		p.printLine("  Overflow in %s.", alert.FormatCount(t.Overflows, "step"))
	}
	if t.MedianStepMs.Known() {
		p.printLine("  Step time: median %s ms, mean %s ms.", t.MedianStepMs, t.MeanStepMs)
	}
}

func (p *printer) printList(title string, items []string) {
	if len(items) > 0 {
		p.printHeading("%s", title)
	}
	for _, item := range items {
		p.printLine("  %s", item)
	}
}

func (p *printer) printProblems(problems []Problem, limit int) {
	var items []string
	for _, problem := range problems[:min(len(problems), limit)] {
		items = append(items, strings.TrimPrefix(problem.Path+": "+problem.Message, ": "))
	}
	p.printList("Problems", items)
	p.printOmittedCount(len(problems)-limit, "more problem")
}
