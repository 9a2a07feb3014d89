package main

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"monitord/internal/alert"
	"monitord/internal/daemon"
	"monitord/internal/hosts"
	"monitord/sink"
)

// maxRecentAlerts is the number of resolved alerts that are listed without --all.
const maxRecentAlerts = 20

type alertsCommand struct {
	clientFlags
	Job string `local:"" placeholder:"PATTERN" help:"List only the alerts of these jobs. * matches any text."`
	All bool   `local:"" help:"List every resolved alert in the history, instead of the latest 20."`
}

func (*alertsCommand) Help() string {
	return `Examples:

    monitord alerts
    monitord alerts --job 'pretrain/*' --all --json`
}

func (command *alertsCommand) Run(ctx context.Context, load configLoader) error {
	c, err := load()
	if err != nil {
		return err
	}
	list, err := daemon.FetchAlerts(ctx, c)
	if err != nil {
		return err
	}
	list.Alerts = command.selectAlerts(list.Alerts)
	if command.JSON {
		return printJSON(list)
	}
	if len(list.Alerts) == 0 || list.Alerts[0].State != alert.Firing {
		fmt.Println("No alert is firing.")
	}
	for i := range list.Alerts {
		printAlert(&list.Alerts[i])
	}
	return nil
}

func (command *alertsCommand) selectAlerts(alerts []daemon.ListedAlert) []daemon.ListedAlert {
	resolvedCount := 0
	return slices.DeleteFunc(alerts, func(a daemon.ListedAlert) bool {
		if command.Job != "" && !sink.MatchesPattern(command.Job, a.Job) {
			return true
		}
		if a.State == alert.Resolved {
			resolvedCount++
		}
		return !command.All && resolvedCount > maxRecentAlerts
	})
}

func printAlert(a *daemon.ListedAlert) {
	footer := fmt.Sprintf("id %s, since %s", a.ID, formatTime(a.Since))
	if a.Silenced {
		footer += ", silenced"
	}
	for line := range strings.SplitSeq(a.Text+"  ("+footer+")", "\n") {
		fmt.Println(alert.EscapeControlCharacters(line))
	}
}

type hostsCommand struct{ clientFlags }

func (*hostsCommand) Help() string {
	return `Counts slow ranks, slow links, hangs, and crashes from hardware or network errors.

Examples:

    monitord hosts
    monitord hosts --json`
}

func (command *hostsCommand) Run(ctx context.Context, load configLoader) error {
	c, err := load()
	if err != nil {
		return err
	}
	document, err := daemon.FetchHosts(ctx, c)
	if err != nil {
		return err
	}
	if command.JSON {
		return printJSON(document)
	}
	if len(document.Hosts) == 0 {
		fmt.Printf("This daemon has recorded no host at fault in the last %d days.\n", document.RetentionDays)
		return nil
	}
	table := newTable()
	writeColumns(table, "HOST", "INCIDENTS", "FIRING", "JOBS", "THIS WEEK", "TIME LOST", "LAST INCIDENT", "KINDS")
	for i := range document.Hosts {
		host := &document.Hosts[i]
		lostTime := time.Duration(host.LostSeconds * float64(time.Second)).Round(time.Second)
		writeColumns(table, host.Host, host.IncidentCount, host.FiringCount, host.JobCount, host.WeekJobCount,
			lostTime, formatTime(host.LastIncident), formatKindCounts(host))
	}
	return table.Flush()
}

func formatKindCounts(host *hosts.Host) string {
	var counts []string
	for _, kind := range slices.Sorted(maps.Keys(host.CountByKind)) {
		counts = append(counts, fmt.Sprint(host.CountByKind[kind], " ", kind))
	}
	return strings.Join(counts, ", ")
}

type versionCommand struct {
	JSON bool `name:"json" local:"" help:"Print JSON, with the Go version and the platform."`
}

func (*versionCommand) Help() string {
	return `Examples:

    monitord version`
}

func (command *versionCommand) Run() error {
	if command.JSON {
		return printJSON(map[string]string{
			"version": buildVersion(), "go": runtime.Version(), "platform": runtime.GOOS + "/" + runtime.GOARCH,
		})
	}
	_, err := fmt.Println("monitord", buildVersion())
	return err
}

func printJSON(document any) error { return json.NewEncoder(os.Stdout).Encode(document) }

func formatTime(t time.Time) string { return t.Local().Format("2006-01-02 15:04 MST") }
