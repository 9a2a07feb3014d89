package page_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/require"

	"monitord/detect"
	"monitord/internal/alert"
	"monitord/internal/engine"
	"monitord/internal/hosts"
	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/report"
	"monitord/internal/report/page"
	"monitord/internal/sim"
	"monitord/internal/simtest"
)

const ms = time.Millisecond

// markupName would run a script if the page inserted it as HTML.
const markupName = `</script><img src=x onerror="window.ran=1"><script>window.ran=1</script>&{{data}}`

var epoch = time.Date(2026, 3, 1, 12, 0, 0, 1, time.UTC)

// fixture is a History, the engine that feeds it simulated jobs, and a tab that shows it.
type fixture struct {
	*tab
	history *report.History
	engine  *engine.Engine
	hosts   *hosts.Registry
	server  *httptest.Server
}

func newFixture(t *testing.T) *fixture {
	t.Helper()
	return &fixture{
		tab: newTab(t), history: report.NewHistory(report.DefaultSettings(), time.Now),
		engine: engine.New(detect.DefaultSettings()), hosts: hosts.NewRegistry(time.Now),
	}
}

// openLive serves the page under a path prefix, as a proxy would, and opens it.
func (f *fixture) openLive(fragment string) {
	f.t.Helper()
	f.history.SetScope(report.Scope{
		Live: true, Watching: []string{"/data/runs"}, InputFormats: []string{"Kineto traces (*.json, *.json.gz)"},
	})
	mux := http.NewServeMux()
	mux.Handle("/", page.Handler(f.history))
	mux.HandleFunc("/api/v1/hosts", func(w http.ResponseWriter, _ *http.Request) {
		_ = json.NewEncoder(w).Encode(f.hosts.Document())
	})
	f.server = httptest.NewServer(http.StripPrefix("/proxied", mux))
	f.t.Cleanup(f.server.Close)
	f.run(chromedp.Navigate(f.server.URL + "/proxied/#" + fragment))
	f.waitForText("Live")
	f.refresh()
}

// openSaved writes the HTML report, opens it, and returns its URL.
func (f *fixture) openSaved(fragment string) string {
	f.t.Helper()
	var html bytes.Buffer
	require.NoError(f.t, page.Write(&html, f.history.Document()))
	path := filepath.Join(f.t.TempDir(), "report.html")
	require.NoError(f.t, os.WriteFile(path, html.Bytes(), 0o600))
	f.run(chromedp.Navigate("file://" + path + "#" + fragment))
	f.waitForText("Saved report")
	return "file://" + path
}

// newSlowKernelJob returns a job of 8 ranks in which one kernel is slow on rank 5.
func newSlowKernelJob(firstSlowStep, stepCount int) sim.Job {
	return sim.Job{Feed: profile.MsMonitor, TP: 2, DP: 4, Steps: stepCount, Faults: []sim.Fault{
		{Kind: sim.SlowKernel, Ranks: []int{5}, From: firstSlowStep, Factor: 2.1},
	}}
}

// simulate runs a job through the engine.
func (f *fixture) simulate(name string, job sim.Job) {
	simtest.Start(f.engine, f.history.Apply, name, job).Finish()
	f.history.Update(f.engine.Jobs())
}

// setStatus reports a job that the engine does not know.
func (f *fixture) setStatus(status engine.Status) { f.history.Update([]engine.Status{status}) }

func formatHost(rank int) string { return fmt.Sprintf("gpu-a100-prod-%03d.cluster.internal", rank/8) }

// addFrames adds a running job with 100 ms steps, in which slowRank computes 20 ms longer than the others.
func (f *fixture) addFrames(job string, rankCount, slowRank, stepCount int) {
	for step := range int64(stepCount) {
		frame := &join.Frame{
			Job: job, Feed: profile.MsMonitor, Step: step, Duration: 100 * ms, Stages: 1,
			Start: epoch.Add(time.Duration(step) * 100 * ms).UnixNano(),
		}
		for rank := range rankCount {
			wait := 20 * ms
			if rank == slowRank {
				wait = 0
			}
			comm := 20*ms + wait
			frame.Ranks = append(frame.Ranks, join.RankStep{
				Rank: rank, Host: formatHost(rank), Device: rank % 8, Wait: wait, WaitKnown: true,
				StepSummary: &model.StepSummary{
					Capabilities: model.HasCompute | model.HasComm,
					Duration:     100 * ms, Compute: 90*ms - comm, Comm: comm, LeadingIdle: 10 * ms,
					Groups:      []model.Group{{Name: fmt.Sprint("dp", rank/4)}},
					Collectives: model.Collectives{{Op: profile.AllReduce, Duration: comm, Bytes: 1e8}},
				},
			})
		}
		frame.AssignPeers()
		f.history.Apply(engine.FrameClosed{Frame: frame})
	}
	f.setStatus(engine.Status{
		Job: job, Ranks: rankCount, Steps: stepCount, Feeds: []profile.Feed{profile.MsMonitor},
		Outcome: model.OutcomeRunning, LastSeen: time.Now(),
	})
}

func newAlert(job string, kind alert.Kind, rank int) alert.Alert {
	return alert.Alert{
		ID: fmt.Sprint(job, "-", kind), Job: job, Kind: kind, Severity: alert.Critical, State: alert.Firing,
		Subject: fmt.Sprint("rank ", rank), Ranks: []int{rank}, Hosts: []string{formatHost(rank)},
		Bound: alert.UnknownBound, Summary: "The other ranks wait for this one.", Next: "Check the node.",
		FirstStep: 10, DetectedStep: 12, LastStep: 19, Since: epoch.Add(time.Second), Time: time.Now(),
	}
}

func (f *fixture) raise(a alert.Alert) {
	a.Evidence.HostHistory = f.hosts.Record(&a)
	f.history.Apply(engine.AlertChanged{Alert: a})
}

// addLosses adds a job's log with the given loss for steps 1 to stepCount.
func (f *fixture) addLosses(job string, stepCount int64, getLoss func(step int64) float64) {
	steps := make([]profile.LogStep, stepCount)
	for i := range steps {
		step := int64(i + 1)
		steps[i] = profile.LogStep{Step: step, Loss: new(getLoss(step)), StepTime: time.Second}
	}
	f.history.Apply(engine.StepsLogged{Job: job, Steps: steps})
	f.setStatus(engine.Status{Job: job, Ranks: 1, Steps: len(steps), Feeds: []profile.Feed{profile.TrainingLog}})
}

// addRestartedJob adds a log with 30 s of start-up per attempt, a 20 s checkpoint after step 100,
// a crash after step 150, 60 s of downtime, and a second attempt from step 101 to 250.
func (f *fixture) addRestartedJob(job string) {
	now := epoch
	addEvent := func(after time.Duration, event profile.LogEvent) {
		now = now.Add(after)
		event.Time = now.UnixNano()
		f.history.Apply(engine.LogEventAccepted{Job: job, Feed: profile.TrainingLog, Event: event})
	}
	addSteps := func(attempt int, first, last int64) {
		for step := first; step <= last; step++ {
			now = now.Add(time.Second)
			logged := profile.LogStep{Step: step, Time: now.UnixNano(), Loss: new(2 + 8/math.Sqrt(float64(step)))}
			f.history.Apply(engine.StepsLogged{Job: job, Attempt: attempt, Steps: []profile.LogStep{logged}})
		}
	}
	addEvent(0, profile.LogEvent{Kind: profile.ProcessStarted})
	now = now.Add(30 * time.Second)
	addSteps(0, 1, 100)
	addEvent(20*time.Second, profile.LogEvent{Kind: profile.CheckpointFinished, Duration: 20 * time.Second})
	addSteps(0, 101, 150)
	addEvent(0, profile.LogEvent{Kind: profile.JobEnded, End: profile.EndFailed})
	addEvent(time.Minute, profile.LogEvent{Kind: profile.ProcessStarted})
	now = now.Add(30 * time.Second)
	addSteps(1, 101, 250)
	f.setStatus(engine.Status{
		Job: job, Ranks: 16, World: 16, Steps: 300, Feeds: []profile.Feed{profile.TrainingLog}, Ended: true,
		Outcome: model.OutcomeFinished, Attempts: make([]model.Attempt, 2), SchedulerID: "4815162",
	})
}

func newCrashAlert(job string) alert.Alert {
	crash := newAlert(job, alert.Crash, 9)
	crash.Severity, crash.State, crash.Cause = alert.Warning, alert.Resolved, "out_of_memory"
	crash.Evidence.Failure = &alert.Failure{
		Exception: "torch.OutOfMemoryError", ExitCode: 1, Path: "/data/runs/" + job + "/slurm-4815162.out", Line: 812,
	}
	return crash
}

func newHangAlert(job string) alert.Alert {
	hang := newAlert(job, alert.Hang, 5)
	hang.Evidence.Waits = []alert.Wait{
		{Ranks: []int{5}, RankCount: 1},
		{Ranks: []int{4, 6, 7}, RankCount: 3, Group: "dp1", Collective: "all_gather", Seq: 4711, WaitsFor: []int{5}},
		{
			Ranks:      []int{0, 1, 2, 3},
			RankCount:  4,
			Group:      "default_pg",
			Collective: "all_reduce",
			Seq:        912,
			WaitsFor:   []int{4, 5, 6, 7},
		},
	}
	var deepStack []alert.StackFrame
	for line := range 10 {
		deepStack = append(deepStack, alert.StackFrame{
			Function: "_call_impl",
			File:     "/opt/conda/lib/python3.12/site-packages/torch/nn/modules/module.py",
			Line:     line + 1,
		})
	}
	hang.Evidence.Stacks = []alert.Stack{
		{Ranks: []int{5}, Frames: []alert.StackFrame{{Function: "read_shard", File: "data.py", Line: 88}}},
		{Ranks: []int{4, 6, 7}, Collective: "all_gather", Frames: deepStack},
	}
	return hang
}

func newHardwareEvidence(rank int) *alert.Hardware {
	return &alert.Hardware{
		Status: alert.HardwareAbnormal, Summary: "Its clock is 1,110 MHz against 1,980, at 91 C against 62.",
		Devices: []alert.DeviceEvidence{{
			Rank: &rank, Host: formatHost(rank), Type: "GPU", Index: rank % 8, PeerCount: 7,
			UUID: "GPU-6f1c2a9e-0b7d-4c55-9a31-5d2e8f7b4c10", MatchedBy: "uuid", Conditions: []string{"thermal slowdown"},
			Readings: []alert.Reading{
				{Name: "clock_mhz", Value: 1110, PeerMedian: new(1980.0), Abnormal: true},
				{Name: "temperature_c", Value: 91, PeerMedian: new(62.0), Abnormal: true},
				{Name: "power_w", Value: 410, PeerMedian: new(430.0)},
			},
		}},
		Errors: []alert.DeviceError{
			{Host: formatHost(rank), Index: new(rank % 8), Xid: 48, Description: "double-bit ECC error", Time: epoch},
		},
	}
}
