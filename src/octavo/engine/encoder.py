"""Encodes images and audio between steps, a few ops at a time, and keeps recent outputs for repeated media."""

from collections import OrderedDict
from collections.abc import Callable, Generator
from typing import NamedTuple

from octavo.core.batch import Floats
from octavo.core.errors import DeviceMemoryError
from octavo.core.events import Finish
from octavo.core.media import MediaEncoder
from octavo.core.sequence import Sequence
from octavo.scheduler.scheduler import Scheduler

_CACHE_BYTES = 256 << 20
_AUDIO_CACHE_BYTES = 8 << 20  # only a retry needs a window again
_MAX_SECONDS = 0.1  # between two steps, so that arrivals and aborts are seen even when nothing decodes

_Key = tuple[str, bytes]  # the cache namespace, which keeps tenants apart, and the item's digest


class _Job(NamedTuple):
    key: _Key
    work: Generator[None, None, Floats]


class EncoderRunner:
    def __init__(self, encoder: MediaEncoder, scheduler: Scheduler, clock: Callable[[], float], is_audio: bool) -> None:
        self._max_bytes = _AUDIO_CACHE_BYTES if is_audio else _CACHE_BYTES
        self._encoder, self._scheduler, self._clock = encoder, scheduler, clock
        self._cache: OrderedDict[_Key, Floats] = OrderedDict()  # least recently used first
        self._cached_bytes = 0
        self._job: _Job | None = None

    def run(self, seconds: float) -> None:
        """Work on what prefill needs next for about this long. It always makes some progress."""
        deadline = self._clock() + min(seconds, _MAX_SECONDS)
        while missing := self._deliver():
            if self._job is None or self._job.key not in missing:  # or else its requests have ended
                key, (_, data) = next(iter(missing.items()))
                self._job = _Job(key, self._encoder.encode(data))
            if not self._continue(self._job, missing[self._job.key][0], deadline):
                return
        self._job = None

    def reset_cache(self) -> None:
        self._cache.clear()
        self._cached_bytes = 0

    def _deliver(self) -> dict[_Key, tuple[Sequence, Floats]]:
        """Give the sequences what the cache has, and return the first sequence and the data for each other item."""
        missing: dict[_Key, tuple[Sequence, Floats]] = {}
        for sequence, item in self._scheduler.media_to_encode():
            if (key := (sequence.request.cache_namespace, item.digest)) in self._cache:
                self._cache.move_to_end(key)
                sequence.encoder_outputs[item] = self._cache[key]
            else:
                missing.setdefault(key, (sequence, item.data))
        return missing

    def _continue(self, job: _Job, sequence: Sequence, deadline: float) -> bool:
        """Returns whether the job ended before the deadline."""
        try:
            next(job.work)
            while self._clock() < deadline:
                next(job.work)
        except StopIteration as done:
            self._store(job.key, done.value)
        except DeviceMemoryError as error:
            finish = Finish("error", f"the device ran out of memory while encoding this request's media: {error}")
            self._scheduler.finish_request(sequence.request.id, finish, self._clock())
        else:
            return False
        self._job = None
        return True

    def _store(self, key: _Key, output: Floats) -> None:
        """The newest output stays whatever its size, until `_deliver` has seen it."""
        while self._cache and self._cached_bytes + output.nbytes > self._max_bytes:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        self._cache[key] = output
        self._cached_bytes += output.nbytes
