package alert

import "time"

// Process identifies the process and the device of a faulty rank. Fields that
// the input does not state are omitted.
type Process struct {
	Rank int    `json:"rank" cbor:"rank"`
	Host string `json:"host,omitempty" cbor:"host,omitempty"`
	PID  int    `json:"pid,omitempty" cbor:"pid,omitempty"`
	// Device is the index within the process, which CUDA_VISIBLE_DEVICES can reorder.
	Device     *int   `json:"device,omitempty" cbor:"device,omitempty"`
	DeviceUUID string `json:"device_uuid,omitempty" cbor:"device_uuid,omitempty"`
	PCIAddress string `json:"pci_address,omitempty" cbor:"pci_address,omitempty"`
}

// HostHistory counts the jobs in which a host was at fault during the last
// seven days, including the job of the alert.
type HostHistory struct {
	Host     string `json:"host" cbor:"host"`
	JobCount int    `json:"jobs_this_week" cbor:"jobs_this_week"`
}

// HardwareStatus classifies hardware readings.
type HardwareStatus string

// The hardware statuses. Readings are unknown if there is nothing to compare them with.
const (
	HardwareNormal   HardwareStatus = "normal"
	HardwareAbnormal HardwareStatus = "abnormal"
	HardwareUnknown  HardwareStatus = "unknown"
)

// Hardware is the evidence from a node's metrics exporter and kernel log.
type Hardware struct {
	Status HardwareStatus `json:"status" cbor:"status"`
	// Summary states the readings and errors in one or more sentences.
	Summary string           `json:"summary" cbor:"summary"`
	Devices []DeviceEvidence `json:"devices,omitempty" cbor:"devices,omitempty"`
	// Errors lists the recent errors of these devices, newest first, and the errors
	// on their hosts for which the device is unknown.
	Errors []DeviceError `json:"errors,omitempty" cbor:"errors,omitempty"`
}

// HasNewFatalError reports whether a hardware fault was logged at the time of
// the incident. The receiver may be nil.
func (h *Hardware) HasNewFatalError() bool {
	if h == nil {
		return false
	}
	for i := range h.Errors {
		if h.Errors[i].New && h.Errors[i].Fatal {
			return true
		}
	}
	return false
}

// DeviceEvidence compares one device with the other devices of its host.
type DeviceEvidence struct {
	// Rank is nil if the alert names a host but no rank on this device.
	Rank *int   `json:"rank,omitempty" cbor:"rank,omitempty"`
	Host string `json:"host" cbor:"host"`
	// Type is "GPU" or "NPU", and Index is the exporter's index.
	Type       string `json:"type" cbor:"type"`
	Index      int    `json:"index" cbor:"index"`
	UUID       string `json:"uuid,omitempty" cbor:"uuid,omitempty"`
	PCIAddress string `json:"pci_address,omitempty" cbor:"pci_address,omitempty"`
	// MatchedBy is "uuid", "pci_address" or "assumed_index", or empty without a rank.
	MatchedBy string `json:"matched_by,omitempty" cbor:"matched_by,omitempty"`
	// Time is when the readings were scraped, on the clock of the daemon that serves the alert.
	Time      time.Time `json:"time" cbor:"time"`
	Readings  []Reading `json:"readings" cbor:"readings"`
	PeerCount int       `json:"peer_count" cbor:"peer_count"`
	// Conditions lists throttle reasons and failed health checks.
	Conditions []string `json:"conditions,omitempty" cbor:"conditions,omitempty"`
}

// Reading is one measurement of a device.
type Reading struct {
	// Name ends in the unit: clock_mhz, temperature_c, memory_temperature_c, power_w or utilization_percent.
	Name  string  `json:"name" cbor:"name"`
	Value float64 `json:"value" cbor:"value"`
	// PeerMedian is nil if no comparable device has this reading.
	PeerMedian *float64 `json:"peer_median,omitempty" cbor:"peer_median,omitempty"`
	Abnormal   bool     `json:"abnormal,omitempty" cbor:"abnormal,omitempty"`
}

// DeviceError is an Xid, or an increase of an error counter.
type DeviceError struct {
	Host string `json:"host,omitempty" cbor:"host,omitempty"`
	// Index, UUID and PCIAddress identify the device as far as the source does.
	Index      *int   `json:"index,omitempty" cbor:"index,omitempty"`
	UUID       string `json:"uuid,omitempty" cbor:"uuid,omitempty"`
	PCIAddress string `json:"pci_address,omitempty" cbor:"pci_address,omitempty"`
	// Xid is zero for other errors.
	Xid         int    `json:"xid,omitempty" cbor:"xid,omitempty"`
	Description string `json:"description" cbor:"description"`
	// Fatal is set for faults of the hardware or firmware that terminate a process.
	Fatal bool `json:"fatal,omitempty" cbor:"fatal,omitempty"`
	// Time is zero if the error predates the daemon and has no usable timestamp.
	Time time.Time `json:"time,omitzero" cbor:"time,omitzero"`
	// New is set if the error occurred at the time of the incident.
	New bool `json:"new" cbor:"new"`
}
