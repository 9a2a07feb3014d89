package sim

import (
	"strings"

	"monitord/internal/profile"
)

// activity is a named kernel, collective or host call.
type activity uint8

const (
	embedding activity = iota
	norm
	projection
	attention
	feedForward
	activation
	experts
	normGrad
	projectionGrad
	attentionGrad
	feedForwardGrad
	activationGrad
	head
	loss
	optimizer

	allReduce
	allGather
	reduceScatter
	allToAll
	send
	recv
	sendRecv

	loading
	saving
	collecting
	synchronizing
	launching
	activityCount
)

// platformNames holds an activity's name on each platform, and its framework operator.
type platformNames struct {
	ascend, nvidia, operator string
	op                       profile.Op
}

const ncclArgs = "(ncclDevKernelArgsStorage<4096ul>)"

var activityNames = [activityCount]platformNames{
	embedding:       {ascend: "GatherV2", nvidia: "indexSelectLargeIndex", operator: "aten::embedding"},
	norm:            {ascend: "RmsNorm", nvidia: "rmsnorm_fwd_kernel", operator: "aten::rms_norm"},
	projection:      {ascend: "MatMulV2", nvidia: "sm90_xmma_gemm_bf16bf16_tn_128x128x64", operator: "aten::linear"},
	attention:       {ascend: "FlashAttentionScore", nvidia: "flash_fwd_kernel", operator: "aten::scaled_dot_product_attention"},
	feedForward:     {ascend: "MatMulV3", nvidia: "sm90_xmma_gemm_bf16bf16_tn_256x128x64", operator: "aten::matmul"},
	activation:      {ascend: "SwiGlu", nvidia: "triton_poi_fused_silu_mul", operator: "aten::silu"},
	experts:         {ascend: "GroupedMatmul", nvidia: "cutlass_grouped_gemm", operator: "aten::_grouped_mm"},
	normGrad:        {ascend: "RmsNormGrad", nvidia: "rmsnorm_bwd_kernel", operator: "RmsNormBackward0"},
	projectionGrad:  {ascend: "MatMulV2Grad", nvidia: "sm90_xmma_gemm_bf16bf16_nt_128x128x64", operator: "LinearBackward0"},
	attentionGrad:   {ascend: "FlashAttentionScoreGrad", nvidia: "flash_bwd_kernel", operator: "ScaledDotProductAttentionBackward0"},
	feedForwardGrad: {ascend: "MatMulV3Grad", nvidia: "sm90_xmma_gemm_bf16bf16_nt_256x128x64", operator: "MmBackward0"},
	activationGrad:  {ascend: "SwiGluGrad", nvidia: "triton_poi_fused_silu_backward", operator: "SiluBackward0"},
	head:            {ascend: "BatchMatMulV2", nvidia: "sm90_xmma_gemm_bf16f32_tn_256x256x64", operator: "aten::bmm"},
	loss:            {ascend: "SoftmaxCrossEntropyWithLogits", nvidia: "cunn_SoftMaxForward", operator: "aten::cross_entropy_loss"},
	optimizer:       {ascend: "ApplyAdamW", nvidia: "multi_tensor_apply_kernel", operator: "aten::_fused_adamw_"},

	allReduce:     {"hcom_allReduce_", "ncclDevKernel_AllReduce_Sum_bf16_RING_LL" + ncclArgs, "c10d::allreduce_", profile.AllReduce},
	allGather:     {"hcom_allGather_", "ncclDevKernel_AllGather_RING_LL" + ncclArgs, "c10d::_allgather_base_", profile.AllGather},
	reduceScatter: {"hcom_reduceScatter_", "ncclDevKernel_ReduceScatter_Sum_bf16_RING_LL" + ncclArgs, "c10d::_reduce_scatter_base_", profile.ReduceScatter},
	allToAll:      {"hcom_alltoallv_", "ncclDevKernel_SendRecv" + ncclArgs, "c10d::alltoall_base_", profile.AllToAll},
	send:          {"hcom_send_", "ncclDevKernel_SendRecv" + ncclArgs, "c10d::send", profile.Send},
	recv:          {"hcom_receive_", "ncclDevKernel_SendRecv" + ncclArgs, "c10d::recv_", profile.Recv},
	sendRecv:      {"hcom_batchSendRecv_", "ncclDevKernel_SendRecv" + ncclArgs, "c10d::batch_isend_irecv", profile.SendRecv},

	loading:       {ascend: "dataloader", nvidia: "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"},
	saving:        {ascend: "save_checkpoint", nvidia: "save_checkpoint"},
	collecting:    {ascend: "gc", nvidia: "Python GC"},
	synchronizing: {ascend: "aclrtSynchronizeStream", nvidia: "cudaStreamSynchronize"},
	launching:     {ascend: "launch", nvidia: "cudaLaunchKernel"},
}

func (j *Job) activityName(a activity) string {
	name := activityNames[a].ascend
	if j.isNVIDIA() || a == loading && j.Feed == profile.Ascend { // PyTorch itself names that range
		name = activityNames[a].nvidia
	}
	if a <= optimizer {
		name += strings.Repeat("_", max(j.Recording.KernelNameLength-len(name), 0))
	}
	return name
}
