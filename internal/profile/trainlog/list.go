package trainlog

import (
	"encoding/csv"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"golang.org/x/text/unicode/norm"
)

// numberedLine is a line of a list or table that is neither blank nor a comment.
type numberedLine struct {
	number int
	text   string
}

var (
	lineBreakPattern       = regexp.MustCompile(`\r\n|\r|\n`)
	lossHeaderPattern      = regexp.MustCompile(`(?i)loss|^value$`)
	totalLossHeaderPattern = regexp.MustCompile(`(?i)^((train(ing)?|lm|total)[ _/-])?loss$`)
	stepHeaderPattern      = regexp.MustCompile(`(?i)^((train(er)?/)?global[ _]?|_)?(steps?|iter(ation)?s?)$`)
	decimalCommaPattern    = regexp.MustCompile(`^[-+]?\d+,\d+([eE][-+]?\d+)?$`)
	groupedIntegerPattern  = regexp.MustCompile(`^[1-9]\d{0,2}([,' ]\d{3})+$`)
	bracketedListPattern   = regexp.MustCompile(`(?s)^[^\[]*\[([^\[\]]*)\][^\[]*$`)
)

// parseList reads a plain or bracketed list of losses,
// or a table with a loss column and an optional step column.
func parseList(text string) (Baseline, error) {
	var lines []numberedLine
	for i, line := range lineBreakPattern.Split(strings.ReplaceAll(norm.NFKC.String(text), "\u2212", "-"), -1) {
		if trimmed := strings.TrimSpace(line); strings.Trim(trimmed, ",;|-:\" \t\x1a") != "" && trimmed[0] != '#' {
			lines = append(lines, numberedLine{i + 1, line})
		}
	}
	first := slices.IndexFunc(lines, func(l numberedLine) bool { return isDataRow(l.text) })
	if first < 0 {
		return Baseline{}, ErrNoLosses
	}
	rows := lines[first:]
	if first > 0 && !strings.ContainsRune(rows[0].text, '[') {
		separator := detectSeparator(lines[first-1].text)
		if header := splitCells(lines[first-1].text, separator); len(header) > 1 && len(splitCells(rows[0].text, separator)) > 1 &&
			(separator != ' ' || slices.ContainsFunc(header, stepHeaderPattern.MatchString)) {
			return parseTable(lines[first-1].number, header, rows, separator)
		}
	}
	return parseHeaderlessList(rows)
}

// isDataRow reports whether line holds numbers, as opposed to a title or a header.
func isDataRow(line string) bool {
	if _, list, ok := strings.Cut(line, "["); ok {
		if line = strings.TrimSpace(list); line == "" {
			return true
		}
	}
	separator := detectSeparator(line)
	cells := splitCells(strings.Trim(line, "[]()"), separator)
	if separator == ' ' {
		cells = cells[:min(1, len(cells))]
	}
	return slices.ContainsFunc(cells, func(cell string) bool {
		_, err := parseLoss(cell)
		return err == nil
	})
}

func detectSeparator(line string) rune {
	for _, separator := range "\t;|,:" {
		if strings.ContainsRune(line, separator) {
			return separator
		}
	}
	return ' '
}

func splitCells(line string, separator rune) []string {
	if separator == ' ' {
		return strings.Fields(line)
	}
	reader := csv.NewReader(strings.NewReader(line))
	reader.Comma, reader.LazyQuotes, reader.TrimLeadingSpace = separator, true, separator != '\t'
	cells, _ := reader.Read() // one line with lazy quotes cannot be malformed
	for i, cell := range cells {
		cells[i] = strings.TrimSpace(cell)
	}
	return cells
}

func parseLoss(cell string) (float64, error) {
	cell = strings.Trim(cell, `"' `)
	if decimalCommaPattern.MatchString(cell) {
		cell = strings.Replace(cell, ",", ".", 1)
	}
	return strconv.ParseFloat(cell, 64)
}

func parseStep(cell string) (int64, bool) {
	if groupedIntegerPattern.MatchString(cell) {
		cell = strings.NewReplacer(",", "", "'", "", " ", "").Replace(cell)
	} else if strings.Contains(cell, ".") && groupedIntegerPattern.MatchString(strings.ReplaceAll(cell, ".", ",")) {
		return 0, false // "1.000" is ambiguous: 1 or 1000.
	}
	step, err := parseLoss(cell)
	return int64(step), err == nil && step >= 0 && step < 1<<53 && step == math.Trunc(step)
}

func newNotANumberError(line int, cell string) error {
	return fmt.Errorf("line %d: %.40q is not a number: give a training log, a list of numbers, or a table with step and loss columns", line, cell)
}

func parseTable(headerLine int, header []string, rows []numberedLine, separator rune) (Baseline, error) {
	lossIndex := slices.IndexFunc(header, totalLossHeaderPattern.MatchString)
	if lossIndex < 0 {
		lossIndex = slices.IndexFunc(header, lossHeaderPattern.MatchString)
		if lossIndex < 0 || slices.ContainsFunc(header[lossIndex+1:], lossHeaderPattern.MatchString) {
			return Baseline{}, fmt.Errorf("line %d: cannot determine which column is the loss: name it \"loss\"", headerLine)
		}
	}
	stepIndex := slices.IndexFunc(header, stepHeaderPattern.MatchString)
	baseline := Baseline{Losses: make(map[int64]float64), InOrder: stepIndex < 0}
	for i, row := range rows {
		cells := splitCells(row.text, separator)
		if slices.ContainsFunc(cells[min(len(header), len(cells)):], func(cell string) bool { return cell != "" }) {
			return Baseline{}, fmt.Errorf("line %d has more cells than the header: write decimals with a point", row.number)
		}
		if len(cells) <= max(lossIndex, stepIndex) || cells[lossIndex] == "" || cells[lossIndex] == header[lossIndex] {
			continue
		}
		value, err := parseLoss(cells[lossIndex])
		if err != nil {
			return Baseline{}, newNotANumberError(row.number, cells[lossIndex])
		}
		step, isInteger := int64(i+1), true
		if stepIndex >= 0 {
			step, isInteger = parseStep(cells[stepIndex])
		}
		if !isInteger {
			return Baseline{}, fmt.Errorf("line %d: the step %.40q is not a plain integer", row.number, cells[stepIndex])
		}
		baseline.Losses[step] = value
	}
	return baseline, nil
}

// parseHeaderlessList reads numbers that have no header.
func parseHeaderlessList(rows []numberedLine) (Baseline, error) {
	texts := make([]string, len(rows))
	for i, row := range rows {
		texts[i] = row.text
	}
	joined := strings.Join(texts, "\n")
	if match := bracketedListPattern.FindStringSubmatch(joined); match != nil {
		texts = strings.Split(match[1], "\n")
	} else if numbered, err := hasStepColumn(rows); err != nil {
		return Baseline{}, err
	} else if numbered {
		return parseTable(0, []string{"step", "loss"}, rows, detectSeparator(rows[0].text))
	}
	// Losses are not integers, so without any decimal point "2,5" is 2.5.
	commaSeparates := strings.Contains(joined, ".") || strings.Contains(joined, "[")
	baseline := Baseline{Losses: make(map[int64]float64), InOrder: true}
	for i, text := range texts {
		for cell := range strings.FieldsFuncSeq(text, func(c rune) bool {
			return unicode.IsSpace(c) || c == ';' || c == '|' || c == ',' && commaSeparates
		}) {
			value, err := parseLoss(strings.Trim(cell, ",()"))
			if err != nil {
				return Baseline{}, newNotANumberError(rows[i].number, cell)
			}
			baseline.Losses[int64(len(baseline.Losses)+1)] = value
		}
	}
	return baseline, nil
}

// hasStepColumn reports whether each row is a step and then a loss.
func hasStepColumn(rows []numberedLine) (bool, error) {
	separator := detectSeparator(rows[0].text)
	maxCellCount := 0
	for _, row := range rows {
		cells := splitCells(row.text, separator)
		if len(cells) < 2 || cells[1] == "" || decimalCommaPattern.MatchString(strings.TrimSpace(row.text)) {
			return false, nil
		}
		if cells[0] == "" || strings.Trim(cells[0], "0123456789") != "" {
			return false, nil
		}
		maxCellCount = max(maxCellCount, len(cells))
	}
	if maxCellCount > 2 && len(rows) > 1 {
		return false, fmt.Errorf("line %d: cannot determine which column is the loss: add a header such as step,loss", rows[0].number)
	}
	return maxCellCount == 2, nil
}
