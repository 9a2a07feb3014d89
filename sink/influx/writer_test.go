package influx_test

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"go.uber.org/goleak"

	"monitord/internal/influxtest"
	"monitord/internal/store"
	"monitord/sink/delivery"
	"monitord/sink/influx"
	"monitord/sink/internal/sinktest"
)

func TestMain(m *testing.M) {
	os.Unsetenv("INFLUX_TOKEN")
	os.Unsetenv("CREDENTIALS_DIRECTORY")
	goleak.VerifyTestMain(m)
}

type writer struct {
	*sinktest.Env
	*influx.Writer
}

func newSettings(url string) influx.Settings {
	settings := influx.DefaultSettings()
	settings.URL = url
	return settings
}

func newWriter(env *sinktest.Env, settings influx.Settings) writer {
	env.TB.Helper()
	w, err := influx.NewWriter(settings, env.Outbox, env.Log)
	require.NoError(env.TB, err)
	return writer{env, w}
}

func startWriter(t *testing.T, settings influx.Settings) writer {
	t.Helper()
	w := newWriter(sinktest.NewEnv(t), settings)
	w.Start(w.Run)
	return w
}

func (w writer) commit(alerts, points string) {
	var batch store.Batch
	w.Enqueue(&batch, []byte(alerts), []byte(points))
	require.NoError(w.TB, w.Outbox.Commit(&batch))
}

func (w writer) waitForDelivery() {
	w.TB.Helper()
	sinktest.WaitUntil(w.TB, func() bool { return w.Status().Waiting == 0 })
}

func (w writer) waitForError(text string) {
	w.TB.Helper()
	sinktest.WaitUntil(w.TB, func() bool { return strings.Contains(w.Status().Error, text) })
}

func makeStepLines(from, to int) string {
	var lines strings.Builder
	for i := from; i < to; i++ {
		fmt.Fprintf(&lines, "step,job=llama step=%di %d\n", i, 1700000000_000000000+i)
	}
	return lines.String()
}

func countStored(t *testing.T, server *influxtest.Server) int {
	t.Helper()
	points, err := server.Points("step")
	require.NoError(t, err)
	return len(points)
}

// getAcceptedLines returns the lines that a receiver accepted, without probes.
func getAcceptedLines(s *sinktest.Server) string {
	return strings.Join(slices.DeleteFunc(s.Bodies(), func(body string) bool { return strings.Contains(body, "scope=probe") }), "")
}

func TestWriter_OutageAndRestartLoseNoPoint(t *testing.T) {
	t.Parallel()
	server := influxtest.New(t, influxtest.Options{})
	w := newWriter(sinktest.NewEnv(t), newSettings(server.URL))
	stop := w.Start(w.Run)
	w.commit("", makeStepLines(0, 100))
	w.waitForDelivery()

	server.Stop()
	w.commit("", makeStepLines(100, 20_000))
	w.waitForError("refused")
	stop()
	w = newWriter(w.Env, newSettings(server.URL+"/"))
	w.Start(w.Run)
	w.waitForError("refused")
	require.EqualValues(t, 19_900, w.Status().Waiting)

	require.NoError(t, server.Start())
	w.waitForDelivery()
	require.Equal(t, 20_000, countStored(t, server))
	require.Equal(t, delivery.Status{Name: "influxdb", Delivered: 19_900}, w.Status())
	require.Equal(t, 3, w.Logs.Len(), "each run Logs its failure once, and the second its recovery:\n%s", w.LogText())
}

func TestWriter_Version1SkipsOnlyRejectedPoints(t *testing.T) {
	t.Parallel()
	server := influxtest.New(t, influxtest.Options{MaxBody: 5000})
	_, err := server.Query("CREATE RETENTION POLICY week ON monitord DURATION 7d REPLICATION 1")
	require.NoError(t, err)
	require.NoError(t, server.Write([]byte("other n=1i 1700000000000000000\n")))
	w := startWriter(t, newSettings(server.URL))
	for i, bad := range []string{"other n=0.5 1700000000000000001", "step,job= step=1i 1", "other n=NaN 1", `other s="` + strings.Repeat("x", 6000) + `" 1`} {
		w.commit("", makeStepLines(i*400, i*400+300)+bad+"\n"+makeStepLines(i*400+300, i*400+400))
		w.waitForDelivery()
		require.Equal(t, (i+1)*400, countStored(t, server))
		require.EqualValues(t, i+1, w.Status().Rejected)
	}
	require.Contains(t, w.LogText(), "field type conflict")
	require.Contains(t, w.LogText(), "sample:step,job= step=1i 1")

	settings := newSettings(server.URL)
	settings.Bucket = "monitord/week"
	w = startWriter(t, settings)
	w.commit("", makeStepLines(0, 50)+fmt.Sprintf("step step=1i %d\n", time.Now().UnixNano()))
	w.waitForDelivery()
	require.Equal(t, []int64{50, 1}, []int64{w.Status().Rejected, w.Status().Delivered})
	require.Contains(t, w.Status().Rejection, "retention")
}

func TestWriter_RecoversFromWrongTokenAndMissingDatabase(t *testing.T) {
	t.Parallel()
	server := influxtest.New(t, influxtest.Options{Auth: true, TLS: true})
	settings := newSettings(server.URL)
	settings.TokenFile = sinktest.WriteSecretFile(t, "writer:wrong-password")
	require.ErrorContains(t, influx.Probe(t.Context(), settings), "certificate")

	settings.CAFile = server.CAFile
	_, err := server.Query("DROP DATABASE monitord")
	require.NoError(t, err)
	w := startWriter(t, settings)
	w.commit("", makeStepLines(0, 10))
	w.waitForError("--influx-token-file")
	require.NoError(t, os.WriteFile(settings.TokenFile, []byte("\ufeff"+server.Token+"\r\n"), 0o600))
	w.waitForError(`database "monitord" exists`)
	require.NoError(t, server.Reset())
	w.waitForDelivery()
	require.Equal(t, 10, countStored(t, server))
	require.NotContains(t, w.LogText(), "wrong-password")

	settings.TokenFile, settings.URL = "", strings.Replace(server.URL, "//", "//"+server.Token+"@", 1)
	require.NoError(t, influx.Probe(t.Context(), settings), "a user and password in the URL work too")
}

func TestWriter_BisectsAtomicallyRejectedBatch(t *testing.T) {
	t.Parallel()
	for status, statusError := range map[int]string{
		http.StatusBadRequest:            `{"error":"parsing failed for write_lp endpoint"}`,
		http.StatusUnprocessableEntity:   `{"code":"unprocessable entity","message":"schema mismatch"}`,
		http.StatusRequestEntityTooLarge: `{"code":"request too large"}`,
	} {
		server := sinktest.NewServer(t, func(w http.ResponseWriter, r *http.Request, body string) bool {
			return strings.Contains(body, "poison") && sinktest.RejectAll(status, statusError)(w, r, body)
		})
		w := startWriter(t, newSettings(server.URL))
		w.commit("", "poison a=1 1\n"+makeStepLines(0, 700)+"poison a=1 2\n"+makeStepLines(700, 1000))
		w.waitForDelivery()
		require.Equal(t, makeStepLines(0, 1000), getAcceptedLines(server))
		require.EqualValues(t, 2, w.Status().Rejected)
		require.Less(t, server.RequestCount(), 50)
	}
}

func TestWriter_Version2PartialWriteIsNotRetried(t *testing.T) {
	t.Parallel()
	server := sinktest.NewServer(t, sinktest.RejectAll(http.StatusUnprocessableEntity,
		`{"code":"unprocessable entity","message":"failure writing points to database: partial write: points beyond retention policy dropped=900"}`))
	w := startWriter(t, newSettings(server.URL))
	w.commit("", makeStepLines(0, 1000))
	w.waitForDelivery()
	require.Equal(t, 1, server.RequestCount())
	require.EqualValues(t, 900, w.Status().Rejected)
}

func TestWriter_ServerRejectingEveryWriteLosesNoPoint(t *testing.T) {
	t.Parallel()
	cases := map[string]sinktest.RejectFunc{
		"redirect to a login page": func(w http.ResponseWriter, r *http.Request, _ string) bool {
			if r.URL.Path == "/login" {
				return false
			}
			http.Redirect(w, r, "/login", http.StatusFound)
			return true
		},
		"login page": func(w http.ResponseWriter, _ *http.Request, _ string) bool {
			fmt.Fprint(w, "<!DOCTYPE html><html><body>Sign in</body></html>")
			return true
		},
	}
	for _, status := range []int{400, 401, 403, 404, 413, 422, 429, 500, 502, 503} {
		cases[fmt.Sprint(status)] = sinktest.RejectAll(status, "not now")
	}
	for name, reject := range cases {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var alertTried atomic.Bool
			server := sinktest.NewServer(t, func(w http.ResponseWriter, r *http.Request, body string) bool {
				alertTried.CompareAndSwap(false, strings.HasPrefix(body, "alert"))
				return reject(w, r, body)
			})
			w := startWriter(t, newSettings(server.URL))
			w.commit("", makeStepLines(0, 100))
			w.waitForError("HTTP")
			w.commit("alert a=1 1\n", "")
			sinktest.WaitUntil(t, alertTried.Load)
			server.AcceptAll()
			w.waitForDelivery()
			require.Equal(t, "alert a=1 1\n"+makeStepLines(0, 100), getAcceptedLines(server), "alerts overtake the backlog")
			require.Zero(t, w.Status().Rejected)
		})
	}
}

func TestWriter_ServerFailureDuringBisectionLosesNoPoint(t *testing.T) {
	t.Parallel()
	requests := 0
	server := sinktest.NewServer(t, func(w http.ResponseWriter, r *http.Request, body string) bool {
		requests++
		return requests != 2 && sinktest.RejectAll(http.StatusBadRequest, "write buffer error")(w, r, body)
	})
	w := startWriter(t, newSettings(server.URL))
	w.commit("", makeStepLines(0, 8))
	w.waitForError("write buffer error")
	server.AcceptAll()
	w.waitForDelivery()
	require.ElementsMatch(t, strings.Split(makeStepLines(0, 8), "\n"), strings.Split(getAcceptedLines(server), "\n"))
}

func TestWriter_HonorsRetryAfter(t *testing.T) {
	t.Parallel()
	for name, header := range map[string]http.Header{
		"seconds": {"Retry-After": {"1"}},
		"date":    {"Retry-After": {"Mon, 02 Jan 2006 15:04:06 GMT"}, "Date": {"Mon, 02 Jan 2006 15:04:05 GMT"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var rejectedAt time.Time
			server := sinktest.NewServer(t, func(w http.ResponseWriter, _ *http.Request, _ string) bool {
				if !rejectedAt.IsZero() {
					assert.GreaterOrEqual(t, time.Since(rejectedAt), time.Second)
					return false
				}
				rejectedAt = time.Now()
				maps.Copy(w.Header(), header)
				w.WriteHeader(http.StatusTooManyRequests)
				return true
			})
			w := startWriter(t, newSettings(server.URL))
			w.commit("", makeStepLines(0, 1))
			sinktest.WaitUntil(t, func() bool { return server.RequestCount() > 0 })
			w.commit("alert a=1 1\n", "")
			w.waitForDelivery()
			require.Equal(t, 3, server.RequestCount())
		})
	}
}

func TestWriter_DrainsAfterCancellation(t *testing.T) {
	server := sinktest.NewServer(t, nil)
	w := newWriter(sinktest.NewEnv(t), newSettings(server.URL))
	w.commit("alert a=1 1\n", makeStepLines(0, 100))
	stopped, stop := context.WithCancel(t.Context())
	stop()
	w.Run(stopped)
	require.ElementsMatch(t, []string{"alert a=1 1\n", makeStepLines(0, 100)}, server.Bodies())
}

func TestProbe_TokenPrecedenceAndRedaction(t *testing.T) {
	var seen *http.Request
	server := sinktest.NewServer(t, func(w http.ResponseWriter, r *http.Request, _ string) bool {
		_, password, _ := r.BasicAuth()
		seen = r
		http.Error(w, "unknown: "+r.Header.Get("Authorization")+password, http.StatusUnauthorized)
		return true
	})
	settings := newSettings(strings.Replace(server.URL, "//", "//me:hidden-password@", 1) + "/proxy/api/v2/write")
	settings.Org = "our org"
	requireAuthorization := func(authorization string) {
		t.Helper()
		err := influx.Probe(t.Context(), settings)
		require.ErrorContains(t, err, "401")
		require.NotContains(t, err.Error(), "hidden")
		require.Equal(t, authorization, seen.Header.Get("Authorization"))
	}
	requireAuthorization("Basic bWU6aGlkZGVuLXBhc3N3b3Jk")
	require.Equal(t, "/proxy/api/v2/write?bucket=monitord&org=our+org&precision=ns", seen.RequestURI)
	require.NotContains(t, settings.Address(), "hidden")

	credentials := t.TempDir()
	t.Setenv("CREDENTIALS_DIRECTORY", credentials)
	requireAuthorization("Basic bWU6aGlkZGVuLXBhc3N3b3Jk")
	require.NoError(t, os.WriteFile(filepath.Join(credentials, "influx-token"), []byte("hidden-1\n"), 0o600))
	requireAuthorization("Token hidden-1")
	t.Setenv("INFLUX_TOKEN", "hidden-2")
	requireAuthorization("Token hidden-2")
	settings.TokenFile = sinktest.WriteSecretFile(t, "\xff\xfeh\x00i\x00d\x00d\x00e\x00n\x00\r\x00\n\x00")
	requireAuthorization("Token hidden")

	for content, expected := range map[string]string{"": "is empty", "hidden\nhidden": "on one line"} {
		settings.TokenFile = sinktest.WriteSecretFile(t, content)
		err := influx.Probe(t.Context(), settings)
		require.ErrorContains(t, err, expected)
		require.NotContains(t, err.Error(), "hidden")
	}
}

func TestSettings_InvalidURLIsNotQuoted(t *testing.T) {
	for _, url := range []string{"localhost:8086", "ftp://me:hidden@db", "http://me:hid/den@db", "http://db?p=hidden"} {
		err := newSettings(url).Validate()
		require.ErrorContains(t, err, "url must")
		require.NotContains(t, err.Error(), "hid")
	}
}
