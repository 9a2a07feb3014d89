package stdout_test

import (
	"encoding/json"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/zap"

	"go.uber.org/goleak"

	"monitord/internal/alert"
	"monitord/internal/store"
	"monitord/sink/internal/sinktest"
	"monitord/sink/stdout"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

// printAlerts commits alerts, and runs a JSON printer until its queue is empty or its pipe is broken.
func printAlerts(env *sinktest.Env, write writerFunc, alerts ...alert.Alert) {
	env.TB.Helper()
	onBrokenPipe := make(chan struct{}, 100)
	printer := stdout.NewPrinter(write, true, func() { onBrokenPipe <- struct{}{} }, env.Outbox, env.Log)
	var batch store.Batch
	require.NoError(env.TB, printer.Enqueue(&batch, alerts))
	require.NoError(env.TB, env.Outbox.Commit(&batch))
	defer env.Start(printer.Run)()
	sinktest.WaitUntil(env.TB, func() bool { return printer.Status().Waiting == 0 || len(onBrokenPipe) > 0 })
}

func encodeJSONLines(t *testing.T, alerts ...alert.Alert) string {
	t.Helper()
	var out strings.Builder
	for _, a := range alerts {
		require.NoError(t, json.NewEncoder(&out).Encode(a))
	}
	return out.String()
}

func TestPrinter_OneJSONObjectPerLine(t *testing.T) {
	var out strings.Builder
	a := sinktest.NewCriticalAlert(func(a *alert.Alert) { a.Job, a.Hosts = "two\nlines", []string{} })
	printAlerts(sinktest.NewEnv(t), out.Write, a, sinktest.Resolve(a))
	require.Equal(t, encodeJSONLines(t, a, sinktest.Resolve(a)), out.String())
	require.Equal(t, 2, strings.Count(out.String(), "\n"))
}

func TestPrinter_CompletesPartialWrite(t *testing.T) {
	var out strings.Builder
	printAlerts(sinktest.NewEnv(t), func(p []byte) (int, error) {
		if out.Len() > 0 {
			return out.Write(p)
		}
		out.Write(p[:10])
		return 10, syscall.ENOSPC
	}, sinktest.NewCriticalAlert())
	require.Equal(t, encodeJSONLines(t, sinktest.NewCriticalAlert()), out.String())
}

func TestPrinter_RetainsAlertAfterBrokenPipe(t *testing.T) {
	env := sinktest.NewEnv(t)
	printAlerts(env, func([]byte) (int, error) { return 0, syscall.EPIPE }, sinktest.NewCriticalAlert())
	var out strings.Builder
	printAlerts(env, out.Write)
	require.Equal(t, encodeJSONLines(t, sinktest.NewCriticalAlert()), out.String())
}

func TestPrinter_LogsInFlightAlertAfterKill(t *testing.T) {
	env, dir := sinktest.NewEnv(t), t.TempDir()
	reopen := func() {
		require.NoError(t, env.Outbox.Close())
		var err error
		env.Outbox, err = store.Open(dir, store.DefaultSettings(), env.Log)
		require.NoError(t, err)
	}
	reopen()
	printer := stdout.NewPrinter(writerFunc(func(p []byte) (int, error) {
		return len(p), env.Outbox.Close() // Nothing is saved from here on.
	}), true, nil, env.Outbox, env.Log)
	var batch store.Batch
	require.NoError(t, printer.Enqueue(&batch, []alert.Alert{sinktest.NewCriticalAlert(), sinktest.Resolve(sinktest.NewCriticalAlert())}))
	require.NoError(t, env.Outbox.Commit(&batch))
	env.Start(printer.Run)()

	reopen()
	var out strings.Builder
	printAlerts(env, out.Write)
	require.Equal(t, encodeJSONLines(t, sinktest.Resolve(sinktest.NewCriticalAlert())), out.String())
	require.Equal(t, 1, env.Logs.FilterField(zap.String("alert", new(sinktest.NewCriticalAlert()).FormatText())).Len())
}
