package probe

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"monitord/internal/profile/probefeed"
)

const (
	windowSteps = 3
	// tailSize is the number of bytes at the end of a file that are searched for its latest records.
	tailSize = 256 << 10
	// minLeadTime covers the age of the latest record and the probes' polling, and leadTimePerRank
	// the longer polling interval of a large job.
	minLeadTime     = 2500 * time.Millisecond
	leadTimePerRank = time.Second / 400
	pollInterval    = 200 * time.Millisecond
)

// ErrNoJob means that no process is writing probe records in the directory.
var ErrNoJob = errors.New("no job that was started with monitord exec is training there")

// Request asks the probes of a job for one profiler window. It is the content of the file control/request.
type Request struct {
	ID        string `json:"id"`
	FirstStep int64  `json:"first_step"`
	StepCount int    `json:"step_count"`
	// Ranks lists the ranks to profile, or is empty for all.
	Ranks  []int `json:"ranks,omitempty"`
	Manual bool  `json:"manual"`

	directory string
	// pending holds the units of the requested processes that have not responded, by rank.
	pending map[int]string
}

// WindowResult is one rank's answer: the trace's path, or the reason why there is none.
type WindowResult struct {
	Rank          int
	Path, Refusal string
}

var refusalTexts = map[string]string{
	"interrupted":        "a checkpoint, an evaluation or a very long step interrupted the window",
	"disabled":           "windows are switched off for this job",
	"other_profiler":     "the job uses a profiler of its own",
	"unsupported_device": "windows are not supported on its type of device",
	"budget":             "windows have used their budget of 0.5% of the last hour",
	"export_failed":      "the trace could not be written",
}

// RequestWindow asks the given ranks of the job in jobDirectory, or all, to profile the same few steps.
func RequestWindow(jobDirectory string, ranks []int) (*Request, error) {
	directory := filepath.Join(jobDirectory, Subdirectory)
	files, err := listLatestFiles(directory)
	if err != nil {
		return nil, err
	}
	request := &Request{ID: rand.Text(), StepCount: windowSteps, Ranks: ranks, Manual: true, directory: directory, pending: map[int]string{}}
	leadTime := minLeadTime + time.Duration(len(files))*leadTimePerRank
	for rank, file := range files {
		if len(ranks) > 0 && !slices.Contains(ranks, rank) {
			continue
		}
		records, err := readTail(file.path)
		if err != nil {
			return nil, err
		}
		if firstStep, ok := predictStep(records, leadTime); ok {
			request.FirstStep, request.pending[rank] = max(request.FirstStep, firstStep), file.unit
		}
	}
	for _, rank := range ranks {
		if request.pending[rank] == "" {
			return nil, fmt.Errorf("rank %d is not training in %s", rank, jobDirectory)
		}
	}
	if len(request.pending) == 0 {
		return nil, fmt.Errorf("%s: %w", jobDirectory, ErrNoJob)
	}
	return request, request.write()
}

// predictStep returns a step that will not have begun after leadTime, or false if the process has exited.
func predictStep(records []*probefeed.Record, leadTime time.Duration) (int64, bool) {
	var last, shortest int64
	for _, record := range records {
		switch record.Kind {
		case "exit":
			return 0, false
		case "step":
			last = record.Step
			if !record.Partial && (shortest == 0 || record.Duration < shortest) {
				shortest = record.Duration
			}
		}
	}
	if shortest <= 0 {
		return last + windowSteps, true
	}
	return last + 3 + int64(leadTime)/shortest, true
}

func (r *Request) write() error {
	content, err := json.Marshal(r)
	if err != nil {
		return err
	}
	path := filepath.Join(r.directory, "control", "request")
	temporaryPath := path + "." + r.ID + ".tmp"
	defer func() { _ = os.Remove(temporaryPath) }()
	if err := os.WriteFile(temporaryPath, content, 0o644); err != nil { //nolint:gosec // the job may be another user's
		return err
	}
	return os.Rename(temporaryPath, path)
}

// Wait polls until every requested rank has answered or exited, and returns the answers by ascending
// rank. If ctx ends first, it returns those so far with ctx's error.
func (r *Request) Wait(ctx context.Context) ([]WindowResult, error) {
	var results []WindowResult
	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	for {
		files, err := listLatestFiles(r.directory)
		if err != nil {
			return results, err
		}
		for _, rank := range slices.Sorted(maps.Keys(r.pending)) {
			if result, ok := r.findResult(rank, files[rank]); ok {
				results = append(results, result)
				delete(r.pending, rank)
			}
		}
		slices.SortFunc(results, func(a, b WindowResult) int { return a.Rank - b.Rank })
		if len(r.pending) == 0 {
			return results, nil
		}
		select {
		case <-ctx.Done():
			return results, ctx.Err()
		case <-ticker.C:
		}
	}
}

func (r *Request) findResult(rank int, file recordFile) (WindowResult, bool) {
	exited := WindowResult{Rank: rank, Refusal: "the process exited first"}
	if file.unit != r.pending[rank] {
		return exited, true
	}
	records, _ := readTail(file.path) // the next poll tries again
	for _, record := range records {
		switch {
		case record.Kind == "exit":
			return exited, true
		case record.Kind != "window" || record.ID != r.ID:
		case record.File != "":
			return WindowResult{Rank: rank, Path: filepath.Join(r.directory, filepath.Base(record.File))}, true
		default:
			return WindowResult{Rank: rank, Refusal: refusalTexts[record.Refusal]}, true
		}
	}
	return WindowResult{}, false
}

type recordFile struct {
	path, unit string
	modified   time.Time
}

// listLatestFiles returns each rank's most recently written record file.
func listLatestFiles(directory string) (map[int]recordFile, error) {
	entries, err := os.ReadDir(directory)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	files := make(map[int]recordFile)
	for _, entry := range entries {
		path := filepath.Join(directory, entry.Name())
		match, ok := probefeed.Format.MatchPath(path)
		if !ok || !entry.Type().IsRegular() {
			continue
		}
		// An error means that rotation has just deleted the file.
		if info, err := entry.Info(); err == nil && !info.ModTime().Before(files[match.Rank].modified) {
			files[match.Rank] = recordFile{path, match.Unit, info.ModTime()}
		}
	}
	return files, nil
}

// readTail returns the complete records in the last tailSize bytes of a file.
func readTail(path string) ([]*probefeed.Record, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	tail, err := io.ReadAll(io.NewSectionReader(file, max(info.Size()-tailSize, 0), tailSize))
	var records []*probefeed.Record
	for line := range bytes.Lines(tail) {
		if record, err := probefeed.ParseRecord(line); err == nil {
			records = append(records, record)
		}
	}
	return records, err
}
