package points_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/points"
	"monitord/internal/profile"
	"monitord/internal/setting"
	"monitord/internal/stat"
)

func TestFrame_Points(t *testing.T) {
	f := newFrame(7, 0, 4, 0)
	f.World, f.Stages = 8, 2
	f.Ranks[1].Compute = 90 * ms
	f.Ranks[1].Links = []profile.Link{
		{From: 1, To: 2, Transport: "RDMA", Bytes: 5e6, Transit: ms},
		{From: 2, To: 1, Bytes: 1},
	}
	f.Ranks[3].Stage, f.Ranks[3].Host, f.Ranks[3].WaitKnown, f.Ranks[3].Capabilities = 1, "", false, model.HasComm
	f.Groups = []join.GroupStep{
		{Name: "unmatched", Members: []int{0, 1}},
		{
			Name:    "0xbeef0",
			Members: []int{1, 2},
			Matched: true,
			Waits:   []time.Duration{0, 8 * ms},
			Ops: []join.OpStep{
				{Op: profile.AllReduce, Count: 2, Bytes: 8e6, Transfer: 4 * ms},
				{Op: profile.Barrier, Count: 1, Transfer: ms},
			},
		},
	}
	f.AssignPeers()
	r := newRecorder()
	r.RecordFrame(f)
	require.Equal(t, strings.Split(strings.ReplaceAll(
		`step,feed=msmonitor,host=node0,job=llama,rank=0 step=7i,duration_ms=100,compute_ms=70,comm_exposed_ms=20,overlap_ms=10,wait_ms=5,idle_ms=10,own_ms=80,own_ratio=0.8,stage=0i @
step,feed=msmonitor,host=node0,job=llama,rank=1 step=7i,duration_ms=100,compute_ms=90,comm_exposed_ms=20,overlap_ms=10,wait_ms=5,idle_ms=10,own_ms=100,own_ratio=1.25,stage=0i @
step,feed=msmonitor,host=node0,job=llama,rank=2 step=7i,duration_ms=100,compute_ms=70,comm_exposed_ms=20,overlap_ms=10,wait_ms=5,idle_ms=10,own_ms=80,own_ratio=0.8,stage=0i @
step,feed=msmonitor,job=llama,rank=3 step=7i,duration_ms=100,comm_exposed_ms=20,own_ms=70,stage=1i @
job,feed=msmonitor,job=llama step=7i,attempt=0i,ranks_seen=4i,missing=0i,world=8i,duration_ms=100,compute_ms=76.666667,comm_exposed_ms=20,overlap_ms=10,wait_ms=5,idle_ms=10,own_ms=82.5,max_own_ratio=1.25,max_own_rank=1i @
link,feed=msmonitor,host=node0,job=llama,peer=2,rank=1,transport=RDMA step=7i,transit_ms=1,bytes=5000000i,bandwidth_gb_s=5 @
comm_group,feed=msmonitor,first_rank=1,group=0,job=llama step=7i,name="0xbeef0",members="1,2",size=2i,count=3i,transfer_ms=5,bytes=8000000i,bandwidth_gb_s=2,wait_ms=4,max_wait_ms=8 @`,
		"@",
		"1700000040000000000",
	), "\n"), takeLines(r, ""))

	r.RecordFrame(newLateFrame(newFrame(8, time.Second, 4, 0), 2))
	late := takeLines(r, "")
	require.Len(t, late, 1, "a late frame writes only its rank's step point")
	require.NotContains(t, late[0], "own_ratio")
}

func TestWindow_ExactQuartilesPerGroup(t *testing.T) {
	r := newRecorder()
	for step := range int64(4) {
		f := newFrame(step, time.Duration(10+step*15)*time.Second, 1, 1)
		d := f.Ranks[0].StepSummary
		d.Collectives[0].Duration = time.Duration(1<<step) * ms
		if step == 2 { // the same communicators in another order
			slices.Reverse(d.Groups)
			d.Collectives = append(d.Collectives, model.Collective{Duration: 3 * ms, Op: profile.Send})
			d.Collectives[0].Group = 1
		}
		r.RecordFrame(f)
	}
	require.Empty(t, takeLines(r, "comm_op"))
	r.RecordFrame(newFrame(4, time.Minute, 1, 1))
	require.Equal(t, []string{
		`comm_op,feed=msmonitor,group=0,host=node0,job=llama,op=all_reduce,rank=0 count=4i,mean_ms=3.75,std_ms=3.095696,min_ms=1,q1_ms=1.75,median_ms=3,q3_ms=5,max_ms=8,sum_ms=15,bytes=4194304i,bandwidth_gb_s=0.27962,group_name="0xbeef0" 1700000050000000000`,
		`comm_op,feed=msmonitor,group=1,host=node0,job=llama,op=send,rank=0 count=1i,mean_ms=3,min_ms=3,q1_ms=3,median_ms=3,q3_ms=3,max_ms=3,sum_ms=3,group_name="0xcafe0" 1700000080000000000`,
	}, takeLines(r, "comm_op"))
	r.Preview()
	require.Len(t, takeLines(r, "comm_op"), 1)
}

func TestWindow_PreviewedOnceWhenIdle(t *testing.T) {
	r := newRecorder()
	r.RecordFrame(newFrame(0, 0, 1, 1))
	r.Tick(epoch, nil)
	r.Tick(epoch.Add(time.Hour), func(string) bool { return true })
	r.Tick(epoch.Add(time.Hour+2*time.Second), nil)
	require.Empty(t, takeLines(r, "comm_op"))
	r.Tick(epoch.Add(time.Hour+3*time.Second), nil)
	require.Len(t, takeLines(r, "comm_op"), 1)
	r.Preview()
	r.Tick(epoch.Add(2*time.Hour), nil)
	require.Empty(t, takeLines(r, "comm_op"))
}

func TestWindow_BurstyFeedPreviewedOnlyOnce(t *testing.T) {
	r := newRecorder()
	var counts []float64
	points := map[string]bool{}
	wait := func(until time.Duration) {
		r.Tick(epoch.Add(until), nil)
		for _, line := range takeLines(r, "comm_op") {
			counts, points[pointKey(line)] = append(counts, parseField(t, line, "count")), true
		}
	}
	for step := range int64(6) {
		elapsed := time.Duration(step) * 30 * time.Second
		r.RecordFrame(newFrame(step, elapsed, 1, 1))
		wait(elapsed)
		wait(elapsed + 29*time.Second)
	}
	wait(209 * time.Second)
	require.Equal(t, []float64{1, 2, 2}, counts)
	wait(210 * time.Second)
	require.Equal(t, []float64{1, 2, 2, 2}, counts)
	require.Len(t, points, 3)
}

func TestWindow_LargeJobAggregatedPerHost(t *testing.T) {
	r, state := newRecorder(), stateStore{}
	var values []time.Duration
	var sizes []int
	for step := range int64(30) {
		f := newFrame(step, time.Duration(step)*time.Second, 264, 40)
		for _, s := range f.Ranks[:8] {
			for i := 0; i < len(s.Collectives); i += 2 {
				values = append(values, s.Collectives[i].Duration)
			}
		}
		r.RecordFrame(f)
		sizes = append(sizes, state.save(t, r))
	}
	require.Less(t, sizes[29], 66*800, "a series' state is bounded")
	r.CloseWindows("llama")
	lines := takeLines(r, "comm_op")
	require.Len(t, lines, 33*2)
	require.Contains(t, lines[0], "group=0,host=node0,job=llama,op=all_reduce count=4800i")
	require.Contains(t, lines[0], "approximate=true")
	exact := stat.Summarize(values)
	for key, expected := range map[string]float64{"mean_ms": exact.Mean, "std_ms": exact.Std, "min_ms": exact.Min, "max_ms": exact.Max, "sum_ms": exact.Sum} {
		assert.InDelta(t, expected/1e6, parseField(t, lines[0], key), 1e-6, key)
	}
	for key, expected := range map[string]float64{"q1_ms": exact.Q1, "median_ms": exact.Median, "q3_ms": exact.Q3} {
		assert.InEpsilon(t, expected/1e6, parseField(t, lines[0], key), 0.016, key)
	}
}

func TestSave_WritesOnlyNewValues(t *testing.T) {
	r, state := newRecorder(), stateStore{}
	for step := range int64(50) {
		r.RecordFrame(newFrame(step, time.Duration(step)*time.Second, 8, 200))
		require.Less(t, state.save(t, r), 8*200*7)
	}
	require.Zero(t, state.save(t, r))
	r.EvictJob("llama")
	state.save(t, r)
	require.Len(t, state, 1, "only the series budget remains")
}

// Randomizes late ranks, feeds, job restarts, non-final ends and daemon restarts. Each collective must be
// counted once, no point may overwrite another, and daemon restarts must not change the output.
func TestRecorder_PointsUniqueAndUnchangedByRestart(t *testing.T) {
	for seed := range uint64(40) {
		settings := points.DefaultSettings()
		settings.PerRankLimit = []int{2, 256}[seed%2]
		run := func(restartProbability float64) (lines []string, collectiveCount int) {
			events, restarts := rand.New(rand.NewPCG(seed, 0)), rand.New(rand.NewPCG(seed, 1))
			r, state := points.New(settings), stateStore{}
			var elapsed time.Duration
			var late []*join.Frame
			for step := range int64(120) {
				elapsed += time.Duration(1+events.IntN(20_000)) * ms
				f := newFrame(step, elapsed, 4, events.IntN(12))
				f.Job, f.Feed, f.Attempt = "a/b\xff", []profile.Feed{profile.MsMonitor, profile.Kineto}[events.IntN(2)], int(
					step/50,
				)
				collectiveCount += 4 * len(f.Ranks[0].Collectives)
				if events.IntN(3) == 0 {
					late, f.Ranks = append(late, newLateFrame(f, 3)), f.Ranks[:3]
				}
				r.RecordFrame(f)
				r.RecordAlert(
					alert.Alert{Job: f.Job, Kind: alert.Stall, Subject: "job", Time: epoch.Add(elapsed.Truncate(time.Minute))},
				)
				if events.IntN(25) == 0 {
					r.CloseWindows(f.Job)
				}
				if events.IntN(30) == 0 || step == 119 {
					for _, f := range late {
						r.RecordFrame(f)
					}
					late = nil
				}
				if restarts.Float64() < restartProbability {
					lines = append(lines, takeLines(r, "")...)
					state.save(t, r)
					if restarts.IntN(2) == 0 {
						r = state.load(t, settings)
					}
				}
			}
			r.Preview()
			return slices.Sorted(slices.Values(append(lines, takeLines(r, "")...))), collectiveCount
		}
		expected, collectiveCount := run(0)
		actual, _ := run(0.5)
		require.Equal(t, expected, actual, "seed %d", seed)

		seen := map[string]bool{}
		for _, line := range expected {
			require.False(t, seen[pointKey(line)], line)
			seen[pointKey(line)] = true
			if strings.HasPrefix(line, "comm_op") {
				collectiveCount -= int(parseField(t, line, "count"))
			}
		}
		require.Zero(t, collectiveCount)
	}
}

func TestBudget_ShedsDetailButNotAlerts(t *testing.T) {
	settings := points.Settings{MaxSeries: 20, PerRankLimit: 256, SeriesRetention: setting.For(48 * time.Hour)}
	r, state := points.New(settings), stateStore{}
	job := func(name string) map[string]int {
		f := newFrame(0, 0, 12, 2)
		f.Job, f.Groups = name, []join.GroupStep{{Members: []int{0}, Ops: []join.OpStep{{Count: 1}}}}
		r.RecordFrame(f)
		r.RecordAlert(alert.Alert{Job: name, Kind: alert.Stall, Time: epoch})
		r.CloseWindows(name)
		counts := map[string]int{}
		for _, line := range takeLines(r, "") {
			counts[line[:strings.IndexByte(line, ',')]]++
		}
		return counts
	}
	r.Tick(epoch, nil)
	require.Equal(t, map[string]int{"step": 12, "comm_op": 3, "job": 1, "alert": 1}, job("first"))
	require.Equal(t, map[string]int{"step": 5, "job": 1, "alert": 1}, job("second"))
	require.EqualValues(t, 22+32, r.ShedPointCount())
	require.Equal(
		t,
		map[string]int{"step": 12, "comm_op": 3, "job": 1, "alert": 1},
		job("first"),
		"existing series are not shed",
	)

	r.EvictJob("first")
	state.save(t, r)
	r = state.load(t, settings)
	r.Tick(epoch.Add(24*time.Hour), nil)
	require.Equal(t, 20, r.SeriesCount(), "the evicted job's series still count")
	r.Tick(epoch.Add(72*time.Hour), nil)
	require.Equal(t, 5, r.SeriesCount())
}

func TestGroupNumber_BoundsSeriesCount(t *testing.T) {
	r := newRecorder()
	for step := range int64(500) {
		f := newFrame(step, time.Duration(step)*time.Second, 1, 1)
		f.Ranks[0].Groups[0].Name = time.Duration(step).String()
		r.RecordFrame(f)
	}
	r.Preview()
	require.Equal(t, 1+33, r.SeriesCount())
}

func TestLogged_Points(t *testing.T) {
	r := newRecorder()
	r.RecordLogSteps("llama", []profile.LogStep{
		{
			Step:         1,
			Time:         epoch.UnixNano(),
			StepTime:     1500 * ms,
			Loss:         new(2.0),
			LearningRate: new(1e-7),
			Overflow:     new(false),
		},
		{Step: 2, Time: epoch.UnixNano(), Loss: new(math.NaN()), GradNorm: new(math.Inf(1))},
		{Step: 3},
	}, epoch.Add(time.Second))
	require.Equal(t, []string{
		"training,job=llama step=1i,step_time_ms=1500,loss=2,learning_rate=1e-07,overflow=false 1700000040000000001",
		"training,job=llama step=2i,loss_not_finite=true 1700000040000000002",
		"training,job=llama step=3i 1700000041000000003",
	}, takeLines(r, ""))
}

// BenchmarkSecond measures one step of 200 collectives per rank, and the following Save.
func BenchmarkSecond(b *testing.B) {
	for name, ranks := range map[string]int{"8 ranks": 8, "256 ranks": 256, "10240 ranks": 10240} {
		b.Run(name, func(b *testing.B) {
			r, f := newRecorder(), newFrame(0, 0, ranks, 200)
			var state, points int
			for b.Loop() {
				f.Start += int64(time.Second)
				r.RecordFrame(f)
				state += stateStore{}.save(b, r)
				points += r.PendingBytes()
				r.Take()
			}
			b.ReportMetric(float64(state)/float64(b.N), "state-B/op")
			b.ReportMetric(float64(points)/float64(b.N), "points-B/op")
			b.ReportMetric(float64(r.SeriesCount()), "series")
		})
	}
}
