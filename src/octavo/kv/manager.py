"""The KV cache manager gives each running sequence its slot and its block table.

A slot is the sequence's row in all per-sequence arrays. Layers with the same sliding window form a cache group, and
each group needs its own blocks. One block table interleaves them: the block at index `i` for group `g` is entry `i *
groups + g`.

Prompts that arrive together share their common prefix in one of two ways. If every layer attends to all tokens, a
prompt reserves its blocks when it is admitted; see `kv.block_pool`. That would hold a whole prompt in a sliding window
group, and cannot give a recurrent state. So such models look a prompt up again before each chunk; see `catch_up`.
"""

from collections import Counter

from octavo.core.events import Shortage
from octavo.core.executor import Capacity
from octavo.core.lora import LoRAAdapter
from octavo.core.sequence import Sequence
from octavo.kv.block_pool import BlockPool
from octavo.kv.states import StateManager

NULL_BLOCK = -1  # in a block table: a block that has left its sliding window, or is far ahead of it


def first_block_in_window(position: int, window: int | None, block_size: int) -> int:
    """The index of the first block that a token at this position, or a later one, attends to."""
    return max(position - window + 1, 0) // block_size if window else 0


def find_longest_cache_hit(
    pool: BlockPool, hashes: list[bytes], windows: tuple[int | None, ...], snapshots: BlockPool | None = None
) -> list[int]:
    """The block table of the longest prefix whose blocks are cached or reserved, and that ends in any `snapshots`."""
    groups = len(windows)
    found: list[int | None] = []
    gaps = [-1] * groups  # for each group, the index of its last missing block
    num_blocks, reserved = 0, False  # the longest hit so far, and whether a block of it is not filled yet
    for index in range(len(hashes) // groups):
        blocks = [pool.find(block_hash) for block_hash in hashes[index * groups : (index + 1) * groups]]
        unfilled = blocks[0] is not None and pool.num_filled(blocks[0]) < pool.block_size
        if reserved and not unfilled:
            break  # prefilling the reserved blocks would go on to overwrite this shared one
        if any(block is None and not window for block, window in zip(blocks, windows, strict=True)):
            break  # only a sliding window group can do without a block
        found += blocks
        reserved = unfilled
        gaps = [index if block is None else gap for block, gap in zip(blocks, gaps, strict=True)]
        if snapshots and snapshots.find(hashes[index * groups]) is None:
            continue
        end = (index + 1) * pool.block_size
        if all(
            gap < first_block_in_window(end, each, pool.block_size) for gap, each in zip(gaps, windows, strict=True)
        ):
            num_blocks = index + 1
    firsts = [first_block_in_window(num_blocks * pool.block_size, window, pool.block_size) for window in windows]
    return [
        NULL_BLOCK if block is None or entry // groups < firsts[entry % groups] else block
        for entry, block in enumerate(found[: num_blocks * groups])
    ]


def _without_nulls(blocks: list[int]) -> list[int]:
    return [block for block in blocks if block != NULL_BLOCK]


class KVCacheManager:
    def __init__(self, capacity: Capacity, caching: bool) -> None:
        self.pool = BlockPool(capacity.blocks, capacity.block_size, capacity.max_idle_blocks)
        self.states = StateManager(capacity, self.pool, caching) if capacity.states else None
        self.reserves = not capacity.states and not any(capacity.windows)
        self._max_chunk = capacity.rows
        self.caching = caching
        self.block_size = capacity.block_size
        self.groups, self.windows = len(capacity.windows), capacity.windows
        self._sliding = [(group, window) for group, window in enumerate(self.windows) if window]
        self._free_slots = list(reversed(range(capacity.sequences)))
        self._max_adapters = capacity.adapters
        self.adapters: Counter[LoRAAdapter] = Counter()  # how many running sequences use each
        self.offloads = False  # whether there are lower tiers; see `kv.restore`
        # The sequences whose prefill waits for those tiers, with the extra blocks and state slots that each holds.
        self.restoring: dict[Sequence, list[tuple[BlockPool, int]]] = {}

    def _find_cached_blocks(self, sequence: Sequence) -> tuple[list[bytes], list[int], int | None]:
        """The hashes of a sequence's shareable blocks, and the block table and snapshot of its prefix cache hit."""
        if not sequence.tokens:  # copied only now, since a long queue may be many choices for one prompt
            sequence.tokens += sequence.request.prompt_ids
        hashes = sequence.block_hashes.hashes(0, self.num_shareable_blocks(sequence))
        snapshots = self.states.pool if self.states else None
        blocks = find_longest_cache_hit(self.pool, hashes, self.windows, snapshots)
        sequence.num_hit_tokens = len(blocks) // self.groups * self.block_size
        return hashes, blocks, snapshots.find(hashes[len(blocks) - self.groups]) if snapshots and blocks else None

    def num_shareable_blocks(self, sequence: Sequence) -> int:
        """The last token must run to produce logits, and shared blocks are read-only, so its block is never shared."""
        runs_whole = sequence.scoring or sequence.request.aux_hidden_states
        return (len(sequence.tokens) - 1) // self.block_size if self.caching and not runs_whole else 0

    def _window_frontier(self, sequence: Sequence, position: int) -> int:
        """Up to which block index a prompt at this position has blocks in the sliding window groups.

        It starts with a whole window and a chunk, so that it needs no more blocks than it frees.
        """
        window = min(filter(None, self.windows), default=len(sequence.tokens))
        return -(-min(max(position, window - 1) + self._max_chunk, len(sequence.tokens)) // self.block_size)

    def allocate(self, sequence: Sequence, spare_blocks: int) -> Shortage | None:
        """Give a waiting sequence a slot and the blocks for its prompt, or return what is lacking.

        `spare_blocks` in each cache group must stay available, so that the running sequences can grow.
        """
        adapter = sequence.request.adapter
        if adapter and adapter not in self.adapters and len(self.adapters) >= self._max_adapters:
            return "adapters"
        if not self._free_slots:
            return "sequences"
        hashes, blocks, snapshot = self._find_cached_blocks(sequence)
        if self.states and not self.states.can_start(snapshot):
            return "sequences"
        pool, groups, found, reserved = self.pool, self.groups, _without_nulls(blocks), len(blocks)
        num_blocks = -(-len(sequence.tokens) // self.block_size)
        frontier = self._window_frontier(sequence, sequence.num_hit_tokens)
        missing = sum(frontier if window else num_blocks for window in self.windows) - reserved
        if missing + pool.num_idle(found) + spare_blocks * groups > pool.num_available:
            return "pages"
        pool.acquire(found)
        for index in range(reserved // groups, num_blocks):
            blocks += [NULL_BLOCK if window and index >= frontier else pool.allocate() for window in self.windows]
        if self.states:
            self.states.add(sequence, snapshot)
        while (
            self.reserves
            and reserved < len(hashes)
            and all(pool.find(block_hash) is None for block_hash in hashes[reserved : reserved + groups])
        ):
            for entry in range(reserved, reserved + groups):
                pool.reserve(blocks[entry], hashes[entry])
            reserved += groups
        sequence.slot = self._free_slots.pop()
        sequence.block_table = blocks
        sequence.num_cached_blocks = reserved // groups
        sequence.num_allocated_tokens = frontier * self.block_size
        if adapter:
            self.adapters[adapter] += 1
        if self.offloads and self.first_uncomputed(sequence) < len(hashes) // groups * self.block_size:
            self.restoring[sequence] = []
        return None

    def num_computed_hit_tokens(self, sequence: Sequence) -> int:
        """How many leading tokens of a waiting sequence are in the prefix cache and already computed."""
        _, blocks, _ = self._find_cached_blocks(sequence)
        return sum(map(self.pool.num_filled, blocks[:: self.groups]))

    def catch_up(self, sequence: Sequence) -> bool:
        """Let a prefilling sequence skip what others have computed since it last looked.

        Returns False if it should wait for a snapshot that the step being scheduled will write.
        """
        index = self.first_uncomputed(sequence) // self.block_size
        if self.reserves or index >= self.num_shareable_blocks(sequence):
            return True
        if all(self.pool.find(block_hash) is None for block_hash in sequence.block_hashes.hashes(index, index + 1)):
            return True
        return self._skip_to_hit(sequence)

    def _skip_to_hit(self, sequence: Sequence) -> bool:
        _, blocks, snapshot = self._find_cached_blocks(sequence)
        if len(blocks) <= self.first_uncomputed(sequence) // self.block_size * self.groups:
            return True
        if self.states and snapshot is not None:
            if not self.states.pool.num_filled(snapshot):
                return False
            self.states.resume(sequence, snapshot)
        self.pool.acquire(_without_nulls(blocks))
        self.pool.free(_without_nulls(sequence.block_table[: len(blocks)]))
        sequence.block_table = blocks + sequence.block_table[len(blocks) :]  # a batch in flight keeps the old list
        sequence.num_cached_blocks, sequence.num_sent_tokens = len(blocks) // self.groups, 0
        sequence.num_allocated_tokens = max(sequence.num_allocated_tokens, sequence.num_hit_tokens)
        self.advance_windows(sequence)
        return True

    def skip_restored(self, sequence: Sequence, num_blocks: int) -> None:
        """Let a sequence skip a prefix that has been loaded into its reserved blocks or into the prefix cache."""
        if not self.reserves:
            self._skip_to_hit(sequence)
            return
        for block in sequence.block_table[: num_blocks * self.groups]:
            if self.pool.num_filled(block) < self.block_size:
                self.pool.mark_filled(block, self.block_size)
        self._cache_full_blocks(sequence, num_blocks * self.block_size)
        sequence.num_hit_tokens = max(sequence.num_hit_tokens, num_blocks * self.block_size)

    def release_restore(self, sequence: Sequence) -> None:
        """Let its prefill begin."""
        for pool, block in self.restoring.pop(sequence, ()):
            pool.free([block])

    def advance_windows(self, sequence: Sequence) -> None:
        """Give a prefilling sequence the sliding window blocks for its next chunk, as far as there are any."""
        if sequence.num_allocated_tokens >= len(sequence.tokens):
            return
        frontier = self._window_frontier(sequence, self.first_uncomputed(sequence))
        for index in range(sequence.num_allocated_tokens // self.block_size, frontier):
            if self.pool.num_available < len(self._sliding):
                return
            for group, _ in self._sliding:
                sequence.block_table[index * self.groups + group] = self.pool.allocate()
            sequence.num_allocated_tokens += self.block_size

    def append_blocks(self, sequence: Sequence, length: int) -> int:
        """Allocate blocks for up to `length` tokens, and return the length that fits."""
        while sequence.num_allocated_tokens < length and self.pool.num_available >= self.groups:
            sequence.block_table += [self.pool.allocate() for _ in range(self.groups)]
            sequence.num_allocated_tokens += self.block_size
        return min(length, sequence.num_allocated_tokens)

    def first_uncomputed(self, sequence: Sequence) -> int:
        """The first position that neither this sequence nor one that shares its blocks has computed."""
        for index in range(sequence.num_computed_tokens // self.block_size, sequence.num_cached_blocks):
            if (filled := self.pool.num_filled(sequence.block_table[index * self.groups])) < self.block_size:
                return index * self.block_size + filled
        return max(sequence.num_computed_tokens, sequence.num_cached_blocks * self.block_size)

    def mark_computed(self, sequence: Sequence, start: int, end: int) -> None:
        """Record a scheduled span that starts at `first_uncomputed`, so that later spans can read its KV."""
        if self.reserves:
            stop = min(-(-end // self.block_size), sequence.num_cached_blocks)
            for entry in range(start // self.block_size * self.groups, stop * self.groups):
                self.pool.mark_filled(sequence.block_table[entry], end - entry // self.groups * self.block_size)
        else:
            self._cache_full_blocks(sequence, end)
        sequence.num_computed_tokens = end

    def _cache_full_blocks(self, sequence: Sequence, length: int) -> None:
        if self.caching and (full := length // self.block_size) > sequence.num_cached_blocks:
            hashes = sequence.block_hashes.hashes(sequence.num_cached_blocks, full)
            for entry, block_hash in enumerate(hashes, sequence.num_cached_blocks * self.groups):
                self.pool.cache_block(sequence.block_table[entry], block_hash)
            sequence.num_cached_blocks = full

    def cache_blocks(self, sequence: Sequence, length: int) -> None:
        """Cache the full blocks of the first `length` tokens, and free those that have left a sliding window."""
        self._cache_full_blocks(sequence, length)
        blocks = sequence.block_table
        for group, window in self._sliding:
            first, stop = (
                first_block_in_window(end, window, self.block_size) for end in (sequence.window_freed_until, length)
            )
            for entry in range(first * self.groups + group, stop * self.groups, self.groups):
                if blocks[entry] != NULL_BLOCK:
                    self.pool.free([blocks[entry]])
                    blocks[entry] = NULL_BLOCK
        sequence.window_freed_until = length

    def free(self, sequence: Sequence) -> None:
        if self.restoring:
            self.release_restore(sequence)
        self.pool.free(_without_nulls(sequence.block_table))
        if self.states:
            self.states.free(sequence)
        self._free_slots.append(sequence.slot)
        sequence.encoder_outputs.clear()
        if adapter := sequence.request.adapter:
            self.adapters -= Counter([adapter])
        sequence.slot, sequence.block_table, sequence.prefilling = -1, [], True
        sequence.num_hit_tokens = min(sequence.num_cached_blocks * self.block_size, len(sequence.tokens) - 1)
        sequence.num_allocated_tokens = sequence.num_sent_tokens = sequence.window_freed_until = (
            sequence.num_cached_blocks
        ) = sequence.num_computed_tokens = 0
        sequence.epoch += 1

    def reset_cache(self) -> bool:
        """Empty the prefix cache. Returns False while requests are running."""
        return self.pool.reset_cache() and (not self.states or self.states.pool.reset_cache())

    def waste(self, running: list[Sequence]) -> float:
        """Internal fragmentation: the fraction of token slots in used blocks that are empty."""
        size, unfilled = self.block_size, 0
        for sequence in running:
            shared, computed = sequence.num_cached_blocks * size, sequence.num_computed_tokens
            unfilled += sequence.num_allocated_tokens - (shared if shared > computed else computed)
        unfilled = unfilled * self.groups + self.pool.num_unfilled_slots
        return unfilled / (self.pool.num_used * size) if running else 0.0
