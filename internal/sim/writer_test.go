package sim_test

import (
	"bytes"
	"context"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/profile"
	"monitord/internal/profile/ascend"
	"monitord/internal/profile/inspector"
	"monitord/internal/profile/kineto"
	"monitord/internal/profile/msmonitor"
	"monitord/internal/sim"
)

func listFiles(t *testing.T, dir string) (paths []string) {
	t.Helper()
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			paths = append(paths, path)
		}
		return err
	}))
	return paths
}

// decode reads the files under dir that a format matches, one stream for each unit.
func decode(t *testing.T, format profile.Format, dir string) (streams []*profile.Stream) {
	t.Helper()
	units := map[string][]string{}
	for _, path := range listFiles(t, dir) {
		if match, ok := format.MatchPath(path); ok {
			units[match.Unit] = append(units[match.Unit], path)
		}
	}
	for _, files := range units {
		s := profile.NewStream()
		if format.DecodeFiles != nil {
			require.NoError(t, format.DecodeFiles(t.Context(), os.Open, files, s))
		} else {
			decoder := format.NewLineDecoder(s)
			for _, path := range files {
				data, err := os.ReadFile(path)
				require.NoError(t, err)
				require.NoError(t, decoder.Decode(path, 1, data))
			}
		}
		require.Empty(t, s.TakeProblems())
		streams = append(streams, s)
	}
	return streams
}

func TestWriter_RoundTripThroughDecoders(t *testing.T) {
	for _, c := range []struct {
		feed      profile.Feed
		format    profile.Format
		recording sim.Recording
		units     int
	}{
		{profile.MsMonitor, msmonitor.Format, sim.Recording{RotateLines: 300, Buffer: 4096, PerHost: true}, 8},
		{profile.Kineto, kineto.Format, sim.Recording{}, 8},
		{profile.Kineto, kineto.Format, sim.Recording{Gzip: true, Window: 2, Gap: 1}, 16},
		{profile.Ascend, ascend.Format, sim.Recording{Window: 3}, 16},
		{profile.Inspector, inspector.Format, sim.Recording{Verbose: true}, 8},
	} {
		t.Run(string(c.feed), func(t *testing.T) {
			job := sim.Job{Feed: c.feed, TP: 2, DP: 2, PP: 2, Steps: 6, Reduction: sim.Sharded, Recording: c.recording}
			dir := t.TempDir()
			require.NoError(t, job.Write(dir))
			decoded := decode(t, c.format, dir)
			assert.Len(t, decoded, c.units)
			for _, kind := range []profile.Kind{profile.Compute, profile.Comm, profile.Launch, profile.Step} {
				assert.Equal(t, listTimesByRank(recordJob(job), kind), listTimesByRank(decoded, kind), "kind %d", kind)
			}
		})
	}
}

// listTimesByRank lists the ends and durations of each rank's records of one kind, in microseconds.
func listTimesByRank(streams []*profile.Stream, kind profile.Kind) map[int][][2]int64 {
	byRank := map[int][][2]int64{}
	for _, s := range streams {
		times := byRank[s.Origin.Rank]
		for _, r := range filterByKind(s, kind) {
			times = append(times, [2]int64{(r.End + s.Shift) / 1000, r.Duration() / 1000})
		}
		slices.SortFunc(times, func(a, b [2]int64) int { return slices.Compare(a[:], b[:]) })
		byRank[s.Origin.Rank] = times
	}
	return byRank
}

func TestWriter_BufferedOutputEndsMidLine(t *testing.T) {
	var text []byte
	w := sim.Job{Steps: 3, Recording: sim.Recording{Buffer: 1000}}.NewWriter("unused")
	w.Append = func(_ string, data []byte) error {
		text = append(text, data...)
		return nil
	}
	require.True(t, w.Next())
	assert.Zero(t, len(text)%1000)
	assert.NotEmpty(t, text)
	require.True(t, w.Next())
	require.True(t, w.Next())
	assert.False(t, w.Next())
	assert.True(t, bytes.HasSuffix(text, []byte(`"kind":"rank_device_map","rank":0}`+"\n")))
}

func TestWriter_HungJobExportsOnlyFinishedWindows(t *testing.T) {
	dir := t.TempDir()
	job := sim.Job{Feed: profile.Kineto, DP: 2, Recording: sim.Recording{Window: 4}, Faults: []sim.Fault{{Kind: sim.Hang, Ranks: []int{1}, From: 6}}}
	require.NoError(t, job.Write(dir))
	assert.Len(t, listFiles(t, dir), 2)
}

func TestWriter_LogHasLinePerStep(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, sim.Job{Feed: profile.TrainingLog, DP: 4, Steps: 9, Faults: []sim.Fault{{Kind: sim.NaNLoss, From: 7}}}.Write(dir))
	text, err := os.ReadFile(filepath.Join(dir, "train.log"))
	require.NoError(t, err)
	assert.Equal(t, 9, strings.Count(string(text), "lm loss:"))
	assert.Equal(t, 2, strings.Count(string(text), "lm loss: nan"))
}

func TestWrite_InvalidDirectory(t *testing.T) {
	file := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(file, nil, 0o600))
	for _, feed := range []profile.Feed{profile.MsMonitor, profile.Kineto, profile.Ascend} {
		assert.ErrorContains(t, sim.Job{Feed: feed, Steps: 2}.Write(file), "not a directory")
	}
}

func TestPlay_StopsOnCancel(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	dir := t.TempDir()
	assert.ErrorIs(t, sim.Demo().Play(ctx, dir), context.Canceled)
	assert.Len(t, listFiles(t, dir), sim.Demo().Ranks())
}
