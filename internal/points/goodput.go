package points

import (
	"monitord/internal/goodput"
	"monitord/internal/model"
)

// writeGoodput writes a job's outcome and its cumulative goodput: on each call while it
// runs, and after it has ended only if they changed.
func (r *Recorder) writeGoodput(job *JobHealth, timestamp int64) {
	state := r.getOrCreateJob(job.Job)
	current := goodputPoint{report: job.Goodput, outcome: job.Outcome}
	if job.Ended && state.lastGoodput == current {
		return
	}
	state.lastGoodput = current

	l := &r.points
	l.begin("goodput")
	l.addTag("job", job.Job)
	l.addString("outcome", string(job.Outcome))
	l.addInt("attempts", max(len(job.Attempts), 1))
	if job.SchedulerID != "" {
		l.addString("scheduler_id", job.SchedulerID)
	}
	if report := job.Goodput; report != nil {
		l.addFloat("fraction", report.Fraction)
		l.addFloat("wall_s", report.WallSeconds)
		l.addFloat("productive_s", report.ProductiveSeconds)
		for _, category := range goodput.LostCategories {
			l.addFloat(category.String()+"_s", report.LostSeconds[category.String()])
		}
		if report.LostDeviceHours != nil {
			l.addFloat("lost_device_hours", *report.LostDeviceHours)
		}
	}
	l.end(timestamp)
}

// goodputPoint identifies the content of a goodput point.
type goodputPoint struct {
	report  *goodput.Report
	outcome model.Outcome
}
