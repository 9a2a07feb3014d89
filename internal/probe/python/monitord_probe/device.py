"""Times phases and waits on the accelerator with events on the training stream. It never synchronizes."""

from collections import deque
from time import monotonic_ns
from typing import Any

import torch

from .protocol import Message

ACCELERATOR_TYPES = ("cuda", "npu", "xpu")
MAX_MARKS_PER_STEP = 16384
MAX_PENDING_STEPS = 256
# Timing one wait costs two events. When that exceeds WAIT_BUDGET of the step, waits are timed
# only in one step of every 2, 4, ... MAX_PERIOD, and in the first BURST_STEPS of a slowdown.
WAIT_COST_NS = 25_000
WAIT_BUDGET = 0.0015
MAX_PERIOD = 64
BURST_STEPS = 16
SLOWDOWN_RATIO = 1.05

# The kinds of mark, by the segment that ends there.
PHASE_END, WAIT_BEGIN, WAIT_END = range(3)
# A mark is (kind, name, event, host time, whether the previous mark's event had completed or None).
Mark = tuple[int, str, Any, int, bool | None]


def find_device(parameter: Any) -> Any:
    """Returns the accelerator that the process trains on, or None. It never initializes one."""
    if parameter is not None and parameter.device.type in ACCELERATOR_TYPES:
        return parameter.device
    for device_type in ACCELERATOR_TYPES:  # the optimizer's parameters may be offloaded
        module = getattr(torch, device_type, None)
        if module is not None and module.is_initialized() and module.memory_allocated() > 0:
            return torch.device(device_type, module.current_device())
    return None


class DeviceTimeline:
    """The caller must not use it while a graph is captured."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self.module = getattr(torch, device.type)
        self.stream = self.module.current_stream(device)
        self.free_events: list[Any] = []
        self.marks: list[Mark] = []
        self.pending_steps: deque[tuple[Message, list[Mark]]] = deque()
        self.last_event = self.module.Event(enable_timing=True)
        self.last_event.record(self.stream)
        # The last mark that was resolved, and the time by which the device lagged the host there.
        self.resolved_event, self.resolved_host_ns, self.lag_ns = self.last_event, monotonic_ns(), 0
        self.times_waits = True
        self.usual_duration_ns = 0.0
        self.slow_step_count = 0

    def add_mark(self, kind: int, name: str, host_ns: int) -> None:
        if len(self.marks) < MAX_MARKS_PER_STEP:
            was_idle = self.last_event.query() if kind == PHASE_END else None
            event = self.free_events.pop() if self.free_events else self.module.Event(enable_timing=True)
            event.record(self.stream)
            self.last_event = event
            self.marks.append((kind, name, event, host_ns, was_idle))

    def close_step(self, record: Message, wait_count: int) -> None:
        """Queues record until the device has completed its step."""
        marks, self.marks = self.marks, []
        if len(marks) >= MAX_MARKS_PER_STEP:
            record["partial"] = True
            self.add_mark(PHASE_END, "other", monotonic_ns())
            marks, self.marks = marks + self.marks, []
        if not self.times_waits and wait_count > 0:
            record["partial"] = True
        if len(self.pending_steps) >= MAX_PENDING_STEPS:
            self.pending_steps.popleft()
            self.pending_steps[0][0]["partial"] = True
        self.pending_steps.append((record, marks))
        self.stream = self.module.current_stream(self.device)
        self.schedule_waits(record["step"] + 1, record["duration_ns"], wait_count)

    def schedule_waits(self, step: int, duration_ns: int, wait_count: int) -> None:
        is_slow = duration_ns > SLOWDOWN_RATIO * self.usual_duration_ns
        self.slow_step_count = self.slow_step_count + 1 if is_slow else 0
        if step <= BURST_STEPS // 2:
            self.usual_duration_ns = duration_ns
        else:
            self.usual_duration_ns += (min(duration_ns, 2 * self.usual_duration_ns) - self.usual_duration_ns) / 32
        period = 1
        while period < MAX_PERIOD and wait_count * WAIT_COST_NS > period * WAIT_BUDGET * self.usual_duration_ns:
            period *= 2
        # Periods are powers of two, so ranks with different ones still share steps.
        self.times_waits = step % period == 0 or step <= BURST_STEPS or 0 < self.slow_step_count <= BURST_STEPS

    def take_completed_steps(self) -> list[Message]:
        records = []
        while self.pending_steps and self.pending_steps[0][1][-1][2].query():
            record, marks = self.pending_steps.popleft()
            record["device"] = self.resolve_marks(marks)
            records.append(record)
        return records

    def resolve_marks(self, marks: list[Mark]) -> dict[str, list[int]]:
        """Returns [elapsed, wait, busy] nanoseconds by phase.

        Busy time is a lower bound: the part of a segment after the host had launched all of it.
        """
        phases: dict[str, list[int]] = {}
        elapsed_ns = wait_ns = busy_ns = 0
        for kind, name, event, host_ns, was_idle in marks:
            device_delta = max(int(self.resolved_event.elapsed_time(event) * 1e6), 0)
            host_delta = host_ns - self.resolved_host_ns
            if was_idle is not None:  # corrects the drift between the two clocks
                self.lag_ns = min(self.lag_ns, host_delta) if was_idle else max(self.lag_ns, host_delta)
            self.lag_ns = max(self.lag_ns + device_delta - host_delta, 0)
            self.free_events.append(self.resolved_event)
            self.resolved_event, self.resolved_host_ns = event, host_ns
            elapsed_ns += device_delta
            if kind == WAIT_END:
                wait_ns += device_delta
            else:
                busy_ns += min(device_delta, self.lag_ns)
            if kind == PHASE_END:
                totals = phases.setdefault(name, [0, 0, 0])
                totals[0] += elapsed_ns
                totals[1] += wait_ns
                totals[2] += busy_ns
                elapsed_ns = wait_ns = busy_ns = 0
        return phases

    def describe_stall(self) -> Message:
        """Reports what the device is blocked in, from the oldest event that has not completed."""
        marks = [mark for _, step_marks in list(self.pending_steps) for mark in step_marks] + self.marks
        for kind, name, event, _, _ in marks:
            if not event.query():
                return {"collective": name} if kind == WAIT_END else {"collective": None, "device_busy": True}
        return {} if self.stream.query() else {"device_busy": True}
