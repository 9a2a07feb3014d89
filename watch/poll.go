package watch

import (
	"errors"
	"time"
)

// addDirectory adds a node for path, and schedules its first poll at once.
func (w *Watcher) addDirectory(parent *node, path string, now time.Time) {
	n := &node{tree: w.tree, root: path, path: path, parent: parent, sweepAt: now.Add(maxColdPollInterval)}
	n.isNew, n.isWatchVerified = w.scanned, !w.scanned
	if parent == nil {
		n.ioQueue = w.getIOQueue(n)
	} else {
		if parent.children == nil {
			parent.children = map[string]*node{}
		}
		parent.children[path], n.root, n.ioQueue = n, parent.root, parent.ioQueue
	}
	w.nodes[path] = n
	w.unpolledCount++
	w.directoryCount.Add(1)
	w.urgent.add(n, now)
}

func (w *Watcher) getIOQueue(n *node) *ioQueue {
	key := ioQueueKey{n.root, n.device}
	if w.ioQueues[key] == nil {
		w.ioQueues[key] = &ioQueue{}
	}
	return w.ioQueues[key]
}

// startPoll starts a poll that is charged to budgetQueue, or queues it if its file system has maxConcurrentPolls
// running.
func (w *Watcher) startPoll(n *node, budgetQueue *pollQueue, now time.Time) {
	n.polling, n.budgetQueue = true, budgetQueue
	if n.ioQueue.running == maxConcurrentPolls {
		n.ioQueue.waiting = append(n.ioQueue.waiting, n)
		return
	}
	n.ioQueue.running++
	n.startedAt, w.inFlight[n] = now, true

	req, needsWatch, isWatchLost := n.pending, !n.eventsThrottled, n.watchLost
	n.pending, n.watchLost = pollRequest{}, false
	// A sweep may exceed the cold budget by budgetBurst, or polls of cold directories would use all of it.
	req.sweep = !now.Before(n.sweepAt) && w.cold.budgetAvailableAt.Sub(now) < budgetBurst
	if req.sweep {
		n.prechargedCalls = min(len(n.files)-len(n.hot), sweepSize)
		w.cold.charge(n.prechargedCalls, now)
	}
	req.skipsHotFiles = n.isIdleAndWatched(now) && !req.sweep && !req.relist && len(req.eventNames) == 0
	measureUsage := len(n.files) > 0 && now.Sub(n.ioQueue.volume.measuredAt) >= volumeInterval
	if measureUsage {
		n.ioQueue.volume.measuredAt = now
	}
	w.polls.Go(func() {
		r := completedPoll{node: n, swept: req.sweep}
		req.onOpen = func(fd int, replaced bool) bool {
			if measureUsage {
				r.usage = measureVolume(fd, now)
			}
			if replaced {
				n.isLocal = isOnLocalFileSystem(fd)
			}
			return w.updateWatch(n, needsWatch, isWatchLost || replaced)
		}
		r.pollResult = w.poll(&n.directory, now, req)
		select {
		case w.results <- r:
		case <-w.stopped:
		}
	})
}

// finishPoll applies the result of a poll, and starts the next one that waits for its file system.
func (w *Watcher) finishPoll(r completedPoll, now time.Time) {
	n, deviceQueue, first := r.node, r.node.ioQueue, !r.node.polled
	delete(w.inFlight, n)
	w.callCount.Add(int64(r.calls + r.sweepCalls))
	n.budgetQueue.charge(r.calls-2, now)
	if r.swept {
		w.cold.charge(r.sweepCalls-n.prechargedCalls, now)
		n.sweepAt = now.Add(maxColdPollInterval)
		if len(n.unswept) > 0 {
			n.sweepAt = now.Add(time.Second / 2)
		}
	}
	n.polling = false
	w.markPolled(n)
	w.update.Changes = append(w.update.Changes, r.changes...)

	if n.removed || isRemoved(r.err) && n.parent != nil {
		w.removeDirectory(n)
	} else {
		n.ioQueue = w.getIOQueue(n)
		if len(r.changes) > 0 && (w.scanned || !first) {
			w.markActive(n, now)
		}
		n.lastEntryCount = n.entryCount
		n.eventsThrottled = n.eventsThrottled && now.Sub(n.activeAt) < eventThrottleTimeout
		w.applyPollResult(r, now)
		w.schedulePoll(n, now)
	}

	deviceQueue.running--
	if len(deviceQueue.waiting) > 0 {
		next := deviceQueue.waiting[0]
		deviceQueue.waiting = deviceQueue.waiting[1:]
		w.startPoll(next, next.budgetQueue, now)
	}
}

// markPolled stops the initial scan from waiting for n.
func (w *Watcher) markPolled(n *node) {
	if !n.polled {
		n.polled = true
		w.unpolledCount--
	}
}

// markActive makes n hot, and its ancestors, in which its siblings will be created.
func (w *Watcher) markActive(n *node, now time.Time) {
	for ; n != nil; n = n.parent {
		n.activeAt = now
		if n.queue == &w.cold {
			w.hot.add(n, now)
		}
	}
}

func (w *Watcher) applyPollResult(r completedPoll, now time.Time) {
	n := r.node
	if isRemoved(r.err) {
		w.removeContents(n)
	}
	if r.listed {
		r.err = errors.Join(r.err, w.reconcileChildren(n, r.pollResult, now))
	}
	w.setPathError(n, n.path, r.err)
	if !r.usage.at.IsZero() {
		v := &n.ioQueue.volume
		if err := v.addReading(r.usage); (err != nil) != v.warned {
			v.warned = err != nil
			if v.warned {
				v.path = n.path
			}
			w.update.VolumeWarnings = append(w.update.VolumeWarnings, PathError{v.path, err})
		}
	}
}

// reconcileChildren updates the children and path errors of n from its listing.
func (w *Watcher) reconcileChildren(n *node, s pollResult, now time.Time) (err error) {
	present := map[string]bool{}
	for _, path := range s.directories {
		present[path] = true
		switch {
		case w.nodes[path] != nil:
		case len(w.nodes) >= maxDirectories:
			err = ErrTooManyDirectories
		default:
			w.addDirectory(n, path, now)
		}
	}
	for path, child := range n.children {
		if !present[path] {
			w.removeDirectory(child)
		}
	}
	clear(present)
	for _, t := range s.rejected {
		present[t.Path] = true
		w.setPathError(n, t.Path, t.Err)
	}
	for path := range n.pathErrors {
		if !present[path] && path != n.path {
			w.setPathError(n, path, nil)
		}
	}
	return err
}

// setPathError records the error of path, and adds it to the update if it has changed. A nil err clears it.
func (w *Watcher) setPathError(n *node, path string, err error) {
	old := n.pathErrors[path]
	switch {
	case err == nil && old == nil, err != nil && old != nil && err.Error() == old.Error():
		return
	case err == nil:
		delete(n.pathErrors, path)
	case n.pathErrors == nil:
		n.pathErrors = map[string]error{path: err}
	default:
		n.pathErrors[path] = err
	}
	w.update.Errors = append(w.update.Errors, PathError{path, err})
}

// removeDirectory removes the node of a deleted directory. If it is being polled, that happens when the poll
// ends.
func (w *Watcher) removeDirectory(n *node) {
	n.removed = true
	if n.polling {
		return
	}
	w.removeContents(n)
	for path := range n.pathErrors {
		w.setPathError(n, path, nil)
	}
	w.markPolled(n)
	n.dequeue()
	delete(w.nodes, n.path)
	delete(n.parent.children, n.path)
	w.directoryCount.Add(-1)
	n.parent.pending.relist = true // Another directory may have the name by now.
}

// removeContents reports all files and directories under n as removed.
func (w *Watcher) removeContents(n *node) {
	for _, child := range n.children {
		w.removeDirectory(child)
	}
	var s pollResult
	for name := range n.files {
		n.removeFile(name, &s)
	}
	w.update.Changes = append(w.update.Changes, s.changes...)
	w.removeWatch(n)
}
