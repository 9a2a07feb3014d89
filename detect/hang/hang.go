// Package hang reports a job that has stopped with positive evidence of a hang: from the ranks'
// progress or stall reports, Flight Recorder dumps, a collective's timeout or a lost node.
// Inactivity alone is no evidence.
package hang

import (
	"cmp"
	"fmt"
	"maps"
	"time"

	"monitord/detect"
	"monitord/internal/alert"
	"monitord/internal/join"
	"monitord/internal/profile"
)

const (
	// Key is the key of a job's hang alert.
	Key = string(alert.Hang)
	// Owner is the pseudo-feed that owns it. Every Context passed to a Detector must have it as its Feed.
	Owner = profile.Feed("silence")
	// SettleTime is how long dumps, or the ranks' positions, must be unchanged before they are evaluated.
	SettleTime = 2 * time.Second

	// Where a checkpoint or an evaluation would look the same, the timeout is
	// pauseFactor times as long, but at most maxPause longer.
	pauseFactor = 10
	maxPause    = 7 * time.Minute

	idleTimeKey = "silent_s"
)

// Detector holds the evidence that distinguishes a hang from an end. The caller measures
// inactivity, and calls Clear when the job has continued past the evidence.
type Detector struct {
	Positions map[int]*position `cbor:"Positions"`
	// HasTimedOut is set when a log has reported a collective's timeout.
	HasTimedOut bool                  `cbor:"TimedOut"`
	Dumps       map[int]*profile.Dump `cbor:"Dumps"`
	// HasNewDumps is set until AnalyzeDumps has run. DumpAge is the time since the last dump arrived.
	HasNewDumps bool          `cbor:"DumpsDue"`
	DumpAge     time.Duration `cbor:"DumpAge"`
	RootCause   *rootCause    `cbor:"Verdict"`
	// Stalls holds the latest report of each rank whose probe has reported a stall since its last step.
	Stalls map[int]*stallReport `cbor:"Stalls,omitempty"`
}

// Inactivity describes a job's lack of progress.
type Inactivity struct {
	// IdleTime is the wall time without progress, and Timeout the job's inactivity timeout.
	IdleTime, Timeout time.Duration
	// Clock is the wall time since an arbitrary origin, as passed to AddStall.
	Clock time.Duration
	// IsOverdue is set when IdleTime has reached Timeout in a job that writes continuously.
	IsOverdue bool
	// IsScheduled is set while the scheduler reports that the job runs.
	IsScheduled bool
	// IsCheckpointing is set when a log has reported the start of a checkpoint and not its end.
	IsCheckpointing bool
	// IsUnobserved reports whether a rank's last output may not show where the rank stopped,
	// because its stream is excluded or its node is unreachable.
	IsUnobserved func(rank int) bool
	// LostRanks holds, in ascending order, the ranks whose node became unreachable when the job
	// stopped, while other nodes of the job are reachable.
	LostRanks []join.Member
	// LookUpMember returns a rank's host and device, as far as they are known.
	LookUpMember func(rank int) join.Member

	progress *progressSnapshot
	stalls   *stallSnapshot
}

// exceedsPause reports whether the inactivity is too long for a checkpoint or an evaluation.
func (in *Inactivity) exceedsPause() bool {
	return in.IdleTime >= min(pauseFactor*in.Timeout, in.Timeout+maxPause)
}

// finding is the conclusion from one kind of evidence.
type finding struct {
	// faulty is in ascending order of rank, and empty if the evidence identifies no rank.
	faulty       []join.Member
	waitingCount int
	cause        string
	// bound defaults to alert.UnknownBound, severity to alert.Critical, and next to generic advice.
	bound    alert.Bound
	severity alert.Severity
	next     string
	// step is the step in which the faulty ranks stopped, or zero if that is unknown.
	step      int64
	evidence  alert.Evidence
	sentences []string
}

// finders holds the kinds of evidence, the most specific first. Each returns nil if it is absent.
var finders = []func(*Detector, *Inactivity) *finding{
	(*Detector).findRootInDumps,
	(*Detector).findRootInStalls,
	(*Detector).findLostNode,
	(*Detector).findIdleRanks,
	(*Detector).findBlockedDumps,
	(*Detector).findBlockedStalls,
	(*Detector).findStuckKernel,
	(*Detector).findTimeout,
	(*Detector).findScheduledWithoutProgress,
}

// Clear discards the evidence from dumps and logs, and resolves the alert.
func (d *Detector) Clear(c *detect.Context, reason string) {
	d.HasTimedOut, d.RootCause = false, nil
	c.Resolve(Key, reason)
}

// HasReportedEvidence reports whether the job has itself reported a hang, by a timeout or by dumps.
func (d *Detector) HasReportedEvidence() bool { return d.HasTimedOut || d.RootCause != nil }

// Evaluate raises or updates the hang alert if there is evidence for one.
func (d *Detector) Evaluate(c *detect.Context, in *Inactivity) {
	// Until the positions have settled, they show only how far the files have been read.
	in.progress = &progressSnapshot{}
	if in.IsOverdue || in.IdleTime >= SettleTime {
		in.progress = d.takeSnapshot(in.IsUnobserved)
	}
	in.stalls = d.takeStallSnapshot(in.Clock)
	in.IsCheckpointing = in.IsCheckpointing || in.stalls.isPause()
	var result *finding
	for _, find := range finders {
		if result = find(d, in); result != nil {
			break
		}
	}
	current := c.Firing(Key)
	if result != nil && (current == nil || len(current.Ranks) == 0 || len(result.faulty) > 0) {
		in.stalls.addStacks(result)
		if result.step > 0 {
			c.Now.Step = result.step
		}
		c.Raise(Key, result.toAlert(c.Now.Step, in.IdleTime), c.Now)
	} else if current != nil {
		updated := *current
		updated.Evidence.Numbers = map[string]float64{idleTimeKey: in.IdleTime.Seconds()}
		for key, value := range maps.All(current.Evidence.Numbers) {
			updated.Evidence.Numbers[key] = max(value, updated.Evidence.Numbers[key])
		}
		c.Now.Step = current.LastStep
		c.Raise(Key, updated, c.Now)
	}
}

func (d *Detector) findLostNode(in *Inactivity) *finding {
	s := in.progress
	// Surviving ranks that are not blocked have been terminated, or have finished.
	if !in.IsOverdue || len(in.LostRanks) == 0 || s.hasFinishedRank || 2*s.waitingCount < s.rankCount {
		return nil
	}
	result := &finding{
		faulty: in.LostRanks, waitingCount: s.waitingCount, cause: "node unreachable",
		evidence:  alert.Evidence{Group: s.awaitedGroup, Unseen: detect.ListRanks(in.LostRanks), Waits: s.waits},
		sentences: []string{"The node became unreachable when the job stopped, while the job's other nodes still report."},
		next:      "check the node's power, network and kernel log, and restart the job without it.",
	}
	if s.rankCount == 0 && !in.IsScheduled && !d.HasReportedEvidence() {
		result.severity = alert.Warning
		result.sentences = append(result.sentences, "The input does not show whether the other ranks are blocked.")
	}
	return result
}

func (d *Detector) findIdleRanks(in *Inactivity) *finding {
	s := in.progress
	mayBePause := (s.isBetweenSteps || in.IsCheckpointing) && !d.HasReportedEvidence()
	if len(s.idle) == 0 || mayBePause && !in.exceedsPause() {
		return nil
	}
	result := &finding{
		faulty: s.idle, waitingCount: s.waitingCount, bound: alert.HostBound, cause: "stopped launching", step: s.step,
		evidence:  alert.Evidence{Group: s.awaitedGroup, Waits: s.waits},
		sentences: []string{alert.Pluralize(len(s.idle), "It has", "They have") + " no collective outstanding."},
	}
	if mayBePause && !in.IsScheduled {
		result.severity = alert.Warning
		result.sentences = append(result.sentences,
			"That is between two steps, so the job may be saving a checkpoint, or have been killed while it did.")
	}
	return result
}

// findStuckKernel requires the scheduler's confirmation, because a slow device in a killed job looks the same.
func (d *Detector) findStuckKernel(in *Inactivity) *finding {
	s := in.progress
	if len(s.computing) == 0 || !in.IsScheduled {
		return nil
	}
	return &finding{
		faulty: s.computing, waitingCount: s.waitingCount, bound: alert.DeviceBound, cause: "stuck kernel",
		evidence:  alert.Evidence{Group: s.awaitedGroup, Waits: s.waits},
		sentences: []string{"Its device has not finished a kernel."},
	}
}

func (d *Detector) findTimeout(in *Inactivity) *finding {
	if !d.HasTimedOut {
		return nil
	}
	return in.progress.newJobWideFinding("collective timeout", "Its log reports a collective that timed out.")
}

func (d *Detector) findScheduledWithoutProgress(in *Inactivity) *finding {
	isBlocked := in.progress.allWaiting && !in.IsCheckpointing
	if !in.IsScheduled || !isBlocked && !in.exceedsPause() {
		return nil
	}
	return in.progress.newJobWideFinding("no progress", "The scheduler reports that it still runs.")
}

func (f *finding) toAlert(step int64, idleTime time.Duration) alert.Alert {
	a := alert.Alert{
		Kind: alert.Hang, Severity: cmp.Or(f.severity, alert.Critical), Subject: "job",
		Bound: cmp.Or(f.bound, alert.UnknownBound), Cause: f.cause, LostFraction: 1, Evidence: f.evidence,
	}
	a.Evidence.Numbers = map[string]float64{"waiting_ranks": float64(f.waitingCount), idleTimeKey: idleTime.Seconds()}
	count := len(f.faulty)
	if count == 0 {
		a.AddSentences(fmt.Sprintf("The job hangs%s.", alert.FormatStep("at", step)))
		a.AddSentences(f.sentences...)
		a.Next = cmp.Or(f.next, "dump the ranks' stacks, with py-spy or the Flight Recorder, and then restart the job.")
		return a
	}
	detect.SetFaultyRanks(&a, f.faulty)
	a.AddSentences(fmt.Sprintf("%s %s the job%s.",
		detect.DescribeMembers(f.faulty), alert.Pluralize(count, "hangs", "hang"), alert.FormatStep("at", step)))
	a.AddSentences(f.sentences...)
	if f.waitingCount > 0 {
		a.AddSentences(fmt.Sprintf("%s %s blocked by %s.", alert.FormatCount(f.waitingCount, "other rank"),
			alert.Pluralize(f.waitingCount, "is", "are"), alert.Pluralize(count, "it", "them")))
	}
	a.Next = cmp.Or(f.next, fmt.Sprintf("dump %s with py-spy, check %s and kernel log, and then restart the job.",
		alert.Pluralize(count, "that process's stack", "those processes' stacks"),
		alert.Pluralize(count, "its device", "their devices")))
	return a
}
