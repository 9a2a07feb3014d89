package trainlog

import (
	"bytes"
	"encoding/binary"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/width"
)

const escape = 0x1b

// stripEscapeSequences removes ANSI escape sequences, and reports whether one moves the cursor up,
// as each redraw of a nested tqdm bar does. The result is valid until the next call.
func (d *decoder) stripEscapeSequences(line []byte) (_ []byte, movesUp bool) {
	d.strippedLine = d.strippedLine[:0]
	for index := bytes.IndexByte(line, escape); index >= 0; index = bytes.IndexByte(line, escape) {
		d.strippedLine = append(d.strippedLine, line[:index]...)
		end := index + 1
		if end < len(line) && line[end] == '[' {
			end++
			for end < len(line) && line[end] >= ' ' && line[end] < '@' {
				end++
			}
			end = min(end+1, len(line))
			movesUp = movesUp || line[end-1] == 'A'
		}
		line = line[end:]
	}
	d.strippedLine = append(d.strippedLine, line...)
	return d.strippedLine, movesUp
}

// normalizeCharacters maps tabs, Unicode spaces, dashes and full-width forms to ASCII, and
// removes format characters such as U+200B. The result is valid until the next call.
func (d *decoder) normalizeCharacters(line []byte) (_ []byte, changed bool) {
	d.normalizedLine = d.normalizedLine[:0]
	for rest := line; len(rest) > 0; {
		n := countPlainBytes(rest)
		if n > 0 {
			d.normalizedLine = append(d.normalizedLine, rest[:n]...)
		} else {
			d.normalizedLine, n = appendAsASCII(d.normalizedLine, rest)
		}
		rest = rest[n:]
	}
	for rest := d.normalizedLine; ; {
		index := bytes.IndexByte(rest, '\t')
		if index < 0 {
			return d.normalizedLine, !bytes.Equal(d.normalizedLine, line)
		}
		rest[index], rest = ' ', rest[index:]
	}
}

// appendAsASCII appends the normalized first character of text to output, and returns its length in text.
func appendAsASCII(output, text []byte) ([]byte, int) {
	const latin1Space = 0xa0
	c, n := utf8.DecodeRune(text)
	switch {
	case unicode.IsSpace(c) || text[0] == latin1Space:
		return append(output, ' '), n
	case unicode.Is(unicode.Cf, c):
		return output, n
	case c == '\u2212' || unicode.Is(unicode.Pd, c):
		return append(output, '-'), n
	case width.LookupRune(c).Kind() == width.EastAsianFullwidth:
		return utf8.AppendRune(output, width.LookupRune(c).Narrow()), n
	}
	return append(output, text[:n]...), n
}

// countPlainBytes returns the length of the prefix of text that is ASCII or progress bar blocks (U+2580 to U+25BF).
func countPlainBytes(text []byte) int {
	const highBits = 0x8080808080808080
	word, rest := func(b []byte) uint64 { return binary.LittleEndian.Uint64(b) }, text
	for len(rest) >= 32 && (word(rest)|word(rest[8:])|word(rest[16:])|word(rest[24:]))&highBits == 0 {
		rest = rest[32:]
	}
	for {
		switch {
		case len(rest) >= 3 && rest[0] == 0xe2 && rest[1] == 0x96:
			rest = rest[3:]
		case len(rest) >= 8 && word(rest)&highBits == 0:
			rest = rest[8:]
		case len(rest) > 0 && rest[0] < utf8.RuneSelf:
			rest = rest[1:]
		default:
			return len(text) - len(rest)
		}
	}
}
