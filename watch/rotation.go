package watch

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"monitord/internal/archive"
)

// A file's generations are the names that rotation and compression give it: train.log.2.gz,
// train.log.1, train.log.gz. They are read oldest first. Content moves between them, and can be in
// two at once, so a Follower identifies it by the fingerprints of its Position and not by a name.

const (
	// maxHeads bounds Cursor.Heads. Further generations are assumed to be copies.
	maxHeads = 64
	// maxRotationCandidates bounds the files that are searched for rotated content.
	maxRotationCandidates = 32
)

// olderGenerations holds the generations that precede the current file.
type olderGenerations struct {
	files map[string]File
	// unchecked holds the paths of those that changed since reportLateGenerations.
	unchecked map[string]bool
}

func haveSameOriginal(a, b string) bool {
	return a == b || archive.Parse(a).Original == archive.Parse(b).Original
}

// IsOutOfOrder reports whether a new file precedes the current one, and is no generation of one that was read.
func (f *Follower) IsOutOfOrder(path string) bool {
	if original := archive.Parse(path).Original; original != path {
		return archive.CompareNatural(original, archive.Parse(f.First).Original) < 0
	}
	return f.Path != "" && archive.ComparePaths(path, f.Path) < 0
}

// addGeneration records a change of another generation of the current file, which may have been renamed to it.
func (f *Follower) addGeneration(change Change) {
	delete(f.generations.files, change.Path)
	if change.Removed {
		return
	}
	if archive.ComparePaths(change.Path, f.Path) < 0 {
		if f.generations.files == nil {
			f.generations = olderGenerations{map[string]File{}, map[string]bool{}}
		}
		f.generations.files[change.Path], f.generations.unchecked[change.Path] = change.File, true
	}
	if len(f.files) == 0 || f.files[0].Path != f.Path {
		f.Apply(Change{Path: f.Path, Size: f.ConsumedSize, ModTime: time.Unix(0, f.ModTime)})
	}
}

// recordHead adds head to Heads, and reports whether it is certainly new.
func (f *Follower) recordHead(head uint32) bool {
	text := fmt.Sprintf("%08x", head)
	if len(f.Heads) >= maxHeads*len(text) || strings.Contains(f.Heads, text) {
		return false
	}
	f.Heads += text
	return true
}

// reportLateGenerations reports the older generations that are no copy of one that was read.
// Reading them now would look like a restart of the job.
func (f *Follower) reportLateGenerations() {
	defer clear(f.generations.unchecked)
	if len(f.generations.unchecked) == 0 || !f.consumer.IsConfirmed() || !haveSameOriginal(f.Path, f.First) {
		return
	}
	if head, ok := f.tree.readHeadFingerprint(f.Path); ok {
		f.recordHead(head)
	}
	for _, path := range slices.Sorted(maps.Keys(f.generations.unchecked)) {
		if head, ok := f.tree.readHeadFingerprint(path); ok && f.recordHead(head) {
			const format = "appeared after the later %s had been read, and is skipped; monitord analyze reads both"
			f.consumer.HandleProblem(path, fmt.Sprintf(format, filepath.Base(f.Path)), false)
		}
	}
}

// nextGeneration returns the next generation of files[0] that is not empty.
func (f *Follower) nextGeneration() (File, bool) {
	for len(f.files) > 1 && haveSameOriginal(f.files[0].Path, f.files[1].Path) {
		if f.files[1].Size > 0 {
			return f.files[1], true
		}
		f.files = slices.Delete(f.files, 1, 2) // It is listed again when it grows.
	}
	return File{}, false
}

// skipDuplicateGeneration reports whether next is a copy of the current file. Reading then
// continues in the longer of the two.
func (f *Follower) skipDuplicateGeneration(next File) bool {
	if f.At.Offset == 0 && f.current.partialBytes > 0 {
		return false
	}
	decoded := new(decodedReader)
	tail, err := f.tree.openTail(next.Path, f.At, Framing{}, decoded)
	switch {
	case err == nil:
		tail.close()
		f.completedFiles, f.files = append(f.completedFiles, f.files[0]), f.files[1:]
		f.rename(next.Path, decoded)
	case errors.Is(err, fs.ErrNotExist) && next.Path+archive.GzipSuffix == f.Path,
		errors.Is(err, ErrReplaced) && f.tree.isPrefixOf(next.Path, f.Path):
		f.files = slices.Delete(f.files, 1, 2)
	default:
		return false
	}
	return true
}

// followRename continues in the generation that now holds the content of file, and reports whether there is one.
func (f *Follower) followRename(file File) bool {
	decoded := new(decodedReader)
	tail, path := f.tree.openRotated(f.Path, f.At, Framing{}, decoded)
	if tail == nil {
		return false
	}
	tail.close()
	if !haveSameOriginal(path, f.Path) || !f.consumer.OwnsFile(path) {
		return false
	}
	f.rename(path, decoded)
	files := slices.Concat([]File{{Path: path, ModTime: file.ModTime}}, slices.Collect(maps.Values(f.generations.files)), f.files)
	f.files, f.generations.files = nil, nil
	for _, file := range files {
		f.Apply(Change{File: file})
	}
	return true
}

// rename keeps the current position, in a file with the same content.
func (f *Follower) rename(path string, decoded *decodedReader) {
	f.consumer.HandleRename(f.Path, path)
	f.openFiles.evict(f.Path)
	f.Path, f.ConsumedSize, f.current.decoded = path, 0, decoded
}

// drainRotatedFile reads the rest of a file that was deleted or renamed, or reports its loss.
func (f *Follower) drainRotatedFile(file File) {
	if f.consumer.IsDiscarding() {
		return
	}
	framing := f.consumer.Framing()
	tail := f.openFiles.openTail(f.Path, f.At, framing)
	if tail == nil {
		tail, _ = f.tree.openRotated(f.Path, f.At, framing, nil)
	}
	if tail != nil {
		defer tail.close()
		tail.final, tail.holeLimit = true, math.MaxInt64
		if _, err := f.readTail(tail, func() bool { return false }); err == nil {
			return
		}
	}
	if f.consumer.IsConfirmed() && f.unreadFileBytes(file) > f.current.partialBytes {
		const format = "line %d: deleted or overwritten before the rest was read"
		f.consumer.HandleProblem(f.Path, fmt.Sprintf(format, f.At.Lines+1), true)
	}
}

// openRotated finds the file that holds the content of path after a rename, a compression, or a
// copy and truncation. It returns a nil tail if there is none.
func (t *Tree) openRotated(path string, at Position, framing Framing, decoded *decodedReader) (*tailReader, string) {
	directory, name := filepath.Split(path)
	candidates := []string{name + archive.GzipSuffix}
	if at.Offset > 0 { // Any file would match at offset 0.
		candidates = listRotationCandidates(directory, name)
	}
	for _, candidate := range candidates[:min(len(candidates), maxRotationCandidates)] {
		if tail, err := t.openTail(directory+candidate, at, framing, decoded); err == nil {
			return tail, directory + candidate
		}
	}
	return nil, ""
}

// listRotationCandidates returns the generations of name, newest first, and then the other files with its stem.
func listRotationCandidates(directory, name string) []string {
	entries, _ := os.ReadDir(directory) // An unreadable directory has no candidates.
	original := archive.Parse(name).Original
	stem := strings.TrimSuffix(original, filepath.Ext(original))
	var generations, others []string
	for _, entry := range entries {
		switch other := entry.Name(); {
		case other == name || !strings.HasPrefix(other, stem) || !entry.Type().IsRegular():
		case archive.Parse(other).Original == original:
			generations = append(generations, other)
		default:
			others = append(others, other)
		}
	}
	slices.SortFunc(generations, func(a, b string) int { return archive.Parse(b).Compare(archive.Parse(a)) })
	return append(generations, others...)
}

// MatchesPosition reports whether the file at path has the fingerprints of the position at.
func (t *Tree) MatchesPosition(path string, at Position) bool {
	tail, err := t.openTail(path, at, Framing{}, nil)
	if err == nil {
		tail.close()
	}
	return err == nil
}

// isPrefixOf reports whether the content of the uncompressed file at path is a prefix of that of other.
func (t *Tree) isPrefixOf(path, other string) bool {
	tail, err := t.openTail(path, Position{}, Framing{}, nil)
	if err != nil {
		return false
	}
	defer tail.close()
	return tail.skipToEnd() == nil && t.MatchesPosition(other, tail.Position)
}

// readHeadFingerprint returns the fingerprint of the first fingerprintSize bytes of content, if there are as many.
func (t *Tree) readHeadFingerprint(path string) (head uint32, ok bool) {
	tail, err := t.openTail(path, Position{}, Framing{}, nil)
	if err != nil {
		return 0, false
	}
	defer tail.close()
	head, _, err = tail.computeFingerprints(fingerprintSize)
	return head, err == nil
}
