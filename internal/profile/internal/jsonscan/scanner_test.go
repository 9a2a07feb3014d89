package jsonscan

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func scan(text string, lenient bool) (Value, error) {
	s := Scanner{Lenient: lenient}
	s.Reset([]byte(text))
	return s.Value(), s.Err()
}

func TestValue_NumbersAreExact(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 5000 {
		n := random.Int64N(MaxNumber) >> random.IntN(62)
		digits := fmt.Sprint(n)
		whole, _ := Value(digits + "12345678")[:len(digits)].Int() // Spare capacity must be ignored.
		nanos, _ := Value(fmt.Sprintf(`"%d.%03d9"`, n/1000, n%1000)).Micros()
		require.Equal(t, [2]int64{n, n}, [2]int64{whole, nanos})
	}
	for text, expected := range map[string]int64{"1.5": 1500, "-2": -2000, "1e3": 1e6, "\"7.25\t\"": 7250} {
		actual, ok := Value(text).Micros()
		assert.True(t, ok, text)
		assert.Equal(t, expected, actual, text)
	}
	for _, text := range []string{"", `"nan"`, "null", "18446744073709551615", "9999999999999999999", "1e99", "12ab"} {
		_, ok := Value(text).Int()
		assert.False(t, ok, text)
	}
}

func TestScanner_OnlyLenientAcceptsInvalidValues(t *testing.T) {
	for _, text := range []string{`{"a":"say "hi" now"}`, `{"a":N/A}`, `{"a":,"b":1}`, `{"a":two words}`} {
		_, err := scan(text, true)
		assert.NoError(t, err, text)
		_, err = scan(text, false)
		assert.ErrorIs(t, err, ErrSyntax, text)
	}
}

func TestScanner_RejectsDeepNesting(t *testing.T) {
	_, err := scan(strings.Repeat("[", 1<<20), true)
	assert.ErrorIs(t, err, ErrTooDeep)
}

func TestValue_DecodesTextAndRanks(t *testing.T) {
	assert.Equal(t, `é"\`, string(Value(`"\u00e9\"\\"`).Text()))
	assert.Equal(t, `C:\Users`, string(Value(`"C:\Users"`).Text()))
	assert.Equal(t, []int{0, 2}, Value(`"[0, 2]"`).Ranks(3))
	assert.Nil(t, Value(`"[0, 1, ..., 2]"`).Ranks(3))
	assert.Nil(t, Value(`[0, 3]`).Ranks(3))
}

// FuzzScanner checks that valid JSON is consumed completely, and that any prefix is reported as truncated.
func FuzzScanner(f *testing.F) {
	f.Add(`{"a":[1,-2.5e+3,true,null],"b\"":{"c":"a string of more than thirty bytes \" \\"} , "":[ ] }`, 9)
	f.Fuzz(func(t *testing.T, text string, prefixLength int) {
		text = "[" + text + "]"
		for _, lenient := range []bool{false, true} {
			value, err := scan(text, lenient)
			if !json.Valid([]byte(text)) || strings.Count(text, "[")+strings.Count(text, "{") > 60 {
				continue
			}
			require.NoError(t, err)
			require.Equal(t, text, string(value))
			_, err = scan(text[:uint(prefixLength)%uint(len(text))], lenient)
			require.ErrorIs(t, err, ErrTruncated)
		}
	})
}
