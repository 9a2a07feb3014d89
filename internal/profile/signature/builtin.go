package signature

import "monitord/internal/profile"

// Builtin holds the signatures of PyTorch, CUDA, ROCm, NCCL, gloo, CANN, HCCL and common
// trainers. One message often has several phrases, so specific causes precede the
// generic wrappers that report them.
var Builtin = Table{
	// CANN 507055 is a memory fault on the peer's device, and its text contains the local fault's.
	{Name: "peer device fault", Cause: profile.CauseException, Secondary: true, Phrases: []string{
		"error code is 507055", "SUSPECT MEM ERROR", "SUSPECT REMOTE ERROR", "FORCE STOP",
	}},

	{Name: "uncorrectable ECC error", Cause: profile.CauseHardware, Phrases: []string{
		"uncorrectable ECC error", "Uncorrectable ECC", "cudaErrorECCUncorrectable", "CUDA_ERROR_ECC_UNCORRECTABLE",
		"hipErrorECCNotCorrectable", "HBM MULTI BIT ECC ERROR", "multi-bit ECC error", "UCE ERROR",
		"error code is 507053", "error code is 507054",
	}},
	{Name: "device interconnect error", Cause: profile.CauseHardware, Phrases: []string{
		"uncorrectable NVLink error", "cudaErrorNvlinkUncorrectable", "CUDA_ERROR_NVLINK_UNCORRECTABLE",
		"over nvlink or a hardware error", "HCCS LINK ERROR", "error code is 507056",
	}},
	{Name: "device lost", Cause: profile.CauseHardware, Phrases: []string{
		"fallen off the bus", "GPU is lost", "Unable to determine the device handle", "GPU requires reset",
		"lost heartbeat", "error code is 507010", "HW Exception by GPU",
	}},

	{Name: "device out of memory", Cause: profile.CauseOutOfMemory, Phrases: []string{
		"CUDA out of memory", "HIP out of memory", "NPU out of memory", "XPU out of memory", "error: out of memory",
		"'out of memory'", "CUDA_ERROR_OUT_OF_MEMORY", "cudaErrorMemoryAllocation", "_STATUS_ALLOC_FAILED",
		"Failed to CUDA calloc", "Memory not enough", "error code is 207001", "EL0004",
		"RESOURCE_EXHAUSTED: Out of memory", "torch.OutOfMemoryError", "cuda.OutOfMemoryError",
	}},
	{Name: "host out of memory", Cause: profile.CauseOutOfMemory, Phrases: []string{
		"can't allocate memory", "Cannot allocate memory", "std::bad_alloc", "MemoryError", "running low on memory",
		"is killed by signal: Killed", "insufficient shared memory", "out of shared memory",
	}},

	{Name: "illegal memory access", Cause: profile.CauseDeviceError, Phrases: []string{
		"illegal memory access", "CUDA_ERROR_ILLEGAL_ADDRESS", "misaligned address", "Memory access fault by GPU",
	}},
	{Name: "device-side assert", Cause: profile.CauseDeviceError, Phrases: []string{"device-side assert triggered"}},
	{Name: "AI Core error", Cause: profile.CauseDeviceError, Phrases: []string{
		"aicore error", "aicore exception", "aivec error", "AI Core Error", "AI Core error", "vector core exception",
		"aicore execution is abnormal", "error code is 507015", "error code is 507018", "error code is 507035",
	}},

	{Name: "file system full", Cause: profile.CauseStorage, Phrases: []string{
		"No space left on device", "Disk quota exceeded", "PytorchStreamWriter failed writing", "] . unexpected pos ",
	}},
	{Name: "file system error", Cause: profile.CauseStorage, Phrases: []string{
		"Stale file handle", "Input/output error", "Read-only file system", "Remote I/O error",
		"Cannot send after transport endpoint shutdown", "[Errno 107] Transport endpoint is not connected",
	}},

	{Name: "non-finite loss or gradient", Cause: profile.CauseNaN, Phrases: []string{
		"found NaN in local", "found Inf in local", "Unexpected result nan", "Unexpected result inf",
		"gradient norm is not finite", "is non-finite, so it cannot be clipped", "returned nan values in its",
		"loss scale already at minimum", "loss is nan", "Loss is nan", "loss is NaN", "Loss is NaN", "NaN loss",
		"Loss became infinite or NaN", "loss is not finite", "Loss is not finite", "there is nan in",
	}},

	{Name: "InfiniBand or RoCE error", Cause: profile.CauseNetwork, Phrases: []string{
		"NET/IB : Got completion", "NET/IB: Got completion", "Got async event : port error", "IBV_WC_RETRY_EXC_ERR",
		"Call to ibv_", "NET/OFI Request", "error cqe", "ERROR CQE", "EI0013",
	}},

	{Name: "collective timeout", Cause: profile.CauseTimeout, Secondary: true, Phrases: []string{
		"Watchdog caught collective operation timeout", "ms for recv operation", "ms for send operation",
		"Notify register times out", "Getting socket times out", "EI0002", "EI0006", "error code is 507048",
		"failed to pass monitoredBarrier",
	}},
	{Name: "watchdog abort", Cause: profile.CauseTimeout, Secondary: true, Phrases: []string{
		"watchdog got stuck for", "Received a dump signal due to a collective timeout", "Observed flight recorder dump signal",
	}},
	{Name: "connection lost", Cause: profile.CauseException, Secondary: true, Phrases: []string{
		"Connection closed by peer", "Connection reset by peer", "Connection closed by remote peer", "ncclRemoteError",
		"remote process exited", "NCCL communicator was aborted", "Socket closed", "Socket unexpectedly closed",
		"failed to recv, got 0 bytes", "Failed to recv, got 0 bytes", "Connection was likely closed",
		"RendezvousConnectionError", "RendezvousClosedError", "DistNetworkError: Broken pipe", "]: Broken pipe",
		"Application timeout caused pair closure", "ActorDiedError", "node is timed out",
	}},
	{Name: "rendezvous timeout", Cause: profile.CauseTimeout, Secondary: true, Phrases: []string{
		"RendezvousTimeoutError", "clients joined", "wait timeout after", "Socket Timeout", "client socket has timed out",
		"Timed out initializing process group",
	}},

	{Name: "NCCL system error", Cause: profile.CauseNetwork, Phrases: []string{
		"ncclSystemError", "No route to host", "Network is unreachable",
	}},
	{Name: "device runtime error", Cause: profile.CauseDeviceError, Phrases: []string{
		"CUDA error: ", "HIP error: ", "cuDNN error: ", "ncclUnhandledCudaError", "CUBLAS_STATUS_", "Triton Error [CUDA]",
		"error code is 507011",
	}},
	{Name: "loader worker killed", Cause: profile.CauseSignal, Phrases: []string{"is killed by signal: "}},
}
