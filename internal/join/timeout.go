package join

import "time"

const (
	// rankDiscoveryDelay is how long frames wait for further ranks once the rank set is contiguous.
	rankDiscoveryDelay = 2 * time.Second
	// windowedGraceFactor multiplies the grace period for feeds that are written once per profiling window.
	windowedGraceFactor = 6
	// extendedTimeoutFactor multiplies the grace period for a rank that has timed out and then delivered.
	extendedTimeoutFactor = 4
	// flushTimeoutFactor times the grace period is the maximum delay of a buffered feed's output. The
	// default, 100 s, exceeds msMonitor's flush intervals of 60 s and 30 s combined.
	flushTimeoutFactor = 10
	// minShortIntervals consecutive deliveries within the grace period show that a writer does not buffer.
	minShortIntervals = 5
	// extraGraceSteps is the number of step durations added to the grace period of a streaming feed.
	extraGraceSteps = 3
)

// AdvanceClock adds elapsed to Clock, times out the ranks that have blocked a frame for the grace period, and
// emits the frames that this completes.
func (j *Joiner) AdvanceClock(elapsed, grace time.Duration, emit func(*Frame)) {
	j.Clock += elapsed
	if j.Feed.Info().Buffered {
		j.FlushTimeout = flushTimeoutFactor * grace
	}
	if !j.IsStreaming() {
		grace = max(grace, min(grace*windowedGraceFactor, time.Minute))
	}
	// A step with dropped records closes only after later steps arrive.
	if n := len(j.StepTimings); n > 1 && j.IsStreaming() {
		grace += extraGraceSteps * min(j.StepTimings[n-1].Duration, j.StepTimings[n-2].Duration)
	}
	j.emitExpiredSlices(grace, emit)
	if j.DiscoveringRanks {
		wait := grace
		if j.isRankSetContiguous() {
			wait = min(rankDiscoveryDelay, grace)
		}
		j.DiscoveringRanks = j.Clock-j.LastRankAddedAt < wait
	}
	for j.emitReadyFrames(emit); j.PendingCount > 0 && !j.DiscoveringRanks; j.emitReadyFrames(emit) {
		oldest := j.Clock
		for _, s := range j.Ranks {
			if e := s.head(); e != nil {
				oldest = min(oldest, e.ArrivedAt)
			}
		}
		overdue := func(s *rankState) bool {
			if s.ExtendedTimeout {
				return j.Clock-oldest >= max(grace*extendedTimeoutFactor, j.FlushTimeout)
			}
			return j.Clock-oldest >= grace
		}
		if !j.markTimedOut(overdue) {
			return
		}
	}
}

// OldestPendingAge returns the longest time for which a summary has been queued, or zero if none is.
func (j *Joiner) OldestPendingAge() time.Duration {
	if j.PendingCount == 0 {
		return 0
	}
	// Pages are in arrival order, and only the last can be empty.
	return j.Clock - j.backlog[0].Entries[0].ArrivedAt
}

// recordMissing adds the absent ranks to the frame, whose first summary arrived at arrivedAt.
func (j *Joiner) recordMissing(frame *Frame, missing []*rankState, arrivedAt time.Duration) {
	if len(missing) == 0 {
		return
	}
	reportingNodes := make(map[nodeKey]bool)
	for i := range frame.Ranks {
		reportingNodes[frame.Ranks[i].getNodeKey()] = true
	}
	for _, s := range missing {
		frame.Missing = append(frame.Missing, s.Member)
		// The writers of a node flush together, and all writers flush when the job finishes.
		isUnbuffered := s.ShortIntervalCount >= minShortIntervals && reportingNodes[s.getNodeKey()]
		if s.Excluded {
			frame.Excluded = append(frame.Excluded, s.Rank)
		} else if isUnbuffered || arrivedAt-s.LastArrival >= j.FlushTimeout || j.finishedCount > 0 {
			frame.Silent = append(frame.Silent, s.Rank)
		}
	}
}

// nodeKey identifies a machine: by host name, or else by the lowest rank on it.
type nodeKey struct {
	host      string
	firstRank int
}

func (m *Member) getNodeKey() nodeKey {
	if m.Host != "" {
		return nodeKey{host: m.Host}
	}
	return nodeKey{firstRank: m.Rank - max(m.Device, 0)}
}

// recordArrival records that a summary has arrived when Joiner.Clock was clock.
func (s *rankState) recordArrival(clock, flushTimeout time.Duration) {
	if interval := clock - s.LastArrival; interval > flushTimeout/flushTimeoutFactor {
		s.ShortIntervalCount = 0
	} else if interval > 0 {
		s.ShortIntervalCount = min(s.ShortIntervalCount+1, minShortIntervals)
	}
	s.LastArrival = clock
}

// emitExpiredSlices emits the slices that have been queued for the grace period.
func (j *Joiner) emitExpiredSlices(grace time.Duration, emit func(*Frame)) {
	for _, s := range j.Ranks {
		for len(s.Queue) > 0 && s.Queue[0].hasNoStep() && j.Clock-s.Queue[0].ArrivedAt >= grace {
			j.emitLate(s, j.dequeue(s), emit)
		}
	}
}

func (j *Joiner) markTimedOut(overdue func(*rankState) bool) (some bool) {
	for _, s := range j.Ranks {
		if s.blocksFrame() && overdue(s) {
			s.TimedOut, j.countsValid, some = true, false, true
		}
	}
	return some
}

// isRankSetContiguous reports whether the known ranks are 0 to n-1, with n at least the declared world size.
func (j *Joiner) isRankSetContiguous() bool {
	n := len(j.Ranks)
	return n >= j.World && (n > 1 || !j.IsStreaming()) && j.Ranks[n-1].Rank == n-1
}

// isRankSetComplete reports whether discovery can end without a timeout: the rank set has its declared size,
// or many summaries are pending. After the first frame a new process may indicate a restart, so stopped ranks
// are still awaited.
func (j *Joiner) isRankSetComplete() bool {
	if j.World > 0 {
		return len(j.Ranks) >= j.World && (j.TotalFrameCount == 0 || j.stoppedCount == 0)
	}
	return j.IsStreaming() && j.PendingCount > 2048+4*len(j.Ranks)
}

// maxPending bounds the summaries that wait for a late rank.
func (j *Joiner) maxPending() int {
	if !j.IsStreaming() {
		return 500_000
	}
	return max(20_000, 12*len(j.Ranks))
}
