// Package detecttest runs a single detector on synthetic input, for tests.
package detecttest

import (
	"fmt"
	"time"

	"monitord/detect"
	"monitord/internal/alert"
	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
)

// Harness holds the state that the driver keeps for one feed.
type Harness struct {
	Settings detect.Settings
	Job      detect.JobState
	Run      detect.Run
	// Baseline defaults to one that knows no healthy step.
	Baseline detect.StepBaseline
}

// New returns a Harness with the default settings.
func New() *Harness {
	return &Harness{Settings: detect.DefaultSettings(), Job: detect.NewJobState("job"), Baseline: ConstantBaseline(0)}
}

// NextStep numbers f as the next training step, and returns its context.
func (h *Harness) NextStep(f *join.Frame) *detect.Context {
	f.Step, f.Start = int64(h.Run.FrameCount), h.Run.Last.Time
	h.Run.FrameCount++
	h.Run.TrainingStepCount++
	h.Run.Last = alert.Position{Step: f.Step, Time: f.Start + int64(f.Duration)}
	return &detect.Context{
		Settings: &h.Settings, Job: &h.Job, Run: &h.Run, Baseline: h.Baseline, Feed: profile.MsMonitor,
		Now: h.Run.Last, Frame: f, IsTrainingStep: true, StepTime: float64(f.Duration),
	}
}

// Alerts returns the firing and the resolved alerts.
func (h *Harness) Alerts() []alert.Alert { return h.Job.Tracker.Alerts() }

// NewFrame returns a frame of one stage, whose ranks have empty summaries with the given capabilities.
func NewFrame(rankCount, ranksPerHost int, stepTime time.Duration, capabilities model.Capabilities) *join.Frame {
	f := &join.Frame{Duration: stepTime, Stages: 1}
	for rank := range rankCount {
		f.Ranks = append(f.Ranks, join.RankStep{
			Member:      join.Member{Rank: rank, Host: fmt.Sprint("node", rank/ranksPerHost), Device: rank % ranksPerHost},
			StepSummary: &model.StepSummary{Duration: stepTime, Capabilities: capabilities},
		})
	}
	return f
}

// ConstantBaseline is a detect.StepBaseline with a fixed healthy step time.
type ConstantBaseline time.Duration

// StepTimeBefore implements detect.StepBaseline.
func (b ConstantBaseline) StepTimeBefore(int) float64 { return float64(b) }

// RecentStepTime implements detect.StepBaseline.
func (ConstantBaseline) RecentStepTime(current float64) float64 { return current }

// HealthyStep implements detect.StepBaseline.
func (ConstantBaseline) HealthyStep(int) *model.StepSummary { return nil }
