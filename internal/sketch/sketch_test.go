package sketch_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"monitord/internal/codec"
	"monitord/internal/sketch"
	"monitord/internal/stat"
)

func TestSummarize_ExactExceptQuartilesAfterRoundTrip(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var all []time.Duration
		var parts []*sketch.DurationSketch
		var estimated bool
		for _, values := range rapid.SliceOfN(rapid.SliceOfN(rapid.Int64Range(0, 1e11), 2, 50), 1, 4).Draw(t, "parts") {
			var part, loaded sketch.DurationSketch
			exact := rapid.IntRange(0, 60).Draw(t, "exact")
			for _, value := range values {
				part.Add(time.Duration(value), 8, exact)
				all = append(all, time.Duration(value))
			}
			clone := part.Clone()
			part.Add(1, 1, exact)
			saved, err := codec.Marshal(&clone)
			require.NoError(t, err)
			require.NoError(t, codec.Unmarshal(saved, &loaded))
			parts, estimated = append(parts, &loaded), estimated || len(values) > exact
		}
		actual, expected := sketch.Summarize(parts...), stat.Summarize(all)
		require.Equal(t, []any{expected.Count, expected.Min, expected.Max, expected.Sum, expected.Mean},
			[]any{actual.Count, actual.Min, actual.Max, actual.Sum, actual.Mean})
		require.Equal(t, []any{float64(8 * len(all)), expected.Sum, estimated},
			[]any{actual.Bytes, actual.SizedTime, actual.Estimated})
		require.InDelta(t, expected.Std, actual.Std, 1e-6*expected.Std+1e-3)
		require.InDelta(t, expected.Q1, actual.Q1, 0.016*expected.Q1+1.1)
		require.InDelta(t, expected.Median, actual.Median, 0.016*expected.Median+1.1)
		require.InDelta(t, expected.Q3, actual.Q3, 0.016*expected.Q3+1.1)
	})
}
