package report

import (
	"time"

	"monitord/internal/setting"
)

// Settings configure a History.
type Settings struct {
	// Retention is how long a finished job, a resolved fleet-wide alert or a
	// problem stays in the report, counted from when it was read.
	Retention setting.Duration `toml:"retention"`
}

// DefaultSettings keeps two weeks of history.
func DefaultSettings() Settings {
	return Settings{Retention: setting.For(14 * 24 * time.Hour)}
}

// Validate returns an error that names the first invalid key.
func (s Settings) Validate() error {
	if s.Retention.Duration <= 0 {
		return setting.Errorf("retention", `must be positive, such as "336h"`)
	}
	return nil
}
