package main

import (
	"github.com/grafana/grafana-foundation-sdk/go/common"
	"github.com/grafana/grafana-foundation-sdk/go/dashboard"
)

// newJobScopedDashboard returns a dashboard with the variables and annotations that Job and Rank share.
func newJobScopedDashboard(uid, title, description string) *dashboard.DashboardBuilder {
	return newDashboard(uid, title, description).Annotation(newAlertAnnotation()).
		WithVariable(newQueryVariable("job", "Job",
			`SHOW TAG VALUES FROM "job", "training", "alert", "goodput" WITH KEY = "job" WHERE $timeFilter`)).
		WithVariable(newQueryVariable("feed", "Feed",
			`SHOW TAG VALUES FROM "job" WITH KEY = "feed" WHERE JOB AND $timeFilter`)).
		WithVariable(withAllOption(newQueryVariable("host", "Host",
			`SHOW TAG VALUES FROM "step" WITH KEY = "host" WHERE FEED AND $timeFilter`)))
}

func buildJobDashboard() *dashboard.DashboardBuilder {
	builder := newJobScopedDashboard("monitord-job", "Job", "One job: its alerts, its slow ranks, and where its time goes.").
		WithPanel(newFiringAlertsPanel("JOB AND NOW")).
		WithPanel(newGoodputTablePanel("JOB AND $timeFilter").Height(4))
	addStepPanels(builder)
	addJobGoodputPanels(builder)
	addCommunicationPanels(builder)
	return builder.
		WithPanel(newTimeSeriesPanel("Loss", "none",
			"From the training log. A NaN or infinite loss has no point here, and raises an alert.",
			newSeriesQuery("loss", `SELECT mean("loss") FROM "training" WHERE JOB`+groupByTime()))).
		WithPanel(newTimeSeriesPanel("Gradient norm", "none",
			"The largest in each interval. A jump often precedes a spike in the loss.",
			newSeriesQuery("gradient norm", `SELECT max("grad_norm") FROM "training" WHERE JOB`+groupByTime()))).
		WithPanel(newHardwarePanel("JOB AND $timeFilter")).
		WithPanel(newTablePanel(tableSpec{
			title:       "Alert history",
			description: "Each change of an alert in the time range, the newest first.",
			columns: []string{
				timeColumn, "state", "severity", "kind", "ranks", "hosts", "bound", "cause", "time lost", "summary",
			},
			sortBy: timeColumn,
			query: `SELECT "state", "severity", "kind", "ranks", "hosts", "bound", "cause", ` +
				`"lost_fraction" AS "time lost", "summary" FROM "alert" WHERE JOB AND $timeFilter ORDER BY time DESC LIMIT 200`,
		}).Span(24))
}

func addStepPanels(builder *dashboard.DashboardBuilder) {
	const slowestRankCount = 20
	builder.
		WithPanel(newTimeSeriesPanel("Step time", "ms",
			"The median over the ranks, and the value in the log. It is equal on all ranks, so it shows when, not which.",
			newSeriesQuery("profiler", `SELECT mean("duration_ms") FROM "job" WHERE FEED`+groupByTime()),
			newSeriesQuery("log", `SELECT mean("step_time_ms") FROM "training" WHERE JOB`+groupByTime()))).
		// Grafana selects the rows, since InfluxQL's top() would need the host tag to exist.
		WithPanel(newTablePanel(tableSpec{
			title:       "Slowest ranks",
			description: "The 20 ranks with the highest mean self time against their peers. Click a rank to open it.",
			columns:     []string{"rank", "host", "against peers"},
			sortBy:      "against peers",
			rowLimit:    slowestRankCount,
			query: `SELECT mean("own_ratio") - 1 AS "against peers" FROM "step" ` +
				`WHERE FEED AND HOST AND "own_ratio" > 0 AND $timeFilter GROUP BY "host", "rank"`,
		})).
		WithPanel(newHeatMapPanel("Self time against peers, by host",
			"Each row shows the slowest rank of a host. A dark streak is a slow host: select it as Host to see its ranks.",
			"host", "FEED")).
		WithPanel(newHeatMapPanel("Self time against peers, by rank",
			"A dark streak is a slow rank; waiting for others does not count. In a large job, select a Host first.",
			"rank", "FEED AND HOST"))
}

func addJobGoodputPanels(builder *dashboard.DashboardBuilder) {
	builder.
		WithPanel(newHealthSeriesPanel("Goodput since the start", "percentunit",
			"The share of the job's wall time that made progress, across all attempts.",
			newSeriesQuery("goodput", `SELECT last("fraction") FROM "goodput" WHERE JOB`+groupByTime())).Max(1)).
		WithPanel(newHealthSeriesPanel("Lost time by category", "s",
			"Cumulative since the job's start. The categories do not overlap; a rising band is losing time now.",
			newSeriesQuery("$col", `SELECT `+selectLostSeconds()+` FROM "goodput" WHERE JOB`+groupByTime())).
			FillOpacity(60).Stacking(common.NewStackingConfigBuilder().Mode(common.StackingModeNormal).Group("A")))
}

func addCommunicationPanels(builder *dashboard.DashboardBuilder) {
	builder.
		WithPanel(newBreakdownPanel("Mean step over the ranks", `"job" WHERE FEED`)).
		WithPanel(newTimeSeriesPanel("Communication: quartiles", "ms",
			"The means over the ranks of each minute's quartiles, waiting included. Quartiles diverge when some ranks wait.",
			newSeriesQuery("$tag_op $col", `SELECT mean("q1_ms") AS "q1", mean("median_ms") AS "median", `+
				`mean("q3_ms") AS "q3" FROM "comm_op" WHERE FEED AND HOST`+groupByTime("op"))).Interval(commOpInterval)).
		WithPanel(newTimeSeriesPanel("Communication: bandwidth by operation", "GBs",
			"Message bytes over duration, waiting included: it falls for a slow rank as well as for a slow link.",
			newSeriesQuery("$tag_op", `SELECT mean("bandwidth_gb_s") FROM "comm_op" WHERE FEED AND HOST`+groupByTime("op"))).
			Min(0).Interval(commOpInterval)).
		WithPanel(newTimeSeriesPanel("Communication: bandwidth without waiting", "GBs",
			"Over all groups, waiting excluded. If only the slowest group falls, a link is slow.",
			newSeriesQuery("$col", `SELECT min("bandwidth_gb_s") AS "slowest group", `+
				`median("bandwidth_gb_s") AS "median group" FROM "comm_group" WHERE FEED`+groupByTime())).Min(0))
}
