package traceevent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"

	"monitord/internal/profile"
)

// initialWindowSize is small enough to stay in the processor's cache.
const initialWindowSize = 128 << 10

// window is the part of the input that is in memory.
type window struct {
	source io.Reader
	buffer []byte
	// rest is the part of buffer that has not been consumed.
	rest []byte
	// read counts the bytes taken from source.
	read int64
	eof  bool
}

// offset is the index of rest in the input.
func (w *window) offset() int64 { return w.read - int64(len(w.rest)) }

// isFull reports whether rest may grow no further.
func (w *window) isFull() bool { return len(w.rest) >= profile.MaxLine }

// extend appends more input to rest. The window must not be full.
func (w *window) extend(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	size := min(max(initialWindowSize, 2*len(w.rest)), profile.MaxLine)
	w.buffer = append(slices.Grow(w.buffer[:0], size), w.rest...)
	for len(w.buffer) < size && !w.eof {
		n, err := w.source.Read(w.buffer[len(w.buffer):size])
		w.buffer = w.buffer[:len(w.buffer)+n]
		w.read += int64(n)
		switch {
		case errors.Is(err, io.EOF):
			w.eof = true
		case errors.Is(err, io.ErrUnexpectedEOF):
			return profile.ErrIncomplete
		case err != nil:
			return err
		}
	}
	w.rest = w.buffer
	if w.read > profile.MaxDecoded {
		return fmt.Errorf("larger than the limit of %d GiB", profile.MaxDecoded>>30)
	}
	return nil
}

// seek advances to the first group of the next match of pattern, and stops at the offset limit. If there is no
// match, rest keeps the end of the input.
func (w *window) seek(ctx context.Context, pattern *regexp.Regexp, limit int64) (bool, error) {
	const longestMatch = 4 << 10
	for {
		if match := pattern.FindSubmatchIndex(w.rest); match != nil {
			w.rest = w.rest[match[2]:]
			return true, nil
		}
		if w.eof || w.read >= limit {
			return false, nil
		}
		if w.isFull() {
			w.rest = w.rest[len(w.rest)-longestMatch:]
		}
		if err := w.extend(ctx); err != nil {
			return false, err
		}
	}
}
