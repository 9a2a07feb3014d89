package logseries

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"monitord/internal/profile"
)

const grace = 10 * time.Second

// recorder counts what a Series passes on.
type recorder struct {
	series                                  Series
	now                                     time.Time
	stepCount, lossCount, timeCount, locals int
}

func (r *recorder) add(stream Stream, first, last int64, template profile.LogStep) {
	for number := first; number <= last; number++ {
		step := template
		step.Step = number
		switch r.series.Add(stream, &step, r.now, grace) {
		case Merged:
			for counter, isSet := range map[*int]bool{
				&r.stepCount: !step.Supplement, &r.lossCount: step.Loss != nil, &r.timeCount: step.StepTime > 0,
			} {
				if isSet {
					*counter++
				}
			}
		case RankLocal:
			r.locals++
		case Redundant:
		}
	}
}

func (r *recorder) listCounts() []int { return []int{r.stepCount, r.lossCount, r.timeCount, r.locals} }

func TestSeries_SourcesInAnyOrderGiveOneSeries(t *testing.T) {
	sources := []func(*recorder){
		func(r *recorder) {
			r.add(Stream{"metrics.csv", -1}, 0, 39, profile.LogStep{Source: profile.MetricsTable, Loss: new(2.0)})
		},
		func(r *recorder) {
			r.add(Stream{"events", -1}, 0, 39, profile.LogStep{Source: profile.EventFile, Loss: new(2.0), StepTime: time.Second})
		},
		func(r *recorder) { r.add(Stream{"train.log", -1}, 1, 40, profile.LogStep{Source: profile.ProgressBar}) },
	}
	for _, order := range [][]int{{0, 1, 2}, {0, 2, 1}, {1, 0, 2}, {1, 2, 0}, {2, 0, 1}, {2, 1, 0}} {
		var r recorder
		for _, index := range order {
			sources[index](&r)
		}
		assert.Equal(t, []int{40, 40, 40, 0}, r.listCounts(), "order %v", order)
	}
}

func TestSeries_LossComesFromLastPipelineStage(t *testing.T) {
	var r recorder
	for step := range int64(10) {
		r.add(Stream{"worker_0.log", 0}, step, step, profile.LogStep{Loss: new(0.0), StepTime: time.Second})
		r.add(Stream{"worker_3.log", 3}, step, step, profile.LogStep{Loss: new(2.0), StepTime: time.Second})
	}
	assert.Equal(t, []int{10, 10, 10, 0}, r.listCounts())
}

func TestSeries_InactivePrimaryIsReplaced(t *testing.T) {
	var r recorder
	template := profile.LogStep{Loss: new(2.0), StepTime: time.Second}
	r.add(Stream{"worker_0.log", 0}, 1, 5, template)
	r.add(Stream{"worker_1.log", 1}, 1, 6, template)
	assert.Equal(t, []int{5, 5, 5, 0}, r.listCounts())
	r.now = r.now.Add(time.Minute)
	r.add(Stream{"worker_1.log", 1}, 7, 9, template)
	assert.Equal(t, []int{8, 8, 8, 0}, r.listCounts())
}

func TestSeries_NonFiniteLossOfAnotherRankIsReportedOnce(t *testing.T) {
	var r recorder
	r.add(Stream{"worker_0.log", 0}, 1, 10, profile.LogStep{Loss: new(2.0)})
	r.add(Stream{"worker_1.log", 1}, 5, 6, profile.LogStep{Loss: new(math.NaN())})
	r.add(Stream{"worker_2.log", 2}, 5, 6, profile.LogStep{Loss: new(math.NaN())})
	r.add(Stream{"worker_2.log", 2}, 7, 10, profile.LogStep{Loss: new(2.0)})
	assert.Equal(t, 2, r.locals)
	r.add(Stream{"worker_1.log", 1}, 7, 10, profile.LogStep{Loss: new(2.0)})
	assert.Equal(t, 6, r.locals, "the recovery of the rank that was reported")
}

func TestArrivalTimer_Measure(t *testing.T) {
	var timer ArrivalTimer
	measure := func(arrival time.Duration, steps ...profile.LogStep) time.Duration {
		return timer.Measure(steps, int64(arrival))
	}
	assert.Zero(t, measure(0, profile.LogStep{Step: 1}), "backlog")
	assert.Zero(t, measure(time.Second, profile.LogStep{Step: 2}), "first arrival")
	assert.Equal(t, 200*time.Millisecond, measure(1400*time.Millisecond, profile.LogStep{Step: 3}, profile.LogStep{Step: 4}))
	assert.Zero(t, measure(1500*time.Millisecond, profile.LogStep{Step: 4}), "repeated step")
	assert.Equal(t, 600*time.Millisecond, measure(2*time.Second, profile.LogStep{Step: 5}))
	assert.Zero(t, measure(time.Minute, profile.LogStep{Step: 1}), "restart")
	assert.Zero(t, measure(2*time.Minute, profile.LogStep{Step: 2, Time: 1}), "own timestamps")
}
