package watch

import (
	"bytes"
	"cmp"
	"errors"
	"hash/crc32"
	"io"
	"math"
	"os"
	"slices"
	"sync"
)

// ErrReplaced means that a file no longer holds the content that was read from it.
var ErrReplaced = errors.New("truncated or replaced")

const (
	chunkSize = 256 << 10
	// fingerprintSize is the number of bytes that each fingerprint of a Position covers.
	fingerprintSize = 256
)

// Position is an offset in a file's content, decompressed and in UTF-8. The zero value is the start
// of any file. A file is identified by fingerprints, since inodes are reused, and change when a
// copy replaces a file.
type Position struct {
	_      struct{} `cbor:",toarray"`
	Offset int64
	// Lines counts the lines before Offset.
	Lines int64
	// Head and Last are the CRC-32 of the first bytes, and of those just before Offset.
	Head, Last uint32
	// SkipLine is set when the rest of the line at Offset is to be dropped.
	SkipLine bool
}

// Chunk is the result of one read.
type Chunk struct {
	// Lines holds complete lines or records, and is valid until the next read. The first has the number FirstLine.
	Lines     []byte
	FirstLine int64
	// TooLong is set when line FirstLine exceeds Framing.MaxLength, and is dropped.
	TooLong bool
	// NULCount counts the NUL bytes that were dropped.
	NULCount int
	// atEnd is set when no more can be read now, and atHole when NUL bytes are the reason.
	// A network file system returns those until the data arrives.
	atEnd, atHole bool
}

// Framing selects how content is split into lines or records.
type Framing struct {
	// MaxLength is the length in bytes of the longest line or record. Longer lines are dropped.
	MaxLength int
	// SplitAtCR also returns an unterminated last line up to its last carriage return.
	SplitAtCR bool
	// Split, when set, replaces line splitting and NUL byte handling. It returns the length of the
	// complete records at the start of data. A result above len(data) skips that many bytes.
	Split func(data []byte, final bool) int
}

// tailReader reads chunks from one open file.
type tailReader struct {
	Position
	// size is the offset at which reading stops: the content's size when the file was opened, or
	// math.MaxInt64 while that is unknown.
	size int64
	// holeLimit is the offset before which NUL bytes are dropped, and not waited for.
	holeLimit int64
	// final makes an unterminated last line count.
	final bool

	file    *os.File
	decoded *decodedReader // nil unless the file needs decoding
	framing Framing
	buffer  *[]byte
}

var bufferPool = sync.Pool{New: func() any { return new([]byte) }}

// openTail opens path at a position that was reached in it, or in a copy of it that may be compressed.
// decoded may be nil.
func (t *Tree) openTail(path string, at Position, framing Framing, decoded *decodedReader) (*tailReader, error) {
	file, err := t.Open(path)
	if err != nil {
		return nil, err
	}
	return newTailReader(file, at, framing, decoded)
}

// newTailReader takes ownership of file, also when it fails.
func newTailReader(file *os.File, at Position, framing Framing, decoded *decodedReader) (*tailReader, error) {
	tail := &tailReader{Position: at, file: file, framing: framing, buffer: bufferPool.Get().(*[]byte)}
	if err := tail.verifyPosition(decoded); err != nil {
		tail.close()
		return nil, err
	}
	return tail, nil
}

// isDecoded reports whether the file is compressed or in UTF-16.
func (t *tailReader) isDecoded() bool { return t.decoded != nil }

func (t *tailReader) close() {
	_ = t.file.Close() // The file is read-only.
	t.release()
}

// release frees all resources except the file.
func (t *tailReader) release() {
	bufferPool.Put(t.buffer)
	if t.decoded != nil {
		t.decoded.detach(t.Offset - fingerprintSize)
	}
}

func (t *tailReader) verifyPosition(decoded *decodedReader) error {
	info, err := t.file.Stat()
	if err != nil {
		return err
	}
	t.size = info.Size()
	var buffer [fingerprintSize]byte
	isHeadVerified := false
	if n, _ := t.file.ReadAt(buffer[:2], 0); needsDecoding(buffer[:n]) { // The next read returns any error again.
		t.decoded, t.size = cmp.Or(decoded, new(decodedReader)), math.MaxInt64
		t.decoded.attach(t.file, info)
		isHeadVerified = t.decoded.start > 0 // attach rewinds in a file that was replaced.
	}
	part := buffer[:min(t.Offset, fingerprintSize)]
	if !isHeadVerified {
		err = t.verifyFingerprint(part, 0, t.Head)
	}
	if err == nil {
		err = t.verifyFingerprint(part, t.Offset-int64(len(part)), t.Last)
	}
	return err
}

// verifyFingerprint fills buffer from offset, and returns ErrReplaced unless it has the expected CRC-32.
func (t *tailReader) verifyFingerprint(buffer []byte, offset int64, expected uint32) error {
	err := t.readAt(buffer, offset)
	if err == nil && crc32.ChecksumIEEE(buffer) != expected {
		return ErrReplaced
	}
	return err
}

func (t *tailReader) computeFingerprints(offset int64) (head, last uint32, err error) {
	var buffer [fingerprintSize]byte
	part := buffer[:min(offset, fingerprintSize)]
	if err := t.readAt(part, 0); err != nil {
		return 0, 0, err
	}
	head = crc32.ChecksumIEEE(part)
	err = t.readAt(part, offset-int64(len(part)))
	return head, crc32.ChecksumIEEE(part), err
}

func (t *tailReader) readAt(p []byte, offset int64) error {
	if t.decoded != nil {
		if copy(p, t.decoded.readRange(offset, offset+int64(len(p)))) < len(p) {
			return cmp.Or(t.decoded.decodeError(), ErrReplaced)
		}
		return nil
	}
	_, err := t.file.ReadAt(p, offset)
	if errors.Is(err, io.EOF) {
		return ErrReplaced
	}
	return err
}

// skipToEnd moves to the first line that begins at or after the offset size. Lines does not count
// the skipped ones. It fails for a decoded file, whose size is unknown.
func (t *tailReader) skipToEnd() error {
	if t.isDecoded() {
		return errors.ErrUnsupported
	}
	if t.size <= t.Offset {
		return nil
	}
	head, last, err := t.computeFingerprints(t.size - 1)
	if err == nil {
		t.Offset, t.Head, t.Last, t.SkipLine = t.size-1, head, last, true
	}
	return err
}

// next returns the next chunk, which can be empty without being the last. A corrupt compressed file
// yields its complete lines before the corruption, and then a DecompressError.
func (t *tailReader) next() (Chunk, error) {
	for limit := chunkSize; ; limit = min(4*limit, t.framing.MaxLength+1) {
		var decodeErr error
		if t.decoded != nil {
			t.decoded.readRange(max(0, t.Offset-fingerprintSize), t.Offset+int64(limit))
			if t.decoded.size() <= t.size {
				t.size, decodeErr = t.decoded.size(), t.decoded.decodeError()
			}
		}
		// The window starts before Offset, so that each read verifies the fingerprint Last.
		prefixLength := int(min(t.Offset, fingerprintSize))
		dataLength := int(max(0, min(int64(limit), t.size-t.Offset)))
		*t.buffer = slices.Grow((*t.buffer)[:0], prefixLength+dataLength+1)
		window := (*t.buffer)[:prefixLength+dataLength]
		if err := t.readAt(window, t.Offset-int64(prefixLength)); err != nil {
			return Chunk{}, err
		}
		if crc32.ChecksumIEEE(window[:prefixLength]) != t.Last {
			return Chunk{}, ErrReplaced
		}
		chunk, used := t.splitChunk(window[prefixLength:], t.final && decodeErr == nil)
		switch {
		case used > dataLength:
			return t.skipRecord(int64(used))
		case used == 0 && !chunk.atEnd:
			continue
		case used == 0 && decodeErr != nil:
			return Chunk{}, decodeErr
		}
		chunk.atEnd = chunk.atEnd && decodeErr == nil
		window = window[:prefixLength+used]
		if t.Offset < fingerprintSize {
			t.Head = crc32.ChecksumIEEE(window[:min(len(window), fingerprintSize)])
		}
		t.Last = crc32.ChecksumIEEE(window[max(0, len(window)-fingerprintSize):])
		t.Offset += int64(used)
		if t.framing.Split == nil {
			t.normalizeLines(&chunk)
		}
		return chunk, nil
	}
}

// splitChunk returns the chunk at the start of data, and the number of bytes that it uses. That is
// zero when more data is needed.
func (t *tailReader) splitChunk(data []byte, final bool) (chunk Chunk, used int) {
	chunk = Chunk{FirstLine: t.Lines + 1, atEnd: t.Offset+int64(len(data)) >= t.size}
	if t.framing.Split != nil {
		return t.splitRecords(chunk, data, final)
	}
	holeSearchStart := int(min(max(0, t.holeLimit-t.Offset), int64(len(data))))
	if hole := bytes.IndexByte(data[holeSearchStart:], 0); hole >= 0 {
		data, chunk.atEnd, chunk.atHole = data[:holeSearchStart+hole], true, true
	}
	if t.SkipLine {
		newline := bytes.IndexByte(data, '\n')
		if newline < 0 {
			return chunk, len(data)
		}
		t.SkipLine = false
		t.Lines++
		return Chunk{}, newline + 1
	}
	if count := len(data) - len(bytes.TrimLeft(data, "\x00")); count >= fingerprintSize {
		return Chunk{FirstLine: chunk.FirstLine, NULCount: count}, count
	}
	end := bytes.LastIndexByte(data, '\n') + 1
	if t.framing.SplitAtCR {
		end += bytes.LastIndexByte(data[end:], '\r') + 1
	}
	switch {
	case end == 0 && len(data) > t.framing.MaxLength:
		t.SkipLine = true
		return Chunk{FirstLine: chunk.FirstLine, TooLong: true}, len(data)
	case final && chunk.atEnd && !chunk.atHole:
		chunk.Lines = data
	default:
		chunk.Lines = data[:end]
	}
	return chunk, len(chunk.Lines)
}

func (t *tailReader) splitRecords(chunk Chunk, data []byte, final bool) (Chunk, int) {
	used := t.framing.Split(data, final && chunk.atEnd)
	if used == 0 && len(data) > t.framing.MaxLength {
		return Chunk{FirstLine: chunk.FirstLine, TooLong: true}, len(data)
	}
	chunk.Lines = data[:min(used, len(data))]
	chunk.atEnd = chunk.atEnd && (used == 0 || used == len(data))
	return chunk, used
}

// skipRecord advances past length bytes without reading them. It waits until all have been written.
func (t *tailReader) skipRecord(length int64) (Chunk, error) {
	if length > t.size-t.Offset {
		return Chunk{atEnd: true}, nil
	}
	head, last, err := t.computeFingerprints(t.Offset + length)
	if t.isDecoded() && errors.Is(err, ErrReplaced) {
		t.size = t.decoded.size()
		return Chunk{atEnd: true}, nil
	}
	if err == nil {
		t.Offset, t.Head, t.Last = t.Offset+length, head, last
	}
	return Chunk{}, err
}

// normalizeLines drops the NUL bytes of chunk, terminates its last line, and counts its lines.
func (t *tailReader) normalizeLines(chunk *Chunk) {
	if bytes.IndexByte(chunk.Lines, 0) >= 0 {
		kept := slices.DeleteFunc(chunk.Lines, func(b byte) bool { return b == 0 })
		chunk.Lines, chunk.NULCount = kept, len(chunk.Lines)-len(kept)
	}
	if n := len(chunk.Lines); n > 0 && chunk.Lines[n-1] != '\n' && (!t.framing.SplitAtCR || chunk.Lines[n-1] != '\r') {
		chunk.Lines = append(chunk.Lines, '\n')
	}
	t.Lines += int64(bytes.Count(chunk.Lines, []byte{'\n'}))
}
