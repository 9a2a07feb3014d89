package alert

import (
	"fmt"
	"strings"
)

// formatSchedulerID returns a suffix such as " (Slurm 4815162)", or "".
func (a *Alert) formatSchedulerID() string {
	switch {
	case a.SchedulerID == "":
		return ""
	case strings.Trim(a.SchedulerID, "0123456789_") == "":
		return " (Slurm " + a.SchedulerID + ")"
	}
	return " (scheduler id " + a.SchedulerID + ")"
}

// formatDevice returns a suffix such as ", GPU 5" for the only faulty rank, or "". It
// prefers the exporter's index, which is the one that nvidia-smi and npu-smi use.
func (a *Alert) formatDevice() string {
	if hardware := a.Evidence.Hardware; hardware != nil {
		for i := range hardware.Devices {
			if device := &hardware.Devices[i]; device.Rank != nil {
				return fmt.Sprintf(", %s %d", device.Type, device.Index)
			}
		}
	}
	if len(a.Evidence.Devices) == 1 {
		return fmt.Sprint(", device ", a.Evidence.Devices[0])
	}
	if processes := a.Evidence.Processes; len(processes) == 1 && processes[0].Device != nil {
		return fmt.Sprint(", device ", *processes[0].Device)
	}
	return ""
}

// formatPID returns a suffix such as ", pid 40211" for the only faulty rank, or "".
func (a *Alert) formatPID() string {
	if processes := a.Evidence.Processes; len(processes) == 1 && processes[0].PID != 0 {
		return fmt.Sprint(", pid ", processes[0].PID)
	}
	return ""
}

// formatNodeEvidence returns the lines for the hardware evidence and the hosts' history.
func (a *Alert) formatNodeEvidence() (lines []string) {
	if hardware := a.Evidence.Hardware; hardware != nil {
		lines = append(lines, hardware.Summary)
	}
	for _, history := range a.Evidence.HostHistory[:min(len(a.Evidence.HostHistory), maxListItems)] {
		lines = append(lines, fmt.Sprintf("%s was at fault in %d jobs this week.", history.Host, history.JobCount))
	}
	return lines
}
