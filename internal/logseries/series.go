// Package logseries merges the steps that an attempt's streams report into one series.
//
// Every rank may write a log, and a trainer may write a console log, an event file and
// a CSV file at once. Their losses and even their step numbers can differ, so the step
// numbers, the loss and the step time each come from one primary stream at a time.
package logseries

import (
	"math"
	"slices"
	"time"

	"monitord/internal/interval"
	"monitord/internal/profile"
)

const (
	// maxNonFiniteRanges bounds Series.NonFiniteSteps.
	maxNonFiniteRanges = 64
	// A primary stream is replaced after the grace period plus inactiveIntervals of its own reporting intervals.
	inactiveIntervals = 3
)

// Stream identifies the origin of a step.
type Stream struct {
	Unit string
	// Rank is profile.Unknown for a log that all ranks share.
	Rank int
}

// Result classifies a step's contribution to a Series.
type Result uint8

// The results.
const (
	// Redundant: nothing.
	Redundant Result = iota
	// Merged: a new step or, if LogStep.Supplement is set, the loss or the step time of a known one.
	Merged
	// RankLocal: the loss of a rank other than the primary one is not finite, or is finite again.
	RankLocal
)

// primary is the stream that supplies one kind of value.
type primary struct {
	Unit     string             `cbor:"Unit"`
	Rank     int                `cbor:"Rank"`
	Source   profile.StepSource `cbor:"Source"`
	LastSeen time.Time          `cbor:"LastSeen"`
	// Interval is the latest time between two of its reports.
	Interval time.Duration `cbor:"Interval"`
}

// elect reports whether stream is the primary one, after making it so if the current one is inactive.
func (p *primary) elect(stream Stream, step *profile.LogStep, now time.Time, grace time.Duration) bool {
	silence := now.Sub(p.LastSeen)
	switch {
	case p.Unit == stream.Unit:
		if silence > 0 {
			p.Interval = silence
		}
		p.Source, p.LastSeen = step.Source, now
	case p.Unit == "" || silence > grace+inactiveIntervals*max(p.Interval, step.StepTime):
		*p = primary{Unit: stream.Unit, Rank: stream.Rank, Source: step.Source, LastSeen: now}
	default:
		return false
	}
	return true
}

// Series is the state of one attempt. The zero value is ready to use.
type Series struct {
	// Step is the latest step if Started, and LossStep the latest one with a loss if HasLoss.
	Step     int64 `cbor:"Step"`
	Started  bool  `cbor:"Started"`
	LossStep int64 `cbor:"LossStep"`
	HasLoss  bool  `cbor:"HasLoss"`
	// TimedStep is the latest step with a step time, if HasStepTime.
	TimedStep   int64 `cbor:"TimedStep,omitempty"`
	HasStepTime bool  `cbor:"HasStepTime,omitempty"`
	// Time is the latest timestamp.
	Time int64 `cbor:"Time"`

	StepPrimary primary `cbor:"StepPrimary,omitzero"`
	LossPrimary primary `cbor:"LossPrimary,omitzero"`
	TimePrimary primary `cbor:"TimePrimary,omitzero"`

	// NonFiniteSteps holds the steps whose non-finite loss was reported, and NonFiniteUnit
	// the other rank's stream that reported the latest.
	NonFiniteSteps interval.Spans `cbor:"Broken"`
	NonFiniteUnit  string         `cbor:"NonFiniteUnit,omitempty"`
}

// Add merges step, and removes from it the values that the series takes from another stream.
func (s *Series) Add(stream Stream, step *profile.LogStep, now time.Time, grace time.Duration) Result {
	// MindFormers prints a loss of zero on the pipeline stages that compute none.
	if step.Loss != nil && *step.Loss == 0 && stream.Rank >= 0 && !step.PolicyLoss {
		step.Loss = nil
	}
	isLossPrimary := step.Loss != nil && s.electLossPrimary(stream, step, now, grace)
	isComparable := isLossPrimary || step.Source == s.LossPrimary.Source
	addsNonFinite := isComparable && s.recordNonFiniteLoss(step)
	addsLoss := isLossPrimary && (!s.HasLoss || step.Step > s.LossStep || addsNonFinite)
	isStepPrimary := s.StepPrimary.elect(stream, step, now, grace)
	isNew := isStepPrimary && (!s.Started || step.Step > s.Step)
	addsTime := step.StepTime > 0 && (!s.HasStepTime || step.Step > s.TimedStep) && s.TimePrimary.elect(stream, step, now, grace)

	if !isLossPrimary && step.Loss != nil && (addsNonFinite || stream.Unit == s.NonFiniteUnit && isFinite(*step.Loss)) && !isNew {
		s.NonFiniteUnit = stream.Unit
		return RankLocal
	}
	if !isNew && !addsLoss && !addsTime {
		return Redundant
	}
	if isNew {
		s.Started, s.Step, s.Time = true, step.Step, max(s.Time, step.Time)
	}
	step.Supplement = !isNew
	if addsLoss {
		s.HasLoss, s.LossStep = true, max(s.LossStep, step.Step)
	} else if !isNew || step.Loss != nil && !addsNonFinite {
		*step = profile.LogStep{Step: step.Step, Time: step.Time, StepTime: step.StepTime, Source: step.Source, Supplement: !isNew}
	}
	if addsTime {
		s.HasStepTime, s.TimedStep = true, step.Step
	} else {
		step.StepTime = 0
	}
	return Merged
}

// ContinueIn transfers the primary roles of a rank's stream of one kind to stream, which continues its steps.
func (s *Series) ContinueIn(stream Stream, source profile.StepSource) {
	for _, p := range []*primary{&s.StepPrimary, &s.LossPrimary, &s.TimePrimary} {
		if p.Unit != "" && p.Rank == stream.Rank && p.Source == source {
			p.Unit = stream.Unit
		}
	}
}

// electLossPrimary prefers the lowest rank among streams of one kind, which then supplies all values.
func (s *Series) electLossPrimary(stream Stream, step *profile.LogStep, now time.Time, grace time.Duration) bool {
	p := &s.LossPrimary
	wasPrimary := p.Unit == stream.Unit
	if !wasPrimary && step.Source == p.Source && stream.Rank < p.Rank {
		*p = primary{}
	}
	if !p.elect(stream, step, now, grace) {
		return false
	}
	if !wasPrimary {
		for _, other := range []*primary{&s.StepPrimary, &s.TimePrimary} {
			if other.Unit != "" && other.Source == step.Source {
				*other = *p
			}
		}
	}
	return true
}

func isFinite(value float64) bool { return !math.IsNaN(value) && !math.IsInf(value, 0) }

// recordNonFiniteLoss reports whether step has a non-finite loss that no stream has reported yet.
func (s *Series) recordNonFiniteLoss(step *profile.LogStep) bool {
	span := interval.Span{Start: step.Step, End: step.Step + 1}
	if step.Loss == nil || isFinite(*step.Loss) || s.NonFiniteSteps.Within(span) > 0 {
		return false
	}
	s.NonFiniteSteps = append(s.NonFiniteSteps, span).Union()
	if len(s.NonFiniteSteps) > maxNonFiniteRanges {
		s.NonFiniteSteps[1].Start = s.NonFiniteSteps[0].Start
		s.NonFiniteSteps = slices.Delete(s.NonFiniteSteps, 0, 1)
	}
	return true
}
