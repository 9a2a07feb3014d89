package join

import (
	"cmp"
	"fmt"
	"iter"
	"slices"
	"time"

	"monitord/internal/model"
	"monitord/internal/profile"
)

// Joiner turns one feed's step summaries into frames. A frame closes when every rank has delivered its step,
// passed it, stopped or timed out. The exported fields and Pages are the saved state.
type Joiner struct {
	Job  string       `cbor:"Job"`
	Feed profile.Feed `cbor:"Feed"`
	// World is the largest size that a rank has declared in this attempt.
	World int `cbor:"World"`
	// Ranks holds the known ranks in ascending order.
	Ranks []*rankState `cbor:"Seats"`
	// PendingCount counts the queued summaries.
	PendingCount int `cbor:"-"`

	// Clock is the sum of the durations passed to AdvanceClock. DiscoveringRanks is set from LastRankAddedAt
	// until no more ranks are expected.
	Clock            time.Duration `cbor:"Clock"`
	LastRankAddedAt  time.Duration `cbor:"Newcomer"`
	DiscoveringRanks bool          `cbor:"Gathering"`

	// LastContinuation is the value of Clock when a process that has been part of a frame was last seen writing a step.
	LastContinuation time.Duration `cbor:"LastContinuation,omitempty"`
	// FlushTimeout is the maximum delay of a buffered feed's output. It is zero until the clock runs.
	FlushTimeout time.Duration `cbor:"FlushTimeout,omitempty"`

	// Epoch counts restarts of the step counter, and Attempt those of the job.
	Epoch   int `cbor:"Epoch"`
	Attempt int `cbor:"Attempt"`
	// EpochStartedAt is the value of Clock when Epoch last changed.
	EpochStartedAt time.Duration `cbor:"EpochStartedAt,omitempty"`
	// FrameCount counts the frames of this attempt, and TotalFrameCount those of all attempts.
	FrameCount      int `cbor:"Frames"`
	TotalFrameCount int `cbor:"Total"`
	// Step is the last frame's step number. StepTimings holds the timings of the latest frames.
	Step        int64        `cbor:"Step"`
	StepTimings []stepTiming `cbor:"Beats"`
	// HasProvisionalStages is set while the stages have been inferred from an incomplete frame.
	HasProvisionalStages bool `cbor:"HasProvisionalStages,omitempty"`
	// GroupSizes holds the maximum observed member count of each group.
	GroupSizes map[string]int `cbor:"GroupSizes"`

	// The numbers of ranks that block the next frame, have stopped, have stopped cleanly, and were removed by
	// a restart. They are valid only if countsValid is set.
	blockingCount, stoppedCount, finishedCount, removedCount int
	countsValid                                              bool
	// restartReference is valid only during closeFrame.
	restartReference restartReference
	matcher          matcher
	backlog          backlog
}

// New returns the Joiner of a feed.
func New(job string, feed profile.Feed) *Joiner { return &Joiner{Job: job, Feed: feed} }

// IsStreaming reports whether the feed is written continuously, as opposed to once per profiling window.
func (j *Joiner) IsStreaming() bool {
	return j.Feed.Info().Streaming
}

// Accept processes a message and emits the frames that it completes. It reports whether the message held a
// summary that is not a duplicate.
func (j *Joiner) Accept(m *model.Message, emit func(*Frame)) (isNewSummary bool, problem *profile.InputError) {
	origin := &m.Source.Origin
	// A stream's rank is provisional until its first summary.
	if m.Summary == nil && (origin.Rank < 0 || j.Feed.Info().ProvisionalRank && j.findRank(origin.Rank) == nil) {
		return false, nil
	}
	s := j.getOrAddRank(origin.Rank)
	if m.Summary != nil && !m.Historic && s.isExhausted(process{origin.Host, origin.PID}) {
		j.resumeExhaustedWriters()
	}
	j.updateCounts(s, -1)
	grown := origin.World > j.World
	j.World = max(j.World, origin.World)
	writer := process{origin.Host, origin.PID}
	if s.updateWriter(writer, m, j.IsStreaming()) || grown {
		j.DiscoveringRanks, j.LastRankAddedAt = true, j.Clock
	}
	hasRecords := m.Summary != nil || m.Progress != nil && m.Progress.Records > 0
	if j.IsStreaming() && (hasRecords || m.State.IsExcluded() || m.State == model.StreamBacklog) {
		s.Excluded = m.State.IsExcluded()
	}
	if m.Summary != nil || m.Progress != nil {
		j.recordOutput(s, writer, m)
	}
	if m.Summary != nil {
		isNewSummary, problem = j.acceptSummary(s, m, emit)
	}
	j.updateCounts(s, 1)
	j.emitReadyFrames(emit)
	return isNewSummary, problem
}

// resumeExhaustedWriters clears Stopped for the writers that were assumed to have stopped because their output
// was historic.
func (j *Joiner) resumeExhaustedWriters() {
	for _, s := range j.Ranks {
		if last := len(s.Writers) - 1; last >= 0 && !s.Removed {
			s.Writers[last].Stopped = s.Writers[last].Finished
		}
	}
	j.countsValid = false
}

// recordOutput updates the rank's arrival time, and handles the first output of a replacement process.
func (j *Joiner) recordOutput(s *rankState, writer process, m *model.Message) {
	if s.Reported && s.Process.differs(writer) && s.LastWriter != writer {
		s.Removed = false
		j.timeOutRanksFrom(m.Source.World)
		// A replacement can run on a host whose clock is behind, so its times must not be compared with
		// those of its predecessor.
		if m.State == model.StreamGrowing && j.Clock-s.LastArrival >= replacementDelay && len(s.Queue) == 0 {
			s.Steps, s.Slices, s.LastStart = nil, nil, 0
		}
	}
	if m.Summary != nil && m.State == model.StreamGrowing && s.Reported && !s.Process.differs(writer) {
		j.LastContinuation = j.Clock
	}
	s.LastWriter = writer
	if m.Summary != nil {
		s.recordArrival(j.Clock, j.FlushTimeout)
	}
}

// timeOutRanksFrom stops waiting for the ranks that a restart with the given world size removes.
func (j *Joiner) timeOutRanksFrom(world int) {
	if world == 0 {
		return
	}
	first, _ := j.searchRank(world)
	for _, s := range j.Ranks[first:] {
		if !s.TimedOut {
			s.TimedOut, j.countsValid = true, false
		}
	}
}

// updateCounts adds a rank to the counts (sign 1) or removes it (sign -1).
func (j *Joiner) updateCounts(s *rankState, sign int) {
	if s.blocksFrame() {
		j.blockingCount += sign
	}
	if s.isStopped() {
		j.stoppedCount += sign
	}
	if s.Removed {
		j.removedCount += sign
	} else if s.isFinished() {
		j.finishedCount += sign
	}
}

// refreshCounts recomputes the counts if they are invalid.
func (j *Joiner) refreshCounts() {
	if j.countsValid {
		return
	}
	j.blockingCount, j.stoppedCount, j.finishedCount, j.removedCount = 0, 0, 0, 0
	j.countsValid = true
	for _, s := range j.Ranks {
		j.updateCounts(s, 1)
	}
}

func (j *Joiner) findRank(rank int) *rankState {
	if index, found := j.searchRank(rank); found {
		return j.Ranks[index]
	}
	return nil
}

func (j *Joiner) searchRank(rank int) (int, bool) {
	return slices.BinarySearchFunc(j.Ranks, rank, func(s *rankState, rank int) int { return cmp.Compare(s.Rank, rank) })
}

func (j *Joiner) getOrAddRank(rank int) *rankState {
	index, found := j.searchRank(rank)
	if !found {
		j.Ranks = slices.Insert(j.Ranks, index, &rankState{Rank: rank, Device: profile.Unknown, Stage: profile.Unknown})
		j.DiscoveringRanks, j.LastRankAddedAt = true, j.Clock
		j.updateCounts(j.Ranks[index], 1)
	}
	return j.Ranks[index]
}

// acceptSummary enqueues a summary, unless it is a duplicate, is late, or conflicts with another process.
func (j *Joiner) acceptSummary(s *rankState, m *model.Message, emit func(*Frame)) (isNewSummary bool, problem *profile.InputError) {
	o := &m.Source.Origin
	e := &entry{
		Rank: s.Rank, Summary: m.Summary, Process: process{o.Host, o.PID}, Device: o.Device, Stage: o.Stage, World: o.World,
		Historic: m.Historic, IsGrowing: m.State == model.StreamGrowing, ArrivedAt: j.Clock,
	}
	delivered := &s.Steps
	if e.hasNoStep() {
		delivered = &s.Slices
	}
	duplicate, conflict := delivered.add(e)
	if duplicate {
		return false, nil
	}
	switch {
	case !conflict:
		s.expireConflict(e)
	case s.LastConflictTime == 0 && e.Summary.Start < s.ConflictEndTime:
		j.emitLate(s, e, emit) // It is a remainder of the conflict that has ended.
		return true, nil
	default:
		s.ConflictUnit = m.Source.Unit
		if s.recordConflict(e) {
			problem = &profile.InputError{Path: m.Source.Unit, Message: j.describeConflict(s.Rank)}
		}
		for len(s.Queue) > 0 {
			j.emitLate(s, j.dequeue(s), emit)
		}
	}
	if s.TimedOut && s.LastConflictTime == 0 {
		// The rank is alive and delivers late, so its timeout is extended.
		s.TimedOut, s.ExtendedTimeout = false, true
	}
	if s.LastConflictTime != 0 || s.Reported && j.precedes(e, s.Process, s.LastStart, s.LastStep) {
		j.emitLate(s, e, emit)
		return true, problem
	}
	j.backlog.add(e)
	j.enqueue(s, e)
	return true, problem
}

func (j *Joiner) describeConflict(rank int) string {
	return fmt.Sprintf("two processes write rank %d of job %s at the same time; the rank is excluded while they overlap: "+
		"give each job its own directory", rank, j.Job)
}

// ConflictingRanks yields the unit of each rank that is excluded because two processes write it, with a description.
func (j *Joiner) ConflictingRanks() iter.Seq2[string, string] {
	return func(yield func(string, string) bool) {
		for _, s := range j.Ranks {
			if s.LastConflictTime != 0 && !yield(s.ConflictUnit, j.describeConflict(s.Rank)) {
				return
			}
		}
	}
}

func (j *Joiner) enqueue(s *rankState, e *entry) {
	if j.PendingCount > packThreshold && len(s.Queue) > 0 {
		e.pack()
	}
	index := len(s.Queue)
	for ; index > 0; index-- {
		if other := s.Queue[index-1]; !j.precedes(e, other.Process, other.Summary.Start, other.Summary.Step) {
			break
		}
	}
	s.Queue = slices.Insert(s.Queue, index, e)
	j.PendingCount++
}

// precedes reports whether e comes before a summary of the same rank. If a streaming process's step number
// increases while its time decreases, its clock was adjusted, and the step number decides.
func (j *Joiner) precedes(e *entry, p process, start, step int64) bool {
	stepIncreased := j.IsStreaming() && !e.Process.differs(p) && step != profile.Unknown && e.Summary.Step > step
	return e.Summary.Start < start && !stepIncreased
}

func (j *Joiner) dequeue(s *rankState) *entry {
	e := s.Queue[0]
	s.Queue[0] = nil
	s.Queue = s.Queue[1:]
	j.PendingCount--
	j.backlog.remove(e)
	e.unpack()
	return e
}

// emitReadyFrames emits frames until a rank blocks the next one.
func (j *Joiner) emitReadyFrames(emit func(*Frame)) {
	for j.PendingCount > 0 {
		j.refreshCounts()
		j.DiscoveringRanks = j.DiscoveringRanks && !j.isRankSetComplete()
		if j.PendingCount > j.maxPending() {
			j.DiscoveringRanks = false
			j.markTimedOut(func(*rankState) bool { return true })
		} else if j.DiscoveringRanks || j.blockingCount > 0 {
			return
		}
		j.closeFrame(emit)
		j.countsValid = false
	}
}

// Flush emits all pending summaries without waiting for other ranks.
func (j *Joiner) Flush(emit func(*Frame)) {
	j.DiscoveringRanks = false
	for j.PendingCount > 0 {
		j.closeFrame(emit)
		j.countsValid = false
	}
}

// Finished reports whether every rank has stopped cleanly and no summary is pending.
func (j *Joiner) Finished() bool {
	j.refreshCounts()
	return j.PendingCount == 0 && j.finishedCount > 0 && j.finishedCount+j.removedCount == len(j.Ranks)
}

// IsRemoved reports whether a restart has removed the rank from the job.
func (j *Joiner) IsRemoved(rank int) bool {
	s := j.findRank(rank)
	return s != nil && s.Removed
}

// Members returns the ranks that have delivered a summary.
func (j *Joiner) Members() []Member {
	members := make([]Member, 0, len(j.Ranks))
	for _, s := range j.Ranks {
		if len(s.Steps)+len(s.Slices) > 0 {
			members = append(members, s.Member)
		}
	}
	return members
}
