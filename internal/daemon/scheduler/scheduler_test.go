package scheduler

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"

	"monitord/internal/setting"
)

func TestQueryRunning_ExitStatusAndOutput(t *testing.T) {
	t.Setenv("INFLUX_TOKEN", "secret")
	for name, c := range map[string]struct {
		command          []string
		running, job, id string
		expected         bool
		failure          string
	}{
		"status 0":               {command: []string{"true"}, expected: true},
		"status 1":               {command: []string{"false"}},
		"other status":           {command: []string{"sh", "-c", "exit 2"}, failure: "exit status 2"},
		"missing program":        {command: []string{"/nonexistent/squeue"}, failure: "no such file"},
		"output matches":         {command: []string{"echo", "{id}"}, job: "run2", id: "101", running: "^101\n", expected: true},
		"output differs":         {command: []string{"echo", "PENDING"}, running: "RUNNING"},
		"number that is no id":   {command: []string{"echo", "{id}"}, job: "gpt3", failure: "no scheduler id"},
		"name stays text":        {command: []string{"test", "{job}", "=", "a; $(b) {c}"}, job: "a; $(b) {c}", expected: true},
		"name like an option":    {command: []string{"echo", "{job}"}, job: "--all", failure: "as an option"},
		"name in environment":    {command: []string{"printenv", "MONITORD_JOB"}, job: "llama", running: "llama", expected: true},
		"token is not passed on": {command: []string{"printenv", "INFLUX_TOKEN"}},
	} {
		t.Run(name, func(t *testing.T) {
			s := DefaultSettings()
			s.Command, s.Running = c.command, c.running
			require.NoError(t, s.Validate())
			actual, err := s.queryRunning(t.Context(), Job{c.job, c.id})
			if c.failure != "" {
				require.ErrorContains(t, err, c.failure)
				return
			}
			require.NoError(t, err)
			assert.Equal(t, c.expected, actual)
		})
	}
}

func TestQueryRunning_Timeout(t *testing.T) {
	s := Settings{Command: []string{"sh", "-c", "sleep 60 & wait"}, Timeout: setting.For(20 * time.Millisecond)}
	_, err := s.queryRunning(t.Context(), Job{Name: "job"})
	require.ErrorContains(t, err, "timed out after 20ms")
}

func TestPoller_QueriesEachJobOncePerInterval(t *testing.T) {
	s := DefaultSettings()
	s.Command = []string{"test", "{id}", "-lt", "3"}
	jobs := []Job{{"j0", "0"}, {"j1", "1"}, {"j2", "2"}, {"j3", "3"}, {"j4", "4"}, {"j5", "5"}}
	p := NewPoller(zap.NewNop())
	defer p.Close()

	results, now := map[string][]bool{}, time.Now()
	for range 2 {
		for range jobs {
			p.Poll(s, jobs, now, func(job string, running bool) { results[job] = append(results[job], running) })
			p.commands.Wait()
		}
		now = now.Add(s.Every.Duration)
	}
	bothRunning, neitherRunning := []bool{true, true}, []bool{false, false}
	assert.Equal(t, map[string][]bool{"j0": bothRunning, "j1": bothRunning, "j2": bothRunning, "j3": neitherRunning, "j4": neitherRunning, "j5": neitherRunning}, results)

	p.Poll(s, nil, now, nil)
	assert.Empty(t, p.queries)
}
