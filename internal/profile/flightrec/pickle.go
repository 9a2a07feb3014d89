package flightrec

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"

	"monitord/internal/profile"
)

// The data opcodes of protocols 2 to 5. Opcodes that reference a class or call a function are not implemented,
// and are rejected.
const (
	opProto          = 0x80
	opFrame          = 0x95
	opStop           = '.'
	opMark           = '('
	opNone           = 'N'
	opTrue           = 0x88
	opFalse          = 0x89
	opInt1           = 'K'
	opInt2           = 'M'
	opInt4           = 'J'
	opLong1          = 0x8a
	opFloat          = 'G'
	opUnicode        = 'X'
	opShortUnicode   = 0x8c
	opEmptyDict      = '}'
	opEmptyList      = ']'
	opEmptyTuple     = ')'
	opTuple          = 't'
	opTuple1         = 0x85
	opTuple2         = 0x86
	opTuple3         = 0x87
	opAppend         = 'a'
	opAppends        = 'e'
	opSetItem        = 's'
	opSetItems       = 'u'
	opPut, opLongPut = 'q', 'r'
	opGet, opLongGet = 'h', 'j'
	opMemoize        = 0x94
)

// maxValues bounds the values held in memory. It allows about 40,000 entries.
const maxValues = 2 << 20

var (
	errStackUnderflow = errors.New("pickle stack underflow")
	errTooManyValues  = fmt.Errorf("over %d values", maxValues)
)

// unpickler is a pickle virtual machine restricted to the types listed at container.
type unpickler struct {
	in         *bufio.Reader
	raw        *recording
	offset     int
	stack      []any
	marks      []int
	memo       []any
	valueCount int
	scratch    []byte
}

func unpickle(in *bufio.Reader, raw *recording) error {
	u := unpickler{in: in, raw: raw}
	for {
		opcodeOffset := u.offset
		op, err := in.ReadByte()
		u.offset++
		if err == nil && op == opStop && len(u.stack) == 1 {
			return raw.populate(u.stack[0])
		}
		if err == nil {
			err = u.executeOpcode(op)
		}
		if err != nil {
			return fmt.Errorf("byte %d: %w", opcodeOffset, err)
		}
	}
}

func (u *unpickler) executeOpcode(op byte) error {
	switch op {
	case opProto:
		_, err := u.readBytes(1)
		return err
	case opFrame:
		_, err := u.readBytes(8)
		return err
	case opMark:
		if len(u.marks) >= profile.MaxDepth {
			return fmt.Errorf("nested over %d deep", profile.MaxDepth)
		}
		u.marks = append(u.marks, len(u.stack))
		return nil
	case opTuple, opAppends, opSetItems:
		if len(u.marks) == 0 {
			return errStackUnderflow
		}
		from := u.marks[len(u.marks)-1]
		u.marks = u.marks[:len(u.marks)-1]
		return u.collectItems(op, from)
	case opTuple1, opTuple2, opTuple3:
		return u.collectItems(opTuple, len(u.stack)-int(op-opTuple1)-1)
	case opAppend:
		return u.collectItems(opAppends, len(u.stack)-1)
	case opSetItem:
		return u.collectItems(opSetItems, len(u.stack)-2)
	case opPut, opLongPut, opMemoize:
		return u.storeMemo(op)
	}
	value, err := u.readValue(op)
	if err != nil {
		return err
	}
	// A signature key identifies a dump even if decoding fails later.
	if key, ok := value.(string); ok {
		u.raw.checkSignatureKey(key, len(u.marks) <= 1)
	}
	return u.push(value)
}

func (u *unpickler) push(value any) error {
	u.stack = append(u.stack, value)
	if u.valueCount++; u.valueCount > maxValues || !u.raw.recognised && u.valueCount > maxValuesBeforeSignature {
		return errTooManyValues
	}
	return nil
}

// readValue reads an opcode that only pushes.
func (u *unpickler) readValue(op byte) (any, error) {
	switch op {
	case opNone:
		return nil, nil
	case opTrue, opFalse:
		return op == opTrue, nil
	case opEmptyDict, opEmptyList, opEmptyTuple:
		return &container{keyed: op == opEmptyDict}, nil
	case opInt1:
		return u.readUnsigned(1)
	case opInt2:
		return u.readUnsigned(2)
	case opInt4:
		n, err := u.readUnsigned(4)
		return int64(int32(n)), err
	case opLong1:
		size, err := u.readUnsigned(1)
		if err != nil {
			return nil, err
		}
		n, err := u.readUnsigned(int(size))
		unused := 64 - 8*min(size, 8)
		return n << unused >> unused, err
	case opFloat:
		data, err := u.readBytes(8)
		if err != nil {
			return nil, err
		}
		return math.Float64frombits(binary.BigEndian.Uint64(data)), nil
	case opUnicode, opShortUnicode:
		size, err := u.readOperand(op == opUnicode)
		if err != nil {
			return nil, err
		}
		data, err := u.readBytes(size)
		return string(data), err
	case opGet, opLongGet:
		index, err := u.readOperand(op == opLongGet)
		if err != nil {
			return nil, err
		}
		if index >= len(u.memo) {
			return nil, errStackUnderflow
		}
		return u.memo[index], nil
	}
	return nil, fmt.Errorf("opcode %#02x is not plain data", op)
}

func (u *unpickler) storeMemo(op byte) error {
	index := len(u.memo)
	if op != opMemoize {
		var err error
		if index, err = u.readOperand(op == opLongPut); err != nil {
			return err
		}
	}
	switch {
	case len(u.stack) == 0 || index > len(u.memo):
		return errStackUnderflow
	case index < len(u.memo):
		u.memo[index] = u.stack[len(u.stack)-1]
	case index >= maxValues:
		return errTooManyValues
	default:
		u.memo = append(u.memo, u.stack[len(u.stack)-1])
	}
	return nil
}

// collectItems moves stack[from:] into a new tuple, or into the container at stack[from-1].
func (u *unpickler) collectItems(op byte, from int) error {
	if from < 0 || from > len(u.stack) || from == 0 && op != opTuple {
		return errStackUnderflow
	}
	items := u.stack[from:]
	u.stack = u.stack[:from]
	if op == opTuple {
		return u.push(&container{items: slices.Clone(items)})
	}
	target, ok := u.stack[from-1].(*container)
	if !ok || target.keyed != (op == opSetItems) || target.keyed && len(items)%2 != 0 {
		return errStackUnderflow
	}
	if target.keyed {
		u.dropStacks(items)
	}
	target.items = append(target.items, items...)
	return nil
}

// dropStacks empties an entry's stack trace, which is most of a dump and is not used.
func (u *unpickler) dropStacks(pairs []any) {
	for i := 0; i < len(pairs); i += 2 {
		if frames := asContainer(pairs[i+1]); frames != nil && pairs[i] == "frames" {
			u.valueCount -= len(frames.items)
			frames.items = nil
		}
	}
}

// readOperand reads a length or an index, of four bytes or one.
func (u *unpickler) readOperand(long bool) (int, error) {
	size := 1
	if long {
		size = 4
	}
	n, err := u.readUnsigned(size)
	return int(n), err
}

// readUnsigned reads a little-endian integer, of which it keeps the low 64 bits.
func (u *unpickler) readUnsigned(size int) (int64, error) {
	data, err := u.readBytes(size)
	var word [8]byte
	copy(word[:], data)
	return int64(binary.LittleEndian.Uint64(word[:])), err
}

// readBytes reads n bytes, which are valid until the next call.
func (u *unpickler) readBytes(n int) ([]byte, error) {
	if n > profile.MaxLine {
		return nil, fmt.Errorf("a value of over %d MiB", profile.MaxLine>>20)
	}
	u.scratch = slices.Grow(u.scratch[:0], n)[:n]
	u.offset += n
	_, err := io.ReadFull(u.in, u.scratch)
	return u.scratch, err
}
