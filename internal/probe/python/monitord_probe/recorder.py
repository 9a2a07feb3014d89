"""Times each training step: its phases, and the part of each that the rank was blocked on other ranks.

Phase times alone cannot identify a slow rank, because the ranks that wait for it are as slow. The
recorder therefore times every wait for communication. The rest of the step is the rank's self time.
"""

import gc
import itertools
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from threading import get_ident
from time import monotonic_ns, thread_time_ns, time_ns
from types import FrameType
from typing import Any

import torch

from . import identity, stacks
from .channel import Channel
from .device import PHASE_END, WAIT_BEGIN, WAIT_END, DeviceTimeline, find_device
from .protocol import Message
from .window import Window

# Another optimizer or thread defines the step after this many backward passes that only it followed.
MAX_FOREIGN_STEPS = 16
PAUSE_PHASES = ("checkpoint", "evaluation")
# OWNER_VARIABLE holds the pid of the first process that imported torch with this LOCAL_RANK.
OWNER_VARIABLE = "MONITORD_PROBE_OWNER"


class GcTimer:
    """Sums the time in garbage collections.

    Its gc callback consists of C functions only. A Python callback could run a pending signal
    handler, whose exception (KeyboardInterrupt, SystemExit) the collector would then discard.
    """

    def __init__(self) -> None:
        self.total_ns = 0
        self.timestamp_sums = {"start": deque([0], maxlen=1), "stop": deque([0], maxlen=1)}
        # The collector calls getattr(timer, phase, info), and each property adds the time to its sum.
        properties = {
            phase: property(partial(next, map(total.append, itertools.accumulate(iter(monotonic_ns, None)))))
            for phase, total in self.timestamp_sums.items()
        }
        gc.callbacks.append(partial(getattr, type("GcPhases", (), properties)()))

    def take_elapsed_ns(self) -> int:
        # The difference is negative while another thread is within a collection.
        elapsed_ns = self.timestamp_sums["stop"][0] - self.timestamp_sums["start"][0] - self.total_ns
        if elapsed_ns <= 0:
            return 0
        self.total_ns += elapsed_ns
        return elapsed_ns


class Recorder:
    def __init__(self, start_ns: int, schedule_window_check: Callable[[], None]) -> None:
        """schedule_window_check makes the main thread call interrupt_abandoned_window."""
        self.start_ns = start_ns
        self.schedule_window_check = schedule_window_check
        self.is_enabled = True
        # thread_id is the training thread's, or 0 while nothing is recorded.
        self.thread_id = 0
        self.channel: Channel | None = None
        self.timeline: DeviceTimeline | None = None
        self.window = Window()
        self.gc_timer: GcTimer | None = None
        self.header: Message = {}
        self.training_sites: list[stacks.CallSite] = []

        self.step = self.step_start_ns = self.step_start_epoch_ns = 0
        # phases holds [host, cpu, wait, gc, run queue] nanoseconds, and waits [count, nanoseconds], by name.
        self.phases: dict[str, list[int]] = {}
        self.waits: dict[str, list[int]] = {}
        self.transfer_groups: set[str] = set()
        self.mark_ns = self.mark_cpu_ns = self.mark_run_queue_ns = 0
        self.schedstat_fd: int | None = None

        # scope is the phase whose call is on the stack, such as dataloader, or empty.
        self.scope = ""
        self.evaluated_module: weakref.ref[Any] | None = None
        self.last_evaluation_step = -2
        self.last_operation = "collective"
        # open_wait is the name of the wait in progress, or empty.
        self.open_wait = ""
        # activity_ns is the time of the latest progress that did not end a segment.
        self.activity_ns = 0
        self.wait_start_ns = self.wait_run_queue_ns = self.segment_wait_ns = 0
        self.failed_wait_id = 0
        self.expects_reduction = False

        self.has_optimizer = False
        self.step_optimizer: weakref.ref[Any] | None = None
        self.is_in_optimizer = self.is_step_due = self.has_new_gradients = False
        self.foreign_step_count = 0
        self.capture_count = 0
        self.has_captured_step = False
        self.step_graphs: weakref.WeakSet[Any] = weakref.WeakSet()

    def bind_thread(self) -> None:
        """Makes the calling thread the training thread."""
        self.gc_timer = self.gc_timer or GcTimer()
        self.thread_id, self.step_optimizer, self.foreign_step_count = get_ident(), None, 0
        self.step_start_ns = self.mark_ns = monotonic_ns()
        self.step_start_epoch_ns, self.mark_cpu_ns = time_ns(), thread_time_ns()
        self.phases, self.scope, self.open_wait = {}, "", ""
        if self.schedstat_fd is not None:
            os.close(self.schedstat_fd)
            self.schedstat_fd = None
        if identity.is_oversubscribed() and os.path.exists("/proc/thread-self/schedstat"):
            self.schedstat_fd = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        self.mark_run_queue_ns = self.read_run_queue_ns()

    def read_run_queue_ns(self) -> int:
        """Returns the training thread's total time runnable but not running, on an oversubscribed host."""
        return 0 if self.schedstat_fd is None else int(os.pread(self.schedstat_fd, 128, 0).split()[1])

    def end_segment(self, phase: str) -> None:
        """Adds the time since the previous call to phase."""
        if self.evaluated_module is not None and phase != "checkpoint":
            module = self.evaluated_module()
            has_resumed = module is None or module.training
            # A module that is still in evaluation mode at a backward pass or an optimizer step is frozen.
            is_training = phase in ("forward", "optimizer")
            if has_resumed or is_training:
                self.evaluated_module = None
            if has_resumed or not is_training:
                phase = "evaluation"
        # A thread is usually preempted on return from a system call, so none lies between the first two.
        now_ns, run_queue_ns, cpu_ns = monotonic_ns(), self.read_run_queue_ns(), thread_time_ns()
        totals = self.phases.get(phase) or self.phases.setdefault(phase, [0, 0, 0, 0, 0])
        totals[0] += now_ns - self.mark_ns
        totals[1] += cpu_ns - self.mark_cpu_ns
        totals[2] += self.segment_wait_ns
        totals[3] += self.gc_timer.take_elapsed_ns() if self.gc_timer else 0
        totals[4] += run_queue_ns - self.mark_run_queue_ns
        self.mark_ns, self.mark_cpu_ns, self.mark_run_queue_ns = now_ns, cpu_ns, run_queue_ns
        self.segment_wait_ns = 0
        if self.timeline and not self.capture_count:
            self.timeline.add_mark(PHASE_END, phase, now_ns)

    def begin_scope(self, phase: str) -> bool:
        """Starts a phase that lasts for one call. If it returns True, the caller must call end_scope."""
        if get_ident() != self.thread_id:
            return False
        if self.window.profiler is not None and (phase in PAUSE_PHASES or self.window.is_overdue()):
            self.interrupt_window()
        if self.scope:  # such as a batch that an evaluation loads
            self.activity_ns = monotonic_ns()
            return False
        self.end_segment("forward" if phase == "backward" else "other")
        self.scope = phase
        return True

    def end_scope(self) -> None:
        phase, self.scope = self.scope, ""
        self.end_segment(phase or "other")

    def begin_evaluation(self, module: Any) -> None:
        if get_ident() == self.thread_id and not self.scope and self.evaluated_module is None and module.training:
            self.end_segment("other")
            # A job that calls eval in every step does so for a frozen module.
            if self.window.profiler is not None and self.step > self.last_evaluation_step + 1:
                self.interrupt_window()
            self.evaluated_module, self.last_evaluation_step = weakref.ref(module), self.step

    def interrupt_window(self) -> None:
        """Discards the window, whose memory would grow for as long as the job does something other than steps."""
        # Autograd restores the profiler's thread-local state after each node.
        if self.channel and self.scope != "backward" and not self.capture_count:
            self.end_segment(self.scope or "other")
            self.channel.send_record(self.window.interrupt())
            self.end_segment("probe")

    def interrupt_abandoned_window(self, interrupted: FrameType | None) -> None:
        """Runs in the main thread, between two instructions of the interrupted frame."""
        is_in_probe = interrupted is None or interrupted.f_code.co_filename.startswith(stacks.PROBE_DIRECTORY)
        if get_ident() == self.thread_id and not is_in_probe and self.window.is_overdue():
            self.interrupt_window()

    def begin_wait(self, name: str) -> bool:
        """Starts a wait for other ranks. If it returns True, the caller must call end_wait."""
        # On an accelerator, the backward pass runs in autograd's own thread.
        if get_ident() != self.thread_id and (self.scope != "backward" or torch._C._current_graph_task_id() < 0):
            return False
        return self.start_wait_timer(name)

    def start_wait_timer(self, name: str) -> bool:
        if self.open_wait or self.capture_count:
            return False
        self.open_wait = name or self.last_operation
        self.wait_start_ns, self.wait_run_queue_ns = monotonic_ns(), self.read_run_queue_ns()
        if self.timeline and self.timeline.times_waits:
            self.timeline.add_mark(WAIT_BEGIN, "", self.wait_start_ns)
        return True

    def end_wait(self) -> None:
        name, self.open_wait = self.open_wait, ""
        self.activity_ns = monotonic_ns()
        # Time in the run queue during a wait is already part of the wait.
        self.mark_run_queue_ns += self.read_run_queue_ns() - self.wait_run_queue_ns
        elapsed_ns = self.activity_ns - self.wait_start_ns
        self.segment_wait_ns += elapsed_ns
        totals = self.waits.get(name) or self.waits.setdefault(name, [0, 0])
        totals[0] += 1
        totals[1] += elapsed_ns
        if self.timeline and self.timeline.times_waits and not self.capture_count:
            self.timeline.add_mark(WAIT_END, name, self.activity_ns)

    def begin_backward(self, accumulates_gradients: bool) -> Callable[[], None] | None:
        """Returns the function to call after the backward pass, or None if the pass is not timed."""
        if not self.thread_id and self.is_enabled and accumulates_gradients:
            self.bind_thread()
        self.has_new_gradients = True
        # Without torch.optim, each backward pass is a step.
        self.is_step_due = self.is_step_due or (accumulates_gradients and not self.has_optimizer)
        if self.begin_scope("backward"):
            return self.end_backward
        is_nested = self.scope == "backward" and torch._C._current_graph_task_id() >= 0
        return self.end_reduction_wait if is_nested else None

    def end_reduction_wait(self) -> None:
        if self.open_wait:
            self.end_wait()

    def end_backward(self) -> None:
        self.end_reduction_wait()
        self.end_scope()
        if self.is_step_due:
            self.close_step(None)
        elif self.timeline and not self.capture_count:
            self.send_completed_steps()

    def begin_optimizer(self) -> None:
        if not self.thread_id and self.is_enabled:
            self.bind_thread()
        if get_ident() == self.thread_id and not self.scope:
            self.end_segment("other")
        self.is_in_optimizer = True

    def end_optimizer(self, optimizer: Any) -> None:
        """Ends the step if optimizer is the one that defines steps: the first that was seen to finish."""
        if not self.thread_id or not self.is_in_optimizer:  # the outer call of nested optimizers
            return
        self.is_in_optimizer = False
        if torch._C._current_graph_task_id() >= 0:  # an optimizer that runs in gradient hooks
            self.is_step_due = True
            return
        step_optimizer = self.step_optimizer and self.step_optimizer()
        is_training_thread = get_ident() == self.thread_id
        if is_training_thread and not self.scope:
            self.end_segment("optimizer")
            if step_optimizer is None or step_optimizer is optimizer:
                self.step_optimizer = weakref.ref(optimizer)
                self.foreign_step_count, self.has_new_gradients = 0, False
                self.close_step(optimizer)
                return
        self.foreign_step_count += self.has_new_gradients
        self.has_new_gradients = False
        # This also recovers from a scope that an asynchronous exception left open.
        if self.foreign_step_count >= MAX_FOREIGN_STEPS:
            self.bind_thread()

    def begin_capture(self, _graph: Any) -> None:
        # Stopping the profiler synchronizes the device, which would invalidate the capture.
        if self.window.profiler is not None and get_ident() == self.thread_id:
            self.interrupt_window()
        self.capture_count += 1

    def end_capture(self, graph: Any) -> None:
        self.capture_count = max(self.capture_count - 1, 0)
        if self.has_captured_step:
            self.has_captured_step = False
            self.step_graphs.add(graph)

    def end_replay(self, graph: Any) -> None:
        """Ends the step if graph contains an optimizer step, whose hooks do not run in a replay."""
        if graph in self.step_graphs and get_ident() == self.thread_id and not self.scope:
            self.end_segment("graph")
            self.close_step(None)

    def close_step(self, optimizer: Any) -> None:
        self.is_step_due = False
        if self.capture_count:
            self.has_captured_step = True
            return
        record: Message = {
            "kind": "step",
            "step": self.step,
            "start_ns": self.step_start_epoch_ns,
            "duration_ns": self.mark_ns - self.step_start_ns,
            "phases": self.phases,
            "waits": self.waits,
        }
        if self.window.profiler is not None:
            record["profiled"] = True
        self.phases, self.waits = {}, {}
        self.step_start_ns, self.step_start_epoch_ns = self.mark_ns, time_ns() - (monotonic_ns() - self.mark_ns)
        channel = self.channel or self.open_channel()
        if self.step & (self.step - 1) == 0:
            self.update_header(channel, optimizer)
        self.transfer_groups.clear()
        if self.timeline and self.timeline.marks:
            self.timeline.close_step(record, sum(count for count, _ in record["waits"].values()))
            self.send_completed_steps()
        else:
            if self.step == 0:  # it was recorded from its backward pass on
                record["partial"] = True
            channel.send_step(record)
        self.step += 1
        if self.window.request is not None or self.window.profiler is not None or self.step == 1:
            device_type = self.timeline.device.type if self.timeline else "cpu"
            if result := self.window.advance(self.step, record["duration_ns"], device_type):
                channel.send_record(result)
            self.end_segment("probe")

    def send_completed_steps(self) -> None:
        if self.timeline and self.channel:
            for record in self.timeline.take_completed_steps():
                self.channel.send_step(record)

    def open_channel(self) -> Channel:
        self.channel = Channel(self.handle_request)
        self.header = identity.describe_process(self.start_ns)
        return self.channel

    def update_header(self, channel: Channel, optimizer: Any) -> None:
        """Sends the rank's identity. It runs in steps 0, 1, 2, 4, 8 and so on, since a layout rarely changes."""
        if self.timeline is None:
            parameters = (p for group in getattr(optimizer, "param_groups", []) for p in group["params"])
            if (device := find_device(next(parameters, None))) is not None:
                self.header["device"] = identity.describe_device(device)
                self.timeline = DeviceTimeline(device)
        self.header |= identity.describe_layout(
            self.header["rank"], self.header["world_size"], self.transfer_groups
        )
        frames = stacks.list_frames(sys._getframe())
        self.training_sites = stacks.list_call_sites(frames)
        training_thread = {"thread_id": self.thread_id, "stack": stacks.describe_stack(frames)}
        channel.send_record(self.header | {"training_thread": training_thread})

    def handle_request(self, request: Message) -> Message | None:
        """Serves the writer, in the responder thread."""
        if request["kind"] == "window":
            self.window.request = request
            return None
        if not self.is_enabled:
            return {"kind": "responder_failed"}
        if self.window.is_overdue():  # the job may never reach another hook, as after its last step
            self.schedule_window_check()
        frames = stacks.list_frames(sys._current_frames().get(self.thread_id))
        # After an interactive session's training loop, the shell's own loop is on both stacks.
        is_interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
        sites = stacks.list_call_sites(frames)
        module = self.evaluated_module() if self.evaluated_module else None
        now_ns = monotonic_ns()
        stall: Message = {
            "kind": "stall",
            "step": self.step,
            "idle_ns": now_ns - max(self.mark_ns, self.activity_ns),
            "phase": self.scope or ("evaluation" if module is not None and not module.training else None),
            "collective": self.open_wait or None,
            "outside_loop": is_interactive or not stacks.is_in_training_loop(sites, self.training_sites),
            "stack": stacks.describe_stack(frames),
        }
        del frames
        if not self.capture_count:  # during a capture, querying an event from any thread invalidates it
            stall |= self.timeline.describe_stall() if self.timeline else {}
            if request["with_flight_recorder"] and self.header["world_size"] > 1:
                stall["flight_recorder"] = stacks.dump_flight_recorder(self.timeline is not None)
        return stall

    def disable(self) -> None:
        """Stops recording steps. The exit is still recorded."""
        was_enabled, self.is_enabled, self.thread_id, self.scope = self.is_enabled, False, 0, ""
        self.timeline = None
        if was_enabled and self.channel:
            self.channel.send_record({"kind": "disabled"})
        self.window.cancel()

    def claim_rank(self) -> None:
        """Marks this process as the rank, so that the failure of a helper process is not the rank's."""
        if "LOCAL_RANK" in os.environ:
            os.environ.setdefault(OWNER_VARIABLE, str(os.getpid()))

    def record_exit(self) -> None:
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        # Test runners and notebooks set last_value for exceptions that they handle.
        if error is not None and (error.__traceback__ is None or error.__traceback__.tb_frame.f_back is not None):
            error = None
        channel = self.channel
        if channel is None:
            is_rank = os.environ.get(OWNER_VARIABLE) == str(os.getpid())
            if error is None or not is_rank:
                return
            channel = self.open_channel()
            channel.send_record(self.header)
        self.window.cancel()
        record: Message = {"kind": "exit", "time_ns": time_ns()}
        if error is None:
            self.send_completed_steps()
        else:
            record["exception"] = stacks.describe_exception(error) | {
                "in_collective": id(error) == self.failed_wait_id
            }
        channel.send_exit(record)

    def reset_in_child(self) -> None:
        """A child of a training process, such as a loader worker, records nothing. Any other may become a rank."""
        self.start_ns = time_ns()
        if self.channel is not None:
            self.channel.close_in_child()
            self.is_enabled = False
        self.window.abandon_in_child()
        self.channel = self.timeline = None
        self.thread_id, self.scope = 0, ""
