package watch

import (
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxOpenFiles is enough for the ranks of one node.
	maxOpenFiles = 32
	// openFileTTL exceeds the 30 s for which writers buffer their output.
	openFileTTL = 35 * time.Second
)

// localFileSystemTypes holds the statfs types on which inotify reports every write, and an open file
// does not hinder deletion. On NFS or FUSE it leaves a hidden entry, so that the job cannot remove its directory.
var localFileSystemTypes = []uint32{
	0xef53,     // ext2 to ext4
	0x58465342, // XFS
	0x9123683e, // Btrfs
	0x2fc12fc1, // ZFS
	0x01021994, // tmpfs
	0x794c7630, // overlayfs
}

func isOnLocalFileSystem(fd int) bool {
	var stat unix.Statfs_t
	return unix.Fstatfs(fd, &stat) == nil && slices.Contains(localFileSystemTypes, uint32(stat.Type))
}

// OpenFileCache keeps up to maxOpenFiles growing files open between reads, so that their last lines
// can be read after a deletion or a move. The zero value is ready, and safe for concurrent use.
// A nil cache keeps no file.
type OpenFileCache struct {
	mu     sync.Mutex
	files  map[string]openFile
	closed bool
}

type openFile struct {
	file   *os.File
	expiry *time.Timer
}

// put ends a tail of path as close does, but keeps its file open if that is on a local file system.
func (c *OpenFileCache) put(path string, tail *tailReader) {
	c.evict(path)
	if c != nil && isOnLocalFileSystem(int(tail.file.Fd())) && c.add(path, tail.file) {
		tail.release()
	} else {
		tail.close()
	}
}

func (c *OpenFileCache) add(path string, file *os.File) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed || len(c.files) >= maxOpenFiles {
		return false
	}
	if c.files == nil {
		c.files = map[string]openFile{}
	}
	c.files[path] = openFile{file, time.AfterFunc(openFileTTL, func() { c.evict(path) })}
	return true
}

func (c *OpenFileCache) remove(path string) *os.File {
	if c == nil {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	entry, ok := c.files[path]
	if ok {
		entry.expiry.Stop()
		delete(c.files, path)
	}
	return entry.file
}

// openTail continues in the file that was cached under path. It returns nil if there is none, or if it was overwritten.
func (c *OpenFileCache) openTail(path string, at Position, framing Framing) *tailReader {
	file := c.remove(path)
	if file == nil {
		return nil
	}
	tail, _ := newTailReader(file, at, framing, nil) // The caller reports the loss.
	return tail
}

// evict closes the file that is cached under path, if there is one.
func (c *OpenFileCache) evict(path string) {
	if file := c.remove(path); file != nil {
		_ = file.Close() // The file is read-only.
	}
}

// Close closes all files, and disables the cache.
func (c *OpenFileCache) Close() {
	c.mu.Lock()
	files := c.files
	c.files, c.closed = nil, true
	c.mu.Unlock()
	for _, entry := range files {
		entry.expiry.Stop()
		_ = entry.file.Close() // The file is read-only.
	}
}
