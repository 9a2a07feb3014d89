package advisor

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
)

const (
	// maxReferenceShare is the largest ratio of the reference rank's time to the slower
	// rank's at which an input dimension is specific to the slower rank.
	maxReferenceShare = 0.25
	// minVocabularySize is below any tensor-parallel shard of a language model's
	// vocabulary, and above most hidden sizes.
	minVocabularySize = 15_000
)

// findStageImbalance compares stages by their fastest ranks, so that one slow device makes no stage heavy.
func findStageImbalance(c *check, r *run, candidates []int) []Finding {
	if candidates != nil {
		return nil
	}
	var fastest []*rankSums
	// detailed holds each stage's fastest rank among those whose kernels are known.
	detailed := map[int]*rankSums{}
	for _, stage := range r.groupByStage(c.requiredData) {
		_, best, _ := findExtremes(stage, computeTime, nil)
		fastest = append(fastest, best)
		withKernels := slices.DeleteFunc(slices.Clone(stage), func(s *rankSums) bool { return len(s.named[kernels]) == 0 })
		_, detailed[best.stage], _ = findExtremes(withKernels, computeTime, nil)
	}
	heavy, light, mean := findExtremes(fastest, computeTime, nil)
	most, least := heavy.mean(computeTime), light.mean(computeTime)
	f, significant := c.newFinding(r, most-mean)
	if !significant || most-least <= minGap*mean {
		return nil
	}
	f.Rank, f.Step, f.BestRank, f.Common = heavy.rank, heavy.totals[computeTime].peakStep, light.rank, true
	f.Summary = fmt.Sprintf("Stage %d computes for %s a step, against %s in stage %d.",
		heavy.stage, formatMillis(most), formatMillis(least), light.stage)
	if slower, reference := detailed[heavy.stage], detailed[light.stage]; slower != nil && reference != nil {
		isLastStage := heavy == fastest[len(fastest)-1]
		explainComputeGap(&f, r, slower, reference, isLastStage)
	}
	return []Finding{f}
}

// explainComputeGap names the kernels behind the difference in compute time between two ranks.
func explainComputeGap(f *Finding, r *run, slower, reference *rankSums, isLastStage bool) {
	f.Details = (&check{isWork: true, details: kernels}).listDetails(r, slower, reference)
	gap := slower.mean(computeTime) - reference.mean(computeTime)
	actual, expected := r.meanTimes(shapedKernels, slower), r.meanTimes(shapedKernels, reference)
	dimension, excess := findSpecificDimension(actual, expected)
	if len(expected) == 0 || gap <= 0 || excess < gap/2 {
		return
	}
	subject := fmt.Sprintf("Kernels with an input dimension of %d", dimension)
	if isLastStage && dimension >= minVocabularySize {
		subject = fmt.Sprintf("Vocabulary-sized kernels (an input dimension of %d: the output layer and the loss)", dimension)
		f.Action = "Give the last stage fewer layers, or use a fused or vocabulary-parallel cross-entropy."
	}
	f.Summary += fmt.Sprintf(" %s account for %.0f%% of the gap.", subject, 100*min(excess/gap, 1))
	details := slices.DeleteFunc(diffTimes(actual, expected), func(c Change) bool {
		return c.ChangeMs <= 0 || !slices.Contains(parseDimensions(c.Name), dimension)
	})
	f.Details = details[:min(len(details), maxDetails)]
}

// findSpecificDimension returns the input dimension whose kernels have the largest excess
// time, among the dimensions with negligible time on the reference rank. Both maps are by shaped kernel.
func findSpecificDimension(actual, expected map[string]float64) (dimension int64, excess float64) {
	sumByDimension := func(times map[string]float64) map[int64]float64 {
		sums := map[int64]float64{}
		for _, name := range slices.Sorted(maps.Keys(times)) {
			for _, d := range parseDimensions(name) {
				sums[d] += times[name]
			}
		}
		return sums
	}
	actualSums, expectedSums := sumByDimension(actual), sumByDimension(expected)
	for _, d := range slices.Sorted(maps.Keys(actualSums)) {
		if difference := actualSums[d] - expectedSums[d]; difference >= excess && expectedSums[d] <= maxReferenceShare*actualSums[d] {
			dimension, excess = d, difference
		}
	}
	return dimension, excess
}

// nameShapedKernels gives each kernel a name such as "MatMul [4096,1024;151936,1024]".
func nameShapedKernels(shaped []model.ShapedKernel) []model.NameTime {
	times := make([]model.NameTime, len(shaped))
	for i, kernel := range shaped {
		times[i] = model.NameTime{Name: kernel.Name + " [" + strings.Trim(kernel.Shapes, `"`) + "]", Time: kernel.Time}
	}
	return times
}

// parseDimensions returns the distinct dimensions above 1 in a name from nameShapedKernels.
func parseDimensions(name string) (dimensions []int64) {
	_, shapes, _ := strings.Cut(name, " [")
	for text := range strings.FieldsFuncSeq(shapes, func(c rune) bool { return !unicode.IsDigit(c) }) {
		if d, err := strconv.ParseInt(text, 10, 64); err == nil && d > 1 && !slices.Contains(dimensions, d) {
			dimensions = append(dimensions, d)
		}
	}
	return dimensions
}

// assignExpertGroups treats the members of an all-to-all group as one expert-parallel group.
func (r *run) assignExpertGroups(f *join.Frame) {
	for i := range f.Groups {
		g := &f.Groups[i]
		if !slices.ContainsFunc(g.Ops, func(op join.OpStep) bool { return op.Op == profile.AllToAll }) {
			continue
		}
		for _, member := range g.Members {
			if sums := r.ranks[f.Ranks[member].Rank]; sums != nil {
				sums.expertGroup = cmp.Or(sums.expertGroup, g.Name)
			}
		}
	}
}

// findExpertImbalance compares token counts within each expert-parallel group or, where none is known, each stage.
func findExpertImbalance(c *check, r *run, candidates []int) (findings []Finding) {
	stages := r.groupByStage(c.requiredData)
	for _, stage := range stages {
		groups := map[string][]*rankSums{}
		for _, s := range stage {
			groups[s.expertGroup] = append(groups[s.expertGroup], s)
		}
		for _, name := range slices.Sorted(maps.Keys(groups)) {
			worst, best, mean := findExtremes(groups[name], expertTokens, candidates)
			if worst == nil || worst.mean(expertTokens)-mean <= minGap*mean {
				continue
			}
			f, significant := c.newFinding(r, worst.mean(expertTime)*(1-mean/worst.mean(expertTokens)))
			if !significant {
				continue
			}
			f.Rank, f.Step, f.BestRank = worst.rank, worst.totals[expertTime].peakStep, best.rank
			f.Stage = optionalStage(worst, len(stages))
			f.Summary = fmt.Sprintf("The experts on rank %d receive %.0f tokens a step, against a mean of %.0f over its group of %d ranks.",
				worst.rank, worst.mean(expertTokens), mean, len(groups[name]))
			findings = append(findings, f)
		}
	}
	return findings
}
