"""The process's budget for the temporary files that hold uploads and spectrograms."""

import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from octavo.core.errors import EngineError

MAX_TEMPORARY_BYTES = 32 << 30


class TemporarySpace:
    """One file's share of the budget. Thread-safe."""

    _lock = threading.Lock()
    _total = 0

    def __init__(self) -> None:
        self._own, self._released = 0, False

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Reports a full disk as the server's problem, and not as a fault."""
        try:
            yield
        except OSError as error:
            problem = f"the server cannot write to {tempfile.gettempdir()} ({error.strerror})"
            raise EngineError(f"{problem}: try again later, or give it a TMPDIR with more room") from None

    def reserve(self, size: int) -> None:
        with self._lock:
            if self._released:  # by a cancelled request, whose thread is about to end
                return
            if TemporarySpace._total + size > MAX_TEMPORARY_BYTES:
                raise EngineError(f"uploads are using all their disk ({MAX_TEMPORARY_BYTES} bytes): try again shortly")
            TemporarySpace._total += size
            self._own += size

    def release(self) -> None:
        with self._lock:
            TemporarySpace._total -= self._own
            self._own, self._released = 0, True
