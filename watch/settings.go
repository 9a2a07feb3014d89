// Package watch finds the files under a set of directories, and follows them through growth and rotation.
// Polling finds every change, and inotify reduces the latency. It does not interpret or write files.
package watch

import (
	"errors"
	"path"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"monitord/internal/setting"
)

// Settings select the files to watch, and limit the rate of metadata calls.
//
// A pattern without a slash matches a name at any depth, and any other matches the path below the root. One that
// ends in a slash matches only directories.
type Settings struct {
	// Include, when not empty, limits reading to the files that match, or are in a directory that does.
	Include []string `toml:"include"`
	// Exclude lists the files and directories to skip, in addition to the default ones.
	Exclude []string `toml:"exclude"`
	// DefaultExcludes skips checkpoints, data sets, environments and similar directories.
	DefaultExcludes bool `toml:"default_excludes"`
	// MetadataBudget is the number of calls per second for cold directories.
	MetadataBudget int `toml:"metadata_budget"`
	// Notify enables inotify in addition to polling.
	Notify bool `toml:"notify"`
}

// defaultExcludes match whole names, so that a job called checkpoint-test is read.
var defaultExcludes = []string{
	".*/", "._*", "lost+found/", "__MACOSX/", "cluster_analysis_output/",
	"checkpoint/", "checkpoints/", "checkpoint-[0-9]*/", "ckpt/", "ckpts/",
	"global_step[0-9]*/", "iter_[0-9][0-9][0-9][0-9][0-9][0-9][0-9]/",
	"dataset/", "datasets/", "wandb/", "kernel_meta/",
	"venv/", "site-packages/", "dist-packages/", "conda-meta/", "node_modules/", "__pycache__/",
	"{ana,mini}conda{,3}/", "miniforge3/",
	"**/*_ascend_{pt,ms}/{PROF_*,FRAMEWORK,logs}/",
}

// DefaultSettings returns the default settings.
func DefaultSettings() Settings {
	return Settings{DefaultExcludes: true, MetadataBudget: 200, Notify: true}
}

// Validate returns an error for the first invalid key.
func (s Settings) Validate() error {
	if s.MetadataBudget < 1 {
		return setting.Errorf("metadata_budget", "must be at least 1 call a second")
	}
	return errors.Join(validatePatterns("include", s.Include), validatePatterns("exclude", s.Exclude))
}

func validatePatterns(key string, patterns []string) error {
	for _, p := range patterns {
		if p == "" || !doublestar.ValidatePattern(p) {
			return setting.Errorf(key, "has %q, which is not a pattern; write one such as \"*.bak\" or \"old/**\"", p)
		}
	}
	return nil
}

// patterns are matched against a path relative to its root.
type patterns []string

func (s Settings) excludes() patterns {
	if s.DefaultExcludes {
		return slices.Concat(s.Exclude, defaultExcludes)
	}
	return s.Exclude
}

// match also tries a pattern that starts with a slash on the absolute path.
func (ps patterns) match(abs, rel string, isDir bool) bool {
	for _, p := range ps {
		p, dirOnly := strings.CutSuffix(p, "/")
		subject := rel
		switch {
		case dirOnly && !isDir:
			continue
		case !strings.Contains(p, "/"):
			subject = path.Base(rel)
		case p[0] == '/' && doublestar.MatchUnvalidated(p, abs):
			return true
		}
		if doublestar.MatchUnvalidated(strings.TrimPrefix(strings.TrimPrefix(p, "./"), "/"), subject) {
			return true
		}
	}
	return false
}

// matchWithin reports whether a file or one of its ancestors matches.
func (ps patterns) matchWithin(abs, rel string) bool {
	for isDir := false; rel != "."; abs, rel, isDir = path.Dir(abs), path.Dir(rel), true {
		if ps.match(abs, rel, isDir) {
			return true
		}
	}
	return false
}
