package crash

import (
	"cmp"
	"slices"

	"monitord/internal/profile"
)

// Signal numbers on Linux.
const (
	sighup  = 1
	sigint  = 2
	sigabrt = 6
	sigkill = 9
	sigterm = 15
)

// maxNodes bounds Detector.RankOffsets.
const maxNodes = 1 << 14

// process holds the best error and the exit status that the reports give for one process. Either may be nil.
type process struct {
	node            string
	rank, localRank int
	pid             int
	host            string
	err, exit       *report
}

func (p *process) isIdentified() bool { return p.rank >= 0 || p.localRank >= 0 }

// recordRankOffset records the mapping from a node's local ranks to global ranks.
func (d *Detector) recordRankOffset(r *report) {
	if r.LocalRank < 0 || r.Rank < r.LocalRank || r.RankInGroup {
		return
	}
	offset := r.Rank - r.LocalRank
	known, found := d.RankOffsets[r.Node]
	if found && (known == offset || known == profile.Unknown) || !found && len(d.RankOffsets) >= maxNodes {
		return
	}
	if found {
		offset = profile.Unknown // Several launchers share the log.
	}
	if d.RankOffsets == nil {
		d.RankOffsets = make(map[string]int)
	}
	d.RankOffsets[r.Node] = offset
	// Only the last attempt has torchrun's summary, which also identifies the ranks of earlier ones.
	for _, a := range d.Attempts {
		if len(a.Reports) > 0 {
			a.invalidate()
		}
	}
}

// resolveRanks fills in the global ranks that other reports imply.
func (d *Detector) resolveRanks(reports []report) {
	mergeLauncherLog(reports)
	for index := range reports {
		r := &reports[index]
		sameNode := func(matches func(other *report) bool) int {
			return slices.IndexFunc(reports, func(other report) bool { return other.Node == r.Node && matches(&other) })
		}
		isRankedExit := func(other *report) bool { return other.Certainty == profile.Exited && other.Rank >= 0 }
		if r.RankInGroup && sameNode(isRankedExit) >= 0 &&
			sameNode(func(other *report) bool { return isRankedExit(other) && other.Rank == r.Rank && !other.Secondary }) < 0 {
			r.Rank = profile.Unknown
		}
		if r.Rank >= 0 || r.LocalRank < 0 {
			continue
		}
		samePID := sameNode(func(other *report) bool {
			return other.Rank >= 0 && r.PID != 0 && other.PID == r.PID && other.LocalRank == r.LocalRank
		})
		offset, hasOffset := d.RankOffsets[r.Node]
		switch {
		case samePID >= 0:
			r.Rank = reports[samePID].Rank
		case hasOffset && offset != profile.Unknown:
			r.Rank = offset + r.LocalRank
		case !hasOffset && isFirstNode(reports, r):
			r.Rank = r.LocalRank
		}
	}
}

// mergeLauncherLog assigns torchrun's own log to its --log-dir, if there is one of each.
func mergeLauncherLog(reports []report) {
	var agents, logs []string
	for _, r := range reports {
		if r.Node != r.Unit {
			agents = append(agents, r.Node)
		} else if r.LocalRank >= 0 {
			logs = append(logs, r.Node)
		}
	}
	slices.Sort(agents)
	slices.Sort(logs)
	if len(slices.Compact(agents)) != 1 || len(slices.Compact(logs)) != 1 {
		return
	}
	for index := range reports {
		if reports[index].Node == logs[0] {
			reports[index].Node = agents[0]
		}
	}
}

// isFirstNode reports whether local and global ranks are equal on the node of exit. That
// holds if the node has one launcher and a global rank of at most exit's local rank,
// since every later node's ranks start above all local ranks.
func isFirstNode(reports []report, exit *report) bool {
	hasLowRank := false
	for _, r := range reports {
		if r.Node != exit.Node {
			continue
		}
		if r.Certainty == profile.Exited && r.PID != 0 && exit.PID != 0 && r.PID != exit.PID && r.isExitStatus() {
			return false
		}
		hasLowRank = hasLowRank || r.Rank >= 0 && r.Rank <= exit.LocalRank && !r.RankInGroup
	}
	return hasLowRank
}

// scoreError orders the errors of one process by how well they explain its failure.
func scoreError(r *report) int {
	if r == nil {
		return 0
	}
	isCertain := r.Certainty != profile.Logged && r.LaterStepCount == 0
	switch {
	case r.Secondary && !isCertain:
		return 2
	case r.Secondary:
		return 3
	case !isCertain && r.Signature == "":
		return 1
	case r.LaterStepCount == 0 && (r.Cause == profile.CauseHardware || r.Cause == profile.CauseNetwork):
		return 7 // Drivers log these, and the exception that follows is generic.
	case !isCertain:
		return 4
	case r.Signature == "":
		return 5
	default:
		return 6
	}
}

func (p *process) addReport(r *report) {
	p.localRank, p.pid, p.host = max(p.localRank, r.LocalRank), cmp.Or(p.pid, r.PID), cmp.Or(p.host, r.Host)
	hasExitStatus := r.ExitCode != 0 || r.Signal != 0 || r.isExitStatus()
	// torchrun's summary is more complete than its first line, and both more than a shell's message.
	if hasExitStatus && (p.exit == nil || r.Certainty >= p.exit.Certainty) {
		p.exit = r
	}
	if r.isExitStatus() {
		return
	}
	// Of chained exceptions, the last is the one that ended the process.
	score, best := scoreError(r), scoreError(p.err)
	if score > best || score == best && r.Unit == p.err.Unit && r.Exception != "" && r.Exception != p.err.Exception {
		p.err = r
	}
}

// groupByProcess returns the processes that reports describe, in the order of their first report.
func groupByProcess(reports []report) []*process {
	type identity struct {
		node            string
		rank, localRank int
		// line separates the reports that identify no process.
		line int64
	}
	var processes []*process
	byIdentity := make(map[identity]*process)
	for index := range reports {
		r := &reports[index]
		id := identity{rank: r.Rank}
		if r.Rank < 0 {
			id = identity{node: r.Node, rank: profile.Unknown, localRank: r.LocalRank}
			if r.LocalRank < 0 {
				id.line = r.Line
			}
		}
		p := byIdentity[id]
		if p == nil {
			p = &process{node: r.Node, rank: r.Rank, localRank: profile.Unknown}
			byIdentity[id] = p
			processes = append(processes, p)
		}
		p.addReport(r)
	}
	processes = attachAnonymousErrors(processes)
	for _, p := range processes {
		// A handled or outlived exception explains only an exit by exception.
		isWeak := p.err != nil && (p.err.LaterStepCount > 0 || scoreError(p.err) == 1)
		if isWeak && (p.exit == nil || p.exit.ExitCode == 0) {
			p.err = nil
		}
	}
	return slices.DeleteFunc(processes, func(p *process) bool { return p.err == nil && p.exit == nil })
}

// attachAnonymousErrors gives each error that names no rank to the process whose exit it explains.
// PyTorch prints a rank only once the process group exists, and the OOM killer never does.
func attachAnonymousErrors(processes []*process) []*process {
	var anonymous []*process
	for _, p := range processes {
		if !p.isIdentified() && p.err != nil && !p.err.Secondary {
			anonymous = append(anonymous, p)
		}
	}
	slices.SortStableFunc(anonymous, func(a, b *process) int { return scoreError(b.err) - scoreError(a.err) })
	for _, source := range anonymous {
		target := findExitOf(source, processes)
		if target == nil {
			continue
		}
		if scoreError(source.err) > scoreError(target.err) {
			target.err, target.host = source.err, cmp.Or(target.host, source.host)
		}
		source.err, source.exit = nil, nil
	}
	return processes
}

// findExitOf returns the process whose exit status fits the anonymous error of source, or nil if that is ambiguous.
func findExitOf(source *process, processes []*process) *process {
	isOOMKill := source.err.Signal == sigkill
	var candidates []*process
	hasSecondaryError := false
	for _, p := range processes {
		if p == source || p.node != source.node && !isOOMKill {
			continue
		}
		hasSecondaryError = hasSecondaryError || !p.isIdentified() && p.err != nil && p.err.Secondary
		if p.exit == nil || p.exit.Secondary || (p.exit.Signal == sigkill) != isOOMKill || p.exit.Signal == sigterm {
			continue
		}
		// A rank's secondary error excludes it, unless a driver's message gives that error's cause.
		if p.err == nil || !p.err.Secondary || source.err.Cause == profile.CauseHardware {
			candidates = append(candidates, p)
		}
	}
	if slices.ContainsFunc(candidates, (*process).isIdentified) {
		candidates = slices.DeleteFunc(candidates, func(p *process) bool { return !p.isIdentified() })
	}
	if len(candidates) == 1 {
		return candidates[0]
	}
	candidates = slices.DeleteFunc(candidates, func(p *process) bool { return !p.exit.RootCause })
	if len(candidates) == 1 && !hasSecondaryError {
		return candidates[0]
	}
	return nil
}
