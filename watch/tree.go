package watch

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

// Reasons for which a path is not read.
var (
	ErrOutsideRoots = errors.New("a link that leads out of the watched directories; name its target as a directory to read it")
	ErrNotRegular   = errors.New("not a regular file")
)

// File is the last known state of a selected regular file.
type File struct {
	// Root is the watched directory or file that Path was found under. Both are absolute.
	Root, Path string
	Size       int64
	ModTime    time.Time
	// Device identifies the file system. Inode survives a rename, but is reused after a deletion.
	Device, Inode uint64
	// DirectoryInode is the inode of the directory that holds the file, or zero for a root.
	DirectoryInode uint64
}

// Tree holds the roots, and the filter on the paths under them. It is safe for concurrent use.
type Tree struct {
	roots    []string
	settings Settings
	exclude  patterns
	// skippedPaths holds the paths that a scan does not enter: those passed to NewTree as skip, and the roots,
	// which are scanned separately.
	skippedPaths  map[string]bool
	matchesFormat func(path string) bool
}

// NewTree does no I/O. A root is a directory, a file, or a symbolic link to one. matchesFormat is called
// concurrently with each file's absolute path, before any stat or open. The directories in skip are never
// entered.
func NewTree(roots []string, s Settings, matchesFormat func(path string) bool, skip ...string) (*Tree, error) {
	if err := s.Validate(); err != nil {
		return nil, err
	}
	t := &Tree{settings: s, exclude: s.excludes(), skippedPaths: map[string]bool{}, matchesFormat: matchesFormat}
	for i, path := range slices.Concat(roots, skip) {
		abs, err := filepath.Abs(path)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		if i < len(roots) && !t.skippedPaths[abs] {
			t.roots = append(t.roots, abs)
		}
		t.skippedPaths[abs] = true
	}
	return t, nil
}

// Roots returns the absolute roots, without duplicates.
func (t *Tree) Roots() []string { return t.roots }

// IsWithin reports whether path is dir or lies under it. The comparison is lexical.
func IsWithin(dir, path string) bool {
	_, ok := relativePath(dir, path)
	return ok
}

func relativePath(dir, path string) (rel string, ok bool) {
	if dir == path {
		return ".", true
	}
	return strings.CutPrefix(path, strings.TrimSuffix(dir, "/")+"/")
}

func (t *Tree) isExcluded(root, path string, isDir bool) bool {
	rel, _ := relativePath(root, path)
	return t.skippedPaths[path] || t.exclude.match(path, rel, isDir)
}

func (t *Tree) isSelected(root, path string) bool {
	if !t.matchesFormat(path) || t.isExcluded(root, path, false) {
		return false
	}
	rel, _ := relativePath(root, path)
	return len(t.settings.Include) == 0 || patterns(t.settings.Include).matchWithin(path, rel)
}

// findRoot returns the innermost root that holds path.
func (t *Tree) findRoot(path string) (root, rel string) {
	for _, r := range t.roots {
		if below, ok := relativePath(r, path); ok && len(r) > len(root) {
			root, rel = r, below
		}
	}
	return root, rel
}

// Open opens a regular file for reading. It follows no link out of the root
// that holds path, and never waits for a FIFO's writer.
func (t *Tree) Open(path string) (*os.File, error) {
	file, err := t.open(filepath.Clean(path))
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: UnwrapPathError(err)}
	}
	return file, nil
}

// CheckReadable returns the error that Open would.
func (t *Tree) CheckReadable(path string) error {
	file, err := t.Open(path)
	if err != nil {
		return err
	}
	return file.Close()
}

func (t *Tree) open(path string) (*os.File, error) {
	const flags = os.O_RDONLY | syscall.O_NONBLOCK | syscall.O_NOCTTY
	root, rel := t.findRoot(path)
	if root == "" {
		return nil, fs.ErrNotExist
	}
	if rel == "." {
		return requireRegular(os.OpenFile(root, flags, 0))
	}
	dir, err := os.OpenRoot(root)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	return requireRegular(dir.OpenFile(rel, flags, 0))
}

func requireRegular(file *os.File, err error) (*os.File, error) {
	if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	if err == nil && !info.Mode().IsRegular() {
		err = ErrNotRegular
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// pointsOutsideRoots reports whether a link has a target, and that target is in no root.
func (t *Tree) pointsOutsideRoots(link string) bool {
	target, err := filepath.EvalSymlinks(link)
	return err == nil && !slices.ContainsFunc(t.roots, func(root string) bool {
		resolved, err := filepath.EvalSymlinks(root)
		return err == nil && IsWithin(resolved, target)
	})
}

// UnwrapPathError strips the operation and path from an error, for a message that names the path itself.
func UnwrapPathError(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return pathErr.Err
	}
	return err
}
