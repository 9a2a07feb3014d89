package hosts

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
)

var startTime = time.Date(2027, 1, 1, 0, 0, 0, 0, time.UTC)

// newSlowRank returns an alert that cost half of the 10 s before its detection.
func newSlowRank(id, job string, hosts ...string) *alert.Alert {
	return &alert.Alert{
		ID: id, Job: job, Kind: alert.SlowRank, Severity: alert.Warning, State: alert.Firing, Hosts: hosts,
		LostFraction: 0.5, Since: startTime, Time: startTime.Add(10 * time.Second),
	}
}

func TestRecord_CountsDistinctJobsOfTheLastWeek(t *testing.T) {
	now := startTime
	registry := NewRegistry(func() time.Time { return now })
	assert.Empty(t, registry.Record(newSlowRank("1", "old", "a")))
	now = now.Add(week)
	assert.Empty(t, registry.Record(newSlowRank("2", "first", "a")))
	assert.Empty(t, registry.Record(newSlowRank("3", "first", "a")))
	assert.Equal(t, []alert.HostHistory{{Host: "a", JobCount: 2}}, registry.Record(newSlowRank("4", "second", "a", "b")))
	assert.Empty(t, registry.Record(newSlowRank("2", "first", "a")), "the evidence of an earlier alert does not change")

	hosts := registry.Document().Hosts
	require.Len(t, hosts, 2)
	assert.Equal(t, []int{4, 3, 2}, []int{hosts[0].IncidentCount, hosts[0].JobCount, hosts[0].WeekJobCount})
	assert.InDelta(t, 2.5, hosts[1].LostSeconds, 1e-9)
}

func TestRecord_LostTimeGrowsWhileFiringAndIsFinalWhenResolved(t *testing.T) {
	now := startTime.Add(8 * time.Hour) // The job's clock differs from the daemon's.
	registry := NewRegistry(func() time.Time { return now })
	a := newSlowRank("1", "job", "a")
	registry.Record(a)
	now = now.Add(90 * time.Second)
	registry.Record(a)
	assert.InDelta(t, 50, registry.Document().Hosts[0].LostSeconds, 1e-9)

	a.State, a.Time = alert.Resolved, startTime.Add(time.Minute)
	registry.Record(a)
	host := registry.Document().Hosts[0]
	assert.InDelta(t, 30, host.LostSeconds, 1e-9)
	assert.Zero(t, host.FiringCount)
}

func TestRecord_LostTimeOfCrashIsItsDowntime(t *testing.T) {
	registry := NewRegistry(time.Now)
	a := newSlowRank("1", "job", "a")
	a.Kind, a.Cause, a.Evidence.Numbers = alert.Crash, "hardware", map[string]float64{"downtime_s": 240}
	registry.Record(a)
	assert.InDelta(t, 240, registry.Document().Hosts[0].LostSeconds, 1e-9)
}

func TestRecord_IgnoresFaultsOfTheJob(t *testing.T) {
	for cause, isCounted := range map[string]bool{"hardware": true, "network": true, "exception": false, "out_of_memory": false} {
		registry := NewRegistry(time.Now)
		a := newSlowRank("1", "job", "a")
		a.Kind, a.Cause = alert.Crash, cause
		registry.Record(a)
		assert.Equal(t, isCounted, len(registry.Document().Hosts) == 1, cause)
	}
}

func TestRecord_SlowLinkCountsOnlyForASingleHost(t *testing.T) {
	for _, hosts := range [][]string{{"a"}, {"a", "b"}} {
		registry := NewRegistry(time.Now)
		a := newSlowRank("1", "job", hosts...)
		a.Kind = alert.SlowLink
		registry.Record(a)
		assert.Equal(t, len(hosts) == 1, len(registry.Document().Hosts) > 0)
	}
}

func TestRegistry_SurvivesRestartUntilRetentionEnds(t *testing.T) {
	now := startTime
	clock := func() time.Time { return now }
	registry := NewRegistry(clock)
	registry.Record(newSlowRank("1", "job", "a"))
	registry.ResolveJob("job")
	state, err := registry.Save()
	require.NoError(t, err)
	restarted := NewRegistry(clock)
	require.NoError(t, restarted.Load("1", state["1"]))
	assert.Equal(t, registry.Document(), restarted.Document())

	now = now.Add((retentionDays + 1) * day)
	state, err = restarted.Save()
	require.NoError(t, err)
	assert.Equal(t, map[string][]byte{"1": nil}, state)
	assert.Empty(t, restarted.Document().Hosts)
}
