"""Caches packed weights on disk, so that the next start only reads them.

An entry is a header, the arena's bytes, and a two-line label with the model's name and the format. A corrupt entry is
rebuilt, and the format version is part of the key. An entry's modification time records its last use.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import secrets
import struct
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from octavo.core.platform import cache_root

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1  # raise with any change to the packed bytes: layout, rotation, calibration or rounding

_HEADER = struct.Struct("<8sIQ16s")  # magic, version, size, checksum
_MAGIC = b"OCTAVOPW"
_CHUNK_BYTES = 4 << 20
_ABANDONED_AFTER_S = 3600
_MAX_LABEL_BYTES = 4096


@dataclass(frozen=True, slots=True)
class WeightCacheEntry:
    path: Path
    size: int
    used: float
    model: str
    format: str
    usable: bool  # complete, and of this format version


def cache_folder() -> Path:
    return cache_root() / "weights"


def entry_path(*key: object) -> Path:
    return cache_folder() / f"{hashlib.sha256(repr((FORMAT_VERSION, key)).encode()).hexdigest()[:32]}.packed"


def read_entry(path: Path, memory: NDArray[np.uint8], threads: int) -> bool:
    """Fill `memory` from the entry, and return whether it exists and is intact."""
    try:
        with path.open("rb", buffering=0) as file:

            def fill(start: int) -> None:
                os.preadv(file.fileno(), [memory[start : start + _CHUNK_BYTES].data], _HEADER.size + start)

            if file.read(_HEADER.size) == _header(memory, threads, fill):
                with contextlib.suppress(OSError):  # the cache may be mounted read-only
                    os.utime(path)
                return True
        logger.warning("The packed weights in %s are damaged, and will be packed again", path)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        logger.warning("The packed weights cannot be read, and will be packed again: %s", error)
    return False


def write_entry(path: Path, memory: NDArray[np.uint8], threads: int, label: str, cap: int) -> None:
    """Write atomically, even if two servers do so at once. Older entries are evicted to stay within `cap` bytes."""
    label_bytes = label.encode(errors="replace")
    if (size := _HEADER.size + len(memory) + len(label_bytes)) > cap:
        logger.info("The packed weights (%.1f GB) exceed --weight-cache-size, so each start packs again", size / 1e9)
        return
    partial = path.with_suffix(f".{secrets.token_hex(8)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        shrink(path.parent, cap - size)
        with partial.open("xb") as file:
            _lock(file)
            file.write(_header(memory, threads))
            file.write(memory.data)
            file.write(label_bytes)
            file.flush()
            os.replace(partial, path)
    except OSError as error:
        logger.warning("Packed weights cannot be cached, so each start packs again (set OCTAVO_CACHE_DIR): %s", error)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def list_entries(folder: Path) -> list[WeightCacheEntry]:
    """The most recently used first. What an interrupted write has left counts as an unusable entry."""
    entries = []
    for path in [*folder.glob("*.packed"), *_abandoned(folder)]:
        with contextlib.suppress(OSError), path.open("rb") as file:  # another process may have removed it
            stat = os.fstat(file.fileno())
            magic, version, size, _ = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
            complete = path.suffix == ".packed" and _HEADER.size + size <= stat.st_size
            usable = complete and (magic, version) == (_MAGIC, FORMAT_VERSION)
            label = os.pread(file.fileno(), _MAX_LABEL_BYTES, _HEADER.size + size) if usable else b""
            model, _, format = label.decode(errors="replace").rpartition("\n")
            entries.append(WeightCacheEntry(path, stat.st_size, stat.st_mtime, model, format, usable))
    return sorted(entries, key=lambda entry: -entry.used)


def shrink(folder: Path, size: int) -> list[WeightCacheEntry]:
    """Remove the least recently used entries until the rest fit in `size` bytes, and return those removed."""
    for partial in _abandoned(folder):
        with contextlib.suppress(OSError):
            partial.unlink()
    entries, removed = list_entries(folder), []
    while entries and sum(entry.size for entry in entries) > size:
        removed.append(entries.pop())
        removed[-1].path.unlink(missing_ok=True)
    return removed


def _header(memory: NDArray[np.uint8], threads: int, fill: Callable[[int], None] = lambda start: None) -> bytes:
    def digest(start: int) -> bytes:
        fill(start)
        return xxhash.xxh3_128_digest(memory[start : start + _CHUNK_BYTES].data)

    with ThreadPoolExecutor(min(threads, 8)) as pool:
        checksum = xxhash.xxh3_128_digest(b"".join(pool.map(digest, range(0, len(memory), _CHUNK_BYTES))))
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, len(memory), checksum)


def _abandoned(folder: Path) -> Iterator[Path]:
    """The partial files of dead writers. A live writer holds a lock; where locks do not work, age decides."""
    for partial in folder.glob("*.partial"):
        with contextlib.suppress(OSError):
            stat = partial.stat()
            if time.time() - stat.st_mtime > _ABANDONED_AFTER_S or (stat.st_size and _is_unlocked(partial)):
                yield partial


def _is_unlocked(path: Path) -> bool:
    with path.open("r+b") as file:
        return _lock(file)


def _lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
