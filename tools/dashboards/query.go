package main

import (
	"strings"

	"github.com/grafana/grafana-foundation-sdk/go/cog/variants"
	"github.com/grafana/grafana-foundation-sdk/go/common"
	"github.com/grafana/grafana-foundation-sdk/go/dashboard"
)

// sourceUID names the provisioned data source.
const sourceUID = "monitord"

// selectedDataSource refers to the dashboard's datasource variable.
var selectedDataSource = common.DataSourceRef{Type: new("influxdb"), Uid: new("${datasource}")}

// conditionMacros expands the conditions that queries share. A variable is interpolated only
// inside a regular expression, where Grafana escapes it. Inside quotes it would not.
var conditionMacros = strings.NewReplacer(
	"JOB", `"job" =~ /^${job:regex}$/`,
	"FEED", `"job" =~ /^${job:regex}$/ AND "feed" =~ /^${feed:regex}$/`,
	// InfluxDB 3 evaluates any regular expression on a column that no point has as false. The
	// value of All is ".*", which the feed tag matches, so All also selects points without a host.
	"HOST", `("host" =~ /^${host:regex}$/ OR "feed" =~ /^${host:regex}$/)`,
	"RANK", `"rank" =~ /^${rank:regex}$/`,
	// Three times points.HealthInterval.
	"NOW", `time > now() - 30s`,
)

// groupByTime returns the end of a time series query after its conditions. See maxStepGap for the fill.
func groupByTime(tags ...string) string {
	var clause strings.Builder
	clause.WriteString(` AND $timeFilter GROUP BY time($__interval)`)
	for _, tag := range tags {
		clause.WriteString(`, "` + tag + `"`)
	}
	return clause.String() + ` fill(null)`
}

// query is a raw InfluxQL target. The SDK has no type for one.
type query map[string]any

// Build implements cog.Builder.
func (q query) Build() (variants.Dataquery, error) { return variants.UnknownDataquery(q), nil }

func newInfluxQLQuery(format, text string) query {
	return query{"refId": "A", "rawQuery": true, "resultFormat": format, "query": conditionMacros.Replace(text)}
}

// newSeriesQuery returns a time series query whose series are named by alias.
func newSeriesQuery(alias, text string) query {
	q := newInfluxQLQuery("time_series", text)
	q["alias"] = alias
	return q
}

func newTableQuery(text string) query { return newInfluxQLQuery("table", text) }

// newQueryVariable returns a variable whose options are the result of a SHOW TAG VALUES query.
func newQueryVariable(name, label, text string) *dashboard.QueryVariableBuilder {
	text = conditionMacros.Replace(text)
	return dashboard.NewQueryVariableBuilder(name).Label(label).Datasource(selectedDataSource).
		Query(dashboard.StringOrMap{String: &text}).Definition(text).
		Refresh(dashboard.VariableRefreshOnTimeRangeChanged).Sort(dashboard.VariableSortNaturalAsc)
}

// withAllOption adds the value All, which is selected by default.
func withAllOption(variable *dashboard.QueryVariableBuilder) *dashboard.QueryVariableBuilder {
	return variable.IncludeAll(true).AllValue(".*").Current(newVariableOption("All", "$__all"))
}

func newVariableOption(text, value string) dashboard.VariableOption {
	return dashboard.VariableOption{
		Text: dashboard.StringOrArrayOfString{String: &text}, Value: dashboard.StringOrArrayOfString{String: &value},
	}
}
