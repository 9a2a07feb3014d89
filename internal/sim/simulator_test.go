package sim_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/profile"
	"monitord/internal/sim"
)

// recordJob runs a job to its end and returns each process's stream, undrained.
func recordJob(job sim.Job) []*profile.Stream {
	var streams []*profile.Stream
	run := job.Run(func(s *profile.Stream) { streams = append(streams, s) })
	for more := true; more; {
		more = run.Next()
	}
	return streams
}

func filterByKind(s *profile.Stream, kind profile.Kind) []profile.Record {
	return slices.DeleteFunc(slices.Clone(s.Records), func(r profile.Record) bool { return r.Kind != kind })
}

func sumDurations(records []profile.Record) (sum float64) {
	for _, r := range records {
		sum += float64(r.Duration())
	}
	return sum
}

func TestRun_DeterministicForSeed(t *testing.T) {
	job := sim.Job{Seed: 4, TP: 2, DP: 2, Steps: 5, Recording: sim.Recording{Dropped: 0.1}}
	first := recordJob(job)[3].Records
	assert.Equal(t, first, recordJob(job)[3].Records)
	job.Seed++
	assert.NotEqual(t, first, recordJob(job)[3].Records)
}

func TestRun_CollectivesEndTogetherInEverySchedule(t *testing.T) {
	for variant := range 192 {
		job := sim.Job{
			TP: 2, DP: 2, PP: 3, RanksPerHost: 12, Steps: 5, Reduction: sim.Reduction(variant % 3),
			Microbatches: 2 + 3*(variant/3&1), GPipe: variant/3&2 > 0, BatchedSends: variant/3&4 > 0,
			Experts: variant/3&8 > 0, RunAhead: variant/3&16 > 0, PairGroups: true, Chunks: 1 + variant/96,
			Faults: []sim.Fault{{Kind: sim.Evaluation, From: 3, Until: 4}},
		}
		ends := map[string][]int64{}
		for _, s := range recordJob(job) {
			require.Len(t, filterByKind(s, profile.Step), job.Steps, "variant %d", variant)
			own := map[string][]int64{}
			for _, r := range filterByKind(s, profile.Comm) {
				require.Positive(t, r.Duration(), "variant %d", variant)
				own[s.Names.Text(r.Group)] = append(own[s.Names.Text(r.Group)], r.End)
			}
			for group, rankEnds := range own {
				if others, seen := ends[group]; seen {
					near := func(a, b int64) bool { return max(a-b, b-a) < 5000 }
					require.True(t, slices.EqualFunc(rankEnds, others, near), "variant %d, %s", variant, group)
				}
				ends[group] = rankEnds
			}
		}
	}
}

func TestRun_StepTimeIsCalibrated(t *testing.T) {
	for _, job := range []sim.Job{{}, {TP: 4, DP: 2}, {DP: 2, PP: 4, Microbatches: 8}, {PP: 4, Chunks: 2, Microbatches: 8}} {
		job.StepTime, job.Steps = time.Second, 6
		assert.InEpsilon(t, 1e9, sumDurations(filterByKind(recordJob(job)[0], profile.Step)[5:]), 0.1)
	}
}

func TestRun_PeersWaitForSlowRank(t *testing.T) {
	streams := recordJob(sim.Job{DP: 4, Steps: 100, Faults: []sim.Fault{{Kind: sim.Throttle, Ranks: []int{2}, Factor: 1.5}}})
	slowRank, blockedRank := streams[2], streams[0]
	assert.InEpsilon(t, 1.5, sumDurations(filterByKind(slowRank, profile.Compute))/sumDurations(filterByKind(blockedRank, profile.Compute)), 0.03)
	assert.Greater(t, sumDurations(filterByKind(blockedRank, profile.Comm)), 2*sumDurations(filterByKind(slowRank, profile.Comm)))
	assert.InEpsilon(t, sumDurations(filterByKind(blockedRank, profile.Step)), sumDurations(filterByKind(slowRank, profile.Step)), 0.001)
}

func TestRun_InterleavingShrinksPipelineBubble(t *testing.T) {
	measureBusyShare := func(chunks int) float64 {
		stream := recordJob(sim.Job{PP: 4, Microbatches: 8, Chunks: chunks, Layers: 4 / chunks})[1]
		return sumDurations(filterByKind(stream, profile.Compute)) / sumDurations(filterByKind(stream, profile.Step))
	}
	assert.Greater(t, measureBusyShare(2), measureBusyShare(1))
}

func TestRun_ContentionSlowsKernelsOfWaitingRanks(t *testing.T) {
	measureCompute := func(contention float64, rank int) float64 {
		job := sim.Job{DP: 2, Layers: 4, Reduction: sim.Overlapped, Contention: contention}
		job.Faults = []sim.Fault{{Kind: sim.Throttle, Ranks: []int{1}, Factor: 2}}
		return sumDurations(filterByKind(recordJob(job)[rank], profile.Compute))
	}
	waiting, slow := measureCompute(0.3, 0)/measureCompute(0, 0), measureCompute(0.3, 1)/measureCompute(0, 1)
	assert.Greater(t, slow, 1.0)
	assert.Greater(t, waiting, slow+0.05)
}

func TestRun_RampGrowsLinearly(t *testing.T) {
	job := sim.Job{Jitter: 0.001, Faults: []sim.Fault{{Kind: sim.Throttle, From: 10, Ramp: 20, Factor: 2}}}
	steps := filterByKind(recordJob(job)[0], profile.Step)
	for step, expected := range map[int]float64{19: 1.5, 29: 2, 39: 2} {
		assert.InDelta(t, expected, float64(steps[step].Duration())/float64(steps[9].Duration()), 0.06)
	}
}

func TestLabel_LostFractionMatchesStepTimes(t *testing.T) {
	job := sim.Job{TP: 2, DP: 2, PP: 2, Faults: []sim.Fault{{Kind: sim.SlowLoader, Ranks: []int{1}, From: 20, Delay: 100 * time.Millisecond}}}
	steps := filterByKind(recordJob(job)[0], profile.Step)
	label := job.Label()
	assert.InDelta(t, 1-sumDurations(steps[10:20])/sumDurations(steps[30:]), label.LostFraction, 0.01)
	label.LostFraction = 0
	assert.Equal(t, sim.Label{
		Kind: "slow_rank", Ranks: []int{1}, Hosts: []string{"node000"}, Bound: "host", Cause: "dataloader", FirstStep: 20, LastStep: 39,
	}, label)
}

func TestLabel_RunAheadHidesSlowLoader(t *testing.T) {
	job := sim.Job{DP: 2, RunAhead: true, Faults: []sim.Fault{{Kind: sim.SlowLoader, Ranks: []int{1}, From: 20, Delay: 40 * time.Millisecond}}}
	assert.InDelta(t, 0, job.Label().LostFraction, 0.001)
}

func TestLabel_SlowLinkRanks(t *testing.T) {
	suspects := func(over sim.Links, ranks ...int) []int {
		return sim.Job{TP: 2, DP: 4, PP: 2, RanksPerHost: 4, Faults: []sim.Fault{{Kind: sim.SlowLink, Ranks: ranks, Over: over, Factor: 3}}}.Label().Ranks
	}
	assert.Equal(t, []int{1, 3, 5, 7}, suspects(sim.DataLinks, 3))
	assert.Equal(t, []int{3}, suspects("", 3))
	assert.Equal(t, []int{4, 5, 6, 7}, suspects(sim.RemoteLinks, 4, 5, 6, 7))
}

func TestRun_HungRankHasNoOutstandingLaunch(t *testing.T) {
	for seed := range uint64(10) {
		job := sim.Job{Seed: seed, TP: 2, DP: 2, PP: 2, RunAhead: seed%2 == 0, Faults: []sim.Fault{{Kind: sim.Hang, Ranks: []int{5}, From: 6}}}
		for rank, s := range recordJob(job) {
			outstanding := len(filterByKind(s, profile.Launch)) - len(filterByKind(s, profile.Compute)) - len(filterByKind(s, profile.Comm))
			assert.Equal(t, rank == 5, outstanding == 0, "seed %d, rank %d", seed, rank)
			assert.False(t, s.Finished)
		}
	}
}

func TestRun_RestartChangesPIDsAndRewindsSteps(t *testing.T) {
	streams := recordJob(sim.Job{DP: 2, Steps: 20, Faults: []sim.Fault{{Kind: sim.Restart, From: 10}}})
	require.Len(t, streams, 4)
	before, after := filterByKind(streams[0], profile.Step), filterByKind(streams[2], profile.Step)
	assert.NotEqual(t, streams[0].Origin.PID, streams[2].Origin.PID)
	assert.Less(t, after[0].Seq, before[len(before)-1].Seq)
	assert.Greater(t, after[0].Start, before[len(before)-1].End)
	assert.Equal(t, []bool{false, true}, []bool{streams[0].Finished, streams[2].Finished})
}

func TestRecording_Options(t *testing.T) {
	steps := func(job sim.Job) (numbers []int64) {
		job.Steps = 8
		for _, r := range filterByKind(recordJob(job)[0], profile.Step) {
			numbers = append(numbers, r.Seq)
		}
		return numbers
	}
	assert.Empty(t, steps(sim.Job{Recording: sim.Recording{NoMarkers: true}}))
	assert.Equal(t, []int64{0, 1, 5, 6}, steps(sim.Job{Recording: sim.Recording{Window: 2, Gap: 3}}))
	assert.Equal(t, []int64{0, 1, 2}, steps(sim.Job{Faults: []sim.Fault{{Kind: sim.Silence, From: 3}}}))
	assert.Contains(t, []int64{2, 3, 4}, steps(sim.Job{Recording: sim.Recording{Staggered: true}})[0])

	whole := recordJob(sim.Job{})[0].Records
	assert.InEpsilon(t, 0.8*float64(len(whole)), len(recordJob(sim.Job{Recording: sim.Recording{Dropped: 0.2}})[0].Records), 0.05)
	disordered := recordJob(sim.Job{Recording: sim.Recording{Disordered: true}})[0].Records
	assert.Len(t, disordered, len(whole))
	assert.NotEqual(t, whole, disordered)
}

func TestWithScenario_FaultsHaveCost(t *testing.T) {
	for _, scenario := range sim.Scenarios() {
		job, err := sim.Job{Seed: 3, TP: 2, DP: 8, PP: 2}.WithScenario(scenario)
		require.NoError(t, err)
		if label := job.Label(); label.Bound != "" {
			assert.Greater(t, label.LostFraction, 0.01, scenario)
		}
	}
	_, err := sim.Job{DP: 2}.WithScenario("heavy-stage")
	assert.ErrorContains(t, err, "does not fit")
	_, err = sim.Generate("meteor", 1)
	assert.ErrorContains(t, err, "throttled")
}

func BenchmarkRun(b *testing.B) {
	for _, replicas := range []int{1, 64} {
		b.Run(fmt.Sprint(16*replicas, "ranks"), func(b *testing.B) {
			records := 0
			run := sim.Job{TP: 4, DP: replicas, PP: 4, Steps: 1 << 30}.Run(func(s *profile.Stream) {
				s.Drain = func(batch []profile.Record) { records += len(batch) }
			})
			for b.Loop() {
				run.Next()
			}
			b.ReportMetric(float64(records)/b.Elapsed().Seconds(), "records/s")
		})
	}
}
