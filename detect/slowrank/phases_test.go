package slowrank

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/detect"
	"monitord/detect/internal/detecttest"
	"monitord/internal/model"
	"monitord/internal/profile/probefeed"
)

const healthyCompute = 100 * time.Millisecond

func newPhaseSummary(step int64) *model.StepSummary {
	return &model.StepSummary{
		Step: step, Capabilities: model.HasCompute | model.HasComm, Compute: healthyCompute, Loader: 1, KernelCount: 1,
	}
}

// observePhaseSteps runs a Detector on 60 steps of three ranks, as the probe reports them. prepare edits each step.
func observePhaseSteps(h *detecttest.Harness, prepare func(c *detect.Context)) {
	var d Detector
	for step := range int64(60) {
		f := detecttest.NewFrame(3, 3, 2*healthyCompute, 0)
		for i := range f.Ranks {
			f.Ranks[i].StepSummary = newPhaseSummary(step)
		}
		c := h.NextStep(f)
		c.Feed = probefeed.Feed
		prepare(c)
		f.AssignPeers()
		d.Observe(c)
	}
}

func TestDetector_IgnoresPeriodicTasksOfRankZero(t *testing.T) {
	for name, test := range map[string]struct {
		rank       int
		period     int64
		cause      string
		isReported bool
	}{
		"logging in every second step": {0, 2, model.CausePause, false},
		"unmarked evaluation":          {0, 6, model.CausePause, false},
		"a pause in every step":        {0, 1, model.CausePause, true},
		"periodic garbage collection":  {0, 6, model.CauseGC, true},
		"a periodic loader stall":      {0, 6, model.CauseLoader, true},
		"a periodic pause of rank 1":   {1, 6, model.CausePause, true},
	} {
		h := detecttest.New()
		observePhaseSteps(h, func(c *detect.Context) {
			if s := c.Frame.Ranks[test.rank].StepSummary; s.Step >= 10 && s.Step%test.period == 0 {
				s.InteriorIdle, s.IdleIn = healthyCompute, []model.NameTime{{Name: test.cause, Time: healthyCompute}}
				s.Loader += model.TimeOf(s.IdleIn, model.CauseLoader)
			}
		})
		assert.Equal(t, test.isReported, len(h.Alerts()) > 0, name)
	}
}

func TestDetector_KeepsTheCauseOfAWindow(t *testing.T) {
	const delay = 60 * time.Millisecond
	// The operator with the largest excess depends on the reference rank.
	operatorTimes := [][2]time.Duration{
		{100 * time.Millisecond, 0}, {0, 100 * time.Millisecond}, {80 * time.Millisecond, 80 * time.Millisecond},
	}
	h := detecttest.New()
	causes := make(map[string]bool)
	observePhaseSteps(h, func(c *detect.Context) {
		step := c.Frame.Step
		c.Frame.Ranks[2].Compute += delay
		c.Frame.Ranks[step%2].Compute -= time.Microsecond
		if step == 20 {
			for rank, times := range operatorTimes {
				s := newPhaseSummary(step)
				s.Start, s.Compute = c.Frame.Start-int64(time.Second), times[0]+times[1]
				s.Kernels = []model.NameTime{{Name: "a", Time: times[0]}, {Name: "b", Time: times[1]}}
				h.Job.WindowSteps = append(h.Job.WindowSteps, detect.WindowStep{Rank: rank, Summary: s})
			}
		}
		if step > 20 {
			require.Len(t, h.Alerts(), 1)
			causes[h.Alerts()[0].Cause] = true
		}
	})
	require.Len(t, causes, 1)
	assert.True(t, causes["a"] || causes["b"], causes)
}

func TestDetector_IgnoresTheCostOfPreemption(t *testing.T) {
	for name, test := range map[string]struct {
		excess, runQueue time.Duration
		isReported       bool
	}{
		"a small excess on an idle host":  {7 * time.Millisecond, 0, true},
		"a small excess under contention": {7 * time.Millisecond, 50 * time.Millisecond, false},
		"a large excess under contention": {30 * time.Millisecond, 50 * time.Millisecond, true},
	} {
		h := detecttest.New()
		observePhaseSteps(h, func(c *detect.Context) {
			if s := c.Frame.Ranks[1].StepSummary; s.Step >= 10 {
				s.Compute, s.Comm, s.RunQueue = s.Compute+test.excess, test.runQueue, test.runQueue
			}
		})
		assert.Equal(t, test.isReported, len(h.Alerts()) > 0, name)
	}
}
