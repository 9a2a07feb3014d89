"""The writer process. It does all file I/O, so that a slow or failing file system cannot block the job."""

import base64
import contextlib
import gzip
import os
import select
import shutil
import signal
import time

from .output import Output
from .process import TrainingProcess
from .protocol import CONTROL_FD, RECORD_FD, TRACEBACK_FD, Message, MessageDecoder, Stack, encode_message
from .trigger import Trigger

# Unless the recorder wakes the writer, it reads once in the time of BATCH_STEPS steps, within these bounds.
BATCH_STEPS = 20
MIN_BATCH_SECONDS, MAX_BATCH_SECONDS = 0.1, 1.0
STALL_POLL_SECONDS = 0.25
# A stall is reported after this long without a step, or after STALL_STEPS steps' time, and then repeated.
STALL_SECONDS = 5.0
STALL_STEPS = 3
# The GIL counts as held after this many consecutive polls, of STALL_POLL_SECONDS each, found the
# process running and its responder silent. Counting polls excludes time that it was suspended.
GIL_TIMEOUT_POLLS = 8
RETRY_SECONDS = 5.0
MAX_STACK_DEPTH = 128
MAX_FLIGHT_RECORDER_BYTES = 2 << 20
HOST_KEYS = ("host_ns", "cpu_ns", "wait_ns", "gc_ns", "run_queue_ns")
DEVICE_KEYS = ("device_ns", "device_wait_ns", "device_busy_ns")


def read_available(fd: int) -> tuple[bytes, bool]:
    """Returns the bytes that fd has now, and whether it is at end-of-file."""
    try:
        data = os.read(fd, 1 << 18)
    except BlockingIOError:
        return b"", False
    except OSError:
        return b"", True
    return data, not data


def expand_step(step: Message) -> Message:
    """Replaces the recorder's lists by the format's objects."""
    phases = {
        name: {key: value for key, value in zip(HOST_KEYS, values, strict=True) if value or key == "host_ns"}
        for name, values in step["phases"].items()
    }
    for name, values in step.pop("device", {}).items():
        phases.setdefault(name, {"host_ns": 0}).update(zip(DEVICE_KEYS, values, strict=True))
    step["phases"] = phases
    step["waits"] = {name: {"count": count, "host_ns": ns} for name, (count, ns) in step["waits"].items()}
    return step


def find_known_phrases(message: str) -> list[str]:
    """Returns the phrases of monitord's table of error signatures that message contains."""
    path = os.path.join(os.path.dirname(__file__), "phrases.txt")
    try:
        with open(path, encoding="utf-8") as file:
            return [phrase for phrase in file.read().splitlines() if phrase in message]
    except OSError:
        return []


def count_shared_frames(stack: Stack, training_stack: Stack) -> int:
    count = 0
    for frame, training_frame in zip(stack[::-1], training_stack[::-1], strict=False):
        if (frame["function"], frame["file"]) != (training_frame["function"], training_frame["file"]):
            break
        count += 1
    return count


class Writer:
    def __init__(self, directory: str, header: Message) -> None:
        self.training_thread: Message = {}
        self.process = TrainingProcess(header["pid"])
        self.output = Output(directory, header)
        self.trigger = Trigger(directory, header)
        self.control_decoder = MessageDecoder()
        self.lines: list[Message] = []
        self.retry_time = 0.0
        self.has_warned = False
        self.exit_record: Message | None = None

        self.responder_id: int | None = None
        self.reports_stalls = True
        self.last_step_time = time.monotonic()
        # next_stall_time is infinite until the first step.
        self.next_stall_time = float("inf")
        self.stall_count = 0
        self.is_awaiting_reply = False
        self.silent_poll_count = 0
        self.blocked_stack: Stack | None = None

    def send_request(self, request: Message) -> None:
        with contextlib.suppress(OSError):
            os.write(CONTROL_FD, encode_message(request))

    def warn(self, error: OSError) -> None:
        if not self.has_warned:
            self.has_warned = True
            text = f"cannot write to {self.output.directory}: {error.strerror or error}"
            self.send_request({"kind": "warning", "text": text})

    def flush_lines(self) -> None:
        lines, self.lines = self.lines, []
        if lines and time.monotonic() >= self.retry_time:
            try:
                self.output.write_records(lines)
            except OSError as error:
                self.retry_time = time.monotonic() + RETRY_SECONDS
                self.warn(error)

    def handle_record(self, record: Message) -> None:
        kind = record["kind"]
        if kind == "step":
            self.lines.append(expand_step(record))
            self.trigger.observe_step(record)
            self.last_step_time, self.stall_count, self.silent_poll_count = time.monotonic(), 0, 0
            step_seconds = min(self.trigger.usual_duration_ns, record["duration_ns"]) / 1e9
            self.next_stall_time = self.last_step_time + max(STALL_SECONDS, STALL_STEPS * step_seconds)
        elif kind == "header":
            self.training_thread = record.pop("training_thread", {})
            if record != self.output.header or self.output.file_number == 0:
                self.output.header = self.trigger.header = record
                self.lines.append(record)
        elif kind == "window":
            self.store_window(record)
        elif kind == "disabled":
            self.reports_stalls = False
        elif kind == "exit":
            self.reports_stalls, self.exit_record = False, record
            # Without an exception, the record waits for the exit status.
            if exception := record.get("exception"):
                exception["phrases"] = find_known_phrases(f"{exception['type']}: {exception.pop('message')}")
                self.lines.append(record)
            self.flush_lines()
            self.send_request({"kind": "exit"})

    def store_window(self, record: Message) -> None:
        if directory := record.pop("directory", None):
            try:
                record["file"] = self.output.store_window(os.path.join(directory, "trace.json"), record["step"])
            except OSError as error:
                record["refusal"] = "export_failed"
                self.warn(error)
            shutil.rmtree(directory, ignore_errors=True)
        self.trigger.observe_window(record.get("refusal"))
        self.lines.append(record)

    def handle_reply(self, reply: Message) -> None:
        if reply["kind"] == "responder":
            self.responder_id = reply["thread_id"]
        elif reply["kind"] == "responder_failed":
            self.reports_stalls = False
        elif reply["kind"] == "received":
            self.is_awaiting_reply = self.is_awaiting_reply and reply["request"] != "stall"
        elif self.stall_count > 0:  # otherwise a step has ended since the request
            self.write_stall(reply)

    def write_stall(self, stall: Message) -> None:
        stack = stall["stack"]
        inner_count = len(stack) - count_shared_frames(stack, self.training_thread.get("stack", []))
        stall |= {
            "time_ns": time.time_ns(),
            "duration_ns": int((time.monotonic() - self.last_step_time) * 1e9),
            "stack": stack[:MAX_STACK_DEPTH],
            "inner_frames": min(inner_count, MAX_STACK_DEPTH),
        }
        ring = stall.pop("flight_recorder", None)
        if ring and len(compressed := gzip.compress(ring, 1)) <= MAX_FLIGHT_RECORDER_BYTES:
            stall["flight_recorder"] = base64.b64encode(compressed).decode()
        self.lines.append({key: value for key, value in stall.items() if value is not None and value is not False})

    def check_stall(self) -> None:
        now = time.monotonic()
        is_due = now >= self.next_stall_time
        if not self.is_awaiting_reply:
            if is_due:
                self.stall_count += 1
                # The ring is dumped in reports 1, 2, 4, 8 and so on.
                with_ring = self.stall_count & (self.stall_count - 1) == 0
                self.send_request({"kind": "stall", "with_flight_recorder": with_ring})
                self.is_awaiting_reply, self.silent_poll_count, self.blocked_stack = True, 0, None
                self.next_stall_time = now + STALL_SECONDS
            return
        is_stopped = self.process.is_stopped()
        self.silent_poll_count = 0 if is_stopped else self.silent_poll_count + 1
        if self.stall_count == 0 or not (is_stopped or self.silent_poll_count >= GIL_TIMEOUT_POLLS):
            return
        if not is_stopped and self.blocked_stack is None:
            # The stack cannot change until the responder gets the GIL, so one dump is enough.
            self.blocked_stack, is_due = [], True
            if self.responder_id and not select.select([CONTROL_FD], [], [], 0)[0]:
                self.blocked_stack = self.process.dump_stack(self.responder_id, self.training_thread["thread_id"])
        if is_due:
            self.next_stall_time = now + STALL_SECONDS
            self.write_stall(
                {
                    "kind": "stall",
                    "step": self.trigger.step + 1,
                    "idle_ns": int((now - self.last_step_time) * 1e9),
                    "stopped" if is_stopped else "holds_gil": True,
                    "stack": self.blocked_stack or [],
                }
            )

    def write_exit(self) -> None:
        status = self.process.read_wait_status()
        record = self.exit_record or {"kind": "exit", "time_ns": time.time_ns()}
        if "exception" in record or (status is None and self.process.is_alive()):  # alive after an exec
            return
        if status is not None:
            code = os.waitstatus_to_exitcode(status)
            record |= {"code": code} if code >= 0 else {"signal": -code}
        elif self.exit_record:
            record["orderly"] = True
        self.lines.append(record)

    def run(self, decoder: MessageDecoder, records: list[Message]) -> None:
        """Processes records, and those that decoder yields later, until the training process has exited."""
        has_exited = False
        while not has_exited:
            data, has_exited = read_available(CONTROL_FD)
            replies = self.control_decoder.decode_messages(data)
            # A process that was forked without Python's hooks can keep the socket open.
            has_exited = has_exited or not self.process.is_alive()
            records += decoder.decode_messages(read_available(RECORD_FD)[0])
            for record in records:
                self.handle_record(record)
            for reply in replies:
                self.handle_reply(reply)
            if has_exited:
                self.write_exit()
            elif self.reports_stalls:
                self.check_stall()
            self.flush_lines()
            if records and not self.exit_record:
                with contextlib.suppress(OSError):
                    if request := self.trigger.poll_request():
                        self.send_request(request)
            if not has_exited:
                self.wait_for_input()
            records = []

    def wait_for_input(self) -> None:
        timeout = min(max(BATCH_STEPS * self.trigger.last_duration_ns / 1e9, MIN_BATCH_SECONDS), MAX_BATCH_SECONDS)
        # The ranks of a node then write at the same time, and the daemon wakes once for all of them.
        interval = MAX_BATCH_SECONDS / round(MAX_BATCH_SECONDS / timeout)
        timeout = STALL_POLL_SECONDS if self.stall_count > 0 else interval - time.time() % interval
        if TRACEBACK_FD in select.select([CONTROL_FD, TRACEBACK_FD], [], [], timeout)[0]:
            read_available(TRACEBACK_FD)


def main() -> None:
    # The writer outlives the signals that end the job, in order to record them.
    os.setsid()
    for name in ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    # An inherited socket would hide the rank's exit from its peers.
    for name in os.listdir("/dev/fd"):
        if int(name) > TRACEBACK_FD:
            with contextlib.suppress(OSError):
                os.close(int(name))
    decoder = MessageDecoder()
    records: list[Message] = []
    os.set_blocking(RECORD_FD, True)
    while not records:
        if not (data := os.read(RECORD_FD, 1 << 16)):
            return
        records = decoder.decode_messages(data)
    for fd in (RECORD_FD, CONTROL_FD, TRACEBACK_FD):
        os.set_blocking(fd, False)
    writer = Writer(os.environ["MONITORD_PROBE_DIR"], records[0])
    with contextlib.suppress(OSError):
        writer.output.remove_earlier_output()
    writer.run(decoder, records)
