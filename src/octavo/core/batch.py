"""One step as arrays: `ForwardBatch` for the model, `SamplingMetadata` for the sampler, and `SamplerOutput`."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from octavo.core.lora import LoRAAdapter

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]

NO_TOKEN = -1
NO_STATE = -1

# Which tokens' hidden states make a pooling model's vector. With "all", each token has its own.
PoolingType = Literal["mean", "first", "last", "all"]


class Features(NamedTuple):
    """Vectors that some rows bring to the model's `Features` ops, such as an image's embeddings."""

    rows: Ints  # ascending
    values: Floats  # [len(rows), width]


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    """The input of one forward pass: a span of tokens for each sequence, concatenated. A row is one token.

    Span `s` holds positions `starts[s] ... starts[s] + lengths[s] - 1`. In each layer all spans write their KV
    before any attends, so a span may read blocks that another span fills in the same step. Arrays are C-contiguous
    and are never modified.
    """

    # [rows]. A negative entry `~r` stands for the token that row `r` of the latest `sample` call chose. Only
    # executors with `Capacity.overlaps` and one stage are given those.
    tokens: Ints
    starts: Ints  # [spans]
    lengths: Ints  # [spans], each at least 1
    slots: Ints  # [spans], which of the executor's `BlockTables` is the sequence's
    block_table_updates: Ints  # [updates, 3]: slot, entry and block id. Only new entries, each once
    logit_rows: Ints  # ascending rows whose logits are wanted; may be empty
    segment_starts: Ints | None = None  # [spans], where the second text of a pair begins; None if no span has one
    adapters: tuple[LoRAAdapter | None, ...] = ()  # for each span, or empty if none has one
    # Only for recurrent models, whose executors have `Capacity.states` state slots. A span may write the slot that it
    # reads, but no other slot that this step reads or writes.
    state_reads: Ints | None = None  # [spans], the slot with the state before the span; NO_STATE is zeros
    state_writes: Ints | None = None  # [rows], the slot that gets the state after the row, or NO_STATE
    features: Features | None = None
    position_ids: Ints | None = None  # [rows, 3], what RoPE takes on each axis in place of the row's position
    last_visible: Ints | None = None  # [rows], for attention with `bidirectional_tokens`: a position in the row's span
    wants_aux_hidden_states: bool = False

    def positions(self) -> Ints:
        """Each row's position in its sequence."""
        ends = np.cumsum(self.lengths)
        return np.array(np.arange(ends[-1]) + np.repeat(self.starts + self.lengths - ends, self.lengths), np.int32)


def full_block_table_updates(tables: Ints) -> tuple[Ints, Ints]:
    """`slots` and `block_table_updates` for a batch built without the scheduler, from a table for each span."""
    updates = np.stack([*np.indices(tables.shape), tables], 2).reshape(-1, 3)
    return np.arange(len(tables), dtype=np.int32), updates.astype(np.int32)


def state_slots_in_place(starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """`state_reads` and `state_writes` for a batch built without the scheduler: span `s` uses state slot `s`."""
    slots, writes = np.arange(len(starts), dtype=np.int32), np.full(lengths.sum(), NO_STATE, np.int32)
    writes[np.cumsum(lengths) - 1] = slots
    return np.where(starts > 0, slots, np.int32(NO_STATE)), writes


class BlockTables:
    """The executor's block table for each slot. They persist across steps, so a batch carries only new entries.

    A table interleaves the cache groups' blocks. Entries past a span's last block are arbitrary. So are those wholly
    before its first row's sliding window, but these are valid block ids.
    """

    def __init__(self, slots: int, context: int, block_size: int, groups: int) -> None:
        self._block_size, self._groups = block_size, groups
        self.blocks = np.zeros((slots, -(-context // block_size) * groups), np.int32)

    def update(self, batch: ForwardBatch) -> None:
        slots, entries, blocks = batch.block_table_updates.T
        self.blocks[slots, entries] = blocks

    def gather(self, batch: ForwardBatch) -> Ints:
        """A copy of each span's table, as wide as the longest needs."""
        longest = int((batch.starts + batch.lengths).max())
        return np.ascontiguousarray(self.blocks[batch.slots, : -(-longest // self._block_size) * self._groups])


@dataclass(frozen=True, slots=True)
class LogitEdits:
    """Sparse changes to logits, ordered by row, at most one for a (row, token).

    The logit gains `bias` (minus infinity bans the token), is then divided by `repetition` if positive and
    multiplied by it otherwise, and then loses `penalty`.
    """

    rows: Ints
    tokens: Ints
    bias: Floats
    repetition: Floats
    penalty: Floats
    # By row: a bias for each of the first so many tokens, which is added before all that. Rows may share a table.
    tables: dict[int, Floats] = field(default_factory=dict)

    def stacked_bias_tables(self, vocabulary: int) -> tuple[Ints, Ints, Floats]:
        """The rows that have a table, the index of each one's, and the different tables as [count, vocabulary]."""
        unique = {id(table): table for table in self.tables.values()}
        indices_by_id = {key: index for index, key in enumerate(unique)}
        stacked = np.zeros((len(unique), vocabulary), np.float32)
        for target, table in zip(stacked, unique.values(), strict=True):
            target[: len(table)] = table
        indices = [indices_by_id[id(table)] for table in self.tables.values()]
        return np.array(list(self.tables), np.int32), np.array(indices, np.int32), stacked


@dataclass(frozen=True, slots=True)
class TokenBitmasks:
    """For some rows, the tokens that may be sampled: bit `t % 32` of word `t // 32` allows token `t`."""

    rows: Ints
    bits: NDArray[np.uint32]  # [len(rows), ceil(vocabulary / 32)]


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """The sampling parameters for each of a batch's `logit_rows`.

    The order is: bitmask, raw logprobs, edits, the timestamp rule, argmax if greedy (lowest id on a tie), temperature,
    min-p, top-k, top-p, sample. The result depends only on the row's logits, seed and position.
    """

    temperature: Floats  # 0 is greedy
    top_p: Floats
    top_k: Ints  # 0 is no filter
    min_p: Floats
    seeds: NDArray[np.uint64]
    positions: Ints
    given: Ints  # a token to score in place of sampling one, or NO_TOKEN
    logprobs: Ints  # alternatives to report (at most the vocabulary), or -1 for no log-probabilities
    edits: LogitEdits | None = None
    masks: TokenBitmasks | None = None
    # Whisper's timestamp rule: if the tokens from this id on are together likelier than any one before it, those
    # before it are banned. 0 for a row without the rule.
    first_timestamps: Ints | None = None

    @staticmethod
    def greedy(positions: Ints) -> "SamplingMetadata":
        zeros = np.zeros(len(positions), np.int32)
        off, seeds = zeros.astype(np.float32), zeros.astype(np.uint64)
        return SamplingMetadata(off, off + 1, zeros, off, seeds, positions, zeros + NO_TOKEN, zeros - 1)


@dataclass(frozen=True, slots=True)
class LogprobsArrays:
    """Raw log-probabilities. Only what `SamplingMetadata.logprobs` asked for in a row has a meaning."""

    logprobs: Floats  # [rows], of the row's token
    ranks: Ints  # [rows], 1 + the number of likelier tokens
    top_ids: Ints  # [rows, the most alternatives asked for], likeliest first, lowest id on a tie
    top_logprobs: Floats


@dataclass(frozen=True, slots=True)
class SamplerOutput:
    tokens: Ints  # [rows]; NO_TOKEN where the logits held NaN or allowed no token
    scores: LogprobsArrays | None  # None if no row asked for log-probabilities
    # [rows, width]: a pooling model's output, where nothing is sampled, or a draft head's hidden states.
    vectors: Floats | None = None
    aux_hidden_states: Floats | None = None  # for every row of the batch, if it asked for them
