package alert

import "monitord/internal/model"

// hostCause describes a host activity that can stall a device.
type hostCause struct {
	// label names the activity at the start of a sentence.
	label       string
	remediation string
}

var hostCauses = map[string]hostCause{
	model.CauseLoader: {
		"The data loader",
		"check the loader's workers, and the storage and CPUs that they use.",
	},
	model.CauseGC: {
		"Garbage collection",
		"call gc.freeze() after initialization, or call gc.disable() and then gc.collect() at the same step on every rank.",
	},
	model.CauseCompile: {
		"Operator compilation",
		"look for changing shapes, and disable just-in-time compilation or cache its results.",
	},
	model.CauseMemory: {
		"Device memory allocation",
		"check for memory pressure, and for calls that empty the allocator's cache.",
	},
	model.CauseSync: {
		"Synchronization with the device",
		"remove calls such as .item() and .cpu() from the step.",
	},
	model.CausePause: {
		"A pause of the host",
		"look for garbage collection, blocking I/O or a slow loader in this process; py-spy shows where it blocks.",
	},
	model.CauseDispatch: {
		"Slow dispatch on the host",
		"check the host's CPU load, affinity and frequency.",
	},
}

// DescribeHostCause returns the phrase that names a host cause at the start of a
// sentence. An operator's or range's name is returned unchanged.
func DescribeHostCause(cause string) string {
	if known, ok := hostCauses[cause]; ok {
		return known.label
	}
	return cause
}

// Remediation returns what to check for a cause on the side that bound names. It
// starts in lower case, as Alert.Next does.
func Remediation(bound Bound, cause string) string {
	switch bound {
	case DeviceBound:
		return "check this device's clock, temperature and ECC counters."
	case NetworkBound:
		return "check the link state, error counters and retransmissions of these ranks' ports, cables and switches."
	case HostBound:
		if known, ok := hostCauses[cause]; ok {
			return known.remediation
		}
		return "sample this process with py-spy to see what it runs or waits for, and " +
			hostCauses[model.CauseDispatch].remediation
	default:
		return "profile this rank for a few steps to see whether its host or its device is slow."
	}
}
