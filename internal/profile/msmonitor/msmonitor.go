// Package msmonitor decodes the JSON lines that Ascend's msMonitor writes while a job runs.
package msmonitor

import (
	"path/filepath"
	"regexp"
	"strconv"

	"monitord/internal/profile"
)

// Format reads msMonitor's JSON lines. A process's rotated files make one stream.
var Format = profile.Format{
	Name:           "msMonitor records (msmonitor_<pid>_<time>_<rank>.jsonl)",
	MatchPath:      matchPath,
	NewLineDecoder: newDecoder,
}

var fileName = regexp.MustCompile(`^msmonitor_(\d{1,9})_\d+_(-1|\d{1,9})\.jsonl$`)

func matchPath(path string) (profile.PathMatch, bool) {
	if filepath.Ext(path) != ".jsonl" {
		return profile.PathMatch{}, false
	}
	parts := fileName.FindStringSubmatch(filepath.Base(path))
	if parts == nil {
		return profile.PathMatch{}, false
	}
	pid, _ := strconv.Atoi(parts[1]) // the pattern matches only numbers
	rank, _ := strconv.Atoi(parts[2])
	if rank >= profile.MaxRanks {
		rank = profile.Unknown
	}
	unit := filepath.Join(filepath.Dir(path), "msmonitor_"+parts[1]+"_*_"+parts[2]+".jsonl")
	return profile.PathMatch{Feed: profile.MsMonitor, Unit: unit, Rank: rank, PID: pid}, true
}
