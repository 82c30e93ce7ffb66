"""Encodes images and audio between steps, a few ops at a time, and keeps recent outputs for repeated media."""

import logging
import math
from collections.abc import Callable, Generator
from typing import NamedTuple

from octavo.core.batch import Floats
from octavo.core.errors import DeviceMemoryError
from octavo.core.events import Finish
from octavo.core.lru import LRUCache
from octavo.core.media import MediaEncoder
from octavo.core.sequence import Sequence
from octavo.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)

_MAX_SECONDS = 0.1  # between two steps, so that arrivals and aborts are seen even when nothing decodes

_Key = tuple[str, bytes]  # the cache namespace, which keeps tenants apart, and the item's digest


class _Job(NamedTuple):
    key: _Key
    work: Generator[None, None, Floats]


class EncoderRunner:
    def __init__(self, encoder: MediaEncoder, scheduler: Scheduler, clock: Callable[[], float]) -> None:
        self.cache = LRUCache[Floats](encoder.cache_bytes)
        self._encoder, self._scheduler, self._clock = encoder, scheduler, clock
        self._job: _Job | None = None
        self._overrun = 0.0  # the seconds that background media have taken beyond their share

    def run(self, seconds: float, background_seconds: float) -> bool:
        """Work on what prefill needs next for about `seconds`, and at least one op. Returns whether it did any work.

        The media of background requests get only `background_seconds`, and start again if other media interrupt them.
        """
        deadline, worked = self._clock() + min(seconds, _MAX_SECONDS), False
        while missing := self._deliver():
            key, (first, data) = next(iter(missing.items()))
            waiting = self._job and missing.get(self._job.key)  # None if its requests have ended
            if not (self._job and waiting) or waiting[0].request.background > first.request.background:
                self._job = _Job(key, self._encoder.encode(data))
            if first.request.background and background_seconds < math.inf:
                return self._continue_in_background(self._job, missing[self._job.key][0], background_seconds) or worked
            if not self._continue(self._job, missing[self._job.key][0], deadline):
                return True
            worked = True
        self._job = None
        return worked

    def _deliver(self) -> dict[_Key, tuple[Sequence, Floats]]:
        """Give the sequences what the cache has, and return the first sequence and the data for each other item."""
        missing: dict[_Key, tuple[Sequence, Floats]] = {}
        for sequence, items in self._scheduler.media_to_encode():
            for item in items:
                if (output := self.cache.get(key := (sequence.request.cache_namespace, item.digest))) is None:
                    missing.setdefault(key, (sequence, item.data))
                    break
                sequence.encoder_outputs[item] = output
        return missing

    def _continue_in_background(self, job: _Job, sequence: Sequence, seconds: float) -> bool:
        """One op may take longer than a step has to spare, so the following steps repay it. Returns whether one ran."""
        self._overrun -= seconds
        if self._overrun >= 0:
            return False
        deadline = self._clock() - self._overrun
        self._continue(job, sequence, deadline)
        self._overrun = max(self._clock() - deadline, 0.0)
        return True

    def _continue(self, job: _Job, sequence: Sequence, deadline: float) -> bool:
        """Returns whether the job ended before the deadline."""
        try:
            next(job.work)
            while self._clock() < deadline:
                next(job.work)
        except StopIteration as done:
            self.cache.put(job.key, done.value, done.value.nbytes)
        except (DeviceMemoryError, MemoryError) as error:
            self._fail(sequence, f"the device ran out of memory while encoding this request's media: {error}")
        except RuntimeError:  # the device itself has failed
            raise
        except Exception as error:  # an encoder keeps nothing between items, so other requests are unharmed
            logger.exception("The encoder failed on a request's media")
            self._fail(sequence, f"the encoder failed on this request's media: {type(error).__name__}: {error}")
        else:
            return False
        self._job = None
        return True

    def _fail(self, sequence: Sequence, error: str) -> None:
        self._scheduler.finish_request(sequence.request.id, Finish("error", error), self._clock())
