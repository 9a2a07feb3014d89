package watch

import (
	"container/heap"
	"time"
)

const (
	// A directory is polled after a twentieth of the time since its last change, within these bounds.
	minPollInterval     = 100 * time.Millisecond
	maxRootPollInterval = time.Second
	maxHotPollInterval  = 5 * time.Second
	maxColdPollInterval = 30 * time.Second
	// minWatchedPollInterval replaces minPollInterval for a directory whose every change raises an inotify event.
	minWatchedPollInterval = time.Second
	// hotDirectoryDuration is how long a directory stays hot after a selected file changed in or under it.
	hotDirectoryDuration = 10 * time.Minute
	// watchedHotDuration replaces it for a directory whose every change raises an inotify event.
	watchedHotDuration = 10 * time.Second
	// hotBudgetFactor is the multiple of Settings.MetadataBudget that hot directories may use.
	hotBudgetFactor = 5
	// budgetBurst is the duration for which unused budget accumulates.
	budgetBurst = time.Second
)

// pollQueue is a min-heap of directories by their next poll time, with a token bucket for their calls.
type pollQueue struct {
	nodes []*node
	// callCost is the budget time of one call, and budgetAvailableAt is when the calls so far are covered.
	callCost          time.Duration
	budgetAvailableAt time.Time
}

func (q *pollQueue) Len() int           { return len(q.nodes) }
func (q *pollQueue) Less(i, j int) bool { return q.nodes[i].due.Before(q.nodes[j].due) }

func (q *pollQueue) Swap(i, j int) {
	q.nodes[i], q.nodes[j] = q.nodes[j], q.nodes[i]
	q.nodes[i].index, q.nodes[j].index = i, j
}

func (q *pollQueue) Push(x any) {
	n := x.(*node)
	n.queue, n.index = q, len(q.nodes)
	q.nodes = append(q.nodes, n)
}

func (q *pollQueue) Pop() any {
	last := len(q.nodes) - 1
	n := q.nodes[last]
	q.nodes[last], q.nodes, n.queue = nil, q.nodes[:last], nil
	return n
}

func (q *pollQueue) add(n *node, due time.Time) {
	n.dequeue()
	n.due = due
	heap.Push(q, n)
}

func (n *node) dequeue() {
	if n.queue != nil {
		heap.Remove(n.queue, n.index)
	}
}

func (q *pollQueue) charge(calls int, now time.Time) {
	q.budgetAvailableAt = maxTime(q.budgetAvailableAt, now.Add(-budgetBurst)).Add(time.Duration(calls) * q.callCost)
}

// nextPollTime returns when the first directory is due and the budget allows its poll.
func (q *pollQueue) nextPollTime() (time.Time, bool) {
	if len(q.nodes) == 0 {
		return time.Time{}, false
	}
	return maxTime(q.nodes[0].due, q.budgetAvailableAt), true
}

func maxTime(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// isIdleAndWatched reports whether n has been unchanged for watchedHotDuration, and inotify will report its next change.
func (n *node) isIdleAndWatched(now time.Time) bool {
	return n.isLocal && n.watched && now.Sub(n.activeAt) >= watchedHotDuration
}

// schedulePoll queues the next poll of a directory that has just been polled.
func (w *Watcher) schedulePoll(n *node, now time.Time) {
	q, maxInterval := &w.cold, maxColdPollInterval
	switch {
	case n.parent == nil:
		q, maxInterval = &w.hot, maxRootPollInterval
	case n.isIdleAndWatched(now):
		if !n.isWatchVerified {
			// A renamed directory shares its watch with its former path, whose removal may have dropped it.
			n.isWatchVerified, n.watchLost, n.pending.relist = true, true, true
		}
	case len(n.hot) > 0 || now.Sub(n.activeAt) < hotDirectoryDuration:
		q, maxInterval = &w.hot, maxHotPollInterval
	}
	wait := min(now.Sub(maxTime(n.activeAt, n.changeSeenAt))/20, maxInterval)
	if n.isLocal && n.watched {
		wait = max(wait, minWatchedPollInterval)
	}
	if len(n.unswept) > 0 {
		wait = min(wait, time.Second)
	}
	// Due times are rounded, so that polls share their wake-ups.
	due := now.Add(max(wait, minPollInterval)).Truncate(minPollInterval)
	if wait >= time.Second {
		due = due.Truncate(time.Second)
	}
	q.add(n, now.Add(due.Sub(now))) // Adding to now keeps the monotonic clock.
	if n.pending.relist || len(n.pending.eventNames) > 0 {
		w.scheduleUrgentPoll(n, now)
	}
}

// scheduleUrgentPoll queues a poll in response to an inotify event.
func (w *Watcher) scheduleUrgentPoll(n *node, now time.Time) {
	if !n.polling && n.queue != &w.urgent {
		w.urgent.add(n, maxTime(now, n.startedAt.Add(minPollInterval)))
	}
}
