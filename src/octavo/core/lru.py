"""A cache that is limited by the bytes of its values."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class LRUCache(Generic[_Value]):
    """Evicts the least recently used values. The newest stays whatever its size. Not thread-safe."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._bytes = max_bytes, 0
        self._entries: OrderedDict[Hashable, tuple[_Value, int]] = OrderedDict()

    def get(self, key: Hashable) -> _Value | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: Hashable, value: _Value, size: int) -> None:
        if key in self._entries:
            self._bytes -= self._entries.pop(key)[1]
        while self._entries and self._bytes + size > self._max_bytes:
            self._bytes -= self._entries.popitem(last=False)[1][1]
        self._entries[key] = value, size
        self._bytes += size

    def clear(self) -> None:
        self._entries.clear()
        self._bytes = 0
