package snapshot

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// writeRandomTable writes every serial type, overflow pages, deleted rows and a column that was added later.
func writeRandomTable(t *testing.T, pageSize int) (path string, expected []string) {
	t.Helper()
	conn, path := openWriter(t, fmt.Sprintf("PRAGMA page_size = %d; CREATE TABLE t (a, id INTEGER PRIMARY KEY, b TEXT, c REAL); BEGIN", pageSize))
	random := rand.New(rand.NewPCG(1, uint64(pageSize)))
	for i := range 1500 {
		text := strings.Repeat("é", random.IntN(1<<random.IntN(13)+pageSize*(i%100/99)))
		require.NoError(t, conn.Exec(fmt.Sprintf("INSERT INTO t (a, id, b, c) VALUES (%d, %d, '%s', %g)",
			int64(random.Uint64())>>random.IntN(64), int64(random.Uint64())>>(i%40), text, float64(random.IntN(64))/4)))
		if i == 1000 {
			require.NoError(t, conn.Exec("DELETE FROM t WHERE id % 3 = 0; ALTER TABLE t ADD COLUMN d"))
		}
	}
	require.NoError(t, conn.Exec("UPDATE t SET d = '1736410576286163201' WHERE id % 2 = 0; COMMIT"))
	rows, _, err := conn.Prepare("SELECT d, c, b, id, a FROM t ORDER BY id")
	require.NoError(t, err)
	defer rows.Close()
	for rows.Step() {
		expected = append(expected, fmt.Sprint(rows.ColumnInt64(0), rows.ColumnFloat(1), rows.ColumnText(2), rows.ColumnInt64(3), rows.ColumnText(4)))
	}
	return path, expected
}

func scanRandomTable(t *testing.T, path string) (rows []string, err error) {
	t.Helper()
	db, err := Open(t.Context(), os.Open, path)
	if err != nil {
		return nil, err
	}
	defer db.Close()
	err = db.Scan(t.Context(), "t", "d c b id a", func(row *Row) {
		rows = append(rows, fmt.Sprint(row.Int(0), row.Float(1), row.Text(2), row.Int(3), row.Text(4)))
	})
	return rows, err
}

func TestScan_EqualsSQLite(t *testing.T) {
	for _, pageSize := range []int{512, 4096, 65536} {
		path, expected := writeRandomTable(t, pageSize)
		actual, err := scanRandomTable(t, path)
		require.NoError(t, err)
		require.Equal(t, expected, actual, "page size %d", pageSize)
	}
}

func TestScan_CorruptPagesGiveAnErrorAndNoPanic(t *testing.T) {
	const pageSize = 512
	path, _ := writeRandomTable(t, pageSize)
	original, err := os.ReadFile(path)
	require.NoError(t, err)
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	require.NoError(t, err)
	defer file.Close()
	random, errorCount := rand.New(rand.NewPCG(2, 2)), 0
	for range 50 {
		offset := pageSize + random.IntN(8*pageSize)
		_, err := file.WriteAt([]byte{byte(random.Uint32()), 0xff}, int64(offset))
		require.NoError(t, err)
		if _, err := scanRandomTable(t, path); err != nil {
			errorCount++
		}
		_, err = file.WriteAt(original[offset:offset+2], int64(offset))
		require.NoError(t, err)
	}
	require.Positive(t, errorCount)
}
