"""The stored responses of the Responses API, each with its conversation."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from octavo.protocols.errors import HttpError

MAX_RESPONSES = 65_536
MAX_BYTES = 256 << 20
MAX_AGE = 24 * 3600


def unknown_response(id: str, param: str | None = None) -> HttpError:
    reason = "it was not stored, or has expired or been deleted"
    return HttpError(404, f"there is no response `{id[:100]}`: {reason}. Send the whole input", param)


class StoredResponse(NamedTuple):
    """Stored as JSON, so that the size is known. `messages` is the whole conversation so far."""

    response: bytes
    messages: bytes
    tools: bytes  # that items of the conversation added

    @property
    def size(self) -> int:
        return sum(map(len, self))


@dataclass(slots=True)
class _OwnerResponses:
    """One owner's responses, the oldest first, with the time at which each expires."""

    responses: OrderedDict[str, tuple[float, StoredResponse]] = field(default_factory=OrderedDict)
    size: int = 0

    def remove(self, id: str) -> None:
        self.size -= self.responses.pop(id)[1].size


class ResponseStore:
    """When it is full, the owner that stores the most loses its oldest response. Thread-safe."""

    def __init__(
        self,
        max_responses: int = MAX_RESPONSES,
        max_bytes: int = MAX_BYTES,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._max_responses, self._max_bytes, self._clock = max_responses, max_bytes, clock
        self._by_owner: dict[str, _OwnerResponses] = {}
        self._lock = threading.Lock()

    def put(self, owner: str, id: str, stored: StoredResponse) -> None:
        with self._lock:
            self._expire()
            owned = self._by_owner.setdefault(owner, _OwnerResponses())
            if id in owned.responses:
                owned.remove(id)
            owned.responses[id] = self._clock() + MAX_AGE, stored
            owned.size += stored.size
            self._shrink(lambda owned: len(owned.responses), self._max_responses)
            self._shrink(lambda owned: owned.size, self._max_bytes)

    def get(
        self, owner: str, id: str, param: str | None = None, *, since: float = 0.0, remove: bool = False
    ) -> StoredResponse:
        """Another owner's response, or one from before the Unix time `since`, gets the 404 of one that is unknown."""
        with self._lock:
            self._expire()
            if not (owned := self._by_owner.get(owner)) or id not in owned.responses:
                raise unknown_response(id, param)
            expires, stored = owned.responses[id]
            if expires <= self._cutoff(since):
                raise unknown_response(id, param)
            if remove:
                owned.remove(id)
            return stored

    def _cutoff(self, since: float) -> float:
        """The time on `clock` at which a response stored at the Unix time `since` expires, or now if that is later."""
        return max(0.0, since + MAX_AGE - time.time()) + self._clock()

    def _expire(self) -> None:
        now = self._clock()
        for owner, owned in list(self._by_owner.items()):
            while owned.responses and next(iter(owned.responses.values()))[0] <= now:
                owned.remove(next(iter(owned.responses)))
            if not owned.responses:
                del self._by_owner[owner]

    def _shrink(self, measure: Callable[[_OwnerResponses], int], limit: int) -> None:
        while sum(map(measure, self._by_owner.values())) > limit:
            largest = max(self._by_owner.values(), key=measure)
            largest.remove(next(iter(largest.responses)))
