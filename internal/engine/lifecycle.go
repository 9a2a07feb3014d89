package engine

import (
	"time"

	"monitord/detect/coverage"
	"monitord/detect/hang"
	"monitord/internal/model"
	"monitord/internal/profile"
)

// phase is the state of a job's state machine. The values are saved. docs/jobs.md has the diagram.
type phase uint8

const (
	// phaseRunning: the job has made progress within its inactivity timeout, or writes only intermittently.
	phaseRunning phase = iota + 1
	// phaseInactive: a job that writes continuously has made no progress for its inactivity timeout.
	phaseInactive
	// phaseExiting: one of the job's processes has reported the exit, and the remaining output is awaited.
	phaseExiting
	// phaseEnded: the alerts are resolved and the outcome is final, unless the job resumes.
	phaseEnded
)

const (
	// The inactivity timeout is the maximum of minInactivityTimeout, which is msMonitor's longest flush
	// delay, timeoutSteps step times and timeoutGaps times lifecycle.MaxGap.
	minInactivityTimeout = 90 * time.Second
	timeoutSteps         = 10
	timeoutGaps          = 3
	// gapDecayDivisor reduces lifecycle.MaxGap by this fraction with each shorter gap.
	gapDecayDivisor = 256
	// maxLogInterval is the longest time between two step lines that counts as the log's regular interval.
	maxLogInterval = 2 * time.Hour

	// An exiting job ends after grace/drainDivisor without progress. While a hang has no rank, it waits
	// hangDrainFactor grace periods for the dumps.
	drainDivisor    = 5
	hangDrainFactor = 3
	// A job without progress expires after expiryFactor inactivity timeouts, and at least minExpiry. One that
	// hangs, or that the scheduler still runs, expires after maxHangDuration.
	expiryFactor    = 20
	minExpiry       = 30 * time.Minute
	maxHangDuration = 24 * time.Hour
	// historicHangRetention is how long a hang that was found in old output stays firing.
	historicHangRetention = time.Minute
	// evictionDelay is how long an ended job stays in memory.
	evictionDelay = 10 * time.Minute

	// idleTickInterval is the tick interval of a job with no earlier deadline, and lagTickInterval that of a
	// job whose reader has been behind for at least that long.
	idleTickInterval = 5 * time.Second
	lagTickInterval  = time.Second
	// maxIdleTickInterval bounds getIdleTickInterval.
	maxIdleTickInterval = 30 * time.Second
)

// lifecycle is a job's state machine. Durations count only time in which its output was fully read.
type lifecycle struct {
	Phase phase `cbor:"Phase"`
	// Clock is the time since the job was created, PhaseTime since Phase was set, and IdleTime since the last progress.
	Clock     time.Duration `cbor:"Clock"`
	PhaseTime time.Duration `cbor:"PhaseTime"`
	IdleTime  time.Duration `cbor:"IdleTime"`
	// MaxGap is the longest recent interval between outputs, and StepTime the latest step time.
	MaxGap   time.Duration `cbor:"MaxGap"`
	StepTime time.Duration `cbor:"StepTime"`
	// IsScheduled is set while the scheduler reports that the inactive job runs.
	IsScheduled bool `cbor:"IsScheduled,omitempty"`
	// InOutage is set while the job is one of many that became inactive together.
	InOutage bool `cbor:"InOutage,omitempty"`
	// Outcome is set in phaseEnded, and at the end of the input.
	Outcome model.Outcome `cbor:"Outcome,omitempty"`
}

func (j *job) setPhase(next phase) {
	l, e := &j.Lifecycle, j.engine
	if l.Phase == next {
		return
	}
	if l.Phase == phaseInactive || next == phaseInactive || l.InOutage {
		e.outage.isStale = true
	}
	l.Phase, l.PhaseTime, l.Outcome = next, 0, ""
	if next == phaseInactive {
		e.inactiveJobs[j.Name] = j
	} else {
		delete(e.inactiveJobs, j.Name)
		l.IsScheduled, l.InOutage = false, false
	}
	j.markChanged()
}

func (j *job) getInactivityTimeout() time.Duration {
	if configured := j.engine.settings.HangAfter.Duration; configured > 0 {
		return configured
	}
	return max(minInactivityTimeout, timeoutSteps*j.Lifecycle.StepTime, timeoutGaps*j.Lifecycle.MaxGap)
}

// hasOpenProfileStream reports whether a streaming profile feed has delivered data and has not stopped cleanly.
func (j *job) hasOpenProfileStream() bool {
	for _, feed := range j.feeds {
		if j.Evidence.Progress[feed] != nil && !j.Stopped[feed] && j.Joiners[feed].IsStreaming() {
			return true
		}
	}
	return false
}

// writesContinuously reports whether a lack of output is abnormal for the job.
func (j *job) writesContinuously() bool {
	return j.hasOpenProfileStream() || j.Detectors.Log.StepTime.HasStepTimes()
}

// recordProgress resets the inactivity. The caller must have updated Evidence.Progress.
func (j *job) recordProgress(now time.Time) {
	l := &j.Lifecycle
	j.HasOutput, j.LastSeen = true, now
	if l.IdleTime > 0 && !j.isHung() {
		l.MaxGap = max(min(l.IdleTime, j.getInactivityTimeout()), l.MaxGap-l.MaxGap/gapDecayDivisor)
	}
	l.IdleTime = 0
	if l.InOutage {
		l.InOutage, j.engine.outage.isStale = false, true
	}
	if j.Detectors.Tracker.Firing[coverage.SilenceKey] != nil {
		j.newHangContext().Resolve(coverage.SilenceKey, "the job writes again")
	}
	if j.isHung() && !j.Detectors.Hang.HasReportedEvidence() {
		j.newHangContext().Resolve(hang.Key, progressReason)
	}
	if j.Evidence.Exit == nil {
		j.setPhase(phaseRunning)
	}
}

func (j *job) takeElapsedTime() time.Duration {
	elapsed := j.engine.clock - j.tickedAt
	j.tickedAt = j.engine.clock
	return elapsed
}

func (j *job) tick(isLagging bool) {
	elapsed := j.takeElapsedTime()
	if isLagging {
		j.lagTime += max(elapsed, 1)
		if j.lagTime >= catchUpLagTime {
			j.beginCatchUp()
		}
	} else {
		j.lagTime = 0
		j.advanceClock(elapsed)
		j.applyTimeouts()
	}
	j.publishAlerts(nil)
	j.updatePaging(elapsed, isLagging)
}

// advanceClock adds elapsed to the job's timers, and closes the frames whose late ranks time out.
func (j *job) advanceClock(elapsed time.Duration) {
	for _, feed := range j.feeds {
		joiner := j.Joiners[feed]
		pendingCount := joiner.PendingCount
		joiner.AdvanceClock(elapsed, j.engine.settings.Grace.Duration, j.processFrame)
		if joiner.PendingCount != pendingCount {
			j.endStoppedFeeds()
		}
	}
	l := &j.Lifecycle
	l.Clock += elapsed
	l.PhaseTime += elapsed
	l.IdleTime += elapsed
	j.Detectors.Hang.DumpAge += elapsed
	if j.HasOutput && j.Detectors.Crash.Tick(&j.Detectors.Tracker, elapsed) {
		j.applyCrashResults()
	}
}

// applyTimeouts performs the transitions that depend on time.
func (j *job) applyTimeouts() {
	l, detector := &j.Lifecycle, &j.Detectors.Hang
	switch isOverdue := l.IdleTime >= j.getInactivityTimeout() && j.writesContinuously(); {
	case l.Phase == phaseEnded:
		detector.DropDumps()
		return
	case l.Phase == phaseRunning && isOverdue:
		j.setPhase(phaseInactive)
	case l.Phase == phaseInactive && !isOverdue:
		j.setPhase(phaseRunning)
	}
	if detector.HasNewDumps && detector.DumpAge >= hang.SettleTime {
		j.analyzeDumps()
	}
	if l.Phase == phaseInactive || detector.HasReportedEvidence() {
		j.evaluateHang()
	}
	switch {
	case j.countPendingSummaries() > 0 || detector.HasNewDumps:
	case l.Phase == phaseExiting:
		if min(l.IdleTime, l.PhaseTime) >= j.getDrainTime() {
			j.end(j.Evidence.Exit.Reason, j.getExitOutcome())
		}
	case j.isExpired():
		j.end("the job has written nothing for a long time", j.inferOutcome())
	}
}

func (j *job) getDrainTime() time.Duration {
	grace := j.engine.settings.Grace.Duration
	current := j.Detectors.Tracker.Firing[hang.Key]
	if current != nil && (len(current.Ranks) == 0 || j.Paging.IsCatchingUp) && !j.isHistoric() {
		return hangDrainFactor * grace
	}
	return grace / drainDivisor
}

// isExpired reports whether the job has made no progress for so long that it must have ended.
func (j *job) isExpired() bool {
	idleTime, timeout := j.Lifecycle.IdleTime, j.getInactivityTimeout()
	switch {
	case j.isHistoric():
		if idleTime < j.engine.settings.Grace.Duration {
			return false
		}
		// Old output that ends in a hang expires only after the hang has been reported.
		hasIdleRanks, _ := j.Detectors.Hang.HasIdleRanks(j.newUnobservedFilter())
		return !hasIdleRanks || idleTime >= timeout+historicHangRetention
	case j.isHung() || j.Lifecycle.IsScheduled:
		return idleTime >= maxHangDuration
	default:
		return idleTime >= min(max(expiryFactor*timeout, minExpiry), maxHangDuration)
	}
}

func (j *job) isEvictable() bool {
	l := &j.Lifecycle
	return l.Phase == phaseEnded && l.PhaseTime >= evictionDelay && (!j.HasOutput || !j.Detectors.Crash.IsActive())
}

// getTickInterval returns the time until the job's next tick.
func (j *job) getTickInterval() time.Duration {
	l, detector := &j.Lifecycle, &j.Detectors.Hang
	isSettling := detector.HasNewDumps || detector.HasTimedOut && l.IdleTime < hang.SettleTime ||
		j.HasOutput && j.Detectors.Crash.IsSettling()
	switch {
	case j.lagTime >= lagTickInterval:
		return lagTickInterval
	case j.lagTime > 0, j.Paging.IsCatchingUp, j.countPendingSummaries() > 0, l.Phase == phaseExiting, isSettling:
		return 0
	case l.Phase == phaseRunning && l.IdleTime < j.getInactivityTimeout():
		return min(j.getIdleTickInterval(), j.getInactivityTimeout()-l.IdleTime)
	case l.Phase == phaseInactive:
		// The extended timeouts of package hang are multiples of the inactivity timeout.
		return min(j.getIdleTickInterval(), j.getInactivityTimeout()/2)
	default:
		return j.getIdleTickInterval()
	}
}

// getIdleTickInterval returns idleTickInterval, or up to maxIdleTickInterval for an idle job that has
// only logs and no evidence of a fault. A tick of such a job can only expire it.
func (j *job) getIdleTickInterval() time.Duration {
	if len(j.feeds) > 0 || len(j.Detectors.Tracker.Firing) > 0 || j.Detectors.Hang.HasReportedEvidence() || j.Lifecycle.IsScheduled {
		return idleTickInterval
	}
	return min(max(2*j.Lifecycle.IdleTime, idleTickInterval), maxIdleTickInterval)
}

// reportSilence raises a notice for an inactive job with no evidence of a hang. A log gives no notice
// of its own, because most trainers and launchers print nothing when they finish.
func (j *job) reportSilence() {
	l := &j.Lifecycle
	if l.Phase != phaseInactive || l.InOutage || j.isHung() || j.isHistoric() ||
		j.Detectors.Tracker.Firing[coverage.SilenceKey] != nil || !l.IsScheduled && !j.hasOpenProfileStream() {
		return
	}
	c := j.newHangContext()
	c.Raise(coverage.SilenceKey, coverage.NewSilenceFinding(l.IdleTime, c.Now.Step), c.Now)
	j.publishAlerts(nil)
}

// evaluateRemainingInput closes the pending frames and evaluates the evidence that has not settled.
func (j *job) evaluateRemainingInput() {
	for _, feed := range j.feeds {
		j.Joiners[feed].Flush(j.processFrame)
	}
	detector := &j.Detectors.Hang
	if detector.HasNewDumps {
		j.analyzeDumps()
	}
	if detector.HasReportedEvidence() {
		j.Lifecycle.IdleTime = max(j.Lifecycle.IdleTime, hang.SettleTime)
	}
	if detector.HasReportedEvidence() || len(detector.Stalls) > 0 {
		j.evaluateHang()
	}
	j.prepareTracker(hang.Owner)
}

// end resolves the job's alerts with reason, and enters phaseEnded.
func (j *job) end(reason string, outcome model.Outcome) {
	if j.Lifecycle.Phase == phaseEnded {
		return
	}
	j.evaluateRemainingInput()
	j.Evidence.HasEndedHang = j.Evidence.HasEndedHang || j.isHung()
	j.Detectors.End(&j.engine.settings, reason)
	j.Evidence.Timeout = nil
	j.setPhase(phaseEnded)
	j.Lifecycle.Outcome = outcome
	j.Attempts.getLatest().Outcome = outcome
	j.publishAlerts(nil)
	if j.isReported() {
		j.engine.emit(JobEnded{j.Name})
	}
}

// finishInput handles the end of the input, which by itself does not end the job.
func (j *job) finishInput() {
	j.endStoppedFeeds()
	if j.HasOutput {
		j.Detectors.Crash.Finish(&j.Detectors.Tracker)
		j.applyCrashResults()
		j.publishAlerts(nil)
	}
	switch j.Lifecycle.Phase {
	case phaseEnded:
	case phaseExiting:
		j.end(j.Evidence.Exit.Reason, j.getExitOutcome())
	case phaseRunning, phaseInactive:
		j.evaluateRemainingInput()
		j.Detectors.Finish(&j.engine.settings)
		j.Lifecycle.Outcome = j.inferOutcome()
		j.markChanged()
		j.publishAlerts(nil)
		if j.isReported() {
			j.engine.emit(JobEnded{j.Name})
		}
	}
	j.releaseHeldAlerts()
}

// inferOutcome returns the outcome of a job whose output has stopped without an exit report.
func (j *job) inferOutcome() model.Outcome {
	lastLogged := j.Evidence.Progress[profile.TrainingLog]
	for feed := range j.Stopped {
		stopped := j.Evidence.Progress[feed]
		if stopped != nil && !j.hasOpenProfileStream() && (lastLogged == nil || !stopped.precedes(lastLogged)) {
			return model.OutcomeFinished
		}
	}
	return model.OutcomeUnknown
}

// getOutcome returns the outcome of the latest attempt.
func (j *job) getOutcome() model.Outcome {
	switch l := &j.Lifecycle; {
	case j.Evidence.Exit != nil:
		return j.getExitOutcome()
	case l.Outcome != "":
		return l.Outcome
	case l.Phase == phaseInactive && !l.IsScheduled && !j.isHung():
		return j.inferOutcome()
	default:
		return model.OutcomeRunning
	}
}
