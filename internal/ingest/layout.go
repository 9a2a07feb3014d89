package ingest

import (
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"monitord/internal/archive"
	"monitord/internal/profile"
)

// The names of the directories that launchers, schedulers, profilers and loggers create in a run's directory.
var (
	// rankDirectoryPattern matches the directory of one rank or node, at any depth.
	rankDirectoryPattern = regexp.MustCompile(`(?i)^(((global|local|node|gpu|npu|compute)[-_]?)?` +
		`(rank|node|worker|host|server|machine|device|nid|dgx)[-_]?\d+([-_](\d+|rank[-_]?\d+))*|` +
		`(gpu|npu|cn)[-_]?(0\d+|\d{3,})|(ip-)?\d{1,3}([-._]\d{1,3}){3})$`)
	// toolDirectoryPattern matches a directory whose whole subtree belongs to the run above it.
	toolDirectoryPattern = regexp.MustCompile(`^(.*_ascend_(pt|ms)|ASCEND_PROFILER_OUTPUT|monitord-probe|` +
		`(iteration|attempt)_\d+(_exit)?)$`)
	// fixedDirectoryPattern matches a tool's directory in which users also keep separate runs.
	fixedDirectoryPattern = regexp.MustCompile(`^(msrun_log|profile_traces?|comm_traces?|nccl-inspector-unknown-jobid|` +
		`(steps?|iter|window)[-_]?\d+([-_]\d+)?)$`)
	// profilerDirectoryPattern matches a name that states the type of a profiler's or logger's output.
	profilerDirectoryPattern = regexp.MustCompile(`(?i)^((torch|pytorch|npu|ascend|nccl)[-_])?` +
		`(prof|profiles?|profil(er|ing)|traces?|tb|tblogs?|tensorboard|lightning[-_]logs|csv[-_]logs|kineto|ascend|` +
		`msmonitor|inspector|dumps?|fr|flight[-_]?recorder|nccl)([-_](data|dir|logs?|out|outputs?|results?|traces?|dumps?))?$`)
	// outputDirectoryPattern matches the other names that state a type of output, and not a run.
	outputDirectoryPattern = regexp.MustCompile(`(?i)^(((torch|pytorch|npu|ascend|slurm|sbatch|torchrun|torchelastic|` +
		`elastic|msrun|submitit|train|training|worker|rank|node|structured)[-_]?)?logs?([-_]?(data|dir|out|output|results?))?|` +
		`(slurm|sbatch)([-_]?(out|outputs?))?|outputs?|jsonl|vis_data|DeepSpeedJobName)$`)
	// sessionDirectoryPattern matches a logger's directory for one start of a run, with its parent:
	// that of SummaryWriter and Trainer, and that of torchtitan.
	sessionDirectoryPattern = regexp.MustCompile(`^((runs|logs?|tb|tensorboard)/[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d_.+|` +
		`(tb|tensorboard)/\d{8}-\d{4})$`)
	// versionDirectoryPattern matches the directory that a Lightning logger creates for each run.
	versionDirectoryPattern = regexp.MustCompile(`^version_\d+$`)
	// launchPathPattern matches a file under torchrun's --log-dir. The groups are the agent's
	// directory, the run id in its name, the attempt and the local rank.
	launchPathPattern = regexp.MustCompile(`^(.*/([^/]+)_[a-z0-9_]{8}|.*)/attempt_(\d{1,6})/(\d{1,6})/[^/]+$`)
)

// The names that hold a scheduler's job id. The groups are the name without suffixes, the job's name and the id.
var (
	slurmLogPattern    = regexp.MustCompile(`^((slurm)[-_.](\d+(?:_\d+)?))(?:\D.*)?\.(?:out|err|log)$`)
	submititLogPattern = regexp.MustCompile(`^(()(\d{3,9}(?:_\d+)?))_\d+_log\.(?:out|err)$`)
	// namedLogPattern matches sbatch --output=%x-%j.out, %x-%A_%a.out and %j.out.
	namedLogPattern = regexp.MustCompile(`^((.*?)(?:^|[-_.])(\d{5,9}(?:_\d{1,4})?))\.(?:out|err)$`)
	pbsLogPattern   = regexp.MustCompile(`^((.+)\.[oe](\d+))$`)

	inspectorDirectoryPattern = regexp.MustCompile(`^nccl-inspector-(\d+(?:_\d+)?)$`)
	slurmDirectoryPattern     = regexp.MustCompile(`^slurm[-_](\d+(?:_\d+)?)$`)
	// otherNumberPrefixPattern matches the text before a number that is a time of day or a parameter.
	otherNumberPrefixPattern = regexp.MustCompile(`(?i)(20\d\d-?\d\d-?\d\d|seed|steps?|iters?|epochs?|ckpt|pid|port|len)$`)
)

// location is what a file's path states about its run.
type location struct {
	// run holds the path components of the run's directory, below the root.
	run []string
	// subRun holds all components below the root of a directory that may be one of several runs
	// in the directory run, such as lightning_logs/version_1. It is nil for any other path.
	subRun []string
	// subRunKey is equal for the directories that several loggers create for one such run.
	subRunKey  string
	allocation allocationName
	// schedulerID is empty unless a name in the path states it.
	schedulerID string
	launch      profile.LaunchPath
}

// parseLocation parses path, which is root or lies below it. A directory that is named host is one node's.
func parseLocation(root, path, host string) location {
	var loc location
	components := componentsBelowRoot(root, path)
	original := archive.Parse(path).Original
	loc.allocation, loc.schedulerID = parseSchedulerLogName(filepath.Base(original))

	toolIndex := slices.IndexFunc(components, toolDirectoryPattern.MatchString)
	if runID := loc.parseLaunch(original); runID != "" && toolIndex > 0 {
		toolIndex-- // The agent's directory.
		loc.allocation = allocationName{family: launcherFamily, id: runID, jobName: runID}
	}
	if toolIndex >= 0 {
		components = components[:toolIndex]
	}
	components = removeRankDirectories(components, host)
	if last := len(components) - 1; last >= 0 {
		if match := inspectorDirectoryPattern.FindStringSubmatch(components[last]); match != nil {
			loc.allocation = allocationName{family: schedulerFamily, id: match[1], jobName: components[last]}
			components = components[:last]
		}
	}
	if loc.schedulerID == "" {
		loc.schedulerID = findSchedulerDirectory(path)
	}
	loc.run = trimOutputDirectories(components)
	loc.splitSubRun()
	return loc
}

// parseLaunch sets loc.launch for a file under torchrun's --log-dir, and returns the run id if the path has one.
func (loc *location) parseLaunch(path string) (runID string) {
	if !strings.Contains(path, "/attempt_") {
		return ""
	}
	match := launchPathPattern.FindStringSubmatch(path)
	if match == nil {
		return ""
	}
	attempt, _ := strconv.Atoi(match[3]) // The pattern matches at most six digits.
	localRank, _ := strconv.Atoi(match[4])
	loc.launch = profile.LaunchPath{Agent: match[1], Attempt: attempt, LocalRank: localRank}
	return match[2]
}

// splitSubRun moves loc.run up to the holding directory if it ends in version_N, or in a freely
// named directory inside a profiler's or logger's directory.
func (loc *location) splitSubRun() {
	holder := loc.run
	if last := len(holder) - 1; last >= 0 && versionDirectoryPattern.MatchString(holder[last]) {
		loc.subRunKey, holder = holder[last], trimOutputDirectories(holder[:last])
	}
	if last := len(holder) - 1; last >= 1 && profilerDirectoryPattern.MatchString(holder[last-1]) {
		loc.subRunKey, holder = holder[last]+"/"+loc.subRunKey, trimOutputDirectories(holder[:last])
	}
	if loc.subRunKey != "" {
		loc.subRun, loc.run = loc.run, slices.Clip(holder)
	}
}

// hasFreeSubRunName reports whether the user chose the name of the directory loc.subRun.
func (loc *location) hasFreeSubRunName() bool { return strings.Contains(loc.subRunKey, "/") }

func componentsBelowRoot(root, path string) []string {
	if path == root {
		return nil
	}
	return splitPath(strings.TrimPrefix(filepath.Dir(path), root))
}

func splitPath(path string) []string {
	return strings.FieldsFunc(path, func(r rune) bool { return r == '/' })
}

func joinPath(components []string) string { return "/" + strings.Join(components, "/") }

func removeRankDirectories(components []string, host string) []string {
	shortHost, _, _ := strings.Cut(host, ".")
	return slices.DeleteFunc(components, func(name string) bool {
		return name == host || name == shortHost || rankDirectoryPattern.MatchString(name)
	})
}

func isOutputDirectory(name string) bool {
	return profilerDirectoryPattern.MatchString(name) || outputDirectoryPattern.MatchString(name)
}

// trimOutputDirectories removes the trailing components that do not name a run.
func trimOutputDirectories(components []string) []string {
	for n := len(components); n > 0; n = len(components) {
		switch name := components[n-1]; {
		case isOutputDirectory(name) || fixedDirectoryPattern.MatchString(name):
			components = components[:n-1]
		case n > 1 && sessionDirectoryPattern.MatchString(components[n-2]+"/"+name):
			components = components[:n-2]
		default:
			return slices.Clip(components)
		}
	}
	return nil
}

// parseSchedulerLogName returns the allocation of a scheduler's output file, or the zero value.
// schedulerID is empty when the number in name may be something else than a job id.
func parseSchedulerLogName(name string) (allocation allocationName, schedulerID string) {
	if !strings.ContainsAny(name, "0123456789") {
		return allocationName{}, ""
	}
	for _, pattern := range []*regexp.Regexp{slurmLogPattern, submititLogPattern, namedLogPattern, pbsLogPattern} {
		match := pattern.FindStringSubmatch(name)
		if match == nil {
			continue
		}
		allocation = allocationName{family: schedulerFamily, jobName: match[1], prefix: match[2], id: match[3]}
		if pattern == namedLogPattern && !isPlausibleJobID(allocation.prefix, allocation.id) {
			return allocation, ""
		}
		return allocation, allocation.id
	}
	return allocationName{}, ""
}

// isPlausibleJobID reports whether number, which follows prefix, is no date, time, parameter or round count.
func isPlausibleJobID(prefix, number string) bool {
	number, _, _ = strings.Cut(number, "_")
	_, err := time.Parse("20060102", number)
	isDate := err == nil && strings.HasPrefix(number, "20")
	return !isDate && number[0] != '0' && !strings.HasSuffix(number, "000") && !otherNumberPrefixPattern.MatchString(prefix)
}

// findSchedulerDirectory returns the job id that the innermost directory slurm-N or nccl-inspector-N of path states.
func findSchedulerDirectory(path string) string {
	if !strings.Contains(path, "/slurm") && !strings.Contains(path, "/nccl-inspector-") {
		return ""
	}
	for _, name := range slices.Backward(splitPath(filepath.Dir(path))) {
		for _, pattern := range []*regexp.Regexp{inspectorDirectoryPattern, slurmDirectoryPattern} {
			if match := pattern.FindStringSubmatch(name); match != nil {
				return match[1]
			}
		}
	}
	return ""
}

// findRootRunDirectory returns the components of the run's directory for a root that is one rank's
// or one tool's directory. Any other root is its own run directory, also one that is named logs.
func findRootRunDirectory(directory string) []string {
	components := splitPath(directory)
	length := len(components)
	for i := len(components) - 1; i > 0; i-- {
		name := components[i]
		isPartOfRun := rankDirectoryPattern.MatchString(name) || toolDirectoryPattern.MatchString(name) ||
			fixedDirectoryPattern.MatchString(name)
		if isPartOfRun || isOutputDirectory(name) && length < len(components) {
			length = i
		} else if !isOutputDirectory(name) {
			break
		}
	}
	if length == 0 {
		return components
	}
	return append(removeRankDirectories(components[:length-1:length-1], ""), components[length-1])
}
