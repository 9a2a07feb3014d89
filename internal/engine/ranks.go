package engine

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"monitord/internal/alert"
	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
)

const (
	// maxExcludedStreams bounds job.Excluded.
	maxExcludedStreams = 1 << 14
	// maxAlertProcesses bounds alert.Evidence.Processes.
	maxAlertProcesses = 16
	// nodeTimeout is the time without heartbeats after which a node is unreachable.
	nodeTimeout = 10 * time.Second
)

// rankInfo identifies a rank's process, merged over the feeds.
type rankInfo struct {
	Host       string `cbor:"Host,omitempty"`
	PID        int    `cbor:"PID,omitempty"`
	Device     int    `cbor:"Device"`
	DeviceUUID string `cbor:"DeviceUUID,omitempty"`
	PCIAddress string `cbor:"PCIAddress,omitempty"`
	// Node is the node that relays the rank's streaming output to the hub, or empty. LastOutput is the
	// value of lifecycle.Clock at the last such output.
	Node       string        `cbor:"Node,omitempty"`
	LastOutput time.Duration `cbor:"LastOutput,omitempty"`
}

// excludedStream is a stream that is unreadable, incomplete or conflicting.
type excludedStream struct {
	Feed  profile.Feed `cbor:"Feed"`
	Rank  int          `cbor:"Rank"`
	Cause string       `cbor:"Cause"`
}

func (j *job) updateExclusion(m *model.Message) {
	switch {
	case m.State.IsExcluded() && len(j.Excluded) < maxExcludedStreams:
		j.Excluded[m.Source.Unit] = excludedStream{m.Source.Feed, m.Source.Rank, m.StateCause}
	case m.State != model.StreamStateUnknown && !m.State.IsExcluded():
		delete(j.Excluded, m.Source.Unit)
	}
}

func (j *job) updateRank(m *model.Message) {
	o, info := &m.Source.Origin, m.Source.Feed.Info()
	rank := j.Ranks[o.Rank]
	hasData := m.Summary != nil || m.Dump != nil || len(m.Logged) > 0 || m.Progress != nil && !info.ProvisionalRank
	if o.Rank < 0 || !hasData {
		return
	}
	isNewProcess := rank != nil && o.PID != 0 && rank.PID != 0 && o.PID != rank.PID
	if rank == nil || isNewProcess {
		rank = &rankInfo{Device: profile.Unknown}
		j.Ranks[o.Rank] = rank
	}
	rank.Host, rank.PID = cmp.Or(o.Host, rank.Host), cmp.Or(o.PID, rank.PID)
	rank.DeviceUUID, rank.PCIAddress = cmp.Or(o.DeviceUUID, rank.DeviceUUID), cmp.Or(o.PCIAddress, rank.PCIAddress)
	if info.Payload == profile.StepSummaries && o.Device >= 0 {
		rank.Device = o.Device
	}
	if info.Streaming {
		rank.Node, rank.LastOutput = m.Source.Node, j.Lifecycle.Clock
	}
}

func (j *job) hasProcess(pid int) bool {
	for _, rank := range j.Ranks {
		if pid != 0 && rank.PID == pid {
			return true
		}
	}
	return false
}

func (j *job) lookUpMember(rank int) join.Member {
	if info := j.Ranks[rank]; info != nil {
		return join.Member{Rank: rank, Host: info.Host, Device: info.Device}
	}
	return join.Member{Rank: rank, Device: profile.Unknown}
}

// getNodeSilence returns the time since the last heartbeat of the rank's node, or zero outside a hub.
func (j *job) getNodeSilence(rank *rankInfo) time.Duration {
	if j.engine.reachability == nil || rank == nil || rank.Node == "" {
		return 0
	}
	return j.engine.reachability.GetNodeSilence(rank.Node)
}

// markUnreachableRanksSilent adds to frame.Silent the missing ranks whose node sends no heartbeats. The joiner
// alone cannot distinguish them from ranks that buffer their output.
func (j *job) markUnreachableRanksSilent(frame *join.Frame) {
	for _, member := range frame.Missing {
		index, isSilent := slices.BinarySearch(frame.Silent, member.Rank)
		_, isExcluded := slices.BinarySearch(frame.Excluded, member.Rank)
		if !isSilent && !isExcluded && j.getNodeSilence(j.Ranks[member.Rank]) >= nodeTimeout {
			frame.Silent = slices.Insert(frame.Silent, index, member.Rank)
		}
	}
}

// newUnobservedFilter returns the value of hang.Inactivity.IsUnobserved.
func (j *job) newUnobservedFilter() func(rank int) bool {
	if j.hasObsoletePositions() {
		return func(int) bool { return true }
	}
	excludedRanks := make(map[int]bool)
	for _, stream := range j.Excluded {
		if info := stream.Feed.Info(); info.Streaming && info.Payload == profile.StepSummaries {
			excludedRanks[stream.Rank] = true
		}
	}
	return func(rank int) bool {
		isRemoved := slices.ContainsFunc(j.feeds, func(feed profile.Feed) bool { return j.Joiners[feed].IsRemoved(rank) })
		return isRemoved || excludedRanks[rank] || j.getNodeSilence(j.Ranks[rank]) >= nodeTimeout
	}
}

// hasObsoletePositions reports whether the ranks' positions are those of an earlier attempt.
func (j *job) hasObsoletePositions() bool {
	t, progress := &j.Attempts, j.Evidence.Progress
	for feed, cursor := range t.Feeds {
		if !j.suppliesPositions(feed) || cursor.Attempt == t.Latest || progress[feed] == nil {
			continue
		}
		// The feed may instead have recorded only the last attempt of a backlog.
		if t.IsStartObserved || j.Evidence.isSuperseded(progress[feed]) {
			return true
		}
	}
	return false
}

// listLostRanks returns the value of hang.Inactivity.LostRanks. A node that became unreachable long
// before the job stopped, or only a moment ago, has lost its monitord and not its ranks.
func (j *job) listLostRanks() []join.Member {
	if j.engine.reachability == nil {
		return nil
	}
	l := &j.Lifecycle
	minSilence := max(nodeTimeout, min(l.IdleTime, j.getInactivityTimeout())/2)
	earliestOutput := l.Clock - l.IdleTime - maxFlushDelay - timeoutGaps*l.StepTime
	var lost []join.Member
	hasSurvivor := false
	for _, number := range slices.Sorted(maps.Keys(j.Ranks)) {
		rank := j.Ranks[number]
		switch silence := j.getNodeSilence(rank); {
		case rank.Node == "" || rank.LastOutput < earliestOutput:
		case silence >= minSilence:
			lost = append(lost, join.Member{Rank: number, Host: cmp.Or(rank.Host, rank.Node), Device: rank.Device})
		case silence < nodeTimeout:
			hasSurvivor = true
		}
	}
	if !hasSurvivor {
		return nil
	}
	return lost
}

// recordProcesses adds the identity to an alert change, and retains it for the alert's later values.
func (j *job) recordProcesses(change *alert.Alert) {
	p := &j.Paging
	if change.State == alert.Resolved {
		j.addIdentity(change)
		delete(p.Processes, change.ID)
		resolved := j.Detectors.Tracker.Resolved
		if index := slices.IndexFunc(resolved, func(a alert.Alert) bool { return a.ID == change.ID }); index >= 0 {
			resolved[index] = *change
		}
		return
	}
	var processes []alert.Process
	for _, number := range change.Ranks[:min(len(change.Ranks), maxAlertProcesses)] {
		if rank := j.Ranks[number]; rank != nil {
			process := alert.Process{Rank: number, Host: rank.Host, PID: rank.PID, DeviceUUID: rank.DeviceUUID, PCIAddress: rank.PCIAddress}
			if rank.Device >= 0 {
				process.Device = new(rank.Device)
			}
			processes = append(processes, process)
		}
	}
	if p.Processes == nil {
		p.Processes = make(map[string][]alert.Process)
	}
	p.Processes[change.ID] = processes
	j.addIdentity(change)
}

// addIdentity sets the alert's scheduler id and processes, unless its detector has set them.
func (j *job) addIdentity(a *alert.Alert) {
	a.SchedulerID = cmp.Or(a.SchedulerID, j.Attempts.SchedulerID)
	if len(a.Evidence.Processes) == 0 {
		a.Evidence.Processes = j.Paging.Processes[a.ID]
	}
}
