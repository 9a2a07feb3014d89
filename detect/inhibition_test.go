package detect

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"monitord/internal/alert"
	"monitord/internal/profile"
)

// fixedLevel is a detector with a constant level.
type fixedLevel struct {
	kind  alert.Kind
	level Level
}

func (d fixedLevel) Kind() alert.Kind { return d.kind }
func (d fixedLevel) Level() Level     { return d.level }
func (fixedLevel) Observe(*Context)   {}

func TestIsInhibited(t *testing.T) {
	const onsetStep = 100
	newFiring := func(kind alert.Kind, severity alert.Severity, firstStep int64) *alert.Alert {
		return &alert.Alert{Kind: kind, Severity: severity, FirstStep: firstStep}
	}
	for name, c := range map[string]struct {
		target   alert.Kind
		firing   *alert.Alert
		detector fixedLevel
		expected bool
	}{
		"nothing fires":         {target: alert.StepRegression},
		"slow rank fires":       {target: alert.StepRegression, firing: newFiring(alert.SlowRank, alert.Warning, 1), expected: true},
		"slow rank notice":      {target: alert.StepRegression, firing: newFiring(alert.SlowRank, alert.Info, 1)},
		"slow link accumulates": {target: alert.StepRegression, detector: fixedLevel{alert.SlowLink, Accumulating}, expected: true},
		"simultaneous stall":    {target: alert.StepRegression, firing: newFiring(alert.Stall, alert.Warning, 97), expected: true},
		"earlier stall":         {target: alert.StepRegression, firing: newFiring(alert.Stall, alert.Warning, 10)},
		"stall in a regression": {target: alert.Stall, firing: newFiring(alert.StepRegression, alert.Warning, 1), expected: true},
		"slow rank accumulates": {target: alert.Imbalance, detector: fixedLevel{alert.SlowRank, Accumulating}},
		"slow rank is detected": {target: alert.Imbalance, detector: fixedLevel{alert.SlowRank, Detected}, expected: true},
		"kind without a rule":   {target: alert.SlowRank, firing: newFiring(alert.StepRegression, alert.Warning, 1)},
	} {
		job := NewJobState("job")
		if c.firing != nil {
			job.Tracker.Firing = map[string]*alert.Alert{"key": c.firing}
		}
		context := Context{Job: &job, Detectors: []Detector{c.detector}}
		assert.Equal(t, c.expected, context.IsInhibited(c.target, onsetStep), name)
	}
}

func TestRaise_FeedWithBoundTakesOwnership(t *testing.T) {
	job := NewJobState("job")
	collectives, kernels := Context{Job: &job, Feed: profile.Inspector}, Context{Job: &job, Feed: profile.Kineto}
	collectives.Raise("key", alert.Alert{Bound: alert.UnknownBound}, alert.Position{})
	id := collectives.Firing("key").ID

	kernels.Raise("key", alert.Alert{Bound: alert.HostBound}, alert.Position{})
	collectives.Raise("key", alert.Alert{Bound: alert.UnknownBound}, alert.Position{})
	collectives.Resolve("key", "recovered")
	assert.Equal(t, []any{id, alert.HostBound}, []any{kernels.Firing("key").ID, kernels.Firing("key").Bound})

	kernels.Resolve("key", "recovered")
	assert.Nil(t, kernels.Firing("key"))
}
