package store

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/ncruces/go-sqlite3"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"
)

const (
	// formatVersion is stored in SQLite's user_version. Raise it when an older monitord would misread
	// the tables, or any value that another package keeps in them. docs/storage.md specifies the
	// format.
	formatVersion = 2

	databaseName = "state.db"
	corruptName  = "damaged.db"
	lockName     = "lock"
	inFlightName = "mark"
	logSuffix    = "-wal"

	// lockTimeout covers a killed daemon that is still exiting, or whose forked child has not called
	// exec yet.
	lockTimeout = 2 * time.Second
)

// schema is the same in formats 1 and 2. Each sum is the CRC-32C of the blob after it, because SQLite
// detects corruption of its own structure only. AUTOINCREMENT keeps ids ascending when the outbox
// becomes empty.
const schema = `
CREATE TABLE state (section TEXT, key TEXT, sum INTEGER, value BLOB, PRIMARY KEY (section, key));
CREATE TABLE outbox (id INTEGER PRIMARY KEY AUTOINCREMENT, queue TEXT, class INTEGER, items INTEGER, sum INTEGER, data BLOB);
CREATE INDEX outbox_order ON outbox (queue, id);`

// Open creates and locks the directory. It can fail with ErrLocked, ErrNewer or ErrFull. A corrupt
// database is renamed and replaced by an empty one, which is logged and reported by Rebuilt.
func Open(dir string, settings Settings, log *zap.Logger) (*Store, error) {
	s := &Store{limit: int64(settings.OutboxMiB) << 20, log: log, queues: map[string]*Queue{}}
	err := s.lockDirectory(dir)
	if err == nil {
		err = classifyError(s.connect())
	}
	if errors.Is(err, ErrCorrupt) {
		err = classifyError(s.rebuild(err))
	}
	if err == nil {
		err = s.readInFlightID()
	}
	if err != nil {
		_ = s.Close()
		return nil, fmt.Errorf("state directory %s: %w", dir, classifyError(err))
	}
	return s, nil
}

func (s *Store) lockDirectory(dir string) (err error) {
	if s.dir, err = filepath.Abs(dir); err != nil {
		return err
	}
	if err = os.MkdirAll(s.dir, 0o700); err != nil {
		return err
	}
	if s.lock, err = s.openPrivate(lockName); err != nil {
		return err
	}
	for deadline := time.Now().Add(lockTimeout); ; time.Sleep(20 * time.Millisecond) {
		if err = unix.Flock(int(s.lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); !errors.Is(err, unix.EWOULDBLOCK) {
			return err
		} else if time.Now().After(deadline) {
			return ErrLocked
		}
	}
}

func (s *Store) path(name string) string { return filepath.Join(s.dir, name) }

func (s *Store) openPrivate(name string) (*os.File, error) {
	return os.OpenFile(s.path(name), os.O_RDWR|os.O_CREATE, 0o600)
}

func (s *Store) connect() error {
	file, err := s.openPrivate(databaseName)
	if err != nil {
		return err
	}
	if err := file.Close(); err != nil {
		return err
	}
	// modeof gives the write-ahead log the database's mode.
	path := s.path(databaseName)
	uri := url.URL{Scheme: "file", Path: path, RawQuery: "modeof=" + strings.ReplaceAll(url.QueryEscape(path), "+", "%20")}
	// The library panics above its memory limit, 256 MiB by default, and copies each value three
	// times. Unused memory is not allocated.
	s.conn, err = sqlite3.OpenContext(sqlite3.WithMaxMemory(context.Background(), 2<<30), uri.String())
	if err != nil {
		return err
	}
	// Closing must not write until the contents are verified.
	if _, err := s.conn.Config(sqlite3.DBCONFIG_NO_CKPT_ON_CLOSE, true); err != nil {
		return err
	}
	// An exclusive lock needs no shared memory, so the directory may be on NFS.
	if err := s.conn.Exec("PRAGMA locking_mode = EXCLUSIVE"); err != nil {
		return err
	}
	if err := s.prepareTables(); err != nil {
		return err
	}
	if err := s.verify(); err != nil {
		return err
	}
	_, err = s.conn.Config(sqlite3.DBCONFIG_NO_CKPT_ON_CLOSE, false)
	return err
}

func (s *Store) prepareTables() error {
	var version, tables int
	err := s.query("SELECT user_version, (SELECT count(*) FROM sqlite_schema) FROM pragma_user_version", nil, func(row *sqlite3.Stmt) error {
		version, tables = row.ColumnInt(0), row.ColumnInt(1)
		return nil
	})
	switch {
	case err != nil:
		return err
	case version > formatVersion:
		return fmt.Errorf("%w (format %d, and this one reads %d); upgrade, or choose another --state-dir",
			ErrNewer, version, formatVersion)
	case version <= 0 && tables > 0:
		return fmt.Errorf("%w: it contains another program's tables", ErrCorrupt)
	case version <= 0:
		err = s.conn.Exec(fmt.Sprintf(
			"PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; BEGIN; %s PRAGMA user_version = %d; COMMIT", schema, formatVersion))
		if err != nil {
			return err
		}
	}
	s.isOlderFormat = version > 0 && version < formatVersion
	return s.conn.Exec(`PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = OFF;
		PRAGMA journal_size_limit = 8388608; PRAGMA cache_size = -1024; PRAGMA temp_store = MEMORY`)
}

// verify checks the structure and every state value, and counts the outbox.
func (s *Store) verify() error {
	err := s.query("PRAGMA integrity_check(1)", nil, func(row *sqlite3.Stmt) error {
		if result := row.ColumnText(0); result != "ok" {
			return fmt.Errorf("%w: %s", ErrCorrupt, result)
		}
		return nil
	})
	if err == nil {
		err = s.query("SELECT section, key, sum, value FROM state", nil, func(row *sqlite3.Stmt) error {
			if checksum(row.ColumnRawBlob(3)) != row.ColumnInt64(2) {
				return fmt.Errorf("%w: wrong checksum of %s %q", ErrCorrupt, row.ColumnText(0), row.ColumnText(1))
			}
			return nil
		})
	}
	if err == nil {
		err = s.query("SELECT queue, max(class), sum(items), sum(length(data)) FROM outbox GROUP BY queue", nil, func(row *sqlite3.Stmt) error {
			s.queue(row.ColumnText(0), Class(row.ColumnInt(1))).queueCounters = queueCounters{items: row.ColumnInt64(2), bytes: row.ColumnInt64(3)}
			return nil
		})
	}
	if errors.Is(err, sqlite3.ERROR) { // a table or column is missing
		return fmt.Errorf("%w: %w", ErrCorrupt, err)
	}
	return err
}

// rebuild keeps only the latest corrupt copy, so that copies cannot fill the disk.
func (s *Store) rebuild(cause error) error {
	_ = s.disconnect()
	clear(s.queues)
	for _, suffix := range []string{logSuffix, ""} {
		_ = os.Remove(s.path(corruptName + suffix))
		if err := os.Rename(s.path(databaseName+suffix), s.path(corruptName+suffix)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	s.rebuilt = fmt.Errorf("%w; it was renamed to %s, and the files are read again", cause, s.path(corruptName))
	s.log.Error("starting with empty state", zap.Error(s.rebuilt))
	return s.connect()
}

// Rebuilt returns the reason why Open started with empty state, or nil.
func (s *Store) Rebuilt() error { return s.rebuilt }

// Close unlocks the directory. The store and its queues must not be used afterwards.
func (s *Store) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	err := s.disconnect()
	_ = s.inFlightFile.Close() // It may be nil, or closed.
	if s.lock != nil {
		err = errors.Join(err, s.lock.Close())
		s.lock = nil
	}
	return err
}

func (s *Store) disconnect() error {
	for _, statement := range s.statements {
		_ = statement.Close()
	}
	err := s.conn.Close()
	s.conn, s.statements = nil, nil
	return err
}
