package coverage

import (
	"fmt"
	"time"

	"monitord/internal/alert"
)

// SilenceKey is the key of the notice about an inactive job.
const SilenceKey = string(alert.Blind) + " silence"

// NewSilenceFinding returns the notice for a job that is inactive with no evidence of a hang.
func NewSilenceFinding(idleTime time.Duration, lastStep int64) alert.Alert {
	finding := newFinding(alert.Info, "job", "silence", "ask the scheduler whether it still runs.")
	finding.AddSentences(
		fmt.Sprintf("The job has written nothing for %s%s, and nothing shows a hang.",
			idleTime.Round(time.Second), alert.FormatStep("since", lastStep)),
		"It may have been cancelled or killed, or be saving or evaluating.")
	return finding
}

// NewOutageFinding returns the alert for jobCount jobs that became inactive together.
func NewOutageFinding(jobCount int, exampleJob string) alert.Alert {
	finding := newFinding(alert.Warning, "fleet", "many jobs silent",
		"check the shared file system, the scheduler, and the network from the nodes to the hub.")
	finding.Evidence.Numbers = map[string]float64{"jobs": float64(jobCount)}
	finding.AddSentences(fmt.Sprintf("%d jobs stopped writing together, %s among them.", jobCount, exampleJob),
		"Their output may no longer reach monitord.")
	return finding
}
