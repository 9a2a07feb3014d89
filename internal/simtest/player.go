// Package simtest plays a simulated job into an engine.Engine without files, for
// tests of the consumers of its events.
package simtest

import (
	"strconv"

	"monitord/internal/aggregate"
	"monitord/internal/engine"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/sim"
)

// Player feeds one job to an engine, one step at a time.
type Player struct {
	engine  *engine.Engine
	apply   func(...engine.Event)
	run     *sim.Run
	streams []stream
	// pending holds messages until their step has run, when all ranks are announced.
	pending []model.Message
}

type stream struct {
	*profile.Stream
	aggregator *aggregate.Aggregator
	source     model.Source
}

// Start starts job under name, and passes its events to apply. Its Feed must be set.
func Start(target *engine.Engine, apply func(...engine.Event), name string, job sim.Job) *Player {
	p := &Player{engine: target, apply: apply}
	p.run = job.Run(func(s *profile.Stream) {
		source := model.Source{Job: name, Feed: job.Feed, Unit: strconv.Itoa(s.Origin.PID), Origin: s.Origin}
		aggregator := aggregate.New(s, func(summary *model.StepSummary, _ []profile.Record) {
			p.pending = append(p.pending, model.Message{Source: source, Summary: summary})
		})
		p.streams = append(p.streams, stream{s, aggregator, source})
		p.pending = append(p.pending, model.Message{Source: source})
	})
	return p
}

// Next runs one step, and reports whether there was one.
func (p *Player) Next() bool {
	if !p.run.Next() {
		return false
	}
	for _, s := range p.streams {
		if s.Finished {
			s.aggregator.Finish()
		}
	}
	for i := range p.pending {
		p.apply(p.engine.Process(&p.pending[i], p.run.Now())...)
	}
	p.pending = nil
	p.apply(p.engine.Tick(p.run.Now(), func(string) bool { return false })...)
	return true
}

// Finish runs the remaining steps.
func (p *Player) Finish() {
	for more := true; more; {
		more = p.Next()
	}
}
