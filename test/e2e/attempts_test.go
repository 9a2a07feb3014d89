package e2e

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/profile"
	"monitord/internal/sim"
)

func TestAttempts_SlowRankAfterResize(t *testing.T) {
	t.Parallel()
	for _, feed := range []profile.Feed{profile.MsMonitor, profile.Inspector, profile.Kineto, profile.Ascend} {
		for _, replicas := range []int{2, 3, 5} {
			t.Run(fmt.Sprint(feed, " from 3 replicas to ", replicas), func(t *testing.T) {
				dir := newJobDir(t)
				first := sim.Job{Seed: 1, Feed: feed, TP: 2, DP: 3, Steps: 20, Start: time.Now().Add(-2 * time.Minute)}
				second := sim.Job{
					Seed: 2, Feed: feed, TP: 2, DP: replicas, Steps: 40, StepTime: time.Second, Start: first.Start.Add(time.Minute), Attempt: 1,
					Faults: []sim.Fault{{Kind: sim.Throttle, Ranks: []int{2*replicas - 1}, From: 25, Factor: 1.3}},
				}
				require.NoError(t, first.Write(dir))
				require.NoError(t, second.Write(dir))

				check := func(command string, report document) {
					// Traces of one step from two processes can also be two runs, so analyze says how it read them.
					if command == "analyze" && !feed.Info().Streaming {
						require.Len(t, report.Problems, 1)
						assert.Contains(t, report.Problems[0].Message, "read as attempts of one job")
					} else {
						assert.Empty(t, report.Problems, command)
					}
					require.Len(t, report.Jobs, 1, command)
					var reported []string
					for _, a := range report.Jobs[0].Alerts {
						if a.Severity != alert.Info {
							reported = append(reported, fmt.Sprint(a.Kind, a.Ranks))
						}
					}
					assert.Equal(t, []string{fmt.Sprint(alert.SlowRank, second.Label().Ranks)}, reported, command)
				}
				check("analyze", analyze(t, dir))
				if replicas < first.DP {
					return // A daemon would wait for the removed ranks for the grace period, in wall time.
				}
				d := startDaemon(t, "run", dir)
				d.waitForSteps(55)
				check("run", d.getReport())
			})
		}
	}
}
