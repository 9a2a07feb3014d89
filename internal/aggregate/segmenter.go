package aggregate

import "monitord/internal/profile"

// segmenter is an algorithm that divides a stream into steps: markerSegmenter, periodSegmenter or
// sequenceSegmenter.
type segmenter interface {
	// observe closes the steps that r, the newest open record of a tailed stream, completes.
	observe(agg *Aggregator, r *profile.Record)
	// findBoundaries adds the steps that the open records show to the state's Boundaries. final is set when
	// no record follows.
	findBoundaries(agg *Aggregator, final bool)
	// recordLimit returns the number of open records that the algorithm needs at most.
	recordLimit() int
	// finish closes all open steps of a tailed stream.
	finish(agg *Aggregator)
}

// selectSegmenter returns the algorithm for the records that the stream has contained so far.
func (s *aggregatorState) selectSegmenter() segmenter {
	switch {
	case s.SequenceSegmenter != nil:
		return s.SequenceSegmenter
	case s.HasMarkers:
		return markerSegmenter{}
	default:
		return &s.PeriodSegmenter
	}
}

// markerSegmenter takes the steps from the producer's markers, which addStepMarker records.
type markerSegmenter struct{}

func (markerSegmenter) observe(agg *Aggregator, r *profile.Record) {
	s := &agg.state
	if s.ScanLimiter.allowScan(s.Watermarks.observe(r, s.EventClock.Now), len(agg.open)) {
		agg.closeReadySteps()
	}
}

func (markerSegmenter) findBoundaries(*Aggregator, bool) {}

func (markerSegmenter) recordLimit() int { return maxOpenRecords }

func (markerSegmenter) finish(agg *Aggregator) { agg.closeStream() }
