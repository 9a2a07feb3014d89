package snapshot

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
)

// The layout of a table b-tree, from SQLite's file format document.
const (
	fileHeaderSize     = 100
	interiorPageType   = 0x05
	leafPageType       = 0x0d
	interiorHeaderSize = 12
	leafHeaderSize     = 8
	minUsableSize      = 480
	// maxTreeDepth is SQLite's own limit.
	maxTreeDepth = 20
)

// maxBatchBytes bounds one read of neighbouring pages.
const maxBatchBytes = 256 << 10

var errCorrupt = errors.New("the database file is malformed")

// treeScanner visits the rows of one table in rowid order. It decodes pages
// directly, which is four times as fast as stepping a SELECT statement.
type treeScanner struct {
	ctx     context.Context
	content *pages
	// usableSize is the page size minus the reserved bytes.
	pageSize, usableSize int64
	// remainingPages starts at the file's page count, so that a cyclic tree ends the scan.
	remainingPages int64
	buffers        [maxTreeDepth][]byte
	payload        []byte // of a row with overflow pages
	overflowPage   []byte
	row            *Row
	visit          func(*Row)
}

func newTreeScanner(ctx context.Context, content *pages, row *Row, visit func(*Row)) (*treeScanner, error) {
	var header [fileHeaderSize]byte
	if _, err := content.ReadAt(header[:], 0); err != nil {
		return nil, err
	}
	pageSize := int64(binary.BigEndian.Uint16(header[16:]))
	if pageSize == 1 {
		pageSize = maxPageSize
	}
	usableSize := pageSize - int64(header[20])
	if usableSize < minUsableSize || content.pageSize != 0 && content.pageSize != pageSize {
		return nil, errCorrupt
	}
	if encoding := binary.BigEndian.Uint32(header[56:]); encoding > 1 {
		return nil, errors.New("the database's text encoding is UTF-16; profilers write UTF-8")
	}
	return &treeScanner{
		ctx: ctx, content: content, pageSize: pageSize, usableSize: usableSize,
		remainingPages: content.size / pageSize, row: row, visit: visit,
	}, nil
}

// scanPages scans the subtrees whose roots are the pages with these numbers, which count from 1.
func (s *treeScanner) scanPages(numbers []int64, depth int) error {
	if s.remainingPages -= int64(len(numbers)); s.remainingPages < 0 || depth == maxTreeDepth {
		return errCorrupt
	}
	for len(numbers) > 0 {
		if err := s.ctx.Err(); err != nil {
			return err
		}
		batch := numbers[:s.countNeighbours(numbers)]
		numbers = numbers[len(batch):]
		data, err := s.readPages(&s.buffers[depth], batch[0], batch[len(batch)-1])
		if err != nil {
			return err
		}
		for _, number := range batch {
			if err := s.scanPage(data[(number-batch[0])*s.pageSize:][:s.usableSize], depth); err != nil {
				return err
			}
		}
	}
	return nil
}

// countNeighbours returns how many of the first numbers to fetch with one read.
// It reads over small gaps, which cost less than a system call.
func (s *treeScanner) countNeighbours(numbers []int64) int {
	const maxGap = 2
	count := 1
	for count < len(numbers) && len(s.content.logged) == 0 {
		gap, span := numbers[count]-numbers[count-1], numbers[count]-numbers[0]+1
		if gap < 1 || gap > maxGap || span*s.pageSize > maxBatchBytes {
			break
		}
		count++
	}
	return count
}

// readPages reads the pages first to last into buffer, which it grows if necessary.
func (s *treeScanner) readPages(buffer *[]byte, first, last int64) ([]byte, error) {
	// Page 1 is the root of the schema, and so belongs to no other table.
	if first < 2 || last*s.pageSize > s.content.size {
		return nil, errCorrupt
	}
	size := (last - first + 1) * s.pageSize
	if int64(len(*buffer)) < size {
		*buffer = make([]byte, min(2*size, maxBatchBytes))
	}
	data := (*buffer)[:size]
	if n, err := s.content.ReadAt(data, (first-1)*s.pageSize); n < len(data) {
		return nil, fmt.Errorf("page %d: %w", first, err)
	}
	return data, nil
}

func (s *treeScanner) scanPage(page []byte, depth int) error {
	cellCount := int(binary.BigEndian.Uint16(page[3:]))
	switch {
	case page[0] == leafPageType && leafHeaderSize+2*cellCount <= len(page):
		for i := range cellCount {
			offset := int(binary.BigEndian.Uint16(page[leafHeaderSize+2*i:]))
			if offset < leafHeaderSize || offset >= len(page) {
				return errCorrupt
			}
			if err := s.scanCell(page[offset:]); err != nil {
				return err
			}
		}
		return nil
	case page[0] == interiorPageType && interiorHeaderSize+2*cellCount <= len(page):
		children := make([]int64, cellCount+1)
		for i := range cellCount {
			offset := int(binary.BigEndian.Uint16(page[interiorHeaderSize+2*i:]))
			if offset+4 > len(page) {
				return errCorrupt
			}
			children[i] = int64(binary.BigEndian.Uint32(page[offset:]))
		}
		children[cellCount] = int64(binary.BigEndian.Uint32(page[8:]))
		return s.scanPages(children, depth+1)
	}
	return errCorrupt
}

// scanCell visits the row at the start of cell, which extends to the end of its page.
func (s *treeScanner) scanCell(cell []byte) error {
	size, offset := readVarint(cell, 0)
	rowID, offset := readVarint(cell, offset)
	if offset > len(cell) || size < 0 {
		return errCorrupt
	}
	payload := cell[offset:]
	if size > s.usableSize-35 {
		var err error
		if payload, err = s.readOverflow(payload, size); err != nil {
			return err
		}
	}
	if int64(len(payload)) < size || !s.row.decode(payload, int(size), rowID) {
		return errCorrupt
	}
	s.visit(s.row)
	return nil
}

// readOverflow assembles a payload of size bytes that begins in local and continues in a chain of overflow pages.
func (s *treeScanner) readOverflow(local []byte, size int64) ([]byte, error) {
	if size > maxRowBytes {
		return nil, fmt.Errorf("a row of %d bytes exceeds the limit of %d MiB", size, maxRowBytes>>20)
	}
	minLocalSize := (s.usableSize-12)*32/255 - 23
	localSize := minLocalSize + (size-minLocalSize)%(s.usableSize-4)
	if localSize > s.usableSize-35 {
		localSize = minLocalSize
	}
	if localSize+4 > int64(len(local)) {
		return nil, errCorrupt
	}
	s.payload = append(s.payload[:0], local[:localSize]...)
	next := int64(binary.BigEndian.Uint32(local[localSize:]))
	for int64(len(s.payload)) < size {
		if s.remainingPages--; s.remainingPages < 0 {
			return nil, errCorrupt
		}
		page, err := s.readPages(&s.overflowPage, next, next)
		if err != nil {
			return nil, err
		}
		next = int64(binary.BigEndian.Uint32(page))
		s.payload = append(s.payload, page[4:s.usableSize]...)
	}
	return s.payload, nil
}

// readVarint decodes SQLite's big-endian varint at offset, and returns the
// offset after it. That exceeds len(data) if the varint is truncated.
func readVarint(data []byte, offset int) (value int64, next int) {
	const maxLength = 9
	for i := 0; offset+i < len(data); i++ {
		b := int64(data[offset+i])
		if i == maxLength-1 {
			return value<<8 | b, offset + maxLength
		}
		value = value<<7 | b&0x7f
		if b < 0x80 {
			return value, offset + i + 1
		}
	}
	return 0, len(data) + 1
}
