package kineto

import (
	"cmp"
	"slices"

	"monitord/internal/profile"
	"monitord/internal/profile/internal/jsonscan"
	"monitord/internal/profile/internal/traceevent"
)

// collectiveInfo is the framework's metadata of a collective.
type collectiveInfo struct {
	seq, bytes int64
	group      profile.Name
	op         profile.Op
}

// maxElements is above any real tensor, and keeps sums of bytes from overflowing.
const maxElements = 1 << 44

// parseCollectiveInfo reads the args of a record_param_comms operator, which kernels copy from 2024 on.
func parseCollectiveInfo(e *traceevent.Event, names *profile.Names) collectiveInfo {
	elements := max(e.Arg("In msg nelems").IntOr(0, maxElements), e.Arg("Out msg nelems").IntOr(0, maxElements))
	return collectiveInfo{
		op:    names.Op(names.Intern(e.Arg("Collective name").Text())),
		group: names.Intern(e.Arg("Process Group Name").Text()),
		seq:   int64(e.Arg("Seq").IntOr(profile.NoSeq, jsonscan.MaxNumber)),
		bytes: int64(elements) * elementSize(e.Arg("dtype").Bare()),
	}
}

func (c collectiveInfo) apply(r *profile.Record) {
	r.Group, r.Bytes = c.group, c.bytes
	if c.op != profile.OtherOp {
		r.Op = c.op
	}
	if !r.Op.PointToPoint() { // the two ends number their sends and receives independently
		r.Seq = c.seq
	}
}

// inputBytes is the size of an operator's first input, if shapes were recorded.
func inputBytes(e *traceevent.Event) int64 {
	var s jsonscan.Scanner
	s.Reset(e.Arg("Input type"))
	s.Expect('[')
	size := elementSize(s.Value().Bare())
	s.Reset(e.Arg("Input Dims"))
	s.Expect('[')
	for s.Expect('['); s.Element(); {
		extent := int64(s.Value().IntOr(0, maxElements))
		if extent == 0 || size > maxElements/extent {
			return 0
		}
		size *= extent
	}
	if s.Err() != nil {
		return 0
	}
	return size
}

// maxPending bounds each list that is buffered until the end of the trace. Beyond it, kernels are
// classified by name only.
const maxPending = 1 << 17

// collectiveResolver copies metadata to communication kernels that lack it, from the host call that
// encloses their launch. Otherwise an all-to-all would be classified as pipeline traffic. "External id"
// cannot link the two: before 2024 a kernel's is equal to its correlation id.
type collectiveResolver struct {
	// paramCommsCalls holds record_param_comms operators, and ncclCalls the nccl:* annotations.
	paramCommsCalls, ncclCalls hostCalls
	launches                   map[int64]collectiveInfo // by correlation
	issuers                    map[int64]*issuer        // by "External id"
	deferred                   []deferredKernel
}

// issuer is a host operator that issues a collective. A kernel that it launches directly, and not through
// a nested operator, is communication whatever its name, unless it also launches a recognized one.
type issuer struct {
	start, end     int64
	op             profile.Op
	hasNamedKernel bool
	// lastLaunch is the correlation id of the last launch within the operator.
	lastLaunch int64
}

// deferredKernel is a kernel and the issuer with the same "External id", or nil.
type deferredKernel struct {
	profile.Record
	issuer *issuer
}

func (c *collectiveResolver) addIssuer(e *traceevent.Event, r *profile.Record, op profile.Op) {
	id, ok := e.Arg("External id").Int()
	if !ok || op == profile.OtherOp || len(c.issuers) >= maxPending {
		return
	}
	if c.issuers == nil {
		c.issuers = make(map[int64]*issuer)
	}
	c.issuers[id] = &issuer{start: r.Start, end: r.End, op: op}
}

// findIssuer returns the issuer that has the "External id" of a launch or kernel, or nil.
func (c *collectiveResolver) findIssuer(e *traceevent.Event) *issuer {
	if len(c.issuers) == 0 {
		return nil
	}
	id, _ := e.Arg("External id").Int()
	return c.issuers[id]
}

// recordLaunch stores the metadata of the host call that encloses launch. Kineto writes host calls before
// the launches that they enclose.
func (c *collectiveResolver) recordLaunch(launch *profile.Record, caller *issuer) {
	if caller != nil && caller.start <= launch.Start && launch.Start <= caller.end {
		caller.lastLaunch = max(caller.lastLaunch, launch.Corr)
	}
	found, ok := c.paramCommsCalls.findEnclosing(launch.Start)
	if !ok {
		found, ok = c.ncclCalls.findEnclosing(launch.Start)
	}
	if !ok || launch.Corr == 0 || len(c.launches) >= maxPending {
		return
	}
	if c.launches == nil {
		c.launches = make(map[int64]collectiveInfo)
	}
	c.launches[launch.Corr] = found
}

// deferKernel buffers, until flush, a kernel whose classification depends on its launch, which may follow
// it in the file. It reports whether r was buffered.
func (c *collectiveResolver) deferKernel(r *profile.Record, caller *issuer) bool {
	dependsOnLaunch := caller != nil
	if r.Kind == profile.Comm {
		dependsOnLaunch = r.Group == 0
		if caller != nil {
			caller.hasNamedKernel = true
		}
	}
	if !dependsOnLaunch || r.Corr == 0 || len(c.deferred) >= maxPending {
		return false
	}
	c.deferred = append(c.deferred, deferredKernel{*r, caller})
	return true
}

// flush classifies the deferred kernels and adds them to out.
func (c *collectiveResolver) flush(out *profile.Stream) {
	for i := range c.deferred {
		r, caller := &c.deferred[i].Record, c.deferred[i].issuer
		if caller != nil && !caller.hasNamedKernel && caller.lastLaunch == r.Corr {
			r.Kind, r.Op, r.Seq = profile.Comm, caller.op, profile.NoSeq
		}
		if found, ok := c.launches[r.Corr]; ok && r.Kind == profile.Comm && isCompatibleKernel(found.op, r.Op) {
			found.bytes = cmp.Or(found.bytes, r.Bytes)
			found.apply(r)
		}
		out.Add(r)
	}
}

// isCompatibleKernel reports whether NCCL could run the call as that kernel.
func isCompatibleKernel(call, kernel profile.Op) bool {
	return call == kernel || kernel == profile.SendRecv || kernel == profile.OtherOp || call == profile.Barrier
}

type hostCall struct {
	start, end int64
	collectiveInfo
}

// hostCalls is an index of host calls by start time.
type hostCalls struct {
	calls []hostCall
	// sortedCount is the length of the sorted prefix of calls.
	sortedCount, sortCount int
}

func (h *hostCalls) add(r *profile.Record, d collectiveInfo) {
	if d.op == profile.OtherOp || len(h.calls) >= maxPending {
		return
	}
	if h.sortedCount == len(h.calls) && (h.sortedCount == 0 || h.calls[h.sortedCount-1].start <= r.Start) {
		h.sortedCount++
	}
	h.calls = append(h.calls, hostCall{r.Start, r.End, d})
}

func (h *hostCalls) findEnclosing(timestamp int64) (collectiveInfo, bool) {
	// Real traces need one sort at most. maxSorts prevents quadratic time on a shuffled trace.
	const maxSorts = 64
	if h.sortedCount < len(h.calls) && h.sortCount < maxSorts {
		slices.SortStableFunc(h.calls, func(a, b hostCall) int { return cmp.Compare(a.start, b.start) })
		h.sortedCount = len(h.calls)
		h.sortCount++
	}
	after, _ := slices.BinarySearchFunc(h.calls[:h.sortedCount], timestamp+1, func(c hostCall, t int64) int { return cmp.Compare(c.start, t) })
	if after == 0 || h.calls[after-1].end < timestamp {
		return collectiveInfo{}, false
	}
	return h.calls[after-1].collectiveInfo, true
}
