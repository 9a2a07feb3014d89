package points

import (
	"strconv"
	"strings"

	"monitord/internal/alert"
)

// writeHardware writes one point per device of an alert's hardware evidence. Evidence
// without devices, as from a kernel log alone, gives one point for the alert's first host.
func (r *Recorder) writeHardware(job *jobState, a *alert.Alert, timestamp int64) {
	hardware := a.Evidence.Hardware
	if hardware == nil {
		return
	}
	devices := hardware.Devices[:min(len(hardware.Devices), maxFaultyHostPoints)]
	if len(devices) == 0 {
		devices = []alert.DeviceEvidence{{Index: -1}}
		if len(a.Hosts) > 0 {
			devices[0].Host = a.Hosts[0]
		}
	}
	l := &r.alerts
	for i := range devices {
		device := &devices[i]
		l.begin("hardware")
		l.addIntTag("device", device.Index)
		l.addTag("host", device.Host)
		l.addTag("job", a.Job)
		l.addTag("kind", string(a.Kind))
		reserved := job.reserveTimestamp(l.seriesHash(), timestamp)
		l.addString("id", a.ID)
		l.addString("status", string(hardware.Status))
		l.addString("summary", hardware.Summary)
		l.addString("uuid", device.UUID)
		l.addString("conditions", strings.Join(device.Conditions, ", "))
		l.addString("xids", joinXids(hardware.Errors, device))
		if device.Rank != nil {
			l.addInt("rank", *device.Rank)
		}
		for _, reading := range device.Readings {
			// Readings can come from another node, and field keys are not escaped.
			if strings.Trim(reading.Name, "abcdefghijklmnopqrstuvwxyz_") != "" || !strings.Contains(reading.Name, "_") {
				continue
			}
			l.addFloat(reading.Name, reading.Value)
			if reading.PeerMedian != nil {
				l.addFloat("peer_"+reading.Name, *reading.PeerMedian)
			}
		}
		l.end(reserved)
	}
}

// joinXids lists the Xids that belong to device, or that may because either index is unknown.
func joinXids(errors []alert.DeviceError, device *alert.DeviceEvidence) string {
	var xids []string
	for i := range errors {
		e := &errors[i]
		isSameHost := e.Host == "" || device.Host == "" || e.Host == device.Host
		isSameDevice := e.Index == nil || device.Index < 0 || *e.Index == device.Index
		if e.Xid != 0 && isSameHost && isSameDevice {
			xids = append(xids, strconv.Itoa(e.Xid))
		}
	}
	return strings.Join(xids, ",")
}
