"""The state slots of a recurrent model, and their place in the prefix cache.

A recurrent state cannot be rewound, so a prefix hit needs a snapshot of the state at exactly its end. Snapshots are
taken at block boundaries, under the block's hash, where a later prompt is likely to continue:

- at the end of a prompt, and at the request's `snapshot_positions`;
- where a prompt parts from another that is running or cached;
- at the latest boundary of an output.

Nothing is copied. A step reads each sequence's state from one slot and may store it to another after any token. So a
snapshot is just a slot that is not written again, and a draft is rejected by continuing from an earlier token's slot.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from octavo.core.batch import NO_STATE
from octavo.core.executor import Capacity
from octavo.core.sequence import Sequence
from octavo.kv.block_pool import BlockPool


class SpanStates(NamedTuple):
    """The slot that a span starts from, and the slots that it writes, by the sequence's length at that point."""

    read: int
    writes: dict[int, int]


@dataclass(slots=True)
class _Slots:
    """What a running sequence holds. Each slot named here has one reference."""

    own: int  # written by every step that needs no other
    latest: int = NO_STATE  # has the state after the last scheduled token
    uncommitted: list[int] = field(default_factory=list)  # written by decode steps in flight, besides `own`
    prompt: list[bytes] = field(default_factory=list)  # the hashes of its shareable blocks, until it is prefilled
    output_snapshot: bytes = b""


class StateManager:
    def __init__(self, capacity: Capacity, kv_pool: BlockPool, caching: bool) -> None:
        self.pool = BlockPool(capacity.states, 1, capacity.max_idle_states)
        self._kv_pool, self._caching, self._block_size = kv_pool, caching, capacity.block_size
        self._slots: dict[Sequence, _Slots] = {}
        self._prompts: Counter[bytes] = Counter()  # how many prefilling sequences have each block
        self._in_step: list[int] = []  # references that keep a slot from being reused within the step

    @property
    def num_draft_slots(self) -> int:
        """How many drafts a step may have. Their slots can evict snapshots, so they get only part of the pool."""
        return min(self.pool.num_available, self.pool.blocks // 4)

    def can_start(self, snapshot: int | None) -> bool:
        """Whether a new sequence can start, from this snapshot if any."""
        if snapshot is not None and not self.pool.num_filled(snapshot):  # the step being scheduled will write it
            return False
        return self.pool.num_available > (snapshot is not None and self.pool.num_idle([snapshot]))

    def add(self, sequence: Sequence, snapshot: int | None) -> None:
        slots = self._slots[sequence] = _Slots(NO_STATE)
        if snapshot is not None:
            self.resume(sequence, snapshot)  # first, or `allocate` might evict it
        slots.own = self.pool.allocate()
        if self._caching:
            slots.prompt = sequence.block_hashes.of_first_group(0, (len(sequence.tokens) - 1) // self._block_size)
            self._prompts.update(slots.prompt)

    def resume(self, sequence: Sequence, slot: int) -> None:
        """Make the sequence's next span start from this slot."""
        slots = self._slots[sequence]
        self.pool.acquire([slot])
        if slots.latest != NO_STATE:
            self.pool.free([slots.latest])
        slots.latest = slot

    def free(self, sequence: Sequence) -> None:
        slots = self._slots.pop(sequence)
        self._forget_prompt(slots)
        self.pool.free([slot for slot in (slots.own, slots.latest, *slots.uncommitted) if slot != NO_STATE])

    def plan_prefill(self, sequence: Sequence, start: int, end: int) -> SpanStates:
        """Call this before the span's KV blocks are cached. Its snapshots can be read from the next step on."""
        writes = {}
        for length, block_hash in self._wanted_snapshots(sequence, start, end) if self._caching else ():
            if self.pool.num_available and self.pool.find(block_hash) is None:
                writes[length] = slot = self.pool.allocate()
                self.pool.reserve(slot, block_hash)
                self._in_step.append(slot)
        if end == len(sequence.tokens):
            self._forget_prompt(self._slots[sequence])
        return self._plan(sequence, end, writes)

    def plan_decode(self, sequence: Sequence, start: int, end: int, promised: int) -> SpanStates:
        """Every token but the last takes a slot, since the drafts after it may be rejected.

        `promised` slots must stay available for the drafts of other spans.
        """
        lengths = list(range(start + 1, end))
        if self._caching and end % self._block_size == 0 and self.pool.num_available > len(lengths) + promised:
            lengths.append(end)
        writes = {length: self.pool.allocate() for length in lengths}
        self._slots[sequence].uncommitted += writes.values()
        return self._plan(sequence, end, writes)

    def end_step(self) -> None:
        """The step is scheduled, so later ones can read what it writes."""
        for slot in self._in_step:
            if not self.pool.num_filled(slot):
                self.pool.mark_filled(slot, 1)
        self.pool.free(self._in_step[::-1])  # so that earlier snapshots are evicted first
        self._in_step = []

    def commit_decode(self, sequence: Sequence, states: SpanStates, length: int) -> None:
        """Keep the state after `length` tokens. Later tokens of the span were rejected drafts."""
        slots = self._slots[sequence]
        if length < max(states.writes):
            self.resume(sequence, states.writes[length])
        for end, slot in states.writes.items():
            if slot == slots.own:
                continue
            if self._caching and end % self._block_size == 0 and end <= min(length, len(sequence.tokens)):
                self._replace_output_snapshot(sequence, slot, end)
            slots.uncommitted.remove(slot)
            self.pool.free([slot])

    def _plan(self, sequence: Sequence, end: int, writes: dict[int, int]) -> SpanStates:
        slots = self._slots[sequence]
        read, slots.latest = slots.latest, writes.setdefault(end, slots.own)
        self.pool.acquire([slots.latest])
        if read != NO_STATE:
            self._in_step.append(read)
        return SpanStates(read, writes)

    def _wanted_snapshots(self, sequence: Sequence, start: int, end: int) -> Iterable[tuple[int, bytes]]:
        size, first = self._block_size, start // self._block_size
        hinted = {position - position % size for position in sequence.request.snapshot_positions}
        hashes = [*sequence.block_hashes.of_first_group(first, min(end + size, len(sequence.tokens)) // size), b""]
        for index in range(first, end // size):
            length, (own, following) = (index + 1) * size, hashes[index - first : index - first + 2]
            # A prompt's own last block counts as a parting too.
            parts_from_running = self._prompts[own] > self._prompts[following]
            parts_from_cached = self._kv_pool.find(own) is not None and self._kv_pool.find(following) is None
            if parts_from_running or parts_from_cached or length in hinted or length == len(sequence.tokens):
                yield length, own

    def _replace_output_snapshot(self, sequence: Sequence, slot: int, length: int) -> None:
        """A long output would otherwise push every other snapshot out of the cache."""
        slots, index = self._slots[sequence], length // self._block_size - 1
        [block_hash] = sequence.block_hashes.of_first_group(index, index + 1)
        if self.pool.cache_block(slot, block_hash):
            if (earlier := self.pool.find(slots.output_snapshot)) is not None and self.pool.num_idle([earlier]):
                self.pool.evict([earlier])
            slots.output_snapshot = block_hash

    def _forget_prompt(self, slots: _Slots) -> None:
        for block_hash in slots.prompt:
            self._prompts[block_hash] -= 1
            if not self._prompts[block_hash]:
                del self._prompts[block_hash]
        slots.prompt = []
