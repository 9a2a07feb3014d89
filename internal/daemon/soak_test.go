package daemon

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"

	"monitord/internal/config"
	"monitord/internal/influxtest"
	"monitord/internal/report"
	"monitord/internal/setting"
	"monitord/internal/sim"
	"monitord/internal/store"
)

// soakSize is a tenth of full unless MONITORD_SOAK is set.
func soakSize(full int) int {
	if os.Getenv("MONITORD_SOAK") == "" {
		return full / 10
	}
	return full
}

func newSoakConfig(t *testing.T, dir string) *config.Config {
	t.Helper()
	c := newTestConfig(t, dir)
	c.Influx.URL, c.Influx.Bucket = influxtest.New(t, influxtest.Options{}).URL, influxtest.Bucket
	return c
}

type resourceUsage struct{ heap, descriptors, state int64 }

// measureUsage waits for the outbox to drain first.
func (h *harness) measureUsage() resourceUsage {
	h.t.Helper()
	status := h.waitForStatus("an empty outbox", func(s *Status) bool { return s.OutboxBytes == 0 })
	runtime.GC()
	runtime.GC() // The second empties the pools.
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	open, err := os.ReadDir("/proc/self/fd")
	require.NoError(h.t, err)
	return resourceUsage{int64(memory.HeapAlloc), int64(len(open)), status.StateBytes}
}

// assertNoGrowth retries, so that work in progress can finish. A leak persists.
func (h *harness) assertNoGrowth(baseline resourceUsage) {
	h.t.Helper()
	// The size of the write-ahead log varies by up to 8 MiB.
	limit := resourceUsage{baseline.heap + 2<<20, baseline.descriptors + 4, baseline.state + 8<<20}
	deadline := time.Now().Add(testTimeout)
	current := h.measureUsage()
	for current.heap > limit.heap || current.descriptors > limit.descriptors || current.state > limit.state {
		require.True(h.t, time.Now().Before(deadline), "grew from %+v to %+v", baseline, current)
		h.waitForTick()
		current = h.measureUsage()
	}
	h.t.Logf("%+v baseline, %+v current", baseline, current)
}

// readStoredState stops the daemon, and returns the keys and the bytes of its state.
func (h *harness) readStoredState() (keys []string, size int) {
	h.t.Helper()
	h.stop()
	s, err := store.Open(h.config.StateDir, store.DefaultSettings(), zap.NewNop())
	require.NoError(h.t, err)
	defer s.Close()
	for _, section := range []string{ingestSection, engineSection, pointsSection, historySection, notifierSection} {
		require.NoError(h.t, s.Load(section, func(key string, value []byte) error {
			keys, size = append(keys, fmt.Sprint(section, " ", key, ": ", len(value))), size+len(value)
			return nil
		}))
	}
	h.t.Logf("%d bytes stored: %q", size, keys)
	return keys, size
}

func TestSoak_ManySteps(t *testing.T) {
	const rounds = 8
	steps, dir := soakSize(100_000), filepath.Join(t.TempDir(), "llama")
	w := sim.Job{DP: 2, Layers: 1, Steps: steps + 10}.NewWriter(dir)
	h := startDaemon(t, newSoakConfig(t, dir), false)
	var baseline resourceUsage
	for round := 1; round <= rounds; round++ {
		writeSteps(t, w, steps/rounds)
		h.waitForJob(func(j *report.Job) bool { return j.Steps >= w.Step() })
		for rank := range 2 { // The writer deletes its oldest files.
			files, err := filepath.Glob(filepath.Join(dir, fmt.Sprintf("*_%d.jsonl", rank)))
			require.NoError(t, err)
			for _, file := range files[:max(len(files)-2, 0)] {
				require.NoError(t, os.Remove(file))
			}
		}
		if round == rounds/4 {
			baseline = h.measureUsage()
		}
	}
	h.assertNoGrowth(baseline)
	_, size := h.readStoredState()
	assert.Less(t, size, 1<<20)
	assert.Empty(t, h.getStdout())
}

func TestSoak_SequentialJobs(t *testing.T) {
	const rounds = 4
	root := t.TempDir()
	c := newSoakConfig(t, root)
	c.History.Retention, c.Metrics.SeriesRetention = setting.For(time.Minute), setting.For(time.Minute)
	h := startDaemon(t, c, false)
	var baseline resourceUsage
	for round := range rounds {
		for i := range soakSize(1000) / rounds {
			name := fmt.Sprint("job", round, "-", i)
			j := sim.Job{Seed: uint64(i), DP: 4, Steps: 20, Faults: []sim.Fault{{Kind: sim.Throttle, Ranks: []int{1}, From: 12, Factor: 1.5}}}
			require.NoError(t, j.Write(filepath.Join(root, fmt.Sprint("round", round), name)))
		}
		status := h.waitForStatus("the jobs' ends", func(s *Status) bool {
			return len(s.Report.Jobs) == soakSize(1000)/rounds && !slices.ContainsFunc(s.Report.Jobs, func(j report.Job) bool { return !j.Ended || j.Steps < 20 })
		})
		assert.Len(t, status.Report.Jobs[0].Alerts, 1)
		h.fastForward.Store(true)
		require.NoError(t, os.RemoveAll(filepath.Join(root, fmt.Sprint("round", round))))
		h.waitForStatus("the jobs to expire", func(s *Status) bool { return len(s.Report.Jobs) == 0 && s.Files == 0 })
		h.fastForward.Store(false)
		h.mu.Lock()
		h.stdout = bytes.Buffer{} // The test's own memory is not the daemon's.
		h.mu.Unlock()
		if round == 0 {
			baseline = h.measureUsage()
		}
	}
	h.assertNoGrowth(baseline)
	keys, _ := h.readStoredState()
	assert.Less(t, len(keys), 5, keys)
}
