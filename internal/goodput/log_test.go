package goodput_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// TestLog_TorchrunRestart runs the whole pipeline on a log in the format that TestRealJob produces.
func TestLog_TorchrunRestart(t *testing.T) {
	var log strings.Builder
	now := epoch
	writeLine := func(after time.Duration, message string) {
		now = now.Add(after)
		fmt.Fprintln(&log, now.Format("2006-01-02 15:04:05,000"), "INFO", message)
	}
	writeSteps := func(first, last int) {
		for step := first; step <= last; step++ {
			writeLine(second, fmt.Sprintf("step: %d  loss: 0.3", step))
		}
	}
	fmt.Fprintln(&log, now.Format("W0102 15:04:05.000000"),
		"100 torch/distributed/run.py:874] Setting OMP_NUM_THREADS environment variable for each process to be 1")
	writeLine(0, "Starting")
	now = now.Add(30 * second)
	writeSteps(1, 30)
	writeLine(0, "Saving checkpoint")
	writeLine(10*second, "Checkpoint saved")
	writeSteps(31, 50)
	fmt.Fprintln(&log, now.Add(5*second).Format("E0102 15:04:05.000000"),
		"100 torch/distributed/elastic/multiprocessing/api.py:1002] failed (exitcode: 1) local_rank: 1 (pid: 102)",
		"of binary: /usr/bin/python")
	writeLine(15*second, "Starting")
	now = now.Add(25 * second)
	writeSteps(31, 100)

	directory := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(directory, "train.log"), []byte(log.String()), 0o600))
	expected := map[string]float64{"productive": 100, "startup": 55, "checkpoint": 10, "redone": 20, "downtime": 15}
	checkGoodput(t, directory, "log", expected, 200)
}
