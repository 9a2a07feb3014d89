package slowlink

import (
	"cmp"

	"monitord/detect"
	"monitord/internal/join"
	"monitord/internal/profile"
)

// minMessageBytes is the mean message size below which latency, not bandwidth, determines the transfer time.
const minMessageBytes = 64 << 10

// transfer is one group's traffic in a frame.
type transfer struct {
	group *join.GroupStep
	// op is the operation with the most bytes.
	op join.OpStep
	// totalTime is the transfer time of all operations, in nanoseconds.
	totalTime float64
	class     transferClass
}

func (t *transfer) listMembers(f *join.Frame) []join.Member {
	members := make([]join.Member, len(t.group.Members))
	for i, m := range t.group.Members {
		members[i] = f.Ranks[m].Member
	}
	return members
}

// transferClass is equal for groups that should have equal bandwidth.
type transferClass struct {
	op                              profile.Op
	memberCount, nodeCount, opCount int
	messageBytes                    int64
}

// listTransfers returns the traffic of the frame's complete, named groups.
func listTransfers(f *join.Frame) []transfer {
	var transfers []transfer
	for i := range f.Groups {
		t := transfer{group: &f.Groups[i]}
		for _, op := range t.group.Ops {
			if op.NanosPerByte > 0 && (op.Bytes >= minMessageBytes*int64(op.Count) || op.Bytes == 0) {
				t.totalTime += op.NanosPerByte * float64(max(op.Bytes, int64(op.Count)))
				if cmp.Or(cmp.Compare(op.Bytes, t.op.Bytes), cmp.Compare(op.Count, t.op.Count)) > 0 {
					t.op = op
				}
			}
		}
		if !t.group.Complete || t.totalTime == 0 || t.group.Name == "" {
			continue
		}
		nodes := make(map[string]bool)
		for _, m := range t.group.Members {
			nodes[detect.NodeKey(f.Ranks[m].Member)] = true
		}
		t.class = transferClass{
			op: t.op.Op, memberCount: len(t.group.Members), nodeCount: len(nodes),
			opCount: t.op.Count, messageBytes: t.op.Bytes / int64(t.op.Count),
		}
		transfers = append(transfers, t)
	}
	return transfers
}
