package report

import (
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"monitord/internal/model"
)

const (
	maxStatusJobs     = 40
	maxStatusProblems = 5
)

// WriteStatus writes the output of `monitord status`: one line per job, the firing alerts, and up to
// maxStatusProblems problems. It needs no statistics, and works on a document decoded from JSON.
func (d *Document) WriteStatus(w io.Writer, now time.Time) error {
	var p printer
	if len(d.Watching) > 0 {
		p.printLine("Watching %s", strings.Join(d.Watching, ", "))
	}
	firing := slices.Clone(d.FleetAlerts)
	var rows [][]string
	for _, job := range d.JobsByUrgency() {
		firing = append(firing, job.Alerts...)
		seen := unknownCell
		if job.Ended {
			seen = job.describeEnd()
		} else if !job.LastSeen.IsZero() {
			seen = max(now.Sub(job.LastSeen), 0).Round(time.Second).String() + " ago"
		}
		rankCount := strconv.Itoa(job.Ranks)
		if job.IsRankCountUnknown {
			rankCount = unknownCell
		}
		rows = append(rows, []string{job.Job, rankCount, strconv.Itoa(job.Steps), seen, job.Verdict})
	}
	if len(rows) == 0 {
		p.printLine("No job seen yet.")
		p.printList("Looking for", d.InputFormats)
	} else {
		p.printTable([]string{"<job", "ranks", "steps", "<last output", "<verdict"}, rows[:min(len(rows), maxStatusJobs)])
		p.printOmittedCount(len(rows)-maxStatusJobs, "more job")
	}
	firing = slices.DeleteFunc(firing, func(a Alert) bool { return !a.isFiring() })
	slices.SortFunc(firing, compareUrgency)
	p.printAlerts(firing)
	for _, job := range d.Jobs {
		if len(job.Excluded) > 0 {
			p.printHeading("Job %s", job.Job)
			p.printExcluded(job.Excluded)
		}
	}
	p.printProblems(d.Problems, maxStatusProblems)
	_, err := io.WriteString(w, p.String())
	return err
}

// describeEnd returns the outcome of an ended job, or "ended" if it is unknown.
func (job *Job) describeEnd() string {
	if job.Outcome == model.OutcomeUnknown || job.Outcome == "" {
		return "ended"
	}
	return string(job.Outcome)
}
