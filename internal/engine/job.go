package engine

import (
	"maps"
	"slices"
	"time"

	"monitord/detect/crash"
	"monitord/detect/driver"
	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
)

// job holds all state of one job. Its exported fields are saved.
type job struct {
	Name string `cbor:"Name"`
	// HasOutput is set once the job has produced output that only a training job produces.
	HasOutput bool `cbor:"HasOutput,omitempty"`
	// LastSeen is the wall time of the latest progress.
	LastSeen time.Time `cbor:"LastSeen"`

	Joiners map[profile.Feed]*join.Joiner `cbor:"Joiners"`
	// Stopped holds the feeds whose writers have all stopped cleanly.
	Stopped   map[profile.Feed]bool `cbor:"Stopped"`
	Logs      logMerger             `cbor:"Logs"`
	Detectors *driver.Job           `cbor:"Judge"`

	Lifecycle lifecycle    `cbor:"Lifecycle"`
	Attempts  attemptTable `cbor:"Attempts"`
	Evidence  evidence     `cbor:"Evidence"`
	Paging    pagingState  `cbor:"Paging"`
	// Ranks describes each rank's latest process, and DumpRanks holds the ranks that have written a dump.
	Ranks     map[int]*rankInfo `cbor:"Ranks,omitempty"`
	DumpRanks map[int]bool      `cbor:"DumpRanks"`
	// Excluded holds the streams that deliver no data, by unit.
	Excluded map[string]excludedStream `cbor:"Excluded,omitempty"`

	engine *Engine
	key    string
	// feeds holds the keys of Joiners, in order.
	feeds []profile.Feed
	timer timer
	// tickedAt is the value of Engine.clock up to which time has been counted.
	tickedAt time.Duration
	// lagTime is how long the reader has been continuously behind.
	lagTime time.Duration
	// cachedStatus is the part of the Status that only messages and frames change, or nil.
	cachedStatus *Status
}

func newJob(engine *Engine, name string) *job {
	return &job{
		Name: name, Detectors: driver.NewJob(name), Attempts: newAttemptTable(), Lifecycle: lifecycle{Phase: phaseRunning},
		Joiners: make(map[profile.Feed]*join.Joiner), Stopped: make(map[profile.Feed]bool),
		Ranks: make(map[int]*rankInfo), DumpRanks: make(map[int]bool), Excluded: make(map[string]excludedStream),
		Evidence: evidence{Progress: make(map[profile.Feed]*stamp)},
		engine:   engine, key: jobPrefix + name, tickedAt: engine.clock,
	}
}

// markChanged queues the job for ChangedJobs and Save.
func (j *job) markChanged() {
	j.engine.changedJobs[j.Name] = j
	j.engine.dirtyKeys[j.key] = true
}

func (j *job) process(m *model.Message, now time.Time) {
	j.cachedStatus = nil
	j.markChanged()
	// An idle job is ticked rarely, so its clock can be behind.
	if elapsed := j.takeElapsedTime(); elapsed > 0 && j.lagTime == 0 {
		j.advanceClock(elapsed)
	}
	if m.Source.Feed.Info().Payload == profile.WindowSummaries {
		if m.Summary != nil {
			j.Detectors.AddWindowStep(m.Source.Rank, m.Summary)
		}
		return
	}
	m = j.detectFreshFile(m)
	if j.isBacklog(m, now) {
		j.beginCatchUp()
	}
	j.updateExclusion(m)
	j.updateRank(m)
	switch m.Source.Feed.Info().Payload {
	case profile.LogEntries:
		j.processLog(m, now)
	case profile.Dumps:
		j.processDump(m, now)
	case profile.StepSummaries:
		j.processProfile(m, now)
	}
	j.publishAlerts(nil)
}

func (j *job) processProfile(m *model.Message, now time.Time) {
	feed, origin := m.Source.Feed, &m.Source.Origin
	joiner := j.getOrAddJoiner(feed)
	j.Attempts.recordSchedulerID(origin.SchedulerID)
	// The stamp must be current before the frames that m completes are evaluated.
	if m.Summary != nil {
		j.recordProfileStamp(feed, j.newStamp(m, m.Summary.End(), now))
	}
	j.updateStall(m, now)
	progressed, problem := joiner.Accept(m, j.processFrame)
	if problem != nil {
		j.engine.emit(ProblemsFound{j.Name, []profile.InputError{*problem}})
	}
	if m.Progress != nil && origin.Rank >= 0 && j.suppliesPositions(feed) {
		member := join.Member{Rank: origin.Rank, Host: origin.Host, Device: origin.Device}
		if j.Detectors.Hang.UpdatePosition(member, origin.PID, m.Progress, m.State == model.StreamGrowing) {
			j.recordProfileStamp(feed, j.newStamp(m, m.Progress.Time, now))
			progressed = true
		}
	}
	if progressed {
		j.recordProgress(now)
	}
	for i := range m.LogEvents {
		j.processProfileEvent(m, &m.LogEvents[i], now)
	}
	if m.Progress != nil && m.Progress.Finished {
		j.endStoppedFeeds()
	}
}

func (j *job) getOrAddJoiner(feed profile.Feed) *join.Joiner {
	joiner := j.Joiners[feed]
	if joiner == nil {
		joiner = join.New(j.Name, feed)
		j.Joiners[feed] = joiner
		j.feeds = slices.Sorted(maps.Keys(j.Joiners))
		if j.engine.isLive {
			joiner.AdvanceClock(0, j.engine.settings.Grace.Duration, j.processFrame) // sets FlushTimeout
		}
	}
	return joiner
}

// suppliesPositions reports whether feed is the job's best source for the ranks' progress within a step.
func (j *job) suppliesPositions(feed profile.Feed) bool {
	reportsLaunches := func(other profile.Feed) bool { return other.Info().ReportsLaunches }
	return feed.Info().Streaming && (reportsLaunches(feed) || !slices.ContainsFunc(j.feeds, reportsLaunches))
}

func (j *job) processFrame(frame *join.Frame) {
	defer j.engine.flushEvents()
	j.cachedStatus = nil
	j.markChanged()
	attempt := j.assignFrameAttempt(frame)
	j.markUnreachableRanksSilent(frame)
	j.engine.emit(FrameClosed{Frame: frame, Attempt: attempt})
	if !frame.Late {
		j.recordClockSpread(frame)
	}
	// Output that was buffered when the job exited must not raise its resolved alerts again.
	if frame.Late || j.Lifecycle.Phase == phaseEnded && j.Evidence.Exit != nil {
		return
	}
	j.Detectors.Crash.ObserveStep(crash.Step{
		Attempt: attempt, Number: frame.Step, Time: frame.Start + int64(frame.Duration), Duration: frame.Duration,
	})
	delete(j.Stopped, frame.Feed)
	j.Lifecycle.StepTime = frame.Duration
	if j.Lifecycle.Phase == phaseEnded {
		j.setPhase(phaseRunning)
	}
	j.prepareTracker(frame.Feed)
	j.Detectors.ObserveFrame(&j.engine.settings, frame)
	j.publishAlerts(frame)
}

// endStoppedFeeds ends the feeds whose writers have all stopped cleanly, and the job with its last source.
func (j *job) endStoppedFeeds() {
	reason := "the job finished, or its profiler was stopped"
	if exit := j.Evidence.Exit; exit != nil && exit.Outcome != model.OutcomeFinished {
		reason = exit.Reason
	}
	for _, feed := range j.feeds {
		if j.Stopped[feed] || !j.Joiners[feed].Finished() {
			continue
		}
		j.Stopped[feed] = true
		j.prepareTracker(feed)
		j.Detectors.EndFeed(&j.engine.settings, feed, reason)
		j.publishAlerts(nil)
		if finished := j.Evidence.ProcessFinished; finished != nil {
			j.recordExit(*finished)
		}
		if len(j.Stopped) == len(j.Joiners) && j.Logs.Steps == 0 && j.Evidence.Exit == nil {
			j.end(reason, model.OutcomeFinished)
		}
	}
}

func (j *job) countPendingSummaries() (count int) {
	for _, feed := range j.feeds {
		count += j.Joiners[feed].PendingCount
	}
	return count
}
