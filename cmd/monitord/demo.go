package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"monitord/internal/config"
	"monitord/internal/sim"
)

type demoCommand struct {
	configFlag
	serverFlags
	detectionFlags
}

func (*demoCommand) Help() string {
	return `Writes a simulated job's msMonitor files into a temporary directory, runs the daemon on them, and removes them at the end.

Examples:

    monitord demo
    monitord demo --influx-url http://localhost:8086`
}

// demoDrainDelay lets the daemon read the job's last steps.
const demoDrainDelay = 3 * time.Second

func (command *demoCommand) Run(ctx context.Context, load configLoader) error {
	c, err := load()
	if err != nil {
		return err
	}
	tempDir, err := os.MkdirTemp("", "monitord-demo-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(tempDir)
	dir := filepath.Join(tempDir, "demo")
	if err := os.Mkdir(dir, 0o700); err != nil {
		return err
	}
	// The demo must not use a real daemon's directories, state or receivers.
	c.Dirs = []string{dir}
	c.Hub = ""
	c.Hardware = config.Hardware{}
	c.Receivers = config.Receivers{}
	c.Watch.PathPatterns = []string{`/(?P<host>node\d+)/[^/]+$`}
	if command.StateDir == "" {
		c.StateDir = filepath.Join(tempDir, "state")
	}

	job := sim.Demo()
	fmt.Fprintf(os.Stderr, "Simulating a job of %d ranks in %s. One of them becomes slow in a few seconds, "+
		"and recovers later. Ctrl-C ends the demo.\n", job.Ranks(), dir)
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGHUP)
	defer stop()
	var player errgroup.Group
	player.Go(func() error {
		defer stop()
		if err := job.Play(ctx, dir); ctx.Err() == nil && err != nil {
			return err
		}
		select {
		case <-time.After(demoDrainDelay):
		case <-ctx.Done():
		}
		return nil
	})
	err = serve(ctx, func() (*config.Config, error) { return c, nil }, false)
	stop()
	return cmp.Or(player.Wait(), err)
}
