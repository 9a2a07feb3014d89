package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/daemon"
	"monitord/internal/hosts"
	"monitord/internal/servertest"
)

// newRecordingCommand returns a [[command]] table whose program records its argument count, job and hosts.
func newRecordingCommand(t *testing.T) (table string, readOutput func() string) {
	t.Helper()
	output := writeFile(t, filepath.Join(t.TempDir(), "output"), "")
	table = fmt.Sprintf("[[command]]\ncommand = ['sh', '-c', 'echo $# \"$MONITORD_JOB\" \"$MONITORD_HOSTS\" >>$0', %q]\n", output)
	return table, func() string {
		text, err := os.ReadFile(output)
		require.NoError(t, err)
		return string(text)
	}
}

func TestOnCall_PageSilenceRestartHostsAndCommand(t *testing.T) {
	t.Parallel()
	for _, host := range []string{"--all", "a;b"} {
		t.Run(host, func(t *testing.T) {
			t.Parallel()
			root := t.TempDir()
			// The control socket's path exceeds the limit of sun_path.
			state := filepath.Join(t.TempDir(), strings.Repeat("state", 25))
			url, pageCount := newWebhookReceiver(t)
			table, readOutput := newRecordingCommand(t)
			file := writeConfig(t, fmt.Sprintf("dirs = [%q]\nstate_dir = %q\nhost = %q\n%s[[webhook]]\nurl = %q", root, state, host, table, url))
			d := startDaemon(t, "run", "--config", file)
			writeLiveIncident(t, filepath.Join(root, "first"))
			d.waitUntil("a page and the command", func() bool { return pageCount.Load() > 0 && readOutput() != "" })
			mustSucceed(t, "silence", "add", "--config", file, "--host="+host, "--for", "2d", "--comment", "new card")
			d.stop()

			d = startDaemon(t, "run", "--config", file)
			writeLiveIncident(t, filepath.Join(root, "second"))
			d.waitForAlert(alert.SlowRank)
			assert.Regexp(t, `(?s)job second.*`+host+` was at fault in 2 jobs this week.*silenced`,
				mustSucceed(t, "alerts", "--config", file, "--job", "sec*"))
			assert.Regexp(t, `(?m)^`+host+` +2 +2 +2 +2 .*2 slow_rank`, mustSucceed(t, "hosts", "--config", file))
			_, body := d.get("/api/v1/hosts")
			assert.Positive(t, decode[hosts.Document](t, body).Hosts[0].LostSeconds)
			d.stop()
			assert.EqualValues(t, 1, pageCount.Load())
			assert.Equal(t, "0 first "+host+"\n", readOutput())

			d = startDaemon(t, "run", "--config", file)
			assert.Contains(t, mustSucceed(t, "silence", "--config", file), "new card")
			list := decode[daemon.SilenceList](t, mustSucceed(t, "silence", "list", "--json", "--config", file))
			mustSucceed(t, "silence", "remove", list.Silences[0].ID, "--config", file)
			d.waitUntil("the page that was silenced", func() bool { return pageCount.Load() == 2 })
			d.stop()
		})
	}
}

// nobody is the uid and the gid of the second local user.
const nobody = 65534

// executeAsNobody runs a command as the second local user.
func executeAsNobody(t *testing.T, args ...string) *process {
	t.Helper()
	p := prepare(t, args...)
	p.cmd.Dir = "/"
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	p.launch().waitForExit()
	return p
}

// getAsNobody returns the status code and the body that the second local user gets from url.
func getAsNobody(t *testing.T, url string) string {
	t.Helper()
	p := prepare(t)
	// The test binary is in a private directory, which the descriptor's path bypasses.
	p.cmd.Path, p.cmd.Args, p.cmd.Dir = "/proc/self/exe", []string{"e2e", getCommand, url}, "/"
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	require.Zero(t, p.launch().waitForExit(), "%s", &p.stderr)
	return p.stdout.String()
}

// getCommand, followed by a URL, makes the test program an HTTP client.
const getCommand = "http-get"

func printResponse(url string) {
	response, err := http.Get(url)
	if err != nil {
		panic(err)
	}
	defer response.Body.Close()
	_ = response.Write(os.Stdout)
}

func TestAccess_OtherLocalUserGetsNoJobDataUntilGroupIsAllowed(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can act as a second user")
	}
	t.Parallel()
	state, file := t.TempDir(), writeConfig(t, "")
	d := startDaemon(t, "run", writeJob(t, newThrottledJob(4)), "--state-dir", state, "--config", file)
	d.waitForSteps(4)
	for _, path := range []string{"/", "/api/v1/report", "/api/v1/status", "/api/v1/hosts", "/api/v1/alerts", "/metrics/../api/v1/report"} {
		response := getAsNobody(t, d.getURL()+path)
		assert.Regexp(t, `(?s)^HTTP/1.1 403 .*allowed_group`, response, path)
		assert.NotContains(t, response, "llama")
	}
	for _, path := range []string{"/metrics", "/healthz"} {
		assert.Regexp(t, `^HTTP/1.1 200 `, getAsNobody(t, d.getURL()+path), path)
	}
	address := strings.TrimPrefix(d.getURL(), "http://")
	assert.Contains(t, executeAsNobody(t, "status", "--listen", address).stderr.String(), "access denied for uid 65534: use sudo")

	writeFile(t, file, fmt.Sprintf("allowed_group = '%d'", nobody))
	d.signal(syscall.SIGHUP)
	d.waitForLog("reloaded")
	assert.Contains(t, executeAsNobody(t, "status", "--listen", address).stdout.String(), "llama")

	for _, path := range []string{filepath.Dir(state), state} {
		require.NoError(t, os.Chmod(path, 0o755))
	}
	assert.Contains(t, executeAsNobody(t, "silence", "add", "--job", "*", "--state-dir", state).stderr.String(), "permission denied")
}

func TestTLS_ClientCommandsPinTheCertificate(t *testing.T) {
	t.Parallel()
	state := t.TempDir()
	certFile, keyFile, err := servertest.WriteCertificate(t.TempDir())
	require.NoError(t, err)
	d := start(t, "run", t.TempDir(), "--state-dir", state, "--listen", "127.0.0.1:0",
		"--listen-cert-file", certFile, "--listen-key-file", keyFile)
	address := d.waitForLog(`serving .*https://([0-9.:]+)`)
	assert.Contains(t, mustSucceed(t, "status", "--state-dir", state), "https://"+address)
	mustSucceed(t, "hosts", "--listen", address, "--listen-cert-file", certFile)
	assert.Contains(t, execute(t, "hosts", "--listen", address).stderr.String(), "--listen-cert-file")

	otherCertFile, _, err := servertest.WriteCertificate(t.TempDir())
	require.NoError(t, err)
	assert.Contains(t, execute(t, "hosts", "--listen", address, "--listen-cert-file", otherCertFile).stderr.String(), "certificate differs")
}

func TestReload_FailureAppliesNothing(t *testing.T) {
	t.Parallel()
	file := writeConfig(t, "")
	d := startDaemon(t, "run", t.TempDir(), "--config", file)
	token := writeFile(t, filepath.Join(t.TempDir(), "token"), "s3cret")
	writeFile(t, file, fmt.Sprintf("listen_token_file = %q\nbaseline = '/no/baseline'", token))
	d.signal(syscall.SIGHUP)
	d.waitForLog("keeping the old configuration.*/no/baseline")
	code, _ := d.get("/api/v1/status")
	assert.Equal(t, http.StatusOK, code)
}
