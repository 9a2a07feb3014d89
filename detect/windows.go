package detect

import (
	"slices"

	"monitord/internal/model"
)

const (
	// maxWindowSteps bounds a job's stored steps of profiler windows: four windows of three steps on eight ranks.
	maxWindowSteps = 96
	// windowRetentionSteps is the number of the job's steps for which a window is kept after it has ended.
	windowRetentionSteps = 32
)

// WindowStep is one rank's step in a short profiler window.
type WindowStep struct {
	Rank    int                `cbor:"Rank"`
	Summary *model.StepSummary `cbor:"Summary"`
}

// AddWindowStep stores a step of a profiler window, with which a detector can complete an alert.
// At the limit it evicts the oldest step of a rank that no firing alert names.
func (j *JobState) AddWindowStep(rank int, summary *model.StepSummary) {
	isDuplicate := func(w WindowStep) bool { return w.Rank == rank && w.Summary.Start == summary.Start }
	if summary.Boundary != model.Marked || summary.Partial || slices.ContainsFunc(j.WindowSteps, isDuplicate) {
		return
	}
	if len(j.WindowSteps) >= maxWindowSteps {
		index := max(slices.IndexFunc(j.WindowSteps, func(w WindowStep) bool { return !j.isFaulty(w.Rank) }), 0)
		j.WindowSteps = slices.Delete(j.WindowSteps, index, index+1)
	}
	stored := *summary
	stored.Collectives, stored.Groups, stored.HostOps = nil, nil, nil
	j.WindowSteps = append(j.WindowSteps, WindowStep{rank, &stored})
}

func (j *JobState) isFaulty(rank int) bool {
	for _, current := range j.Tracker.Firing {
		if slices.Contains(current.Ranks, rank) {
			return true
		}
	}
	return false
}

// ExpireWindowSteps drops the steps that precede the frame by more than windowRetentionSteps.
func (c *Context) ExpireWindowSteps() {
	c.Job.WindowSteps = slices.DeleteFunc(c.Job.WindowSteps, func(w WindowStep) bool {
		return w.Summary.Step < c.Frame.Step-windowRetentionSteps && w.Summary.Start < c.Frame.Start
	})
}
