package alert

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func atStep(step int64) Position { return Position{Step: step, Time: step * 1e9} }

func TestTracker_RecordsOnlyMaterialChanges(t *testing.T) {
	var tracker Tracker
	raise := func(step int64, severity Severity, ranks ...int) []Alert {
		finding := Alert{Kind: SlowRank, Severity: severity, Ranks: ranks, LostFraction: float64(step) / 100}
		tracker.Raise("key", finding, atStep(step-2), atStep(step))
		return tracker.TakeChanges()
	}
	first := raise(10, Warning, 3)
	require.Len(t, first, 1)
	assert.Empty(t, raise(11, Warning, 3))
	assert.Len(t, raise(12, Critical, 3), 1)
	assert.Empty(t, raise(13, Warning, 3), "severity never decreases")
	assert.Len(t, raise(14, Warning, 3, 4), 1)

	a := tracker.Alerts()[0]
	assert.Equal(t, []any{first[0].ID, Critical, 0.14}, []any{a.ID, a.Severity, a.LostFraction})
	assert.Equal(t, []int64{8, 10, 14}, []int64{a.FirstStep, a.DetectedStep, a.LastStep})
}

func TestTracker_AmendKeepsIDAndRecordsChange(t *testing.T) {
	var tracker Tracker
	tracker.Amend("key", Alert{Kind: SlowRank, Severity: Warning, Ranks: []int{3}}, atStep(8), atStep(10))
	tracker.Amend("key", Alert{Kind: SlowRank, Severity: Warning, Ranks: []int{3}, Cause: "MatMul"}, atStep(9), atStep(10))
	changes := tracker.TakeChanges()
	require.Len(t, changes, 2)
	assert.Equal(t, []any{changes[0].ID, "MatMul", int64(8)}, []any{changes[1].ID, changes[1].Cause, changes[1].FirstStep})
}

func TestTracker_RecurrenceWithSameOnsetGetsNewID(t *testing.T) {
	var tracker Tracker
	for range 2 {
		tracker.Raise("key", Alert{Kind: Hang}, atStep(5), atStep(5))
		tracker.Resolve("key", "ended", atStep(5))
	}
	changes := tracker.TakeChanges()
	require.Len(t, changes, 4)
	assert.Equal(t, changes[0].ID, changes[1].ID)
	assert.NotEqual(t, changes[0].ID, changes[2].ID)
	assert.True(t, changes[1].Time.After(changes[0].Time))
}

func TestTracker_BoundsResolvedAlerts(t *testing.T) {
	var tracker Tracker
	for step := range int64(maxResolved + 10) {
		tracker.Raise("key", Alert{Kind: Loss}, atStep(step), atStep(step))
		tracker.Resolve("key", "ended", atStep(step))
	}
	require.Len(t, tracker.Alerts(), maxResolved)
	assert.EqualValues(t, 10, tracker.Alerts()[0].FirstStep)
}

func TestTracker_DropsNonFiniteNumbers(t *testing.T) {
	var tracker Tracker
	numbers := map[string]float64{"finite": 1, "nan": math.NaN(), "infinite": math.Inf(-1)}
	tracker.Raise("key", Alert{Evidence: Evidence{Numbers: numbers}}, atStep(1), atStep(1))
	assert.Equal(t, map[string]float64{"finite": 1}, tracker.Alerts()[0].Evidence.Numbers)
}
