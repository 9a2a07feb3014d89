package ingest

import (
	"container/heap"
	"time"

	"monitord/internal/profile"
)

// nextRetryTime returns when to retry a failed read of a file that last changed at changedAt.
func nextRetryTime(changedAt, now time.Time) time.Time {
	return now.Add(min(max(now.Sub(changedAt)/10, time.Second), streamIdleTimeout))
}

func earliestTime(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

// job holds the open streams and the pending units of one job.
type job struct {
	name    string
	streams map[string]*streamEntry
	// units is sorted by sortKey if isSorted is set.
	units     []*pendingUnit
	isSorted  bool
	announced map[rankKey]bool
	// pacers belongs to the task of streamSlot while that runs.
	pacers               map[profile.Feed]*pacer
	streamSlot, unitSlot taskSlot
	// device is the file system of the last changed file.
	device uint64
	// writtenAt is when a file was last written, and deliveredAt when one was last read without an error.
	writtenAt, deliveredAt time.Time
}

// taskSlot runs at most one task at a time, for a job's streams or for its units.
type taskSlot struct {
	job                *job
	isRunning, isDirty bool
	// queue is the queue that the slot waits in, or nil.
	queue *ioQueue
	// dueAt is zero unless the slot is in the timer heap, at heapIndex.
	dueAt     time.Time
	heapIndex int
	backlog   backlogMonitor
}

func (s *taskSlot) readsUnits() bool { return s == &s.job.unitSlot }

func (s *taskSlot) isIdle() bool {
	return !s.isRunning && !s.isDirty && s.queue == nil && s.dueAt.IsZero()
}

// ioQueueKey partitions tasks, so that neither an unresponsive mount, nor a large trace, nor months
// of old output delay a live stream.
type ioQueueKey struct {
	device            uint64
	readsUnits, isOld bool
}

func (k ioQueueKey) concurrency() int {
	if k.isOld || k.readsUnits {
		return 1
	}
	return 2
}

// ioQueue is a FIFO of slots that are due. It may hold slots that have since moved to another queue.
type ioQueue struct {
	waiting      []*taskSlot
	runningCount int
}

// jobScheduler decides which job's files are read next. No operation visits all jobs.
type jobScheduler struct {
	historicAfter time.Duration
	jobs          map[string]*job
	// activeJobs holds the jobs with a slot that is not idle.
	activeJobs map[*job]bool
	// dirtySlots lists the slots whose next read time may have changed.
	dirtySlots []*taskSlot
	queues     map[ioQueueKey]*ioQueue
	timers     slotHeap
}

func newJobScheduler(historicAfter time.Duration) *jobScheduler {
	return &jobScheduler{
		historicAfter: historicAfter, jobs: map[string]*job{}, activeJobs: map[*job]bool{}, queues: map[ioQueueKey]*ioQueue{},
	}
}

func (s *jobScheduler) getOrCreateJob(name string) *job {
	j := s.jobs[name]
	if j == nil {
		j = &job{name: name, streams: map[string]*streamEntry{}}
		j.streamSlot.job, j.unitSlot.job = j, j
		s.jobs[name] = j
	}
	return j
}

func (s *jobScheduler) markDirty(slot *taskSlot) {
	if !slot.isDirty {
		slot.isDirty, s.activeJobs[slot.job] = true, true
		s.dirtySlots = append(s.dirtySlots, slot)
	}
}

// recordWrite marks slot dirty because a file on device was written at writtenAt.
func (s *jobScheduler) recordWrite(slot *taskSlot, device uint64, writtenAt time.Time) {
	slot.job.device = device
	if writtenAt.After(slot.job.writtenAt) {
		slot.job.writtenAt = writtenAt
	}
	s.markDirty(slot)
}

// dispatch calls start for each slot that can run now. It returns when the next timer expires, or zero.
func (s *jobScheduler) dispatch(now time.Time, start func(*taskSlot, *ioQueue)) time.Time {
	for len(s.timers) > 0 && !s.timers[0].dueAt.After(now) {
		s.markDirty(heap.Pop(&s.timers).(*taskSlot))
	}
	for _, slot := range s.dirtySlots {
		s.reschedule(slot, now)
	}
	s.dirtySlots = nil
	for key, queue := range s.queues {
		for len(queue.waiting) > 0 && queue.runningCount < key.concurrency() {
			slot := queue.waiting[0]
			queue.waiting[0], queue.waiting = nil, queue.waiting[1:]
			if slot.queue == queue {
				slot.queue, slot.isRunning = nil, true
				queue.runningCount++
				start(slot, queue)
			}
		}
	}
	if len(s.timers) == 0 {
		return time.Time{}
	}
	return s.timers[0].dueAt
}

// finish ends the task that slot ran in queue.
func (s *jobScheduler) finish(slot *taskSlot, queue *ioQueue) {
	queue.runningCount--
	slot.isRunning = false
	s.markDirty(slot)
}

// reschedule moves slot to a queue, to the timer heap, or to neither. It removes a job that has nothing left.
func (s *jobScheduler) reschedule(slot *taskSlot, now time.Time) {
	slot.isDirty = false
	if slot.isRunning {
		return
	}
	if !slot.dueAt.IsZero() {
		heap.Remove(&s.timers, slot.heapIndex)
	}
	j := slot.job
	var dueAt time.Time
	if slot.readsUnits() {
		dueAt = j.nextUnitReadTime(now)
	} else {
		dueAt = j.nextStreamReadTime(now)
	}
	switch {
	case dueAt.IsZero():
		slot.queue = nil
	case dueAt.After(now):
		slot.queue, slot.dueAt = nil, dueAt
		heap.Push(&s.timers, slot)
	default:
		s.enqueue(slot, ioQueueKey{j.device, slot.readsUnits(), now.Sub(j.writtenAt) > s.historicAfter})
	}
	if j.streamSlot.isIdle() && j.unitSlot.isIdle() {
		delete(s.activeJobs, j)
		if len(j.streams)+len(j.units) == 0 {
			delete(s.jobs, j.name)
		}
	}
}

func (s *jobScheduler) enqueue(slot *taskSlot, key ioQueueKey) {
	queue := s.queues[key]
	if queue == nil {
		queue = new(ioQueue)
		s.queues[key] = queue
	}
	if slot.queue != queue {
		slot.queue, queue.waiting = queue, append(queue.waiting, slot)
	}
}

// slotHeap is a min-heap by dueAt. It implements heap.Interface.
type slotHeap []*taskSlot

func (h slotHeap) Len() int           { return len(h) }
func (h slotHeap) Less(i, j int) bool { return h[i].dueAt.Before(h[j].dueAt) }

func (h slotHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].heapIndex, h[j].heapIndex = i, j
}

func (h *slotHeap) Push(value any) {
	slot := value.(*taskSlot)
	slot.heapIndex, *h = len(*h), append(*h, slot)
}

func (h *slotHeap) Pop() any {
	last := len(*h) - 1
	slot := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	slot.dueAt = time.Time{}
	return slot
}
