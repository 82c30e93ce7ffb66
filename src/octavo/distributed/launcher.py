"""Runs a function in a child process that never outlives its parent. Ranks and replicas both start this way."""

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from octavo.core.errors import OctavoError

POLL_INTERVAL = 0.2
_EXIT_TIMEOUT = 5
_MAX_ERROR_BYTES = 4096  # fits any pipe's buffer, so the child never blocks on writing it


class WorkerProcess:
    """Starts at once. `name` is only for tools such as `ps`, and `cpus` are the CPUs to pin the process to.

    `folder` is a temporary folder of the parent's, which the process removes if the parent dies.
    """

    def __init__(
        self,
        name: str,
        target: Callable[[], object],
        cpus: Sequence[int] = (),
        env: Mapping[str, str] = {},
        folder: str = "",
    ) -> None:
        reader, writer = os.pipe()
        self._error_pipe = os.fdopen(reader, "rb", buffering=0)
        os.set_blocking(reader, False)
        self.error = ""  # the message of an `OctavoError` that ended the process; set by `poll`
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, name, folder, *map(str, (os.getpid(), writer, *cpus))],
                stdin=subprocess.PIPE,
                pass_fds=[writer],
                env={**os.environ, "PYTHONSAFEPATH": "1", **env},
                start_new_session=True,  # Ctrl-C must reach only the parent, which decides when its workers stop
            )
        finally:
            os.close(writer)
        assert self._process.stdin
        # Settings can hold secrets, so they go over stdin. If the child is already dead, `poll` reports that.
        with contextlib.suppress(BrokenPipeError), self._process.stdin as stdin:
            stdin.write(pickle.dumps(target))

    def poll(self) -> int | None:
        """The exit status, or None while the process runs."""
        if (status := self._process.poll()) is not None and not self._error_pipe.closed:
            with self._error_pipe as pipe:
                self.error = (pipe.read(_MAX_ERROR_BYTES) or b"").decode(errors="replace")
        return status

    def kill(self) -> None:
        """A worker has no state to save, so it gets no time to clean up."""
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT)
        self._error_pipe.close()


def describe_exit(status: int) -> str:
    return str(signal.strsignal(-status)) if status < 0 else f"status {status}"


def _exit_with_parent(parent: int, folder: str) -> None:
    """Polls, because Linux's PR_SET_PDEATHSIG fires as soon as the thread that started the child ends."""
    while os.getppid() == parent:
        time.sleep(POLL_INTERVAL)
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _main() -> None:
    parent, error_pipe, *cpus = map(int, sys.argv[3:])
    if cpus and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cpus)  # before any thread starts, so that all of them inherit it
    threading.Thread(target=_exit_with_parent, args=[parent, sys.argv[2]], name="octavo-parent", daemon=True).start()
    try:
        pickle.load(sys.stdin.buffer)()
    except OctavoError as error:
        os.write(error_pipe, str(error).encode(errors="backslashreplace")[:_MAX_ERROR_BYTES])
        sys.exit(1)


if __name__ == "__main__":
    _main()
