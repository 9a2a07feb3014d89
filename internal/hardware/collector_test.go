package hardware

import (
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"

	"monitord/internal/alert"
	"monitord/internal/hardware/hardwaretest"
)

func TestCheck_ReportsUnusableEndpoint(t *testing.T) {
	respond := func(text string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write([]byte(text)) }
	}
	oneDevice := hardwaretest.NewDevices(1)
	for expected, handler := range map[string]http.HandlerFunc{
		"HTTP 404":             http.NotFound,
		"no dcgm-exporter":     respond("node_load1 0.5\n"),
		"metric is malformed":  respond("DCGM_FI_DEV_SM_CLOCK{gpu=\"0\"} fast\n"),
		"no complete response": func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() },
		"several hosts": respond(hardwaretest.FormatResponse(hardwaretest.DCGM48, "a", oneDevice) +
			hardwaretest.FormatResponse(hardwaretest.DCGM48, "b", oneDevice)),
		"too large": func(w http.ResponseWriter, _ *http.Request) {
			chunk := []byte(strings.Repeat("node_load1 0.5\n", 4096))
			for err := error(nil); err == nil; {
				_, err = w.Write(chunk)
			}
		},
	} {
		server := httptest.NewServer(handler)
		address := strings.Replace(server.URL, "//", "//user:hidden@", 1)
		collector := NewCollector(Settings{DeviceMetricsURL: address}, "", time.Now, zap.NewNop())
		if expected == "no complete response" {
			collector.scraper.client.Timeout = 50 * time.Millisecond
		}
		status := collector.Check(t.Context())[0]
		server.Close()
		assert.Contains(t, status.Error, expected)
		assert.Equal(t, server.URL+"/metrics", status.Location)
		assert.Nil(t, collector.TakeUpdate())
	}
}

func TestScrape_SentinelsConditionsAndCRLF(t *testing.T) {
	h := newHarness(t, hardwaretest.DCGM48)
	h.exporter.SetResponse(strings.Join([]string{
		`DCGM_FI_DEV_SM_CLOCK{gpu="0"} 2147483634`,
		`DCGM_FI_DEV_GPU_TEMP{gpu="0"} NaN`,
		`DCGM_FI_DEV_MEMORY_TEMP{gpu="0"} 9.223372036854776e+18`,
		`DCGM_FI_DEV_CLOCK_THROTTLE_REASONS{gpu="0"} 76`,
		`DCGM_FI_DEV_CLOCK_THROTTLE_REASONS{gpu="1"} 4`,
		`npu_chip_info_power{id="2"} -1`,
		`npu_chip_info_health_status{id="2"} 0`,
		`npu_chip_info_error_code{id="2"} 2.162169857e+09`,
	}, "\r\n"))
	result, err := h.collector.scraper.scrape(t.Context(), h.now)
	require.NoError(t, err)
	for i, expected := range [][]string{{"thermal throttling"}, nil, {"failed health check"}} {
		assert.Equal(t, expected, result.devices[i].Conditions)
		assert.Empty(t, result.devices[i].Readings)
	}
	assert.Equal(t, []alert.DeviceError{{Index: new(2), Description: "fault code 0x80E01801", Fatal: true}}, result.errors)
}

func TestScrape_ChangeAfterLongOutageHasNoTime(t *testing.T) {
	h := newHarness(t, hardwaretest.NPU)
	h.poll(0)
	h.devices[0].ECCErrorCount++
	h.poll(time.Hour)
	require.Len(t, h.collector.errors, 1)
	assert.Zero(t, h.collector.errors[0].Time)
}

func TestKernelLog_BacklogTimestamps(t *testing.T) {
	hourAgo := time.Date(2027, 1, 9, 11, 0, 0, 0, time.UTC)
	for prefix, expected := range map[string]time.Time{
		"2027-01-09T19:00:00.000000+08:00 node001 kernel: ": hourAgo,
		"2027-01-09T11:00:00+0000 node001 kernel: ":         hourAgo,
		"2027-01-09T11:00:00,000000+00:00 ":                 hourAgo,
		"Jan  9 11:00:00 node001 kernel: [ 5123.456789] ":   hourAgo,
		"Jan 09 11:00:00 node001 kernel: ":                  hourAgo,
		"[Sat Jan  9 11:00:00 2027] ":                       hourAgo,
		"Dec 31 11:00:00 node001 kernel: ":                  hourAgo.AddDate(0, 0, -9),
		"Jan  9 19:00:00 node001 kernel: ":                  {}, // It is in the future, so its zone differs.
		"[ 5123.456789] ":                                   {},
		"4,1042,5123456789,-;":                              {},
	} {
		h := newHarness(t, hardwaretest.DCGM48)
		h.appendLog(prefix + hardwaretest.FormatXidLine(3, 79))
		found, err := h.collector.kernelLog.poll(h.now)
		require.NoError(t, err)
		require.Len(t, found, 1, prefix)
		assert.Equal(t, expected, found[0].Time.UTC(), prefix)
		assert.Equal(t, "0000:b3:00", found[0].PCIAddress)
	}
}

func TestKernelLog_PartialLinesRotationAndRewrite(t *testing.T) {
	h := newHarness(t, hardwaretest.DCGM48)
	pollXids := func() (xids []int) {
		found, err := h.collector.kernelLog.poll(h.now)
		require.NoError(t, err)
		for _, e := range found {
			assert.Equal(t, h.now, e.Time)
			xids = append(xids, e.Xid)
		}
		return xids
	}
	formatLine := func(xid int) string { return "[ 1.0] " + hardwaretest.FormatXidLine(0, xid) }
	require.Empty(t, pollXids())
	h.appendLog(strings.Repeat("x", 3*readBufferBytes) + "\n" + formatLine(119)[:39])
	assert.Empty(t, pollXids())
	h.appendLog(formatLine(119)[39:])
	assert.Equal(t, []int{119}, pollXids())

	h.appendLog(formatLine(48))
	require.NoError(t, os.Rename(h.logPath, h.logPath+".1"))
	h.appendLog(formatLine(74) + formatLine(13) + "other output\n")
	assert.Equal(t, []int{48, 74, 13}, pollXids())

	require.NoError(t, os.WriteFile(h.logPath, []byte(formatLine(13)+formatLine(79)), 0o600))
	assert.Equal(t, []int{79}, pollXids())
}

func TestKernelLog_ReadsDeviceWithoutBlocking(t *testing.T) {
	log := newKernelLog("/dev/kmsg")
	defer log.close()
	if err := log.open(); err != nil {
		t.Skipf("cannot open /dev/kmsg: %v", err)
	}
	_, err := log.poll(time.Now())
	require.NoError(t, err)
	assert.False(t, log.isBacklog)
}

func BenchmarkPoll(b *testing.B) {
	h := newHarness(b, hardwaretest.DCGM48)
	h.exporter.SetResponse(hardwaretest.FormatResponse(h.naming, testHost, h.devices))
	b.ReportAllocs()
	for b.Loop() {
		h.collector.pollExporter(b.Context())
		h.collector.pollKernelLog(b.Context())
	}
}
