package ingest

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"slices"
	"strconv"
	"strings"
	"time"

	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/watch"
)

const (
	// quiescenceDelay is how long a unit must be unchanged before it is read. extendedQuiescenceDelay
	// applies instead when its decoder cannot detect that it is incomplete.
	quiescenceDelay, extendedQuiescenceDelay = 300 * time.Millisecond, 6 * time.Second
	// quiescentFileAge is the age above which a file of the initial scan is read at once.
	quiescentFileAge = time.Minute
	// maxUnitsPerTask and maxTaskDuration bound one task.
	maxUnitsPerTask, maxTaskDuration = 64, time.Second
)

// pendingUnit is a whole-file unit that is still to be read.
type pendingUnit struct {
	unit
	key                           string
	dueAt, firstSeenAt, changedAt time.Time
	// isNew is set when the unit changed after the initial scan.
	isNew bool
	// isDirty is set when the unit changed while inTask was set.
	inTask, isDirty bool
	// lastErr is why the last read failed: profile.ErrIncomplete, an I/O error, or nil.
	lastErr error
	// largest is the unit's largest file, as last observed or when it was removed.
	largest fileObservation
}

func (p *pendingUnit) isIncomplete() bool { return errors.Is(p.lastErr, profile.ErrIncomplete) }

func (p *pendingUnit) isUnreadable() bool { return p.lastErr != nil && !p.isIncomplete() }

func (p *pendingUnit) hasUndeliveredOutput(now time.Time) bool {
	if p.lastErr != nil {
		return p.Rank != profile.Unknown && now.Sub(p.changedAt) < exclusionDelay
	}
	return p.inTask || !p.dueAt.After(now) || p.Rank != profile.Unknown && now.Sub(p.firstSeenAt) < watch.IncompleteTimeout
}

// seriesKey is equal for the profiling windows of one rank.
func (p *pendingUnit) seriesKey() string {
	if p.Rank != profile.Unknown {
		return string(p.Feed) + strconv.Itoa(p.Rank)
	}
	return timestampPattern.ReplaceAllString(p.Unit, "")
}

// wasRemovedUnread reports whether a removed unit held output that was never read. signature is
// that of its last read, or zero.
func (p *pendingUnit) wasRemovedUnread(signature uint64) bool {
	wasRewritten := p.largest.Path == p.Unit && signature != computeSignature([]watch.File{p.largest.File})
	return !p.Ambiguous && p.largest.Size > 0 && (signature == 0 || wasRewritten)
}

func (u *unit) requiredQuiescence() time.Duration {
	switch {
	case u.MarksComplete && !u.NeedsQuiescence && len(u.files) == 1 && u.files[0].Path == u.Unit:
		return 0
	case u.NeedsQuiescence && !u.MarksComplete:
		return extendedQuiescenceDelay
	}
	return quiescenceDelay
}

// applyUnitChange schedules a read of a unit for when it has stopped changing.
func (l *Live) applyUnitChange(change watch.Change, match formatMatch, now time.Time) {
	observation := fileObservation{change.File, match.Rank, now}
	if l.isScanned && !change.Removed {
		l.removals.observeFile(observation)
	}
	p := l.units[match.Unit]
	if p == nil {
		if p = l.addPendingUnit(change, match, now); p == nil {
			return
		}
	}
	if change.Removed {
		p.files = slices.DeleteFunc(p.files, func(file watch.File) bool { return file.Path == change.Path })
		if change.Path == p.largest.Path {
			p.largest.at = now
		}
	} else {
		p.addFile(change.File, match)
		if change.Size >= p.largest.Size || change.Path == p.largest.Path {
			p.largest = observation
		}
	}
	p.dueAt, p.changedAt, p.isNew, p.isDirty = now.Add(p.requiredQuiescence()), now, l.isScanned, p.inTask
	if !l.isScanned && now.Sub(newestModTime(p.files)) > quiescentFileAge {
		p.dueAt = now
	}
	if p.isIncomplete() {
		p.lastErr = nil
	}
	j := l.scheduler.jobs[p.job]
	l.scheduler.recordWrite(&j.unitSlot, change.Device, l.writeTime(change, now))
	if l.checkpoints.entries[p.key] == nil && !change.Removed && !j.announced[p.rankKey()] {
		if j.announced == nil {
			j.announced = map[rankKey]bool{}
		}
		j.announced[p.rankKey()] = true
		l.outbox.Messages = append(l.outbox.Messages, p.announcement(l.isOld(change.ModTime))...)
	}
}

// addPendingUnit returns a new pending unit. It returns nil if the unit is one file that has been
// read, or is beyond the input limits.
func (l *Live) addPendingUnit(change watch.Change, match formatMatch, now time.Time) *pendingUnit {
	key := l.checkpointKey(match)
	if entry := l.checkpoints.entries[key]; entry != nil {
		entry.isClaimed = true
		isSingleFile := match.Unit == change.Path && !change.Removed
		if isSingleFile && !entry.isLegacy() && entry.Signature == computeSignature([]watch.File{change.File}) {
			l.watcher.MarkInactive(change.File)
			return nil
		}
	}
	identity := l.identifySource(change.File, match, change.New)
	j := l.admitJob(&identity, change.File, now)
	if j == nil {
		return nil
	}
	p := &pendingUnit{sourceIdentity: identity, sortKey: windowSortKey(match.Unit), key: key, firstSeenAt: now}
	l.units[match.Unit], j.units, j.isSorted = p, append(j.units, p), false
	return p
}

// readyUnits returns up to limit units that can be read now, in order, and when another is due.
// A window waits for the earlier windows of its rank that are still being written.
func (j *job) readyUnits(now time.Time, limit int) (units []*pendingUnit, next time.Time) {
	if !j.isSorted {
		slices.SortFunc(j.units, func(a, b *pendingUnit) int { return strings.Compare(a.sortKey, b.sortKey) })
		j.isSorted = true
	}
	changingSeries := map[string]bool{}
	for _, p := range j.units {
		switch {
		case len(units) == limit:
			return units, next
		case p.dueAt.After(now):
			next = earliestTime(next, p.dueAt)
			if p.lastErr == nil && now.Sub(p.firstSeenAt) < watch.IncompleteTimeout {
				changingSeries[p.seriesKey()] = true
			}
		case len(changingSeries) == 0 || !changingSeries[p.seriesKey()]:
			units = append(units, p)
		}
	}
	return units, next
}

// nextUnitReadTime returns when one of the job's units is next due, or zero.
func (j *job) nextUnitReadTime(now time.Time) time.Time {
	units, next := j.readyUnits(now, 1)
	if len(units) > 0 {
		return now
	}
	return next
}

func (j *job) pendingUnitBytes() (count int64) {
	for _, p := range j.units {
		if !p.isIncomplete() {
			count += p.size()
		}
	}
	return count
}

// unitRead is a task's copy of a pending unit, and the result of reading it.
type unitRead struct {
	pendingUnit
	original *pendingUnit
	// previous is the unit's entry before the read. It is zero if there is none.
	previous checkpointEntry

	// isDone is set when the unit is no longer pending. entry is then its new entry, or nil if it was removed.
	isDone bool
	entry  *checkpointEntry
	// retryAt is set when the unit must be read again, and err if that is because of an error.
	retryAt time.Time
	err     error
}

// prepareUnitTask gives the job's ready units to t.
func (l *Live) prepareUnitTask(t *task, now time.Time) {
	j, limit := t.slot.job, maxUnitsPerTask
	t.dropsBacklog = t.slot.backlog.shouldDrop(j.pendingUnitBytes(), now, l.Settings.ShedAfter.Duration)
	if t.dropsBacklog {
		limit = len(j.units)
	}
	units, _ := j.readyUnits(now, limit)
	t.units = make([]unitRead, len(units))
	for i, p := range units {
		p.inTask = true
		t.units[i] = unitRead{pendingUnit: *p, original: p}
		t.units[i].files = slices.Clone(p.files)
		if entry := l.checkpoints.entries[p.key]; entry != nil {
			t.units[i].previous = *entry
		}
	}
}

func (l *Live) readUnits(ctx context.Context, t *task) {
	if t.dropsBacklog {
		l.dropUnitBacklog(ctx, t.units)
		return
	}
	startedAt := time.Now()
	for i := range t.units {
		if !l.send(ctx, l.tryReadUnit(ctx, &t.units[i])) || time.Since(startedAt) >= maxTaskDuration {
			return
		}
	}
}

// tryReadUnit reads a unit, unless it is still changing or has been read before.
func (l *Live) tryReadUnit(ctx context.Context, read *unitRead) (batch Batch) {
	observedSignature := computeSignature(read.files)
	if len(read.files) > 0 && observedSignature == read.previous.Signature {
		read.keepEntry(&batch)
		return batch
	}
	err := l.refreshUnitFiles(ctx, &read.unit)
	signature, modTime := computeSignature(read.files), newestModTime(read.files)
	switch {
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		read.retryUnreadable(&batch, err)
	case len(read.files) == 0:
		read.deleteEntry(&batch)
	case signature == read.previous.Signature || read.previous.isMoved:
		read.keepEntry(&batch)
	case signature != observedSignature && read.previous.Signature == 0 && (read.isNew || time.Since(modTime) < quiescentFileAge):
		read.retryAt = time.Now().Add(read.requiredQuiescence())
	default:
		l.decodeLiveUnit(ctx, read, &batch)
	}
	return batch
}

func (l *Live) decodeLiveUnit(ctx context.Context, read *unitRead, batch *Batch) {
	messages, err := l.readUnit(ctx, &read.unit)
	l.bytesRead.Add(read.size())
	now, modTime := time.Now(), newestModTime(read.files)
	_, isIOError := errors.AsType[*fs.PathError](err)
	switch {
	case errors.Is(err, profile.ErrIncomplete) && !read.isIncomplete() && (read.isNew || !l.isOld(modTime)):
		read.retryAt, read.err = now.Add(watch.IncompleteTimeout), err
		return
	case isIOError && !errors.Is(err, fs.ErrNotExist):
		read.retryUnreadable(batch, err)
		return
	case err != nil:
		messages = []model.Message{read.newFailureMessage(err)}
	default:
		messages = l.conflicts.filter(messages, false)
	}
	if len(messages) == 0 && read.wasExcluded() {
		messages = []model.Message{{Source: read.source(read.newOutput())}}
	}
	evidence := freshnessEvidence{modTime: modTime, eventTime: newestEventTime(messages)}
	evidence.isOutput = slices.ContainsFunc(messages, func(m model.Message) bool { return isTrainingOutput(&m) })
	state := model.StreamCaughtUp
	if evidence.isOutput && l.activity.addUnit(read.job, read.size(), evidence.eventTime, read.changedAt, read.isNew) {
		evidence.isGrowing, state = true, model.StreamGrowing
	}
	isHistoric := l.activity.classify(read.job, evidence, now)
	for i := range messages {
		m := &messages[i]
		m.Historic, m.State, m.Age = isHistoric, cmp.Or(m.State, state), l.ageOf(modTime)
	}
	batch.Messages = messages
	read.storeEntry(batch, evidence.isOutput && !isHistoric, len(messages) > 0 && messages[0].State.IsExcluded())
}

func (r *unitRead) wasExcluded() bool { return r.isUnreadable() || r.previous.IsExcluded }

func (r *unitRead) retryUnreadable(batch *Batch, err error) {
	r.retryAt, r.err = nextRetryTime(r.firstSeenAt, time.Now()), err
	if !r.isUnreadable() {
		problem := newUnreadableProblem(r.Unit, err)
		batch.Messages = append(batch.Messages, newExclusionMessage(r.source(r.newOutput()), model.StreamUnreadable, problem))
	}
}

func (r *unitRead) storeEntry(batch *Batch, isLive, isExcluded bool) {
	r.isDone, r.entry = true, &checkpointEntry{Signature: computeSignature(r.files), IsExcluded: isExcluded, isClaimed: true}
	if len(r.files) > 0 {
		// The file with the shortest path is in the directory that is discovered first after a rename.
		r.entry.File = newFileRecord(slices.MinFunc(r.files, func(a, b watch.File) int { return len(a.Path) - len(b.Path) }))
	}
	r.entry.File.Job, r.entry.File.IsLive = r.job, isLive
	batch.setCheckpoint(r.key, r.entry.encode())
}

// keepEntry finishes a unit that has been read before. It stores the entry only if that is outdated.
func (r *unitRead) keepEntry(batch *Batch) {
	if r.previous.isMoved || r.previous.isLegacy() {
		r.storeEntry(batch, r.previous.File.IsLive, r.previous.IsExcluded)
	} else {
		r.isDone, r.entry = true, new(r.previous)
	}
}

func (r *unitRead) deleteEntry(batch *Batch) {
	r.isDone = true
	if r.previous.Signature != 0 {
		batch.setCheckpoint(r.key, nil)
	}
	if r.wasExcluded() {
		batch.Messages = append(batch.Messages, model.Message{Source: r.source(r.newOutput()), State: model.StreamRemoved})
	}
}

func (l *Live) dropUnitBacklog(ctx context.Context, reads []unitRead) {
	var batch Batch
	var skippedBytes int64
	for i := range reads {
		skippedBytes += reads[i].size()
		reads[i].storeEntry(&batch, false, false)
	}
	if len(reads) > 0 {
		batch.Problems = append(batch.Problems, l.recordShedBytes(reads[0].Unit, skippedBytes))
	}
	l.send(ctx, batch)
}

// finishUnitReads takes units back from their task.
func (l *Live) finishUnitReads(j *job, reads []unitRead, now time.Time) {
	for i := range reads {
		read, p := &reads[i], reads[i].original
		if read.isDone || !read.retryAt.IsZero() {
			l.applyUnitRead(j, read, now)
		}
		p.inTask, p.isDirty = false, false
	}
	j.units = slices.DeleteFunc(j.units, func(p *pendingUnit) bool { return l.units[p.Unit] != p })
}

func (l *Live) applyUnitRead(j *job, read *unitRead, now time.Time) {
	p := read.original
	switch {
	case read.entry != nil:
		l.checkpoints.put(p.key, read.entry)
		j.deliveredAt = now
	case read.isDone:
		l.checkpoints.delete(p.key)
		if !p.isDirty && p.wasRemovedUnread(read.previous.Signature) {
			l.removals.add(p.Unit, p.largest, now)
		}
	}
	p.lastErr = read.err
	if p.isIncomplete() && p.isDirty {
		p.lastErr = nil
	}
	if p.isUnreadable() {
		l.pathErrors.setFileError(p.Unit, p.lastErr)
	} else {
		l.pathErrors.setFileError(p.Unit, nil)
	}
	switch {
	case p.isDirty:
	case read.isDone:
		delete(l.units, p.Unit)
		for _, file := range read.files {
			l.watcher.MarkInactive(file)
		}
	default:
		p.unit, p.dueAt = read.unit, read.retryAt
	}
}
