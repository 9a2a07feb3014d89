// Package hardware collects device readings and errors on a node, and attaches
// them to alerts as evidence. They never raise or suppress an alert.
//
// A Collector produces Snapshots from a metrics exporter and a kernel log. An
// Annotator, in the same process or on a hub, joins them with the faulty ranks.
package hardware

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"monitord/internal/alert"
)

// The names of the readings.
const (
	clockReading             = "clock_mhz"
	temperatureReading       = "temperature_c"
	memoryTemperatureReading = "memory_temperature_c"
	powerReading             = "power_w"
	utilizationReading       = "utilization_percent"
)

var readingNames = []string{clockReading, temperatureReading, memoryTemperatureReading, powerReading, utilizationReading}

// Snapshot is the hardware state of one host. It is part of the relay's wire format.
type Snapshot struct {
	// HostNames lists the names under which a job's output may refer to the host, the preferred one first.
	HostNames []string `cbor:"HostNames"`
	// Time is when the snapshot was taken or last sent. All times are on the node's clock.
	Time    time.Time `cbor:"Time"`
	Devices []Device  `cbor:"Devices,omitempty"`
	// Errors holds the latest error of each type on each device, newest first.
	Errors []alert.DeviceError `cbor:"Errors,omitempty"`
	// HasKernelLog is set while the kernel log is readable.
	HasKernelLog bool `cbor:"HasKernelLog,omitempty"`
}

// Device is the latest scrape of one GPU or NPU.
type Device struct {
	Type       string             `cbor:"Type"`
	Index      int                `cbor:"Index"`
	UUID       string             `cbor:"UUID,omitempty"`
	PCIAddress string             `cbor:"PCIAddress,omitempty"`
	Time       time.Time          `cbor:"Time"`
	Readings   map[string]float64 `cbor:"Readings"`
	Conditions []string           `cbor:"Conditions,omitempty"`
}

// shiftTo returns a copy with every time moved by the same offset, so that Time is now.
// The ages are preserved, and no comparison between the clocks of two hosts remains.
func (s *Snapshot) shiftTo(now time.Time) *Snapshot {
	offset := now.Sub(s.Time)
	shifted := *s
	shifted.Time = now
	shifted.Devices, shifted.Errors = slices.Clone(s.Devices), slices.Clone(s.Errors)
	for i := range shifted.Devices {
		shifted.Devices[i].Time = shifted.Devices[i].Time.Add(offset).UTC()
	}
	for i := range shifted.Errors {
		if e := &shifted.Errors[i]; !e.Time.IsZero() {
			e.Time = e.Time.Add(offset).UTC()
		}
	}
	return &shifted
}

func (s *Snapshot) hasName(host string) bool {
	return slices.ContainsFunc(s.HostNames, func(name string) bool { return isSameHost(name, host) })
}

// isSameHost ignores case, and matches a short name with a fully qualified one.
func isSameHost(a, b string) bool {
	if len(a) > len(b) {
		a, b = b, a
	}
	if a == "" || !strings.EqualFold(a, b[:len(a)]) {
		return false
	}
	if len(a) == len(b) {
		return true
	}
	_, err := netip.ParseAddr(b)
	return b[len(a)] == '.' && err != nil
}

// findDevice returns the device with this UUID or else with this PCI address, and the key that matched.
func findDevice(devices []Device, uuid, pciAddress string) (device *Device, matchedBy string) {
	for i := range devices {
		if isSameUUID(devices[i].UUID, uuid) {
			return &devices[i], "uuid"
		}
	}
	for i := range devices {
		if pciAddress != "" && devices[i].PCIAddress == pciAddress {
			return &devices[i], "pci_address"
		}
	}
	return nil, ""
}

// isSameUUID ignores the prefix that NVML prints and PyTorch omits.
func isSameUUID(a, b string) bool {
	return a != "" && strings.EqualFold(strings.TrimPrefix(a, "GPU-"), strings.TrimPrefix(b, "GPU-"))
}

// normalizePCIAddress returns domain:bus:device, as in "0000:b3:00", or "" if text is no
// PCI address. Sources differ in the width of the domain, in case and in the function suffix.
func normalizePCIAddress(text string) string {
	text, _, _ = strings.Cut(strings.TrimPrefix(text, "PCI:"), ".")
	fields := strings.Split(text, ":")
	if len(fields) == 2 {
		fields = append([]string{"0"}, fields...)
	}
	var numbers [3]uint64
	if len(fields) != len(numbers) {
		return ""
	}
	for i, field := range fields {
		var err error
		if numbers[i], err = strconv.ParseUint(field, 16, 32); err != nil {
			return ""
		}
	}
	return fmt.Sprintf("%04x:%02x:%02x", numbers[0], numbers[1], numbers[2])
}
