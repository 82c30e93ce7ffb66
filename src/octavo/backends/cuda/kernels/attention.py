"""Paged attention for prefill, decode and draft tokens, and the kernel that applies RoPE and writes the KV cache.

A program handles one work item (see `inputs.py`) and one KV head. Its tile has a lane for each of the item's rows and
each query head in the GQA group. All layers share the items, so where a layer's tile has too few lanes for one, several
programs each take a slice of them. A row that is in several items leaves a partial result in each, and those are
merged in order.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octavo.backends.cuda.gpu import Gpu
from octavo.backends.cuda.inputs import NARROW, WIDE, AttentionPlanner, DeviceBatch
from octavo.backends.cuda.kernels.common import dot, end_after_previous, launch_dependents, wait_for_previous
from octavo.backends.cuda.layout import rope_table_width
from octavo.models.program import ALL_POSITIONS, Attention, AttentionHeads, CacheSpec, RotaryEmbedding


class KVCacheTensor(NamedTuple):
    """The 8-bit formats have a scale for each token and head. They are converted by hand: Ampere has no e4m3 type."""

    data: torch.Tensor  # [blocks, 2 (K and V) or 1 (MLA), KV heads, block size, head size]; int8 in any 8-bit format
    scales: torch.Tensor | None  # float32, with all but the last of those dimensions
    format: str  # "plain", "int8", "e4m3" or "e5m2"

    @staticmethod
    def allocate(gpu: Gpu, count: int, size: int, spec: CacheSpec, format: str, dtype: torch.dtype) -> "KVCacheTensor":
        shape = (count, 1 if spec.latent else 2, spec.num_kv_heads, size)
        if format == "plain":
            return KVCacheTensor(torch.empty((*shape, spec.head_size), dtype=dtype, device=gpu.device), None, format)
        data = torch.empty((*shape, spec.head_size), dtype=torch.int8, device=gpu.device)
        return KVCacheTensor(data, torch.empty(shape, dtype=torch.float32, device=gpu.device), format)

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.scales is None else self.scales.nbytes)

    @property
    def layout(self) -> dict[str, int | str]:
        _, sides, kv, block_size, size = self.data.shape
        return {"SIDES": sides, "KV": kv, "BLOCK_SIZE": block_size, "SIZE": size, "FORMAT": self.format}


class RopeTables(NamedTuple):
    cos_sin: torch.Tensor  # float32 [positions, 2, `rope_table_width`]
    axes: torch.Tensor  # int32, for each of those pairs

    @staticmethod
    def of(gpu: Gpu, rope: RotaryEmbedding, context: int) -> "RopeTables":
        width = rope_table_width(rope)
        frequencies = torch.tensor(rope.frequencies[:width], dtype=torch.float32, device=gpu.device)
        angles = torch.arange(context, device=gpu.device)[:, None] * frequencies
        axes = torch.tensor(rope.axes[:width] or (0,) * width, dtype=torch.int32, device=gpu.device)
        return RopeTables(torch.stack([angles.cos(), angles.sin()], 1) * rope.attention_factor, axes)


_ROPE_BLOCK = 4096  # query values in a program


def _padded(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


def rope_and_cache(
    gpu: Gpu,
    op: Attention,
    qkv: torch.Tensor,
    qk_norms: Sequence[torch.Tensor | None],
    tables: RopeTables,
    batch: DeviceBatch,
    cache: KVCacheTensor,
    group: int = 0,
) -> None:
    """Apply RoPE to the queries in place, and write keys and values to the KV cache.

    A slot is block_id * block_size + offset, or -1 for none.
    """
    heads, rope, dims = op.heads, op.rope, _padded(op.heads.size)
    queries = heads.queries or 1  # a program also writes keys and values
    query_block = min(triton.next_power_of_2(queries), _ROPE_BLOCK // dims)
    parts = triton.cdiv(queries, query_block)
    position_ids, axes = (batch.position_ids, tables.axes) if len(batch.position_ids) else (None, None)
    _rope_and_cache[(len(qkv), parts)](
        qkv, *(qk_norms or (None, None)), op.eps, tables.cos_sin, batch.positions, position_ids, axes,
        batch.slot_mapping, cache.data, cache.scales, group,
        GROUPS=len(batch.slot_mapping) // len(qkv), PAIRS=len(rope.frequencies), TURNED=len(tables.axes),
        BETA=rope.temperature_beta, PERIOD=rope.temperature_period, VALUE_NORM=op.value_norm, WRITES=not op.shares_kv,
        HEADS=qkv.shape[1] // heads.size, QUERIES=heads.queries, QUERY_BLOCK=query_block, DIMS=dims,
        KV_BLOCK=triton.next_power_of_2(triton.cdiv(heads.kv, parts)), **cache.layout, **gpu.launch_options,
    )  # fmt: skip


@triton.jit
def _key_index(block_id, offset, head, SIDES: tl.constexpr, KV: tl.constexpr, BLOCK_SIZE: tl.constexpr):
    """The index of a token's key vector; its value is KV * BLOCK_SIZE further. Large caches need 64 bits."""
    return (block_id.to(tl.int64) * (SIDES * KV) + head) * BLOCK_SIZE + offset


@triton.jit
def _dequantize(codes, FORMAT: tl.constexpr, DTYPE: tl.constexpr):
    """An fp8 code is a float16 with fewer bits; for e4m3, that is its value over 256."""
    if FORMAT == "e4m3":
        codes = ((codes.to(tl.int16) << 7) & -0x4080).to(tl.float16, bitcast=True)
    elif FORMAT == "e5m2":
        codes = (codes.to(tl.int16) << 8).to(tl.float16, bitcast=True)
    if FORMAT != "plain":
        codes = codes.to(tl.float32)
    return codes.to(DTYPE)


@triton.jit
def _quantize(values, FORMAT: tl.constexpr):
    if FORMAT == "int8":
        codes = tl.floor(values + 0.5).to(tl.int32)
    else:
        DROPPED: tl.constexpr = 7 if FORMAT == "e4m3" else 8
        bits = tl.abs(values).to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
        to_even = (1 << (DROPPED - 1)) - 1 + ((bits >> DROPPED) & 1)
        codes = ((bits + to_even) >> DROPPED) - tl.where(values < 0, 128, 0)
    return codes.to(tl.int8)


@triton.jit
def _store(kv_cache, scales, vector, dims, low, high, live, inside, SIZE: tl.constexpr, FORMAT: tl.constexpr):
    if FORMAT != "plain":
        LARGEST: tl.constexpr = 127.0 if FORMAT == "int8" else 1.75
        scale = tl.maximum(tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 1, keep_dims=True), 1e-20) / LARGEST
        tl.store(scales + vector, scale, live)
        low, high = _quantize(low / scale, FORMAT), _quantize(high / scale, FORMAT)
    tl.store(kv_cache + vector * SIZE + dims[0], low, live & inside)
    tl.store(kv_cache + vector * SIZE + dims[1], high, live & inside)


@triton.jit
def _halves(at, dims, inside):
    return tl.load(at + dims[0], inside, 0).to(tl.float32), tl.load(at + dims[1], inside, 0).to(tl.float32)


@triton.jit
def _normalized(low, high, norm_weight, epsilon, dims, inside, SIZE: tl.constexpr):
    scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / SIZE + epsilon)
    low, high = low * scale, high * scale
    if norm_weight is not None:
        low_weight, high_weight = _halves(norm_weight, dims, inside)
        low, high = low * low_weight, high * high_weight
    return low, high


@triton.jit
def _rotated(low, high, cos, sin, SIZE: tl.constexpr, HADAMARD: tl.constexpr):
    low, high = low * cos - high * sin, high * cos + low * sin
    if HADAMARD:
        low, high = _hadamard(low, high, SIZE)
    return low, high


@triton.jit
def _hadamard(low, high, SIZE: tl.constexpr):
    """Spreads a head's outlier channels over the others. It is orthogonal, so the scores do not change."""
    RUN: tl.constexpr = SIZE // 2 & -(SIZE // 2)  # the largest power of two that divides a half
    low, high = (low + high) * (2 * RUN) ** -0.5, (low - high) * (2 * RUN) ** -0.5
    for level in tl.static_range(9):
        if 2**level < RUN:
            low, high = _butterfly(low, 2**level), _butterfly(high, 2**level)
    return low, high


@triton.jit
def _butterfly(x, STRIDE: tl.constexpr):
    pairs = tl.reshape(x, (x.shape[0] * x.shape[1] // (2 * STRIDE), 2, STRIDE))
    return tl.reshape(tl.sum(pairs, 1, keep_dims=True) - 2 * pairs * tl.arange(0, 2)[None, :, None], x.shape)


@triton.jit(do_not_specialize=["group"])
def _rope_and_cache(
    qkv, q_norm, k_norm, epsilon, cos_sin, positions, position_ids, axes, slot_mapping, kv_cache, scales, group,
    GROUPS: tl.constexpr, PAIRS: tl.constexpr, TURNED: tl.constexpr, BETA: tl.constexpr, PERIOD: tl.constexpr,
    VALUE_NORM: tl.constexpr, WRITES: tl.constexpr, HEADS: tl.constexpr, QUERIES: tl.constexpr,
    QUERY_BLOCK: tl.constexpr, DIMS: tl.constexpr, KV_BLOCK: tl.constexpr, SIDES: tl.constexpr, KV: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, SIZE: tl.constexpr, FORMAT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    launch_dependents(PDL)
    row = tl.program_id(0).to(tl.int64)
    pair = tl.arange(0, DIMS // 2)[None, :]
    query = tl.program_id(1) * QUERY_BLOCK + tl.arange(0, QUERY_BLOCK)[:, None]
    head, inside = tl.program_id(1) * KV_BLOCK + tl.arange(0, KV_BLOCK)[:, None], pair < SIZE // 2
    if 2 * PAIRS == SIZE:
        dims = (pair, pair + PAIRS)
    else:  # dimensions that are not rotated are paired up too, and get an angle of 0
        dims = (tl.where(pair < PAIRS, pair, pair + PAIRS), tl.where(pair < PAIRS, pair + PAIRS, pair + SIZE // 2))
    slot, position = tl.load(slot_mapping + row * GROUPS + group), tl.load(positions + row)
    cos, sin = 1.0, 0.0
    if TURNED:
        turns = position if axes is None else tl.load(position_ids + row * 3 + tl.load(axes + pair, pair < TURNED, 0))
        cos_sin += turns.to(tl.int64) * (2 * TURNED) + pair
        cos, sin = tl.load(cos_sin, pair < TURNED, 1), tl.load(cos_sin + TURNED, pair < TURNED, 0)
    qkv += row * (HEADS * SIZE)
    # One outlier channel would leave few quantization levels for the rest of a key. MLA's keys are also its values.
    HADAMARD: tl.constexpr = FORMAT == "int8" and SIDES == 2
    changed = inside if q_norm is not None or BETA != 0 or HADAMARD else pair < TURNED
    wait_for_previous(PDL)

    q_low, q_high = _halves(qkv + query * SIZE, dims, (query < QUERIES) & changed)
    if WRITES:
        k_low, k_high = _halves(qkv + (QUERIES + head) * SIZE, dims, (head < KV) & inside)
    if WRITES and SIDES == 2:
        v_low, v_high = _halves(qkv + (QUERIES + KV + head) * SIZE, dims, (head < KV) & inside)
    if q_norm is not None:
        q_low, q_high = _normalized(q_low, q_high, q_norm, epsilon, dims, inside, SIZE)
    q_low, q_high = _rotated(q_low, q_high, cos, sin, SIZE, HADAMARD)
    if BETA != 0:
        temperature = 1 + BETA * tl.log(1.0 + position // PERIOD)
        q_low, q_high = q_low * temperature, q_high * temperature
    _store(qkv, None, query, dims, q_low, q_high, query < QUERIES, changed, SIZE, "plain")
    if WRITES:
        key = _key_index(slot // BLOCK_SIZE, slot % BLOCK_SIZE, head, SIDES, KV, BLOCK_SIZE)
        live = tl.where(head < KV, slot, -1) >= 0
        if k_norm is not None:
            k_low, k_high = _normalized(k_low, k_high, k_norm, epsilon, dims, inside, SIZE)
        k_low, k_high = _rotated(k_low, k_high, cos, sin, SIZE, HADAMARD)
        _store(kv_cache, scales, key, dims, k_low, k_high, live, inside, SIZE, FORMAT)
    if WRITES and SIDES == 2:
        if VALUE_NORM:
            v_low, v_high = _normalized(v_low, v_high, None, epsilon, dims, inside, SIZE)
        _store(kv_cache, scales, key + KV * BLOCK_SIZE, dims, v_low, v_high, live, inside, SIZE, FORMAT)


_LOG2_E = tl.constexpr(math.log2(math.e))
_FLOOR = tl.constexpr(-1e30)  # below any score, yet finite, so that a lane that has seen no key makes no NaN


class Tile(NamedTuple):
    lanes: int
    keys: int
    warps: int
    stages: int


def choose_tiles(
    gpu: Gpu, heads: AttentionHeads, dtype: torch.dtype, format: str, invariant: bool
) -> tuple[Tile, Tile]:
    """The narrow tile, for spans of a few rows, and the wide one."""
    hopper = gpu.capability == 90 and not invariant
    if heads.size > 256:  # 16 keys and values take a third of most cards' shared memory
        narrow, wide = Tile(16, 16, 4, 2), Tile(32, 16, 8, 2)
        if dtype == torch.float32:
            narrow = wide = Tile(16, 16, 8, 1)
    elif dtype == torch.float32:
        narrow, wide = Tile(16, 16, 4, 2), Tile(32, 16, 8, 2)
    elif heads.size > 128:
        narrow, wide = Tile(16, 32, 4, 3), Tile(64, 64, 8, 3) if hopper and format == "plain" else Tile(32, 32, 8, 2)
    elif not hopper:
        narrow, wide = Tile(16, 32, 2, 5), Tile(64, 32, 4, 5)
    else:
        narrow, wide = Tile(16, 32, 2, 5), Tile(128, 64 if format == "plain" else 32, 8, 5)
    return narrow, wide


def make_planner(
    gpu: Gpu, tiles: Mapping[AttentionHeads, tuple[Tile, Tile]], block_size: int, *options: Any
) -> AttentionPlanner:
    """Work items that fill the largest of the layers' tiles. `options` are the planner's last fields."""
    groups = {heads: heads.queries // heads.kv for heads in tiles}
    rows = [max([1, *(own[kind].lanes // groups[heads] for heads, own in tiles.items())]) for kind in (NARROW, WIDE)]
    slices = (heads.kv * triton.cdiv(groups[heads], own[NARROW].lanes) for heads, own in tiles.items())
    programs = max(slices, default=1)
    return AttentionPlanner(tuple(rows), triton.cdiv(4 * gpu.multiprocessors, programs), block_size, *options)


def bias_by_distance(op: Attention, position_bias: torch.Tensor) -> torch.Tensor:
    """[query heads, distances], to add to scores before they are scaled."""
    return (position_bias[list(op.buckets)].T / op.scale).contiguous()


def attend(
    gpu: Gpu,
    op: Attention,
    qkv: torch.Tensor,
    cache: KVCacheTensor,
    batch: DeviceBatch,
    tiles: tuple[Tile, Tile],
    tile_rows: tuple[int, int],
    partials: torch.Tensor,
    sinks: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    group: int = 0,
) -> torch.Tensor:
    """`partials` is float32 scratch for [partials, query heads, value size + 4]: an output and its log-sum-exp."""
    heads = op.heads
    out = qkv.new_empty((len(qkv), op.out.width))
    shape = {"QUERIES": heads.queries, "VALUE_SIZE": heads.value_size, "DIMS": _padded(heads.value_size)}
    last_visible = batch.last_visible if op.bidirectional_tokens and len(batch.last_visible) else None
    end_key = 0 if op.key_range.stop >= ALL_POSITIONS.stop else op.key_range.stop
    for kind, (tile, rows) in enumerate(zip(tiles, tile_rows, strict=True)):
        if programs := batch.programs[kind]:
            slices = triton.cdiv(rows * heads.queries // heads.kv, tile.lanes)
            _attend[(heads.kv * slices, programs)](
                out, partials, qkv, cache.data, cache.scales, sinks, bias, batch.counts, batch.work_items,
                batch.members, batch.positions, last_visible, batch.first_partials, batch.block_tables,
                op.scale * math.log2(math.e), group, FIRST_KEY=op.key_range.start, END_KEY=end_key,
                DISTANCES=len(op.buckets),
                GROUPS=len(batch.slot_mapping) // len(qkv), KIND=kind, WINDOW=op.sliding_window or 0,
                CAP=(op.softcap or 0) / op.scale, HEADS=qkv.shape[1] // heads.size, LANES=tile.lanes, SLICES=slices,
                KEYS=tile.keys, ROPE_DIMS=_padded(heads.size - heads.value_size), CAUSAL=op.causal,
                num_warps=tile.warps, num_stages=tile.stages, **shape, **cache.layout, **gpu.launch_options,
            )  # fmt: skip
    if programs := batch.programs[2]:
        _merge[(heads.queries, programs)](
            out, partials, sinks, batch.counts, batch.merges,
            BLOCK=16, num_warps=max(2, shape["DIMS"] // 128), **shape, **gpu.launch_options,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["group"])
def _attend(
    out, partials, qkv, kv_cache, scales, sinks, bias, counts, work_items, members, positions, last_visible,
    first_partials, block_tables, scale, group, FIRST_KEY: tl.constexpr, END_KEY: tl.constexpr, DISTANCES: tl.constexpr,
    GROUPS: tl.constexpr, KIND: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr,
    HEADS: tl.constexpr, LANES: tl.constexpr, SLICES: tl.constexpr, KEYS: tl.constexpr, ROPE_DIMS: tl.constexpr,
    CAUSAL: tl.constexpr, QUERIES: tl.constexpr, VALUE_SIZE: tl.constexpr, DIMS: tl.constexpr, SIDES: tl.constexpr,
    KV: tl.constexpr, BLOCK_SIZE: tl.constexpr, SIZE: tl.constexpr, FORMAT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    launch_dependents(PDL)
    GROUP: tl.constexpr = QUERIES // KV
    # With MLA, a key is the RoPE key and then the latent. They are multiplied apart, as 576 would be padded to 1,024.
    ROPE_SIZE: tl.constexpr = SIZE - VALUE_SIZE
    SKIPS_FIRST: tl.constexpr = WINDOW > 0 or FIRST_KEY > 0
    REACH: tl.constexpr = WINDOW if WINDOW else 2**30
    head, first_lane = tl.program_id(0) // SLICES, tl.program_id(0) % SLICES * LANES
    member = (first_lane + tl.arange(0, LANES)) // GROUP
    query = head * GROUP + (first_lane + tl.arange(0, LANES)) % GROUP
    dim = tl.arange(0, DIMS)[None, :]
    for index in range(tl.load(counts + KIND) + tl.program_id(1), tl.load(counts + KIND + 1), tl.num_programs(1)):
        work_item = work_items + index * 6
        live = member < tl.load(work_item + 1)
        block_table, begin, end, number = (
            block_tables + tl.load(work_item + 2) + group,
            tl.load(work_item + 3),
            tl.load(work_item + 4),
            tl.load(work_item + 5),
        )
        if SLICES > 1:
            end = tl.where(first_lane < tl.load(work_item + 1) * GROUP, end, begin)
        row = tl.load(members + tl.load(work_item) + tl.where(live, member, 0)).to(tl.int64)
        position, first_partial = tl.load(positions + row), tl.load(first_partials + row)
        last = position if CAUSAL else position + (REACH - 1)  # no item goes past its span
        if last_visible is not None:
            last = tl.load(last_visible + row)
        if END_KEY:
            last = tl.minimum(last, END_KEY - 1)
        if END_KEY > 0 or not CAUSAL:
            end = tl.minimum(end, tl.max(last) + 1)
        if SKIPS_FIRST:  # blocks of keys stay at fixed positions, so a row's result does not depend on its tile
            first = tl.minimum(tl.maximum(position - (REACH - 1), FIRST_KEY), last)
            oldest = tl.min(first)
            begin = tl.where(oldest < end, tl.maximum(begin, oldest // KEYS * KEYS), end)
        seen_by_all = tl.minimum(tl.min(last) + 1, end)
        last = tl.minimum(last, end - 1)[:, None]
        wait_for_previous(PDL)

        q = _vectors(qkv + ROPE_SIZE, row * HEADS + query, SIZE, VALUE_SIZE, DIMS)
        if ROPE_SIZE:
            q_rope = _vectors(qkv, row * HEADS + query, SIZE, ROPE_SIZE, ROPE_DIMS)
        running_max = tl.full((LANES,), _FLOOR, tl.float32)
        running_sum = tl.zeros((LANES,), tl.float32)
        if sinks is not None:  # for a row that is split, the merge counts it
            running_max = tl.where(number < 0, tl.load(sinks + query) * _LOG2_E, running_max)
            running_sum = tl.where(number < 0, 1.0, running_sum)
        total = tl.zeros((LANES, DIMS), tl.float32)
        for start in range(begin, end, KEYS):
            at = start + tl.arange(0, KEYS)
            # Past the end, a block holds stale data that may be NaN, so the last key is read again instead.
            read_at = tl.minimum(at, end - 1)
            if SKIPS_FIRST:  # and likewise before the window, whose blocks may have been reused
                read_at = tl.maximum(read_at, oldest)
            block_id = tl.load(block_table + read_at // BLOCK_SIZE * GROUPS)
            key = _key_index(block_id, read_at % BLOCK_SIZE, head, SIDES, KV, BLOCK_SIZE)
            value = key + (SIDES - 1) * KV * BLOCK_SIZE
            k = _dequantize(_vectors(kv_cache + ROPE_SIZE, key, SIZE, VALUE_SIZE, DIMS), FORMAT, q.dtype)
            v = k if SIDES == 1 else _dequantize(_vectors(kv_cache, value, SIZE, SIZE, DIMS), FORMAT, q.dtype)
            scores = dot(q, tl.trans(k), tl.zeros((LANES, KEYS), tl.float32))
            if ROPE_SIZE:
                k_rope = _dequantize(_vectors(kv_cache, key, SIZE, ROPE_SIZE, ROPE_DIMS), FORMAT, q.dtype)
                scores = dot(q_rope, tl.trans(k_rope), scores)
            if FORMAT != "plain":
                scores *= tl.load(scales + key)[None, :]
            if CAP > 0:
                scores = 2 * CAP / (1 + tl.exp(scores * (-2 / CAP))) - CAP  # CAP * tanh(scores / CAP)
            if bias is not None:
                distance = tl.minimum(tl.maximum(at[None, :] - position[:, None] + DISTANCES // 2, 0), DISTANCES - 1)
                scores += tl.load(bias + query[:, None] * DISTANCES + distance)
            if SKIPS_FIRST:
                scores = tl.where(at[None, :] >= first[:, None], scores, -float("inf"))
            if start + KEYS > seen_by_all:
                scores = tl.where(at[None, :] <= last, scores, -float("inf"))
            new_max = tl.maximum(running_max, tl.max(scores, 1) * scale)
            weights = tl.exp2(scores * scale - new_max[:, None])
            rescale = tl.exp2(running_max - new_max)
            running_max, running_sum = new_max, running_sum * rescale + tl.sum(weights, 1)
            if FORMAT != "plain":
                weights *= tl.load(scales + value)[None, :]
            total = dot(weights.to(q.dtype), v, total * rescale[:, None])

        running_sum = tl.where(running_sum == 0, 1.0, running_sum)  # the item is entirely outside the row's window
        total *= (1 / running_sum)[:, None]
        kept = live[:, None] & (dim < VALUE_SIZE)
        if number < 0:
            tl.store(out + (row * QUERIES + query)[:, None] * VALUE_SIZE + dim, total, kept)
        else:
            partial = partials + ((first_partial + number).to(tl.int64) * QUERIES + query) * (VALUE_SIZE + 4)
            tl.store(partial[:, None] + dim, total, kept)
            tl.store(partial + VALUE_SIZE, running_max + tl.log2(running_sum), live)
    end_after_previous(PDL)


@triton.jit
def _vectors(data, vector, STRIDE: tl.constexpr, SIZE: tl.constexpr, DIMS: tl.constexpr):
    dim = tl.arange(0, DIMS)[None, :]
    at = data + vector[:, None] * STRIDE + dim
    return tl.load(at) if SIZE == DIMS else tl.load(at, dim < SIZE, 0)


@triton.jit
def _merge(
    out, partials, sinks, counts, merges,
    QUERIES: tl.constexpr, VALUE_SIZE: tl.constexpr, DIMS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    launch_dependents(PDL)
    query = tl.program_id(0)
    dim = tl.arange(0, DIMS)
    for index in range(tl.program_id(1), tl.load(counts + 3), tl.num_programs(1)):
        row, first, count = (
            tl.load(merges + index * 3),
            tl.load(merges + index * 3 + 1),
            tl.load(merges + index * 3 + 2),
        )
        wait_for_previous(PDL)
        running_max = tl.full((), _FLOOR, tl.float32)
        running_sum = tl.zeros((), tl.float32)
        if sinks is not None:
            running_max, running_sum = tl.load(sinks + query) * _LOG2_E, running_sum + 1
        total = tl.zeros((DIMS,), tl.float32)
        for start in range(0, count, BLOCK):
            number = start + tl.arange(0, BLOCK)[:, None]
            partial = partials + ((first + number).to(tl.int64) * QUERIES + query) * (VALUE_SIZE + 4)
            logs = tl.load(partial + VALUE_SIZE, number < count, -float("inf"))
            means = tl.load(partial + dim[None, :], (number < count) & (dim[None, :] < VALUE_SIZE), 0)
            new_max = tl.maximum(running_max, tl.max(logs))
            weights, rescale = tl.exp2(logs - new_max), tl.exp2(running_max - new_max)
            running_max, running_sum, total = (
                new_max,
                running_sum * rescale + tl.sum(weights),
                total * rescale + tl.sum(weights * means, 0),
            )
        tl.store(out + (row.to(tl.int64) * QUERIES + query) * VALUE_SIZE + dim, total / running_sum, dim < VALUE_SIZE)
    end_after_previous(PDL)
