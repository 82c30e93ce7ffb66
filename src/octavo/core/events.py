"""The engine's outputs: events for each request, and statistics for each step.

A request gets any number of events. The last one, and only that one, has `finish` set.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from octavo.core.batch import Floats

FinishReason = Literal["stop", "length", "abort", "error", "repetition"]


class TokenLogprobs(NamedTuple):
    """The raw logprob of the token at one position, and the most likely tokens in order."""

    logprob: float
    rank: int  # from 1
    top_ids: tuple[int, ...]
    top_logprobs: tuple[float, ...]


class Finish(NamedTuple):
    reason: FinishReason
    error: str | None = None


CLIENT_ABORTED = Finish("abort")  # the client has disconnected
# Rejections: the request ends before any of it has run.
QUEUE_TIMED_OUT = Finish("abort", "queue_timeout")
TTFT_REJECTED = Finish("abort", "target_ttft")


class Event(NamedTuple):
    """What one step added to one request. A stop id that ended the request is the last of `token_ids`.

    A request whose grammar is complete also ends with "stop", but on no stop id.
    """

    request_id: str
    token_ids: tuple[int, ...]
    cached_tokens: int  # prompt tokens that came from the prefix cache
    logprobs: tuple[TokenLogprobs, ...] | None = None  # one for each of `token_ids`, if asked for
    prompt_logprobs: tuple[TokenLogprobs, ...] | None = None  # in the first event: prompt tokens 1, 2, ...
    finish: Finish | None = None
    vector: Floats | None = None  # the output of a pooling model, or see `Request.aux_hidden_states`
    scheduled: float | None = None  # when it left the queue; in its first event


# What a waiting request lacks. These are metric label values; "pages" means KV blocks.
Shortage = Literal["sequences", "pages", "adapters"]


class RequestStats(NamedTuple):
    """A request that has ended. Times are on the engine's clock, and None for a point it never reached."""

    reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int  # by this engine
    max_tokens: int
    choices: int
    prompt_id: int  # the same for all choices of one prompt, and for no other prompt of the same call
    preemptions: int
    arrival: float
    queued: float
    scheduled: float | None
    first_token: float | None
    last_token: float | None
    ended: float
    background: bool = False


@dataclass(slots=True)
class TierStats:
    tier: str  # "cpu" or "disk"
    used_bytes: int = 0
    written_bytes: int = 0
    read_bytes: int = 0
    write_errors: int = 0
    read_errors: int = 0


@dataclass(slots=True)
class OffloadStats:
    """One engine's totals for the KV cache's lower tiers. They keep changing between steps, as writes finish."""

    tiers: list[TierStats]
    queried_tokens: int = 0
    restored_tokens: int = 0


@dataclass(slots=True)
class StepStats:
    """The state after a step, and what has happened since the previous report."""

    began: float = 0.0
    ended: float = 0.0

    running: int = 0
    waiting: int = 0
    held_back: Shortage | None = None  # why the head of the queue was not admitted
    kv_usage: float = 0.0  # the fraction of KV blocks in use
    kv_waste: float = 0.0  # the fraction of token slots in those blocks that are empty
    running_adapters: tuple[str, ...] = ()
    waiting_adapters: tuple[str, ...] = ()
    offload: OffloadStats | None = None

    batch_size: int = 0  # sequences in this step
    computed_tokens: int = 0  # prefill that ran in this step, recomputation included
    prompt_tokens: int = 0  # whole prompts, counted when their prefill ends
    cached_tokens: int = 0  # the part of those that came from the prefix cache
    queried_tokens: int = 0  # and the part that was looked up there
    generated_tokens: int = 0
    preemptions: int = 0
    evictions: int = 0  # cached blocks that were reused
    out_of_memory_steps: int = 0

    first_token_latencies: list[float] = field(default_factory=list)
    inter_token_latencies: list[float] = field(default_factory=list)  # one for a request, however many tokens it gained
    drafts: list[tuple[int, int]] = field(default_factory=list)  # tokens drafted, tokens accepted
    finished: list[RequestStats] = field(default_factory=list)


# Called on the engine's thread, between steps, so it has to be quick.
StatsListener = Callable[[StepStats], None]
