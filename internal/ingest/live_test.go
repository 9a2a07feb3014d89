package ingest

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/sim"
)

// writeJobInPieces writes a simulated job in random pieces, calling between after each.
func writeJobInPieces(t *testing.T, job sim.Job, dir string, random *rand.Rand, between func()) {
	w := job.NewWriter(dir)
	w.Append = func(path string, data []byte) error {
		for len(data) > 0 {
			n := min(len(data), 1+random.IntN(2*len(data)))
			appendFile(t, path, string(data[:n]))
			data = data[n:]
			between()
		}
		return nil
	}
	for w.Next() {
		between()
	}
	require.NoError(t, w.Err())
}

func TestLive_MatchesAnalyzeAcrossRestarts(t *testing.T) {
	for name, job := range map[string]sim.Job{
		"marked":     {Recording: sim.Recording{RotateLines: 150}},
		"disordered": {Recording: sim.Recording{RotateLines: 400, Disordered: true, Staggered: true}},
		"no markers": {Recording: sim.Recording{RotateLines: 400, NoMarkers: true}},
		"inspector":  {Feed: profile.Inspector},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				job.Seed, job.TP, job.DP, job.PP, job.Steps = 1, 2, 2, 1, 20
				dir, random := t.TempDir(), rand.New(rand.NewPCG(1, 2))
				h := startHarness(t, realFormatOptions(t, dir))
				writeJobInPieces(t, job, dir+"/job", random, func() {
					time.Sleep(time.Duration(random.IntN(150)) * time.Millisecond)
					switch n := random.IntN(100); {
					case n < 25:
						h.restart()
					case n == 99:
						time.Sleep(2 * streamIdleTimeout)
					}
				})
				actual, expected := h.advanceClock(time.Minute), runAnalyze(t, realFormatOptions(t, dir))
				assert.Empty(t, actual.problems)
				live := actual.summariesByUnit()
				require.Len(t, live, 4)
				for unit, summaries := range expected.summariesByUnit() {
					if job.Feed == profile.Inspector { // The format has no end marker.
						require.Greater(t, len(live[unit]), len(summaries)/2)
						summaries = summaries[:len(live[unit])]
					}
					require.Equal(t, summaries, live[unit])
				}
				h.restart()
				assert.Len(t, h.advanceClock(time.Minute).messages, len(actual.messages))
				assert.Zero(t, h.live.Health().BytesRead)
			})
		})
	}
}

func TestLive_ReadsOldOutputLastAsHistoric(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		for i := range 100 {
			appendFile(t, fmt.Sprintf("%s/a%d/a.lines", dir, i), "1")
		}
		time.Sleep(time.Hour)
		appendFile(t, dir+"/live/a.lines", "2\n")
		o := fakeFormatOptions(dir)
		o.Formats[0].NewLineDecoder = func(out *profile.Stream) profile.LineDecoder {
			time.Sleep(time.Millisecond) // The synctest clock then orders the queues, and not the Go scheduler.
			return numberDecoder{out}
		}
		h := startHarness(t, o)
		actual := h.advanceClock(pollDelay)
		require.Len(t, actual.steps(), 101)
		assert.Less(t, slices.Index(actual.steps(), 2), 3)
		for _, m := range actual.messages {
			assert.Equal(t, m.Source.Job != "live", m.Historic)
		}
		time.Sleep(time.Hour)
		h.restart()
		assert.Len(t, h.advanceClock(pollDelay).messages, len(actual.messages), "a stream that stopped under observation is not finished")
	})
}

func TestLive_BlockedUnitDoesNotBlockStreams(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		o := fakeFormatOptions(dir)
		o.Formats[1].DecodeFiles = func(ctx context.Context, _ profile.Opener, _ []string, _ *profile.Stream) error {
			<-ctx.Done()
			return ctx.Err()
		}
		h := startHarness(t, o)
		appendFile(t, dir+"/job/a.whole", ".")
		h.advanceClock(pollDelay)
		appendFile(t, dir+"/job/a.lines", "1\n")
		assert.Equal(t, []int64{1}, h.advanceClock(pollDelay).steps())
		assert.True(t, h.live.Behind("job"))
	})
}

// slowDecoder takes one second per chunk, and yields one record per line.
type slowDecoder struct{ out *profile.Stream }

func (s slowDecoder) Decode(_ string, first int64, lines []byte) error {
	time.Sleep(time.Second)
	for i := range int64(strings.Count(string(lines), "\n")) {
		s.out.Add(&profile.Record{Kind: profile.Step, Seq: first + i, Start: (first + i) * 1e9, End: (first + i + 1) * 1e9})
	}
	return nil
}

func TestLive_ShedsBacklogOfAllRanks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		o := fakeFormatOptions(dir)
		o.Settings.ShedAfter.Duration = 10 * time.Second
		o.Formats[0].NewLineDecoder = func(out *profile.Stream) profile.LineDecoder { return slowDecoder{out} }
		megabyte := strings.Repeat(strings.Repeat("x", 64<<10-1)+"\n", 16)
		h := startHarness(t, o)
		for i := 0; i < 100 && h.live.Health().ShedBytes == 0; i++ {
			appendFile(t, dir+"/job/a.lines", megabyte)
			appendFile(t, dir+"/job/b.lines", megabyte)
			h.advanceClock(pollDelay)
		}
		actual := h.advanceClock(10 * pollDelay)
		require.Len(t, actual.problems, 1)
		assert.Contains(t, actual.problems[0].Message, "faster than it can be read")
		assert.Greater(t, h.live.Health().ShedBytes, int64(minShedBytes))
		assert.Empty(t, h.live.Health().Lag)
	})
}

func TestLive_ShedUnitsStaySkippedAfterRestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		o := fakeFormatOptions(dir)
		o.Settings.ShedAfter.Duration = 10 * time.Second
		o.Formats[1].DecodeFiles = func(context.Context, profile.Opener, []string, *profile.Stream) error {
			time.Sleep(3 * pollDelay)
			return nil
		}
		h := startHarness(t, o)
		for i := 0; i < 100 && h.live.Health().ShedBytes == 0; i++ {
			path := fmt.Sprintf("%s/job/%d.whole", dir, i)
			appendFile(t, path, "")
			require.NoError(t, os.Truncate(path, minShedBytes/2))
			appendFile(t, path, ".")
			h.advanceClock(pollDelay)
		}
		actual := h.advanceClock(30 * pollDelay)
		require.Len(t, actual.problems, 1)
		assert.Contains(t, actual.problems[0].Message, "faster than it can be read")
		assert.Empty(t, h.live.Health().Lag)
		h.restart()
		h.advanceClock(30 * pollDelay)
		assert.Zero(t, h.live.Health().BytesRead)
	})
}

func TestLive_ReadsAllDeferredJobs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const jobs = 160
		dir := t.TempDir()
		for i := range jobs {
			appendFile(t, fmt.Sprintf("%s/job%d/a.lines", dir, i), "1\n")
			appendFile(t, fmt.Sprintf("%s/job%d/a.whole", dir, i), "2\n.")
		}
		time.Sleep(24 * time.Hour)
		h := startHarness(t, fakeFormatOptions(dir))
		assert.Len(t, h.advanceClock(5*pollDelay).steps(), 2*jobs)
		h.kill()
		assert.Empty(t, h.live.scheduler.activeJobs)
	})
}

func TestShouldDropBacklog_FalseWhenShrinkingOrSuspended(t *testing.T) {
	now, lag := time.Now(), int64(100*minShedBytes)
	var monitor backlogMonitor
	readBatch := func(wait time.Duration, growth int64) bool {
		now, lag = now.Add(wait), lag+growth
		return monitor.shouldDrop(lag, now, time.Minute)
	}
	for range 200 {
		require.False(t, readBatch(time.Second, -1))
	}
	require.False(t, readBatch(time.Hour, minShedBytes))
	require.False(t, readBatch(time.Second, 1))
}

// The first step after lost records is shorter than the others, and must be marked partial.
func TestStream_StepAfterDataLossIsPartial(t *testing.T) {
	dir := writeSimulatedJob(t, sim.Job{TP: 2, DP: 1, PP: 1, Steps: 12, Recording: sim.Recording{RotateLines: 250}})
	expected := runAnalyze(t, realFormatOptions(t, dir)).summariesByUnit()
	r, err := newReader(realFormatOptions(t, dir))
	require.NoError(t, err)
	listing, err := r.tree.Scan(t.Context(), dir)
	require.NoError(t, err)
	s := r.buildPlan(listing).feeds[0].streams[0]
	require.Greater(t, len(s.follower.Files()), 3)
	require.NoError(t, os.Remove(s.follower.Files()[1].Path))
	var actual received
	for s.hasMore {
		for _, m := range s.advance(minReadBytes) {
			actual.add(&m)
		}
	}
	for _, d := range actual.summariesByUnit()[s.Unit] {
		if !d.Partial {
			i := slices.IndexFunc(expected[s.Unit], func(w *model.StepSummary) bool { return w.Step == d.Step })
			assert.Equal(t, expected[s.Unit][i].Compute, d.Compute, "step %d", d.Step)
		}
	}
}

func TestLive_ReadsProfilerWindowsOnce(t *testing.T) {
	for _, feed := range []profile.Feed{profile.Ascend, profile.Kineto} {
		written := writeSimulatedJob(t, sim.Job{Feed: feed, TP: 2, DP: 1, PP: 1, Steps: 6, Recording: sim.Recording{Window: 2}})
		synctest.Test(t, func(t *testing.T) {
			dir := t.TempDir()
			h := startHarness(t, realFormatOptions(t, dir))
			h.advanceClock(pollDelay)
			require.NoError(t, os.CopyFS(dir+"/job", os.DirFS(written)))
			actual := h.advanceClock(10 * pollDelay)
			assert.Empty(t, actual.problems)
			assert.Len(t, actual.summariesByUnit(), 6)
			assert.Equal(t, runAnalyze(t, realFormatOptions(t, dir)).summariesByUnit(), actual.summariesByUnit())
			h.restart()
			assert.Len(t, h.advanceClock(10*pollDelay).messages, len(actual.messages))
			assert.Zero(t, h.live.Health().BytesRead)
		})
	}
}

func TestLive_ReleasesStateOfDeletedJobs(t *testing.T) {
	descriptors := func() int {
		entries, err := os.ReadDir("/dev/fd")
		require.NoError(t, err)
		return len(entries)
	}
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		before := descriptors()
		for i := range 200 {
			job := fmt.Sprintf("%s/job%d", dir, i)
			appendFile(t, job+"/a.lines", "1\n")
			appendFile(t, job+"/a.whole", "2\n.")
			h.advanceClock(2 * pollDelay)
			require.LessOrEqual(t, descriptors(), before+1)
			require.NoError(t, os.RemoveAll(job))
		}
		h.advanceClock(2 * pollDelay)
		assert.Equal(t, before, descriptors())
		assert.Len(t, h.advanceClock(2*streamIdleTimeout).steps(), 400)
		h.kill()
		l := h.live
		assert.Zero(t, len(h.store)+len(l.scheduler.jobs)+len(l.scheduler.activeJobs)+len(l.streams)+len(l.units))
		assert.Zero(t, len(l.checkpoints.entries)+len(l.checkpoints.byFile)+len(l.checkpoints.countByJob))
		assert.EqualValues(t, 1, l.Health().Directories)
	})
}

func TestLoad_RejectsCorruptCheckpoint(t *testing.T) {
	live, err := NewLive(fakeFormatOptions(t.TempDir()))
	require.NoError(t, err)
	assert.Error(t, live.Load(checkpointKey(streamKeyPrefix, "a"), []byte{0xff}))
}
