package slowrank

import (
	"cmp"
	"fmt"
	"slices"

	"monitord/detect"
	"monitord/internal/alert"
)

// maxSuspects bounds the suspects that an alert lists.
const maxSuspects = 8

// shortRunStats totals a rank's first steps, for a profile too short for the change-point test.
type shortRunStats struct {
	Excess    float64 `cbor:"Excess,omitempty"`
	StepTime  float64 `cbor:"Duration,omitempty"`
	StepCount int     `cbor:"Steps,omitempty"`
	// LastArrivalCount counts the collectives, of CollectiveCount, at which the rank arrived last.
	LastArrivalCount int `cbor:"Last,omitempty"`
	CollectiveCount  int `cbor:"Colls,omitempty"`
}

func (d *Detector) addShortRunStats(c *detect.Context, stages [][]*observation) {
	if c.Run.FrameCount > tuning.maxShortRunSteps {
		return
	}
	// A warm-up step counts only if it is the whole profile.
	if d.HasWarmUpStats {
		for _, state := range d.Ranks {
			state.ShortRun = shortRunStats{}
		}
	}
	d.HasWarmUpStats = c.Frame.WarmUp
	for _, stage := range stages {
		for _, o := range stage {
			stats := &o.state.ShortRun
			stats.Excess += o.SelfLowerBound - o.Expected
			stats.StepTime += float64(c.Frame.Duration)
			stats.StepCount++
		}
	}
	for _, g := range c.Frame.Groups {
		total := 0
		for _, count := range g.LastArrivalCounts {
			total += count
		}
		for m, count := range g.LastArrivalCounts {
			stats := &d.getRankState(c.Frame.Ranks[g.Members[m]].Rank).ShortRun
			stats.LastArrivalCount += count
			stats.CollectiveCount += total
		}
	}
}

// Finish implements detect.Finisher: it lists the suspects of a short profile, at info severity.
func (d *Detector) Finish(c *detect.Context) {
	if c.Run.FrameCount > tuning.maxShortRunSteps || len(d.Incidents) > 0 || len(d.Ranks) < 2 {
		return
	}
	// The ranks of a heavy stage arrive last without a fault.
	isArrivalInformative := len(d.Ranks) > 2 && c.Level(alert.Imbalance) == detect.NoEvidence
	var suspects []alert.Suspect
	for rank, state := range d.Ranks {
		stats := &state.ShortRun
		isMostlyLast := isArrivalInformative && 2*stats.LastArrivalCount > stats.CollectiveCount
		if stats.StepCount > 0 && (stats.Excess > c.Settings.SlowRankFloor*stats.StepTime || isMostlyLast) {
			suspects = append(suspects, alert.Suspect{
				Rank: rank, ExcessMs: alert.RoundMillis(stats.Excess / float64(stats.StepCount)),
				ArrivedLast: stats.LastArrivalCount, Collectives: stats.CollectiveCount,
			})
		}
	}
	if len(suspects) == 0 {
		return
	}
	// The product is large only if the rank both has a long self time and arrives last.
	score := func(s alert.Suspect) float64 { return max(s.ExcessMs, 0.001) * float64(1+s.ArrivedLast) }
	slices.SortFunc(suspects, func(a, b alert.Suspect) int {
		return cmp.Or(cmp.Compare(score(b), score(a)), a.Rank-b.Rank)
	})
	first := suspects[0]
	finding := alert.Alert{
		Kind: alert.SlowRank, Severity: alert.Info, Subject: "job", Bound: alert.UnknownBound, Cause: "too few steps",
		Next:     "profile five steps or more; three suffice only for a large and steady excess.",
		Evidence: alert.Evidence{Suspects: suspects[:min(len(suspects), maxSuspects)]},
	}
	finding.AddSentences(
		fmt.Sprintf("A profile of %s is too short to report a rank.", alert.FormatCount(c.Run.FrameCount, "step")),
		fmt.Sprintf("The first suspect is rank %d: its self time is %+.1f ms a step against its peers', "+
			"and it arrives last at %d of %d collectives.", first.Rank, first.ExcessMs, first.ArrivedLast, first.Collectives))
	c.Raise(string(alert.SlowRank)+" hint", finding, c.Run.First)
}
