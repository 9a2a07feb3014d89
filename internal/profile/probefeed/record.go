package probefeed

import "monitord/internal/profile"

// Record is one line. Kind determines which of the other fields are set. Times are in nanoseconds.
type Record struct {
	// Kind is "header", "step", "stall", "window" or "exit".
	Kind string `json:"kind"`
	Header

	Step int64 `json:"step"`
	// Start is the start of the process in a header, and of the step in a step record.
	Start    int64            `json:"start_ns"`
	Time     int64            `json:"time_ns"`
	Duration int64            `json:"duration_ns"`
	Phases   map[string]Phase `json:"phases"`
	Partial  bool             `json:"partial"`
	Profiled bool             `json:"profiled"`

	Idle        int64                `json:"idle_ns"`
	Phase       string               `json:"phase"`
	Collective  string               `json:"collective"`
	DeviceBusy  bool                 `json:"device_busy"`
	HoldsGIL    bool                 `json:"holds_gil"`
	Stopped     bool                 `json:"stopped"`
	OutsideLoop bool                 `json:"outside_loop"`
	Stack       []profile.StackFrame `json:"stack"`
	// InnerFrames counts the innermost frames of Stack that are not on the optimizer step's stack too.
	InnerFrames    int    `json:"inner_frames"`
	FlightRecorder []byte `json:"flight_recorder"`

	// ID is that of the request for a window. Refusal is the reason why it was not recorded, or File names it.
	ID      string `json:"id"`
	Refusal string `json:"refusal"`
	File    string `json:"file"`

	Code      *int       `json:"code"`
	Signal    int        `json:"signal"`
	Orderly   bool       `json:"orderly"`
	Exception *Exception `json:"exception"`
}

// Header identifies the process. It is the first line of each file, and is repeated when it changes.
type Header struct {
	Version     int    `json:"version"`
	Rank        int    `json:"rank"`
	WorldSize   int    `json:"world_size"`
	Host        string `json:"host"`
	PID         int    `json:"pid"`
	SchedulerID string `json:"scheduler_id"`
	Stage       *int   `json:"stage"`
	Device      *struct {
		Index      int    `json:"index"`
		UUID       string `json:"uuid"`
		PCIAddress string `json:"pci_address"`
	} `json:"device"`
}

// Phase holds one phase's totals for a step. Wait, GC and RunQueue are parts of Host;
// DeviceWait and DeviceBusy are disjoint parts of Device.
type Phase struct {
	Host       int64  `json:"host_ns"`
	Wait       int64  `json:"wait_ns"`
	GC         int64  `json:"gc_ns"`
	RunQueue   int64  `json:"run_queue_ns"`
	Device     *int64 `json:"device_ns"`
	DeviceWait int64  `json:"device_wait_ns"`
	DeviceBusy int64  `json:"device_busy_ns"`
}

// Exception describes an uncaught exception.
type Exception struct {
	Type string `json:"type"`
	// Phrases lists the phrases of signature.Builtin that the message contains.
	Phrases []string `json:"phrases"`
	// InCollective is set if a wait for other ranks raised it.
	InCollective bool `json:"in_collective"`
}
