package scalars

import (
	"encoding/binary"
	"hash/crc32"
	"math/bits"

	"monitord/internal/profile"
)

// A TFRecord is a little-endian uint64 length, the checksum of that length, the
// payload, and the checksum of the payload.
const (
	lengthSize   = 8
	checksumSize = 4
	headerSize   = lengthSize + checksumSize
	// maxRecordLength is the size limit of a protobuf message.
	maxRecordLength = 1<<31 - 1
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// computeChecksum returns the masked CRC-32C of data.
func computeChecksum(data []byte) uint32 {
	return bits.RotateLeft32(crc32.Checksum(data, castagnoli), -15) + 0xa282ead8
}

// parseHeader returns the size of the whole record that starts data, which has at least headerSize bytes.
func parseHeader(data []byte) (size int, valid bool) {
	length := binary.LittleEndian.Uint64(data)
	if length > maxRecordLength || computeChecksum(data[:lengthSize]) != binary.LittleEndian.Uint32(data[lengthSize:]) {
		return 0, false
	}
	return headerSize + int(length) + checksumSize, true
}

// findHeader returns the index of the first valid header at or after start, or -1.
func findHeader(data []byte, start int) int {
	for index := start; index+headerSize <= len(data); index++ {
		if _, valid := parseHeader(data[index:]); valid {
			return index
		}
	}
	return -1
}

// frameRecords implements profile.Format.Frame. Damaged bytes are consumed once a valid
// header follows them: until then they may be a hole that a network file system fills.
func frameRecords(data []byte, final bool) int {
	consumed := 0
	for consumed+headerSize <= len(data) {
		size, valid := parseHeader(data[consumed:])
		if !valid {
			next := findHeader(data, consumed+1)
			if next < 0 {
				break
			}
			consumed = next
			continue
		}
		if consumed == 0 && size > profile.MaxLine {
			return size // An image or a graph. Scalars are small.
		}
		if consumed+size > len(data) {
			// A final partial record is what a killed writer leaves. It is not an error.
			return consumed
		}
		consumed += size
	}
	switch {
	case final && len(data)-consumed >= headerSize:
		return len(data)
	case consumed == 0 && len(data) > profile.MaxLine:
		return len(data) - headerSize
	}
	return consumed
}
