package ingest

import (
	"fmt"
	"slices"
	"time"

	"monitord/internal/archive"
	"monitord/internal/profile"
	"monitord/watch"
)

const (
	// renameTimeout is how long a removed file may take to be discovered under another name.
	renameTimeout = time.Second
	// maxRecentFiles bounds the changes that are searched for that name.
	maxRecentFiles = 4096
)

// fileObservation is the state of a file at one time.
type fileObservation struct {
	watch.File
	rank int
	at   time.Time
}

// isRenamedTo reports whether a removed file was renamed, moved or compressed to other. An equal inode
// is insufficient, since that of a deleted file is reused at once.
func (o fileObservation) isRenamedTo(other fileObservation) bool {
	switch {
	case other.Path == o.Path:
		return false
	case other.Path == o.Path+archive.GzipSuffix, other.Path+archive.GzipSuffix == o.Path:
		return true
	case other.Size == o.Size && other.ModTime.Equal(o.ModTime):
		return other.rank == o.rank || other.Inode == o.Inode
	}
	return other.Device == o.Device && other.Inode == o.Inode && other.Size >= o.Size &&
		other.rank == o.rank && other.at.Sub(o.at).Abs() < renameTimeout
}

// unreadRemoval is a whole-file unit that was removed before it was read, and one of its files.
type unreadRemoval struct {
	unit     string
	file     fileObservation
	deadline time.Time
}

// removalTracker distinguishes the units that were deleted unread from those that were renamed.
type removalTracker struct {
	// recentFiles is a ring buffer, whose oldest entry has the index next.
	recentFiles []fileObservation
	next        int
	removals    []unreadRemoval
}

func (t *removalTracker) observeFile(file fileObservation) {
	if len(t.recentFiles) < maxRecentFiles {
		t.recentFiles = append(t.recentFiles, file)
	} else {
		t.recentFiles[t.next], t.next = file, (t.next+1)%maxRecentFiles
	}
}

func (t *removalTracker) add(unit string, file fileObservation, now time.Time) {
	t.removals = append(t.removals, unreadRemoval{unit, file, now.Add(renameTimeout)})
}

// nextDeadline returns when takeProblems may next return a problem, or zero.
func (t *removalTracker) nextDeadline() time.Time {
	if len(t.removals) == 0 {
		return time.Time{}
	}
	return t.removals[0].deadline
}

// takeProblems reports the removed units that were not discovered again within renameTimeout.
func (t *removalTracker) takeProblems(now time.Time) (problems []profile.InputError) {
	const message = "deleted or moved away before it could be read; keep output for longer"
	count := 0
	for ; len(t.removals) > 0 && !t.removals[0].deadline.After(now); t.removals = t.removals[1:] {
		removal := t.removals[0]
		if slices.ContainsFunc(t.recentFiles, removal.file.isRenamedTo) {
			continue
		}
		count++
		if count <= profile.MaxProblems {
			problems = append(problems, profile.InputError{Path: removal.unit, Message: message})
		}
	}
	if omitted := count - len(problems); omitted > 0 {
		problems[len(problems)-1].Message += fmt.Sprintf(" (%d more like it)", omitted)
	}
	return problems
}
