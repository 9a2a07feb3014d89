package slowlink

import (
	"fmt"
	"maps"
	"slices"
	"strconv"

	"monitord/detect"
	"monitord/internal/alert"
	"monitord/internal/join"
)

const (
	// maxDelaySteps is the longest that an alert waits for more slow groups, which can narrow its ranks.
	maxDelaySteps = 12
	// incidentMergeSteps is the largest distance between the onsets of two groups in one incident.
	incidentMergeSteps = 5
	// maxSuspects bounds the nodes, each given by its lowest rank, that an alert without ranks lists.
	maxSuspects = 8
)

// addToIncident returns the key of a reported group's incident. Groups that slow together share one.
func (d *Detector) addToIncident(group *join.GroupStep, g *groupState) string {
	if g.IncidentKey != "" {
		return g.IncidentKey
	}
	// The group's earlier outliers were probably this fault.
	d.OutlierCount -= g.OutlierCount
	g.OutlierCount = 0
	g.IncidentKey = fmt.Sprintf("%s %s", alert.SlowLink, group.Name)
	for _, key := range slices.Sorted(maps.Keys(d.Incidents)) {
		for _, name := range d.Incidents[key] {
			other := d.Groups[name].Change.Active
			if other != nil && g.Change.Active.Onset.Ordinal-other.Onset.Ordinal <= incidentMergeSteps {
				g.IncidentKey = key
			}
		}
	}
	if !slices.Contains(d.Incidents[g.IncidentKey], group.Name) {
		d.Incidents[g.IncidentKey] = append(d.Incidents[g.IncidentKey], group.Name)
	}
	return g.IncidentKey
}

func (d *Detector) removeFromIncident(c *detect.Context, g *groupState, reason string) {
	key := g.IncidentKey
	g.IncidentKey = ""
	if !slices.ContainsFunc(d.Incidents[key], func(name string) bool { return d.Groups[name].IncidentKey == key }) {
		delete(d.Incidents, key)
		c.Resolve(key, reason)
	}
}

// isSpreading reports whether a group that is not reported was slow in its last two steps.
func (d *Detector) isSpreading() bool {
	for _, g := range d.Groups {
		if g.Change.IsElevated() && g.Change.PreviousSample() != nil {
			return true
		}
	}
	return false
}

// listAccumulatingGroups returns the members of each group that has been slow for several steps but is not
// reported yet, as when its records are being lost. That is too little to raise an alert, but enough to exclude ranks.
func (d *Detector) listAccumulatingGroups() (groups [][]join.Member) {
	for _, g := range d.Groups {
		if g.Change.IsAccumulating() && len(g.Members) > 0 {
			groups = append(groups, g.Members)
		}
	}
	return groups
}

func (d *Detector) raiseIncident(c *detect.Context, key string) {
	var groups [][]join.Member
	var worst *groupState
	var worstName string
	lostFraction, excessFraction := 0.0, 0.0
	for _, name := range d.Incidents[key] {
		g := d.Groups[name]
		if len(g.Members) > 0 {
			groups = append(groups, g.Members)
		}
		if g.IncidentKey != key {
			continue
		}
		anomaly := g.Change.Active
		lostFraction = max(lostFraction, anomaly.LostFraction())
		excessFraction += anomaly.Onset.Excess / anomaly.Onset.StepTime
		if worst == nil || anomaly.LostTime > worst.Change.Active.LostTime {
			worst, worstName = g, name
		}
	}
	anomaly := worst.Change.Active
	if lostFraction < c.Settings.SlowRankFloor/2 && excessFraction < c.Settings.SlowRankFloor {
		return
	}
	members := intersectGroups(groups)
	if c.Firing(key) == nil && len(members) > 1 && anomaly.AffectedSteps < maxDelaySteps && d.isSpreading() {
		return // a further slow group may exclude some of these ranks
	}
	if narrowed := intersectGroups(append(d.listAccumulatingGroups(), groups...)); len(narrowed) < len(members) {
		members = narrowed
	}
	if anomaly.HealthyStepTime > 0 && len(groups) > 1 {
		// The costs of one rank's groups add up, which the step time shows best.
		stepLoss := 1 - anomaly.HealthyStepTime/c.Baseline.RecentStepTime(c.StepTime)
		lostFraction = max(lostFraction, alert.Round(min(stepLoss, excessFraction)))
	}
	onset, ratio := c.Run.Onset(anomaly.Onset), worst.Latest/worst.Expected
	finding := alert.Alert{
		Kind: alert.SlowLink, Severity: c.Settings.HardwareSeverity(lostFraction, anomaly.AffectedSteps),
		Bound: alert.NetworkBound, Cause: worst.Op.String(), LostFraction: lostFraction,
		Next: alert.Remediation(alert.NetworkBound, ""),
		Evidence: alert.Evidence{Group: worstName, Collective: worst.Op.String(), Numbers: map[string]float64{
			"slowdown_ratio": alert.Round(ratio), "slow_groups": float64(len(groups)),
		}},
	}
	if worst.MessageBytes > 0 {
		finding.Evidence.Numbers["bandwidth_gb_per_s"] = alert.Round(1 / worst.Latest)
		finding.Evidence.Numbers["expected_bandwidth_gb_per_s"] = alert.Round(1 / worst.Expected)
	}
	describeLocation(&finding, members, len(groups), onset.Step)
	others := ""
	if count := len(groups) - 1; count > 0 {
		others = fmt.Sprintf(", and %s %s slow too", alert.FormatCount(count, "other group"), alert.Pluralize(count, "is", "are"))
	}
	finding.AddSentences(
		fmt.Sprintf("With waiting excluded, %s in group %s takes %s as long as expected%s.",
			worst.Op, worstName, alert.FormatRatio(ratio), others),
		alert.FormatCost(lostFraction, 0, 0))
	c.Raise(key, finding, onset)
}

// describeLocation names members, the result of intersectGroups. Several slow groups
// that share more than one node indicate one of those nodes or a switch between them,
// but not which, so their members are only listed as suspects.
func describeLocation(finding *alert.Alert, members []join.Member, groupCount int, onsetStep int64) {
	spansNodes := slices.ContainsFunc(members, func(m join.Member) bool { return detect.NodeKey(m) != detect.NodeKey(members[0]) })
	if groupCount == 1 || !spansNodes || len(members) == 2 {
		detect.SetFaultyRanks(finding, members)
		finding.AddSentences(fmt.Sprintf("%s: the network is slow since step %d.", detect.DescribeMembers(members), onsetStep))
		return
	}
	finding.Subject = "job"
	seenNodes := make(map[string]bool)
	for _, m := range members {
		if node := detect.NodeKey(m); !seenNodes[node] && len(seenNodes) < maxSuspects {
			seenNodes[node] = true
			finding.Evidence.Suspects = append(finding.Evidence.Suspects, alert.Suspect{Rank: m.Rank})
		}
	}
	finding.AddSentences(fmt.Sprintf("The network is slow since step %d.", onsetStep),
		detect.DescribeMembers(members)+" are in the slow groups; the data does not show which node or switch is at fault.")
}

// intersectGroups returns the ranks that are in every group or, failing that, the
// groups' ranks on the nodes that every group spans, or else all their ranks.
func intersectGroups(groups [][]join.Member) []join.Member {
	all := slices.Concat(groups...)
	slices.SortFunc(all, func(a, b join.Member) int { return a.Rank - b.Rank })
	all = slices.Compact(all)
	rankKey := func(m join.Member) string { return strconv.Itoa(m.Rank) }
	for _, keyOf := range []func(join.Member) string{rankKey, detect.NodeKey} {
		groupCounts := make(map[string]int)
		for i, members := range groups {
			for _, m := range members {
				if key := keyOf(m); groupCounts[key] == i {
					groupCounts[key]++
				}
			}
		}
		common := slices.DeleteFunc(slices.Clone(all), func(m join.Member) bool { return groupCounts[keyOf(m)] < len(groups) })
		if len(common) > 0 {
			return common
		}
	}
	return all
}
