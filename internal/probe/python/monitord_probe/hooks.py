"""Patches torch and the trainers so that they call the recorder.

The patches are at the level of the C++ bindings, because torch.compile recognizes public functions such
as dist.all_reduce by identity. While dynamo traces a wrapper, it reduces to the original call.
"""

import atexit
import contextlib
import ctypes
import functools
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .channel import warn_once
from .recorder import Recorder
from .stacks import PROBE_DIRECTORY

Function = Callable[..., Any]

MIN_TORCH_VERSION = (2, 4)
# The methods of ProcessGroup, by the prefix of their name. A longer prefix precedes a shorter one.
OPERATIONS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "all_to_all": "all_to_all",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
    "barrier": "barrier",
    "monitored_barrier": "barrier",
    "end_coalescing": "coalesced",
    "send": "send",
    "recv": "recv",
}
# The functions that save a checkpoint or run an evaluation, by module.
SCOPES = {
    "torch.distributed.checkpoint.state_dict_saver": {"save": "checkpoint", "async_save": "checkpoint"},
    "safetensors.torch": {"save_file": "checkpoint"},
    "accelerate.accelerator": {"Accelerator.save_state": "checkpoint"},
    "transformers.trainer": {"Trainer._save_checkpoint": "checkpoint", "Trainer.evaluate": "evaluation"},
    "lightning.pytorch.trainer.trainer": {"Trainer.save_checkpoint": "checkpoint"},
    "pytorch_lightning.trainer.trainer": {"Trainer.save_checkpoint": "checkpoint"},
    "lightning.pytorch.loops.evaluation_loop": {"_EvaluationLoop._evaluation_step": "evaluation"},
    "pytorch_lightning.loops.evaluation_loop": {"_EvaluationLoop._evaluation_step": "evaluation"},
    "deepspeed.runtime.engine": {"DeepSpeedEngine.save_checkpoint": "checkpoint"},
}

# install sets these.
recorder: Recorder
is_tracing: Callable[[], bool]
set_eval_frame: Function
wrapper_codes: list[CodeType] = []


def is_raised_by_job(error: Exception) -> bool:
    """Reports whether error comes from the job's code, as when a signal handler interrupts the probe."""
    own_directories = (PROBE_DIRECTORY, os.path.dirname(torch.__file__), "<frozen")
    standard_library = sysconfig.get_path("stdlib")
    for frame, _ in traceback.walk_tb(error.__traceback__):
        path = frame.f_code.co_filename
        is_standard = path.startswith(standard_library) and "-packages" not in path
        if not is_standard and not path.startswith(own_directories):
            return True
    return False


def call_safely(function: Function, *args: Any) -> Any:
    """Calls function with dynamo's frame evaluation off. An exception disables the probe and returns None."""
    frame_callback = set_eval_frame(None)
    try:
        return function(*args)
    except Exception as error:
        if is_raised_by_job(error):
            raise
        warn_once(f"disabled after an internal error: {type(error).__name__}: {error}")
        with contextlib.suppress(Exception):
            recorder.disable()
        return None
    finally:
        set_eval_frame(frame_callback)


def patch(owner: Any, path: str, create_wrapper: Callable[..., Function], *args: Any) -> None:
    """Replaces the function at a dotted path below owner, if it exists, by create_wrapper(function, *args)."""
    *parents, name = path.split(".")
    for parent in parents:
        owner = getattr(owner, parent, None)
    original = getattr(owner, name, None)
    if original is None:
        return
    wrapper = functools.wraps(original)(create_wrapper(original, *args))
    # pybind11 detects a call from an overriding method by the calling frame's name and first argument.
    # Under another name, a virtual method of a Python subclass would recurse forever.
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)  # type: ignore[attr-defined]
    exclude_from_dynamo(wrapper)
    setattr(owner, name, wrapper)


def exclude_from_dynamo(function: Any) -> None:
    """Keeps dynamo from compiling function when it is called between two graphs."""
    wrapper_codes.append(function.__code__)
    skip_wrapper_codes(sys.modules.get("torch._dynamo.eval_frame"))


def skip_wrapper_codes(eval_frame: Any) -> None:
    while wrapper_codes and hasattr(eval_frame, "skip_code"):
        eval_frame.skip_code(wrapper_codes.pop())


def wrap_scope(original: Function, phase: str) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_tracing() or not call_safely(recorder.begin_scope, phase):
            return original(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        finally:
            call_safely(recorder.end_scope)

    return wrapper


def wrap_notification(original: Function, before: Function | None, after: Function | None = None) -> Function:
    """Passes the first argument to before and after, which run around the original."""

    def wrapper(first: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return original(first, *args, **kwargs)
        if before:
            call_safely(before, first)
        try:
            return original(first, *args, **kwargs)
        finally:
            if after:
                call_safely(after, first)

    return wrapper


def wrap_wait(original: Function, name: str, begin: Function | None = None) -> Function:
    """Times original as a wait. begin(name, first, args) replaces Recorder.begin_wait if it is given."""

    def wrapper(first: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return original(first, *args, **kwargs)
        is_timed = call_safely(begin, name, first, args) if begin else call_safely(recorder.begin_wait, name)
        try:
            return original(first, *args, **kwargs)
        except Exception as error:
            recorder.failed_wait_id = id(error)
            raise
        finally:
            if is_timed:
                call_safely(recorder.end_wait)

    return wrapper


def begin_operation(name: str, group: Any, args: tuple[Any, ...]) -> bool:
    """Notes a ProcessGroup call. It is a wait if it is synchronous: NCCL then returns no Work."""
    if name == "coalesced":
        return recorder.begin_wait("")
    recorder.last_operation = name
    if name in ("send", "recv"):
        # Only groups that init_process_group or new_group created have a name.
        with contextlib.suppress(RuntimeError):
            recorder.transfer_groups.add(group.group_name)
        return False
    is_synchronous = name == "barrier" or (args and not getattr(args[-1], "asyncOp", True))
    return bool(is_synchronous) and recorder.begin_wait(name)


def begin_stream_wait(name: str, stream: Any, _args: tuple[Any, ...]) -> bool:
    """FSDP communicates on side streams, and makes the training stream wait for their events."""
    return recorder.timeline is not None and stream == recorder.timeline.stream and recorder.begin_wait(name)


def wrap_tensor_wait(original: Function) -> Function:
    timed = wrap_wait(original, "wait_tensor")
    exclude_from_dynamo(timed)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return timed(*args, **kwargs) if args else original(**kwargs)

    return wrapper


def wrap_native_collective(original: Function) -> Function:
    """Times the backward node of a collective that waits in C++, where wrap_tensor_wait cannot see it."""

    def begin_node(_gradients: Any) -> None:
        call_safely(recorder.begin_wait, "wait_tensor")

    def end_node(_inputs: Any, _outputs: Any) -> None:
        if recorder.open_wait == "wait_tensor":
            call_safely(recorder.end_wait)

    def add_hooks(result: Any) -> None:
        if type(result) is torch.Tensor and type(result.grad_fn).__name__ == "CppFunction":
            result.grad_fn.register_prehook(begin_node)
            result.grad_fn.register_hook(end_node)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if recorder.thread_id:
            call_safely(add_hooks, result)
        return result

    exclude_from_dynamo(begin_node)
    exclude_from_dynamo(end_node)
    return wrapper


def begin_reduction_wait() -> None:
    if recorder.scope == "backward":
        call_safely(recorder.start_wait_timer, "all_reduce")


def queue_reduction_wait(_gradients: Any) -> None:
    call_safely(torch.autograd.Variable._execution_engine.queue_callback, begin_reduction_wait)


def hook_reduction(roots: Any) -> None:
    """Times DistributedDataParallel's wait for its buckets.

    The reducer waits in C++, in a final callback of the backward pass. Final callbacks run in the order
    in which they were queued, so one that the root node queues runs just before the reducer's. That
    is in a nested backward pass if a reentrant activation checkpoint computes the last gradient.
    """
    node = getattr(roots[0], "grad_fn", None) if roots else None
    compiled_autograd = sys.modules.get("torch._dynamo.compiled_autograd")
    if node is not None and not getattr(compiled_autograd, "compiled_autograd_enabled", False):
        node.register_prehook(queue_reduction_wait)  # it is freed with the graph


def wrap_backward(original: Function) -> Function:
    def wrapper(roots: Any, /, *args: Any, **kwargs: Any) -> Any:
        accumulates = kwargs.get("accumulate_grad", False)
        end = None if is_tracing() else call_safely(recorder.begin_backward, accumulates)
        if end is None:
            return original(roots, *args, **kwargs)
        if recorder.expects_reduction and accumulates:
            call_safely(hook_reduction, roots)
        try:
            return original(roots, *args, **kwargs)
        except Exception as error:
            if recorder.open_wait:
                recorder.failed_wait_id = id(error)
            raise
        finally:
            call_safely(end)

    return wrapper


def begin_optimizer(_optimizer: Any, _args: Any, _kwargs: Any) -> None:
    call_safely(recorder.begin_optimizer)


def end_optimizer(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    call_safely(recorder.end_optimizer, optimizer)


def note_optimizer(_optimizer: Any) -> None:
    recorder.has_optimizer = True


def note_reducer(_reducer: Any) -> None:
    recorder.expects_reduction = True


def yield_to_profiler(_config: Any) -> None:
    """Ends the probe's window before the job starts its own profiler, and prevents later ones."""
    if not recorder.window.is_starting:
        recorder.window.has_foreign_profiler = True
        recorder.window.cancel()


class WindowCheck:
    """A pending call, which the main thread runs between two instructions.

    The callee is PyObject_IsTrue, since a ctypes callback would discard a signal handler's exception.
    """

    def schedule(self) -> None:
        ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(self))

    def __bool__(self) -> bool:
        call_safely(recorder.interrupt_abandoned_window, sys._getframe().f_back)
        return False


def patch_training_loop() -> None:
    for module in (torch.autograd, torch.autograd.graph):
        patch(module, "_engine_run_backward", wrap_backward)
    for hook in (begin_optimizer, end_optimizer):
        # A compiled optimizer step must break its graph here, or no step would be recorded.
        vars(hook)["_torchdynamo_disable"] = True
    register_optimizer_step_pre_hook(begin_optimizer)
    register_optimizer_step_post_hook(end_optimizer)
    patch(torch.optim.Optimizer, "_patch_step_function", wrap_notification, note_optimizer)
    patch(torch.utils.data.dataloader, "_BaseDataLoaderIter.__next__", wrap_scope, "dataloader")
    patch(torch.utils.data.dataloader, "DataLoader.__iter__", wrap_scope, "dataloader")
    patch(torch.nn.Module, "eval", wrap_notification, recorder.begin_evaluation)
    patch(torch.serialization, "save", wrap_scope, "checkpoint")
    torch.save = torch.serialization.save
    for name in ("_prepare_profiler", "_enable_profiler"):
        patch(torch.autograd.profiler, name, wrap_notification, yield_to_profiler)


def patch_communication() -> None:
    c10d = torch._C._distributed_c10d
    for method in list(vars(c10d.ProcessGroup)):
        if prefix := next((p for p in OPERATIONS if method.lstrip("_").startswith(p)), None):
            patch(c10d.ProcessGroup, method, wrap_wait, OPERATIONS[prefix], begin_operation)
    patch(c10d, "Work.wait", wrap_wait, "")
    patch(torch._C, "Future.wait", wrap_wait, "")
    patch(c10d, "Store.wait", wrap_wait, "store")
    patch(c10d, "Store.get", wrap_wait, "store")
    patch(c10d, "Reducer.set_logger", wrap_notification, note_reducer)
    patch(torch.distributed, "_broadcast_coalesced", wrap_wait, "broadcast")
    # An operator object calls its _op attribute, in eager and in generated code.
    for path in ("_op", "default._op"):
        patch(torch.ops._c10d_functional, f"wait_tensor.{path}", wrap_tensor_wait)
        for name in ("all_to_all_single", "all_gather_into_tensor", "reduce_scatter_tensor"):
            patch(torch.ops._c10d_functional_autograd, f"{name}.{path}", wrap_native_collective)


def patch_accelerator(module: Any, graph_class: str) -> None:
    patch(module, "Stream.wait_event", wrap_wait, "stream", begin_stream_wait)
    patch(module, f"{graph_class}.capture_begin", wrap_notification, recorder.begin_capture)
    patch(module, f"{graph_class}.capture_end", wrap_notification, None, recorder.end_capture)
    patch(module, f"{graph_class}.replay", wrap_notification, None, recorder.end_replay)


def patch_scopes(module: ModuleType) -> None:
    for path, phase in SCOPES[module.__name__].items():
        patch(module, path, wrap_scope, phase)


def install(import_callbacks: dict[str, Callable[[ModuleType], None]], start_ns: int) -> None:
    """Patches torch, which has just been imported, and adds callbacks for modules that may follow."""
    global recorder, is_tracing, set_eval_frame
    version = tuple(int(number) for number in re.findall(r"\d+", str(torch.__version__))[:2])
    if version < MIN_TORCH_VERSION:
        raise RuntimeError(f"PyTorch {torch.__version__} is not supported; 2.4 or later is required")
    # Without these, a wait would be recorded as self time.
    if not hasattr(torch.autograd, "_engine_run_backward") or not hasattr(torch._C, "_current_graph_task_id"):
        raise RuntimeError(f"PyTorch {torch.__version__} is not supported: its autograd interface has changed")
    is_tracing = torch.compiler.is_dynamo_compiling
    set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
    recorder = Recorder(start_ns, WindowCheck().schedule)
    for function in (call_safely, begin_optimizer, end_optimizer, begin_reduction_wait, queue_reduction_wait):
        exclude_from_dynamo(function)
    exclude_from_dynamo(WindowCheck.__bool__)
    os.register_at_fork(after_in_child=lambda: call_safely(recorder.reset_in_child))
    atexit.register(call_safely, recorder.record_exit)
    recorder.claim_rank()
    callbacks: dict[str, Function] = dict.fromkeys(SCOPES, patch_scopes)
    callbacks["torch._dynamo.eval_frame"] = skip_wrapper_codes
    callbacks["torch_npu"] = lambda module: patch_accelerator(module.npu, "NPUGraph")
    try:
        patch_training_loop()
        if torch.distributed.is_available():
            patch_communication()
        patch_accelerator(torch.cuda, "CUDAGraph")
        patch_accelerator(torch.xpu, "XPUGraph")
    except Exception:
        recorder.disable()
        raise
    for name, callback in callbacks.items():
        import_callbacks[name] = functools.partial(call_safely, callback)
        if name in sys.modules:
            call_safely(callback, sys.modules[name])
