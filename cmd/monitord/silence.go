package main

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"monitord/internal/alert"
	"monitord/internal/daemon"
	"monitord/sink"
)

const defaultSilenceDuration = "24h"

type silenceCommand struct {
	configFlag
	stateDirFlag
	JSON bool `name:"json" help:"Print JSON."`

	Add    silenceAddCommand    `cmd:"" help:"Stop the notifications of matching alerts for a time."`
	List   silenceListCommand   `cmd:"" aliases:"ls" default:"1" help:"List the active silences."`
	Remove silenceRemoveCommand `cmd:"" aliases:"rm" help:"End silences now."`
}

func (*silenceCommand) Help() string {
	return `Run it as root or as the daemon's user, on the hub if there is one. Silences survive a restart.

Examples:

    monitord silence add --host node017 --for 4h --comment "GPU replacement"
    monitord silence list
    monitord silence remove k3v7q2ma`
}

type silenceAddCommand struct {
	Job     string `local:"" placeholder:"PATTERN" help:"The job to silence. * matches any text."`
	Host    string `local:"" placeholder:"PATTERN" help:"The host to silence. * matches any text."`
	Kind    string `local:"" placeholder:"KIND" help:"The kind of alert to silence, such as slow_rank."`
	For     string `local:"" aliases:"duration" xor:"end" placeholder:"DURATION" help:"The duration, such as 90m, 4h or 7d (default: 24h)."`
	Until   string `local:"" xor:"end" placeholder:"TIME" help:"The end, such as '2030-01-31 18:00' in local time, or in RFC 3339."`
	Comment string `local:"" placeholder:"TEXT" help:"The reason, shown by silence list."`
}

func (command *silenceAddCommand) Run(ctx context.Context, load configLoader, parent *silenceCommand) error {
	c, err := load()
	if err != nil {
		return err
	}
	silence := sink.Silence{Job: command.Job, Host: command.Host, Kind: alert.Kind(command.Kind), Comment: command.Comment}
	if silence.Until, err = command.parseEnd(time.Now()); err != nil {
		return newUsageError(err)
	}
	if err := silence.Validate(); err != nil {
		return newUsageError(err)
	}
	if silence, err = daemon.AddSilence(ctx, c, silence); err != nil {
		return err
	}
	if parent.JSON {
		return printJSON(silence)
	}
	_, err = fmt.Printf("Added silence %s, until %s.\n", silence.ID, formatTime(silence.Until))
	return err
}

func (command *silenceAddCommand) parseEnd(now time.Time) (time.Time, error) {
	if command.Until != "" {
		text := strings.Replace(strings.TrimSpace(command.Until), " ", "T", 1)
		for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05", "2006-01-02T15:04", time.DateOnly} {
			if end, err := time.ParseInLocation(layout, text, time.Local); err == nil {
				return end, nil
			}
		}
		return time.Time{}, fmt.Errorf("--until is %q; write a time such as '2030-01-31 18:00'", command.Until)
	}
	text := cmp.Or(strings.TrimSpace(command.For), defaultSilenceDuration)
	if number, hasDays := strings.CutSuffix(text, "d"); hasDays {
		if dayCount, err := strconv.ParseUint(number, 10, 16); err == nil && dayCount > 0 {
			return now.AddDate(0, 0, int(dayCount)), nil
		}
	}
	duration, err := time.ParseDuration(text)
	if err != nil || duration <= 0 {
		return time.Time{}, fmt.Errorf("--for is %q; write a positive number with its unit, such as 90m, 4h or 7d", text)
	}
	return now.Add(duration), nil
}

type silenceListCommand struct{}

func (*silenceListCommand) Run(ctx context.Context, load configLoader, parent *silenceCommand) error {
	c, err := load()
	if err != nil {
		return err
	}
	list, err := daemon.ListSilences(ctx, c)
	if err != nil {
		return err
	}
	if parent.JSON {
		return printJSON(list)
	}
	if len(list.Silences) == 0 {
		_, err := fmt.Println("No silence is active.")
		return err
	}
	table := newTable()
	writeColumns(table, "ID", "JOB", "HOST", "KIND", "UNTIL", "COMMENT")
	for _, s := range list.Silences {
		writeColumns(table, s.ID, cmp.Or(s.Job, "-"), cmp.Or(s.Host, "-"), cmp.Or(s.Kind, "-"), formatTime(s.Until), s.Comment)
	}
	return table.Flush()
}

type silenceRemoveCommand struct {
	IDs []string `arg:"" name:"id" help:"Ids from silence list."`
}

func (command *silenceRemoveCommand) Run(ctx context.Context, load configLoader) error {
	c, err := load()
	if err != nil {
		return err
	}
	for _, id := range command.IDs {
		if err := daemon.RemoveSilence(ctx, c, id); err != nil {
			return err
		}
		fmt.Printf("Removed silence %s.\n", id)
	}
	return nil
}
