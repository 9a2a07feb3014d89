package traceevent

import (
	"context"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"monitord/internal/profile"
	"monitord/internal/profile/internal/jsonscan"
)

type trace struct {
	names, problems []string
	base            string
}

func read(ctx context.Context, text string) (trace, error) {
	var actual trace
	err := Read(ctx, strings.NewReader(text), Handler{
		Event: func(e *Event) error {
			actual.names = append(actual.names, string(e.Name.Text()))
			return nil
		},
		Fields:    map[string]func(jsonscan.Value){"base": func(v jsonscan.Value) { actual.base = string(v) }},
		OnError:   func(message string) { actual.problems = append(actual.problems, message) },
		BareArray: true,
	})
	return actual, err
}

const (
	first = `{"ph": "X", "name": "first", "args": {"a": [1, {"b": 2}]}}`
	last  = `{"args": {}, "name": "last", "ph": "X"}`
)

func surroundWithEvents(middle string) string {
	return `{"traceEvents": [` + first + ",\n" + middle + ",\n" + last + `], "base": 7}`
}

func TestRead_AcceptsKnownInvalidJSON(t *testing.T) {
	for middle, name := range map[string]string{
		`{"name": "say "hi" there", "ts": 1}`:                 `say "hi" there`,
		"{\"name\": \"a\x01\xff\nb\"}":                        "a\x01\xff\nb",
		`{"name": "C:\Users\x.py"}`:                           `C:\Users\x.py`,
		`{"name": "n", "args": {"occupancy": N/A}}`:           "n",
		`{"name": "n", "args": {"Description": , "a": 1}}`:    "n",
		`{"name": "n", "args": {"Description": mesh (dp) }}`:  "n",
		`,{"name": "n", "args": {, "a": 1,,}, "unknown": []}`: "n",
	} {
		actual, err := read(t.Context(), surroundWithEvents(middle))
		require.NoError(t, err, middle)
		assert.Equal(t, trace{names: []string{"first", name, "last"}, base: "7"}, actual, middle)
	}
}

func TestRead_SkipsOnlyTheInvalidEvent(t *testing.T) {
	for _, scanErr := range []string{
		`{"name": "f("a", "b")", "ts": 1}`, `{"name": "C:\dir\", "ts": 1}`, `{"name" 5}`, `17`, "\x00\x00",
		`{"args": {"a": ` + strings.Repeat("[", 100) + `}}`, `{"name": "` + strings.Repeat("x", 2*profile.MaxLine) + `"}`,
	} {
		actual, err := read(t.Context(), surroundWithEvents(scanErr))
		require.NoError(t, err, "%.40s", scanErr)
		assert.Equal(t, []string{"first", "last"}, actual.names, "%.40s", scanErr)
		assert.Equal(t, "7", actual.base)
		require.Len(t, actual.problems, 1)
		assert.Contains(t, actual.problems[0], "event 2")
	}
	actual, err := read(t.Context(), `{"traceEvents": [`+first+`, {"name" 5}], "base": 7}`)
	require.NoError(t, err)
	assert.Equal(t, "7", actual.base, "the last event is invalid")
}

func TestRead_FindsFieldsAfterUnescapedText(t *testing.T) {
	for _, info := range []string{`["a "b": c"]`, `["odd " quote"]`, `"x"} {y"`} {
		for text, base := range map[string]string{
			`{"traceEvents": [` + first + `], "INFO": ` + info + `, "base": 7}`: "7",
			`{"traceEvents": [` + first + `], "INFO": ` + info + `}`:            "",
		} {
			actual, err := read(t.Context(), text)
			require.NoError(t, err, text)
			assert.Equal(t, trace{names: []string{"first"}, base: base}, actual, text)
		}
	}
}

func TestRead_EveryTruncationIsIncomplete(t *testing.T) {
	for _, text := range []string{surroundWithEvents(first), "[" + first + "," + last + "]"} {
		for truncatedLength := range len(text) {
			_, err := read(t.Context(), text[:truncatedLength])
			require.ErrorIs(t, err, profile.ErrIncomplete, text[:truncatedLength])
		}
	}
}

func TestRead_EventsSpanWindows(t *testing.T) {
	actual, err := read(t.Context(), surroundWithEvents(strings.Repeat(first+",", 9999)+`{"name": "`+strings.Repeat("x", 1<<20)+`"}`))
	require.NoError(t, err)
	assert.Len(t, actual.names, 10002)
	assert.Empty(t, actual.problems)
}

func TestRead_ResavedByAnEditor(t *testing.T) {
	plain := strings.ReplaceAll(surroundWithEvents(first), "\n", "\r\n")
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(plain)
	require.NoError(t, err)
	for _, text := range []string{"\uFEFF" + plain, wide} {
		actual, err := read(t.Context(), text)
		require.NoError(t, err)
		assert.Equal(t, trace{names: []string{"first", "first", "last"}, base: "7"}, actual)
	}
}

func TestRead_StopsOnCancel(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := read(ctx, surroundWithEvents(first))
	assert.ErrorIs(t, err, context.Canceled)
}
