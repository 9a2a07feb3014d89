package webhook

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"monitord/internal/secret"
	"monitord/sink"
)

// The values of Settings.Format.
const (
	jsonFormat         = "json"
	alertmanagerFormat = "alertmanager"
	slackFormat        = "slack"
)

// Settings is one [[webhook]] table.
type Settings struct {
	// Name identifies the webhook in logs and in the outbox. It defaults to the format.
	Name string `toml:"name"`
	// Format is json (the default), alertmanager or slack.
	Format string `toml:"format"`
	// Exactly one of URL and URLFile is set. URLFile and TokenFile are read at each delivery.
	URL       string `toml:"url"`
	URLFile   string `toml:"url_file"`
	TokenFile string `toml:"token_file"`
	CAFile    string `toml:"ca_file"`
	sink.Filter
}

// Label is the display name. The URL is never displayed, because it may be a secret.
func (s Settings) Label() string { return cmp.Or(s.Name, s.Format, jsonFormat) }

// Validate reports the first invalid key. It reads no file.
func (s Settings) Validate() error {
	if !slices.Contains([]string{"", jsonFormat, alertmanagerFormat, slackFormat}, s.Format) {
		return fmt.Errorf("format is %q; it must be json, alertmanager or slack", s.Format)
	}
	if (s.URL == "") == (s.URLFile == "") {
		return errors.New("set either url or url_file")
	}
	if _, err := secret.ParseURL(s.URL); s.URL != "" && err != nil {
		return fmt.Errorf("url %w", err)
	}
	return s.Filter.Validate()
}
