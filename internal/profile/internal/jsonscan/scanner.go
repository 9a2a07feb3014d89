// Package jsonscan walks JSON held in memory, without allocating. It checks
// structure only, decodes values lazily, and can
// tolerate the invalid JSON that profilers are known to write.
package jsonscan

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"

	"monitord/internal/profile"
)

// The scanning errors.
var (
	ErrTruncated = errors.New("truncated JSON")
	ErrSyntax    = errors.New("not JSON")
	ErrTooDeep   = fmt.Errorf("nested deeper than %d levels", profile.MaxDepth)
)

// Scanner reads a sequence of JSON tokens and values. After a failure every method
// returns its zero value, so a caller checks Err once, at the end. Commas count as space.
type Scanner struct {
	// Lenient accepts unescaped quotes in string values, and values that are
	// blank or unquoted text.
	Lenient bool

	text []byte
	pos  int
	err  error
}

// Reset sets the input to text. The scanner's results point into it.
func (s *Scanner) Reset(text []byte) { s.text, s.pos, s.err = text, 0, nil }

// Err returns the first failure since Reset.
func (s *Scanner) Err() error { return s.err }

// Pos is the number of bytes consumed. It is undefined after a failure.
func (s *Scanner) Pos() int { return s.pos }

func (s *Scanner) fail(err error) {
	if s.err == nil {
		s.err = err
	}
	s.pos = len(s.text)
}

// failAt records an error for the unexpected byte at index i, or for the end of the input.
func (s *Scanner) failAt(i int) {
	if i >= len(s.text) {
		s.fail(ErrTruncated)
	} else {
		s.fail(ErrSyntax)
	}
}

// Done reports whether only space is left.
func (s *Scanner) Done() bool {
	s.pos = skip(s.text, s.pos, space|comma)
	return s.pos == len(s.text)
}

// Accept consumes the bracket if it comes next.
func (s *Scanner) Accept(bracket byte) bool {
	if s.Done() {
		s.fail(ErrTruncated)
		return false
	}
	if s.text[s.pos] != bracket {
		return false
	}
	s.pos++
	return true
}

// Expect consumes the bracket, and fails if something else comes next.
func (s *Scanner) Expect(bracket byte) {
	if !s.Accept(bracket) {
		s.fail(ErrSyntax)
	}
}

// Object enters the next value if it is an object, and otherwise skips it.
func (s *Scanner) Object() bool { return s.enter('{') }

// Array enters the next value if it is an array, and otherwise skips it.
func (s *Scanner) Array() bool { return s.enter('[') }

func (s *Scanner) enter(bracket byte) bool {
	if i := skip(s.text, s.pos, space); i < len(s.text) && s.text[i] == bracket {
		s.pos = i + 1
		return true
	}
	s.Value()
	return false
}

// Element reports whether the current array has another element, which the
// caller must then consume. At the array's end it leaves the array.
func (s *Scanner) Element() bool { return !s.Accept(']') && s.err == nil }

// Key returns the current object's next key, as written, whose value the caller
// must then consume. At the object's end it leaves the object and returns nil.
func (s *Scanner) Key() []byte {
	text := s.text
	i := skip(text, s.pos, space|comma)
	if i >= len(text) || text[i] != '"' {
		if i < len(text) && text[i] == '}' {
			s.pos = i + 1
		} else {
			s.failAt(i)
		}
		return nil
	}
	end := findClosingQuote(text, i+1)
	colon := skip(text, end+1, space)
	if colon >= len(text) || text[colon] != ':' {
		s.failAt(colon)
		return nil
	}
	s.pos = colon + 1
	return text[i+1 : end]
}

// Value consumes the next value, of any type.
func (s *Scanner) Value() Value { return s.value(0) }

func (s *Scanner) value(depth int) Value {
	text := s.text
	start := skip(text, s.pos, space)
	if start >= len(text) {
		s.fail(ErrTruncated)
		return nil
	}
	var end int
	switch text[start] {
	case '"':
		end = findClosingQuote(text, start+1) + 1
	case '{', '[':
		return s.container(start, depth)
	default:
		end = skip(text, skipDigits(text, start), word)
	}
	if end < len(text) && classes[text[end]]&(comma|closer) != 0 && end > start {
		s.pos = end
		return text[start:end]
	}
	return s.finishScalar(start, end)
}

func (s *Scanner) container(start, depth int) Value {
	if depth >= profile.MaxDepth {
		s.fail(ErrTooDeep)
		return nil
	}
	s.pos = start + 1
	if s.text[start] == '{' {
		for s.Key() != nil {
			s.value(depth + 1)
		}
	} else {
		for s.Element() {
			if len(s.value(depth+1)) == 0 {
				s.fail(ErrSyntax)
			}
		}
	}
	if s.err != nil {
		return nil
	}
	return s.text[start:s.pos]
}

// finishScalar handles a string or a bare word that is not directly followed by a delimiter.
func (s *Scanner) finishScalar(start, end int) Value {
	text := s.text
	quoted := text[start] == '"'
	for {
		next := skip(text, end, space)
		switch {
		case next < len(text) && classes[text[next]]&(comma|closer) != 0 && (end > start || s.Lenient):
			s.pos = next
			return text[start:end]
		case next >= len(text), !s.Lenient:
		case quoted && text[next] != ':': // a colon shows that the string has run into a key
			end = findClosingQuote(text, end) + 1
			continue
		case !quoted && text[next] != '"' && text[next] != '{':
			end = next + 1
			continue
		}
		s.failAt(next)
		return nil
	}
}

// Classes of bytes.
const (
	space = 1 << iota
	comma
	closer
	word
	digit
)

var classes = func() (table [256]uint8) {
	for class, members := range map[uint8]string{
		space: " \t\r\n", comma: ",", closer: "]}", digit: "0123456789",
		word: "+-.0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ",
	} {
		for _, c := range []byte(members) {
			table[c] |= class
		}
	}
	return table
}()

// skip returns the first index from i on whose byte is not in class.
func skip(text []byte, i int, class uint8) int {
	for uint(i) < uint(len(text)) && classes[text[i]]&class != 0 {
		i++
	}
	return i
}

// Multiplying a byte by byteRepeater copies it to each byte of a word, so that eight bytes
// of text can be tested at once.
const byteRepeater = 0x0101010101010101

// countLeadingDigits counts the decimal digits with which eight bytes begin.
func countLeadingDigits(chunk uint64) int {
	chunk ^= '0' * byteRepeater
	return bits.TrailingZeros64((chunk|(chunk+6*byteRepeater))&(0xf0*byteRepeater)) / 8
}

// skipDigits skips the digits from index i on. It may stop early near the end of text.
func skipDigits(text []byte, i int) int {
	for n := 8; n == 8 && i+8 <= len(text); i += n {
		n = countLeadingDigits(binary.LittleEndian.Uint64(text[i:]))
	}
	return i
}

// findClosingQuote returns the index of the first unescaped quote from start on, or len(text).
func findClosingQuote(text []byte, start int) int {
	// Most strings are too short to amortize a call of IndexByte.
	i := start
	for ; i < start+24 && i+8 <= len(text); i += 8 {
		chunk := binary.LittleEndian.Uint64(text[i:]) ^ '"'*byteRepeater
		if quotes := (chunk - byteRepeater) &^ chunk & (0x80 * byteRepeater); quotes != 0 {
			i += bits.TrailingZeros64(quotes) / 8
			if text[i-1] != '\\' {
				return i
			}
			break
		}
	}
	for i < len(text) {
		n := bytes.IndexByte(text[i:], '"')
		if n < 0 {
			break
		}
		i += n
		escapes := i
		for escapes > start && text[escapes-1] == '\\' {
			escapes--
		}
		if (i-escapes)%2 == 0 {
			return i
		}
		i++
	}
	return len(text)
}
