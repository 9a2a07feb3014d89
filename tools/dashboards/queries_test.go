package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/detect"
	"monitord/internal/alert"
	"monitord/internal/engine"
	"monitord/internal/influxtest"
	"monitord/internal/model"
	"monitord/internal/points"
	"monitord/internal/profile"
	"monitord/internal/report"
	"monitord/internal/sim"
	"monitord/internal/simtest"
)

// specialJobName would end a quoted string and a regular expression if it were not escaped.
const specialJobName = `ann's "run"/v1.2 (a|b); --`

const slowRank = 13

// dashboardJSON is the part of a dashboard that holds queries.
type dashboardJSON struct {
	Panels     []panelJSON
	Templating struct {
		List []struct{ Name, Type, Query, AllValue string }
	}
	Annotations struct{ List []struct{ Target targetJSON } }
}

type panelJSON struct {
	Title, Type string
	Targets     []targetJSON
	Options     struct {
		SortBy []struct{ DisplayName string }
	}
	FieldConfig struct {
		Defaults struct{ Custom struct{ SpanNulls any } }
	}
	Transformations []struct {
		Options struct{ IndexByName map[string]int }
	}
}

type targetJSON struct{ Query, ResultFormat, Alias, TitleColumn, TextColumn, TagsColumn string }

// simulate returns the points of two jobs with a throttled rank on the same host, of one
// that finished and one that crashed, of a running daemon, and of one that has stopped.
func simulate(now time.Time) (lines []byte, job sim.Job) {
	recorder := points.New(points.DefaultSettings())
	history := report.NewHistory(report.DefaultSettings(), time.Now)
	apply := func(events ...engine.Event) {
		recorder.Apply(events...)
		history.Apply(events...)
	}
	jobEngine := engine.New(detect.DefaultSettings())
	job = sim.Job{
		Feed: profile.MsMonitor, TP: 2, DP: 8, Steps: 60, StepTime: 2 * time.Second, Start: now.Add(-10 * time.Minute),
		Faults: []sim.Fault{{Kind: sim.Throttle, Ranks: []int{slowRank}, From: 15, Factor: 1.5}},
	}
	simtest.Start(jobEngine, apply, specialJobName, job).Finish()
	simtest.Start(jobEngine, apply, "other", job).Finish()
	recorder.Preview()
	for step := range int64(10) {
		logged := profile.LogStep{Step: step, StepTime: time.Second, Loss: new(3.0), GradNorm: new(0.5)}
		recorder.RecordLogSteps(specialJobName, []profile.LogStep{logged}, job.Start.Add(time.Duration(step)*time.Second))
	}

	health := points.Health{Host: "running", Jobs: []points.JobHealth{
		{Job: "done", Ended: true, Outcome: model.OutcomeFinished},
		{Job: "crashed", Ended: true, Outcome: model.OutcomeFailed},
	}}
	recorder.RecordAlert(alert.Alert{
		Job: "crashed", Kind: alert.Crash, State: alert.Firing, Severity: alert.Warning, Cause: "exception", Time: job.Start,
	})
	for _, status := range jobEngine.Jobs() {
		status.World = job.Ranks()
		history.Update([]engine.Status{status})
		health.Jobs = append(health.Jobs, points.JobHealth{Status: status, Goodput: history.Goodput(status.Job)})
		withHardware := status.Alerts[0]
		withHardware.Evidence.Hardware = newHardwareEvidence(job.Host(slowRank))
		recorder.RecordAlert(withHardware)
	}
	recorder.RecordHealth(now.Add(-20*time.Minute), points.Health{Host: "stopped"})
	recorder.RecordHealth(now.Add(-time.Second), health)
	return slices.Concat(recorder.Take()), job
}

func newHardwareEvidence(host string) *alert.Hardware {
	return &alert.Hardware{
		Status: alert.HardwareAbnormal,
		Devices: []alert.DeviceEvidence{{Host: host, Index: 5, Readings: []alert.Reading{
			{Name: "clock_mhz", Value: 1110, PeerMedian: new(1980.0)},
			{Name: "temperature_c", Value: 91, PeerMedian: new(62.0)},
		}}},
		Errors: []alert.DeviceError{{Host: host, Index: new(5), Xid: 48}, {Host: host, Index: new(6), Xid: 13}},
	}
}

// dataSource runs queries as Grafana's InfluxDB data source would, at a fixed time.
type dataSource struct {
	server *influxtest.Server
	now    time.Time
	// variables maps each variable's name to its value as a regular expression.
	variables map[string]string
	// hasNoHostColumn emulates InfluxDB 3, which evaluates a condition on an absent column as false.
	hasNoHostColumn bool
}

func (d dataSource) run(t *testing.T, query string, timeRange time.Duration) []influxtest.Series {
	t.Helper()
	assert.NotRegexp(t, `(?i)SHOW SERIES|CARDINALITY|SAMPLE\(|SLIMIT|SOFFSET| INTO `, query, "InfluxDB 3 lacks this")
	if d.hasNoHostColumn {
		query = strings.ReplaceAll(query, `"host" =~ /^${host:regex}$/`, `"job" = 'no such job'`)
	}
	now := fmt.Sprintf("%dms", d.now.UnixMilli())
	timeFilter := fmt.Sprintf("time >= %dms and time <= %s", d.now.Add(-timeRange).UnixMilli(), now)
	replacements := []string{"$timeFilter", timeFilter, "$__interval", "10s", "now()", now}
	for name, pattern := range d.variables {
		replacements = append(replacements, "/^${"+name+":regex}$/", "/^"+pattern+"$/")
	}
	query = strings.NewReplacer(replacements...).Replace(query)
	require.NotRegexp(t, `\$[\w{]`, query, "a variable is undefined, or outside a regular expression")
	result, err := d.server.Query(query)
	require.NoError(t, err, query)
	return result
}

// getColumn returns the non-null values of a tag or field over all series, as a table panel shows them.
func getColumn(result []influxtest.Series, name string) (values []string) {
	for _, series := range result {
		for _, row := range series.Values {
			if tag, ok := series.Tags[name]; ok {
				values = append(values, tag)
			} else if index := slices.Index(series.Columns, name); index >= 0 && row[index] != nil {
				values = append(values, fmt.Sprint(row[index]))
			}
		}
	}
	return values
}

// checkNumericSeries asserts that each column of each series has a number, and that the tags in alias exist.
func (d dataSource) checkNumericSeries(t *testing.T, result []influxtest.Series, alias string) {
	t.Helper()
	for _, series := range result {
		require.Equal(t, "time", series.Columns[0])
		for index := 1; index < len(series.Columns); index++ {
			hasNumber := func(row []any) bool { _, ok := row[index].(json.Number); return ok }
			assert.True(t, slices.ContainsFunc(series.Values, hasNumber), "%s in %v", series.Columns[index], series.Tags)
		}
		for _, tag := range regexp.MustCompile(`\$tag_(\w+)`).FindAllStringSubmatch(alias, -1) {
			assert.True(t, series.Tags[tag[1]] != "" || d.hasNoHostColumn && tag[1] == "host", alias)
		}
	}
}

// checkDashboards runs the queries of all dashboards, and returns each panel's last result by title.
func (d dataSource) checkDashboards(t *testing.T) map[string][]influxtest.Series {
	results := map[string][]influxtest.Series{}
	dashboards, _ := generateDashboardsAndRules(t)
	for _, path := range slices.Sorted(maps.Keys(dashboards)) {
		var dashboard dashboardJSON
		require.NoError(t, json.Unmarshal(dashboards[path], &dashboard))
		d.selectVariables(t, &dashboard)
		for _, annotation := range dashboard.Annotations.List {
			target := annotation.Target
			result := d.run(t, target.Query, time.Hour)
			for _, name := range append(strings.Split(target.TagsColumn, ","), "time", target.TitleColumn, target.TextColumn) {
				assert.NotEmpty(t, getColumn(result, name), name)
			}
		}
		for _, panel := range dashboard.Panels {
			require.NotEmpty(t, panel.Targets, panel.Title)
			for _, target := range panel.Targets {
				results[panel.Title] = d.checkPanelQuery(t, &panel, target)
			}
		}
	}
	return results
}

func (d *dataSource) selectVariables(t *testing.T, dashboard *dashboardJSON) {
	selected := map[string]string{"job": specialJobName, "feed": string(profile.MsMonitor), "rank": strconv.Itoa(slowRank)}
	d.variables = map[string]string{}
	for _, variable := range dashboard.Templating.List {
		if variable.Type != "query" {
			continue
		}
		options := getColumn(d.run(t, variable.Query, time.Hour), "value")
		if variable.AllValue != "" {
			require.Equal(t, d.hasNoHostColumn, len(options) == 0, variable.Name)
			d.variables[variable.Name] = variable.AllValue
			continue
		}
		require.Contains(t, options, selected[variable.Name])
		d.variables[variable.Name] = strings.ReplaceAll(regexp.QuoteMeta(selected[variable.Name]), "/", `\/`)
	}
}

func (d dataSource) checkPanelQuery(t *testing.T, panel *panelJSON, target targetJSON) []influxtest.Series {
	result := d.run(t, target.Query, time.Hour)
	require.NotEmpty(t, result, panel.Title)
	if panel.Type != "table" {
		assert.Equal(t, "time_series", target.ResultFormat)
		d.checkNumericSeries(t, result, target.Alias)
		if panel.Type == "stat" {
			assert.Len(t, result, 1, panel.Title)
		} else {
			assert.Contains(t, target.Query, "fill(null)", panel.Title)
			assert.Positive(t, panel.FieldConfig.Defaults.Custom.SpanNulls, panel.Title)
		}
		return result
	}

	assert.Equal(t, "table", target.ResultFormat)
	orderedColumns := maps.Clone(panel.Transformations[0].Options.IndexByName)
	assert.Contains(t, orderedColumns, panel.Options.SortBy[0].DisplayName, panel.Title)
	delete(orderedColumns, timeColumn)
	actualColumns := slices.AppendSeq(slices.Clone(result[0].Columns[1:]), maps.Keys(result[0].Tags))
	assert.ElementsMatch(t, slices.Collect(maps.Keys(orderedColumns)), actualColumns, panel.Title)
	for _, name := range actualColumns {
		assert.NotEmpty(t, getColumn(result, name), "%s: %s", panel.Title, name)
	}
	return result
}

// getTestTime returns a time in mid-minute, so that the latest health point is in the current minute.
func getTestTime() time.Time { return time.Now().Truncate(time.Minute).Add(-30 * time.Second) }

func TestQueries_ReturnExpectedDataFromInfluxDB(t *testing.T) {
	source := dataSource{server: influxtest.New(t, influxtest.Options{}), now: getTestTime()}
	lines, job := simulate(source.now)
	require.NoError(t, source.server.Write(lines))

	results := source.checkDashboards(t)
	assert.Equal(t, []string{job.Host(slowRank)}, getColumn(results["Hosts at fault"], "host"))
	assert.Equal(t, []string{"2"}, getColumn(results["Hosts at fault"], "jobs"))
	assert.Equal(t, []string{"2"}, getColumn(results["Critical alerts"], "sum"))
	assert.Equal(t, []string{"1"}, getColumn(results["Failed jobs"], "count"))
	assert.Equal(t, []string{"crashed"}, getColumn(results["Crashes"], "job"))
	assert.Equal(t, []string{"1110"}, getColumn(results["Hardware evidence"], "MHz"))
	assert.Equal(t, []string{"48"}, getColumn(results["Hardware evidence"], "Xids"))
	assert.NotEqual(t, []string{"0"}, getColumn(results["Outcome and goodput"], "slow_rank"))

	heatMap := results["Self time against peers, by rank"]
	require.Len(t, heatMap, job.Ranks())
	assert.Nil(t, heatMap[0].Values[len(heatMap[0].Values)-1][1], "a rank's row must end with its last step")
	slowestIndex := slices.IndexFunc(getColumn(results["Slowest ranks"], "against peers"), func(value string) bool {
		excess, err := strconv.ParseFloat(value, 64)
		return err == nil && excess > 0.2
	})
	require.NotEqual(t, -1, slowestIndex)
	assert.Equal(t, strconv.Itoa(slowRank), getColumn(results["Slowest ranks"], "rank")[slowestIndex])

	latestValues := map[string]string{}
	for _, r := range rules {
		result := source.run(t, r.text, time.Duration(r.window)*time.Second)
		source.checkNumericSeries(t, result, strings.ReplaceAll(r.summary, "$labels.", "$tag_"))
		for _, series := range result {
			latestValues[r.uid+" "+series.Tags["host"]+series.Tags["job"]] = fmt.Sprint(series.Values[len(series.Values)-1][1])
		}
	}
	assert.Equal(t, map[string]string{
		"monitord-quiet stopped": "0", "monitord-quiet running": "1", "monitord-lag running": "0",
		"monitord-critical other": "1", "monitord-critical " + specialJobName: "1",
	}, latestValues)
}

func TestQueries_PointsWithoutHost(t *testing.T) {
	source := dataSource{server: influxtest.New(t, influxtest.Options{}), now: getTestTime(), hasNoHostColumn: true}
	lines, job := simulate(source.now)
	hostTag := regexp.MustCompile(`(?m)^((?:step|comm_op|link)\S*),host=\w+`)
	require.NoError(t, source.server.Write(hostTag.ReplaceAll(lines, []byte("$1"))))
	assert.Len(t, source.checkDashboards(t)["Self time against peers, by rank"], job.Ranks())
}
