package ingest

import (
	"fmt"
	"os"
	"path/filepath"
	"time"

	"monitord/internal/archive"
	"monitord/internal/profile"
	"monitord/watch"
)

// reader holds what all streams and units share.
type reader struct {
	Options
	tree *watch.Tree
	// onlyRoot is the root if there is exactly one, or else empty.
	onlyRoot string
	// referenceTime replaces the clock in Message.Age when it is not zero.
	referenceTime time.Time

	// These are used only by the goroutine that assigns files to jobs.
	namer   *jobNamer
	aliases *jobAliases
	// legacyNames holds the job names of state format 1 that are still in use.
	legacyNames map[string]bool

	// These are safe for concurrent use.
	allocations *allocationTable
	activity    *activityTable
	conflicts   conflictDetector
	openFiles   watch.OpenFileCache
}

func newReader(o Options) (*reader, error) {
	if err := o.Settings.Validate(); err != nil {
		return nil, err
	}
	patterns, err := o.Settings.compilePatterns()
	if err != nil {
		return nil, err
	}
	r := &reader{
		Options: o, aliases: newJobAliases(), legacyNames: map[string]bool{},
		allocations: newAllocationTable(), activity: newActivityTable(o.Settings.HistoricAfter.Duration),
	}
	matchesFormat := func(path string) bool {
		_, ok := r.matchFormat(path, 0)
		return ok
	}
	if r.tree, err = watch.NewTree(o.Roots, o.Settings.Settings, matchesFormat, o.Skip...); err != nil {
		return nil, err
	}
	roots, directories := r.tree.Roots(), map[string]string{}
	for _, root := range roots {
		directories[root] = root
		// Only a root that is named like a file gets a stat call: another may be an unresponsive mount.
		if matchesFormat(root) {
			if info, err := os.Stat(root); err == nil && !info.IsDir() {
				directories[root] = filepath.Dir(root)
			}
		}
	}
	r.namer = newJobNamer(patterns, directories)
	if len(roots) == 1 {
		r.onlyRoot = roots[0]
	}
	return r, nil
}

// formatMatch is a profile.PathMatch, and the index of its format in Options.Formats.
type formatMatch struct {
	profile.PathMatch
	format int
}

// matchFormat returns the first match of path among the formats from index start on.
// A tailed format also matches the rotated and compressed names of its files.
func (r *reader) matchFormat(path string, start int) (formatMatch, bool) {
	for i := start; i < len(r.Formats); i++ {
		if match, ok := r.Formats[i].MatchPath(path); ok {
			return formatMatch{match, i}, true
		}
	}
	if original := archive.Parse(path).Original; original != path {
		for i := start; i < len(r.Formats); i++ {
			if match, ok := r.Formats[i].MatchPath(original); ok && r.Formats[i].NewLineDecoder != nil {
				return formatMatch{match, i}, true
			}
		}
	}
	if path == r.onlyRoot {
		// A file that is the only root is tried as a log, whatever its name.
		match, ok := r.matchFormat(path+".log", start)
		match.Unit = path
		return match, ok
	}
	return formatMatch{}, false
}

// matchNextFormat returns the next match of path after previous that is tailed if and only if previous is.
func (r *reader) matchNextFormat(path string, previous formatMatch) (formatMatch, bool) {
	next, ok := r.matchFormat(path, previous.format+1)
	for ok && r.isTailed(next) != r.isTailed(previous) {
		next, ok = r.matchFormat(path, next.format+1)
	}
	return next, ok
}

func (r *reader) isTailed(match formatMatch) bool {
	return r.Formats[match.format].NewLineDecoder != nil
}

// isOld reports whether modTime is older than historic_after. That alone makes no output historic.
func (r *reader) isOld(modTime time.Time) bool {
	return time.Since(modTime) > r.Settings.HistoricAfter.Duration
}

// ageOf returns the Message.Age of a file with modTime.
func (r *reader) ageOf(modTime time.Time) time.Duration {
	if r.referenceTime.IsZero() {
		return time.Since(modTime)
	}
	return r.referenceTime.Sub(modTime)
}

// recoverPanic returns a decoder's panic as an error, so that one file cannot end the process.
func recoverPanic(decode func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("the decoder failed (%v), which is a bug in monitord", cause)
		}
	}()
	return decode()
}
