package hardware

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/hardware/hardwaretest"
	"monitord/internal/model"
	"monitord/internal/profile"
)

var throttledDevice = hardwaretest.Device{ClockMHz: 1110, TemperatureC: 91, UtilizationPercent: 100}

func TestAnnotate_ThrottledAndNormalDeviceInEveryNaming(t *testing.T) {
	for _, naming := range hardwaretest.Namings {
		h := newHarness(t, naming)
		h.devices[5] = throttledDevice
		h.poll(0)
		evidence := h.raise(newAlert(alert.SlowRank, 13)).Evidence.Hardware
		assert.Equal(t, alert.HardwareAbnormal, evidence.Status)
		assert.Contains(t, evidence.Summary, "Its clock is 1,110 MHz against 1,980, at 91 C against 62. The device index is assumed")
		require.Len(t, evidence.Devices, 1)
		assert.Equal(t, "0000:b5:00", evidence.Devices[0].PCIAddress)
		assert.Equal(t, []alert.Reading{
			{Name: clockReading, Value: 1110, PeerMedian: new(1980.0), Abnormal: true},
			{Name: temperatureReading, Value: 91, PeerMedian: new(62.0), Abnormal: true},
			{Name: powerReading, Value: 612.5, PeerMedian: new(612.5)},
			{Name: utilizationReading, Value: 100, PeerMedian: new(100.0)},
		}, evidence.Devices[0].Readings, naming)

		evidence = h.raise(newAlert(alert.SlowRank, 12)).Evidence.Hardware
		assert.Equal(t, alert.HardwareNormal, evidence.Status)
		assert.Contains(t, evidence.Summary, "Its readings are normal")
	}
}

func TestAnnotate_DeviceIdentity(t *testing.T) {
	uuid := func(index int) string { return strings.TrimPrefix(hardwaretest.FormatUUID(testHost, index), "GPU-") }
	const noEvidence, wholeHost = -2, -1
	for name, test := range map[string]struct {
		locate        func(h *harness, rank int)
		expectedIndex int
	}{
		"reordered devices":  {func(h *harness, rank int) { h.addRank(rank, testHost, rank, uuid(7-rank)) }, 6},
		"container hostname": {func(h *harness, rank int) { h.addRank(rank, "worker-0", rank, uuid(7-rank)) }, 6},
		"qualified hostname": {func(h *harness, rank int) { h.addRank(rank, "NODE001.cluster.test", rank, "") }, 1},
		"unnamed host":       {func(h *harness, rank int) { h.addRank(rank, "", rank, "") }, 1},
		"two unnamed hosts":  {func(h *harness, rank int) { h.addRank(rank, "", rank%4, "") }, noEvidence},
		"another host":       {func(h *harness, rank int) { h.addRank(rank, "node0010", rank, "") }, noEvidence},
		"one visible device": {func(h *harness, rank int) { h.addRank(rank, testHost, 0, "") }, wholeHost},
		"unlisted UUID":      {func(h *harness, rank int) { h.addRank(rank, testHost, rank, "MIG-1") }, wholeHost},
		"unknown index":      {func(h *harness, rank int) { h.addRank(rank, testHost, profile.Unknown, "") }, wholeHost},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t, hardwaretest.DCGM48)
			h.annotator.RemoveJob(testJob)
			for rank := range 8 {
				test.locate(h, rank)
			}
			h.devices[6] = throttledDevice
			h.poll(0)
			a := newAlert(alert.SlowRank, 1)
			a.Hosts = nil
			evidence := h.raise(a).Evidence.Hardware
			switch test.expectedIndex {
			case noEvidence:
				assert.Nil(t, evidence)
			case wholeHost:
				require.Len(t, evidence.Devices, 8)
				assert.Nil(t, evidence.Devices[1].Rank)
				assert.Contains(t, evidence.Summary, "does not identify the device")
				assert.Contains(t, evidence.Summary, "On GPU 6 of node001, the clock is 1,110 MHz")
			default:
				require.Len(t, evidence.Devices, 1)
				assert.Equal(t, test.expectedIndex, evidence.Devices[0].Index)
			}
		})
	}
}

func TestAnnotate_IdleAndFaultyDevicesAreNotPeers(t *testing.T) {
	h := newHarness(t, hardwaretest.DCGM48)
	for i := 3; i < 8; i++ {
		h.devices[i] = hardwaretest.Device{ClockMHz: 345, TemperatureC: 30}
	}
	h.devices[0], h.devices[1] = throttledDevice, throttledDevice
	h.poll(0)
	evidence := h.raise(newAlert(alert.SlowRank, 8, 9)).Evidence.Hardware
	assert.Equal(t, 1, evidence.Devices[0].PeerCount)
	assert.Contains(t, evidence.Summary, "On GPU 1 of node001, the clock is 1,110 MHz against 1,980")

	assert.Equal(t, alert.HardwareUnknown, h.raise(newAlert(alert.SlowRank, 8, 9, 10)).Evidence.Hardware.Status)
	assert.Equal(t, alert.HardwareNormal, h.raise(newAlert(alert.Hang, 11)).Evidence.Hardware.Status, "an idle device")
}

func TestAnnotate_LaterReadingsCompleteAlertOnce(t *testing.T) {
	h := newHarness(t, hardwaretest.DCGM49)
	a := h.raise(newAlert(alert.SlowRank, 13))
	require.Nil(t, a.Evidence.Hardware)
	h.poll(scrapeInterval)
	assert.True(t, h.annotator.Annotate(&a, h.now))
	h.devices[5].TemperatureC++
	h.poll(scrapeInterval)
	assert.False(t, h.annotator.Annotate(&a, h.now))

	h.devices[5] = throttledDevice
	h.poll(scrapeInterval)
	assert.True(t, h.annotator.Annotate(&a, h.now))
	h.devices[5] = h.devices[0]
	h.poll(scrapeInterval)
	assert.False(t, h.annotator.Annotate(&a, h.now))
	assert.Contains(t, a.Evidence.Hardware.Summary, "1,110 MHz", "recovery does not erase the evidence")

	state, err := h.annotator.Save()
	require.NoError(t, err)
	restarted := NewAnnotator("")
	require.NoError(t, restarted.Load(testJob, state[testJob]))
	restored := newAlert(alert.SlowRank, 13)
	assert.False(t, restarted.Annotate(&restored, h.now))
	assert.Equal(t, a, restored)
}

func TestAnnotate_SkipsHistoricAlertsAndStaleReadings(t *testing.T) {
	h := newHarness(t, hardwaretest.NPU)
	h.poll(0)
	historic := newAlert(alert.SlowRank, 13)
	historic.Historic = true
	assert.Nil(t, h.raise(historic).Evidence.Hardware)
	assert.Nil(t, h.raise(newAlert(alert.Stall, 13)).Evidence.Hardware)
	h.now = h.now.Add(maxReadingAge + time.Second)
	assert.Empty(t, h.raise(newAlert(alert.SlowRank, 13)).Evidence.Hardware.Devices)
}

func TestAnnotate_CrashCause(t *testing.T) {
	logXid := func(index, xid int) func(*harness) {
		return func(h *harness) { h.appendLog(hardwaretest.FormatXidLine(index, xid)) }
	}
	setXidGauge := func(h *harness) { h.devices[5].Xid = 79 }
	incrementECC := func(h *harness) { h.devices[5].ECCErrorCount++ }
	// beforeStart makes the error precede the collector's first poll.
	const beforeStart = time.Duration(-1 << 63)
	for name, test := range map[string]struct {
		naming   hardwaretest.Naming
		inject   func(*harness)
		offset   time.Duration // of the error, relative to the crash
		expected string
	}{
		"logged Xid":             {hardwaretest.DCGM48, logXid(5, 79), -time.Second, "hardware"},
		"late Xid gauge":         {hardwaretest.DCGM49, setXidGauge, 30 * time.Second, "hardware"},
		"late NPU ECC counter":   {hardwaretest.NPU, incrementECC, time.Minute, "hardware"},
		"application Xid":        {hardwaretest.DCGM48, logXid(5, 31), -time.Second, "signal"},
		"Xid on another device":  {hardwaretest.DCGM48, logXid(2, 79), -time.Second, "signal"},
		"Xid an hour before":     {hardwaretest.DCGM48, logXid(5, 79), -time.Hour, "signal"},
		"Xid long after":         {hardwaretest.DCGM48, logXid(5, 79), settleTime, "signal"},
		"preexisting line":       {hardwaretest.DCGM48, logXid(5, 79), beforeStart, "signal"},
		"preexisting Xid gauge":  {hardwaretest.DCGM48, setXidGauge, beforeStart, "signal"},
		"preexisting ECC errors": {hardwaretest.NPU, incrementECC, beforeStart, "signal"},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t, test.naming)
			if test.offset == beforeStart {
				test.inject(h)
			}
			h.poll(0)
			if test.offset < 0 && test.offset != beforeStart {
				test.inject(h)
				h.poll(time.Second)
				h.poll(-test.offset)
			}
			h.raise(newAlert(alert.Crash, 13))
			if test.offset > 0 {
				test.inject(h)
				h.poll(test.offset)
			}
			crash := h.raise(newAlert(alert.Crash, 13))
			assert.Equal(t, test.expected, crash.Cause, crash.Evidence.Hardware.Summary)
			assert.Equal(t, test.expected == "hardware", crash.Severity == alert.Critical)
			assert.Equal(t, test.expected == "hardware", crash.Next == "replace the node.")
		})
	}
}

func TestAnnotate_ErrorExplainsOnlyOneCrash(t *testing.T) {
	h := newHarness(t, hardwaretest.DCGM48)
	h.poll(0)
	h.appendLog(hardwaretest.FormatXidLine(5, 79))
	h.devices[5].Xid = 79
	h.poll(time.Second)
	first := h.raise(newAlert(alert.Crash, 13))
	assert.Len(t, first.Evidence.Hardware.Errors, 1, "the two sources report one error")

	h.poll(time.Minute)
	second := newAlert(alert.Crash, 13)
	second.ID = "a2"
	second = h.raise(second)
	assert.Equal(t, "signal", second.Cause)
	assert.Contains(t, second.Evidence.Hardware.Summary, "Earlier errors, which do not explain this: Xid 79")
}

func TestAnnotate_KernelLogWithoutExporterUsesLoggedUUID(t *testing.T) {
	h := newHarness(t, hardwaretest.DCGM48)
	h.startCollector(Settings{KernelLog: h.logPath})
	h.addRank(12, testHost, 4, hardwaretest.FormatUUID(testHost, 4))
	h.addRank(13, testHost, 5, hardwaretest.FormatUUID(testHost, 5))
	h.poll(0)
	h.appendLog("NVRM: GPU at PCI:0000:b5:00: " + hardwaretest.FormatUUID(testHost, 5) + "\n" + hardwaretest.FormatXidLine(5, 48))
	h.poll(time.Second)
	assert.Equal(t, "signal", h.raise(newAlert(alert.Crash, 12)).Cause)
	assert.Equal(t, "hardware", h.raise(newAlert(alert.Crash, 13)).Cause)
}

func TestAnnotate_HubFindsFaultyNodeDespiteClockOffset(t *testing.T) {
	now := time.Date(2027, 1, 9, 12, 0, 0, 0, time.UTC)
	nodeTime := now.Add(-8 * time.Hour)
	annotator := NewAnnotator("")
	for rank, node := range []string{"node001", "node002"} {
		annotator.RecordSource(&model.Source{Job: testJob, Node: node, Origin: profile.Origin{Rank: rank, Device: profile.Unknown}})
		deviceError := newXidError(79)
		deviceError.Time = nodeTime.Add(-time.Duration(1-rank) * time.Hour)
		annotator.AddSnapshot(node, &Snapshot{HostNames: []string{node}, Time: nodeTime, Errors: []alert.DeviceError{deviceError}}, now)
	}
	crash := newAlert(alert.Crash)
	annotator.Track(&crash, now)
	annotator.Annotate(&crash, now)
	assert.Equal(t, "hardware", crash.Cause)
	assert.Equal(t, []string{"node002"}, crash.Hosts)
}
