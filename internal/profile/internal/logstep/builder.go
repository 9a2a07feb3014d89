// Package logstep assembles a profile.LogStep from named values, for all formats that report training steps.
package logstep

import (
	"math"
	"time"

	"monitord/internal/profile"
)

// Field identifies a value that a log can report for a step. The values are persisted.
type Field uint8

// The fields.
const (
	Loss Field = iota
	LearningRate
	GradNorm
	LossScale
	Throughput
	StepMillis
	StepSeconds
	// SkippedCount is the number of skipped steps. Overflow only indicates whether there were any.
	SkippedCount
	Overflow
	// NaNCount is the number of steps whose loss was not finite.
	NaNCount
	// PartialLoss is the first of several named losses. It is used when there is no total.
	PartialLoss
	fieldCount
)

const (
	// maxStepTime keeps a malformed step time from overflowing a time.Duration.
	maxStepTime = 365 * 24 * time.Hour
	// arenaBlockSize is the number of steps whose values share one allocation.
	arenaBlockSize = 32
)

// Builder collects the values of one step. The zero value is an empty step 0.
type Builder struct {
	Step int64 `cbor:"Step"`
	Time int64 `cbor:"Time"`
	// Source, PolicyLoss and ScalerUnknown are those of profile.LogStep.
	Source        profile.StepSource `cbor:"Source"`
	PolicyLoss    bool               `cbor:"PolicyLoss"`
	ScalerUnknown bool               `cbor:"ScalerUnknown"`
	// Present has one bit for each Field that Values holds.
	Present uint16              `cbor:"Present"`
	Values  [fieldCount]float64 `cbor:"Values"`
}

// Has reports whether field is set.
func (b *Builder) Has(field Field) bool { return b.Present&(1<<field) != 0 }

// Set sets field unless it is already set: text that another process appends to a line comes later.
func (b *Builder) Set(field Field, value float64) {
	if !b.Has(field) {
		b.Replace(field, value)
	}
}

// Replace sets field unconditionally.
func (b *Builder) Replace(field Field, value float64) {
	b.Present |= 1 << field
	b.Values[field] = value
}

// Clear removes field.
func (b *Builder) Clear(field Field) {
	b.Present &^= 1 << field
	b.Values[field] = 0
}

// stepValues holds all that one profile.LogStep points to.
type stepValues struct {
	numbers  [Throughput + 1]float64
	overflow bool
}

// Arena allocates the values of steps in blocks. The zero value is ready to use.
type Arena struct{ free []stepValues }

// Build writes the step to step, which must be zero.
func (b *Builder) Build(arena *Arena, step *profile.LogStep) {
	b.resolveLoss()
	if len(arena.free) == 0 {
		arena.free = make([]stepValues, arenaBlockSize)
	}
	values := &arena.free[0]
	arena.free = arena.free[1:]
	values.numbers = [Throughput + 1]float64(b.Values[:])
	pointer := func(field Field) *float64 {
		if !b.Has(field) {
			return nil
		}
		return &values.numbers[field]
	}
	step.Step, step.Time, step.Source, step.PolicyLoss = b.Step, b.Time, b.Source, b.PolicyLoss
	step.Loss, step.LearningRate = pointer(Loss), pointer(LearningRate)
	step.GradNorm, step.Throughput = pointer(GradNorm), pointer(Throughput)
	// DeepSpeed prints a scale of -1 when it has no scaler.
	if b.Values[LossScale] >= 0 {
		step.LossScale = pointer(LossScale)
	}
	step.ScalerUnknown = b.ScalerUnknown && step.LossScale == nil
	if b.Has(SkippedCount) || b.Has(Overflow) {
		values.overflow = b.Values[SkippedCount] > 0 || b.Values[Overflow] > 0
		step.Overflow = &values.overflow
	}
	if count := b.Values[SkippedCount]; count > 0 {
		step.Skipped = int64(min(count, math.MaxInt32))
	}
	nanos := b.Values[StepMillis] * 1e6
	if !b.Has(StepMillis) {
		nanos = b.Values[StepSeconds] * 1e9
	}
	if nanos > 0 && nanos < float64(maxStepTime) {
		step.StepTime = time.Duration(nanos + 0.5)
	}
}

// resolveLoss restores a NaN loss that the trainer filtered out, and substitutes a partial loss for a missing total.
func (b *Builder) resolveLoss() {
	// Megatron omits a NaN from the mean that it prints. Transformers' Trainer replaces it with 0.
	norm := b.Values[GradNorm]
	isFiltered := b.ScalerUnknown && b.Has(Loss) && b.Values[Loss] == 0 && (math.IsNaN(norm) || math.IsInf(norm, 0))
	if b.Values[NaNCount] > 0 || isFiltered {
		b.Replace(Loss, math.NaN())
	}
	if b.Has(PartialLoss) {
		b.Set(Loss, b.Values[PartialLoss])
	}
}
