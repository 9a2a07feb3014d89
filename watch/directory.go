package watch

import (
	"errors"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// hotFileDuration is how long after its last change a file gets a stat call at every poll, unless it is
	// marked inactive.
	hotFileDuration = time.Hour
	// timestampGranularity is the coarsest timestamp resolution of a file system. Within it, a directory can
	// change again with no change of its ctime.
	timestampGranularity = 2 * time.Second
	// kernelTick is the coarsest timestamp resolution of a local file system.
	kernelTick = 10 * time.Millisecond
	// listDelayPerEntry, times the entry count, is the minimum interval between two listings.
	listDelayPerEntry = 100 * time.Microsecond
	// relistInterval, or 100 list delays if that is longer, is when a directory is listed although its ctime is
	// unchanged, as it always is on some object stores.
	relistInterval = time.Minute
	// entriesPerCall is about how many entries one system call lists.
	entriesPerCall = 128
	// sweepSize is the number of cold files that one poll checks.
	sweepSize = 32
)

// Change is the creation, modification or removal of a file.
type Change struct {
	File
	New, Removed bool
}

// PathError is a path that cannot be read, or a volume that is filling.
type PathError struct {
	Path string
	// Err is nil when an earlier error has cleared.
	Err error
}

// fileStat holds the last known attributes of a file.
type fileStat struct {
	size, modTime, changeTime int64
	// listingNumber is the number of the last listing that showed the file.
	listingNumber uint32
}

// directory holds the last known state of one directory, or of a root that is a file. At most one poll of it
// runs at a time.
type directory struct {
	tree       *Tree
	root, path string
	// isNew is set if the directory appeared after the initial scan. Its files start hot, whatever their
	// modification times, since a file server's clock may be behind.
	isNew bool

	device, inode uint64
	changeTime    int64     // the directory's ctime
	changeSeenAt  time.Time // when that was first seen
	listedAt      time.Time
	listingNumber uint32
	entryCount    int
	stale         bool // the last listing may be out of date

	files   map[string]fileStat
	hot     map[string]time.Time // the time of each hot file's last change
	unswept []string
}

// pollRequest holds the optional actions of a poll.
type pollRequest struct {
	eventNames    map[string]bool // files that events named
	inactiveFiles []File
	relist        bool
	// eventsMissed is set when events were lost, so that eventNames may be incomplete.
	eventsMissed bool
	sweep        bool
	// skipsHotFiles is set when inotify shows that no file has changed.
	skipsHotFiles bool
	// onOpen is called after the directory is opened, and before it is listed. It reports whether it added an
	// inotify watch.
	onOpen func(fd int, replaced bool) (newlyWatched bool)
}

// pollResult holds the result of one poll.
type pollResult struct {
	changes []Change
	// directories, links and rejected are complete if listed is set. links holds the symbolic links whose names
	// match no format.
	listed      bool
	directories []string
	links       []string
	rejected    []PathError
	err         error
	// calls and sweepCalls count metadata calls.
	calls, sweepCalls int
}

// poll updates the directory's state, and returns the changes.
func (d *directory) poll(now time.Time, request pollRequest) pollResult {
	result := pollResult{calls: 2}
	flags := unix.O_RDONLY | unix.O_DIRECTORY | unix.O_CLOEXEC
	if d.path != d.root {
		flags |= unix.O_NOFOLLOW
	}
	for _, file := range request.inactiveFiles {
		name := d.fileKey(file.Path)
		if known := d.files[name]; known.size == file.Size && known.modTime == file.ModTime.UnixNano() {
			delete(d.hot, name)
		}
	}
	var fd int
	err := retryOnInterrupt(func() (err error) { fd, err = unix.Open(d.path, flags, 0); return err })
	switch {
	case errors.Is(err, syscall.ENOTDIR) && d.path == d.root:
		d.pollRootFile(now, &result)
	case err != nil:
		result.err = err
	default:
		dir := os.NewFile(uintptr(fd), d.path)
		defer dir.Close()
		result.err = d.pollEntries(dir, fd, now, request, &result)
	}
	if result.err != nil && !d.stale {
		d.changeSeenAt, d.stale = now, true
	}
	return result
}

// fileKey returns the key of path in files. That of a root that is a file is empty.
func (d *directory) fileKey(path string) string {
	if path == d.path {
		return ""
	}
	return filepath.Base(path)
}

func (d *directory) pollRootFile(now time.Time, result *pollResult) {
	var stat unix.Stat_t
	result.err = retryOnInterrupt(func() error { return unix.Stat(d.path, &stat) })
	switch {
	case result.err != nil:
	case stat.Mode&unix.S_IFMT != unix.S_IFREG:
		result.err = ErrNotRegular
	case d.tree.matchesFormat(d.path):
		d.recordFile("", &stat, now, result)
	}
}

func (d *directory) pollEntries(dir *os.File, fd int, now time.Time, request pollRequest, result *pollResult) error {
	var stat unix.Stat_t
	if err := retryOnInterrupt(func() error { return unix.Fstat(fd, &stat) }); err != nil {
		return err
	}
	replaced := d.inode != stat.Ino || d.device != deviceID(&stat)
	if request.onOpen != nil && request.onOpen(fd, replaced) {
		request.eventsMissed = true
	}
	// A change of a small directory may be the replacement of a cold file.
	recheck := replaced || stat.Ctim.Nano() != d.changeTime && len(d.files) <= sweepSize
	if changed := stat.Ctim.Nano(); replaced || changed != d.changeTime {
		d.device, d.inode = deviceID(&stat), stat.Ino
		d.changeTime, d.changeSeenAt, d.stale = changed, now, true
		if now.Sub(time.Unix(0, changed)) > hotFileDuration {
			d.changeSeenAt = time.Time{}
		}
	}
	d.stale = d.stale || request.relist || now.Sub(d.listedAt) > max(relistInterval, 100*d.listDelay())

	var names []string
	if recheck {
		names = slices.Collect(maps.Keys(d.files))
	} else if !request.skipsHotFiles || request.eventsMissed {
		names = slices.Collect(maps.Keys(d.hot))
	}
	for name := range request.eventNames {
		if _, hot := d.hot[name]; !hot {
			names = append(names, name)
		}
	}
	if replaced || request.eventsMissed || d.stale && now.Sub(d.listedAt) >= d.listDelay() {
		if err := d.discoverFiles(dir, fd, now, request.onOpen != nil, result); err != nil {
			return err
		}
	}
	if request.sweep {
		swept := d.nextSweep()
		names = append(names, swept...)
		result.calls, result.sweepCalls = result.calls-len(swept), len(swept)
	}
	return d.statFiles(fd, names, now, result)
}

// discoverFiles lists the directory and records its new files. A listing can include a file that was created
// during it and omit an earlier one, which would put rotated files out of order. So a directory that is being
// written is listed again, for the files that were complete when the first listing ended.
func (d *directory) discoverFiles(dir *os.File, fd int, now time.Time, live bool, result *pollResult) error {
	newNames, err := d.listEntries(dir, now, result)
	if err == nil {
		err = d.statFiles(fd, newNames, now, result)
	}
	var stat unix.Stat_t
	if err != nil || len(newNames) == 0 || !live || unix.Fstat(fd, &stat) != nil {
		return err
	}
	ended := stat.Ctim.Nano()
	if ended == d.changeTime && now.Sub(time.Unix(0, ended)) > timestampGranularity {
		return nil
	}
	time.Sleep(kernelTick) // Files that are created after this have a ctime above ended.
	if _, err := dir.Seek(0, io.SeekStart); err != nil {
		return UnwrapPathError(err)
	}
	result.directories, result.links, result.rejected = nil, nil, nil
	newNames, err = d.listEntries(dir, now, result)
	for _, name := range newNames {
		result.calls++
		isRegular := unix.Fstatat(fd, name, &stat, unix.AT_SYMLINK_NOFOLLOW) == nil && stat.Mode&unix.S_IFMT == unix.S_IFREG
		if isRegular && stat.Ctim.Nano() <= ended {
			d.recordFile(name, &stat, now, result)
		} else {
			d.stale = true
		}
	}
	return err
}

func (d *directory) statFiles(fd int, names []string, now time.Time, result *pollResult) error {
	for _, name := range names {
		if err := d.statFile(fd, name, now, result); err != nil {
			return err
		}
	}
	return nil
}

func (d *directory) listDelay() time.Duration { return time.Duration(d.entryCount) * listDelayPerEntry }

// listEntries reads the directory and returns the selected files that are new. It uses the entry types of the
// listing, with no stat call.
func (d *directory) listEntries(dir *os.File, now time.Time, result *pollResult) (newNames []string, err error) {
	d.listingNumber++
	d.entryCount, result.listed = 0, false
	for {
		entries, err := dir.ReadDir(8 * entriesPerCall)
		result.calls += 1 + len(entries)/entriesPerCall
		d.entryCount += len(entries)
		for _, entry := range entries {
			if d.classifyEntry(entry, result) {
				newNames = append(newNames, entry.Name())
			}
		}
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, UnwrapPathError(err)
		}
	}
	for name, known := range d.files {
		if known.listingNumber != d.listingNumber {
			d.removeFile(name, result)
		}
	}
	result.listed, d.listedAt, d.stale = true, now, now.Sub(d.changeSeenAt) < timestampGranularity
	return newNames, nil
}

// classifyEntry adds a directory or a link to result, and reports whether entry is a new selected file.
func (d *directory) classifyEntry(entry fs.DirEntry, result *pollResult) bool {
	name, kind := entry.Name(), entry.Type()
	if known, ok := d.files[name]; ok && kind.IsRegular() {
		known.listingNumber = d.listingNumber
		d.files[name] = known
		return false
	}
	path := filepath.Join(d.path, name)
	switch {
	case kind.IsDir():
		if !d.tree.isExcluded(d.root, path, true) {
			result.directories = append(result.directories, path)
		}
	case !d.tree.isSelected(d.root, path):
		if kind == fs.ModeSymlink {
			result.links = append(result.links, path)
		}
	case kind == fs.ModeSymlink:
		// A target inside the tree is found under its own name.
		result.calls += 2
		if d.tree.pointsOutsideRoots(path) {
			result.rejected = append(result.rejected, PathError{path, ErrOutsideRoots})
		}
	default:
		return kind.IsRegular()
	}
	return false
}

// nextSweep returns the next sweepSize cold files, in round-robin order.
func (d *directory) nextSweep() []string {
	if len(d.unswept) == 0 {
		for name := range d.files {
			if _, hot := d.hot[name]; !hot {
				d.unswept = append(d.unswept, name)
			}
		}
	}
	n := min(len(d.unswept), sweepSize)
	swept := d.unswept[:n]
	d.unswept = d.unswept[n:]
	if len(d.unswept) == 0 {
		d.unswept = nil
	}
	return swept
}

func (d *directory) statFile(dirfd int, name string, now time.Time, result *pollResult) error {
	var stat unix.Stat_t
	result.calls++
	err := retryOnInterrupt(func() error { return unix.Fstatat(dirfd, name, &stat, unix.AT_SYMLINK_NOFOLLOW) })
	switch {
	case err == nil && stat.Mode&unix.S_IFMT == unix.S_IFREG:
		d.recordFile(name, &stat, now, result)
	case err == nil || errors.Is(err, fs.ErrNotExist):
		// Only a listing reports a removal, since it also reports the new name of a renamed file.
		if _, known := d.files[name]; known {
			d.stale, d.changeSeenAt = true, now
		}
	default:
		return err
	}
	return nil
}

func (d *directory) recordFile(name string, stat *unix.Stat_t, now time.Time, result *pollResult) {
	old, known := d.files[name]
	current := fileStat{size: stat.Size, modTime: stat.Mtim.Nano(), changeTime: stat.Ctim.Nano(), listingNumber: old.listingNumber}
	if known && current == old {
		if now.Sub(d.hot[name]) > hotFileDuration {
			delete(d.hot, name)
		}
		return
	}
	if d.files == nil {
		d.files = map[string]fileStat{}
	}
	current.listingNumber = d.listingNumber
	d.files[name] = current
	file := newFile(d.root, filepath.Join(d.path, name), stat)
	file.DirectoryInode = d.inode
	if known || now.Sub(file.ModTime) < hotFileDuration || d.listingNumber > 1 || d.isNew {
		if d.hot == nil {
			d.hot = map[string]time.Time{}
		}
		d.hot[name] = now
	}
	result.changes = append(result.changes, Change{File: file, New: !known})
}

func (d *directory) removeFile(name string, result *pollResult) {
	if _, known := d.files[name]; known {
		delete(d.files, name)
		delete(d.hot, name)
		result.changes = append(result.changes, Change{Root: d.root, Path: filepath.Join(d.path, name), Device: d.device, Removed: true})
	}
}

func newFile(root, path string, stat *unix.Stat_t) File {
	return File{Root: root, Path: path, Size: stat.Size, ModTime: time.Unix(0, stat.Mtim.Nano()), Device: deviceID(stat), Inode: stat.Ino}
}

func deviceID(stat *unix.Stat_t) uint64 { return uint64(stat.Dev) } //nolint:unconvert // Dev is narrower on some systems.

// retryOnInterrupt repeats call while it fails with EINTR, as happens on FUSE and CIFS.
func retryOnInterrupt(call func() error) error {
	for {
		if err := call(); !errors.Is(err, syscall.EINTR) {
			return err
		}
	}
}

// isRemoved reports whether err means that a directory no longer exists.
func isRemoved(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) || errors.Is(err, syscall.ELOOP)
}
