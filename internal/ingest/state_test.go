package ingest

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/codec"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/sim"
	"monitord/watch"
)

func (r *received) lastMessage() model.Message { return r.messages[len(r.messages)-1] }

func TestLive_StatesAndArrivalTime(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		appendFile(t, dir+"/a.lines", strings.Repeat("1\n", minReadBytes))
		actual := h.advanceClock(minGrowthDuration + pollDelay + time.Millisecond)
		assert.Equal(t, model.StreamBacklog, actual.messages[1].State)
		assert.Equal(t, model.StreamCaughtUp, actual.lastMessage().State)
		assert.Zero(t, actual.lastMessage().ArrivalTime)

		writtenAt := time.Now()
		appendFile(t, dir+"/a.lines", "2\n")
		last := h.advanceClock(pollDelay).lastMessage()
		assert.Equal(t, model.StreamGrowing, last.State)
		assert.Equal(t, writtenAt.UnixNano(), last.ArrivalTime)
	})
}

func TestLive_OutputDuringDowntimeOfLiveJobIsNotHistoric(t *testing.T) {
	for downtime, expected := range map[time.Duration]bool{time.Hour: false, 2 * maxClockSkew: true} {
		runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
			appendFile(t, dir+"/job/a.lines", "1\n")
			count := len(h.advanceClock(2 * pollDelay).messages)
			h.kill()
			appendFile(t, dir+"/job/a.lines", "2\n")
			appendFile(t, dir+"/job/a.whole", "3\n.")
			time.Sleep(downtime)
			h.start()
			actual := h.advanceClock(pollDelay)
			require.Len(t, actual.steps(), 3)
			for _, m := range actual.messages[count:] {
				assert.True(t, len(m.Logged) == 0 || m.Historic == expected, "downtime %v", downtime)
			}
		})
	}
}

func TestLive_IncompleteUnitIsExcludedUntilRemoved(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		appendFile(t, dir+"/job/a.whole", "1\n")
		h.advanceClock(exclusionDelay + 2*pollDelay)
		assert.False(t, h.live.Behind("job"))
		assert.Equal(t, model.StreamIncomplete, h.advanceClock(watch.IncompleteTimeout).lastMessage().State)
		require.NoError(t, os.Remove(dir+"/job/a.whole"))
		assert.Equal(t, model.StreamRemoved, h.advanceClock(time.Minute).lastMessage().State)
	})
}

func TestLive_FormerPathOfRenamedJobIsReused(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		appendFile(t, dir+"/job/a.lines", "1\n")
		h.advanceClock(2 * pollDelay)
		require.NoError(t, os.Rename(dir+"/job", dir+"/done"))
		h.advanceClock(2 * pollDelay)
		appendFile(t, dir+"/job/b.lines", "2\n")
		h.advanceClock(2 * pollDelay)
		appendFile(t, dir+"/done/c.lines", "3\n")
		assert.Equal(t, "done=c.lines job=a.lines job=b.lines", h.advanceClock(2*pollDelay).describeLogOrder())
		assert.Equal(t, []int64{1, 2, 3}, h.advanceClock(0).steps())
	})
}

func TestLive_JobOfStateFormat1KeepsItsNameUntilIdle(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		appendFile(t, dir+"/job/outputs/a.lines", "1\n")
		appendFile(t, dir+"/job/outputs/a.whole", "2\n.")
		h.advanceClock(2 * pollDelay)
		h.kill()
		h.received = received{}
		for key, state := range h.store {
			entry, err := newCheckpointTable().load(key, state)
			require.NoError(t, err)
			h.store[key] = binary.BigEndian.AppendUint64(nil, entry.Signature)
			if entry.streamState != nil {
				checkpoint, err := entry.decodeStream()
				require.NoError(t, err)
				checkpoint.File = fileRecord{}
				h.store[key], err = codec.Marshal(checkpoint)
				require.NoError(t, err)
			}
		}
		h.start()
		for i, delay := range []time.Duration{time.Minute, time.Minute, maxClockSkew + time.Hour} {
			h.advanceClock(pollDelay)
			h.kill()
			time.Sleep(delay)
			h.start()
			h.advanceClock(2 * maintenanceInterval)
			appendFile(t, fmt.Sprintf("%s/job/outputs/%d.whole", dir, i), "3\n.")
			h.advanceClock(10 * pollDelay)
		}
		assert.Equal(t, "job=2.whole job/outputs=0.whole job/outputs=1.whole", h.advanceClock(0).describeLogOrder())
	})
}

func TestLive_CountsStepsLostToRetention(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		job := sim.Job{TP: 1, DP: 1, PP: 1, Steps: 100, Start: time.Now(), Recording: sim.Recording{RotateLines: 200}}
		h, w := startHarness(t, realFormatOptions(t, dir)), newWriter(t, job, dir, 0)
		for step := 0; w.Next(); step++ {
			if step == 10 {
				h.advanceClock(2 * pollDelay)
				h.kill()
			}
		}
		paths, err := filepath.Glob(dir + "/*.jsonl")
		require.NoError(t, err)
		for _, path := range paths[:len(paths)-2] {
			require.NoError(t, os.Remove(path))
		}
		h.start()
		actual := h.advanceClock(pollDelay)
		var steps []int64
		for _, m := range actual.messages {
			if m.Summary != nil {
				steps = append(steps, m.Summary.Step)
			}
		}
		lostCount := steps[len(steps)-1] - steps[0] + 1 - int64(len(steps))
		require.Greater(t, lostCount, int64(50))
		require.NotEmpty(t, actual.problems)
		assert.Contains(t, actual.problems[len(actual.problems)-1].Message, fmt.Sprintf("%d steps (", lostCount))
	})
}

func TestAdmitJob_ReportsLimitAgainLater(t *testing.T) {
	l, err := NewLive(fakeFormatOptions(t.TempDir()))
	require.NoError(t, err)
	for range maxJobs {
		l.scheduler.activeJobs[new(job)] = true
	}
	now := time.Now()
	for _, delay := range []time.Duration{0, time.Second, time.Hour} {
		assert.Nil(t, l.admitJob(&sourceIdentity{job: "old"}, watch.File{Path: delay.String()}, now.Add(delay)))
	}
	assert.Equal(t, []profile.InputError{newLimitProblem("0s"), newLimitProblem("1h0m0s")}, l.outbox.Problems)
}

func TestAnalyze_StreamWithoutRankHasDeviceIndexEverywhere(t *testing.T) {
	dir := writeSimulatedJob(t, sim.Job{TP: 2, DP: 1, PP: 1, Steps: 3})
	paths, err := filepath.Glob(dir + "/*.jsonl")
	require.NoError(t, err)
	for _, path := range paths {
		text, _, _ := strings.Cut(readFile(t, path), `{"kind":"parallel_group_info"`)
		replaceInPieces(t, path, path[:strings.LastIndex(path, "_")]+"_-1.jsonl", text, func() {})
	}
	o, tappedRanks := realFormatOptions(t, dir), make(chan int, 2)
	o.Tap.End = func(source model.Source, _ *profile.Stream) { tappedRanks <- source.Rank }
	for _, m := range runAnalyze(t, o).messages {
		assert.Equal(t, m.Source.Device, m.Source.Rank)
	}
	assert.ElementsMatch(t, []int{0, 1}, []int{<-tappedRanks, <-tappedRanks})
}

func TestAnalyze_TwoRunsInOneDirectoryAreReported(t *testing.T) {
	for name, c := range map[string]struct {
		pid, start, duration int
		expected             string
	}{
		"copy":          {7, 1000, 500, ""},
		"other data":    {7, 1000, 600, "with other data"},
		"other process": {8, 9000, 500, "from another process"},
	} {
		dir := t.TempDir()
		const format = `{"distributedInfo":{"rank":0},"traceEvents":[` +
			`{"ph":"X","cat":"user_annotation","name":"ProfilerStep#3","pid":%[1]d,"tid":%[1]d,"ts":%[2]d,"dur":%[3]d},` +
			`{"ph":"X","cat":"cpu_op","name":"aten::mm","pid":%[1]d,"tid":%[1]d,"ts":%[2]d,"dur":100}]}`
		appendFile(t, dir+"/trace_a.json", fmt.Sprintf(format, 7, 1000, 500))
		appendFile(t, dir+"/trace_b.json", fmt.Sprintf(format, c.pid, c.start, c.duration))
		if actual := runAnalyze(t, realFormatOptions(t, dir)); c.expected == "" {
			assert.Empty(t, actual.problems, name)
		} else {
			requireProblem(t, actual, dir+"/trace_b.json", c.expected)
		}
	}
}

func TestPreview_NamesLogsWithoutStepLines(t *testing.T) {
	dir := t.TempDir()
	appendFile(t, dir+"/a/train.log", "epoch done\n")
	appendFile(t, dir+"/b/stderr.log", "a warning\n")
	appendFile(t, dir+"/b/train.log", buildUntimedLines(1, 3))
	jobs, _, err := Preview(t.Context(), realFormatOptions(t, dir))
	require.NoError(t, err)
	require.Len(t, jobs, 2)
	assert.Empty(t, jobs[0].Feeds)
	assert.Equal(t, []string{dir + "/a/train.log"}, slices.Concat(jobs[0].UnrecognizedLogs, jobs[1].UnrecognizedLogs))

	_, err = Analyze(t.Context(), realFormatOptions(t, dir+"/a"), func(*model.Message) {})
	assert.ErrorContains(t, err, "train.log: "+UnrecognizedLogMessage)
}
