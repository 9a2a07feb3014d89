package ingest

import (
	"path/filepath"
	"strings"
	"time"

	"monitord/internal/profile"
	"monitord/watch"
)

// jobAliases keeps the name of a job whose directory was renamed, so that its alerts continue.
type jobAliases struct {
	// formerNames maps the name that a path gives to the name in use, and pathNames is its inverse.
	formerNames, pathNames map[string]string
	// persist stores a checkpoint entry, or deletes it if value is nil.
	persist func(key string, value []byte)
}

func newJobAliases() *jobAliases {
	return &jobAliases{formerNames: map[string]string{}, pathNames: map[string]string{}, persist: func(string, []byte) {}}
}

func (a *jobAliases) resolve(pathName string) string {
	if formerName, ok := a.formerNames[pathName]; ok {
		return formerName
	}
	return pathName
}

func (a *jobAliases) add(pathName, formerName string) {
	a.release(formerName)
	if pathName != formerName {
		a.formerNames[pathName], a.pathNames[formerName] = formerName, pathName
		a.persist(aliasKeyPrefix+pathName, []byte(formerName))
	}
}

// release removes the alias that uses name, if there is one.
func (a *jobAliases) release(name string) {
	if pathName, ok := a.pathNames[name]; ok {
		delete(a.pathNames, name)
		delete(a.formerNames, pathName)
		a.persist(aliasKeyPrefix+pathName, nil)
	}
}

// findMoves returns the entries of the new files in changes that were read under another path, by
// index in changes. It reads files, so the caller must not hold l.mu.
func (l *Live) findMoves(changes []watch.Change) map[int]checkpointEntry {
	moves := map[int]checkpointEntry{}
	l.mu.Lock()
	for i, change := range changes {
		if !change.New {
			continue
		}
		record := newFileRecord(change.File)
		entry := l.checkpoints.byFile[record.ID]
		if entry == nil || entry.File.PathHash == record.PathHash {
			continue
		}
		isUnchanged := record.Size == entry.File.Size && record.ModTime == entry.File.ModTime
		if isUnchanged || entry.streamState != nil && record.Size > entry.File.Size && entry.File.Size > 0 {
			moves[i] = *entry
		}
	}
	l.mu.Unlock()
	for i, entry := range moves {
		if entry.streamState == nil || changes[i].Size == entry.File.Size {
			continue
		}
		// An inode is reused after a deletion, so a file that has grown must also have the same content.
		checkpoint, err := entry.decodeStream()
		if err != nil || checkpoint.At.Offset == 0 || !l.tree.MatchesPosition(changes[i].Path, checkpoint.At) {
			delete(moves, i)
		}
	}
	return moves
}

// applyMove continues a stream or unit from the entry of its former path. If the file's directory
// was renamed, and not the file alone, the job keeps its name.
func (l *Live) applyMove(file watch.File, match formatMatch, former checkpointEntry) {
	key := l.checkpointKey(match)
	if l.streams[match.Unit] != nil || l.isTailed(match) != (former.streamState != nil) {
		return
	}
	identity, request := l.locateSource(file, match)
	pathName := identity.job
	entry := &former
	entry.isMoved, entry.isClaimed = true, true
	if former.streamState != nil {
		checkpoint, err := former.decodeStream()
		if err != nil {
			return
		}
		if request != nil && checkpoint.Allocation != nil && checkpoint.Allocation.Placement != placedAsAttempt {
			pathName = request.separateJob
		}
		if match.Feed.Info().Payload == profile.LogEntries && checkpoint.FormerUnit == "" {
			// The engine takes steps from one log of a job at a time, and identifies it by its unit.
			checkpoint.FormerUnit = filepath.Join(filepath.Dir(checkpoint.Path), filepath.Base(match.Unit))
		}
		checkpoint.changeDirectory(filepath.Dir(file.Path))
		checkpoint.File.PathHash = hashText(file.Path)
		entry = newStreamEntry(checkpoint)
		l.outbox.setCheckpoint(key, entry.streamState)
	}
	l.checkpoints.put(key, entry)
	isRenamedDirectory := file.DirectoryInode == former.File.DirectoryInode
	if isRenamedDirectory && (pathName == former.File.Job || !l.activity.hasJob(pathName)) {
		l.aliases.add(pathName, former.File.Job)
	}
}

// changeDirectory replaces the directory of each path in the checkpoint.
func (c *streamCheckpoint) changeDirectory(directory string) {
	paths := []*string{&c.Path, &c.First, &c.SparseWarningPath, &c.LossPath}
	if c.Resume != nil {
		paths = append(paths, &c.Resume.From.Path, &c.Resume.Current.Path)
		for i := range c.Resume.Paths {
			paths = append(paths, &c.Resume.Paths[i])
		}
	}
	for _, path := range paths {
		if *path != "" {
			*path = filepath.Join(directory, filepath.Base(*path))
		}
	}
}

// loadJobName restores an alias or a legacy name. It ignores other keys.
func (l *Live) loadJobName(key string, value []byte) {
	if pathName, ok := strings.CutPrefix(key, aliasKeyPrefix); ok {
		l.aliases.formerNames[pathName], l.aliases.pathNames[string(value)] = string(value), pathName
	}
	if name, ok := strings.CutPrefix(key, legacyKeyPrefix); ok {
		l.legacyNames[name] = true
	}
}

// expireJobNames removes the aliases of jobs without files, and the legacy names of jobs without recent output.
func (l *Live) expireJobNames(now time.Time) {
	l.activity.expire(now)
	for name := range l.aliases.pathNames {
		if l.checkpoints.countByJob[name] == 0 {
			l.aliases.release(name)
		}
	}
	for name := range l.legacyNames {
		if !l.activity.hasJob(name) {
			delete(l.legacyNames, name)
			l.outbox.setCheckpoint(legacyKeyPrefix+name, nil)
		}
	}
}
