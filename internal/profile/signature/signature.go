// Package signature classifies error messages by a table of known phrases.
package signature

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"slices"

	"monitord/internal/profile"
)

// Signature maps error messages to a cause.
type Signature struct {
	// Name identifies the signature in alerts.
	Name  string
	Cause profile.FailureCause
	// Secondary is set for errors that another process's failure causes.
	Secondary bool
	// Phrases match as case-sensitive substrings. One suffices.
	Phrases []string
	// Pattern replaces Phrases in a custom signature.
	Pattern *regexp.Regexp
}

// Custom is a signature from the configuration.
type Custom struct {
	Name      string               `toml:"name"`
	Pattern   string               `toml:"pattern"`
	Cause     profile.FailureCause `toml:"cause"`
	Secondary bool                 `toml:"secondary"`
}

var customCauses = []profile.FailureCause{
	profile.CauseHardware, profile.CauseOutOfMemory, profile.CauseDeviceError, profile.CauseNetwork,
	profile.CauseStorage, profile.CauseSignal, profile.CauseException, profile.CauseTimeout, profile.CauseNaN,
}

// Compile validates c and returns its Signature.
func (c Custom) Compile() (Signature, error) {
	pattern, err := regexp.Compile(c.Pattern)
	switch {
	case err != nil:
		return Signature{}, fmt.Errorf("pattern %q: %w", c.Pattern, err)
	case pattern.MatchString(""):
		return Signature{}, fmt.Errorf("pattern %q matches every line", c.Pattern)
	case c.Name == "":
		return Signature{}, errors.New("name is missing")
	case !slices.Contains(customCauses, c.Cause):
		return Signature{}, fmt.Errorf("cause %q is unknown: use one of %v", c.Cause, customCauses)
	}
	isSecondary := c.Secondary || c.Cause == profile.CauseTimeout
	return Signature{Name: c.Name, Cause: c.Cause, Secondary: isSecondary, Pattern: pattern}, nil
}

// Table is a list of signatures in order of precedence.
type Table []Signature

// Match returns the first signature that matches message, or nil.
func (t Table) Match(message []byte) *Signature {
	for i := range t {
		if t[i].matches(message) {
			return &t[i]
		}
	}
	return nil
}

// Index returns the position of the signature called name, or len(t).
func (t Table) Index(name string) int {
	if index := slices.IndexFunc(t, func(s Signature) bool { return s.Name == name }); index >= 0 {
		return index
	}
	return len(t)
}

func (s *Signature) matches(message []byte) bool {
	if s.Pattern != nil {
		return s.Pattern.Match(message)
	}
	return slices.ContainsFunc(s.Phrases, func(phrase string) bool { return bytes.Contains(message, []byte(phrase)) })
}

// Apply sets the cause of failure. A nil Signature leaves it unchanged.
func (s *Signature) Apply(failure *profile.Failure) {
	if s != nil {
		failure.Cause, failure.Secondary, failure.Signature = s.Cause, s.Secondary, s.Name
	}
}
