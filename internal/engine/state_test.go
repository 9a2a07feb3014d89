package engine_test

import (
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/model"
)

func TestSave_PendingSummariesAreWrittenOnce(t *testing.T) {
	const death = 20
	j := job()
	j.DP = 32
	steps := filterMessages(recordJob("a/b", j), func(index int, m *model.Message) bool { return index < death || m.Source.Rank != 5 })
	undisturbed, h := newHarness(t), newHarness(t)
	for _, h := range []*harness{undisturbed, h} {
		h.playSteps(steps[:death])
		h.advanceClock(time.Second)
	}
	h.save()

	var written []int
	for _, s := range steps[death:][:15] {
		undisturbed.accept(s.messages...)
		h.accept(s.messages...)
		written = append(written, h.save())
	}
	assert.Less(t, slices.Max(written), 2*written[0])

	h.restart()
	h.frames, undisturbed.frames = nil, nil
	for _, h := range []*harness{undisturbed, h} {
		h.advanceClock(time.Minute)
	}
	require.Len(t, h.frames, 15)
	assert.Equal(t, undisturbed.frames, h.frames)
	h.save()
	assert.Equal(t, []string{"job/a/b"}, slices.Collect(maps.Keys(h.saved)))
}
