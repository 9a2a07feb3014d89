// Package realjob generates, runs and scores real PyTorch jobs with injected faults.
// The jobs' source is in the python directory, and contains no monitord code.
package realjob

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
)

// Layouts lists the parallel layouts. The suffix "-dp" adds data-parallel replicas to a pipeline.
var Layouts = []string{
	"ddp", "ddp-accum", "fsdp", "hsdp", "tp-fsdp", "1f1b", "1f1b-dp", "interleaved", "interleaved-dp", "expert",
}

// Scenarios lists the faults and, from "healthy" on, the workloads in which no rank is at fault.
var Scenarios = []string{
	"forward", "backward", "loader", "gc", "gil", "from-start", "two-ranks", "recovery",
	"healthy", "heavy-stage", "uneven", "checkpoint", "evaluation",
}

// Fault delays one rank in the steps [FirstStep, EndStep), counted from zero like the profiler's steps.
type Fault struct {
	// Kind is "forward", "backward", "loader", "gc" or "gil".
	Kind string `json:"kind"`
	Rank int    `json:"rank"`
	// DelayMs is the time added to each step. The cost of "gil" depends on the layout instead.
	DelayMs   float64 `json:"delay_ms"`
	FirstStep int     `json:"first_step"`
	EndStep   int     `json:"end_step"`
}

// Spec describes one job. It is both the job's input and its label.
type Spec struct {
	Name string `json:"name"`
	// Directory receives the traces and the log.
	Directory string `json:"directory"`
	Seed      uint32 `json:"seed"`
	Layout    string `json:"layout"`
	Scenario  string `json:"scenario"`
	// Device is "cpu", with gloo, or "cuda", with NCCL.
	Device string `json:"device"`
	Ranks  int    `json:"ranks"`
	// GroupSize is the size of the shard, tensor or expert group, or the pipeline's depth.
	GroupSize    int `json:"group_size"`
	Layers       int `json:"layers"`
	Microbatches int `json:"microbatches"`
	// WorkMs is a healthy rank's operator time per step.
	WorkMs float64 `json:"work_ms"`
	Steps  int     `json:"steps"`
	// torch.profiler cycles through Wait steps, one warm-up step and Window recorded steps.
	// A Window of zero disables it.
	Window       int  `json:"window"`
	Wait         int  `json:"wait"`
	RecordShapes bool `json:"record_shapes"`
	// Annotate wraps checkpoints and evaluations in profiler ranges.
	Annotate bool `json:"annotate"`
	// Log makes the last rank write train.log.
	Log bool `json:"log"`
	// Variant is the Scenario of a job without faults, or empty.
	Variant string `json:"variant"`
	// TaskInterval is the number of steps between checkpoints or evaluations.
	TaskInterval int     `json:"task_interval"`
	Faults       []Fault `json:"faults"`
}

// IsPipeline reports whether layout has pipeline stages.
func IsPipeline(layout string) bool {
	return strings.HasPrefix(layout, "1f1b") || strings.HasPrefix(layout, "interleaved")
}

// isApplicable reports whether scenario has one correct verdict in layout. In a pipeline without
// replicas, a rank that is slow from the first step is indistinguishable from a heavy stage.
func isApplicable(layout, scenario string) bool {
	switch scenario {
	case "heavy-stage":
		return IsPipeline(layout)
	case "from-start":
		return !IsPipeline(layout) || strings.HasSuffix(layout, "-dp")
	default:
		return true
	}
}

// Generate returns count jobs. It covers every applicable pair of layout and scenario, in random
// order, before it repeats one. Each job's window is drawn from windows.
func Generate(seed uint64, count int, layouts, scenarios []string, windows []int) []Spec {
	random := rand.New(rand.NewPCG(seed, 0))
	var pairs [][2]string
	for _, layout := range layouts {
		for _, scenario := range scenarios {
			if isApplicable(layout, scenario) {
				pairs = append(pairs, [2]string{layout, scenario})
			}
		}
	}
	if len(pairs) == 0 {
		return nil
	}
	random.Shuffle(len(pairs), func(i, j int) { pairs[i], pairs[j] = pairs[j], pairs[i] })
	specs := make([]Spec, count)
	for i := range specs {
		pair := pairs[i%len(pairs)]
		specs[i] = NewSpec(random.Uint32(), pair[0], pair[1], choose(random, windows...))
	}
	return specs
}

// NewSpec draws a job's sizes and faults from seed. The caller sets Directory.
func NewSpec(seed uint32, layout, scenario string, window int) Spec {
	random := rand.New(rand.NewPCG(uint64(seed), 1))
	spec := Spec{
		Name: fmt.Sprintf("%s_%s_w%d_%d", layout, scenario, window, seed),
		Seed: seed, Layout: layout, Scenario: scenario, Device: "cpu",
		Layers: choose(random, 2, 3), Microbatches: 1, WorkMs: float64(160 + random.IntN(100)),
		Window: window, Wait: random.IntN(2), TaskInterval: choose(random, 7, 9, 11),
		RecordShapes: random.IntN(4) == 0, Annotate: random.IntN(2) == 0, Log: random.IntN(3) == 0,
	}
	spec.drawSizes(random)
	spec.drawFaults(random)
	return spec
}

func (s *Spec) drawSizes(random *rand.Rand) {
	s.Ranks, s.GroupSize = choose(random, 4, 4, 4, 4, 6, 8), 2
	switch s.Layout {
	case "ddp-accum":
		s.Microbatches = choose(random, 2, 4)
	case "1f1b", "interleaved":
		s.Ranks, s.GroupSize, s.Microbatches = 4, 4, 4
	case "1f1b-dp", "interleaved-dp":
		s.Microbatches = 4
		if s.Ranks == 8 {
			s.GroupSize = choose(random, 2, 4)
		}
	case "expert":
		s.GroupSize = choose(random, 2, s.Ranks)
	}
}

// drawFaults sets Steps and Faults. Onsets are drawn in recorded steps, so that every
// window size records the same number of healthy and faulty steps.
func (s *Spec) drawFaults(random *rand.Rand) {
	onset, recordedSteps := 6+random.IntN(3), 15
	if s.Window == 0 {
		onset, recordedSteps = 12+random.IntN(4), 36
	}
	end := recordedSteps
	kinds := []string{choose(random, "forward", "backward", "loader")}
	switch s.Scenario {
	case "forward", "backward", "loader", "gc", "gil":
		kinds[0] = s.Scenario
	case "from-start":
		onset = 0
	case "two-ranks":
		kinds = append(kinds, choose(random, "forward", "backward", "loader"))
	case "recovery":
		recordedSteps += 15
	default:
		s.Variant, kinds = s.Scenario, nil
	}
	s.Steps = s.stepAt(recordedSteps-1) + 1
	ranks := random.Perm(s.Ranks)
	for i, kind := range kinds {
		fault := Fault{Kind: kind, Rank: ranks[i], EndStep: s.stepAt(end-1) + 1}
		fault.DelayMs = float64(int(s.WorkMs * (0.3 + 0.7*random.Float64())))
		if onset > 0 {
			fault.FirstStep = s.stepAt(onset)
		}
		s.Faults = append(s.Faults, fault)
	}
	slices.SortFunc(s.Faults, func(a, b Fault) int { return a.Rank - b.Rank })
}

// stepAt returns the number of the recorded step with the given index.
func (s *Spec) stepAt(index int) int {
	if s.Window == 0 {
		return index
	}
	return index + (index/s.Window+1)*(s.Wait+1)
}

func choose[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }
