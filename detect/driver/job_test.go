package driver_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/detect"
	"monitord/detect/driver"
	"monitord/internal/alert"
	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
)

// work is one rank's step, in milliseconds.
type work struct{ matmul, attention, loader, pause, checkpoint float64 }

func millis(v float64) time.Duration { return time.Duration(v * 1e6) }

// runDetectors evaluates a data-parallel job whose ranks work for 100 ms, scaled by
// up to ±jitter and changed by edit, and then wait for the slowest.
func runDetectors(ranks, steps int, jitter float64, edit func(rank, step int, w *work)) []alert.Alert {
	settings, job, random := detect.DefaultSettings(), driver.NewJob("j"), rand.New(rand.NewPCG(uint64(ranks), 3))
	var now int64
	for step := range steps {
		f := &join.Frame{Job: "j", Feed: profile.MsMonitor, Step: int64(step), Start: now, Stages: 1, Groups: []join.GroupStep{{Name: "dp"}}}
		for rank := range ranks {
			load := 1 + jitter*(2*random.Float64()-1)
			w := work{matmul: 78 * load, attention: 20 * load, loader: 2}
			edit(rank, step, &w)
			d := &model.StepSummary{
				Capabilities: model.HasCompute | model.HasComm | model.HasDevice, Compute: millis(w.matmul + w.attention), KernelCount: 50,
				LeadingIdle: millis(w.loader + w.pause + w.checkpoint), Loader: millis(w.loader), Collectives: model.Collectives{{}}, Groups: []model.Group{{}},
				Kernels: []model.NameTime{{Name: "MatMul", Time: millis(w.matmul)}, {Name: "Attention", Time: millis(w.attention)}},
				IdleIn: []model.NameTime{
					{Name: model.CauseLoader, Time: millis(w.loader)}, {Name: model.CauseGC, Time: millis(w.pause)},
					{Name: model.CauseCheckpoint, Time: millis(w.checkpoint)},
				},
			}
			f.Duration = max(f.Duration, d.SelfTime()+millis(10))
			f.Ranks = append(f.Ranks, join.RankStep{Rank: rank, Host: fmt.Sprint("node", rank/8), Device: rank % 8, StepSummary: d})
		}
		for _, r := range f.Ranks {
			r.Duration, r.Comm = f.Duration, f.Duration-r.SelfTime()
		}
		now += int64(f.Duration)
		f.AssignPeers()
		job.ObserveFrame(&settings, f)
	}
	job.Finish(&settings)
	return job.Alerts()
}

func filterAboveInfo(alerts []alert.Alert) []alert.Alert {
	return slices.DeleteFunc(alerts, func(a alert.Alert) bool { return a.Severity == alert.Info })
}

// editFrom returns an edit that changes some ranks from a step on.
func editFrom(first int, change func(*work), ranks ...int) func(rank, step int, w *work) {
	return func(rank, step int, w *work) {
		if step >= first && (len(ranks) == 0 || slices.Contains(ranks, rank)) {
			change(w)
		}
	}
}

func throttle(factor float64) func(*work) {
	return func(w *work) { w.matmul, w.attention = w.matmul*factor, w.attention*factor }
}

func TestJob_ReportsFault(t *testing.T) {
	slowKernel := func(w *work) { w.attention *= 2 }
	slowLoader := func(w *work) { w.loader += 40 }
	for name, c := range map[string]struct {
		ranks    int
		edit     func(rank, step int, w *work)
		expected alert.Alert
		detected int64
	}{
		"throttled by 10%": {8, editFrom(20, throttle(1.1), 5),
			alert.Alert{Kind: alert.SlowRank, Severity: alert.Warning, Ranks: []int{5}, Bound: alert.DeviceBound, Cause: "all kernels", FirstStep: 20, LostFraction: 0.08}, 22},
		"throttled by 5%": {8, editFrom(20, throttle(1.05), 5),
			alert.Alert{Kind: alert.SlowRank, Severity: alert.Warning, Ranks: []int{5}, Bound: alert.DeviceBound, Cause: "all kernels", FirstStep: 20, LostFraction: 0.04}, 25},
		"one of two ranks": {2, editFrom(20, slowKernel, 0),
			alert.Alert{Kind: alert.SlowRank, Severity: alert.Critical, Ranks: []int{0}, Bound: alert.DeviceBound, Cause: "Attention", FirstStep: 20, LostFraction: 0.15}, 22},
		"from the first step": {8, editFrom(0, slowKernel, 2),
			alert.Alert{Kind: alert.SlowRank, Severity: alert.Critical, Ranks: []int{2}, Bound: alert.DeviceBound, Cause: "Attention", LostFraction: 0.15}, 3},
		"a costly loader is no hardware fault": {8, editFrom(20, slowLoader, 1),
			alert.Alert{Kind: alert.SlowRank, Severity: alert.Warning, Ranks: []int{1}, Bound: alert.HostBound, Cause: "dataloader", FirstStep: 20, LostFraction: 0.27}, 22},
		"garbage collection in every third step": {8, func(rank, step int, w *work) {
			if rank == 4 && step >= 21 && step%3 == 0 {
				w.pause = 90
			}
		}, alert.Alert{Kind: alert.SlowRank, Severity: alert.Warning, Ranks: []int{4}, Bound: alert.HostBound, Cause: "gc", FirstStep: 21, LostFraction: 0.22}, 30},
		"a node that holds most of the job": {12, editFrom(20, throttle(1.3), 0, 1, 2, 3, 4, 5, 6, 7),
			alert.Alert{Kind: alert.SlowRank, Severity: alert.Critical, Ranks: []int{0, 1, 2, 3, 4, 5, 6, 7}, Bound: alert.DeviceBound, Cause: "all kernels", FirstStep: 20, LostFraction: 0.21}, 22},
		"all ranks": {8, editFrom(20, slowKernel),
			alert.Alert{Kind: alert.StepRegression, Severity: alert.Warning, Ranks: []int{}, Bound: alert.DeviceBound, Cause: "Attention", FirstStep: 20, LostFraction: 0.15}, 24},
		"the loader of a job of one rank": {1, editFrom(0, slowLoader),
			alert.Alert{Kind: alert.Stall, Severity: alert.Warning, Ranks: []int{}, Bound: alert.HostBound, Cause: "dataloader", LostFraction: 0.28}, 3},
	} {
		t.Run(name, func(t *testing.T) {
			alerts := filterAboveInfo(runDetectors(c.ranks, 50, 0.005, c.edit))
			require.Len(t, alerts, 1)
			a := alerts[0]
			assert.InDelta(t, c.expected.LostFraction, a.LostFraction, 0.015)
			assert.LessOrEqual(t, a.DetectedStep, c.detected)
			assert.Equal(t, c.expected, alert.Alert{
				Kind: a.Kind, Severity: a.Severity, Ranks: a.Ranks, Bound: a.Bound, Cause: a.Cause, FirstStep: a.FirstStep, LostFraction: c.expected.LostFraction,
			})
			assert.Equal(t, alert.Firing, a.State)
			assert.NotEmpty(t, a.Next)
		})
	}
}

func TestSlowRank_SummaryAndEvidence(t *testing.T) {
	a := runDetectors(16, 30, 0, editFrom(20, func(w *work) { w.attention *= 2.1 }, 13))[0]
	assert.Equal(t, "Rank 13 (node1, device 5) is slow, device-bound, since step 20. "+
		"Attention takes 2.1x as long as on 15 other ranks (+22 ms a step). "+
		"The job loses 17% of its step time; 15 ranks wait for this one.", a.Summary)
	assert.Equal(t, []alert.Difference{{Name: "Attention", Level: "kernel", ActualMs: 42, ExpectedMs: 20}}, a.Evidence.Differences)
	assert.Equal(t, 22.0, a.Evidence.Numbers["excess_ms"])
}

func TestSlowRank_NodeSummaryNamesCostliestRank(t *testing.T) {
	a := runDetectors(16, 30, 0, editFrom(20, throttle(1.5), 8, 9, 10))[0]
	assert.Contains(t, a.Summary, "Ranks 8-10 (node1) are slow, device-bound, since step 20. "+
		"Rank 8 costs the most. All kernels take 1.50x as long as on 13 other ranks")
}

func TestJob_ReportsNoRankWithoutFault(t *testing.T) {
	pauses := rand.New(rand.NewPCG(1, 1))
	for name, c := range map[string]struct {
		jitter float64
		edit   func(rank, step int, w *work)
		notice string
	}{
		"a rank that is 2% slower permanently": {0.005, editFrom(0, throttle(1.02), 3), ""},
		"uneven batches":                       {0.2, func(int, int, *work) {}, "uneven batches"},
		"two pauses in a row": {0.005, func(rank, step int, w *work) {
			if rank == 3 && (step == 20 || step == 21) {
				w.pause = 500
			}
		}, ""},
		"rank 0 saves every fourth step": {0.005, func(rank, step int, w *work) {
			if rank == 0 && step%4 == 0 {
				w.checkpoint = 300
			}
		}, ""},
		"pauses that move": {0.005, func(_, _ int, w *work) {
			if pauses.IntN(25) == 0 {
				w.pause = 150
			}
		}, "moving pauses"},
	} {
		t.Run(name, func(t *testing.T) {
			alerts := runDetectors(8, 2000, c.jitter, c.edit)
			if c.notice == "" {
				assert.Empty(t, alerts)
				return
			}
			require.Len(t, alerts, 1)
			assert.Equal(t, []any{alert.Imbalance, alert.Info, c.notice}, []any{alerts[0].Kind, alerts[0].Severity, alerts[0].Cause})
			assert.Empty(t, alerts[0].Ranks)
		})
	}
}

func TestSlowRank_NoisyJobIsDetectedLater(t *testing.T) {
	alerts := filterAboveInfo(runDetectors(8, 150, 0.1, editFrom(50, throttle(1.15), 6)))
	require.Len(t, alerts, 1)
	assert.Equal(t, []int{6}, alerts[0].Ranks)
	assert.Greater(t, alerts[0].DetectedStep, int64(52))
	assert.Equal(t, alert.Firing, alerts[0].State)
}

func TestSlowRank_DetectedAfterInitialPause(t *testing.T) {
	alerts := filterAboveInfo(runDetectors(2, 24, 0.005, func(rank, step int, w *work) {
		if step == 2 && rank == 0 {
			w.pause = 200
		}
		editFrom(20, throttle(1.1), 1)(rank, step, w)
	}))
	require.Len(t, alerts, 1)
	assert.Equal(t, []int{1}, alerts[0].Ranks)
}

func TestSlowRank_ResolvesInNoisyJob(t *testing.T) {
	alerts := filterAboveInfo(runDetectors(8, 400, 0.2, func(rank, step int, w *work) {
		if rank == 6 && step >= 50 && step < 100 {
			throttle(1.35)(w)
		}
	}))
	require.Len(t, alerts, 1)
	assert.Equal(t, alert.Resolved, alerts[0].State)
}

func TestSlowRank_OneStepListsSuspects(t *testing.T) {
	alerts := runDetectors(8, 1, 0, editFrom(0, throttle(1.5), 6))
	require.Len(t, alerts, 1)
	assert.Equal(t, alert.Info, alerts[0].Severity)
	assert.Empty(t, alerts[0].Ranks)
	assert.Equal(t, []alert.Suspect{{Rank: 6, ExcessMs: 49}}, alerts[0].Evidence.Suspects)
}
