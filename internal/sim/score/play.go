package score

import (
	"fmt"
	"slices"
	"time"

	"monitord/detect"
	"monitord/internal/aggregate"
	"monitord/internal/alert"
	"monitord/internal/engine"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/profile/inspector"
	"monitord/internal/sim"
)

const (
	// tickInterval is the period of the simulated wall clock's ticks.
	tickInterval = 2 * time.Second
	// trailingTime is how long the clock runs on after a job stops.
	trailingTime = 12 * time.Minute
)

// Incident is one alert's history.
type Incident struct {
	// Alert has its latest values.
	alert.Alert
	// NamedRanks holds every rank that the alert named while it was above info.
	NamedRanks []int
	// Paged is set if it was ever above info.
	Paged bool
	// RaisedStep is the job's step when the alert first paged, or else first appeared,
	// and FirstDetectedStep is its DetectedStep then.
	RaisedStep, FirstDetectedStep int
	// ResolvedWhileRunning is set if it resolved before the job ended.
	ResolvedWhileRunning bool
}

// player feeds one job to an engine, as the daemon does while the job runs.
type player struct {
	feed      profile.Feed
	engine    *engine.Engine
	readers   []*reader
	pending   []*model.Message
	now       time.Time
	step      func() int
	running   bool
	incidents []Incident
}

// reader follows one process's stream.
type reader struct {
	unit       string
	stream     *profile.Stream
	aggregator *aggregate.Aggregator
	decoder    profile.LineDecoder
	// reported is the record count of the last progress message.
	reported  int64
	announced bool
}

// stepper is a sim.Run or a sim.Writer.
type stepper interface {
	Next() bool
	Step() int
	Now() time.Time
}

// play returns the alerts that the default settings give for a job.
func play(job sim.Job) ([]Incident, error) {
	p := &player{feed: job.Feed, running: true}
	p.engine = engine.New(detect.DefaultSettings())
	if job.Feed != profile.Inspector {
		p.runJob(job.Run(func(s *profile.Stream) { p.addReader(fmt.Sprint(s.Origin.PID), s) }))
		return p.incidents, nil
	}
	// Inspector's lines go through the decoder, which derives the ranks.
	byPath := map[string]*reader{}
	w := job.NewWriter("job")
	w.Append = func(path string, data []byte) error {
		r := byPath[path]
		if r == nil {
			r = p.addReader(path, profile.NewStream())
			r.decoder, byPath[path] = inspector.Format.NewLineDecoder(r.stream), r
		}
		defer r.stream.Flush()
		return r.decoder.Decode(path, 1, data)
	}
	p.runJob(w)
	return p.incidents, w.Err()
}

func (p *player) addReader(unit string, s *profile.Stream) *reader {
	r := &reader{unit: unit, stream: s}
	r.aggregator = aggregate.New(s, func(summary *model.StepSummary, _ []profile.Record) { p.send(r, model.Message{Summary: summary}) })
	p.readers = append(p.readers, r)
	return r
}

func (p *player) source(r *reader) model.Source {
	return model.Source{Job: "job", Feed: p.feed, Unit: r.unit, Origin: r.stream.Origin}
}

func (p *player) send(r *reader, m model.Message) {
	m.Source = p.source(r)
	p.pending = append(p.pending, &m)
}

func (p *player) runJob(job stepper) {
	p.step = job.Step
	for job.Next() {
		p.waitUntil(job.Now())
		for _, r := range p.readers {
			if r.stream.Finished {
				p.running = false
				r.aggregator.Finish()
			}
			if added := r.aggregator.RecordCount(); added > r.reported {
				progress := r.aggregator.Progress()
				r.reported = added
				p.send(r, model.Message{Progress: &progress})
			}
		}
		p.deliver()
	}
	p.running = false
	p.waitUntil(p.now.Add(trailingTime))
	for _, event := range p.engine.Finish() {
		p.apply(event)
	}
	p.pollAlerts()
}

// deliver passes a step's messages to the engine, at the time of the step's end.
func (p *player) deliver() {
	for _, r := range p.readers {
		if r.reported > 0 && !r.announced {
			r.announced = true
			p.apply(p.engine.Process(&model.Message{Source: p.source(r)}, p.now)...)
		}
	}
	for _, m := range p.pending {
		p.apply(p.engine.Process(m, p.now)...)
	}
	p.pending = p.pending[:0]
	p.apply(p.engine.Tick(p.now, isBehind)...)
	p.pollAlerts()
}

func isBehind(string) bool { return false }

func (p *player) waitUntil(t time.Time) {
	for !p.now.IsZero() && t.Sub(p.now) > tickInterval {
		p.now = p.now.Add(tickInterval)
		p.apply(p.engine.Tick(p.now, isBehind)...)
	}
	p.now = t
}

// pollAlerts reads the values that change without an event.
func (p *player) pollAlerts() {
	for _, job := range p.engine.Jobs() {
		for _, a := range job.Alerts {
			p.recordAlert(a)
		}
	}
}

func (p *player) apply(events ...engine.Event) {
	for _, event := range events {
		if change, ok := event.(engine.AlertChanged); ok {
			p.recordAlert(change.Alert)
		}
	}
}

func (p *player) recordAlert(a alert.Alert) {
	index := slices.IndexFunc(p.incidents, func(i Incident) bool { return i.ID == a.ID })
	if index < 0 {
		index = len(p.incidents)
		p.incidents = append(p.incidents, Incident{RaisedStep: p.step(), FirstDetectedStep: int(a.DetectedStep)})
	}
	incident := &p.incidents[index]
	incident.Alert = a
	incident.ResolvedWhileRunning = incident.ResolvedWhileRunning || a.State == alert.Resolved && p.running
	if a.Severity == alert.Info {
		return
	}
	if !incident.Paged {
		incident.Paged, incident.RaisedStep, incident.FirstDetectedStep = true, p.step(), int(a.DetectedStep)
	}
	incident.NamedRanks = union(incident.NamedRanks, a.Ranks)
}
