"""Writes one rank's files, and deletes the oldest so that their size is bounded."""

import contextlib
import gzip
import json
import os
import re
import shutil
from collections import deque

from .protocol import Message

MAX_FILE_BYTES = 8 << 20
MAX_FILES = 4
MAX_WINDOWS = 4
MAX_TRACE_BYTES = 1 << 30
# The output of this many earlier processes of the same rank is kept.
MAX_EARLIER_PROCESSES = 8

encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def remove_file(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def replace_file(path: str, document: Message) -> None:
    """Writes document to path atomically."""
    temporary_path = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with open(temporary_path, "w") as file:
            file.write(encode_json(document))
        os.replace(temporary_path, path)
    finally:
        remove_file(temporary_path)


class Output:
    """Its methods raise OSError. Writing resumes in a new file, so a partial line ends its file."""

    def __init__(self, directory: str, header: Message) -> None:
        self.directory = directory
        self.header = header
        host = re.sub(r"[^A-Za-z0-9_-]", "_", header["host"].split(".")[0]) or "_"
        self.rank_prefix = f"rank{header['rank']}."
        self.stem = f"{self.rank_prefix}{host}.{header['pid']}-{header['start_ns'] // 10**9}"
        self.fd: int | None = None
        self.size = self.file_number = 0
        self.paths: deque[str] = deque()
        self.window_paths: deque[str] = deque()

    def write_records(self, records: list[Message]) -> None:
        try:
            # A file with no links has been deleted, perhaps with its directory.
            if self.fd is None or self.size >= MAX_FILE_BYTES or os.fstat(self.fd).st_nlink == 0:
                self.fd = self.open_next_file()
                records = records if records[0]["kind"] == "header" else [self.header, *records]
            data = "".join(encode_json(record) + "\n" for record in records).encode()
            while data:
                count = os.write(self.fd, data)
                self.size, data = self.size + count, data[count:]
        except OSError:
            self.close_file()
            raise

    def close_file(self) -> None:
        fd, self.fd = self.fd, None
        if fd is not None:
            if self.size == 0:  # failed attempts must not rotate earlier output away
                remove_file(self.paths.pop())
            os.close(fd)

    def open_next_file(self) -> int:
        self.close_file()
        os.makedirs(os.path.join(self.directory, "control"), exist_ok=True)
        while len(self.paths) >= MAX_FILES:
            remove_file(self.paths.popleft())
        path = os.path.join(self.directory, f"{self.stem}.{self.file_number:06}.jsonl")
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        self.paths.append(path)
        self.size, self.file_number = 0, self.file_number + 1
        return fd

    def store_window(self, trace_path: str, first_step: int) -> str:
        """Compresses a trace into the directory, and returns its file name."""
        if os.path.getsize(trace_path) > MAX_TRACE_BYTES:
            raise OSError(f"the trace is larger than {MAX_TRACE_BYTES} bytes")
        while len(self.window_paths) >= MAX_WINDOWS:
            remove_file(self.window_paths.popleft())
        name = f"{self.stem}.step{first_step}.window.json.gz"
        temporary_path = os.path.join(self.directory, "control", f"{self.stem}.tmp")
        try:
            with open(trace_path, "rb") as source, gzip.open(temporary_path, "wb", compresslevel=1) as target:
                shutil.copyfileobj(source, target)
            os.replace(temporary_path, os.path.join(self.directory, name))
        finally:
            remove_file(temporary_path)
        self.window_paths.append(os.path.join(self.directory, name))
        return name

    def remove_earlier_output(self) -> None:
        """Deletes the files of this rank's oldest processes, which a restart loop would accumulate."""
        names_by_start: dict[int, list[str]] = {}
        pattern = re.compile(r"rank\d+\.[\w-]+\.\d+-(\d+)\.(\d+\.jsonl|step\d+\.window\.json\.gz)")
        for name in os.listdir(self.directory):
            if name.startswith(self.rank_prefix) and (match := pattern.fullmatch(name)):
                names_by_start.setdefault(int(match[1]), []).append(name)
        for start in sorted(names_by_start)[: -MAX_EARLIER_PROCESSES - 1]:
            for name in names_by_start[start]:
                if not name.startswith(self.stem):
                    remove_file(os.path.join(self.directory, name))
