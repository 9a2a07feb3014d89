package archive

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestCompare_SortsOldestFirst(t *testing.T) {
	expected := []string{"a.log-20260228.gz", "a.log-20260301", "a.log.10.gz", "a.log.9", "a.log.1.gz", "a.log.1", "a.log.gz", "a.log"}
	actual := slices.Sorted(slices.Values(expected))
	slices.SortFunc(actual, func(a, b string) int { return Parse(a).Compare(Parse(b)) })
	assert.Equal(t, expected, actual)
	for _, name := range append(expected, "a.log.2026-03-01_10") {
		assert.Equal(t, "/j/a.log", Parse("/j/"+name).Original)
	}
}

func TestParse_IgnoresRankAndJobNumbers(t *testing.T) {
	for _, path := range []string{"/j.x/stdout.1", "/j/a.out.123456", "/j/a.log-3"} {
		assert.Equal(t, path, Parse(path).Original)
	}
}
