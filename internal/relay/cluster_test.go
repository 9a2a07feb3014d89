package relay

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/stretchr/testify/require"
)

// startServers starts one JetStream server, or a cluster, and returns a hub's settings for it.
func startServers(t *testing.T, count int) ([]*server.Server, Settings) {
	t.Helper()
	var routes, urls []string
	for range count {
		routes = append(routes, "nats://"+freeAddr(t))
	}
	var servers []*server.Server
	for i := range count {
		options := &server.Options{
			ServerName: fmt.Sprint("s", i), Host: "127.0.0.1", Port: server.RANDOM_PORT,
			JetStream: true, StoreDir: t.TempDir(), NoSigs: true, NoLog: true,
		}
		if count > 1 {
			host, port, err := Settings{Listen: routes[i]}.listenAddress()
			require.NoError(t, err)
			options.Cluster = server.ClusterOpts{Name: "test", Host: host, Port: port}
			options.Routes = server.RoutesFromStr(strings.Join(routes, ","))
		}
		s, err := server.NewServer(options)
		require.NoError(t, err)
		s.Start()
		t.Cleanup(func() {
			s.Shutdown()
			s.WaitForShutdown()
		})
		require.True(t, s.ReadyForConnections(testTimeout))
		servers, urls = append(servers, s), append(urls, s.ClientURL())
	}
	settings := DefaultSettings()
	settings.URL, settings.MaxMiB = strings.Join(urls, ","), 16
	return servers, settings
}

func TestRelay_LeaderFailureThenHubRestart(t *testing.T) {
	t.Parallel()
	servers, settings := startServers(t, 3)
	h := startHub(t, settings, t.TempDir(), nil)
	n := startNode(t, settings.URL, t.TempDir(), settings)
	n.send("job", makeMessages(0, 100)...)
	h.requireMessages(makeMessages(0, 50)...)
	h.commit()

	n.send("job", makeMessages(100, 200)...)
	var leader int
	waitUntil(t, func() bool {
		leader = slices.IndexFunc(servers, func(s *server.Server) bool {
			return s.JetStreamIsStreamLeader(server.DEFAULT_GLOBAL_ACCOUNT, streamName)
		})
		return leader >= 0
	})
	servers[leader].Shutdown()
	n.send("job", makeMessages(200, 300)...)
	h.requireMessages(makeMessages(50, 250)...)
	h.commit()
	h.requireMessages(makeMessages(250, 260)...)
	h.stop()

	h = startHub(t, settings, t.TempDir(), h.state)
	h.requireMessages(makeMessages(250, 300)...)
	require.Zero(t, h.Status().Lost)
}

func TestConsumer_PartitionsJobsAfterHubCountChange(t *testing.T) {
	t.Parallel()
	_, settings := startServers(t, 1)
	require.ErrorIs(t, Probe(t.Context(), settings.URL, settings), errNoHub)
	n := startNode(t, settings.URL, t.TempDir(), settings)
	var shares [2][]string
	for _, job := range makeMessages(0, 20) {
		n.send(job, job)
		shares[partitionOf(job)%2] = append(shares[partitionOf(job)%2], job)
	}
	alone := startHub(t, settings, t.TempDir(), nil)
	alone.requireMessages(makeMessages(0, 20)...)
	alone.stop()

	settings.Hubs = 2
	for index, share := range shares {
		require.NotEmpty(t, share)
		settings.HubIndex = index
		startHub(t, settings, t.TempDir(), nil).requireMessages(share...)
	}
}

func TestConsumer_StandbyHubTakesOver(t *testing.T) {
	t.Parallel()
	_, settings := startServers(t, 1)
	n := startNode(t, settings.URL, t.TempDir(), settings)
	first := startHub(t, settings, t.TempDir(), nil)
	n.send("job", "one")
	first.requireMessages("one")
	first.commit()

	second := startHub(t, settings, t.TempDir(), nil)
	waitUntil(t, func() bool { return strings.Contains(second.Status().Error, "another hub") })
	n.send("job", "two")
	first.requireMessages("two")
	first.commit()
	waitUntil(t, func() bool { return first.countStored() == 0 })
	first.stop()

	n.send("job", "three")
	second.requireMessages("three")
}
