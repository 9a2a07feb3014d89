package sim

import (
	"fmt"
	"hash/fnv"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"time"
)

// maxAttempts bounds the rejection sampling of a job that fits a scenario.
const maxAttempts = 1000

// Scenarios lists the names that Generate and WithScenario accept.
func Scenarios() []string {
	names := make([]string, len(scenarios))
	for i := range scenarios {
		names[i] = scenarios[i].name
	}
	return names
}

// Generate returns a random job, of 2 to 1,024 ranks, with the scenario. It rejects
// jobs in which the fault costs less than the scenario's minimum.
func Generate(scenario string, seed uint64) (Job, error) {
	return generateUntilValid(scenario, seed, func(g *generator) { g.drawLayout() })
}

// WithScenario returns j with the scenario added, at ranks and steps drawn from its
// seed. Steps, if it is zero, is set to the scenario's length.
func (j Job) WithScenario(scenario string) (Job, error) {
	return generateUntilValid(scenario, j.Seed, func(g *generator) {
		g.Job = j
		g.Faults = slices.Clone(j.Faults)
	})
}

func generateUntilValid(name string, seed uint64, base func(*generator)) (Job, error) {
	index := slices.Index(Scenarios(), name)
	if index < 0 {
		return Job{}, fmt.Errorf("no scenario is called %q; choose from %s", name, strings.Join(Scenarios(), ", "))
	}
	hash := fnv.New64a()
	hash.Write([]byte(name))
	random := rand.New(rand.NewPCG(seed, hash.Sum64()))
	for range maxAttempts {
		g := &generator{Rand: random}
		base(g)
		start, steps := g.Start, g.Steps
		g.Job = g.withDefaults()
		g.Start = start
		g.onset = g.Steps / 2
		if steps == 0 {
			g.onset = g.uniformInt(14, 24)
			g.Steps = g.onset + scenarios[index].steps
		}
		if scenarios[index].add(g) && (g.minLoss == 0 || g.Label().LostFraction >= g.minLoss) {
			return g.Job, nil
		}
	}
	return Job{}, fmt.Errorf("scenario %s does not fit the job's layout", name)
}

// generator holds a job under construction, and its random source.
type generator struct {
	Job
	*rand.Rand
	// onset is the step at which a fault begins.
	onset int
	// minLoss is the share of step time that the fault must cost.
	minLoss float64
}

func (g *generator) bernoulli(p float64) bool { return g.Float64() < p }

func (g *generator) uniformInt(low, high int) int { return low + g.IntN(high-low+1) }

// logUniform is uniform on a logarithmic scale, so that mild values are common.
func (g *generator) logUniform(low, high float64) float64 {
	return low * math.Pow(high/low, g.Float64())
}

func (g *generator) drawDuration(low, high float64) time.Duration {
	return time.Duration(g.logUniform(low, high) * float64(g.StepTime))
}

func (g *generator) choose(values ...int) int { return values[g.IntN(len(values))] }

func (g *generator) drawRank() []int { return []int{g.IntN(g.Ranks())} }

func (g *generator) drawHost() []int {
	var ranks []int
	first := g.IntN(g.Ranks()) / g.RanksPerHost * g.RanksPerHost
	for rank := first; rank < min(first+g.RanksPerHost, g.Ranks()); rank++ {
		ranks = append(ranks, rank)
	}
	return ranks
}

// stageSize returns the number of ranks in a stage.
func (g *generator) stageSize() int { return g.TP * g.DP }

// sizeWeights are the probabilities, in percent, of 2, 4, 8 and so on to 1,024 ranks.
var sizeWeights = []int{8, 15, 27, 21, 12, 9, 4, 2, 1, 1}

func (g *generator) drawLayout() {
	size, percentile := 2, g.IntN(100)
	for _, share := range sizeWeights {
		percentile -= share
		if percentile < 0 {
			break
		}
		size *= 2
	}
	g.Seed = g.Uint64()
	for g.TP = size + 1; g.TP*max(g.PP, 1) > size; {
		g.TP, g.PP = g.choose(1, 1, 2, 2, 4, 8), g.choose(1, 1, 1, 2, 2, 4)
	}
	g.DP = size / g.TP / g.PP
	if g.DP%4 == 0 && g.bernoulli(0.15) {
		g.DP = g.DP / 4 * 3
	}
	g.Layers, g.Microbatches = g.uniformInt(2, 4), g.choose(1, 1, 2)
	if g.PP > 1 {
		g.Layers, g.Microbatches = g.uniformInt(1, 2), g.uniformInt(g.PP, g.PP+3)
	}
	g.StepTime = time.Duration(g.logUniform(0.1, 3) * float64(time.Second)).Round(time.Millisecond)
	g.GPipe, g.BatchedSends, g.PairGroups = g.bernoulli(0.4), g.bernoulli(0.4), g.bernoulli(0.5)
	g.Reduction = Reduction(g.IntN(3))
	g.Experts = g.DP > 1 && g.bernoulli(0.12)
	g.RunAhead = g.bernoulli(0.25)
	g.HostLoad, g.CommLoad, g.Jitter = g.logUniform(0.05, 0.5), g.logUniform(0.5, 2), g.logUniform(0.01, 0.06)

	random := newRandom(g.Seed, layoutSeed)
	if g.PP > 1 && random.uniform() < 0.3 {
		g.Chunks, g.Layers, g.GPipe = 2, 1, false
	}
	g.JobWideReduction = g.PP > 1 && random.uniform() < 0.3
	if g.Reduction != AfterBackward {
		g.Contention = 0.25 * random.uniform()
	}
	if random.uniform() < 0.5 {
		g.HostNoise = 0.005 * random.uniform()
	}
	if size <= 16 && random.uniform() < 0.2 { // Deep models are slow to simulate.
		g.Layers *= 6
	}
}
