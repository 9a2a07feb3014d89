package slowrank

import (
	"slices"
	"time"

	"monitord/detect"
	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
)

// suppressionRule attributes a part of a rank's excess to something other than that rank.
type suppressionRule struct {
	name string
	// excuse is a pure function that returns that part, in nanoseconds. The excess is positive.
	excuse func(*ruleInput, *observation) float64
}

// peerRules apply to a comparison with a peer. A rank is excused by the largest result of any rule.
var peerRules = []suppressionRule{
	{"blocked rank", excuseBlockedRank},
	{"unrecorded transfers", excuseUnrecordedTransfers},
	{"misaligned peer", excuseMisalignedPeer},
	{"impossible duration", excuseImpossibleDuration},
	{"constant offset", excuseConstantOffset},
}

// onsetRules keep a rank from being newly reported. They also apply to a comparison with a baseline.
var onsetRules = []suppressionRule{
	{"coupled node", excuseCoupledNode},
	{"scattered ranks", excuseScatteredRank},
	{"slow link", excuseDuringSlowLink},
	{"job-wide slowdown", excuseJobWideSlowdown},
}

// groupRole is equal for the groups that have the same purpose for different ranks of a stage.
type groupRole struct{ size, rankStride int }

// ruleInput holds the rules' per-frame input. Times are nanoseconds.
type ruleInput struct {
	floor float64
	roles map[string]groupRole
	// stageSizes counts the ranks of each stage.
	stageSizes map[int]int
	// provenLeads is the result of measureProvenLeads.
	provenLeads map[int]float64
	// coupledSelfTimes is the result of findCoupledNodes.
	coupledSelfTimes map[int]float64
	// scattered is the result of findScatteredRanks.
	scattered   map[int]bool
	hasSlowLink bool
	// jobWideStepTime is the step time that a job-wide slowdown has reached, or zero.
	stepTime, jobWideStepTime float64
	// maxStepTime is the upper bound of this one step's time. stepTime may be a mean.
	maxStepTime float64
}

func newRuleInput(f *join.Frame, floor, maxStepTime float64) *ruleInput {
	in := &ruleInput{floor: floor, maxStepTime: maxStepTime, roles: make(map[string]groupRole, len(f.Groups))}
	in.stageSizes = make(map[int]int, f.Stages)
	for i := range f.Ranks {
		in.stageSizes[f.Ranks[i].Stage]++
	}
	for _, g := range f.Groups {
		if !g.PointToPoint && len(g.Members) > 1 {
			in.roles[g.Name] = groupRole{g.Size, f.Ranks[g.Members[1]].Rank - f.Ranks[g.Members[0]].Rank}
		}
	}
	if hasUnrecordedTransfers(f) {
		in.provenLeads = measureProvenLeads(f)
	}
	return in
}

// applyRules raises o.excused to the largest result of rules.
func applyRules(rules []suppressionRule, in *ruleInput, o *observation) {
	for _, rule := range rules {
		if o.excused >= o.Excess() {
			return
		}
		o.excused = max(o.excused, rule.excuse(in, o))
	}
}

func excuseAllIf(condition bool, o *observation) float64 {
	if condition {
		return o.Excess()
	}
	return 0
}

// excuseBlockedRank excuses a rank that waits longer than its peer in some group: it
// is blocked there by another rank, however late it is in its other groups.
func excuseBlockedRank(in *ruleInput, o *observation) float64 {
	differences := make(map[groupRole]time.Duration)
	for _, g := range o.Groups {
		differences[in.roles[g.Name]] += g.Time
	}
	for _, g := range o.peer.Groups {
		differences[in.roles[g.Name]] -= g.Time
	}
	var longerWaits time.Duration
	for _, difference := range differences {
		longerWaits += max(difference, 0)
	}
	lag := max(o.Excess()-measureRepeatedWaits(in, o), in.floor*o.scale)
	return excuseAllIf(float64(longerWaits) > tuning.collectives.maxWaitShare*lag, o)
}

// excuseUnrecordedTransfers excuses the excess that may be a wait in an unrecorded send or receive.
func excuseUnrecordedTransfers(in *ruleInput, o *observation) float64 {
	if in.provenLeads == nil {
		return 0
	}
	return max(o.Excess()-in.provenLeads[o.Rank], 0)
}

// excuseMisalignedPeer excuses a rank whose step covers another interval than its peer's.
func excuseMisalignedPeer(_ *ruleInput, o *observation) float64 {
	longer, shorter := max(o.Duration, o.peer.Duration), min(o.Duration, o.peer.Duration)
	return excuseAllIf(float64(longer) > tuning.collectives.maxStepTimeRatio*float64(shorter), o)
}

// excuseImpossibleDuration excuses a rank whose peer has a collective that is longer than the step.
func excuseImpossibleDuration(in *ruleInput, o *observation) float64 {
	isImpossible := func(c model.Collective) bool { return float64(c.Duration) > in.maxStepTime }
	return excuseAllIf(float64(o.peer.Comm) > in.maxStepTime && slices.ContainsFunc(o.peer.Collectives, isImpossible), o)
}

// excuseConstantOffset counts only the growth of a rank's excess, since overlapping collectives magnify a healthy
// rank's constant lag. Without a baseline, it excuses an excess that is small once each wait is counted only once.
func excuseConstantOffset(in *ruleInput, o *observation) float64 {
	if o.state.hasBaseline() {
		return max(o.state.BaselineOffset*o.scale, 0)
	}
	return excuseAllIf(o.Excess()-measureRepeatedWaits(in, o) < tuning.collectives.maxOffsetFactor*in.floor*o.scale, o)
}

// measureRepeatedWaits returns the part of the peer's longer waiting that may be one lag, repeated in each of the
// gradient reductions that overlap the backward pass. The longest of them shows that lag in full.
func measureRepeatedWaits(in *ruleInput, o *observation) float64 {
	own, repeated := sumReductions(in, o), time.Duration(0)
	for role, peer := range sumReductions(in, o.peer) {
		repeated += max(peer.total-own[role].total-max(peer.longest-own[role].longest, 0), 0)
	}
	return float64(repeated)
}

type reductionTimes struct{ total, longest time.Duration }

// sumReductions returns the times of a rank's reductions by the role of their group. It omits tensor
// parallelism, whose reductions block: the group with the most collectives, if it is smaller than the stage.
func sumReductions(in *ruleInput, o *observation) map[groupRole]reductionTimes {
	counts := make([]int, len(o.Groups))
	for _, c := range o.Collectives {
		counts[c.Group]++
	}
	times := make(map[groupRole]reductionTimes)
	for _, c := range o.Collectives {
		role := in.roles[o.Groups[c.Group].Name]
		isTensorParallel := role.size > 0 && role.size < in.stageSizes[o.Stage] && counts[c.Group] == slices.Max(counts)
		if (c.Op == profile.AllReduce || c.Op == profile.ReduceScatter) && !isTensorParallel {
			times[role] = reductionTimes{times[role].total + c.Duration, max(times[role].longest, c.Duration)}
		}
	}
	return times
}

// excuseCoupledNode excuses the excess that a rank shares with a node whose ranks wait for each other unrecorded.
func excuseCoupledNode(in *ruleInput, o *observation) float64 {
	nodeSelf, isCoupled := in.coupledSelfTimes[o.Rank]
	if !isCoupled {
		return 0
	}
	return min(max(nodeSelf-o.Expected, 0), o.Excess())
}

// excuseScatteredRank excuses one of many late ranks that do not fill their nodes.
func excuseScatteredRank(in *ruleInput, o *observation) float64 {
	return excuseAllIf(in.scattered[o.Rank], o)
}

// excuseDuringSlowLink excuses every rank while a link is slow, which changes the collectives' overlap.
func excuseDuringSlowLink(in *ruleInput, o *observation) float64 {
	return excuseAllIf(in.hasSlowLink, o)
}

// excuseJobWideSlowdown excuses a rank during a job-wide slowdown, unless half of its excess lengthens the step further.
func excuseJobWideSlowdown(in *ruleInput, o *observation) float64 {
	return excuseAllIf(in.jobWideStepTime > 0 && in.stepTime-in.jobWideStepTime < o.Excess()/2, o)
}

// findScatteredRanks returns the significantly late ranks that are at most half of their
// node, if at least minScatteredRanks ranks on several nodes are late.
func findScatteredRanks(all []*observation, floor float64) map[int]bool {
	var late []*observation
	for _, o := range all {
		if o.isSignificant(o.effect()*o.scale, floor) {
			late = append(late, o)
		}
	}
	if len(late) < tuning.collectives.minScatteredRanks || isOneNode(late) {
		return nil
	}
	rankCounts, lateCounts := countByNode(all), countByNode(late)
	scattered := make(map[int]bool, len(late))
	for _, o := range late {
		node := detect.NodeKey(o.Member)
		scattered[o.Rank] = 2*lateCounts[node] <= rankCounts[node]
	}
	return scattered
}

func countByNode(ranks []*observation) map[string]int {
	counts := make(map[string]int)
	for _, o := range ranks {
		counts[detect.NodeKey(o.Member)]++
	}
	return counts
}

// hasUnrecordedTransfers reports whether the job is a pipeline whose sends and receives are not recorded.
func hasUnrecordedTransfers(f *join.Frame) bool {
	return f.Stages > 1 && !hasTransfers(f)
}

func hasTransfers(f *join.Frame) bool {
	return slices.ContainsFunc(f.Groups, func(g join.GroupStep) bool { return g.PointToPoint })
}

// measureProvenLeads returns, by rank, the lateness that an unrecorded transfer cannot
// explain. A blocked rank is as late as the faulty one, but the others wait only for the
// faulty one in all of its subgroups, of which it needs two. A lead in another stage
// is subtracted, since a transfer can pass it on.
func measureProvenLeads(f *join.Frame) map[int]float64 {
	leads, groupCounts := make([]time.Duration, len(f.Ranks)), make([]int, len(f.Ranks))
	for _, g := range f.Groups {
		if !g.Matched || len(g.Members) == len(f.Ranks) {
			continue
		}
		longestWait := slices.Max(g.Waits)
		for m, i := range g.Members {
			groupCounts[i]++
			if lead := longestWait - g.Waits[m]; groupCounts[i] == 1 || lead < leads[i] {
				leads[i] = lead
			}
		}
	}
	stageLeads := make([]time.Duration, f.Stages)
	for i := range f.Ranks {
		if groupCounts[i] < 2 {
			leads[i] = 0
		}
		stageLeads[f.Ranks[i].Stage] = max(stageLeads[f.Ranks[i].Stage], leads[i])
	}
	slices.Sort(stageLeads)
	runnerUp := stageLeads[len(stageLeads)-2]
	proven := make(map[int]float64, len(f.Ranks))
	for i := range f.Ranks {
		proven[f.Ranks[i].Rank] = float64(max(leads[i]-runnerUp, 0))
	}
	return proven
}
