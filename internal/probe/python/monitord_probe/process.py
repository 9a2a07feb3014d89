"""Inspects the training process from the writer, through Linux's /proc. Elsewhere every result is empty."""

import contextlib
import fcntl
import os
import re
import select
import struct
import time

from .protocol import TRACEBACK_FD, TRACEBACK_SIGNAL, Stack

# The ioctl PIDFD_GET_INFO, from Linux 6.15, gives the wait status after the parent has collected it.
PIDFD_GET_INFO, PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3
PIDFD_INFO = struct.Struct("Q52xi")
FRAME_PATTERN = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def parse_traceback(text: str, thread_id: int) -> Stack:
    """Returns one thread's stack from faulthandler's output."""
    for section in text.split("\n\n"):
        if re.search(f"hread 0x0*{thread_id:x} ", section):
            frames = FRAME_PATTERN.findall(section)
            return [
                {"function": function, "file": file, "line": int(line)}
                for file, line, function in frames
                if os.path.dirname(file) != os.path.dirname(__file__)
            ]
    return []


class TrainingProcess:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.pidfd = -1
        with contextlib.suppress(OSError, AttributeError):
            self.pidfd = os.pidfd_open(pid)

    def is_alive(self) -> bool:
        return os.getppid() == self.pid

    def read_file(self, name: str) -> str:
        try:
            with open(f"/proc/{self.pid}/{name}", errors="replace") as file:
                return file.read()
        except OSError:
            return ""

    def read_stat_fields(self) -> list[str]:
        """Returns the fields of /proc/pid/stat from the third, the state, on."""
        return self.read_file("stat").rpartition(")")[2].split()

    def is_stopped(self) -> bool:
        return self.read_stat_fields()[:1] in (["T"], ["t"])

    def read_wait_status(self) -> int | None:
        """Returns the wait status of the process, which has closed its files, or None if it is not available."""
        for _ in range(100):
            fields = self.read_stat_fields()
            if fields[:1] == ["Z"] and len(fields) > 49:
                return int(fields[49])
            with contextlib.suppress(OSError, ValueError):
                reply = fcntl.ioctl(self.pidfd, PIDFD_GET_INFO, PIDFD_INFO.pack(PIDFD_INFO_EXIT, 0))
                mask, status = PIDFD_INFO.unpack(reply)
                if mask & PIDFD_INFO_EXIT:
                    return int(status)
            time.sleep(0.002)
        return None

    def dump_stack(self, responder_id: int, thread_id: int) -> Stack:
        """Returns a thread's stack from faulthandler, which needs no GIL.

        faulthandler can crash a process whose stacks change while it reads them, so the caller must know
        that no Python thread can run. The signal goes to the responder thread, which is waiting for the
        GIL, so that none of the job's system calls is interrupted.
        """
        caught = re.search(r"^SigCgt:\s*(\w+)", self.read_file(f"task/{responder_id}/status"), re.MULTILINE)
        if not TRACEBACK_SIGNAL or not caught or not int(caught[1], 16) >> (TRACEBACK_SIGNAL - 1) & 1:
            return []
        text = b""
        with contextlib.suppress(OSError):
            os.kill(responder_id, TRACEBACK_SIGNAL)
            while select.select([TRACEBACK_FD], [], [], 0.3)[0] and (data := os.read(TRACEBACK_FD, 1 << 16)):
                text += data
        return parse_traceback(text.decode(errors="replace"), thread_id)
