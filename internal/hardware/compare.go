package hardware

import (
	"slices"
	"time"

	"monitord/internal/alert"
	"monitord/internal/stat"
)

const (
	// maxReadingAge allows for two failed scrapes at dcgm-exporter's refresh interval.
	maxReadingAge = 90 * time.Second
	// minClockRatio is the lowest normal clock relative to the peers. Under a power cap,
	// the clocks of healthy devices differ by a few percent.
	minClockRatio = 0.9
	// A temperature is abnormal if it is at least minHotCelsius and exceeds the peers' by
	// maxTemperatureExcess. The position in the chassis alone accounts for up to 15 C.
	minHotCelsius        = 80
	maxTemperatureExcess = 15
	// idleClockRatio is the fraction of the host's highest clock below which a device counts
	// as idle, if its utilization is unknown.
	idleClockRatio = 0.5
	// maxIdleUtilization is in percent.
	maxIdleUtilization = 5
)

func isFresh(device *Device, now time.Time) bool { return now.Sub(device.Time) <= maxReadingAge }

// isIdle reports whether device runs no work, in which case a low clock is normal.
func isIdle(device *Device, peakClock float64) bool {
	if utilization, ok := device.Readings[utilizationReading]; ok {
		return utilization <= maxIdleUtilization
	}
	clock, ok := device.Readings[clockReading]
	return ok && clock < idleClockRatio*peakClock
}

// selectPeers returns the other devices of the host, except the faulty ones. For a busy
// device it omits idle peers, which are cooler and have a lower clock.
func selectPeers(snapshot *Snapshot, device *Device, faulty []*Device, now time.Time) (peers []*Device) {
	var peakClock float64
	for i := range snapshot.Devices {
		peakClock = max(peakClock, snapshot.Devices[i].Readings[clockReading])
	}
	for i := range snapshot.Devices {
		peer := &snapshot.Devices[i]
		isComparable := !isIdle(peer, peakClock) || isKnownIdle(device)
		if peer != device && !slices.Contains(faulty, peer) && isFresh(peer, now) && isComparable {
			peers = append(peers, peer)
		}
	}
	return peers
}

// isKnownIdle does not use the clock, because a throttled device has a low one too.
func isKnownIdle(device *Device) bool { return isIdle(device, 0) }

// compareDevice returns the readings of device beside the medians of its peers.
func compareDevice(t *target, device *Device, faulty []*Device, now time.Time) alert.DeviceEvidence {
	peers := selectPeers(t.snapshot, device, faulty, now)
	evidence := alert.DeviceEvidence{
		Host: t.host, Type: device.Type, Index: device.Index, UUID: device.UUID, PCIAddress: device.PCIAddress,
		Time: device.Time, Readings: []alert.Reading{}, PeerCount: len(peers), Conditions: device.Conditions,
	}
	for _, name := range readingNames {
		value, ok := device.Readings[name]
		if !ok {
			continue
		}
		reading := alert.Reading{Name: name, Value: value, PeerMedian: findMedian(peers, name)}
		if reading.PeerMedian != nil {
			switch name {
			case clockReading:
				reading.Abnormal = value < minClockRatio**reading.PeerMedian && !isKnownIdle(device)
			case temperatureReading, memoryTemperatureReading:
				reading.Abnormal = value >= minHotCelsius && value >= *reading.PeerMedian+maxTemperatureExcess
			}
		}
		evidence.Readings = append(evidence.Readings, reading)
	}
	return evidence
}

// findMedian returns nil if no device has the reading.
func findMedian(devices []*Device, name string) *float64 {
	var values []float64
	for _, device := range devices {
		if value, ok := device.Readings[name]; ok {
			values = append(values, value)
		}
	}
	if len(values) == 0 {
		return nil
	}
	return new(stat.Median(values))
}

func isAbnormal(device alert.DeviceEvidence) bool {
	return len(device.Conditions) > 0 || slices.ContainsFunc(device.Readings, func(r alert.Reading) bool { return r.Abnormal })
}

// compareTargets returns the evidence for each target's device. For a target whose
// device is unknown, it returns every device of the host, without a rank.
func compareTargets(targets []target, now time.Time) (devices []alert.DeviceEvidence) {
	var faulty, listed []*Device
	for i := range targets {
		faulty = append(faulty, targets[i].device)
	}
	for i := range targets {
		t := &targets[i]
		for j := range t.snapshot.Devices {
			device := &t.snapshot.Devices[j]
			isSelected := device == t.device || t.device == nil && !slices.Contains(faulty, device)
			if !isSelected || !isFresh(device, now) || slices.Contains(listed, device) || len(listed) >= maxDevices {
				continue
			}
			evidence := compareDevice(t, device, faulty, now)
			if device == t.device {
				evidence.Rank, evidence.MatchedBy = t.rank, t.matchedBy
			}
			devices, listed = append(devices, evidence), append(listed, device)
		}
	}
	return devices
}
