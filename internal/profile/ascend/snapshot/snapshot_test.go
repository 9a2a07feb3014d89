package snapshot

import (
	"context"
	"os"
	"path/filepath"
	"testing"

	"github.com/ncruces/go-sqlite3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"monitord/internal/profile"
)

// openWriter opens a database as a profiler does: with no busy timeout.
func openWriter(t *testing.T, sql string) (conn *sqlite3.Conn, path string) {
	t.Helper()
	path = filepath.Join(t.TempDir(), "a.db")
	conn, err := sqlite3.Open(path)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, conn.Close()) })
	require.NoError(t, conn.BusyTimeout(0))
	require.NoError(t, conn.Exec("PRAGMA synchronous = OFF;"+sql))
	return conn, path
}

func countRows(ctx context.Context, path string, visit func()) (rows int, err error) {
	db, err := Open(ctx, os.Open, path)
	if err != nil {
		return 0, err
	}
	err = db.Scan(ctx, "t", "x", func(*Row) { rows++; visit() })
	if changed := db.Close(); changed != nil {
		return 0, changed
	}
	return rows, err
}

func requireRows(t *testing.T, expected int, path string) {
	t.Helper()
	rows, err := countRows(t.Context(), path, func() {})
	require.NoError(t, err)
	require.Equal(t, expected, rows)
}

const thousandRows = "WITH n(i) AS (SELECT 1 UNION ALL SELECT i+1 FROM n WHERE i < 1000) INSERT INTO t SELECT zeroblob(300) FROM n;"

func TestScan_WriterCommitsConcurrently(t *testing.T) {
	conn, path := openWriter(t, "CREATE TABLE t (x); INSERT INTO t VALUES (1)")
	written := false
	_, err := countRows(t.Context(), path, func() {
		if !written {
			written = true
			require.NoError(t, conn.Exec(thousandRows))
		}
	})
	require.ErrorIs(t, err, profile.ErrIncomplete)
	requireRows(t, 1001, path)
}

func TestOpen_NeverBlocksTheWriter(t *testing.T) {
	conn, path := openWriter(t, "CREATE TABLE t (x)")
	ctx, stop := context.WithCancel(t.Context())
	var reader errgroup.Group
	reader.Go(func() error {
		for ctx.Err() == nil {
			_, _ = countRows(ctx, path, func() {})
		}
		return nil
	})
	for range 300 {
		assert.NoError(t, conn.Exec("INSERT INTO t VALUES (1)"))
	}
	stop()
	require.NoError(t, reader.Wait())
	requireRows(t, 300, path)
}

func TestOpen_OpenTransactionIsIncomplete(t *testing.T) {
	_, path := openWriter(t, "CREATE TABLE t (x); PRAGMA cache_size = 1; BEGIN;"+thousandRows)
	_, err := countRows(t.Context(), path, func() {})
	assert.ErrorIs(t, err, profile.ErrIncomplete)
}

func TestOpen_ReadsCommittedWriteAheadLog(t *testing.T) {
	conn, path := openWriter(t, "PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 0; CREATE TABLE t (x);"+thousandRows)
	copyOf := func(truncatedLogBytes int) string {
		dir := t.TempDir()
		for suffix, truncatedBytes := range map[string]int{"": 0, "-wal": truncatedLogBytes} {
			if data, err := os.ReadFile(path + suffix); err == nil && truncatedBytes >= 0 {
				require.NoError(t, os.WriteFile(filepath.Join(dir, "a.db"+suffix), data[:len(data)-truncatedBytes], 0o600))
			}
		}
		return filepath.Join(dir, "a.db")
	}
	requireRows(t, 1000, path)

	require.NoError(t, conn.Exec(thousandRows))
	requireRows(t, 2000, copyOf(0))
	requireRows(t, 1000, copyOf(10)) // the second commit is truncated

	require.NoError(t, conn.Exec("PRAGMA wal_checkpoint(RESTART); INSERT INTO t VALUES (1)"))
	requireRows(t, 2001, path) // stale frames follow the new one

	require.NoError(t, conn.Exec("PRAGMA cache_size = 1; BEGIN;"+thousandRows))
	requireRows(t, 2001, path)

	require.NoError(t, conn.Exec("COMMIT; PRAGMA wal_checkpoint(TRUNCATE)"))
	withoutLog := copyOf(-1)
	requireRows(t, 3001, withoutLog)
	entries, err := os.ReadDir(filepath.Dir(withoutLog))
	require.NoError(t, err)
	assert.Len(t, entries, 1, "nothing may be created beside the database")
}

func TestScan_RejectsViewsAndMissingColumns(t *testing.T) {
	_, path := openWriter(t, "CREATE TABLE t (X); INSERT INTO t VALUES (7); CREATE VIEW v AS SELECT 1 AS x")
	db, err := Open(t.Context(), os.Open, path)
	require.NoError(t, err)
	require.ErrorIs(t, db.Scan(t.Context(), "v", "x", nil), ErrNoTable)
	require.EqualError(t, db.Scan(t.Context(), "t", "y", nil), "no column y")
	var actual []string
	require.NoError(t, db.Scan(t.Context(), "T", "y? x", func(row *Row) { actual = append(actual, row.Text(0), row.Text(1)) }))
	assert.Equal(t, []string{"", "7"}, actual)
	assert.NoError(t, db.Close())
}
