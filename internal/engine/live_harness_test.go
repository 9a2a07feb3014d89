package engine_test

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"monitord/detect"
	"monitord/internal/alert"
	"monitord/internal/engine"
	"monitord/internal/ingest"
	"monitord/internal/profile"
	"monitord/internal/profile/formats"
	"monitord/internal/profile/trainlog"
	"monitord/internal/sim"
)

// liveHarness runs the real ingest and a live Engine on real files, under the fake clock of a synctest bubble.
type liveHarness struct {
	t    *testing.T
	root string
	// directory is the job's directory, relative to root.
	directory string
	// mtimeOffset is the offset of the file server's clock.
	mtimeOffset time.Duration

	engine *engine.Engine
	live   *ingest.Live
	stop   func()
	// ingestState and engineState are the store.
	ingestState, engineState map[string][]byte
	changes                  []alert.Alert
}

// fileWrite appends data to a path within the job's directory, at a time relative to the start of the job.
type fileWrite struct {
	offset time.Duration
	path   string
	data   []byte
}

var listFormats = sync.OnceValues(func() ([]profile.Format, error) { return formats.List(trainlog.DefaultSettings()) })

// runLive runs test with a harness whose daemon has not been started.
func runLive(t *testing.T, test func(h *liveHarness)) {
	t.Helper()
	if os.Geteuid() == 0 { // File permissions do not apply to root.
		const nobody = 65534
		require.NoError(t, syscall.Seteuid(nobody))
		defer func() { require.NoError(t, syscall.Seteuid(0)) }()
	}
	synctest.Test(t, func(t *testing.T) {
		h := &liveHarness{
			t: t, root: t.TempDir(), directory: "llama", ingestState: map[string][]byte{}, engineState: map[string][]byte{},
		}
		defer h.stopDaemon()
		test(h)
	})
}

func (h *liveHarness) startDaemon() {
	allFormats, err := listFormats()
	require.NoError(h.t, err)
	options := ingest.Options{Roots: []string{h.root}, Formats: allFormats, Settings: ingest.DefaultSettings()}
	options.Settings.Notify = false // The fake clock does not advance while a goroutine waits for the kernel.
	h.live, err = ingest.NewLive(options)
	require.NoError(h.t, err)
	h.engine = engine.NewLive(detect.DefaultSettings())
	for key, state := range h.ingestState {
		require.NoError(h.t, h.live.Load(key, state))
	}
	for _, key := range slices.Sorted(maps.Keys(h.engineState)) {
		require.NoError(h.t, h.engine.Load(key, h.engineState[key]))
	}
	ctx, cancel := context.WithCancel(h.t.Context())
	var running sync.WaitGroup
	running.Go(func() { h.live.Run(ctx) })
	running.Go(func() { h.runEventLoop(ctx) })
	h.stop = func() {
		cancel()
		running.Wait()
	}
}

func (h *liveHarness) runEventLoop(ctx context.Context) {
	ticker := time.NewTicker(500 * time.Millisecond)
	defer ticker.Stop()
	for {
		select {
		case batch := <-h.live.Batches():
			for i := range batch.Messages {
				h.recordEvents(h.engine.Process(&batch.Messages[i], time.Now()))
			}
			mergeState(h.ingestState, batch.Checkpoint)
		case <-ticker.C:
			h.recordEvents(h.engine.Tick(time.Now(), h.live.Behind))
		case <-ctx.Done():
			return
		}
	}
}

func (h *liveHarness) recordEvents(events []engine.Event) {
	for _, event := range events {
		if change, ok := event.(engine.AlertChanged); ok {
			h.changes = append(h.changes, change.Alert)
		}
	}
}

func mergeState(state, changes map[string][]byte) {
	for key, value := range changes {
		if value == nil {
			delete(state, key)
		} else {
			state[key] = value
		}
	}
}

func (h *liveHarness) stopDaemon() {
	if h.stop == nil {
		return
	}
	h.stop()
	h.stop = nil
	changes, err := h.engine.Save()
	require.NoError(h.t, err)
	mergeState(h.engineState, changes)
}

func (h *liveHarness) advanceClock(duration time.Duration) {
	time.Sleep(duration)
	synctest.Wait()
}

func (h *liveHarness) resolvePath(path string) string {
	return filepath.Join(h.root, h.directory, path)
}

func (h *liveHarness) appendFile(path, text string) {
	path = h.resolvePath(path)
	require.NoError(h.t, sim.AppendFile(path, []byte(text)))
	modified := time.Now().Add(h.mtimeOffset)
	require.NoError(h.t, os.Chtimes(path, modified, modified))
}

// playWrites performs the writes in the interval [from, until) in real time, and returns at until.
func (h *liveHarness) playWrites(writes []fileWrite, from, until time.Duration) {
	position := from
	for _, write := range writes {
		if write.offset >= from && write.offset < until {
			time.Sleep(write.offset - position)
			position = write.offset
			h.appendFile(write.path, string(write.data))
		}
	}
	h.advanceClock(until - position)
}

func (h *liveHarness) playAllWrites(writes []fileWrite) { h.playWrites(writes, 0, getEndTime(writes)) }

// copyWrites performs all writes at once, as a copy does.
func (h *liveHarness) copyWrites(writes []fileWrite) {
	for _, write := range writes {
		h.appendFile(write.path, string(write.data))
	}
}

// listPages describes the first change of each alert that a notifier delivers, as in "critical hang [2]".
// A change of severity or ranks is delivered again.
func (h *liveHarness) listPages() []string {
	pages, lastPage := []string{}, map[string]string{}
	for _, a := range h.changes {
		page := fmt.Sprint(a.Severity, " ", a.Kind, " ", a.Ranks)
		if a.State == alert.Firing && !a.Historic && a.Severity != alert.Info && page != lastPage[a.ID] {
			pages, lastPage[a.ID] = append(pages, page), page
		}
	}
	return pages
}

func (h *liveHarness) describeChanges() string {
	var text strings.Builder
	for _, a := range h.changes {
		fmt.Fprintln(&text, a.Job, a.State, a.Kind, a.Ranks, "historic:", a.Historic, "step", a.LastStep, a.Summary, a.Reason)
	}
	return text.String()
}

func (h *liveHarness) getStatus() engine.Status {
	synctest.Wait()
	statuses := h.engine.Jobs()
	require.Len(h.t, statuses, 1)
	return statuses[0]
}

const liveStepTime = 2 * time.Second

// newLiveJob returns a job of 4 ranks on 2 hosts. Its files are written by recordProfile.
func newLiveJob(stepCount int, faults ...sim.Fault) sim.Job {
	return sim.Job{
		Seed: 7, DP: 4, RanksPerHost: 2, Layers: 1, StepTime: liveStepTime, Steps: stepCount, Start: time.Now(), Faults: faults,
	}
}

// keepRunning is a fault that ends the recording at step without a clean stop.
func keepRunning(step int) sim.Fault { return sim.Fault{Kind: sim.Kill, From: step} }

// recordProfile returns the writes of job's msMonitor files.
func recordProfile(job sim.Job) []fileWrite {
	var writes []fileWrite
	writer := job.NewWriter("")
	var at time.Duration
	first := 0
	writer.Append = func(path string, data []byte) error {
		writes = append(writes, fileWrite{path: path, data: slices.Clone(data)})
		return nil
	}
	for writer.Next() {
		at = min(writer.Now().Sub(job.Start), at+time.Minute)
		for ; first < len(writes); first++ {
			writes[first].offset = at
		}
	}
	return writes
}

// recordLog returns the writes of a Megatron-LM log of job, whose timestamps are ahead by zoneOffset.
func recordLog(job sim.Job, path string, zoneOffset time.Duration) []fileWrite {
	job.Feed, job.Start = profile.TrainingLog, job.Start.Add(zoneOffset)
	writes := recordProfile(job)
	for i := range writes {
		writes[i].path = path
	}
	return writes
}

func mergeWrites(lists ...[]fileWrite) []fileWrite {
	writes := slices.Concat(lists...)
	slices.SortStableFunc(writes, func(a, b fileWrite) int { return cmp.Compare(a.offset, b.offset) })
	return writes
}

// getEndTime returns a time just after the last write.
func getEndTime(writes []fileWrite) time.Duration { return writes[len(writes)-1].offset + time.Second }

func isRankFile(path string, ranks ...int) bool {
	return slices.ContainsFunc(ranks, func(rank int) bool { return strings.HasSuffix(path, fmt.Sprintf("_%d.jsonl", rank)) })
}

// makeUnreadable creates the matching files with write permission only.
func (h *liveHarness) makeUnreadable(writes []fileWrite, matches func(path string) bool) {
	for _, write := range writes {
		if matches(write.path) {
			h.appendFile(write.path, "")
			require.NoError(h.t, os.Chmod(h.resolvePath(write.path), 0o200))
		}
	}
}

func formatCancellation(timestamp time.Time) string {
	return "slurmstepd: error: *** JOB 101 ON node000 CANCELLED AT " + timestamp.Local().Format("2006-01-02T15:04:05") + " ***\n"
}

func formatTimeout(timestamp time.Time) string {
	return "[rank0]:[E" + timestamp.Local().Format("102 15:04:05.000000000") + " ProcessGroupNCCL.cpp:757] [Rank 0] Watchdog caught " +
		"collective operation timeout: WorkNCCL(SeqNum=3, OpType=ALLREDUCE, NumelIn=1024, NumelOut=1024, " +
		"Timeout(ms)=600000) ran for 600010 milliseconds before timing out.\n"
}

const childFailedLine = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"
