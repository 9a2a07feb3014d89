package ascend

import (
	"bufio"
	"bytes"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"monitord/internal/profile"
	"monitord/internal/profile/internal/jsonscan"
)

// maxTitleLines is the maximum number of lines before a CSV file's header.
const maxTitleLines = 20

// csvTable reads a CSV file written by the profiler or re-saved by a spreadsheet program.
type csvTable struct {
	source *io.LimitedReader // bounds one row
	rows   *csv.Reader
	header []string
	row    []string
	// headerLineCount counts the lines up to and including the header.
	headerLineCount int
	// err is the first failure. It invalidates the whole table: missing rows would understate the rank's compute time.
	err error
}

// newlineReader reads the bare carriage returns of a Macintosh CSV as line ends.
type newlineReader struct{ io.Reader }

func (r newlineReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if bytes.IndexByte(p[:n], '\n') < 0 {
		for i := range n {
			if p[i] == '\r' {
				p[i] = '\n'
			}
		}
	}
	return n, err
}

// normalizeHeader ignores case, spaces and punctuation.
func normalizeHeader(header string) string {
	return strings.Map(func(c rune) rune {
		if unicode.IsLetter(c) || unicode.IsDigit(c) {
			return unicode.ToLower(c)
		}
		return -1
	}, header)
}

// openCSV detects the header line and the separator by searching for a required column.
func openCSV(in io.Reader, column string) (*csvTable, error) {
	s := &csvTable{source: &io.LimitedReader{R: newlineReader{in}, N: profile.MaxLine}}
	lines := bufio.NewReaderSize(s.source, 64<<10)
	for s.headerLineCount < maxTitleLines {
		line, err := lines.ReadString('\n')
		s.headerLineCount++
		for _, separator := range ",;\t|" {
			cells := strings.Split(line, string(separator))
			for i := range cells {
				cells[i] = normalizeHeader(cells[i])
			}
			if len(cells) > 1 && slices.Contains(cells, normalizeHeader(column)) {
				s.header, s.rows = cells, csv.NewReader(lines)
				s.rows.Comma, s.rows.FieldsPerRecord, s.rows.LazyQuotes, s.rows.ReuseRecord = separator, -1, true, true
				s.rows.TrimLeadingSpace = separator != '\t'
				return s, nil
			}
		}
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, err
		}
	}
	return nil, fmt.Errorf("no header with a column %q in the first %d lines", column, maxTitleLines)
}

// column returns the index of the first of the names that the header has, or -1.
func (t *csvTable) column(names ...string) int {
	for _, name := range names {
		if index := slices.Index(t.header, normalizeHeader(name)); index >= 0 {
			return index
		}
	}
	return -1
}

// require is like column, but sets err if the column is absent.
func (t *csvTable) require(name string) int {
	index := t.column(name)
	if index < 0 && t.err == nil {
		t.err = fmt.Errorf("no column %q", name)
	}
	return index
}

// next advances to the next data row. It returns false at the end of the file or after an error.
func (t *csvTable) next() bool {
	for t.err == nil {
		t.source.N = profile.MaxLine
		row, err := t.rows.Read()
		switch {
		case t.source.N == 0:
			t.err = fmt.Errorf("a row is longer than %d MiB", profile.MaxLine>>20)
		case errors.Is(err, io.EOF):
			return false
		case err != nil:
			t.err = err
		default:
			if t.row = row; isDataRow(row) {
				return true
			}
		}
	}
	return false
}

// isDataRow returns false for manually added rows: blank rows, notes, units and totals.
func isDataRow(row []string) bool {
	numeric := 0
	for i := 0; i < len(row) && numeric < 2; i++ {
		if strings.ContainsFunc(row[i], unicode.IsDigit) {
			numeric++
		}
	}
	return numeric > 1 && !slices.Contains(totalLabels, normalizeHeader(row[0]))
}

var totalLabels = []string{"total", "totals", "grandtotal", "sum", "合计", "总计"}

func (t *csvTable) text(column int) string {
	if column < 0 || column >= len(t.row) {
		return ""
	}
	return strings.TrimSpace(t.row[column])
}

func (t *csvTable) fail(column int, what string) {
	if line, _ := t.rows.FieldPos(0); t.err == nil {
		t.err = fmt.Errorf("line %d: %.40q in column %d %s", t.headerLineCount+line, t.text(column), column+1, what)
	}
}

var (
	groupedByCommas = regexp.MustCompile(`^[1-9]\d{0,2}(,\d{3})+(\.\d+)?$`)
	groupedByPoints = regexp.MustCompile(`^[1-9]\d{0,2}((\.\d{3})+,\d+|(\.\d{3}){2,})$`)
	ungroup         = strings.NewReplacer(" ", "", "\u00a0", "", "\u202f", "", "'", "", "\u2019", "")
)

// number returns a cell with a decimal point and no thousands separators.
func (t *csvTable) number(column int) string {
	text := t.text(column)
	if !strings.ContainsAny(text, ", '\u00a0\u202f\u2019") && strings.Count(text, ".") < 2 {
		return text
	}
	text = ungroup.Replace(text)
	switch {
	case groupedByPoints.MatchString(text):
		text = strings.ReplaceAll(text, ".", "")
	case !groupedByCommas.MatchString(text):
	case strings.Contains(text, ".") || strings.Count(text, ",") > 1:
		return strings.ReplaceAll(text, ",", "")
	case t.rows.Comma != ';':
		t.fail(column, "could have a decimal comma or a thousands separator; save the numbers with neither")
	}
	return strings.Replace(text, ",", ".", 1)
}

// parseNanos reads a cell of microseconds.
func (t *csvTable) parseNanos(column int) int64 {
	value, ok := jsonscan.Value(t.number(column)).Micros()
	if !ok || value < 0 {
		t.fail(column, "is not a time in microseconds")
	}
	return value
}
