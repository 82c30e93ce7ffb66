"""Decides which of a request's work is too slow for the event loop, and which threads run it instead."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from octavo.admission.context import RequestContext
from octavo.core.cancellation import run_in_thread
from octavo.core.platform import usable_cores
from octavo.engine.output_processor import RequestState
from octavo.protocols.base import ApiProtocol, InferenceEndpoint
from octavo.protocols.body import BYTES_ON_THE_LOOP, LARGE_BYTES
from octavo.protocols.stream import interruptible

MAX_INLINE_CHOICES = 256

# The size of a job is the number of bytes of text that would take as long to tokenize.
_BYTES_PER_CHOICE = 64
_HUGE_BYTES = 2 << 20
_MAX_INLINE_LOGPROBS = 1024
_FLOATS_PER_LOGPROB = 16  # so many floats of a vector take as long to write as one logprob

# Large and huge jobs have their own pools, so that no job waits behind many that are far longer.
_LARGE_POOL, _HUGE_POOL = (
    ThreadPoolExecutor(max(usable_cores() // 2, 1), f"octavo-{name}") for name in ("large", "huge")
)
# These threads mostly wait for a grammar to compile, which can take seconds. They would starve a small pool.
_GRAMMAR_POOL = ThreadPoolExecutor(32, "octavo-grammar")

_Result = TypeVar("_Result")


async def offload(ctx: RequestContext, work: Callable[[], _Result], size: int, *, may_wait: bool = False) -> _Result:
    """Run `work` on a thread. It is cancelled if the request is aborted."""
    if size > _HUGE_BYTES:
        pool: ThreadPoolExecutor | None = _HUGE_POOL
    elif may_wait:
        pool = _GRAMMAR_POOL
    else:
        pool = _LARGE_POOL if size > LARGE_BYTES else None
    with interruptible(ctx):
        return await run_in_thread(work, pool)


async def run_input_work(
    ctx: RequestContext, work: Callable[[], _Result], size: int, protocol: ApiProtocol, endpoint: InferenceEndpoint
) -> _Result:
    """For parsing and processing a body of `size` bytes. Its cost is estimated from the fields, before parsing."""
    fields = ctx.fields
    may_wait = any(_has_field(fields, name, size <= LARGE_BYTES) for name in protocol.slow_fields)
    size += _BYTES_PER_CHOICE * _max_prompts(fields) * endpoint.lengths.requested_choices(fields)
    if size <= BYTES_ON_THE_LOOP and not may_wait and "chat_template" not in fields:
        return work()
    return await offload(ctx, work, size, may_wait=may_wait)


async def run_output_work(ctx: RequestContext, work: Callable[[], _Result], states: Sequence[RequestState]) -> _Result:
    """For writing the whole response of these finished requests."""
    logprobs = sum(map(_logprobs_to_write, states))
    if len(states) <= MAX_INLINE_CHOICES and logprobs <= _MAX_INLINE_LOGPROBS:
        return work()
    return await offload(ctx, work, _BYTES_PER_CHOICE * len(states) + logprobs)


def _max_prompts(fields: dict[str, Any]) -> int:
    """The length of the longest list that might hold prompts or documents. A list of token ids is one prompt."""
    lists = (value for value in fields.values() if isinstance(value, list) and value)
    return max((len(value) for value in lists if not isinstance(value[0], int)), default=1)


def _has_field(value: object, path: str, search_lists: bool) -> bool:
    """A large body's lists would take too long to search on the event loop, and it gets a thread anyway."""
    if isinstance(value, list):
        return search_lists and any(_has_field(item, path, True) for item in value if isinstance(item, dict))
    name, _, rest = path.partition(".")
    inner = value.get(name) if isinstance(value, dict) else None
    return _has_field(inner, rest, search_lists) if rest else inner is not None


def _logprobs_to_write(state: RequestState) -> int:
    output = len(state.logprobs) * (1 + (state.params.logprobs or 0))
    prompt = len(state.prompt_logprobs) * (1 + (state.params.prompt_logprobs or 0))
    return output + prompt + (0 if state.vector is None else state.vector.size // _FLOATS_PER_LOGPROB)
