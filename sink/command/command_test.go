package command_test

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"monitord/internal/alert"
	"monitord/internal/setting"
	"monitord/sink"
	"monitord/sink/command"
	"monitord/sink/delivery"
	"monitord/sink/internal/sinktest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// newScriptReceiver returns a receiver that runs script, and a function that returns its output so far.
func newScriptReceiver(t *testing.T, script string, settings command.Settings) (sink.Receiver, func() string) {
	t.Helper()
	output := sinktest.WriteSecretFile(t, "")
	settings.Command = []string{"sh", "-c", `exec >>"$0"; ` + script, output}
	receiver, err := command.NewReceiver(settings, time.Now)
	require.NoError(t, err)
	return receiver, func() string {
		text, err := os.ReadFile(output)
		require.NoError(t, err)
		return string(text)
	}
}

func setHosts(hosts ...string) func(*alert.Alert) { return func(a *alert.Alert) { a.Hosts = hosts } }

func send(t *testing.T, receiver sink.Receiver, a alert.Alert) error {
	t.Helper()
	return receiver.Sender.Send(t.Context(), []sink.Notification{{Alert: a}})
}

func TestCommand_GetsAlertOnStdinAndNoArgumentsOrTokens(t *testing.T) {
	t.Setenv("INFLUX_TOKEN", "hidden")
	receiver, readOutput := newScriptReceiver(t, `printf '%s|%s|%s|' $# "$INFLUX_TOKEN" "$MONITORD_HOSTS"; cat`, command.Settings{})
	a := sinktest.NewCriticalAlert(setHosts("--all", "a;b", "two\nlines\x00"))
	require.NoError(t, send(t, receiver, a))
	input, err := json.Marshal(a)
	require.NoError(t, err)
	assert.Equal(t, "0||--all\na;b\ntwo\\nlines\\x00|"+string(input)+"\n", readOutput())
}

func TestCommand_RunsOncePerHostOfAnIncident(t *testing.T) {
	settings := command.Settings{Filter: sink.Filter{MinSeverity: alert.Warning}}
	receiver, readOutput := newScriptReceiver(t, `echo $MONITORD_STATE $MONITORD_HOSTS`, settings)
	notifier := sinktest.NewEnv(t).StartNotifier(receiver)
	notifier.Deliver(sinktest.NewAlert("a1", alert.Warning))
	notifier.Stop()
	notifier = notifier.StartNotifier(receiver)
	notifier.Deliver(sinktest.NewCriticalAlert())
	notifier.Deliver(sinktest.NewCriticalAlert(setHosts("node001", "node002")))
	notifier.Deliver(sinktest.Resolve(sinktest.NewCriticalAlert()))
	assert.Equal(t, "firing node001\nfiring node001 node002\n", readOutput())
}

func TestCommand_HardwareFilterMatchesWhenEvidenceArrives(t *testing.T) {
	settings := command.Settings{Filter: sink.Filter{HardwareErrorsOnly: true}}
	receiver, readOutput := newScriptReceiver(t, `echo $MONITORD_ID`, settings)
	notifier := sinktest.NewEnv(t).StartNotifier(receiver)
	for _, isNew := range []bool{false, true, true} {
		notifier.Deliver(sinktest.NewCriticalAlert(func(a *alert.Alert) {
			a.Evidence.Hardware = &alert.Hardware{Errors: []alert.DeviceError{{Xid: 79, Fatal: true, New: isNew}}}
		}))
		assert.Equal(t, isNew, readOutput() == "a1\n")
	}
}

func TestCommand_FailuresAndTimeout(t *testing.T) {
	for script, expected := range map[string]string{
		"echo no such node >&2; exit 1": "exit status 1: no such node",
		"sleep 600 & wait":              "killed after the timeout of 200ms",
	} {
		settings := command.Settings{}
		if strings.HasPrefix(script, "sleep") {
			settings.Timeout = setting.For(200 * time.Millisecond)
		}
		receiver, _ := newScriptReceiver(t, script, settings)
		err := send(t, receiver, sinktest.NewCriticalAlert())
		require.ErrorAs(t, err, new(sink.PermanentError))
		require.EqualError(t, err, expected)
	}
	receiver, _ := newScriptReceiver(t, "exit 75", command.Settings{})
	require.ErrorAs(t, send(t, receiver, sinktest.NewCriticalAlert()), new(delivery.Throttled))
}

func TestCommand_RateLimitDelaysRuns(t *testing.T) {
	now := time.Now()
	receiver, err := command.NewReceiver(command.Settings{Command: []string{"true"}, MaxPerHour: 1}, func() time.Time { return now })
	require.NoError(t, err)
	require.NoError(t, send(t, receiver, sinktest.NewCriticalAlert()))
	now = now.Add(20 * time.Minute)
	throttled, ok := errors.AsType[delivery.Throttled](send(t, receiver, sinktest.NewCriticalAlert()))
	require.True(t, ok)
	assert.Equal(t, 40*time.Minute, throttled.RetryAfter())
	now = now.Add(throttled.RetryAfter())
	require.NoError(t, send(t, receiver, sinktest.NewCriticalAlert()))
}

func TestDrainScript_DrainsOnlyOneKnownNode(t *testing.T) {
	mockDir := t.TempDir()
	calls := filepath.Join(mockDir, "calls")
	for name, script := range map[string]string{"sinfo": "echo node001; echo node002", "scontrol": `echo "$@" >>` + calls} {
		require.NoError(t, os.WriteFile(filepath.Join(mockDir, name), []byte("#!/bin/sh\n"+script+"\n"), 0o700))
	}
	t.Setenv("PATH", mockDir+":"+os.Getenv("PATH"))
	settings := command.Settings{Command: []string{"../../packaging/drain-slurm-node"}, MaxPerHour: 100}
	receiver, err := command.NewReceiver(settings, time.Now)
	require.NoError(t, err)
	for _, hosts := range [][]string{nil, {"--all"}, {"a;b"}, {"ALL"}, {"node[001-002]"}, {"node001,node002"}, {"node001", "node002"}} {
		require.ErrorContains(t, send(t, receiver, sinktest.NewCriticalAlert(setHosts(hosts...))), "not draining", hosts)
	}
	require.NoError(t, send(t, receiver, sinktest.NewCriticalAlert(setHosts("node002.cluster.test"))))
	text, err := os.ReadFile(calls)
	require.NoError(t, err)
	assert.Equal(t, "update NodeName=node002 State=DRAIN Reason=monitord slow_rank a1\n", string(text))
}
