package main

import "github.com/grafana/grafana-foundation-sdk/go/dashboard"

func buildFleetDashboard() *dashboard.DashboardBuilder {
	const description = "Which jobs lose time, which hosts are at fault, and the health of monitord."
	builder := newDashboard("monitord-fleet", "Fleet", description)
	addFleetAlertPanels(builder)
	addFleetGoodputPanels(builder)
	addDaemonPanels(builder)
	return builder
}

const fromDaemons = ` FROM "monitord" WHERE "scope" = 'daemon' AND `

// sumOverDaemons returns a query for the sum of each running daemon's latest value of field.
func sumOverDaemons(field string) string {
	return `SELECT sum("latest") FROM (SELECT last("` + field + `") AS "latest"` + fromDaemons +
		`NOW GROUP BY "host") WHERE NOW`
}

func addFleetAlertPanels(builder *dashboard.DashboardBuilder) {
	builder.
		WithPanel(newStatPanel("Critical alerts", "none",
			"Firing alerts of severity critical. No data means that monitord writes no points.",
			sumOverDaemons("firing_critical"))).
		WithPanel(newStatPanel("Warnings", "none",
			"Firing alerts of severity warning, which do not page by default.", sumOverDaemons("firing_warning"))).
		WithPanel(newStatPanel("Jobs", "none", "The running jobs of all daemons.", sumOverDaemons("jobs"))).
		WithPanel(newStatPanel("Waiting for delivery", "bytes",
			"Points and notifications in the outboxes. It should stay near zero.", sumOverDaemons("outbox_bytes"))).
		WithPanel(newFiringAlertsPanel("NOW")).
		WithPanel(newTablePanel(tableSpec{
			title:       "Jobs by time lost",
			description: "The mean share of step time that firing alerts cost each job. Click a job to open it.",
			columns:     []string{"job", "time lost", "critical", "warnings"},
			sortBy:      "time lost",
			query: `SELECT mean("lost_fraction") AS "time lost", last("firing_critical") AS "critical", ` +
				`last("firing_warning") AS "warnings" FROM "monitord" WHERE "scope" = 'job' AND $timeFilter GROUP BY "job"`,
		})).
		WithPanel(newTablePanel(tableSpec{
			title:       "Hosts at fault",
			description: "Over the last seven days. A host that was at fault in several jobs should be drained.",
			columns:     []string{"host", "jobs", "alerts", "time lost"},
			sortBy:      "jobs",
			query: `SELECT count(distinct("job_name")) AS "jobs", count(distinct("id")) AS "alerts", ` +
				`max("lost_fraction") AS "time lost" FROM "culprit" WHERE $timeFilter GROUP BY "host"`,
		}).TimeFrom("7d")).
		WithPanel(newHealthSeriesPanel("Time lost", "percentunit",
			"A line for each job while it loses step time. A step up is the onset of a fault.",
			newSeriesQuery("$tag_job", `SELECT max("lost_fraction") FROM "monitord" WHERE "scope" = 'job' `+
				`AND "lost_fraction" > 0`+groupByTime("job")))).
		WithPanel(newTablePanel(tableSpec{
			title:       "Coverage",
			description: "The ranks that monitord has data of, in each running job. Other ranks cannot be reported as slow.",
			columns:     []string{"job", "ranks seen", "declared", "coverage"},
			sortBy:      "ranks seen",
			query: `SELECT last("ranks_seen") AS "ranks seen", last("world") AS "declared", ` +
				`last("coverage") AS "coverage" FROM "monitord" WHERE "scope" = 'job' AND NOW GROUP BY "job"`,
		})).
		WithPanel(newHardwarePanel("$timeFilter"))
}

func addFleetGoodputPanels(builder *dashboard.DashboardBuilder) {
	// The fields are cumulative, so a job's latest point holds its totals.
	latestPerJob := func(selection string) string {
		return `(SELECT ` + selection + ` FROM "goodput" WHERE $timeFilter GROUP BY "job")`
	}
	newOutcomePanel := func(title, outcome string) *statPanel {
		return newStatPanel(title, "none", "Jobs in the time range whose latest attempt has the outcome "+outcome+".",
			`SELECT count("outcome") FROM `+latestPerJob(`last("outcome") AS "outcome"`)+
				` WHERE "outcome" = '`+outcome+`' AND $timeFilter`).NoValue("0")
	}
	builder.
		WithPanel(newOutcomePanel("Finished jobs", "finished")).
		WithPanel(newOutcomePanel("Failed jobs", "failed")).
		WithPanel(newStatPanel("Goodput", "percentunit",
			"Productive time over wall time, summed over the jobs in the time range, each since its start.",
			`SELECT sum("productive") / sum("wall") AS "goodput" FROM `+
				latestPerJob(`last("productive_s") AS "productive", last("wall_s") AS "wall"`)+` WHERE $timeFilter`)).
		WithPanel(newStatPanel("Device-hours lost", "short",
			"Summed over the jobs in the time range whose world size is known, each since its start.",
			`SELECT sum("hours") FROM `+latestPerJob(`last("lost_device_hours") AS "hours"`)+` WHERE $timeFilter`)).
		WithPanel(newGoodputTablePanel("$timeFilter").Height(9)).
		WithPanel(newTablePanel(tableSpec{
			title:       "Crashes",
			description: "Each failed attempt in the time range, with the rank and the host that failed first.",
			columns:     []string{timeColumn, "job", "severity", "cause", "ranks", "hosts", "summary"},
			sortBy:      timeColumn,
			query: `SELECT "job", "severity", "cause", "ranks", "hosts", "summary" FROM "alert" ` +
				`WHERE "kind" = 'crash' AND "state" = 'firing' AND $timeFilter ORDER BY time DESC LIMIT 200`,
		}).Span(24))
}

func addDaemonPanels(builder *dashboard.DashboardBuilder) {
	newPanel := func(title, unit, description, selection string) *timeSeriesPanel {
		query := `SELECT ` + selection + ` FROM "monitord" WHERE "scope" = 'daemon'` + groupByTime("host")
		return newHealthSeriesPanel(title, unit, description, newSeriesQuery("$tag_host $col", query)).Span(8)
	}
	builder.
		WithPanel(newPanel("monitord: lag", "ms",
			"How far reading is behind writing. Alerts are delayed by as much.", `max("lag_ms") AS "lag"`)).
		WithPanel(newPanel("monitord: memory and disk", "bytes",
			"All three should be flat. A growing outbox means that a receiver is unreachable.",
			`max("memory_bytes") AS "memory", max("state_bytes") AS "state", max("outbox_bytes") AS "outbox"`)).
		WithPanel(newPanel("monitord: losses", "short",
			"Counts since each daemon started. An increase means that input was skipped or points were dropped.",
			`max("problems") AS "problems", max("shed_bytes") AS "shed bytes", max("shed_points") AS "shed points", `+
				`max("dropped") AS "dropped", max("rejected") AS "rejected"`))
}
