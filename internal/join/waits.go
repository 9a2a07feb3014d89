package join

import (
	"slices"
	"time"

	"monitord/internal/model"
	"monitord/internal/profile"
)

const (
	// maxGroups bounds the groups whose sizes are remembered.
	maxGroups = 1 << 17
	// minTransfersForEstimate is the minimum sample in which the shortest transfer is assumed to include no
	// wait.
	minTransfersForEstimate = 6
)

// computeWaits derives a group's transfer and wait times from its paired members.
func (m *matcher) computeWaits(frame *Frame, group *GroupStep, members []memberOperations) {
	paired := 0
	for memberIndex := range members {
		if members[memberIndex].paired {
			paired++
			m.accumulateMember(memberIndex, &members[memberIndex])
		}
	}
	group.Matched, group.Complete = paired > 1, paired == len(members)
	if !group.Matched {
		m.estimateUnmatchedWaits(frame, group, members)
		return
	}
	group.Waits, group.LastArrivalCounts = make([]time.Duration, len(members)), make([]int, len(members))
	var typical time.Duration
	for i := range m.operations {
		s := &m.operations[i]
		typical += s.meanDuration(paired)
		if s.memberCount > 1 {
			group.LastArrivalCounts[s.lastMember]++
		}
	}
	for memberIndex := range members {
		r := &frame.Ranks[members[memberIndex].rank]
		if !members[memberIndex].paired {
			r.WaitKnown = false
			continue
		}
		for c, id := range members[memberIndex].matchIndexes {
			group.Waits[memberIndex] += members[memberIndex].collectives[c].Duration - m.operations[id].shortest
		}
		r.Wait += group.Waits[memberIndex]
		if len(members[memberIndex].matchIndexes) < len(m.operations) {
			r.MissingCollectiveTime += typical
			for _, id := range members[memberIndex].matchIndexes {
				r.MissingCollectiveTime -= m.operations[id].meanDuration(paired)
			}
		}
	}
	m.summarizeOperations(group, paired)
}

// meanDuration returns the mean duration, or zero if fewer than half of the members recorded the operation.
func (o *matchedOperation) meanDuration(members int) time.Duration {
	if 2*o.memberCount < members {
		return 0
	}
	return o.sum / time.Duration(o.memberCount)
}

func (m *matcher) accumulateMember(index int, l *memberOperations) {
	for c, id := range l.matchIndexes {
		collective, s := &l.collectives[c], &m.operations[id]
		if s.memberCount == 0 || collective.Duration < s.shortest {
			s.shortest, s.lastMember = collective.Duration, index
		}
		s.op, s.bytes = collective.Op, max(s.bytes, collective.Bytes)
		s.sum += collective.Duration
		s.memberCount++
	}
}

// summarizeOperations totals, by type, the operations that at least two members recorded.
func (m *matcher) summarizeOperations(group *GroupStep, paired int) {
	for i := range m.operations {
		s := &m.operations[i]
		if s.op == profile.Recv {
			s.op = profile.Send
		}
		if s.memberCount < 2 {
			continue
		}
		index := slices.IndexFunc(group.Ops, func(o OpStep) bool { return o.Op == s.op })
		if index < 0 {
			index, group.Ops = len(group.Ops), append(group.Ops, OpStep{Op: s.op})
		}
		o := &group.Ops[index]
		o.Count, o.Bytes, o.Transfer = o.Count+1, o.Bytes+s.bytes, o.Transfer+s.shortest
	}
	for index := range group.Ops {
		o := &group.Ops[index]
		m.nanosPerByte = m.nanosPerByte[:0]
		for _, s := range m.operations {
			// With at least 3/4 of the members, the shortest duration is a good estimate of the transfer time.
			if s.op == o.Op && s.memberCount >= paired-paired/4 && 2*s.bytes*int64(o.Count) >= o.Bytes {
				m.nanosPerByte = append(m.nanosPerByte, float64(s.shortest)/float64(max(s.bytes, 1)))
			}
		}
		if len(m.nanosPerByte) > 0 {
			slices.Sort(m.nanosPerByte)
			o.NanosPerByte = m.nanosPerByte[(len(m.nanosPerByte)-1)/4]
		}
	}
}

// estimateUnmatchedWaits handles a group whose operations could not be paired. For sends and receives, the
// shortest duration of each message size is taken as its transfer time.
func (m *matcher) estimateUnmatchedWaits(frame *Frame, group *GroupStep, members []memberOperations) {
	if group.Size == 1 {
		return
	}
	if len(members) == 1 || !group.PointToPoint {
		for _, member := range members {
			frame.Ranks[member.rank].WaitKnown = false
		}
		return
	}
	shortest := make(map[int64]time.Duration)
	each := func(visit func(r *RankStep, c *model.Collective)) {
		for _, member := range members {
			for c := range member.collectives {
				visit(&frame.Ranks[member.rank], &member.collectives[c])
			}
		}
	}
	each(func(_ *RankStep, c *model.Collective) {
		if least, seen := shortest[c.Bytes]; !seen || c.Duration < least {
			shortest[c.Bytes] = c.Duration
		}
	})
	all := OpStep{Op: profile.SendRecv}
	each(func(r *RankStep, c *model.Collective) {
		r.Wait += c.Duration - shortest[c.Bytes]
		all.Count, all.Bytes, all.Transfer = all.Count+1, all.Bytes+c.Bytes, all.Transfer+shortest[c.Bytes]
		if nanosPerByte := float64(c.Duration) / float64(c.Bytes); c.Bytes > 0 && (all.NanosPerByte == 0 || nanosPerByte < all.NanosPerByte) {
			all.NanosPerByte = nanosPerByte
		}
		if c.Op != profile.SendRecv {
			all.Op = profile.Send
		}
	})
	if len(members) == 2 && all.Count >= minTransfersForEstimate && all.Bytes > 0 {
		// Both ends have counted each transfer.
		all.Count, all.Bytes, all.Transfer = all.Count/2, all.Bytes/2, all.Transfer/2
		group.Ops, group.Complete = []OpStep{all}, true
	}
}

// markIncompleteGroups clears Complete for the groups that may have unmonitored members.
func (j *Joiner) markIncompleteGroups(frame *Frame) {
	n := len(frame.Ranks)
	isSingleton := func(g GroupStep) bool { return len(g.Members) == 1 && g.Size != 1 }
	allSeen := len(j.Ranks) >= frame.World && j.Ranks[len(j.Ranks)-1].Rank == len(j.Ranks)-1 &&
		!slices.ContainsFunc(j.Ranks, func(s *rankState) bool { return !s.Reported }) &&
		(n < len(j.Ranks) || frame.World > 0 || !slices.ContainsFunc(frame.Groups, isSingleton))
	if j.GroupSizes == nil {
		j.GroupSizes = make(map[string]int)
	}
	for g := range frame.Groups {
		group := &frame.Groups[g]
		most := j.GroupSizes[group.Name]
		if len(group.Members) > most && len(j.GroupSizes) < maxGroups {
			j.GroupSizes[group.Name] = len(group.Members)
		}
		group.Complete = group.Complete && (group.Size > 0 || allSeen) && len(group.Members) >= max(most, group.Size)
	}
}
