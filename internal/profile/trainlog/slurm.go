package trainlog

import (
	"bytes"

	"monitord/internal/profile"
)

// isSlurmMessage reports whether l is a message of slurmstepd or srun, and not a quotation of one.
func (l *eventLine) isSlurmMessage() bool {
	// Slurm writes while the job does, so its message may follow an unterminated line.
	isNamed := bytes.Contains(l.body, []byte("slurmstepd")) || bytes.Contains(l.body, []byte("srun: "))
	return (isNamed || hasPrefix(l.body, "error: ") || hasPrefix(l.body, "*** ")) && !l.isQuoted()
}

// readSlurmCancellation reads "*** JOB 101 ON n1 CANCELLED AT 2026-03-01T10:00:00 DUE TO TIME LIMIT ***".
func (d *decoder) readSlurmCancellation(l *eventLine) {
	if !l.isSlurmMessage() || !bytes.Contains(l.before, []byte("*** ")) {
		return
	}
	timestamp := d.findTimestamp(l.after)
	_, cause, _ := bytes.Cut(l.after, []byte("DUE TO "))
	switch {
	case hasPrefix(cause, "NODE FAILURE"):
		// The host in this message runs the batch script. It need not be the failed one.
		d.addFailure(newNodeFailure(""), d.lineNumber, timestamp)
		d.addEnd(profile.EndFailed, "stopped by Slurm after a node failed", timestamp)
	case hasPrefix(cause, "TIME LIMIT"):
		d.addEnd(profile.EndTimeLimit, "stopped by Slurm at its time limit", timestamp)
	case hasPrefix(cause, "PREEMPTION"):
		d.addEnd(profile.EndPreempted, "pre-empted by Slurm", timestamp)
	case hasPrefix(cause, "JOB REQUEUE"):
		d.addEnd(profile.EndPreempted, "requeued by Slurm", timestamp)
	case bytes.Contains(l.after, []byte("TASK FAILURE")):
		d.addEnd(profile.EndFailed, "stopped by Slurm after a task failed", timestamp)
	default:
		d.addEnd(profile.EndCancelled, "cancelled by Slurm", timestamp)
	}
}

func newNodeFailure(host string) profile.Failure {
	failure := *profile.NewFailure(profile.CauseHardware, profile.Exited)
	failure.Host, failure.Signature = host, "node failure"
	return failure
}

func newOOMKill(certainty profile.Certainty, host string) profile.Failure {
	failure := *profile.NewFailure(profile.CauseOutOfMemory, certainty)
	failure.Host, failure.Signature, failure.Signal = host, "host OOM killer", sigkill
	return failure
}

// readSlurmOOMKill reads "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0". A job can outlive the killed process.
func (d *decoder) readSlurmOOMKill(l *eventLine) {
	if l.isSlurmMessage() {
		_, host, _ := bytes.Cut(l.before, []byte("slurmstepd-"))
		d.addFailure(newOOMKill(profile.Uncaught, parseHost(host)), d.lineNumber, d.findTimestamp(l.line))
	}
}

// readSrunError reads "srun: error: n3: task 5: Killed" and "srun: error: Node failure on n3".
// A task is often a whole node's launcher, so its number is not taken for a rank.
func (d *decoder) readSrunError(l *eventLine) {
	if l.isQuoted() {
		return
	}
	var failure profile.Failure
	_, tasks, hasTasks := bytes.Cut(l.after, []byte(": task"))
	_, status, _ := bytes.Cut(tasks, []byte(": "))
	returnCode, hasCode := findIntegerAfter(status, "Exited with exit code ")
	switch host, isNodeFailure := bytes.CutPrefix(l.after, []byte("Node failure on ")); {
	case isNodeFailure:
		if bytes.ContainsAny(host, "[,") {
			host = nil // A host list.
		}
		failure = newNodeFailure(parseHost(host))
	case !hasTasks:
		return
	case hasPrefix(status, "Out Of Memory"):
		failure = newOOMKill(profile.Exited, parseHost(l.after))
	case hasCode || parseSignalName(status) != 0:
		if !hasCode {
			returnCode = -parseSignalName(status)
		}
		failure = newExit(returnCode)
		failure.Host = parseHost(l.after)
		a := &d.state.Attempt
		// srun terminates the other tasks after the first failure, and a launcher reports its worker's first.
		failure.Secondary = failure.Signal == sigterm || a.HasEnded && (a.Launcher.IsPresent || a.Launcher.IsTerminating)
	default:
		return
	}
	d.addFailure(failure, d.lineNumber, 0)
	if failure.Signal == sigterm {
		d.addEnd(profile.EndUnknown, "terminated by Slurm", 0)
	} else {
		d.addEnd(profile.EndFailed, "a Slurm task failed", 0)
	}
}

// readSrunTermination reads the messages that srun prints after a cancellation and after a failure alike.
func (d *decoder) readSrunTermination(l *eventLine) {
	if !l.isQuoted() {
		d.state.Attempt.Launcher.IsTerminating = true
		d.addEnd(profile.EndUnknown, "terminated by Slurm", 0)
	}
}
