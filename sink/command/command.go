// Package command runs a program for each incident.
//
// Job and host names come from files that users write. They reach the program only
// through stdin and environment variables, so they can never become options.
package command

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"monitord/internal/alert"
	"monitord/internal/setting"
	"monitord/internal/subprocess"
	"monitord/sink"
	"monitord/sink/delivery"
)

const (
	defaultTimeout    = 30 * time.Second
	defaultMaxPerHour = 6
	// exitTempFail is EX_TEMPFAIL of sysexits.h, with which a program asks for a retry.
	exitTempFail = 75
	// tempFailDelay is the delay before that retry.
	tempFailDelay = time.Minute
)

// Settings is one [[command]] table.
type Settings struct {
	// Name identifies the command in logs and in the outbox. It defaults to the program's name.
	Name string `toml:"name"`
	// Command is the program and its arguments. It is run without a shell or any substitution.
	Command []string `toml:"command"`
	// Timeout and MaxPerHour take their defaults when zero.
	Timeout      setting.Duration `toml:"timeout"`
	MaxPerHour   int              `toml:"max_per_hour"`
	SendResolved bool             `toml:"send_resolved"`
	sink.Filter
}

// Label is the display name.
func (s Settings) Label() string {
	if s.Name != "" || len(s.Command) == 0 {
		return s.Name
	}
	return filepath.Base(s.Command[0])
}

// placeholderPattern matches the placeholders of [scheduler], which a user may expect here too.
var placeholderPattern = regexp.MustCompile(`(^|[^$])\{(hosts?|job|id)\}`)

// Validate reports the first invalid key. It reads no file.
func (s Settings) Validate() error {
	switch {
	case len(s.Command) == 0 || s.Command[0] == "":
		return errors.New(`command must start with a program, as in ["/usr/share/monitord/drain-slurm-node"]`)
	case slices.ContainsFunc(s.Command, placeholderPattern.MatchString):
		return errors.New("command has no placeholders; read the alert from stdin, or use MONITORD_HOSTS and MONITORD_JOB")
	case s.MaxPerHour < 0:
		return fmt.Errorf("max_per_hour is %d; it must be at least 1", s.MaxPerHour)
	}
	return s.Filter.Validate()
}

// CheckProgram reports whether the program exists and is executable.
func (s Settings) CheckProgram() error {
	_, err := exec.LookPath(s.Command[0])
	return err
}

type runner struct {
	settings Settings
	now      func() time.Time
	// startTimes holds the starts of the last hour, oldest first.
	startTimes []time.Time
}

// NewReceiver returns a receiver that measures its rate limit with now.
func NewReceiver(settings Settings, now func() time.Time) (sink.Receiver, error) {
	if err := settings.CheckProgram(); err != nil {
		return sink.Receiver{}, fmt.Errorf("command %q: %w", settings.Label(), err)
	}
	settings.Timeout.Duration = cmp.Or(settings.Timeout.Duration, defaultTimeout)
	settings.MaxPerHour = cmp.Or(settings.MaxPerHour, defaultMaxPerHour)
	return sink.Receiver{
		Name: sink.CommandPrefix + settings.Label(), Filter: settings.Filter, Sender: &runner{settings: settings, now: now},
		OncePerHost: true, SkipResolved: !settings.SendResolved,
	}, nil
}

// retryError implements delivery.Throttled.
type retryError struct {
	error
	delay time.Duration
}

func (e retryError) RetryAfter() time.Duration { return e.delay }

// Send runs the program once. The notifier queues one notification per entry for this receiver.
func (r *runner) Send(ctx context.Context, notifications []sink.Notification) error {
	now := r.now()
	r.startTimes = slices.DeleteFunc(r.startTimes, func(start time.Time) bool { return now.Sub(start) >= time.Hour })
	if len(r.startTimes) >= r.settings.MaxPerHour {
		err := fmt.Errorf("the rate limit is reached (max_per_hour = %d)", r.settings.MaxPerHour)
		return retryError{err, r.startTimes[0].Add(time.Hour).Sub(now)}
	}
	return r.run(ctx, &notifications[0].Alert)
}

func (r *runner) Close() {}

func (r *runner) run(ctx context.Context, a *alert.Alert) error {
	input, err := json.Marshal(a)
	if err != nil {
		return sink.PermanentError{Err: err}
	}
	runCtx, cancel := context.WithTimeout(ctx, r.settings.Timeout.Duration)
	defer cancel()
	output := subprocess.PrefixBuffer{MaxBytes: delivery.MaxQuotedBytes}
	cmd := subprocess.NewCommand(runCtx, r.settings.Command[0], r.settings.Command[1:]...)
	cmd.Stdin = bytes.NewReader(append(input, '\n'))
	cmd.Stdout, cmd.Stderr = &output, &output
	cmd.Env = append(cmd.Env, buildEnvironment(a)...)
	if err := cmd.Start(); err != nil {
		return err
	}
	r.startTimes = append(r.startTimes, r.now())
	err = cmd.Wait()
	if err != nil && len(output.Bytes) > 0 {
		err = fmt.Errorf("%w: %s", err, alert.EscapeControlCharacters(strings.TrimSpace(string(output.Bytes))))
	}
	switch {
	case cmd.ProcessState != nil && cmd.ProcessState.Success():
		return nil
	case ctx.Err() != nil: // The daemon is stopping, and runs the program again after its next start.
		return ctx.Err()
	case runCtx.Err() != nil:
		return sink.PermanentError{Err: fmt.Errorf("killed after the timeout of %s", r.settings.Timeout)}
	case cmd.ProcessState.ExitCode() == exitTempFail:
		return retryError{err, tempFailDelay}
	}
	return sink.PermanentError{Err: err}
}

// buildEnvironment escapes control characters, so a newline separates hosts unambiguously.
func buildEnvironment(a *alert.Alert) (environment []string) {
	for name, value := range map[string]string{
		"ID": a.ID, "JOB": a.Job, "SCHEDULER_ID": a.SchedulerID, "KIND": string(a.Kind),
		"SEVERITY": string(a.Severity), "STATE": string(a.State), "CAUSE": a.Cause,
	} {
		environment = append(environment, "MONITORD_"+name+"="+truncateVariable(alert.EscapeControlCharacters(value)))
	}
	hosts := make([]string, len(a.Hosts))
	for i, host := range a.Hosts {
		hosts[i] = alert.EscapeControlCharacters(host)
	}
	return append(environment, "MONITORD_HOSTS="+truncateVariable(strings.Join(hosts, "\n")))
}

// truncateVariable keeps a value below Linux's limit of 128 KiB, above which the program could never start.
func truncateVariable(value string) string { return delivery.Truncate(value, 64<<10) }
