package ingest

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"io/fs"
	"slices"
	"time"

	"monitord/internal/aggregate"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/watch"
)

// unit is a file or a profiler directory that is decoded as a whole.
type unit struct {
	sourceIdentity
	files   []watch.File
	sortKey string
}

// addFile adds or updates one of the unit's files.
func (u *unit) addFile(file watch.File, match formatMatch) {
	u.Rank, u.PID = max(u.Rank, match.Rank), max(u.PID, match.PID)
	u.MarksComplete = u.MarksComplete || match.MarksComplete
	u.NeedsQuiescence = u.NeedsQuiescence || match.NeedsQuiescence
	if i := slices.IndexFunc(u.files, func(other watch.File) bool { return other.Path == file.Path }); i >= 0 {
		u.files[i] = file
	} else {
		u.files = append(u.files, file)
	}
}

func (u *unit) size() (byteCount int64) {
	for _, file := range u.files {
		byteCount += file.Size
	}
	return byteCount
}

// newFailureMessage returns the message that excludes a unit whose read failed with err.
func (u *unit) newFailureMessage(err error) model.Message {
	problem, state := newUnreadableProblem(u.Unit, err), model.StreamIncomplete
	if _, isIOError := errors.AsType[*fs.PathError](err); isIOError {
		state = model.StreamUnreadable
	}
	problem.Message += "; skipped"
	return newExclusionMessage(u.source(u.newOutput()), state, problem)
}

func newestModTime(files []watch.File) (newest time.Time) {
	for _, file := range files {
		if file.ModTime.After(newest) {
			newest = file.ModTime
		}
	}
	return newest
}

// computeSignature returns an order-independent hash of the paths, sizes and modification times of files. It is persisted.
func computeSignature(files []watch.File) (sum uint64) {
	for _, file := range files {
		hash := fnv.New64a()
		fmt.Fprint(hash, file.Path, " ", file.Size, file.ModTime.UnixNano())
		sum += hash.Sum64()
	}
	return sum
}

// refreshUnitFiles replaces u.files by those on disk. After an error other than fs.ErrNotExist, it keeps them.
func (r *reader) refreshUnitFiles(ctx context.Context, u *unit) error {
	listing, err := r.tree.ScanUnder(ctx, u.Unit)
	if err == nil && len(listing.Files) == 0 && len(listing.Errors) > 0 {
		err = listing.Errors[0].Err
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	u.files = nil
	for _, file := range listing.Files {
		if match, _ := r.matchFormat(file.Path, 0); match.Unit == u.Unit {
			u.addFile(file, match)
		}
	}
	return err
}

// readUnit returns a unit's messages. A unit that no format accepts has none, and no error.
func (r *reader) readUnit(ctx context.Context, u *unit) ([]model.Message, error) {
	paths := make([]string, len(u.files))
	for i, file := range u.files {
		paths[i] = file.Path
	}
	slices.Sort(paths)
	for identity := u.sourceIdentity; ; {
		messages, err := r.decodeUnit(ctx, &identity, paths)
		if !errors.Is(err, profile.ErrFormatMismatch) {
			return messages, err
		}
		next, ok := r.matchNextFormat(paths[0], identity.formatMatch)
		if !ok || len(paths) > 1 {
			return nil, nil
		}
		identity.formatMatch = next
	}
}

func (r *reader) decodeUnit(ctx context.Context, identity *sourceIdentity, paths []string) (messages []model.Message, err error) {
	out := identity.newOutput()
	decode := func() error { return r.Formats[identity.format].DecodeFiles(ctx, r.tree.Open, paths, out) }
	emit := func(summary *model.StepSummary, records []profile.Record) {
		source := identity.summarySource(out)
		if r.Tap.Step != nil {
			r.Tap.Step(source, out, summary, records)
		}
		messages = append(messages, model.Message{Source: source, Summary: summary})
	}
	if err := recoverPanic(func() error { return aggregate.SummarizeFile(out, r.SpillDir, decode, emit) }); err != nil {
		return nil, err
	}
	if r.Tap.End != nil {
		r.Tap.End(identity.summarySource(out), out)
	}
	if m, hasContent := identity.takeNonRecordOutput(out); hasContent {
		messages = append(messages, m)
	}
	return messages, nil
}
