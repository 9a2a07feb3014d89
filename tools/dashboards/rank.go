package main

import "github.com/grafana/grafana-foundation-sdk/go/dashboard"

func buildRankDashboard() *dashboard.DashboardBuilder {
	newComparisonPanel := func(title, description, field string) *timeSeriesPanel {
		return newTimeSeriesPanel(title, "ms", description,
			newSeriesQuery("this rank", `SELECT mean("`+field+`") FROM "step" WHERE FEED AND RANK`+groupByTime()),
			newSeriesQuery("all ranks", `SELECT mean("`+field+`") FROM "job" WHERE FEED`+groupByTime())).Span(8)
	}
	const selectMedian = `SELECT mean("median_ms") FROM "comm_op" WHERE FEED`
	return newJobScopedDashboard("monitord-rank", "Rank", "One rank against its peers.").
		WithVariable(newQueryVariable("rank", "Rank",
			`SHOW TAG VALUES FROM "step" WITH KEY = "rank" WHERE FEED AND HOST AND $timeFilter`)).
		WithPanel(newTimeSeriesPanel("Self time against peers", "percentunit",
			"The excess over the median peer of its pipeline stage, which slow_rank tests. A healthy rank is within about 3%.",
			newSeriesQuery("this rank", `SELECT mean("own_ratio") - 1 AS "excess" FROM "step" WHERE FEED AND RANK`+groupByTime()))).
		WithPanel(newBreakdownPanel("Mean step of this rank", `"step" WHERE FEED AND RANK`)).
		WithPanel(newComparisonPanel("Compute",
			"More than the others means a slow device, unless this pipeline stage has more work.", "compute_ms")).
		WithPanel(newComparisonPanel("Idle", "More than the others means that the host stalls the device.", "idle_ms")).
		WithPanel(newComparisonPanel("Waiting",
			"The slow rank waits least. A rank that waits more than before is blocked by another.", "wait_ms")).
		WithPanel(newTimeSeriesPanel("Communication: median duration", "ms",
			"The last rank to arrive has the shortest collectives. A job above per_rank_limit has no lines per rank.",
			newSeriesQuery("$tag_op, this rank", selectMedian+` AND RANK`+groupByTime("op")),
			newSeriesQuery("$tag_op, all ranks", selectMedian+groupByTime("op"))).Span(24).Interval(commOpInterval))
}
