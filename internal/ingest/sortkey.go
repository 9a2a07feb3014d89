package ingest

import (
	"path/filepath"
	"regexp"

	"monitord/internal/archive"
)

var (
	timestampPattern = regexp.MustCompile(`\d{10,}`)
	rankNamePattern  = regexp.MustCompile(`(?i)(rank|worker|node)[-_]?\d+`)
)

// windowSortKey returns a key that sorts profiling windows by time, and those of one time by rank.
func windowSortKey(unit string) string {
	timestamps := timestampPattern.FindAllString(filepath.Base(unit), -1)
	timestamp := "0"
	if len(timestamps) > 0 {
		timestamp = timestamps[len(timestamps)-1]
	}
	return archive.NaturalSortKey(timestamp + " " + rankNamePattern.ReplaceAllString(unit, "") + " " + unit)
}
