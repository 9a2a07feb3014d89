// Package score runs simulated jobs through the detectors, and grades the alerts
// against their labels.
package score

import (
	"fmt"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"monitord/internal/profile"
	"monitord/internal/sim"
)

// View is the recording of a job that the detectors get.
type View string

// The views.
const (
	Profiler  View = "profiler"
	Inspector View = "inspector"
	// LossyInspector lacks a tenth of the lines.
	LossyInspector View = "inspector-lossy"
)

// Views lists every view.
var Views = []View{Profiler, Inspector, LossyInspector}

// profilerOnly lists the scenarios that need more than finished collectives, or
// that vary a profiler's settings.
var profilerOnly = []string{
	"hang", "silent-rank", "no-markers", "no-launches", "only-collectives",
	"dropped-records", "sampled-windows", "one-step-windows", "disordered",
}

// Case identifies one job, and is all that is needed to play it again.
type Case struct {
	Scenario string
	Seed     uint64
	View     View
}

// Cases returns count cases from seed on, for each scenario and each view that can show
// it. If maxRanks is positive, it skips the seeds whose job is larger.
func Cases(scenarios []string, views []View, seed uint64, count, maxRanks int) ([]Case, error) {
	var cases []Case
	for _, scenario := range scenarios {
		seeds, err := selectSeeds(scenario, seed, count, maxRanks)
		if err != nil {
			return nil, err
		}
		for _, view := range views {
			if view != Profiler && slices.Contains(profilerOnly, scenario) ||
				view == Profiler && scenario == "impossible-durations" {
				continue
			}
			for _, seed := range seeds {
				cases = append(cases, Case{scenario, seed, view})
			}
		}
	}
	return cases, nil
}

// selectSeeds returns fewer than count seeds if the scenario rarely fits in maxRanks ranks.
func selectSeeds(scenario string, first uint64, count, maxRanks int) ([]uint64, error) {
	const maxTriesPerSeed = 20
	var seeds []uint64
	for seed := first; len(seeds) < count && seed < first+uint64(maxTriesPerSeed*count); seed++ {
		if maxRanks > 0 {
			job, err := sim.Generate(scenario, seed)
			if err != nil {
				return nil, err
			}
			if job.Ranks() > maxRanks {
				continue
			}
		}
		seeds = append(seeds, seed)
	}
	return seeds, nil
}

// Job generates the case's job.
func (c Case) Job() (sim.Job, error) {
	job, err := sim.Generate(c.Scenario, c.Seed)
	if c.View != Profiler {
		job.Feed, job.Recording.Verbose = profile.Inspector, c.Seed%2 == 0
		job.Recording.NoTransfers = c.Seed%5 == 2
		if c.Seed%4 == 1 {
			job.Recording.DumpInterval = min(100*time.Millisecond, job.StepTime/4)
		}
	}
	if c.View == LossyInspector {
		job.Recording.Dropped = 0.1
	}
	return job, err
}

// Result is the grade of a case.
type Result struct {
	Case
	Job       sim.Job
	Label     sim.Label
	Incidents []Incident
	// Miss describes the first error, and is empty when the alerts are entirely correct.
	Miss string
	// ReportsHealthyRank is set when an alert above info named a rank or host without fault.
	ReportsHealthyRank bool
	// HasFalseAlarm is set when any other alert rose above info in a job that lost no time to a fault.
	HasFalseAlarm bool
	// Delay is the number of steps to the alert, counting the first faulty one, or zero.
	Delay int
	// LostError is the absolute error of lost_fraction. It is set if Delay is.
	LostError float64
}

// Play scores one case.
func (c Case) Play() (Result, error) {
	job, err := c.Job()
	if err != nil {
		return Result{}, err
	}
	r := Result{Case: c, Job: job, Label: job.Label()}
	if r.Incidents, err = play(job); err != nil {
		return Result{}, fmt.Errorf("%s, seed %d: %w", c.Scenario, c.Seed, err)
	}
	r.grade()
	return r, nil
}

// Play scores the cases on all cores, and returns their results in order.
func Play(cases []Case) ([]Result, error) {
	results := make([]Result, len(cases))
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, c := range cases {
		group.Go(func() (err error) {
			results[i], err = c.Play()
			return err
		})
	}
	return results, group.Wait()
}

// HealthyCases returns cases of jobs without fault that add up to at least rankSteps.
func HealthyCases(view View, seed uint64, rankSteps int) ([]Case, error) {
	var cases []Case
	for ; rankSteps > 0; seed++ {
		c := Case{"mixed-healthy", seed, view}
		job, err := c.Job()
		if err != nil {
			return nil, err
		}
		cases = append(cases, c)
		rankSteps -= job.Ranks() * job.Steps
	}
	return cases, nil
}
