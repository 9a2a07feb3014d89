// Package traceevent streams the events of a Chrome trace in bounded memory.
// Invalid JSON causes only the enclosing event or field to be skipped.
package traceevent

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"monitord/internal/profile"
	"monitord/internal/profile/internal/jsonscan"
)

// Errors for input that is not a trace.
var (
	ErrNotJSON  = jsonscan.ErrSyntax
	ErrNoEvents = errors.New(`no "traceEvents" list`)
)

var errTooLong = fmt.Errorf("longer than %d MiB", profile.MaxLine>>20)

// Handler receives a trace. Values are valid only during a call.
type Handler struct {
	// Event is called for each event, in the file's order. If it returns an error, the event is reported as skipped.
	Event func(*Event) error
	// Fields holds a function for each top-level key of interest.
	Fields map[string]func(jsonscan.Value)
	// OnError is called for each skipped event or member.
	OnError func(message string)
	// BareArray accepts a trace that is only a list of events.
	BareArray bool
}

// maxSkipped is the number of invalid events above which a trace with mostly invalid events is rejected.
const maxSkipped = 100_000

// maxPreamble is the maximum offset at which the events may begin.
const maxPreamble = 2 * profile.MaxLine

// Read passes the trace in source to h. It returns profile.ErrIncomplete when
// source ends before the trace does.
func Read(ctx context.Context, source io.Reader, h Handler) error {
	text := transform.NewReader(bufio.NewReaderSize(source, initialWindowSize), unicode.BOMOverride(transform.Nop))
	r := reader{Handler: h, source: text, scanner: jsonscan.Scanner{Lenient: true}}
	var object, array bool
	scanErr, err := r.scan(ctx, func(s *jsonscan.Scanner) {
		object = s.Accept('{')
		array = !object && s.Accept('[')
	})
	switch {
	case err != nil:
		return err
	case errors.Is(scanErr, jsonscan.ErrTruncated):
		return profile.ErrIncomplete
	case object:
		return r.readObject(ctx)
	case array && h.BareArray:
		return r.readEvents(ctx)
	case array:
		return ErrNoEvents
	}
	return ErrNotJSON
}

type reader struct {
	Handler
	window
	scanner   jsonscan.Scanner
	hasEvents bool
}

// scan consumes one JSON token or value by calling scanToken, which it repeats on more input while the window
// ends within that token. An invalid token is not consumed, and is reported in scanErr; err is a read error.
func (r *reader) scan(ctx context.Context, scanToken func(*jsonscan.Scanner)) (scanErr, err error) {
	for {
		r.scanner.Reset(r.rest)
		scanToken(&r.scanner)
		switch scanErr = r.scanner.Err(); {
		case scanErr == nil:
			r.rest = r.rest[r.scanner.Pos():]
			return nil, nil
		case !errors.Is(scanErr, jsonscan.ErrTruncated) || r.eof:
			return scanErr, nil
		case r.isFull():
			return errTooLong, nil
		}
		if err := r.extend(ctx); err != nil {
			return nil, err
		}
	}
}

// member is one key of the top-level object, or that object's end.
type member struct {
	key         string
	value       jsonscan.Value
	events, end bool
}

func (m *member) scan(s *jsonscan.Scanner) {
	key := s.Key()
	*m = member{key: string(key), end: key == nil}
	if m.key == "traceEvents" {
		m.events = s.Array()
	} else if !m.end {
		m.value = s.Value()
	}
}

func (r *reader) readObject(ctx context.Context) error {
	for r.hasEvents || r.offset() < maxPreamble {
		var m member
		scanErr, err := r.scan(ctx, m.scan)
		done := false
		switch {
		case err != nil:
		case scanErr != nil:
			done, err = r.skipMember(ctx, m.key, scanErr)
		case m.end && !r.hasEvents:
			return ErrNoEvents
		case m.end:
			// Unescaped text can close the object early, and a gzip's checksum comes last.
			var more bool
			more, err = r.seek(ctx, r.compileKeyPattern(), math.MaxInt64)
			done = !more
		case m.events:
			r.hasEvents = true
			err = r.readEvents(ctx)
		case r.Fields[m.key] != nil:
			r.Fields[m.key](m.value)
		}
		if done || err != nil {
			return err
		}
	}
	return ErrNoEvents
}

// compileKeyPattern matches the top-level keys that are handled.
func (r *reader) compileKeyPattern() *regexp.Regexp {
	keys := []string{"traceEvents"}
	for key := range r.Fields {
		keys = append(keys, regexp.QuoteMeta(key))
	}
	slices.Sort(keys)
	return regexp.MustCompile(`("(?:` + strings.Join(keys, "|") + `)"\s*:)`)
}

// skipMember advances from an invalid top-level member to the next handled one.
func (r *reader) skipMember(ctx context.Context, key string, scanErr error) (done bool, err error) {
	isHandled := r.Fields[key] != nil
	truncated := errors.Is(scanErr, jsonscan.ErrTruncated)
	if truncated && (isHandled || key == "" || !r.hasEvents) {
		return true, profile.ErrIncomplete
	}
	if isHandled {
		r.OnError(fmt.Sprintf("byte %d: %q: %v; skipped", r.offset(), key, scanErr))
	}
	limit := int64(maxPreamble)
	if r.hasEvents {
		limit = math.MaxInt64
	}
	if key != "" {
		_, r.rest, _ = bytes.Cut(r.rest, []byte(":"))
	} else {
		r.rest = r.rest[1:]
	}
	switch found, err := r.seek(ctx, r.compileKeyPattern(), limit); {
	case found || err != nil:
		return false, err
	case !r.hasEvents && errors.Is(scanErr, jsonscan.ErrSyntax):
		return true, ErrNotJSON
	case !r.hasEvents:
		return true, ErrNoEvents
	case !bytes.HasSuffix(bytes.TrimSpace(r.rest), []byte("}")):
		return true, profile.ErrIncomplete
	}
	return true, nil
}

var (
	nextEvent = regexp.MustCompile(`,\s*(\{)\s*"(?:ph|name|cat|args|ts|dur|pid|tid)"\s*:`)
	eventsEnd = regexp.MustCompile(`\}[\s,]*\]`)
)

// readEvents reads a list of events to its end.
func (r *reader) readEvents(ctx context.Context) error {
	var event Event
	var more bool
	schema := jsonscan.Schema{Classify: classifyEventKey}
	scanEvent := func(s *jsonscan.Scanner) {
		if more = s.Element(); more {
			event.scan(s, &schema)
		}
	}
	for number, skipped := 1, 0; ; number++ {
		offset := r.offset()
		scanErr, err := r.scan(ctx, scanEvent)
		switch {
		case err != nil:
			return err
		case errors.Is(scanErr, jsonscan.ErrTruncated):
			return profile.ErrIncomplete
		case scanErr != nil:
			if more, err = r.skipEvent(ctx); err != nil {
				return err
			}
		case more:
			scanErr = r.Event(&event)
		}
		if scanErr != nil {
			r.OnError(fmt.Sprintf("event %d, after byte %d: %v; skipped", number, offset, scanErr))
			if skipped++; skipped > maxSkipped && 2*skipped > number {
				return fmt.Errorf("most of its first %d events are invalid", number)
			}
		}
		if !more {
			return nil
		}
	}
}

// skipEvent advances from an invalid event to the next one, or past the list's end.
func (r *reader) skipEvent(ctx context.Context) (more bool, err error) {
	r.rest = bytes.TrimLeft(r.rest, ", \t\r\n")
	if more, err = r.seek(ctx, nextEvent, math.MaxInt64); more || err != nil {
		return more, err
	}
	end := eventsEnd.FindIndex(r.rest)
	if end == nil {
		return false, profile.ErrIncomplete
	}
	r.rest = r.rest[end[1]:]
	return false, nil
}
