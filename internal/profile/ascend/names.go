package ascend

import (
	"strconv"
	"strings"

	"monitord/internal/profile"
)

// GroupID returns the decimal id of a communicator in Ascend's exports. Operation names carry its last three
// digits. A name that is
// such a number already is returned unchanged.
func GroupID(name string) string {
	if _, err := strconv.ParseUint(name, 10, 64); err == nil {
		return name
	}
	var high, low uint32
	for _, c := range name {
		high = high*29 + uint32(c)
		low = low*131 + uint32(c)
	}
	return strconv.FormatUint(uint64(high)<<32|uint64(low), 10)
}

// opName is the parts of a name such as hcom_allReduce__210_3_1: type, the
// group's three digits, order within the group, and a graph's iteration.
type opName struct {
	kind, group string
	seq         int64
}

func parseOpName(name string) opName {
	index := strings.LastIndex(name, "__")
	if index < 0 {
		return opName{kind: name, seq: profile.NoSeq}
	}
	parsed := opName{kind: name[:index+1], seq: profile.NoSeq}
	var rest string
	parsed.group, rest, _ = strings.Cut(name[index+2:], "_")
	order, iteration, _ := strings.Cut(rest, "_")
	if n, err := strconv.ParseUint(order, 10, 32); err == nil {
		parsed.seq = int64(n)
		if i, err := strconv.ParseUint(iteration, 10, 30); err == nil && i > 1 {
			parsed.seq += int64(i-1) << 32
		}
	}
	return parsed
}

// applyOperationName completes a Comm record from its operation's name. The caller has
// set Name and Group where its source formats them.
func applyOperationName(names *profile.Names, r *profile.Record, name string) {
	parsed := parseOpName(name)
	kind := names.InternString(parsed.kind)
	r.Kind, r.Label, r.Op, r.Seq = profile.Comm, names.InternString(name), names.Op(kind), parsed.seq
	if r.Name == 0 {
		r.Name = kind
	}
	if r.Op == profile.OtherOp {
		r.Op = names.Op(r.Name)
	}
	if r.Group == 0 {
		r.Group = names.InternString(parsed.group)
	}
	if r.Op.PointToPoint() {
		r.Seq = profile.NoSeq // inner pipeline stages count more transfers than the outer ones
	}
}

// notAvailable is the profiler's placeholder for a value that its level does not record.
const notAvailable = "N/A"

// normalizeKernelType is a kernel's type or, at level 0, its name without the instance number, as in trans_TransData_7.
func normalizeKernelType(declared, name string) string {
	if declared != "" && declared != notAvailable {
		return declared
	}
	if strings.HasPrefix(name, "aclnn") {
		return name[strings.LastIndexByte(name, '_')+1:]
	}
	if plain := strings.TrimRight(name, "0123456789_"); plain != "" {
		return plain
	}
	return name
}

func coreFlags(core string) profile.Flags {
	if strings.Contains(core, "AI_CPU") || strings.Contains(core, "AICPU") {
		return profile.AICPU
	}
	return 0
}

// classifyHostEvent distinguishes steps and ranges from operators, which the framework lists together. For a
// step it also returns the number.
func classifyHostEvent(name string) (profile.Kind, int64) {
	for _, prefix := range [...]string{"ProfilerStep#", "step "} {
		if number, ok := strings.CutPrefix(name, prefix); ok {
			if step := parseStep(number); step != profile.Unknown {
				return profile.Step, step
			}
		}
	}
	if strings.Contains(name, "#") || name == "dataloader" || name == "save_checkpoint" {
		return profile.Range, 0
	}
	return profile.Operator, 0
}

// parseStep reads a step formatted 50, 50.0 or step50, or returns profile.Unknown.
func parseStep(text string) int64 {
	step, err := strconv.ParseFloat(strings.TrimPrefix(strings.TrimSpace(text), "step"), 64)
	if err != nil || step < 0 || step > 1<<53 || step != float64(int64(step)) {
		return profile.Unknown
	}
	return int64(step)
}
