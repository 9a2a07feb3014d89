package config

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"monitord/internal/profile"
)

// StringList is a list that may also be written as one comma-separated string.
type StringList []string

// UnmarshalText splits at commas and spaces.
func (l *StringList) UnmarshalText(text []byte) error {
	*l = strings.Fields(strings.ReplaceAll(string(text), ",", " "))
	return nil
}

// RankList is a list that may also be written as text: "0,4,8-15", or "all".
type RankList []int

// UnmarshalText leaves the list sorted, and empty for all ranks.
func (r *RankList) UnmarshalText(text []byte) error {
	var items StringList
	_ = items.UnmarshalText(text)
	*r = nil
	if slices.Equal(items, StringList{"all"}) {
		return nil
	}
	for _, item := range items {
		from, to, isRange := strings.Cut(item, "-")
		if !isRange {
			to = from
		}
		first, firstErr := strconv.Atoi(from)
		last, lastErr := strconv.Atoi(to)
		if firstErr != nil || lastErr != nil || last < first || last >= profile.MaxRanks || len(*r) >= profile.MaxRanks {
			return fmt.Errorf(`%q is not a rank; write ranks and ranges, such as "0,4,8-15", or "all"`, item)
		}
		for rank := first; rank <= last; rank++ {
			*r = append(*r, rank)
		}
	}
	slices.Sort(*r)
	*r = slices.Compact(*r)
	return nil
}
