package ingest

import (
	"time"

	"monitord/internal/model"
	"monitord/watch"
)

const (
	// completionDelay is how long a new or recently modified file with historic content must be
	// unchanged before its open steps are closed. It may be a copy in progress.
	completionDelay = 10 * time.Second
	// maxFlushInterval replaces it once the file has grown. It exceeds the time for which writers buffer output.
	maxFlushInterval = 100 * time.Second
	// maxModTimeLag is the largest delay between a write and its discovery at which the
	// modification time is used as the arrival time.
	maxModTimeLag = 2 * time.Second
)

// streamGrowth holds what has been observed of the growth of a live stream.
type streamGrowth struct {
	meter growthMeter
	// wasCaughtUp is set once all content has been read. Later content was written under observation.
	wasCaughtUp bool
	// isClassified is set once streamProgress.Historic is valid.
	isClassified bool
	// changedAt is when a change was last discovered. It is zero after the initial scan alone.
	changedAt time.Time
	// arrivalTime is when the last change was written, on this host's clock.
	arrivalTime time.Time
}

// recordChange records a change that was discovered at now, after the initial scan.
func (g *streamGrowth) recordChange(file watch.File, now time.Time) {
	g.changedAt = now
	// The modification time is more precise than the polling interval, unless it is coarse or on another clock.
	lag := now.Sub(file.ModTime)
	if lag >= 0 && lag < maxModTimeLag && file.ModTime.Nanosecond() != 0 && file.ModTime.After(g.arrivalTime) {
		g.arrivalTime = file.ModTime
	} else {
		g.arrivalTime = now
	}
}

// classifyBatch sets s.Historic for a batch of byteCount bytes, and reports whether a running writer appended it.
func (s *stream) classifyBatch(byteCount int64) (isGrowing bool) {
	growth, now := s.growth, time.Now()
	if byteCount > 0 || !growth.isClassified {
		if eventTime := s.findEventTime(); eventTime != 0 {
			s.EventTime = eventTime
		}
		if growth.wasCaughtUp && byteCount > 0 {
			isGrowing = s.HasGrown || growth.meter.addGrowth(byteCount, s.EventTime, now, s.Settings.HistoricAfter.Duration)
			s.HasGrown = isGrowing
		}
		evidence := freshnessEvidence{
			modTime: time.Unix(0, s.follower.ModTime), eventTime: s.EventTime, isGrowing: isGrowing, isOutput: s.HasOutput,
		}
		if s.HasGrown && !isNear(s.EventTime, now, maxClockSkew) {
			evidence.eventTime = 0 // The writer's clock may be wrong by any amount.
		}
		s.Historic, growth.isClassified = s.activity.classify(s.job, evidence, now), true
	}
	if state := s.follower.State(); !growth.wasCaughtUp && (state == watch.AtEnd || state == watch.Truncated) {
		growth.wasCaughtUp, growth.meter = true, growthMeter{startedAt: now, firstEventTime: s.EventTime}
	}
	return isGrowing
}

func (s *stream) findEventTime() int64 {
	eventTime := newestEventTime(s.messages)
	if s.aggregator.RecordCount() > 0 {
		eventTime = max(eventTime, validEventTime(s.aggregator.Progress().Time))
	}
	return eventTime
}

// completionTime returns when a historic stream is no longer expected to grow.
func (s *stream) completionTime() time.Time {
	changedAt := s.growth.changedAt
	if changedAt.IsZero() && !s.isOld(time.Unix(0, s.follower.ModTime)) {
		changedAt = s.growth.meter.startedAt
	}
	if s.growth.meter.byteCount > 0 {
		return changedAt.Add(maxFlushInterval)
	}
	return changedAt.Add(completionDelay)
}

// completeIfHistoric marks a historic stream as complete, and reports whether that lets more be read.
func (s *stream) completeIfHistoric() bool {
	state := s.follower.State()
	if !s.Historic || state == watch.Ready || state == watch.Failed || time.Now().Before(s.completionTime()) {
		return false
	}
	s.follower.IsComplete = true
	return state != watch.AtEnd || s.follower.PartialBytes() > 0
}

// nextReadTime returns when to read the stream again if it does not change, or zero. changedAt is its last change.
func (s *stream) nextReadTime(changedAt, now time.Time) time.Time {
	switch state := s.follower.State(); {
	case s.readErr != nil, state == watch.Blocked:
		return nextRetryTime(changedAt, now)
	case s.Historic && !s.follower.IsComplete && !s.Ended:
		return s.completionTime()
	case state == watch.Truncated:
		return now.Add(watch.IncompleteTimeout)
	}
	return time.Time{}
}

// annotateLiveBatch sets the job, state and arrival time of messages. It appends a message for a
// change of state that none of them reports.
func (s *stream) annotateLiveBatch(messages []model.Message, isGrowing bool) []model.Message {
	if !s.hasMore {
		s.readPhase = 0
	}
	dataState, state := model.StreamBacklog, s.computeState(isGrowing)
	if isGrowing {
		dataState = model.StreamGrowing
	}
	for i := range messages {
		messages[i].State = dataState
		if isGrowing {
			messages[i].ArrivalTime = s.growth.arrivalTime.UnixNano()
		}
	}
	if s.allocation != nil && len(messages) > 0 {
		s.job = s.allocations.observe(s.allocation, messages, s.follower.ModTime, !s.growth.changedAt.IsZero() && !s.Historic)
		for i := range messages {
			messages[i].Source.Job = s.resolveJob(&messages[i].Source.Origin)
		}
	}
	switch previous := s.State; {
	case state.IsExcluded() && state != previous:
		problem := newUnreadableProblem(s.Unit, s.readErr)
		messages = append(messages, newExclusionMessage(s.currentSource(), state, problem))
	case state.IsExcluded():
	case len(messages) > 0:
		messages[len(messages)-1].State = state
	case state != previous && (previous.IsExcluded() || previous == model.StreamBacklog):
		messages = append(messages, model.Message{Source: s.currentSource(), State: state})
	default:
		return nil
	}
	s.State = state
	return messages
}

func (s *stream) computeState(isGrowing bool) model.StreamState {
	switch {
	case s.readErr != nil:
		return model.StreamUnreadable
	case s.State.IsExcluded() && len(s.follower.Files()) == 0:
		return model.StreamRemoved
	case isGrowing:
		return model.StreamGrowing
	case s.hasMore || s.follower.State() == watch.Blocked:
		return model.StreamBacklog
	}
	return model.StreamCaughtUp
}
