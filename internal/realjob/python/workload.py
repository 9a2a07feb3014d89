"""The model's operators and the injected faults.

Operators and faults sleep instead of computing, so that the ranks of several
jobs can share two cores. On CUDA the operators launch a spinning kernel.
"""

import ctypes
import gc
import random
import sys
import threading
import time
from typing import Any

import torch
from torch import Tensor, nn

from spec import Spec

WIDTH = 16
CUDA_CYCLES_PER_SECOND = 1.7e9
HEAVY_STAGE_FACTOR = 1.6
GIL_HOLD_SECONDS = 0.003


def run_operator(inputs: Tensor, seconds: float) -> Tensor:
    if inputs.is_cuda:
        torch.cuda._sleep(int(seconds * CUDA_CYCLES_PER_SECOND))
    else:
        time.sleep(seconds)
    return inputs.clone()


LIBRARY = torch.library.Library("realjob", "DEF")
for operator_name in ("attention", "attention_backward", "gemm", "gemm_backward"):
    LIBRARY.define(f"{operator_name}(Tensor inputs, float seconds) -> Tensor")
    LIBRARY.impl(operator_name, run_operator, "CompositeExplicitAutograd")


class SlowFinalizer:
    """A reference cycle whose collection takes the given time."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.cycle = seconds, self

    def __del__(self) -> None:
        time.sleep(self.seconds)


class Workload:
    """Gives the duration of each operator and fault of one rank in the current step."""

    def __init__(self, spec: Spec, rank: int) -> None:
        self.spec = spec
        self.faults = [fault for fault in spec.faults if fault.rank == rank]
        self.step = 0
        # A layout sets these: block calls per step, the rank's data shard, and its share of the work.
        self.call_count = spec.layers
        self.data_rank = rank
        self.stage_factor = 1.0
        self.batch_factor = 1.0
        self.gil_requested = threading.Event()
        if any(fault.kind == "gil" for fault in self.faults):
            threading.Thread(target=self.hold_gil, daemon=True).start()

    def begin_step(self, step: int) -> None:
        self.step = step
        if self.spec.variant == "uneven":
            generator = random.Random(f"{self.spec.seed} {self.data_rank} {step}")
            self.batch_factor = generator.uniform(0.7, 1.3)
        if self.get_delay("gil") > 0:
            self.gil_requested.set()
        else:
            self.gil_requested.clear()

    def get_delay(self, kind: str) -> float:
        """Returns the seconds that faults of a kind add to the current step."""
        active = (f for f in self.faults if f.kind == kind and f.first_step <= self.step < f.end_step)
        return sum(fault.delay_ms for fault in active) / 1000

    def get_duration(self, share: float, fault_kind: str = "") -> float:
        """Returns the seconds for one call of an operator that has a share of the step's work."""
        work = share * self.spec.work_ms / 1000 * self.stage_factor * self.batch_factor
        return (work + self.get_delay(fault_kind)) / self.call_count

    def collect_garbage(self) -> None:
        if delay := self.get_delay("gc"):
            SlowFinalizer(delay)
            gc.collect()

    def hold_gil(self) -> None:
        """Competes for the GIL like a busy Python thread. PyDLL calls do not release it."""
        libc = ctypes.PyDLL(None)
        sys.setswitchinterval(GIL_HOLD_SECONDS)
        while self.gil_requested.wait():
            libc.usleep(int(GIL_HOLD_SECONDS * 1e6))


class Compute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, workload: Workload) -> Tensor:
        ctx.workload = workload
        hidden = torch.ops.realjob.attention(inputs, workload.get_duration(0.25))
        outputs: Tensor = torch.ops.realjob.gemm(hidden, workload.get_duration(0.15, "forward"))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        workload: Workload = ctx.workload
        hidden = torch.ops.realjob.gemm_backward(gradients[0], workload.get_duration(0.25, "backward"))
        return torch.ops.realjob.attention_backward(hidden, workload.get_duration(0.35)), None


class Block(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.workload = workload
        self.up = nn.Linear(WIDTH, WIDTH, bias=False)
        self.down = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.down(Compute.apply(self.up(inputs), self.workload))  # type: ignore[no-untyped-call]
        return outputs
