package ingest

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"hash/fnv"
	"path/filepath"
	"strings"
	"time"

	"monitord/internal/codec"
	"monitord/watch"
)

// The prefixes of checkpoint keys, and what each entry holds.
const (
	streamKeyPrefix = "s/" // a streamCheckpoint
	unitKeyPrefix   = "u/" // a unitCheckpoint, or in state format 1 only its signature
	nameKeyPrefix   = "n/" // the run directory of a job name
	subRunKeyPrefix = "r/" // the primary sub-run of a run directory
	aliasKeyPrefix  = "a/" // the name that a job had before its directory was renamed
	legacyKeyPrefix = "l/" // nothing: the key is a job name of state format 1 that is still in use
)

// moveTimeout is how long a deleted entry can still be matched with a renamed file. It exceeds the
// longest polling interval.
const moveTimeout = 2 * time.Minute

func checkpointKey(prefix, unit string) string {
	sum := sha256.Sum256([]byte(unit))
	return prefix + hex.EncodeToString(sum[:10])
}

// fileRecord identifies one file of a stream or unit across a rename of its directory.
type fileRecord struct {
	// ID is a hash of the base name and the inode, and PathHash one of the whole path.
	ID             uint64 `cbor:"ID"`
	PathHash       uint64 `cbor:"PathHash"`
	DirectoryInode uint64 `cbor:"DirectoryInode"`
	Size           int64  `cbor:"Size"`
	ModTime        int64  `cbor:"ModTime"`
	Job            string `cbor:"Job"`
	// IsLive is set when the file held training output that was not historic.
	IsLive bool `cbor:"IsLive,omitempty"`
}

func newFileRecord(file watch.File) fileRecord {
	return fileRecord{
		ID: hashText(filepath.Base(file.Path)) ^ file.Inode, PathHash: hashText(file.Path),
		DirectoryInode: file.DirectoryInode, Size: file.Size, ModTime: file.ModTime.UnixNano(),
	}
}

func hashText(text string) uint64 {
	hash := fnv.New64a()
	hash.Write([]byte(text))
	return hash.Sum64()
}

// unitCheckpoint is the stored state of a whole-file unit that has been read.
type unitCheckpoint struct {
	// Signature is computeSignature of the files that were read.
	Signature uint64     `cbor:"Signature"`
	File      fileRecord `cbor:"File"`
	// IsExcluded is set when the unit was reported as incomplete or conflicting.
	IsExcluded bool `cbor:"IsExcluded,omitempty"`
}

// checkpointEntry is the in-memory copy of a stream's or a unit's stored state.
type checkpointEntry struct {
	// unitCheckpoint is valid for a unit. For a stream only its File is.
	unitCheckpoint
	// streamState is an encoded streamCheckpoint, or nil for a unit.
	streamState []byte
	// isClaimed is unset for a loaded entry until one of its files is discovered.
	isClaimed bool
	// isMoved is set for a unit that was read under another path, until its signature is updated.
	isMoved bool
}

func (e *checkpointEntry) isLegacy() bool { return e.File == fileRecord{} }

func newStreamEntry(checkpoint *streamCheckpoint) *checkpointEntry {
	state, _ := codec.Marshal(checkpoint) // Numbers and strings always encode.
	return &checkpointEntry{File: checkpoint.File, streamState: state, isClaimed: true}
}

func (e *checkpointEntry) encode() []byte {
	if e.streamState != nil {
		return e.streamState
	}
	state, _ := codec.Marshal(&e.unitCheckpoint) // Numbers and strings always encode.
	return state
}

// decodeStream returns the checkpoint of a stream's entry.
func (e *checkpointEntry) decodeStream() (*streamCheckpoint, error) {
	checkpoint := new(streamCheckpoint)
	return checkpoint, codec.Unmarshal(e.streamState, checkpoint)
}

// checkpointTable holds the entries of all streams and units, by key and by file.
type checkpointTable struct {
	entries map[string]*checkpointEntry
	// byFile maps a fileRecord.ID to its entry, until moveTimeout after the entry's deletion.
	byFile map[uint64]*checkpointEntry
	// deletions lists the deleted entries that byFile may still hold, oldest first.
	deletions []deletedEntry
	// countByJob counts the entries of each job.
	countByJob map[string]int
}

type deletedEntry struct {
	entry     *checkpointEntry
	deletedAt time.Time
}

func newCheckpointTable() *checkpointTable {
	return &checkpointTable{
		entries: map[string]*checkpointEntry{}, byFile: map[uint64]*checkpointEntry{}, countByJob: map[string]int{},
	}
}

// load adds a stored stream or unit entry, and returns it.
func (t *checkpointTable) load(key string, state []byte) (*checkpointEntry, error) {
	const signatureSize = 8
	entry := new(checkpointEntry)
	switch {
	case strings.HasPrefix(key, streamKeyPrefix):
		entry.streamState = append([]byte{}, state...)
		checkpoint, err := entry.decodeStream()
		if err != nil {
			return nil, err
		}
		entry.File = checkpoint.File
	case len(state) == signatureSize:
		entry.Signature = binary.BigEndian.Uint64(state)
	default:
		if err := codec.Unmarshal(state, &entry.unitCheckpoint); err != nil {
			return nil, err
		}
	}
	t.put(key, entry)
	return entry, nil
}

func (t *checkpointTable) put(key string, entry *checkpointEntry) {
	if previous := t.entries[key]; previous != nil && previous.File.ID == entry.File.ID {
		t.decrementCount(previous)
	} else {
		t.delete(key)
	}
	t.entries[key] = entry
	t.countByJob[entry.File.Job]++
	if entry.File.ID != 0 {
		t.byFile[entry.File.ID] = entry
	}
}

func (t *checkpointTable) delete(key string) {
	if entry := t.entries[key]; entry != nil {
		delete(t.entries, key)
		t.decrementCount(entry)
		t.deletions = append(t.deletions, deletedEntry{entry, time.Now()})
	}
}

func (t *checkpointTable) decrementCount(entry *checkpointEntry) {
	t.countByJob[entry.File.Job]--
	if t.countByJob[entry.File.Job] == 0 {
		delete(t.countByJob, entry.File.Job)
	}
}

// expire removes the entries that were deleted more than moveTimeout ago.
func (t *checkpointTable) expire(now time.Time) {
	for len(t.deletions) > 0 && now.Sub(t.deletions[0].deletedAt) > moveTimeout {
		if entry := t.deletions[0].entry; t.byFile[entry.File.ID] == entry {
			delete(t.byFile, entry.File.ID)
		}
		t.deletions[0] = deletedEntry{}
		t.deletions = t.deletions[1:]
	}
}
