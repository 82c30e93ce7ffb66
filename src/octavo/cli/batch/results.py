"""The file of results. They are written in the order of the requests, so the file itself says where to continue."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from octavo.cli.batch.lines import Line
from octavo.core.errors import OctavoError, StartupError

_SECONDS_BETWEEN_SYNCS = 5.0
_OPENING = b'{"id": "batch_req_'  # of every result


class Results:
    def __init__(self, path: str) -> None:
        self.count = self.failures = 0
        self._path = path
        self._synced = time.monotonic()
        with self._reporting():
            self._file = open(path, "ab", buffering=0)  # noqa: SIM115 (see `close`)
        self._is_regular = os.path.isfile(path)
        try:
            if self._is_regular:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise StartupError(f"another run is writing {path}: wait for it, or choose another -o") from None
        except OSError:
            pass  # some network file systems have no locks

    def skip_answered(self, lines: Iterator[Line]) -> None:
        """Take from `lines` those that an earlier run answered, and drop a result that it left half written."""
        if not self._is_regular:
            return
        with self._reporting(), open(self._path, "rb") as file:
            for result in file:
                if not result.endswith(b"\n"):
                    if not _OPENING.startswith(result[: len(_OPENING)].rstrip(b"\0")):  # a crash can leave zeros
                        raise self._foreign()
                    self._file.truncate(file.tell() - len(result))
                elif (line := next(lines, None)) and result.startswith(line.opening):
                    self._note(result)
                else:
                    raise self._foreign()

    def write(self, result: bytes) -> None:
        with self._reporting():
            rest = memoryview(result)
            while rest:
                rest = rest[self._file.write(rest) :]
            if time.monotonic() - self._synced > _SECONDS_BETWEEN_SYNCS:
                self._sync()
        self._note(result)

    def close(self) -> None:
        with self._reporting(), self._file:
            self._sync()

    def _sync(self) -> None:
        if self._is_regular:
            os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def _note(self, result: bytes) -> None:
        self.count += 1
        self.failures += not result.rstrip().endswith(b'"error": null}')

    def _foreign(self) -> StartupError:
        return StartupError(
            f"line {self.count + 1} of {self._path} does not answer the same request of this input with this model, "
            "so the file cannot be continued: delete it, or choose another -o"
        )

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OctavoError(f"{self._path} cannot be written ({error.strerror}): mend that, and run again") from None
