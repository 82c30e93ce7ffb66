"""Explains why a long chat missed the prefix cache, by comparing it with the same tenant's recent chats.

Only hashes of the messages and tokens are kept, so an explanation cannot quote a prompt.
"""

import logging
import time
from array import array
from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from octavo.admission.context import RequestContext
from octavo.engine.input_processor import ProcessedInput
from octavo.engine.inputs import ChatInput, GenerationInput

logger = logging.getLogger(__name__)

_MIN_PROMPT_TOKENS = 1024
_MIN_LOST_TOKENS = 512  # of those that the nearest chat could have supplied
_CHUNK_TOKENS = 128
_MAX_MESSAGES = 2048  # later ones are not compared
_MAX_NAMESPACES, _CHATS_PER_NAMESPACE = 64, 16
_MAX_MISSES = 20  # that the dashboard shows, and that are logged in a minute


class ChatFingerprint(NamedTuple):
    cache_salt: str
    num_tokens: int
    chunks: Sequence[int]  # a hash for each `_CHUNK_TOKENS` tokens
    tools: int
    messages: Sequence[int]
    roles: Sequence[str]


def fingerprint(source: object, processed: ProcessedInput) -> ChatFingerprint | None:
    """None unless the input is a long chat that can use the prefix cache."""
    if not (isinstance(source, GenerationInput) and isinstance(chat := source.prompts[0], ChatInput)):
        return None
    ids, messages = processed.states[0].prompt.token_ids, chat.messages[:_MAX_MESSAGES]
    if len(ids) < _MIN_PROMPT_TOKENS or processed.params.prompt_logprobs is not None:
        return None
    starts = range(0, len(ids) - _CHUNK_TOKENS + 1, _CHUNK_TOKENS)
    chunks = array("q", (hash(ids[start : start + _CHUNK_TOKENS]) for start in starts))
    for item in processed.states[0].prompt.media:  # all images have the same tokens
        if (index := item.start // _CHUNK_TOKENS) < len(chunks):
            chunks[index] = hash((chunks[index], item.digest))
    roles = [message["role"] for message in messages]
    hashes = array("Q", map(_hash, messages))
    return ChatFingerprint(source.cache_salt or "", len(ids), chunks, _hash(chat.tools or []), hashes, roles)


def _hash(value: object) -> int:
    try:
        return xxh3_64_intdigest(msgspec.json.encode(value))
    except (ValueError, TypeError, OverflowError, RecursionError):  # in a field that no template reads
        return 0


@dataclass(frozen=True, slots=True)
class CacheMiss:
    time: float  # Unix time
    tenant: str
    model: str | None
    prompt_tokens: int
    cached_tokens: int
    cause: str


class CacheMissTracker:
    """Runs on the event loop."""

    def __init__(self) -> None:
        self.misses: deque[CacheMiss] = deque(maxlen=_MAX_MISSES)
        self._logged: deque[float] = deque(maxlen=_MAX_MISSES)
        # Each chat comes with the time by which it was cached. The least recently used namespace is first.
        self._chats: OrderedDict[Hashable, deque[tuple[float, ChatFingerprint]]] = OrderedDict()

    def record(self, ctx: RequestContext, chat: ChatFingerprint, prefilled: float) -> None:
        """`prefilled` is when the request got its first token, on the monotonic clock."""
        key = ctx.model, ctx.tenant.namespace(chat.cache_salt)
        recent = self._chats.setdefault(key, deque(maxlen=_CHATS_PER_NAMESPACE))
        self._chats.move_to_end(key)
        if len(self._chats) > _MAX_NAMESPACES:
            self._chats.popitem(last=False)
        earlier = [other for cached, other in recent if cached <= ctx.arrival]
        if cause := _explain(chat, ctx.cached_tokens, earlier):
            self._report(ctx, chat, cause)
        # A conversation's latest turn replaces its earlier ones, so that it does not crowd out other conversations.
        for each in [each for each in recent if _continues(chat, each[1])]:
            recent.remove(each)
        recent.append((prefilled, chat._replace(roles=())))

    def _report(self, ctx: RequestContext, chat: ChatFingerprint, cause: str) -> None:
        tenant, now = ctx.tenant.name, time.monotonic()
        self.misses.append(CacheMiss(time.time(), tenant, ctx.model, chat.num_tokens, ctx.cached_tokens, cause))
        if len(self._logged) < _MAX_MISSES or now - self._logged[0] > 60:
            self._logged.append(now)
            message = "Prefix cache miss: request %s of the tenant %a found %d of its %d tokens cached. %s"
            logger.info(message, ctx.id, tenant, ctx.cached_tokens, chat.num_tokens, cause)


def _explain(chat: ChatFingerprint, cached_tokens: int, earlier: Sequence[ChatFingerprint]) -> str | None:
    if not earlier or chat.num_tokens - cached_tokens < _MIN_LOST_TOKENS:
        return None
    nearest = max(  # of equals, the latest
        reversed(earlier),
        key=lambda other: (_common(chat.chunks, other.chunks), _common(chat.messages, other.messages)),
    )
    if min(chat.num_tokens, nearest.num_tokens) - cached_tokens < _MIN_LOST_TOKENS:
        return None
    shared_tokens, index = (
        _common(chat.chunks, nearest.chunks) * _CHUNK_TOKENS,
        _common(chat.messages, nearest.messages),
    )
    if shared_tokens - cached_tokens >= _MIN_LOST_TOKENS // 2:
        return f"An earlier prompt began with the same {shared_tokens} tokens, but the cache no longer held them"
    places = ["its tools"] * (chat.tools != nearest.tools)
    if index < min(len(chat.messages), len(nearest.messages)):
        places.append(f"message {index + 1} ({chat.roles[index]})")
    if places:
        return f"It parts from the nearest earlier prompt at {' and at '.join(places)}"
    return "It has the messages of an earlier prompt, but the chat template renders them differently now"


def _continues(chat: ChatFingerprint, earlier: ChatFingerprint) -> bool:
    return chat.tools == earlier.tools and _common(chat.messages, earlier.messages) == len(earlier.messages)


def _common(first: Sequence[int], second: Sequence[int]) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(np.asarray(first)[:length] != np.asarray(second)[:length])
    return int(different[0]) if len(different) else length
