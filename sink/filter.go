// Package sink decides which receivers are notified of which alerts: routing,
// silences and deduplication. Its subpackages implement the destinations, each
// of which consumes a queue of the durable outbox.
package sink

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"monitord/internal/alert"
)

// Filter selects the alerts that a receiver gets. An empty list matches everything.
type Filter struct {
	// MinSeverity is critical (the default) or warning.
	MinSeverity alert.Severity `toml:"min_severity"`
	Kinds       []alert.Kind   `toml:"kinds"`
	// Jobs and Causes are patterns in which * matches any text.
	Jobs   []string `toml:"jobs"`
	Causes []string `toml:"causes"`
	// HardwareErrorsOnly requires a new fatal error from the exporter or the kernel
	// log. Unlike a cause, that cannot come from a file that a user writes.
	HardwareErrorsOnly bool `toml:"hardware_errors_only"`
}

// Validate reports the first invalid key.
func (f Filter) Validate() error {
	if !slices.Contains([]alert.Severity{"", alert.Critical, alert.Warning}, f.MinSeverity) {
		return fmt.Errorf("min_severity is %q; it must be critical or warning", f.MinSeverity)
	}
	for _, kind := range f.Kinds {
		if err := validateKind("kinds", kind); err != nil {
			return err
		}
	}
	return nil
}

func validateKind(key string, kind alert.Kind) error {
	if !slices.Contains(alert.Kinds, kind) {
		return fmt.Errorf("%s has %q, which is not one of %v", key, kind, alert.Kinds)
	}
	return nil
}

// Matches reports whether a passes every condition of the filter.
func (f Filter) Matches(a *alert.Alert) bool {
	return a.Severity.AtLeast(cmp.Or(f.MinSeverity, alert.Critical)) &&
		(len(f.Kinds) == 0 || slices.Contains(f.Kinds, a.Kind)) &&
		matchesAny(f.Jobs, a.Job) && matchesAny(f.Causes, a.Cause) &&
		(!f.HardwareErrorsOnly || a.Evidence.Hardware.HasNewFatalError())
}

func matchesAny(patterns []string, name string) bool {
	return len(patterns) == 0 ||
		slices.ContainsFunc(patterns, func(pattern string) bool { return MatchesPattern(pattern, name) })
}

// MatchesPattern treats * as any text, slashes included, and every other
// character as a literal: job names are paths, and may contain brackets.
func MatchesPattern(pattern, name string) bool {
	if !strings.Contains(pattern, "*") {
		return pattern == name
	}
	expression := strings.ReplaceAll(regexp.QuoteMeta(pattern), `\*`, ".*")
	matched, _ := regexp.MatchString("(?s)^"+expression+"$", name)
	return matched
}
