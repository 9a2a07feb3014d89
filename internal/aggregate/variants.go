package aggregate

import (
	"cmp"
	"slices"
	"time"

	"monitord/internal/model"
	"monitord/internal/profile"
)

// maxShapedKernels bounds StepSummary.ShapedKernels.
const maxShapedKernels = 48

// addKernelVariants sets the summary's ShapedKernels and ExpertTokens, if the stream records input shapes.
func (agg *Aggregator) addKernelVariants(records []profile.Record, summary *model.StepSummary) {
	if len(agg.stream.Variants) == 0 {
		return
	}
	type key struct{ name, shapes profile.Name }
	indexes := map[key]int{}
	var kernels []model.ShapedKernel
	for i := range records {
		r := &records[i]
		variant := agg.stream.VariantOf(r)
		if variant.Shapes == 0 {
			continue
		}
		summary.ExpertTokens += variant.ExpertTokens
		index, known := indexes[key{r.Name, variant.Shapes}]
		if !known {
			index = len(kernels)
			indexes[key{r.Name, variant.Shapes}] = index
			names := &agg.stream.Names
			kernels = append(kernels, model.ShapedKernel{Name: names.Text(r.Name), Shapes: names.Text(variant.Shapes)})
		}
		kernels[index].Time += time.Duration(r.Duration())
	}
	slices.SortFunc(kernels, func(a, b model.ShapedKernel) int {
		return cmp.Or(cmp.Compare(b.Time, a.Time), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Shapes, b.Shapes))
	})
	summary.ShapedKernels = slices.Clone(kernels[:min(len(kernels), maxShapedKernels)])
}
