package trainlog

import (
	"bytes"
	"encoding/binary"
	"math"
	"strconv"
)

func isDigit(c byte) bool  { return c-'0' <= 9 }
func isLetter(c byte) bool { return c|0x20 >= 'a' && c|0x20 <= 'z' }

func skipSpaces(text []byte) []byte {
	for len(text) > 0 && text[0] == ' ' {
		text = text[1:]
	}
	return text
}

// skipAny is bytes.TrimLeft without the cost of building an ASCII set.
func skipAny(text []byte, set string) []byte {
	for i, c := range text {
		found := false
		for j := range len(set) {
			found = found || c == set[j]
		}
		if !found {
			return text[i:]
		}
	}
	return nil
}

// measureInteger returns the length of the digits that start text, including thousands separators.
func measureInteger(text []byte) (length int, separated bool) {
	n := countDigits(text)
	if n == 0 || n > 3 {
		return n, false
	}
	for n < len(text) && text[n] == ',' && countDigits(text[n+1:]) == 3 {
		n, separated = n+4, true
	}
	return n, separated
}

func countDigits(text []byte) int {
	n := 0
	for n < len(text) && isDigit(text[n]) {
		n++
	}
	return n
}

// cutInteger reads an unsigned integer after any spaces.
func cutInteger(text []byte) (value int64, rest []byte, ok bool) {
	const maxLength = 15
	text = skipSpaces(text)
	n, _ := measureInteger(text)
	if n == 0 || n > maxLength {
		return 0, text, false
	}
	for _, c := range text[:n] {
		if c != ',' {
			value = value*10 + int64(c-'0')
		}
	}
	return value, text[n:], true
}

// cutFraction reads "60/ 3125".
func cutFraction(text []byte) (numerator, denominator int64, rest []byte, ok bool) {
	numerator, text, ok = cutInteger(text)
	if text = skipSpaces(text); !ok || len(text) == 0 || text[0] != '/' {
		return 0, 0, text, false
	}
	denominator, text, ok = cutInteger(text[1:])
	return numerator, denominator, text, ok
}

// numberWords are the values that Python prints as words.
var numberWords = []struct {
	text  string
	value float64
}{{"false", 0}, {"true", 1}, {"nan", math.NaN()}, {"inf", math.Inf(1)}, {"infinity", math.Inf(1)}}

// cutNumber reads a value as Python prints it, also as the first of a list.
func cutNumber(text []byte) (value float64, rest []byte, ok bool) {
	text = skipSpaces(text)
	if value, n := parseShortDecimal(text); n > 0 {
		return value, text[n:], true
	}
	text = bytes.TrimPrefix(skipAny(text, " [("), []byte("tensor("))
	sign := 1.0
	if len(text) > 0 && (text[0] == '-' || text[0] == '+') {
		if text[0] == '-' {
			sign = -1
		}
		text = text[1:]
	}
	n, separated := measureInteger(text)
	if n < len(text) && text[n] == '.' {
		n += 1 + countDigits(text[n+1:])
	}
	if n == 0 {
		for n < len(text) && isLetter(text[n]) {
			n++
		}
		for _, word := range numberWords {
			if n == len(word.text) && bytes.EqualFold(text[:n], []byte(word.text)) {
				return sign * word.value, text[n:], true
			}
		}
		return 0, text, false
	}
	if n+1 < len(text) && text[n]|0x20 == 'e' {
		start := n + 1
		if text[start] == '-' || text[start] == '+' {
			start++
		}
		if digits := countDigits(text[start:]); digits > 0 {
			n = start + digits
		}
	}
	if integer, rest, ok := cutInteger(text); ok && separated && len(rest) == len(text)-n {
		return sign * float64(integer), rest, true
	}
	number := text[:n]
	if separated {
		number = bytes.ReplaceAll(number, []byte(","), nil)
	}
	value, err := strconv.ParseFloat(string(number), 64)
	return sign * value, text[n:], err == nil
}

// parseShortDecimal parses a decimal of at most 15 digits in one pass, and returns length 0
// for any other text. The mantissa and the power of ten are both exact as float64, so
// their product or quotient is rounded as strconv.ParseFloat rounds it (Clinger's fast path).
func parseShortDecimal(text []byte) (value float64, length int) {
	const maxDigits, maxPower = 15, 22
	mantissa, n := appendDigits(0, text, 0)
	digits, power := n, 0
	if n < len(text) && text[n] == '.' {
		mantissa, n = appendDigits(mantissa, text, n+1)
		digits, power = n-1, digits+1-n
	} else if n+1 < len(text) && text[n] == ',' && isDigit(text[n+1]) {
		return 0, 0
	}
	if n < len(text) && text[n]|0x20 == 'e' {
		exponent, end := appendDigits(0, text, n+2)
		if end != n+4 || text[n+1] != '+' && text[n+1] != '-' {
			return 0, 0
		}
		if text[n+1] == '-' {
			exponent = -exponent
		}
		n, power = end, power+int(exponent)
	}
	switch {
	case digits == 0 || digits > maxDigits || max(power, -power) > maxPower:
		return 0, 0
	case power < 0:
		return float64(mantissa) / math.Pow10(-power), n
	}
	return float64(mantissa) * math.Pow10(power), n
}

// appendDigits extends a number by the digits at text[index:].
func appendDigits(number int64, text []byte, index int) (_ int64, end int) {
	for ; index < len(text) && isDigit(text[index]); index++ {
		number = number*10 + int64(text[index]-'0')
	}
	return number, index
}

func hasPrefix(text []byte, prefix string) bool {
	return len(text) >= len(prefix) && string(text[:len(prefix)]) == prefix
}

func hasSuffix(text []byte, suffix string) bool {
	start := len(text) - len(suffix)
	// Comparing the first byte inline avoids most calls to memequal.
	return start >= 0 && text[start] == suffix[0] && string(text[start:]) == suffix
}

// hasWordSuffix reports whether text ends in word, with no letter, digit or underscore before it.
func hasWordSuffix(text []byte, word string) bool {
	return hasSuffix(text, word) && !isWordByte(lastByte(text[:len(text)-len(word)]))
}

func lastByte(text []byte) byte {
	if len(text) == 0 {
		return 0
	}
	return text[len(text)-1]
}

// loadTail returns the last 8 bytes of text as a big-endian integer, padded with leading zeros.
func loadTail(text []byte) (tail uint64) {
	if len(text) >= 8 {
		return binary.BigEndian.Uint64(text[len(text)-8:])
	}
	for _, c := range text {
		tail = tail<<8 | uint64(c)
	}
	return tail
}

func lastBytes(text []byte, count int) []byte { return text[max(0, len(text)-count):] }

func isWordByte(c byte) bool { return c == '_' || isDigit(c) || isLetter(c) }
