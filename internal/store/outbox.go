package store

import (
	"bytes"
	"cmp"
	"errors"
	"maps"
	"math"
	"slices"

	"github.com/ncruces/go-sqlite3"
	"go.uber.org/zap"
)

// Class is the eviction priority of a queue's entries when the outbox is full. The values are stored.
type Class int

// The classes, in the order in which they are evicted.
const (
	Metrics Class = iota
	Summaries
	Alerts
)

// Queue is one first-in, first-out part of the outbox. It has one consumer.
type Queue struct {
	store *Store
	name  string
	class Class

	// The remaining fields are guarded by store.mu.
	ready chan<- struct{}
	queueCounters
	savedCounters queueCounters // at the start of the current transaction
	// acked is the id of the newest delivered entry. It is ahead of the file while a full disk
	// prevents deletions.
	acked int64
}

type queueCounters struct{ items, bytes, dropped int64 }

// Entry is the data of one Batch.Append call.
type Entry struct {
	ID    int64
	Items int
	Data  []byte
}

// QueueStats describes a queue.
type QueueStats struct {
	Name string `json:"name"`
	// Items and Bytes count the undelivered entries.
	Items int64 `json:"items"`
	Bytes int64 `json:"bytes"`
	// Dropped counts the items lost since Open, by eviction or corruption.
	Dropped int64 `json:"dropped"`
}

// Queue returns the queue of that name, which need not exist yet.
func (s *Store) Queue(name string, class Class) *Queue {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.queue(name, class)
}

func (s *Store) queue(name string, class Class) *Queue {
	if s.queues[name] == nil {
		s.queues[name] = &Queue{store: s, name: name, class: class}
	}
	return s.queues[name]
}

// Stats describes the queues that are open or have entries, sorted by name.
func (s *Store) Stats() []QueueStats {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := make([]QueueStats, 0, len(s.queues))
	for _, name := range slices.Sorted(maps.Keys(s.queues)) {
		all = append(all, s.queues[name].stats())
	}
	return all
}

// Stats describes the queue.
func (q *Queue) Stats() QueueStats {
	q.store.mu.Lock()
	defer q.store.mu.Unlock()
	return q.stats()
}

func (q *Queue) stats() QueueStats {
	return QueueStats{Name: q.name, Items: q.items, Bytes: q.bytes, Dropped: q.dropped}
}

// Notify makes each commit that adds entries send to ready without blocking. It replaces the previous channel.
func (q *Queue) Notify(ready chan<- struct{}) {
	q.store.mu.Lock()
	defer q.store.mu.Unlock()
	q.ready = ready
}

func (q *Queue) signal() {
	select {
	case q.ready <- struct{}{}:
	default:
	}
}

// errStopScan ends a scan early.
var errStopScan = errors.New("scan stopped")

// Peek returns the oldest entries, which stay queued until Ack: as many as fit
// in maxBytes, and at least one if there is any.
func (q *Queue) Peek(maxBytes int) ([]Entry, error) {
	s := q.store
	s.mu.Lock()
	defer s.mu.Unlock()
	for {
		var entries []Entry
		var corrupt Entry
		remainingBytes := maxBytes
		err := s.query("SELECT id, items, sum, data FROM outbox WHERE queue = ? AND id > ? ORDER BY id", []any{q.name, q.acked},
			func(row *sqlite3.Stmt) error {
				entry := Entry{ID: row.ColumnInt64(0), Items: row.ColumnInt(1)}
				data := row.ColumnRawBlob(3)
				remainingBytes -= len(data)
				if remainingBytes < 0 && entries != nil {
					return errStopScan
				}
				if checksum(data) != row.ColumnInt64(2) {
					corrupt = entry
					return errStopScan
				}
				entry.Data = bytes.Clone(data)
				entries = append(entries, entry)
				return nil
			})
		if err != nil && !errors.Is(err, errStopScan) {
			return nil, classifyError(err)
		}
		if entries != nil || corrupt.ID == 0 {
			return entries, nil
		}
		s.log.Error("dropped a corrupt outbox entry",
			zap.String("queue", q.name), zap.Int("items", corrupt.Items))
		q.dropped += int64(corrupt.Items)
		if err := q.ack(corrupt.ID); err != nil {
			return nil, err
		}
	}
}

// Ack removes the entries up to and including id. If it fails, Peek still omits them until the next
// Open, and a later Ack removes them.
func (q *Queue) Ack(id int64) error {
	q.store.mu.Lock()
	defer q.store.mu.Unlock()
	return q.ack(id)
}

func (q *Queue) ack(id int64) error {
	q.acked = max(q.acked, id)
	return q.remove(q.acked)
}

// Clear removes all entries.
func (q *Queue) Clear() error {
	q.store.mu.Lock()
	defer q.store.mu.Unlock()
	return q.remove(math.MaxInt64)
}

func (q *Queue) remove(through int64) error {
	s := q.store
	// A removal that is lost in a power failure only repeats a delivery, so it needs no fsync. It
	// still survives a kill.
	if err := s.pragma("synchronous = NORMAL"); err != nil {
		return err
	}
	err := s.transact(func() error {
		if _, err := q.deleteWhere("id <= ?2", through); err != nil {
			return err
		}
		return s.shrink()
	})
	return classifyError(errors.Join(err, s.pragma("synchronous = FULL")))
}

func (q *Queue) insert(entry pendingEntry) error {
	q.items += int64(entry.items)
	q.bytes += int64(len(entry.data))
	return q.store.exec("INSERT INTO outbox (queue, class, items, sum, data) VALUES (?, ?, ?, ?, ?)",
		q.name, int64(q.class), int64(entry.items), checksum(entry.data), entry.data)
}

// deleteWhere deletes entries of the queue, which is parameter 1 of the
// condition, and returns their number of undelivered items.
func (q *Queue) deleteWhere(condition string, args ...any) (undelivered int64, err error) {
	err = q.store.query("DELETE FROM outbox WHERE queue = ?1 AND "+condition+" RETURNING id, items, length(data)", append([]any{q.name}, args...),
		func(row *sqlite3.Stmt) error {
			q.items -= row.ColumnInt64(1)
			q.bytes -= row.ColumnInt64(2)
			if row.ColumnInt64(0) > q.acked {
				undelivered += row.ColumnInt64(1)
			}
			return nil
		})
	return undelivered, err
}

func (s *Store) queuedBytes() (total int64) {
	for _, q := range s.queues {
		total += q.bytes
	}
	return total
}

// evictOverLimit deletes entries until the outbox is within its limit: the oldest of the largest queue
// of the lowest class.
func (s *Store) evictOverLimit() error {
	for s.queuedBytes() > s.limit {
		var target *Queue
		for _, q := range s.queues {
			isPreferred := target == nil || cmp.Or(cmp.Compare(q.class, target.class), cmp.Compare(target.bytes, q.bytes)) < 0
			if q.bytes > 0 && isPreferred {
				target = q
			}
		}
		lost, err := target.deleteWhere("id = (SELECT min(id) FROM outbox WHERE queue = ?1)")
		if err != nil {
			return err
		}
		if s.conn.Changes() == 0 {
			return ErrCorrupt
		}
		target.dropped += lost
	}
	return nil
}

// logEviction logs the start and the end of a period of evictions. It is called after a commit.
func (s *Store) logEviction() {
	var dropped, before int64
	for _, q := range s.queues {
		dropped += q.dropped
		before += q.savedCounters.dropped
	}
	switch {
	case !s.evicting && dropped > before:
		s.evicting = true
		s.log.Warn("the outbox is full: dropping the oldest metrics first and alerts last", zap.Int64("outbox_mib", s.limit>>20))
	case s.evicting && dropped == before && s.queuedBytes() < s.limit/2:
		s.evicting = false
		s.log.Info("the outbox is below its limit again", zap.Int64("dropped", dropped))
	}
}
