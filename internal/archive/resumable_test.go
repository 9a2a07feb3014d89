package archive

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// growingFile exposes the first size bytes of data, and counts the bytes that are read.
type growingFile struct {
	data            []byte
	size, bytesRead int
}

func (f *growingFile) ReadAt(p []byte, offset int64) (int, error) {
	n, err := bytes.NewReader(f.data[:f.size]).ReadAt(p, offset)
	f.bytesRead += n
	return n, err
}

// buildGzip returns three members with random flushes, their content, and the content's length at each flush offset.
func buildGzip(t *testing.T, random *rand.Rand) (compressed, content []byte, flushes map[int]int) {
	var buffer bytes.Buffer
	flushes = map[int]int{}
	for _, level := range []int{gzip.DefaultCompression, gzip.NoCompression, gzip.BestSpeed} {
		writer, err := gzip.NewWriterLevel(&buffer, level)
		require.NoError(t, err)
		for step := range 3000 {
			line := fmt.Appendf(nil, "step: %d loss: %f\n", step, random.Float64())
			content = append(content, line...)
			_, err = writer.Write(line)
			require.NoError(t, err)
			if random.IntN(30) == 0 {
				require.NoError(t, writer.Flush())
				flushes[buffer.Len()] = len(content)
			}
		}
		require.NoError(t, writer.Close())
	}
	return buffer.Bytes(), content, flushes
}

func TestResumableReader_ContinuesAtAnyOffset(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	compressed, content, flushes := buildGzip(t, random)
	file := &growingFile{data: compressed}
	reader := NewResumableReader(file)
	var actual []byte
	for file.size = 2; file.size <= len(compressed); file.size++ {
		flushedLength, isFlush := flushes[file.size]
		if !isFlush && file.size > 30 && file.size < len(compressed)-30 && random.IntN(100) > 0 {
			continue
		}
		data, err := io.ReadAll(reader)
		actual = append(actual, data...)
		if isFlush {
			require.NoError(t, err)
			require.Len(t, actual, flushedLength)
		} else if err != nil {
			require.ErrorIs(t, err, io.ErrUnexpectedEOF)
		}
	}
	assert.True(t, bytes.Equal(content, actual))
	assert.Less(t, file.bytesRead, 10*len(compressed), "each read resumes at the last block")
}

func TestResumableReader_ChecksumErrorIsPermanent(t *testing.T) {
	compressed, _, _ := buildGzip(t, rand.New(rand.NewPCG(3, 4)))
	compressed[len(compressed)-5]++
	reader := NewResumableReader(bytes.NewReader(compressed))
	for range 2 {
		_, err := io.ReadAll(reader)
		assert.ErrorContains(t, err, "invalid checksum")
	}
}
