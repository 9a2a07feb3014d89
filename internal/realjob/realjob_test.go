package realjob

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
)

func TestGenerate_CoversEveryApplicablePair(t *testing.T) {
	const pairCount = 122
	pairs := make(map[string]bool)
	for _, spec := range Generate(1, pairCount, Layouts, Scenarios, []int{1, 3, 5}) {
		pairs[spec.Layout+" "+spec.Scenario] = true
		assert.Equal(t, spec.Variant == "", len(spec.Faults) > 0, spec.Name)
		for _, fault := range spec.Faults {
			assert.Equal(t, spec.Scenario == "from-start", fault.FirstStep == 0, spec.Name)
			assert.Equal(t, spec.Scenario == "recovery", fault.EndStep < spec.Steps, spec.Name)
		}
	}
	assert.Len(t, pairs, pairCount)
}

func TestScore(t *testing.T) {
	spec := Spec{Steps: 20, Faults: []Fault{{Kind: "loader", Rank: 2, EndStep: 20}}}
	newAlert := func(cause string, ranks ...int) alert.Alert {
		return alert.Alert{Kind: alert.SlowRank, Severity: alert.Warning, Bound: alert.HostBound, Cause: cause, Ranks: ranks}
	}
	correct := newAlert("dataloader", 2)
	for name, test := range map[string]struct {
		alerts                              []alert.Alert
		errorCount, missedCount, falseCount int
	}{
		"correct":         {[]alert.Alert{correct, {Kind: alert.Blind, Severity: alert.Info}}, 0, 0, 0},
		"no alert":        {nil, 1, 1, 0},
		"wrong cause":     {[]alert.Alert{newAlert("dispatch", 2)}, 1, 0, 0},
		"a healthy rank":  {[]alert.Alert{newAlert("dataloader", 1, 2)}, 1, 0, 1},
		"another warning": {[]alert.Alert{correct, {Kind: alert.Stall, Severity: alert.Warning}}, 1, 0, 0},
	} {
		result := Score(spec, test.alerts)
		assert.Equal(t, []int{test.errorCount, test.missedCount, test.falseCount},
			[]int{len(result.Errors), result.MissedRanks, result.FalseRanks}, name)
	}
}

func TestRecord_WritesTracesAndLabels(t *testing.T) {
	if _, err := exec.LookPath("torchrun"); err != nil {
		t.Skip("PyTorch is not installed: torchrun is not on PATH")
	}
	var specs []Spec
	for _, layout := range []string{"expert", "interleaved-dp", "tp-fsdp"} {
		spec := NewSpec(1, layout, "healthy", 1)
		spec.Ranks, spec.GroupSize, spec.Steps, spec.Wait, spec.WorkMs = 4, 2, 2, 0, 10
		specs = append(specs, spec)
	}
	directory := t.TempDir()
	require.NoError(t, Record(t.Context(), specs, directory, len(specs), t.Output()))

	labels, err := ReadLabels(directory)
	require.NoError(t, err)
	require.Len(t, labels, len(specs))
	for _, label := range labels {
		traces, err := filepath.Glob(filepath.Join(label.Directory, "*.pt.trace.json.gz"))
		require.NoError(t, err)
		assert.Len(t, traces, label.Ranks, label.Name)
	}
}
