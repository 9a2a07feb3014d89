// Package store keeps the daemon's state and its outbox in one SQLite file, so that one transaction
// covers both. The values are opaque to it.
package store

import (
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"sync"

	"github.com/ncruces/go-sqlite3"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"monitord/internal/setting"
)

// The errors that callers distinguish with errors.Is.
var (
	ErrLocked = errors.New("in use by another monitord; stop that one, or choose another --state-dir")
	ErrNewer  = errors.New("written by a newer monitord")
	// ErrFull is transient: the same call succeeds once there is free space.
	ErrFull = errors.New("the state disk is full")
	// ErrCorrupt is permanent: the next Open renames the database.
	ErrCorrupt = errors.New("the state is corrupt")

	errClosed = errors.New("the state store is closed")
)

// Settings configures a Store.
type Settings struct {
	// OutboxMiB bounds the undelivered data on disk.
	OutboxMiB int `toml:"outbox_mib"`
}

// DefaultSettings returns the defaults.
func DefaultSettings() Settings { return Settings{OutboxMiB: 1024} }

// Validate reports the first invalid key.
func (s Settings) Validate() error {
	if s.OutboxMiB < 1 || s.OutboxMiB > 1<<20 {
		return setting.Errorf("outbox_mib", "is %d; it must be between 1 and %d", s.OutboxMiB, 1<<20)
	}
	return nil
}

// Store is an open state directory. It is safe for concurrent use.
type Store struct {
	dir                 string
	limit               int64
	log                 *zap.Logger
	lock                *os.File
	inFlightFile        *os.File
	recoveredInFlightID int64
	rebuilt             error

	mu         sync.Mutex
	conn       *sqlite3.Conn
	statements map[string]*sqlite3.Stmt
	queues     map[string]*Queue
	evicting   bool
	// isOlderFormat is set until the first commit, so that a failed start leaves the state usable by the older version.
	isOlderFormat bool
}

// Batch collects changes for one Commit. The zero value is empty. It keeps the
// byte slices that it is given, and is not safe for concurrent use.
type Batch struct {
	values  map[stateKey][]byte
	entries []pendingEntry
	bytes   int64
}

type stateKey struct{ section, key string }

type pendingEntry struct {
	queue *Queue
	items int
	data  []byte
}

// Put sets a key of a section. A nil value deletes it.
func (b *Batch) Put(section, key string, value []byte) {
	if b.values == nil {
		b.values = map[stateKey][]byte{}
	}
	entryKey := stateKey{section, key}
	b.bytes += int64(len(value) - len(b.values[entryKey]))
	b.values[entryKey] = value
}

// Merge puts each of values, as a Save method returns them.
func (b *Batch) Merge(section string, values map[string][]byte) {
	for key, value := range values {
		b.Put(section, key, value)
	}
}

// Append adds an entry to a queue. items is its weight in statistics, such as its number of points.
func (b *Batch) Append(queue *Queue, data []byte, items int) {
	b.entries = append(b.entries, pendingEntry{queue, items, data})
	b.bytes += int64(len(data))
}

// Empty reports whether the batch changes nothing.
func (b *Batch) Empty() bool { return len(b.values) == 0 && len(b.entries) == 0 }

// Commit applies all of the batch, durably, and empties it. On an error it
// applies nothing and leaves the batch as it was, to be added to and committed again.
func (s *Store) Commit(b *Batch) error {
	if b.Empty() {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	err := s.checkFreeSpace(b.bytes)
	if err == nil {
		err = s.transact(func() error { return s.apply(b) })
	}
	if err != nil {
		return fmt.Errorf("commit to %s: %w", s.dir, classifyError(err))
	}
	for _, entry := range b.entries {
		entry.queue.signal()
	}
	s.isOlderFormat = false
	s.logEviction()
	*b = Batch{}
	return nil
}

func (s *Store) apply(b *Batch) error {
	if s.isOlderFormat {
		if err := s.pragma(fmt.Sprint("user_version = ", formatVersion)); err != nil {
			return err
		}
	}
	for entryKey, value := range b.values {
		var err error
		if value == nil {
			err = s.exec("DELETE FROM state WHERE section = ? AND key = ?", entryKey.section, entryKey.key)
		} else {
			err = s.exec("INSERT INTO state VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET sum = excluded.sum, value = excluded.value",
				entryKey.section, entryKey.key, checksum(value), value)
		}
		if err != nil {
			return err
		}
	}
	for _, entry := range b.entries {
		if err := entry.queue.insert(entry); err != nil {
			return err
		}
	}
	return s.evictOverLimit()
}

// Load calls visit with each key of a section, in order, and stops at its first
// error. Visit may keep the value, and must not call the store.
func (s *Store) Load(section string, visit func(key string, value []byte) error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return classifyError(s.query("SELECT key, value FROM state WHERE section = ? ORDER BY key", []any{section}, func(row *sqlite3.Stmt) error {
		key := row.ColumnText(0)
		if err := visit(key, bytes.Clone(row.ColumnRawBlob(1))); err != nil {
			return fmt.Errorf("load %s %q: %w", section, key, err)
		}
		return nil
	}))
}

// transact runs change in a transaction. A rollback also restores the queues' counters.
func (s *Store) transact(change func() error) error {
	if err := s.exec("BEGIN IMMEDIATE"); err != nil {
		return err
	}
	for _, q := range s.queues {
		q.savedCounters = q.queueCounters
	}
	err := change()
	if err == nil {
		err = s.exec("COMMIT")
	}
	if err != nil {
		_ = s.exec("ROLLBACK") // fails where SQLite has rolled back by itself
		for _, q := range s.queues {
			q.queueCounters = q.savedCounters
		}
	}
	return err
}

// pragma does not cache its statement, because SQLite applies a pragma when it is prepared.
func (s *Store) pragma(text string) error {
	if s.conn == nil {
		return errClosed
	}
	return s.conn.Exec("PRAGMA " + text)
}

func (s *Store) exec(sql string, args ...any) error { return s.query(sql, args, nil) }

// query runs a cached prepared statement, and visits its rows.
func (s *Store) query(sql string, args []any, visit func(row *sqlite3.Stmt) error) (err error) {
	if s.conn == nil {
		return errClosed
	}
	statement := s.statements[sql]
	if statement == nil {
		if statement, _, err = s.conn.Prepare(sql); err != nil {
			return err
		}
		if s.statements == nil {
			s.statements = map[string]*sqlite3.Stmt{}
		}
		s.statements[sql] = statement
	}
	defer func() {
		_ = statement.Reset() // repeats the error of the last step
		_ = statement.ClearBindings()
	}()
	for i, arg := range args {
		switch value := arg.(type) {
		case string:
			err = statement.BindText(i+1, value)
		case int64:
			err = statement.BindInt64(i+1, value)
		case []byte:
			err = statement.BindBlob(i+1, value)
		default:
			err = fmt.Errorf("cannot bind a %T", arg)
		}
		if err != nil {
			return err
		}
	}
	for statement.Step() {
		if visit == nil {
			continue
		}
		if err := visit(statement); err != nil {
			return err
		}
	}
	return statement.Err()
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func checksum(data []byte) int64 { return int64(crc32.Checksum(data, castagnoli)) }

// classifyError wraps err with ErrFull or ErrCorrupt where one applies.
func classifyError(err error) error {
	switch {
	case errors.Is(err, ErrFull), errors.Is(err, ErrCorrupt):
		return err
	case errors.Is(err, sqlite3.FULL),
		errors.Is(err, unix.ENOSPC), errors.Is(err, unix.EDQUOT), errors.Is(err, unix.EFBIG):
		return fmt.Errorf("%w: %w", ErrFull, err)
	case errors.Is(err, sqlite3.CORRUPT), errors.Is(err, sqlite3.NOTADB):
		return fmt.Errorf("%w: %w", ErrCorrupt, err)
	}
	return err
}
