"""Starts the writer process, and exchanges messages with it without blocking the training thread."""

import _thread
import contextlib
import faulthandler
import fcntl
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

from .protocol import (
    CONTROL_FD,
    RECORD_FD,
    TRACEBACK_FD,
    TRACEBACK_SIGNAL,
    Message,
    MessageDecoder,
    encode_message,
)

MAX_BACKLOG_BYTES = 256 << 10
EXIT_TIMEOUT_SECONDS = 1.0
# A very short job also waits for the writer to start, until this long after it was spawned.
START_TIMEOUT_SECONDS = 6.0
# Shorter steps are sent together.
SEND_INTERVAL_NS = 10_000_000
# The writer is woken at once for the first steps, and for a step that exceeds the usual duration by
# SLOW_STEP_EXCESS of it plus NOISE_FACTOR mean deviations.
EARLY_STEPS = 8
SLOW_STEP_EXCESS = 0.03
NOISE_FACTOR = 3
SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)
WRITER_COMMAND = "import sys; sys.path.append(sys.argv[1]); from monitord_probe.writer import main; main()"

has_warned = False


def warn_once(text: str) -> None:
    """Writes the process's first warning to stderr, and discards later ones."""
    global has_warned
    if not has_warned:
        has_warned = True
        with contextlib.suppress(OSError):
            os.write(2, f"monitord probe: {text}; the job is not affected\n".encode(errors="replace"))


def spawn_writer(fds: dict[int, int]) -> None:
    """Starts the writer with each value of fds at the file descriptor that is its key, and closes the values."""
    # The copies are above every target, so that no dup2 overwrites a later source.
    copies = {target: fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 16) for target, fd in fds.items()}
    try:
        root = os.path.dirname(os.path.dirname(__file__))
        actions: list[tuple[object, ...]] = [
            (os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in range(3)
        ]
        actions += [(os.POSIX_SPAWN_DUP2, source, target) for target, source in copies.items()]
        arguments = [sys.executable, "-I", "-S", "-B", "-c", WRITER_COMMAND, root]
        os.posix_spawn(sys.executable, arguments, os.environ, file_actions=actions)
    finally:
        for target, source in copies.items():
            os.close(source)
            os.close(fds[target])


class Channel:
    """The training process's end of the connection. A responder thread passes requests to handle_request."""

    def __init__(self, handle_request: Callable[[Message], Message | None]) -> None:
        self.handle_request = handle_request
        self.backlog = bytearray()
        self.start_deadline = time.monotonic() + START_TIMEOUT_SECONDS
        self.unsent_ns = 0
        self.usual_duration_ns = self.deviation_ns = 0.0
        self.exit_acknowledged = threading.Event()
        self.records, remote_records = socket.socketpair()
        self.control, remote_control = socket.socketpair()
        # The read end stays open here too, so that a write never raises SIGPIPE.
        self.traceback_reader_fd, self.traceback_fd = os.pipe()
        # The job may have called socket.setdefaulttimeout.
        self.records.setblocking(False)
        self.control.setblocking(True)
        os.set_blocking(self.traceback_fd, False)
        spawn_writer(
            {
                RECORD_FD: remote_records.detach(),
                CONTROL_FD: remote_control.detach(),
                TRACEBACK_FD: os.dup(self.traceback_reader_fd),
            }
        )
        # The writer detects the process's exit by end-of-file, so this copy outlives finalization.
        self.liveness_fd = os.dup(self.control.fileno())
        self.can_dump_traceback = False
        if TRACEBACK_SIGNAL and signal.getsignal(TRACEBACK_SIGNAL) == signal.SIG_DFL:
            faulthandler.register(TRACEBACK_SIGNAL, self.traceback_fd, all_threads=True)
            self.can_dump_traceback = True
        try:
            _thread.start_new_thread(self.serve_requests, ())
        except RuntimeError:  # Python 3.12 starts no thread during shutdown, when an early crash is recorded
            self.exit_acknowledged.set()

    def send_step(self, step: Message) -> None:
        """Sends a step. System calls and wake-ups are most of the probe's cost, so both are batched."""
        duration_ns = step["duration_ns"]
        excess_ns = duration_ns - self.usual_duration_ns
        is_slow = excess_ns > SLOW_STEP_EXCESS * self.usual_duration_ns + NOISE_FACTOR * self.deviation_ns
        if step["step"] < EARLY_STEPS:
            self.usual_duration_ns = duration_ns
        else:
            self.usual_duration_ns += min(excess_ns, self.usual_duration_ns) / 32
            self.deviation_ns += (min(abs(excess_ns), 2 * self.deviation_ns + 1e5) - self.deviation_ns) / 32
        self.queue_record(step)
        self.unsent_ns += duration_ns
        if self.unsent_ns >= SEND_INTERVAL_NS or step["step"] < EARLY_STEPS:
            self.flush_records(is_slow or step["step"] < 2 * EARLY_STEPS)

    def send_record(self, record: Message) -> None:
        self.queue_record(record)
        self.flush_records(True)

    def queue_record(self, record: Message) -> None:
        if len(self.backlog) < MAX_BACKLOG_BYTES:
            self.backlog += encode_message(record)
        else:
            warn_once("the output directory is too slow, so records are dropped")

    def flush_records(self, wakes_writer: bool) -> None:
        self.unsent_ns = 0
        try:
            del self.backlog[: self.records.send(self.backlog, SEND_FLAGS)]
            if wakes_writer or self.backlog:
                os.write(self.traceback_fd, b"\n")
        except BlockingIOError:
            pass
        except OSError as error:
            self.backlog.clear()
            warn_once(f"the writer process has exited ({error.strerror}), so nothing is recorded")

    def send_exit(self, record: Message) -> None:
        """Sends the last record, and waits up to EXIT_TIMEOUT_SECONDS until all records are written."""
        self.send_record(record)
        if not self.exit_acknowledged.wait(max(EXIT_TIMEOUT_SECONDS, self.start_deadline - time.monotonic())):
            warn_once("the output directory is too slow, so the last records may be missing")

    def serve_requests(self) -> None:
        # Only TRACEBACK_SIGNAL is delivered to this thread: the job's signals must interrupt its own threads.
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {TRACEBACK_SIGNAL})
        decoder = MessageDecoder()
        try:
            thread_id = threading.get_native_id() if self.can_dump_traceback else None
            self.control.sendall(encode_message({"kind": "responder", "thread_id": thread_id}), SEND_FLAGS)
            while data := self.control.recv(1 << 16):
                for request in decoder.decode_messages(data):
                    if request["kind"] == "warning":
                        warn_once(request["text"])
                    elif request["kind"] == "exit":
                        return
                    else:
                        # The acknowledgement shows that Python threads can run, however long the reply takes.
                        self.control.sendall(
                            encode_message({"kind": "received", "request": request["kind"]}), SEND_FLAGS
                        )
                        if reply := self.handle_request(request):
                            self.control.sendall(encode_message(reply), SEND_FLAGS)
        except OSError:  # the writer has exited, which send_record reports
            pass
        except Exception as error:
            warn_once(f"stall reports are disabled: {type(error).__name__}: {error}")
            with contextlib.suppress(OSError):
                self.control.sendall(encode_message({"kind": "responder_failed"}), SEND_FLAGS)
        finally:
            self.exit_acknowledged.set()

    def close_in_child(self) -> None:
        """Releases a forked child's copies of the sockets."""
        if TRACEBACK_SIGNAL and self.can_dump_traceback:
            faulthandler.unregister(TRACEBACK_SIGNAL)
        os.close(self.liveness_fd)
        os.close(self.traceback_fd)
        os.close(self.traceback_reader_fd)
        self.records.close()
        self.control.close()
