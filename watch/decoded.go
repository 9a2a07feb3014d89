package watch

import (
	"bufio"
	"errors"
	"hash/crc32"
	"io"
	"io/fs"
	"math"
	"os"
	"slices"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"monitord/internal/archive"
)

// ErrTruncated means that compressed data ends within a block, perhaps because it is still being written.
var ErrTruncated = errors.New("the compressed data is truncated")

// DecompressError is an error in a compressed file's content, as opposed to an I/O error.
type DecompressError struct{ error }

func (e DecompressError) Unwrap() error { return e.error }

// decodedReader decodes a file that is compressed or in UTF-16, and so has no random access.
// Successive Tails share one, so that each continues where the last stopped. It holds no file
// open between them. The zero value is ready.
type decodedReader struct {
	source rawFile
	// info describes the file, and endFingerprint its last bytes, when the current Tail opened it.
	info           fs.FileInfo
	endFingerprint uint32
	reader         io.Reader
	// resumable is set when reader can continue after the end of the file.
	resumable bool
	// window holds the decoded content from offset start on.
	window []byte
	start  int64
	// endErr is io.EOF or a failure once reader has returned one.
	endErr error
}

// rawFile reads the file of the current Tail, and records the offset after the last read.
type rawFile struct {
	file   *os.File
	offset int64
}

func (r *rawFile) ReadAt(p []byte, offset int64) (int, error) {
	n, err := r.file.ReadAt(p, offset)
	r.offset = offset + int64(n)
	return n, err
}

// utf16Reader decodes UTF-16 that may still grow. It leaves an incomplete character for a later read.
type utf16Reader struct {
	source  *rawFile
	decoder transform.Transformer
}

func (r utf16Reader) Read(p []byte) (int, error) {
	raw := make([]byte, min(len(p), 32<<10))
	n, err := r.source.file.ReadAt(raw, r.source.offset)
	written, used, _ := r.decoder.Transform(p, raw[:n], false) // The only errors are short buffers.
	r.source.offset += int64(used)
	if written > 0 {
		err = nil
	}
	return written, err
}

func computeEndFingerprint(file *os.File, size int64) uint32 {
	part := make([]byte, min(size, fingerprintSize))
	n, _ := file.ReadAt(part, size-int64(len(part))) // A short read gives another fingerprint.
	return crc32.ChecksumIEEE(part[:n])
}

func isUTF16(first []byte) bool { return string(first) == "\xff\xfe" || string(first) == "\xfe\xff" }

// needsDecoding reports whether the first two bytes of a file are gzip's or a UTF-16 byte order mark.
func needsDecoding(first []byte) bool { return string(first) == "\x1f\x8b" || isUTF16(first) }

// attach continues in file if it is the previous file, unchanged or appended to. Otherwise it rewinds.
func (d *decodedReader) attach(file *os.File, info fs.FileInfo) {
	canContinue := d.info != nil && os.SameFile(d.info, info) && !errors.As(d.endErr, new(*fs.PathError))
	if canContinue && (info.Size() != d.info.Size() || !info.ModTime().Equal(d.info.ModTime())) {
		canContinue = d.resumable && info.Size() >= d.info.Size() && computeEndFingerprint(file, d.info.Size()) == d.endFingerprint
	}
	d.source.file, d.info, d.endFingerprint = file, info, computeEndFingerprint(file, info.Size())
	if !canContinue {
		d.rewind()
	} else if d.resumable {
		d.endErr = nil
	}
}

func (d *decodedReader) rewind() {
	*d = decodedReader{source: rawFile{file: d.source.file}, info: d.info, endFingerprint: d.endFingerprint, resumable: true}
	var first [2]byte
	if n, _ := d.source.file.ReadAt(first[:], 0); isUTF16(first[:n]) { // The next read returns any error again.
		decoder := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewDecoder()
		d.reader = bufio.NewReader(utf16Reader{&d.source, decoder})
		return
	}
	buffered := bufio.NewReader(archive.NewResumableReader(&d.source))
	d.reader = buffered
	if first, _ := buffered.Peek(2); isUTF16(first) { // The next read returns any error again.
		d.reader, d.resumable = transform.NewReader(buffered, unicode.BOMOverride(transform.Nop)), false
	}
}

func (d *decodedReader) stop(err error) {
	switch {
	case errors.Is(err, io.ErrUnexpectedEOF):
		d.endErr = DecompressError{ErrTruncated}
	case errors.Is(err, io.EOF), errors.As(err, new(*fs.PathError)):
		d.endErr = err
	default:
		d.endErr = DecompressError{err}
	}
}

// readRange returns the available content between the offsets from and to, and discards that before from.
func (d *decodedReader) readRange(from, to int64) []byte {
	if from < d.start {
		d.rewind()
	}
	for d.discardBefore(from); d.decodedOffset() < to && d.endErr == nil; d.discardBefore(from) {
		length := int(min(to-d.decodedOffset(), chunkSize))
		d.window = slices.Grow(d.window, length)
		n, err := d.reader.Read(d.window[len(d.window):][:length])
		d.window = d.window[:len(d.window)+n]
		if err != nil {
			d.stop(err)
		}
	}
	return d.window[:max(0, min(to, d.decodedOffset())-d.start)]
}

func (d *decodedReader) discardBefore(offset int64) {
	if n := min(offset-d.start, int64(len(d.window))); n > 0 {
		d.window, d.start = slices.Delete(d.window, 0, int(n)), d.start+n
	}
}

func (d *decodedReader) decodedOffset() int64 { return d.start + int64(len(d.window)) }

// size returns the length of the content, or math.MaxInt64 until its end has been reached.
func (d *decodedReader) size() int64 {
	if d.endErr == nil {
		return math.MaxInt64
	}
	return d.decodedOffset()
}

// decodeError returns the error at which the content ends, or nil for a normal end.
func (d *decodedReader) decodeError() error {
	if errors.Is(d.endErr, io.EOF) {
		return nil
	}
	return d.endErr
}

// detach releases the file, and the content before offset.
func (d *decodedReader) detach(offset int64) {
	d.discardBefore(offset)
	d.window, d.source.file = slices.Clone(d.window), nil
}
