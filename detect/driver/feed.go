package driver

import (
	"time"

	"monitord/detect"
	"monitord/internal/alert"
	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/stat"
)

// maxScheduledIdleShare is the fraction of a step in checkpoints and evaluation above which it is no training step.
const maxScheduledIdleShare = 0.1

// ObserveFrame evaluates a step.
func (j *Job) ObserveFrame(s *detect.Settings, f *join.Frame) {
	if f.Late {
		return
	}
	start := alert.Position{Step: f.Step, Time: f.Start}
	end := alert.Position{Step: f.Step, Time: f.Start + int64(f.Duration)}
	feed := j.Feeds[f.Feed]
	if feed != nil && feed.Attempt != f.Attempt {
		j.restart(s, f.Feed, start)
		feed = nil
	}
	if feed == nil {
		feed = &feedState{Run: detect.Run{Attempt: f.Attempt, First: start}}
		j.Feeds[f.Feed] = feed
	}
	j.recordStep(end)
	feed.FrameCount++
	feed.Last = end
	feed.RankCount, feed.WorldSize = max(feed.RankCount, len(f.Ranks)), f.World

	c := j.NewContext(s, f.Feed, end)
	c.Frame = f
	c.LatestRecordTime = j.Hang.LatestRecordTime
	if !f.WarmUp && !isNonTrainingStep(f) {
		feed.TrainingStepCount++
		c.IsTrainingStep = true
		c.StepTime = measureStepTime(f)
	}
	for _, d := range c.Detectors {
		d.Observe(c)
	}
}

// measureStepTime returns the median of the devices' step times. The step markers
// of a host that runs ahead of its device have other intervals.
func measureStepTime(f *join.Frame) float64 {
	times := make([]time.Duration, len(f.Ranks))
	for i := range f.Ranks {
		times[i] = f.Ranks[i].SelfTime() + f.Ranks[i].ExposedComm()
	}
	return max(float64(stat.Median(times)), 1)
}

// isNonTrainingStep reports whether the step has a checkpoint or an evaluation, or is partial on all ranks.
func isNonTrainingStep(f *join.Frame) bool {
	partialCount := 0
	for i := range f.Ranks {
		r := &f.Ranks[i]
		idle := model.TimeOf(r.IdleIn, model.CauseCheckpoint) + model.TimeOf(r.IdleIn, model.CauseEval)
		if float64(idle) > maxScheduledIdleShare*float64(f.Duration) {
			return true
		}
		if r.Partial {
			partialCount++
		}
	}
	return partialCount == len(f.Ranks) || f.Duration <= 0
}
