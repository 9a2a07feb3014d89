package ingest

import (
	"context"
	"maps"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/watch"
)

const (
	// initialScanTimeout is how long reading waits for the initial scan, which finds the ranks of each job.
	initialScanTimeout = 3 * time.Second
	// shutdownTimeout is how long Run waits for reads, which cannot be cancelled on an unresponsive mount.
	shutdownTimeout = 2 * time.Second
	// maintenanceInterval is the period of eviction and expiry, and of reports of the input limits.
	maintenanceInterval = time.Minute
)

// Batch holds messages, and the checkpoint entries that are valid once those are applied.
type Batch struct {
	Messages []model.Message
	// Problems holds those that concern no job: of directories, of volumes and of the input limits.
	Problems []profile.InputError
	// Checkpoint holds the entries to store. A nil value deletes its key.
	Checkpoint map[string][]byte
}

func (b *Batch) isEmpty() bool { return len(b.Messages)+len(b.Problems)+len(b.Checkpoint) == 0 }

func (b *Batch) setCheckpoint(key string, state []byte) {
	if b.Checkpoint == nil {
		b.Checkpoint = map[string][]byte{}
	}
	b.Checkpoint[key] = state
}

// Health holds the counters and the current problems of a Live.
type Health struct {
	watch.Health
	// Scanned is set once the initial scan is complete.
	Scanned bool
	// Streams counts the open tailed streams, and Pending the whole-file units that are still to be read.
	Streams, Pending     int
	BytesRead, ShedBytes int64
	// Lag holds the unread bytes of each job that has any.
	Lag map[string]int64
	// Unreadable holds the paths that cannot be read, and Warnings the volumes that are filling.
	Unreadable, Warnings []profile.InputError
}

// Live reads output while it is written. Run's goroutine owns its state, and starts one task per read.
type Live struct {
	*reader
	watcher              *watch.Watcher
	batches              chan Batch
	completedTasks       chan *task
	goroutines           sync.WaitGroup
	bytesRead, shedBytes atomic.Int64

	// mu guards the fields below, and is never held during I/O.
	mu sync.Mutex
	sourceRegistry
	scheduler   *jobScheduler
	checkpoints *checkpointTable
	pathErrors  pathErrors
	// outbox is sent before any further task starts: it announces ranks, and deletes entries that a
	// task may write again.
	outbox                                   Batch
	startedAt, maintainedAt, limitReportedAt time.Time
	isScanned, hasFreedMemory                bool
}

// sourceRegistry holds the streams and units that are in memory, by unit name.
type sourceRegistry struct {
	streams map[string]*streamEntry
	units   map[string]*pendingUnit
	// fileCounts counts the existing files of each stream, also of one that is not in memory.
	fileCounts   map[string]int
	numberedLogs *numberedLogResolver
	removals     removalTracker
}

// task is one read of a job's streams or units, on its own goroutine.
type task struct {
	slot    *taskSlot
	queue   *ioQueue
	streams []*streamEntry
	units   []unitRead
	// dropsBacklog is set when the input is skipped instead of read.
	dropsBacklog bool
}

// update is a watch.Update, with the former entries of its renamed files by index in Changes.
type update struct {
	watch.Update
	moves map[int]checkpointEntry
}

// NewLive returns a Live that does nothing until Run.
func NewLive(o Options) (*Live, error) {
	o.Tap = Tap{}
	r, err := newReader(o)
	if err != nil {
		return nil, err
	}
	l := &Live{
		reader: r, watcher: watch.NewWatcher(r.tree), batches: make(chan Batch), completedTasks: make(chan *task),
		streams: map[string]*streamEntry{}, units: map[string]*pendingUnit{}, fileCounts: map[string]int{},
		scheduler: newJobScheduler(o.Settings.HistoricAfter.Duration), checkpoints: newCheckpointTable(),
		pathErrors: newPathErrors(r.tree.Roots()),
	}
	l.numberedLogs = newNumberedLogResolver(l.hasStream)
	r.namer.persist, r.aliases.persist = l.outbox.setCheckpoint, l.outbox.setCheckpoint
	return l, nil
}

// Load restores one checkpoint entry, before Run. If it returns an error, the entry's input is read again.
func (l *Live) Load(key string, state []byte) error {
	if !strings.HasPrefix(key, streamKeyPrefix) && !strings.HasPrefix(key, unitKeyPrefix) {
		l.namer.load(key, state)
		l.loadJobName(key, state)
		return nil
	}
	entry, err := l.checkpoints.load(key, state)
	if err != nil {
		l.outbox.setCheckpoint(key, nil)
	} else if entry.File.IsLive {
		l.activity.restore(entry.File.Job, time.Unix(0, entry.File.ModTime), time.Now())
	}
	return err
}

// Batches is unbuffered, so that reading pauses while nothing receives. It is never closed.
func (l *Live) Batches() <-chan Batch { return l.batches }

// Behind reports whether a job has output that has not been delivered, or has no readable input.
// It may be called from any goroutine.
func (l *Live) Behind(name string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if j := l.scheduler.jobs[name]; j != nil {
		// The initial scan may not have reached the job's other directories.
		return j.isLagging(time.Now()) || !l.isScanned && len(l.pathErrors.directories) == 0
	}
	return !l.isScanned && len(l.pathErrors.directories) == 0 || l.pathErrors.hasUnreadableRoot()
}

// Health may be called from any goroutine.
func (l *Live) Health() Health {
	l.mu.Lock()
	defer l.mu.Unlock()
	health := Health{
		Health: l.watcher.Health(), Scanned: l.isScanned, Streams: len(l.streams), Pending: len(l.units),
		BytesRead: l.bytesRead.Load(), ShedBytes: l.shedBytes.Load(), Lag: map[string]int64{},
		Unreadable: sortProblems(l.pathErrors.directories, l.pathErrors.files), Warnings: sortProblems(l.pathErrors.volumes),
	}
	for j := range l.scheduler.activeJobs {
		if count := j.unreadBytes(); count > 0 {
			health.Lag[j.name] = count
		}
	}
	return health
}

// Run reads until ctx ends. It may be called once.
func (l *Live) Run(ctx context.Context) {
	defer l.openFiles.Close()
	defer watch.WaitWithTimeout(&l.goroutines, shutdownTimeout)
	updates := l.startWatcher(ctx)
	timer := time.NewTimer(0)
	defer timer.Stop()
	l.startedAt = time.Now()
	l.maintainedAt = l.startedAt
	for {
		l.mu.Lock()
		if l.outbox.isEmpty() {
			timer.Reset(l.dispatch(ctx, time.Now()))
		}
		var batches chan Batch
		if !l.outbox.isEmpty() {
			batches = l.batches
		}
		l.mu.Unlock()
		select {
		case u := <-updates:
			l.applyUpdate(u, time.Now())
		case t := <-l.completedTasks:
			l.finishTask(t, time.Now())
		case batches <- l.outbox:
			l.outbox = Batch{} // Only this goroutine uses the outbox.
		case <-timer.C:
		case <-ctx.Done():
			return
		}
	}
}

func (l *Live) startWatcher(ctx context.Context) <-chan update {
	input, output := make(chan watch.Update), make(chan update)
	l.goroutines.Go(func() {
		defer close(input)
		l.watcher.Run(ctx, input)
	})
	l.goroutines.Go(func() {
		for u := range input {
			select {
			case output <- update{u, l.findMoves(u.Changes)}:
			case <-ctx.Done():
			}
		}
	})
	return output
}

// dispatch starts the tasks that can start, and returns the delay until it must be called again.
func (l *Live) dispatch(ctx context.Context, now time.Time) time.Duration {
	if delay := initialScanTimeout - now.Sub(l.startedAt); !l.isScanned && delay > 0 {
		return delay
	}
	if now.Sub(l.maintainedAt) >= maintenanceInterval {
		l.maintainedAt = now
		l.evictIdleStreams(now)
		l.checkpoints.expire(now)
		if l.isScanned {
			l.expireJobNames(now)
		}
	}
	l.outbox.Problems = append(l.outbox.Problems, l.removals.takeProblems(now)...)
	next := l.scheduler.dispatch(now, func(slot *taskSlot, queue *ioQueue) { l.startTask(ctx, &task{slot: slot, queue: queue}, now) })
	if l.isScanned && len(l.scheduler.activeJobs) == 0 && !l.hasFreedMemory {
		l.hasFreedMemory = true
		l.goroutines.Go(debug.FreeOSMemory) // An idle process would retain the memory of the initial read.
	}
	return earliestTime(earliestTime(next, l.removals.nextDeadline()), l.maintainedAt.Add(maintenanceInterval)).Sub(now)
}

func (l *Live) startTask(ctx context.Context, t *task, now time.Time) {
	run := l.readStreams
	if t.slot.readsUnits() {
		run = l.readUnits
		l.prepareUnitTask(t, now)
	} else {
		l.prepareStreamTask(t, now)
	}
	l.goroutines.Go(func() {
		run(ctx, t)
		select {
		case l.completedTasks <- t:
		case <-ctx.Done():
		}
	})
}

func (l *Live) finishTask(t *task, now time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.scheduler.finish(t.slot, t.queue)
	for _, entry := range t.streams {
		l.finishStreamRead(entry, now)
	}
	if t.slot.readsUnits() {
		l.finishUnitReads(t.slot.job, t.units, now)
	}
}

func (l *Live) applyUpdate(u update, now time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.outbox.Problems = append(l.outbox.Problems, l.pathErrors.apply(&u.Update)...)
	if len(u.Errors) > 0 {
		l.updateDirectoryExclusions(now)
	}
	matches := l.matchChanges(u.Changes)
	for _, i := range slices.Sorted(maps.Keys(u.moves)) {
		l.applyMove(u.Changes[i].File, matches[i], u.moves[i])
	}
	for i, change := range u.Changes {
		if change.New {
			l.migrateEntry(change.File, matches[i], now)
		}
	}
	for i, change := range u.Changes {
		if l.isTailed(matches[i]) {
			l.applyStreamChange(change, matches[i], now)
		} else {
			l.applyUnitChange(change, matches[i], now)
		}
	}
	// Entries are deleted last, since the update may also hold a file under its new name.
	for i, change := range u.Changes {
		if change.Removed && l.isTailed(matches[i]) {
			delete(l.numberedLogs.units, change.Path)
			l.deleteCheckpointIfRemoved(matches[i].Unit)
		}
	}
	if u.Scanned && !l.isScanned {
		l.isScanned = true
		l.pruneCheckpoints()
	}
}

// matchChanges returns the format and the unit of each change.
func (l *Live) matchChanges(changes []watch.Change) []formatMatch {
	matches := make([]formatMatch, len(changes))
	clear(l.numberedLogs.seen)
	for i, change := range changes {
		matches[i], _ = l.matchFormat(change.Path, 0)
		l.numberedLogs.observeFile(change.Path, matches[i], !change.Removed && l.isOld(change.ModTime))
		if change.New {
			l.observeFile(change.File, matches[i])
		}
	}
	for i, change := range changes {
		matches[i].Unit = l.numberedLogs.resolveUnit(change.Path, matches[i])
	}
	return matches
}

func (l *Live) checkpointKey(match formatMatch) string {
	if l.isTailed(match) {
		return checkpointKey(streamKeyPrefix, match.Unit)
	}
	return checkpointKey(unitKeyPrefix, match.Unit)
}

// admitJob returns the job of a new stream or unit, or nil if that would exceed maxStreams or maxJobs.
func (l *Live) admitJob(identity *sourceIdentity, file watch.File, now time.Time) *job {
	exceedsStreams := len(l.streams) >= maxStreams && l.isTailed(identity.formatMatch)
	exceedsJobs := l.scheduler.jobs[identity.job] == nil && len(l.scheduler.activeJobs) >= maxJobs && l.isOld(file.ModTime)
	if !exceedsStreams && !exceedsJobs {
		return l.scheduler.getOrCreateJob(identity.job)
	}
	if now.Sub(l.limitReportedAt) >= maintenanceInterval {
		l.limitReportedAt = now
		l.outbox.Problems = append(l.outbox.Problems, newLimitProblem(file.Path))
	}
	return nil
}

// writeTime returns when a changed file was written. A file server's clock is not trusted for an observed write.
func (l *Live) writeTime(change watch.Change, now time.Time) time.Time {
	if l.isScanned && !change.New && !change.Removed {
		return now
	}
	return change.ModTime
}

// pruneCheckpoints deletes the entries of files that were removed while the daemon was down. It keeps
// them if a root or a mount is unavailable, or if no file was found at all.
func (l *Live) pruneCheckpoints() {
	entries := l.checkpoints.entries
	hasFiles := len(l.scheduler.jobs) > 0
	for _, entry := range entries {
		hasFiles = hasFiles || entry.isClaimed
	}
	if !hasFiles || l.pathErrors.hasUnavailableMount() {
		return
	}
	for key, entry := range entries {
		if !entry.isClaimed {
			l.checkpoints.delete(key)
			l.outbox.setCheckpoint(key, nil)
		}
	}
	l.namer.pruneSubRuns()
}

// send delivers a task's batch, and reports whether ctx is still active.
func (l *Live) send(ctx context.Context, batch Batch) bool {
	if batch.isEmpty() || ctx.Err() != nil {
		return ctx.Err() == nil
	}
	select {
	case l.batches <- batch:
		return true
	case <-ctx.Done():
		return false
	}
}
