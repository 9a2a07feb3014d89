package join

import (
	"math"
	"slices"
	"time"

	"monitord/internal/model"
	"monitord/internal/stat"
)

const (
	// maxStepTimings is the number of steps kept for offset estimation.
	maxStepTimings = 32
	// minOverlap is the minimum number of steps from which an offset is estimated.
	minOverlap = 3
	// confirmationSteps is the number of steps after which a provisional offset is estimated again.
	confirmationSteps = 16
)

// stepTiming is a step's end time and duration.
type stepTiming struct {
	End      int64         `cbor:"End"`
	Duration time.Duration `cbor:"Duration"`
}

// clockOffsetEstimator aligns the steps of a rank that has no step numbers. Collectives synchronize the ranks,
// so their step durations have the same jitter. Cross-correlating the duration sequences gives the clock
// offset, even if it exceeds a step.
type clockOffsetEstimator struct {
	// Offset is the rank's clock minus the reference clock, in nanoseconds.
	Offset int64 `cbor:"Offset"`
	// Initialized is set once Offset puts the rank's steps in phase with the frames.
	Initialized bool `cbor:"Placed"`
	// Estimated is set while the durations match at Offset. A short sequence can match by chance, so the
	// estimate is Provisional, and StepTimings is kept, for confirmationSteps.
	Estimated   bool         `cbor:"Found"`
	Provisional bool         `cbor:"OnTrial"`
	StepTimings []stepTiming `cbor:"Beats,omitempty"`
	// SkippedFrameCount counts the consecutive frames that the rank was ahead of, and MismatchCount those in
	// which its step duration differed from the reference.
	SkippedFrameCount int `cbor:"Skipped"`
	MismatchCount     int `cbor:"Misfits"`
}

func appendStepTiming(timings []stepTiming, b stepTiming) []stepTiming {
	return append(timings[max(0, len(timings)+1-maxStepTimings):], b)
}

// initClockOffsets gives each new unnumbered rank the smallest offset that puts its steps in phase with the
// frames.
func (j *Joiner) initClockOffsets() {
	var reference stepTiming
	if n := len(j.StepTimings); n > 0 {
		reference = j.StepTimings[n-1]
	}
	for _, s := range j.Ranks {
		e := s.head()
		if e == nil || reference.Duration > 0 && (s.Clock.Initialized || e.hasStepNumber()) {
			continue
		}
		if reference.Duration <= 0 {
			reference = stepTiming{e.Summary.End() - s.Clock.Offset, e.Summary.Duration}
		} else if e.Summary.Boundary == model.Inferred {
			s.Clock.Offset = int64(math.Remainder(float64(e.Summary.End()-reference.End), float64(reference.Duration)))
		}
		s.Clock.Initialized = true
	}
}

// updateClockOffsets updates the offsets of unnumbered ranks after a frame that ended at end.
func (j *Joiner) updateClockOffsets(frame *Frame, states []*rankState, end int64) {
	// The reference clock is that of the lowest rank with a confirmed offset; initially that of the first
	// rank.
	states[0].Clock.Estimated = states[0].Clock.Estimated || len(j.StepTimings) == 0
	reference := frame.Duration
	if index := slices.IndexFunc(states, func(s *rankState) bool { return s.Clock.Estimated && !s.Clock.Provisional }); index >= 0 {
		end, reference = frame.Ranks[index].End()-states[index].Clock.Offset, frame.Ranks[index].Duration
	}
	j.StepTimings = appendStepTiming(j.StepTimings, stepTiming{end, reference})
	for i, s := range states {
		r, c := &frame.Ranks[i], &s.Clock
		c.SkippedFrameCount = 0
		if s.LastStep == frame.Step {
			continue
		}
		if (r.Duration - reference).Abs() > reference/20 {
			r.Misaligned = true
			c.MismatchCount++
		} else {
			c.MismatchCount = 0
		}
		if c.Estimated = c.Estimated && c.MismatchCount < minOverlap; !c.Estimated || c.MismatchCount == 0 {
			c.Offset = r.End() - end
		}
		if c.Estimated && !c.Provisional {
			continue
		}
		c.StepTimings = appendStepTiming(c.StepTimings, stepTiming{r.End(), r.Duration})
		if c.Estimated && len(c.StepTimings) >= confirmationSteps {
			c.estimateOffset(c.StepTimings, j.StepTimings)
			c.Provisional, c.StepTimings = false, nil
		} else if !c.Estimated && (j.FrameCount <= maxStepTimings || j.FrameCount%maxStepTimings == 0 || c.MismatchCount > 0) {
			c.estimateOffset(c.StepTimings, j.StepTimings)
		}
	}
	j.estimateLargeOffsets()
}

// estimateLargeOffsets estimates the offsets of ranks that have been ahead of many consecutive frames.
func (j *Joiner) estimateLargeOffsets() {
	for _, s := range j.Ranks {
		if s.Clock.SkippedFrameCount < maxStepTimings/2 || s.Clock.Estimated || len(s.Queue) <= minOverlap || s.head() == nil || s.head().hasStepNumber() {
			continue
		}
		var timings []stepTiming
		for _, e := range s.Queue[:minOverlap+1] {
			timings = append(timings, stepTiming{e.Summary.End(), e.Summary.Duration})
		}
		s.Clock.estimateOffset(timings, j.StepTimings)
	}
}

// estimateOffset sets Offset if one shift of own against frames has a residual 5 times smaller than any other.
func (c *clockOffsetEstimator) estimateOffset(own, frames []stepTiming) {
	best, second, offset := math.Inf(1), math.Inf(1), int64(0)
	residuals := make([]float64, 0, maxStepTimings)
	for shift := minOverlap - len(own); shift <= len(frames)-minOverlap; shift++ {
		from, to := max(0, -shift), min(len(own), len(frames)-shift)
		if to-from < minOverlap {
			continue
		}
		residuals = residuals[:0]
		for i := from; i < to; i++ {
			residuals = append(residuals, float64((own[i].Duration - frames[i+shift].Duration).Abs()))
		}
		slices.Sort(residuals)
		if residual := stat.Quantile(residuals, 0.75) + float64(time.Microsecond); residual < best {
			best, second, offset = residual, best, own[to-1].End-frames[to-1+shift].End
		} else {
			second = min(second, residual)
		}
	}
	if !math.IsInf(second, 1) && 5*best < second {
		*c = clockOffsetEstimator{Offset: offset, Initialized: true, Estimated: true, Provisional: true}
	}
}
