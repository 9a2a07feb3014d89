// Package formats is the registry of input formats.
package formats

import (
	"monitord/internal/profile"
	"monitord/internal/profile/ascend"
	"monitord/internal/profile/flightrec"
	"monitord/internal/profile/inspector"
	"monitord/internal/profile/kineto"
	"monitord/internal/profile/msmonitor"
	"monitord/internal/profile/probefeed"
	"monitord/internal/profile/trainlog"
)

// List returns all formats. The first that matches a path reads it, so those
// that match any *.json or *.log come last.
func List(logSettings trainlog.Settings) ([]profile.Format, error) {
	logs, err := trainlog.NewFormats(logSettings)
	return []profile.Format{
		probefeed.Format,
		probefeed.WindowFormat,
		msmonitor.Format,
		ascend.MonitorFormat,
		ascend.Format,
		inspector.Format,
		logs.ErrorFile,
		flightrec.Format,
		kineto.Format,
		logs.EventFile,
		logs.MetricsTable,
		logs.Text,
	}, err
}
