"""Runs torch.profiler for the steps that the writer requests, within a budget."""

import os
import shutil
import tempfile
from collections import deque
from time import monotonic_ns
from typing import Any

import torch

from .protocol import Message

BUDGET_FRACTION = 0.005
BUDGET_PERIOD_NS = 3600 * 10**9
# A window ends early, with the first step after MAX_WINDOW_NS, since the profiler's memory grows with time.
MAX_WINDOW_NS = 20 * 10**9
# It is discarded if a step exceeds both MAX_WINDOW_NS and this multiple of the step before the window.
MAX_STEP_RATIO = 3
# These variables show that Nsight or dynolog owns the process's tracing interface.
FOREIGN_PROFILER_VARIABLES = ("NSYS_PROFILING_SESSION_ID", "CUDA_INJECTION64_PATH", "KINETO_USE_DAEMON")


class WindowBudget:
    """Limits the cost of all windows but the first to BUDGET_FRACTION of any hour."""

    def __init__(self, now_ns: int) -> None:
        self.start_ns = now_ns
        self.expected_cost_ns: int | None = None
        self.costs: deque[tuple[int, int]] = deque()

    def add_cost(self, now_ns: int, cost_ns: int) -> None:
        if self.expected_cost_ns is not None:
            self.costs.append((now_ns, cost_ns))
        self.expected_cost_ns = cost_ns

    def allows_window(self, now_ns: int, is_manual: bool) -> bool:
        """During the first hour, automatic windows are also limited to the same fraction of the time so far."""
        while self.costs and self.costs[0][0] < now_ns - BUDGET_PERIOD_NS:
            self.costs.popleft()
        if self.expected_cost_ns is None:
            return True
        period_ns = BUDGET_PERIOD_NS if is_manual else min(now_ns - self.start_ns, BUDGET_PERIOD_NS)
        return sum(cost for _, cost in self.costs) + self.expected_cost_ns <= BUDGET_FRACTION * period_ns


class Window:
    """Only the training thread calls its methods. The responder thread sets `request`."""

    def __init__(self) -> None:
        self.request: Message | None = None
        self.budget = WindowBudget(monotonic_ns())
        self.has_foreign_profiler = any(name in os.environ for name in FOREIGN_PROFILER_VARIABLES)
        self.is_starting = self.was_interrupted = False
        self.profiler: Any = None
        self.inherited_profiler: Any = None
        self.step_range: Any = None
        self.active_request: Message = {}
        self.first_step = self.cost_ns = self.usual_step_ns = self.start_ns = self.deadline_ns = 0

    def find_refusal(self, request: Message, device_type: str) -> str | None:
        if os.environ.get("MONITORD_PROBE_WINDOWS") == "0":
            return "disabled"
        if self.has_foreign_profiler or torch.autograd._profiler_enabled():
            return "other_profiler"
        if device_type not in ("cpu", "cuda"):
            return "unsupported_device"
        return None if self.budget.allows_window(monotonic_ns(), request["manual"]) else "budget"

    def advance(self, step: int, last_step_ns: int, device_type: str) -> Message | None:
        """Starts, continues or stops the window before step, and returns a record when a request has ended."""
        if self.profiler is not None:
            self.step_range.__exit__(None, None, None)
            self.cost_ns += max(last_step_ns - self.usual_step_ns, 0)
            is_complete = step >= self.first_step + self.active_request["step_count"]
            if is_complete or monotonic_ns() - self.start_ns > MAX_WINDOW_NS:
                return self.export_trace()
        else:
            request = self.request
            if request is None or step < request["first_step"]:
                return None
            self.request = None
            if refusal := self.find_refusal(request, device_type):
                return {"kind": "window", "id": request["id"], "step": step, "refusal": refusal}
            self.active_request, self.first_step, self.usual_step_ns = request, step, last_step_ns
            self.start_profiler(device_type)
        self.step_range = torch.autograd.profiler.record_function(f"ProfilerStep#{step}")
        self.step_range.__enter__()
        self.deadline_ns = monotonic_ns() + max(MAX_WINDOW_NS, MAX_STEP_RATIO * self.usual_step_ns)
        return None

    def is_overdue(self) -> bool:
        return self.profiler is not None and monotonic_ns() > self.deadline_ns

    def start_profiler(self, device_type: str) -> None:
        self.start_ns = monotonic_ns()
        use_device = None if device_type == "cpu" else device_type
        profiler = torch.autograd.profiler.profile(use_kineto=True, use_device=use_device)
        self.is_starting = True
        # Kineto reads this variable once, and otherwise logs each start and stop to the job's stderr.
        has_log_level = "KINETO_LOG_LEVEL" in os.environ
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        try:
            profiler.__enter__()
        finally:
            self.is_starting = False
            if not has_log_level:
                del os.environ["KINETO_LOG_LEVEL"]
        self.profiler, self.cost_ns = profiler, monotonic_ns() - self.start_ns

    def export_trace(self) -> Message:
        """Writes the trace to a local temporary directory, which the writer then owns."""
        start_ns = monotonic_ns()
        profiler, self.profiler = self.profiler, None
        profiler.__exit__(None, None, None)
        record = {"kind": "window", "id": self.active_request["id"], "step": self.first_step}
        directory = ""
        try:
            directory = tempfile.mkdtemp(prefix="monitord-window-")
            profiler.export_chrome_trace(os.path.join(directory, "trace.json"))
            record["directory"] = directory
        except (OSError, RuntimeError):
            shutil.rmtree(directory, ignore_errors=True)
            record["refusal"] = "export_failed"
        del profiler
        now_ns = monotonic_ns()
        record["cost_ns"] = self.cost_ns + now_ns - start_ns
        self.budget.add_cost(now_ns, record["cost_ns"])
        return record

    def interrupt(self) -> Message:
        """Cancels the active window and returns its record. The first interruption does not use the budget."""
        start_ns = monotonic_ns()
        self.cancel()
        now_ns = monotonic_ns()
        cost_ns = self.cost_ns + now_ns - start_ns
        if self.was_interrupted:
            self.budget.add_cost(now_ns, cost_ns)
        self.was_interrupted = True
        request_id = self.active_request["id"]
        return {"kind": "window", "id": request_id, "step": self.first_step, "refusal": "interrupted"}

    def abandon_in_child(self) -> None:
        """Keeps a forked child, such as a loader worker, from recording into its copy of an active profiler.

        Stopping that profiler is unsafe, because its threads and its device context do not exist in the child.
        """
        self.request = None
        if self.profiler is not None:
            torch.autograd._enable_record_function(False)
            self.inherited_profiler, self.profiler = self.profiler, None

    def cancel(self) -> None:
        """Stops an active window and discards its trace."""
        profiler, self.profiler = self.profiler, None
        if profiler is not None:
            self.step_range.__exit__(None, None, None)
            profiler.__exit__(None, None, None)
