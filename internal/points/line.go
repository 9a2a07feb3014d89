package points

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/cespare/xxhash/v2"
)

const (
	maxTagBytes = 200
	// maxTextBytes keeps a string field under InfluxDB's 64 KB.
	maxTextBytes = 60_000
)

// lineEncoder builds line protocol that InfluxDB 1, 2 and 3 parse identically. To write a point, call
// begin, add tags in key order, add fields, and call end. Keys and measurement names are constants and are
// not escaped.
type lineEncoder struct {
	buf        []byte
	start      int // offset of the open point in buf
	fieldCount int
}

func (l *lineEncoder) begin(measurement string) {
	l.start, l.fieldCount = len(l.buf), 0
	l.buf = append(l.buf, measurement...)
}

// addTag omits an empty value.
func (l *lineEncoder) addTag(key, value string) {
	if value != "" {
		l.appendKey(',', key)
		l.buf = appendTag(l.buf, value)
	}
}

// addIntTag omits a negative value.
func (l *lineEncoder) addIntTag(key string, value int) {
	if value >= 0 {
		l.appendKey(',', key)
		l.buf = strconv.AppendInt(l.buf, int64(value), 10)
	}
}

// seriesHash hashes the open point's measurement and tags. Call it before adding fields.
func (l *lineEncoder) seriesHash() uint64 { return xxhash.Sum64(l.buf[l.start:]) }

func (l *lineEncoder) appendKey(separator byte, key string) {
	l.buf = append(append(append(l.buf, separator), key...), '=')
}

func (l *lineEncoder) beginField(key string) {
	separator := byte(',')
	if l.fieldCount == 0 {
		separator = ' '
	}
	l.fieldCount++
	l.appendKey(separator, key)
}

func (l *lineEncoder) addInt64(key string, value int64) {
	l.beginField(key)
	l.buf = append(strconv.AppendInt(l.buf, value, 10), 'i')
}

func (l *lineEncoder) addInt(key string, value int) { l.addInt64(key, int64(value)) }

// addStep omits an unknown (negative) step number.
func (l *lineEncoder) addStep(number int64) {
	if number >= 0 {
		l.addInt64("step", number)
	}
}

// addFloat omits NaN and infinite values, which line protocol cannot represent.
func (l *lineEncoder) addFloat(key string, value float64) {
	if isFinite(value) {
		l.beginField(key)
		l.buf = strconv.AppendFloat(l.buf, value, 'g', -1, 64)
	}
}

// addNanosAsMillis writes nanoseconds as milliseconds.
func (l *lineEncoder) addNanosAsMillis(key string, value float64) {
	l.addFloat(key, math.Round(value)/1e6)
}

func (l *lineEncoder) addMillis(key string, value time.Duration) {
	l.addNanosAsMillis(key, float64(value))
}

// addRatio writes dividend/divisor rounded to six decimals, or nothing if divisor is zero.
func (l *lineEncoder) addRatio(key string, dividend, divisor float64) {
	l.addFloat(key, math.Round(dividend/divisor*1e6)/1e6)
}

func (l *lineEncoder) addBool(key string, value bool) {
	l.beginField(key)
	l.buf = strconv.AppendBool(l.buf, value)
}

// addFlag writes only a true value.
func (l *lineEncoder) addFlag(key string, value bool) {
	if value {
		l.addBool(key, true)
	}
}

// addString turns control characters into spaces, so that a point is always one line.
func (l *lineEncoder) addString(key, value string) {
	l.beginField(key)
	l.buf = append(l.buf, '"')
	limit := len(l.buf) + maxTextBytes
	for _, r := range value {
		switch {
		case len(l.buf) >= limit:
			l.buf = append(l.buf, `..."`...)
			return
		case r == '"' || r == '\\':
			l.buf = append(l.buf, '\\')
		case unicode.IsControl(r):
			r = ' '
		}
		l.buf = utf8.AppendRune(l.buf, r)
	}
	l.buf = append(l.buf, '"')
}

func (l *lineEncoder) end(timestamp int64) {
	l.buf = append(strconv.AppendInt(append(l.buf, ' '), timestamp, 10), '\n')
}

func (l *lineEncoder) cancel() { l.buf = l.buf[:l.start] }

// take returns the finished points, valid until the next begin.
func (l *lineEncoder) take() []byte {
	taken := l.buf
	l.buf = l.buf[:0]
	if cap(taken) > 1<<20 && len(taken) < cap(taken)/8 {
		l.buf = nil // release the capacity of an earlier burst
	}
	return taken
}

// appendTag escapes a tag value. It percent-encodes what InfluxDB 1, 2 and 3 reject or parse differently,
// so that distinct names stay distinct: control characters, invalid UTF-8, and a backslash that could act
// as an escape.
func appendTag(buf []byte, value string) []byte {
	for i := 0; i < len(value); {
		if i >= maxTagBytes {
			return fmt.Appendf(buf, "~%016x", xxhash.Sum64String(value))
		}
		r, size := utf8.DecodeRuneInString(value[i:])
		switch {
		case r == ',' || r == '=' || r == ' ':
			buf = append(buf, '\\', byte(r))
		case unicode.IsControl(r), r == utf8.RuneError && size == 1,
			r == '\\' && (i+1 == len(value) || strings.IndexByte(`\,= "`, value[i+1]) >= 0):
			for _, b := range []byte(value[i : i+size]) {
				buf = fmt.Appendf(buf, "%%%02X", b)
			}
		default:
			buf = utf8.AppendRune(buf, r)
		}
		i += size
	}
	return buf
}

func isFinite(value float64) bool { return !math.IsNaN(value) && !math.IsInf(value, 0) }
