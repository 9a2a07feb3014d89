package config

import (
	"monitord/internal/ingest"
	"monitord/internal/profile/formats"
)

// IngestOptions returns the directories and the formats to read.
func (c *Config) IngestOptions() (ingest.Options, error) {
	list, err := formats.List(c.Logs)
	return ingest.Options{Roots: c.Dirs, Formats: list, Settings: c.Watch, Host: c.Host}, err
}

// FormatNames returns the display names of the formats.
func (c *Config) FormatNames() (names []string) {
	options, _ := c.IngestOptions()
	for _, format := range options.Formats {
		names = append(names, format.Name)
	}
	return names
}
