package advisor

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"monitord/internal/join"
	"monitord/internal/profile"
)

// route is a rank's traffic over one transport, to one rank or, for profile.Unknown, to all.
type route struct {
	transport string
	to        int
}

type traffic struct {
	bytes   float64
	transit total
}

// rate is in GB/s.
func (t *traffic) rate() float64 { return t.bytes / t.transit.sum }

// sizeClass is equal for amounts within a factor of about 1.4. Rates are comparable only within a class.
func sizeClass(bytes float64) int { return int(math.Round(2 * math.Log2(bytes))) }

func (s *rankSums) addLinks(links []profile.Link, step int64, decay float64) {
	for _, t := range s.routes {
		t.bytes *= decay
		t.transit.add(0, step, decay)
	}
	for _, link := range links {
		key := route{link.Transport, link.To}
		if link.Bytes <= 0 || link.Transit <= 0 || link.From != s.rank || link.To == s.rank {
			continue
		}
		if s.routes[key] == nil {
			if len(s.routes) >= maxRoutes {
				continue
			}
			if s.routes == nil {
				s.routes = make(map[route]*traffic)
			}
			s.routes[key] = &traffic{}
		}
		s.routes[key].bytes += float64(link.Bytes)
		s.routes[key].transit.add(float64(link.Transit), step, 1)
	}
}

// estimateSmallPacketLoss returns the transit time of small packets in excess of their bytes at the large
// packets' rate, or their whole transit time if the link has no large packets.
func estimateSmallPacketLoss(links []profile.Link) time.Duration {
	var sum time.Duration
	for _, link := range links {
		lost := min(link.SmallTransit, link.Transit)
		if large := link.Bytes - link.SmallBytes; large > link.Bytes/100 {
			lost -= scaleDuration(link.Transit-lost, link.SmallBytes, large)
		}
		if link.Elapsed > 0 { // Parallel links lose the same wall time.
			lost = scaleDuration(lost, int64(link.Elapsed), int64(link.Transit))
		}
		sum += max(lost, 0)
	}
	return sum
}

type usedRoute struct {
	from *rankSums
	route
	*traffic
}

func (u usedRoute) String() string {
	if u.to == profile.Unknown {
		return fmt.Sprintf("from rank %d", u.from.rank)
	}
	return fmt.Sprintf("from rank %d to rank %d", u.from.rank, u.to)
}

// findSlowRoutes compares ranks' totals, and single links, with the fastest of the same size class and transport.
func findSlowRoutes(c *check, r *run, candidates []int) []Finding {
	classes := make(map[string][]usedRoute)
	for _, s := range r.sortedRanks(c.requiredData) {
		for _, key := range slices.SortedFunc(maps.Keys(s.routes), func(a, b route) int { return a.to - b.to }) {
			if t := s.routes[key]; t.bytes >= 1 {
				class := fmt.Sprint(key.transport, key.to == profile.Unknown, sizeClass(t.bytes/s.steps))
				classes[class] = append(classes[class], usedRoute{s, key, t})
			}
		}
	}
	var findings []Finding
	for _, class := range slices.Sorted(maps.Keys(classes)) {
		worst, best, ok := findSlowest(classes[class], usedRoute.rate, func(u usedRoute) bool {
			return isCandidate(candidates, u.from.rank) || isCandidate(candidates, u.to)
		})
		if !ok {
			continue
		}
		if f, significant := c.newFinding(r, worst.transit.sum/worst.from.steps*(1-worst.rate()/best.rate())); significant {
			f.Rank, f.Step, f.BestRank = worst.from.rank, worst.transit.peakStep, best.from.rank
			f.Summary = fmt.Sprintf("%s %s reaches %.3g GB/s, against %.3g GB/s %s.", worst.transport, worst, worst.rate(), best.rate(), best)
			findings = append(findings, f)
		}
	}
	return findings
}

// findSlowest returns the slowest eligible item and the fastest of all, if the gap between them exceeds minGap.
func findSlowest[T any](all []T, rate func(T) float64, isEligible func(T) bool) (worst, best T, ok bool) {
	var mean float64
	best = all[0]
	for _, one := range all {
		if isEligible(one) && (!ok || rate(one) < rate(worst)) {
			worst, ok = one, true
		}
		if rate(one) > rate(best) {
			best = one
		}
		mean += rate(one) / float64(len(all))
	}
	return worst, best, ok && rate(best)-rate(worst) > minGap*mean
}

// maxGroups bounds the pairs of communicator and operation that a run tracks.
const maxGroups = 1 << 14

type groupKey struct {
	name  string
	first int // rank
	op    profile.Op
}

type groupSums struct {
	groupKey
	traffic
	steps, count float64
	members      []int
}

// addGroups adds only complete groups: with a member absent, waiting would count as transfer.
func (r *run) addGroups(f *join.Frame, decay float64) {
	for i := range f.Groups {
		g := &f.Groups[i]
		if !g.Complete || g.PointToPoint || g.Name == "" || len(g.Members) < 2 {
			continue
		}
		for _, op := range g.Ops {
			key := groupKey{g.Name, f.Ranks[g.Members[0]].Rank, op.Op}
			sums := r.groups[key]
			if op.Bytes <= 0 || op.Transfer <= 0 || (sums == nil && len(r.groups) >= maxGroups) {
				continue
			}
			if sums == nil {
				sums = &groupSums{groupKey: key}
				r.groups[key] = sums
			}
			sums.members = sums.members[:0]
			for _, member := range g.Members {
				sums.members = append(sums.members, f.Ranks[member].Rank)
			}
			sums.steps, sums.count, sums.bytes = sums.steps*decay+1, sums.count*decay+float64(op.Count), sums.bytes*decay+float64(op.Bytes)
			sums.transit.add(float64(op.Transfer), f.Step, decay)
		}
	}
}

// findSlowGroups compares communicators of one size that run the same operation on messages of one size class.
func findSlowGroups(c *check, r *run, candidates []int) []Finding {
	classes := make(map[string][]*groupSums)
	for _, g := range slices.SortedFunc(maps.Values(r.groups), func(a, b *groupSums) int {
		return cmp.Or(a.first-b.first, cmp.Compare(a.name, b.name))
	}) {
		class := fmt.Sprint(g.op, len(g.members), sizeClass(g.bytes/g.count), sizeClass(g.bytes/g.steps))
		classes[class] = append(classes[class], g)
	}
	var findings []Finding
	for _, class := range slices.Sorted(maps.Keys(classes)) {
		worst, best, ok := findSlowest(classes[class], (*groupSums).rate, func(g *groupSums) bool {
			return slices.ContainsFunc(g.members, func(rank int) bool { return isCandidate(candidates, rank) })
		})
		if !ok {
			continue
		}
		if f, significant := c.newFinding(r, worst.transit.sum/worst.steps*(1-worst.rate()/best.rate())); significant {
			f.Rank, f.Step, f.BestRank, f.Common = worst.first, worst.transit.peakStep, best.first, true
			f.Summary = fmt.Sprintf("%s in group %q (%d ranks, from rank %d) reaches %.3g GB/s, against %.3g GB/s in group %q.",
				worst.op, worst.name, len(worst.members), worst.first, worst.rate(), best.rate(), best.name)
			findings = append(findings, f)
		}
	}
	return findings
}

// minExposedShare is the fraction of the step above which exposed communication is a finding.
// Tensor parallelism normally exposes less.
const minExposedShare = 1.0 / 3

// findExposedComm selects the rank with the least exposed communication, minus its known waiting,
// so that the wait for a slow rank is not counted.
func findExposedComm(c *check, r *run, candidates []int) []Finding {
	ranks := r.sortedRanks(kernelData)
	if candidates != nil || len(ranks) == 0 {
		return nil
	}
	exposed := func(s *rankSums) float64 { return s.mean(exposedCommTime) - s.mean(waitTime) }
	least := slices.MinFunc(ranks, func(a, b *rankSums) int { return cmp.Compare(exposed(a), exposed(b)) })
	f, _ := c.newFinding(r, exposed(least))
	if f.Share < minExposedShare {
		return nil
	}
	f.Rank, f.Step, f.BestRank, f.Common = least.rank, least.totals[exposedCommTime].peakStep, least.rank, true
	f.Summary = fmt.Sprintf("Each rank spends at least %s a step in communication that no compute overlaps.", formatMillis(exposed(least)))
	if transfer := least.mean(transferTime); transfer > 0 && transfer < exposed(least)/2 {
		f.Summary += fmt.Sprintf(" Its links carry data for only %s; the rest is waiting.", formatMillis(transfer))
		f.Action = "Profile every member of the group, to find the rank that the others wait for."
	}
	return []Finding{f}
}
