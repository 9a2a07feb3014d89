package sink_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/sink"
	"monitord/sink/internal/sinktest"
)

var now = time.Unix(1700000000, 0).UTC()

func TestIsSilenced_Matching(t *testing.T) {
	isSilenced := func(hosts []string, silences ...sink.Silence) bool {
		for i := range silences {
			silences[i].Until = now.Add(time.Second)
		}
		var set sink.SilenceSet
		set.Configure(silences)
		return set.IsSilenced(new(sinktest.NewCriticalAlert(func(a *alert.Alert) { a.Hosts = hosts })), now)
	}
	assert.True(t, isSilenced(nil, sink.Silence{Job: "llama-70b", Kind: alert.SlowRank}))
	assert.False(t, isSilenced(nil, sink.Silence{Job: "llama-70b", Kind: alert.Hang}))
	assert.False(t, isSilenced(nil, sink.Silence{Job: "llama"}))
	assert.False(t, isSilenced(nil, sink.Silence{Host: "*"}))
	assert.False(t, isSilenced([]string{"a", "b"}, sink.Silence{Host: "a"}))
	assert.True(t, isSilenced([]string{"a", "b"}, sink.Silence{Host: "a"}, sink.Silence{Host: "b"}))
}

func TestSilenceSet_AddRestoreAndRemove(t *testing.T) {
	var set, restored sink.SilenceSet
	_, err := set.Add(sink.Silence{Host: "a", Until: now}, now)
	require.ErrorContains(t, err, "in the past")
	added, err := set.Add(sink.Silence{Host: "a", Until: now.Add(time.Hour)}, now)
	require.NoError(t, err)
	state, err := set.Save()
	require.NoError(t, err)
	for key, value := range state {
		require.NoError(t, restored.Load(key, value))
	}
	assert.Equal(t, []sink.Silence{added}, restored.List(now))
	assert.Empty(t, restored.List(added.Until))

	restored.Configure([]sink.Silence{{Job: "*", Until: added.Until}})
	require.ErrorContains(t, restored.Remove("config-1"), "configuration file")
	require.NoError(t, restored.Remove(added.ID))
	require.ErrorContains(t, restored.Remove(added.ID), "no silence")
	assert.Len(t, restored.List(now), 1)
}
