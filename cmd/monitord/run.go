package main

import (
	"context"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"syscall"
	"time"

	"monitord/internal/daemon"
)

// maxCores bounds the threads and per-core caches of `run` on a machine with hundreds of cores.
const maxCores = 4

type runCommand struct {
	inputFlags
	configFlag
	serverFlags
	detectionFlags
	baselineFlags
	hardwareFlags
	nodeFlag
}

func (*runCommand) Help() string {
	return `Needs no configuration and no server. Alerts go to stdout and logs to stderr. SIGHUP reloads the configuration.

Examples:

    monitord run /data/profiles
    monitord run /data/profiles --influx-url http://localhost:8086
    monitord run /local/profiles --host $(hostname) --hub nats://hub:4222`
}

func (*runCommand) Run(ctx context.Context, load configLoader) error {
	if os.Getenv("GOMAXPROCS") == "" && runtime.GOMAXPROCS(0) > maxCores {
		runtime.GOMAXPROCS(maxCores)
	}
	increaseTimerSlack()
	return serve(ctx, load.loadWithDirs, false)
}

// analysisWorkerCommand is the subprocess that `run` starts for a root cause analysis.
type analysisWorkerCommand struct{}

func (*analysisWorkerCommand) Run(ctx context.Context) error {
	return daemon.RunAnalysisWorker(ctx, os.Stdin, os.Stdout)
}

type hubCommand struct {
	configFlag
	serverFlags
	detectionFlags
	baselineFlags
	Host       string `placeholder:"NAME" help:"The hub's name in its own health points (default: the machine's)."`
	NATSListen string `name:"nats-listen" xor:"nats" placeholder:"ADDR" help:"Address of the built-in NATS server (default: 127.0.0.1:4222). Beyond loopback it needs NATS_TOKEN."`
	NATSURL    string `name:"nats-url" xor:"nats" placeholder:"URL" help:"Comma-separated existing NATS servers to use instead."`
}

func (*hubCommand) Help() string {
	return `Examples:

    monitord hub --nats-listen 0.0.0.0:4222 --influx-url http://localhost:8086
    monitord hub --nats-url nats://a:4222,nats://b:4222,nats://c:4222`
}

// hubGCPercent halves the default headroom. That costs little, since a hub's
// memory is mostly collectives, which hold no pointers.
const hubGCPercent = 50

func (*hubCommand) Run(ctx context.Context, load configLoader) error {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(hubGCPercent)
	}
	return serve(ctx, load, true)
}

func serve(ctx context.Context, load configLoader, hub bool) error {
	reloads := make(chan os.Signal, 1)
	signal.Notify(reloads, syscall.SIGHUP)
	signal.Ignore(syscall.SIGPIPE) // A closed stdout stops the daemon cleanly instead.
	c, err := load()
	if err != nil {
		return err
	}
	return daemon.Run(ctx, daemon.Options{
		Config: c, Hub: hub, Version: buildVersion(), Log: newLogger(), Alerts: os.Stdout,
		Reloads: reloads, Reload: load, Now: time.Now,
	})
}
