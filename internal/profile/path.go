package profile

import (
	"path/filepath"
	"regexp"
	"strconv"
)

var rankInName = regexp.MustCompile(`(?i)(?:^|[^a-z])(local[-_]?|node[-_]?|[dtpec]p[-_]?)?rank[-_]?(\d{1,7})(?:\D|$)`)

// RankInName returns the global rank that a file's or directory's name states unambiguously, or Unknown.
func RankInName(name string) int {
	matches := rankInName.FindAllStringSubmatch(name, 2)
	if len(matches) != 1 || matches[0][1] != "" {
		return Unknown
	}
	if rank, _ := strconv.Atoi(matches[0][2]); rank < MaxRanks {
		return rank
	}
	return Unknown
}

var rankDirectory = regexp.MustCompile(`(?i)^rank[-_]?\d+$`)

// RankInPath is RankInName, or else the rank of a directory such as rank_3 that
// holds the path. It is the fallback for data that names no rank.
func RankInPath(path string) int {
	rank := RankInName(filepath.Base(path))
	if directory := filepath.Base(filepath.Dir(path)); rank == Unknown && rankDirectory.MatchString(directory) {
		return RankInName(directory)
	}
	return rank
}
