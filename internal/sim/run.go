package sim

import (
	"time"

	"monitord/internal/profile"
)

const (
	firstPID = 52_000
	// restartDelay is the time from a kill to the restart.
	restartDelay = 20 * time.Second
)

// Run is a running job. Its memory does not grow with the steps.
type Run struct {
	job       Job
	open      func(*profile.Stream)
	simulator *simulator
	recorders []recorder
	// step counts the steps run. Restarts have set their numbers back by rewoundSteps.
	step, rewoundSteps int
	attempt            int
	now                int64
	// killTime is when the current processes die, or infinity.
	killTime int64
	isDone   bool
}

// Run starts the job. It calls open with the stream of each process that
// starts, whose Origin is set, so that the caller can set its Drain.
func (j Job) Run(open func(*profile.Stream)) *Run {
	return &Run{job: j.withDefaults(), open: open}
}

// Next runs one step, adds what the recorders would deliver by its end to the
// streams, and flushes them. It returns false, having done nothing, once the job
// is over. A job that ends cleanly sets its streams' Finished with its last step.
func (r *Run) Next() bool {
	if r.isDone {
		return false
	}
	if r.simulator == nil {
		r.startProcesses()
	}
	before := r.now
	r.simulator.simulateStep(r.step)
	end := r.simulator.stepEnd()
	restart := r.job.hasFault(Restart, r.step) && !r.job.hasFault(Restart, r.step-1)
	if restart || r.job.hasFault(Kill, r.step) {
		random := newRandom(r.job.Seed, faultSeed, r.step)
		r.killTime = before + int64(random.uniform()*float64(end-before))
	}
	stopped := r.killTime < infinity || r.isHung()
	r.isDone = stopped && !restart || r.step == r.job.Steps-1
	for i := range r.recorders {
		r.now = max(r.now, r.recorders[i].record(r, stopped || r.isDone))
	}
	r.step++
	if restart {
		r.simulator = nil
		r.attempt++
		r.rewoundSteps += (r.Step() + 2) / 2
	}
	return true
}

// Step is the number of the step that Next last ran, as the job counts.
func (r *Run) Step() int { return r.step - 1 - r.rewoundSteps }

// Now is the time of the newest event so far, without a host's clock offset.
func (r *Run) Now() time.Time { return r.job.Start.Add(time.Duration(r.now)) }

func (r *Run) startProcesses() {
	if r.attempt > 0 {
		r.now += int64(restartDelay)
	}
	r.killTime = infinity
	r.simulator = newSimulator(&r.job, r.now)
	r.recorders = make([]recorder, r.job.Ranks())
	for rank := range r.recorders {
		r.recorders[rank] = newRecorder(r, &r.simulator.ranks[rank])
		r.open(r.recorders[rank].stream)
	}
}

// isHung reports whether a hang has blocked every host.
func (r *Run) isHung() bool {
	for i := range r.simulator.ranks {
		if r.simulator.ranks[i].host < infinity {
			return false
		}
	}
	return true
}

// endedCleanly reports whether the job has run all its steps.
func (r *Run) endedCleanly() bool {
	return r.isDone && r.killTime == infinity && r.simulator.stepEnd() < infinity
}
