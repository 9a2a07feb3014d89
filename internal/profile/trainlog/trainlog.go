// Package trainlog reads text logs: the step lines of trainers, and the lines that
// report failures, restarts, checkpoints and the end of a job. No log text leaves this package.
package trainlog

import (
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"monitord/internal/profile"
	"monitord/internal/profile/internal/logstep"
	"monitord/internal/profile/scalars"
	"monitord/internal/profile/signature"
	"monitord/internal/setting"
)

// Settings configures how logs are read.
type Settings struct {
	// Patterns are regular expressions with named groups, for custom step lines. They
	// take precedence over the built-in formats.
	Patterns []string `toml:"patterns"`
	// Timezone is that of timestamps that state none, such as "UTC". Empty means the local zone.
	Timezone string `toml:"timezone"`
	// LossTag names the training loss in event files, metrics.csv and progress bars. Empty means that it is chosen by name.
	LossTag string `toml:"loss_tag"`
	// Signatures take precedence over signature.Builtin.
	Signatures []signature.Custom `toml:"signatures"`
}

// DefaultSettings reads the built-in formats, in local time.
func DefaultSettings() Settings { return Settings{} }

// Validate names the key of the first invalid value.
func (s Settings) Validate() error {
	_, err := NewFormats(s)
	return err
}

// parserConfig is the compiled form of Settings, which all decoders share.
type parserConfig struct {
	zone     *time.Location
	patterns []pattern
	lossTag  string
	// signatures starts with the custom ones, whose patterns are in customSignatures.
	signatures       signature.Table
	customSignatures []pattern
	markers          *markerIndex
}

var getMarkerIndex = sync.OnceValue(func() *markerIndex { return newMarkerIndex(listMarkers()) })

func compileSettings(s Settings) (*parserConfig, error) {
	config := &parserConfig{zone: time.Local, lossTag: s.LossTag, markers: getMarkerIndex()}
	if s.Timezone != "" {
		zone, err := time.LoadLocation(s.Timezone)
		if err != nil {
			return nil, setting.Errorf("timezone", "%q is unknown: give a name such as \"UTC\" or \"Asia/Shanghai\"", s.Timezone)
		}
		config.zone = zone
	}
	for _, text := range s.Patterns {
		compiled, err := compileStepPattern(text)
		if err != nil {
			return nil, setting.Errorf("patterns", "is invalid: %q: %w", text, err)
		}
		config.patterns = append(config.patterns, compiled)
	}
	for i, custom := range s.Signatures {
		compiled, err := custom.Compile()
		if err != nil {
			return nil, setting.Errorf("signatures", "is invalid: entry %d: %w", i+1, err)
		}
		config.signatures = append(config.signatures, compiled)
		config.customSignatures = append(config.customSignatures, newPattern(compiled.Pattern))
	}
	config.signatures = append(config.signatures, signature.Builtin...)
	return config, nil
}

func (c *parserConfig) newDecoder(out *profile.Stream) *decoder {
	return &decoder{parserConfig: c, out: out, pathRank: out.Origin.Rank, metrics: logstep.MetricCache{LossName: c.lossTag}}
}

// Formats holds the formats of the feed profile.TrainingLog.
type Formats struct {
	// Text matches every *.log, so it must be listed after other formats with such names.
	Text profile.Format
	// ErrorFile must be listed before the formats that match every *.json.
	ErrorFile               profile.Format
	EventFile, MetricsTable profile.Format
}

// NewFormats returns the formats that s configures.
func NewFormats(s Settings) (Formats, error) {
	config, err := compileSettings(s)
	if err != nil {
		return Formats{}, err
	}
	return Formats{
		Text: profile.Format{
			Name: "training logs (*.log, *.out, *.err, *log*.txt)", MatchPath: matchPath, SplitAtCR: true,
			NewLineDecoder: func(out *profile.Stream) profile.LineDecoder { return config.newDecoder(out) },
		},
		ErrorFile: profile.Format{
			Name: "torchrun error files (attempt_N/RANK/error.json)", MatchPath: matchErrorFilePath, Frame: frameErrorFile,
			NewLineDecoder: func(out *profile.Stream) profile.LineDecoder { return errorFileDecoder{config.newDecoder(out)} },
		},
		EventFile:    scalars.NewEventFileFormat(s.LossTag),
		MetricsTable: scalars.NewTableFormat(s.LossTag),
	}, nil
}

var (
	logExtensions = []string{".log", ".out", ".err", ".stdout", ".stderr"}
	// Data sets are named *.txt too, so such a name must also contain a word for a log.
	textLogNamePattern   = regexp.MustCompile(`(^|[^a-z])(logs?|stdout|stderr|output|console|nohup)([^a-z]|$)|train(ing)?log`)
	workerLogNamePattern = regexp.MustCompile(`^worker_(\d{1,6})\.log$`)
)

func matchPath(path string) (profile.PathMatch, bool) {
	name := strings.ToLower(filepath.Base(path))
	isLog := slices.Contains(logExtensions, filepath.Ext(name)) || name == "stdout" || name == "stderr"
	if filepath.Ext(name) == ".txt" {
		directory := filepath.Base(filepath.Dir(path))
		isLog = directory == "log" || directory == "logs" || textLogNamePattern.MatchString(name)
	}
	if !isLog {
		return profile.PathMatch{}, false
	}
	return profile.PathMatch{Feed: profile.TrainingLog, Unit: path, Rank: parseRankFromPath(path)}, true
}

func parseRankFromPath(path string) int {
	if match := workerLogNamePattern.FindStringSubmatch(filepath.Base(path)); match != nil {
		rank, _ := strconv.Atoi(match[1]) // at most six digits
		return rank
	}
	return profile.Unknown
}
