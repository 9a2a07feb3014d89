package daemon

import (
	"cmp"
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"monitord/internal/model"
	"monitord/internal/points"
	"monitord/internal/store"
)

const (
	tickInterval = 250 * time.Millisecond
	// Commits are spaced so that they take at most 1/commitTimeDivisor of the wall
	// time, but never more than maxCommitInterval apart.
	commitTimeDivisor = 10
	maxCommitInterval = 10 * time.Second
	// maxPendingBytes of output trigger a commit before the next regular one.
	maxPendingBytes = 8 << 20
)

func (d *daemon) runMainLoop(ctx context.Context) error {
	ticker := time.NewTicker(tickInterval)
	defer ticker.Stop()
	for {
		batches := d.source.batches()
		if d.commitError != nil {
			batches = nil
		}
		select {
		case batch := <-batches:
			d.forwardSnapshot()
			now := d.Now()
			batch(func(m *model.Message) { d.consumer.accept(m, now) })
		case <-ticker.C:
			d.tick()
		case <-d.Reloads:
			d.reload()
		case result := <-d.commitRequests:
			result <- d.commitNow()
		case <-ctx.Done():
			d.systemd.notifyStopping()
			d.Log.Info("stopping")
			return d.commit(true)
		}
		if d.commitError == nil && d.consumer.needsCommit() || time.Now().After(d.nextCommit) {
			if err := d.commit(false); err != nil {
				return err
			}
		}
	}
}

func (d *daemon) tick() {
	d.systemd.pingWatchdog()
	d.forwardSnapshot()
	d.consumer.tick(d.Now(), func(job string) bool { return d.commitError != nil || d.source.isLagging(job) })
	if now := time.Now(); d.commitError == nil && now.After(d.nextReport) {
		d.nextReport = now.Add(points.HealthInterval)
		d.consumer.reportHealth(now, d.publishStatus())
	}
}

// commit is the only commit point. It returns only permanent errors. After a transient
// one it keeps the batch and sets d.commitError, which pauses input until a retry succeeds.
func (d *daemon) commit(isFinal bool) error {
	startTime := time.Now()
	if d.commitError == nil || isFinal {
		now := d.Now()
		err := errors.Join(d.source.appendToBatch(&d.batch, now, isFinal), d.consumer.appendToBatch(&d.batch, now, isFinal))
		if err != nil {
			return err
		}
	}
	err := d.store.Commit(&d.batch)
	switch {
	case errors.Is(err, store.ErrCorrupt):
		return err
	case err != nil && d.commitError == nil:
		d.Log.Error("input is paused until the state can be saved", zap.Error(err))
	case err == nil && d.commitError != nil:
		d.Log.Info("the state was saved; input is resumed")
	}
	d.commitError = err
	if err == nil {
		d.source.markCommitted()
	}
	d.publishStatus()
	minInterval := min(commitTimeDivisor*time.Since(startTime), maxCommitInterval)
	d.nextCommit = startTime.Add(max(d.Config.CommitEvery.Duration, minInterval))
	return nil
}

// commitNow returns nil only if every change so far is durable.
func (d *daemon) commitNow() error {
	if d.commitError != nil {
		return d.commitError
	}
	err := d.commit(false)
	return cmp.Or(err, d.commitError)
}

// persistent is state that is stored as the keys of one section.
type persistent interface {
	// Save returns the keys that changed since the last call. A nil value deletes its key.
	Save() (map[string][]byte, error)
	Load(key string, state []byte) error
}

// appendChanges adds the result of save to batch.
func appendChanges(batch *store.Batch, section string, save func() (map[string][]byte, error)) error {
	values, err := save()
	batch.Merge(section, values)
	return err
}
