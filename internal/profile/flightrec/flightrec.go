// Package flightrec decodes the dumps of PyTorch's Flight Recorder, in pickle or JSON encoding, into a
// profile.Dump each.
package flightrec

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"monitord/internal/profile"
)

// maxDumpSize is the largest dump, in bytes. The default ring of 2,000 entries
// takes a few MB with its stacks.
const maxDumpSize = 128 << 20

// Format is the format of Flight Recorder dumps.
var Format = profile.Format{
	Name:        "Flight Recorder dumps (*trace_rank_N, *dump_N, *rank_N)",
	MatchPath:   matchPath,
	DecodeFiles: decodeFiles,
}

// A dump's file name is a user-defined prefix followed by the rank. The prefix or the directory name must
// identify it as a dump; otherwise every numbered file would be opened.
var (
	dumpName      = regexp.MustCompile(`^(.*?)(\d{1,7})(\.json|\.pkl|\.pickle)?$`)
	dumpWords     = regexp.MustCompile(`dump|nccl|hccl|comm_?(lib_)?trace|flight|recorder|(^|[^a-z])fr([^a-z]|$)`)
	genericPrefix = regexp.MustCompile(`(trace|rank)[_.-]?$`)
	// In JSON, "trace_rank_3" and "dump_3" are as likely to be profiler traces.
	recorderWords = regexp.MustCompile(`nccl_trace|comm_?(lib_)?trace|flight|recorder|(^|[^a-z])fr([^a-z]|$)|^_?dump_$`)
	// defaultDumpName matches the names that PyTorch and the trainers give by default.
	defaultDumpName = regexp.MustCompile(`^((nccl|comm_lib)_trace_rank|_dump)_\d+$`)
)

var errEncoding = fmt.Errorf("neither pickle nor JSON: %w", profile.ErrFormatMismatch)

func matchPath(path string) (profile.PathMatch, bool) {
	name := strings.ToLower(filepath.Base(path))
	stem := strings.TrimSuffix(strings.TrimSuffix(strings.TrimSuffix(name, ".json"), ".pkl"), ".pickle")
	if stem == "" || stem[len(stem)-1] < '0' || stem[len(stem)-1] > '9' {
		return profile.PathMatch{}, false
	}
	match := dumpName.FindStringSubmatch(name)
	if match == nil {
		return profile.PathMatch{}, false
	}
	prefix, directory := match[1], strings.ToLower(filepath.Base(filepath.Dir(path)))
	var named bool
	switch match[3] {
	case "":
		// A dot before the number marks a rotated or partial file, such as nccl.log.1.
		named = (dumpWords.MatchString(prefix) || genericPrefix.MatchString(prefix) || dumpWords.MatchString(directory)) &&
			(!strings.HasSuffix(prefix, ".") || strings.Count(prefix, ".") == 1)
	case ".json":
		named = recorderWords.MatchString(prefix)
	default:
		named = dumpWords.MatchString(prefix) || recorderWords.MatchString(directory)
	}
	rank, _ := strconv.Atoi(match[2]) // at most seven digits
	if !named || rank >= profile.MaxRanks {
		return profile.PathMatch{}, false
	}
	return profile.PathMatch{Feed: profile.FlightRecorder, Unit: path, Rank: rank}, true
}

func decodeFiles(ctx context.Context, open profile.Opener, files []string, out *profile.Stream) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	file, err := open(files[0])
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	raw, err := readRecording(file)
	if errors.Is(err, errEncoding) && defaultDumpName.MatchString(filepath.Base(files[0])) {
		return errors.New("corrupt Flight Recorder dump: neither pickle nor JSON")
	}
	if err != nil {
		return err
	}
	pathMatch, _ := matchPath(files[0])
	out.Origin.Rank = pathMatch.Rank
	out.Dump, out.Origin.World = raw.summarize(pathMatch.Rank, info.ModTime())
	return nil
}

// readRecording decodes either encoding incrementally. A decoding error in a file that has no signature key is
// reported as profile.ErrFormatMismatch.
func readRecording(r io.Reader) (*recording, error) {
	limited := &io.LimitedReader{R: r, N: maxDumpSize}
	in := bufio.NewReaderSize(limited, 64<<10)
	head, err := in.Peek(headLength)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	var parse func(*bufio.Reader, *recording) error
	switch text := strings.TrimLeft(string(head), "\uFEFF \t\r\n"); {
	case text == "":
		return nil, profile.ErrIncomplete
	case head[0] == opProto:
		parse = unpickle
	case text[0] == '{':
		parse = parseJSON
		_, _ = in.Discard(len(head) - len(text)) // peeked already
	default:
		return nil, errEncoding
	}
	raw := newRecording()
	switch err := parse(in, raw); {
	case err == nil && raw.recognised:
		return raw, nil
	case limited.N == 0 && raw.recognised:
		return nil, fmt.Errorf("a Flight Recorder dump may have %d MiB at most", maxDumpSize>>20)
	case limited.N > 0 && (errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)):
		return nil, profile.ErrIncomplete
	case !raw.recognised:
		return nil, profile.ErrFormatMismatch
	default:
		return nil, fmt.Errorf("corrupt Flight Recorder dump: %w", err)
	}
}

// headLength is the number of leading bytes that determine the encoding.
const headLength = 64
