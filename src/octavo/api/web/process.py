"""Settings of the whole process that serving needs."""

import ctypes
import resource
import sys
from contextlib import suppress

# A thread wants the GIL back each time a kernel or a write returns. By default it would wait up to 5 ms for it.
_GIL_SWITCH_SECONDS = 0.0005
_WANTED_OPEN_FILES = 1 << 17
_LARGE_BLOCK_BYTES = 4 << 20  # above anything that a step allocates
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    _allow_many_connections()
    _give_large_blocks_back()


def _allow_many_connections() -> None:
    """The usual limit of 1,024 open files is far below the queue's size."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _give_large_blocks_back() -> None:
    """Once it has freed one large body, glibc would keep the memory of all later ones, for each thread apart."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE_BLOCK_BYTES)
