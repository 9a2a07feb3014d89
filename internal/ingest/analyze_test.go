package ingest

import (
	"context"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/corpustest"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/sim"
)

func writeSimulatedJob(tb testing.TB, job sim.Job) string {
	dir := tb.TempDir() + "/job"
	require.NoError(tb, job.Write(dir))
	return dir
}

func TestAnalyze_IsDeterministicAndInterleavesRanks(t *testing.T) {
	o := realFormatOptions(t, writeSimulatedJob(t, sim.Job{TP: 1, DP: 2, PP: 2, Steps: 200, Layers: 4}))
	var done, total int64
	o.Progress = func(d, n int64) { done, total = d, n }
	actual := runAnalyze(t, o)
	assert.Equal(t, total, done)
	assert.Equal(t, actual, runAnalyze(t, o))
	counts := make([]int, 4)
	for i, m := range actual.messages {
		if i < 4 {
			require.Equal(t, model.Message{Source: m.Source}, m, "announcements come first")
		} else if m.Summary != nil {
			counts[m.Source.Rank]++
			require.Less(t, slices.Max(counts)-slices.Min(counts), 80)
		}
	}
	assert.GreaterOrEqual(t, slices.Min(counts), 200)
}

func TestAnalyze_OrdersAttemptsByTime(t *testing.T) {
	dir := t.TempDir()
	for i, pid := range []string{"_9", "_1"} {
		start := time.Unix(1.8e9+int64(i)*45, 0)
		written := writeSimulatedJob(t, sim.Job{TP: 2, DP: 1, PP: 1, Steps: 150, Layers: 4, Start: start})
		entries, err := os.ReadDir(written)
		require.NoError(t, err)
		for _, e := range entries {
			require.NoError(t, os.Rename(written+"/"+e.Name(), dir+"/"+strings.Replace(e.Name(), "_", pid, 1)))
		}
	}
	inOrder := func(t *testing.T, actual *received) {
		require.Len(t, actual.summariesByUnit(), 4)
		last := map[int]int64{}
		for _, m := range actual.messages {
			if m.Summary != nil {
				require.GreaterOrEqual(t, m.Summary.Start, last[m.Source.Rank])
				last[m.Source.Rank] = m.Summary.Start
			}
		}
	}
	inOrder(t, runAnalyze(t, realFormatOptions(t, dir)))
	synctest.Test(t, func(t *testing.T) { inOrder(t, startHarness(t, realFormatOptions(t, dir)).advanceClock(pollDelay)) })
}

func TestReread_TapsOnlyRequestedUnit(t *testing.T) {
	for _, feed := range []profile.Feed{profile.MsMonitor, profile.Kineto, profile.Ascend} {
		o := realFormatOptions(t, writeSimulatedJob(t, sim.Job{Feed: feed, TP: 2, DP: 1, PP: 1, Steps: 5}))
		actual := runAnalyze(t, o)
		chosen := actual.messages[slices.IndexFunc(actual.messages, func(m model.Message) bool { return m.Summary != nil })].Source
		var steps, ends atomic.Int64
		o.Tap.Step = func(source model.Source, _ *profile.Stream, _ *model.StepSummary, _ []profile.Record) {
			assert.Equal(t, chosen.Unit, source.Unit)
			steps.Add(1)
		}
		o.Tap.End = func(model.Source, *profile.Stream) { ends.Add(1) }
		require.NoError(t, Reread(t.Context(), o, []model.Source{chosen}))
		assert.Len(t, actual.summariesByUnit()[chosen.Unit], int(steps.Load()))
		assert.EqualValues(t, 1, ends.Load())
	}
}

func TestReread_SkipsFilesOlderThanSince(t *testing.T) {
	dir, since := t.TempDir(), time.Unix(1e9, 0)
	for name, text := range map[string]string{"a-1.lines.gz": compress(t, "1\n"), "a-2.lines": "2\n", "a-3.lines.1": "3\n"} {
		appendFile(t, dir+"/"+name, text)
		require.NoError(t, os.Chtimes(dir+"/"+name, since, since.Add(-time.Hour)))
	}
	appendFile(t, dir+"/a-3.lines", "4\n")
	o, read := fakeFormatOptions(dir), int64(0)
	o.Since, o.Progress = since, func(_, total int64) { read = total }
	require.NoError(t, Reread(t.Context(), o, []model.Source{{Job: "job", Unit: dir + "/a"}}))
	assert.EqualValues(t, len("4\n"), read)
}

func TestAnalyze_ErrorListsFormats(t *testing.T) {
	dir := t.TempDir()
	appendFile(t, dir+"/a.whole", "1\n")
	_, err := Analyze(t.Context(), fakeFormatOptions(dir), func(*model.Message) {})
	require.ErrorIs(t, err, ErrNothingFound)
	assert.ErrorContains(t, err, "numbers (*.lines)")
	assert.ErrorContains(t, err, "a.whole: cannot be read: not completely written")
	_, err = Analyze(t.Context(), fakeFormatOptions(dir+"/missing"), func(*model.Message) {})
	assert.ErrorContains(t, err, "no such directory")
}

func TestAnalyze_ReportsEmptyRankFiles(t *testing.T) {
	dir := writeSimulatedJob(t, sim.Job{TP: 2, DP: 1, PP: 1, Steps: 3})
	for name, text := range map[string]string{
		"msmonitor_7_1_7.jsonl": "", "msmonitor_8_1_8.jsonl": strings.Repeat("\x00", 4096), "nccl_trace_rank_3": "<html>", "quiet.log": "",
	} {
		appendFile(t, dir+"/"+name, text)
	}
	var named []string
	for _, p := range runAnalyze(t, realFormatOptions(t, dir)).problems {
		named = append(named, filepath.Base(p.Path))
	}
	assert.ElementsMatch(t, []string{"msmonitor_7_1_7.jsonl", "msmonitor_8_1_8.jsonl", "nccl_trace_rank_3"}, named)
}

func TestAnalyze_ReportsSymlinkOutsideRoots(t *testing.T) {
	dir := writeSimulatedJob(t, sim.Job{TP: 2, DP: 1, PP: 1, Steps: 3})
	for name, target := range map[string]string{"node2": t.TempDir(), "checkpoints": t.TempDir(), "latest": "."} {
		require.NoError(t, os.Symlink(target, dir+"/"+name))
	}
	problems := runAnalyze(t, realFormatOptions(t, dir)).problems
	require.Len(t, problems, 1)
	assert.Equal(t, dir+"/node2", problems[0].Path)
}

func TestAnalyze_ReadsFileRootAsLog(t *testing.T) {
	path := t.TempDir() + "/train.o12345"
	appendFile(t, path, "step: 1  loss: 7.8\nstep: 2  loss: 7.7\n")
	assert.Equal(t, []int64{1, 2}, runAnalyze(t, realFormatOptions(t, path)).steps())
}

func TestAnalyze_RankFromDirectoryName(t *testing.T) {
	dir := t.TempDir()
	const kernels = "Name,Start Time(us),Duration(us)\nMatMul,1736405443881410.320,10\n"
	appendFile(t, dir+"/rank1_ascend_pt/ASCEND_PROFILER_OUTPUT/kernel_details.csv", kernels)
	appendFile(t, dir+"/rank_2/host_ascend_pt/ASCEND_PROFILER_OUTPUT/kernel_details.csv", kernels)
	appendFile(t, dir+"/rank_3/trace.json", `{"traceEvents": [{"ph": "X", "cat": "kernel", "name": "k", "ts": 5, "dur": 1}]}`)
	var ranks []int
	for _, m := range runAnalyze(t, realFormatOptions(t, dir)).messages {
		if m.Summary != nil {
			ranks = append(ranks, m.Source.Rank)
		}
	}
	assert.ElementsMatch(t, []int{1, 2, 3}, ranks)
}

func TestAnalyze_StopsWhenCancelled(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, err := Analyze(ctx, realFormatOptions(t, writeSimulatedJob(t, sim.Job{TP: 2, DP: 1, PP: 1, Steps: 5})), func(*model.Message) { cancel() })
	assert.ErrorIs(t, err, context.Canceled)
}

func TestAnalyze_TriesNextFormatOnMismatch(t *testing.T) {
	dir := t.TempDir()
	appendFile(t, dir+"/a.lines", "1\n2")
	appendFile(t, dir+"/b.whole", "3\n.")
	appendFile(t, dir+"/c.lines", "foreign\n4\n")
	o := fakeFormatOptions(dir)
	rejecting := slices.Clone(o.Formats)
	rejecting[0].NewLineDecoder = func(*profile.Stream) profile.LineDecoder { return mismatchDecoder{} }
	rejecting[1].DecodeFiles = func(context.Context, profile.Opener, []string, *profile.Stream) error {
		return profile.ErrFormatMismatch
	}
	o.Formats = append(rejecting, o.Formats...)
	actual := runAnalyze(t, o)
	assert.ElementsMatch(t, []int64{1, 2, 3}, actual.steps())
	assert.Empty(t, actual.problems)
}

type mismatchDecoder struct{}

func (mismatchDecoder) Decode(string, int64, []byte) error { return profile.ErrFormatMismatch }

func TestAnalyze_ReadsOverlappingRootsOnce(t *testing.T) {
	dir := t.TempDir()
	appendFile(t, dir+"/job/a.lines", "1\n")
	appendFile(t, dir+"/job/node1/a.lines", "2\n")
	require.NoError(t, os.Symlink("job", dir+"/link"))
	t.Chdir(dir + "/job")
	actual := runAnalyze(t, fakeFormatOptions(".", "node1", "a.lines", "../job/"))
	assert.ElementsMatch(t, []int64{1, 2}, actual.steps())
	for _, m := range actual.messages {
		assert.Equal(t, "job", m.Source.Job)
	}
	assert.ElementsMatch(t, []int64{1, 2}, runAnalyze(t, fakeFormatOptions(".", "../link")).steps())
}

func TestAnalyze_CorpusAsOneRoot(t *testing.T) {
	for _, kind := range []string{"ascend", "flight-recorder", "logs"} {
		root := corpustest.Path(t, kind)
		entries, err := os.ReadDir(root)
		require.NoError(t, err)
		var expected []string
		for _, entry := range entries {
			expected = append(expected, entry.Name())
		}
		jobs := map[string]bool{}
		for _, m := range runAnalyze(t, realFormatOptions(t, root)).messages {
			jobs[m.Source.Job] = true
		}
		assert.Equal(t, expected, slices.Sorted(maps.Keys(jobs)))
	}
}

func TestPreview_ListsJobsAndProblems(t *testing.T) {
	dir := writeSimulatedJob(t, sim.Job{TP: 2, DP: 1, PP: 1, Steps: 2})
	jobs, problems, err := Preview(t.Context(), realFormatOptions(t, filepath.Dir(dir), dir+"/missing"))
	require.NoError(t, err)
	require.Len(t, jobs, 1)
	assert.Equal(t, JobPreview{Job: "job", Files: 2, Bytes: jobs[0].Bytes, Feeds: []profile.Feed{profile.MsMonitor}, Ranks: []int{0, 1}}, jobs[0])
	assert.Len(t, problems, 1)
}

func BenchmarkAnalyze(b *testing.B) {
	o := realFormatOptions(b, writeSimulatedJob(b, sim.Job{TP: 2, DP: 2, PP: 2, Steps: 200, Layers: 8}))
	for b.Loop() {
		result, err := Analyze(b.Context(), o, func(*model.Message) {})
		require.NoError(b, err)
		b.SetBytes(result.Bytes)
	}
}
