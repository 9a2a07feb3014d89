package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"monitord/internal/alert"
	"monitord/internal/config"
	"monitord/internal/daemon/httpd"
	"monitord/internal/hardware"
	"monitord/internal/ingest"
	"monitord/internal/relay"
	"monitord/sink/influx"
	"monitord/sink/webhook"
)

type checkCommand struct {
	inputFlags
	configFlag
	serverFlags
	detectionFlags
	hardwareFlags
	nodeFlag
	TestPage bool `help:"Send a test page to each webhook."`
}

func (*checkCommand) Help() string {
	return `Takes the flags of run. Run it as the daemon's user, since that decides what may be read.

Examples:

    monitord check /data/profiles
    monitord check --config /etc/monitord/monitord.toml --test-page`
}

const (
	probeTimeout = 10 * time.Second
	// maxListed bounds the jobs, and the unreadable paths, that are named.
	maxListed = 50
)

// checklist prints one line per check.
type checklist struct{ failures int }

func (l *checklist) printLine(mark, format string, args ...any) {
	fmt.Printf("%-5s %s\n", mark, alert.EscapeControlCharacters(fmt.Sprintf(format, args...)))
}

func (l *checklist) printResult(what string, err error) {
	if err == nil {
		l.printLine("ok", "%s", what)
		return
	}
	l.failures++
	l.printLine("FAIL", "%s: %v", what, err)
}

func (l *checklist) probe(ctx context.Context, what string, try func(context.Context) error) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	l.printResult(what, try(ctx))
}

func (*checkCommand) Run(ctx context.Context, load configLoader) error {
	c, err := load()
	if err != nil {
		return err
	}
	var l checklist
	l.printResult("configuration", nil)
	l.checkLocalSettings(c)
	if err := l.checkDirectories(ctx, c); err != nil {
		return err
	}
	l.checkHardware(ctx, c)
	l.checkReceivers(ctx, c)
	if l.failures > 0 {
		return fmt.Errorf("%d of the checks failed", l.failures)
	}
	return nil
}

func (l *checklist) checkLocalSettings(c *config.Config) {
	dir, err := c.ResolveStateDir(false)
	l.printResult("state directory "+dir, cmp.Or(err, checkWritable(dir)))
	access, err := c.Access()
	l.printResult("address "+c.Address(), cmp.Or(err, httpd.Check(c.Address(), access)))
	if c.Baseline != "" {
		_, err := c.DetectSettings()
		l.printResult("losses of "+c.Baseline, err)
	}
	if command := c.Scheduler.Command; len(command) > 0 {
		_, err := exec.LookPath(command[0])
		l.printResult("scheduler command", err)
	}
}

// checkWritable reports whether dir could be created and written to. It creates nothing.
func checkWritable(dir string) error {
	// The slash makes a plain file fail as "not a directory".
	err := unix.Access(dir+"/", unix.W_OK|unix.X_OK)
	if parent := filepath.Dir(dir); errors.Is(err, os.ErrNotExist) && parent != dir {
		return checkWritable(parent)
	}
	if err != nil {
		return fmt.Errorf("%s: %w; choose another with --state-dir", dir, err)
	}
	return nil
}

func (l *checklist) checkDirectories(ctx context.Context, c *config.Config) error {
	if len(c.Dirs) == 0 {
		l.printLine("note", "no directory is named: a hub needs none, and `run` needs at least one")
		return nil
	}
	options, err := c.IngestOptions()
	if err != nil {
		return err
	}
	jobs, problems, err := ingest.Preview(ctx, options)
	if err != nil {
		return err
	}
	for _, p := range problems[:min(len(problems), maxListed)] {
		l.printResult(p.Path, errors.New(p.Message))
	}
	if more := len(problems) - maxListed; more > 0 {
		l.printLine("FAIL", "and %d more paths", more)
	}
	l.printJobs(jobs, c.FormatNames())
	return nil
}

// printJobs lists the jobs that have training output, and the logs in which none was recognised.
func (l *checklist) printJobs(previews []ingest.JobPreview, formatNames []string) {
	var unrecognizedLogs []string
	jobCount := 0
	for _, job := range previews {
		unrecognizedLogs = append(unrecognizedLogs, job.UnrecognizedLogs...)
		if len(job.Feeds) == 0 {
			continue
		}
		jobCount++
		if jobCount <= maxListed {
			l.printLine("ok", "job %s: %s", job.Job, describeJob(&job))
		}
	}
	if more := jobCount - maxListed; more > 0 {
		l.printLine("ok", "and %d more jobs", more)
	}
	for _, path := range unrecognizedLogs[:min(len(unrecognizedLogs), maxListed)] {
		l.printLine("note", "%s: %s", path, ingest.UnrecognizedLogMessage)
	}
	if more := len(unrecognizedLogs) - maxListed; more > 0 {
		l.printLine("note", "and %d more logs without a step line", more)
	}
	if jobCount == 0 {
		l.printLine("note", "nothing to read yet; looked for %s", strings.Join(formatNames, "; "))
	}
}

func describeJob(job *ingest.JobPreview) string {
	ranks := "no ranks in the file names"
	if n := len(job.Ranks); n > 0 {
		ranks = fmt.Sprintf("%d ranks (%d to %d)", n, job.Ranks[0], job.Ranks[n-1])
	}
	text := fmt.Sprintf("%d files %v, %s, %s", job.Files, job.Feeds, formatMiB(job.Bytes), ranks)
	if len(job.SchedulerIDs) > 0 {
		text += ", scheduler id " + strings.Join(job.SchedulerIDs, ", ")
	}
	return text
}

func (l *checklist) checkHardware(ctx context.Context, c *config.Config) {
	for _, source := range hardware.NewCollector(c.Hardware, c.Host, time.Now, zap.NewNop()).Check(ctx) {
		if label := source.Name + " at " + source.Location; source.Error != "" {
			l.printResult(label, errors.New(source.Error))
		} else {
			l.printResult(label+": "+source.Detail, nil)
		}
	}
}

func (l *checklist) checkReceivers(ctx context.Context, c *config.Config) {
	if c.Hub != "" {
		l.probe(ctx, "hub at "+relay.Address(c.Hub), func(ctx context.Context) error { return relay.Probe(ctx, c.Hub, c.NATS) })
	} else if c.NATS.URL == "" && c.NATS.Listen != relay.DefaultSettings().Listen {
		l.printResult("NATS address "+c.NATS.Listen, c.NATS.CheckListen())
	}
	if c.Influx.URL == "" {
		l.printLine("note", "no InfluxDB is set")
	} else {
		l.probe(ctx, "write to InfluxDB at "+c.Influx.Address(), func(ctx context.Context) error { return influx.Probe(ctx, c.Influx) })
	}
	for _, command := range c.Commands {
		l.printResult("program of command "+command.Label(), command.CheckProgram())
	}
	for _, hook := range c.Webhooks {
		if c.TestPage {
			l.probe(ctx, "test page to webhook "+hook.Label(), func(ctx context.Context) error { return webhook.SendTestNotification(ctx, hook) })
		} else {
			l.printLine("note", "webhook %s was not tried; --test-page sends it a page", hook.Label())
		}
	}
}
