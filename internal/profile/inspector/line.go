package inspector

import (
	"strings"

	"monitord/internal/profile/internal/jsonscan"
)

// The indexes of a line's fields.
const (
	idField = iota
	rankField
	sizeField
	nodesField
	dumpTimeField
	hostField
	pidField
	nameField
	seqField
	peerField
	bytesField
	execTimeField
	fieldCount
)

// line holds the fields of one line. Its header, metadata and operation may each be absent.
type line struct {
	fields [fieldCount]jsonscan.Value
	// kernelEnd is when the last channel's kernel stopped, in verbose output.
	kernelEnd int64
	// isReversed is set when a channel's kernel stopped before it started.
	isReversed bool
}

var (
	contextKeys = map[string]jsonscan.Action{
		"id": idField, "rank": rankField, "n_ranks": sizeField, "nnodes": nodesField,
		"dump_timestamp_us": dumpTimeField, "hostname": hostField, "pid": pidField,
	}
	// operationKeys omits the prefix "coll" or "p2p".
	operationKeys = map[string]jsonscan.Action{
		"": nameField, "_sn": seqField, "_peer": peerField, "_msg_size_bytes": bytesField, "_exec_time_us": execTimeField,
		"event_trace_ts": jsonscan.Delegate,
	}
	sectionKeys = map[string]jsonscan.Action{
		"header": jsonscan.Descend, "metadata": jsonscan.Descend, "coll_perf": jsonscan.Descend, "p2p_perf": jsonscan.Descend,
	}
)

func classifyKey(parent, key string) jsonscan.Action {
	actions := contextKeys
	if prefix, isOperation := strings.CutSuffix(parent, "_perf"); isOperation {
		actions, key = operationKeys, strings.TrimPrefix(key, prefix)
	} else if parent == "" {
		actions = sectionKeys
	}
	if action, used := actions[key]; used {
		return action
	}
	return jsonscan.Skip
}

// scanTimes reads only the kernels' times: coll_start_ts and coll_stop_ts time the enqueue.
func (l *line) scanTimes(s *jsonscan.Scanner) {
	if !s.Object() {
		return
	}
	for key := s.Key(); key != nil; key = s.Key() {
		if string(key) != "kernel_events" {
			s.Value()
		} else if s.Array() {
			for s.Element() {
				l.scanChannel(s)
			}
		}
	}
}

func (l *line) scanChannel(s *jsonscan.Scanner) {
	s.Expect('{')
	var start, stop int64
	for key := s.Key(); key != nil; key = s.Key() {
		switch value := s.Value(); string(key) {
		case "kernel_start_ts":
			start, _ = value.Micros()
		case "kernel_stop_ts":
			stop, _ = value.Micros()
		}
	}
	l.kernelEnd = max(l.kernelEnd, stop)
	l.isReversed = l.isReversed || stop > 0 && stop < start
}
