package ingest

import (
	"path/filepath"
	"regexp"
	"slices"
	"time"

	"monitord/internal/archive"
	"monitord/watch"
)

// State format 1 stores alerts under job names that include directories and scheduler logs which
// are now part of a run. A job that was running at the upgrade keeps its name, and so its alerts,
// until it has had no output for maxClockSkew.

// The layout rules of state format 1.
var (
	legacyOutputDirectoryPattern = regexp.MustCompile(`^(msrun_log|profile_traces?|comm_traces?|nccl-inspector-unknown-jobid|` +
		`(step|iter|window)[-_]?\d+)$|(?i)^((torch|pytorch|npu|ascend)[-_])?(prof|profiles?|profil(er|ing)|traces?|logs?|tb|` +
		`tensorboard|kineto|ascend|msmonitor|(nccl[-_])?inspector|dumps?|fr|flight[-_]?recorder|nccl)` +
		`([-_](data|dir|logs?|out|output|results?|traces?|dumps?))?$`)
	legacySchedulerLogPattern = regexp.MustCompile(`^(slurm-\d+(?:_\d+)?)(?:\D.*)?\.(?:out|err|log)$|^(.*[-_.]\d{5,9})\.(?:out|err)$`)
)

// legacyJobName returns the name that state format 1 has for the job of file.
func (r *reader) legacyJobName(file watch.File, host string) string {
	components := componentsBelowRoot(file.Root, file.Path)
	if i := slices.IndexFunc(components, toolDirectoryPattern.MatchString); i >= 0 {
		components = components[:i]
	}
	components = removeRankDirectories(components, host)
	for len(components) > 0 && legacyOutputDirectoryPattern.MatchString(components[len(components)-1]) {
		components = components[:len(components)-1]
	}
	match := legacySchedulerLogPattern.FindStringSubmatch(filepath.Base(archive.Parse(file.Path).Original))
	if match == nil {
		return r.namer.assignName(file.Root, components)
	}
	return r.namer.assignAllocationName(file.Root, components, allocationName{jobName: match[1] + match[2]})
}

// migrateEntry keeps the name of file's job if file has an entry of state format 1 and is recent.
func (l *Live) migrateEntry(file watch.File, match formatMatch, now time.Time) {
	entry := l.checkpoints.entries[l.checkpointKey(match)]
	if entry == nil || !entry.isLegacy() || now.Sub(file.ModTime) > maxClockSkew {
		return
	}
	identity, request := l.locateSource(file, match)
	name := l.namer.matchGroup("job", file.Path)
	if name == "" {
		name = l.legacyJobName(file, match.Host)
	}
	isRenamed := name != identity.job || request != nil
	if isRenamed && !l.legacyNames[name] {
		l.legacyNames[name] = true
		l.outbox.setCheckpoint(legacyKeyPrefix+name, []byte{1})
	}
	modTime := file.ModTime
	if entry.streamState != nil {
		checkpoint, err := entry.decodeStream()
		if err != nil || checkpoint.Historic || !checkpoint.HasOutput {
			return
		}
		modTime = time.Unix(0, checkpoint.ModTime)
	}
	l.activity.restore(name, modTime, now)
}
