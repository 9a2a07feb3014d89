// Package daemon assembles the pipeline for `run` and `hub`. It owns the
// goroutines, the commit point and the servers.
//
// Messages pass from a source (files, or the relay on a hub) to a consumer (the
// detection pipeline, or the relay on a node). One goroutine drives both, and
// commits their state in one transaction with the outbox.
package daemon

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"monitord/internal/config"
	"monitord/internal/daemon/httpd"
	"monitord/internal/hardware"
	"monitord/internal/model"
	"monitord/internal/store"
)

// Options holds the arguments of Run.
type Options struct {
	Config *config.Config
	// Hub selects the relay as the source, instead of files.
	Hub     bool
	Version string
	Log     *zap.Logger
	// Alerts receives each change of an alert, after its commit.
	Alerts io.Writer
	// Reload is called whenever Reloads receives. Both may be nil.
	Reloads <-chan os.Signal
	Reload  func() (*config.Config, error)
	// Now is the clock for inactivity, silences and retention.
	Now func() time.Time
}

// component is a source or a consumer. Only the main loop calls its methods.
type component interface {
	// prepare does everything that can fail in applying c, and changes nothing.
	// The returned function applies c. It is not called if another component fails.
	prepare(c *config.Config) (apply func(), err error)
	// appendToBatch adds all changes since the last call. isFinal is set at shutdown.
	appendToBatch(batch *store.Batch, now time.Time, isFinal bool) error
	fillStatus(*Status)
	close()
}

// messageBatch passes messages to accept. Its source then counts them as consumed.
type messageBatch func(accept func(*model.Message))

type source interface {
	component
	batches() <-chan messageBatch
	// markCommitted is called once the changes from appendToBatch are durable.
	markCommitted()
	// isLagging reports whether the job may have output that has not been delivered yet.
	isLagging(job string) bool
}

type consumer interface {
	component
	accept(m *model.Message, now time.Time)
	acceptSnapshot(*hardware.Snapshot)
	// tick is called every tickInterval.
	tick(now time.Time, isLagging func(job string) bool)
	// reportHealth is called every points.HealthInterval.
	reportHealth(now time.Time, status *Status)
	// needsCommit reports whether pending output must not wait for the next regular commit.
	needsCommit() bool
}

type daemon struct {
	Options
	systemd  *systemdNotifier
	stateDir string
	store    *store.Store
	server   *httpd.Server
	source   source
	consumer consumer
	// detection is the consumer, or nil on a node.
	detection *detectionPipeline
	hardware  hardwareInput

	batch store.Batch
	// commitError is why batch could not be committed. Input is paused while it is set.
	commitError            error
	nextCommit, nextReport time.Time
	// commitRequests carries channels that each receive the result of an immediate commit.
	commitRequests chan chan<- error

	startTime time.Time
	status    atomic.Pointer[Status]
}

// Run serves until ctx is cancelled, and then commits and drains the outbox.
func Run(ctx context.Context, options Options) (err error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	d := &daemon{
		Options: options, systemd: newSystemdNotifier(options.Log), startTime: time.Now(),
		commitRequests: make(chan chan<- error),
	}
	if d.stateDir, err = d.Config.ResolveStateDir(d.Hub); err != nil {
		return err
	}
	if err := d.openStore(ctx); err != nil || d.store == nil {
		return err
	}
	defer func() { err = errors.Join(err, d.store.Close()) }()
	if err := d.listen(); err != nil {
		return err
	}
	defer d.closeListener()
	if err := configure(d.prepareHardware, d.Config); err != nil {
		return err
	}
	defer func() { stopWorkers(d.hardware.workers) }()
	if err := d.createComponents(stop); err != nil {
		return err
	}
	defer d.consumer.close()
	defer d.source.close()
	d.publishStatus()

	group, ctx := errgroup.WithContext(ctx)
	handler := d.newHandler()
	group.Go(func() error { return d.server.Serve(ctx, handler, d.Log) })
	if listener, err := listenControl(d.stateDir); err != nil {
		d.Log.Warn("cannot create the control socket; `monitord silence` is unavailable", zap.Error(err))
	} else {
		group.Go(func() error { return httpd.Serve(ctx, listener, d.newControlHandler(), d.Log) })
	}
	d.Log.Info("serving the page at "+d.server.URL(), zap.String("state", d.stateDir), zap.String("version", d.Version))
	d.systemd.notifyReady()
	group.Go(func() error { return d.runMainLoop(ctx) })
	return group.Wait()
}

// openStore retries while the disk is full, because failing would cause a restart
// loop. If ctx is cancelled first, d.store stays nil.
func (d *daemon) openStore(ctx context.Context) (err error) {
	for isFirstAttempt := true; ; isFirstAttempt = false {
		d.store, err = store.Open(d.stateDir, d.Config.Store, d.Log)
		if errors.Is(err, os.ErrPermission) {
			return fmt.Errorf("%w; choose another with --state-dir", err)
		} else if !errors.Is(err, store.ErrFull) {
			return err
		}
		if isFirstAttempt {
			d.Log.Error("the state disk is full; retrying", zap.Error(err))
			d.systemd.notifyReady()
		}
		d.systemd.pingWatchdog()
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(tickInterval):
		}
	}
}

// createComponents creates the source and the consumer for the daemon's role.
func (d *daemon) createComponents(onBrokenPipe func()) (err error) {
	if d.Config.Hub != "" && !d.Hub {
		d.consumer, err = newRelayPublisher(d)
	} else {
		d.detection, err = newDetectionPipeline(d, onBrokenPipe)
		d.consumer = d.detection
	}
	if err != nil {
		return err
	}
	if d.Hub {
		d.source, err = newRelaySource(d)
	} else {
		d.source, err = newFileSource(d)
	}
	if err != nil {
		d.consumer.close()
	}
	return err
}

func wrapStateError(dir string, err error) error {
	return fmt.Errorf("state directory %s: %w; rename the directory to start with empty state", dir, err)
}
