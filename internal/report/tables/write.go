// Package tables writes rootcause's results under the names, columns and units of
// msprof-analyze's cluster analysis.
package tables

import (
	"bufio"
	"errors"
	"fmt"
	"hash/fnv"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"golang.org/x/sync/errgroup"

	"monitord/internal/profile"
	"monitord/internal/rootcause"
)

// Directory is the name of the directory that Write replaces.
const Directory = "cluster_analysis_output"

// Write replaces dir/Directory atomically. Several jobs get a subdirectory each. The
// problems list the tables that were omitted for lack of data, and how to record that data.
func Write(dir string, results []*rootcause.Result) (problems []profile.InputError, err error) {
	if err := os.MkdirAll(dir, 0o750); err != nil {
		return nil, err
	}
	scratch, err := os.MkdirTemp(dir, "."+Directory+"-")
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(scratch)) }()
	staged, final := filepath.Join(scratch, "new"), filepath.Join(dir, Directory)
	if err := os.Mkdir(staged, 0o750); err != nil {
		return nil, err
	}
	if len(results) == 0 {
		problems = append(problems, profile.InputError{Path: final, Message: "no tables: they need profiler output, and the input has none"})
	}
	for _, result := range results {
		sub := ""
		if len(results) > 1 {
			sub = makeDirectoryName(result.Job)
		}
		notes, err := writeJob(filepath.Join(staged, sub), result)
		if err != nil {
			return nil, fmt.Errorf("write the tables of job %q: %w", result.Job, err)
		}
		for _, note := range notes {
			problems = append(problems, profile.InputError{Path: filepath.Join(final, sub), Message: note})
		}
	}
	return problems, replaceDirectory(staged, final, filepath.Join(scratch, "old"))
}

// replaceDirectory moves staged to final, atomically if the file system supports it.
func replaceDirectory(staged, final, backup string) error {
	if exchange(staged, final) {
		return nil
	}
	if err := os.Rename(final, backup); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	err := os.Rename(staged, final)
	if err != nil {
		_ = os.Rename(backup, final) // there may have been none
	}
	return err
}

var unsafeInName = regexp.MustCompile(`^[.-]|[^\pL\pN._-]`)

// makeDirectoryName is a job's name if that is a plain file name. Otherwise a hash
// distinguishes it from other names that are sanitized to the same text.
func makeDirectoryName(job string) string {
	const longest = 100
	clean := unsafeInName.ReplaceAllString(job, "_")
	if clean == job && job != "" && len(job) <= longest {
		return job
	}
	hash := fnv.New32a()
	_, _ = hash.Write([]byte(job))
	return fmt.Sprintf("%s-%08x", strings.ToValidUTF8(clean[:min(len(clean), longest)], ""), hash.Sum32())
}

// The hints for a table whose input is missing.
const (
	missingCollectivesHint = "the input has no collectives; profile the devices of a job with several ranks (msMonitor: add the kind Communication)"
	missingKernelsHint     = "the input has no kernels; profile with the device activity on (msMonitor: add the kind Kernel)"
	missingRankHint        = "the rank of --rank-id has no collectives in the input, or is not in --rank-list; choose another"
	missingMatrixHint      = "the input has no link matrix; use the Ascend profiler with profiler_level=Level1"
)

func writeJob(dir string, result *rootcause.Result) (notes []string, err error) {
	if err := os.MkdirAll(dir, 0o750); err != nil {
		return nil, err
	}
	var reasons []string
	dropped := map[string][]string{}
	drop := func(name, reason string) {
		if dropped[reason] == nil {
			reasons = append(reasons, reason)
		}
		dropped[reason] = append(dropped[reason], name)
	}
	var group errgroup.Group
	for _, f := range jsonFiles(result) {
		if f.write == nil {
			drop(f.name, f.missingInputHint)
			continue
		}
		group.Go(func() error { return writeFile(filepath.Join(dir, f.name), f.write) })
	}
	var stored []table
	for _, t := range buildTables(result) {
		if len(t.rows) == 0 {
			drop(t.title(), t.missingInputHint)
			continue
		}
		if t.name != "" {
			stored = append(stored, t)
		}
		group.Go(func() error { return writeFile(filepath.Join(dir, t.file), t.writeCSV) })
	}
	group.Go(func() error { return writeDatabase(filepath.Join(dir, "cluster_analysis.db"), stored) })
	notes = append(notes, result.Notes...)
	for _, reason := range reasons {
		notes = append(notes, strings.Join(dropped[reason], ", ")+" not written: "+reason)
	}
	return notes, group.Wait()
}

// writeFile relies on bufio.Writer keeping the first error until Flush.
func writeFile(path string, write func(*bufio.Writer)) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o640)
	if err != nil {
		return err
	}
	out := bufio.NewWriterSize(file, 256<<10)
	write(out)
	return errors.Join(out.Flush(), file.Close())
}
