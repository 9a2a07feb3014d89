package watch

import (
	"path/filepath"
	"time"

	"github.com/fsnotify/fsnotify"
)

const (
	// Events are received for eventReceiveWindow, and then left in the kernel's queue for eventPause, since a
	// wake-up for each write would cost more than reading the data.
	eventReceiveWindow, eventPause = 2 * time.Millisecond, 98 * time.Millisecond
	// A directory with maxEventsPerWindow events in one window is only polled, until it has been unchanged for
	// eventThrottleTimeout. A large one may have more, since events save listing it.
	maxEventsPerWindow, eventThrottleTimeout = 32, time.Second
	// maxWatches leaves the rest of the user's inotify watches to others.
	maxWatches = 8192
)

// notifier is the part of fsnotify that is used.
type notifier struct {
	add, remove func(path string) error
	close       func() error
	events      <-chan fsnotify.Event
	errors      <-chan error
}

// newNotifier returns nil when the inotify instance limit is reached. All changes are then found by polling.
func newNotifier() *notifier {
	w, err := fsnotify.NewWatcher()
	if err != nil {
		return nil
	}
	return &notifier{add: w.Add, remove: w.Remove, close: w.Close, events: w.Events, errors: w.Errors}
}

// receiveEvents handles first, and the events of one eventReceiveWindow.
func (w *Watcher) receiveEvents(first fsnotify.Event) {
	now := time.Now()
	counts := map[*node]int{}
	w.handleEvent(first, counts, now)
	end := time.NewTimer(eventReceiveWindow)
	defer end.Stop()
	for {
		select {
		case event := <-w.notifier.events:
			w.handleEvent(event, counts, now)
		case <-end.C:
			w.eventsPausedUntil = now.Add(eventReceiveWindow + eventPause)
			return
		}
	}
}

func (w *Watcher) handleEvent(event fsnotify.Event, counts map[*node]int, now time.Time) {
	if n := w.nodes[event.Name]; n != nil {
		n.watchLost = n.watchLost || event.Has(fsnotify.Remove|fsnotify.Rename)
		n.pending.relist = true
		w.scheduleUrgentPoll(n, now)
		return
	}
	n := w.nodes[filepath.Dir(event.Name)]
	if n == nil {
		return
	}
	counts[n]++
	if counts[n] == maxEventsPerWindow+n.lastEntryCount/16 {
		n.eventsThrottled = true
		w.scheduleUrgentPoll(n, now)
	}
	name := filepath.Base(event.Name)
	switch {
	case n.pending.eventNames[name]:
	case w.tree.isSelected(n.root, event.Name):
		if n.pending.eventNames == nil {
			n.pending.eventNames = map[string]bool{}
		}
		n.pending.eventNames[name] = true
		w.scheduleUrgentPoll(n, now)
	case event.Has(fsnotify.Create) && !w.tree.isExcluded(n.root, event.Name, true):
		n.pending.relist = true // It may be a directory.
		w.scheduleUrgentPoll(n, now)
	}
}

// handleOverflow schedules a listing of every directory, after events were lost.
func (w *Watcher) handleOverflow(now time.Time) {
	w.overflowCount.Add(1)
	for _, n := range w.nodes {
		n.pending.eventsMissed = true
		if n.queue != nil {
			n.sweepAt = now
			n.queue.add(n, now)
		}
	}
}

// updateWatch adds or removes the inotify watch of n. It runs within a poll, because the kernel resolves the
// path and may block on the file system.
func (w *Watcher) updateWatch(n *node, needsWatch, isLost bool) (added bool) {
	if n.watched && (isLost || !needsWatch) {
		w.removeWatch(n)
	}
	if needsWatch && !n.watched && w.notifier != nil && w.watchCount.Load() < maxWatches && w.notifier.add(n.path) == nil {
		n.watched, added = true, true
		w.watchCount.Add(1)
	}
	return added
}

func (w *Watcher) removeWatch(n *node) {
	if n.watched {
		_ = w.notifier.remove(n.path) // The kernel has already dropped the watch of a deleted directory.
		n.watched = false
		w.watchCount.Add(-1)
	}
}
