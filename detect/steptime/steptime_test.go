package steptime

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/detect"
	"monitord/detect/internal/detecttest"
	"monitord/internal/alert"
	"monitord/internal/model"
	"monitord/internal/profile"
)

// repeatStepTimes expands pairs of a count and a step time in milliseconds.
func repeatStepTimes(pairs ...int) []time.Duration {
	var times []time.Duration
	for pair := range slices.Chunk(pairs, 2) {
		times = append(times, slices.Repeat([]time.Duration{time.Duration(pair[1]) * time.Millisecond}, pair[0])...)
	}
	return times
}

// runFrames evaluates a job of one rank whose steps are all compute. edit may be nil.
func runFrames(stepTimes []time.Duration, capabilities model.Capabilities, edit func(*detect.Context)) []alert.Alert {
	h, d := detecttest.New(), &Detector{}
	for _, stepTime := range stepTimes {
		f := detecttest.NewFrame(1, 1, stepTime, capabilities)
		r := &f.Ranks[0]
		r.Compute, r.KernelCount, r.Kernels = stepTime, 100, []model.NameTime{{Name: "MatMul", Time: stepTime}}
		c := h.NextStep(f)
		self := float64(stepTime)
		c.Stages = [][]*detect.RankTime{{{RankStep: r, Self: self, SelfLowerBound: self, Expected: self}}}
		if edit != nil {
			edit(c)
		}
		d.Observe(c)
	}
	return h.Alerts()
}

func TestDetector_Regressions(t *testing.T) {
	fromStep20 := func(edit func(*detect.Context)) func(*detect.Context) {
		return func(c *detect.Context) {
			if c.Frame.Step >= 20 {
				edit(c)
			}
		}
	}
	for name, c := range map[string]struct {
		stepTimes []time.Duration
		edit      func(*detect.Context)
		// state is empty if no alert is expected.
		state alert.State
	}{
		"five slow steps":    {repeatStepTimes(20, 100, 5, 125), nil, alert.Firing},
		"recovery":           {repeatStepTimes(20, 100, 9, 125, 9, 100), nil, alert.Resolved},
		"four slow steps":    {repeatStepTimes(20, 100, 4, 300, 9, 100), nil, ""},
		"below the floor":    {repeatStepTimes(20, 100, 30, 104), nil, ""},
		"a few faster steps": {repeatStepTimes(40, 100, 8, 50, 20, 100), nil, ""},
		"after a slow start": {repeatStepTimes(4, 300, 16, 100, 5, 125), nil, alert.Firing},
		"one rank's excess":  {repeatStepTimes(20, 100, 9, 125), fromStep20(func(c *detect.Context) { c.MaxExcess = 25e6 }), ""},
		"more kernels": {
			repeatStepTimes(20, 100, 40, 200), fromStep20(func(c *detect.Context) { c.Frame.Ranks[0].KernelCount = 200 }), "",
		},
	} {
		t.Run(name, func(t *testing.T) {
			alerts := runFrames(c.stepTimes, model.HasCompute|model.HasDevice, c.edit)
			if c.state == "" {
				assert.Empty(t, alerts)
				return
			}
			require.Len(t, alerts, 1)
			a := alerts[0]
			assert.Equal(t, []any{c.state, int64(20), 0.2, alert.DeviceBound, "MatMul"},
				[]any{a.State, a.FirstStep, a.LostFraction, a.Bound, a.Cause})
		})
	}
}

func TestDetector_ListsSuspectsWithoutNamingRanks(t *testing.T) {
	suspects := []alert.Suspect{{Rank: 6, ExcessMs: 25}, {Rank: 2, ExcessMs: 9}}
	alerts := runFrames(repeatStepTimes(20, 100, 5, 125), model.HasComm|model.HasCommTimes,
		func(c *detect.Context) { c.Suspects = suspects })
	require.Len(t, alerts, 1)
	assert.Empty(t, alerts[0].Ranks)
	assert.Equal(t, suspects, alerts[0].Evidence.Suspects)
	assert.Contains(t, alerts[0].Summary, "grown most on ranks 2, 6")
}

func TestLogDetector_NeedsTenLinesAndTwiceTheFloor(t *testing.T) {
	for name, c := range map[string]struct {
		stepTimes  []time.Duration
		alertCount int
	}{
		"ten slow lines":  {repeatStepTimes(20, 200, 10, 600), 1},
		"nine slow lines": {repeatStepTimes(20, 200, 9, 600, 5, 200), 0},
		"9% slower":       {repeatStepTimes(20, 200, 40, 218), 0},
	} {
		h, d := detecttest.New(), &LogDetector{}
		for i, stepTime := range c.stepTimes {
			d.Observe(&detect.Context{
				Settings: &h.Settings, Job: &h.Job, Feed: profile.TrainingLog, Now: alert.Position{Step: int64(i)},
				LogStep: &profile.LogStep{StepTime: stepTime}, LogStepCount: i + 1,
			})
		}
		assert.Len(t, h.Alerts(), c.alertCount, name)
	}
}
