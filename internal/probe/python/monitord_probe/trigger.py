"""Decides when a profiler window is due, and agrees on its steps with the other ranks through a file."""

import json
import math
import os
import time
from collections import deque

from .output import replace_file
from .protocol import Message

WINDOW_STEPS = 3
# An automatic window covers the aligned block of this many ranks that contains the slow one.
BLOCK_SIZE = 8
WARM_UP_STEPS = 2
MIN_SAMPLES = 3
# A step is slow if its self time exceeds the median by MIN_EXCESS of that, by MIN_STEP_SHARE of the
# step, and by NOISE_FACTOR median absolute deviations.
MIN_EXCESS = 0.04
MIN_STEP_SHARE = 0.01
NOISE_FACTOR = 4
# A rank that is slow from the start must exceed its peer by this share of the peer's self time.
MIN_PEER_EXCESS = 0.08
PEER_TIMEOUT_STEPS = 16
RETRY_SECONDS = 5.0
# The job's ranks together read the request file at most this many times a second.
MAX_JOB_READ_RATE = 400
# The phases whose slowness only a profiler can explain.
WORK_PHASES = ("forward", "backward", "optimizer", "other", "graph")


def get_work_ns(step: Message) -> int:
    """Returns the step's self time outside the loader, garbage collection, checkpoints and evaluations."""
    total_ns = 0
    for name in WORK_PHASES:
        if phase := step["phases"].get(name):
            if "device_ns" in phase:
                total_ns += phase["device_ns"] - phase["device_wait_ns"]
            else:
                total_ns += phase["host_ns"] - phase.get("wait_ns", 0) - phase.get("run_queue_ns", 0)
            total_ns -= phase.get("gc_ns", 0)
    return total_ns


def get_median(values: "deque[int] | list[int]") -> int:
    return sorted(values)[(len(values) - 1) // 2]


def read_document(path: str) -> Message:
    try:
        with open(path, "rb") as file:
            document = json.loads(file.read(1 << 20))
    except (OSError, ValueError):
        return {}
    return document if isinstance(document, dict) else {}


class Trigger:
    def __init__(self, directory: str, header: Message) -> None:
        self.header = header
        self.control_directory = os.path.join(directory, "control")
        self.request_path = os.path.join(self.control_directory, "request")
        # A request that exists now is for an earlier attempt.
        self.request = read_document(self.request_path)
        self.request_end_step = 0
        self.read_interval = min(header["world_size"] / MAX_JOB_READ_RATE, 10.0)
        self.next_read_time = self.next_request_time = 0.0
        self.step = self.last_duration_ns = self.sample_count = self.usual_duration_ns = 0
        self.work_samples: deque[int] = deque(maxlen=128)
        self.duration_samples: deque[int] = deque(maxlen=128)
        self.threshold_ns = math.inf
        self.slow_flags: deque[bool] = deque(maxlen=10)
        self.is_slower_than_peer = self.has_compared_peer = False
        # is_explained is set once a window has covered the current slowdown.
        self.is_explained = False

    def observe_step(self, step: Message) -> None:
        self.step, self.last_duration_ns = step["step"], step["duration_ns"]
        if self.step < WARM_UP_STEPS or "partial" in step or "profiled" in step:
            return
        work_ns = get_work_ns(step)
        self.slow_flags.append(work_ns > self.threshold_ns)
        self.is_explained = self.is_explained and any(self.slow_flags)
        self.work_samples.append(work_ns)
        self.duration_samples.append(self.last_duration_ns)
        self.sample_count += 1
        is_early = self.sample_count < 16 and not self.slow_flags[-1]
        if self.sample_count >= MIN_SAMPLES and (is_early or self.sample_count % 64 == 0):
            median_ns, self.usual_duration_ns = get_median(self.work_samples), get_median(self.duration_samples)
            deviation_ns = get_median([abs(sample - median_ns) for sample in self.work_samples])
            margins = (
                MIN_EXCESS * median_ns,
                MIN_STEP_SHARE * self.usual_duration_ns,
                NOISE_FACTOR * deviation_ns,
            )
            self.threshold_ns = median_ns + max(margins)

    def compare_with_peer(self) -> None:
        """Finds a rank that is slow from its first step, which has no faster past to compare with."""
        rank, peer = self.header["rank"], self.header.get("peer", self.header["rank"])
        own_path, peer_path = (os.path.join(self.control_directory, f"baseline-{r}") for r in (rank, peer))
        if peer != rank:
            samples = sorted(self.work_samples)
            replace_file(own_path, {"work_ns": samples[len(samples) // 2], "time_ns": time.time_ns()})
            baseline = read_document(peer_path)
            if baseline.get("time_ns", 0) < self.header["start_ns"] and self.sample_count < PEER_TIMEOUT_STEPS:
                return
            peer_ns = baseline.get("work_ns", math.inf)
            margin_ns = max(MIN_PEER_EXCESS * peer_ns, MIN_STEP_SHARE * self.usual_duration_ns)
            self.is_slower_than_peer = samples[0] > peer_ns + margin_ns
        self.has_compared_peer = True

    def is_slow(self) -> bool:
        flags = list(self.slow_flags)
        return self.is_slower_than_peer or flags[-3:] == [True] * 3 or (sum(flags) >= 5 and flags[-1])

    def poll_request(self) -> Message | None:
        """Requests a window if this rank is slow, and returns any new request that includes this rank."""
        now = time.monotonic()
        if now < self.next_read_time:
            return None
        self.next_read_time = now + self.read_interval
        if not self.has_compared_peer and self.sample_count >= MIN_SAMPLES:
            self.compare_with_peer()
        request = read_document(self.request_path)
        is_free = request.get("id") == self.request.get("id") and self.step >= self.request_end_step
        if is_free and not self.is_explained and now >= self.next_request_time and self.is_slow():
            self.next_request_time = now + RETRY_SECONDS
            request = self.create_request()
            replace_file(self.request_path, request)
        if not request or request.get("id") == self.request.get("id"):
            return None
        self.request = request
        first_step, step_count, ranks = request.get("first_step"), request.get("step_count"), request.get("ranks")
        if type(first_step) is not int or type(step_count) is not int or not isinstance(ranks, list | None):
            return None
        self.request_end_step = min(first_step, self.step + 1000) + min(step_count, 10)
        if ranks and self.header["rank"] not in ranks:
            return None
        return {
            "kind": "window",
            "id": str(request.get("id")),
            "first_step": first_step,
            "step_count": min(max(step_count, 1), 10),
            "manual": bool(request.get("manual")),
        }

    def create_request(self) -> Message:
        first_rank = self.header["rank"] // BLOCK_SIZE * BLOCK_SIZE
        # The other ranks must read the request before the step begins, and a host runs ahead of its device.
        lead_seconds = self.read_interval + 0.06
        lead_steps = math.ceil(lead_seconds * 1e9 / max(self.last_duration_ns, 1)) + 2 * ("device" in self.header)
        return {
            "id": os.urandom(8).hex(),
            "first_step": self.step + 2 + lead_steps,
            "step_count": WINDOW_STEPS,
            "ranks": list(range(first_rank, min(first_rank + BLOCK_SIZE, self.header["world_size"]))),
        }

    def observe_window(self, refusal: str | None) -> None:
        if refusal not in ("budget", "interrupted"):
            self.is_explained, self.is_slower_than_peer = any(self.slow_flags), False
