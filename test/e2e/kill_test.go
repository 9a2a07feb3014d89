package e2e

import (
	"bufio"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"monitord/internal/alert"
	"monitord/internal/daemon"
	"monitord/internal/influxtest"
	"monitord/internal/profile"
	"monitord/internal/report"
	"monitord/internal/sim"
)

// fixedStartTime is the start of the jobs whose points are compared. It separates them from the points
// that a daemon stamps with the current time.
var fixedStartTime = time.Date(2024, 3, 1, 12, 0, 0, 0, time.UTC)

func queryPoints(t *testing.T, influx *influxtest.Server, measurements ...string) []influxtest.Point {
	t.Helper()
	all, err := influx.Points(measurements...)
	require.NoError(t, err)
	return all
}

// takeEventPoints returns the points of jobs from fixedStartTime, one per line, and empties the
// server.
func takeEventPoints(t *testing.T, influx *influxtest.Server, measurements ...string) (lines []string) {
	t.Helper()
	var firing []string
	for _, p := range queryPoints(t, influx, measurements...) {
		if time.Unix(0, p.Time).Year() != fixedStartTime.Year() {
			continue
		}
		if p.Measurement == "alert" {
			delete(p.Fields, "historic")
			// An alert that fires during a backlog is published when that ends, with its values at that time.
			// A historic one is published again when its output grows.
			if p.Fields["state"] == string(alert.Firing) {
				firing = append(firing, fmt.Sprint(p.Tags, p.Fields["id"], p.Fields["ranks"], p.Fields["detected_step"]))
				continue
			}
		}
		lines = append(lines, fmt.Sprint(p))
	}
	require.NoError(t, influx.Reset())
	slices.Sort(firing)
	return append(lines, slices.Compact(firing)...)
}

// requireSameLines shows only the first difference.
func requireSameLines(t *testing.T, expected, actual []string) {
	t.Helper()
	require.NotEmpty(t, expected)
	for i := range min(len(expected), len(actual)) {
		require.Equal(t, expected[i], actual[i], "line %d, of %d expected and %d actual", i, len(expected), len(actual))
	}
	require.Equal(t, expected[min(len(expected), len(actual)):], actual[min(len(expected), len(actual)):], "lines at the end")
}

func influxFlags(influx *influxtest.Server) []string {
	return []string{"--influx-url", influx.URL, "--influx-bucket", influxtest.Bucket}
}

// waitForJobsEnded waits until that many jobs have ended, and the outbox is empty.
func (p *process) waitForJobsEnded(jobs int) {
	p.t.Helper()
	var ended time.Time
	p.waitUntil("the jobs' ends, and an empty outbox", func() bool {
		_, body := p.get("/api/v1/status")
		status := decode[daemon.Status](p.t, body)
		if len(status.Report.Jobs) < jobs || slices.ContainsFunc(status.Report.Jobs, func(j report.Job) bool { return !j.Ended }) {
			return false
		}
		if ended.IsZero() {
			ended = time.Now()
		}
		return status.Time.After(ended) && status.OutboxBytes == 0
	})
}

// waitForJobAndStop waits for the only job's end, stops the daemon, and returns the job.
func (p *process) waitForJobAndStop() job {
	p.t.Helper()
	p.waitForJobsEnded(1)
	defer p.stop()
	return requireOneJob(p.t, p.getReport())
}

// formatAlertKeys identifies each printed change of an alert.
func formatAlertKeys(alerts []alert.Alert) (keys []string) {
	for _, a := range alerts {
		keys = append(keys, fmt.Sprint(a.ID, a.Kind, a.State, a.Severity, a.Ranks, a.DetectedStep))
	}
	return keys
}

func TestRun_RepeatedKillsAndInfluxOutagesLoseAndRepeatNothing(t *testing.T) {
	t.Parallel()
	const kills = 100
	j := sim.Job{
		Seed: 7, TP: 2, DP: 4, Steps: 2*kills + 10, StepTime: time.Second, Start: fixedStartTime,
		Recording: sim.Recording{RotateLines: 700, Buffer: 1000, Disordered: true},
		Faults: []sim.Fault{
			{Kind: sim.Throttle, Ranks: []int{faultyRank}, From: 30, Until: 80, Factor: 1.3},
			{Kind: sim.SlowLoader, Ranks: []int{2}, From: 120, Until: 160, Delay: 300 * time.Millisecond},
		},
	}
	influx := influxtest.New(t, influxtest.Options{})
	reference := startDaemon(t, append([]string{"run", writeJob(t, j)}, influxFlags(influx)...)...)
	expectedJob, expectedPoints := reference.waitForJobAndStop(), takeEventPoints(t, influx)
	require.Len(t, excludeInfo(expectedJob.Alerts), 2)

	dir := newJobDir(t)
	args := append([]string{"run", dir, "--state-dir", t.TempDir(), "--config", writeConfig(t, "commit_every = '20ms'")}, influxFlags(influx)...)
	random, w := rand.New(rand.NewPCG(1, 2)), j.NewWriter(dir)
	writeSteps(t, w, 5)
	first := startDaemon(t, args...)
	first.waitForSteps(3)
	first.kill()
	printed, logs := first.getPrintedAlerts(), ""
	for kill := range kills {
		switch kill % 40 {
		case 10:
			influx.Stop()
		case 30:
			require.NoError(t, influx.Start())
		}
		writeSteps(t, w, 1)
		d := start(t, append(args, "--listen", "127.0.0.1:0", "--json")...)
		if kill%10 != 0 { // Every tenth kill may fall within the start itself.
			d.getURL()
		}
		writeSteps(t, w, 1)
		time.Sleep(time.Duration(random.Int64N(int64(250 * time.Millisecond))))
		if kill == kills/2 { // However slow the machine, some daemon is killed after an alert.
			d.waitUntil("an alert", func() bool { return len(printed)+len(d.getPrintedAlerts()) > 0 })
		}
		d.kill()
		printed, logs = append(printed, d.getPrintedAlerts()...), logs+d.stderr.String()
		require.NotContains(t, d.stderr.String(), "renamed to")
		require.Equal(t, -1, d.waitForExit(), "%s", &d.stderr)
	}

	require.NoError(t, influx.Start())
	writeSteps(t, w, j.Steps)
	last := startDaemon(t, args...)
	assert.Equal(t, clearHistoric(expectedJob), clearHistoric(last.waitForJobAndStop()))
	requireSameLines(t, expectedPoints, takeEventPoints(t, influx))

	// A line that was in flight during a kill may be in the log instead. No line is printed twice.
	actual, logs := formatAlertKeys(append(printed, last.getPrintedAlerts()...)), logs+last.stderr.String()
	expected := slices.DeleteFunc(reference.getPrintedAlerts(), func(a alert.Alert) bool {
		return !slices.Contains(actual, formatAlertKeys([]alert.Alert{a})[0]) && strings.Contains(logs, a.ID)
	})
	assert.Equal(t, formatAlertKeys(expected), actual)
}

func TestRun_KillAfterPrintDoesNotRepeatAlert(t *testing.T) {
	t.Parallel()
	j := newThrottledJob(20)
	j.Feed = profile.Inspector
	dir := writeJob(t, j)
	for range 10 {
		args := []string{"run", dir, "--state-dir", t.TempDir()}
		lines, stdout, err := os.Pipe()
		require.NoError(t, err)
		d := prepare(t, append(args, "--listen", "127.0.0.1:0", "--json")...)
		d.cmd.Stdout = stdout
		d.launch()
		require.NoError(t, errors.Join(stdout.Close(), lines.SetDeadline(time.Now().Add(testTimeout))))
		line, err := bufio.NewReader(lines).ReadString('\n')
		d.kill()
		require.NoError(t, errors.Join(err, lines.Close()))

		d = startDaemon(t, args...)
		d.stop()
		require.NotContains(t, d.stdout.String(), line)
	}
}

func TestRun_KillBeforePrintDoesNotLoseAlert(t *testing.T) {
	t.Parallel()
	unread, full, err := os.Pipe()
	require.NoError(t, err)
	defer unread.Close()
	defer full.Close()
	size, err := unix.FcntlInt(full.Fd(), unix.F_GETPIPE_SZ, 0)
	require.NoError(t, err)
	_, err = full.Write(make([]byte, size))
	require.NoError(t, err)

	dir := writeJob(t, newThrottledJob(40))
	expected := startDaemon(t, "run", dir)
	expected.waitForJobAndStop()
	args := []string{"run", dir, "--state-dir", t.TempDir()}
	d := prepare(t, append(args, "--listen", "127.0.0.1:0")...)
	d.cmd.Stdout = full
	d.launch()
	d.waitUntil("the alerts to wait for stdout", func() bool {
		_, body := d.get("/metrics")
		return strings.Contains(body, fmt.Sprintf("monitord_waiting_items{receiver=\"stdout\"} %d\n", len(expected.getPrintedAlerts())))
	})
	d.kill()

	d = startDaemon(t, args...)
	d.waitForAlert(alert.SlowRank)
	d.waitForJobAndStop()
	assert.Equal(t, expected.stdout.String(), d.stdout.String())
}
