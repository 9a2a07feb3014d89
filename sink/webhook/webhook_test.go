package webhook_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"go.uber.org/goleak"

	"monitord/internal/alert"
	"monitord/sink"
	"monitord/sink/internal/sinktest"
	"monitord/sink/webhook"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func newReceivers(t *testing.T, webhooks ...webhook.Settings) (receivers []sink.Receiver) {
	t.Helper()
	for _, settings := range webhooks {
		receiver, err := webhook.NewReceiver(settings)
		require.NoError(t, err)
		receivers = append(receivers, receiver)
	}
	return receivers
}

func listNotifications(t *testing.T, s *sinktest.Server) (notifications []string) {
	t.Helper()
	for _, body := range s.Bodies() {
		var a alert.Alert
		require.NoError(t, json.Unmarshal([]byte(body), &a))
		notifications = append(notifications, fmt.Sprint(a.ID, " ", a.Severity, " ", a.State))
	}
	return notifications
}

func TestWebhook_DefaultSendsLiveCriticalAlertsOnce(t *testing.T) {
	server := sinktest.NewServer(t, nil)
	notifier := sinktest.NewEnv(t).StartNotifier(newReceivers(t, webhook.Settings{URL: server.URL})...)
	old := sinktest.NewAlert("old", alert.Critical, func(a *alert.Alert) { a.Historic = true })
	notifier.Deliver(sinktest.NewCriticalAlert(), old, sinktest.NewAlert("mild", alert.Warning), sinktest.NewAlert("hint", alert.Info), sinktest.NewAlert("worse", alert.Warning))
	expected, err := json.Marshal(sinktest.NewCriticalAlert())
	require.NoError(t, err)
	require.Equal(t, []string{string(expected)}, server.Bodies())

	notifier.Stop()
	notifier = notifier.StartNotifier(newReceivers(t, webhook.Settings{URL: server.URL})...)
	notifier.Deliver(sinktest.NewCriticalAlert(), sinktest.NewAlert("worse", alert.Critical), sinktest.Resolve(old), sinktest.Resolve(sinktest.NewAlert("mild", alert.Warning)))
	notifier.Deliver(sinktest.Resolve(sinktest.NewCriticalAlert()), sinktest.NewAlert("brief", alert.Critical), sinktest.Resolve(sinktest.NewAlert("brief", alert.Critical)))
	notifier.ResolveJob("llama-70b", notifier.Now)
	notifier.Deliver()
	require.Equal(t, []string{
		"a1 critical firing", "worse critical firing", "a1 critical resolved",
		"brief critical firing", "brief critical resolved", "worse critical resolved",
	}, listNotifications(t, server))
	notifier.RequireNoState()
}

func TestWebhook_FiltersAndIndependentQueues(t *testing.T) {
	hangs, team, dead := sinktest.NewServer(t, nil), sinktest.NewServer(t, nil), sinktest.NewServer(t, sinktest.RejectAll(http.StatusBadGateway, ""))
	notifier := sinktest.NewEnv(t).StartNotifier(newReceivers(t,
		webhook.Settings{Name: "dead", URL: dead.URL},
		webhook.Settings{Name: "hangs", URL: hangs.URL, Filter: sink.Filter{Kinds: []alert.Kind{alert.Hang}}},
		webhook.Settings{Name: "team", URL: team.URL, Filter: sink.Filter{Jobs: []string{"team[1]/*"}, MinSeverity: alert.Warning}},
	)...)
	notifier.Commit(
		sinktest.NewAlert("hang", alert.Critical, func(a *alert.Alert) { a.Kind = alert.Hang }),
		sinktest.NewAlert("theirs", alert.Warning, func(a *alert.Alert) { a.Job = "team[1]/project/run" }),
		sinktest.NewCriticalAlert())
	sinktest.WaitUntil(t, func() bool { return hangs.RequestCount() == 1 && team.RequestCount() == 1 && dead.RequestCount() > 1 })
	dead.AcceptAll()
	notifier.Deliver()
	require.Equal(t, []string{"hang critical firing"}, listNotifications(t, hangs))
	require.Equal(t, []string{"theirs warning firing"}, listNotifications(t, team))
	require.Equal(t, []string{"hang critical firing", "a1 critical firing"}, listNotifications(t, dead))
}

func TestWebhook_NotifiedWhenSilenceExpires(t *testing.T) {
	server := sinktest.NewServer(t, nil)
	notifier := sinktest.NewEnv(t).StartNotifier(newReceivers(t, webhook.Settings{URL: server.URL})...)
	notifier.Deliver(sinktest.NewAlert("before", alert.Critical))
	notifier.Silences.Configure([]sink.Silence{{Host: "node0*", Until: notifier.Now.Add(time.Hour)}})
	notifier.Deliver(sinktest.NewCriticalAlert(), sinktest.NewAlert("within", alert.Critical))
	notifier.Deliver(sinktest.Resolve(sinktest.NewAlert("within", alert.Critical)), sinktest.Resolve(sinktest.NewAlert("before", alert.Critical)))
	require.True(t, notifier.Silences.IsSilenced(new(sinktest.NewCriticalAlert()), notifier.Now))

	notifier.Now = notifier.Now.Add(time.Hour)
	notifier.Deliver()
	require.False(t, notifier.Silences.IsSilenced(new(sinktest.NewCriticalAlert()), notifier.Now))
	require.Equal(t, []string{"before critical firing", "before critical resolved", "a1 critical firing"}, listNotifications(t, server))
}

func TestWebhook_AddedAndRemovedAtRuntime(t *testing.T) {
	gone, added := sinktest.NewServer(t, sinktest.RejectAll(http.StatusNotFound, "")), sinktest.NewServer(t, nil)
	notifier := sinktest.NewEnv(t).StartNotifier(newReceivers(t, webhook.Settings{Name: "gone", URL: gone.URL})...)
	notifier.Commit(sinktest.NewCriticalAlert())
	_, err := webhook.NewReceiver(webhook.Settings{URLFile: t.TempDir() + "/missing"})
	require.ErrorContains(t, err, "url_file")
	require.EqualValues(t, 1, notifier.Status()[0].Waiting)

	notifier.SetReceivers(newReceivers(t, webhook.Settings{URL: added.URL}))
	notifier.Deliver()
	require.Equal(t, []string{"a1 critical firing"}, listNotifications(t, added))
	require.Contains(t, notifier.LogText(), "no longer configured")
	for _, queue := range notifier.Outbox.Stats() {
		require.Zero(t, queue.Items, queue.Name)
	}
}

func TestWebhook_SkipsRejectedNotificationAndRedactsURL(t *testing.T) {
	server := sinktest.NewServer(t, func(w http.ResponseWriter, r *http.Request, body string) bool {
		assert.Equal(t, "Bearer hidden-token", r.Header.Get("Authorization"))
		return strings.Contains(body, `"bad"`) && sinktest.RejectAll(http.StatusBadRequest, "cannot POST "+r.RequestURI+r.Header.Get("Authorization"))(w, r, body)
	})
	notifier := sinktest.NewEnv(t).StartNotifier(newReceivers(t, webhook.Settings{
		URLFile: sinktest.WriteSecretFile(t, server.URL+"/services/hidden-path?key=hidden-query\n"), TokenFile: sinktest.WriteSecretFile(t, "hidden-token"),
	})...)
	notifier.Deliver(sinktest.NewAlert("bad", alert.Critical), sinktest.NewCriticalAlert())
	require.Equal(t, []string{"a1 critical firing"}, listNotifications(t, server))
	require.EqualValues(t, 1, notifier.Status()[0].Rejected)

	server.Close()
	notifier.Commit(sinktest.Resolve(sinktest.NewCriticalAlert()))
	sinktest.WaitUntil(t, func() bool { return notifier.Status()[0].Error != "" })
	require.Contains(t, notifier.LogText(), "cannot POST")
	require.NotContains(t, notifier.LogText()+fmt.Sprint(notifier.Status()), "hidden")
}

func TestSlack_EscapesMarkup(t *testing.T) {
	server := sinktest.NewServer(t, nil)
	notifier := sinktest.NewEnv(t).StartNotifier(newReceivers(t, webhook.Settings{URL: server.URL, Format: "slack"})...)
	notifier.Deliver(sinktest.NewCriticalAlert(func(a *alert.Alert) { a.Job = "<!channel> & *co*" }))
	var message map[string]any
	require.NoError(t, json.Unmarshal([]byte(server.Bodies()[0]), &message))
	require.Contains(t, message["text"], "CRITICAL slow_rank  job &lt;!channel&gt; &amp; *co*  rank 13")
	require.Equal(t, false, message["mrkdwn"])
}
