package main

import (
	"slices"
	"strings"

	"github.com/grafana/grafana-foundation-sdk/go/cog"
	"github.com/grafana/grafana-foundation-sdk/go/common"
	"github.com/grafana/grafana-foundation-sdk/go/dashboard"
	"github.com/grafana/grafana-foundation-sdk/go/table"

	"monitord/internal/goodput"
)

// Links from a table cell. Grafana percent-encodes the names in them.
const (
	linkParameters = "?${__url_time_range}&${datasource:queryparam}"
	jobLinkURL     = "/d/monitord-job" + linkParameters + "&var-job=${__data.fields.job:percentencode}"
	rankLinkURL    = "/d/monitord-rank" + linkParameters +
		"&${job:queryparam}&${feed:queryparam}&var-rank=${__data.fields.rank:percentencode}"
)

// timeColumn is Grafana's name for the time column of a table.
const timeColumn = "Time"

type tableSpec struct {
	title, description, query string
	// columns lists the query's tags and fields in display order. Without it, Grafana's
	// order of tag columns changes between refreshes. The time is hidden unless it is listed.
	columns []string
	// sortBy is the column by which rows are sorted, descending.
	sortBy string
	// rowLimit is zero for no limit.
	rowLimit int
}

func newTablePanel(spec tableSpec) *table.PanelBuilder {
	indexByName := map[string]int{}
	for index, name := range spec.columns {
		indexByName[name] = index
	}
	transformations := []dashboard.DataTransformerConfig{{Id: "organize", Options: map[string]any{
		"indexByName":   indexByName,
		"excludeByName": map[string]bool{timeColumn: !slices.Contains(spec.columns, timeColumn)},
	}}}
	if spec.rowLimit > 0 {
		transformations = append(transformations,
			dashboard.DataTransformerConfig{Id: "sortBy", Options: map[string]any{
				"sort": []map[string]any{{"field": spec.sortBy, "desc": true}},
			}},
			dashboard.DataTransformerConfig{Id: "limit", Options: map[string]any{"limitField": spec.rowLimit}})
	}
	sortBy := common.NewTableSortByFieldStateBuilder().DisplayName(spec.sortBy).Desc(true)
	return table.NewPanelBuilder().Title(spec.title).Description(spec.description).Datasource(selectedDataSource).
		WithTarget(newTableQuery(spec.query)).Transformations(transformations).Span(12).Height(8).NoValue("-").
		SortBy([]cog.Builder[common.TableSortByFieldState]{sortBy}).
		OverrideByRegexp("/^(time lost|coverage|against peers|goodput)$/", newUnitOverride("percentunit")).
		OverrideByName("job", newLinkOverride("Open the job", jobLinkURL)).
		OverrideByName("rank", newLinkOverride("Open the rank", rankLinkURL))
}

func newUnitOverride(unit string) []dashboard.DynamicConfigValue {
	return []dashboard.DynamicConfigValue{{Id: "unit", Value: unit}}
}

func newLinkOverride(title, url string) []dashboard.DynamicConfigValue {
	return []dashboard.DynamicConfigValue{{Id: "links", Value: []map[string]string{{"title": title, "url": url}}}}
}

func newFiringAlertsPanel(condition string) *table.PanelBuilder {
	return newTablePanel(tableSpec{
		title:       "Firing now",
		description: "The host, cause and cost of each firing alert. It ignores the time range.",
		columns: []string{
			"severity", "job", "kind", "subject", "hosts", "bound", "cause", "time lost", "summary", "next",
		},
		sortBy: "time lost",
		query: `SELECT last("severity") AS "severity", last("culprit_hosts") AS "hosts", last("bound") AS "bound", ` +
			`last("cause") AS "cause", last("lost_fraction") AS "time lost", last("summary") AS "summary", ` +
			`last("next") AS "next" FROM "monitord" WHERE "scope" = 'alert' AND ` + condition +
			` GROUP BY "job", "kind", "subject"`,
	}).Span(24).Height(6)
}

func listLostCategories() []string {
	var names []string
	for _, category := range goodput.LostCategories {
		names = append(names, category.String())
	}
	return names
}

// selectLostSeconds returns the selection of each category's latest total, named by the category.
func selectLostSeconds() string {
	var selections []string
	for _, name := range listLostCategories() {
		selections = append(selections, `last("`+name+`_s") AS "`+name+`"`)
	}
	return strings.Join(selections, ", ")
}

func newGoodputTablePanel(condition string) *table.PanelBuilder {
	categories := listLostCategories()
	return newTablePanel(tableSpec{
		title:       "Outcome and goodput",
		description: "The outcome of each job's latest attempt, and the wall time that it has lost since its start, by category.",
		columns:     append([]string{"job", "outcome", "attempts", "goodput", "device-hours lost", "wall time"}, categories...),
		sortBy:      "device-hours lost",
		query: `SELECT last("outcome") AS "outcome", last("attempts") AS "attempts", last("fraction") AS "goodput", ` +
			`last("lost_device_hours") AS "device-hours lost", last("wall_s") AS "wall time", ` + selectLostSeconds() +
			` FROM "goodput" WHERE ` + condition + ` GROUP BY "job"`,
	}).Span(24).OverrideByRegexp("/^(wall time|"+strings.Join(categories, "|")+")$/", newUnitOverride("s"))
}

func newHardwarePanel(condition string) *table.PanelBuilder {
	return newTablePanel(tableSpec{
		title: "Hardware evidence",
		description: "The latest readings that were attached to an alert, beside the median of the host's other devices. " +
			"It needs --device-metrics-url or --kernel-log.",
		columns: []string{
			"host", "device", "job", "kind", "status", "MHz", "peers' MHz", "°C", "peers' °C", "conditions", "Xids", "summary",
		},
		sortBy: "host",
		query: `SELECT last("status") AS "status", last("clock_mhz") AS "MHz", last("peer_clock_mhz") AS "peers' MHz", ` +
			`last("temperature_c") AS "°C", last("peer_temperature_c") AS "peers' °C", ` +
			`last("conditions") AS "conditions", last("xids") AS "Xids", last("summary") AS "summary" ` +
			`FROM "hardware" WHERE ` + condition + ` GROUP BY "host", "device", "job", "kind"`,
	}).Span(24).Height(6)
}
