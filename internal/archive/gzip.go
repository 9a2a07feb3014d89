package archive

import (
	"bufio"
	"errors"
	"fmt"
	"io"

	"github.com/klauspost/compress/gzip"

	"monitord/internal/profile"
)

const (
	// maxRatio bounds the compression ratio beyond the first ratioExemptBytes of output. That of a
	// trace or a log is 10 to 30.
	maxRatio, ratioExemptBytes = 200, 32 << 20
	inputBufferSize            = 32 << 10
)

// ErrTooLarge is wrapped by the error of a file whose decompressed size exceeds a limit.
var ErrTooLarge = errors.New("the decompressed size exceeds the limit")

// Decompress returns the content of file. It detects gzip by the first byte and not by the name,
// since a download can decompress a file and keep its name. Truncated data gives io.ErrUnexpectedEOF.
func Decompress(file io.Reader) (io.Reader, error) {
	compressed := &countingReader{source: file}
	buffered := bufio.NewReaderSize(compressed, inputBufferSize)
	if first, err := buffered.Peek(1); err != nil || first[0] != 0x1f {
		return buffered, nil //nolint:nilerr // The next read returns the error again.
	}
	decompressed, err := gzip.NewReader(buffered)
	return &limitedDecompressor{compressed, countingReader{source: decompressed}}, err
}

func checkLimits(compressedBytes, decompressedBytes int64) error {
	if decompressedBytes > ratioExemptBytes+maxRatio*compressedBytes {
		return fmt.Errorf("%w of %d times its size", ErrTooLarge, maxRatio)
	}
	if decompressedBytes > profile.MaxDecoded {
		return fmt.Errorf("%w of %d GiB", ErrTooLarge, profile.MaxDecoded>>30)
	}
	return nil
}

type countingReader struct {
	source io.Reader
	bytes  int64
}

func (c *countingReader) Read(p []byte) (int, error) {
	n, err := c.source.Read(p)
	c.bytes += int64(n)
	return n, err
}

type limitedDecompressor struct {
	compressed   *countingReader
	decompressed countingReader
}

func (d *limitedDecompressor) Read(p []byte) (int, error) {
	if err := checkLimits(d.compressed.bytes, d.decompressed.bytes); err != nil {
		return 0, err
	}
	n, err := d.decompressed.Read(p)
	if errors.Is(err, gzip.ErrHeader) {
		err = io.EOF // As gunzip does, ignore padding after the last member.
	}
	return n, err
}
