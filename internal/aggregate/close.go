package aggregate

import (
	"maps"
	"math"
	"slices"
	"sort"
	"sync"
	"time"

	"monitord/internal/interval"
	"monitord/internal/model"
	"monitord/internal/profile"
)

// stepBuffers holds a copy of the step that is being closed.
type stepBuffers struct {
	records  []profile.Record
	metadata []recordMetadata
}

// stepBufferPool shares stepBuffers among streams, which saves memory and keeps them in the processor's cache.
var stepBufferPool = sync.Pool{New: func() any { return new(stepBuffers) }}

// closeSteps emits the n oldest boundaries and drops their records. pairLaunches must have been called.
func (agg *Aggregator) closeSteps(n int) {
	if n == 0 {
		return
	}
	s := &agg.state
	closing := agg.insertGaps(s.Boundaries[:n])
	starts := agg.groupByStep(closing)
	step := stepBufferPool.Get().(*stepBuffers)
	defer stepBufferPool.Put(step)
	for i := range closing {
		indexes := agg.order[starts[i]:starts[i+1]]
		step.records = slices.Grow(step.records[:0], len(indexes))[:len(indexes)]
		step.metadata = slices.Grow(step.metadata[:0], len(indexes))[:len(indexes)]
		for position, index := range indexes {
			step.records[position], step.metadata[position] = agg.open[index], agg.metadata[index]
		}
		agg.closeStep(&closing[i], step.records, step.metadata)
	}
	kept := agg.order[starts[len(closing)]:]
	for i, index := range kept {
		agg.open[i], agg.metadata[i] = agg.open[index], agg.metadata[index]
	}
	agg.open, agg.metadata = agg.open[:len(kept)], agg.metadata[:len(kept)]
	s.Boundaries = slices.Delete(s.Boundaries, 0, n)
	s.ScanLimiter.capCost(len(agg.open))
	maps.DeleteFunc(s.DeviceEnds, func(_, end int64) bool { return end <= s.WindowEnd })
}

// insertGaps inserts a partial boundary before each step that does not directly follow the previous one.
// It receives the records that belong to no known step.
func (agg *Aggregator) insertGaps(boundaries []stepBoundary) []stepBoundary {
	all := make([]stepBoundary, 0, len(boundaries)+1)
	last, follows := agg.state.LastClosed, agg.state.ClosedCount > 0
	for _, m := range boundaries {
		if m.Source == model.Marked && (!follows || !m.follows(&last)) {
			gap := newPartialBoundary(m.Start)
			gap.deviceEnd = agg.state.DeviceEnds[m.Number-1]
			all = append(all, gap)
		}
		all = append(all, m)
		last, follows = m, true
	}
	return all
}

func (boundary *stepBoundary) follows(last *stepBoundary) bool {
	return boundary.Source == model.Inferred || last.Source == model.Marked && boundary.Number == last.Number+1
}

// groupByStep counting-sorts the indexes of the open records by step into agg.order, and returns each
// step's offset. Records that stay open come last.
func (agg *Aggregator) groupByStep(closing []stepBoundary) []int {
	// Limits must ascend even where markers nest or overlap.
	host, device := make([]int64, len(closing)), make([]int64, len(closing))
	for i := range closing {
		host[i], device[i] = agg.stepLimits(&closing[i])
		if i > 0 {
			host[i], device[i] = max(host[i], host[i-1]), max(device[i], device[i-1])
		}
	}
	starts := make([]int, len(closing)+3)
	step := 0
	for i := range agg.open {
		n, limits := &agg.metadata[i], host
		if usesDeviceTime(&agg.open[i], n) {
			limits = device
		}
		if step > 0 && n.issuedAt < limits[step-1] || step < len(limits) && n.issuedAt >= limits[step] {
			step = sort.Search(len(limits), func(s int) bool { return n.issuedAt < limits[s] })
		}
		n.target = int32(step)
		starts[step+2]++
	}
	for i := 2; i < len(starts); i++ {
		starts[i] += starts[i-1]
	}
	agg.order = slices.Grow(agg.order[:0], len(agg.open))[:len(agg.open)]
	for i := range agg.metadata {
		next := &starts[agg.metadata[i].target+1]
		agg.order[*next] = int32(i)
		*next++
	}
	return starts
}

// closeStep summarizes and emits one step. Its device time runs from the end of the previous step to the
// end of its own device records.
func (agg *Aggregator) closeStep(boundary *stepBoundary, records []profile.Record, metadata []recordMetadata) {
	s := &agg.state
	records, metadata, hasInvalidRecord := agg.removeInvalidRecords(boundary, records, metadata)
	agg.shiftTimes(records, metadata)
	work := workSpan(records)
	window := interval.Span{Start: boundary.Start + agg.stream.Shift, End: max(boundary.End+agg.stream.Shift, work.End)}
	if boundary.Source != model.Marked {
		window = work
	}
	if boundary.Source == model.Unsegmented && !boundary.Partial && window.End <= window.Start {
		window = spanOf(records, func(k profile.Kind) bool { return k == profile.Operator })
	}
	if boundary.Source == model.Unsegmented && window.End <= window.Start {
		agg.sampleClock(records, nil)
		return
	}
	partial := boundary.Partial || hasInvalidRecord || s.FlushedUntil != 0 && boundary.Start < s.FlushedUntil
	if boundary.Source != model.Unsegmented && s.ClosedCount > 0 && boundary.follows(&s.LastClosed) {
		if from := s.WindowEnd + agg.stream.Shift; from < window.End {
			window.Start = from
		} else {
			partial = true // a record of the previous step ended after this step
		}
	} else if boundary.Source == model.Marked {
		window.Start = agg.findFirstStepStart(window, records, metadata)
	}

	summary := agg.summarizer.summarize(records, metadata, window, s.HasDevice)
	summary.Step, summary.Boundary, summary.Partial = boundary.Number, boundary.Source, partial
	summary.Start, summary.Duration = window.Start, interval.Spans{window}.Length()
	if boundary.Source == model.Marked {
		summary.Start, summary.Duration = boundary.Start+agg.stream.Shift, time.Duration(boundary.End-boundary.Start)
		summary.Partial = summary.Partial || summary.Compute+summary.Comm == 0
	}
	agg.sampleClock(records, summary)
	agg.addKernelVariants(records, summary)
	agg.addProducerMetadata(summary)
	s.LastClosed, s.WindowEnd = *boundary, window.End-agg.stream.Shift
	s.ClosedCount++
	agg.emit(summary, records)
}

// findFirstStepStart returns where the device time of a recording's first step begins. A host that runs
// ahead marks the step while the device still runs earlier work, which is not idle time: the step begins
// after the recorded part of that work, or with its own first record if that had to wait in the queue.
func (agg *Aggregator) findFirstStepStart(window interval.Span, records []profile.Record, metadata []recordMetadata) int64 {
	first := -1
	for i := range records {
		if records[i].Kind.OnDevice() && (first < 0 || records[i].Start < records[first].Start) {
			first = i
		}
	}
	if first < 0 {
		return window.Start
	}
	firstStart, earlierEnd := records[first].Start, agg.state.WindowEnd+agg.stream.Shift
	switch {
	case agg.state.ClosedCount > 0 && earlierEnd > window.Start:
		return max(window.Start, min(earlierEnd, firstStart))
	case metadata[first].paired && firstStart-metadata[first].queuedAt > maxColdLaunchLatency:
		return max(window.Start, firstStart)
	default:
		return window.Start
	}
}

// maxColdLaunchLatency is the longest time from a launch to its kernel's start on an idle device.
const maxColdLaunchLatency = int64(time.Millisecond)

// maxValidatedRecords bounds the scans of the open records that removeInvalidRecords makes for one step.
const maxValidatedRecords = 8

// removeInvalidRecords removes the device records whose duration is physically impossible: it exceeds the
// step, and the record contains a later one of its own stream, which runs records in order.
func (agg *Aggregator) removeInvalidRecords(
	boundary *stepBoundary, records []profile.Record, metadata []recordMetadata,
) (_ []profile.Record, _ []recordMetadata, removed bool) {
	if boundary.Source != model.Marked {
		return records, metadata, false
	}
	for i, scanCount := len(records)-1, 0; i >= 0 && scanCount < maxValidatedRecords; i-- {
		r := &records[i]
		if r.Duration() <= boundary.End-boundary.Start || !r.Kind.OnDevice() || r.Flags&profile.OnHost != 0 || r.TrackID == 0 {
			continue
		}
		scanCount++
		if slices.ContainsFunc(agg.open, func(other profile.Record) bool {
			return other.TrackID == r.TrackID && other.Kind == r.Kind && other.Group == r.Group &&
				other.Start > r.Start && other.End < r.End-r.Duration()/4
		}) {
			records, metadata, removed = slices.Delete(records, i, i+1), slices.Delete(metadata, i, i+1), true
		}
	}
	return records, metadata, removed
}

func (agg *Aggregator) shiftTimes(records []profile.Record, metadata []recordMetadata) {
	by := agg.stream.Shift
	if by == 0 {
		return
	}
	for i := range records {
		records[i].Start += by
		records[i].End += by
		metadata[i].issuedAt += by
		metadata[i].queuedAt += by
	}
}

// workSpan returns the interval from the first device record's start to the last one's end.
func workSpan(records []profile.Record) interval.Span {
	return spanOf(records, profile.Kind.OnDevice)
}

func spanOf(records []profile.Record, matches func(profile.Kind) bool) interval.Span {
	var span interval.Span
	found := false
	for i := range records {
		if r := &records[i]; matches(r.Kind) {
			if !found {
				span, found = interval.Span{Start: r.Start, End: r.End}, true
			}
			span = interval.Span{Start: min(span.Start, r.Start), End: max(span.End, r.End)}
		}
	}
	return span
}

// sampleClock tracks the core clock, which is recorded only when it changes, and sets the summary's
// ClockMHz to the mean over its kernels, weighted by their durations.
func (agg *Aggregator) sampleClock(records []profile.Record, summary *model.StepSummary) {
	s := &agg.state
	var samples []*profile.Record
	for i := range records {
		if records[i].Kind == profile.Clock && records[i].Seq > 0 {
			samples = append(samples, &records[i])
		}
	}
	sort.SliceStable(samples, func(a, b int) bool { return samples[a].Start < samples[b].Start })
	meanMHz := s.ClockMHz
	if summary != nil && len(samples) > 0 {
		var cycles, duration float64
		for i := range records {
			r := &records[i]
			if r.Kind != profile.Compute {
				continue
			}
			mhz := s.ClockMHz
			if next := sort.Search(len(samples), func(j int) bool { return samples[j].Start > r.Start }); next > 0 {
				mhz = int(samples[next-1].Seq)
			}
			if mhz > 0 {
				cycles += float64(mhz) * float64(r.Duration())
				duration += float64(r.Duration())
			}
		}
		meanMHz = int(math.Round(cycles / max(duration, 1)))
	}
	for _, sample := range samples {
		s.ClockMHz = int(sample.Seq)
		s.PeakMHz = max(s.PeakMHz, s.ClockMHz)
	}
	if summary != nil {
		summary.ClockMHz, summary.PeakClockMHz = meanMHz, s.PeakMHz
	}
}

// addProducerMetadata adds the links, per-step totals and group sizes that the producer declares.
func (agg *Aggregator) addProducerMetadata(summary *model.StepSummary) {
	summary.Settings = agg.stream.Settings
	applies := func(step int64) bool { return !summary.Partial && (step == summary.Step || step == profile.Unknown) }
	for _, link := range agg.stream.Links {
		if applies(link.Step) {
			summary.Links = append(summary.Links, link)
		}
	}
	for _, b := range agg.stream.Breakdowns {
		if step := b.Step; summary.KernelCount == 0 && (step == summary.Step || applies(step)) {
			applyBreakdown(summary, &b)
		}
	}
	for i := range summary.Groups {
		for _, declared := range agg.stream.Groups {
			if declared.Name == summary.Groups[i].Name {
				summary.Groups[i].Size = max(declared.Size, len(declared.Ranks))
			}
		}
	}
}

func applyBreakdown(summary *model.StepSummary, b *profile.Breakdown) {
	summary.Compute, summary.Comm, summary.Overlap = b.Compute, b.Comm, b.Overlap
	summary.LeadingIdle, summary.InteriorIdle, summary.TrailingIdle, summary.IdleIn = 0, b.Idle, 0, nil
	summary.Capabilities |= model.HasCompute | model.HasDevice
	if b.Comm > 0 {
		summary.Capabilities |= model.HasComm
	}
	summary.Duration = max(summary.Duration, b.Compute+b.Comm-b.Overlap+b.Idle)
	summary.Partial = false
}
