package ingest

import (
	"strings"

	"monitord/internal/archive"
	"monitord/internal/profile"
)

// numberedLogResolver distinguishes the logs of ranks, x.log.0 to x.log.7, from the rotations of
// x.log. Rotations count from 1, and are beside their original, compressed, or no longer written.
type numberedLogResolver struct {
	// units maps each existing numbered log to its stream.
	units map[string]string
	// seen holds the streams whose existence the current batch of files proves.
	seen map[string]bool
	// hasStream reports whether a stream existed before the current batch.
	hasStream func(unit string) bool
}

func newNumberedLogResolver(hasStream func(unit string) bool) *numberedLogResolver {
	return &numberedLogResolver{units: map[string]string{}, seen: map[string]bool{}, hasStream: hasStream}
}

// numericSuffix returns the number that ends a log's name if that may be a rank, or else "".
func numericSuffix(path string, match formatMatch) string {
	if match.Feed.Info().Payload != profile.LogEntries || match.Rank != profile.Unknown {
		return ""
	}
	return archive.Parse(path).Number
}

// observeFile records a file. All files of a batch are observed before any is resolved.
func (r *numberedLogResolver) observeFile(path string, match formatMatch, isFinished bool) {
	switch number := numericSuffix(path, match); {
	case match.Feed.Info().Payload != profile.LogEntries:
	case number == "0":
		r.seen[match.Unit+".0"] = true
	case number == "" || number == "1" && isFinished || strings.HasSuffix(path, archive.GzipSuffix):
		r.seen[match.Unit] = true
	}
}

// resolveUnit returns the stream that path belongs to.
func (r *numberedLogResolver) resolveUnit(path string, match formatMatch) string {
	if numericSuffix(path, match) == "" {
		return match.Unit
	}
	if r.units[path] == "" {
		exists := func(unit string) bool { return r.seen[unit] || r.hasStream(unit) }
		r.units[path] = match.Unit
		if rankUnit := strings.TrimSuffix(path, archive.GzipSuffix); exists(rankUnit) || exists(match.Unit+".0") || !exists(match.Unit) {
			r.units[path] = rankUnit
		}
	}
	return r.units[path]
}
