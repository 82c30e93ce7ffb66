"""What parsers find, and how a reader is given it."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple


class CallDelta(NamedTuple):
    position: int  # among the answer's calls
    name: str | None  # only in a call's first delta
    arguments: str  # the next stretch of JSON text


@dataclass(frozen=True, slots=True)
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: tuple[CallDelta, ...] = ()
    call_places: tuple[int, ...] = field(default=(), compare=False)  # how much of `content` comes before each call


class Transcript:
    """Gathers findings until they are taken. With `single_call`, calls after the first are left out."""

    def __init__(self, single_call: bool) -> None:
        self.calls = 0
        self.reasoning: list[str] = []
        self.content: list[str] = []
        self._single_call = single_call
        self._names: dict[int, str] = {}
        self._arguments: dict[int, list[str]] = {}
        self._places: dict[int, int] = {}

    def open_call(self, name: str, arguments: str) -> None:
        self._names[self.calls] = name
        self._places[self.calls] = len(self.content)
        self.calls += 1
        self.extend_call(arguments)

    def extend_call(self, arguments: str) -> None:
        self._arguments.setdefault(self.calls - 1, []).append(arguments)

    def take(self) -> Delta:
        calls = tuple(
            CallDelta(position, self._names.get(position), "".join(pieces))
            for position, pieces in self._arguments.items()
            if not (position and self._single_call)
        )
        ends = [0, *accumulate(map(len, self.content))] if calls else []
        places = tuple(ends[self._places.get(call.position, 0)] for call in calls)
        delta = Delta("".join(self.reasoning), "".join(self.content), calls, places)
        for taken in (self.reasoning, self.content, self._names, self._arguments, self._places):
            taken.clear()
        return delta
