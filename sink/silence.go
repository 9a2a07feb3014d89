package sink

import (
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"monitord/internal/alert"
	"monitord/internal/codec"
)

const (
	maxRuntimeSilences = 1000
	// configuredIDPrefix, followed by its position in the file, is the id of a configured silence.
	configuredIDPrefix = "config-"
	// silencesKey is the one state key, which holds all runtime silences.
	silencesKey = "all"
)

// Silence suppresses notifications of the alerts that match all of its non-empty
// fields. Its JSON form is a public interface.
type Silence struct {
	ID      string     `toml:"-" json:"id" cbor:"ID"`
	Job     string     `toml:"job" json:"job,omitempty" cbor:"Job"`
	Host    string     `toml:"host" json:"host,omitempty" cbor:"Host"`
	Kind    alert.Kind `toml:"kind" json:"kind,omitempty" cbor:"Kind"`
	Until   time.Time  `toml:"until" json:"until" cbor:"Until"`
	Comment string     `toml:"comment" json:"comment,omitempty" cbor:"Comment"`
}

// Validate reports the first invalid key.
func (s Silence) Validate() error {
	switch {
	case s.Until.IsZero():
		return errors.New("until is missing; set the end of the silence, as in until = 2030-01-31T18:00:00Z")
	case s.Job == "" && s.Host == "" && s.Kind == "":
		return errors.New(`set job, host or kind; the job "*" matches every alert`)
	case s.Kind != "":
		return validateKind("kind", s.Kind)
	}
	return nil
}

// SilenceSet holds the silences of the configuration file and those added at
// run time, which it persists. The zero value is empty. It is safe for concurrent use.
type SilenceSet struct {
	mu         sync.Mutex
	configured []Silence
	runtime    []Silence
	isDirty    bool
}

// Configure replaces the silences of the configuration file.
func (s *SilenceSet) Configure(silences []Silence) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.configured = slices.Clone(silences)
	for i := range s.configured {
		s.configured[i].ID = configuredIDPrefix + strconv.Itoa(i+1)
	}
}

// Add validates silence, and returns it with its new id.
func (s *SilenceSet) Add(silence Silence, now time.Time) (Silence, error) {
	if err := silence.Validate(); err != nil {
		return Silence{}, err
	}
	if !silence.Until.After(now) {
		return Silence{}, fmt.Errorf("until is %s, which is in the past", silence.Until.Format(time.RFC3339))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.runtime = deleteExpired(s.runtime, now)
	if len(s.runtime) >= maxRuntimeSilences {
		return Silence{}, fmt.Errorf("the limit of %d silences is reached; remove some first", maxRuntimeSilences)
	}
	silence.ID = strings.ToLower(rand.Text()[:8])
	s.runtime = append(s.runtime, silence)
	s.isDirty = true
	return silence, nil
}

// Remove deletes a silence that Add created.
func (s *SilenceSet) Remove(id string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	hasID := func(silence Silence) bool { return silence.ID == id }
	switch {
	case slices.ContainsFunc(s.configured, hasID):
		return fmt.Errorf("silence %s is defined in the configuration file; delete it there and reload", id)
	case !slices.ContainsFunc(s.runtime, hasID):
		return fmt.Errorf("no silence has the id %q; see monitord silence list", id)
	}
	s.runtime = slices.DeleteFunc(s.runtime, hasID)
	s.isDirty = true
	return nil
}

// List returns the silences that are active at now. The result is not nil.
func (s *SilenceSet) List(now time.Time) []Silence {
	s.mu.Lock()
	defer s.mu.Unlock()
	return deleteExpired(append(append([]Silence{}, s.configured...), s.runtime...), now)
}

func deleteExpired(silences []Silence, now time.Time) []Silence {
	return slices.DeleteFunc(silences, func(silence Silence) bool { return !now.Before(silence.Until) })
}

// IsSilenced reports whether a is silenced at now. Host silences apply only if
// together they match every host of the alert.
func (s *SilenceSet) IsSilenced(a *alert.Alert, now time.Time) bool {
	unsilencedHosts := slices.Clone(a.Hosts)
	for _, silence := range s.List(now) {
		if silence.Kind != "" && silence.Kind != a.Kind || silence.Job != "" && !MatchesPattern(silence.Job, a.Job) {
			continue
		}
		if silence.Host == "" {
			return true
		}
		unsilencedHosts = slices.DeleteFunc(unsilencedHosts, func(host string) bool {
			return MatchesPattern(silence.Host, host)
		})
	}
	return len(a.Hosts) > 0 && len(unsilencedHosts) == 0
}

// Save returns the state if it changed since the last call.
func (s *SilenceSet) Save() (map[string][]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.isDirty {
		return map[string][]byte{}, nil
	}
	s.isDirty = false
	state, err := codec.Marshal(s.runtime)
	return map[string][]byte{silencesKey: state}, err
}

// Load restores the state that Save returned.
func (s *SilenceSet) Load(_ string, state []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return codec.Unmarshal(state, &s.runtime)
}
