"""An accelerator with one asynchronous stream, simulated on the host's clock and installed as torch.xpu."""

import sys
import time
from types import SimpleNamespace

import torch


class Stream:
    def __init__(self) -> None:
        self.busy_until = 0.0

    def get_completion_time(self) -> float:
        return max(self.busy_until, time.monotonic())

    def launch_kernel(self, seconds: float) -> None:
        self.busy_until = self.get_completion_time() + seconds

    def wait_for_peers(self) -> None:
        """Blocks the stream, but not the host, until every rank's stream has reached this point."""
        arrival = torch.tensor([self.get_completion_time()], dtype=torch.float64)
        torch.distributed.all_reduce(arrival, torch.distributed.ReduceOp.MAX)
        self.busy_until = arrival.item()

    def synchronize(self) -> None:
        time.sleep(max(self.busy_until - time.monotonic(), 0))

    def query(self) -> bool:
        return self.busy_until <= time.monotonic()


class Event:
    def __init__(self, enable_timing: bool) -> None:
        self.completion_time = 0.0

    def record(self, stream: Stream) -> None:
        self.completion_time = stream.get_completion_time()

    def query(self) -> bool:
        return self.completion_time <= time.monotonic()

    def elapsed_time(self, end: "Event") -> float:
        assert self.query() and end.query(), "the event has not completed"
        return 1000 * (end.completion_time - self.completion_time)


def install_device() -> Stream:
    stream = Stream()
    vars(torch.xpu).update(
        is_initialized=lambda: True,
        memory_allocated=lambda: 1,
        current_device=lambda: 0,
        current_stream=lambda _: stream,
        get_device_properties=lambda _: SimpleNamespace(uuid="simulated"),
        Event=Event,
    )
    hooks = sys.modules["monitord_probe.hooks"]
    hooks.patch(Stream, "wait_for_peers", hooks.wrap_wait, "all_reduce")
    return stream
