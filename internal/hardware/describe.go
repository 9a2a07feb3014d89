package hardware

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"monitord/internal/alert"
)

// maxDescribed bounds the devices, and the errors, that a summary names.
const maxDescribed = 3

// describeEvidence returns sentences such as "Its clock is 1,110 MHz against 1,980, at 91 C against 62."
func describeEvidence(evidence *alert.Hardware, neighborErrors []alert.DeviceError) string {
	sentences := describeDevices(evidence.Devices)
	if slices.ContainsFunc(evidence.Devices, func(d alert.DeviceEvidence) bool { return d.MatchedBy == assumedIndex }) {
		sentences = append(sentences, "The device index is assumed: the job's output has no UUID or PCI address.")
	}
	if len(evidence.Devices) > 0 && evidence.Devices[0].Rank == nil {
		sentences = append(sentences, "The job's output does not identify the device.")
	}
	newCount := countNewErrors(evidence) // New errors come first.
	if newCount > 0 {
		sentences = append(sentences, "New device errors: "+describeErrors(evidence.Errors[:newCount])+".")
	} else {
		sentences = append(sentences, "No new device error was reported.")
	}
	if old := evidence.Errors[newCount:]; len(old) > 0 {
		sentences = append(sentences, "Earlier errors, which do not explain this: "+describeErrors(old)+".")
	}
	if len(neighborErrors) > 0 {
		sentences = append(sentences, "Other devices of the host have new errors: "+describeErrors(neighborErrors)+".")
	}
	return strings.Join(sentences, " ")
}

func describeDevices(devices []alert.DeviceEvidence) (sentences []string) {
	if len(devices) == 0 {
		return nil
	}
	if device := &devices[0]; len(devices) == 1 && device.Rank != nil {
		switch {
		case isAbnormal(*device):
			return []string{"Its " + describeReadings(device) + "."}
		case device.PeerCount > 0:
			return []string{"Its readings are normal: the " + describeReadings(device) + "."}
		}
		return []string{"Its " + describeReadings(device) + "; the host has no other busy device to compare with."}
	}
	abnormal := slices.DeleteFunc(slices.Clone(devices), func(d alert.DeviceEvidence) bool { return !isAbnormal(d) })
	described := abnormal
	isCompared := slices.ContainsFunc(devices, func(d alert.DeviceEvidence) bool { return d.PeerCount > 0 })
	if !isCompared && len(abnormal) == 0 {
		described = devices
	}
	for i := range described[:min(len(described), maxDescribed)] {
		device := &described[i]
		sentences = append(sentences,
			fmt.Sprintf("On %s %d of %s, the %s.", device.Type, device.Index, device.Host, describeReadings(device)))
	}
	switch {
	case len(abnormal) > maxDescribed:
		sentences = append(sentences, fmt.Sprintf("In all, %d devices have abnormal readings.", len(abnormal)))
	case len(abnormal) == 0 && isCompared:
		sentences = append(sentences, fmt.Sprintf("The readings of all %d %ss are normal.", len(devices), devices[0].Type))
	case len(abnormal) == 0:
		sentences = append(sentences, "The host has no other busy device to compare with.")
	}
	return sentences
}

// describeReadings returns a clause without its article, such as "clock is 1,110 MHz against 1,980".
func describeReadings(device *alert.DeviceEvidence) string {
	var clauses []string
	for _, reading := range device.Readings {
		switch {
		case reading.Name == clockReading:
			clauses = append(clauses, "clock is "+formatReading(reading, "MHz"))
		case reading.Name == temperatureReading && len(clauses) > 0:
			clauses = append(clauses, "at "+formatReading(reading, "C"))
		case reading.Name == temperatureReading:
			clauses = append(clauses, "temperature is "+formatReading(reading, "C"))
		case reading.Name == memoryTemperatureReading && reading.Abnormal:
			clauses = append(clauses, "memory temperature is "+formatReading(reading, "C"))
		}
	}
	if len(clauses) == 0 {
		clauses = []string{"clock and temperature are not exported"}
	}
	if len(device.Conditions) > 0 {
		clauses = append(clauses, "with "+strings.Join(device.Conditions, " and "))
	}
	return strings.Join(clauses, ", ")
}

func formatReading(reading alert.Reading, unit string) string {
	text := formatNumber(reading.Value) + " " + unit
	if reading.PeerMedian != nil {
		text += " against " + formatNumber(*reading.PeerMedian)
	}
	return text
}

// formatNumber rounds a non-negative value, and separates the thousands.
func formatNumber(value float64) string {
	digits := strconv.FormatFloat(value, 'f', 0, 64)
	for i := len(digits) - 3; i > 0; i -= 3 {
		digits = digits[:i] + "," + digits[i:]
	}
	return digits
}

func describeErrors(deviceErrors []alert.DeviceError) string {
	var texts []string
	for _, e := range deviceErrors[:min(len(deviceErrors), maxDescribed)] {
		text := e.Description
		if e.Xid != 0 {
			text = fmt.Sprintf("Xid %d (%s)", e.Xid, e.Description)
		}
		if e.Index != nil {
			text += fmt.Sprint(" on device ", *e.Index)
		} else {
			text += " on PCI " + e.PCIAddress
		}
		texts = append(texts, text+" of "+e.Host)
	}
	if omittedCount := len(deviceErrors) - len(texts); omittedCount > 0 {
		texts = append(texts, fmt.Sprint(omittedCount, " more"))
	}
	return strings.Join(texts, "; ")
}
