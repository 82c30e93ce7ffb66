"""A log writer that never blocks."""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any

MAX_BUFFERED_BYTES = 16 << 20

_FLUSH_TIMEOUT = 2


@contextmanager
def non_blocking_logging() -> Iterator[None]:
    """Write the log to stderr from a thread. Otherwise a full pipe would block whichever thread logs next."""
    handlers: list[Any] = [each for each in logging.root.handlers if type(each) is logging.StreamHandler]
    replaced = [
        (each, each.setStream(_BackgroundWriter(each.stream))) for each in handlers if each.stream is sys.__stderr__
    ]
    try:
        yield
    finally:
        for handler, stream in replaced:
            handler.setStream(stream).close()


class _BackgroundWriter:
    """A log handler's stream, so `write` runs under that handler's lock. It drops lines while its buffer is full."""

    def __init__(self, stream: Any) -> None:
        self._fd, self._encoding = stream.fileno(), stream.encoding
        self._lines: SimpleQueue[bytes] = SimpleQueue()
        self._queued_bytes = self._written_bytes = self._dropped_lines = 0
        self._thread = threading.Thread(target=self._run, name="octavo-log", daemon=True)
        self._thread.start()

    def write(self, text: str) -> None:
        if self._queued_bytes - self._written_bytes > MAX_BUFFERED_BYTES:
            self._dropped_lines += 1
            return
        if self._dropped_lines:
            text = f"{self._dropped_lines} log lines are missing here, because nothing was reading stderr\n{text}"
            self._dropped_lines = 0
        line = text.encode(self._encoding, "backslashreplace")
        self._queued_bytes += len(line)
        self._lines.put(line)

    def close(self) -> None:
        self._lines.put(b"")
        self._thread.join(_FLUSH_TIMEOUT)

    def _run(self) -> None:
        # Writes to the descriptor, because a blocked thread would still hold the stream's lock when Python exits.
        while line := self._lines.get():
            rest = line
            with suppress(OSError):
                while rest:
                    rest = rest[os.write(self._fd, rest) :]
            self._written_bytes += len(line)
