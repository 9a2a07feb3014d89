package snapshot

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"maps"
	"math"
)

// The layout of a write-ahead log, from SQLite's file format document.
const (
	walHeaderSize   = 32
	frameHeaderSize = 24
	walMagic        = 0x377f0682 // the lowest bit is set for big-endian checksums
	minPageSize     = 512
	maxPageSize     = 65536
)

// pages is a database file overlaid with the committed pages of its write-ahead log. SQLite
// itself reads a log only through a -shm file and its locks.
type pages struct {
	main, log io.ReaderAt
	size      int64
	pageSize  int64
	logged    map[int64]int64 // page index to the offset of its newest content in log
}

// Size implements ioutil.SizeReaderAt.
func (p *pages) Size() (int64, error) { return p.size, nil }

// ReadAt reads the newest committed content. With logged pages, dst must not cross a page boundary.
func (p *pages) ReadAt(dst []byte, offset int64) (int, error) {
	if p.pageSize > 0 {
		if logOffset, ok := p.logged[offset/p.pageSize]; ok {
			return p.log.ReadAt(dst, logOffset+offset%p.pageSize)
		}
	}
	return p.main.ReadAt(dst, offset)
}

// overlay indexes the log up to its last valid commit.
func (p *pages) overlay(log io.ReaderAt) error {
	in := bufio.NewReaderSize(io.NewSectionReader(log, 0, math.MaxInt64), maxBatchBytes)
	var header [walHeaderSize]byte
	if _, err := io.ReadFull(in, header[:]); err != nil {
		return ignoreEOF(err)
	}
	byteOrder := binary.BigEndian
	magic, pageSize := byteOrder.Uint32(header[:]), int64(byteOrder.Uint32(header[8:]))
	sum := checksum{order: binary.LittleEndian}
	if magic&1 != 0 {
		sum.order = byteOrder
	}
	sum.add(header[:24])
	if magic&^1 != walMagic || pageSize < minPageSize || pageSize > maxPageSize ||
		pageSize&(pageSize-1) != 0 || !sum.matches(header[24:]) {
		return nil // SQLite also treats such a log as empty.
	}
	p.log, p.pageSize, p.logged = log, pageSize, map[int64]int64{}
	uncommitted := map[int64]int64{}
	frame := make([]byte, frameHeaderSize+pageSize)
	for logOffset := int64(walHeaderSize); ; logOffset += int64(len(frame)) {
		if _, err := io.ReadFull(in, frame); err != nil {
			return ignoreEOF(err)
		}
		sum.add(frame[:8])
		sum.add(frame[frameHeaderSize:])
		if sameSalt := byteOrder.Uint64(frame[8:]) == byteOrder.Uint64(header[16:]); !sameSalt || !sum.matches(frame[16:]) {
			return nil
		}
		uncommitted[int64(byteOrder.Uint32(frame))-1] = logOffset + frameHeaderSize
		if pagesAfterCommit := byteOrder.Uint32(frame[4:]); pagesAfterCommit > 0 {
			maps.Copy(p.logged, uncommitted)
			uncommitted = map[int64]int64{}
			p.size = int64(pagesAfterCommit) * pageSize
		}
	}
}

func ignoreEOF(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return nil
	}
	return err
}

// checksum is the log's running checksum.
type checksum struct {
	order binary.ByteOrder
	a, b  uint32
}

func (c *checksum) add(data []byte) {
	for ; len(data) >= 8; data = data[8:] {
		c.a += c.order.Uint32(data) + c.b
		c.b += c.order.Uint32(data[4:]) + c.a
	}
}

func (c *checksum) matches(stored []byte) bool {
	return c.a == binary.BigEndian.Uint32(stored) && c.b == binary.BigEndian.Uint32(stored[4:])
}
