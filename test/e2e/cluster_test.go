package e2e

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/influxtest"
	"monitord/internal/servertest"
	"monitord/internal/sim"
)

const (
	clusterNodes = 4
	clusterSteps = 40
)

// clusterConfig has a grace period that outlasts any restart or leader election.
func clusterConfig(hangAfter string) string {
	return fmt.Sprintf("hang_after = %q\n[detect]\ngrace = '10m'\n[watch]\npath_patterns = ['/(?P<host>node\\d+)/']", hangAfter)
}

// clusterJobs returns jobs that run concurrently, each on all four nodes.
func clusterJobs() map[string]sim.Job {
	jobs := map[string]sim.Job{}
	for name, fault := range map[string]sim.Fault{
		"slow-rank": {Kind: sim.Throttle, Ranks: []int{5}, From: 20, Factor: 1.3},
		"slow-node": {Kind: sim.Throttle, Ranks: []int{2, 3}, From: 20, Factor: 1.3},
		"slow-link": {Kind: sim.SlowLink, Ranks: []int{7}, From: 20, Factor: 5, Over: sim.DataLinks},
		"hang":      {Kind: sim.Hang, Ranks: []int{6}, From: clusterSteps - 2},
	} {
		jobs[name] = sim.Job{
			Seed: 3, TP: 2, DP: 4, RanksPerHost: 8 / clusterNodes, Steps: clusterSteps, Start: fixedStartTime,
			Faults: []sim.Fault{fault}, Recording: sim.Recording{PerHost: true},
		}
	}
	return jobs
}

// cluster is a hub and its nodes, each with a disk of its own.
type cluster struct {
	t        *testing.T
	hub      *process
	hubArgs  []string
	natsURL  string
	nodes    [clusterNodes]*process
	nodeArgs [clusterNodes][]string
	writers  []*sim.Writer
}

func freeAddress(t *testing.T) string {
	t.Helper()
	address, err := servertest.FreeAddr()
	require.NoError(t, err)
	return address
}

// startCluster uses the hub's own NATS server unless natsURL is set.
func startCluster(t *testing.T, jobs map[string]sim.Job, natsURL string, hubArgs ...string) *cluster {
	t.Helper()
	c := &cluster{t: t, natsURL: natsURL, hubArgs: append([]string{"hub", "--state-dir", t.TempDir()}, hubArgs...)}
	if natsURL == "" {
		address := freeAddress(t)
		c.natsURL, c.hubArgs = "nats://"+address, append(c.hubArgs, "--nats-listen", address)
	} else {
		c.hubArgs = append(c.hubArgs, "--nats-url", natsURL)
	}
	c.hub = startDaemon(t, c.hubArgs...)
	disks := t.TempDir()
	for i := range c.nodes {
		host := fmt.Sprintf("node%03d", i)
		c.nodeArgs[i] = []string{"run", filepath.Join(disks, host, "jobs"), "--host", host, "--hub", c.natsURL, "--state-dir", t.TempDir()}
	}
	for name, j := range jobs {
		w := j.NewWriter(filepath.Join(disks, "unused"))
		w.Append = func(path string, data []byte) error {
			return sim.AppendFile(filepath.Join(disks, filepath.Base(filepath.Dir(path)), "jobs", name, filepath.Base(path)), data)
		}
		c.writers = append(c.writers, w)
	}
	c.write(4)
	// Rank 0 starts last, so that the rank set never appears complete too early.
	for i := range slices.Backward(c.nodes[:]) {
		c.nodes[i] = startDaemon(t, c.nodeArgs[i]...)
	}
	c.waitForAllJobs("every rank", func(j job) bool { return j.Ranks == 8 })
	return c
}

func (c *cluster) write(steps int) {
	for _, w := range c.writers {
		writeSteps(c.t, w, steps)
	}
}

func (c *cluster) waitForAllJobs(description string, done func(job) bool) {
	c.t.Helper()
	c.hub.waitUntil(description, func() bool {
		jobs := c.hub.getReport().Jobs
		return len(jobs) == len(c.writers) && !slices.ContainsFunc(jobs, func(j job) bool { return !done(j) })
	})
}

// collectAlertsAndStop waits until each of clusterJobs has an alert, stops the daemon, and returns one
// line per alert.
func (p *process) collectAlertsAndStop() (lines []string) {
	p.t.Helper()
	p.waitUntil("an alert for each job", func() bool {
		lines = nil
		for _, j := range p.getReport().Jobs {
			for _, a := range excludeInfo(j.Alerts) {
				if j.Steps >= clusterSteps || a.Kind == alert.Hang {
					lines = append(lines, fmt.Sprint(j.Job, " ", a.Kind, a.Ranks, a.Hosts, " ", a.Bound, " ", a.Cause, " ", a.FirstStep, a.DetectedStep, " ", a.ID))
				}
			}
		}
		return len(lines) >= len(clusterJobs())
	})
	p.stop()
	return lines
}

func TestCluster_MatchesSingleDaemon(t *testing.T) {
	t.Parallel()
	root, influx := t.TempDir(), influxtest.New(t, influxtest.Options{})
	for name, j := range clusterJobs() {
		require.NoError(t, j.Write(filepath.Join(root, name)))
	}
	file := writeConfig(t, clusterConfig("3s"))
	expected := startDaemon(t, append([]string{"run", root, "--config", file}, influxFlags(influx)...)...).collectAlertsAndStop()
	expectedPoints := takeEventPoints(t, influx, "step")
	require.Len(t, expected, 4)
	for i, prefix := range []string{"hang hang[6] [node003]", "slow-link slow_link", "slow-node slow_rank[2 3] [node001]", "slow-rank slow_rank[5] [node002]"} {
		require.True(t, strings.HasPrefix(expected[i], prefix), expected[i])
	}

	for _, failure := range []string{"", "hub killed", "node killed", "NATS server killed"} {
		t.Run(cmp.Or(failure, "no failure"), func(t *testing.T) {
			t.Parallel()
			var nats natsCluster
			if failure == "NATS server killed" {
				nats = startNATS(t)
			}
			influx, file := influxtest.New(t, influxtest.Options{}), writeConfig(t, clusterConfig("1h"))
			c := startCluster(t, clusterJobs(), nats.urls, append(influxFlags(influx), "--config", file)...)
			c.write(14)
			c.waitForAllJobs("the healthy steps", func(j job) bool { return j.Steps >= 16 })
			c.write(4)
			switch failure {
			case "hub killed":
				c.hub.kill()
				c.write(6)
				c.hub = startDaemon(t, c.hubArgs...)
			case "node killed":
				c.nodes[2].kill()
				c.write(6)
				c.nodes[2] = startDaemon(t, c.nodeArgs[2]...)
			case "NATS server killed":
				nats.killLeader(t)
			}
			c.write(clusterSteps)
			c.waitForAllJobs("the last steps", func(j job) bool { return j.Steps == clusterSteps || j.Job == "hang" })
			writeFile(t, file, clusterConfig("8s"))
			c.hub.signal(syscall.SIGHUP)
			assert.Equal(t, expected, c.hub.collectAlertsAndStop())
			requireSameLines(t, expectedPoints, takeEventPoints(t, influx, "step"))
		})
	}
}

func TestCluster_DeadNodeRaisesBlindAndBackfills(t *testing.T) {
	t.Parallel()
	influx := influxtest.New(t, influxtest.Options{})
	healthy := sim.Job{TP: 2, DP: 4, RanksPerHost: 2, Steps: 1000, Start: fixedStartTime, Recording: sim.Recording{PerHost: true}}
	// Ranks whose writers may buffer are reported after ten grace periods.
	hubArgs := append(influxFlags(influx), "--config", writeConfig(t, "[detect]\ngrace = '1500ms'"))
	c := startCluster(t, map[string]sim.Job{"llama": healthy}, "", hubArgs...)
	idle := startDaemon(t, "run", t.TempDir(), "--host", "idle", "--hub", c.natsURL)
	c.write(6)
	c.hub.waitForSteps(8)
	assert.Empty(t, idle.getReport().Jobs)
	idle.kill()
	c.nodes[1].kill()

	var blind []alert.Alert
	c.hub.waitUntil("a blind alert", func() bool {
		c.write(1)
		blind = excludeInfo(filterByKind(c.hub.getPrintedAlerts(), alert.Blind))
		return len(blind) > 0
	})
	assert.Equal(t, []int{2, 3}, blind[0].Evidence.Unseen)

	c.nodes[1] = startDaemon(t, c.nodeArgs[1]...)
	steps := c.writers[0].Step()
	c.hub.waitUntil("the backlog", func() bool {
		c.write(1)
		found, err := influx.Query(fmt.Sprintf(`SELECT "step" FROM "step" WHERE "host" = 'node001' AND "step" <= %d`, steps))
		return err == nil && len(found) == 1 && len(found[0].Values) == 2*(steps+1)
	})
	for _, a := range excludeInfo(c.hub.getPrintedAlerts()) {
		assert.Equal(t, []any{alert.Blind, blind[0].ID}, []any{a.Kind, a.ID}, a.Summary)
	}
}

func TestCluster_AllNodesUnreachableIsNotHang(t *testing.T) {
	t.Parallel()
	// The job's last records look like a hang, as those of a running job can at any moment.
	hung := clusterJobs()["hang"]
	hung.Start = time.Now().Add(-time.Minute) // Old output that is written at once is historic.
	jobs := map[string]sim.Job{"hang": hung}
	file := writeConfig(t, clusterConfig("1h"))
	c := startCluster(t, jobs, "", "--config", file)
	c.write(clusterSteps)
	c.hub.waitForSteps(clusterSteps - 3)
	for _, node := range c.nodes {
		node.stop()
	}
	// The hub marks the nodes unreachable after 7 s. Hang detection must start later than that.
	time.Sleep(12 * time.Second)
	writeFile(t, file, clusterConfig("8s"))
	c.hub.signal(syscall.SIGHUP)
	c.hub.waitUntil("an alert about the inactivity", func() bool { return len(c.hub.getPrintedAlerts()) > 0 })
	assert.Equal(t, alert.Blind, c.hub.getPrintedAlerts()[0].Kind)

	for i := range c.nodes {
		c.nodes[i] = startDaemon(t, c.nodeArgs[i]...)
	}
	assert.Equal(t, []int{6}, c.hub.waitForAlert(alert.Hang).Ranks)
}
