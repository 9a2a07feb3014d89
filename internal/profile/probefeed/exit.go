package probefeed

import (
	"slices"
	"strings"
	"syscall"

	"monitord/internal/profile"
	"monitord/internal/profile/signature"
)

// describeExit completes event from an exit record. It reports false if the record does not state how the
// process ended.
func describeExit(record *Record, origin *profile.Origin, event *profile.LogEvent) bool {
	event.Time = record.Time
	failure := profile.NewFailure(profile.CauseException, profile.Exited)
	failure.Rank, failure.Host, failure.PID = origin.Rank, origin.Host, origin.PID
	switch {
	case record.Exception != nil && record.Exception.Type == "KeyboardInterrupt":
		event.Kind, event.End, event.Reason = profile.JobEnded, profile.EndCancelled, "the job was interrupted"
		return true
	case record.Exception != nil:
		classifyException(record.Exception, failure)
	case record.Signal != 0:
		failure.Cause, failure.Signal, failure.Secondary = profile.CauseSignal, record.Signal, isTermination(record.Signal)
	case record.Code != nil && isTermination(*record.Code-128): // a handler's conventional exit code
		failure.Cause, failure.Signal, failure.Secondary = profile.CauseSignal, *record.Code-128, true
	case record.Code != nil && *record.Code != 0:
		failure.ExitCode = *record.Code
	case record.Code != nil || record.Orderly:
		event.Kind, event.End, event.Reason = profile.JobEnded, profile.EndFinished, "the job finished"
		return true
	default:
		return false
	}
	event.Kind, event.Reason, event.Failure = profile.ProcessFailed, "a process failed", failure
	if isTermination(failure.Signal) {
		event.Reason = "a process was terminated"
	}
	return true
}

func classifyException(exception *Exception, failure *profile.Failure) {
	failure.Exception, failure.ExitCode = truncateName(exception.Type), 1
	signature.Builtin.Match([]byte(strings.Join(exception.Phrases, "\n"))).Apply(failure)
	// A data loader's connection can be reset too, but then with one of Python's own exception types.
	isFromTorch := exception.InCollective || exception.Type == "RuntimeError" || strings.HasPrefix(exception.Type, "torch.")
	failure.Secondary = failure.Secondary && isFromTorch
}

// isTermination reports whether signal is one with which a user, a launcher or a scheduler ends a job.
func isTermination(signal int) bool {
	return slices.Contains([]syscall.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP}, syscall.Signal(signal))
}
