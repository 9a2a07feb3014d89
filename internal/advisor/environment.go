package advisor

import (
	"fmt"
	"slices"
	"strconv"
)

// harmfulSetting is an environment variable with values that slow a job.
type harmfulSetting struct {
	name           string
	isHarmful      func(value string) bool
	effect, action string
}

func isOneOf(values ...string) func(string) bool {
	return func(value string) bool { return slices.Contains(values, value) }
}

var harmfulSettings = []harmfulSetting{
	{"ASCEND_LAUNCH_BLOCKING", isOneOf("1"), "makes the host wait for each kernel", "Unset it."},
	{"TASK_QUEUE_ENABLE", isOneOf("0"), "disables asynchronous dispatch", "Unset it."},
	{"ASCEND_GLOBAL_LOG_LEVEL", isOneOf("0", "1"), "logs each operator", "Set it to 3."},
	{"HCCL_ALGO", func(string) bool { return true }, "overrides HCCL's choice of algorithm", "Unset it, unless you measured a gain."},
	{"ACLNN_CACHE_LIMIT", func(value string) bool {
		const defaultLimit = 10_000
		limit, err := strconv.Atoi(value)
		return err == nil && limit < defaultLimit
	}, "caches fewer operators than the default of 10000", "Unset it, or raise it."},
}

// uniformSettings are the variables that must have one value on all ranks: they select the RDMA traffic class.
var uniformSettings = []string{"HCCL_RDMA_TC", "HCCL_RDMA_SL"}

// findHarmfulSettings gives one finding per variable. Its cost cannot be measured, so AtStakeMs is zero.
func findHarmfulSettings(c *check, r *run, candidates []int) (findings []Finding) {
	ranks := r.sortedRanks(c.requiredData)
	add := func(s *rankSums, common bool, summary, action string) {
		f, _ := c.newFinding(r, 0)
		f.Rank, f.BestRank, f.Step, f.Common, f.Summary, f.Action = s.rank, s.rank, s.lastStep, common, summary, action
		findings = append(findings, f)
	}
	for _, setting := range harmfulSettings {
		affected := slices.DeleteFunc(slices.Clone(ranks), func(s *rankSums) bool {
			value, set := s.settings[setting.name]
			return !set || !setting.isHarmful(value)
		})
		first := slices.IndexFunc(affected, func(s *rankSums) bool { return isCandidate(candidates, s.rank) })
		common := len(affected) == len(ranks)
		if first < 0 || common && candidates != nil {
			continue
		}
		s := affected[first]
		add(s, common, fmt.Sprintf("%s=%s on rank %d (%d of %d ranks) %s.",
			setting.name, s.settings[setting.name], s.rank, len(affected), len(ranks), setting.effect), setting.action)
	}
	for _, name := range uniformSettings {
		other := slices.IndexFunc(ranks, func(s *rankSums) bool { return s.settings[name] != ranks[0].settings[name] })
		if other >= 0 && candidates == nil {
			add(ranks[other], false, fmt.Sprintf("%s is %q on rank %d and %q on rank %d.",
				name, ranks[other].settings[name], ranks[other].rank, ranks[0].settings[name], ranks[0].rank),
				"Set it to the switches' lossless class on all ranks.")
		}
	}
	return findings
}
