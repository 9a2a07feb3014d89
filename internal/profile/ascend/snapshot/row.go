package snapshot

import (
	"bytes"
	"encoding/binary"
	"math"
	"strconv"

	"monitord/internal/profile"
	"monitord/internal/profile/internal/jsonscan"
)

const maxRowBytes = profile.MaxLine

// Serial types of SQLite's record format. Types 1 to 6 are integers, and 8 is the constant 0.
const (
	nullType      = 0
	int64Type     = 6
	floatType     = 7
	oneType       = 9
	firstBlobType = 12
)

var fixedSizes = [firstBlobType]uint8{0, 1, 2, 3, 4, 6, 8, 8}

// Row is the current row of a Scan. Its methods take an index into the scan's
// columns, and convert between numbers and text. NULL reads as zero or as empty.
type Row struct {
	names []string
	// selected holds the index in fields of each column of the scan.
	selected []int
	// fields has the stored columns up to the last selected one, then a NULL, then the rowid.
	fields  []field
	payload []byte
	rowID   int64
}

type field struct{ serialType, offset uint32 }

// rowIDType is a serial type that the file format reserves. Here it marks the rowid.
const rowIDType = 10

// The indexes that newRow accepts besides those of stored columns.
const (
	missingColumn = -2
	rowIDColumn   = -1
)

func newRow(names []string, storedIndexes []int) *Row {
	storedCount := 0
	for _, index := range storedIndexes {
		storedCount = max(storedCount, index+1)
	}
	r := &Row{names: names, selected: storedIndexes, fields: make([]field, storedCount+2)}
	r.fields[storedCount+1].serialType = rowIDType
	for i, index := range r.selected {
		if index < 0 {
			r.selected[i] = len(r.fields) + index
		}
	}
	return r
}

// decode locates the fields of the record in payload[:size], and reports whether it is well formed.
func (r *Row) decode(payload []byte, size int, rowID int64) bool {
	headerSize, position := readVarint(payload, 0)
	if headerSize < int64(position) || headerSize > int64(size) {
		return false
	}
	header, offset := payload[:headerSize], headerSize
	stored := r.fields[:len(r.fields)-2]
	for i := range stored {
		if position >= len(header) {
			clear(stored[i:]) // ALTER TABLE added these columns later.
			break
		}
		serialType := int64(header[position])
		if serialType < 0x80 {
			position++
		} else {
			serialType, position = readVarint(header, position)
		}
		stored[i] = field{uint32(serialType), uint32(offset)}
		switch {
		case uint64(serialType) < firstBlobType:
			offset += int64(fixedSizes[serialType])
		case uint64(serialType) < 4*maxRowBytes:
			offset += (serialType - firstBlobType) / 2
		default:
			return false
		}
	}
	r.payload, r.rowID = payload, rowID
	return offset <= int64(size) && position <= len(header)
}

// Name returns the column's name.
func (r *Row) Name(column int) string { return r.names[column] }

// IsNull reports whether the column is NULL or missing.
func (r *Row) IsNull(column int) bool { return r.fields[r.selected[column]].serialType == nullType }

// Int returns the column as an integer.
func (r *Row) Int(column int) int64 {
	f := r.fields[r.selected[column]]
	if f.serialType-1 < int64Type {
		data, size := r.payload[f.offset:], fixedSizes[f.serialType]
		if len(data) < 8 {
			var padded [8]byte
			copy(padded[:], data)
			data = padded[:]
		}
		return int64(binary.BigEndian.Uint64(data)) >> (64 - 8*size)
	}
	switch {
	case f.serialType == oneType:
		return 1
	case f.serialType == rowIDType:
		return r.rowID
	case f.serialType == floatType:
		return int64(max(min(r.Float(column), jsonscan.MaxNumber), -jsonscan.MaxNumber))
	case f.serialType >= firstBlobType:
		value, _ := jsonscan.Value(r.Bytes(column)).Int()
		return value
	}
	return 0
}

// Float returns the column as a floating-point number.
func (r *Row) Float(column int) float64 {
	switch f := r.fields[r.selected[column]]; {
	case f.serialType == floatType:
		return math.Float64frombits(binary.BigEndian.Uint64(r.payload[f.offset:]))
	case f.serialType >= firstBlobType:
		value, _ := strconv.ParseFloat(string(bytes.TrimSpace(r.Bytes(column))), 64)
		return value
	}
	return float64(r.Int(column))
}

// Bytes returns the column as text, which is valid until the next row.
func (r *Row) Bytes(column int) []byte {
	switch f := r.fields[r.selected[column]]; {
	case f.serialType >= firstBlobType:
		return r.payload[f.offset:][:(f.serialType-firstBlobType)/2]
	case f.serialType == nullType:
		return nil
	case f.serialType == floatType:
		return strconv.AppendFloat(nil, r.Float(column), 'f', -1, 64)
	}
	return strconv.AppendInt(nil, r.Int(column), 10)
}

// Text returns a copy of Bytes.
func (r *Row) Text(column int) string { return string(r.Bytes(column)) }
