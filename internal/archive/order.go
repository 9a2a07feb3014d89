package archive

import (
	"cmp"
	"regexp"
	"strings"
)

var digitsPattern = regexp.MustCompile(`\d+`)

// NaturalSortKey returns a key under which the numbers in text sort by value.
func NaturalSortKey(text string) string {
	return digitsPattern.ReplaceAllStringFunc(text, func(digits string) string {
		digits = strings.TrimLeft(digits, "0")
		return "0" + string(rune(len(digits))) + digits
	})
}

// CompareNatural orders names that differ only in their numbers, by the values of those.
func CompareNatural(a, b string) int {
	if len(a) == len(b) {
		return cmp.Compare(a, b)
	}
	return cmp.Or(cmp.Compare(NaturalSortKey(a), NaturalSortKey(b)), cmp.Compare(a, b))
}

// ComparePaths orders the files of one stream, oldest content first.
func ComparePaths(a, b string) int {
	if a == b {
		return 0
	}
	first, second := Parse(a), Parse(b)
	return cmp.Or(CompareNatural(first.Original, second.Original), first.Compare(second), cmp.Compare(a, b))
}
