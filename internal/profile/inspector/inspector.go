// Package inspector decodes the JSON lines of NCCL's Inspector plugin, which
// record only a process's collectives.
package inspector

import (
	"path/filepath"
	"regexp"
	"strconv"

	"monitord/internal/profile"
	"monitord/internal/profile/internal/jsonscan"
)

// Format reads NCCL Inspector's output. Each file is one process's stream.
var Format = profile.Format{
	Name:      "NCCL Inspector records (<host>-pid<pid>.log)",
	MatchPath: matchPath,
	NewLineDecoder: func(out *profile.Stream) profile.LineDecoder {
		d := &decoder{out: out, declared: make(map[profile.Name]bool)}
		d.schema = jsonscan.Schema{Classify: classifyKey, OnDelegate: d.line.scanTimes}
		return d
	},
}

var fileName = regexp.MustCompile(`^(.+)-pid(\d{1,9})\.log$`)

func matchPath(path string) (profile.PathMatch, bool) {
	if filepath.Ext(path) != ".log" {
		return profile.PathMatch{}, false
	}
	parts := fileName.FindStringSubmatch(filepath.Base(path))
	if parts == nil {
		return profile.PathMatch{}, false
	}
	pid, _ := strconv.Atoi(parts[2]) // the pattern admits only a number
	return profile.PathMatch{Feed: profile.Inspector, Unit: path, Rank: profile.Unknown, PID: pid, Host: parts[1]}, true
}
