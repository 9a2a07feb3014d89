package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"monitord/internal/alert"
	"monitord/internal/daemon"
)

type statusCommand struct{ clientFlags }

func (*statusCommand) Help() string {
	return `Examples:

    monitord status
    monitord status --config /etc/monitord/monitord.toml
    monitord status --listen 127.0.0.1:9000 --json`
}

func (command *statusCommand) Run(ctx context.Context, load configLoader) error {
	c, err := load()
	if err != nil {
		return err
	}
	status, err := daemon.FetchStatus(ctx, c)
	if err != nil {
		return err
	}
	if command.JSON {
		return printJSON(status)
	}
	table := newTable()
	writeHealth(table, status)
	fmt.Fprintln(table)
	if err := table.Flush(); err != nil {
		return err
	}
	if status.Report == nil {
		_, err = fmt.Printf("Watching %s. Jobs and alerts are on the hub.\n", alert.EscapeControlCharacters(strings.Join(status.Watching, ", ")))
		return err
	}
	return status.Report.WriteStatus(os.Stdout, status.Time)
}

func newTable() *tabwriter.Writer { return tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0) }

// writeColumns writes one table row, with control characters escaped.
func writeColumns(w io.Writer, values ...any) {
	cells := make([]string, len(values))
	for i, value := range values {
		cells[i] = alert.EscapeControlCharacters(fmt.Sprint(value))
	}
	fmt.Fprintln(w, strings.Join(cells, "\t"))
}

func writeRow(w io.Writer, label, format string, args ...any) {
	writeColumns(w, label, fmt.Sprintf(format, args...))
}

func formatMiB(bytes int64) string { return fmt.Sprintf("%.1f MiB", float64(bytes)/(1<<20)) }

func writeHealth(w io.Writer, s *daemon.Status) {
	writeRow(w, "monitord", "%s, %s on %s, up %s, %s of memory",
		s.Version, s.Role, s.Host, s.Time.Sub(s.Started).Round(time.Second), formatMiB(s.MemoryBytes))
	writeColumns(w, "page", s.URL)
	writeRow(w, "state", "%s, %s", s.StateDir, formatMiB(s.StateBytes))
	if s.Rebuilt != "" {
		writeColumns(w, "", s.Rebuilt)
	}
	if s.Paused != "" {
		writeColumns(w, "PAUSED", s.Paused)
	}
	if s.Relay == nil {
		writeRow(w, "read", "%s; %s unread, %s shed, %d problems",
			formatMiB(s.ReadBytes), formatMiB(s.UnreadBytes), formatMiB(s.ShedBytes), s.Problems)
	} else {
		writeRelayStatus(w, s.Watching[0], s.Relay)
	}
	for _, problem := range s.ActiveProblems[:min(len(s.ActiveProblems), maxListed)] {
		writeRow(w, "", "%s: %s", problem.Path, problem.Message)
	}
	for _, source := range s.Hardware {
		if source.Error != "" {
			writeRow(w, source.Name, "%s: FAILING: %s", source.Location, source.Error)
		} else {
			writeRow(w, source.Name, "%s: %s", source.Location, source.Detail)
		}
	}
	for _, d := range s.Deliveries {
		writeRow(w, d.Name, "%d delivered, %d waiting, %d dropped, %d rejected", d.Delivered, d.Waiting, d.Dropped, d.Rejected)
		if d.Error != "" {
			writeRow(w, "", "FAILING for %s: %s", s.Time.Sub(d.FailingSince).Round(time.Second), d.Error)
		}
		if d.Rejection != "" {
			writeRow(w, "", "last rejection: %s", d.Rejection)
		}
	}
}

func writeRelayStatus(w io.Writer, address string, s *daemon.RelayStatus) {
	writeRow(w, "nodes", "%d at %s; envelopes: %d accepted, %d waiting, %d refused, %d lost",
		s.Nodes, address, s.Accepted, s.Backlog, s.Refused, s.Lost)
	if !s.Connected {
		writeRow(w, "", "NOT CONNECTED %s", s.Error)
	}
	if len(s.SilentNodes) > 0 {
		writeRow(w, "", "silent: %s", strings.Join(slices.Sorted(slices.Values(s.SilentNodes)), ", "))
	}
}
