package goodput_test

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/codec"
	"monitord/internal/goodput"
)

const second = time.Second

var (
	epoch     = time.Date(2026, 3, 1, 12, 0, 0, 123_000_000, time.UTC)
	logSource = goodput.Source{Name: "log"}
)

// recorder simulates a job. It records the true time per category, and the calls that a source would cause.
type recorder struct {
	source goodput.Source
	// logInterval is the number of steps per reported step, and resolution that of the timestamps.
	logInterval int64
	resolution  time.Duration

	now                        time.Time
	attempt                    int
	step, firstStep, highest   int64
	checkpointStep             int64
	expected                   map[goodput.Category]time.Duration
	stepCalls, eventCalls, all []func(*goodput.Tracker)
}

func newRecorder() *recorder {
	return &recorder{source: logSource, logInterval: 1, now: epoch, expected: map[goodput.Category]time.Duration{}}
}

func (r *recorder) timestamp() int64 { return r.now.Truncate(r.resolution).UnixNano() }

func (r *recorder) spend(category goodput.Category, duration time.Duration) {
	r.now = r.now.Add(duration)
	r.expected[category] += duration
}

func (r *recorder) emit(kind goodput.EventKind) {
	event := goodput.Event{Kind: kind, Time: r.timestamp()}
	call := func(tracker *goodput.Tracker) { tracker.AddEvent(r.source, event) }
	r.eventCalls, r.all = append(r.eventCalls, call), append(r.all, call)
}

// start launches an attempt that resumes from the latest checkpoint.
func (r *recorder) start(startup time.Duration) {
	r.emit(goodput.ProcessStarted)
	r.spend(goodput.Startup, startup)
	r.step, r.firstStep = r.checkpointStep, r.checkpointStep
}

// train runs count steps of stepTime. Each loses a further delay to category.
func (r *recorder) train(count int, stepTime time.Duration, category goodput.Category, delay time.Duration) {
	for range count {
		r.step++
		if r.step <= r.highest {
			r.spend(goodput.Redone, stepTime+delay)
		} else {
			r.spend(goodput.Productive, stepTime)
			r.spend(category, delay)
		}
		r.highest = max(r.highest, r.step)
		if r.step%r.logInterval != 0 {
			continue
		}
		step := goodput.Step{Attempt: r.attempt, Number: r.step, End: r.timestamp()}
		if r.source.Numbering != goodput.Global {
			step.Number -= r.firstStep
		}
		call := func(tracker *goodput.Tracker) { tracker.AddStep(r.source, step) }
		r.stepCalls, r.all = append(r.stepCalls, call), append(r.all, call)
	}
}

func (r *recorder) trainHealthy(count int, stepTime time.Duration) {
	r.train(count, stepTime, goodput.Productive, 0)
}

// trainSlow runs slow steps, and reports them as a detector would.
func (r *recorder) trainSlow(count int, stepTime time.Duration, category goodput.Category, delay time.Duration) {
	incident := goodput.Incident{
		Category: category, Since: r.timestamp(), FirstStep: r.step + 1, LastStep: r.step + int64(count),
		LostFraction: float64(delay) / float64(stepTime+delay),
	}
	r.train(count, stepTime, category, delay)
	call := func(tracker *goodput.Tracker) { tracker.SetIncident(fmt.Sprint(incident.Since), incident) }
	r.eventCalls, r.all = append(r.eventCalls, call), append(r.all, call)
}

func (r *recorder) saveCheckpoint(duration time.Duration) {
	r.emit(goodput.CheckpointStarted)
	r.spend(goodput.Checkpoint, duration)
	r.emit(goodput.CheckpointFinished)
	r.checkpointStep = r.step
}

func (r *recorder) crash(downtime time.Duration) {
	r.emit(goodput.ProcessFailed)
	r.spend(goodput.Downtime, downtime)
	r.attempt++
}

func replay(calls ...[]func(*goodput.Tracker)) *goodput.Tracker {
	tracker := &goodput.Tracker{}
	for _, list := range calls {
		for _, call := range list {
			call(tracker)
		}
	}
	return tracker
}

// requireMatches compares each category with the true time, within a share of the wall time.
func (r *recorder) requireMatches(t *testing.T, report *goodput.Report, tolerance float64) {
	t.Helper()
	require.NotNil(t, report)
	wall := r.now.Sub(epoch).Seconds()
	delta := tolerance*wall + 1e-5
	sum := report.ProductiveSeconds
	for _, category := range goodput.LostCategories {
		require.InDelta(
			t,
			r.expected[category].Seconds(),
			report.LostSeconds[category.String()],
			delta,
			"%s in %+v",
			category,
			report.LostSeconds,
		)
		sum += report.LostSeconds[category.String()]
	}
	require.InDelta(t, r.expected[goodput.Productive].Seconds(), report.ProductiveSeconds, delta)
	require.InDelta(t, wall, report.WallSeconds, delta)
	require.InDelta(t, report.WallSeconds, sum, 1e-4, "the categories must add up to the wall time")
}

func recordRestartedJob(r *recorder) {
	r.start(30 * second)
	r.trainHealthy(20, second)
	r.saveCheckpoint(8 * second)
	r.trainHealthy(10, second)
	r.crash(15 * second)
	r.start(25 * second)
	r.trainHealthy(20, second)
}

func TestReport_RestartCheckpointAndSlowRank(t *testing.T) {
	r := newRecorder()
	recordRestartedJob(r)
	r.trainSlow(20, second, goodput.SlowRank, second/2)
	r.saveCheckpoint(8 * second)
	r.emit(goodput.ProcessEnded)

	report := replay(r.all).Report(8)
	r.requireMatches(t, report, 0)
	assert.InDelta(t, 60.0/166, report.Fraction, 1e-6)
	assert.InDelta(t, 8*106.0/3600, *report.LostDeviceHours, 1e-6)
	assert.Equal(t, []goodput.Attempt{
		{StartSeconds: 0, EndSeconds: 68, FirstStep: 1, LastStep: 30},
		{StartSeconds: 83, EndSeconds: 166, FirstStep: 21, LastStep: 60},
	}, report.Timeline.Attempts)
	assert.Nil(t, replay(r.all).Report(0).LostDeviceHours)
}

func TestReport_NilWithoutTimedSteps(t *testing.T) {
	var tracker goodput.Tracker
	tracker.AddEvent(logSource, goodput.Event{Kind: goodput.ProcessStarted, Time: epoch.UnixNano()})
	tracker.AddStep(logSource, goodput.Step{Number: 1})
	tracker.AddStep(logSource, goodput.Step{Number: 2})
	tracker.AddEvent(logSource, goodput.Event{Kind: goodput.ProcessEnded, Time: epoch.Add(time.Minute).UnixNano()})
	assert.Nil(t, tracker.Report(8))
}

func TestReport_PerAttemptNumbering(t *testing.T) {
	r := newRecorder()
	r.source.Numbering = goodput.PerAttemptWithCheckpoints
	recordRestartedJob(r)
	r.requireMatches(t, replay(r.all).Report(0), 0)

	r = newRecorder()
	r.source.Numbering = goodput.PerAttempt
	recordRestartedJob(r)
	lost := replay(r.stepCalls).Report(0).LostSeconds
	assert.Zero(t, lost["redone"], "without checkpoints, the step that the job resumed from is unknown")
	assert.InDelta(t, 8+20, lost["unknown"], 1e-6)
}

func TestReport_UnexplainedPauseIsUnknown(t *testing.T) {
	r := newRecorder()
	r.start(second)
	r.trainHealthy(10, second)
	r.spend(goodput.Unknown, time.Minute)
	r.trainSlow(20, second, goodput.SlowRank, second)
	r.trainHealthy(10, second)
	r.requireMatches(t, replay(r.all).Report(0), 0.01)
}

func TestReport_CheckpointWithOneEvent(t *testing.T) {
	for _, kind := range []goodput.EventKind{goodput.CheckpointStarted, goodput.CheckpointFinished} {
		r := newRecorder()
		r.start(second)
		for range 3 {
			r.trainHealthy(10, second)
			r.spend(goodput.Checkpoint, second/2)
			r.emit(kind)
			r.spend(goodput.Checkpoint, second/2)
		}
		r.trainHealthy(10, second)
		r.requireMatches(t, replay(r.all).Report(0), 0)
	}
}

func TestReport_AsynchronousCheckpointCostsOnlyItsDelay(t *testing.T) {
	r := newRecorder()
	r.start(second)
	r.trainHealthy(10, second)
	r.emit(goodput.CheckpointStarted)
	r.spend(goodput.Checkpoint, second)
	r.trainHealthy(30, second)
	r.emit(goodput.CheckpointFinished)
	r.trainHealthy(10, second)
	r.requireMatches(t, replay(r.all).Report(0), 0)
}

func TestReport_Hang(t *testing.T) {
	r := newRecorder()
	r.start(second)
	r.trainHealthy(10, second)
	tracker := replay(r.all)
	tracker.MarkHang(2 * time.Minute)
	assert.InDelta(t, 120, tracker.Report(0).LostSeconds["hang"], 1e-6, "a hang that still lasts")

	r.all = append(r.all, func(tracker *goodput.Tracker) { tracker.MarkHang(2 * time.Minute) })
	r.spend(goodput.Hang, 3*time.Minute)
	r.trainHealthy(10, second)
	r.requireMatches(t, replay(r.all).Report(0), 0)

	r.spend(goodput.Hang, 2*time.Hour)
	r.emit(goodput.TimedOut)
	r.crash(time.Minute)
	r.start(second)
	r.trainHealthy(30, second)
	r.requireMatches(t, replay(r.all).Report(0), 0)
}

func TestReport_AttemptsWithoutSteps(t *testing.T) {
	r := newRecorder()
	for range 3 {
		r.start(10 * second)
		r.crash(5 * second)
	}
	r.start(10 * second)
	r.trainHealthy(10, second)
	r.crash(5 * second)
	r.start(10 * second)
	r.emit(goodput.ProcessFailed)
	r.requireMatches(t, replay(r.all).Report(0), 0)
}

func TestReport_IgnoresEventsInAnotherTimeZone(t *testing.T) {
	r := newRecorder()
	r.trainHealthy(10, second)
	tracker := replay(r.all)
	tracker.AddEvent(logSource, goodput.Event{Kind: goodput.ProcessStarted, Time: epoch.Add(-8 * time.Hour).UnixNano()})
	tracker.AddEvent(logSource, goodput.Event{Kind: goodput.ProcessEnded, Time: epoch.Add(8 * time.Hour).UnixNano()})
	r.requireMatches(t, tracker.Report(0), 0)
}

func TestReport_ClockSetBack(t *testing.T) {
	r := newRecorder()
	r.trainHealthy(10, second)
	r.now = r.now.Add(-time.Hour)
	r.trainHealthy(10, second)
	r.now = r.now.Add(time.Hour)
	r.requireMatches(t, replay(r.all).Report(0), 0)
}

func TestReport_UsesOneSource(t *testing.T) {
	tracker := &goodput.Tracker{}
	add := func(source goodput.Source, offset time.Duration, stepCount int64) {
		for step := range stepCount {
			end := epoch.Add(offset + time.Duration(step)*second)
			tracker.AddStep(source, goodput.Step{Number: step + 1, End: end.UnixNano()})
		}
	}
	add(goodput.Source{Name: "short", Priority: 2}, 0, 10)
	add(goodput.Source{Name: "long"}, 8*time.Hour, 100)
	assert.Equal(t, "long", tracker.Report(0).Source)
	add(goodput.Source{Name: "detailed", Priority: 1}, -time.Hour, 95)
	assert.Equal(t, "detailed", tracker.Report(0).Source)
	assert.InDelta(t, 95, tracker.Report(0).WallSeconds, 1e-6)
}

// recordRandomJob simulates attemptCount attempts with checkpoints, slowdowns and step time jitter.
func recordRandomJob(random *rand.Rand, attemptCount int) *recorder {
	r := newRecorder()
	r.logInterval = []int64{1, 1, 5}[random.IntN(3)]
	r.resolution = []time.Duration{0, second}[random.IntN(2)]
	stepTime := time.Duration(300+random.IntN(3000)) * time.Millisecond
	randomSteps := func(limit int) time.Duration { return stepTime * time.Duration(10+random.IntN(limit)) }
	for attempt := range attemptCount {
		if attempt > 0 {
			r.crash(randomSteps(100))
		}
		r.start(randomSteps(100))
		for range 4 + random.IntN(8) {
			for range 50 {
				r.trainHealthy(1, time.Duration(float64(stepTime)*(1+0.03*random.NormFloat64())))
			}
			switch random.IntN(4) {
			case 0:
				r.saveCheckpoint(randomSteps(20))
				r.trainHealthy(10, stepTime)
			case 1:
				category := []goodput.Category{goodput.SlowRank, goodput.Stall}[random.IntN(2)]
				r.trainSlow(50, stepTime, category, time.Duration(random.Float64()*float64(stepTime)))
			}
		}
	}
	return r
}

func TestReport_RandomJobsInAnyEventOrder(t *testing.T) {
	for seed := range uint64(100) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			r := recordRandomJob(rand.New(rand.NewPCG(seed, 0)), 1+int(seed%5))
			r.requireMatches(t, replay(r.all).Report(0), 0.02)
			r.requireMatches(t, replay(r.eventCalls, r.stepCalls).Report(0), 0.02)
			r.requireMatches(t, replay(r.stepCalls, r.eventCalls, r.eventCalls).Report(0), 0.02)
		})
	}
}

func TestTracker_StateIsBoundedAndSurvivesRestart(t *testing.T) {
	r := recordRandomJob(rand.New(rand.NewPCG(1, 0)), 120)
	restarted := &goodput.Tracker{}
	for i, call := range r.all {
		call(restarted)
		if i%997 == 0 {
			state, err := codec.Marshal(restarted)
			require.NoError(t, err)
			require.Less(t, len(state), 100<<10)
			restarted = &goodput.Tracker{}
			require.NoError(t, codec.Unmarshal(state, restarted))
		}
	}
	assert.Equal(t, replay(r.all).Report(8), restarted.Report(8))
	r.requireMatches(t, restarted.Report(8), 0.02)
}

func BenchmarkAddStep(b *testing.B) {
	var tracker goodput.Tracker
	step := goodput.Step{End: epoch.UnixNano()}
	for b.Loop() {
		step.Number++
		step.End += int64(second)
		tracker.AddStep(logSource, step)
	}
}

func BenchmarkReport(b *testing.B) {
	tracker := replay(recordRandomJob(rand.New(rand.NewPCG(1, 0)), 120).all)
	for b.Loop() {
		tracker.Report(8)
	}
}
