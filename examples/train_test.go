package examples_test

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/influxtest"
)

// The profiler records five steps of every six.
const (
	ranks         = 4
	steps         = 36
	profiledSteps = steps / 6 * 5
	slowRank      = 2
)

func runTraining(t *testing.T, out string, args ...string) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "torchrun", append([]string{
		"--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", fmt.Sprint(ranks), "train.py", "--out", out, "--steps", fmt.Sprint(steps),
	}, args...)...)
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Contains(t, string(output), "step: 1  loss: ")
}

// startDaemon runs the daemon until the test ends, and returns the path of its standard output.
func startDaemon(t *testing.T, dir string, influx *influxtest.Server) string {
	t.Helper()
	alerts, err := os.Create(filepath.Join(t.TempDir(), "alerts"))
	require.NoError(t, err)
	defer alerts.Close()
	cmd := exec.Command(monitord, "run", dir, "--json", "--state-dir", t.TempDir(), "--listen", "127.0.0.1:0",
		"--influx-url", influx.URL, "--influx-bucket", influxtest.Bucket)
	cmd.Stdout, cmd.Stderr = alerts, t.Output()
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		assert.NoError(t, cmd.Process.Signal(syscall.SIGTERM))
		assert.NoError(t, cmd.Wait())
	})
	return alerts.Name()
}

// readRankAlerts returns the alerts in file that are above info and name a rank.
func readRankAlerts(t *testing.T, file string) (alerts []alert.Alert) {
	t.Helper()
	text, err := os.ReadFile(file)
	require.NoError(t, err)
	for line := range strings.Lines(string(text)) {
		var current alert.Alert
		require.NoError(t, json.Unmarshal([]byte(line), &current))
		if current.Severity != alert.Info && len(current.Ranks) > 0 {
			alerts = append(alerts, current)
		}
	}
	return alerts
}

func waitForAllSteps(t *testing.T, influx *influxtest.Server, job string) {
	t.Helper()
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		points, err := influx.Points("step", "training")
		require.NoError(c, err)
		counts := map[string]int{}
		for _, point := range points {
			if point.Tags["job"] == job {
				counts[point.Measurement]++
			}
		}
		assert.Equal(c, map[string]int{"step": ranks * profiledSteps, "training": steps}, counts)
	}, time.Minute, 200*time.Millisecond)
}

func TestRealPyTorchJob(t *testing.T) {
	if _, err := exec.LookPath("torchrun"); err != nil {
		t.Skip("PyTorch is not installed: torchrun is not on PATH")
	}
	influx := influxtest.New(t, influxtest.Options{})
	runs := t.TempDir()
	healthy, slow := filepath.Join(runs, "healthy"), filepath.Join(runs, "slow")
	alertFile := startDaemon(t, runs, influx)

	t.Run("a healthy run reports no rank", func(t *testing.T) {
		runTraining(t, healthy)
		waitForAllSteps(t, influx, "healthy")
		assert.Empty(t, readRankAlerts(t, alertFile))
	})

	t.Run("the slowed rank is named as host-bound in its loader", func(t *testing.T) {
		runTraining(t, slow, "--slow-rank", fmt.Sprint(slowRank))
		waitForAllSteps(t, influx, "slow")
		alerts := readRankAlerts(t, alertFile)
		require.NotEmpty(t, alerts)
		for _, a := range alerts {
			assert.Equal(t, []any{alerts[0].ID, "slow", alert.SlowRank, []int{slowRank}, alert.HostBound, "dataloader"},
				[]any{a.ID, a.Job, a.Kind, a.Ranks, a.Bound, a.Cause})
		}
		stored, err := influx.Query(`SELECT ranks FROM alert WHERE job = 'slow' AND kind = 'slow_rank' AND state = 'firing'`)
		require.NoError(t, err)
		require.Len(t, stored, 1)
		assert.Equal(t, fmt.Sprint(slowRank), stored[0].Values[0][1])
	})

	lossAlerts := func(t *testing.T, run string) (alerts []alert.Alert, exit int) {
		t.Helper()
		job, exit := runAnalyze(t, run, "--baseline", healthy, "--fail-on", "warning")
		for _, current := range job.Alerts {
			if current.Kind == alert.Loss {
				alerts = append(alerts, current)
			}
		}
		return alerts, exit
	}

	t.Run("the same seed passes the baseline check", func(t *testing.T) {
		alerts, _ := lossAlerts(t, slow)
		assert.Empty(t, alerts)
	})

	t.Run("another learning rate fails it after the first update", func(t *testing.T) {
		other := t.TempDir()
		runTraining(t, other, "--lr", "0.05", "--steps", "6")
		alerts, exit := lossAlerts(t, other)
		require.Len(t, alerts, 1)
		assert.EqualValues(t, 2, alerts[0].FirstStep)
		assert.Equal(t, "baseline", alerts[0].Cause)
		assert.NotZero(t, exit)
	})
}
