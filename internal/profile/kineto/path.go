package kineto

import (
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"monitord/internal/profile"
)

var (
	// otherJSON matches files that models, checkpoints and other tools keep beside a job,
	// and the traces in which msMonitor repeats its JSONL records.
	otherJSON = regexp.MustCompile(`^(\..*|(.*[_-])?config|tokenizer|vocab|added_tokens|special_tokens_map|chat_template|` +
		`trainer_state|.*\.index|dataset_info|wandb-.*|package(-lock)?|profiler_(info(_\d+)?|metadata)|` +
		`msmonitor_trace_.*)\.json$`)
	ascendDirectory = regexp.MustCompile(`(_ascend_(pt|ms)|(^|/)(ASCEND_PROFILER_OUTPUT|cluster_analysis_output|PROF_\d+_\w+))/`)

	// defaultName matches the file names of tensorboard_trace_handler without a worker name.
	defaultName   = regexp.MustCompile(`^(.+)_(\d{1,9})\.\d+\.pt\.trace\.json(\.gz)?$`)
	traceKeyword  = regexp.MustCompile(`(?i)trace|kineto|prof|rank`)
	temporaryName = regexp.MustCompile(`(?i)^tmp|(^|[^a-z])(te?mp|part(ial)?)([^a-z]|$)`)
)

func matchPath(path string) (profile.PathMatch, bool) {
	name := strings.TrimSuffix(filepath.Base(path), ".gz")
	if !strings.HasSuffix(name, ".json") || otherJSON.MatchString(name) || ascendDirectory.MatchString(filepath.ToSlash(path)) {
		return profile.PathMatch{}, false
	}
	ambiguous := !hasTraceKeyword(path) || temporaryName.MatchString(name)
	return profile.PathMatch{Feed: profile.Kineto, Unit: path, Rank: profile.RankInName(name), Ambiguous: ambiguous}, true
}

// hasTraceSuffix reports whether path has the suffix that only PyTorch's profiler uses.
func hasTraceSuffix(path string) bool { return strings.Contains(filepath.Base(path), ".pt.trace.json") }

// hasTraceKeyword reports whether path's base name matches traceKeyword.
func hasTraceKeyword(path string) bool { return traceKeyword.MatchString(filepath.Base(path)) }

// completeOrigin fills the unknown fields of origin from path.
func completeOrigin(origin *profile.Origin, path string) {
	name := filepath.Base(path)
	if origin.Rank == profile.Unknown {
		origin.Rank = profile.RankInPath(path)
	}
	// The pid distinguishes "node7_4100" from a worker name such as "worker0_step_12".
	if parts := defaultName.FindStringSubmatch(name); origin.Host == "" && parts != nil && parts[2] == strconv.Itoa(origin.PID) {
		origin.Host = strings.ToValidUTF8(parts[1], "\uFFFD")
	}
}
