package hardware

import "monitord/internal/alert"

// xidClass classifies an Xid by the kind of fault that it indicates.
type xidClass int

const (
	// warningXid may indicate a fault of the device, but does not explain a crash.
	warningXid xidClass = iota
	// fatalXid is a fault of the device, its links or its firmware that terminates a process.
	fatalXid
	// benignXid is usually caused by the application, or follows another error.
	benignXid
)

func classifyXid(xid int) (class xidClass, description string) {
	switch xid {
	case 48, 94, 95, 140:
		return fatalXid, "uncorrectable ECC error"
	case 64:
		return fatalXid, "row remapping failure"
	case 79:
		return fatalXid, "GPU has fallen off the bus"
	case 74, 144, 145, 146, 147, 148, 149, 150:
		return fatalXid, "NVLink error"
	case 62, 119, 120:
		return fatalXid, "firmware error"
	case 13, 31, 43:
		return benignXid, "usually an application error"
	case 45, 154:
		return benignXid, "consequence of another error"
	}
	return warningXid, "driver error"
}

func newXidError(xid int) alert.DeviceError {
	class, description := classifyXid(xid)
	return alert.DeviceError{Xid: xid, Description: description, Fatal: class == fatalXid}
}

func isBenign(e *alert.DeviceError) bool {
	class, _ := classifyXid(e.Xid)
	return class == benignXid
}
