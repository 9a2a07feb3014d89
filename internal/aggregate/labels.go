package aggregate

import (
	"cmp"
	"hash/fnv"
	"slices"
	"strings"
	"time"

	"monitord/internal/model"
	"monitord/internal/profile"
)

// maxLabelBytes is the length to which names are truncated in a summary.
const maxLabelBytes = 120

// cause is a kind of host activity that can stall the device. Where two overlap, the idle time is
// attributed to the lower value.
type cause uint8

const (
	causeGC cause = iota
	causeCheckpoint
	causeEval
	causeLoader
	causeCompile
	causeMemory
	causeSync
	noCause
)

// causeKeywords holds each cause's name, and the substrings that identify it in a name that is lower-cased
// and has no underscores or spaces.
var causeKeywords = [noCause]struct {
	name  string
	words []string
}{
	causeGC:         {model.CauseGC, []string{"pythongc", "garbagecollect", "gc.collect"}},
	causeCheckpoint: {model.CauseCheckpoint, []string{"savecheckpoint", "saveckpt", "checkpointsave", "checkpoint.save", "torch.save"}},
	causeEval:       {model.CauseEval, []string{"evaluation", "evalstep", "validation", "evalloop"}},
	causeLoader:     {model.CauseLoader, []string{"dataloader", "dataloading", "getbatch", "nextbatch", "batchgenerator", "getnext"}},
	causeCompile:    {model.CauseCompile, []string{"opcompile", "dynamotimed", "compileinner", "moduleload"}},
	causeMemory: {model.CauseMemory, []string{
		"rtmalloc", "rtfree", "cudamalloc", "cudafree", "hipmalloc", "hipfree", "cumemcreate", "cumemrelease", "emptycache",
	}},
	causeSync: {model.CauseSync, []string{"synchronize", "aten::item", "localscalardense"}},
}

var separators = strings.NewReplacer("_", "", " ", "")

func causeOf(name string) cause {
	normalized := separators.Replace(strings.ToLower(name))
	switch normalized {
	case "gc":
		return causeGC
	case "eval", "evaluate", "validate":
		return causeEval
	case "aclopcompileandexecute", "aclopcompileandexecutev2":
		return noCause // Every call has this name; an actual compilation is a nested opCompile.
	case "checkpoint":
		return causeCheckpoint
	}
	for c, known := range causeKeywords {
		if slices.ContainsFunc(known.words, func(keyword string) bool { return strings.Contains(normalized, keyword) }) {
			return cause(c)
		}
	}
	return noCause
}

// label is a normalized name, as it appears in summaries, and its classification.
type label struct {
	text  string
	hash  uint64
	index int
	cause cause
	// issuesComm is set for an operator that only issues a collective, and waitsForComm for one that
	// issues or waits for one.
	issuesComm, waitsForComm bool
	// runsHooks is set for the autograd engine's wrapper of a node, whose hooks can wait for collectives.
	runsHooks bool
	// isNative is set for an operator with a C++ namespace, as opposed to a Python autograd function.
	isNative bool
	// isOptimizer is set for a kernel name that contains one of optimizerKeywords.
	isOptimizer bool
}

// labelCache memoizes the label of each name.
type labelCache struct {
	byName []*label
	byText map[string]*label
}

func (s *stepSummarizer) lookupLabel(name profile.Name) *label {
	if int(name) < len(s.byName) && s.byName[name] != nil {
		return s.byName[name]
	}
	if int(name) >= len(s.byName) {
		s.byName = append(s.byName, make([]*label, int(name)+1-len(s.byName))...)
	}
	s.byName[name] = s.internLabel(s.names.Text(name))
	return s.byName[name]
}

func (l *labelCache) internLabel(name string) *label {
	text := strings.TrimPrefix(name, "void ")
	if len(text) > maxLabelBytes {
		text = strings.ToValidUTF8(text[:maxLabelBytes], "") + "..."
	}
	if known := l.byText[text]; known != nil {
		return known
	}
	if l.byText == nil {
		l.byText = make(map[string]*label)
	}
	issuesComm := strings.HasPrefix(text, "c10d::") || text == "record_param_comms"
	hash := fnv.New64a()
	_, _ = hash.Write([]byte(text))
	l.byText[text] = &label{
		text: text, hash: hash.Sum64(), index: len(l.byText), cause: causeOf(text),
		issuesComm:   issuesComm,
		waitsForComm: issuesComm || strings.Contains(text, "c10d_functional") || strings.Contains(text, "wait_tensor"),
		runsHooks:    strings.HasPrefix(text, "autograd::engine::"),
		isNative:     strings.Contains(text, "::"),
		isOptimizer:  isOptimizerKernel(text),
	}
	return l.byText[text]
}

// timeAccumulator sums time by label.
type timeAccumulator struct {
	sums []model.NameTime
	used []*label
}

func (t *timeAccumulator) add(l *label, nanos int64) {
	if l.index >= len(t.sums) {
		t.sums = append(t.sums, make([]model.NameTime, l.index+1-len(t.sums))...)
	}
	sum := &t.sums[l.index]
	if sum.Count == 0 {
		t.used = append(t.used, l)
	}
	sum.Count++
	sum.Time += time.Duration(nanos)
}

func (t *timeAccumulator) hashNames() (hash uint64) {
	for _, l := range t.used {
		hash += l.hash
	}
	return hash
}

// takeLargest returns up to limit sums in descending order, and resets the accumulator.
func (t *timeAccumulator) takeLargest(limit int) []model.NameTime {
	if len(t.used) == 0 {
		return nil
	}
	slices.SortFunc(t.used, func(a, b *label) int {
		if order := cmp.Compare(t.sums[b.index].Time, t.sums[a.index].Time); order != 0 {
			return order
		}
		return cmp.Compare(a.text, b.text)
	})
	top := make([]model.NameTime, min(limit, len(t.used)))
	for i, l := range t.used[:len(top)] {
		top[i] = t.sums[l.index]
		top[i].Name = l.text
	}
	t.reset()
	return top
}

func (t *timeAccumulator) reset() {
	for _, l := range t.used {
		t.sums[l.index] = model.NameTime{}
	}
	t.used = t.used[:0]
}
