package main

import (
	"time"

	"github.com/grafana/grafana-foundation-sdk/go/cog"
	"github.com/grafana/grafana-foundation-sdk/go/cog/variants"
	"github.com/grafana/grafana-foundation-sdk/go/common"
	"github.com/grafana/grafana-foundation-sdk/go/dashboard"
	"github.com/grafana/grafana-foundation-sdk/go/stat"
	"github.com/grafana/grafana-foundation-sdk/go/statetimeline"
	"github.com/grafana/grafana-foundation-sdk/go/timeseries"

	"monitord/internal/points"
)

type (
	statPanel       = stat.PanelBuilder
	timeSeriesPanel = timeseries.PanelBuilder
)

const (
	// Queries fill empty intervals with null. Panels connect values across gaps up to maxStepGap,
	// as between slow steps, or maxHealthGap. A longer gap, such as a dead rank's, stays empty.
	maxStepGap   = 5 * time.Minute
	maxHealthGap = 3 * points.HealthInterval
	// commOpInterval is the width of a comm_op window.
	commOpInterval = "1m"
)

func newDashboard(uid, title, description string) *dashboard.DashboardBuilder {
	tags := []string{"monitord"}
	links := dashboard.NewDashboardLinkBuilder("monitord").Type(dashboard.DashboardLinkTypeDashboards).
		Tags(tags).KeepTime(true).IncludeVars(true)
	dataSource := dashboard.NewDatasourceVariableBuilder("datasource").Label("Data source").Type("influxdb").
		Current(newVariableOption(sourceUID, sourceUID))
	return dashboard.NewDashboardBuilder("monitord / "+title).Uid(uid).Description(description).Tags(tags).
		Time("now-1h", "now").Refresh("30s").Tooltip(dashboard.DashboardCursorSyncCrosshair).
		Link(links).WithVariable(dataSource)
}

func buildTargets(queries []query) []cog.Builder[variants.Dataquery] {
	var targets []cog.Builder[variants.Dataquery]
	for i, target := range queries {
		target["refId"] = string(rune('A' + i))
		targets = append(targets, target)
	}
	return targets
}

func toGapThreshold(gap time.Duration) common.BoolOrFloat64 {
	return common.BoolOrFloat64{Float64: new(float64(gap.Milliseconds()))}
}

func newTimeSeriesPanel(title, unit, description string, queries ...query) *timeSeriesPanel {
	legend := common.NewVizLegendOptionsBuilder().ShowLegend(true).
		DisplayMode(common.LegendDisplayModeList).Placement(common.LegendPlacementBottom)
	tooltip := common.NewVizTooltipOptionsBuilder().Mode(common.TooltipDisplayModeMulti).Sort(common.SortOrderDescending)
	return timeseries.NewPanelBuilder().Title(title).Description(description).Unit(unit).
		Datasource(selectedDataSource).Targets(buildTargets(queries)).
		Span(12).Height(8).MaxDataPoints(400).Interval("1s").
		SpanNulls(toGapThreshold(maxStepGap)).Legend(legend).Tooltip(tooltip)
}

// newHealthSeriesPanel returns a panel for non-negative values that are written every points.HealthInterval.
func newHealthSeriesPanel(title, unit, description string, queries ...query) *timeSeriesPanel {
	return newTimeSeriesPanel(title, unit, description, queries...).
		Min(0).Interval(points.HealthInterval.String()).SpanNulls(toGapThreshold(maxHealthGap))
}

// newBreakdownPanel stacks the components of a step. from is the FROM and WHERE clause.
// Waiting is included in communication, so it is an unstacked line.
func newBreakdownPanel(title, from string) *timeSeriesPanel {
	const description = "Compute, exposed communication and idle time add up to the step. Waiting, the line, is the " +
		"part of communication spent on other ranks: it is high on blocked ranks and low on a slow one."
	selection := `SELECT mean("compute_ms") AS "compute", mean("comm_exposed_ms") AS "communication", ` +
		`mean("idle_ms") AS "idle", mean("wait_ms") AS "waiting" FROM `
	return newTimeSeriesPanel(title, "ms", description, newSeriesQuery("$col", selection+from+groupByTime())).
		Min(0).FillOpacity(60).Stacking(common.NewStackingConfigBuilder().Mode(common.StackingModeNormal).Group("A")).
		OverrideByName("waiting", []dashboard.DynamicConfigValue{
			{Id: "custom.stacking", Value: map[string]string{"mode": "none"}},
			{Id: "custom.fillOpacity", Value: 0},
			{Id: "custom.lineWidth", Value: 2},
		})
}

// newHeatMapPanel shows self time against peers, with a row for each value of tag.
func newHeatMapPanel(title, description, tag, condition string) *statetimeline.PanelBuilder {
	text := `SELECT max("own_ratio") - 1 AS "excess" FROM "step" WHERE ` + condition + groupByTime(tag)
	thresholds := dashboard.NewThresholdsConfigBuilder().Mode(dashboard.ThresholdsModeAbsolute).Steps([]dashboard.Threshold{
		{Color: "#dbe4f0"},
		{Value: new(0.03), Color: "#fbd38d"},
		{Value: new(0.1), Color: "#f09a37"},
		{Value: new(0.25), Color: "#92280a"},
	})
	return statetimeline.NewPanelBuilder().Title(title).Description(description).Unit("percentunit").
		Datasource(selectedDataSource).WithTarget(newSeriesQuery(tag+" $tag_"+tag, text)).
		Span(24).Height(14).MaxDataPoints(120).Interval("1s").SpanNullsThreshold(uint32(maxStepGap.Milliseconds())).
		PerPage(32).RowHeight(1).FillOpacity(100).MergeValues(true).ShowValue(common.VisibilityModeNever).
		ColorScheme(dashboard.NewFieldColorBuilder().Mode(dashboard.FieldColorModeIdThresholds)).Thresholds(thresholds)
}

func newStatPanel(title, unit, description, text string) *statPanel {
	return stat.NewPanelBuilder().Title(title).Description(description).Unit(unit).Datasource(selectedDataSource).
		WithTarget(newSeriesQuery(title, text)).Span(6).Height(4).NoValue("no data").
		ColorMode(common.BigValueColorModeNone).GraphMode(common.BigValueGraphModeNone).
		ReduceOptions(common.NewReduceDataOptionsBuilder().Calcs([]string{"lastNotNull"}))
}

// newAlertAnnotation marks alert changes on graphs. Grafana renders an annotation's text as HTML,
// so the text holds only fixed words. Names from the input go in its tags, which are escaped.
func newAlertAnnotation() *dashboard.AnnotationQueryBuilder {
	target := newInfluxQLQuery("time_series", `SELECT "state", "kind", "severity", "subject", "cause" FROM "alert" `+
		`WHERE JOB AND $timeFilter ORDER BY time DESC LIMIT 200`)
	target["fromAnnotations"] = true
	target["titleColumn"] = "kind"
	target["textColumn"] = "state"
	target["tagsColumn"] = "severity,subject,cause"
	return dashboard.NewAnnotationQueryBuilder().Name("Alerts").Datasource(selectedDataSource).
		Enable(true).IconColor("orange").Target(target)
}
