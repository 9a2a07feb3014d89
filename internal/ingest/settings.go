// Package ingest passes the files that package watch finds to their formats' decoders, aggregates the records
// into step summaries, and assigns those to a job and a rank.
package ingest

import (
	"errors"
	"regexp"
	"time"

	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/setting"
	"monitord/watch"
)

// The limits on concurrent input. Input beyond them is skipped and reported.
const (
	maxJobs    = 10_000
	maxStreams = 100_000
)

// Settings select the input, and how its jobs are named.
type Settings struct {
	watch.Settings
	// PathPatterns are regular expressions on a file's absolute path. The first whose group named job matches
	// gives the job, and likewise for host and scheduler_id.
	PathPatterns []string `toml:"path_patterns"`
	// HistoricAfter is the age above which output is historic, without other evidence that its job runs.
	HistoricAfter setting.Duration `toml:"historic_after"`
	// ShedAfter is how long a job's backlog may grow before it is skipped. Zero means never.
	ShedAfter setting.Duration `toml:"shed_after"`
}

// DefaultSettings returns the default settings.
func DefaultSettings() Settings {
	return Settings{Settings: watch.DefaultSettings(), HistoricAfter: setting.For(15 * time.Minute), ShedAfter: setting.For(2 * time.Minute)}
}

// Validate returns an error for each invalid key.
func (s Settings) Validate() error {
	if s.HistoricAfter.Duration < time.Minute {
		return setting.Errorf("historic_after", "must be at least 1m, since writers flush as seldom as every 30s")
	}
	_, err := s.compilePatterns()
	return errors.Join(err, s.Settings.Validate())
}

func (s Settings) compilePatterns() ([]*regexp.Regexp, error) {
	var compiled []*regexp.Regexp
	for _, text := range s.PathPatterns {
		re, err := regexp.Compile(text)
		if err != nil {
			return nil, setting.Errorf("path_patterns", "is invalid: %w", err)
		}
		if re.SubexpIndex("job") < 0 && re.SubexpIndex("host") < 0 && re.SubexpIndex("scheduler_id") < 0 {
			return nil, setting.Errorf("path_patterns", "is invalid: %q has no group (?P<job>...), (?P<host>...) or (?P<scheduler_id>...)", text)
		}
		compiled = append(compiled, re)
	}
	return compiled, nil
}

// Tap receives the records behind the step summaries. Its functions, either of which may be nil, are called
// concurrently for different streams. Step must not modify the summary or retain the records.
type Tap struct {
	Step func(model.Source, *profile.Stream, *model.StepSummary, []profile.Record)
	End  func(model.Source, *profile.Stream)
}

// Options configure Analyze, Reread, Preview and Live.
type Options struct {
	// Roots are directories or files.
	Roots []string
	// Formats are matched against a path in order.
	Formats  []profile.Format
	Settings Settings
	// Host is the host of a stream whose data and path name none. It may be empty.
	Host string
	// SpillDir holds the records of very large files. If it is empty, the system's temporary directory does.
	SpillDir string
	// Skip lists the daemon's own directories, which are never read.
	Skip []string

	// Since makes Reread skip the tailed files that were last modified before it.
	Since time.Time
	// Tap is used by Analyze and Reread.
	Tap Tap
	// Progress, when set, receives the number of bytes that Analyze has read.
	Progress func(done, total int64)
}
