package watch

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"slices"
	"time"

	"monitord/internal/archive"
)

const (
	// sparseDataTimeout is how long NUL bytes may take to be replaced by data.
	sparseDataTimeout = 5 * time.Second
	// IncompleteTimeout is how long an incomplete file may be unchanged before it is reported as truncated.
	IncompleteTimeout = 2 * time.Minute
)

// Cursor is the persistent position of a Follower. The zero value is the start of any stream.
type Cursor struct {
	// Path is the current file, and At the position in its content.
	Path string   `cbor:"Path"`
	At   Position `cbor:"At"`
	// ModTime is that file's modification time at the last read, in epoch nanoseconds.
	ModTime int64 `cbor:"Modified"`
	// ConsumedSize is that file's size if it needs decoding and has been read to its end, or else zero.
	ConsumedSize int64 `cbor:"Spent,omitempty"`
	// First is the file with which the stream began.
	First string `cbor:"First"`
	// Heads holds the head fingerprints of the generations of First that have been read or reported,
	// as 8 hexadecimal digits each.
	Heads string `cbor:"Heads,omitempty"`
}

// FollowState is the result of a Follower's last read.
type FollowState uint8

// The states of a Follower.
const (
	// AtEnd means that all available content has been read.
	AtEnd FollowState = iota
	// Ready means that there may be content to read now.
	Ready
	// Blocked means that later content exists behind NUL bytes or an incomplete archive. Retry later.
	Blocked
	// Truncated means that the last file ends within a compressed block. Retry later.
	Truncated
	// Failed means that the current file cannot be read, for the reason that Err returns. Retry later.
	Failed
)

// Consumer receives the content and the events of a Follower.
type Consumer interface {
	// Framing returns how the content is split.
	Framing() Framing
	// BeforeChunk is called while the Cursor is at the start of the next chunk.
	BeforeChunk()
	// Consume takes a chunk, after the Cursor has passed it. It may call Rewind.
	Consume(chunk Chunk)
	// IsDiscarding reports whether the current content is skipped without being read.
	IsDiscarding() bool
	// IsConfirmed reports whether the content is known to be relevant, so that its loss is reported.
	IsConfirmed() bool
	// OwnsFile reports whether path, which is named as a generation of the current file, belongs to the stream.
	OwnsFile(path string) bool
	// HandleRename reports that the current file's content continues under newPath.
	HandleRename(oldPath, newPath string)
	// HandleReplacement reports that the current file is read from its start, because it has new content.
	HandleReplacement()
	// HandleProblem reports skipped content. isGap is set when that lay between content that is read.
	HandleProblem(path, message string, isGap bool)
}

// Follower reads the files of one stream in order, through rotation, compression, truncation and
// deletion, so that its Consumer receives all content once. It is not safe for concurrent use.
type Follower struct {
	Cursor
	// IsComplete is set by the caller when the files are not expected to grow. An unterminated last
	// line then counts, and nothing is waited for.
	IsComplete bool
	// BytesRead counts the bytes of content that the Consumer has received.
	BytesRead int64

	tree      *Tree
	openFiles *OpenFileCache
	consumer  Consumer
	// files holds the current file, if it still exists, and those after it.
	files       []File
	generations olderGenerations
	// completedFiles holds the files that will not be read again.
	completedFiles []File
	state          FollowState
	err            error
	current        fileReadState
}

// fileReadState is the transient state of reading the current file.
type fileReadState struct {
	decoded *decodedReader
	// partialBytes is the length of the unterminated last line or record.
	partialBytes int64
	// holeSince is when NUL bytes first stopped reading, and holeSize the file's size then.
	// NUL bytes before the offset holeLimit are dropped.
	holeSince           time.Time
	holeSize, holeLimit int64
	// changedAt is when a change of any file was last applied.
	changedAt time.Time
}

// NewFollower returns a Follower at cursor, with no files. openFiles may be nil.
func NewFollower(tree *Tree, openFiles *OpenFileCache, cursor Cursor, consumer Consumer) *Follower {
	return &Follower{Cursor: cursor, tree: tree, openFiles: openFiles, consumer: consumer}
}

// State returns the result of the last read, or Ready after a change.
func (f *Follower) State() FollowState { return f.state }

// Err returns the error of the state Failed.
func (f *Follower) Err() error { return f.err }

// Files returns the current file, if it still exists, and those after it.
func (f *Follower) Files() []File { return f.files }

// PartialBytes returns the length of the unterminated last line or record.
func (f *Follower) PartialBytes() int64 { return f.current.partialBytes }

// TakeCompletedFiles returns the files that were completed since the last call.
func (f *Follower) TakeCompletedFiles() []File {
	files := f.completedFiles
	f.completedFiles = nil
	return files
}

// Apply records a change of one of the stream's files.
func (f *Follower) Apply(change Change) {
	f.current.changedAt = time.Now()
	if change.Path != f.Path && haveSameOriginal(change.Path, f.Path) {
		f.addGeneration(change)
	}
	if f.Path != "" && archive.ComparePaths(change.Path, f.Path) < 0 {
		if !change.Removed {
			f.completedFiles = append(f.completedFiles, change.File)
		}
		return
	}
	index, found := slices.BinarySearchFunc(f.files, change.Path, func(file File, path string) int {
		return archive.ComparePaths(file.Path, path)
	})
	switch {
	case change.Removed && !found:
		return
	case change.Removed: // It stays listed until a read of it fails, which reports any loss.
	case found:
		f.files[index] = change.File
	default:
		f.files = slices.Insert(f.files, index, change.File)
	}
	f.state = Ready
}

// UnreadBytes returns the number of bytes on disk that are still to be read.
func (f *Follower) UnreadBytes() (count int64) {
	for _, file := range f.files {
		count += f.unreadFileBytes(file)
	}
	return count
}

func (f *Follower) unreadFileBytes(file File) int64 {
	switch decoded := f.current.decoded; {
	case file.Path != f.Path:
		return file.Size
	case f.ConsumedSize > 0:
		return max(0, file.Size-f.ConsumedSize)
	case decoded != nil && decoded.source.offset > 0:
		return max(1, file.Size-decoded.source.offset)
	}
	return max(0, file.Size-f.At.Offset)
}

// Read passes content to the Consumer until isEnough returns true or the state is not Ready.
func (f *Follower) Read(isEnough func() bool) {
	f.state, f.err = Ready, nil
	for f.state == Ready && len(f.files) > 0 {
		if isEnough() {
			return
		}
		f.readFile(isEnough)
	}
	if f.state == Ready || f.state == AtEnd {
		f.state = AtEnd
		f.reportLateGenerations()
	}
}

// Rewind moves to the start of the current file.
func (f *Follower) Rewind() { f.seekToFileStart(f.Path) }

func (f *Follower) seekToFileStart(path string) {
	f.Path, f.At, f.ConsumedSize, f.First = path, Position{}, 0, cmp.Or(f.First, path)
	f.current = fileReadState{changedAt: f.current.changedAt}
}

// Release closes the current file and frees its decoder, for a stream that is not expected to grow.
func (f *Follower) Release() {
	f.openFiles.evict(f.Path)
	f.current.decoded = nil
	if f.state == AtEnd {
		f.completedFiles = append(f.completedFiles, f.files...)
	}
}

// SkipFile abandons the current file after the state Failed.
func (f *Follower) SkipFile() { f.files, f.state, f.err = f.files[1:], Ready, nil }

// SkipToEnd moves to the first line within margin bytes of the end of the last file, and returns the
// number of skipped bytes. It does nothing in a file that needs decoding, or that has no lines.
func (f *Follower) SkipToEnd(margin int64) int64 {
	last := len(f.files) - 1
	if last < 0 || f.consumer.Framing().Split != nil {
		return 0
	}
	tail, err := f.tree.openTail(f.files[last].Path, Position{}, Framing{}, nil)
	if err != nil {
		return 0
	}
	defer tail.close()
	tail.size -= margin
	if tail.skipToEnd() != nil {
		return 0
	}
	skipped := f.UnreadBytes() - margin
	f.completedFiles, f.files = append(f.completedFiles, f.files[:last]...), f.files[last:]
	f.seekToFileStart(f.files[0].Path)
	f.At = tail.Position
	return skipped
}

// readFile reads files[0], and removes it from files when it has ended and another follows.
func (f *Follower) readFile(isEnough func() bool) {
	file := f.files[0]
	if file.Path != f.Path {
		f.seekToFileStart(file.Path)
	}
	if modTime := file.ModTime.UnixNano(); modTime != f.ModTime {
		f.ModTime, f.ConsumedSize = modTime, 0
	}
	ended, err := f.readCurrentFile(file, isEnough)
	if isDecompressError(err) {
		f.handleDecompressError(file, err)
		ended, err = true, nil
	}
	switch {
	case errors.Is(err, ErrReplaced):
		if !f.followRename(file) {
			f.drainRotatedFile(file)
			f.Rewind()
			f.consumer.HandleReplacement()
		}
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, ErrNotRegular):
		f.files = f.files[1:]
		if !f.followRename(file) {
			f.drainRotatedFile(file)
		}
	case err != nil:
		f.state, f.err = Failed, err
	case !ended || f.state != Ready:
	case len(f.files) == 1:
		f.state = AtEnd
	default:
		f.completedFiles, f.files = append(f.completedFiles, file), f.files[1:]
	}
}

func isDecompressError(err error) bool {
	_, ok := errors.AsType[DecompressError](err)
	return ok
}

// handleDecompressError waits for the rest of a truncated file, or else skips it.
func (f *Follower) handleDecompressError(file File, err error) {
	switch {
	case f.IsComplete || !errors.Is(err, ErrTruncated) || time.Since(f.current.changedAt) >= IncompleteTimeout:
		f.ConsumedSize, f.current.decoded = file.Size, nil
		f.consumer.HandleProblem(f.Path, fmt.Sprintf("line %d: %v; the rest is skipped", f.At.Lines+1, err), true)
	case len(f.files) == 1:
		f.state = Truncated
	default:
		f.state = Blocked
	}
}

// readCurrentFile reads file until isEnough returns true, and reports whether its available content ended first.
func (f *Follower) readCurrentFile(file File, isEnough func() bool) (ended bool, err error) {
	next, hasNextGeneration := f.nextGeneration()
	if !hasNextGeneration && f.ConsumedSize > 0 && f.ConsumedSize == file.Size {
		return true, nil
	}
	f.ConsumedSize, f.current.decoded = 0, cmp.Or(f.current.decoded, new(decodedReader))
	tail, err := f.tree.openTail(f.Path, f.At, f.consumer.Framing(), f.current.decoded)
	if err != nil {
		return false, err
	}
	isLast := len(f.files) == 1
	tail.holeLimit = f.updateHoleLimit(tail)
	// The next generation may be a copy that holds the rest of an unterminated last line.
	tail.final = !hasNextGeneration && (!isLast || f.IsComplete)
	ended, err = f.readTail(tail, isEnough)
	if hasNextGeneration && (ended && f.state == Ready || isDecompressError(err)) {
		if f.skipDuplicateGeneration(next) {
			ended, err = false, nil
		} else if err == nil {
			tail.final = true
			ended, err = f.readTail(tail, isEnough)
		}
	}
	switch {
	case err != nil:
		tail.close() // drainRotatedFile may need the cached file.
	case (isLast || !ended) && f.Path == file.Path && !f.IsComplete && f.consumer.IsConfirmed():
		f.openFiles.put(f.Path, tail)
	default:
		tail.close()
		f.openFiles.evict(file.Path)
	}
	if ended && tail.isDecoded() && f.current.partialBytes == 0 {
		f.ConsumedSize = file.Size
	}
	return ended, err
}

// updateHoleLimit returns the offset before which NUL bytes are no longer waited for.
func (f *Follower) updateHoleLimit(tail *tailReader) int64 {
	current := &f.current
	if !current.holeSince.IsZero() && time.Since(current.holeSince) >= sparseDataTimeout {
		current.holeLimit, current.holeSince = current.holeSize, time.Time{}
	}
	if f.IsComplete || tail.isDecoded() {
		return math.MaxInt64
	}
	return current.holeLimit
}

// readTail passes chunks to the Consumer until isEnough returns true, and reports whether tail ended first.
func (f *Follower) readTail(tail *tailReader, isEnough func() bool) (ended bool, err error) {
	for !f.consumer.IsDiscarding() {
		f.consumer.BeforeChunk()
		chunk, err := tail.next()
		if err != nil {
			return false, err
		}
		if length := tail.Offset - f.At.Offset; length > 0 {
			f.BytesRead += length
			f.current.holeSince = time.Time{}
		}
		f.At, f.current.partialBytes = tail.Position, 0
		if f.At.Offset >= fingerprintSize && haveSameOriginal(f.Path, f.First) {
			f.recordHead(f.At.Head)
		}
		f.consumer.Consume(chunk)
		if f.At != tail.Position {
			return false, nil // The Consumer has called Rewind.
		}
		if chunk.atHole {
			f.state = Blocked
			if f.current.holeSince.IsZero() {
				f.current.holeSince, f.current.holeSize = time.Now(), tail.size
			}
		}
		if chunk.atEnd {
			f.current.partialBytes = tail.size - tail.Offset
			return true, nil
		}
		if isEnough() {
			return false, nil
		}
	}
	return true, nil
}

// Replay passes the content of path, or of the file that it was rotated to, to consume again. It starts
// at the position from, and stops at endOffset or the end of the file. It returns the position reached.
func (f *Follower) Replay(path string, from Position, endOffset int64, consume func(Chunk) error) (Position, error) {
	f.current.decoded = new(decodedReader)
	framing := f.consumer.Framing()
	tail, err := f.tree.openTail(path, from, framing, f.current.decoded)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, ErrReplaced) {
		tail, _ = f.tree.openRotated(path, from, framing, f.current.decoded)
	}
	if tail == nil {
		return from, err
	}
	defer tail.close()
	tail.final, tail.holeLimit, tail.size = true, math.MaxInt64, min(tail.size, endOffset)
	for {
		chunk, err := tail.next()
		if err == nil && len(chunk.Lines) > 0 {
			err = consume(chunk)
		}
		if err != nil || chunk.atEnd || tail.Offset >= endOffset {
			return tail.Position, err
		}
	}
}
