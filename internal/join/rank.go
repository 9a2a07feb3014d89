package join

import (
	"slices"
	"time"

	"monitord/internal/model"
	"monitord/internal/profile"
)

const (
	// maxWriters bounds the processes that are tracked per rank.
	maxWriters = 8
	// A conflict ends when one process has continued alone for conflictSteps steps and at least
	// minConflictTimeout of event time. If the conflict recurs, the other process was only buffering,
	// and recurringConflictTimeout applies.
	conflictSteps            = 3
	minConflictTimeout       = 2 * time.Second
	recurringConflictTimeout = 2 * time.Minute
	// replacementDelay is the time without output after which a rank's process can be replaced by one with
	// an earlier clock.
	replacementDelay = time.Minute
)

// process identifies a writer of a rank.
type process struct {
	Host string `cbor:"Host"`
	PID  int    `cbor:"PID"`
}

// differs reports whether p and other are known not to be the same.
func (p process) differs(other process) bool {
	return p.PID != other.PID && p.PID != 0 && other.PID != 0 || p.Host != other.Host && p.Host != "" && other.Host != ""
}

// entry is a queued step summary.
type entry struct {
	Rank    int                `cbor:"Rank"`
	Summary *model.StepSummary `cbor:"Digest"`
	// Packed holds the summary's encoded collectives while the backlog exceeds packThreshold.
	Packed    []byte  `cbor:"Packed,omitempty"`
	Process   process `cbor:"Process"`
	Device    int     `cbor:"Device"`
	Stage     int     `cbor:"Stage"`
	World     int     `cbor:"World"`
	Historic  bool    `cbor:"Historic"`
	IsGrowing bool    `cbor:"IsGrowing,omitempty"`
	// ArrivedAt is the value of Joiner.Clock on arrival.
	ArrivedAt time.Duration `cbor:"At"`

	page *Page
}

// hasNoStep reports whether the entry belongs to no step, and so to no frame.
func (e *entry) hasNoStep() bool {
	return e.Summary.Boundary == model.Unsegmented && e.Summary.Partial
}

func (e *entry) hasStepNumber() bool { return e.Summary.Step != profile.Unknown }

func (e *entry) restartsAfter(p process, step int64) bool {
	return p.differs(e.Process) || e.hasStepNumber() && e.Summary.Step <= step
}

// writer is a process that a streaming feed has announced.
type writer struct {
	Process process `cbor:"Process"`
	// Finished is set after a clean stop, and Stopped after any stop.
	Finished bool `cbor:"Finished"`
	Stopped  bool `cbor:"Over"`
}

// rankState holds a rank's queue, writers and alignment state.
type rankState struct {
	Member
	// Queue is saved in the backlog's pages.
	Queue   []*entry `cbor:"-"`
	Writers []writer `cbor:"Writers"`
	// Steps and Slices are the delivered intervals. They are separate because a slice has device timestamps,
	// and so can appear to start after the step that follows it.
	Steps  deliveredIntervals `cbor:"Steps"`
	Slices deliveredIntervals `cbor:"Slices"`
	// LastConflictTime is the event time at which two processes last wrote the rank concurrently, or zero.
	LastConflictTime int64 `cbor:"RivalAt"`
	// ConflictUnit is the stream that last overlapped another.
	ConflictUnit string `cbor:"ConflictUnit,omitempty"`
	// ConflictEndTime is the event time at which the last conflict ended, and ConflictRecurred is set if
	// the next one started within recurringConflictTimeout.
	ConflictEndTime  int64 `cbor:"ConflictEndTime,omitempty"`
	ConflictRecurred bool  `cbor:"ConflictRecurred,omitempty"`
	// LastArrival is the value of Joiner.Clock at the rank's last summary. LastWriter is the process of its last output.
	LastArrival time.Duration `cbor:"LastArrival,omitempty"`
	LastWriter  process       `cbor:"LastWriter,omitzero"`
	// ShortIntervalCount counts the consecutive deliveries that were at most the grace period apart.
	ShortIntervalCount int `cbor:"ShortIntervalCount,omitempty"`
	// Excluded is set while the rank's stream cannot be read, and Removed while the rank is not part of
	// the current attempt.
	Excluded bool `cbor:"Excluded,omitempty"`
	Removed  bool `cbor:"Removed,omitempty"`

	// Reported is set once an entry has been dequeued. The following fields describe the last one.
	Reported  bool    `cbor:"Reported"`
	Process   process `cbor:"Process"`
	Epoch     int     `cbor:"Epoch"`
	LastStart int64   `cbor:"LastStart"`
	LastStep  int64   `cbor:"LastStep"`
	LastWorld int     `cbor:"LastWorld"`

	// HostOffset is the rank's clock minus the reference clock at its last frame, in nanoseconds.
	HostOffset int64 `cbor:"HostOffset,omitempty"`

	// Joined is set once the rank has shared a frame with another.
	Joined          bool                 `cbor:"Joined"`
	TimedOut        bool                 `cbor:"GivenUp"`
	ExtendedTimeout bool                 `cbor:"Tardy"`
	Stage           int                  `cbor:"Stage"`
	Clock           clockOffsetEstimator `cbor:"Clock"`
}

// updateWriter records the state of the message's writer, and reports whether the writer is new or has
// resumed.
func (s *rankState) updateWriter(p process, m *model.Message, streaming bool) (isNew bool) {
	if !s.Reported {
		s.Host, s.Device = p.Host, m.Source.Device
	}
	if !streaming {
		return false
	}
	index := slices.IndexFunc(s.Writers, func(w writer) bool { return !w.Process.differs(p) })
	if isNew = index < 0; isNew {
		s.Writers = append(s.Writers[max(0, len(s.Writers)+1-maxWriters):], writer{Process: p})
		index, s.TimedOut = len(s.Writers)-1, false
	}
	if w := &s.Writers[index]; m.Progress != nil {
		isNew = isNew || w.Stopped && !m.Progress.Finished && !m.Progress.Exhausted
		w.Finished, w.Stopped = m.Progress.Finished, m.Progress.Finished || m.Progress.Exhausted
	}
	return isNew
}

// head returns the oldest entry that belongs in a frame.
func (s *rankState) head() *entry {
	for _, e := range s.Queue {
		if !e.hasNoStep() {
			return e
		}
	}
	return nil
}

// blocksFrame reports whether the next frame must wait for the rank.
func (s *rankState) blocksFrame() bool {
	return !s.isStopped() && !s.TimedOut && !s.Excluded && s.head() == nil
}

func (s *rankState) isStopped() bool {
	return len(s.Writers) > 0 && !slices.ContainsFunc(s.Writers, func(w writer) bool { return !w.Stopped })
}

// isExhausted reports whether p has stopped without finishing cleanly.
func (s *rankState) isExhausted(p process) bool {
	return slices.ContainsFunc(s.Writers, func(w writer) bool { return w.Process == p && w.Stopped && !w.Finished })
}

func (s *rankState) isFinished() bool {
	return len(s.Writers) > 0 && !slices.ContainsFunc(s.Writers, func(w writer) bool { return !w.Finished })
}

// recordConflict starts or extends a conflict at e, and reports whether the conflict is new.
func (s *rankState) recordConflict(e *entry) (isNew bool) {
	if s.LastConflictTime == 0 {
		sinceEnd := time.Duration(e.Summary.Start - s.ConflictEndTime)
		s.ConflictRecurred = s.ConflictEndTime != 0 && sinceEnd < recurringConflictTimeout
		isNew = !s.ConflictRecurred
	}
	s.LastConflictTime = max(s.LastConflictTime, e.Summary.End())
	return isNew
}

// expireConflict ends the conflict if e starts after its timeout.
func (s *rankState) expireConflict(e *entry) {
	timeout := max(minConflictTimeout, conflictSteps*e.Summary.Duration)
	if s.ConflictRecurred {
		timeout = max(timeout, recurringConflictTimeout)
	}
	if s.LastConflictTime != 0 && e.Summary.Start > s.LastConflictTime+int64(timeout) {
		s.LastConflictTime, s.ConflictEndTime = 0, e.Summary.Start
	}
}

// isRestart reports whether e starts a new epoch.
func (s *rankState) isRestart(e *entry) bool {
	return s.Reported && e.restartsAfter(s.Process, s.LastStep)
}

// hasInvalidStepNumber reports whether the head entry's step number is an outlier: it is ahead of the frames,
// and the next entry continues the earlier sequence.
func (s *rankState) hasInvalidStepNumber() bool {
	if s.Clock.SkippedFrameCount == 0 || len(s.Queue) < 2 {
		return false
	}
	e, next := s.Queue[0], s.Queue[1]
	return s.Reported && !s.isRestart(e) && !s.isRestart(next) && next.hasStepNumber() && next.Summary.Step < e.Summary.Step
}

// recordDequeued records that e was dequeued in the given epoch.
func (s *rankState) recordDequeued(e *entry, epoch int) {
	if s.Reported && s.Process.differs(e.Process) {
		s.Writers = slices.DeleteFunc(s.Writers, func(w writer) bool { return !w.Process.differs(s.Process) })
		s.Clock = clockOffsetEstimator{}
	}
	s.Removed = s.Removed && epoch == s.Epoch
	s.Reported, s.Process, s.Epoch = true, e.Process, epoch
	s.LastStart, s.LastStep, s.LastWorld = e.Summary.Start, e.Summary.Step, e.World
	s.Host, s.Device = e.Process.Host, e.Device
}
