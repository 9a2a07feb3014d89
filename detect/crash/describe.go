package crash

import (
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"monitord/internal/alert"
	"monitord/internal/profile"
)

// NextStep returns the remediation for a crash with the given cause.
func NextStep(cause string) string {
	switch profile.FailureCause(cause) {
	case profile.CauseHardware:
		return "replace the node: drain it, and restart the job from its last checkpoint without it."
	case profile.CauseOutOfMemory:
		return "fix the job: lower the micro-batch size or sequence length, recompute activations, or request more memory. " +
			"A plain restart will probably fail again."
	case profile.CauseDeviceError:
		return "restart the job. If it fails at the same step again, fix the job (check indexes and custom kernels); " +
			"if on the same host, replace the node."
	case profile.CauseNetwork:
		return "restart the job. If it recurs, check the port counters and cables of this host and its peer."
	case profile.CauseStorage:
		return "free space on the file system or restore it, verify the last checkpoint, and restart the job."
	case profile.CauseSignal:
		return "check the host's kernel log for the OOM killer or a device error, and restart the job."
	default:
		return "fix the job: read the error in the log. A plain restart will probably fail again."
	}
}

var signalNames = map[int]string{
	sighup: "SIGHUP", sigint: "SIGINT", 4: "SIGILL", sigabrt: "SIGABRT", 7: "SIGBUS", 8: "SIGFPE",
	sigkill: "SIGKILL", 11: "SIGSEGV", sigterm: "SIGTERM",
}

func describeCrash(v *verdict, a *attempt, consecutiveFailures int) alert.Alert {
	f := &v.failure
	cause := f.Cause
	if cause == profile.CauseNaN {
		cause = profile.CauseException
	}
	runTime := a.measureRunTime()
	finding := alert.Alert{
		Kind: alert.Crash, Severity: alert.Warning, Subject: "job", Ranks: v.ranks, Hosts: v.hosts,
		Bound: alert.UnknownBound, Cause: string(cause), Next: NextStep(string(cause)),
		Evidence: alert.Evidence{
			Numbers: map[string]float64{"attempt": float64(a.Index + 1), "consecutive_failures": float64(consecutiveFailures)},
			Failure: &alert.Failure{
				Exception: f.Exception, Signature: f.Signature, ExitCode: f.ExitCode, Signal: f.Signal, Path: v.path, Line: v.line,
			},
		},
	}
	if f.LocalRank >= 0 {
		finding.Evidence.Failure.LocalRank = new(f.LocalRank)
	}
	if runTime > 0 {
		finding.Evidence.Numbers["run_time_s"] = alert.Round(runTime.Seconds())
	}
	if a.Downtime > 0 {
		finding.Evidence.Numbers[downtimeKey] = alert.Round(a.Downtime.Seconds())
	}
	if cause == profile.CauseHardware || runTime >= criticalRunTime || consecutiveFailures >= criticalFailureCount {
		finding.Severity = alert.Critical
	}
	if len(v.ranks) > 0 {
		finding.Subject = alert.FormatRanks(v.ranks[:1])
	} else if len(v.hosts) > 0 {
		finding.Subject = "host " + v.hosts[0]
	}
	finding.AddSentences(describeFirstFailure(v, a))
	if v.priority == secondaryPriority && f.Secondary {
		finding.AddSentences("That is a consequence: the process that failed first is in no log that was read.")
		finding.Next = "check the other nodes' logs and the scheduler for a lost node or a killed process, and restart the job."
	} else if f.Cause == profile.CauseNaN {
		finding.Next = nanNextStep
	}
	if v.line > 0 {
		finding.AddSentences(fmt.Sprintf("See line %d of %s.", v.line, shortenPath(v.path)))
	}
	if consecutiveFailures > 1 {
		finding.AddSentences(fmt.Sprintf("%d attempts in a row have failed without progress.", consecutiveFailures))
	}
	if runTime >= criticalRunTime {
		finding.AddSentences(fmt.Sprintf("The attempt had run for %.1f hours.", float64(runTime)/float64(time.Hour)))
	}
	return finding
}

// shortenPath keeps enough of path to distinguish the files of torchrun's --log-dir.
func shortenPath(path string) string {
	if index := strings.LastIndex(path, "/attempt_"); index >= 0 {
		return path[index+1:]
	}
	return filepath.Base(path)
}

// describeFirstFailure returns a sentence such as "Rank 2 on node-a failed after step 20: ValueError, exit code 1."
func describeFirstFailure(v *verdict, a *attempt) string {
	f := &v.failure
	subject := "The job"
	switch {
	case len(v.ranks) > 0:
		subject = alert.Capitalize(alert.FormatRanks(v.ranks))
	case f.LocalRank >= 0 && f.Rank < 0:
		subject = fmt.Sprint("Local rank ", f.LocalRank)
	case len(v.hosts) > 0:
		subject = "A process"
	}
	if len(v.hosts) > 0 {
		subject += " on " + strings.Join(v.hosts, ", ")
	}
	stepPhrase := "before any step was logged"
	if a.Onset.Step >= 0 {
		stepPhrase = fmt.Sprint("after step ", a.Onset.Step)
	}
	var details []string
	for _, detail := range []string{f.Signature, f.Exception} {
		if detail != "" {
			details = append(details, detail)
		}
	}
	if name, found := signalNames[f.Signal]; found {
		details = append(details, fmt.Sprintf("signal %d (%s)", f.Signal, name))
	} else if f.Signal != 0 {
		details = append(details, fmt.Sprint("signal ", f.Signal))
	} else if f.ExitCode != 0 {
		details = append(details, fmt.Sprint("exit code ", f.ExitCode))
	}
	if len(details) == 0 {
		return fmt.Sprintf("%s failed %s.", subject, stepPhrase)
	}
	return fmt.Sprintf("%s failed %s: %s.", subject, stepPhrase, strings.Join(details, ", "))
}

const nanNextStep = "check that step's data and the gradient norm before it, and restart from an earlier checkpoint. " +
	"If only one host produces a NaN, test its devices."

// describeNaNAbort returns the loss alert of a trainer that raises an exception instead of logging a NaN.
func describeNaNAbort(step int64, crash alert.Alert) alert.Alert {
	finding := alert.Alert{
		Kind: alert.Loss, Severity: alert.Warning, Subject: "loss value", Bound: alert.UnknownBound,
		Cause: string(profile.CauseNaN), Next: nanNextStep, Evidence: alert.Evidence{Failure: crash.Evidence.Failure},
	}
	finding.AddSentences(fmt.Sprintf("The trainer stopped at step %d because the loss or a gradient is not finite.", step))
	return finding
}
