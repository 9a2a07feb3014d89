package tables

import (
	"bufio"
	"cmp"
	"encoding/csv"
	"errors"
	"math"
	"strconv"
	"strings"

	"github.com/ncruces/go-sqlite3"
)

// table is written as a CSV file and, if it has a name, into the database.
type table struct {
	name, file string
	// missingInputHint describes the missing input if the table has no rows.
	missingInputHint string
	columns          []column
	// A cell is a string, an int64, a float64 or nil. NaN is written as nil.
	rows [][]any
}

// column has a header only where the CSV file formats it differently.
type column struct{ name, sqlType, header string }

func (t *table) title() string { return cmp.Or(t.name, t.file) }

func (t *table) writeCSV(out *bufio.Writer) {
	w := csv.NewWriter(out)
	texts := make([]string, len(t.columns))
	for i, c := range t.columns {
		texts[i] = cmp.Or(c.header, c.name)
	}
	_ = w.Write(texts) // out keeps the error
	for _, row := range t.rows {
		for i, cell := range row {
			texts[i] = escapeCellText(cell)
		}
		_ = w.Write(texts)
	}
	w.Flush()
}

// escapeCellText puts an apostrophe before text that a spreadsheet would run as a formula.
func escapeCellText(cell any) string {
	switch value := cell.(type) {
	case string:
		if bare := strings.TrimSpace(value); bare != "" && strings.ContainsAny(bare[:1], "=+-@") {
			return "'" + value
		}
		return value
	case int64:
		return strconv.FormatInt(value, 10)
	case float64:
		if !math.IsNaN(value) {
			return strconv.FormatFloat(value, 'f', -1, 64)
		}
	}
	return ""
}

func writeDatabase(path string, tables []table) (err error) {
	// SQLite itself would make the file world-readable.
	if err := writeFile(path, func(*bufio.Writer) {}); err != nil {
		return err
	}
	db, err := sqlite3.OpenFlags(path, sqlite3.OPEN_READWRITE)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, db.Close()) }()
	// The file is new, and is not seen under its real name until it is complete.
	if err := db.Exec("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; BEGIN"); err != nil {
		return err
	}
	for i := range tables {
		if err := tables[i].insert(db); err != nil {
			return err
		}
	}
	return db.Exec("COMMIT")
}

func (t *table) insert(db *sqlite3.Conn) (err error) {
	definitions := make([]string, len(t.columns))
	for i, c := range t.columns {
		definitions[i] = sqlite3.QuoteIdentifier(c.name) + " " + c.sqlType
	}
	if err := db.Exec("CREATE TABLE " + t.name + " (" + strings.Join(definitions, ", ") + ")"); err != nil {
		return err
	}
	stmt, _, err := db.Prepare("INSERT INTO " + t.name + " VALUES (?" + strings.Repeat(",?", len(t.columns)-1) + ")")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, stmt.Close()) }()
	for _, row := range t.rows {
		for i, cell := range row {
			if err := bind(stmt, i+1, cell); err != nil {
				return err
			}
		}
		if err := stmt.Exec(); err != nil {
			return err
		}
	}
	return nil
}

func bind(stmt *sqlite3.Stmt, index int, cell any) error {
	switch value := cell.(type) {
	case string:
		return stmt.BindText(index, value)
	case int64:
		return stmt.BindInt64(index, value)
	case float64:
		return stmt.BindFloat(index, value) // SQLite stores NaN as NULL
	}
	return stmt.BindNull(index)
}
