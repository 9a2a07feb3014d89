package report

import (
	"slices"

	"cmp"

	"monitord/internal/profile"
	"monitord/internal/sketch"
)

// exactStepTimes is the number of steps up to which the median step time is exact.
const exactStepTimes = 1 << 13

// Training summarizes a job's training log. Here and in LogPoint, the cbor tags have no omitzero, because
// an omitted unknown value would be loaded as zero.
type Training struct {
	// Steps counts the steps that the log prints.
	Steps     int   `json:"steps" cbor:"steps"`
	FirstStep int64 `json:"first_step" cbor:"first_step"`
	LastStep  int64 `json:"last_step" cbor:"last_step"`
	// The losses exclude NaN and infinite values, which NotFinite counts.
	FirstLoss      Value  `json:"first_loss,omitzero" cbor:"first_loss"`
	LastLoss       Value  `json:"last_loss,omitzero" cbor:"last_loss"`
	MinLoss        Value  `json:"min_loss,omitzero" cbor:"min_loss"`
	NotFinite      int    `json:"losses_not_finite" cbor:"losses_not_finite"`
	FirstNotFinite *int64 `json:"first_step_not_finite,omitempty" cbor:"first_step_not_finite,omitempty"`
	// LastLossNotFinite is set when the latest loss is NaN or infinite.
	LastLossNotFinite bool `json:"last_loss_not_finite,omitempty" cbor:"last_loss_not_finite,omitempty"`
	Overflows         int  `json:"overflows" cbor:"overflows"`

	MeanStepMs   Value `json:"mean_step_ms,omitzero" cbor:"mean_step_ms,omitzero"`
	MedianStepMs Value `json:"median_step_ms,omitzero" cbor:"median_step_ms,omitzero"`
	// The latest logged values.
	LearningRate Value `json:"learning_rate,omitzero" cbor:"learning_rate"`
	GradNorm     Value `json:"grad_norm,omitzero" cbor:"grad_norm"`
	Throughput   Value `json:"throughput,omitzero" cbor:"throughput"`
}

// LogPoint is the mean of the logged values over a span of steps.
type LogPoint struct {
	Span
	Loss       Value `json:"loss,omitzero" cbor:"loss"`
	DurationMs Value `json:"duration_ms,omitzero" cbor:"duration_ms"`
	// MaxLoss is the highest finite loss of several steps, or nil for a single step.
	MaxLoss *Value `json:"max_loss,omitempty" cbor:"max_loss,omitempty"`
	// NotFinite is set when a loss in the span was NaN or infinite.
	NotFinite bool `json:"not_finite,omitempty" cbor:"not_finite,omitempty"`
}

func (p LogPoint) mergeNext(next LogPoint) LogPoint {
	merged := LogPoint{
		Span: p.extendTo(next.Span), Loss: averageKnown(p.Loss, next.Loss),
		DurationMs: averageKnown(p.DurationMs, next.DurationMs), NotFinite: p.NotFinite || next.NotFinite,
	}
	for _, loss := range []*Value{cmp.Or(p.MaxLoss, &p.Loss), cmp.Or(next.MaxLoss, &next.Loss)} {
		if loss.Known() && (merged.MaxLoss == nil || *loss > *merged.MaxLoss) {
			merged.MaxLoss = new(*loss)
		}
	}
	return merged
}

func averageKnown(a, b Value) Value {
	if !a.Known() {
		return b
	}
	if !b.Known() {
		return a
	}
	return a/2 + b/2
}

type logTotals struct {
	Summary   Training              `cbor:"Summary"`
	StepTimes sketch.DurationSketch `cbor:"StepTimes"`
	Points    timeline[LogPoint]    `cbor:"Points"`
}

func newLogTotals() *logTotals {
	return &logTotals{Summary: Training{
		FirstLoss: unknown, LastLoss: unknown, MinLoss: unknown,
		LearningRate: unknown, GradNorm: unknown, Throughput: unknown,
	}}
}

func (l *logTotals) add(step *profile.LogStep) {
	s := &l.Summary
	if s.Steps == 0 {
		s.FirstStep = step.Step
	}
	if !step.Supplement {
		s.Steps++
		s.LastStep = step.Step
	}
	setIfPresent(&s.LearningRate, step.LearningRate)
	setIfPresent(&s.GradNorm, step.GradNorm)
	setIfPresent(&s.Throughput, step.Throughput)
	if step.Overflow != nil && *step.Overflow {
		s.Overflows++
	}

	point := LogPoint{First: step.Step, Last: step.Step, Steps: 1, Loss: unknown, DurationMs: unknown}
	if step.Loss != nil {
		point.Loss = Value(*step.Loss)
		point.NotFinite = !point.Loss.Known()
		s.addLoss(step.Step, point.Loss)
	}
	if step.StepTime > 0 {
		point.DurationMs = nanosToMillis(float64(step.StepTime))
		l.StepTimes.Add(step.StepTime, 0, exactStepTimes)
	}
	if step.Supplement {
		supplementColumn(l.Points.Recent, point)
		supplementColumn(l.Points.Whole, point)
	} else {
		l.Points.add(point)
	}
}

// supplementColumn fills in the values that the newest column at or before point's step lacks.
func supplementColumn(columns []LogPoint, point LogPoint) {
	for index, column := range slices.Backward(columns) {
		if column.First > point.First {
			continue
		}
		if !column.Loss.Known() {
			columns[index].Loss = point.Loss
		}
		if !column.DurationMs.Known() {
			columns[index].DurationMs = point.DurationMs
		}
		columns[index].NotFinite = column.NotFinite || point.NotFinite
		return
	}
}

func setIfPresent(latest *Value, printed *float64) {
	if printed != nil {
		*latest = Value(*printed)
	}
}

func (t *Training) addLoss(step int64, loss Value) {
	t.LastLossNotFinite = !loss.Known()
	if !loss.Known() {
		if t.NotFinite == 0 {
			t.FirstNotFinite = &step
		}
		t.NotFinite++
		return
	}
	if !t.FirstLoss.Known() {
		t.FirstLoss, t.MinLoss = loss, loss
	}
	t.LastLoss, t.MinLoss = loss, min(t.MinLoss, loss)
}

func (l *logTotals) training() *Training {
	s := l.Summary
	s.MeanStepMs, s.MedianStepMs = unknown, unknown
	if times := sketch.Summarize(&l.StepTimes); times.Count > 0 {
		s.MeanStepMs, s.MedianStepMs = nanosToMillis(times.Mean), nanosToMillis(times.Median)
	}
	return &s
}
