package points_test

import (
	"maps"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"monitord/internal/alert"
	"monitord/internal/influxtest"
	"monitord/internal/points"
	"monitord/internal/profile"
)

func writePoints(t *testing.T, server *influxtest.Server, r *points.Recorder) (lines int) {
	t.Helper()
	all := takeLines(r, "")
	require.NoError(t, server.Write([]byte(strings.Join(all, "\n"))))
	return len(all)
}

func runQuery(t *testing.T, server *influxtest.Server, text string) []influxtest.Series {
	t.Helper()
	series, err := server.Query(text)
	require.NoError(t, err)
	return series
}

func TestInfluxDB_StoresEveryPoint(t *testing.T) {
	server, r := influxtest.New(t, influxtest.Options{}), newRecorder()
	firing := alert.Alert{
		ID: "a1", Job: "llama", Kind: alert.SlowRank, Severity: alert.Critical, State: alert.Firing, Subject: "host node0",
		Ranks: []int{1, 2}, Hosts: []string{"node0"}, Bound: alert.HostBound, Cause: "gc", Summary: "a \"quoted\"\nline\\",
		FirstStep: 3, DetectedStep: 5, LastStep: 6, LostFraction: math.NaN(), Since: epoch, Time: epoch,
	}
	resolved := firing
	resolved.State, resolved.Reason = alert.Resolved, "the job ended"
	r.RecordAlert(firing)
	r.RecordAlert(resolved)
	r.RecordFrame(newFrame(1, 0, 2, 4))
	r.RecordLogSteps("llama", []profile.LogStep{{Step: 1, LearningRate: new(1e-7), Loss: new(1e21)}}, epoch)
	r.Preview()
	r.RecordHealth(time.Now(), points.Health{Host: "login", Jobs: []points.JobHealth{
		{Job: "llama", Ranks: 2, World: 8, Alerts: []alert.Alert{firing, firing, resolved}},
		{Job: "ended", Ended: true},
	}})
	written := writePoints(t, server, r)
	points, err := server.Points()
	require.NoError(t, err)
	require.Len(t, points, written)

	require.Equal(t, influxtest.Point{
		Measurement: "alert",
		Time:        epoch.UnixNano(),
		Tags:        map[string]string{"job": "llama", "kind": "slow_rank", "subject": "host node0"},
		Fields: map[string]any{
			"id":            "a1",
			"state":         "firing",
			"severity":      "critical",
			"ranks":         "1,2",
			"hosts":         "node0",
			"bound":         "host",
			"cause":         "gc",
			"summary":       `a "quoted" line\`,
			"next":          "",
			"evidence":      "{}",
			"first_step":    3.0,
			"detected_step": 5.0,
			"last_step":     6.0,
			"since_ms":      1700000040e3,
		},
	}, points[0])
	assert.Equal(t, "resolved", runQuery(t, server, `SELECT last(state) FROM alert`)[0].Values[0][1])
	assert.EqualValues(
		t,
		"2",
		runQuery(t, server, `SELECT last(firing_critical) FROM monitord WHERE scope = 'job'`)[0].Values[0][1],
	)
	assert.Len(
		t,
		runQuery(
			t,
			server,
			`SELECT last("summary") FROM "monitord" WHERE "scope" = 'alert' AND time > now() - 30m GROUP BY "job", "kind", "subject"`,
		),
		1,
	)
	assert.EqualValues(
		t,
		"1",
		runQuery(t, server, `SELECT count(distinct("job_name")) FROM "culprit" GROUP BY "host"`)[0].Values[0][1],
	)

	// InfluxDB 3 rejects a measurement that has a tag and a field with the same name.
	for _, p := range points {
		for _, other := range points {
			if p.Measurement == other.Measurement {
				assert.False(
					t,
					slices.ContainsFunc(
						slices.Collect(maps.Keys(p.Tags)),
						func(tag string) bool { return other.Fields[tag] != nil },
					),
					p,
				)
			}
		}
	}
}

func TestInfluxDB_SpecialCharactersStayDistinct(t *testing.T) {
	server, r := influxtest.New(t, influxtest.Options{}), newRecorder()
	long := strings.Repeat("x", 70_000)
	expected := map[string]string{
		`a b,c=d"e'#`: `a b,c=d"e'#`, "训练": "训练", `C:\runs`: `C:\runs`, `end\`: `end%5C`, `a\,b\\c`: `a%5C,b%5C\c`,
		"two\nlines": "two%0Alines", "bad\xff": "bad%FF", "bad\xfe": "bad%FE", "": "",
	}
	for i, name := range append(slices.Collect(maps.Keys(expected)), long+"1", long+"2") {
		r.RecordAlert(alert.Alert{Job: name, Kind: alert.Stall, Cause: name, FirstStep: int64(i), Time: epoch})
	}
	writePoints(t, server, r)
	points, err := server.Points()
	require.NoError(t, err)
	require.Len(t, points, len(expected)+2)
	var actual []string
	for _, p := range points {
		require.Less(t, len(p.Fields["cause"].(string)), 64_000)
		if job := p.Tags["job"]; !strings.HasPrefix(job, "xxx") {
			actual = append(actual, job)
		}
	}
	require.ElementsMatch(t, slices.Collect(maps.Values(expected)), actual)

	specialString := rapid.StringOf(rapid.RuneFrom([]rune("\\\"', =#\n\r\t\x00a%é")))
	total := len(points)
	for seed := range 500 {
		r.RecordAlert(
			alert.Alert{
				Job:     specialString.Example(seed),
				Subject: specialString.Example(-seed),
				Summary: specialString.Example(seed + 500),
				Time:    epoch.Add(time.Duration(seed+1) * ms),
			},
		)
	}
	total += writePoints(t, server, r)
	points, err = server.Points()
	require.NoError(t, err)
	require.Len(t, points, total)
}
