package config

import (
	"fmt"
	"time"

	"monitord/internal/setting"
	"monitord/sink"
	"monitord/sink/command"
	"monitord/sink/webhook"
)

// Receivers holds the destinations of notifications.
type Receivers struct {
	Webhooks []webhook.Settings `toml:"webhook"`
	Commands []command.Settings `toml:"command"`
}

// NewReceivers reads the receivers' credential files, and contacts none of them.
func (r Receivers) NewReceivers(now func() time.Time) ([]sink.Receiver, error) {
	var receivers []sink.Receiver
	for _, settings := range r.Webhooks {
		receiver, err := webhook.NewReceiver(settings)
		if err != nil {
			return nil, err
		}
		receivers = append(receivers, receiver)
	}
	for _, settings := range r.Commands {
		receiver, err := command.NewReceiver(settings, now)
		if err != nil {
			return nil, err
		}
		receivers = append(receivers, receiver)
	}
	return receivers, nil
}

// validateTables validates the array of tables named key. Tables that have a label must have a unique one.
func validateTables[T interface{ Validate() error }](key string, tables []T) error {
	isUsed := map[string]bool{}
	for i, table := range tables {
		err := table.Validate()
		if labelled, ok := any(table).(interface{ Label() string }); ok && err == nil {
			if isUsed[labelled.Label()] {
				err = fmt.Errorf("name %q is already used; give each %s a unique name", labelled.Label(), key)
			}
			isUsed[labelled.Label()] = true
		}
		if err != nil {
			return &setting.FieldError{Key: key, Index: i + 1, Err: err}
		}
	}
	return nil
}
