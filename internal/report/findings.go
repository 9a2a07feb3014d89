package report

import (
	"fmt"
	"reflect"

	"monitord/internal/advisor"
)

// maxTextChanges limits the baseline changes of each kind in the text report.
const maxTextChanges = 8

// maxTextDetails limits the kernels or operators under each finding in the text report.
const maxTextDetails = 3

// AnalysisStatus is the status of a root cause analysis.
type AnalysisStatus string

// The statuses.
const (
	AnalysisPending   AnalysisStatus = "pending"
	AnalysisSucceeded AnalysisStatus = "success"
	AnalysisFailed    AnalysisStatus = "failed"
)

// RootCauseAnalysis is the result of re-reading a faulty rank's trace files.
type RootCauseAnalysis struct {
	Status AnalysisStatus `json:"status" cbor:"status"`
	// Text is the explanation, or the error message.
	Text string `json:"text,omitempty" cbor:"text,omitempty"`
}

// SetFindings attaches the advisor's findings to an alert. An unknown alert is ignored.
func (h *History) SetFindings(job, alertID string, findings []advisor.Finding) {
	h.updateAlert(job, alertID, func(a *Alert) { a.Findings = findings })
}

// SetRootCause attaches a root cause analysis to an alert. An unknown alert is ignored.
func (h *History) SetRootCause(job, alertID string, analysis RootCauseAnalysis) {
	h.updateAlert(job, alertID, func(a *Alert) { a.RootCause = analysis })
}

func (h *History) updateAlert(name, alertID string, change func(*Alert)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	job := h.jobs[name]
	if job == nil {
		return
	}
	if a := job.Alerts.find(alertID); a != nil {
		before := *a
		change(a)
		job.summarySaveState.changed = job.summarySaveState.changed || !reflect.DeepEqual(before, *a)
	}
}

// failPendingRootCauses marks as failed the analyses that were pending when the daemon stopped.
func (s *jobSummary) failPendingRootCauses() {
	for i := range s.Alerts {
		if analysis := &s.Alerts[i].RootCause; analysis.Status == AnalysisPending {
			*analysis = RootCauseAnalysis{Status: AnalysisFailed, Text: "monitord was restarted before it finished."}
		}
	}
}

func (p *printer) printAdvice(findings []advisor.Finding) {
	if len(findings) > 0 {
		p.printHeading("Advice, by avoidable time")
	}
	for i, f := range findings {
		p.printLine("  %d. %s, %s ms a step (%.0f%%): %s", i+1, f.Dimension, Value(f.AtStakeMs), 100*f.Share, f.Summary)
		p.printLine("     %s", f.Action)
		for _, detail := range f.Details[:min(len(f.Details), maxTextDetails)] {
			p.printLine("       %s ms against %s: %s", Value(detail.ActualMs), Value(detail.ExpectedMs), detail.Name)
		}
	}
}

func formatSkippedAnalyses(a *advisor.Advice) []string {
	var notes []string
	for _, s := range a.Skipped {
		notes = append(notes, fmt.Sprintf("Not analysed: %s. %s", s.Analysis, s.Collect))
	}
	return notes
}

func (p *printer) printBaseline(c *advisor.Comparison) {
	if c == nil {
		return
	}
	p.printHeading("Against the baseline %s, in ms per rank and step", c.BaselineJob)
	var rows [][]string
	add := func(part string, changes ...advisor.Change) {
		for _, change := range changes[:min(len(changes), maxTextChanges)] {
			rows = append(rows, []string{
				part,
				Value(change.ActualMs).String(),
				Value(change.ExpectedMs).String(),
				Value(change.ChangeMs).format("%+.3f"),
				change.Name,
			})
		}
	}
	add("step", c.Step)
	add("breakdown", c.Breakdown...)
	add("kernel", c.Kernels...)
	add("host operator", c.HostOperators...)
	add("collective", c.Collectives...)
	p.printTable([]string{"<", "this run", "baseline", "change", "<name"}, rows)
}
