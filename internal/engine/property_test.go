package engine_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"monitord/internal/sim"
)

var (
	drawCount = flag.Uint64("draws", 60, "the number of draws of TestPaging_Property")
	firstSeed = flag.Uint64("first-seed", 0, "the seed of its first draw")
)

// The kinds of job.
const (
	healthyJob   = "healthy"
	slowJob      = "slow"
	hungJob      = "hung"
	cancelledJob = "cancelled"
	restartedJob = "restarted"
)

// scenario is one draw: a job and its disturbances. A zero field is a disturbance that is absent.
type scenario struct {
	Seed       uint64
	Kind       string
	FaultyRank int
	HasLog     bool

	HostOffsets             [2]time.Duration
	ZoneOffset, MtimeOffset time.Duration
	HasUnreadableRank       bool
	HasUnrelatedLog         bool
	IsRenamed               bool
	HasOverlap              bool
	// StartsLate delays the first start of the daemon, and HasDowntime stops it for a while.
	StartsLate, HasDowntime bool
}

func drawScenario(seed uint64, random *rand.Rand) scenario {
	isDrawn := func() bool { return random.IntN(3) == 0 }
	drawOffset := func(unit, limit time.Duration) time.Duration {
		if !isDrawn() {
			return 0
		}
		return (time.Duration(random.Int64N(int64(2*limit))) - limit).Truncate(unit)
	}
	return scenario{
		Seed: seed, Kind: []string{healthyJob, slowJob, hungJob, cancelledJob, restartedJob}[random.IntN(5)],
		FaultyRank: random.IntN(4), HasLog: random.IntN(2) == 0,
		HostOffsets: [2]time.Duration{drawOffset(time.Second, 6*time.Hour), drawOffset(time.Second, 6*time.Hour)},
		ZoneOffset:  drawOffset(30*time.Minute, 12*time.Hour), MtimeOffset: drawOffset(time.Second, 3*time.Hour),
		HasUnreadableRank: isDrawn(), HasUnrelatedLog: isDrawn(), IsRenamed: isDrawn(), HasOverlap: isDrawn(),
		StartsLate: isDrawn(), HasDowntime: isDrawn(),
	}
}

func (s *scenario) getUnreadableRank() int { return (s.FaultyRank + 1) % 4 }

// recordWrites returns the job's writes in order of time.
func (s *scenario) recordWrites() []fileWrite {
	stuck := sim.Fault{Kind: sim.Hang, Ranks: []int{s.FaultyRank}, From: 25}
	job := newLiveJob(60, map[string][]sim.Fault{
		healthyJob:   {keepRunning(30)},
		slowJob:      {throttleFault(s.FaultyRank, 15), keepRunning(45)},
		hungJob:      {stuck},
		cancelledJob: {stuck},
		restartedJob: {{Kind: sim.Restart, From: 20, Until: 21}, keepRunning(35)},
	}[s.Kind]...)
	job.Seed = s.Seed

	var writes []fileWrite
	var delay time.Duration
	for host, offset := range s.HostOffsets {
		shifted := job
		shifted.Start = job.Start.Add(offset)
		var all []fileWrite
		if s.HasOverlap {
			all, delay = recordOverlap(shifted, 12*time.Second)
		} else {
			all = recordProfile(shifted)
		}
		writes = append(writes, slices.DeleteFunc(all, func(w fileWrite) bool { return !isRankFile(w.path, 2*host, 2*host+1) })...)
	}
	if s.HasLog {
		writes = append(writes, delayWrites(recordLog(job, "train.log", delay+s.HostOffsets[1]+s.ZoneOffset), delay)...)
	}
	writes = mergeWrites(writes)
	if s.Kind == cancelledJob {
		cancelOffset := getEndTime(writes) + 20*time.Second
		writes = append(writes, fileWrite{cancelOffset, "slurm-101.out", []byte(formatCancellation(job.Start.Add(cancelOffset + s.HostOffsets[1])))})
	}
	return writes
}

// action is something that happens to the daemon or the directory, at a time relative to the start of the job.
type action struct {
	offset  time.Duration
	perform func()
}

// drawActions returns the actions in order of time. The daemon sees the job run before the incident, and
// is running for its last 20 s.
func (s *scenario) drawActions(h *liveHarness, random *rand.Rand, end time.Duration) []action {
	drawTime := func(from, until time.Duration) time.Duration {
		return from + time.Duration(random.Int64N(int64(until-from)))
	}
	start := time.Duration(0)
	if s.StartsLate {
		start = drawTime(0, 20*time.Second)
	}
	actions := []action{{start, h.startDaemon}}
	if s.HasDowntime {
		earliestStop := start + 15*time.Second
		if s.Kind == hungJob {
			// Without observed growth, an old hang is indistinguishable from history. The first step takes 17 s.
			earliestStop = 35 * time.Second
		}
		stop := drawTime(earliestStop, end-21*time.Second)
		restart := drawTime(stop, end-20*time.Second)
		if s.Kind == hungJob || s.Kind == cancelledJob {
			restart = drawTime(stop, end+30*time.Minute)
		}
		actions = append(actions, action{stop, h.stopDaemon}, action{restart, h.startDaemon})
	}
	if s.HasUnrelatedLog {
		actions = append(actions, action{drawTime(0, end+time.Minute), func() { h.appendFile("eval.log", childFailedLine) }})
	}
	if s.IsRenamed {
		actions = append(actions, action{drawTime(20*time.Second, end+2*time.Minute), func() {
			oldPath := h.resolvePath("")
			h.directory = filepath.Join("done", h.directory)
			require.NoError(h.t, os.Mkdir(filepath.Join(h.root, "done"), 0o750))
			require.NoError(h.t, os.Rename(oldPath, h.resolvePath("")))
		}})
	}
	slices.SortStableFunc(actions, func(a, b action) int { return int(a.offset - b.offset) })
	return actions
}

func (s *scenario) play(h *liveHarness, random *rand.Rand) {
	h.mtimeOffset = s.MtimeOffset
	writes := s.recordWrites()
	if s.HasUnreadableRank {
		h.makeUnreadable(writes, func(path string) bool { return isRankFile(path, s.getUnreadableRank()) })
	}
	var position time.Duration
	end := getEndTime(writes)
	hasStopped := s.Kind == hungJob || s.Kind == cancelledJob
	for _, next := range s.drawActions(h, random, end) {
		if next.offset > end && !hasStopped {
			break
		}
		h.playWrites(writes, position, next.offset)
		position = next.offset
		next.perform()
	}
	h.playWrites(writes, position, max(position, end))
	if hasStopped {
		h.advanceClock(2 * time.Minute)
	}
}

// TestPaging_Property checks that each current critical incident pages exactly once, and that nothing else does.
func TestPaging_Property(t *testing.T) {
	// In this draw, a cancellation is read before the first frame has measured the hosts' clock offset.
	seeds := []uint64{3695}
	for seed := range *drawCount {
		seeds = append(seeds, *firstSeed+seed)
	}
	for _, seed := range seeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 13))
			s := drawScenario(seed, random)
			runLive(t, func(h *liveHarness) {
				s.play(h, random)
				isNotice := func(page string) bool {
					return s.HasUnreadableRank && page == fmt.Sprintf("warning blind [%d]", s.getUnreadableRank())
				}
				expected := []string{}
				switch s.Kind {
				case slowJob:
					expected = append(expected, fmt.Sprintf("critical slow_rank [%d]", s.FaultyRank))
				case hungJob:
					severity := "critical"
					if !slices.ContainsFunc(h.listPages(), func(page string) bool { return strings.Contains(page, "hang") }) {
						// The rank stopped between two steps, as it would for a checkpoint.
						severity = "warning"
						h.advanceClock(8 * time.Minute)
					}
					expected = append(expected, fmt.Sprintf("%s hang [%d]", severity, s.FaultyRank))
				}
				require.Equal(h.t, expected, slices.DeleteFunc(h.listPages(), isNotice), "%+v\n%s", s, h.describeChanges())
			})
		})
	}
}
