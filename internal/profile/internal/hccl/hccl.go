// Package hccl classifies, for all Ascend formats, the names used by Huawei's
// communication library and of the device runtime.
package hccl

import (
	"bytes"
	"regexp"
)

var (
	hcclTask = regexp.MustCompile(`(?i)^(hcom|hccl|communication$|notify_?(wait|record)|RunAicpu\w*(Rpc|Kfc)|AivKernel$|` +
		`aiv_(all_?(reduce|gather|to_?all)|reduce_?scatter|broadcast)|` +
		`(all_?(reduce|gather|to_?all)|reduce|broadcast|scatter|send|receive|batch)\w*AicpuKernel)`)
	copyTask = regexp.MustCompile(`(?i)^(memcpy|memset_async|sdma)`)
)

// IsCommTask reports whether a kernel's name or type is that of a task which serves a collective.
func IsCommTask(text string) bool { return hcclTask.MatchString(text) }

// IsCopyTask reports whether a kernel's name or type is that of a memory copy or fill.
func IsCopyTask(text string) bool { return copyTask.MatchString(text) }

// IsNodeLaunch reports whether a call that msMonitor lists at the node level is a launch.
func IsNodeLaunch(name []byte) bool {
	for _, prefix := range [...]string{"aclrt", "aclop", "rt"} {
		if bytes.HasPrefix(name, []byte(prefix)) {
			return false
		}
	}
	if bytes.HasSuffix(name, []byte("Tiling")) || bytes.HasSuffix(name, []byte("GetWorkspaceSize")) {
		return false
	}
	return true
}

// ElementSize is in bytes, and zero for an unknown type.
func ElementSize(dataType []byte) int64 {
	switch string(dataType) {
	case "INT8", "UINT8", "HIF8", "FP8E4M3", "FP8E5M2", "FP8E8M0":
		return 1
	case "INT16", "UINT16", "FP16", "BFP16", "BF16":
		return 2
	case "INT32", "UINT32", "FP32":
		return 4
	case "INT64", "UINT64", "FP64":
		return 8
	case "INT128":
		return 16
	}
	return 0
}
