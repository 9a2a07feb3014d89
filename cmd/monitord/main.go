// Command monitord finds the rank that slows a training job down.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/alecthomas/kong"

	"monitord/internal/alert"
	"monitord/internal/config"
)

// version is set by the linker: -ldflags "-X main.version=1.2.3".
var version string

// The exit codes.
const (
	exitFailure = 1
	exitUsage   = 2
	// exitAlert is that of `analyze --fail-on`.
	exitAlert       = 3
	exitInterrupted = 130
)

// exitError is an error with an exit code of its own.
type exitError struct {
	error
	code int
}

func newUsageError(err error) error { return exitError{err, exitUsage} }

type cli struct {
	Run            runCommand            `cmd:"" help:"Watch profiler output and logs as they are written, and raise alerts."`
	Analyze        analyzeCommand        `cmd:"" aliases:"analyse" help:"Analyze finished output, and print a report."`
	Exec           execCommand           `cmd:"" help:"Run a PyTorch job with the probe, which records each step for run and analyze."`
	Profile        profileCommand        `cmd:"" help:"Ask the probes of a running job for one profiler window."`
	Demo           demoCommand           `cmd:"" help:"Watch a simulated job in which one rank becomes slow."`
	Status         statusCommand         `cmd:"" help:"Show the health and the jobs of the running daemon."`
	Alerts         alertsCommand         `cmd:"" help:"List the firing and recent alerts of the running daemon."`
	Hosts          hostsCommand          `cmd:"" help:"Rank hosts by incidents and lost time, across jobs."`
	Silence        silenceCommand        `cmd:"" help:"Add, list and remove silences on the running daemon."`
	Check          checkCommand          `cmd:"" help:"Check the configuration, the directories and the receivers, and list the input."`
	Hub            hubCommand            `cmd:"" help:"Evaluate whole jobs from the step summaries that node daemons send."`
	AnalysisWorker analysisWorkerCommand `cmd:"" name:"second-look" hidden:""`
	PrintVersion   versionCommand        `cmd:"" name:"version" help:"Show the version."`
	Version        kong.VersionFlag      `help:"Show the version."`
}

const description = `Names the rank that slows a training job down, and says whether its host or its device is at fault.

Examples:

    monitord demo
    monitord run /data/profiles
    monitord exec --dir /data/profiles/llama-70b -- torchrun --nproc-per-node 8 train.py
    monitord analyze /data/profiles/llama-70b`

func main() {
	err := execute(os.Args[1:])
	if err == nil {
		return
	}
	for line := range strings.SplitSeq("monitord: "+err.Error(), "\n") {
		fmt.Fprintln(os.Stderr, alert.EscapeControlCharacters(line))
	}
	failure := exitError{code: exitFailure}
	errors.As(err, &failure)
	os.Exit(failure.code)
}

func execute(args []string) error {
	if len(args) == 0 || args[0] == "help" {
		args = append(args[min(1, len(args)):], "--help")
	}
	command, err := newParser().Parse(args)
	if err != nil {
		return newUsageError(fmt.Errorf("%w; see --help", err))
	}
	if command.Selected().Name == "exec" {
		return command.Run() // without signal handlers, so that the job inherits an ignored SIGINT
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // A second signal ends the process at once.
	command.BindTo(ctx, (*context.Context)(nil))
	if err = command.Run(newConfigLoader(command)); errors.Is(err, context.Canceled) {
		return exitError{errors.New("interrupted"), exitInterrupted}
	}
	return err
}

func newParser() *kong.Kong {
	return kong.Must(new(cli), kong.Name("monitord"), kong.Description(description),
		kong.Vars{"version": "monitord " + buildVersion(), "listen": config.DefaultListen},
		kong.ConfigureHelp(kong.HelpOptions{Compact: true}))
}

func buildVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		return cmp.Or(version, info.Main.Version)
	}
	return cmp.Or(version, "(devel)")
}
