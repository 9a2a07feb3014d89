package archive

import (
	"bufio"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"math"

	"github.com/klauspost/compress/flate"
	"github.com/klauspost/compress/gzip"
)

// syncFlushMarker ends the empty stored block that a writer emits when it flushes.
const syncFlushMarker = "\x00\x00\xff\xff"

// ResumableReader decompresses a gzip file that may still grow. After io.EOF or io.ErrUnexpectedEOF,
// a later Read continues from the last complete DEFLATE block. Any other error is permanent.
//
// A file that ends at a flush gives io.EOF, although it has no trailer yet.
type ResumableReader struct {
	source io.ReaderAt
	// input reads source from inputOffset on, and counter counts what it has fetched.
	input       *bufio.Reader
	counter     countingReader
	inputOffset int64
	// inflater is nil between two members, and after the end of the available data.
	inflater   io.Reader
	member     gzipMember
	totalBytes int64
	// savesCheckpoints is set once a member was found incomplete. Checkpoints copy 32 KiB per
	// block, which a complete file does not need.
	savesCheckpoints bool
	err              error
}

// gzipMember is the state of decompression within one member.
type gzipMember struct {
	// headerOffset and dataOffset are offsets in the file. dataOffset is zero until the header is read.
	headerOffset, dataOffset int64
	checkpoint               flate.InflateCheckpoint
	// size and checksum cover the bytes that Read has returned.
	size     int64
	checksum uint32
}

// NewResumableReader returns a reader of source, which starts with a gzip header.
func NewResumableReader(source io.ReaderAt) *ResumableReader {
	return &ResumableReader{source: source}
}

// Read implements io.Reader.
func (r *ResumableReader) Read(p []byte) (n int, err error) {
	if r.err != nil {
		return 0, r.err
	}
	n, err = r.readMember(p)
	if err == nil {
		return n, nil
	}
	isTruncated := errors.Is(err, io.ErrUnexpectedEOF)
	switch {
	case isTruncated && r.endsAtFlush():
		err = io.EOF
	case !isTruncated && !errors.Is(err, io.EOF):
		r.err = err
	}
	r.savesCheckpoints = r.savesCheckpoints || isTruncated
	r.inflater, r.input = nil, nil
	return n, err
}

func (r *ResumableReader) readMember(p []byte) (int, error) {
	if r.inflater == nil {
		if err := r.openInflater(); err != nil {
			return 0, err
		}
	}
	if err := checkLimits(r.inputOffset+r.counter.bytes, r.totalBytes); err != nil {
		return 0, err
	}
	n, err := r.inflater.Read(p)
	r.member.size += int64(n)
	r.member.checksum = crc32.Update(r.member.checksum, crc32.IEEETable, p[:n])
	r.totalBytes += int64(n)
	if errors.Is(err, io.EOF) {
		err = r.readTrailer()
	}
	return n, err
}

// openInflater starts a member, or resumes one at the first byte that Read has not returned.
func (r *ResumableReader) openInflater() error {
	m := &r.member
	if m.dataOffset == 0 {
		r.seek(m.headerOffset)
		_, err := gzip.NewReader(r.input) // It reads exactly the header from an io.ByteReader.
		if errors.Is(err, gzip.ErrHeader) && m.headerOffset > 0 {
			return io.EOF // As gunzip does, ignore padding after the last member.
		}
		if err != nil {
			return err
		}
		m.dataOffset = r.offset()
	}
	r.seek(m.dataOffset + m.checkpoint.CompressedOffset)
	options := []flate.ReaderOpt{flate.WithResumeFrom(m.checkpoint)}
	if r.savesCheckpoints {
		options = append(options, flate.WithEobCallback(r.saveCheckpoint))
	}
	returnedBytes := m.size - m.checkpoint.UncompressedOffset
	r.inflater = flate.NewReaderOpts(r.input, options...)
	_, err := io.CopyN(io.Discard, r.inflater, returnedBytes)
	return err
}

func (r *ResumableReader) saveCheckpoint(checkpoint flate.InflateCheckpoint) {
	checkpoint.Window = append(r.member.checkpoint.Window[:0], checkpoint.Window...)
	r.member.checkpoint = checkpoint
}

func (r *ResumableReader) readTrailer() error {
	var trailer [8]byte
	if _, err := io.ReadFull(r.input, trailer[:]); errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	} else if err != nil {
		return err
	}
	checksum, size := binary.LittleEndian.Uint32(trailer[:4]), binary.LittleEndian.Uint32(trailer[4:])
	if checksum != r.member.checksum || size != uint32(r.member.size) {
		return gzip.ErrChecksum
	}
	r.member, r.inflater = gzipMember{headerOffset: r.offset()}, nil
	return nil
}

// offset returns the file offset of the next byte of input.
func (r *ResumableReader) offset() int64 {
	return r.inputOffset + r.counter.bytes - int64(r.input.Buffered())
}

func (r *ResumableReader) seek(offset int64) {
	if r.input != nil && r.offset() == offset {
		return
	}
	r.inputOffset, r.counter = offset, countingReader{source: io.NewSectionReader(r.source, offset, math.MaxInt64-offset)}
	r.input = bufio.NewReaderSize(&r.counter, inputBufferSize)
}

func (r *ResumableReader) endsAtFlush() bool {
	var last [len(syncFlushMarker)]byte
	n, _ := r.source.ReadAt(last[:], max(0, r.inputOffset+r.counter.bytes-int64(len(last)))) // A short read does not match.
	return r.member.dataOffset > 0 && string(last[:n]) == syncFlushMarker
}
