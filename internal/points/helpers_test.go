package points_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/points"
	"monitord/internal/profile"
)

const ms = time.Millisecond

// epoch is the start of a minute.
var epoch = time.Unix(1700000040, 0)

// newFrame returns a 100 ms step of ranks ranks, eight per host. Each rank runs collectiveCount
// collectives of random duration, alternating between two communicators.
func newFrame(step int64, timestamp time.Duration, ranks, collectiveCount int) *join.Frame {
	random := rand.New(rand.NewPCG(uint64(step), 1))
	f := &join.Frame{
		Job:      "llama",
		Feed:     profile.MsMonitor,
		Step:     step,
		Start:    epoch.Add(timestamp).UnixNano(),
		Duration: 100 * ms,
		Stages:   1,
	}
	for rank := range ranks {
		d := &model.StepSummary{
			Step: step, Capabilities: model.HasCompute | model.HasComm, Start: f.Start, Duration: 100 * ms,
			Compute: 70 * ms, Comm: 30 * ms, Overlap: 10 * ms, InteriorIdle: 10 * ms,
			Groups: []model.Group{{Name: fmt.Sprint("0xbeef", rank/8)}, {Name: fmt.Sprint("0xcafe", rank%8)}},
		}
		for i := range collectiveCount {
			d.Collectives = append(d.Collectives, model.Collective{
				Duration: time.Duration(
					random.ExpFloat64()*1e6,
				) + 20_000,
				Bytes: 1 << 20,
				Group: uint16(i % 2),
				Op:    profile.AllReduce,
			})
		}
		f.Ranks = append(f.Ranks, join.RankStep{
			Rank: rank, Host: fmt.Sprint("node", rank/8), StepSummary: d, Wait: 5 * ms, WaitKnown: true,
		})
	}
	return f
}

// newLateFrame returns the part of a frame that one rank sends late.
func newLateFrame(f *join.Frame, rank int) *join.Frame {
	late := *f
	late.Ranks, late.Late = f.Ranks[rank:rank+1], true
	return &late
}

func newRecorder() *points.Recorder { return points.New(points.DefaultSettings()) }

// takeLines calls Take and returns the lines that begin with prefix.
func takeLines(r *points.Recorder, prefix string) (lines []string) {
	alerts, points := r.Take()
	for line := range strings.Lines(string(alerts) + string(points)) {
		if strings.HasPrefix(line, prefix) {
			lines = append(lines, strings.TrimSuffix(line, "\n"))
		}
	}
	return lines
}

func parseField(t *testing.T, line, key string) float64 {
	t.Helper()
	_, rest, found := strings.Cut(strings.ReplaceAll(line, " ", ","), ","+key+"=")
	require.True(t, found, "%s in %s", key, line)
	text, _, _ := strings.Cut(rest, ",")
	value, err := strconv.ParseFloat(strings.TrimSuffix(text, "i"), 64)
	require.NoError(t, err)
	return value
}

// pointKey returns a line's series and timestamp, which identify a point in InfluxDB.
func pointKey(line string) string {
	words := strings.Fields(line)
	return words[0] + words[len(words)-1]
}

// stateStore is an in-memory substitute for a section of the store.
type stateStore map[string][]byte

// save returns the bytes written.
func (s stateStore) save(tb testing.TB, r *points.Recorder) (size int) {
	tb.Helper()
	changes, err := r.Save()
	require.NoError(tb, err)
	for _, value := range changes {
		size += len(value)
	}
	maps.Copy(s, changes)
	maps.DeleteFunc(s, func(_ string, value []byte) bool { return value == nil })
	return size
}

func (s stateStore) load(tb testing.TB, settings points.Settings) *points.Recorder {
	tb.Helper()
	r := points.New(settings)
	for key, value := range s {
		require.NoError(tb, r.Load(key, value))
	}
	return r
}
