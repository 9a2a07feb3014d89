package ascend

import (
	"cmp"
	"context"
	"errors"
	"io"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/cespare/xxhash/v2"

	"monitord/internal/profile"
	"monitord/internal/profile/internal/hccl"
	"monitord/internal/profile/internal/traceevent"
)

// maxHostRecords is the maximum number of host records that are buffered while a trace is read. They can only
// be completed afterwards, so a trace with more is read twice.
const maxHostRecords = 1 << 17

// trace is the decoded content of trace_view.json.
type trace struct {
	// tasks ran on the device, and host is all the rest, unless hostDropped is set.
	tasks, host []profile.Record
	hostDropped bool
	// These hold the flows to a task's start from its operator's and its launch's.
	fromOperators, fromLaunches []flow
}

type flow struct{ from, to int64 }

// flowEndpoint is the start or the end of a flow. Its id is a hash of the flow's, and the two bits below.
type flowEndpoint struct {
	id uint64
	at int64
}

const isFlowEnd, isFromLaunch uint64 = 1, 2

// traceEvents classifies events by their arguments, since a trace names its
// processes last. Without task and flow, it emits only the host's records.
type traceEvents struct {
	names      *profile.Names
	task, host func(profile.Record)
	flow       func(flowEndpoint)
}

// kernelCore matches the types of task that compute.
var kernelCore = regexp.MustCompile(`^(AI_|AICPU|MIX_|KERNEL_|DSA)`)

var errUntimed = errors.New("no usable ts and dur")

func (t *textExport) readTrace(in io.Reader, path string) error {
	var read trace
	var tasks chunkedList[profile.Record]
	var ends chunkedList[flowEndpoint]
	events := traceEvents{
		names: &t.out.Names,
		task:  func(r profile.Record) { tasks.add(&t.budget, r, 0) },
		flow:  func(end flowEndpoint) { ends.add(&t.budget, end, 0) },
		host: func(r profile.Record) {
			if r.Kind == profile.Step {
				t.budget.usedBytes += stepSize
			}
			if read.hostDropped || len(read.host) == maxHostRecords {
				read.host, read.hostDropped = nil, true
			} else {
				read.host = append(read.host, r)
			}
		},
	}
	if err := events.read(t.ctx, in, func(message string) { t.out.Problemf(path, "%s", message) }); err != nil {
		return err
	}
	read.joinFlows(ends.drain())
	read.tasks = tasks.drain()
	t.trace = read
	return nil
}

// eachHostRecord visits the host records of the trace that was read.
func (t *textExport) eachHostRecord(path string, visit func(profile.Record)) {
	for _, r := range t.trace.host {
		visit(r)
	}
	if !t.trace.hostDropped {
		return
	}
	complete := false
	t.budget.limit = math.MaxInt // Nothing more is held.
	t.readText(path, func(in io.Reader) error {
		events := traceEvents{names: &t.out.Names, host: visit}
		err := events.read(t.ctx, in, func(string) {})
		complete = err == nil
		return err
	})
	if !complete {
		t.corruptionErr = cmp.Or(t.corruptionErr, errors.New(traceFile+" changed or was deleted while it was read"))
	}
}

// joinFlows pairs the ends that share an id. Of several tails or heads, the latest counts.
func (t *trace) joinFlows(ends []flowEndpoint) {
	slices.SortFunc(ends, func(a, b flowEndpoint) int { return cmp.Or(cmp.Compare(a.id, b.id), cmp.Compare(a.at, b.at)) })
	var tail flowEndpoint
	for i, end := range ends {
		switch {
		case end.id&isFlowEnd == 0:
			tail = end
		case end.id != tail.id|isFlowEnd || i+1 < len(ends) && ends[i+1].id == end.id:
		case end.id&isFromLaunch != 0:
			t.fromLaunches = append(t.fromLaunches, flow{tail.at, end.at})
		default:
			t.fromOperators = append(t.fromOperators, flow{tail.at, end.at})
		}
	}
}

func (t *traceEvents) read(ctx context.Context, in io.Reader, problem func(string)) error {
	err := traceevent.Read(ctx, in, traceevent.Handler{Event: t.event, BareArray: true, OnError: problem})
	if errors.Is(err, profile.ErrIncomplete) {
		return errors.New("the trace is truncated")
	}
	return err
}

func (t *traceEvents) event(e *traceevent.Event) error {
	start, timed := e.Time.Micros()
	switch phase := string(e.Phase.Bare()); phase {
	case "X":
		duration, ok := e.Duration.Micros()
		if !timed || !ok {
			return errUntimed
		}
		trackID, _ := e.TID.Int()
		t.span(e, profile.Record{Start: start, End: start + duration, TrackID: uint32(trackID)})
	case "s", "f":
		if timed && t.flow != nil {
			t.addFlowEndpoint(e, start, phase == "f")
		}
	case "C":
		if mhz, ok := e.Arg("MHz").Int(); ok && timed && string(e.Name.Bare()) == "AI Core Freq" {
			t.host(profile.Record{Kind: profile.Clock, Start: start, End: start, Seq: mhz})
		}
	}
	return nil
}

func (t *traceEvents) addFlowEndpoint(e *traceevent.Event, index int64, head bool) {
	end := flowEndpoint{id: xxhash.Sum64(e.ID.Bare()) &^ (isFlowEnd | isFromLaunch), at: index}
	if head {
		end.id |= isFlowEnd
	}
	switch string(e.Category.Bare()) {
	case "HostToDevice":
		end.id |= isFromLaunch
		t.flow(end)
	case "async_npu":
		t.flow(end)
	}
}

func (t *traceEvents) span(e *traceevent.Event, r profile.Record) {
	connection, connected := e.Arg("connection_id").Int()
	if connected {
		r.Corr = max(connection, -1) + 1
	}
	switch category := string(e.Category.Bare()); {
	case category == "cpu_op":
		r.Name = t.names.Intern(e.Name.Text())
		r.Kind, r.Seq = classifyHostEvent(t.names.Text(r.Name))
	case category == "GC":
		r.Kind, r.Name = profile.Range, t.names.InternString(gcRange)
	case e.Arg("level") != nil:
		name := string(e.Name.Text())
		r.Kind, r.Name = profile.Call, t.names.InternString(name[strings.IndexByte(name, '@')+1:])
		if name == "Node@launch" {
			r.Kind = profile.Launch
		}
	case t.task != nil && (connected || e.Arg("Task Type") != nil):
		t.deviceSpan(e, r)
		return
	default:
		return
	}
	t.host(r)
}

func (t *traceEvents) deviceSpan(e *traceevent.Event, r profile.Record) {
	switch name, core := string(e.Name.Text()), string(e.Arg("Task Type").Bare()); {
	case name == copyTask:
		r.Kind, r.Name = profile.Copy, t.names.InternString(name)
	case core == "" && strings.HasPrefix(name, "hcom_"):
		count, _ := e.Arg("count").Int()
		r.Bytes, r.TrackID = computeMessageSize(count, hccl.ElementSize(e.Arg("data_type").Bare())), 0
		applyOperationName(t.names, &r, name)
	case kernelCore.MatchString(core) && !strings.HasPrefix(name, "hcom_") && !isCollectiveKernel(name):
		r.Kind, r.Flags = profile.Compute, coreFlags(core)
		r.Name, r.Label = t.names.InternString(normalizeKernelType("", name)), t.names.InternString(name)
	default:
		return
	}
	t.task(r)
}
