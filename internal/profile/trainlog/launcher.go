package trainlog

import (
	"bytes"
	"slices"
	"strings"

	"monitord/internal/profile"
)

// maxTrackedProcesses bounds each list in launcherState.
const maxTrackedProcesses = 1024

// launcherState holds what torchrun and other launchers have reported in one attempt.
type launcherState struct {
	// IsPresent is set once a launcher's line was read. A Slurm task is then no worker.
	IsPresent bool `cbor:"IsPresent,omitempty"`
	// IsTerminating is set once srun has begun to terminate the remaining tasks.
	IsTerminating bool `cbor:"IsTerminating,omitempty"`
	// SignalledPIDs holds the workers that an agent has terminated after another's failure.
	SignalledPIDs []int `cbor:"SignalledPIDs,omitempty"`
	// FailedAgents holds the agents that have reported a failure and may restart their workers.
	FailedAgents []agentID `cbor:"FailedAgents,omitempty"`
	// FailedRanks holds the ranks that printed an uncaught exception before the attempt ended.
	FailedRanks []int `cbor:"FailedRanks,omitempty"`
	// LateError is an exception without a rank that followed the end of the attempt, at LateErrorLine.
	LateError     profile.Failure `cbor:"LateError,omitzero"`
	LateErrorLine int64           `cbor:"LateErrorLine,omitempty"`

	// Record and RecordTime are the entry of torchrun's summary that is being read.
	Record      profile.Failure `cbor:"Record,omitzero"`
	RecordTime  int64           `cbor:"RecordTime,omitempty"`
	IsRootCause bool            `cbor:"IsRootCause,omitempty"`
}

// agentID identifies a torchrun process within one log.
type agentID struct {
	Label uint32 `cbor:"Label"`
	PID   int    `cbor:"PID"`
}

func appendBounded[T comparable](list []T, value T) []T {
	if len(list) >= maxTrackedProcesses || slices.Contains(list, value) {
		return list
	}
	return append(list, value)
}

func (d *decoder) setLauncherPresent() {
	d.state.Attempt.Launcher.IsPresent = true
	d.setFromTraining()
}

// isLauncherMessage reports whether l is a record of a launcher's logger, and not a quotation of one.
func (l *eventLine) isLauncherMessage() bool {
	_, isGlog := parseGlogPID(l.body)
	isNamed := hasPrefix(l.body, "torch.distributed") || hasPrefix(l.body, "ERROR:") || hasPrefix(l.body, "WARNING:") ||
		hasPrefix(l.body, "INFO:") || hasPrefix(l.body, "[")
	return (isGlog || isNamed || len(l.before) == 0) && !l.isQuoted()
}

// parseGlogPID reads "E0109 11:40:26.244000 20823 ". pid is zero if only the level and the date are present.
func parseGlogPID(text []byte) (pid int, ok bool) {
	if len(text) < len("E0109 ") || strings.IndexByte("IWE", text[0]) < 0 || countDigits(text[1:]) != len("0109") {
		return 0, false
	}
	_, text, _ = bytes.Cut(text[len("E0109 "):], []byte(" "))
	number, _, _ := cutInteger(text)
	return int(number), true
}

// findIntegerAfter returns the signed integer that follows label in text.
func findIntegerAfter(text []byte, label string) (int, bool) {
	_, rest, _ := bytes.Cut(text, []byte(label))
	rest, isNegative := bytes.CutPrefix(skipSpaces(rest), []byte("-"))
	number, _, ok := cutInteger(rest[:countDigits(rest)])
	if isNegative {
		number = -number
	}
	return int(number), ok
}

// newExit returns an abnormal exit, given Python's return code: a negative one is a signal.
func newExit(returnCode int) profile.Failure {
	failure := *profile.NewFailure(profile.CauseException, profile.Exited)
	if returnCode < 0 {
		failure.Cause, failure.Signal = profile.CauseSignal, -returnCode
	} else {
		failure.ExitCode = returnCode
	}
	return failure
}

func (d *decoder) addExit(failure profile.Failure, reason string, timestamp int64) {
	d.setFromTraining()
	if a := &d.state.Attempt; !a.HasEnded {
		a.IsTerminated = failure.Signal == sigterm
	}
	d.addFailure(failure, d.lineNumber, timestamp)
	d.addEnd(profile.EndFailed, reason, timestamp)
}

// readLauncherStart reads a line that torchrun prints when it starts or restarts its workers.
func (d *decoder) readLauncherStart(l *eventLine) {
	if !l.isLauncherMessage() {
		return
	}
	if d.state.Attempt.HasEnded && bytes.Contains(l.body, []byte("OMP_NUM_THREADS")) {
		d.startAttempt()
	}
	d.setLauncherPresent()
}

// recordRankError detects a restart without steps: a process prints one uncaught exception, and then exits.
func (d *decoder) recordRankError(rank int) {
	if a := &d.state.Attempt; a.End == profile.EndFailed && slices.Contains(a.Launcher.FailedRanks, rank) {
		d.startAttempt()
	}
	if a := &d.state.Attempt; a.HasEnded {
		a.HasExitingRank = true
	} else {
		a.Launcher.FailedRanks = appendBounded(a.Launcher.FailedRanks, rank)
	}
}

// recordUnrankedError keeps an exception that may turn out to belong to the next attempt.
func (d *decoder) recordUnrankedError(failure *profile.Failure) {
	a := &d.state.Attempt
	isBetter := a.Launcher.LateErrorLine == 0 || a.Launcher.LateError.Secondary ||
		a.Launcher.LateErrorLine == a.Tracebacks.LastLine
	if a.HasEnded && failure.Rank == profile.Unknown && failure.Certainty == profile.Uncaught && isBetter {
		a.Launcher.LateError, a.Launcher.LateErrorLine = *failure, a.Tracebacks.LastLine
	}
}

func (d *decoder) readClosingSignal(l *eventLine) {
	if pid, ok := findIntegerAfter(l.before, "Sending process "); ok && l.isLauncherMessage() {
		s := &d.state.Attempt.Launcher
		s.SignalledPIDs = appendBounded(s.SignalledPIDs, pid)
	}
}

// readWorkerFailure reads torchrun's "failed (exitcode: 1) local_rank: 2 (pid: 4714)".
func (d *decoder) readWorkerFailure(l *eventLine) {
	returnCode, hasCode := findIntegerAfter(l.after, "")
	localRank, hasRank := findRankAfter(l.after, "local_rank:")
	if !hasCode || !hasRank || !l.isLauncherMessage() {
		return
	}
	agent := agentID{Label: l.label}
	agent.PID, _ = parseGlogPID(l.body)
	// An agent reports one failure per attempt.
	if previous := d.state.Attempt.Launcher; agent.PID != 0 && slices.Contains(previous.FailedAgents, agent) {
		d.startAttempt()
		d.state.Attempt.Launcher.SignalledPIDs = previous.SignalledPIDs
		if previous.LateErrorLine != 0 {
			d.addFailure(previous.LateError, previous.LateErrorLine, 0)
		}
	}
	d.setLauncherPresent()
	s := &d.state.Attempt.Launcher
	s.FailedAgents = appendBounded(s.FailedAgents, agent)
	d.state.Attempt.Tracebacks.ContinuationLines = 0
	failure := newExit(returnCode)
	failure.LocalRank, failure.Host = localRank, parseHost(l.host)
	failure.PID, _ = findIntegerAfter(l.after, "(pid:")
	d.addExit(failure, "a worker of torchrun failed", d.findLauncherTime(l))
}

// findLauncherTime returns the time of a launcher's line. glog omits the year, which the log's last timestamp supplies.
func (d *decoder) findLauncherTime(l *eventLine) int64 {
	reference := max(d.state.Time, d.state.Attempt.StartTime)
	if _, isGlog := parseGlogPID(l.body); isGlog && reference != 0 {
		return parseGlogTime(l.body[1:], reference, d.zone)
	}
	return d.findTimestamp(l.line)
}

func (d *decoder) readSummaryRootCause(l *eventLine) {
	if len(l.before) == 0 {
		d.state.Attempt.Launcher.IsRootCause = true
	}
}

func (d *decoder) readSummaryTime(l *eventLine) {
	d.state.Attempt.Launcher.RecordTime = d.findTimestamp(l.after)
	d.state.Attempt.Tracebacks.ContinuationLines = 0
}

func (d *decoder) readSummaryHost(l *eventLine) {
	if len(l.before) == 0 {
		record := &d.state.Attempt.Launcher.Record
		*record = *profile.NewFailure("", profile.Logged)
		record.Host = parseHost(l.after)
	}
}

func (d *decoder) readSummaryRank(l *eventLine) {
	rank, rest, hasRank := cutRank(l.after)
	localRank, hasLocalRank := findRankAfter(rest, "(local_rank:")
	if hasRank && hasLocalRank && len(l.before) == 0 {
		record := &d.state.Attempt.Launcher.Record
		// Certainty Exited marks a record that waits for its exit code.
		record.Rank, record.LocalRank, record.Certainty = rank, localRank, profile.Exited
	}
}

func (d *decoder) readSummaryExitCode(l *eventLine) {
	s := &d.state.Attempt.Launcher
	returnCode, ok := findIntegerAfter(l.after, "")
	if !ok || len(l.before) > 0 || s.Record.Certainty != profile.Exited {
		return
	}
	failure := newExit(returnCode)
	failure.Rank, failure.LocalRank, failure.Host = s.Record.Rank, s.Record.LocalRank, s.Record.Host
	failure.PID, _ = findIntegerAfter(l.after, "(pid:")
	failure.RootCause = s.IsRootCause
	failure.Secondary = !s.IsRootCause && (failure.Signal == sigterm || slices.Contains(s.SignalledPIDs, failure.PID))
	s.Record.Certainty, s.Record.PID, s.IsRootCause, s.FailedAgents = profile.Uncaught, failure.PID, false, nil
	d.setLauncherPresent()
	d.addExit(failure, "a worker of torchrun failed", s.RecordTime)
}

// newSummaryException returns the exception of the summary entry that was read last.
func (d *decoder) newSummaryException() profile.Failure {
	failure := d.state.Attempt.Launcher.Record
	if failure.Certainty != profile.Uncaught {
		failure = *profile.NewFailure("", profile.Logged)
	}
	failure.Cause = profile.CauseException
	return failure
}

// readLauncherException handles the exceptions that report a cancellation or another
// process's failure. It reports whether failure needs no further handling.
func (d *decoder) readLauncherException(l *eventLine, failure *profile.Failure, timestamp int64) bool {
	class := failure.Exception[strings.LastIndexByte(failure.Exception, '.')+1:]
	switch class {
	case "KeyboardInterrupt", "SignalException", "SIGTERMException":
		// A launcher also interrupts the other workers after a failure, which addEnd accounts for.
		if failure.Certainty != profile.Logged || class == "SignalException" {
			d.addEnd(profile.EndCancelled, "stopped by a signal", timestamp)
		}
	case "ChildFailedError":
		d.setLauncherPresent()
		d.state.Attempt.Launcher.FailedAgents = nil
		d.addEnd(profile.EndFailed, "a worker of torchrun failed", timestamp)
	case "ProcessRaisedException":
	case "ProcessExitedException":
		returnCode, hasCode := findIntegerAfter(l.body, "with exit code ")
		exit := newExit(returnCode)
		if !hasCode {
			exit = newExit(-parseSignalConstant(l.body))
		}
		exit.LocalRank, _ = findRankAfter(l.body, ": process ")
		d.addExit(exit, "a worker process failed", timestamp)
	case "CalledProcessError":
		if failure.Rank != profile.Unknown || failure.Certainty == profile.Logged {
			return false
		}
		// accelerate, LLaMA-Factory and torch.distributed.launch report their child's exit status so.
		returnCode, hasCode := findIntegerAfter(l.body, "exit status ")
		if !hasCode {
			returnCode = -parseSignalConstant(l.body)
		}
		exit := newExit(returnCode)
		exit.Certainty, exit.Secondary = profile.Uncaught, d.state.Attempt.HasEnded
		d.addFailure(exit, d.lineNumber, timestamp)
	default:
		return bytes.Contains(l.body, []byte("Distributed job exited with exception"))
	}
	return true
}

// parseSignalConstant returns the signal that text names, as in "SIGKILL", or zero.
func parseSignalConstant(text []byte) int {
	for name, number := range map[string]int{
		"SIGILL": sigill, "SIGABRT": sigabrt, "SIGBUS": sigbus, "SIGFPE": sigfpe,
		"SIGKILL": sigkill, "SIGSEGV": sigsegv, "SIGTERM": sigterm,
	} {
		if index := bytes.LastIndex(text, []byte("SIG")); index >= 0 && hasPrefix(text[index:], name) {
			return number
		}
	}
	return 0
}

// readLauncherSignal reads a launcher's or trainer's message that it received a termination signal.
func (d *decoder) readLauncherSignal(l *eventLine) {
	if l.isLauncherMessage() && !l.isRayWorker {
		d.addEnd(profile.EndCancelled, "stopped by a signal", d.findLauncherTime(l))
	}
}

// readDeepSpeedExit reads the DeepSpeed launcher's "[ERROR] [launch.py:325:sigkill_handler] [COMMAND] exits with return code = -9".
func (d *decoder) readDeepSpeedExit(l *eventLine) {
	if returnCode, ok := findIntegerAfter(l.after, ""); ok && hasPrefix(l.body, "[ERROR]") {
		d.setLauncherPresent()
		failure := newExit(returnCode)
		failure.Host = parseHost(l.host)
		d.addExit(failure, "a worker of the DeepSpeed launcher failed", d.findTimestamp(l.line))
	}
}

// readMsrunExit reads msrun's "Worker process 812 exit with exception. Error code: -9."
func (d *decoder) readMsrunExit(l *eventLine) {
	pid, ok := findIntegerAfter(l.before, " process ")
	if !ok || l.isQuoted() {
		return
	}
	returnCode, _ := findIntegerAfter(l.after, "Error code:")
	failure := newExit(returnCode)
	failure.PID, failure.Secondary = pid, bytes.Contains(l.before, []byte("Scheduler process"))
	d.setLauncherPresent()
	d.addExit(failure, "a process of msrun failed", d.findTimestamp(l.line))
}
