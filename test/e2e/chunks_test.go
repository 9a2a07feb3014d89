package e2e

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/config"
	"monitord/internal/engine"
	"monitord/internal/influxtest"
	"monitord/internal/ingest"
	"monitord/internal/model"
	"monitord/internal/points"
	"monitord/internal/sim"
)

func randomJob(seed uint64) sim.Job {
	random := rand.New(rand.NewPCG(seed, 0))
	j := sim.Job{
		Seed: seed, TP: 1 + random.IntN(2), DP: 2 + random.IntN(2), PP: 1 + random.IntN(2), Steps: 40, StepTime: 3 * time.Second, Start: fixedStartTime,
		Recording: sim.Recording{
			RotateLines: 100 + random.IntN(2000), Disordered: random.IntN(2) == 0, Staggered: random.IntN(3) == 0, NoMarkers: random.IntN(4) == 0,
		},
	}
	j.Faults = []sim.Fault{{
		Kind: []sim.FaultKind{sim.Throttle, sim.SlowLoader, sim.SlowKernel}[random.IntN(3)], Ranks: []int{random.IntN(j.Ranks())},
		From: 15 + random.IntN(5), Until: 30 * random.IntN(2), Factor: 2, Delay: time.Second,
	}}
	return j
}

// chunkWriter holds one rank's output in order, in chunks of random size.
type chunkWriter struct {
	paths  []string
	chunks [][]byte
}

// writeInChunks splits the jobs' files at random offsets, and interleaves the ranks at random.
func writeInChunks(t *testing.T, root string, jobs map[string]sim.Job) {
	t.Helper()
	random := rand.New(rand.NewPCG(uint64(len(jobs)), 1))
	var writers []*chunkWriter
	for _, name := range slices.Sorted(maps.Keys(jobs)) {
		byRank := map[string]*chunkWriter{}
		w := jobs[name].NewWriter(filepath.Join(root, name))
		w.Append = func(path string, data []byte) error {
			rank := path[strings.LastIndexByte(path, '_'):]
			if byRank[rank] == nil {
				byRank[rank] = new(chunkWriter)
				writers = append(writers, byRank[rank])
			}
			for s := byRank[rank]; len(data) > 0; {
				size := min(len(data), 1+random.IntN(1<<(4+random.IntN(13))))
				s.paths, s.chunks, data = append(s.paths, path), append(s.chunks, slices.Clone(data[:size])), data[size:]
			}
			return nil
		}
		for w.Next() {
			require.NoError(t, w.Err())
		}
	}
	for _, s := range writers { // Profilers open their files before the first step ends.
		require.NoError(t, sim.AppendFile(s.paths[0], nil))
	}
	for writeCount := 0; len(writers) > 0; writeCount++ {
		s := writers[random.IntN(len(writers))]
		require.NoError(t, sim.AppendFile(s.paths[0], s.chunks[0]))
		if s.paths, s.chunks = s.paths[1:], s.chunks[1:]; len(s.chunks) == 0 {
			writers = slices.DeleteFunc(writers, func(other *chunkWriter) bool { return other == s })
		}
		if writeCount%200 == 0 {
			time.Sleep(15 * time.Millisecond) // so that the daemon reads in between
		}
	}
}

// writeOfflinePoints stores the points that batch analysis of the files produces.
func writeOfflinePoints(t *testing.T, root string, influx *influxtest.Server) {
	t.Helper()
	c := config.Default()
	c.Dirs = []string{root}
	options, err := c.IngestOptions()
	require.NoError(t, err)
	recorder := points.New(c.Metrics)
	jobEngine := engine.New(c.Detect)
	_, err = ingest.Analyze(t.Context(), options, func(m *model.Message) { recorder.Apply(jobEngine.Process(m, time.Now())...) })
	require.NoError(t, err)
	for _, event := range jobEngine.Finish() {
		recorder.Apply(event)
	}
	require.NoError(t, influx.Write(slices.Concat(recorder.Take())))
}

func TestRun_ChunkedInputMatchesAnalyze(t *testing.T) {
	t.Parallel()
	root, influx, jobs := t.TempDir(), influxtest.New(t, influxtest.Options{}), map[string]sim.Job{}
	for seed := range uint64(16) {
		jobs[fmt.Sprintf("seed-%02d", seed)] = randomJob(seed)
	}
	d := startDaemon(t, append([]string{"run", root, "--config", writeConfig(t, "[detect]\ngrace = '1m'")}, influxFlags(influx)...)...)
	writeInChunks(t, root, jobs)
	d.waitForJobsEnded(len(jobs))
	live := d.getReport()
	d.stop()
	livePoints := takeEventPoints(t, influx)

	offline := analyze(t, root)
	assert.Empty(t, live.Problems)
	require.Len(t, offline.Jobs, len(jobs))
	for i, expected := range offline.Jobs {
		assert.Equal(t, expected, clearHistoric(live.Jobs[i]))
		assert.NotEmpty(t, filterByKind(excludeInfo(expected.Alerts), alert.SlowRank), expected.Job)
	}
	writeOfflinePoints(t, root, influx)
	requireSameLines(t, takeEventPoints(t, influx), livePoints)
}
