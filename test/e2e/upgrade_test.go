package e2e

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/ncruces/go-sqlite3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/influxtest"
	"monitord/internal/profile"
	"monitord/internal/sim"
)

var releaseBinary = flag.String("record-release", "", "path of a released binary, whose golden files TestRecordRelease writes")

// A golden archive holds:
//
//	state/       the state directory of a daemon that was killed mid-incident, with InfluxDB unreachable
//	jobs/        the input files at that time, each cut within a line
//	remainder/   the bytes that the jobs appended afterwards
//	alerts.json  the alerts that were firing, by job
//	envelopes/   what a node queued for its hub from the same files, each after its partition byte
const (
	goldenArchive = "testdata/release-1.tar.gz"
	// goldenRoot is the directory in which the archive was recorded. The state holds absolute paths.
	goldenRoot       = "/tmp/monitord-golden-00000000"
	goldenSteps      = 40
	goldenRanks      = 4
	goldenFaultyRank = 2
)

var goldenFeeds = map[string]profile.Feed{"llama": profile.MsMonitor, "qwen": profile.Inspector}

// goldenConfig keeps the history, however old the archive is.
func goldenConfig(t *testing.T, webhookURL string) string {
	t.Helper()
	return writeConfig(t, fmt.Sprintf("hang_after = '1h'\n[history]\nretention = '876000h'\n[[webhook]]\nurl = %q\nmin_severity = 'warning'\nkinds = ['slow_rank']\n", webhookURL))
}

func runTar(t *testing.T, args ...string) {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), "tar", args...).CombinedOutput()
	require.NoError(t, err, "%s", out)
}

// extractGolden returns a directory whose path has the length of goldenRoot.
func extractGolden(t *testing.T) (root string, firing map[string]alert.Alert) {
	t.Helper()
	root = fmt.Sprintf("/tmp/monitord-golden-%08x", rand.Uint32())
	require.NoError(t, os.Mkdir(root, 0o700))
	t.Cleanup(func() { _ = os.RemoveAll(root) })
	runTar(t, "-xmzf", goldenArchive, "--no-same-owner", "-C", root)
	text, err := os.ReadFile(filepath.Join(root, "alerts.json"))
	require.NoError(t, err)
	return root, decode[map[string]alert.Alert](t, string(text))
}

// relocateState replaces goldenRoot with root in the stored keys and values.
func relocateState(t *testing.T, root string) {
	t.Helper()
	conn, err := sqlite3.Open(filepath.Join(root, "state", "state.db"))
	require.NoError(t, err)
	defer conn.Close()
	require.NoError(t, conn.CreateFunction("relocate", 1, 0, func(ctx sqlite3.Context, args ...sqlite3.Value) {
		ctx.ResultBlob(bytes.ReplaceAll(args[0].RawBlob(), []byte(goldenRoot), []byte(root)))
	}))
	require.NoError(t, conn.CreateFunction("crc32c", 1, 0, func(ctx sqlite3.Context, args ...sqlite3.Value) {
		ctx.ResultInt64(int64(crc32.Checksum(args[0].RawBlob(), crc32.MakeTable(crc32.Castagnoli))))
	}))
	require.NoError(t, conn.Exec("UPDATE state SET key = CAST(relocate(key) AS TEXT), value = relocate(value), sum = crc32c(relocate(value))"))
}

func listFiles(t *testing.T, pattern string) []string {
	t.Helper()
	paths, err := filepath.Glob(pattern)
	require.NoError(t, err)
	require.NotEmpty(t, paths, pattern)
	return paths
}

// findFiringSlowRanks returns the firing slow_rank alerts, by job.
func findFiringSlowRanks(p *process) map[string]alert.Alert {
	firing := map[string]alert.Alert{}
	for _, j := range p.getReport().Jobs {
		for _, a := range j.Alerts {
			if a.Kind == alert.SlowRank && a.State == alert.Firing && a.Severity != alert.Info {
				firing[j.Job] = a
			}
		}
	}
	return firing
}

func TestUpgrade_KeepsAlertsOffsetsAndOutbox(t *testing.T) {
	t.Parallel()
	root, expected := extractGolden(t)
	relocateState(t, root)
	influx := influxtest.New(t, influxtest.Options{})
	webhookURL, pageCount := newWebhookReceiver(t)
	d := startDaemon(t, append([]string{
		"run", filepath.Join(root, "jobs"), "--state-dir", filepath.Join(root, "state"), "--config", goldenConfig(t, webhookURL),
	}, influxFlags(influx)...)...)
	require.Len(t, findFiringSlowRanks(d), len(expected), "history")

	for _, path := range listFiles(t, filepath.Join(root, "remainder", "*", "*")) {
		data, err := os.ReadFile(path)
		require.NoError(t, err)
		require.NoError(t, sim.AppendFile(filepath.Join(root, "jobs", filepath.Base(filepath.Dir(path)), filepath.Base(path)), data))
	}
	// The last step of each job stays open, since the jobs do not end.
	const closedSteps = goldenSteps - 2
	countSteps := func() map[string]int {
		counts := map[string]int{}
		for _, point := range queryPoints(t, influx, "step") {
			if step, ok := point.Fields["step"].(float64); ok && step < closedSteps {
				counts[point.Tags["job"]]++
			}
		}
		return counts
	}
	d.waitUntil("one step point per rank and step", func() bool {
		counts := countSteps()
		return counts["llama"] >= goldenRanks*(closedSteps-1) && counts["qwen"] >= goldenRanks*(closedSteps-1)
	})
	d.waitUntil("the queued loss points and the new ones", func() bool { return len(queryPoints(t, influx, "training")) == goldenSteps })

	actual := findFiringSlowRanks(d)
	for name, before := range expected {
		assert.Equal(t, before.ID, actual[name].ID, name)
		assert.Equal(t, before.FirstStep, actual[name].FirstStep, name)
		assert.Equal(t, []int{goldenFaultyRank}, actual[name].Ranks, name)
	}
	for _, j := range d.getReport().Jobs {
		assert.LessOrEqual(t, j.Steps, goldenSteps, "%s: no step counts twice", j.Job)
	}
	assert.NotEmpty(t, queryPoints(t, influx, "alert"))
	d.stop()
	assert.Zero(t, pageCount.Load(), "pages after the upgrade; stdout:\n%s", &d.stdout)
	assert.NotContains(t, d.stderr.String(), "corrupt")
}

func TestUpgrade_HubReadsReleasedEnvelopes(t *testing.T) {
	t.Parallel()
	root, expected := extractGolden(t)
	address := freeAddress(t)
	hub := startDaemon(t, "hub", "--state-dir", t.TempDir(), "--nats-listen", address)
	conn, err := nats.Connect("nats://"+address, nats.RetryOnFailedConnect(true))
	require.NoError(t, err)
	defer conn.Close()
	stream, err := jetstream.New(conn)
	require.NoError(t, err)
	for _, path := range listFiles(t, filepath.Join(root, "envelopes", "*")) {
		entry, err := os.ReadFile(path)
		require.NoError(t, err)
		hub.waitUntil("the hub's stream", func() bool {
			_, err := stream.Publish(t.Context(), fmt.Sprint("monitord.", entry[0]), entry[1:])
			return err == nil
		})
	}
	hub.waitUntil("an alert for each job", func() bool { return len(findFiringSlowRanks(hub)) == len(expected) })
	for name, actual := range findFiringSlowRanks(hub) {
		assert.Equal(t, []int{goldenFaultyRank}, actual.Ranks, name)
		assert.Equal(t, expected[name].Bound, actual.Bound, name)
	}
}

// TestRecordRelease writes goldenArchive. Run it alone, once per released format.
func TestRecordRelease(t *testing.T) {
	if *releaseBinary == "" {
		t.Skip("-record-release is not set")
	}
	binary = *releaseBinary
	require.NoError(t, os.Mkdir(goldenRoot, 0o700))
	t.Cleanup(func() { _ = os.RemoveAll(goldenRoot) })
	jobs := filepath.Join(goldenRoot, "jobs")
	writeGoldenInput(t)

	webhookURL, pageCount := newWebhookReceiver(t)
	d := startDaemon(t, "run", jobs, "--state-dir", filepath.Join(goldenRoot, "state"), "--config", goldenConfig(t, webhookURL),
		"--influx-url", "http://"+freeAddress(t))
	d.waitUntil("both pages", func() bool { return pageCount.Load() == int32(len(goldenFeeds)) })
	firing, err := json.Marshal(findFiringSlowRanks(d))
	require.NoError(t, err)
	writeFile(t, filepath.Join(goldenRoot, "alerts.json"), string(firing))

	nodeState := t.TempDir()
	node := startDaemon(t, "run", jobs, "--state-dir", nodeState, "--host", "node001", "--hub", "nats://"+freeAddress(t))
	node.waitUntil("an envelope per job", func() bool { return len(readOutbox(t, nodeState)) >= len(goldenFeeds) })
	node.stop()
	d.kill()
	require.NoError(t, os.Mkdir(filepath.Join(goldenRoot, "envelopes"), 0o700))
	for i, entry := range readOutbox(t, nodeState) {
		writeFile(t, filepath.Join(goldenRoot, "envelopes", fmt.Sprintf("%04d", i)), string(entry))
	}
	runTar(t, "-czf", goldenArchive, "--owner=0", "--group=0", "-C", goldenRoot, ".")
}

// writeGoldenInput writes the first 70% of each file to jobs/, and the rest to remainder/.
func writeGoldenInput(t *testing.T) {
	t.Helper()
	job := sim.Job{
		Seed: 1, DP: goldenRanks, Layers: 2, Microbatches: 1, Steps: goldenSteps + 1,
		Faults: []sim.Fault{{Kind: sim.Throttle, Ranks: []int{goldenFaultyRank}, From: 15, Factor: 1.6}},
	}
	write := func(name string, feed profile.Feed) {
		job.Feed = feed
		writeSteps(t, job.NewWriter(filepath.Join(goldenRoot, "remainder", name)), goldenSteps)
	}
	for name, feed := range goldenFeeds {
		write(name, feed)
	}
	write("llama", profile.TrainingLog)
	for _, path := range listFiles(t, filepath.Join(goldenRoot, "remainder", "*", "*")) {
		data, err := os.ReadFile(path)
		require.NoError(t, err)
		cut := len(data) * 7 / 10
		require.NoError(t, sim.AppendFile(filepath.Join(goldenRoot, "jobs", filepath.Base(filepath.Dir(path)), filepath.Base(path)), data[:cut]))
		writeFile(t, path, string(data[cut:]))
	}
}

// readOutbox reads a copy of the database, which its daemon keeps locked.
func readOutbox(t *testing.T, stateDirectory string) (entries [][]byte) {
	t.Helper()
	copied := t.TempDir()
	require.NoError(t, os.CopyFS(copied, os.DirFS(stateDirectory)))
	conn, err := sqlite3.Open(filepath.Join(copied, "state.db"))
	require.NoError(t, err)
	defer conn.Close()
	rows, _, err := conn.Prepare("SELECT data FROM outbox WHERE queue = 'hub' ORDER BY id")
	require.NoError(t, err)
	defer rows.Close()
	for rows.Step() {
		entries = append(entries, rows.ColumnBlob(0, nil))
	}
	require.NoError(t, rows.Err())
	return entries
}
