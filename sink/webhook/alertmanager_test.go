package webhook_test

import (
	"encoding/json"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/servertest"
	"monitord/sink"
	"monitord/sink/internal/sinktest"
	"monitord/sink/webhook"
)

type alertmanager struct {
	t         *testing.T
	addr, dir string
	process   *servertest.Process
}

type alertmanagerAlert struct {
	Labels, Annotations map[string]string
	StartsAt, EndsAt    time.Time
}

func startAlertmanager(t *testing.T) *alertmanager {
	t.Helper()
	if _, err := exec.LookPath("prometheus-alertmanager"); err != nil {
		t.Skip("prometheus-alertmanager is not installed")
	}
	m := &alertmanager{t: t, dir: t.TempDir()}
	var err error
	m.addr, err = servertest.FreeAddr()
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(m.dir, "config.yml"), []byte("route: {receiver: none}\nreceivers: [{name: none}]\n"), 0o600))
	m.start()
	t.Cleanup(func() { m.process.Kill() })
	return m
}

func (m *alertmanager) start() {
	process, err := servertest.Start(filepath.Join(m.dir, "log"), func() bool { return m.get(new([]alertmanagerAlert)) == nil },
		"prometheus-alertmanager", "--config.file", filepath.Join(m.dir, "config.yml"), "--storage.path", m.dir,
		"--web.listen-address", m.addr, "--cluster.listen-address=")
	require.NoError(m.t, err)
	m.process = process
}

func (m *alertmanager) get(alerts *[]alertmanagerAlert) error {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get("http://" + m.addr + "/api/v2/alerts")
	if err != nil {
		return err
	}
	defer response.Body.Close()
	return json.NewDecoder(response.Body).Decode(alerts)
}

func (m *alertmanager) listFiring() (alerts []alertmanagerAlert) {
	require.NoError(m.t, m.get(&alerts))
	return alerts
}

func TestAlertmanager_AlertSurvivesRestartsUntilResolved(t *testing.T) {
	t.Parallel()
	manager := startAlertmanager(t)
	settings := webhook.Settings{URL: "http://" + manager.addr, Format: "alertmanager", Filter: sink.Filter{MinSeverity: alert.Warning}}
	notifier := sinktest.NewEnv(t).StartNotifier(newReceivers(t, settings)...)
	notifier.Deliver(sinktest.NewAlert("a1", alert.Warning))
	require.Len(t, manager.listFiring(), 1)

	notifier.Now = time.Now()
	notifier.Deliver(sinktest.NewCriticalAlert())
	first := manager.listFiring()
	require.Len(t, first, 1, "the warning has ended")
	require.Equal(t, map[string]string{
		"alertname": "monitord_slow_rank", "id": "a1", "job": "llama-70b", "kind": "slow_rank", "severity": "critical", "subject": "rank 13",
	}, first[0].Labels)
	require.Equal(t, "node001", first[0].Annotations["hosts"])

	// Alertmanager loses its alerts when it restarts.
	manager.process.Kill()
	manager.start()
	notifier.Now = notifier.Now.Add(15 * time.Second)
	notifier.Deliver()
	renewed := manager.listFiring()
	require.Len(t, renewed, 1)
	require.True(t, renewed[0].EndsAt.After(first[0].EndsAt))

	notifier.Stop()
	notifier = notifier.StartNotifier(newReceivers(t, settings)...)
	notifier.Deliver()
	again := manager.listFiring()
	require.Len(t, again, 1)
	require.Equal(t, first[0].StartsAt, again[0].StartsAt)
	require.EqualValues(t, 1, notifier.Status()[0].Delivered)

	notifier.Deliver(sinktest.Resolve(sinktest.NewCriticalAlert()))
	require.Empty(t, manager.listFiring())

	require.NoError(t, webhook.SendTestNotification(t.Context(), settings))
	require.Contains(t, manager.listFiring()[0].Annotations["description"], "test page")
}

func TestAlertmanager_ResendsDoNotAccumulateDuringOutage(t *testing.T) {
	server := sinktest.NewServer(t, sinktest.RejectAll(http.StatusServiceUnavailable, ""))
	notifier := sinktest.NewEnv(t).StartNotifier(newReceivers(t, webhook.Settings{URL: server.URL, Format: "alertmanager"})...)
	notifier.Commit(sinktest.NewCriticalAlert())
	for range 10 {
		notifier.Now = notifier.Now.Add(time.Minute)
		notifier.Commit()
	}
	require.EqualValues(t, 1, notifier.Status()[0].Waiting)
}
