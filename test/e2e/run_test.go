package e2e

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/daemon"
	"monitord/internal/influxtest"
	"monitord/internal/sim"
)

func TestRun_LateDirectoryReachesInfluxDB(t *testing.T) {
	t.Parallel()
	influx, dir, state := influxtest.New(t, influxtest.Options{Auth: true}), newJobDir(t), t.TempDir()
	d := startDaemon(t, "INFLUX_TOKEN="+influx.Token, "run", dir, "--state-dir", state, "--influx-url", influx.URL, "--influx-bucket", influxtest.Bucket)
	d.waitForLog(regexp.QuoteMeta(dir) + ": .*waiting")

	require.NoError(t, newThrottledJob(30).Write(dir))
	assert.Equal(t, []int{faultyRank}, d.waitForAlert(alert.SlowRank).Ranks)
	assert.Equal(t, 8, d.waitForSteps(30).Ranks)
	d.waitUntil("the points", func() bool {
		return len(queryPoints(t, influx, "step")) == 8*30 && len(queryPoints(t, influx, "alert")) > 0 && len(queryPoints(t, influx, "monitord")) > 0
	})

	outputText := mustSucceed(t, "status", "--state-dir", state)
	assert.Regexp(t, `(?s)influxdb.*llama`, outputText)
	assert.Contains(t, mustSucceed(t, "status", "--listen", strings.TrimPrefix(d.getURL(), "http://")), "llama")
	for _, path := range []string{"/", "/healthz", "/metrics", "/api/v1/status"} {
		code, body := d.get(path)
		assert.Equal(t, http.StatusOK, code, path)
		outputText += body
	}
	assert.Contains(t, outputText, "monitord_read_bytes_total")
	d.stop()
	assert.NotContains(t, outputText+d.stderr.String(), influx.Token)
}

func TestRun_StopFlushesOpenWindowsAndRestartCompletesThem(t *testing.T) {
	t.Parallel()
	influx, dir := influxtest.New(t, influxtest.Options{}), newJobDir(t)
	args := append([]string{"run", dir, "--state-dir", t.TempDir()}, influxFlags(influx)...)
	w := sim.Job{DP: 2, Steps: 20}.NewWriter(dir)
	writeSteps(t, w, 10)
	d := startDaemon(t, args...)
	d.waitForSteps(9)
	d.stop()
	early := queryPoints(t, influx, "comm_op")
	require.NotEmpty(t, early)

	writeSteps(t, w, 10)
	d = startDaemon(t, args...)
	d.waitForSteps(20)
	d.stop()
	reference := influxtest.New(t, influxtest.Options{})
	d = startDaemon(t, append([]string{"run", dir}, influxFlags(reference)...)...)
	d.waitForSteps(20)
	d.stop()
	assert.Equal(t, queryPoints(t, reference, "comm_op"), queryPoints(t, influx, "comm_op"))
	assert.NotEqual(t, early, queryPoints(t, influx, "comm_op"))
}

func TestMetrics_PassPromtool(t *testing.T) {
	promtool, err := exec.LookPath("promtool")
	if err != nil {
		t.Skip("promtool is not installed")
	}
	dir := filepath.Join(t.TempDir(), "a \"job\"\\ \xff")
	writeSteps(t, newThrottledJob(40).NewWriter(dir), 30)
	d := startDaemon(t, "run", filepath.Dir(dir))
	d.waitForAlert(alert.SlowRank)
	var body string
	d.waitUntil("the alert's metric", func() bool {
		_, body = d.get("/metrics")
		return strings.Contains(body, `kind="slow_rank"`)
	})
	lint := exec.CommandContext(t.Context(), promtool, "check", "metrics")
	lint.Stdin = strings.NewReader(body)
	out, err := lint.CombinedOutput()
	require.NoError(t, err, "%s", out)
	assert.Empty(t, string(out))
}

func writeSteps(t *testing.T, w *sim.Writer, steps int) {
	t.Helper()
	for range steps {
		w.Next()
	}
	require.NoError(t, w.Err())
}

func TestRun_LockedStateDirectory(t *testing.T) {
	dir, state := t.TempDir(), t.TempDir()
	startDaemon(t, "run", dir, "--state-dir", state)
	second := execute(t, "run", dir, "--state-dir", state, "--listen", "127.0.0.1:0")
	assert.Equal(t, 1, second.waitForExit())
	assert.Contains(t, second.stderr.String(), "in use by another monitord")
	mustSucceed(t, "status", "--state-dir", state)
}

func TestRun_RestartResumesFromOffsets(t *testing.T) {
	t.Parallel()
	dir, state := newJobDir(t), t.TempDir()
	w := newThrottledJob(40).NewWriter(dir)
	writeSteps(t, w, 32)
	d := startDaemon(t, "run", dir, "--state-dir", state)
	d.waitForSteps(31)
	fired := d.waitForAlert(alert.SlowRank)
	first := d.getBytesRead()
	d.stop()

	d = startDaemon(t, "run", dir, "--state-dir", state)
	assert.Equal(t, fired.ID, requireOneAlert(t, d.waitForSteps(31)).ID)
	writeSteps(t, w, 2)
	d.waitForSteps(33)
	assert.Less(t, d.getBytesRead(), first/3)
	d.stop()
	assert.Empty(t, d.getPrintedAlerts())
}

// getBytesRead returns how much the daemon has read since it started.
func (p *process) getBytesRead() (n int64) {
	p.t.Helper()
	p.waitUntil("a count of bytes", func() bool {
		_, body := p.get("/api/v1/status")
		n = decode[daemon.Status](p.t, body).ReadBytes
		return n > 0
	})
	return n
}

func TestRun_CorruptStateIsRenamedAndReported(t *testing.T) {
	dir, state := writeJob(t, newThrottledJob(10)), t.TempDir()
	writeFile(t, filepath.Join(state, "state.db"), strings.Repeat("damage", 1000))
	d := startDaemon(t, "run", dir, "--state-dir", state)
	d.waitForLog("renamed to")
	assert.Contains(t, mustSucceed(t, "status", "--state-dir", state), "renamed to")
	d.waitForSteps(10)
}

// notifySocket is a mock of systemd's notification socket.
type notifySocket struct {
	path     string
	received output
}

func newNotifySocket(t *testing.T) *notifySocket {
	t.Helper()
	s := &notifySocket{path: fmt.Sprintf("@monitord-test-%d-%s", os.Getpid(), t.Name())}
	conn, err := net.ListenPacket("unixgram", s.path)
	require.NoError(t, err)
	closed := make(chan struct{})
	go func() {
		defer close(closed)
		for buffer := make([]byte, 4096); ; {
			n, _, err := conn.ReadFrom(buffer)
			if err != nil {
				return
			}
			_, _ = s.received.Write(append(buffer[:n], '\n'))
		}
	}()
	t.Cleanup(func() {
		_ = conn.Close()
		<-closed
	})
	return s
}

func (s *notifySocket) waitForNotice(p *process, notice string, times int) {
	p.t.Helper()
	p.waitUntil(notice, func() bool { return strings.Count(s.received.String(), notice) >= times })
}

// newWebhookReceiver counts the pages that it gets.
func newWebhookReceiver(t *testing.T) (url string, pages *atomic.Int32) {
	t.Helper()
	pages = new(atomic.Int32)
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { pages.Add(1) }))
	t.Cleanup(server.Close)
	return server.URL, pages
}

func TestRun_SystemdNotifications(t *testing.T) {
	t.Parallel()
	systemd, state := newNotifySocket(t), t.TempDir()
	first, added := writeJob(t, sim.Job{DP: 2, Steps: 5}), filepath.Join(t.TempDir(), "added")
	writeSteps(t, newThrottledJob(40).NewWriter(added), 35)
	file := writeConfig(t, fmt.Sprintf("dirs = [%q]", first))
	d := startDaemon(t, "NOTIFY_SOCKET="+systemd.path, "WATCHDOG_USEC=1000000", "STATE_DIRECTORY="+state, "run", "--config", file)
	systemd.waitForNotice(d, "READY=1", 1)
	systemd.waitForNotice(d, "WATCHDOG=1", 3)
	assert.FileExists(t, filepath.Join(state, "state.db"))

	writeFile(t, file, "dirs = 7")
	d.signal(syscall.SIGHUP)
	d.waitForLog("keeping the old configuration.*line 1")
	systemd.waitForNotice(d, "READY=1", 2)
	d.waitForSteps(5)

	url, pages := newWebhookReceiver(t)
	writeFile(t, file, fmt.Sprintf("dirs = [%q, %q]\n[[webhook]]\nurl = %q\nmin_severity = 'warning'", first, added, url))
	d.signal(syscall.SIGHUP)
	systemd.waitForNotice(d, "RELOADING=1", 2)
	systemd.waitForNotice(d, "READY=1", 3)
	assert.Equal(t, "added", d.waitForAlert(alert.SlowRank).Job)
	d.waitUntil("a page", func() bool { return pages.Load() > 0 })

	d.stop()
	require.Eventually(t, func() bool { return strings.Contains(systemd.received.String(), "STOPPING=1") }, testTimeout, time.Millisecond)
}

func TestRun_HistoricHang(t *testing.T) {
	t.Parallel()
	dir, yesterday := newJobDir(t), time.Now().Add(-24*time.Hour)
	require.NoError(t, sim.Job{DP: 4, Steps: 30, Faults: []sim.Fault{{Kind: sim.Hang, Ranks: []int{2}, From: 20}}}.Write(dir))
	require.NoError(t, filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
		return errors.Join(err, os.Chtimes(path, yesterday, yesterday))
	}))
	hang := startDaemon(t, "run", dir, "--hang-after", "1s").waitForAlert(alert.Hang)
	assert.Equal(t, []int{2}, hang.Ranks)
	assert.True(t, hang.Historic)
}

func TestRun_InactivityIsHangOnlyIfSchedulerReportsRunning(t *testing.T) {
	t.Parallel()
	root := t.TempDir()
	for _, name := range []string{"running", "cancelled"} {
		writeSteps(t, sim.Job{DP: 4, Steps: 30}.NewWriter(filepath.Join(root, name)), 20)
	}
	file := writeConfig(t, "hang-after = '1s'\n[scheduler]\nevery = '200ms'\ncommand = ['test', '{job}', '=', 'running']")
	d := startDaemon(t, "run", root, "--config", file)
	d.waitForAlert(alert.Hang)
	d.stop()
	for _, a := range excludeInfo(d.getPrintedAlerts()) {
		assert.Equal(t, "running", a.Job, a.Summary)
	}
}

func TestCheck_PreviewsJobsAndProbesReceivers(t *testing.T) {
	t.Parallel()
	influx, dir := influxtest.New(t, influxtest.Options{}), writeJob(t, newThrottledJob(4))
	url, pages := newWebhookReceiver(t)
	file := writeConfig(t, fmt.Sprintf("dirs = [%q]\ninflux-url = %q\n[[webhook]]\nurl = %q", dir, influx.URL, url))

	assert.Regexp(t, `(?s)llama.*8 ranks.*InfluxDB`, mustSucceed(t, "check", "--config", file))
	assert.Zero(t, pages.Load())
	mustSucceed(t, "check", "--config", file, "--test-page")
	assert.EqualValues(t, 1, pages.Load())

	for _, args := range [][]string{{"--influx-bucket", "absent"}, {filepath.Join(dir, "absent")}} {
		p := execute(t, append([]string{"check", "--config", file}, args...)...)
		assert.Equal(t, 1, p.waitForExit())
		assert.Regexp(t, "FAIL.*absent", p.stdout.String())
	}
}

func TestRun_TokenProtectsHTTP(t *testing.T) {
	state, token := t.TempDir(), writeFile(t, filepath.Join(t.TempDir(), "token"), "s3cret\n")
	d := startDaemon(t, "run", t.TempDir(), "--state-dir", state, "--listen-token-file", token)
	for _, path := range []string{"/", "/api/v1/report", "/api/v1/status", "/api/v1/hosts", "/metrics"} {
		code, _ := d.get(path)
		assert.Equal(t, http.StatusUnauthorized, code, path)
	}
	code, _ := d.get("/healthz")
	assert.Equal(t, http.StatusOK, code)
	assert.Contains(t, execute(t, "status", "--state-dir", state).stderr.String(), "--listen-token-file")
	assert.NotContains(t, mustSucceed(t, "status", "--state-dir", state, "--listen-token-file", token, "--json"), "s3cret")
}

func TestAnalysisWorker_LowestPriorityAndExitsWithParent(t *testing.T) {
	t.Parallel()
	p := prepare(t, daemon.AnalysisWorkerCommand)
	stdin, err := p.cmd.StdinPipe()
	require.NoError(t, err)
	pid := p.launch().cmd.Process.Pid
	const ioprioWhoProcess, ioprioIdle = 1, 3
	p.waitUntil("the idle I/O class", func() bool {
		priority, _, failure := syscall.Syscall(syscall.SYS_IOPRIO_GET, ioprioWhoProcess, uintptr(pid), 0)
		return priority>>13 == ioprioIdle || failure == syscall.ENOSYS
	})
	p.waitUntil("nice 19", func() bool {
		priority, err := syscall.Getpriority(syscall.PRIO_PROCESS, pid)
		return err == nil && 20-priority == 19
	})
	require.NoError(t, stdin.Close())
	assert.Equal(t, 1, p.waitForExit())

	d := startDaemon(t, "run", writeJob(t, sim.Job{DP: 4, Steps: 20, Start: time.Now(), Faults: []sim.Fault{{Kind: sim.Throttle, Ranks: []int{1}, From: 12, Factor: 1.5}}}))
	d.waitUntil("the root cause analysis", func() bool {
		_, body := d.get("/api/v1/report")
		return strings.Contains(body, "[Device-bound]")
	})
}
