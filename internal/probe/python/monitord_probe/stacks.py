"""Describes a stalled training thread and an uncaught exception, without variables or source text."""

import dis
import os
import traceback
from types import CodeType, FrameType

import torch

from .protocol import Message, Stack

# A call site is a frame's code and the offset of its current instruction.
CallSite = tuple[CodeType, int]

PROBE_DIRECTORY = os.path.dirname(__file__)
MAX_MESSAGE_LENGTH = 16 << 10


def list_frames(frame: FrameType | None) -> list[FrameType]:
    """Returns the job's frames from frame outwards."""
    frames = []
    while frame is not None:
        if not frame.f_code.co_filename.startswith(PROBE_DIRECTORY):
            frames.append(frame)
        frame = frame.f_back
    return frames


def describe_stack(frames: list[FrameType]) -> Stack:
    return [{"function": f.f_code.co_name, "file": f.f_code.co_filename, "line": f.f_lineno or 0} for f in frames]


def list_call_sites(frames: list[FrameType]) -> list[CallSite]:
    return [(frame.f_code, frame.f_lasti) for frame in frames]


def share_loop(code: CodeType, first_offset: int, second_offset: int) -> bool:
    """Reports whether one backward jump of code spans both offsets."""
    low, high = sorted((first_offset, second_offset))
    jumps = (i for i in dis.get_instructions(code) if i.opcode in dis.hasjrel or i.opcode in dis.hasjabs)
    # In a for loop, the call to the iterator is the jump's target.
    return any(jump.argval <= low and high <= jump.offset for jump in jumps)


def is_in_training_loop(current: list[CallSite], training: list[CallSite]) -> bool:
    """Reports whether the current stack is within a loop that also contains the optimizer step's stack."""
    for (code, offset), (training_code, training_offset) in zip(current[::-1], training[::-1], strict=False):
        if code is not training_code:
            return False
        if share_loop(code, offset, training_offset):
            return True
        if offset != training_offset:
            return False
    return False


def dump_flight_recorder(is_on_device: bool) -> bytes | None:
    """Returns the pickled ring of the backend that serves the device, if PyTorch has one."""
    c10d = getattr(torch._C, "_distributed_c10d", None)
    dump = getattr(c10d, "_dump_nccl_trace" if is_on_device else "_dump_fr_trace", None)
    try:
        return bytes(dump(includeCollectives=True, includeStackTraces=False, onlyActive=False)) if dump else None
    except (TypeError, RuntimeError):
        return None


def describe_exception(error: BaseException) -> Message:
    error_type = type(error)
    module = "" if error_type.__module__ in ("builtins", "__main__") else error_type.__module__ + "."
    description: Message = {
        "type": module + error_type.__qualname__,
        "message": str(error)[:MAX_MESSAGE_LENGTH],  # the writer reduces it to known phrases
    }
    for frame, line in traceback.walk_tb(error.__traceback__):
        if not frame.f_code.co_filename.startswith(PROBE_DIRECTORY):
            description["frame"] = {
                "function": frame.f_code.co_name,
                "file": frame.f_code.co_filename,
                "line": line,
            }
    return description
