// Package setting holds the value types that settings share.
package setting

import (
	"fmt"
	"time"
)

// Duration is a time.Duration that is written as text, such as "90s".
type Duration struct{ time.Duration }

// For wraps d.
func For(d time.Duration) Duration { return Duration{d} }

// UnmarshalText rejects a number without a unit.
func (d *Duration) UnmarshalText(text []byte) error {
	parsed, err := time.ParseDuration(string(text))
	if err != nil || parsed < 0 {
		return fmt.Errorf("%q is not a duration; write a number with its unit, such as \"90s\", \"5m\" or \"24h\"", text)
	}
	d.Duration = parsed
	return nil
}

// MarshalText is the inverse of UnmarshalText.
func (d Duration) MarshalText() ([]byte, error) { return []byte(d.String()), nil }
