package jsonscan

import (
	"bytes"
	"cmp"

	"monitord/internal/profile"
)

// DecodeLines calls decodeLine for each of lines, as passed to a profile.LineDecoder.
// A line that fails becomes a problem of out.
func DecodeLines(out *profile.Stream, path string, number int64, lines []byte, decodeLine func(line []byte) error) {
	for len(lines) > 0 {
		// bytes.Lines would clip the line's capacity, which Schema's fast path needs.
		line := lines[:cmp.Or(bytes.IndexByte(lines, '\n')+1, len(lines))]
		lines = lines[len(line):]
		if len(line) > profile.MaxLine {
			out.Problemf(path, "line %d: longer than %d MiB; skipped", number, profile.MaxLine>>20)
		} else if err := decodeLine(line); err != nil {
			out.Problemf(path, "line %d: %v; skipped", number, err)
		}
		number++
	}
}

// ScanObjects calls decode for each object in line, with s inside the object. decode must read to
// the object's end, and must return s.Err, if there is one, before it acts on what it read.
func (s *Scanner) ScanObjects(line []byte, decode func() error) error {
	if line[0] != '{' {
		// Truncation under a writer leaves NULs, and editors a byte order mark.
		line = bytes.TrimLeft(line, "\x00\uFEFF")
	}
	for s.Reset(line); !s.Done(); {
		if !s.Accept('{') {
			return ErrSyntax
		}
		if err := decode(); err != nil {
			return err
		}
	}
	return nil
}
