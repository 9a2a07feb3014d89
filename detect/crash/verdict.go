package crash

import (
	"cmp"
	"slices"
	"time"

	"monitord/internal/model"
	"monitord/internal/profile"
)

const (
	// Two nodes' timestamps order their failures only if they differ by more than
	// clocks drift and by less than the smallest difference between time zones.
	minTimeDifference = int64(2 * time.Second)
	maxTimeDifference = int64(10 * time.Minute)
	// maxFirstFailures is the number of simultaneous failures above which no rank is at fault in particular.
	maxFirstFailures = 8
)

// priority orders the failed processes of an attempt by the likelihood that they failed first.
type priority uint8

const (
	// secondaryPriority is that of a consequence of another process's failure.
	secondaryPriority priority = iota
	// exitCodePriority and signalPriority are those of an exit with no error message.
	exitCodePriority
	signalPriority
	// networkPriority is low because the peers of a dead process report transport errors too.
	networkPriority
	exceptionPriority
	// fatalSignalPriority exceeds that of an unrecognised exception, which may be a consequence.
	fatalSignalPriority
	knownCausePriority
	hardwarePriority
)

// verdict is the evaluation of an attempt. The fields after outcome are set if it failed.
type verdict struct {
	outcome  model.Outcome
	priority priority
	// failure combines the error and the exit status of the first process, which path and line locate.
	failure profile.Failure
	path    string
	line    int64
	// time is in epoch nanoseconds.
	time int64
	// ranks and hosts are those of the first failures.
	ranks []int
	hosts []string
}

// isCrash reports whether the attempt failed other than by a timeout, which is a hang.
func (v *verdict) isCrash() bool {
	return v.outcome == model.OutcomeFailed && v.failure.Cause != profile.CauseTimeout
}

func (d *Detector) evaluate(a *attempt) *verdict {
	if a.verdict == nil {
		a.verdict = d.computeVerdict(a)
	}
	return a.verdict
}

func (d *Detector) computeVerdict(a *attempt) *verdict {
	isCancelled := a.hasEnd(profile.EndCancelled, profile.EndPreempted, profile.EndTimeLimit)
	hasExited := a.hasExited()
	if hasExited || a.IsConfirmed {
		v := d.findFirstFailure(a, false)
		if v.priority == secondaryPriority {
			if extended := d.findFirstFailure(a, true); extended.priority > signalPriority {
				v = extended
			}
		}
		isTerminated := v.failure.Cause == profile.CauseSignal && v.failure.Exception == "" &&
			slices.Contains([]int{sighup, sigint, sigterm}, v.failure.Signal)
		isConsequence := v.priority == secondaryPriority && v.failure.Cause != profile.CauseTimeout
		switch {
		case isCancelled && (!hasExited || isTerminated || isConsequence):
		case isTerminated && !a.hasEnd(profile.EndFailed):
			// A scheduler or a user stops a job with these signals. Only a launcher that outlives its worker shows otherwise.
			return &verdict{outcome: model.OutcomeCancelled}
		case !hasExited && a.hasEnd(profile.EndFinished) && v.failure.Rank < 0 && !a.isFinishedBefore(v.path):
		default:
			return v
		}
	}
	switch {
	case isCancelled:
		return &verdict{outcome: model.OutcomeCancelled}
	case a.hasEnd(profile.EndFinished) && !a.awaitsConfirmation():
		return &verdict{outcome: model.OutcomeFinished}
	default:
		return &verdict{outcome: model.OutcomeUnknown}
	}
}

// isFinishedBefore reports whether the stream at path has the attempt's clean end. A failure that still counts then follows it.
func (a *attempt) isFinishedBefore(path string) bool {
	return slices.ContainsFunc(a.Reports, func(r report) bool {
		return r.Path == path && slices.ContainsFunc(a.Ends, func(e end) bool { return e.Cause == profile.EndFinished && e.Unit == r.Unit })
	})
}

// findFirstFailure returns the verdict of a failed attempt.
func (d *Detector) findFirstFailure(a *attempt, includeUntrusted bool) *verdict {
	reports := slices.DeleteFunc(slices.Clone(a.Reports), func(r report) bool { return !r.IsTrusted && !includeUntrusted })
	// The verdict must not depend on the order in which files are read.
	slices.SortStableFunc(reports, func(x, y report) int { return cmp.Compare(x.Unit, y.Unit) })
	d.resolveRanks(reports)
	processes := groupByProcess(reports)
	v := &verdict{outcome: model.OutcomeFailed, failure: *profile.NewFailure(profile.CauseException, profile.Exited)}
	v.path, v.line, v.time = a.EndPath, a.EndLine, a.EndTime
	if len(processes) == 0 {
		return v
	}
	ranker := newRanker(processes, a.HasDroppedReports)
	var candidates []*process
	for _, p := range processes {
		switch priority := ranker.computePriority(p); {
		case priority > v.priority:
			v.priority, candidates = priority, []*process{p}
		case priority == v.priority:
			candidates = append(candidates, p)
		}
	}
	if v.priority == secondaryPriority {
		v.setFailure(slices.MaxFunc(candidates, func(x, y *process) int { return scoreConsequence(x) - scoreConsequence(y) }))
		return v
	}
	first := selectEarliest(candidates)
	v.setFailure(first[0])
	// Each node's launcher reports an exit code, and without an error message they are indistinguishable.
	if len(first) <= maxFirstFailures && (len(first) == 1 || v.priority > signalPriority) {
		for _, p := range first {
			v.addProcess(p, d.RankOffsets[p.node] != profile.Unknown)
		}
	}
	return v
}

// scoreConsequence selects the secondary failure that describes an attempt with no primary one.
func scoreConsequence(p *process) int {
	switch {
	case p.err != nil && p.err.Cause == profile.CauseTimeout:
		return 3
	case p.err != nil:
		return 2
	case !p.exit.Secondary:
		return 1
	default:
		return 0
	}
}

func (v *verdict) setFailure(p *process) {
	main := cmp.Or(p.err, p.exit)
	v.failure, v.path, v.line = main.Failure, main.Path, main.Line
	v.failure.Rank, v.failure.LocalRank = p.rank, p.localRank
	if p.exit != nil && !p.exit.Secondary {
		v.failure.ExitCode, v.failure.Signal = p.exit.ExitCode, p.exit.Signal
	}
	v.time = cmp.Or(p.getTime(), main.Arrival)
}

// addProcess names p. isSingleHost is set if its stream is written on one host.
func (v *verdict) addProcess(p *process, isSingleHost bool) {
	if p.rank >= 0 {
		v.ranks = append(v.ranks, p.rank)
		slices.Sort(v.ranks)
	}
	host := p.host
	if main := cmp.Or(p.err, p.exit); host == "" && isSingleHost && p.isIdentified() {
		host = main.SourceHost
	}
	if host != "" && !slices.Contains(v.hosts, host) {
		v.hosts = append(v.hosts, host)
		slices.Sort(v.hosts)
	}
}

// getTime returns the earliest stated time of p's failure, or zero.
func (p *process) getTime() int64 {
	if p.err != nil && p.err.Time != 0 {
		return p.err.Time
	}
	if p.exit != nil {
		return p.exit.Time
	}
	return 0
}

// selectEarliest returns the first candidate of each node, without those that another precedes by its timestamp.
func selectEarliest(candidates []*process) []*process {
	if slices.ContainsFunc(candidates, (*process).isIdentified) {
		candidates = slices.DeleteFunc(candidates, func(p *process) bool { return !p.isIdentified() })
	}
	isRootCause := func(p *process) bool { return p.exit != nil && p.exit.RootCause }
	var first []*process
	for _, p := range candidates {
		index := slices.IndexFunc(first, func(other *process) bool {
			return other.node == p.node && (other.host == p.host || other.host == "" || p.host == "")
		})
		switch {
		case index < 0:
			first = append(first, p)
		case isRootCause(first[index]):
		case isRootCause(p) || p.getTime() != 0 && p.getTime() < first[index].getTime():
			first[index] = p
		}
	}
	return slices.DeleteFunc(slices.Clone(first), func(p *process) bool {
		return slices.ContainsFunc(first, func(other *process) bool {
			lead := p.getTime() - other.getTime()
			return lead >= minTimeDifference && lead <= maxTimeDifference
		})
	})
}

// ranker holds the facts about an attempt that the priority of one process depends on.
type ranker struct {
	hasTimeout, hasSecondaryError, hasDroppedReports bool
	// anonymousSecondary holds the nodes with a secondary error that names no rank.
	anonymousSecondary map[string]bool
	// explainedRootCause holds the nodes whose launcher's root cause has a primary error.
	explainedRootCause map[string]bool
}

func newRanker(processes []*process, hasDroppedReports bool) *ranker {
	r := &ranker{
		hasDroppedReports:  hasDroppedReports,
		anonymousSecondary: make(map[string]bool), explainedRootCause: make(map[string]bool),
	}
	for _, p := range processes {
		switch {
		case p.err == nil:
		case p.err.Secondary:
			r.hasSecondaryError = true
			r.hasTimeout = r.hasTimeout || p.err.Cause == profile.CauseTimeout
			r.anonymousSecondary[p.node] = r.anonymousSecondary[p.node] || p.rank < 0 && p.exit == nil
		case p.exit != nil && p.exit.RootCause:
			r.explainedRootCause[p.node] = true
		}
	}
	return r
}

func (r *ranker) computePriority(p *process) priority {
	switch {
	case p.err == nil:
		return r.computeExitPriority(p)
	case p.err.Secondary:
		return secondaryPriority
	case p.err.Cause == profile.CauseHardware:
		return hardwarePriority
	case p.err.Cause == profile.CauseNetwork:
		return networkPriority
	case p.err.Certainty == profile.Logged && (p.exit == nil || p.exit.Secondary):
		return signalPriority // The process may have handled the error.
	case p.err.Signature != "":
		return knownCausePriority
	default:
		return exceptionPriority
	}
}

// computeExitPriority ranks a process that exited with no error message of its own.
func (r *ranker) computeExitPriority(p *process) priority {
	// Python exits with 1 after an exception, and NCCL's watchdog aborts. The message may be in a log that is not read.
	isByException, isAbort := p.exit.ExitCode == 1 || p.exit.ExitCode+p.exit.Signal == 0, p.exit.Signal == sigabrt
	switch {
	case p.exit.Secondary:
		return secondaryPriority
	case (isByException || isAbort) && (r.hasTimeout || r.anonymousSecondary[p.node]):
		return secondaryPriority
	case isByException && r.hasSecondaryError && (p.rank < 0 || r.hasDroppedReports):
		return secondaryPriority
	case p.exit.Signal == 0:
		return exitCodePriority
	case isAbort || p.exit.Signal == sigterm || r.explainedRootCause[p.node] || !p.isIdentified():
		return signalPriority
	default:
		return fatalSignalPriority
	}
}
