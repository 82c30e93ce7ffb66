"""The KV cache's lower tiers, host memory and disk, and the threads that read and write them.

A tier maps keys to bytes. Each entry has a time of last use, and a full tier evicts the oldest. Nothing here is needed
for a correct answer, so an entry that cannot be written or read is just missing.
"""

import fcntl
import functools
import heapq
import logging
import os
import stat
import struct
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from octavo.config.settings import EngineSettings
from octavo.core.errors import StartupError
from octavo.core.events import TierStats
from octavo.core.executor import Bytes

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1  # raise with any change to an entry's file
SUBFOLDER = "octavo-kv"  # of --kv-cache-dir, whose other files and permissions are left alone

_HEADER = struct.Struct("<8sI16s")  # magic, version, checksum
_MAGIC = b"OCTAVOKV"
_SUFFIX = ".kv"
_DISK_BLOCK = 4096
_EVICT_TO = 0.9  # of the limit; finding the oldest entries takes a scan, so many go at once
# Entries reveal what users wrote, so they expire even if the disk has room. That also clears out a removed tenant's.
_MAX_UNUSED_SECONDS, _SWEEP_SECONDS = 7 * 86400, 3600.0
_MAX_BACKLOG_BYTES = 256 << 20  # waiting to be written
_STALL_SECONDS = 30.0
_WARNING_PAUSE_SECONDS = 600.0

_Key = TypeVar("_Key", bytes, str)
_Result = TypeVar("_Result")


class TierEntry(NamedTuple):
    key: bytes
    data: Bytes
    used: float  # Unix time


class Tier(Protocol):
    """One thread changes a tier, while others call `contains` and `get`."""

    stats: TierStats

    def contains(self, key: bytes) -> bool: ...

    def get(self, key: bytes, size: int) -> Bytes | None: ...

    def put(self, entries: list[TierEntry]) -> None: ...

    def touch(self, key: bytes, used: float) -> bool:
        """Set an entry's time of last use. Returns False if it is missing, and should be put again."""

    def clear(self) -> None: ...


def _oldest(entries: list[tuple[float, _Key, int]], excess: float) -> Iterator[tuple[_Key, int]]:
    """From (last use, key, size), the keys and sizes to evict to free `excess` bytes."""
    heapq.heapify(entries)  # sorting would hold the GIL, and so the engine, for much longer
    while entries and excess > 0:
        _, key, size = heapq.heappop(entries)
        excess -= size
        yield key, size


class HostTier:
    def __init__(self, limit: int) -> None:
        self.stats = TierStats("cpu")
        self._limit = limit
        self._entries: dict[bytes, TierEntry] = {}

    def contains(self, key: bytes) -> bool:
        return key in self._entries

    def get(self, key: bytes, size: int) -> Bytes | None:
        if (entry := self._entries.get(key)) is None:
            return None
        self.stats.read_bytes += size
        return entry.data

    def put(self, entries: list[TierEntry]) -> None:
        stats = self.stats
        for key, data, used in entries:
            if key in self._entries or len(data) > self._limit:
                continue
            if stats.used_bytes + len(data) > self._limit:
                ages = [(each.used, each.key, len(each.data)) for each in self._entries.values()]
                for evicted, size in _oldest(ages, stats.used_bytes + len(data) - _EVICT_TO * self._limit):
                    del self._entries[evicted]
                    stats.used_bytes -= size
            self._entries[key] = TierEntry(key, data.copy(), used)  # a view would keep its whole staging buffer
            stats.used_bytes += len(data)
            stats.written_bytes += len(data)

    def touch(self, key: bytes, used: float) -> bool:
        if entry := self._entries.get(key):
            self._entries[key] = entry._replace(used=used)
        return entry is not None

    def clear(self) -> None:
        self._entries, self.stats.used_bytes = {}, 0


class DiskTier:
    """A file for each entry, in a folder that models and processes share. Its modification time is its last use.

    A writer locks the file `usage`, which counts the folder's bytes, and renames each finished entry into place.
    Readers take no lock. Nothing is synced, because the checksum finds what a power cut has damaged.
    """

    def __init__(self, parent: str, limit: int, fingerprint: str) -> None:
        self.stats = TierStats("disk")
        self.folder = Path(parent).expanduser().absolute() / SUBFOLDER
        self._limit = limit
        self._prefix = sha256(f"{FORMAT_VERSION} {fingerprint}".encode()).hexdigest()[:32] + "-"
        self._next_scan = 0.0  # files may have been removed, or the limit lowered, since the last run
        self._failing = False  # whether the latest write failed
        self._quiet_until: dict[str, float] = {}
        try:
            self._make_folder()
        except OSError as error:
            if isinstance(error, PermissionError | NotADirectoryError | FileExistsError):
                raise StartupError(f"--kv-cache-dir cannot be used ({error}): choose another folder") from None
            self._write_failed(error)  # a full disk must not keep the server from starting

    def contains(self, key: bytes) -> bool:
        return os.path.exists(self._path(key))

    def get(self, key: bytes, size: int) -> Bytes | None:
        path, data = self._path(key), np.empty(size, np.uint8)
        try:
            with open(path, "rb") as file:
                header = file.read(_HEADER.size)
                if file.readinto(data.data) == size and header == self._header(key, data):
                    self.stats.read_bytes += size
                    return data
            problem = "it is damaged"
        except FileNotFoundError:
            return None
        except OSError as error:
            problem = str(error)
        self.stats.read_errors += 1
        self._warn("The KV cache entry %s cannot be read, so its tokens are computed again: %s", path, problem)
        with suppress(OSError):
            os.unlink(path)
        return None

    def put(self, entries: list[TierEntry]) -> None:
        try:
            with self._locked_usage() as usage:
                count = os.pread(usage, 20, 0).strip()
                counted = time.monotonic() < self._next_scan and count.isdigit()
                self.stats.used_bytes = int(count) if counted else self._make_room(0)
                self._record(usage, 0)
                for entry in entries:
                    self._write(usage, entry)
        except OSError as error:
            self._write_failed(error)

    def touch(self, key: bytes, used: float) -> bool:
        try:
            os.utime(self._path(key), (used, used))
        except OSError:
            return self._failing
        return True

    def clear(self) -> None:
        """Remove this model's entries, whichever process wrote them."""
        with self._locked_usage() as usage:
            for path in self.folder.glob(f"{self._prefix}*{_SUFFIX}"):
                path.unlink(missing_ok=True)
            self.stats.used_bytes = self._make_room(0)
            self._record(usage, 0)

    def _path(self, key: bytes) -> str:
        return f"{self.folder}/{self._prefix}{key.hex()}{_SUFFIX}"

    def _header(self, key: bytes, data: Bytes) -> bytes:
        import xxhash  # imported late, so that the GPU check runs on a machine that has only torch

        checksum = xxhash.xxh3_128(self._prefix.encode() + key)  # so that a file is valid only under its own name
        checksum.update(data.data)
        return _HEADER.pack(_MAGIC, FORMAT_VERSION, checksum.digest())

    def _make_folder(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        found = self.folder.lstat()
        if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
            raise PermissionError(f"{self.folder} is a link or belongs to another user")
        if found.st_mode & 0o077:
            self.folder.chmod(0o700)

    @contextmanager
    def _locked_usage(self) -> Iterator[int]:
        self._make_folder()  # it may be deleted at any time
        with open(self.folder / "usage", "r+b", opener=_open_private) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                (self.folder / "partial").unlink(missing_ok=True)  # its writer has died
                yield file.fileno()
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if the process has forked

    def _record(self, usage: int, added: int) -> None:
        self.stats.used_bytes += added
        os.pwrite(usage, b"%20d" % self.stats.used_bytes, 0)

    def _write(self, usage: int, entry: TierEntry) -> None:
        size, partial = _size_on_disk(_HEADER.size + len(entry.data)), self.folder / "partial"
        if size > self._limit or self.contains(entry.key):
            return
        if self.stats.used_bytes + size > self._limit:
            self.stats.used_bytes = self._make_room(size)
        self._record(usage, size)  # first, so that a crash can only make the count too high
        try:
            with open(partial, "wb", opener=_open_private) as file:
                file.write(self._header(entry.key, entry.data))
                file.write(entry.data.data)
            os.utime(partial, (entry.used, entry.used))
            os.replace(partial, self._path(entry.key))
        except OSError:
            partial.unlink(missing_ok=True)
            self._record(usage, -size)
            raise
        self.stats.written_bytes += len(entry.data)
        self._failing = False

    def _make_room(self, size: int) -> int:
        """Remove old entries, evict more if `size` bytes would not fit, and return the bytes that remain."""
        ages, expired = [], time.time() - _MAX_UNUSED_SECONDS
        with os.scandir(self.folder) as files:
            for file in files:
                if file.name.endswith(_SUFFIX):
                    with suppress(FileNotFoundError):  # a reader has found it damaged
                        if (found := file.stat()).st_mtime < expired:
                            os.unlink(file.path)
                        else:
                            ages.append((found.st_mtime, file.path, _size_on_disk(found.st_size)))
        used = sum(each[2] for each in ages)
        if used + size > self._limit:
            for path, freed in _oldest(ages, used + size - _EVICT_TO * self._limit):
                Path(path).unlink(missing_ok=True)
                used -= freed
        self._next_scan = time.monotonic() + _SWEEP_SECONDS
        return used

    def _write_failed(self, error: OSError) -> None:
        self.stats.write_errors += 1
        self._failing = True
        self._warn(
            "The KV cache cannot be written to %s, so evicted prompts are computed again: %s. Free some space, "
            "lower --kv-cache-dir-size, or choose another --kv-cache-dir",
            self.folder,
            error,
        )

    def _warn(self, message: str, *arguments: object) -> None:
        if (now := time.monotonic()) >= self._quiet_until.get(message, now):
            self._quiet_until[message] = now + _WARNING_PAUSE_SECONDS
            logger.warning(message, *arguments)


def _size_on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def check_kv_cache_dir(settings: EngineSettings) -> None:
    """Find a wrong --kv-cache-dir before the model loads, without creating it."""
    if settings.kv_cache_dir:
        folder = Path(settings.kv_cache_dir).expanduser().absolute() / SUBFOLDER
        existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise StartupError(f"--kv-cache-dir needs {existing} to be a folder that you can write to: choose another")


class IoThread:
    """Runs jobs in order."""

    def __init__(self, name: str) -> None:
        self._pool = ThreadPoolExecutor(1, f"octavo-kv-{name}")
        self._began: float | None = None

    @property
    def stalled(self) -> bool:
        """Whether a job hangs, as on a lost network mount. Nothing should wait for this thread then."""
        began = self._began
        return began is not None and time.monotonic() - began > _STALL_SECONDS

    def submit(self, job: Callable[[], _Result]) -> Future[_Result]:
        def run() -> _Result:
            self._began = time.monotonic()
            try:
                return job()
            finally:
                self._began = None

        try:
            return self._pool.submit(run)
        except RuntimeError:  # Python is exiting, and has ended the thread
            done: Future[_Result] = Future()
            done.set_result(job())
            return done

    def close(self) -> None:
        """Wait for the jobs, but not for ever."""
        if not self.stalled:
            wait([self.submit(lambda: None)], _STALL_SECONDS)
        self._pool.shutdown(wait=False, cancel_futures=True)


class TieredStore:
    """Writes each entry to every tier, and reads it from the first that has it. Only `contains` does I/O itself."""

    def __init__(self, tiers: list[Tier]) -> None:
        self.tiers = tiers
        # A lookup has its own thread, so that a prompt that is not stored never waits for another's data.
        self.finder, self.reader, self.writer = IoThread("find"), IoThread("read"), IoThread("write")
        self._backlog: dict[bytes, Bytes] = {}
        self._queued_bytes = self._done_bytes = 0  # two counts, so that each is changed by one thread
        self._closed = threading.Event()
        self.put([])  # applies the size limit to what is there
        threading.Thread(target=self._keep_sweeping, name="octavo-kv-sweep", daemon=True).start()

    @property
    def has_room(self) -> bool:
        return self._queued_bytes - self._done_bytes < _MAX_BACKLOG_BYTES

    def contains(self, key: bytes) -> bool:
        return key in self._backlog or any(tier.contains(key) for tier in self.tiers)

    def get(self, keys: list[bytes], size: int) -> Future[list[Bytes]]:
        """The entries before the first that is missing."""

        def read() -> list[Bytes]:
            found = []
            for key in keys:
                data = self._backlog.get(key)
                for tier in self.tiers:
                    data = tier.get(key, size) if data is None else data
                if data is None:
                    break
                found.append(data)
            return found

        return self.reader.submit(read)

    def put(self, entries: list[TierEntry]) -> None:
        size = sum(len(entry.data) for entry in entries)
        self._queued_bytes += size
        self._backlog.update((entry.key, entry.data) for entry in entries)

        def write() -> None:
            try:
                for tier in self.tiers:
                    tier.put(entries)
            finally:
                for entry in entries:
                    self._backlog.pop(entry.key, None)
                self._done_bytes += size

        self.writer.submit(write)

    def touch(self, uses: dict[bytes, float]) -> Future[set[bytes]]:
        """Set these times of last use, and return the keys that any tier lacks."""
        return self.writer.submit(
            lambda: {key for tier in self.tiers for key, used in uses.items() if not tier.touch(key, used)}
        )

    def clear(self) -> bool:
        """Wait until every tier is empty. Returns False if one could not be emptied."""
        try:
            for cleared in [self.writer.submit(tier.clear) for tier in self.tiers]:
                cleared.result(_STALL_SECONDS)
        except Exception as error:
            logger.warning("The KV cache's lower tiers could not be emptied: %r", error)
            return False
        return True

    def close(self) -> None:
        self._closed.set()
        for thread in (self.finder, self.reader, self.writer):
            thread.close()
        for tier in self.tiers:
            if isinstance(tier, HostTier):
                tier.clear()

    def _keep_sweeping(self) -> None:
        """Old entries are removed during writes, so an idle engine needs an empty write now and then."""
        while not self._closed.wait(_SWEEP_SECONDS):
            for tier in self.tiers:
                self.writer.submit(functools.partial(tier.put, []))
