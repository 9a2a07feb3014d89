package msmonitor

import (
	"bytes"

	"monitord/internal/profile"
	"monitord/internal/profile/internal/hccl"
	"monitord/internal/profile/internal/jsonscan"
)

// role is the type of work that a Kernel line describes.
type role uint8

const (
	computeRole role = iota + 1
	copyRole
	// commRole is a task of HCCL's. Its time includes waiting, and the
	// collective that it serves has a Communication line of its own.
	commRole
)

// classifyKernel returns a kernel's role by its name or its type.
func classifyKernel(text string) role {
	switch {
	case hccl.IsCommTask(text):
		return commRole
	case hccl.IsCopyTask(text):
		return copyRole
	}
	return computeRole
}

// kind is zero for a role that produces no record.
func (r role) kind() profile.Kind {
	return [...]profile.Kind{computeRole: profile.Compute, copyRole: profile.Copy, commRole: 0}[r]
}

// classifyAPI distinguishes launches from other calls. The node level reports each launch,
// as "launch" or under its operator's name; the levels around it repeat those.
func classifyAPI(kind, name []byte) profile.Kind {
	if string(kind) != "NodeAPI" && string(kind) != "API" {
		return profile.Call
	}
	if !hccl.IsNodeLaunch(name) {
		return profile.Call
	}
	return profile.Launch
}

// parseStepMarker recognises the framework's own marker, "step N".
func parseStepMarker(name, domain []byte) (int64, bool) {
	digits, found := bytes.CutPrefix(name, []byte("step "))
	if !found || (len(domain) > 0 && string(domain) != "default") {
		return 0, false
	}
	step, ok := jsonscan.Value(digits).Int()
	return step, ok && step >= 0
}

// maxCount is above any real number of elements, and keeps sums of bytes from overflowing.
const maxCount = 1 << 44
