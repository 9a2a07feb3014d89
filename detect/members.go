package detect

import (
	"fmt"
	"slices"
	"strings"

	"monitord/internal/alert"
	"monitord/internal/join"
)

// maxDescribedHosts is the largest number of hosts that DescribeMembers names.
const maxDescribedHosts = 3

// NodeKey identifies a member's machine: by host name, or else by the lowest rank on it.
func NodeKey(m join.Member) string {
	if m.Host != "" {
		return m.Host
	}
	return fmt.Sprintf("\x00%d", m.Rank-max(m.Device, 0))
}

// ListRanks returns the members' ranks, in the same order.
func ListRanks(members []join.Member) []int {
	ranks := make([]int, len(members))
	for i, m := range members {
		ranks[i] = m.Rank
	}
	return ranks
}

// ListHosts returns the members' distinct host names, sorted.
func ListHosts(members []join.Member) []string {
	var hosts []string
	for _, m := range members {
		if m.Host != "" {
			hosts = append(hosts, m.Host)
		}
	}
	slices.Sort(hosts)
	return slices.Compact(hosts)
}

// DescribeMembers names members at the start of a sentence, as in "Rank 13 (node001, device 5)".
func DescribeMembers(members []join.Member) string {
	var location []string
	if hosts := ListHosts(members); len(hosts) <= maxDescribedHosts {
		location = hosts
	}
	if len(members) == 1 && members[0].Device >= 0 {
		location = append(location, fmt.Sprintf("device %d", members[0].Device))
	}
	text := alert.Capitalize(alert.FormatRanks(ListRanks(members)))
	if len(location) > 0 {
		text += " (" + strings.Join(location, ", ") + ")"
	}
	return text
}

// SetFaultyRanks sets the alert's subject, ranks, hosts and devices from members,
// which must be in ascending order of rank and not empty. a.Kind must be set.
func SetFaultyRanks(a *alert.Alert, members []join.Member) {
	a.Ranks, a.Hosts = ListRanks(members), ListHosts(members)
	a.Subject = fmt.Sprintf("rank %d", members[0].Rank)
	if len(members) > 1 && len(a.Hosts) == 1 && a.Kind == alert.SlowRank {
		a.Subject = "host " + a.Hosts[0]
	}
	if !slices.ContainsFunc(members, func(m join.Member) bool { return m.Device < 0 }) {
		for _, m := range members {
			a.Evidence.Devices = append(a.Evidence.Devices, m.Device)
		}
	}
}
