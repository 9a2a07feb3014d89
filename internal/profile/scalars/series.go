// Package scalars reads named scalars from TensorBoard event files and from metrics.csv, and assembles them into steps.
package scalars

import (
	"monitord/internal/profile"
	"monitord/internal/profile/internal/logstep"
)

// series groups scalars by step, and chooses the training loss among their names.
type series struct {
	out     *profile.Stream
	source  profile.StepSource
	metrics logstep.MetricCache
	arena   logstep.Arena
	state   seriesState
}

type seriesState struct {
	// LossName is the best candidate for the training loss so far. Of equal priority, the first counts.
	LossName     string               `cbor:"LossName"`
	LossPriority logstep.LossPriority `cbor:"LossPriority"`
	// Pending is the newest step, and IsModified is set while it has values that were not emitted.
	Pending    logstep.Builder `cbor:"Pending"`
	IsModified bool            `cbor:"IsModified"`
	Timer      logstep.Timer   `cbor:"Timer"`
	// BatchSize is the greatest common divisor of the sample counts, where those replace steps.
	BatchSize int64 `cbor:"BatchSize"`
	HasSteps  bool  `cbor:"HasSteps"`
	// StartTime is the creation time of an event file, or zero.
	StartTime int64 `cbor:"StartTime"`
}

func newSeries(out *profile.Stream, source profile.StepSource, lossName string) series {
	return series{out: out, source: source, metrics: logstep.MetricCache{LossName: lossName}}
}

// add takes one scalar. timestamp is in epoch nanoseconds, or zero.
func (s *series) add(name []byte, metric logstep.Metric, step, timestamp int64, value float64) {
	state := &s.state
	if metric.Field == logstep.Loss && string(name) != state.LossName {
		if metric.Priority <= state.LossPriority {
			return
		}
		state.LossName, state.LossPriority = string(name), metric.Priority
	}
	if step != state.Pending.Step || state.Pending.Present == 0 {
		s.flush()
		state.Pending = logstep.Builder{Step: step, Source: s.source}
	}
	if metric.Field == logstep.Loss {
		state.Pending.Time = timestamp
		state.Pending.Replace(metric.Field, value)
	} else {
		state.Pending.Set(metric.Field, value)
	}
	state.IsModified = true
}

// flush emits the pending step if it has a loss. More values for the same step cause it to be emitted again.
func (s *series) flush() {
	state := &s.state
	if !state.IsModified || !state.Pending.Has(logstep.Loss) {
		return
	}
	state.IsModified, state.HasSteps = false, true
	builder := state.Pending
	builder.PolicyLoss = state.LossPriority == logstep.PolicyGradientLoss
	// torchtitan has no loss scaler. It writes a placeholder on pipeline stages without a loss.
	isTitan := state.LossName == "loss_metrics/global_avg_loss"
	builder.ScalerUnknown = !isTitan
	if isTitan && builder.Values[logstep.Loss] < 0 {
		builder.Clear(logstep.Loss)
	}
	if state.LossPriority == logstep.PerSampleLoss && builder.Step > 0 {
		state.BatchSize = greatestCommonDivisor(state.BatchSize, builder.Step)
		builder.Step /= state.BatchSize
	}
	s.out.Logged = append(s.out.Logged, profile.LogStep{})
	step := &s.out.Logged[len(s.out.Logged)-1]
	builder.Build(&s.arena, step)
	if step.Time != 0 {
		if measured := state.Timer.Measure(step.Step, step.Time); step.StepTime == 0 {
			step.StepTime = measured
		}
	}
}

func greatestCommonDivisor(a, b int64) int64 {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}
