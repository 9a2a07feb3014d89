package aggregate

import (
	"slices"
	"time"

	"monitord/internal/interval"
	"monitord/internal/profile"
)

// An operator that ends within wakeupLatency plus 1/wakeupDivisor of its length after a collective is
// assumed to have waited for it.
const (
	wakeupLatency = int64(time.Millisecond)
	wakeupDivisor = 20
)

// excludedCauses are the host activities whose operators are not training compute.
var excludedCauses = [...]cause{causeGC, causeCheckpoint, causeEval, causeLoader}

// findBlockedStart returns the time from which r can have blocked its thread. Gloo's record of a send or
// receive lasts from the call until wait() returns, which can be most of the step, so only its part after
// the thread's last event counts.
func (s *stepSummarizer) findBlockedStart(r *profile.Record) int64 {
	if r.Flags&profile.OnHost != 0 && r.Op.PointToPoint() {
		if lastEvent, found := s.host.timeline.findLastEvent(r.TrackID, r.End); found {
			return max(r.Start, lastEvent)
		}
	}
	return r.Start
}

// splitHostTime sets s.comm and s.compute for a step without a device, and returns the number of
// operators that compute. Compute is the operators' exclusive time, except where a thread is blocked on
// communication.
func (s *stepSummarizer) splitHostTime(records []profile.Record) (operatorCount int) {
	host, timeline := &s.host, &s.host.timeline
	s.findHostComm(records)
	excluded := s.busy[:0]
	for _, c := range excludedCauses {
		excluded = append(excluded, host.causes[c]...)
	}
	excluded = excluded.Union()
	s.busy = excluded
	for _, segment := range timeline.segments {
		span := &timeline.spans[segment.index]
		if !span.isOperator || span.label.cause != noCause || span.label.waitsForComm || excluded.Within(segment.Span) > 0 {
			continue
		}
		first := len(s.compute)
		if s.mayBlock(span, segment.Span) {
			s.compute = s.comm.From(segment.Start).Gaps(segment.Span, s.compute)
		} else {
			s.compute = append(s.compute, segment.Span)
		}
		span.computeTime += int64(s.compute[first:].Length())
	}
	for i := range timeline.spans {
		if span := &timeline.spans[i]; span.computeTime > 0 {
			s.kernels.add(span.label, span.computeTime)
			operatorCount++
		}
	}
	return operatorCount
}

// findHostComm sets s.comm to the intervals in which communication was issued or in flight, and
// s.commEnds to the collectives' sorted end times.
func (s *stepSummarizer) findHostComm(records []profile.Record) {
	s.comm, s.commEnds, s.issueTimes = s.comm[:0], s.commEnds[:0], s.issueTimes[:0]
	if len(s.collectiveIndexes) == 0 {
		return
	}
	for i := range s.host.timeline.spans {
		if span := &s.host.timeline.spans[i]; span.label.issuesComm {
			s.comm, s.issueTimes = append(s.comm, span.Span), append(s.issueTimes, span.Start)
		}
	}
	slices.Sort(s.issueTimes)
	previousIssue := 0
	for _, index := range s.collectiveIndexes {
		r := &records[index]
		start := s.findBlockedStart(r)
		// A collective is pending from its call until a worker thread starts it.
		issued, _ := slices.BinarySearch(s.issueTimes, r.Start+1)
		if issued > previousIssue && !r.Op.PointToPoint() {
			start = s.issueTimes[issued-1]
		}
		previousIssue = issued
		s.comm, s.commEnds = append(s.comm, interval.Span{Start: start, End: r.End}), append(s.commEnds, r.End)
	}
	slices.Sort(s.commEnds)
	// The loader and the garbage collector occupy the thread, whatever is in flight.
	s.work = s.comm.Union().Subtract(s.host.causes[causeLoader], s.work[:0])
	s.comm = s.work.Subtract(s.host.causes[causeGC], s.comm[:0])
}

// mayBlock reports whether an operator's segment is waiting, and not compute, where it overlaps
// communication: the operator issues a collective, runs autograd hooks, or is Python code that ends
// together with a collective.
func (s *stepSummarizer) mayBlock(span *hostSpan, segment interval.Span) bool {
	if span.issuesComm || span.label.runsHooks {
		return true
	}
	if span.label.isNative {
		return false
	}
	tolerance := wakeupLatency + (segment.End-segment.Start)/wakeupDivisor
	next, _ := slices.BinarySearch(s.commEnds, max(segment.Start, segment.End-tolerance))
	return next < len(s.commEnds) && s.commEnds[next] <= segment.End+wakeupLatency
}
