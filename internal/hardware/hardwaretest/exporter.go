// Package hardwaretest is a mock of dcgm-exporter and npu-exporter, for tests and benchmarks.
package hardwaretest

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
)

// Naming selects the exporter and its version.
type Naming string

// The namings.
const (
	DCGM48 Naming = "dcgm-4.8"
	DCGM49 Naming = "dcgm-4.9"
	NPU    Naming = "npu"
)

// Namings lists every naming.
var Namings = []Naming{DCGM48, DCGM49, NPU}

// Device is the state of one mock device.
type Device struct {
	ClockMHz, TemperatureC, UtilizationPercent int
	// Xid is exported only by dcgm-exporter, and only if it is not zero.
	Xid, ECCErrorCount int
}

// NewDevices returns count healthy, busy devices.
func NewDevices(count int) []Device {
	devices := make([]Device, count)
	for i := range devices {
		devices[i] = Device{ClockMHz: 1980, TemperatureC: 62, UtilizationPercent: 100}
	}
	return devices
}

// FormatUUID returns the UUID of a device, as NVML prints it.
func FormatUUID(host string, index int) string {
	return fmt.Sprintf("GPU-%08x-0000-4000-8000-%x", index, host[max(0, len(host)-6):])
}

// FormatXidLine returns the kernel's message for an Xid on a device, without a timestamp.
func FormatXidLine(index, xid int) string {
	return fmt.Sprintf("NVRM: Xid (PCI:0000:%02x:00): %d, pid=1234, name=python, Ch 00000008\n", 0xb0+index, xid)
}

// FormatResponse returns the exporter's response for the devices of host.
func FormatResponse(naming Naming, host string, devices []Device) string {
	type sample struct {
		name  string
		value any
	}
	var response strings.Builder
	for index, d := range devices {
		pciAddress := fmt.Sprintf("0000:%02X:00.0", 0xb0+index)
		labels := fmt.Sprintf(`gpu="%d",UUID=%q,pci_bus_id="0000%s",modelName="NVIDIA H100 80GB HBM3",Hostname=%q`,
			index, FormatUUID(host, index), pciAddress, host)
		prefix, timestamp := "DCGM_FI_DEV_", ""
		var samples []sample
		switch naming {
		case DCGM48:
			samples = []sample{
				{"SM_CLOCK", d.ClockMHz}, {"MEM_CLOCK", 2619}, {"GPU_TEMP", d.TemperatureC}, {"MEMORY_TEMP", 0},
				{"POWER_USAGE", 612.5}, {"GPU_UTIL", d.UtilizationPercent},
				{"UNCORRECTABLE_REMAPPED_ROWS", d.ECCErrorCount}, {"XID_ERRORS", d.Xid},
			}
		case DCGM49:
			labels = strings.Replace(labels, "Hostname", "hostname", 1)
			samples = []sample{
				{"SM_CLOCK_HERTZ", float64(d.ClockMHz) * 1e6}, {"GPU_TEMP_CELSIUS", d.TemperatureC},
				{"BOARD_POWER_WATTS", 612.5}, {"GPU_UTIL_RATIO", float64(d.UtilizationPercent) / 100},
				{"ROW_REMAP_UNCORRECTABLE_TOTAL", d.ECCErrorCount}, {"XID_ERROR", d.Xid},
			}
		case NPU:
			labels = fmt.Sprintf(`id="%d",model_name="910B3-Ascend-V1",pcie_bus_info=%q`, index, pciAddress)
			prefix, timestamp = "npu_chip_info_", " 1700000000000"
			samples = []sample{
				{"aicore_current_freq", d.ClockMHz}, {"temperature", d.TemperatureC}, {"power", 612.5},
				{"utilization", d.UtilizationPercent}, {"health_status", 1}, {"network_status", -1}, {"error_code", 0},
				{"hbm_ecc_double_bit_error_cnt", d.ECCErrorCount},
			}
		}
		for _, s := range samples {
			if index == 0 {
				fmt.Fprintf(&response, "# HELP %[1]s%[2]s A mock.\n# TYPE %[1]s%[2]s gauge\n", prefix, s.name)
			}
			if d.Xid != 0 || !strings.HasPrefix(s.name, "XID") {
				fmt.Fprintf(&response, "%s%s{%s} %v%s\n", prefix, s.name, labels, s.value, timestamp)
			}
		}
	}
	return response.String()
}

// Exporter serves a response that the test can replace. Until it is set, it responds with 503.
type Exporter struct {
	URL      string
	response atomic.Pointer[string]
}

// NewExporter starts a server on loopback that lasts as long as the test.
func NewExporter(tb testing.TB) *Exporter {
	tb.Helper()
	exporter := new(Exporter)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if response := exporter.response.Load(); response != nil && r.URL.Path == "/metrics" {
			_, _ = io.WriteString(w, *response)
		} else {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
	tb.Cleanup(server.Close)
	exporter.URL = server.URL + "/metrics"
	return exporter
}

// SetResponse replaces the response.
func (e *Exporter) SetResponse(response string) { e.response.Store(&response) }
