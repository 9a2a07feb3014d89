package report

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"monitord/internal/alert"
)

// unknownCell is the table cell of an unknown value.
const unknownCell = "-"

// printer builds terminal output, with control characters escaped.
type printer struct{ strings.Builder }

func (p *printer) printLine(format string, args ...any) {
	p.WriteString(alert.EscapeControlCharacters(strings.TrimRight(fmt.Sprintf(format, args...), " ")) + "\n")
}

func (p *printer) printHeading(format string, args ...any) {
	p.printLine("")
	p.printLine(format, args...)
}

// printTable prints rows under a header. A title with the prefix "<" makes its column left-aligned. A
// column with no known value is omitted.
func (p *printer) printTable(header []string, rows [][]string) {
	lines := make([]strings.Builder, len(rows)+1)
	for column, title := range header {
		title, left := strings.CutPrefix(title, "<")
		cells := []string{title}
		width := utf8.RuneCountInString(title)
		for _, row := range rows {
			cells = append(cells, alert.EscapeControlCharacters(row[column]))
			width = max(width, utf8.RuneCountInString(cells[len(cells)-1]))
		}
		if !slices.ContainsFunc(cells[1:], func(cell string) bool { return cell != unknownCell && cell != "" }) {
			continue
		}
		if left {
			width = -width
		}
		for i, cell := range cells {
			fmt.Fprintf(&lines[i], "  %*s", width, cell)
		}
	}
	for i := range lines {
		p.printLine("%s", lines[i].String())
	}
}

// String formats v with at least three significant digits and at most six decimals.
func (v Value) String() string {
	if !v.Known() {
		return unknownCell
	}
	decimals := 3
	if size := math.Abs(float64(v)); size >= 10 || size == 0 {
		decimals = 1
	} else if size >= 1 {
		decimals = 2
	} else if size < 0.1 {
		decimals = min(2-int(math.Floor(math.Log10(size))), 6)
	}
	return strconv.FormatFloat(float64(v), 'f', decimals, 64)
}

func (v Value) format(layout string) string {
	if !v.Known() {
		return unknownCell
	}
	return fmt.Sprintf(layout, float64(v))
}
