// Package kineto decodes the Chrome traces that PyTorch's profiler writes, from 2021 on.
package kineto

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/klauspost/compress/gzip"

	"monitord/internal/archive"
	"monitord/internal/profile"
	"monitord/internal/profile/internal/jsonscan"
	"monitord/internal/profile/internal/traceevent"
)

// Format reads Kineto traces, plain or gzipped. Each file is one stream.
var Format = profile.Format{
	Name:        "Kineto traces (*.json, *.json.gz)",
	MatchPath:   matchPath,
	DecodeFiles: decodeFiles,
}

var errNoActivity = errors.New("holds no events of PyTorch's profiler")

func decodeFiles(ctx context.Context, open profile.Opener, files []string, out *profile.Stream) error {
	path := files[0]
	file, err := open(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	return decode(ctx, path, file, out)
}

func decode(ctx context.Context, path string, file io.Reader, out *profile.Stream) error {
	d := decoder{out: out}
	source, err := archive.Decompress(file)
	if errors.Is(err, io.ErrUnexpectedEOF) {
		err = profile.ErrIncomplete
	}
	if err == nil {
		err = traceevent.Read(ctx, source, traceevent.Handler{
			Event: d.decodeEvent,
			Fields: map[string]func(jsonscan.Value){
				"baseTimeNanoseconds": func(v jsonscan.Value) { d.base, _ = v.Int() },
				"host_name":           func(v jsonscan.Value) { out.Origin.Host = parseHostName(v) },
				"with_stack": func(v jsonscan.Value) {
					if v.IntOr(0, 2) == 1 {
						out.Set(profile.StackRecording, "true")
					}
				},
				"distributedInfo": d.decodeDistributedInfo,
			},
			OnError: func(message string) { out.Problemf(path, "%s", message) },
		})
	}
	if err == nil && d.recordCount == 0 {
		err = errNoActivity
	}
	if err != nil {
		return classifyError(err, path, d.recordCount > 0)
	}
	d.finish()
	completeOrigin(&out.Origin, path)
	out.Flush()
	return nil
}

// classifyError distinguishes a corrupt or incomplete trace from a file in another format.
func classifyError(err error, path string, hasRecords bool) error {
	switch {
	case errors.Is(err, traceevent.ErrNoEvents), errors.Is(err, errNoActivity):
		if !hasTraceSuffix(path) {
			return profile.ErrFormatMismatch
		}
	case errors.Is(err, traceevent.ErrNotJSON), errors.Is(err, gzip.ErrHeader):
		if !hasRecords && !hasTraceKeyword(path) {
			return profile.ErrFormatMismatch
		}
	case errors.Is(err, profile.ErrIncomplete):
		// Nothing indicates a trace yet. The file is read again when it grows.
		if !hasRecords && !hasTraceKeyword(path) && !strings.HasSuffix(path, ".gz") {
			return profile.ErrFormatMismatch
		}
		return err
	}
	return fmt.Errorf("unreadable Kineto trace: %w", err)
}
