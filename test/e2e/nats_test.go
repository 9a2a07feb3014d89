package e2e

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"monitord/internal/servertest"
)

// natsCommand, followed by a configuration file, makes the test program a NATS server.
const natsCommand = "nats-server"

func serveNATS(file string) {
	options, err := server.ProcessConfigFile(file)
	if err != nil {
		panic(err)
	}
	s, err := server.NewServer(options)
	if err != nil {
		panic(err)
	}
	s.ConfigureLogger()
	s.Start()
	s.WaitForShutdown()
}

// natsCluster is three servers with JetStream, each a process.
type natsCluster struct {
	servers map[string]*servertest.Process // by name
	urls    string
}

func startNATS(t *testing.T) natsCluster {
	t.Helper()
	self, err := os.Executable()
	require.NoError(t, err)
	routes := []string{freeAddress(t), freeAddress(t), freeAddress(t)}
	servers := map[string]*servertest.Process{}
	var urls []string
	for i, route := range routes {
		name, address, dir := fmt.Sprint("nats", i), freeAddress(t), t.TempDir()
		file := writeFile(t, filepath.Join(dir, "nats.conf"), fmt.Sprintf(
			"server_name: %s\nlisten: %q\njetstream {store_dir: %q}\ncluster {name: test, listen: %q, routes: [\"nats://%s\"]}\n",
			name, address, dir, route, strings.Join(routes, `", "nats://`)))
		listens := func() bool {
			conn, err := net.Dial("tcp", address)
			return err == nil && conn.Close() == nil
		}
		servers[name], err = servertest.Start(filepath.Join(dir, "log"), listens, self, natsCommand, file)
		require.NoError(t, err)
		t.Cleanup(servers[name].Kill)
		urls = append(urls, "nats://"+address)
	}
	return natsCluster{servers, strings.Join(urls, ",")}
}

// killLeader sends SIGKILL to the server that leads the hub's stream.
func (c natsCluster) killLeader(t *testing.T) {
	t.Helper()
	conn, err := nats.Connect(c.urls, nats.Timeout(testTimeout))
	require.NoError(t, err)
	defer conn.Close()
	js, err := jetstream.New(conn)
	require.NoError(t, err)
	var leader *servertest.Process
	require.Eventually(t, func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		if stream, err := js.Stream(ctx, "MONITORD"); err == nil {
			leader = c.servers[stream.CachedInfo().Cluster.Leader]
		}
		return leader != nil
	}, testTimeout, 10*time.Millisecond)
	leader.Kill()
}
