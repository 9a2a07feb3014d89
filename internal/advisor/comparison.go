package advisor

import (
	"cmp"
	"fmt"
	"math"
	"slices"
)

const maxDetails = 5

// findAcrossJob returns the finding for the whole job, and those of each stage that name another rank.
func (c *check) findAcrossJob(r *run) []Finding {
	findings := c.findWithinStages(r, nil)
	if c.find != nil || c.isWork {
		return findings
	}
	ranks := r.sortedRanks(c.requiredData)
	worst, best, mean := findExtremes(ranks, c.measure, nil)
	f, significant := c.compareRanks(r, worst, best, worst.mean(c.measure))
	if !significant {
		return findings
	}
	gap := worst.mean(c.measure) - best.mean(c.measure)
	if f.Common = len(ranks) > 1 && (gap <= minGap*mean || gap < minShare*r.meanStepTime()); f.Common {
		f.Summary = "Each rank " + fmt.Sprintf(c.phrase, formatMillis(mean)) + "."
	}
	return append(slices.DeleteFunc(findings, func(g Finding) bool { return g.Rank == f.Rank }), f)
}

// findWithinStages compares the worst of each stage, or of its candidates, with the stage's best.
func (c *check) findWithinStages(r *run, candidates []int) []Finding {
	var findings []Finding
	if c.find != nil {
		findings = c.find(c, r, candidates)
	} else {
		stages := r.groupByStage(c.requiredData)
		for _, stage := range stages {
			worst, best, mean := findExtremes(stage, c.measure, candidates)
			if worst == nil {
				continue
			}
			gap := worst.mean(c.measure) - best.mean(c.measure)
			if f, significant := c.compareRanks(r, worst, best, gap); significant && gap > minGap*mean {
				f.Stage = optionalStage(worst, len(stages))
				findings = append(findings, f)
			}
		}
	}
	sortFindings(findings)
	return findings[:min(len(findings), maxPerKind)]
}

// isCandidate searches the sorted candidates. Nil includes every rank.
func isCandidate(candidates []int, rank int) bool {
	_, found := slices.BinarySearch(candidates, rank)
	return found || candidates == nil
}

// findExtremes returns the worst candidate, if there is one, the best rank and the mean of all.
func findExtremes(ranks []*rankSums, m measure, candidates []int) (worst, best *rankSums, mean float64) {
	for _, s := range ranks {
		if isCandidate(candidates, s.rank) && (worst == nil || s.mean(m) > worst.mean(m)) {
			worst = s
		}
		if best == nil || s.mean(m) < best.mean(m) {
			best = s
		}
		mean += s.mean(m) / float64(len(ranks))
	}
	return worst, best, mean
}

func optionalStage(s *rankSums, stages int) *int {
	if stages < 2 {
		return nil
	}
	return new(s.stage)
}

// newFinding returns a finding with an avoidable cost of nanos, and whether that reaches minShare.
func (c *check) newFinding(r *run, nanos float64) (Finding, bool) {
	share := nanos / r.meanStepTime()
	return Finding{
		Dimension: c.dimension, Kind: c.kind, Action: c.describeAction(r), AtStakeMs: toMillis(nanos), Share: math.Round(share*1e4) / 1e4,
	}, share >= minShare
}

func (c *check) compareRanks(r *run, worst, best *rankSums, atStake float64) (Finding, bool) {
	f, significant := c.newFinding(r, atStake)
	if !significant {
		return f, false
	}
	f.Rank, f.Step, f.BestRank = worst.rank, worst.totals[c.measure].peakStep, best.rank
	f.Summary = fmt.Sprintf("Rank %d "+c.phrase, worst.rank, formatMillis(worst.mean(c.measure)))
	if best != worst {
		f.Summary += fmt.Sprintf(", against %s on rank %d", formatMillis(best.mean(c.measure)), best.rank)
	}
	f.Summary += "."
	if c.measure == clockLoss {
		f.Summary += fmt.Sprintf(" Its kernels ran at a mean of %.0f MHz, against %d MHz.", worst.mean(clockMHz), r.peakClockMHz)
	}
	if c.isWork {
		explainComputeGap(&f, r, worst, best, false)
	} else if c.hasDetails {
		f.Details = c.listDetails(r, worst, best)
	}
	return f, true
}

// listDetails lists the largest differences if the measure is work, and otherwise the largest times.
func (c *check) listDetails(r *run, worst, best *rankSums) []Change {
	if c.isWork && len(best.named[c.details]) == 0 {
		return nil // only its total is known
	}
	negligible := toMillis(minShare * r.meanStepTime() / 10)
	details := slices.DeleteFunc(diffTimes(r.meanTimes(c.details, worst), r.meanTimes(c.details, best)), func(d Change) bool {
		idle, _ := findIdleMeasure(d.Name)
		return d.ActualMs <= negligible || (c.isWork && d.ChangeMs <= negligible) || (c.details == idleCauses && idle != c.measure)
	})
	if !c.isWork {
		slices.SortStableFunc(details, func(a, b Change) int { return cmp.Compare(b.ActualMs, a.ActualMs) })
	}
	return details[:min(len(details), maxDetails)]
}

func formatMillis(nanos float64) string { return fmt.Sprintf("%.1f ms", nanos/1e6) }
