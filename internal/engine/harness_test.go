package engine_test

import (
	"maps"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"monitord/detect"
	"monitord/internal/aggregate"
	"monitord/internal/alert"
	"monitord/internal/engine"
	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/sim"
)

// harness is an Engine, a fake clock, and a record of the events.
type harness struct {
	t        testing.TB
	settings detect.Settings
	engine   *engine.Engine
	now      time.Time
	lagging  bool

	changes  []alert.Alert
	frames   []*join.Frame
	logged   []profile.LogStep
	problems []profile.InputError
	evicted  []string
	saved    map[string][]byte
}

func newHarness(t testing.TB) *harness {
	h := &harness{t: t, settings: detect.DefaultSettings(), now: time.Unix(1_800_000_000, 0), saved: make(map[string][]byte)}
	h.engine = engine.New(h.settings)
	return h
}

func (h *harness) recordEvents(events ...engine.Event) {
	for _, event := range events {
		switch e := event.(type) {
		case engine.FrameClosed:
			h.frames = append(h.frames, e.Frame)
		case engine.StepsLogged:
			h.logged = append(h.logged, e.Steps...)
		case engine.AlertChanged:
			h.changes = append(h.changes, e.Alert)
		case engine.ProblemsFound:
			h.problems = append(h.problems, e.Problems...)
		case engine.JobEvicted:
			h.evicted = append(h.evicted, e.Job)
		}
	}
}

// recordedStep holds the messages of one step.
type recordedStep struct {
	messages []*model.Message
	duration time.Duration
}

// recordJob simulates a job and aggregates its records into messages.
func recordJob(name string, job sim.Job) []recordedStep {
	if job.Feed == "" {
		job.Feed = profile.MsMonitor
	}
	var steps []recordedStep
	var messages []*model.Message
	var flushes []func()
	run := job.Run(func(s *profile.Stream) {
		source := model.Source{Job: name, Feed: job.Feed, Unit: strconv.Itoa(s.Origin.PID), Origin: s.Origin}
		aggregator := aggregate.New(s, func(summary *model.StepSummary, _ []profile.Record) {
			messages = append(messages, &model.Message{Source: source, Summary: summary})
		})
		messages = append(messages, &model.Message{Source: source})
		flushes = append(flushes, func() {
			if s.Finished {
				aggregator.Finish()
			}
			messages = append(messages, &model.Message{Source: source, Progress: new(aggregator.Progress())})
		})
	})
	for last := run.Now(); run.Next(); last, messages = run.Now(), nil {
		for _, flush := range flushes {
			flush()
		}
		steps = append(steps, recordedStep{messages, min(run.Now().Sub(last), time.Minute)})
	}
	return steps
}

// playSteps delivers steps at their recorded intervals.
func (h *harness) playSteps(steps []recordedStep) {
	for _, s := range steps {
		h.advanceClock(s.duration)
		h.accept(s.messages...)
	}
}

func (h *harness) accept(messages ...*model.Message) {
	for _, m := range messages {
		h.recordEvents(h.engine.Process(m, h.now)...)
	}
}

func (h *harness) advanceClock(d time.Duration) {
	for end := h.now.Add(d); ; h.now = h.now.Add(min(time.Second, end.Sub(h.now))) {
		h.recordEvents(h.engine.Tick(h.now, func(string) bool { return h.lagging })...)
		if !h.now.Before(end) {
			return
		}
	}
}

func (h *harness) finish() {
	for _, event := range h.engine.Finish() {
		h.recordEvents(event)
	}
}

// save stores the changed state, and returns its size in bytes.
func (h *harness) save() (bytes int) {
	saved, err := h.engine.Save()
	require.NoError(h.t, err)
	for key, state := range saved {
		if h.saved[key] = state; state == nil {
			delete(h.saved, key)
		}
		bytes += len(state)
	}
	return bytes
}

// restart replaces the Engine with one that is loaded from the saved state.
func (h *harness) restart() {
	h.save()
	h.engine = engine.New(h.settings)
	for _, key := range slices.Sorted(maps.Keys(h.saved)) {
		require.NoError(h.t, h.engine.Load(key, h.saved[key]))
	}
}

// alerts returns the current values of the alerts above info.
func (h *harness) alerts() []alert.Alert {
	var all []alert.Alert
	for _, job := range h.engine.Jobs() {
		all = append(all, job.Alerts...)
	}
	return slices.DeleteFunc(all, func(a alert.Alert) bool { return a.Severity == alert.Info })
}

// requireSingleAlert returns the one alert above info.
func (h *harness) requireSingleAlert(kind alert.Kind) alert.Alert {
	h.t.Helper()
	alerts := h.alerts()
	require.Len(h.t, alerts, 1)
	require.Equal(h.t, kind, alerts[0].Kind)
	return alerts[0]
}

// changesOfKind returns the changes of one kind of alert, of any severity.
func (h *harness) changesOfKind(kind alert.Kind) []alert.Alert {
	return slices.DeleteFunc(slices.Clone(h.changes), func(a alert.Alert) bool { return a.Kind != kind })
}

// filterMessages returns steps with only the messages for which keep returns true.
func filterMessages(steps []recordedStep, keep func(index int, m *model.Message) bool) []recordedStep {
	steps = slices.Clone(steps)
	for index := range steps {
		steps[index].messages = slices.DeleteFunc(slices.Clone(steps[index].messages), func(m *model.Message) bool { return !keep(index, m) })
	}
	return steps
}

func job(faults ...sim.Fault) sim.Job {
	return sim.Job{Seed: 7, TP: 2, DP: 4, Steps: 40, Faults: faults}
}

func throttleFault(rank, from int) sim.Fault {
	return sim.Fault{Kind: sim.Throttle, Ranks: []int{rank}, From: from, Factor: 1.4}
}
