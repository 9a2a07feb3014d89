package engine

import (
	"cmp"
	"slices"
	"time"

	"monitord/detect/driver"
	"monitord/detect/hang"
	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
)

const (
	// maxAttempts bounds the recorded attempts. Later ones share the last record.
	maxAttempts = 4096
	// maxRankProcesses bounds each element of attemptTable.Processes.
	maxRankProcesses = 4
)

// attemptTable numbers a job's attempts. Each source (a profile feed, or a kind of log) detects its own
// restarts, and the job has as many attempts as the source that shows the most. No timestamps are compared.
type attemptTable struct {
	// Records has at least one element. First is the index of the first one since the job was last evicted.
	Records []attemptRecord `cbor:"Records"`
	First   int             `cbor:"First,omitempty"`
	// Latest is the index of the latest attempt, and StartedAt the value of lifecycle.Clock when it began.
	Latest    int           `cbor:"Latest,omitempty"`
	StartedAt time.Duration `cbor:"StartedAt,omitempty"`

	// IsStartObserved is set if the latest attempt was seen starting.
	IsStartObserved bool `cbor:"IsStartObserved,omitempty"`

	// Processes holds, by rank, the latest processes that have reported events in a profile feed.
	// LatestProcessAttempt is their highest attempt.
	Processes            map[int][]processAttempt `cbor:"Processes,omitempty"`
	LatestProcessAttempt int                      `cbor:"LatestProcessAttempt,omitempty"`

	Feeds map[profile.Feed]*feedCursor `cbor:"Feeds"`
	Logs  logAttempts                  `cbor:"Logs"`
	// SchedulerID is the highest scheduler job id that the input has stated.
	SchedulerID string `cbor:"SchedulerID,omitempty"`
}

// attemptRecord describes one attempt. Logs and profiles have separate spans because their clocks differ.
type attemptRecord struct {
	Log     span          `cbor:"Log,omitzero"`
	Profile span          `cbor:"Profile,omitzero"`
	World   int           `cbor:"World,omitempty"`
	Outcome model.Outcome `cbor:"Outcome,omitempty"`
	// TimeoutAlertID is the id of a hang in a backlog that a log that is read later may show to be a crash.
	TimeoutAlertID string `cbor:"TimeoutAlertID,omitempty"`
}

// span is a range of steps and of event times. The times are zero if unknown.
type span struct {
	HasSteps  bool  `cbor:"HasSteps,omitempty"`
	FirstStep int64 `cbor:"FirstStep,omitempty"`
	LastStep  int64 `cbor:"LastStep,omitempty"`
	Start     int64 `cbor:"Start,omitempty"`
	End       int64 `cbor:"End,omitempty"`
}

func (s *span) addStep(step int64) {
	if !s.HasSteps {
		s.HasSteps, s.FirstStep, s.LastStep = true, step, step
	}
	s.FirstStep, s.LastStep = min(s.FirstStep, step), max(s.LastStep, step)
}

func (s *span) addTime(eventTime int64) {
	if eventTime != 0 {
		s.Start, s.End = min(cmp.Or(s.Start, eventTime), eventTime), max(s.End, eventTime)
	}
}

// feedCursor maps a joiner's restart count, Frame.Attempt, to the index of the job's attempt.
type feedCursor struct {
	FrameAttempt int `cbor:"FrameAttempt"`
	Attempt      int `cbor:"Attempt"`
}

// processAttempt is the attempt of one process. FirstTime is the event time of its first event.
type processAttempt struct {
	PID       int   `cbor:"PID"`
	Attempt   int   `cbor:"Attempt"`
	FirstTime int64 `cbor:"FirstTime"`
}

func newAttemptTable() attemptTable {
	return attemptTable{Records: make([]attemptRecord, 1), Feeds: make(map[profile.Feed]*feedCursor)}
}

func clampAttempt(attempt int) int { return min(attempt, maxAttempts-1) }

func (t *attemptTable) getRecord(attempt int) *attemptRecord {
	return &t.Records[clampAttempt(attempt)]
}

func (t *attemptTable) getLatest() *attemptRecord { return t.getRecord(t.Latest) }

// getInitialAttempt returns the attempt of a source's first output. A backlog starts at the first attempt.
func (t *attemptTable) getInitialAttempt(isGrowing bool) int {
	if isGrowing {
		return t.Latest
	}
	return t.First
}

// getNextAttempt returns the attempt of a source that restarts. A running source joins the latest attempt if
// another source has already shown that restart.
func (t *attemptTable) getNextAttempt(previous int, isGrowing bool) int {
	return max(previous+1, t.getInitialAttempt(isGrowing))
}

func (t *attemptTable) recordSchedulerID(id string) {
	if compareSchedulerIDs(id, t.SchedulerID) > 0 {
		t.SchedulerID = id
	}
}

// compareSchedulerIDs orders decimal ids by value.
func compareSchedulerIDs(a, b string) int {
	return cmp.Or(cmp.Compare(len(a), len(b)), cmp.Compare(a, b))
}

// advanceToAttempt makes attempt the latest one, if it is later. If isGrowing is set, the restart has just
// happened, so all evidence that the job has stopped concerns an earlier attempt.
func (j *job) advanceToAttempt(attempt int, isGrowing bool) {
	t := &j.Attempts
	if attempt <= t.Latest {
		return
	}
	if isGrowing {
		j.dropAttemptReports()
		j.dropDumps(driver.RestartReason)
	}
	t.Latest, t.StartedAt, t.IsStartObserved = attempt, j.Lifecycle.Clock, isGrowing
	t.Records = append(t.Records, make([]attemptRecord, clampAttempt(attempt)+1-len(t.Records))...)
}

// dropAttemptReports reports a pending timeout, and then drops the reports of the attempt that has ended.
func (j *job) dropAttemptReports() {
	if j.Detectors.Hang.HasTimedOut && !j.isHung() {
		j.evaluateHang()
		if a := j.Detectors.Tracker.Firing[hang.Key]; a != nil && len(a.Ranks) == 0 && (a.Historic || !j.engine.isLive) {
			j.Attempts.getRecord(j.Evidence.LastEventAttempt).TimeoutAlertID = a.ID
		}
	}
	if j.Detectors.Hang.HasTimedOut || j.isHung() {
		j.dropHangEvidence(driver.RestartReason)
	}
	j.Evidence.LastEvent, j.Evidence.IsCheckpointing, j.Lifecycle.IdleTime = nil, false, 0
	j.dropExit()
}

// assignFrameAttempt returns the attempt of a frame, and adds the frame to its record.
func (j *job) assignFrameAttempt(frame *join.Frame) int {
	t, latest := &j.Attempts, j.Evidence.Progress[frame.Feed]
	isGrowing := latest != nil && latest.IsGrowing && !j.Paging.IsCatchingUp
	cursor := t.Feeds[frame.Feed]
	if cursor == nil {
		cursor = &feedCursor{FrameAttempt: frame.Attempt, Attempt: t.getInitialAttempt(isGrowing)}
		t.Feeds[frame.Feed] = cursor
	}
	switch {
	case frame.Late:
		return clampAttempt(cursor.Attempt)
	case frame.Attempt != cursor.FrameAttempt:
		cursor.FrameAttempt, cursor.Attempt = frame.Attempt, t.getNextAttempt(cursor.Attempt, isGrowing)
		j.advanceToAttempt(cursor.Attempt, isGrowing)
	case isGrowing && j.Lifecycle.Clock-t.StartedAt > maxFlushDelay:
		cursor.Attempt = t.Latest // The feed did not record the earlier attempts.
	}
	record := t.getRecord(cursor.Attempt)
	record.World = max(record.World, frame.World)
	record.Profile.addStep(frame.Step)
	record.Profile.addTime(frame.Start)
	record.Profile.addTime(frame.Start + int64(frame.Duration))
	return clampAttempt(cursor.Attempt)
}

// assignProcessAttempt returns the attempt of the process that wrote an event to a profile feed. Each new
// process of a rank is an attempt, whether or not it completes a step.
func (j *job) assignProcessAttempt(source *model.Source, s *stamp) int {
	t := &j.Attempts
	processes := t.Processes[source.Rank]
	if index := slices.IndexFunc(processes, func(p processAttempt) bool { return p.PID == source.PID }); index >= 0 {
		return processes[index].Attempt
	}
	added := processAttempt{PID: source.PID, Attempt: t.getInitialAttempt(s.IsGrowing), FirstTime: s.EventTime}
	index := len(processes)
	for index > 0 && !s.IsGrowing && s.EventTime < processes[index-1].FirstTime {
		index-- // A backlog is read in any order.
		added.Attempt = processes[index].Attempt
		processes[index].Attempt++
	}
	if index > 0 && index == len(processes) {
		added.Attempt = t.getNextAttempt(processes[index-1].Attempt, s.IsGrowing)
	}
	processes = slices.Insert(processes, index, added)
	if t.Processes == nil {
		t.Processes = make(map[int][]processAttempt)
	}
	t.Processes[source.Rank] = processes[max(0, len(processes)-maxRankProcesses):]

	if latest := processes[len(processes)-1].Attempt; latest > t.LatestProcessAttempt {
		t.LatestProcessAttempt = latest
		if exit := j.Evidence.Exit; exit != nil && exit.Feed == source.Feed && added.Attempt == latest {
			j.dropExit()
		}
		j.advanceToAttempt(latest, s.IsGrowing)
	}
	return added.Attempt
}

// listAttempts returns the attempts. Times come from the logs if those have any, and otherwise from the profiles.
func (j *job) listAttempts() []model.Attempt {
	records := j.Attempts.Records
	usesLogClock := slices.ContainsFunc(records, func(r attemptRecord) bool { return r.Log.HasSteps && r.Log.Start != 0 }) ||
		!slices.ContainsFunc(records, func(r attemptRecord) bool { return r.Profile.Start != 0 })
	attempts := make([]model.Attempt, len(records))
	for i, record := range records {
		a := &attempts[i]
		*a = model.Attempt{
			FirstStep: profile.Unknown, LastStep: profile.Unknown,
			World: record.World, Outcome: cmp.Or(record.Outcome, model.OutcomeUnknown),
		}
		if outcome := j.Detectors.Crash.Outcome(i); outcome != model.OutcomeUnknown {
			a.Outcome = outcome
		}
		if record.Log.HasSteps {
			a.FirstStep, a.LastStep = record.Log.FirstStep, record.Log.LastStep
		} else if record.Profile.HasSteps {
			a.FirstStep, a.LastStep = record.Profile.FirstStep, record.Profile.LastStep
		}
		times := record.Profile
		if usesLogClock {
			times = record.Log
		}
		if times.Start != 0 {
			a.Start, a.End = time.Unix(0, times.Start).UTC(), time.Unix(0, times.End).UTC()
		}
	}
	attempts[len(attempts)-1].Outcome = j.getOutcome()
	return attempts
}
