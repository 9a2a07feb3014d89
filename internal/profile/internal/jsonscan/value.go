package jsonscan

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"math"
	"strconv"
)

// Value is a JSON value as it was written. It is empty when absent.
type Value []byte

// Bare returns a string without its quotes and with its escapes undecoded, and any other value unchanged.
func (v Value) Bare() []byte {
	if len(v) >= 2 && v[0] == '"' {
		return v[1 : len(v)-1]
	}
	return v
}

// Text is like Bare, but decodes escapes and returns empty text for null. A string whose escapes
// are invalid, such as a Windows path, stays as it was written.
func (v Value) Text() []byte {
	if string(v) == "null" {
		return nil
	}
	if bytes.IndexByte(v, '\\') >= 0 {
		var decoded string
		if json.Unmarshal(v, &decoded) == nil {
			return []byte(decoded)
		}
	}
	return v.Bare()
}

// Int returns a number, quoted or not, without its fraction.
func (v Value) Int() (int64, bool) { return v.parseScaled(0) }

// IntOr is like Int, but returns the fallback unless the value is a number in [0, limit).
func (v Value) IntOr(fallback, limit int) int {
	if n, ok := v.Int(); ok && n >= 0 && n < int64(limit) {
		return int(n)
	}
	return fallback
}

// Micros converts a number of microseconds, quoted or not, to nanoseconds. It
// is exact where a float64 would not be.
func (v Value) Micros() (int64, bool) { return v.parseScaled(3) }

// MaxNumber bounds the numbers returned, so that two can be added. As epoch
// nanoseconds it lies in 2116.
const MaxNumber = 1<<62 - 1

var powersOfTen = [...]uint64{1, 1e1, 1e2, 1e3}

// parseScaled returns the number times ten to the power of decimals.
func (v Value) parseScaled(decimals int) (int64, bool) {
	text := v.Bare()
	integer, fraction := text, uint64(0)
	n, ok := uint64(0), false
	if point := len(text) - len(".000"); decimals == 3 && point > 0 && text[point] == '.' {
		a, b, c := text[point+1]-'0', text[point+2]-'0', text[point+3]-'0'
		if max(a, b, c) <= 9 {
			integer, fraction = text[:point], 100*uint64(a)+10*uint64(b)+uint64(c)
		}
	}
	if len(integer)+decimals <= maxDigits {
		n, ok = parseDigits(integer)
	}
	if !ok {
		return parseScaledDecimal(text, decimals)
	}
	if n = n*powersOfTen[decimals] + fraction; n > MaxNumber {
		return 0, false
	}
	return int64(n), true
}

// maxDigits is the number of decimal digits that always fit in a uint64.
const maxDigits = 19

// parseDigits parses up to maxDigits digits. The length determines the chunks, so that they are converted in parallel.
func parseDigits(text []byte) (n uint64, ok bool) {
	if len(text) == 0 {
		return 0, false
	}
	if cap(text) < 8 {
		var padded [8]byte
		text = padded[:copy(padded[:], text)]
	}
	headLength := (len(text)-1)%8 + 1
	chunk := (binary.LittleEndian.Uint64(text[:8]) ^ '0'*byteRepeater) << ((64 - 8*headLength) & 63)
	n, others := parseEightDigits(chunk), chunk|(chunk+6*byteRepeater)
	for text = text[headLength:]; len(text) >= 8; text = text[8:] {
		chunk = binary.LittleEndian.Uint64(text) ^ '0'*byteRepeater
		n, others = n*1e8+parseEightDigits(chunk), others|chunk|(chunk+6*byteRepeater)
	}
	return n, others&(0xf0*byteRepeater) == 0
}

// parseScaledDecimal parses a number with a fraction of any length, and truncates that to decimals digits.
func parseScaledDecimal(text []byte, decimals int) (int64, bool) {
	integer, fraction, _ := bytes.Cut(text, []byte("."))
	if len(integer)+decimals > maxDigits || skip(fraction, 0, digit) < len(fraction) {
		return parseScaledFloat(text, decimals)
	}
	n, ok := parseDigits(integer)
	if !ok {
		return parseScaledFloat(text, decimals)
	}
	for i := range decimals {
		if n *= 10; i < len(fraction) {
			n += uint64(fraction[i] - '0')
		}
	}
	if n > MaxNumber {
		return 0, false
	}
	return int64(n), true
}

// parseEightDigits converts eight decimal digits, by pairs, then fours, then all.
func parseEightDigits(chunk uint64) uint64 {
	chunk = (chunk & 0x0f0f0f0f0f0f0f0f) * (10<<8 + 1) >> 8
	chunk = (chunk & 0x00ff00ff00ff00ff) * (100<<16 + 1) >> 16
	return (chunk & 0x0000ffff0000ffff) * (10000<<32 + 1) >> 32
}

// parseScaledFloat parses the rare forms: signs, exponents and padding.
func parseScaledFloat(text []byte, decimals int) (int64, bool) {
	if len(text) == 0 {
		return 0, false
	}
	f, err := strconv.ParseFloat(string(bytes.TrimSpace(text)), 64)
	f = math.Round(f * float64(powersOfTen[decimals]))
	if err != nil || !(math.Abs(f) < MaxNumber) {
		return 0, false
	}
	return int64(f), true
}

// Ranks returns a list of ranks, which may be written inside a string. It is
// nil unless the list is complete and every rank is below limit.
func (v Value) Ranks(limit int) []int {
	var ranks []int
	var s Scanner
	s.Reset(v.Bare())
	for s.Expect('['); s.Element(); {
		rank := s.Value().IntOr(-1, limit)
		if rank < 0 {
			return nil
		}
		ranks = append(ranks, rank)
	}
	if s.Err() != nil {
		return nil
	}
	return ranks
}
