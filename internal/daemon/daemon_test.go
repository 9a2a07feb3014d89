package daemon

import (
	"bytes"
	"context"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest"

	"monitord/internal/codec"
	"monitord/internal/config"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/relay"
	"monitord/internal/report"
	"monitord/internal/servertest"
	"monitord/internal/setting"
	"monitord/internal/sim"
	"monitord/internal/store"
)

func TestMain(m *testing.M) {
	if !slices.Contains(os.Args, AnalysisWorkerCommand) {
		goleak.VerifyTestMain(m)
	} else if err := RunAnalysisWorker(context.Background(), os.Stdin, os.Stdout); err != nil {
		panic(err)
	}
}

// testTimeout is long because the analysis worker gets little CPU time on a loaded machine.
const testTimeout = 4 * time.Minute

// harness runs a daemon in the test process, with a clock that the test can advance.
type harness struct {
	t           *testing.T
	config      *config.Config
	clockOffset atomic.Int64
	// fastForward advances the clock by a minute each time it is read.
	fastForward atomic.Bool
	stop        func()

	mu     sync.Mutex
	stdout bytes.Buffer
}

func newTestConfig(t *testing.T, dirs ...string) *config.Config {
	t.Helper()
	c := config.Default()
	c.Dirs, c.StateDir, c.Listen, c.JSON, c.CommitEvery = dirs, t.TempDir(), "127.0.0.1:0", true, setting.For(20*time.Millisecond)
	return c
}

func startDaemon(t *testing.T, c *config.Config, hub bool) *harness {
	t.Helper()
	h := &harness{t: t, config: c}
	ctx, cancel := context.WithCancel(context.WithoutCancel(t.Context()))
	done := make(chan error, 1)
	go func() {
		done <- Run(ctx, Options{
			Config: c, Hub: hub, Log: zaptest.NewLogger(t), Alerts: h, Now: h.now,
		})
	}()
	h.stop = sync.OnceFunc(func() {
		cancel()
		assert.NoError(t, <-done)
	})
	t.Cleanup(h.stop)
	return h
}

func (h *harness) now() time.Time {
	if h.fastForward.Load() {
		h.clockOffset.Add(int64(time.Minute))
	}
	return time.Now().Add(time.Duration(h.clockOffset.Load()))
}

func (h *harness) Write(p []byte) (int, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.stdout.Write(p)
}

func (h *harness) getStdout() string {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.stdout.String()
}

func (h *harness) waitForStatus(what string, done func(*Status) bool) *Status {
	h.t.Helper()
	for deadline := time.Now().Add(testTimeout); ; time.Sleep(10 * time.Millisecond) {
		status, err := FetchStatus(h.t.Context(), h.config)
		if err == nil && done(status) {
			return status
		}
		require.True(h.t, time.Now().Before(deadline), "timed out waiting for %s: %+v, %v", what, status, err)
	}
}

// waitForJob waits until the job named llama satisfies done.
func (h *harness) waitForJob(done func(*report.Job) bool) *Status {
	h.t.Helper()
	return h.waitForStatus("the job", func(s *Status) bool { j := s.Report.Job("llama"); return j != nil && done(j) })
}

// advanceMinutes advances the clock by one minute per tick.
func (h *harness) advanceMinutes(minutes int) {
	h.t.Helper()
	for range minutes {
		h.clockOffset.Add(int64(time.Minute))
		h.waitForTick()
	}
}

func (h *harness) waitForTick() *Status {
	h.t.Helper()
	since := time.Now()
	return h.waitForStatus("a tick", func(s *Status) bool { return s.Time.Sub(since) > tickInterval })
}

func writeSteps(t *testing.T, w *sim.Writer, steps int) {
	t.Helper()
	for range steps {
		w.Next()
	}
	require.NoError(t, w.Err())
}

// fillDisk fills the file system at disk, and returns a function that frees the space.
func fillDisk(t *testing.T, disk string) (free func()) {
	t.Helper()
	filler := filepath.Join(disk, "filler")
	require.Error(t, os.WriteFile(filler, make([]byte, 8<<20), 0o600))
	return func() { require.NoError(t, os.Remove(filler)) }
}

func TestRun_FullStateDiskPausesWithoutHangAlert(t *testing.T) {
	dir, disk := filepath.Join(t.TempDir(), "llama"), servertest.MountSmallDisk(t)
	w := sim.Job{DP: 4, Steps: 40, Faults: []sim.Fault{{Kind: sim.Throttle, Ranks: []int{1}, From: 15, Factor: 1.5}}}.NewWriter(dir)
	writeSteps(t, w, 10)
	c := newTestConfig(t, dir)
	c.StateDir = filepath.Join(disk, "state")
	h := startDaemon(t, c, false)
	h.waitForJob(func(j *report.Job) bool { return j.Steps >= 9 })

	free := fillDisk(t, disk)
	var status *Status
	for status == nil || status.Paused == "" { // The store can reuse its write-ahead log for a few commits.
		writeSteps(t, w, 1)
		more, err := os.OpenFile(filepath.Join(disk, "filler"), os.O_WRONLY|os.O_APPEND, 0)
		require.NoError(t, err)
		_, _ = more.Write(make([]byte, 4<<20))
		require.NoError(t, more.Close())
		h.waitForStatus("the step, or a pause", func(s *Status) bool { return s.Paused != "" || s.Report.Jobs[0].Steps >= w.Step() })
		status = h.waitForTick()
		require.Less(t, w.Step(), 17, "the daemon never paused")
	}
	writeSteps(t, w, 40)
	h.advanceMinutes(4)
	assert.Empty(t, h.getStdout())
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get("http://" + status.Address + "/healthz")
	require.NoError(t, err)
	require.NoError(t, response.Body.Close())
	assert.Equal(t, http.StatusServiceUnavailable, response.StatusCode)

	free()
	status = h.waitForJob(func(j *report.Job) bool { return j.Steps == 40 && j.Ended })
	// The alerts of a backlog are published on the tick after it has been evaluated.
	h.waitForStatus("the resolved alert", func(*Status) bool { return strings.Contains(h.getStdout(), `"state":"resolved"`) })
	h.stop()
	require.Len(t, status.Report.Jobs[0].Alerts, 1)
	assert.Equal(t, []int{1}, status.Report.Jobs[0].Alerts[0].Ranks)
	assert.Equal(t, 1, strings.Count(h.getStdout(), `"state":"resolved"`))
}

func TestRun_RetriesWhenDiskIsFullAtStart(t *testing.T) {
	disk := servertest.MountSmallDisk(t)
	c := newTestConfig(t, t.TempDir())
	c.StateDir = filepath.Join(disk, "state")
	free := fillDisk(t, disk)
	h := startDaemon(t, c, false)
	require.Eventually(t, func() bool { _, err := os.Stat(filepath.Join(c.StateDir, "state.db")); return err == nil }, testTimeout, time.Millisecond)
	free()
	h.waitForStatus("the daemon", func(s *Status) bool { return s.Paused == "" })
}

func TestHub_SkipsMalformedMessage(t *testing.T) {
	c := newTestConfig(t)
	c.NATS.Listen = "127.0.0.1:0"
	h := startDaemon(t, c, true)
	address := h.waitForStatus("the hub", func(*Status) bool { return true }).Watching[0]

	outbox, err := store.Open(t.TempDir(), store.DefaultSettings(), zap.NewNop())
	require.NoError(t, err)
	defer outbox.Close()
	publisher, err := relay.NewPublisher(address, "node001", relay.DefaultSettings(), outbox, zap.NewNop())
	require.NoError(t, err)
	defer stopWorkers(startWorkers(publisher.Run))
	validMessage, err := codec.Marshal(model.Message{
		Source: model.Source{Job: "llama", Feed: profile.TrainingLog, Unit: "train.log"}, Logged: []profile.LogStep{{Step: 1}},
	})
	require.NoError(t, err)
	publisher.Add("llama", validMessage[:len(validMessage)/2])
	publisher.Add("llama", validMessage)
	var batch store.Batch
	require.NoError(t, publisher.Enqueue(&batch, nil))
	require.NoError(t, outbox.Commit(&batch))

	h.waitForJob(func(j *report.Job) bool { return j.Steps == 1 })
	h.waitForStatus("the refusal", func(s *Status) bool { return s.Relay.Refused == 1 && s.Relay.Nodes == 1 })
}

func TestRun_SlowRankGetsFindingsAndRootCause(t *testing.T) {
	for _, feed := range []profile.Feed{profile.MsMonitor, profile.Kineto} {
		dir := filepath.Join(t.TempDir(), "llama")
		require.NoError(t, sim.Job{
			Feed: feed, TP: 2, DP: 2, Steps: 20, Start: time.Now(), Recording: sim.Recording{Window: 10},
			Faults: []sim.Fault{{Kind: sim.SlowLoader, Ranks: []int{1}, From: 12, Delay: 80 * time.Millisecond}},
		}.Write(dir))
		a := startDaemon(t, newTestConfig(t, dir), false).waitForJob(func(j *report.Job) bool {
			return len(j.Alerts) > 0 && j.Alerts[0].RootCause.Status != "" && j.Alerts[0].RootCause.Status != report.AnalysisPending
		}).Report.Jobs[0].Alerts[0]
		assert.Equal(t, report.AnalysisSucceeded, a.RootCause.Status, feed)
		assert.Contains(t, a.RootCause.Text, "[Host-bound]")
		require.NotEmpty(t, a.Findings)
		assert.Equal(t, []any{"dataloader", 1}, []any{a.Findings[0].Kind, a.Findings[0].Rank})
	}
}
