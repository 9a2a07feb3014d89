package watch

import (
	"context"
	"errors"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fsnotify/fsnotify"
)

// Errors in an Update that are not the operating system's.
var (
	ErrUnresponsive       = errors.New("the file system does not respond")
	ErrTooManyDirectories = errors.New("more than a million directories are watched; exclude those without profiler output")
)

const (
	// maxConcurrentPolls bounds the concurrent polls on one file system.
	maxConcurrentPolls = 8
	// pollTimeout is the duration after which a poll is reported as unresponsive. shutdownTimeout bounds the
	// wait for polls at a stop.
	pollTimeout, shutdownTimeout = 5 * time.Second, time.Second
	// updateBatchDelay is how long an update waits for the first polls of new directories.
	updateBatchDelay = 100 * time.Millisecond
	maxDirectories   = 1 << 20
)

// Update holds the changes since the previous one.
type Update struct {
	Changes []Change
	// Errors holds the paths that cannot be read, and VolumeWarnings the directories whose volume is filling.
	Errors, VolumeWarnings []PathError
	// Scanned is set once the initial scan of all roots is complete.
	Scanned bool
}

// Health holds the counters of a Watcher.
type Health struct {
	Directories, Watches, MetadataCalls, Overflows int64
}

// node is the scheduling state of a directory. While polling is set, directory, watched and isLocal belong to
// the poll's goroutine.
type node struct {
	directory
	watched bool
	// isLocal is set on a file system on which inotify reports every change.
	isLocal bool
	// isWatchVerified is unset while the watch may be that of a former path of the directory.
	isWatchVerified bool

	parent   *node
	children map[string]*node
	ioQueue  *ioQueue
	queue    *pollQueue
	index    int
	// budgetQueue is charged for the current poll. prechargedCalls were already charged for its sweep.
	budgetQueue     *pollQueue
	prechargedCalls int

	pending                                              pollRequest
	due, startedAt, activeAt, sweepAt                    time.Time
	polling, polled, removed, watchLost, eventsThrottled bool
	// lastEntryCount is the number of entries at the last poll.
	lastEntryCount int
	// pathErrors holds the errors of the directory and of its entries, by path.
	pathErrors map[string]error
}

// ioQueue limits the polls of one file system under one root, so that an unresponsive one blocks no other.
type ioQueue struct {
	running int
	waiting []*node
	volume  volume
}

type ioQueueKey struct {
	root   string
	device uint64
}

type completedPoll struct {
	node *node
	pollResult
	swept bool
	usage volumeUsage
}

// Watcher reports the changes of the selected files of a Tree.
type Watcher struct {
	tree *Tree
	// poll is directory.poll, unless a test replaces it with one that blocks.
	poll     func(*directory, time.Time, pollRequest) pollResult
	notifier *notifier

	nodes             map[string]*node
	ioQueues          map[ioQueueKey]*ioQueue
	urgent, hot, cold pollQueue
	inFlight          map[*node]bool
	results           chan completedPoll
	polls             sync.WaitGroup
	stopped           chan struct{}
	eventsPausedUntil time.Time
	unpolledCount     int // directories that have not had their first poll
	update            Update
	sentAt            time.Time
	scanned           bool

	inactiveMu    sync.Mutex
	inactiveFiles []File

	directoryCount, watchCount, callCount, overflowCount atomic.Int64
}

// NewWatcher returns a Watcher that does nothing until Run.
func NewWatcher(tree *Tree) *Watcher {
	perCall := time.Second / time.Duration(tree.settings.MetadataBudget)
	return &Watcher{
		tree: tree, poll: (*directory).poll,
		nodes: map[string]*node{}, ioQueues: map[ioQueueKey]*ioQueue{}, inFlight: map[*node]bool{},
		hot: pollQueue{callCost: perCall / hotBudgetFactor}, cold: pollQueue{callCost: perCall},
		results: make(chan completedPoll, maxConcurrentPolls), stopped: make(chan struct{}),
	}
}

// Health may be called from any goroutine.
func (w *Watcher) Health() Health {
	return Health{Directories: w.directoryCount.Load(), Watches: w.watchCount.Load(), MetadataCalls: w.callCount.Load(), Overflows: w.overflowCount.Load()}
}

// MarkInactive makes file cold, so that it is polled rarely. It may be called from any goroutine.
func (w *Watcher) MarkInactive(file File) {
	if time.Since(file.ModTime) > hotFileDuration {
		return // It is cold already, or becomes so after hotFileDuration.
	}
	w.inactiveMu.Lock()
	defer w.inactiveMu.Unlock()
	w.inactiveFiles = append(w.inactiveFiles, file)
}

// Run sends updates until ctx ends. It may be called once.
func (w *Watcher) Run(ctx context.Context, updates chan<- Update) {
	if w.tree.settings.Notify && w.notifier == nil {
		w.notifier = newNotifier()
	}
	defer w.stop()
	w.sentAt = time.Now()
	for _, root := range w.tree.roots {
		w.addDirectory(nil, root, w.sentAt)
	}
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		now := time.Now()
		next := w.dispatchPolls(now)
		if w.prepareUpdate(now) {
			select {
			case updates <- w.update:
				w.update, w.sentAt, w.scanned = Update{}, now, w.update.Scanned
			case <-ctx.Done():
				return
			}
		}
		var events <-chan fsnotify.Event
		var overflows <-chan error
		if now.Before(w.eventsPausedUntil) {
			next = minTime(next, w.eventsPausedUntil)
		} else if w.notifier != nil {
			events, overflows = w.notifier.events, w.notifier.errors
		}
		timer.Reset(next.Sub(now))
		select {
		case r := <-w.results:
			w.finishPoll(r, time.Now())
		case event := <-events:
			w.receiveEvents(event)
		case <-overflows: //nolint:errcheck // whatever the error, events may have been lost
			w.handleOverflow(time.Now())
		case <-timer.C:
		case <-ctx.Done():
			return
		}
	}
}

// stop waits for the running polls, up to shutdownTimeout.
func (w *Watcher) stop() {
	close(w.stopped)
	if w.notifier != nil {
		w.polls.Go(func() { _ = w.notifier.close() }) // The error has no remedy.
	}
	WaitWithTimeout(&w.polls, shutdownTimeout)
}

// WaitWithTimeout waits for group, up to timeout. A call on an unresponsive mount cannot be cancelled.
func WaitWithTimeout(group *sync.WaitGroup, timeout time.Duration) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		group.Wait()
	}()
	select {
	case <-done:
	case <-time.After(timeout):
	}
}

func minTime(a, b time.Time) time.Time {
	if a.Before(b) {
		return a
	}
	return b
}

// prepareUpdate reports whether the update should be sent now.
func (w *Watcher) prepareUpdate(now time.Time) bool {
	w.update.Scanned = w.scanned || w.unpolledCount == 0
	hasChanges := len(w.update.Changes)+len(w.update.Errors)+len(w.update.VolumeWarnings) > 0 || w.update.Scanned != w.scanned
	if !hasChanges && w.unpolledCount == 0 {
		w.sentAt = now
	}
	return hasChanges && (w.unpolledCount == 0 || now.Sub(w.sentAt) >= updateBatchDelay)
}

// dispatchPolls starts the polls that are due, and returns when it must be called again.
func (w *Watcher) dispatchPolls(now time.Time) time.Time {
	w.inactiveMu.Lock()
	inactiveFiles := w.inactiveFiles
	w.inactiveFiles = nil
	w.inactiveMu.Unlock()
	for _, file := range inactiveFiles {
		if n := w.nodes[filepath.Dir(file.Path)]; n != nil {
			n.pending.inactiveFiles = append(n.pending.inactiveFiles, file)
		}
	}

	next := now.Add(time.Second)
	if w.unpolledCount > 0 {
		next = now.Add(updateBatchDelay)
	}
	for _, q := range []*pollQueue{&w.urgent, &w.hot, &w.cold} {
		pollTime, ok := q.nextPollTime()
		for ; ok && !pollTime.After(now); pollTime, ok = q.nextPollTime() {
			n := q.nodes[0]
			n.dequeue()
			q.charge(2, now)
			w.startPoll(n, q, now)
		}
		// Polls that wait for budget run in batches, which saves wake-ups.
		if ok && q == &w.cold {
			pollTime = maxTime(pollTime, now.Add(budgetBurst/2))
		} else if ok && q.budgetAvailableAt.After(now) {
			pollTime = maxTime(pollTime, now.Add(minPollInterval))
		}
		if ok {
			next = minTime(next, pollTime)
		}
	}
	for n := range w.inFlight {
		if now.Sub(n.startedAt) >= pollTimeout {
			w.setPathError(n, n.path, ErrUnresponsive)
			w.markPolled(n) // The initial scan does not wait for it.
		}
	}
	return next
}
