package aggregate

import (
	"cmp"
	"slices"
	"time"

	"monitord/internal/interval"
	"monitord/internal/model"
	"monitord/internal/profile"
)

const (
	// stepTimeWindow is the number of steps, or of dumps if those are less frequent, over which the step
	// time of a stream without exact times is averaged.
	stepTimeWindow = 4
	// maxLostAnchors is the maximum number of consecutive steps that are separated without their anchors.
	maxLostAnchors = 8
	// minRecordsWithoutAnchor is the minimum number of records after which anchor detection restarts.
	minRecordsWithoutAnchor = 4096
	// sameDumpTolerance is the time within which two anchors count as written by one dump.
	sameDumpTolerance = int64(5 * time.Millisecond)
)

// sequenceSegmenter infers the steps of a stream that has only numbered collectives, possibly with lost
// records and without exact times. A step ends with an anchor in the largest group, whose sequence numbers
// all its members share.
type sequenceSegmenter struct {
	Series []series `cbor:"Series"`
	// A step ends at the record of series Anchor with Seq % Period == Phase. Period is zero until it is
	// detected. World is the job's size at detection.
	Anchor int   `cbor:"Anchor"`
	World  int   `cbor:"World"`
	Period int64 `cbor:"Per"`
	Phase  int64 `cbor:"Phase"`
	// Step is the last closed step, and Ends holds the end times of the latest steps.
	Step int64     `cbor:"Step"`
	Ends []stepEnd `cbor:"Ends"`
	// UnreliableStepCount counts the next steps whose times are invalid because one dump held several
	// steps.
	UnreliableStepCount int `cbor:"Blurred"`
	// LastAnchorTime is the event time of the last anchor, or of the start of detection. Detection is
	// retried at NextAttemptAt open records.
	LastAnchorTime int64 `cbor:"Since"`
	NextAttemptAt  int   `cbor:"TryAt"`
}

type stepEnd struct {
	Step int64 `cbor:"Step"`
	Time int64 `cbor:"Time"`
}

// findBoundaries does nothing: observe emits each step as soon as its anchor arrives.
func (*sequenceSegmenter) findBoundaries(*Aggregator, bool) {}

func (*sequenceSegmenter) recordLimit() int { return maxOpenRecords }

func (s *sequenceSegmenter) observe(agg *Aggregator, r *profile.Record) {
	now := agg.state.EventClock.Now
	if s.LastAnchorTime == 0 || s.Period > 0 && agg.stream.Origin.World > s.World {
		s.LastAnchorTime, s.Period, s.NextAttemptAt = now, 0, 0
	}
	attemptDue := len(agg.open) >= s.NextAttemptAt || isScalar(r) && len(agg.open) < 1<<10
	if s.Period > 0 {
		agg.closeAtAnchors(len(agg.open) - 1)
	} else if agg.state.ScanLimiter.allowScan(attemptDue, len(agg.open)) {
		s.NextAttemptAt = len(agg.open) + len(agg.open)/4
		if agg.selectSequenceAnchor(now-s.LastAnchorTime < anchorTimeout) {
			agg.closeAtAnchors(0)
		}
	}
	// On timeout, emit the records for their metrics and restart detection.
	if now-s.LastAnchorTime > segmentationTimeout && len(agg.open) > s.maxRecordsWithoutAnchor() {
		agg.emitUnsegmented()
		*s, agg.state.ScanLimiter = sequenceSegmenter{}, scanLimiter{}
	}
}

// maxRecordsWithoutAnchor returns the record count of maxPeriodsWithoutAnchor steps.
func (s *sequenceSegmenter) maxRecordsWithoutAnchor() int {
	perStep := 1
	for i := range s.Series {
		perStep += len(s.Series[i].Durations)
	}
	return max(maxPeriodsWithoutAnchor*perStep, minRecordsWithoutAnchor)
}

func isScalar(r *profile.Record) bool { return r.Bytes > 0 && r.Bytes <= maxScalarBytes }

func (s *sequenceSegmenter) finish(agg *Aggregator) {
	if s.Period == 0 && agg.selectSequenceAnchor(false) {
		agg.closeAtAnchors(0)
	}
	agg.emitUnsegmented()
}

func (agg *Aggregator) emitUnsegmented() {
	if len(agg.open) > 0 {
		agg.emitSequenced(agg.open, profile.Unknown, interval.Span{})
	}
	agg.open, agg.metadata = agg.open[:0], agg.metadata[:0]
}

// seriesStats describes the open records of one series.
type seriesStats struct {
	series         int
	sizes          map[int64]int64
	minSeq, maxSeq int64
	// groupSize is the size of the series' group, and lastIndex the index of its newest record.
	groupSize, lastIndex int
	// ends holds the sequence numbers of the scalars that follow larger collectives.
	ends                []int64
	largeCountAtLastEnd int
}

// selectSequenceAnchor selects a scalar collective that occurs once per step, such as the loss, or, if
// beforeTimeout is false, the end of the least frequent series' size pattern.
func (agg *Aggregator) selectSequenceAnchor(beforeTimeout bool) bool {
	c, allStats := agg.state.SequenceSegmenter, agg.collectSeriesStats(beforeTimeout)
	c.World, c.Step = agg.stream.Origin.World, profile.Unknown
	slices.SortFunc(allStats, func(a, b *seriesStats) int {
		return cmp.Or(cmp.Compare(min(len(b.ends), 2), min(len(a.ends), 2)),
			cmp.Compare(a.maxSeq-a.minSeq, b.maxSeq-b.minSeq), a.series-b.series)
	})
	for _, s := range allStats {
		c.Anchor = s.series
		switch {
		case len(s.ends) == len(s.sizes) && (len(s.ends) > 2*minPeriods || hasAdjacentEnds(s.ends)):
			// A few gaps may each be a lost record of a longer period.
			c.Period, c.Phase = 1, 0
		case len(s.ends) > minPeriods+1:
			periodLength, phase, consistent := estimatePeriod(s.ends)
			// A longer period needs records between the ends, or else its gaps are lost ends.
			isSupported := periodLength == 1 || 2*(len(s.sizes)-len(s.ends)) >= len(s.ends)
			if beforeTimeout && (!consistent || !isSupported) {
				return false // too many gaps include lost records
			}
			c.Period, c.Phase = periodLength, phase
		case !beforeTimeout && len(s.sizes) > minPeriods:
			c.Period = findSizePeriod(s.sizes, s.maxSeq-s.minSeq)
			c.Phase = c.Period - 1
		default:
			continue
		}
		return true
	}
	return false
}

func hasAdjacentEnds(ends []int64) bool {
	for i := 1; i < len(ends); i++ {
		if ends[i] == ends[i-1]+1 {
			return true
		}
	}
	return false
}

// estimatePeriod returns the median gap between ends, their median remainder modulo that gap, and whether
// at least 75% have that remainder and no gap is shorter. Lost records only lengthen gaps.
func estimatePeriod(ends []int64) (periodLength, phase int64, consistent bool) {
	gaps, phases := make([]int64, len(ends)-1), make([]int64, len(ends))
	for i := range gaps {
		gaps[i] = ends[i+1] - ends[i]
	}
	slices.Sort(gaps)
	periodLength = max(gaps[(len(gaps)-1)/2], 1)
	for i, end := range ends {
		phases[i] = end % periodLength
	}
	slices.Sort(phases)
	phase = phases[len(phases)/2]
	first, _ := slices.BinarySearch(phases, phase)
	last, _ := slices.BinarySearch(phases, phase+1)
	return periodLength, phase, 4*(last-first) >= 3*len(ends) && gaps[0] == periodLength
}

// collectSeriesStats returns the series of the largest group. If beforeTimeout is false, only groups that
// are still active count: many jobs use the world group only at startup.
func (agg *Aggregator) collectSeriesStats(beforeTimeout bool) []*seriesStats {
	sizes := make(map[string]int)
	for _, g := range agg.stream.Groups {
		sizes[g.Name] = g.Size
	}
	bySeries := make(map[int]*seriesStats)
	var all []*seriesStats
	large := 0
	for i := range agg.open {
		r := &agg.open[i]
		if !isScalar(r) {
			large++
		}
		if r.Kind != profile.Comm || r.Op.PointToPoint() {
			continue
		}
		index := agg.findSeries(r)
		s := bySeries[index]
		if index < 0 {
			continue
		} else if s == nil {
			s = &seriesStats{
				series: index, sizes: make(map[int64]int64), minSeq: r.Seq,
				largeCountAtLastEnd: -1, groupSize: sizes[agg.stream.Names.Text(r.Group)],
			}
			bySeries[index], all = s, append(all, s)
		}
		s.sizes[r.Seq], s.minSeq, s.maxSeq, s.lastIndex = r.Bytes, min(s.minSeq, r.Seq), max(s.maxSeq, r.Seq), i
		if isScalar(r) && large > s.largeCountAtLastEnd {
			s.ends, s.largeCountAtLastEnd = append(s.ends, r.Seq), large
		}
	}
	widest := 0
	if !beforeTimeout {
		all = slices.DeleteFunc(all, func(s *seriesStats) bool { return 2*s.lastIndex < len(agg.open) || len(s.sizes) < 2 })
	} else if len(sizes) > 0 {
		widest = agg.stream.Origin.World
	}
	for _, s := range all {
		widest = max(widest, s.groupSize)
	}
	return slices.DeleteFunc(all, func(s *seriesStats) bool { return s.groupSize < widest })
}

// findSizePeriod returns the shortest period with which the sizes repeat, or 1.
func findSizePeriod(sizes map[int64]int64, span int64) int64 {
	for period := int64(1); period <= min(span/minPeriods, 512); period++ {
		same, other := 0, 0
		for seq, size := range sizes {
			if next, counts := sizes[seq+period]; counts && next == size {
				same++
			} else if counts {
				other++
			}
		}
		if same > 0 && other <= same/50 {
			return period
		}
	}
	return 1
}

// closeAtAnchors closes the steps that end at the open records from index from on.
func (agg *Aggregator) closeAtAnchors(from int) {
	segmenter := agg.state.SequenceSegmenter
	op, group, closed := segmenter.Series[segmenter.Anchor].Op, segmenter.Series[segmenter.Anchor].Group, 0
	for i := from; i < len(agg.open); i++ {
		r := &agg.open[i]
		if r.Op != op || r.Seq%segmenter.Period != segmenter.Phase || r.Seq/segmenter.Period == segmenter.Step || agg.stream.Names.Text(r.Group) != group {
			continue
		}
		agg.closeUpTo(r.Seq/segmenter.Period, agg.open[closed:i+1])
		closed, segmenter.LastAnchorTime = i+1, agg.state.EventClock.Now
	}
	agg.open, agg.metadata = slices.Delete(agg.open, 0, closed), slices.Delete(agg.metadata, 0, closed)
}

// closeUpTo emits the steps up to step. If anchors were lost, records is divided among several steps.
func (agg *Aggregator) closeUpTo(step int64, records []profile.Record) {
	segmenter := agg.state.SequenceSegmenter
	end, steps := min(workSpan(records).End, agg.state.EventClock.Now), step-segmenter.Step
	bySeries := agg.groupBySeries(records)
	if segmenter.Step == profile.Unknown || steps < 1 || steps > maxLostAnchors {
		for index := range segmenter.Series {
			segmenter.Series[index].restart(bySeries[index])
		}
		segmenter.Step, segmenter.Ends = step, []stepEnd{{step, end}}
		agg.emitSequenced(records, profile.Unknown, interval.Span{})
		return
	}
	exact := records[len(records)-1].Flags&profile.Untimed == 0
	// A dump that is ordered by group makes the anchors of several steps adjacent.
	sameDump := end-segmenter.Ends[len(segmenter.Ends)-1].Time < sameDumpTolerance && agg.hasOnlyAnchorGroup(records)
	segmenter.UnreliableStepCount = max(segmenter.UnreliableStepCount-1, 0)
	if !exact && sameDump {
		segmenter.UnreliableStepCount = stepTimeWindow + 1
	}
	agg.rejectImpossibleDurations(bySeries, end)
	stepTime := segmenter.estimateStepTime(step, end, exact)
	for index := range segmenter.Series {
		segmenter.Series[index].updateRate(bySeries[index], steps)
	}
	for remaining := steps - 1; remaining >= 0; remaining-- {
		part := agg.seriesStep.records[:0]
		for index := range segmenter.Series {
			taken := segmenter.Series[index].consumeStep(bySeries[index], remaining == 0)
			part, bySeries[index] = append(part, bySeries[index][:taken]...), bySeries[index][taken:]
		}
		agg.seriesStep.records = part
		stepEnd := end - remaining*int64(stepTime)
		agg.emitSequenced(part, step-remaining, interval.Span{Start: stepEnd - int64(stepTime), End: stepEnd})
	}
	segmenter.Step = step
}

// rejectImpossibleDurations removes the records that are longer than the time from the end of the step
// before the previous one to end. That margin covers dump intervals and collectives that overlap a step
// boundary. The removed records are imputed like lost ones.
func (agg *Aggregator) rejectImpossibleDurations(bySeries [][]profile.Record, end int64) {
	ends := agg.state.SequenceSegmenter.Ends
	limit := 2 * (end - ends[0].Time)
	if len(ends) > 1 {
		limit = end - ends[len(ends)-2].Time
	}
	if limit < sameDumpTolerance {
		return
	}
	for i := range bySeries {
		bySeries[i] = slices.DeleteFunc(bySeries[i], func(r profile.Record) bool {
			if r.Duration() <= limit {
				return false
			}
			agg.stream.Problemf("", "%s number %d lasts %v, but the last two steps took %v; skipped",
				r.Op, r.Seq, time.Duration(r.Duration()), time.Duration(limit))
			return true
		})
	}
}

// emitSequenced emits a step that covers span, or an unsegmented summary if step is unknown.
func (agg *Aggregator) emitSequenced(records []profile.Record, step int64, span interval.Span) {
	work := workSpan(records)
	agg.seriesStep.metadata = append(agg.seriesStep.metadata[:0], make([]recordMetadata, len(records))...)
	summary := agg.summarizer.summarize(records, agg.seriesStep.metadata, work, false)
	summary.Step, summary.Boundary, summary.Partial = step, model.Unsegmented, true
	summary.Start, summary.Duration = work.Start, interval.Spans{work}.Length()
	if step != profile.Unknown {
		summary.Boundary, summary.Partial = model.Inferred, agg.state.SequenceSegmenter.UnreliableStepCount > 0
		summary.Start, summary.Duration = span.Start, interval.Spans{span}.Length()
		summary.Comm, summary.Capabilities = 0, summary.Capabilities|model.HasComm
		for g := range summary.Groups {
			summary.Groups[g].Time = 0
		}
		for index := range agg.state.SequenceSegmenter.Series {
			agg.state.SequenceSegmenter.Series[index].addTo(summary)
		}
	}
	// Keep start times strictly increasing for steps from one dump.
	summary.Start = max(summary.Start, agg.state.WindowEnd)
	agg.state.WindowEnd = summary.Start + 1
	agg.state.ClosedCount++
	agg.addProducerMetadata(summary)
	agg.emit(summary, records)
}

// hasOnlyAnchorGroup reports whether the stream has other groups, and records lacks them.
func (agg *Aggregator) hasOnlyAnchorGroup(records []profile.Record) bool {
	segmenter := agg.state.SequenceSegmenter
	group := segmenter.Series[segmenter.Anchor].Group
	return slices.ContainsFunc(segmenter.Series, func(s series) bool { return s.Group != group }) &&
		!slices.ContainsFunc(records, func(r profile.Record) bool { return agg.stream.Names.Text(r.Group) != group })
}

// estimateStepTime returns the step time. If exact is false, times are those of the dumps, and it averages
// over stepTimeWindow steps.
func (s *sequenceSegmenter) estimateStepTime(step, end int64, exact bool) time.Duration {
	from, last := s.Ends[0], s.Ends[len(s.Ends)-1]
	if exact {
		from = last
	} else if end-last.Time < sameDumpTolerance {
		// A second step in one dump adds no timing information.
		return time.Duration(max(last.Time-from.Time, 0) / max(last.Step-from.Step, 1))
	}
	s.Ends = append(s.Ends[max(0, len(s.Ends)+1-stepTimeWindow):], stepEnd{step, end})
	return time.Duration(max(end-from.Time, 0) / (step - from.Step))
}
