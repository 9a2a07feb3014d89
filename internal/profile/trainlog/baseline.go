package trainlog

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"monitord/internal/archive"
	"monitord/internal/profile"
)

// ErrNoLosses means that a baseline holds neither step lines with a loss nor numbers.
var ErrNoLosses = errors.New("no losses found: give a training log, a directory that holds one, or a list of numbers")

// maxListBytes is the largest file that is read as a list of numbers.
const maxListBytes = 64 << 20

// Baseline holds the losses of an earlier run.
type Baseline struct {
	// Losses is keyed by step or, when InOrder is set, by position from 1.
	Losses map[int64]float64
	// InOrder is set for a list that names no steps.
	InOrder bool
}

// ReadBaseline reads a text log, an event file, a directory with such files at any depth,
// or a list or table of numbers. Where files repeat a step, the first by name counts.
func ReadBaseline(path string, s Settings) (Baseline, error) {
	formats, err := NewFormats(s)
	if err != nil {
		return Baseline{}, err
	}
	info, err := os.Stat(path)
	if err != nil {
		return Baseline{}, fmt.Errorf("baseline: %w", err)
	}
	read := readBaselineFile
	if info.IsDir() {
		read = readBaselineDirectory
	}
	baseline, err := read(path, formats)
	if err == nil && len(baseline.Losses) == 0 {
		err = ErrNoLosses
	}
	if err != nil {
		return Baseline{}, fmt.Errorf("baseline %s: %w", path, err)
	}
	return baseline, nil
}

func readBaselineDirectory(dir string, formats Formats) (Baseline, error) {
	all := make(map[int64]float64)
	err := fs.WalkDir(os.DirFS(dir), ".", func(name string, file fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		path := filepath.Join(dir, name)
		format, found := findFormat(path, formats.EventFile, formats.MetricsTable, formats.Text)
		if !found || !file.Type().IsRegular() {
			return nil
		}
		losses, _, err := readLosses(path, format)
		if errors.Is(err, profile.ErrFormatMismatch) {
			return nil
		}
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		for step, value := range losses {
			if _, seen := all[step]; !seen {
				all[step] = value
			}
		}
		return nil
	})
	return Baseline{Losses: all}, err
}

func findFormat(path string, candidates ...profile.Format) (profile.Format, bool) {
	for _, format := range candidates {
		if _, matches := format.MatchPath(archive.Parse(path).Original); matches {
			return format, true
		}
	}
	return profile.Format{}, false
}

func readBaselineFile(path string, formats Formats) (Baseline, error) {
	format, found := findFormat(path, formats.EventFile)
	if !found {
		format = formats.Text
	}
	losses, text, err := readLosses(path, format)
	switch {
	case err != nil || len(losses) > 0:
		return Baseline{Losses: losses}, err
	case len(text) > maxListBytes:
		return Baseline{}, fmt.Errorf("it has no step lines, and a list may have %d MiB at most", maxListBytes>>20)
	}
	return parseList(string(text))
}

// readLosses returns the losses of a log, in which a repeated step replaces the
// earlier value. It also returns the text if there are none, so that a pipe is read only once.
func readLosses(path string, format profile.Format) (losses map[int64]float64, text []byte, err error) {
	losses = make(map[int64]float64)
	file, err := os.Open(path)
	if err != nil {
		return losses, nil, err
	}
	defer file.Close()
	decompressed, err := archive.Decompress(file)
	if err != nil {
		return losses, nil, err
	}
	source := decompressed
	frame := format.Frame
	if frame == nil {
		source, frame = transform.NewReader(source, unicode.BOMOverride(transform.Nop)), frameLines
	}
	reader := bufio.NewReaderSize(source, profile.MaxLine+1)
	stream := profile.NewStream()
	decoder := format.NewLineDecoder(stream)
	for lineNumber := int64(1); ; {
		data, err := reader.Peek(reader.Size())
		if err != nil && !errors.Is(err, io.EOF) {
			return losses, nil, err
		}
		length := frame(data, err != nil)
		if length == 0 {
			return losses, text, nil
		}
		if length <= len(data) {
			data = data[:length]
			if err := decoder.Decode(path, lineNumber, data); err != nil {
				return losses, nil, err
			}
			lineNumber += int64(bytes.Count(data, []byte("\n")))
		}
		for _, step := range stream.Logged {
			if step.Loss != nil {
				losses[step.Step] = *step.Loss
			}
		}
		stream.Logged, stream.LogEvents = stream.Logged[:0], nil
		if len(losses) == 0 && len(text) <= maxListBytes && format.Frame == nil {
			text = append(text, data...)
		}
		if _, err := reader.Discard(length); err != nil && !errors.Is(err, io.EOF) {
			return losses, nil, err
		}
	}
}

// frameLines is a profile.Format.Frame for text. It splits a line that exceeds profile.MaxLine.
func frameLines(data []byte, final bool) int {
	if end := bytes.LastIndexAny(data, "\r\n") + 1; end > 0 && !final {
		return end
	}
	return len(data)
}
