package ingest

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/watch"
)

const missingRootMessage = "no such directory; waiting for it to appear"

func newUnreadableProblem(path string, err error) profile.InputError {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		path = pathErr.Path
	}
	message := "cannot be read: " + watch.UnwrapPathError(err).Error()
	if errors.Is(err, fs.ErrPermission) {
		message += "; run monitord as the owner, or in the owner's group"
	}
	return profile.InputError{Path: path, Message: message}
}

func newLimitProblem(path string) profile.InputError {
	return profile.InputError{Path: path, Message: fmt.Sprintf(
		"more than %d jobs or %d tailed streams at once; this and further files are skipped: name fewer directories, or exclude some",
		maxJobs, maxStreams)}
}

// newExclusionMessage returns the message that puts source in an excluded state because of problem.
func newExclusionMessage(source model.Source, state model.StreamState, problem profile.InputError) model.Message {
	return model.Message{Source: source, State: state, StateCause: problem.Message, Problems: []profile.InputError{problem}}
}

// pathErrors holds the current problems of a Live, by path.
type pathErrors struct {
	roots []string
	// directories holds the errors that the watcher reports, and files those of reads, by unit.
	directories, files, volumes map[string]profile.InputError
}

func newPathErrors(roots []string) pathErrors {
	return pathErrors{roots, map[string]profile.InputError{}, map[string]profile.InputError{}, map[string]profile.InputError{}}
}

// apply records the errors and warnings of update, and returns those that are new.
func (p *pathErrors) apply(update *watch.Update) (problems []profile.InputError) {
	for _, pathErr := range update.Errors {
		if pathErr.Err == nil {
			delete(p.directories, pathErr.Path)
			continue
		}
		problem := newUnreadableProblem(pathErr.Path, pathErr.Err)
		if errors.Is(pathErr.Err, fs.ErrNotExist) && slices.Contains(p.roots, pathErr.Path) {
			problem.Message = missingRootMessage
		}
		if problem != p.directories[pathErr.Path] {
			p.directories[pathErr.Path], problems = problem, append(problems, problem)
		}
	}
	for _, warning := range update.VolumeWarnings {
		delete(p.volumes, warning.Path)
		if warning.Err != nil {
			problem := profile.InputError{Path: warning.Path, Message: warning.Err.Error()}
			p.volumes[warning.Path], problems = problem, append(problems, problem)
		}
	}
	return problems
}

// setFileError records the result of a read of unit.
func (p *pathErrors) setFileError(unit string, err error) {
	if err == nil {
		delete(p.files, unit)
	} else {
		p.files[unit] = newUnreadableProblem(unit, err)
	}
}

// findDirectoryError returns the problem of the innermost unreadable directory that holds path.
func (p *pathErrors) findDirectoryError(path string) (problem profile.InputError, found bool) {
	for child := ""; len(p.directories) > 0 && path != child; child, path = path, filepath.Dir(path) {
		if problem, found := p.directories[path]; found {
			return problem, true
		}
	}
	return profile.InputError{}, false
}

// hasUnreadableRoot reports whether a root exists but cannot be read.
func (p *pathErrors) hasUnreadableRoot() bool {
	return slices.ContainsFunc(p.roots, func(root string) bool {
		problem, found := p.directories[root]
		return found && problem.Message != missingRootMessage
	})
}

// hasUnavailableMount reports whether a root is missing or unreadable, or a directory does not respond.
func (p *pathErrors) hasUnavailableMount() bool {
	for path, problem := range p.directories {
		if slices.Contains(p.roots, path) || problem == newUnreadableProblem(path, watch.ErrUnresponsive) {
			return true
		}
	}
	return false
}

func sortProblems(sets ...map[string]profile.InputError) (problems []profile.InputError) {
	for _, set := range sets {
		problems = slices.AppendSeq(problems, maps.Values(set))
	}
	slices.SortFunc(problems, func(a, b profile.InputError) int { return strings.Compare(a.Path, b.Path) })
	return problems
}
