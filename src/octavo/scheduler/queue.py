"""Those who wait, lowest rank first."""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from typing import Generic, Protocol, TypeVar


class _Ranked(Protocol):
    @property
    def rank(self) -> tuple[float, int]:
        """Unique, and fixed for as long as it waits."""


_Member = TypeVar("_Member", bound=_Ranked)


class Queue(Generic[_Member]):
    def __init__(self) -> None:
        self._members: dict[tuple[float, int], _Member] = {}
        self._ranks: list[tuple[float, int]] = []  # a heap, which may still hold ranks that have left

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[_Member]:
        """In the order in which they joined."""
        return iter(self._members.values())

    def first(self) -> _Member | None:
        while self._ranks:
            if member := self._members.get(self._ranks[0]):
                return member
            heappop(self._ranks)
        return None

    def add(self, member: _Member) -> None:
        self._members[member.rank] = member
        heappush(self._ranks, member.rank)

    def discard(self, member: _Member) -> None:
        if self._members.pop(member.rank, None) and len(self._ranks) > 2 * len(self._members):
            self._ranks = list(self._members)
            heapify(self._ranks)
