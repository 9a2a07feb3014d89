package report

import (
	"strings"

	"monitord/internal/alert"
	"monitord/internal/model"
)

// formatVerdict returns a job's status in one sentence. Its alerts must be sorted by urgency.
func formatVerdict(job *Job) string {
	if len(job.Alerts) > 0 && job.Alerts[0].isFault() {
		return job.Alerts[0].Headline + describeRecovery(job)
	}
	sentence := "No fault found in " + alert.FormatCount(job.Steps, "step") + "."
	switch {
	case job.NotEvaluated != "":
		sentence = "Not evaluated: " + strings.TrimSuffix(job.NotEvaluated, ".") + "."
	case job.Outcome == model.OutcomeFailed:
		sentence = "The job failed after " + alert.FormatCount(job.Steps, "step") + ", and its output does not show why."
	case job.Steps == 0:
		sentence = "No step has been seen."
	}
	if len(job.Excluded) > 0 {
		sentence += " Excluded: " + alert.FormatCount(len(job.Excluded), "input") + "."
	}
	if len(job.Alerts) > 0 && (job.Alerts[0].isFiring() || job.Ended) {
		sentence += " Notice: " + job.Alerts[0].Headline
	}
	return sentence
}

// describeRecovery returns a sentence about the later attempt of a job whose most urgent alert is a crash.
func describeRecovery(job *Job) string {
	switch {
	case job.Alerts[0].Kind != alert.Crash || job.Attempts < 2:
		return ""
	case job.Outcome == model.OutcomeFinished:
		return " A later attempt finished."
	case job.Outcome == model.OutcomeRunning:
		return " A later attempt is running."
	default:
		return ""
	}
}
