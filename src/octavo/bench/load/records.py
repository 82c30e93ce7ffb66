"""What is asked of a server, and what came of it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

Message = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Prompt:
    """One request, or the first of a conversation."""

    content: str | Sequence[int]  # token ids suit only completions
    output_tokens: int
    input_tokens: int = 0  # of this turn alone; the server's own count wins
    chat: bool = False  # it is a user's message, and wants the chat template
    history: Sequence[Message] = ()  # the messages before it
    follow_ups: Sequence["Prompt"] = ()
    options: Mapping[str, Any] = field(default_factory=dict)  # merged over the request's body
    headers: Mapping[str, str] = field(default_factory=dict)

    @property
    def turns(self) -> tuple["Prompt", ...]:
        return (self, *self.follow_ups)

    def plain(self, history: Sequence[Message]) -> str | Sequence[int]:
        """As a completion's prompt, where each earlier message is a paragraph."""
        return "".join(f"{each['content']}\n\n" for each in history) + str(self.content) if history else self.content


@dataclass(slots=True)
class Record:
    """One request, by `time.perf_counter`. It fills in as the chunks come, so it can be read before it ends."""

    scheduled: float = 0.0
    sent: float = 0.0
    ended: float = 0.0
    queued: float = 0.0  # seconds that --max-concurrency held it back
    arrivals: list[float] = field(default_factory=list)
    text: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    forced_tokens: int = 0  # the length that `ignore_eos` asked for
    cached_tokens: int | None = None
    counted_by_server: bool = False
    status: int = 0  # 0 if there was no answer
    error: str = ""
    response_headers: Mapping[str, str] = field(default_factory=dict)
    prompt: int = 0  # its index
    turn: int = 0

    @property
    def ok(self) -> bool:
        return bool(self.arrivals) and not self.error

    @property
    def ttft(self) -> float:
        return self.arrivals[0] - self.scheduled

    @property
    def e2el(self) -> float:
        return self.arrivals[-1] - self.scheduled

    @property
    def tpot(self) -> float | None:
        return (self.arrivals[-1] - self.arrivals[0]) / (self.output_tokens - 1) if self.output_tokens > 1 else None

    def gaps(self, start: float = -math.inf, end: float = math.inf) -> list[float]:
        """The waits between chunks that overlap this stretch of time."""
        return [later - earlier for earlier, later in pairwise(self.arrivals) if later > start and earlier < end]
