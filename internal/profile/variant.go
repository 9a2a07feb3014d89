package profile

// KernelVariant holds the attributes of a kernel that only some formats record.
type KernelVariant struct {
	// TaskType is the type of core that ran the kernel, such as AI_CORE.
	TaskType Name
	// Shapes lists the input shapes as the producer spells them, such as "4096,1024;151936,1024".
	Shapes Name
	// ExpertTokens is the number of tokens in the input of an expert layer's grouped matrix product.
	ExpertTokens int64
}

// AddVariant registers a variant, and returns the Seq of its Compute records. Past
// MaxNames variants it returns zero, which means none.
func (s *Stream) AddVariant(variant KernelVariant) int64 {
	if len(s.Variants) >= MaxNames {
		return 0
	}
	s.Variants = append(s.Variants, variant)
	return int64(len(s.Variants))
}

// VariantOf returns the variant of a Compute record, or the zero value.
func (s *Stream) VariantOf(r *Record) KernelVariant {
	if r.Kind != Compute || r.Seq < 1 || r.Seq > int64(len(s.Variants)) {
		return KernelVariant{}
	}
	return s.Variants[r.Seq-1]
}

// StackRecording is a key of Stream.Settings. It is present when the profiler
// recorded Python stacks, which slows the host. All other keys are environment variables.
const StackRecording = "with_stack"

// Set adds an entry to Settings. It ignores an empty value, and entries past a small limit.
func (s *Stream) Set(key, value string) {
	const maxSettings, maxLength = 32, 128
	if value == "" || len(s.Settings) >= maxSettings || max(len(key), len(value)) > maxLength {
		return
	}
	if s.Settings == nil {
		s.Settings = map[string]string{}
	}
	s.Settings[key] = value
}
