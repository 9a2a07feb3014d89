"""The messages between the training process and the writer: length-prefixed, marshalled dictionaries."""

import marshal
import signal
from typing import Any

Message = dict[str, Any]
# A frame has the keys function, file and line. A stack lists the innermost frame first.
Stack = list[dict[str, Any]]

# The writer's file descriptors: records from the training thread, requests to and replies
# from the responder thread, and faulthandler's output. A blank line on the last wakes the writer.
RECORD_FD, CONTROL_FD, TRACEBACK_FD = 3, 4, 5
# TRACEBACK_SIGNAL makes faulthandler write all stacks to TRACEBACK_FD. It is None outside Linux.
TRACEBACK_SIGNAL = signal.SIGRTMAX - 3 if hasattr(signal, "SIGRTMAX") else None
PREFIX_SIZE = 4


def encode_message(message: Message) -> bytes:
    payload = marshal.dumps(message, 2)  # later versions look up each object in a table of references
    return len(payload).to_bytes(PREFIX_SIZE, "little") + payload


class MessageDecoder:
    def __init__(self) -> None:
        self.buffer = bytearray()

    def decode_messages(self, data: bytes) -> list[Message]:
        """Returns the messages that data completes."""
        self.buffer += data
        messages = []
        while len(self.buffer) >= PREFIX_SIZE:
            end = PREFIX_SIZE + int.from_bytes(self.buffer[:PREFIX_SIZE], "little")
            if len(self.buffer) < end:
                break
            messages.append(marshal.loads(self.buffer[PREFIX_SIZE:end]))
            del self.buffer[:end]
        return messages
