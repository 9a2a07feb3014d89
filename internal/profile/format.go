package profile

import (
	"context"
	"errors"
	"os"
)

// Decoder errors that do not mean corrupt input.
var (
	// ErrIncomplete means that the writer has not finished: try again later.
	ErrIncomplete = errors.New("not completely written")
	// ErrFormatMismatch means that the file matches by name only, and is ignored without a message.
	ErrFormatMismatch = errors.New("not of this format")
)

// Limits that every decoder enforces.
const (
	// MaxLine is the longest line of a tailed file, and the largest single
	// value of a whole file.
	MaxLine = 4 << 20
	// MaxDepth is the deepest nesting.
	MaxDepth = 64
	// MaxDecoded is the maximum decompressed size of one file.
	MaxDecoded = 64 << 30
)

// PathMatch holds the properties that a format derives from a file's path.
type PathMatch struct {
	Feed Feed
	// Unit is shared by the files that make one Stream. For a whole-file format
	// it is the path of the file or profiler directory; for a tailed one, any text
	// that is equal across rotated files, which are read in the order of their names.
	Unit string
	// Rank and PID are Unknown and zero when the path does not give them.
	Rank, PID int
	// Host is set only when the producer itself puts its host's name in the path.
	Host string
	// MarksComplete is set for a file whose presence proves its unit complete.
	MarksComplete bool
	// NeedsQuiescence is set when an incomplete unit could decode without an error, so that the
	// unit must first be marked complete or stay unchanged for the quiescence period.
	NeedsQuiescence bool
	// Ambiguous is set when the name also matches temporary files, or those of other
	// programs, so that an unreadable file is not reported.
	Ambiguous bool
}

// Opener opens a regular file for reading. Decoders open nothing in any other
// way, so that the caller can keep them inside the watched directories.
type Opener func(path string) (*os.File, error)

// Format reads one kind of input. Exactly one of NewLineDecoder and DecodeFiles is set.
type Format struct {
	// Name describes the format to a user, such as "Kineto traces (*.json, *.json.gz)".
	Name string
	// MatchPath examines the path, and does no I/O.
	MatchPath func(path string) (PathMatch, bool)
	// NewLineDecoder returns the decoder of one tailed stream.
	NewLineDecoder func(out *Stream) LineDecoder
	// Frame, when set, replaces line splitting for a tailed format. It returns the length of the
	// complete records at the start of data, or 0 if it needs more. final is set when no more data
	// will follow. len(data) is at most MaxLine+1, and at that length the result must be positive.
	// A result above len(data) skips that many bytes, for an oversized record. Decode receives
	// the records unchanged.
	Frame func(data []byte, final bool) int
	// SplitAtCR makes Decode also receive an unterminated last line up to its last carriage
	// return, with no newline appended. Progress bars write such lines.
	SplitAtCR bool
	// DecodeFiles decodes a unit, given the paths of its matched files. On an error,
	// the caller discards out.
	DecodeFiles func(ctx context.Context, open Opener, files []string, out *Stream) error
}

// LineDecoder decodes a tailed stream. What it adds to its Stream depends only
// on the lines so far, and not on how they were split among calls.
type LineDecoder interface {
	// Decode reads whole lines, each ending in a newline; the first is line
	// number firstLine of path. It does not keep the bytes. Bad lines become
	// problems. ErrFormatMismatch means that the stream is not of this format.
	Decode(path string, firstLine int64, lines []byte) error
}

// Resumable is a LineDecoder whose output depends on earlier lines. After a
// restart, Resume gets what Save returned at the offset where reading resumes.
type Resumable interface {
	Save() []byte
	Resume(saved []byte) error
}
