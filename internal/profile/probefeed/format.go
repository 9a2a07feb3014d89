// Package probefeed decodes the output of monitord's own probe: its JSON lines and its profiler windows.
// docs/probe.md specifies the format.
package probefeed

import (
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"monitord/internal/profile"
	"monitord/internal/profile/kineto"
)

// Version is the format version that this package reads. Keys and record kinds may be added within a version.
const Version = 1

// The probe's feeds.
var (
	Feed       = profile.DeclareFeed("probe", profile.FeedInfo{Priority: 20, Streaming: true, ReportsCheckpoints: true, PhasesOnly: true})
	WindowFeed = profile.DeclareFeed("probe-window", profile.FeedInfo{Payload: profile.WindowSummaries})
)

// Format reads the probe's JSON lines. The rotated files of one process are one stream.
var Format = profile.Format{
	Name: "monitord exec's records (monitord-probe/rank*.jsonl)",
	MatchPath: func(path string) (profile.PathMatch, bool) {
		match, stem, ok := matchName(recordFileName, path)
		match.Feed, match.Unit = Feed, filepath.Join(filepath.Dir(path), stem)
		return match, ok
	},
	NewLineDecoder: func(out *profile.Stream) profile.LineDecoder { return &decoder{out: out} },
}

// WindowFormat reads the probe's profiler windows, which are Kineto traces.
var WindowFormat = profile.Format{
	Name: "monitord exec's profiler windows (monitord-probe/rank*.window.json.gz)",
	MatchPath: func(path string) (profile.PathMatch, bool) {
		match, _, ok := matchName(windowFileName, path)
		// The probe renames a window into place when it is complete.
		match.Feed, match.Unit, match.MarksComplete = WindowFeed, path, true
		return match, ok
	},
	DecodeFiles: kineto.Format.DecodeFiles,
}

// A file name starts with the rank, the short host name, the pid and the process's start time.
const stemPattern = `^(rank(\d{1,6})\.[\w-]+\.(\d{1,9})-\d+)`

var (
	recordFileName = regexp.MustCompile(stemPattern + `\.\d{6,}\.jsonl$`)
	windowFileName = regexp.MustCompile(stemPattern + `\.step\d+\.window\.json\.gz$`)
)

func matchName(pattern *regexp.Regexp, path string) (match profile.PathMatch, stem string, ok bool) {
	name := filepath.Base(path)
	if !strings.HasPrefix(name, "rank") {
		return match, "", false
	}
	parts := pattern.FindStringSubmatch(name)
	if parts == nil {
		return match, "", false
	}
	// The pattern matches only numbers that fit.
	match.Rank, _ = strconv.Atoi(parts[2])
	match.PID, _ = strconv.Atoi(parts[3])
	return match, parts[1], true
}
