package daemon

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"

	"monitord/internal/codec"
	"monitord/internal/relay"
)

// startTestRelaySource returns a connected source whose clock is *now.
func startTestRelaySource(t *testing.T, now *time.Time) *relaySource {
	t.Helper()
	settings := relay.DefaultSettings()
	settings.Listen = "127.0.0.1:0"
	consumer, err := relay.NewConsumer(settings, t.TempDir(), zap.NewNop())
	require.NoError(t, err)
	source := startRelaySource(consumer, new(detectionPipeline).recordHeartbeat, func() time.Time { return *now }, zap.NewNop())
	t.Cleanup(source.close)
	require.Eventually(t, func() bool { return consumer.Status().Connected }, testTimeout, time.Millisecond)
	return source
}

func TestRelaySource_NewJobLagsDuringNodeDiscovery(t *testing.T) {
	now := time.Now()
	source := startTestRelaySource(t, &now)
	source.recordHeartbeat(&relay.Envelope{Node: "node001", Job: "running"})
	now = now.Add(nodeDiscoveryDelay)
	for _, job := range []string{"running", "new"} {
		source.recordHeartbeat(&relay.Envelope{Node: "node001", Job: job})
		assert.Equal(t, job == "new", source.isLagging(job), job)
	}
}

func TestRelaySource_NodeLagIsBoundedAndTimeoutMarksJobUnreachable(t *testing.T) {
	now := time.Now()
	source := startTestRelaySource(t, &now)
	lagging, err := codec.Marshal(heartbeat{LaggingJobs: map[string]bool{"llama": true}})
	require.NoError(t, err)
	for elapsed := time.Duration(0); elapsed < 2*maxNodeLag; elapsed += heartbeatInterval {
		source.recordHeartbeat(&relay.Envelope{Node: "node001", Job: "llama", Health: lagging})
		require.Equal(t, elapsed < maxNodeLag, source.isLagging("llama"), elapsed)
		now = now.Add(heartbeatInterval)
	}
	assert.False(t, source.IsJobUnreachable("llama"))
	now = now.Add(unreachableTimeout)
	assert.True(t, source.IsJobUnreachable("llama"))
}
