package join

import (
	"testing"

	"github.com/stretchr/testify/require"

	"monitord/internal/model"
	"monitord/internal/profile"
)

func TestBacklog_PackingIsLossless(t *testing.T) {
	const steps = 2 * packThreshold
	h := newHarness(profile.MsMonitor, 2)
	var sent []*model.StepSummary
	for step := range int64(steps) {
		m := newStepMessage(0, step)
		addCollective(m, "world", profile.AllReduce, 10*ms, 90*ms).Bytes = step
		h.send(m)
		sent = append(sent, m.Summary)
	}
	require.Empty(t, h.Ranks[0].Queue[steps-1].Summary.Collectives)

	h.reload(t)
	h.Flush(h.emit)
	require.Len(t, h.frames, steps)
	for step, f := range h.frames {
		require.Equal(t, sent[step], f.Ranks[0].StepSummary)
	}
	require.Len(t, h.backlog, 1)
}
