package ascend

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"monitord/internal/profile"
)

// gcRange names the range of a garbage collection.
const gcRange = "gc"

// decoder reads one unit.
type decoder struct {
	ctx    context.Context
	open   profile.Opener
	out    *profile.Stream
	detail *Detail
	layout layout
	budget budget

	// added counts records by kind. A source is read only for the kinds that no preferred source has provided.
	added [profile.Clock + 1]int
	// steps holds the steps that were added: several tables list them.
	steps map[int64]bool
	// variants maps each kernel variant to the Seq of its records.
	variants map[profile.KernelVariant]int64
	// commGroups and groupNames hold the groups of the Comm records.
	commGroups idMap[bool]
	groupNames []string
	// deviceSpan is the interval from the first device record to the last.
	deviceSpan [2]int64
	invalid    int
	// abortErr is the first error that aborts this attempt to decode the unit.
	abortErr error
	// corruptionErr is the first error that invalidates the records added so far.
	corruptionErr error
	// permissionErr is the first failure to open a file, which may be transient.
	permissionErr error
}

func newDecoder(ctx context.Context, open profile.Opener, out *profile.Stream) *decoder {
	detail := &Detail{GroupNames: map[string]string{}}
	out.Detail = detail
	return &decoder{
		ctx: ctx, open: open, out: out, detail: detail, steps: map[int64]bool{}, variants: map[profile.KernelVariant]int64{},
		budget: budget{names: &out.Names, limit: maxRetainedBytes},
	}
}

// latestTime, in the year 2116, keeps sums of times from overflowing.
const latestTime = 1 << 62

func (d *decoder) add(r *profile.Record) {
	if r.Start <= 0 || r.End < r.Start || r.End > latestTime {
		d.invalid++
		return
	}
	if r.Kind == profile.Step {
		if d.steps[r.Seq] || r.Seq < 0 {
			return
		}
		d.steps[r.Seq] = true
	}
	if r.Kind.OnDevice() {
		d.deviceSpan = [2]int64{min(cmp.Or(d.deviceSpan[0], r.Start), r.Start), max(d.deviceSpan[1], r.End)}
	}
	if r.Kind == profile.Comm && !d.commGroups.get(int64(r.Group)) {
		d.commGroups.set(int64(r.Group), true)
		d.groupNames = append(d.groupNames, d.out.Names.Text(r.Group))
	}
	d.added[r.Kind]++
	d.out.Add(r)
}

func (d *decoder) has(kind profile.Kind) bool { return d.added[kind] > 0 }

// reportInvalidRecords names the records that add has rejected since the last call.
func (d *decoder) reportInvalidRecords(path string) {
	if d.invalid > 0 {
		d.out.Problemf(path, "%d records have no start, or end before it; skipped", d.invalid)
		d.invalid = 0
	}
}

// handleFileError reports one file's read error as a stream problem, unless it
// concerns the whole unit.
func (d *decoder) handleFileError(path string, err error) {
	d.reportInvalidRecords(path)
	switch {
	case d.abortErr != nil:
	case d.ctx.Err() != nil:
		d.abortErr = d.ctx.Err()
	case errors.Is(err, profile.ErrIncomplete):
		d.abortErr = fmt.Errorf("%s: %w", filepath.Base(path), err)
	case errors.Is(err, fs.ErrPermission):
		d.permissionErr = cmp.Or(d.permissionErr, err)
		d.out.Problemf(path, "%v; skipped", fs.ErrPermission)
	case err != nil:
		d.out.Problemf(path, "%v; skipped", err)
	}
}

// readTables runs read on a database, if the directory has it.
func (d *decoder) readTables(path string, read func(*tables) error) {
	if path != "" && d.abortErr == nil {
		d.handleFileError(path, d.withTables(path, read))
	}
}

// readText runs read on a file as UTF-8, if the directory has it.
func (d *decoder) readText(path string, read func(io.Reader) error) {
	if path == "" || d.abortErr != nil {
		return
	}
	file, err := d.open(path)
	if err == nil {
		held := d.budget.usedBytes
		if err = read(transform.NewReader(&meteredReader{decoder: d, in: file}, unicode.BOMOverride(transform.Nop))); err != nil {
			err = cmp.Or(d.budget.check(), err) // Parsers do not wrap the reader's error.
			d.budget.release(held)
		}
		_ = file.Close()
	}
	d.handleFileError(path, err)
}

func decodeDirectory(ctx context.Context, open profile.Opener, files []string, out *profile.Stream) error {
	d := newDecoder(ctx, open, out)
	paths := map[string]string{}
	var unit string
	for _, path := range files {
		pathMatch, ok := matchDirectory(path)
		if !ok {
			continue
		}
		role, _ := classifyFileName(filepath.Base(path))
		if other := paths[role]; other != "" {
			out.Problemf(path, "the directory also holds %s; skipped", filepath.Base(other))
			continue
		}
		paths[role], unit, out.Origin.PID = path, pathMatch.Unit, pathMatch.PID
		d.setRankIfUnknown(pathMatch.Rank)
	}
	if !hasExportedData(paths) {
		if !isProfilerDirectoryName(unit) {
			return profile.ErrFormatMismatch
		}
		return fmt.Errorf("nothing in %s yet; if the job is over, export it with the profiler's analyse(): %w",
			outputDirectory, profile.ErrIncomplete)
	}

	d.readText(paths[infoFile], d.readInfo)
	d.readText(paths[metadataFile], d.readMetadata)
	d.readTables(paths[mainFile], func(t *tables) error { return readDatabase(t, false) })
	d.setRankIfUnknown(profile.RankInPath(unit))
	if d.has(profile.Comm) {
		d.declareLayout(func(name string) string { return name })
	} else {
		d.declareLayout(GroupID)
	}
	// Names interned from the database are not charged to the text export's budget.
	d.budget.usedBytes, d.budget.limit = -out.Names.Size(), maxRetainedBytes/2
	d.readText(paths[stepTimeFile], d.readStepTimes)
	d.readText(paths[operationFile], d.readOperations)
	d.readText(paths[matrixFile], d.readMatrix)
	if len(d.detail.StepTimes) == 0 || len(d.detail.Operations) == 0 || len(d.detail.Matrix) == 0 {
		d.readTables(paths[analysisFile], readAnalysis)
	}
	d.budget.limit = maxRetainedBytes
	d.readTextExport(paths)
	d.emitBreakdowns()
	d.emitLinks()
	d.declareGroupSizes()
	out.Finished = true
	if d.abortErr == nil && d.deviceSpan[1] == 0 && !d.has(profile.Operator) && len(out.Breakdowns) == 0 {
		return cmp.Or(d.permissionErr, newNoDataError(out.TakeProblems()))
	}
	return cmp.Or(d.abortErr, d.corruptionErr)
}

// newNoDataError returns the error for a directory without usable records. It lists the invalid files.
func newNoDataError(problems []profile.InputError) error {
	message := "no kernels, collectives or step times could be read"
	for _, p := range problems {
		message += "; " + filepath.Base(p.Path) + ": " + strings.TrimSuffix(p.Message, "; skipped")
	}
	return errors.New(message)
}

// hasExportedData reports whether the directory holds more than the profiler's metadata files.
func hasExportedData(paths map[string]string) bool {
	for role := range paths {
		if role != infoFile && role != metadataFile {
			return true
		}
	}
	return false
}
