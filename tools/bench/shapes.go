package main

import (
	"monitord/internal/profile"
	"monitord/internal/sim"
)

// slowRank is the rank that the benchmarks throttle.
const slowRank = 3

// shape is a variation of the simulated job. All shapes of one benchmark have about the same record count.
type shape struct {
	name   string
	modify func(*sim.Job)
	// stepCount, if not zero, fixes the number of steps. The input's size then sets their length.
	stepCount int
}

// shapes starts with the default: 8 ranks, and about 450 launches a step.
var shapes = []shape{
	{name: "default", modify: func(*sim.Job) {}},
	{name: "long-steps", modify: func(*sim.Job) {}, stepCount: 6},
	{name: "short-steps", modify: func(job *sim.Job) { job.Layers, job.Microbatches = 2, 1 }},
	{name: "many-ranks", modify: func(job *sim.Job) { job.DP, job.Microbatches = 32, 1 }},
	{name: "few-collectives", modify: func(job *sim.Job) { job.TP, job.DP, job.Reduction = 1, 8, sim.AfterBackward }},
	{name: "many-collectives", modify: func(job *sim.Job) { job.Reduction, job.Experts = sim.Sharded, true }},
	{name: "long-names", modify: func(job *sim.Job) { job.Recording.KernelNameLength = 300 }},
}

var gzipShape = shape{name: "gzip", modify: func(job *sim.Job) { job.Recording.Gzip = true }}

// newJob returns a job of the trial's shape, in which slowRank slows down after half of stepCount steps.
func (t *trial) newJob(feed profile.Feed, stepCount int) sim.Job {
	job := sim.Job{
		Seed: t.seed, Feed: feed, TP: 2, DP: 4, Layers: 12, Microbatches: 3, Reduction: sim.Overlapped, Steps: stepCount,
		Faults: []sim.Fault{{Kind: sim.Throttle, Ranks: []int{slowRank}, From: stepCount / 2, Factor: 1.3}},
	}
	t.shape.modify(&job)
	return job
}

// newSizedJob returns a job of the trial's shape with about recordCount records.
func (t *trial) newSizedJob(feed profile.Feed, recordCount int) sim.Job {
	const sampledSteps, minSteps = 2, 20
	stepCount := recordCount * sampledSteps / countRecords(t.newJob(feed, sampledSteps))
	if t.shape.stepCount == 0 {
		return t.newJob(feed, max(stepCount, minSteps))
	}
	job := t.newJob(feed, t.shape.stepCount)
	job.Microbatches = max(job.Microbatches*stepCount/job.Steps, 1)
	job.Faults[0].From = 0 // There are too few steps for a baseline.
	return job
}

func countRecords(job sim.Job) (count int) {
	run := job.Run(func(s *profile.Stream) {
		s.Drain = func(records []profile.Record) { count += len(records) }
	})
	for more := true; more; {
		more = run.Next()
	}
	return count
}
