package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"sort"
	"strings"
	"unicode/utf8"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxFileSize bounds a configuration or token file.
const maxFileSize = 1 << 20

// readText reads a small UTF-8 or UTF-16 file, and returns UTF-8 without a byte order mark.
func readText(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	decoder := unicode.BOMOverride(unicode.UTF8.NewDecoder())
	text, err := io.ReadAll(transform.NewReader(io.LimitReader(f, maxFileSize+1), decoder))
	if err == nil && len(text) > maxFileSize {
		err = fmt.Errorf("%s is larger than 1 MiB: is it the right file?", path)
	}
	return text, err
}

// document is TOML text with the positions of its keys.
type document struct {
	path    string
	text    []byte
	entries []entry
}

// entry is a table header or an assignment.
type entry struct {
	key    string // dotted, from the top level
	line   int
	offset int // of the start of its line
}

// parseDocument indexes text, and rewrites dashes in top-level keys to underscores. It stops at a
// syntax error, which decode reports.
func parseDocument(path string, text []byte) *document {
	d := &document{path: path, text: text}
	var parser unstable.Parser
	parser.Reset(text)
	var table []string
	line, countedOffset := 1, 0
	for parser.NextExpression() {
		expression := parser.Expression()
		var key []string
		if expression.Kind == unstable.KeyValue {
			key = slices.Clone(table)
		}
		start := 0
		for parts := expression.Key(); parts.Next(); {
			part := parts.Node()
			name := string(part.Data)
			if len(key) == 0 {
				raw := parser.Raw(part.Raw)
				copy(raw, bytes.ReplaceAll(raw, []byte("-"), []byte("_")))
				name = flagToKey(name)
			}
			key = append(key, name)
			start = int(part.Raw.Offset)
		}
		if expression.Kind != unstable.KeyValue {
			table = key
		}
		line += bytes.Count(text[countedOffset:start], []byte("\n"))
		countedOffset = start
		d.entries = append(d.entries, entry{strings.Join(key, "."), line, bytes.LastIndexByte(text[:start], '\n') + 1})
	}
	return d
}

func flagToKey(flag string) string { return strings.ReplaceAll(flag, "-", "_") }

func decodeStrictly(text []byte, into *Config) error {
	return toml.NewDecoder(bytes.NewReader(text)).DisallowUnknownFields().Decode(into)
}

// decode sets the keys that the document contains, or reports the first invalid one.
func (d *document) decode(into *Config) error {
	if decodeStrictly(d.text, into) == nil {
		return nil
	}
	var syntax *toml.DecodeError
	if err := toml.Unmarshal(d.text, new(map[string]any)); errors.As(err, &syntax) {
		line, column := syntax.Position()
		text := strings.Split(string(d.text), "\n")[line-1]
		reason := describeDecodeError(syntax)
		// The library names only the first byte of a pasted curly quote or non-breaking space.
		if c, size := utf8.DecodeRuneInString(text[min(column-1, len(text)):]); size > 1 {
			reason = fmt.Sprintf("%q (%U) in column %d: use ASCII quotes, spaces and signs",
				c, c, utf8.RuneCountInString(text[:column-1])+1)
		}
		key, _, _ := strings.Cut(text, "=")
		return fmt.Errorf(`%s: line %d: %.40q: %s; a valid line is: host = "node001"`,
			d.path, line, strings.TrimSpace(key), reason)
	}
	// Some errors of the library have no position, so bisect for the first entry that fails.
	decodePrefix := func(i int) error {
		if i+1 == len(d.entries) {
			return decodeStrictly(d.text, new(Config))
		}
		return decodeStrictly(d.text[:d.entries[i+1].offset], new(Config))
	}
	invalid := sort.Search(len(d.entries)-1, func(i int) bool { return decodePrefix(i) != nil })
	err := decodePrefix(invalid)
	invalidEntry := d.entries[invalid]
	if _, ok := errors.AsType[*toml.StrictMissingError](err); ok {
		return fmt.Errorf("%s: line %d: unknown key %q; %s", d.path, invalidEntry.line, invalidEntry.key, suggestKey(invalidEntry.key))
	}
	return fmt.Errorf("%s: line %d: %s: %s", d.path, invalidEntry.line, invalidEntry.key, describeDecodeError(err))
}

// findLine returns the line of the nth occurrence of key, or zero.
func (d *document) findLine(key string, nth int) int {
	for _, e := range d.entries {
		if e.key == key {
			if nth--; nth == 0 {
				return e.line
			}
		}
	}
	return 0
}

var typeMismatchPattern = regexp.MustCompile(`cannot decode TOML (.+?) into .*?(\S+)$`)

// describeDecodeError rewrites the library's errors, which name Go types.
func describeDecodeError(err error) string {
	found := typeMismatchPattern.FindStringSubmatch(err.Error())
	if found == nil {
		return strings.TrimPrefix(err.Error(), "toml: ")
	}
	var expected string
	switch goType := strings.TrimPrefix(found[2], "*"); {
	case strings.HasPrefix(goType, "[]"):
		expected = "a list in [brackets]"
	case goType == "bool":
		expected = "true or false"
	case strings.Contains(goType, "int"):
		expected = "a whole number without quotes"
	case goType == "float64":
		expected = "a number without quotes"
	case strings.HasSuffix(goType, "Settings"):
		expected = "a [table]"
	default:
		expected = `text in "quotes"`
	}
	return fmt.Sprintf("write %s, not this %s", expected, found[1])
}

// suggestKey returns a hint for a key that is in the wrong table, or spelled with dashes.
func suggestKey(key string) string {
	name := flagToKey(key[strings.LastIndexByte(key, '.')+1:])
	for _, known := range Keys() {
		if known == name || known == flagToKey(strings.ReplaceAll(key, ".", "_")) {
			return fmt.Sprintf("write %s above the first [table]", known)
		}
		if table, found := strings.CutSuffix(known, "."+name); found {
			return fmt.Sprintf("write %s under [%s]", name, table)
		}
	}
	return "docs/configuration.md lists the keys"
}
