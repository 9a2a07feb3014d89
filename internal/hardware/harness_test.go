package hardware

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"go.uber.org/zap"

	"monitord/internal/alert"
	"monitord/internal/hardware/hardwaretest"
	"monitord/internal/model"
	"monitord/internal/profile"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	testJob  = "llama"
	testHost = "node001"
)

// harness connects a collector to an annotator, and polls only when the test calls poll.
type harness struct {
	t         testing.TB
	now       time.Time
	naming    hardwaretest.Naming
	devices   []hardwaretest.Device
	exporter  *hardwaretest.Exporter
	logPath   string
	collector *Collector
	annotator *Annotator
}

// newHarness returns a host with eight healthy devices, on which ranks 8 to 15 use devices 0 to 7.
func newHarness(tb testing.TB, naming hardwaretest.Naming) *harness {
	tb.Helper()
	h := &harness{
		t: tb, now: time.Date(2027, 1, 9, 12, 0, 0, 0, time.UTC), naming: naming, devices: hardwaretest.NewDevices(8),
		exporter: hardwaretest.NewExporter(tb), logPath: filepath.Join(tb.TempDir(), "kern.log"),
		annotator: NewAnnotator("replace the node."),
	}
	h.appendLog("")
	h.startCollector(Settings{DeviceMetricsURL: h.exporter.URL, KernelLog: h.logPath})
	for index := range h.devices {
		h.addRank(8+index, testHost, index, "")
	}
	return h
}

func (h *harness) startCollector(settings Settings) {
	h.collector = NewCollector(settings, testHost, func() time.Time { return h.now }, zap.NewNop())
	h.t.Cleanup(h.collector.close)
}

func (h *harness) addRank(rank int, host string, index int, uuid string) {
	origin := profile.Origin{Rank: rank, Host: host, Device: index, DeviceUUID: uuid}
	h.annotator.RecordSource(&model.Source{Job: testJob, Origin: origin})
}

func (h *harness) appendLog(text string) {
	file, err := os.OpenFile(h.logPath, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	require.NoError(h.t, err)
	_, err = file.WriteString(text)
	require.NoError(h.t, err)
	require.NoError(h.t, file.Close())
}

// poll advances the clock by elapsed, and passes the present state to the annotator.
func (h *harness) poll(elapsed time.Duration) {
	h.now = h.now.Add(elapsed)
	h.exporter.SetResponse(hardwaretest.FormatResponse(h.naming, testHost, h.devices))
	if h.collector.scraper != nil {
		h.collector.pollExporter(h.t.Context())
	}
	h.collector.pollKernelLog(h.t.Context())
	h.annotator.AddSnapshot("", h.collector.TakeUpdate(), h.now)
}

// raise tracks a, and returns it annotated.
func (h *harness) raise(a alert.Alert) alert.Alert {
	h.annotator.Track(&a, h.now)
	h.annotator.Annotate(&a, h.now)
	return a
}

func newAlert(kind alert.Kind, ranks ...int) alert.Alert {
	a := alert.Alert{ID: "a1", Job: testJob, Kind: kind, Severity: alert.Warning, State: alert.Firing, Ranks: ranks, Cause: "signal"}
	if len(ranks) > 0 {
		a.Hosts = []string{testHost}
	}
	return a
}
