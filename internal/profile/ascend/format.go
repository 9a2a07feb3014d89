// Package ascend decodes the directories that Ascend's PyTorch and MindSpore
// profilers export, and msMonitor's database.
package ascend

import (
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"monitord/internal/profile"
)

// Format reads one profiler directory: one rank's profiling window.
var Format = profile.Format{
	Name:        "Ascend profiler directories (*_ascend_pt, *_ascend_ms)",
	MatchPath:   matchDirectory,
	DecodeFiles: decodeDirectory,
}

// MonitorFormat reads the database that msMonitor writes when it stops.
var MonitorFormat = profile.Format{
	Name:        "msMonitor databases (msmonitor_*.db)",
	MatchPath:   matchMonitorDatabase,
	DecodeFiles: decodeMonitor,
}

// The files of a profiler directory. The first two are named without the rank
// that is part of their real names.
const (
	mainFile      = "ascend_profiler.db"
	infoFile      = "profiler_info.json"
	metadataFile  = "profiler_metadata.json"
	analysisFile  = "analysis.db"
	kernelFile    = "kernel_details.csv"
	stepTimeFile  = "step_trace_time.csv"
	traceFile     = "trace_view.json"
	operationFile = "communication.json"
	matrixFile    = "communication_matrix.json"
	doneFile      = "analyse.done"

	outputDirectory = "ASCEND_PROFILER_OUTPUT"
)

var (
	mainName     = regexp.MustCompile(`^ascend_(?:pytorch|mindspore)_profiler(?:_(-?\d+))?\.db$`)
	infoName     = regexp.MustCompile(`^profiler_info(?:_(-?\d+))?\.json$`)
	monitorName  = regexp.MustCompile(`^msmonitor_(\d+)_\d+_(-?\d+)\.db$`)
	directoryPID = regexp.MustCompile(`_(\d+)_\d{14,}_ascend_(?:pt|ms)$`)
)

// classifyFileName returns the profiler file that a name matches, if any, and the rank in the name.
func classifyFileName(name string) (role string, rank int) {
	switch name {
	case metadataFile, analysisFile, kernelFile, stepTimeFile, traceFile, operationFile, matrixFile, doneFile:
		return name, profile.Unknown
	}
	if match := mainName.FindStringSubmatch(name); match != nil {
		return mainFile, parseRank(match[1])
	}
	if match := infoName.FindStringSubmatch(name); match != nil {
		return infoFile, parseRank(match[1])
	}
	return "", profile.Unknown
}

func matchDirectory(path string) (profile.PathMatch, bool) {
	role, rank := classifyFileName(filepath.Base(path))
	unit := filepath.Dir(path)
	switch {
	case role == "":
		return profile.PathMatch{}, false
	case filepath.Base(unit) == outputDirectory:
		unit = filepath.Dir(unit)
	case role == infoFile || role == metadataFile || isProfilerDirectoryName(unit):
	case role == mainFile:
		unit = path // copied out of its directory, perhaps beside those of other ranks
	default:
		return profile.PathMatch{}, false
	}
	pathMatch := profile.PathMatch{Feed: profile.Ascend, Unit: unit, Rank: rank, MarksComplete: role == doneFile, NeedsQuiescence: role != doneFile}
	if match := directoryPID.FindStringSubmatch(unit); match != nil {
		pathMatch.PID = parsePID(match[1])
	}
	return pathMatch, true
}

func isProfilerDirectoryName(path string) bool {
	return strings.HasSuffix(path, "_ascend_pt") || strings.HasSuffix(path, "_ascend_ms")
}

func matchMonitorDatabase(path string) (profile.PathMatch, bool) {
	match := monitorName.FindStringSubmatch(filepath.Base(path))
	if match == nil {
		return profile.PathMatch{}, false
	}
	return profile.PathMatch{
		Feed: profile.MsMonitor, Unit: path, PID: parsePID(match[1]), Rank: parseRank(match[2]), NeedsQuiescence: true,
	}, true
}

func parsePID(text string) int {
	pid, err := strconv.ParseInt(text, 10, 32)
	if err != nil {
		return 0
	}
	return int(pid)
}

// parseRank reads a rank or device number, or returns profile.Unknown.
func parseRank(text string) int {
	rank, err := strconv.Atoi(strings.TrimSpace(text))
	if err != nil || rank < 0 || rank >= profile.MaxRanks {
		return profile.Unknown
	}
	return rank
}
