"""Mixture of experts (MoE), and the grouped matmul that it shares with LoRA.

An assignment is one row's use of one expert or adapter, numbered `row * top_k + rank`. Assignments are sorted by
matrix on the GPU, so only the chosen matrices are read. Grids depend only on the number of rows, as CUDA graphs need.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octavo.backends.cuda.gpu import Gpu
from octavo.backends.cuda.kernels.common import activate, launch_dependents, sigmoid, wait_for_previous
from octavo.backends.cuda.kernels.matmul import ROW_CLASSES, MatmulTile, gated, multiply_tile, sum_splits, weight_rows
from octavo.backends.cuda.kernels.rowwise import operand
from octavo.backends.cuda.layout import DENSE
from octavo.backends.cuda.weights import Activations, Matrix
from octavo.models.program import Activation, MoE, Routing


class SortedAssignments(NamedTuple):
    counts: torch.Tensor  # assignments per matrix
    assignments: torch.Tensor  # [matrices, rows]
    total: int  # assignments, including those of no matrix


def sort_assignments(gpu: Gpu, topk_ids: torch.Tensor, matrices: int) -> SortedAssignments:
    """`topk_ids` is [rows, top_k]: distinct matrices, or -1 for none."""
    groups = SortedAssignments(
        topk_ids.new_empty(matrices), topk_ids.new_empty((matrices, len(topk_ids))), topk_ids.numel()
    )
    ranks = triton.next_power_of_2(topk_ids.shape[1])
    _sort_assignments[(matrices,)](
        groups.counts, groups.assignments, topk_ids, len(topk_ids),
        TOP_K=topk_ids.shape[1], RANKS=ranks, BLOCK=min(1024, 8192 // ranks), num_warps=8, **gpu.launch_options,
    )  # fmt: skip
    return groups


def choose_tile(gpu: Gpu, matrix: Matrix, groups: SortedAssignments, dtype: torch.dtype) -> MatmulTile:
    if gpu.interpreted:
        return MatmulTile(16, 512, 128, 1, 1, 1)
    if dtype == torch.float32:
        return MatmulTile(16, 32, 64, 1, 4, 2)
    step = 128 if matrix.bits != DENSE and gpu.capability == 90 else 64
    return (
        MatmulTile(16, 64, step, 1, 4, 5)
        if groups.assignments.shape[1] <= ROW_CLASSES[2]
        else MatmulTile(64, 128, step, 1, 8, 3)
    )


def grouped_matmul(
    gpu: Gpu,
    x: Activations,
    matrix: Matrix,
    groups: SortedAssignments,
    dtype: torch.dtype,
    *,
    bias: torch.Tensor | None = None,
    gate: Activation | None = None,
    activation: Activation | None = None,
    splits: int = 1,
    add_to: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return a row for each assignment. `matrix` stacks all matrices. `x` has a row per token or per assignment."""
    matrices, rows = groups.assignments.shape
    outputs, tile = matrix.outputs // matrices, choose_tile(gpu, matrix, groups, x.data.dtype)._replace(splits=splits)
    width, across = outputs // 2 if gate else outputs, triton.cdiv(outputs, tile.outputs)
    shape, kept = (splits, groups.total, width), dtype if splits == 1 else torch.float32
    out = x.data.new_empty(shape, dtype=kept) if add_to is None else add_to[None]
    max_tiles = min(groups.total, groups.total // tile.rows + matrices)
    _grouped_matmul[(max_tiles * across, splits)](
        out, *x, matrix.operand(x), *matrix.parts, bias, *groups, rows,
        MATRICES=matrices, BLOCK=triton.next_power_of_2(matrices), PER_ROW=groups.total // len(x.data),
        WIDTH=width, ACROSS=across, GATE=gate or "", ACTIVATION=activation or "", ADD=add_to is not None,
        **tile.options(matrix), **gpu.launch_options,
    )  # fmt: skip
    return out[0] if splits == 1 else sum_splits(gpu, out, dtype)


@triton.jit(do_not_specialize=["rows"])
def _sort_assignments(
    counts,
    assignments,
    topk_ids,
    rows,
    TOP_K: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    launch_dependents(PDL)
    matrix, count, rank = tl.program_id(0), 0, tl.arange(0, RANKS)[None, :]
    wait_for_previous(PDL)
    for start in range(0, rows, BLOCK):
        row = start + tl.arange(0, BLOCK)[:, None]
        own = tl.load(topk_ids + row * TOP_K + rank, (row < rows) & (rank < TOP_K), -1) == matrix
        assignment = tl.max(tl.where(own, row * TOP_K + rank, -1), 1)
        found = (assignment >= 0).to(tl.int32)
        tl.store(assignments + matrix * rows + count + tl.cumsum(found, 0) - 1, assignment, assignment >= 0)
        count += tl.sum(found)
    tl.store(counts + matrix, count)


@triton.jit(do_not_specialize=["total_assignments", "rows"])
def _grouped_matmul(
    out, x, x_scales, weights, groups, super_blocks, high_bits, row_scales, bias, counts, assignments,
    total_assignments, rows,
    MATRICES: tl.constexpr, BLOCK: tl.constexpr, PER_ROW: tl.constexpr, WIDTH: tl.constexpr, ACROSS: tl.constexpr,
    GATE: tl.constexpr, ACTIVATION: tl.constexpr, ADD: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr,
    STEP: tl.constexpr, SPLITS: tl.constexpr, INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    CODE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    launch_dependents(PDL)
    wait_for_previous(PDL)
    # Neighbouring programs share their rows, and then their matrix, so that both are read from the cache.
    tile, block, split = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS, tl.program_id(1)
    every = tl.arange(0, BLOCK)
    sizes = tl.load(counts + every, every < MATRICES, 0)
    tiles = tl.cdiv(sizes, ROWS)
    earlier = tl.cumsum(tiles, 0) <= tile
    matrix = tl.sum(earlier.to(tl.int32))
    if matrix < MATRICES:
        place = (tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)[None, :]
        live = place < tl.load(counts + matrix)
        assignment = tl.load(assignments + matrix * rows + place, live, 0).to(tl.int64)
        source = matrix.to(tl.int64) * (WIDTH if GATE == "" else 2 * WIDTH) + weight_rows(block, WIDTH, OUTPUTS, GATE)
        total = multiply_tile(
            x, x_scales, assignment // PER_ROW, live, weights, groups, super_blocks, high_bits, row_scales, source,
            split, STEP, SPLITS, INPUTS, BITS, GROUP, CODE,
        )  # fmt: skip
        if bias is not None:
            total += tl.load(bias + source).to(tl.float32)
        result, output = gated(activate(total, ACTIVATION), block, GATE)
        at, inside = out + (split * total_assignments + assignment) * WIDTH + output, live & (output < WIDTH)
        tl.store(at, result + tl.load(at, inside, 0).to(tl.float32) if ADD else result, inside)


_BLOCK = 1024


class Experts(NamedTuple):
    """Each holds all experts, one after another. In `up`, an expert's gate_proj, if any, is above its up_proj."""

    up: Matrix
    down: Matrix
    up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    score_bias: torch.Tensor | None = None
    scales: torch.Tensor | None = None


def fused_moe(
    gpu: Gpu, op: MoE, x: torch.Tensor, router_logits: torch.Tensor, residual: torch.Tensor | None, experts: Experts
) -> torch.Tensor:
    (rows, width), up, down = x.shape, experts.up, experts.down
    topk_ids, topk_weights = route(gpu, op.routing, router_logits, experts.score_bias, experts.scales)
    groups = sort_assignments(gpu, topk_ids, router_logits.shape[1])
    activation = {"gate" if op.gates else "activation": op.activation}
    hidden = grouped_matmul(gpu, operand(gpu, x, up), up, groups, x.dtype, bias=experts.up_bias, **activation)
    results = grouped_matmul(gpu, operand(gpu, hidden, down), down, groups, x.dtype, bias=experts.down_bias)
    out = torch.empty_like(x)
    _combine[(rows, triton.cdiv(width, _BLOCK))](
        out, residual, results, topk_weights, WIDTH=width, TOP_K=op.routing.top_k, BLOCK=_BLOCK, **gpu.launch_options
    )
    return out


def route(
    gpu: Gpu, routing: Routing, logits: torch.Tensor, score_bias: torch.Tensor | None, scales: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's experts and their weights, as [rows, top_k]."""
    topk_ids = logits.new_empty((len(logits), routing.top_k), dtype=torch.int32)
    topk_weights, size = torch.empty_like(topk_ids, dtype=torch.float32), logits.shape[1] // routing.num_groups
    group_block, block = triton.next_power_of_2(routing.num_groups), triton.next_power_of_2(size)
    _route[(len(logits),)](
        topk_ids, topk_weights, logits, score_bias, scales, float(routing.scale),
        GROUPS=routing.num_groups, SIZE=size, GROUP_BLOCK=group_block, BLOCK=block, TOP_GROUPS=routing.top_groups,
        TOP_K=routing.top_k, SCORING=routing.scoring, RENORMALIZE=routing.renormalize,
        num_warps=triton.cdiv(group_block * block, 512), **gpu.launch_options,
    )  # fmt: skip
    return topk_ids, topk_weights


@triton.jit
def _in_top_groups(keys, TOP_GROUPS: tl.constexpr):
    """Whether each row of `keys` is among those whose two best sum highest. The first wins a tie."""
    lane, group = tl.arange(0, keys.shape[1])[None, :], tl.arange(0, keys.shape[0])
    best, place = tl.max(keys, 1, return_indices=True)
    if keys.shape[1] > 1:
        best += tl.max(tl.where(lane == place[:, None], -float("inf"), keys), 1)
    ahead = (best[None, :] > best[:, None]) | (best[None, :] == best[:, None]) & (group[None, :] < group[:, None])
    return tl.sum(ahead.to(tl.int32), 1, keep_dims=True) < TOP_GROUPS


@triton.jit
def _route(
    topk_ids, topk_weights, router_logits, score_bias, scales, scale, GROUPS: tl.constexpr, SIZE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr, BLOCK: tl.constexpr, TOP_GROUPS: tl.constexpr, TOP_K: tl.constexpr,
    SCORING: tl.constexpr, RENORMALIZE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    launch_dependents(PDL)
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, GROUP_BLOCK * BLOCK)
    expert, inside = lane // BLOCK * SIZE + lane % BLOCK, (lane // BLOCK < GROUPS) & (lane % BLOCK < SIZE)
    wait_for_previous(PDL)
    logits = tl.load(router_logits + row * (GROUPS * SIZE) + expert, inside, -float("inf")).to(tl.float32)
    if SCORING == "softmax":
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    else:
        scores = sigmoid(logits)
    keys = scores if score_bias is None else scores + tl.load(score_bias + expert, inside, 0)
    # Padding rows may hold NaN, and must still choose distinct, valid experts.
    keys = tl.where(inside, tl.where(keys > -1e30, keys, -1e30), -float("inf"))
    if TOP_GROUPS < GROUPS:
        grouped = tl.reshape(keys, (GROUP_BLOCK, BLOCK))
        keys = tl.reshape(
            tl.where(_in_top_groups(grouped, TOP_GROUPS), grouped, tl.minimum(grouped, -2e30)), keys.shape
        )
    ranks = tl.full(keys.shape, TOP_K, tl.int32)
    for rank in tl.static_range(TOP_K):
        best = lane == tl.argmax(keys, 0)
        ranks, keys = tl.where(best, rank, ranks), tl.where(best, -float("inf"), keys)
    chosen = ranks < TOP_K
    if RENORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    if scales is not None:
        scores *= tl.load(scales + expert, inside, 0)
    tl.store(topk_ids + row * TOP_K + ranks, expert, chosen)
    tl.store(topk_weights + row * TOP_K + ranks, scores * scale, chosen)


@triton.jit
def _combine(
    out, residual, results, topk_weights,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    launch_dependents(PDL)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_previous(PDL)
    total = tl.zeros((BLOCK,), tl.float32)
    if residual is not None:
        total = tl.load(residual + row * WIDTH + column, column < WIDTH).to(tl.float32)
    for rank in tl.static_range(TOP_K):
        assignment = row * TOP_K + rank
        total += tl.load(topk_weights + assignment) * tl.load(results + assignment * WIDTH + column, column < WIDTH).to(
            tl.float32
        )
    tl.store(out + row * WIDTH + column, total, column < WIDTH)
