package kineto

import (
	"bytes"
	"regexp"
	"strings"

	"monitord/internal/profile"
	"monitord/internal/profile/internal/jsonscan"
)

// category is an event's "cat" field, normalized across PyTorch versions.
type category uint8

const (
	ignored category = iota
	operator
	// oldOperator is 2021's one category for operators and annotations.
	oldOperator
	annotation
	runtimeCall
	kernel
	memory
	deviceAnnotation
	garbageCollection
)

func categoryOf(cat, name []byte) category {
	if string(name) == "Python GC" {
		return garbageCollection
	}
	switch string(cat) {
	case "cpu_op":
		return operator
	case "Operator":
		return oldOperator
	case "user_annotation":
		return annotation
	case "cuda_runtime", "cuda_driver", "Runtime", "xpu_runtime", "xpu_driver", "privateuse1_runtime", "privateuse1_driver":
		return runtimeCall
	case "kernel", "Kernel":
		return kernel
	case "gpu_memcpy", "gpu_memset", "Memcpy", "Memset":
		return memory
	case "gpu_user_annotation":
		return deviceAnnotation
	case "gc", "GC":
		return garbageCollection
	case "python_function":
		if string(name) == "<built-in function collect>" {
			return garbageCollection
		}
	}
	return ignored
}

func parseStepNumber(name []byte) (int64, bool) {
	digits, found := bytes.CutPrefix(name, []byte("ProfilerStep#"))
	if !found {
		return 0, false
	}
	step, ok := jsonscan.Value(digits).Int()
	return step, ok && step >= 0
}

// traits is the set of properties that are derived from an event's name.
type traits uint16

const (
	classified traits = 1 << iota
	operatorName
	annotationName
	glooCall
	ncclCall
	paramComms
	// processGroupCall is an operator of the c10d namespace, which issues a collective.
	processGroupCall
	launchCall
	// blockingCall synchronises, allocates or releases.
	blockingCall
	// commKernel moves data between ranks, so that its time includes waiting.
	commKernel
	// expertKernel is a commKernel that exchanges tokens among experts.
	expertKernel
)

// traitPatterns lists the patterns of each trait: prefixes of the name, and substrings of the part before
// its template or argument list.
var traitPatterns = []struct {
	traits           traits
	prefixes, within []string
}{
	{operatorName, nil, []string{"::", "Backward"}},
	{annotationName, []string{"enumerate(DataLoader)#", "enumerate(DataPipe)#", "Optimizer.", "## "}, nil},
	{glooCall, []string{"gloo:"}, nil},
	{ncclCall, []string{"nccl:"}, nil},
	{paramComms, []string{"record_param_comms"}, nil},
	{processGroupCall, []string{"c10d::"}, nil},
	{blockingCall, nil, []string{"Synchronize", "Malloc", "Alloc", "Free", "MemCreate", "MemRelease", "MemMap", "MemUnmap"}},
	{commKernel, []string{"nccl", "rccl", "msccl", "nvshmem", "oneccl"}, []string{
		"mscclpp::",
		"cross_device_reduce", "userbuffers_", "multimem_all_", "_shot_all_reduce",
	}},
	{commKernel | expertKernel, []string{"deep_ep::intranode::", "deep_ep::internode::", "deep_ep::internode_ll::"}, nil},
	{commKernel | expertKernel, nil, []string{"::ep::intranode", "::ep::internode", "hybrid_ep::"}},
}

// launchPattern matches the runtime calls that queue a kernel, a copy or a fill.
var launchPattern = regexp.MustCompile(`^\w*(Launch(Cooperative)?Kernel|KernelLaunch|GraphLaunch|Launch$|LaunchByPtr|Memcpy|Memset)`)

// collectivePattern matches a kernel that is named after a collective, such as MSCCL++'s allreduce1.
var collectivePattern = regexp.MustCompile(`(?i)all_?reduce|all_?gather|reduce_?scatter|all_?(to|2)_?all`)

func classifyName(name string) traits {
	name = strings.TrimPrefix(name, "void ")
	head := strings.ReplaceAll(name, "(anonymous namespace)", "")
	if end := strings.IndexAny(head, "<("); end >= 0 {
		head = head[:end]
	}
	found := classified
	for _, s := range traitPatterns {
		for _, prefix := range s.prefixes {
			if strings.HasPrefix(name, prefix) {
				found |= s.traits
			}
		}
		for _, part := range s.within {
			if strings.Contains(head, part) {
				found |= s.traits
			}
		}
	}
	// Inductor names a fused compute kernel after the operators around it, collectives included.
	if collectivePattern.MatchString(head) && !strings.HasPrefix(head, "triton_") {
		found |= commKernel
	}
	if launchPattern.MatchString(head) {
		found |= launchCall
	}
	return found
}

// traitCache memoizes the traits of one stream's names.
type traitCache []traits

func (c *traitCache) lookup(names *profile.Names, name profile.Name) traits {
	for len(*c) <= int(name) {
		*c = append(*c, 0)
	}
	if (*c)[name] == 0 {
		(*c)[name] = classifyName(names.Text(name))
	}
	return (*c)[name]
}

// elementSize is in bytes, and zero for an unknown type. Collectives' "dtype"
// and operators' "Input type" spell the types differently.
func elementSize(dataType []byte) int64 {
	dataType = bytes.TrimPrefix(dataType, []byte("c10::"))
	switch string(dataType) {
	case "Byte", "Char", "Bool", "unsigned char", "signed char", "bool":
		return 1
	case "Half", "BFloat16", "Short", "UInt16", "short", "short int":
		return 2
	case "Float", "Int", "UInt32", "ComplexHalf", "float", "int", "unsigned int":
		return 4
	case "Double", "Long", "UInt64", "ComplexFloat", "double", "long", "long int", "long long", "complex<float>":
		return 8
	case "ComplexDouble", "complex<double>":
		return 16
	}
	if bytes.HasPrefix(dataType, []byte("Float8")) {
		return 1
	}
	return 0
}
