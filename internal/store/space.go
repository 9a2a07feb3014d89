package store

import (
	"math"
	"os"

	"github.com/ncruces/go-sqlite3"
	"golang.org/x/sys/unix"
)

// Size returns the bytes that the state takes on disk.
func (s *Store) Size() int64 {
	return s.getFileSize(databaseName) + s.getFileSize(databaseName+logSuffix)
}

func (s *Store) getFileSize(name string) int64 {
	info, err := os.Stat(s.path(name))
	if err != nil {
		return 0
	}
	return info.Size()
}

// getFreeDiskBytes returns the bytes that are free on the state disk.
func (s *Store) getFreeDiskBytes() float64 {
	var volume unix.Statfs_t
	if unix.Statfs(s.dir, &volume) != nil || volume.Blocks == 0 {
		return math.Inf(1) // The file system does not report it.
	}
	return float64(volume.Bavail) * float64(volume.Bsize)
}

// getFreelistBytes returns the bytes that are free within the database.
func (s *Store) getFreelistBytes() (size int64, err error) {
	err = s.query("SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size", nil, func(row *sqlite3.Stmt) error {
		size = row.ColumnInt64(0)
		return nil
	})
	return size, err
}

// checkFreeSpace rejects a commit that would leave no space to checkpoint the write-ahead log. No
// deletion would be possible after that, so an outbox that had filled the disk could never drain.
func (s *Store) checkFreeSpace(size int64) error {
	const reserveBytes = 256 << 10
	if s.getFreeDiskBytes() >= float64(s.getFileSize(databaseName+logSuffix)+2*size+reserveBytes) {
		return nil
	}
	if err := s.pragma("wal_checkpoint(TRUNCATE)"); err != nil {
		return err
	}
	unused, err := s.getFreelistBytes()
	if err != nil {
		return err
	}
	// An empty outbox has nothing to delete, and needs no reserve.
	requiredBytes := size + max(0, size-unused)
	if s.queuedBytes() > 0 {
		requiredBytes += reserveBytes
	}
	if s.getFreeDiskBytes() < float64(requiredBytes) {
		return ErrFull
	}
	return nil
}

// shrink incrementally releases the space of a drained backlog. It moves pages through the write-ahead
// log, so it needs free space itself.
func (s *Store) shrink() error {
	unused, err := s.getFreelistBytes()
	if err != nil || unused <= 8<<20 || s.getFreeDiskBytes() < 32<<20 {
		return err
	}
	return s.pragma("incremental_vacuum(1024)")
}
