package tables

import (
	"cmp"
	"slices"

	"monitord/internal/rootcause"
)

// maxTopExpertGroups is the number of rows of TopEPTokensInfo.
const maxTopExpertGroups = 20

// buildKernelTables returns the tables of the recipes compute_op_sum and, for a job with experts, ep_load_balance.
func buildKernelTables(k *rootcause.Kernels) []table {
	tables := []table{
		buildKernelTable("ComputeOpAllRankStats", "compute_op_all_stats.csv", k.KernelsByType, false, false),
		buildKernelTable("ComputeOpPerRankStatsByOpType", "rank_stats_by_optype.csv", k.RankKernelsByType, false, true),
		buildKernelTable("ComputeOpPerRankStatsByOpName", "rank_stats_by_opname.csv", k.RankKernelsByName, true, true),
	}
	if len(k.ExpertLoads) > 0 {
		tables = append(tables, buildExpertTables(k.ExpertLoads)...)
	}
	return tables
}

func buildKernelTable(name, file string, rows []rootcause.KernelDurations, byName, byRank bool) table {
	keys := []column{{"OpType", sqlText, ""}, {"TaskType", sqlText, ""}}
	if byName {
		keys = slices.Concat([]column{{"OpName", sqlText, ""}}, keys, []column{{"InputShapes", sqlText, ""}})
	}
	t := table{name: name, file: file, missingInputHint: missingKernelsHint, columns: slices.Concat(keys, summaryColumns)}
	if byRank {
		t.columns = append(t.columns, column{"Rank", sqlInteger, ""})
	}
	for i := range rows {
		k, row := &rows[i], make([]any, 0, len(t.columns))
		if byName {
			row = append(row, k.Name, k.Type, k.TaskType, k.Shapes)
		} else {
			row = append(row, k.Type, k.TaskType)
		}
		row = appendSummary(row, &k.Summary)
		if byRank {
			row = append(row, int64(k.Rank))
		}
		t.rows = append(t.rows, row)
	}
	return t
}

func buildExpertTables(loads []rootcause.ExpertLoad) []table {
	summary := table{name: "EPTokensSummary", file: "ep_tokens_summary.csv", columns: []column{
		{"rank", sqlInteger, ""}, {"epRanks", sqlText, ""}, {"inputShapesSummary", sqlInteger, ""},
	}}
	top := table{name: "TopEPTokensInfo", file: "top_ep_tokens_info.csv", columns: []column{{"epRanks", sqlText, ""}, {"tokensDiff", sqlInteger, ""}}}
	var groups []string
	tokens := map[string][]int64{}
	for _, load := range loads {
		group := joinRanks(load.Group, ",")
		summary.rows = append(summary.rows, []any{int64(load.Rank), group, load.Tokens})
		if tokens[group] == nil {
			groups = append(groups, group)
		}
		tokens[group] = append(tokens[group], load.Tokens)
	}
	difference := func(group string) int64 { return slices.Max(tokens[group]) - slices.Min(tokens[group]) }
	slices.SortStableFunc(groups, func(a, b string) int { return cmp.Compare(difference(b), difference(a)) })
	for _, group := range groups[:min(len(groups), maxTopExpertGroups)] {
		top.rows = append(top.rows, []any{group, difference(group)})
	}
	return []table{summary, top}
}
