package ingest

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"monitord/internal/archive"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/watch"
)

// streamIdleTimeout is how long an unchanged stream stays in memory.
const streamIdleTimeout = 5 * time.Minute

// streamEntry is the scheduling state of a live stream. While inTask is set, stream and checkpoint belong to a task.
type streamEntry struct {
	stream *stream
	// checkpoint is the entry that the last task sent, or nil if it sent none.
	checkpoint *checkpointEntry
	job        *job
	// unit is the name under which the stream was discovered, and key its checkpoint key.
	unit, key string
	// changes holds the changes that the stream has not received yet, by path.
	changes       map[string]observedChange
	isDue, inTask bool
	// retryAt is when to read without a change, or zero. excludedAt is since when the stream has been unreadable.
	retryAt, changedAt, excludedAt time.Time
	// inUnreadableDirectory is set while a directory above the stream cannot be polled.
	inUnreadableDirectory bool

	// The rest is a copy of the stream's state after its last task.
	source                            model.Source
	isStarted, isConfirmed, isBlocked bool
	unreadBytes                       int64
}

// observedChange is a change, and when it was discovered. That is zero during the initial scan.
type observedChange struct {
	watch.Change
	discoveredAt time.Time
}

func (e *streamEntry) hasUndeliveredOutput() bool {
	return (e.isConfirmed || !e.isStarted) && (e.isDue || e.inTask || e.isBlocked)
}

func (e *streamEntry) copyStreamState() {
	s := e.stream
	e.source, e.isStarted, e.isConfirmed = s.currentSource(), s.isStarted(), s.IsConfirmed()
	e.source.Unit = cmp.Or(s.FormerUnit, e.source.Unit)
	e.isBlocked = s.follower.State() == watch.Blocked
	e.unreadBytes = max(0, s.unreadBytes()-s.follower.PartialBytes())
}

// openStream creates a stream, at its checkpoint if it has one. It returns nil beyond the input limits.
func (l *Live) openStream(change watch.Change, match formatMatch, now time.Time) *streamEntry {
	key := l.checkpointKey(match)
	checkpoint, stored := new(streamCheckpoint), l.checkpoints.entries[key]
	if stored != nil {
		checkpoint, _ = stored.decodeStream() // It was encoded or validated by this process.
		stored.isClaimed = true
	}
	s := &stream{
		reader: l.reader, sourceIdentity: l.identifySource(change.File, match, change.New),
		streamProgress: checkpoint.streamProgress, suspended: checkpoint.Resume, growth: &streamGrowth{isClassified: stored != nil},
	}
	s.follower = watch.NewFollower(l.tree, &l.openFiles, checkpoint.Cursor, s)
	if stored != nil && l.isScanned {
		// The stream was evicted or moved while its files were watched.
		s.growth.wasCaughtUp, s.growth.meter.isProven = true, true
	}
	if s.allocation != nil && checkpoint.Allocation != nil {
		s.job = l.allocations.restore(s.allocation, checkpoint.Allocation)
	}
	j := l.admitJob(&s.sourceIdentity, change.File, now)
	if j == nil {
		l.allocations.release(match.Unit)
		return nil
	}
	if stored == nil {
		l.outbox.Messages = append(l.outbox.Messages, s.announcement(l.isOld(change.ModTime))...)
	}
	entry := &streamEntry{stream: s, job: j, unit: match.Unit, key: key}
	entry.copyStreamState()
	l.streams[match.Unit], j.streams[match.Unit] = entry, entry
	return entry
}

func (l *Live) applyStreamChange(change watch.Change, match formatMatch, now time.Time) {
	l.updateFileCount(change, match.Unit)
	entry := l.streams[match.Unit]
	if entry == nil && !change.Removed {
		entry = l.openStream(change, match, now)
	}
	if entry == nil {
		return
	}
	if entry.changes == nil {
		entry.changes = map[string]observedChange{}
	}
	observed := observedChange{Change: change}
	if l.isScanned {
		observed.discoveredAt = now
	}
	previous, isPending := entry.changes[change.Path]
	observed.New = change.New && l.isScanned || previous.New
	if change.Removed && isPending && !previous.Removed {
		observed = previous // The failed read reports what was lost.
	}
	entry.changes[change.Path], entry.isDue, entry.changedAt = observed, true, now
	l.scheduler.recordWrite(&entry.job.streamSlot, change.Device, l.writeTime(change, now))
}

func (l *Live) updateFileCount(change watch.Change, unit string) {
	switch {
	case change.New:
		l.fileCounts[unit]++
	case change.Removed && l.fileCounts[unit] > 1:
		l.fileCounts[unit]--
	case change.Removed:
		delete(l.fileCounts, unit)
	}
}

// hasStream reports whether unit is in memory or has a checkpoint.
func (l *Live) hasStream(unit string) bool {
	return l.streams[unit] != nil || l.checkpoints.entries[checkpointKey(streamKeyPrefix, unit)] != nil
}

// deleteCheckpointIfRemoved deletes the entry of a stream that is not in memory and has no file left.
func (l *Live) deleteCheckpointIfRemoved(unit string) {
	if _, isUnreachable := l.pathErrors.findDirectoryError(unit); isUnreachable || l.streams[unit] != nil || l.fileCounts[unit] > 0 {
		return
	}
	key := checkpointKey(streamKeyPrefix, unit)
	l.checkpoints.delete(key)
	l.allocations.release(unit)
	l.outbox.setCheckpoint(key, nil)
}

// nextStreamReadTime returns when one of the job's streams is next due, or zero.
func (j *job) nextStreamReadTime(now time.Time) (next time.Time) {
	for _, entry := range j.streams {
		if entry.isDue {
			return now
		}
		next = earliestTime(next, entry.retryAt)
	}
	return next
}

// prepareStreamTask gives the job's due streams to t.
func (l *Live) prepareStreamTask(t *task, now time.Time) {
	var backlogBytes int64
	for _, entry := range t.slot.job.streams {
		if entry.isDue || !entry.retryAt.IsZero() && !entry.retryAt.After(now) {
			l.applyPendingChanges(entry)
			entry.isDue, entry.inTask, entry.unreadBytes = false, true, entry.stream.unreadBytes()
			t.streams = append(t.streams, entry)
			backlogBytes += entry.unreadBytes
		}
	}
	slices.SortFunc(t.streams, func(a, b *streamEntry) int { return strings.Compare(a.unit, b.unit) })
	t.dropsBacklog = t.slot.backlog.shouldDrop(backlogBytes, now, l.Settings.ShedAfter.Duration)
}

func (l *Live) applyPendingChanges(entry *streamEntry) {
	s, isReported := entry.stream, false
	for _, path := range slices.SortedFunc(maps.Keys(entry.changes), archive.ComparePaths) {
		change := entry.changes[path]
		if change.New && !change.Removed && !isReported && s.follower.IsOutOfOrder(path) {
			isReported = true
			const message = "appeared after later files of its rank had been read; it and any like it are skipped"
			l.outbox.Messages = append(l.outbox.Messages,
				model.Message{Source: entry.source, Historic: s.Historic, Problems: []profile.InputError{{Path: path, Message: message}}})
		}
		if !change.discoveredAt.IsZero() {
			s.growth.recordChange(change.File, change.discoveredAt)
		}
		s.follower.IsComplete = false
		s.applyChange(change.Change)
	}
	entry.changes, s.hasMore = nil, true
}

// readStreams reads one batch of each stream of t that is not ahead of the others.
func (l *Live) readStreams(ctx context.Context, t *task) {
	if t.dropsBacklog {
		l.dropStreamBacklog(ctx, t)
		return
	}
	streams, entries := make([]*stream, len(t.streams)), make(map[*stream]*streamEntry, len(t.streams))
	for i, entry := range t.streams {
		streams[i], entries[entry.stream] = entry.stream, entry
	}
	l.prepareBacklog(streams)
	var batch Batch
	for _, s := range t.slot.job.selectStreams(streams) {
		bytesBefore, cursor, progress := s.follower.BytesRead, s.follower.Cursor, s.streamProgress
		messages := s.readBatch()
		l.bytesRead.Add(s.follower.BytesRead - bytesBefore)
		if s.firstBatch == nil && (len(messages) > 0 || s.follower.Cursor != cursor || s.streamProgress != progress) {
			batch.Messages = append(batch.Messages, messages...)
			entries[s].addCheckpoint(&batch)
		}
	}
	l.send(ctx, batch)
}

// selectStreams returns the streams to read now: those with little unread data, and those that each feed's pacer selects.
func (j *job) selectStreams(streams []*stream) (selected []*stream) {
	byFeed := map[profile.Feed][]*stream{}
	for _, s := range selectEarliestPhases(streams) {
		if s.unreadBytes() <= minReadBytes && s.firstBatch == nil {
			selected = append(selected, s)
		} else {
			byFeed[s.Feed] = append(byFeed[s.Feed], s)
		}
	}
	for feed, feedStreams := range byFeed {
		if j.pacers == nil {
			j.pacers = map[profile.Feed]*pacer{}
		}
		if j.pacers[feed] == nil {
			j.pacers[feed] = new(pacer)
		}
		selected = append(selected, j.pacers[feed].selectStreams(feedStreams)...)
	}
	sortByReadPhase(selected)
	return selected
}

func (e *streamEntry) addCheckpoint(batch *Batch) {
	e.checkpoint = newStreamEntry(e.stream.buildCheckpoint())
	batch.setCheckpoint(e.key, e.checkpoint.streamState)
}

// dropStreamBacklog skips the unread records of t's streams. Logs are never skipped.
func (l *Live) dropStreamBacklog(ctx context.Context, t *task) {
	var batch Batch
	var skippedBytes int64
	for _, entry := range t.streams {
		s := entry.stream
		if s.out == nil || s.firstBatch != nil || s.aggregator.RecordCount() == 0 {
			continue
		}
		if count := s.skipToEnd(0); count > 0 {
			skippedBytes += count
			entry.addCheckpoint(&batch)
		}
	}
	if skippedBytes > 0 {
		batch.Problems = append(batch.Problems, l.recordShedBytes(t.streams[0].unit, skippedBytes))
	}
	l.send(ctx, batch)
}

// finishStreamRead takes a stream back from its task.
func (l *Live) finishStreamRead(entry *streamEntry, now time.Time) {
	s := entry.stream
	if entry.checkpoint != nil {
		l.checkpoints.put(entry.key, entry.checkpoint)
	}
	for _, file := range s.follower.TakeCompletedFiles() {
		l.watcher.MarkInactive(file)
	}
	entry.checkpoint, entry.inTask, entry.isDue, entry.retryAt = nil, false, entry.isDue || s.hasMore, time.Time{}
	entry.copyStreamState()
	l.pathErrors.setFileError(entry.unit, s.readErr)
	switch {
	case s.readErr != nil:
		entry.excludedAt = earliestTime(entry.excludedAt, now)
	case !entry.inUnreadableDirectory:
		entry.excludedAt = time.Time{}
		if entry.isConfirmed {
			entry.job.deliveredAt = now
		}
	}
	if s.watermark > 0 || s.singleHostJob == "" {
		l.moveStream(entry, entry.source.Job)
	}
	if entry.isDue {
		return
	}
	entry.retryAt = s.nextReadTime(entry.changedAt, now)
	if entry.retryAt.IsZero() && (s.Ended || s.Unrecognized) {
		l.evictStream(entry)
	}
}

// moveStream gives a stream to the job that its data has shown it to belong to.
func (l *Live) moveStream(entry *streamEntry, name string) {
	from := entry.job
	if from.name == name {
		return
	}
	delete(from.streams, entry.unit)
	from.pacers = nil // One may point to the stream.
	entry.job = l.scheduler.getOrCreateJob(name)
	entry.job.streams[entry.unit] = entry
	l.scheduler.recordWrite(&entry.job.streamSlot, from.device, from.writtenAt)
}

// evictStream keeps only the checkpoint of a stream, and not that if its files have been removed.
func (l *Live) evictStream(entry *streamEntry) {
	delete(l.streams, entry.unit)
	delete(entry.job.streams, entry.unit)
	l.scheduler.markDirty(&entry.job.streamSlot)
	l.deleteCheckpointIfRemoved(entry.unit)
}

// evictIdleStreams frees the streams that have not changed for streamIdleTimeout. One that cannot be
// read is only suspended, so that it is retried.
func (l *Live) evictIdleStreams(now time.Time) {
	for _, entry := range l.streams {
		switch {
		case entry.inTask || entry.isDue || now.Sub(entry.changedAt) < streamIdleTimeout:
		case entry.retryAt.IsZero() && !entry.inUnreadableDirectory:
			l.evictStream(entry)
		default:
			entry.stream.suspend()
		}
	}
}

// updateDirectoryExclusions excludes the streams in directories that cannot be polled, and includes them again.
func (l *Live) updateDirectoryExclusions(now time.Time) {
	for _, entry := range l.streams {
		problem, isUnreadable := l.pathErrors.findDirectoryError(entry.unit)
		if isUnreadable == entry.inUnreadableDirectory {
			continue
		}
		entry.inUnreadableDirectory = isUnreadable
		if _, hasReadError := l.pathErrors.files[entry.unit]; hasReadError {
			continue
		}
		message := model.Message{Source: entry.source, State: model.StreamCaughtUp}
		entry.excludedAt = time.Time{}
		if isUnreadable {
			message.State, message.StateCause = model.StreamUnreadable, problem.Path+": "+problem.Message
			entry.excludedAt = now
		}
		if entry.isConfirmed {
			l.outbox.Messages = append(l.outbox.Messages, message)
		}
	}
}
