package aggregate

import (
	"math"
	"time"

	"monitord/internal/interval"
	"monitord/internal/model"
	"monitord/internal/profile"
)

// The maximum lengths of a summary's lists.
const (
	maxKernels    = 32
	maxKernelEnds = 16
	maxHostOps    = 12
	maxIdleIn     = 10
	maxAICPU      = 8
)

// launchLatency is the queue delay below which a device record counts as started immediately.
const launchLatency = int64(100 * time.Microsecond)

// stepSummarizer reduces one step's records to a summary. It holds only scratch buffers and the label
// cache.
type stepSummarizer struct {
	names *profile.Names
	labelCache
	kernels, aicpu, hostOps, idleIn timeAccumulator
	// kernelEnds sums the kernels' end times, in microseconds from the start of the window.
	kernelEnds timeAccumulator

	compute, comm, copies, work, busy, gaps interval.Spans
	// queued holds the intervals from launch to start that exceed launchLatency.
	queued            interval.Spans
	collectiveIndexes []int32
	host              hostActivity
	// commEnds and issueTimes hold the sorted end and call times of host collectives.
	commEnds, issueTimes []int64
}

// summarize aggregates a step that covers window in device time. If hasDevice is false, host operators are
// the compute.
func (s *stepSummarizer) summarize(records []profile.Record, metadata []recordMetadata, window interval.Span, hasDevice bool) *model.StepSummary {
	summary := &model.StepSummary{}
	s.compute, s.comm, s.copies = s.compute[:0], s.comm[:0], s.copies[:0]
	s.queued, s.collectiveIndexes = s.queued[:0], s.collectiveIndexes[:0]
	unlaunched := 0
	s.host.reset()
	for i := range records {
		r, meta := &records[i], &metadata[i]
		switch r.Kind {
		case profile.Compute:
			s.compute = append(s.compute, interval.Span{Start: r.Start, End: r.End})
			name := s.lookupLabel(r.Name)
			s.kernels.add(name, r.Duration())
			s.kernelEnds.add(name, (r.End-window.Start)/int64(time.Microsecond))
			if r.Flags&profile.AICPU != 0 {
				s.aicpu.add(name, r.Duration())
			}
		case profile.Comm:
			s.comm = append(s.comm, interval.Span{Start: r.Start, End: r.End})
			s.collectiveIndexes = append(s.collectiveIndexes, int32(i))
		case profile.Copy:
			s.copies = append(s.copies, interval.Span{Start: r.Start, End: r.End})
			summary.Copies += time.Duration(r.Duration())
		case profile.Launch:
			s.host.launches = append(s.host.launches, interval.Span{Start: r.Start, End: r.End})
			if !meta.paired {
				summary.Unmatched++
			}
		case profile.Call, profile.Operator, profile.Range:
			s.host.add(r, s.lookupLabel(r.Name))
		default:
		}
		if meta.paired && r.Kind != profile.Launch {
			delay := max(r.Start-meta.queuedAt, 0)
			summary.Launches++
			summary.QueueDelay += time.Duration(delay)
			if delay < launchLatency {
				summary.Starved++
			} else {
				s.queued = append(s.queued, interval.Span{Start: meta.queuedAt, End: r.Start})
			}
		} else if r.Kind.OnDevice() {
			unlaunched++
		}
	}
	summary.KernelCount = len(s.compute)
	if summary.Launches > 0 {
		summary.Capabilities |= model.HasLaunches
		summary.Unmatched += unlaunched
	}
	s.host.finalize(&s.hostOps)
	sortByIssueTime(s.collectiveIndexes, records, metadata)
	if hasDevice {
		summary.Capabilities |= model.HasDevice
	} else if len(s.host.timeline.spans) > 0 {
		summary.KernelCount = s.splitHostTime(records)
	}
	// Collectives without any kernel mean that kernel recording is disabled.
	if len(s.compute) > 0 || hasDevice && len(s.comm) == 0 {
		summary.Capabilities |= model.HasCompute
	}
	s.computeBreakdown(summary, window)
	s.listCollectives(summary, records)
	summary.Dispatch, summary.DispatchIdle = s.host.measureDispatch(s.busy, window)
	summary.Loader = s.host.causes[causeLoader].Length()
	summary.Shape = s.kernels.hashNames()
	summary.MemoryCalls = s.host.causes[causeMemory].Length()
	summary.Kernels, summary.AICPU = s.kernels.takeLargest(maxKernels), s.aicpu.takeLargest(maxAICPU)
	summary.KernelEnds = s.takeKernelEnds(summary.Kernels, window.Start)
	summary.HostOps, summary.IdleIn = s.hostOps.takeLargest(maxHostOps), s.idleIn.takeLargest(maxIdleIn)
	return summary
}

// takeKernelEnds returns the mean end time of the first maxKernelEnds of kernels, in microseconds modulo
// 2^32, and resets s.kernelEnds.
func (s *stepSummarizer) takeKernelEnds(kernels []model.NameTime, windowStart int64) []uint32 {
	if len(s.kernelEnds.used) == 0 {
		return nil
	}
	ends := make([]uint32, min(len(kernels), maxKernelEnds))
	for i := range ends {
		sum := s.kernelEnds.sums[s.byText[kernels[i].Name].index]
		ends[i] = uint32(windowStart/int64(time.Microsecond) + int64(sum.Time)/int64(sum.Count))
	}
	s.kernelEnds.reset()
	return ends
}

// computeBreakdown splits the window into compute, communication, copies and idle time.
func (s *stepSummarizer) computeBreakdown(summary *model.StepSummary, window interval.Span) {
	s.compute, s.comm, s.copies = s.compute.Union(), s.comm.Union(), s.copies.Union()
	s.work = s.compute.Merge(s.comm, s.work[:0])
	s.busy = s.work.Merge(s.copies, s.busy[:0])
	summary.Compute, summary.Comm = s.compute.Length(), s.comm.Length()
	summary.Overlap = summary.Compute + summary.Comm - s.work.Length()
	summary.ExposedCopies = s.busy.Length() - s.work.Length()
	if !summary.Capabilities.Has(model.HasCompute) {
		return
	}
	s.gaps = s.busy.Gaps(window, s.gaps[:0])
	for _, gap := range s.gaps {
		length := time.Duration(gap.End - gap.Start)
		switch {
		case len(s.work) == 0 || gap.End <= s.work[0].Start:
			summary.LeadingIdle += length
		case gap.Start >= s.work[len(s.work)-1].End:
			summary.TrailingIdle += length
		default:
			summary.InteriorIdle += length
		}
	}
	s.attributeIdle(window)
}

// listCollectives lists the collectives in the order in which they were issued.
func (s *stepSummarizer) listCollectives(summary *model.StepSummary, records []profile.Record) {
	if len(s.collectiveIndexes) == 0 {
		return
	}
	summary.Capabilities |= model.HasComm | model.HasCommTimes
	summary.Collectives = make(model.Collectives, 0, len(s.collectiveIndexes))
	groups := make(map[profile.Name]uint16, 8)
	for _, i := range s.collectiveIndexes {
		r := &records[i]
		if r.Flags&profile.Truncated != 0 {
			continue
		}
		group, known := groups[r.Group]
		if !known {
			if len(summary.Groups) > math.MaxUint16 {
				continue
			}
			group = uint16(len(summary.Groups))
			groups[r.Group] = group
			summary.Groups = append(summary.Groups, model.Group{Name: s.names.Text(r.Group)})
		}
		if r.Flags&profile.Untimed != 0 {
			summary.Capabilities &^= model.HasCommTimes
		}
		if r.Flags&profile.Retried != 0 {
			summary.Retries++
		}
		duration := time.Duration(r.End - s.findBlockedStart(r))
		summary.Groups[group].Time += duration
		summary.Collectives = append(summary.Collectives, model.Collective{
			End: r.End, Duration: duration, Bytes: r.Bytes, Seq: r.Seq, Peer: r.Peer, Group: group, Op: r.Op,
		})
	}
}
