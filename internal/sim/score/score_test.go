package score_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/sim"
	"monitord/internal/sim/score"
)

// minCorrectShares are the shares of the seeded slice that must be entirely correct.
var minCorrectShares = map[score.View]float64{score.Profiler: 0.98, score.Inspector: 0.92, score.LossyInspector: 0.85}

// Misses are tolerated up to a share, and false positives not at all.
func TestScoreboard_SeededSlice(t *testing.T) {
	for view, minShare := range minCorrectShares {
		t.Run(string(view), func(t *testing.T) {
			cases, err := score.Cases(sim.Scenarios(), []score.View{view}, 1, 3, 0)
			require.NoError(t, err)
			results, err := score.Play(slices.DeleteFunc(cases, func(c score.Case) bool {
				job, err := c.Job()
				require.NoError(t, err)
				return job.Ranks()*job.Steps > 2500
			}))
			require.NoError(t, err)
			require.Greater(t, len(results), 50)
			var misses []string
			for _, r := range results {
				assert.False(t, r.ReportsHealthyRank || r.HasFalseAlarm, "false positive: %s", r.Describe())
				if r.Miss != "" {
					misses = append(misses, r.Describe())
				}
			}
			assert.GreaterOrEqual(t, 1-float64(len(misses))/float64(len(results)), minShare, strings.Join(misses, "\n"))
		})
	}
}

func TestScoreboard_AmbiguousJobs(t *testing.T) {
	for name, c := range map[string]struct {
		scenario string
		view     score.View
		seed     uint64
	}{
		"evaluation shifts sequence numbers":      {"mixed-healthy", score.Inspector, 730518009},
		"inexact baseline at constant step time":  {"healthy", score.LossyInspector, 730518014},
		"unrecorded all-to-all within a node":     {"slow-amid-imbalance", score.Inspector, 482913017},
		"slow hosts fall behind unequally":        {"all-slow-host", score.Inspector, 730518025},
		"lost records delay a second slow group":  {"slow-link-rank", score.LossyInspector, 730518013},
		"lost records shorten two initial steps":  {"dropped-records", score.Profiler, 608014273},
		"slow hosts show only in the last stage":  {"all-slow-host", score.Profiler, 421},
		"unequal loaders of hosts that run ahead": {"loader-stall", score.Profiler, 420},
	} {
		cases, err := score.Cases([]string{c.scenario}, []score.View{c.view}, c.seed, 1, 0)
		require.NoError(t, err)
		results, err := score.Play(cases)
		require.NoError(t, err)
		require.Len(t, results, 1)
		assert.Empty(t, results[0].Miss, "%s: %s", name, results[0].Describe())
	}
}

func TestCases_MaxRanks(t *testing.T) {
	cases, err := score.Cases([]string{"healthy"}, []score.View{score.Profiler}, 1, 20, 8)
	require.NoError(t, err)
	require.Len(t, cases, 20)
	for _, c := range cases {
		job, err := c.Job()
		require.NoError(t, err)
		assert.LessOrEqual(t, job.Ranks(), 8)
	}
}

func TestHealthyCases_ReachRankStepCount(t *testing.T) {
	cases, err := score.HealthyCases(score.Profiler, 1, 100_000)
	require.NoError(t, err)
	rankSteps := 0
	for _, c := range cases {
		assert.Less(t, rankSteps, 100_000)
		job, err := c.Job()
		require.NoError(t, err)
		assert.Empty(t, job.Label().Ranks)
		rankSteps += job.Ranks() * job.Steps
	}
	assert.GreaterOrEqual(t, rankSteps, 100_000)
}
