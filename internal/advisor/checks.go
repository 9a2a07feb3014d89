package advisor

import (
	"strings"

	"monitord/internal/alert"
	"monitord/internal/model"
	"monitord/internal/profile"
)

// check is one kind of finding.
type check struct {
	dimension    Dimension
	kind         string
	requiredData dataSet
	measure      measure
	// isWork is set for a measure that is necessary work, so that only a gap between ranks is avoidable.
	isWork bool
	// phrase completes "Rank 3 ...", given a time per step.
	phrase string
	// action is the remediation. ascendAction, if any, follows it for an Ascend job.
	action, ascendAction string
	// details is the list that explains the measure, when hasDetails is set.
	details    list
	hasDetails bool
	// find replaces the comparison of measure. With nil candidates it considers all ranks.
	find func(c *check, r *run, candidates []int) []Finding
}

func (c *check) describeAction(r *run) string {
	if c.measure == computeTime && c.isWork && r.feed.PhasesOnly {
		return "Compare the two ranks' operators in the traces of monitord profile."
	}
	action := c.action
	if r.feed.Ascend && c.ascendAction != "" {
		action += " " + c.ascendAction
	}
	if c.measure == dispatchIdle && r.hasSetting(profile.StackRecording) {
		return "The profiler recorded Python stacks (with_stack), which slows dispatch: first profile without them. " + action
	}
	return action
}

func (r *run) hasSetting(key string) bool {
	for _, s := range r.ranks {
		if s.settings[key] != "" {
			return true
		}
	}
	return false
}

// hostAction is the alerts' remediation for a host cause, as a sentence.
func hostAction(cause string) string {
	text := alert.Remediation(alert.HostBound, cause)
	return strings.ToUpper(text[:1]) + text[1:]
}

var checks = []check{
	{
		dimension: Computation, kind: "kernels", requiredData: kernelData, measure: computeTime, isWork: true,
		phrase: "computes for %s a step",
		action: "If all kernels are slower, check the device's clock, temperature and ECC counters; " +
			"if only a few, compare the two ranks' input shapes.",
	},
	{
		dimension: Computation, kind: "stage_imbalance", requiredData: kernelData, find: findStageImbalance,
		action: "Move layers from the heavy stage to the light one.",
	},
	{
		dimension: Computation, kind: "expert_load", requiredData: expertData, find: findExpertImbalance,
		action: "Raise the router's load-balancing loss, limit the experts' capacity, or spread the busiest experts over more ranks.",
	},
	{
		dimension: Computation, kind: "clock", requiredData: clockData, measure: clockLoss,
		phrase: "loses up to %s a step to a core clock below the job's highest",
		action: "Check the device's cooling and power limit.",
	},
	{
		dimension: Computation, kind: "aicpu", requiredData: kernelData, measure: aicpuTime, details: aicpuKernels, hasDetails: true,
		phrase: "spends %s a step in AI CPU kernels",
		action: "Give these operators a data type that the AI Core supports (int64 and float64 often are not), or replace them.",
	},
	{
		dimension: Schedule, kind: "dataloader", requiredData: hostData, measure: loaderIdle,
		phrase: "idles %s a step for the data loader",
		action: hostAction(model.CauseLoader),
	},
	{
		dimension: Schedule, kind: "gc", requiredData: hostData, measure: gcIdle,
		phrase: "idles %s a step in garbage collection",
		action: hostAction(model.CauseGC),
	},
	{
		dimension: Schedule, kind: "synchronize", requiredData: hostData, measure: syncIdle,
		phrase: "idles %s a step in stream synchronisation",
		action: hostAction(model.CauseSync),
	},
	{
		dimension: Schedule, kind: "compile", requiredData: hostData, measure: compileIdle,
		phrase: "idles %s a step while operators compile",
		action: hostAction(model.CauseCompile), ascendAction: "Call torch_npu.npu.set_compile_mode(jit_compile=False).",
	},
	{
		dimension: Schedule, kind: "checkpoint", requiredData: hostData, measure: checkpointIdle,
		phrase: "idles %s a step, on average, for checkpoints",
		action: "Save asynchronously, or less often.",
	},
	{
		dimension: Schedule, kind: "dispatch", requiredData: hostData, measure: dispatchIdle, details: idleCauses, hasDetails: true,
		phrase: "idles %s a step until the host launches more work",
		action: hostAction(model.CauseDispatch),
	},
	{dimension: Schedule, kind: "environment", find: findHarmfulSettings},
	{
		dimension: Memory, kind: "allocation", requiredData: allocationData, measure: memoryTime,
		phrase: "spends %s a step allocating and releasing device memory",
		action: hostAction(model.CauseMemory) + " Set expandable_segments:True in the allocator's configuration.",
	},
	{
		dimension: Communication, kind: "exposed_communication", find: findExposedComm,
		action: "Overlap communication with compute (gradient buckets, prefetching), or give each rank more work per step.",
	},
	{
		dimension: Communication, kind: "bandwidth", requiredData: linkData, find: findSlowRoutes,
		action: "For RDMA, check the port's error counters, the cable and the switch's congestion; " +
			"within a host, check link width and that buffers are aligned to 512 bytes.",
	},
	{
		dimension: Communication, kind: "group_transfer", requiredData: collectiveData, find: findSlowGroups,
		action: "Check the links among this group's members, and whether it crosses more switches than the other.",
	},
	{
		dimension: Communication, kind: "small_packets", requiredData: linkData, measure: smallPacketTime,
		phrase: "loses up to %s a step to small packets",
		action: "Use larger gradient buckets or batches, so that fewer and larger messages are sent.",
	},
	{
		dimension: Communication, kind: "retries", requiredData: linkData, measure: retryTime,
		phrase: "spends about %s a step in retransmitted collectives",
		action: "Check the port's error counters, and that flow control and traffic class agree between adapter and switch.",
	},
}
