"""`Sequence`: the scheduler's mutable state for one request."""

from array import array
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Protocol

from octavo.core.batch import NO_TOKEN, Floats
from octavo.core.events import Finish, TokenLogprobs
from octavo.core.executor import Capacity
from octavo.core.media import MediaItem
from octavo.core.request import Request


class BlockHashes:
    """The prefix cache keys of one sequence's full blocks, computed on demand.

    Each hash covers the namespace, and every token and media item up to the end of its block. SHA-256 stops a caller
    from crafting a prompt that collides with another's. The leading byte keeps namespace and block hashes apart.
    """

    __slots__ = ("_block_size", "_groups", "_hashes", "_media", "_namespace", "_tokens")

    def __init__(
        self, namespace: str, tokens: list[int], block_size: int, groups: int = 1, media: tuple[MediaItem, ...] = ()
    ) -> None:
        self._groups = [bytes([group]) for group in range(groups)]
        self._namespace = namespace
        self._tokens = tokens  # grows with the sequence
        self._block_size = block_size
        self._hashes: list[bytes] = []
        self._media: dict[int, bytes] = {}  # by the first position of the block in which the items begin
        for item in media:
            block = item.start - item.start % block_size
            self._media[block] = (
                self._media.get(block, b"") + array("i", (item.start, item.end)).tobytes() + item.digest
            )

    def hashes(self, first: int, stop: int) -> list[bytes]:
        """The hashes of blocks `first ... stop - 1`, one for each cache group. The blocks must be full."""
        return [digest + group for digest in self._digests(first, stop) for group in self._groups]

    def of_first_group(self, first: int, stop: int) -> list[bytes]:
        return [digest + self._groups[0] for digest in self._digests(first, stop)]

    def _digests(self, first: int, stop: int) -> list[bytes]:
        hashes, size = self._hashes, self._block_size
        if len(hashes) < stop:
            digest = hashes[-1] if hashes else sha256(b"\0" + self._namespace.encode(errors="surrogatepass")).digest()
            for start in range(len(hashes) * size, stop * size, size):
                tokens = array("i", self._tokens[start : start + size]).tobytes()
                digest = sha256(b"\1" + digest + tokens + self._media.get(start, b"")).digest()
                hashes.append(digest)
        return hashes[first:stop]


SAMPLING_FAILED = Finish("error", "no token could be sampled: the logits are not finite, or every token is banned")

Rank = tuple[int, int, int]  # priority, round (see `Scheduler._rank`), arrival order; the lowest goes first


class ConstraintState(Protocol):
    """Tracks one request's `OutputConstraints`, such as its grammar, as tokens are generated."""

    def num_valid_drafts(self, drafts: list[int]) -> int:
        """How many of these draft tokens the constraints allow."""

    def advance(self, token: int) -> Finish | None:
        """Accept the next token. Returns a `Finish` if it ends the output."""

    def finish_without_token(self) -> Finish:
        """How the output ends when no token could be sampled."""


@dataclass(slots=True, eq=False)
class Sequence:
    request: Request
    tokens: list[int]  # the prompt, then the output so far; empty until it reaches the head of the queue
    max_length: int  # the length at which it ends
    block_hashes: BlockHashes
    queued_time: float
    rank: Rank = (0, 0, 0)
    grammar_state: ConstraintState | None = None
    # Worked out once, since a step looks at hundreds of sequences.
    has_extra_inputs: bool = False  # the model needs more than its tokens
    has_plain_output: bool = False  # a sampled token needs only to be appended, timed and reported
    num_hit_tokens: int = 0  # the prefix cache hit at the latest lookup, reserved blocks included

    # While it is running. Finishing and preemption increment `epoch`, which makes its spans in flight stale.
    epoch: int = 0
    slot: int = -1
    block_table: list[int] = field(default_factory=list)  # laid out as described in `kv.manager`
    num_allocated_tokens: int = 0  # how many tokens have a block in every cache group
    num_sent_tokens: int = 0  # and for how many the executor already has those blocks
    window_freed_until: int = 0  # blocks outside the sliding windows of this position have been freed
    num_cached_blocks: int = 0  # leading blocks that were found in the prefix cache or added to it
    num_computed_tokens: int = 0  # includes the tokens of steps in flight
    prefilling: bool = True
    prefill_deadline: int = 0  # its sort key in the `PrefillQueue`
    logit_row: int = 0  # the logit row that samples its next token in the latest step
    encoder_outputs: dict[MediaItem, Floats] = field(default_factory=dict)  # for the items that prefill needs next

    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    aux_hidden_states: Floats | None = None  # [max_length, width], if the request asks for them
    num_cached_tokens: int = 0
    preemptions: int = 0
    predicted_first_token_time: float | None = None  # set if it was accepted under a TTFT target
    scheduled_time: float | None = None
    first_token_time: float | None = None
    last_token_time: float | None = None

    @staticmethod
    def of(
        request: Request, capacity: Capacity, rank: Rank, grammar_state: ConstraintState | None, now: float
    ) -> "Sequence":
        tokens: list[int] = []
        namespace = f"{request.adapter.digest if request.adapter else ''} {request.cache_namespace}"
        block_hashes = BlockHashes(namespace, tokens, capacity.block_size, len(capacity.windows), request.media)
        limit = min(len(request.prompt_ids) + request.max_tokens, capacity.context)
        extra = bool(request.adapter or request.second_segment or request.media or request.aux_hidden_states)
        plain = not (grammar_state or request.background or capacity.states) and request.logprobs is None
        return Sequence(request, tokens, limit, block_hashes, now, rank, grammar_state, extra, plain)

    @property
    def length(self) -> int:
        return len(self.tokens) or len(self.request.prompt_ids)

    @property
    def num_tokens_to_prefill(self) -> int:
        """How many tokens must be computed before it can sample one."""
        return self.length - max(self.num_hit_tokens, self.num_computed_tokens)

    @property
    def generated(self) -> int:
        return max(len(self.tokens) - len(self.request.prompt_ids), 0)

    @property
    def scoring(self) -> bool:
        """Whether prompt tokens still need log-probabilities, which cached KV cannot give."""
        request = self.request
        return request.prompt_logprobs is not None and len(self.prompt_logprobs) < len(request.prompt_ids) - 1

    def finish_without_token(self) -> Finish:
        return self.grammar_state.finish_without_token() if self.grammar_state else SAMPLING_FAILED

    def resume(self) -> Finish | None:
        """Append the output of a failed replica, as if it had been sampled here. Returns a `Finish` if it ends."""
        self.tokens += self.request.prompt_ids
        return self.extend(list(self.request.output_ids))

    def extend(self, sampled: list[int]) -> Finish | None:
        """Append output tokens, and return a `Finish` if the request ends.

        Tokens past the end are cut from the list.
        """
        for kept, token in enumerate(sampled):
            if token == NO_TOKEN:
                del sampled[kept:]
                return self.finish_without_token()
            self.tokens.append(token)
            if token in self.request.stop_ids:
                del sampled[kept + 1 :]
                return Finish("stop")
            if self.grammar_state and (finish := self.grammar_state.advance(token)):
                del sampled[kept + 1 :]
                return finish
        return Finish("length") if len(self.tokens) >= self.max_length else None
