package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/hardware/hardwaretest"
	"monitord/internal/sim"
)

const testHost = "node001"

// formatThrottledResponse returns an exporter's response in which one of eight devices is throttled.
func formatThrottledResponse(naming hardwaretest.Naming, throttledIndex int) string {
	devices := hardwaretest.NewDevices(8)
	devices[throttledIndex].ClockMHz, devices[throttledIndex].TemperatureC = 1110, 91
	return hardwaretest.FormatResponse(naming, testHost, devices)
}

// writeLiveIncident writes a running job in which faultyRank is critically slow.
func writeLiveIncident(t *testing.T, dir string) {
	t.Helper()
	job := newThrottledJob(40)
	job.Start = time.Now().Add(-8 * time.Second)
	writeSteps(t, job.NewWriter(dir), 32)
}

// waitForEvidence returns the first printed alert of kind whose hardware evidence satisfies done.
func (p *process) waitForEvidence(kind alert.Kind, done func(*alert.Hardware) bool) (found alert.Alert) {
	p.t.Helper()
	p.waitUntil("hardware evidence", func() bool {
		for _, found = range filterByKind(p.getPrintedAlerts(), kind) {
			if found.Evidence.Hardware != nil && done(found.Evidence.Hardware) {
				return true
			}
		}
		return false
	})
	return found
}

func hasReadings(evidence *alert.Hardware) bool { return len(evidence.Devices) > 0 }

func TestHardware_ReadingsInEveryNamingLeaveDetectionUnchanged(t *testing.T) {
	t.Parallel()
	dir := newJobDir(t)
	writeLiveIncident(t, dir)
	reference := startDaemon(t, "run", dir, "--host", testHost)
	daemons := map[hardwaretest.Naming]*process{}
	for _, naming := range hardwaretest.Namings {
		exporter := hardwaretest.NewExporter(t)
		exporter.SetResponse(formatThrottledResponse(naming, faultyRank))
		daemons[naming] = startDaemon(t, "run", dir, "--host", testHost, "--device-metrics-url", exporter.URL)
	}
	reference.waitForAlert(alert.SlowRank)
	expected := requireOneAlert(t, reference.waitForSteps(31))
	for naming, d := range daemons {
		evidence := d.waitForEvidence(alert.SlowRank, hasReadings).Evidence.Hardware
		assert.Contains(t, evidence.Summary, "Its clock is 1,110 MHz against 1,980, at 91 C against 62.", naming)
		assert.Equal(t, faultyRank, evidence.Devices[0].Index)

		actual := requireOneAlert(t, d.waitForSteps(31))
		assert.NotNil(t, actual.Evidence.Hardware)
		actual.Evidence.Hardware = nil
		assert.Equal(t, expected, actual)
		d.stop()
	}
}

func TestHardware_LaterReadingsCompleteAlertWithoutSecondPage(t *testing.T) {
	t.Parallel()
	dir, state := newJobDir(t), t.TempDir()
	writeLiveIncident(t, dir)
	exporter := hardwaretest.NewExporter(t)
	url, pageCount := newWebhookReceiver(t)
	file := writeConfig(t, fmt.Sprintf("device_metrics_url = %q\n[[webhook]]\nurl = %q", exporter.URL, url))
	d := startDaemon(t, "run", dir, "--config", file, "--state-dir", state, "--host", testHost)
	d.waitUntil("a page", func() bool { return pageCount.Load() > 0 })
	d.waitUntil("the failure in the status", func() bool {
		return strings.Contains(mustSucceed(t, "status", "--state-dir", state), "FAILING: HTTP 503")
	})
	assert.Regexp(t, "FAIL.*device metrics.*HTTP 503", execute(t, "check", "--config", file).stdout.String())

	exporter.SetResponse(formatThrottledResponse(hardwaretest.NPU, faultyRank))
	completed := d.waitForEvidence(alert.SlowRank, hasReadings)
	assert.Equal(t, d.waitForAlert(alert.SlowRank).ID, completed.ID)
	assert.Regexp(t, `rank 5 \(node001, NPU 5, pid \d+\)`, mustSucceed(t, "alerts", "--state-dir", state))
	d.stop()
	assert.EqualValues(t, 1, pageCount.Load())
}

func TestHardware_BlockedEndpointDoesNotDelayAlertOrStop(t *testing.T) {
	t.Parallel()
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }))
	t.Cleanup(server.Close)
	dir := newJobDir(t)
	writeLiveIncident(t, dir)
	d := startDaemon(t, "run", dir, "--device-metrics-url", server.URL)
	assert.Nil(t, d.waitForAlert(alert.SlowRank).Evidence.Hardware)
	d.stop()
}

// writeProbeJob writes the probe's records of four ranks whose device order is reversed. Rank 1 has a slow loader.
func writeProbeJob(t *testing.T, dir, host string) {
	t.Helper()
	const stepCount, firstSlowStep = 40, 25
	const computeTime, loaderDelay = 100 * time.Millisecond, 100 * time.Millisecond
	startTime := time.Now().Add(-6 * time.Second)
	for rank := range 4 {
		stepStart := startTime
		uuid := strings.TrimPrefix(hardwaretest.FormatUUID(testHost, 7-rank), "GPU-")
		text := fmt.Appendf(nil, `{"kind":"header","version":1,"rank":%d,"world_size":4,"host":%q,"pid":%d,"scheduler_id":"4815162",`+
			`"start_ns":%d,"device":{"index":%[1]d,"uuid":%[5]q}}`+"\n", rank, host, 40210+rank, stepStart.UnixNano(), uuid)
		for step := range stepCount {
			loader, wait := time.Millisecond, time.Millisecond
			if step >= firstSlowStep && rank == 1 {
				loader += loaderDelay
			} else if step >= firstSlowStep {
				wait += loaderDelay
			}
			duration := loader + computeTime + wait
			text = fmt.Appendf(text, `{"kind":"step","step":%d,"start_ns":%d,"duration_ns":%d,`+
				`"phases":{"loader":{"host_ns":%d},"backward":{"host_ns":%d,"wait_ns":%d}}}`+"\n",
				step, stepStart.UnixNano(), duration, loader, computeTime+wait, wait)
			stepStart = stepStart.Add(duration)
		}
		name := fmt.Sprintf("rank%d.%s.%d-1.000000.jsonl", rank, testHost, 40210+rank)
		require.NoError(t, sim.AppendFile(filepath.Join(dir, "monitord-probe", name), text))
	}
}

func TestHardware_ReorderedDevicesAndXidThroughHub(t *testing.T) {
	t.Parallel()
	const physicalIndex = 6
	exporter := hardwaretest.NewExporter(t)
	exporter.SetResponse(formatThrottledResponse(hardwaretest.DCGM49, physicalIndex))
	kernelLog := writeFile(t, filepath.Join(t.TempDir(), "kern.log"), "[ 12.5] "+hardwaretest.FormatXidLine(physicalIndex, 48))
	dir, address := newJobDir(t), freeAddress(t)
	hub := startDaemon(t, "hub", "--nats-listen", address)
	startDaemon(t, "run", dir, "--hub", address, "--device-metrics-url", exporter.URL, "--kernel-log", kernelLog)
	writeProbeJob(t, dir, testHost)

	a := hub.waitForEvidence(alert.SlowRank, hasReadings)
	assert.Contains(t, a.FormatTitle(), "job llama (Slurm 4815162)  rank 1 (node001, GPU 6, pid 40211)")
	assert.Equal(t, "uuid", a.Evidence.Hardware.Devices[0].MatchedBy)
	assert.Contains(t, a.Evidence.Hardware.Summary, "1,110 MHz")
	assert.False(t, a.Evidence.Hardware.HasNewFatalError())

	require.NoError(t, sim.AppendFile(kernelLog, []byte("[ 99.5] "+hardwaretest.FormatXidLine(physicalIndex, 74))))
	a = hub.waitForEvidence(alert.SlowRank, (*alert.Hardware).HasNewFatalError)
	assert.Contains(t, a.Evidence.Hardware.Summary, "New device errors: Xid 74 (NVLink error) on device 6 of node001. Earlier errors")
}

func TestHardware_NewXidExplainsCrashAndRunsCommand(t *testing.T) {
	t.Parallel()
	dir, state := newJobDir(t), t.TempDir()
	kernelLog := writeFile(t, filepath.Join(t.TempDir(), "kern.log"), "")
	table, readOutput := newRecordingCommand(t)
	file := writeConfig(t, table+"hardware_errors_only = true")
	d := startDaemon(t, "run", dir, "--config", file, "--state-dir", state, "--host", testHost, "--kernel-log", kernelLog)
	log := filepath.Join(dir, "train.log")
	require.NoError(t, sim.AppendFile(log, []byte("step: 1  loss: 2.5\nstep: 2  loss: 2.4\nstep: 3  loss: 2.3\n")))
	d.waitForSteps(3)
	require.NoError(t, sim.AppendFile(log, []byte("[rank0]: Traceback (most recent call last):\n"+
		"[rank0]:   File \"train.py\", line 88, in <module>\n[rank0]: RuntimeError: CUDA error: unspecified launch failure\n"+
		"E0109 12:00:00.000000 100 torch/distributed/elastic/multiprocessing/api.py:869] failed (exitcode: 1) "+
		"local_rank: 0 (pid: 101) of binary: python\n")))
	assert.NotEqual(t, "hardware", d.waitForAlert(alert.Crash).Cause)

	require.NoError(t, sim.AppendFile(kernelLog, []byte(hardwaretest.FormatXidLine(0, 79))))
	crash := d.waitForEvidence(alert.Crash, (*alert.Hardware).HasNewFatalError)
	assert.Equal(t, []any{"hardware", alert.Critical, []string{testHost}}, []any{crash.Cause, crash.Severity, crash.Hosts})
	assert.Regexp(t, `node001 .* 1 crash`, mustSucceed(t, "hosts", "--state-dir", state))
	d.stop()
	assert.Equal(t, "0 llama node001\n", readOutput())
}
