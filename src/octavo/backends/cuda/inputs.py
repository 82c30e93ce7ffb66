"""Prepares a batch for the GPU: splits its attention into work items, and copies its arrays to fixed addresses.

A work item is a tile of query rows against a range of positions in one block table. Decodes and drafts get narrow
tiles, and prefills wide ones. Decodes with a shared prefix also form wide tiles over it, so that it is read once
(cascade attention). When there are too few items to fill the GPU, ranges are split (split-KV) and their partial results
merged. With batch invariance all tiles are wide and nothing is split.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from octavo.backends.cuda.gpu import Gpu
from octavo.core.batch import NO_STATE, BlockTables, ForwardBatch
from octavo.core.errors import StartupError

Array = NDArray[Any]

NARROW, WIDE = 0, 1
MAX_GRID_SIZE = 0xFFFF  # CUDA's limit for a grid's second axis. Beyond it, a program takes several work items
_SHORT_SPAN = 8  # rows
_SMALL_BATCH = 16  # rows; up to here all tiles are narrow, which saves a launch in each layer
_MIN_SPLIT = 32  # positions
_MIN_SHARED_PREFIX = 256  # positions
_MIN_SHARING_SPANS = 4  # spans


class AttentionPlan(NamedTuple):
    counts: Array  # 0, where the narrow items end, where the wide ones end, and the number of merges
    work_items: Array  # [items, 6]: first member, members, block table offset, begin, end, partial's number or -1
    members: Array  # rows; those of a tile are adjacent
    first_partials: Array  # [rows], where a row's partials start in the scratch buffer
    merges: Array  # [rows that have partials, 3]: row, first partial, count


class _Tiles(NamedTuple):
    owner: Array  # the span whose block table is read
    first: Array  # member
    rows: Array
    kind: Array
    begin: Array
    end: Array


def ragged_indices(counts: Array) -> tuple[Array, Array]:
    """For consecutive segments of these positive lengths: each element's segment, and its index within that."""
    segments, ends = np.arange(len(counts)), counts.cumsum()
    if ends[-1] == len(counts):  # as in most steps
        return segments, counts - 1
    return segments.repeat(counts), np.arange(ends[-1]) - (ends - counts).repeat(counts)


@dataclass(frozen=True, slots=True)
class AttentionPlanner:
    tile_rows: tuple[int, int]  # in a narrow tile and a wide one
    target_items: int  # enough work items to fill the GPU
    block_size: int
    max_cascade_rows: int
    invariant: bool
    causal: bool = True  # or else every row sees its whole span
    groups: int = 1  # cache groups, which all use the same work items

    def max_work_items(self, rows: int) -> int:
        return 3 * rows + self.target_items

    @property
    def max_partials(self) -> int:
        return 1 if self.invariant else 3 * self.max_cascade_rows + 2 * max(self.tile_rows) * self.target_items

    def programs(self, rows: int) -> tuple[int, int, int]:
        """Grid sizes for narrow items, wide items and merges that work for any batch of this many rows."""
        if self.invariant:
            return 0, min(rows, MAX_GRID_SIZE), 0
        return (
            min(rows + self.target_items, MAX_GRID_SIZE),
            self.target_items if rows > _SMALL_BATCH else 0,
            min(rows, 64),
        )

    def plan(self, batch: ForwardBatch, tables: BlockTables) -> AttentionPlan:
        rows = len(batch.tokens)
        members, first_rows = np.arange(rows), batch.lengths.cumsum() - batch.lengths
        is_large = rows > _SMALL_BATCH
        kind = ((batch.lengths > _SHORT_SPAN) & is_large | self.invariant).astype(np.intp)
        shared = np.zeros(len(kind), np.intp)
        groups = self._shared_prefixes(batch, tables.blocks, kind) if is_large and not self.invariant else []
        for spans, length in groups:
            shared[spans] = length

        if rows == len(kind):
            tiles = _Tiles(members, members, batch.lengths, kind, shared, batch.starts + 1)
        else:
            tiles = self._span_tiles(batch, first_rows, kind, shared)
        own_rows = tiles.rows
        if groups:
            tiles, members = self._with_shared_tiles(tiles, members, groups, first_rows, batch.lengths)

        stride, table = self._stride(tiles), batch.slots[tiles.owner] * tables.blocks.shape[1]
        work_items = np.array([tiles.first, tiles.rows, table, tiles.begin, tiles.end, np.full(len(table), -1)])
        kind, first_partials, merges = tiles.kind, members[:0], np.empty((0, 3), np.intp)
        if groups or tiles.end.max() > stride:
            first_split = tiles.begin // stride
            splits = (tiles.end - 1) // stride - first_split + 1
            earlier = -(-tiles.begin // stride)  # a row's partials over its shared prefix come first
            partials = earlier + splits
            partials[partials == 1] = 0
            partials[len(own_rows) :] = 1
            tile, index = ragged_indices(splits)
            work_items, kind, floor = work_items.take(tile, 1), kind[tile], (first_split[tile] + index) * stride
            begin, end, number = work_items[3:]
            np.maximum(begin, floor, out=begin)
            np.minimum(end, floor + stride, out=end)
            np.copyto(number, earlier[tile] + index, where=partials[tile] > 0)
            row_partials = partials[: len(own_rows)].repeat(own_rows)
            first_partials, merged = row_partials.cumsum() - row_partials, row_partials.nonzero()[0]
            merges = np.array([merged, first_partials[merged], row_partials[merged]]).T
        # By kind, and then the longest first, so that all end together.
        order = ((kind << 32) + work_items[3] - work_items[4]).argsort()
        counts = np.array([0, len(kind) - np.count_nonzero(kind), len(kind), len(merges)])
        return AttentionPlan(counts, work_items.T.take(order, 0), members, first_partials, merges)

    def _span_tiles(self, batch: ForwardBatch, first_rows: Array, kind: Array, shared: Array) -> _Tiles:
        size = np.array(self.tile_rows)[kind]
        span, index = ragged_indices(-(-batch.lengths // size))
        offset = index * size[span]
        count = np.minimum(size[span], batch.lengths[span] - offset)
        seen = batch.starts[span] + (offset + count if self.causal else batch.lengths[span])
        if self.causal and batch.last_visible is not None:
            seen = batch.last_visible[first_rows[span] + offset + count - 1] + 1
        return _Tiles(span, first_rows[span] + offset, count, kind[span], shared[span], seen)

    def _stride(self, tiles: _Tiles) -> int:
        if self.invariant:
            return 1 << 30
        even = -(-int((tiles.end - tiles.begin).sum()) // self.target_items)
        return max(_MIN_SPLIT, 1 << (even - 1).bit_length())

    def _shared_prefixes(self, batch: ForwardBatch, all_tables: Array, kind: Array) -> list[tuple[Array, int]]:
        """Groups of short spans, each with the length of the prefix that they hold in the same blocks."""
        depth = -(-_MIN_SHARED_PREFIX // self.block_size)
        spans = ((kind == NARROW) & (batch.starts >= depth * self.block_size)).nonzero()[0]
        spans = spans[batch.lengths[spans].cumsum() <= self.max_cascade_rows]
        if len(spans) < _MIN_SHARING_SPANS:
            return []
        prefix_blocks = all_tables[batch.slots[spans], depth * self.groups - 1]
        ordered, gap = np.sort(prefix_blocks), _MIN_SHARING_SPANS - 1
        groups = []
        for block in set(ordered[gap:][ordered[gap:] == ordered[:-gap]].tolist()):
            group = spans[prefix_blocks == block]
            tables = all_tables[batch.slots[group], : batch.starts[group].min() // self.block_size * self.groups]
            if common := int(np.logical_and.accumulate((tables == tables[0]).all(0)).sum()) // self.groups:
                groups.append((group, common * self.block_size))
        return groups

    def _with_shared_tiles(
        self, tiles: _Tiles, members: Array, groups: list[tuple[Array, int]], first_rows: Array, lengths: Array
    ) -> tuple[_Tiles, Array]:
        size, first = self.tile_rows[WIDE], len(members)
        added, all_members = [], [members]
        for spans, length in groups:
            span, index = ragged_indices(lengths[spans])
            all_members.append(first_rows[spans][span] + index)
            added += [
                (spans[0], first + at, min(size, len(span) - at), WIDE, 0, length) for at in range(0, len(span), size)
            ]
            first += len(span)
        return _Tiles(*np.concatenate([np.array(tiles), np.array(added).T], 1)), np.concatenate(all_members)


class DeviceBatch(NamedTuple):
    """int32 tensors on the device. Padding rows have no KV cache slot, and are in no work item and no span."""

    input_ids: torch.Tensor  # a program's inputs have the same names here
    positions: torch.Tensor
    slot_mapping: torch.Tensor  # [rows, cache groups]
    token_type_ids: torch.Tensor
    adapters: torch.Tensor  # each row's LoRA slot, or -1
    logit_rows: torch.Tensor
    feature_rows: torch.Tensor  # 1 + each row's index in `features`, or 0. Empty, as are the next two, without features
    position_ids: torch.Tensor  # [rows, 3]
    last_visible: torch.Tensor
    counts: torch.Tensor  # this and the next four as in `AttentionPlan`
    work_items: torch.Tensor
    members: torch.Tensor
    first_partials: torch.Tensor
    merges: torch.Tensor
    num_spans: torch.Tensor  # this and the next three are filled only for recurrent models
    spans: torch.Tensor  # [spans, 4]: first row, rows, the slot that it reads, rows until it overwrites that or 0
    row_spans: torch.Tensor  # each row's span
    state_writes: torch.Tensor
    block_tables: torch.Tensor
    features: torch.Tensor  # in the activations' type
    programs: tuple[int, ...]  # attention's grid sizes: narrow items, wide items, merges


@functools.lru_cache(1024)
def _places(*sizes: int) -> tuple[list[slice], int]:
    """Where arrays lie in one buffer, and its length. Triton would recompile for one not aligned to 16 bytes."""
    places, offset = [], 0
    for size in sizes:
        places.append(slice(offset, offset + size))
        offset += -(-size // 4) * 4
    return places, offset


def upload(gpu: Gpu, *arrays: Array) -> list[torch.Tensor]:
    """Copy arrays of 32-bit or 64-bit items as flat int32 words, which kernels read as the types they are."""
    words = [array.ravel().view(np.int32) for array in arrays]
    places, length = _places(*map(len, words))
    host = gpu.pinned(length)
    staged = host.numpy()
    for place, array in zip(places, words, strict=True):
        staged[place] = array
    device = host.to(gpu.device, non_blocking=True)
    return [device[place] for place in places]


def _state_arrays(batch: ForwardBatch, span: Array, index: Array) -> tuple[Array, ...]:
    """The last of `DeviceBatch`'s arrays, from each row's span and its index in that."""
    reads, writes = batch.state_reads, batch.state_writes
    if reads is None or writes is None:
        return ()
    in_place, overwrites = (writes != NO_STATE) & (writes == reads[span]), np.zeros_like(reads)
    overwrites[span[in_place]] = index[in_place] + 1
    spans = np.stack([np.cumsum(batch.lengths) - batch.lengths, batch.lengths, reads, overwrites], 1)
    return np.array(len(spans)), spans, span, writes


class InputBuffers:
    """Addresses depend only on the number of rows, as CUDA graphs need. Only new block table entries are copied."""

    def __init__(
        self,
        gpu: Gpu,
        planner: AttentionPlanner,
        rows: int,
        logit_rows: int,
        tables: BlockTables,
        feature_width: int = 0,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        if tables.blocks.size > np.iinfo(np.int32).max:  # work items hold offsets into them
            raise StartupError(
                f"the block tables would have {tables.blocks.size} entries, which is too many for a GPU: "
                "lower --max-model-len or --max-num-seqs, or raise --block-size"
            )
        self._gpu, self._planner, self._logit_rows, self._feature_width = gpu, planner, logit_rows, feature_width
        self._features = torch.empty((rows, feature_width), dtype=dtype, device=gpu.device)
        self._buffer = torch.zeros(self._layout(rows)[1], dtype=torch.int32, device=gpu.device)
        self._tables, self._device_tables = tables, self._buffer.new_zeros(tables.blocks.size)

    def arrays(self, rows: int) -> DeviceBatch:
        """Views of where `stage` puts any batch that is padded to `rows`, with grid sizes that work for all."""
        views = [self._buffer[place] for place in self._layout(rows)[0]]
        return DeviceBatch._make([*views, self._device_tables, self._features, self._planner.programs(rows)])

    def stage(self, batch: ForwardBatch, rows: int, adapters: Array | None = None) -> tuple[int, ...]:
        """Copy the batch, padded to `rows`, and its spans' `adapters`. Returns the grid sizes that it needs."""
        block_size, groups = self._planner.block_size, self._planner.groups
        self._update_tables(batch)
        span, index = ragged_indices(batch.lengths)
        positions = batch.starts[span] + index
        entries, offsets = np.divmod(positions, block_size)
        blocks = self._tables.blocks.reshape(len(self._tables.blocks), -1, groups)[batch.slots[span], entries]
        slots = blocks * block_size + offsets[:, None]
        if rows > len(span):
            slots = np.concatenate([slots, np.full((rows - len(span), groups), -1)])
        token_type_ids = positions[:0] if batch.segment_starts is None else positions >= batch.segment_starts[span]
        row_adapters = np.full(rows, -1)
        if adapters is not None:
            row_adapters[: len(span)] = adapters[span]
        work = self._planner.plan(batch, self._tables)

        places, length = self._layout(rows)
        host = self._gpu.pinned(length)
        staged = host.numpy()
        staged[:] = 0
        states = _state_arrays(batch, span, index)
        media = self._stage_media(batch, positions) if self._feature_width else (positions[:0],) * 3
        tokens = batch.tokens, positions, slots, token_type_ids, row_adapters, batch.logit_rows
        for place, array in zip(places, (*tokens, *media, *work, *states), strict=False):
            if size := array.size:
                staged[place][:size] = array.ravel()
        self._buffer[:length].copy_(host, non_blocking=True)
        _, narrow, work_items, merges = work.counts.tolist()
        return tuple(min(count, MAX_GRID_SIZE) for count in (narrow, work_items - narrow, merges))

    def clear(self) -> None:
        """Stage an empty batch, for any number of rows. Running it writes only the KV cache's first slot."""
        self._buffer.zero_()

    def _stage_media(self, batch: ForwardBatch, positions: Array) -> tuple[Array, Array, Array]:
        """Copy the features, and return `feature_rows`, `position_ids` and `last_visible`."""
        feature_rows = np.zeros_like(positions)
        if batch.features:
            rows, values = batch.features
            feature_rows[rows] = 1 + np.arange(len(rows))
            target = self._features[: len(rows)]
            host = self._gpu.pinned_like(target).copy_(torch.from_numpy(values[:, : self._feature_width]))
            target.copy_(host, non_blocking=True)
        position_ids = positions.repeat(3) if batch.position_ids is None else batch.position_ids
        return feature_rows, position_ids, positions if batch.last_visible is None else batch.last_visible

    def _update_tables(self, batch: ForwardBatch) -> None:
        if len(batch.block_table_updates):
            self._tables.update(batch)
            slots, entries, blocks = batch.block_table_updates.T
            index, new = upload(self._gpu, slots.astype(np.int64) * self._tables.blocks.shape[1] + entries, blocks)
            self._device_tables.index_copy_(0, index.view(torch.int64), new)

    def _layout(self, rows: int) -> tuple[list[slice], int]:
        work = 4, 6 * self._planner.max_work_items(rows), 2 * rows, rows, 3 * rows
        states = 1, 4 * rows, rows, rows
        tokens = rows, rows, rows * self._planner.groups, rows, rows, min(rows, self._logit_rows)
        return _places(*tokens, *((rows, 3 * rows, rows) if self._feature_width else (0, 0, 0)), *work, *states)
