package driver_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
)

func TestSlowRank_DifferentCausesOnOneNodeAreSeparateAlerts(t *testing.T) {
	alerts := filterAboveInfo(runDetectors(8, 40, 0.005, func(rank, step int, w *work) {
		editFrom(20, func(w *work) { w.loader += 40 }, 1)(rank, step, w)
		editFrom(20, func(w *work) { w.pause += 40 }, 2)(rank, step, w)
	}))
	causes := make(map[string][]int)
	for _, a := range alerts {
		causes[a.Cause] = a.Ranks
	}
	assert.Equal(t, map[string][]int{"dataloader": {1}, "gc": {2}}, causes)
}

func TestSlowRank_UnevenBatchesDoNotHideSlowLoader(t *testing.T) {
	alerts := filterAboveInfo(runDetectors(8, 30, 0.15, editFrom(20, func(w *work) { w.loader += 30 }, 3)))
	require.Len(t, alerts, 1)
	assert.Equal(t, []any{[]int{3}, "dataloader"}, []any{alerts[0].Ranks, alerts[0].Cause})
	assert.LessOrEqual(t, alerts[0].DetectedStep, int64(23))
}

func TestImbalance_ResolvesWhenBatchesBecomeEven(t *testing.T) {
	alerts := runDetectors(4, 200, 0.005, func(rank, step int, w *work) {
		if step < 40 && step%4 == rank {
			throttle(1.3)(w)
		}
	})
	index := slices.IndexFunc(alerts, func(a alert.Alert) bool { return a.Kind == alert.Imbalance })
	require.GreaterOrEqual(t, index, 0)
	assert.Equal(t, []any{"uneven batches", alert.Resolved}, []any{alerts[index].Cause, alerts[index].State})
}
