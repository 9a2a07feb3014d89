package score

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/profile"
	"monitord/internal/sim"
)

// Each overlapped gradient bucket repeats the wait for a healthy rank that is 1 or 2% slower than the others.
func TestInspector_DeepOverlappedModelReportsOnlyTheSlowRank(t *testing.T) {
	for seed := range uint64(12) {
		job := sim.Job{
			Seed: 84174 + seed, Feed: profile.Inspector, TP: 2 - int(seed%2), DP: 4, Steps: 60,
			Layers: 12 * (1 + int(seed%3)), Microbatches: 3 - 2*int(seed/2%2), Reduction: sim.Overlapped,
		}
		for _, slowRanks := range [][]int{nil, {3}} {
			t.Run(fmt.Sprint(job.Seed, slowRanks), func(t *testing.T) {
				if slowRanks != nil {
					job.Faults = []sim.Fault{{Kind: sim.Throttle, Ranks: slowRanks, From: 30 * int(seed/4%2), Factor: 1.3}}
				}
				incidents, err := play(job)
				require.NoError(t, err)
				var namedRanks []int
				for _, incident := range incidents {
					namedRanks = append(namedRanks, incident.NamedRanks...)
				}
				assert.Equal(t, slowRanks, namedRanks)
			})
		}
	}
}
