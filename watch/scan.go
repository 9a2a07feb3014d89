package watch

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// Listing is the result of one scan, sorted by path.
type Listing struct {
	Files  []File
	Errors []PathError
}

// Scan lists paths recursively, with no budget. Each is a root or lies under one.
func (t *Tree) Scan(ctx context.Context, paths ...string) (Listing, error) {
	var found Listing
	now := time.Now()
	type identity struct{ device, inode uint64 }
	seen := map[identity]bool{}
	for level := paths; len(level) > 0; {
		directories, results := make([]directory, len(level)), make([]pollResult, len(level))
		var group errgroup.Group
		group.SetLimit(maxConcurrentPolls)
		for i, path := range level {
			if ctx.Err() != nil {
				break
			}
			root, _ := t.findRoot(path)
			directories[i] = directory{tree: t, root: root, path: path}
			group.Go(func() error { results[i] = directories[i].poll(now, pollRequest{}); return nil })
		}
		if err := cmp.Or(group.Wait(), ctx.Err()); err != nil {
			return Listing{}, err
		}
		level = nil
		for i, s := range results {
			f := &directories[i]
			if s.err != nil && (f.path == f.root || !isRemoved(s.err)) {
				found.Errors = append(found.Errors, PathError{f.path, s.err})
			}
			id := identity{f.device, f.inode}
			if seen[id] && f.inode != 0 {
				continue // It was already listed, through a root that is a symbolic link.
			}
			seen[id] = true
			for _, change := range s.changes {
				found.Files = append(found.Files, change.File)
			}
			found.Errors = append(found.Errors, s.rejected...)
			for _, link := range s.links {
				if !t.isExcluded(f.root, link, true) && isDirectory(link) && t.pointsOutsideRoots(link) {
					found.Errors = append(found.Errors, PathError{link, ErrOutsideRoots})
				}
			}
			slices.Sort(s.directories)
			level = append(level, s.directories...)
		}
	}
	slices.SortFunc(found.Files, func(a, b File) int { return cmp.Compare(a.Path, b.Path) })
	slices.SortFunc(found.Errors, func(a, b PathError) int { return cmp.Compare(a.Path, b.Path) })
	return found, nil
}

func isDirectory(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

// ScanUnder is Scan for the part of the tree at or under path. path may be a file, may lie above the roots, and
// need not exist.
func (t *Tree) ScanUnder(ctx context.Context, path string) (Listing, error) {
	paths := slices.DeleteFunc(slices.Clone(t.roots), func(root string) bool { return !IsWithin(path, root) })
	if root, _ := t.findRoot(path); root != "" && root != path {
		var st unix.Stat_t
		if retryOnInterrupt(func() error { return unix.Lstat(path, &st) }) == nil && st.Mode&unix.S_IFMT == unix.S_IFREG {
			file := newFile(root, path, &st)
			if retryOnInterrupt(func() error { return unix.Stat(filepath.Dir(path), &st) }) == nil {
				file.DirectoryInode = st.Ino
			}
			return Listing{Files: []File{file}}, nil
		}
		paths = append(paths, path)
	}
	return t.Scan(ctx, paths...)
}
