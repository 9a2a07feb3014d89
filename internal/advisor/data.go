package advisor

import (
	"monitord/internal/model"
	"monitord/internal/profile"
)

// dataSet is a set of the measurements that an input provides.
type dataSet uint8

const (
	kernelData dataSet = 1 << iota
	hostData
	// allocationData is set for input that has the runtime's calls.
	allocationData
	clockData
	linkData
	collectiveData
	expertData
)

func detectData(summary *model.StepSummary) dataSet {
	var has dataSet
	set := func(what dataSet, present bool) {
		if present {
			has |= what
		}
	}
	set(kernelData, summary.Capabilities.Has(model.HasCompute))
	set(hostData, summary.Capabilities.Has(model.HasCompute) && (summary.Capabilities.Has(model.HasLaunches) || len(summary.HostOps) > 0))
	set(allocationData, summary.MemoryCalls > 0)
	set(clockData, summary.ClockMHz > 0)
	set(linkData, len(summary.Links) > 0 || summary.Retries > 0)
	set(collectiveData, len(summary.Collectives) > 0)
	set(expertData, summary.ExpertTokens > 0)
	return has
}

// isMeasuredBy reports whether a zero in s is a measurement. An allocation time of zero is valid.
func (d dataSet) isMeasuredBy(s *rankSums) bool { return d == allocationData || s.has&d == d }

// skippedAnalysis describes how to collect a data set, on Ascend and elsewhere.
type skippedAnalysis struct{ analysis, onAscend, elsewhere string }

const noAllocations = "None was recorded, as is normal once the allocator's cache is warm."

// skippedAnalyses has no entry for expertData, which most models lack.
var skippedAnalyses = map[dataSet]skippedAnalysis{
	kernelData: {
		"kernels",
		"Profile device activity, or add Kernel to msMonitor's activity kinds.",
		"Record device activity with torch.profiler, or with monitord profile.",
	},
	hostData: {
		"idle time",
		"Profile CPU and NPU activity together, or add Marker and NodeAPI to msMonitor's activity kinds.",
		"Record CPU and device activity together with torch.profiler, or with monitord profile.",
	},
	allocationData: {
		"allocation calls",
		noAllocations + " They are recorded only at profiler level 1, or with AclAPI among msMonitor's activity kinds.",
		noAllocations,
	},
	clockData: {
		"core clock",
		"Use the profiler's database export, which has AICORE_FREQ.",
		"This profiler does not record it; run the daemon with --device-metrics-url.",
	},
	linkData: {
		"link bandwidth, small packets and retries",
		"Use profiler level 1, and keep analysis.db or the communication JSON files.",
		"This profiler does not record traffic per link.",
	},
	collectiveData: {
		"collectives",
		"Profile device activity on every rank, or add Communication to msMonitor's activity kinds.",
		"Profile every rank, or turn on NCCL Inspector.",
	},
}

// describeSkipped reports false for a data set that is never listed.
func (d dataSet) describeSkipped(dimension Dimension, feed profile.FeedInfo) (Skipped, bool) {
	text, listed := skippedAnalyses[d]
	if feed.Ascend {
		return Skipped{dimension, text.analysis, text.onAscend}, listed
	}
	return Skipped{dimension, text.analysis, text.elsewhere}, listed
}

// isRecordableBy reports whether some setting makes the feed's profiler record the data set.
func (d dataSet) isRecordableBy(feed profile.FeedInfo) bool {
	switch d {
	case clockData, linkData:
		return feed.ReportsLinks
	case allocationData: // Other profilers record the calls whenever there are any.
		return feed.Ascend
	case collectiveData:
		return !feed.PhasesOnly
	default:
		return true
	}
}
