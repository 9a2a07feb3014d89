// Package snapshot reads SQLite files that belong to another program. It takes
// no lock and creates no file, so it cannot block the writer. The caller must
// check the error of Close, which reports whether the file changed during the read.
package snapshot

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/ncruces/go-sqlite3"
	"github.com/ncruces/go-sqlite3/vfs/readervfs"

	"monitord/internal/profile"
)

// ErrNoTable means that the database lacks the table passed to Scan.
var ErrNoTable = errors.New("no such table")

var errBeingWritten = fmt.Errorf("the database is being written: %w", profile.ErrIncomplete)

// openCount gives each database a unique name, which readervfs requires.
var openCount atomic.Uint64

// DB is the committed content of one database.
type DB struct {
	conn    *sqlite3.Conn
	name    string
	files   []watchedFile
	content *pages
	// rootPages is keyed by lower-case table name.
	rootPages map[string]int64
}

// watchedFile is an open file and its metadata at the time of opening.
type watchedFile struct {
	*os.File
	before fs.FileInfo
}

// Open opens the database at path, with the rows committed to its write-ahead
// log. It returns profile.ErrIncomplete during a rollback-journal transaction.
func Open(ctx context.Context, open profile.Opener, path string) (*DB, error) {
	db := &DB{name: strconv.FormatUint(openCount.Add(1), 10), rootPages: map[string]int64{}}
	if err := db.connect(ctx, open, path); err != nil {
		if changed := db.Close(); changed != nil {
			return nil, changed
		}
		return nil, err
	}
	return db, nil
}

func (db *DB) connect(ctx context.Context, open profile.Opener, path string) error {
	main, err := db.watch(open, path)
	if err != nil {
		return err
	}
	if inTransaction(open, path+"-journal") {
		return errBeingWritten
	}
	content := &pages{main: main, size: main.before.Size()}
	switch log, err := db.watch(open, path+"-wal"); {
	case err == nil:
		if err := content.overlay(log); err != nil {
			return fmt.Errorf("read its -wal file: %w", err)
		}
	case !errors.Is(err, fs.ErrNotExist):
		return err
	}
	db.content = content
	readervfs.Create(db.name, content)
	db.conn, err = sqlite3.OpenFlags("file:"+db.name+"?vfs=reader", sqlite3.OPEN_READONLY|sqlite3.OPEN_URI)
	if err != nil {
		return err
	}
	db.conn.SetInterrupt(ctx)
	db.conn.Limit(sqlite3.LIMIT_LENGTH, profile.MaxLine)
	// The connection reads only the schema.
	if err := db.conn.Exec("PRAGMA trusted_schema = OFF; PRAGMA cache_size = 16"); err != nil {
		return err
	}
	// Views and virtual tables are excluded: they have no b-tree.
	return db.query("SELECT name, rootpage FROM sqlite_schema WHERE type = 'table' AND rootpage > 0", func(row *sqlite3.Stmt) {
		db.rootPages[strings.ToLower(row.ColumnText(0))] = row.ColumnInt64(1)
	})
}

func (db *DB) watch(open profile.Opener, path string) (watchedFile, error) {
	file, err := open(path)
	if err != nil {
		return watchedFile{}, err
	}
	info, err := file.Stat()
	if err != nil {
		return watchedFile{}, errors.Join(err, file.Close())
	}
	db.files = append(db.files, watchedFile{file, info})
	return watchedFile{file, info}, nil
}

// inTransaction reports whether a rollback journal is active. SQLite invalidates
// one by deleting it, emptying it or zeroing its header.
func inTransaction(open profile.Opener, journal string) bool {
	file, err := open(journal)
	if err != nil {
		return false
	}
	defer func() { _ = file.Close() }()
	var first [1]byte
	_, err = file.ReadAt(first[:], 0)
	return err == nil && first[0] != 0
}

// Close releases the files. It returns profile.ErrIncomplete if one changed
// since Open: all rows that were read are then invalid.
func (db *DB) Close() error {
	if db.conn != nil {
		_ = db.conn.Close() // read-only: nothing can be lost
	}
	readervfs.Delete(db.name)
	var changed error
	for _, file := range db.files {
		now, err := file.Stat()
		if err != nil || now.Size() != file.before.Size() || !now.ModTime().Equal(file.before.ModTime()) {
			changed = errBeingWritten
		}
		_ = file.Close()
	}
	return changed
}

// Has reports whether the database has a table.
func (db *DB) Has(table string) bool { return db.rootPages[strings.ToLower(table)] > 0 }

// Scan calls visit for every row of a table. Columns are separated by spaces.
// One that ends in a question mark may be missing, and then reads as NULL.
func (db *DB) Scan(ctx context.Context, table, columns string, visit func(row *Row)) error {
	if !db.Has(table) {
		return ErrNoTable
	}
	stored, err := db.readColumnIndexes(table)
	if err != nil {
		return err
	}
	names := strings.Fields(columns)
	indexes := make([]int, len(names))
	for i, column := range names {
		name, optional := strings.CutSuffix(column, "?")
		index, present := stored[strings.ToLower(name)]
		if !present && !optional {
			return fmt.Errorf("no column %s", name)
		}
		if !present {
			index = missingColumn
		}
		names[i], indexes[i] = name, index
	}
	scanner, err := newTreeScanner(ctx, db.content, newRow(names, indexes), visit)
	if err != nil {
		return err
	}
	return scanner.scanPages([]int64{db.rootPages[strings.ToLower(table)]}, 0)
}

// readColumnIndexes maps each stored column's lower-case name to its index in a record, or to rowIDColumn.
func (db *DB) readColumnIndexes(table string) (map[string]int, error) {
	const nameColumn, typeColumn, primaryKeyColumn, hiddenColumn, virtual = 1, 2, 5, 6, 2
	indexes := map[string]int{}
	var rowIDAlias string
	keyCount := 0
	err := db.query("PRAGMA table_xinfo("+sqlite3.QuoteIdentifier(table)+")", func(row *sqlite3.Stmt) {
		name := strings.ToLower(row.ColumnText(nameColumn))
		if row.ColumnInt(hiddenColumn) != virtual {
			indexes[name] = len(indexes)
		}
		if row.ColumnInt(primaryKeyColumn) > 0 {
			keyCount++
			if strings.EqualFold(row.ColumnText(typeColumn), "INTEGER") {
				rowIDAlias = name
			}
		}
	})
	if keyCount == 1 && rowIDAlias != "" {
		indexes[rowIDAlias] = rowIDColumn
	}
	return indexes, err
}

func (db *DB) query(sql string, visit func(row *sqlite3.Stmt)) error {
	stmt, _, err := db.conn.Prepare(sql)
	if err != nil {
		return err
	}
	defer func() { _ = stmt.Close() }() // it only repeats Err
	for stmt.Step() {
		visit(stmt)
	}
	return stmt.Err()
}
