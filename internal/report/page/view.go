package page

import (
	"cmp"
	"slices"

	"monitord/internal/goodput"
	"monitord/internal/report"
)

const (
	// maxOpRows limits the rows of each comm-op table. The costliest are kept.
	maxOpRows = 256
	// maxSavedRankViews is the largest job whose saved report has a rankView for every rank.
	maxSavedRankViews = 1024
)

// view is the page's data: the document with the most urgent job first, with
// charts, and with the comm-op tables truncated.
type view struct {
	*report.Document
	Jobs []jobView `json:"jobs"`
}

type jobView struct {
	report.Job
	Charts          *report.Charts    `json:"charts,omitempty"`
	GoodputTimeline *goodput.Timeline `json:"goodput_timeline,omitempty"`
	// OpRowCounts holds the length of each comm-op table before truncation.
	OpRowCounts map[string]int `json:"op_row_counts,omitempty"`
	// RankViews is keyed by rank.
	RankViews map[int]*rankView `json:"rank_views,omitempty"`
}

// rankView is the data of one rank that the job's charts and tables may have merged or truncated.
type rankView struct {
	Recent report.Heats    `json:"recent,omitempty"`
	Whole  report.Heats    `json:"whole,omitempty"`
	Ops    []report.CommOp `json:"ops,omitempty"`
}

// newView includes the goodput timelines of the jobs for which isSelected returns true,
// and a rankView for each rank for which hasRankView does.
func newView(
	doc *report.Document,
	isSelected func(job string) bool,
	hasRankView func(job *report.Job, rank int) bool,
) view {
	result := view{Document: doc, Jobs: []jobView{}}
	for _, job := range doc.JobsByUrgency() {
		shown := jobView{Job: job, Charts: job.Charts}
		if job.Goodput != nil && isSelected(job.Job) {
			shown.GoodputTimeline = &job.Goodput.Timeline
		}
		if job.Stats != nil {
			shown.RankViews = buildRankViews(&job, hasRankView)
			stats := *job.Stats
			ops := &stats.CommOps
			shown.OpRowCounts = map[string]int{
				"by_type": len(ops.ByType), "by_rank": len(ops.ByRank), "by_group": len(ops.ByGroup),
			}
			ops.ByRank, ops.ByGroup = selectCostliest(ops.ByRank), selectCostliest(ops.ByGroup)
			shown.Stats = &stats
		}
		result.Jobs = append(result.Jobs, shown)
	}
	return result
}

// hasSavedRankView selects all ranks of a small job, and the ranks that alerts name in a large one.
func hasSavedRankView(job *report.Job, rank int) bool {
	return len(job.Stats.Ranks) <= maxSavedRankViews ||
		slices.ContainsFunc(job.Alerts, func(a report.Alert) bool {
			return slices.ContainsFunc(a.Compared, func(compared report.Rank) bool { return compared.Rank == rank })
		})
}

func buildRankViews(job *report.Job, hasRankView func(job *report.Job, rank int) bool) map[int]*rankView {
	views := make(map[int]*rankView)
	for i := range job.Stats.Ranks {
		if rank := job.Stats.Ranks[i].Rank; hasRankView(job, rank) {
			views[rank] = &rankView{Recent: job.Charts.Recent.RankHeats(rank), Whole: job.Charts.Whole.RankHeats(rank)}
		}
	}
	for _, op := range job.Stats.CommOps.ByRank {
		if selected := views[*op.Rank]; selected != nil {
			selected.Ops = append(selected.Ops, op)
		}
	}
	return views
}

func selectCostliest(rows []report.CommOp) []report.CommOp {
	if len(rows) <= maxOpRows {
		return rows
	}
	sorted := slices.SortedStableFunc(slices.Values(rows), func(a, b report.CommOp) int {
		return cmp.Compare(b.SumMs, a.SumMs)
	})
	return sorted[:maxOpRows]
}
