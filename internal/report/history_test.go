package report

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/advisor"
	"monitord/internal/alert"
	"monitord/internal/engine"
	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/stat"
)

const ms = time.Millisecond

// fixture is a History with a fake clock and an in-memory store.
type fixture struct {
	*History
	t     *testing.T
	clock time.Time
	store map[string][]byte
}

func newFixture(t *testing.T) *fixture {
	f := &fixture{t: t, clock: time.Unix(1e9, 0), store: map[string][]byte{}}
	f.History = NewHistory(DefaultSettings(), func() time.Time { return f.clock })
	return f
}

// commit applies the result of save to the store, and returns the number of bytes written.
func (f *fixture) commit(save func() (map[string][]byte, error)) (written int) {
	changes, err := save()
	require.NoError(f.t, err)
	for key, state := range changes {
		written += len(state)
		f.store[key] = state
		if state == nil {
			delete(f.store, key)
		}
	}
	return written
}

func (f *fixture) storedBytes() (size int) {
	f.commit(f.SaveAll)
	for _, state := range f.store {
		size += len(state)
	}
	return size
}

func (f *fixture) restart() *fixture {
	next := newFixture(f.t)
	for key, state := range f.store {
		require.NoError(f.t, next.Load(key, state))
	}
	return next
}

func (f *fixture) recordFrame(frame *join.Frame) {
	frame.AssignPeers()
	f.Apply(engine.FrameClosed{Frame: frame})
}

func (f *fixture) recordAlert(a alert.Alert) { f.Apply(engine.AlertChanged{Alert: a}) }

func (f *fixture) recordSteps(job string, steps []profile.LogStep) {
	f.Apply(engine.StepsLogged{Job: job, Steps: steps})
}

func (f *fixture) recordProblems(job string, problems []profile.InputError) {
	f.Apply(engine.ProblemsFound{Job: job, Problems: problems})
}

func (f *fixture) evict(job string) { f.Apply(engine.JobEvicted{Job: job}) }

func encodeJSON(t *testing.T, doc *Document) string {
	t.Helper()
	var out bytes.Buffer
	require.NoError(t, doc.WriteJSON(&out))
	return out.String()
}

// newFrame returns a 100 ms step in which rank slow computes 20 ms longer, and the others wait for it.
func newFrame(job string, step int64, ranks, slow int) *join.Frame {
	frame := &join.Frame{Job: job, Feed: profile.MsMonitor, Step: step, Duration: 100 * ms, Stages: 1}
	for rank := range ranks {
		wait := 20 * ms
		if rank == slow {
			wait = 0
		}
		comm := 20*ms + wait
		frame.Ranks = append(frame.Ranks, join.RankStep{
			Rank: rank, Host: fmt.Sprintf("node%d", rank/8), Device: rank % 8, Wait: wait, WaitKnown: true,
			StepSummary: &model.StepSummary{
				Capabilities: model.HasCompute | model.HasComm,
				Duration:     100 * ms,
				Compute:      90*ms - comm,
				Comm:         comm,
				LeadingIdle:  10 * ms,
				Groups: []model.Group{
					{Name: "dp"},
				},
				Collectives: model.Collectives{{Op: profile.AllReduce, Duration: comm, Bytes: 1e8}},
			},
		})
	}
	return frame
}

func newSlowRankAlert(job string, rank int) alert.Alert {
	return alert.Alert{
		ID: fmt.Sprint(job, rank), Job: job, Kind: alert.SlowRank, Severity: alert.Critical, State: alert.Firing,
		Ranks: []int{rank}, Hosts: []string{fmt.Sprintf("node%d", rank/8)}, Bound: alert.DeviceBound, Cause: "MatMul",
		LostFraction: 0.2, Evidence: alert.Evidence{Peers: []int{0}}, Since: time.Unix(1e9, 123).UTC(),
	}
}

func TestDocument_EmptyListsAreNotNull(t *testing.T) {
	f := newFixture(t)
	assert.Contains(t, encodeJSON(t, f.Document()), `{"jobs":[],"problems":[],`)
	f.Update([]engine.Status{{Job: "b", Ranks: 2, Steps: 3}, {Job: "a"}})
	text := encodeJSON(t, f.Document())
	assert.NotContains(t, text, "null")
	assert.Regexp(t, `"job":"a".*"job":"b","ranks":2,"steps":3,.*"alerts":\[\]`, text)
}

func TestBreakdown_ComparesRankWithPeers(t *testing.T) {
	f := newFixture(t)
	f.recordFrame(newFrame("j", 0, 2, 1))
	assert.Equal(t, Breakdown{
		DurationMs: 100, ComputeMs: 70, CommExposedMs: 20, IdleMs: 10, SelfTimeMs: 80, PeerSelfTimeMs: 60, Excess: 0.333333,
	}, f.Document().Jobs[0].Stats.Ranks[1].Breakdown)
}

func TestBreakdown_OmitsUnknownFieldsWithNote(t *testing.T) {
	f := newFixture(t)
	frame := newFrame("j", 0, 2, 1)
	for i := range frame.Ranks {
		frame.Ranks[i].Capabilities = model.HasComm
	}
	f.recordFrame(frame)
	assert.NotContains(t, encodeJSON(t, f.Document()), "compute_ms")
	assert.Contains(t, f.Document().Jobs[0].Notes[0], "No compute or idle time")
}

func TestStats_UseOneFeed(t *testing.T) {
	f := newFixture(t)
	f.recordFrame(newFrame("j", 0, 4, 1))
	other := newFrame("j", 7, 1, 1)
	other.Feed = profile.Kineto
	f.recordFrame(other)
	s := f.Document().Jobs[0].Stats
	assert.Equal(t, profile.MsMonitor, s.Feed)
	assert.EqualValues(t, 4, s.CommOps.ByType[0].Count)
}

func TestAlert_ComparesStepsSinceFiring(t *testing.T) {
	f := newFixture(t)
	for step := range int64(50) {
		f.recordFrame(newFrame("j", step, 4, -1))
	}
	f.recordFrame(newFrame("j", 50, 4, 2))
	f.recordAlert(newSlowRankAlert("j", 2))
	f.recordFrame(newFrame("j", 51, 4, 2))
	compared := f.Document().Jobs[0].Alerts[0].Compared
	require.Len(t, compared, 2)
	assert.Equal(t, 2, compared[0].Steps)
	assert.Equal(t, []Value{80, 60}, []Value{compared[0].SelfTimeMs, compared[1].SelfTimeMs})
}

func TestCommOps_QuartileAccuracy(t *testing.T) {
	for _, steps := range []int{10, 2000} {
		f, random := newFixture(t), rand.New(rand.NewPCG(1, 2))
		var all []float64
		for step := range steps {
			frame := newFrame("j", int64(step), 4, -1)
			for _, r := range frame.Ranks {
				for range 50 {
					r.Collectives = append(
						r.Collectives,
						model.Collective{
							Op:       profile.AllReduce,
							Duration: time.Duration(1e6 * math.Exp(2*random.NormFloat64())),
						},
					)
				}
				for _, c := range r.Collectives {
					all = append(all, float64(c.Duration)/1e6)
				}
			}
			f.recordFrame(frame)
		}
		actual, expected := f.Document().Jobs[0].Stats.CommOps.ByType[0], stat.Summarize(all)
		assert.EqualValues(t, expected.Count, actual.Count)
		assert.InDeltaSlice(
			t,
			[]float64{expected.Mean, expected.Std, expected.Min, expected.Max, expected.Sum, 2.5},
			[]float64{
				float64(actual.MeanMs),
				float64(actual.StdMs),
				float64(actual.MinMs),
				float64(actual.MaxMs),
				float64(actual.SumMs),
				float64(actual.Bandwidth),
			},
			1e-5,
		)
		require.Equal(t, steps > 10, actual.Estimated)
		tolerance := map[bool]float64{false: 1e-5, true: 0.01}[actual.Estimated]
		assert.InEpsilonSlice(
			t,
			[]float64{expected.Q1, expected.Median, expected.Q3},
			[]float64{float64(actual.Q1Ms), float64(actual.MedianMs), float64(actual.Q3Ms)},
			tolerance,
		)
	}
}

func TestTimeline_BoundedAndCoversAllSteps(t *testing.T) {
	f := newFixture(t)
	var early int
	for step := range int64(100_000) {
		slow := -1
		if step >= 50_000 {
			slow = 1
		}
		f.recordFrame(newFrame("j", step, 3, slow))
		f.recordSteps("j", []profile.LogStep{{Step: step, Loss: new(1.5)}})
		if step == 12_500 {
			early = f.storedBytes()
		}
	}
	assert.Less(t, f.storedBytes(), early*5/4)
	charts := f.Document().Jobs[0].Charts
	assert.EqualValues(t, 100_000-maxColumns, charts.Recent.Columns[0].First)
	var next int64
	for i, c := range charts.Whole.Columns {
		require.Equal(t, Span{First: next, Last: next + int64(c.Steps) - 1, Steps: c.Steps}, c.Span)
		next = c.Last + 1
		assert.Equal(t, c.Last >= 50_000, charts.Whole.Rows[1].Heats[i] > 0)
	}
	assert.EqualValues(t, 100_000, next)
}

func TestHeatMap_LargeJobHasRowPerHost(t *testing.T) {
	f := newFixture(t)
	f.recordFrame(newFrame("j", 0, 1024, 613))
	rows := f.Document().Jobs[0].Charts.Recent.Rows
	require.Len(t, rows, 128)
	assert.Equal(t, "node76", rows[76].Label)
	assert.Equal(t, []Heats{{0}, {333}}, []Heats{rows[75].Heats, rows[76].Heats})
}

func TestEviction_DropsHealthyJobsFirst(t *testing.T) {
	f := newFixture(t)
	var early int
	for i := range 1000 {
		name := fmt.Sprintf("job%04d", i)
		f.clock = f.clock.Add(time.Second)
		f.recordFrame(newFrame(name, 0, 2, -1))
		if i == 0 {
			f.recordAlert(newSlowRankAlert(name, 1))
		}
		f.evict(name)
		f.commit(f.Save)
		if i == maxEvictedJobs {
			early = f.storedBytes()
		}
	}
	assert.InDelta(t, early, f.storedBytes(), 100)
	assert.Len(t, f.Overview().Job("job0000").Alerts, 1)
	assert.NotNil(t, f.Document().Job("job0999").Stats)
}

func TestRetention_CountsFromReadTime(t *testing.T) {
	f := newFixture(t)
	f.clock = f.clock.AddDate(1, 0, 0)
	f.recordAlert(newSlowRankAlert("old", 1))
	f.evict("old")
	f.recordFrame(newFrame("running", 0, 2, -1))
	f.recordProblems("old", []profile.InputError{{Path: "p", Message: "m"}})
	f.commit(f.Save)
	assert.Len(t, f.restart().Document().Jobs, 2)

	f.clock = f.clock.AddDate(0, 0, 15)
	f.commit(f.Save)
	doc := f.restart().Document()
	assert.Nil(t, doc.Job("old"))
	assert.NotNil(t, doc.Job("running"))
	assert.Empty(t, doc.Problems)
}

func TestState_RoundTripPreservesDocument(t *testing.T) {
	feed := func(f *fixture, from, to int64) {
		for step := from; step < to; step++ {
			f.recordFrame(newFrame("j\xff", step, 4, 2))
			f.recordSteps("j\xff", []profile.LogStep{{Step: step, Loss: new(math.Log(float64(step - 3))), StepTime: ms}})
			f.recordAlert(newSlowRankAlert("j\xff", 2))
		}
	}
	before := newFixture(t)
	feed(before, 0, 200)
	before.commit(before.SaveAll)
	after := before.restart()
	feed(before, 200, 300)
	feed(after, 200, 300)
	assert.JSONEq(t, encodeJSON(t, before.Document()), encodeJSON(t, after.Document()))
	assert.Equal(t, before.Document().Jobs[0].Charts.Whole, after.Document().Jobs[0].Charts.Whole)
	assert.Error(t, after.Load(detailsPrefix+"j", []byte("damaged")))
}

func TestSave_RateLimitsStatisticsButNotAlerts(t *testing.T) {
	f := newFixture(t)
	f.recordFrame(newFrame("j", 0, 1024, 5))
	assert.Greater(t, f.commit(f.Save), 100_000)
	f.clock = f.clock.Add(time.Second)
	f.recordFrame(newFrame("j", 1, 1024, 5))
	f.recordAlert(newSlowRankAlert("j", 5))
	assert.Less(t, f.commit(f.Save), 2000)
	assert.Len(t, f.restart().Document().Jobs[0].Alerts, 1)
}

func TestTraining_NonFiniteLossEncodesAsValidJSON(t *testing.T) {
	f := newFixture(t)
	for step, loss := range []float64{2, math.NaN(), math.Inf(1)} {
		f.recordSteps("j", []profile.LogStep{{Step: int64(step), Loss: &loss, GradNorm: &loss}})
	}
	assert.Contains(
		t,
		encodeJSON(t, f.Document()),
		`"last_loss":2,"min_loss":2,"losses_not_finite":2,"first_step_not_finite":1,`,
	)
}

func TestProblems_BoundedDistinctAndOrdered(t *testing.T) {
	f := newFixture(t)
	for line := range 1000 {
		f.recordProblems(
			"j",
			[]profile.InputError{{Path: "b", Message: fmt.Sprint("line ", line)}, {Path: "a", Message: "the same"}},
		)
	}
	problems := f.Document().Problems
	require.Len(t, problems, maxPathProblems+2)
	assert.Equal(
		t,
		[]Problem{{Path: "a", Message: "the same", Job: "j"}, {Path: "b", Message: "line 0", Job: "j"}},
		problems[:2],
	)
	assert.Equal(t, "line 999", problems[maxPathProblems].Message)
	assert.Contains(t, problems[maxPathProblems+1].Message, "968 more")

	for file := range 3 * maxProblemPaths {
		f.recordProblems("j", []profile.InputError{{Path: fmt.Sprint(file), Message: "m"}})
	}
	assert.LessOrEqual(t, len(f.Document().Problems), maxProblemPaths+1)
}

func TestDocument_HasFleetAlertsAndSilences(t *testing.T) {
	f := newFixture(t)
	f.SetScope(Scope{Silenced: func(a alert.Alert) bool { return a.Job == "j" }})
	f.recordAlert(alert.Alert{ID: "x", Kind: alert.Blind, Severity: alert.Warning, State: alert.Firing})
	f.recordAlert(newSlowRankAlert("j", 1))
	doc := f.Document()
	require.Len(t, doc.Jobs, 1)
	assert.True(t, doc.Jobs[0].Alerts[0].Silenced)
	assert.False(t, doc.FleetAlerts[0].Silenced)
}

func TestWriteText_VerdictFirstAndNamesEscaped(t *testing.T) {
	const name = "j\x1b[2J\n"
	f := newFixture(t)
	f.recordFrame(newFrame("a healthy one", 0, 2, -1))
	f.recordFrame(newFrame(name, 0, 1024, 613))
	f.recordAlert(newSlowRankAlert(name, 613))
	f.recordProblems(name, []profile.InputError{{Path: name, Message: name}})
	var text strings.Builder
	require.NoError(t, f.Document().WriteText(&text))
	lines := strings.Split(text.String(), "\n")
	assert.Equal(t, `j\x1b[2J\n: Rank 613 on node76 is slow (device-bound, MatMul), costing 20% of step time.`, lines[0])
	assert.Regexp(t, `vs peers\n +613  node76 .* \+33\.3%  <- slow_rank\n`, text.String())
	assert.Less(t, len(lines), 60)
	assert.NotContains(t, text.String(), "\x1b")
}

func TestWriteStatus_FromDecodedJSON(t *testing.T) {
	f := newFixture(t)
	f.SetScope(Scope{Live: true, Watching: []string{"/runs"}})
	f.Update(
		[]engine.Status{
			{Job: "j", Ranks: 8, Steps: 50, LastSeen: f.clock, Alerts: []alert.Alert{newSlowRankAlert("j", 1)}},
		},
	)
	var doc Document
	require.NoError(t, json.Unmarshal([]byte(encodeJSON(t, f.Overview())), &doc))
	var text strings.Builder
	require.NoError(t, doc.WriteStatus(&text, f.clock.Add(3*time.Second)))
	assert.Regexp(t, `(?s)^Watching /runs\n.* j +8 +50  3s ago +Rank 1 on node0 is slow.*CRITICAL slow_rank`, text.String())
}

// BenchmarkHistory measures 10,240 ranks with 200 collectives each, on four groups.
func BenchmarkHistory(b *testing.B) {
	h, random := NewHistory(DefaultSettings(), time.Now), rand.New(rand.NewPCG(1, 2))
	frame := newFrame("j", 0, 10240, 5)
	for i, r := range frame.Ranks {
		r.Groups = []model.Group{
			{Name: fmt.Sprint("tp", i/8)},
			{Name: fmt.Sprint("dp", i%128)},
			{Name: fmt.Sprint("pp", i%640)},
			{Name: "world"},
		}
		for c := range 199 {
			r.Collectives = append(
				r.Collectives,
				model.Collective{
					Op:       profile.Op(1 + c%4),
					Group:    uint16(c % 4),
					Duration: time.Duration(1e6 * math.Exp(random.NormFloat64()/3)),
				},
			)
		}
	}
	h.Apply(engine.FrameClosed{Frame: frame})
	for name, work := range map[string]func(){
		"frame":    func() { h.Apply(engine.FrameClosed{Frame: frame}) },
		"document": func() { h.Document() },
		"save": func() {
			h.jobs["j"].detailsSaveState.forceSave()
			_, err := h.Save()
			require.NoError(b, err)
		},
	} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				work()
			}
		})
	}
}

func TestStats_ExcludeWarmUpStep(t *testing.T) {
	f := newFixture(t)
	first := newFrame("j", 0, 4, -1)
	first.WarmUp, first.Ranks[1].LeadingIdle = true, time.Second
	first.AssignPeers()
	f.recordFrame(first)
	f.recordFrame(newFrame("j", 1, 4, -1))
	job := f.Document().Jobs[0]
	assert.Zero(t, job.Stats.Ranks[1].Excess)
	assert.Equal(t, Heats{unknownHeat, 0}, job.Charts.Recent.Rows[1].Heats)
	assert.Contains(t, job.Notes[0], "warm-up")
}

func TestRootCause_PendingFailsAfterRestart(t *testing.T) {
	f, a := newFixture(t), newSlowRankAlert("j", 1)
	f.recordAlert(a)
	f.SetFindings("j", a.ID, []advisor.Finding{{Kind: "kernels"}})
	f.SetRootCause("j", a.ID, RootCauseAnalysis{Status: AnalysisPending})
	a.State = alert.Resolved
	f.recordAlert(a)
	assert.Contains(t, encodeJSON(t, f.Document()), `"second_look":{"status":"pending"}`)
	f.commit(f.Save)
	actual := f.restart().Document().Jobs[0].Alerts[0]
	assert.Len(t, actual.Findings, 1)
	assert.Equal(t, AnalysisFailed, actual.RootCause.Status)
}

func TestWriteText_AdviceAndBaseline(t *testing.T) {
	doc := Document{Jobs: []Job{
		{
			Advice: &advisor.Advice{
				Findings: []advisor.Finding{
					{
						Dimension: advisor.Schedule,
						AtStakeMs: 20,
						Share:     0.1,
						Summary:   "The loader is slow.",
						Action:    "Add workers.",
					},
				},
				Skipped: []advisor.Skipped{{Analysis: "the core clock", Collect: "Record it."}},
			},
			Baseline: &advisor.Comparison{
				BaselineJob: "good",
				Kernels:     []advisor.Change{{Name: "MatMul", ActualMs: 30, ExpectedMs: 10, ChangeMs: 20}},
			},
		},
	}}
	var text strings.Builder
	require.NoError(t, doc.WriteText(&text))
	assert.Regexp(
		t,
		`(?s)baseline good.*kernel +30.0 +10.0 +\+20.000  MatMul.*20.0 ms a step \(10%\): The loader is slow.*Add workers.*the core clock. Record it.`,
		text.String(),
	)
}

func TestJobsByUrgency_ResolvedFaultFirstInBatch(t *testing.T) {
	f, a := newFixture(t), newSlowRankAlert("z", 1)
	a.State, a.FirstStep, a.LastStep = alert.Resolved, 20, 49
	f.recordAlert(a)
	f.Update([]engine.Status{{Job: "a", Steps: 5}, {Job: "z", Steps: 50, Ended: true}})
	assert.Equal(
		t,
		"Rank 1 on node0 was slow in steps 20 to 49 (device-bound, MatMul), costing 20% of step time.",
		f.Document().JobsByUrgency()[0].Verdict,
	)
}
