package stat

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestSummarize(t *testing.T) {
	assert.Equal(t, Summary{Count: 4, Mean: 4, Std: math.Sqrt(38.0 / 3), Min: 1, Q1: 1.75, Median: 3, Q3: 5.25, Max: 9, Sum: 16}, Summarize([]int{9, 1, 4, 2}))
	assert.True(t, math.IsNaN(Summarize([]int{3}).Std))
	assert.Zero(t, Summarize([]int{}))
	assert.Equal(t, 3, Median([]int{9, 1, 4, 2}))
	assert.Zero(t, Median([]int{}))
}

func TestSummarize_EqualsSorting(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 500 {
		values := make([]int64, 1+random.IntN(2000))
		distinctCount := int64(1) << random.IntN(20)
		for i := range values {
			values[i] = random.Int64N(distinctCount)
		}
		sorted := slices.Sorted(slices.Values(values))
		s := Summarize(values)
		assert.Equal(t, []float64{Quantile(sorted, 0), Quantile(sorted, 0.25), Quantile(sorted, 0.5), Quantile(sorted, 0.75), Quantile(sorted, 1)},
			[]float64{s.Min, s.Q1, s.Median, s.Q3, s.Max})
	}
}
