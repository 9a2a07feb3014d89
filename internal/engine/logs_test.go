package engine_test

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/model"
	"monitord/internal/profile"
)

func logSource(unit string, rank int) model.Source {
	return model.Source{Job: "j", Feed: profile.TrainingLog, Unit: unit, Rank: rank}
}

// logSteps delivers the steps from first to last of a log. Each takes 1 s unless edit changes it.
func (h *harness) logSteps(unit string, rank int, first, last int64, edit func(*profile.LogStep)) {
	m := &model.Message{Source: logSource(unit, rank)}
	for n := first; n <= last; n++ {
		step := profile.LogStep{Step: n, StepTime: time.Second + time.Duration(n%3)*time.Millisecond, Loss: new(2.0)}
		if edit != nil {
			edit(&step)
		}
		m.Logged = append(m.Logged, step)
	}
	h.accept(m)
}

func nanAt(n int64) func(*profile.LogStep) {
	return func(s *profile.LogStep) {
		if s.Step == n {
			s.Loss = new(math.NaN())
		}
	}
}

func TestLogs_DuplicateStepsCountOnce(t *testing.T) {
	h := newHarness(t)
	for rank, unit := range []string{"worker_0.log", "worker_1.log", "worker_2.log"} {
		h.logSteps(unit, rank, 1, 100, nanAt(40))
	}
	assert.Len(t, h.logged, 100)
	status := h.engine.Jobs()[0]
	assert.Equal(t, []int{3, 100}, []int{status.Ranks, status.Steps})
	assert.EqualValues(t, 40, h.requireSingleAlert(alert.Loss).FirstStep)
}

func TestLogs_NaNInOneRankRaisesAlert(t *testing.T) {
	h := newHarness(t)
	h.logSteps("worker_0.log", 0, 1, 100, nil)
	h.logSteps("worker_1.log", 1, 1, 100, nanAt(40))
	assert.EqualValues(t, 40, h.requireSingleAlert(alert.Loss).FirstStep)
}

func TestLogs_LossComesFromLastStage(t *testing.T) {
	h := newHarness(t)
	h.logSteps("worker_0.log", 0, 1, 10, func(s *profile.LogStep) { s.Loss = new(0.0) })
	h.logSteps("worker_3.log", 3, 1, 10, nil)
	var losses []float64
	for _, s := range h.logged {
		if s.Loss != nil {
			losses = append(losses, *s.Loss)
		}
	}
	assert.Equal(t, []float64{2, 2, 2, 2, 2, 2, 2, 2, 2, 2}, losses)
	assert.Equal(t, 10, h.engine.Jobs()[0].Steps)
}

func TestLogs_RegressionReportsNoRank(t *testing.T) {
	h := newHarness(t)
	h.logSteps("worker_0.log", 0, 1, 100, func(s *profile.LogStep) {
		switch {
		case s.Step == 1 || s.Step == 20 || s.Step == 21:
			s.StepTime = time.Minute // compilation, and an evaluation
		case s.Step >= 50:
			s.StepTime += 250 * time.Millisecond
		}
	})
	slower := h.requireSingleAlert(alert.StepRegression)
	assert.Empty(t, slower.Ranks)
	assert.EqualValues(t, 50, slower.FirstStep)
	assert.InDelta(t, 0.2, slower.LostFraction, 0.01)
}

func TestLogs_DecreasingStepStartsAttempt(t *testing.T) {
	h := newHarness(t)
	h.logSteps("train.log", profile.Unknown, 1, 50, nanAt(50))
	h.logSteps("train.log", profile.Unknown, 41, 60, nanAt(50))
	changes := h.changesOfKind(alert.Loss)
	require.Len(t, changes, 3)
	assert.Equal(t, "the job was restarted", changes[1].Reason)
	assert.NotEqual(t, changes[0].ID, changes[2].ID)
}

func TestLogs_ShortSpeedupKeepsBaseline(t *testing.T) {
	h := newHarness(t)
	h.logSteps("train.log", profile.Unknown, 1, 200, func(s *profile.LogStep) {
		if s.Step > 50 && s.Step <= 62 {
			s.StepTime /= 2
		}
	})
	assert.Empty(t, h.changes)
}

func TestLogs_FrequentPausesAreNoRegression(t *testing.T) {
	h := newHarness(t)
	h.logSteps("train.log", profile.Unknown, 1, 600, func(s *profile.LogStep) {
		if s.Step > 30 && s.Step%11 < 6 {
			s.StepTime *= 4
		}
	})
	assert.Empty(t, h.changes)
}

func TestLogs_UntimedLinesAreTimedByArrival(t *testing.T) {
	h := newHarness(t)
	arrival := h.now
	for step := int64(1); step <= 80; step++ {
		arrival = arrival.Add(200*time.Millisecond + time.Duration(step%3)*time.Millisecond)
		if step > 40 {
			arrival = arrival.Add(400 * time.Millisecond)
		}
		h.accept(&model.Message{
			Source: logSource("train.log", profile.Unknown), State: model.StreamGrowing, ArrivalTime: arrival.UnixNano(),
			Logged: []profile.LogStep{{Step: step, Loss: new(2.0)}},
		})
	}
	assert.EqualValues(t, 41, h.requireSingleAlert(alert.StepRegression).FirstStep)
}

func TestLogs_LastingNaNOfOneRankIsOneAlert(t *testing.T) {
	h := newHarness(t)
	for first := int64(1); first < 200; first += 50 {
		h.logSteps("worker_0.log", 0, first, first+49, nil)
		h.logSteps("worker_2.log", 2, first, first+49, func(s *profile.LogStep) {
			if s.Step >= 30 {
				s.Loss = new(math.NaN())
			}
		})
	}
	alerts := h.engine.Jobs()[0].Alerts
	require.Len(t, alerts, 1)
	assert.Equal(t, []any{alert.Firing, alert.Critical, int64(30)}, []any{alerts[0].State, alerts[0].Severity, alerts[0].FirstStep})
}

func TestLogs_TimeoutBeforeAnotherNodesErrorIsNoHang(t *testing.T) {
	h := newHarness(t)
	h.logSteps("node0.log", profile.Unknown, 1, 30, nil)
	h.accept(&model.Message{
		Source: logSource("node0.log", profile.Unknown), LogEvents: []profile.LogEvent{{Kind: profile.CollectiveTimedOut, After: 30}},
	})
	failure := profile.NewFailure(profile.CauseOutOfMemory, profile.Exited)
	failure.Rank, failure.Exception = 9, "torch.OutOfMemoryError"
	h.accept(&model.Message{
		Source:    logSource("node1.log", profile.Unknown),
		LogEvents: []profile.LogEvent{{Kind: profile.ProcessFailed, Failure: failure, FromTraining: true}},
	})
	h.finish()
	assert.Equal(t, []int{9}, h.requireSingleAlert(alert.Crash).Ranks)
	assert.Empty(t, h.changesOfKind(alert.Hang))
}
