package ingest

import (
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/detect"
	"monitord/internal/alert"
	"monitord/internal/engine"
	"monitord/internal/profile"
	"monitord/internal/sim"
)

const tickInterval = 250 * time.Millisecond

// runWithEngine runs test with the real formats and a live engine, on a new directory.
func runWithEngine(t *testing.T, test func(t *testing.T, dir string, h *harness)) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		h := startHarness(t, realFormatOptions(t, dir))
		h.mu.Lock()
		h.engine = engine.NewLive(detect.DefaultSettings())
		h.mu.Unlock()
		h.runTicks(time.Second)
		time.Sleep(writePhase)
		test(t, dir, h)
	})
}

func (h *harness) recordPages(events []engine.Event) {
	for _, event := range events {
		change, ok := event.(engine.AlertChanged)
		if !ok || change.Alert.Historic || change.Alert.State != alert.Firing || change.Alert.Severity == alert.Info {
			continue
		}
		if !slices.ContainsFunc(h.pages, func(a alert.Alert) bool { return a.ID == change.Alert.ID }) {
			h.pages = append(h.pages, change.Alert)
		}
	}
}

// runTicks advances the clock by duration, with a tick of the engine every tickInterval.
func (h *harness) runTicks(duration time.Duration) {
	for range duration / tickInterval {
		h.advanceClock(tickInterval)
		h.mu.Lock()
		h.recordPages(h.engine.Tick(time.Now(), h.live.Behind))
		h.mu.Unlock()
	}
}

func (h *harness) describePages() (pages []string) {
	for _, a := range h.pages {
		pages = append(pages, fmt.Sprint(a.Job, " ", a.Kind, " ", a.Ranks))
	}
	return pages
}

func (h *harness) jobNames() (names []string) {
	for _, status := range h.engine.Jobs() {
		names = append(names, status.Job)
	}
	return names
}

// newSlowJob returns a job of 4 ranks that starts at start, in which rank 2 is slow from step 12.
func newSlowJob(feed profile.Feed, start time.Time) sim.Job {
	job := sim.Job{
		Feed: feed, TP: 1, DP: 4, PP: 1, Steps: 40, Start: start,
		Faults: []sim.Fault{{Kind: sim.Throttle, Ranks: []int{2}, From: 12, Factor: 1.6}},
	}
	if feed == profile.Kineto {
		job.Recording.Window = 5
	}
	return job
}

// playSteps writes up to count steps of w, one every tickInterval.
func (h *harness) playSteps(w *sim.Writer, count int) {
	for range count {
		if !w.Next() {
			break
		}
		h.runTicks(tickInterval)
	}
	require.NoError(h.t, w.Err())
}

// newWriter returns a writer whose files have modification times on the test's clock, plus offset.
func newWriter(t *testing.T, job sim.Job, dir string, offset time.Duration) *sim.Writer {
	w := job.NewWriter(dir)
	w.Append = func(path string, data []byte) error {
		appendFile(t, path, string(data))
		return os.Chtimes(path, time.Time{}, time.Now().Add(offset))
	}
	return w
}

func TestPaging_OpenGzipFilesAreEvaluatedAsTheyGrow(t *testing.T) {
	runWithEngine(t, func(t *testing.T, dir string, h *harness) {
		var buffer bytes.Buffer
		writers := map[string]*gzip.Writer{}
		job := newSlowJob(profile.MsMonitor, time.Now())
		w := job.NewWriter(dir + "/job")
		w.Append = func(path string, data []byte) error {
			if writers[path] == nil {
				writers[path] = gzip.NewWriter(&buffer)
			}
			_, err := writers[path].Write(data)
			require.NoError(t, err)
			require.NoError(t, writers[path].Flush())
			appendFile(t, path+".gz", string(buffer.Next(buffer.Len())))
			return nil
		}
		h.playSteps(w, 30)
		assert.Equal(t, []string{"job slow_rank [2]"}, h.describePages())
		assert.False(t, h.live.Behind("job"))
		assert.Empty(t, h.advanceClock(3*time.Minute).problems, "a file that ends at a flush is not truncated")
	})
}

func TestPaging_GrowingJobPagesOnAnyClock(t *testing.T) {
	for name, c := range map[string]struct{ modTimeOffset, eventOffset time.Duration }{
		"file server behind":          {-20 * time.Minute, 0},
		"file server and host behind": {-8 * time.Hour, -8 * time.Hour},
		"file server ahead":           {8 * time.Hour, 0},
		"host a week behind":          {0, -7 * 24 * time.Hour},
	} {
		t.Run(name, func(t *testing.T) {
			runWithEngine(t, func(t *testing.T, dir string, h *harness) {
				job := newSlowJob(profile.MsMonitor, time.Now().Add(c.eventOffset))
				h.playSteps(newWriter(t, job, dir+"/job", c.modTimeOffset), 35)
				assert.Equal(t, []string{"job slow_rank [2]"}, h.describePages())
			})
		})
	}
}

func TestPaging_CopyOfOldRunDoesNotPage(t *testing.T) {
	for _, feed := range []profile.Feed{profile.MsMonitor, profile.Kineto} {
		runWithEngine(t, func(t *testing.T, dir string, h *harness) {
			w := newWriter(t, newSlowJob(feed, time.Now().Add(-7*24*time.Hour)), dir+"/job", 0)
			for i := 0; i < 35 && w.Next(); i++ {
				if i%10 == 0 {
					h.runTicks(tickInterval)
				}
			}
			h.runTicks(time.Minute)
			assert.Empty(t, h.pages, feed)
			status, _ := h.engine.Job("job")
			assert.GreaterOrEqual(t, status.Steps, 15, feed)
		})
	}
}

func TestPaging_RenamedJobKeepsItsNameAndPagesOnce(t *testing.T) {
	for _, feed := range []profile.Feed{profile.MsMonitor, profile.Kineto} {
		for _, isDaemonDown := range []bool{false, true} {
			runWithEngine(t, func(t *testing.T, dir string, h *harness) {
				jobDirectory := dir + "/job"
				job := newSlowJob(feed, time.Now())
				job.Steps = 60
				// The job writes through a link, which follows the rename as a working directory does.
				link := t.TempDir() + "/link"
				require.NoError(t, errors.Join(os.Mkdir(jobDirectory, 0o750), os.Symlink(jobDirectory, link)))
				w := newWriter(t, job, link, 0)
				h.playSteps(w, 40)
				h.runTicks(2 * time.Second)
				require.Equal(t, []string{"job slow_rank [2]"}, h.describePages(), feed)
				if isDaemonDown {
					h.kill()
				}
				jobDirectory = dir + "/done/job"
				require.NoError(t, os.Mkdir(dir+"/done", 0o750))
				require.NoError(t, errors.Join(os.Rename(dir+"/job", jobDirectory), os.Remove(link), os.Symlink(jobDirectory, link)))
				if isDaemonDown {
					h.start()
				}
				h.playSteps(w, 10)
				h.runTicks(2 * time.Second)
				h.restart()
				h.playSteps(w, 20)
				h.runTicks(10 * time.Second)
				assert.Len(t, h.pages, 1, feed)
				assert.Equal(t, []string{"job"}, h.jobNames(), feed)
				assert.Empty(t, h.received.problems, feed)
				status, _ := h.engine.Job("job")
				assert.Equal(t, runAnalyzeStepCount(t, jobDirectory), status.Steps, feed)
			})
		}
	}
}

func TestPaging_RenamedLogKeepsAllSteps(t *testing.T) {
	runWithEngine(t, func(t *testing.T, dir string, h *harness) {
		appendFile(t, dir+"/job/train.log", buildUntimedLines(1, 20))
		h.runTicks(2 * time.Second)
		require.NoError(t, os.Rename(dir+"/job", dir+"/done"))
		for step := 21; step <= 30; step++ {
			appendFile(t, dir+"/done/train.log", buildUntimedLines(step, step))
			h.runTicks(time.Second)
		}
		status, _ := h.engine.Job("job")
		assert.Equal(t, 30, status.Steps)
		assert.Len(t, status.Attempts, 1)
	})
}

// runAnalyzeStepCount returns the number of step summaries of rank 0 in dir.
func runAnalyzeStepCount(t *testing.T, dir string) (count int) {
	for _, m := range runAnalyze(t, realFormatOptions(t, dir)).messages {
		if m.Summary != nil && m.Source.Rank == 0 {
			count++
		}
	}
	return count
}

func TestPaging_UnreadableRankIsExcluded(t *testing.T) {
	if os.Geteuid() == 0 {
		require.NoError(t, syscall.Seteuid(65534))
		t.Cleanup(func() { require.NoError(t, syscall.Seteuid(0)) })
	}
	runWithEngine(t, func(t *testing.T, dir string, h *harness) {
		job := newSlowJob(profile.MsMonitor, time.Now())
		job.Steps = 80
		w := job.NewWriter(dir + "/job")
		var unreadablePath string
		w.Append = func(path string, data []byte) error {
			appendFile(t, path, string(data))
			if isRank1, _ := filepath.Match("*_1.jsonl", filepath.Base(path)); isRank1 && unreadablePath == "" {
				unreadablePath = path
				return os.Chmod(path, 0o200)
			}
			return nil
		}
		h.playSteps(w, 70)
		assert.Contains(t, h.describePages(), "job slow_rank [2]")
		status, _ := h.engine.Job("job")
		require.Len(t, status.Excluded, 1)
		assert.Contains(t, status.Excluded[0].Message, "permission denied")
		require.NoError(t, os.Chmod(unreadablePath, 0o600))
		h.playSteps(w, 8)
		status, _ = h.engine.Job("job")
		assert.Empty(t, status.Excluded)
	})
}

func TestLive_IdleJobsAreNotScheduled(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		const jobCount = 200
		for i := range jobCount {
			appendFile(t, fmt.Sprintf("%s/job%d/a.lines", dir, i), "1\n")
		}
		require.Len(t, h.advanceClock(5*pollDelay).steps(), jobCount)
		h.kill()
		assert.Len(t, h.live.scheduler.jobs, jobCount)
		assert.Empty(t, h.live.scheduler.activeJobs)
		assert.Empty(t, h.live.scheduler.timers)
	})
}

func TestPaging_QuotedTimeoutStartsNoJob(t *testing.T) {
	runWithEngine(t, func(t *testing.T, dir string, h *harness) {
		appendFile(t, dir+"/notes/grep.out", "old/train.log:[rank3]:[E109 12:00:00.000 ProcessGroupNCCL.cpp:563] [Rank 3] "+
			"Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5, OpType=ALLREDUCE, Timeout(ms)=600000) "+
			"ran for 600004 milliseconds before timing out.\n")
		h.runTicks(time.Minute)
		assert.Empty(t, h.jobNames())
		assert.Empty(t, h.pages)
	})
}

// BenchmarkLive_ManyJobs reads small jobs until all are delivered. The time per job must not grow with their number.
func BenchmarkLive_ManyJobs(b *testing.B) {
	for _, jobCount := range []int{2000, 8000} {
		b.Run(strconv.Itoa(jobCount), func(b *testing.B) {
			dir := b.TempDir()
			for i := range jobCount {
				appendFile(b, fmt.Sprintf("%s/job%d/train.log", dir, i), buildUntimedLines(1, 3))
			}
			for b.Loop() {
				live, err := NewLive(realFormatOptions(b, dir))
				require.NoError(b, err)
				ctx, cancel := context.WithCancel(b.Context())
				var running sync.WaitGroup
				running.Go(func() { live.Run(ctx) })
				for count := 0; count < jobCount; {
					count += len((<-live.Batches()).Checkpoint)
				}
				cancel()
				running.Wait()
			}
		})
	}
}
