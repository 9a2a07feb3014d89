package engine

import (
	"container/heap"
	"time"
)

// timer is a job's entry in a timerQueue.
type timer struct {
	// deadline is a value of Engine.clock.
	deadline time.Duration
	index    int
	isQueued bool
}

// timerQueue is a min-heap of jobs by the deadline of their next tick.
type timerQueue []*job

// schedule sets the job's deadline, and replaces any earlier one.
func (q *timerQueue) schedule(j *job, deadline time.Duration) {
	j.timer.deadline = deadline
	if j.timer.isQueued {
		heap.Fix(q, j.timer.index)
	} else {
		heap.Push(q, j)
	}
}

func (q *timerQueue) cancel(j *job) {
	if j.timer.isQueued {
		heap.Remove(q, j.timer.index)
	}
}

// popExpired removes the jobs whose deadline is at most clock, and returns them in order of name.
func (q *timerQueue) popExpired(clock time.Duration) []*job {
	var expired []*job
	for len(*q) > 0 && (*q)[0].timer.deadline <= clock {
		expired = append(expired, (*q)[0])
		heap.Pop(q)
	}
	return sortJobs(expired)
}

// Len implements heap.Interface, as do Less, Swap, Push and Pop.
func (q *timerQueue) Len() int { return len(*q) }

func (q *timerQueue) Less(a, b int) bool { return (*q)[a].timer.deadline < (*q)[b].timer.deadline }

func (q *timerQueue) Swap(a, b int) {
	jobs := *q
	jobs[a], jobs[b] = jobs[b], jobs[a]
	jobs[a].timer.index, jobs[b].timer.index = a, b
}

func (q *timerQueue) Push(value any) {
	j, _ := value.(*job)
	j.timer.index, j.timer.isQueued = len(*q), true
	*q = append(*q, j)
}

func (q *timerQueue) Pop() any {
	last := len(*q) - 1
	j := (*q)[last]
	j.timer.isQueued = false
	(*q)[last] = nil
	*q = (*q)[:last]
	return j
}
