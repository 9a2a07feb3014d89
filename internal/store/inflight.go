package store

import (
	"encoding/binary"
	"errors"
	"io"

	"github.com/ncruces/go-sqlite3"
)

// SetInFlight records the id of the entry that is being delivered, or zero for none. It makes one
// system call, and does not wait for a commit or an fsync. A store has one such id, so only one queue
// may use it.
func (q *Queue) SetInFlight(id int64) error { return q.store.writeInFlightID(id) }

// RecoveredInFlightID returns the entry that was in flight when the previous process exited, or zero.
func (q *Queue) RecoveredInFlightID() int64 { return q.store.recoveredInFlightID }

func (s *Store) writeInFlightID(id int64) error {
	_, err := s.inFlightFile.WriteAt(binary.LittleEndian.AppendUint64(nil, uint64(id)), 0)
	return err
}

func (s *Store) readInFlightID() (err error) {
	if s.inFlightFile, err = s.openPrivate(inFlightName); err != nil {
		return err
	}
	var saved [8]byte
	if _, err := s.inFlightFile.ReadAt(saved[:], 0); err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	id := int64(binary.LittleEndian.Uint64(saved[:]))
	err = s.query("SELECT id FROM outbox WHERE id = ?", []any{id}, func(row *sqlite3.Stmt) error {
		s.recoveredInFlightID = row.ColumnInt64(0)
		return nil
	})
	if err != nil {
		return err
	}
	return s.writeInFlightID(s.recoveredInFlightID) // Clear a stale id, since a new database reuses ids.
}
