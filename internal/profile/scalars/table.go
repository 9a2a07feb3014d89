package scalars

import (
	"bytes"
	"encoding/csv"
	"fmt"
	"math"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/unicode/norm"

	"monitord/internal/codec"
	"monitord/internal/profile"
	"monitord/internal/profile/internal/logstep"
)

// maxTitleLines bounds the lines that may precede a table's header.
const maxTitleLines = 10

// NewTableFormat returns the format of Lightning's metrics.csv. lossColumn names the training loss, or is empty.
func NewTableFormat(lossColumn string) profile.Format {
	return profile.Format{
		Name: "Lightning's metrics.csv",
		MatchPath: func(path string) (profile.PathMatch, bool) {
			return profile.PathMatch{Feed: profile.TrainingLog, Unit: path, Rank: profile.Unknown},
				strings.EqualFold(filepath.Base(path), "metrics.csv")
		},
		NewLineDecoder: func(out *profile.Stream) profile.LineDecoder {
			return &tableDecoder{series: newSeries(out, profile.MetricsTable, lossColumn)}
		},
	}
}

// tableDecoder reads one CSV file that has a step column and a column for each metric.
type tableDecoder struct {
	series
	header tableHeader
	// cells is the buffer of splitRow.
	cells [][]byte
}

type tableHeader struct {
	// Columns is empty until the header has been read.
	Columns   [][]byte `cbor:"Columns"`
	StepIndex int      `cbor:"StepIndex"`
	Separator byte     `cbor:"Separator"`
	// LastStep is the highest step so far, and IsRewritten is set while rows up to it are repeated.
	LastStep    int64 `cbor:"LastStep"`
	IsRewritten bool  `cbor:"IsRewritten"`
}

// Decode implements profile.LineDecoder.
func (d *tableDecoder) Decode(path string, lineNumber int64, lines []byte) error {
	for row := range bytes.Lines(lines) {
		// A spreadsheet may end its rows with a carriage return alone.
		for part := range bytes.SplitSeq(bytes.TrimRight(row, "\r\n"), []byte("\r")) {
			switch {
			case (len(d.header.Columns) == 0 || lineNumber == 1) && d.readHeader(part):
			case len(d.header.Columns) > 0:
				d.readRow(path, lineNumber, part)
			case lineNumber > maxTitleLines:
				return profile.ErrFormatMismatch
			}
		}
		lineNumber++
	}
	d.flush()
	return nil
}

func (d *tableDecoder) readHeader(row []byte) bool {
	row = bytes.TrimPrefix(row, []byte("\ufeff"))
	for _, separator := range []byte(",;\t|") {
		columns := d.splitRow(row, separator)
		stepIndex := slices.IndexFunc(columns, func(name []byte) bool {
			return bytes.EqualFold(name, []byte("step")) || bytes.EqualFold(name, []byte("global_step"))
		})
		if stepIndex < 0 || len(columns) < 2 {
			continue
		}
		// Lightning rewrites the whole file when a new metric adds a column.
		h := &d.header
		h.IsRewritten = len(h.Columns) > 0 && len(columns) > len(h.Columns) && d.state.HasSteps
		h.Columns, h.StepIndex, h.Separator = nil, stepIndex, separator
		for _, name := range columns {
			h.Columns = append(h.Columns, bytes.Clone(name))
		}
		return true
	}
	return false
}

// splitRow returns the trimmed cells of row. The result is valid until the next call.
func (d *tableDecoder) splitRow(row []byte, separator byte) [][]byte {
	d.cells = d.cells[:0]
	if bytes.IndexByte(row, '"') < 0 {
		for cell := range bytes.SplitSeq(row, []byte{separator}) {
			d.cells = append(d.cells, bytes.TrimSpace(cell))
		}
		return d.cells
	}
	reader := csv.NewReader(bytes.NewReader(row))
	reader.Comma, reader.LazyQuotes = rune(separator), true
	cells, _ := reader.Read() // One line with lazy quotes cannot be malformed.
	for _, cell := range cells {
		d.cells = append(d.cells, []byte(strings.TrimSpace(cell)))
	}
	return d.cells
}

func (d *tableDecoder) readRow(path string, lineNumber int64, row []byte) {
	h := &d.header
	cells := d.splitRow(row, h.Separator)
	if len(cells) <= h.StepIndex || len(cells[h.StepIndex]) == 0 || bytes.Equal(cells[h.StepIndex], h.Columns[h.StepIndex]) {
		return
	}
	number, ok := parseCell(cells[h.StepIndex])
	if !ok || number < 0 || number >= 1<<53 || number != math.Trunc(number) {
		d.out.Problemf(path, "line %d: the step is not an integer; skipped", lineNumber)
		return
	}
	if slices.ContainsFunc(cells[min(len(cells), len(h.Columns)):], func(cell []byte) bool { return len(cell) > 0 }) {
		d.out.Problemf(path, "line %d: %d cells, but the header has %d; skipped", lineNumber, len(cells), len(h.Columns))
		return
	}
	step := int64(number)
	if h.IsRewritten && step <= h.LastStep {
		return
	}
	h.IsRewritten, h.LastStep = false, step
	for i, cell := range cells[:min(len(cells), len(h.Columns))] {
		if len(cell) == 0 {
			continue
		}
		metric, isUsed := d.metrics.Classify(h.Columns[i])
		if !isUsed {
			continue
		}
		if value, ok := parseCell(cell); ok {
			d.add(h.Columns[i], metric, step, 0, value)
		} else if metric.Field == logstep.Loss {
			d.out.Problemf(path, "line %d: the loss is not a number; skipped", lineNumber)
		}
	}
}

// parseCell parses a number, also as a spreadsheet saves it: with a decimal comma, full-width digits or a typographic minus sign.
func parseCell(cell []byte) (float64, bool) {
	value, err := strconv.ParseFloat(string(cell), 64)
	if err != nil {
		value, err = strconv.ParseFloat(cellNormalizer.Replace(norm.NFKC.String(string(cell))), 64)
	}
	return value, err == nil
}

var cellNormalizer = strings.NewReplacer(",", ".", "\u2212", "-")

// tableState is the persisted state of a tableDecoder.
type tableState struct {
	Series *seriesState `cbor:"Series"`
	Header *tableHeader `cbor:"Header"`
}

// Save implements profile.Resumable.
func (d *tableDecoder) Save() []byte {
	saved, _ := codec.Marshal(tableState{&d.state, &d.header}) // The state has no type that can fail to encode.
	return saved
}

// Resume implements profile.Resumable.
func (d *tableDecoder) Resume(saved []byte) error {
	if err := codec.Unmarshal(saved, &tableState{&d.state, &d.header}); err != nil {
		return fmt.Errorf("state of a metrics table: %w", err)
	}
	return nil
}
