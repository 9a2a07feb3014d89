package flightrec

import (
	"errors"
	"hash/fnv"
	"io"
	"strconv"
	"strings"
	"time"

	"monitord/internal/profile"
)

// Limits of one dump.
const (
	// maxValuesBeforeSignature bounds the values that precede the first signature key.
	maxValuesBeforeSignature = 1 << 16
	maxGroups                = 4096
	maxNameLength            = 128
	// maxVisitedItems bounds the items visited, which a pickle's shared references could multiply.
	maxVisitedItems = 1 << 26
)

var errTooComplex = errors.New("too many groups or references")

// recording is a decoded dump, independent of its encoding.
type recording struct {
	recognised   bool
	entries      []entry
	configs      map[string]groupConfig // by group name
	counters     map[int64]groupCounter // by the process's own group id
	visitedItems int
}

type groupConfig struct {
	purpose string
	members profile.RankRuns
	size    int
}

type groupCounter struct{ issued, finished int64 }

// entry is one operation in the recorder's ring.
type entry struct {
	group, purpose, name    string
	groupID                 int64
	collective, transfer    int64
	created                 int64
	timeout                 time.Duration
	p2p, started, finished  bool
	retired                 bool
	inputSizes, inputDtypes *container
}

func newRecording() *recording {
	return &recording{configs: map[string]groupConfig{}, counters: map[int64]groupCounter{}}
}

// checkSignatureKey sets recognised if key occurs at that nesting level only in dumps.
func (r *recording) checkSignatureKey(key string, topLevel bool) {
	switch key {
	case "pg_config", "pg_status", "nccl_version", "comm_lib_version", "nccl_comm_state":
		r.recognised = r.recognised || topLevel
	case "profiling_name":
		r.recognised = true
	}
}

func (r *recording) populate(top any) error {
	for key, value := range asContainer(top).pairs {
		switch key {
		case "entries":
			for _, item := range asContainer(value).list() {
				if err := r.addEntry(asContainer(item)); err != nil {
					return err
				}
			}
		case "pg_config":
			for name, config := range asContainer(value).pairs {
				r.addConfig(name, asContainer(config))
			}
		case "pg_status":
			for id, status := range asContainer(value).pairs {
				r.addCounter(asInteger(id), asContainer(status))
			}
		}
		if r.visitedItems > maxVisitedItems || max(len(r.configs), len(r.counters)) > maxGroups {
			return errTooComplex
		}
	}
	return nil
}

// countVisits adds itemCount to visitedItems, and reports whether the total is within maxVisitedItems.
func (r *recording) countVisits(itemCount int) bool {
	r.visitedItems += itemCount
	return r.visitedItems <= maxVisitedItems
}

func (r *recording) addEntry(fields *container) error {
	e := entry{groupID: profile.Unknown}
	for key, value := range fields.pairs {
		if !r.countVisits(1) {
			return errTooComplex
		}
		switch key {
		case "process_group":
			if pair := asContainer(value).list(); len(pair) == 2 {
				e.group, e.purpose = sanitizeName(asText(pair[0])), sanitizeName(asText(pair[1]))
			}
		case "pg_id":
			e.groupID = asInteger(value)
		case "profiling_name":
			e.name = sanitizeName(asText(value))
		case "collective_seq_id", "seq_id":
			e.collective = asInteger(value)
		case "p2p_seq_id":
			e.transfer = asInteger(value)
		case "time_created_ns":
			e.created = asInteger(value)
		case "timeout_ms":
			e.timeout = time.Duration(asInteger(value)) * time.Millisecond
		case "is_p2p":
			e.p2p = value == true
		case "state":
			e.started = value == "started"
			e.finished = value == "completed"
		case "retired":
			e.retired = value == true
		case "input_sizes":
			e.inputSizes = asContainer(value)
		case "input_dtypes":
			e.inputDtypes = asContainer(value)
		}
	}
	if e.name == "" {
		return errors.New("an entry has no profiling_name")
	}
	e.finished = e.finished || e.retired && !e.hasDeviceEvents()
	r.entries = append(r.entries, e)
	return nil
}

// hasDeviceEvents reports whether the backend sets the state "completed". Other backends, such as gloo,
// retire a finished entry in the state "scheduled", whereas these do that when the entry times out.
func (e *entry) hasDeviceEvents() bool {
	return strings.HasPrefix(e.name, "nccl:") || strings.HasPrefix(e.name, "hccl:")
}

func (r *recording) addConfig(name string, fields *container) {
	var config groupConfig
	add := func(text string) {
		if rank, err := strconv.Atoi(text); err == nil && rank >= 0 && rank < profile.MaxRanks {
			config.members = config.members.Append(rank)
			config.size++
		}
	}
	for key, value := range fields.pairs {
		text, items := asText(value), asContainer(value).list()
		if !r.countVisits(1 + len(text) + len(items)) {
			return
		}
		switch key {
		case "desc":
			config.purpose = sanitizeName(text)
		case "ranks":
			for rank := range strings.FieldsFuncSeq(text, func(c rune) bool { return strings.ContainsRune("[], ", c) }) {
				add(rank)
			}
			for _, rank := range items {
				add(asText(rank))
			}
		}
	}
	r.configs[sanitizeName(name)] = config
}

func (r *recording) addCounter(id int64, fields *container) {
	var counter groupCounter
	for key, value := range fields.pairs {
		if !r.countVisits(1) {
			return
		}
		switch key {
		case "last_enqueued_collective":
			counter.issued = max(0, asInteger(value))
		case "last_completed_collective":
			counter.finished = max(0, asInteger(value))
		}
	}
	r.counters[id] = counter
}

func sanitizeName(text string) string {
	return strings.ToValidUTF8(text[:min(len(text), maxNameLength)], "\uFFFD")
}

// hashInputs hashes the input sizes and dtypes of a collective that requires them to be equal on all members.
// It returns zero for other operations.
func (e *entry) hashInputs(op profile.Op) uint64 {
	const limit = 16 // on tensors, and on the dimensions of each
	if op != profile.AllReduce && op != profile.Broadcast && op != profile.Reduce && !strings.HasSuffix(e.name, "_base") || op == profile.AllToAll {
		return 0
	}
	hash := fnv.New64a()
	sizes, dtypes := e.inputSizes.list(), e.inputDtypes.list()
	for _, tensor := range sizes[:min(len(sizes), limit)] {
		elements, dims := int64(1), asContainer(tensor).list()
		for _, dim := range dims[:min(len(dims), limit)] {
			elements *= asInteger(dim)
		}
		_, _ = io.WriteString(hash, strconv.FormatInt(elements, 10)+" ") // a hash never fails
	}
	for _, dtype := range dtypes[:min(len(dtypes), limit)] {
		_, _ = io.WriteString(hash, sanitizeName(asText(dtype)))
	}
	return hash.Sum64()
}
