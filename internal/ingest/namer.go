package ingest

import (
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// jobNamer derives job names from paths. A job is identified by its run directory, and is named
// by the shortest suffix of that path that no other run directory has. It is not safe for concurrent use.
type jobNamer struct {
	patterns []*regexp.Regexp
	// rootDirectories maps each root to the run directory of the files directly in it.
	rootDirectories map[string]string
	// directories maps each name to its run directory. It is nil for a single root, whose names cannot collide.
	directories map[string]string
	// primarySubRuns maps a run directory to the key of the sub-run that is part of its job, or to noSubRun.
	primarySubRuns map[string]string
	// firstSubRuns holds the same for the sub-runs that are observed but not yet named.
	firstSubRuns map[string]string
	// hasOwnOutput holds the run directories that have output outside any sub-run.
	hasOwnOutput map[string]bool
	// persist is called with each checkpoint entry that must be stored to keep the names stable. A nil value deletes it.
	persist func(key string, value []byte)
}

// noSubRun is the primary sub-run of a directory in which several were discovered at once.
const noSubRun = "/"

// newJobNamer takes each root's directory, which is the root itself unless that is a file.
func newJobNamer(patterns []*regexp.Regexp, directories map[string]string) *jobNamer {
	n := &jobNamer{
		patterns: patterns, rootDirectories: map[string]string{}, primarySubRuns: map[string]string{},
		firstSubRuns: map[string]string{}, hasOwnOutput: map[string]bool{}, persist: func(string, []byte) {},
	}
	siblings := map[string]map[string]bool{}
	for root, directory := range directories {
		components := findRootRunDirectory(directory)
		parent := joinPath(trimOutputDirectories(components))
		if siblings[parent] == nil {
			siblings[parent] = map[string]bool{}
		}
		n.rootDirectories[root] = joinPath(components)
		siblings[parent][n.rootDirectories[root]] = true
	}
	byName := map[string]string{}
	for root, directory := range n.rootDirectories {
		// The roots job/profile and job/logs are one job.
		if parent := joinPath(trimOutputDirectories(splitPath(directory))); len(siblings[parent]) > 1 && parent != "/" {
			directory, n.rootDirectories[root] = parent, parent
		}
		name := filepath.Base(directory)
		if other, ok := byName[name]; ok && other != directory {
			directory = "" // Both roots take a longer name.
		}
		byName[name] = directory
	}
	if len(directories) > 1 {
		n.directories = byName
	}
	return n
}

// load restores an entry that was passed to persist. It ignores other keys.
func (n *jobNamer) load(key string, value []byte) {
	if directory, ok := strings.CutPrefix(key, subRunKeyPrefix); ok {
		n.primarySubRuns[directory] = string(value)
	}
	if name, ok := strings.CutPrefix(key, nameKeyPrefix); ok && n.directories != nil {
		if _, exists := n.directories[name]; !exists {
			n.directories[name] = string(value)
		}
	}
}

// matchGroup returns the named group of the first of path_patterns that captures it in path.
func (n *jobNamer) matchGroup(group, path string) string {
	for _, pattern := range n.patterns {
		if i := pattern.SubexpIndex(group); i >= 0 {
			if match := pattern.FindStringSubmatch(path); match != nil && match[i] != "" {
				return strings.ToValidUTF8(match[i], "\uFFFD")
			}
		}
	}
	return ""
}

func (n *jobNamer) runDirectory(root string, components []string) string {
	return filepath.Join(n.rootDirectories[root], joinPath(components))
}

// observe records a discovered file. All files of a batch are observed before any is resolved.
func (n *jobNamer) observe(root string, loc *location) {
	directory := n.runDirectory(root, loc.run)
	if len(n.hasOwnOutput)+len(n.firstSubRuns) >= maxStreams {
		clear(n.hasOwnOutput)
		clear(n.firstSubRuns)
	}
	switch first := n.firstSubRuns[directory]; {
	case loc.subRun == nil:
		n.hasOwnOutput[directory] = true
	case first == "":
		n.firstSubRuns[directory] = loc.subRunKey
	case first != loc.subRunKey:
		n.firstSubRuns[directory] = noSubRun
	}
}

// resolveRun returns the components below root of the directory whose job loc belongs to. A
// sub-run is part of the holding directory's job if it was the only one when it was discovered.
func (n *jobNamer) resolveRun(root string, loc *location) []string {
	if loc.subRun == nil {
		return loc.run
	}
	directory := n.runDirectory(root, loc.run)
	primary, isDecided := n.primarySubRuns[directory]
	if !isDecided && len(n.primarySubRuns) < maxStreams {
		primary = loc.subRunKey
		if n.firstSubRuns[directory] == noSubRun || loc.hasFreeSubRunName() && !n.hasOwnOutput[directory] {
			primary = noSubRun
		}
		n.primarySubRuns[directory] = primary
		n.persist(subRunKeyPrefix+directory, []byte(primary))
	}
	if primary == loc.subRunKey {
		return loc.run
	}
	return loc.subRun
}

// pruneSubRuns deletes the loaded primary sub-runs of the directories in which none has been observed.
func (n *jobNamer) pruneSubRuns() {
	for directory := range n.primarySubRuns {
		if n.firstSubRuns[directory] == "" {
			delete(n.primarySubRuns, directory)
			n.persist(subRunKeyPrefix+directory, nil)
		}
	}
}

// assignName returns the name of the job whose directory has the given components below root.
func (n *jobNamer) assignName(root string, components []string) string {
	all := slices.Concat(splitPath(n.rootDirectories[root]), components)
	directory := joinPath(all)
	for length := max(1, len(components)); length <= len(all); length++ {
		name := strings.ToValidUTF8(strings.Join(all[len(all)-length:], "/"), "\uFFFD")
		owner, isAssigned := n.directories[name]
		if !isAssigned && n.directories != nil && len(n.directories) < maxStreams {
			n.directories[name] = directory
			n.persist(nameKeyPrefix+name, []byte(directory))
		}
		if !isAssigned || owner == directory {
			return name
		}
	}
	return strings.ToValidUTF8(directory, "\uFFFD")
}

// assignAllocationName returns the name of an allocation in the directory run, for when it is a job of its own.
func (n *jobNamer) assignAllocationName(root string, run []string, allocation allocationName) string {
	if len(run) > 0 && run[len(run)-1] == allocation.jobName {
		return n.assignName(root, run)
	}
	return n.assignName(root, append(slices.Clip(run), allocation.jobName))
}
