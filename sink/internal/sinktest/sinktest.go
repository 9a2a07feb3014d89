// Package sinktest holds the fixtures that the tests of the sinks share.
package sinktest

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"monitord/internal/alert"
	"monitord/internal/store"
	"monitord/sink"
)

// WaitUntil polls condition, and fails the test after two minutes.
func WaitUntil(tb testing.TB, condition func() bool) {
	tb.Helper()
	require.Eventually(tb, condition, 2*time.Minute, 2*time.Millisecond)
}

// Env is the environment of a sink: an outbox and a log.
type Env struct {
	TB     testing.TB
	Outbox *store.Store
	Log    *zap.Logger
	Logs   *observer.ObservedLogs
}

// NewEnv returns an environment that is closed when the test ends.
func NewEnv(tb testing.TB) *Env {
	tb.Helper()
	core, logs := observer.New(zap.DebugLevel)
	env := &Env{TB: tb, Log: zap.New(core), Logs: logs}
	var err error
	env.Outbox, err = store.Open(tb.TempDir(), store.DefaultSettings(), env.Log)
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, env.Outbox.Close()) })
	return env
}

// Start calls run in a goroutine, and cancels it when stop is called or the test ends.
func (e *Env) Start(run func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { run(ctx) })
	stop = func() {
		cancel()
		running.Wait()
	}
	e.TB.Cleanup(stop)
	return stop
}

// LogText returns all log entries, one per line.
func (e *Env) LogText() string {
	var text strings.Builder
	for _, entry := range e.Logs.All() {
		fmt.Fprintln(&text, entry.Message, entry.ContextMap())
	}
	return text.String()
}

// Notifier is a running sink.Notifier whose clock the test sets.
type Notifier struct {
	*Env
	*sink.Notifier
	Silences *sink.SilenceSet
	Now      time.Time
	Stop     func()
}

const notifierSection = "notifier"

// StartNotifier starts a notifier from the state that the environment holds.
func (e *Env) StartNotifier(receivers ...sink.Receiver) *Notifier {
	e.TB.Helper()
	silences := new(sink.SilenceSet)
	notifier := sink.NewNotifier(e.Outbox, silences, e.Log)
	notifier.SetReceivers(receivers)
	require.NoError(e.TB, e.Outbox.Load(notifierSection, notifier.Load))
	return &Notifier{e, notifier, silences, time.Now(), e.Start(notifier.Run)}
}

// Commit records alerts, and commits the notifications that are due.
func (n *Notifier) Commit(alerts ...alert.Alert) {
	for i := range alerts {
		n.RecordAlert(alerts[i], n.Now)
	}
	var batch store.Batch
	require.NoError(n.TB, n.Enqueue(&batch, n.Now))
	changes, err := n.Save()
	require.NoError(n.TB, err)
	batch.Merge(notifierSection, changes)
	require.NoError(n.TB, n.Outbox.Commit(&batch))
}

// Deliver calls Commit, and waits until every receiver's queue is empty.
func (n *Notifier) Deliver(alerts ...alert.Alert) {
	n.TB.Helper()
	n.Commit(alerts...)
	for i := range n.Status() {
		WaitUntil(n.TB, func() bool { return n.Status()[i].Waiting == 0 })
	}
}

// RequireNoState fails the test if any incident is still stored.
func (n *Notifier) RequireNoState() {
	n.TB.Helper()
	require.NoError(n.TB, n.Outbox.Load(notifierSection, func(key string, _ []byte) error {
		return fmt.Errorf("incident %s is still stored", key)
	}))
}

// WriteSecretFile returns the path of a temporary file with content.
func WriteSecretFile(tb testing.TB, content string) string {
	tb.Helper()
	path := filepath.Join(tb.TempDir(), "secret")
	require.NoError(tb, os.WriteFile(path, []byte(content), 0o600))
	return path
}

// NewAlert returns a firing slow_rank alert, after applying changes to it.
func NewAlert(id string, severity alert.Severity, changes ...func(*alert.Alert)) alert.Alert {
	a := alert.Alert{
		ID: id, Job: "llama-70b", Kind: alert.SlowRank, Severity: severity, State: alert.Firing, Subject: "rank 13",
		Ranks: []int{13}, Hosts: []string{"node001"}, Bound: alert.DeviceBound, Cause: "FlashAttentionScore",
		Summary: "Rank 13 is device-bound since step 412. FlashAttentionScore takes 2.1x as long. The job loses 14%.",
		Next:    "check this device's clock.", Evidence: alert.Evidence{Devices: []int{5}},
		FirstStep: 412, DetectedStep: 414, LastStep: 420, LostFraction: 0.14,
		Since: time.Unix(1700000000, 1).UTC(), Time: time.Unix(1700000003, 2).UTC(),
	}
	for _, change := range changes {
		change(&a)
	}
	return a
}

// NewCriticalAlert is NewAlert with the id "a1" and critical severity.
func NewCriticalAlert(changes ...func(*alert.Alert)) alert.Alert {
	return NewAlert("a1", alert.Critical, changes...)
}

// Resolve returns a as resolved.
func Resolve(a alert.Alert) alert.Alert {
	a.State, a.Reason = alert.Resolved, "the job ended"
	return a
}
