"""Row-wise kernels: embeddings, features, norms with fused residuals, FP8 quantization, products, concat, gather."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from octavo.backends.cuda.gpu import FUSED, Gpu
from octavo.backends.cuda.kernels.common import (
    activate,
    dequantize,
    launch_dependents,
    load_groups,
    six_bit_codes,
    to_e4m3,
    wait_for_previous,
)
from octavo.backends.cuda.kernels.matvec import NormWeights
from octavo.backends.cuda.weights import Activations, Matrix
from octavo.models.program import Activation, Concat, Features

_BLOCK = 2048


def embed(
    tokens: torch.Tensor | None,
    sampled: torch.Tensor | None,
    table: Matrix,
    dtype: torch.dtype,
    scale: float = 1.0,
    offset: int = 0,
) -> torch.Tensor:
    """A token `~r` stands for `sampled[r]`. Without tokens, this dequantizes the whole table."""
    out = table.data.new_empty((table.outputs if tokens is None else len(tokens), table.inputs), dtype=dtype)
    _embed[(len(out), triton.cdiv(table.inputs, _BLOCK))](
        out, tokens, sampled, table.data, *table.parts, table.outputs, float(scale),
        OFFSET=offset, BLOCK=_BLOCK, **table.layout, **FUSED,
    )  # fmt: skip
    return out


def place_features(op: Features, x: torch.Tensor | None, features: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """`rows` is `DeviceBatch.feature_rows`."""
    out = features.new_empty((len(rows), op.out.width))
    _place_features[(len(out), triton.cdiv(op.out.width, _BLOCK))](
        out, x, features[:, op.first_column :], rows,
        STRIDE=features.shape[1], WIDTH=op.out.width, ADDS=op.adds, BLOCK=_BLOCK, **FUSED,
    )  # fmt: skip
    return out


def normalize(
    gpu: Gpu,
    x: torch.Tensor,
    norm: NormWeights | None,
    addend: torch.Tensor | None = None,
    *,
    fp8: bool = False,
    groups: int = 1,
    residual: torch.Tensor | None = None,
) -> Activations:
    """residual + norm(x), once the `addend` is added to `x` in place. Without a `norm`, the rows are only quantized."""
    out = Activations(torch.empty_like(x))
    if fp8:
        out = Activations(torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(len(x), dtype=torch.float32))
    width = x.shape[1] // groups
    block = triton.next_power_of_2(width)
    _normalize[(len(x) * groups,)](
        *out, x, addend, residual, *(norm or (None, 0.0, None)), WEIGHT_RUNS=len(norm.weight) // width if norm else 1,
        WIDTH=width, BLOCK=block, num_warps=min(max(block // 512, 1), 16), **gpu.launch_options,
    )  # fmt: skip
    return out


def operand(
    gpu: Gpu, x: torch.Tensor, matrix: Matrix, norm: NormWeights | None = None, addend: torch.Tensor | None = None
) -> Activations:
    """The rows as the matrix's kernels take them, after the `norm` if there is one. FP8 tensor cores need FP8 rows."""
    if matrix.fp8 and gpu.multiplies_fp8(x.dtype):
        return normalize(gpu, x, norm, addend, fp8=True)
    return Activations(matrix.ordered(normalize(gpu, x, norm, addend).data if norm else x))


def multiply(
    gpu: Gpu,
    x: torch.Tensor | None,
    factor: torch.Tensor | float,
    activation: Activation | None = None,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """residual + x * activation(factor). The factor is [rows, x's width], [rows, 1] or one number."""
    out = torch.empty_like(factor if x is None else x)
    tensor, number = (factor, 0.0) if isinstance(factor, torch.Tensor) else (None, float(factor))
    factor_width = tensor.shape[1] if tensor is not None and tensor.ndim == 2 else 0
    block = min(triton.next_power_of_2(out.shape[1]), _BLOCK)
    _multiply[(len(out), triton.cdiv(out.shape[1], block))](
        out, x, tensor, number, residual,
        WIDTH=out.shape[1], FACTOR_WIDTH=factor_width, ACTIVATION=activation or "", BLOCK=block, **gpu.launch_options,
    )  # fmt: skip
    return out


def concat_table(gpu: Gpu, op: Concat) -> torch.Tensor:
    """For each run of the result's columns: which run of which distinct part it is. Runs let the loads be wide."""
    parts = list(dict.fromkeys(op.parts))
    edges = (edge for each in op.columns for edge in ((each.start, len(each)) if each.step == 1 else (1,)))
    run = math.gcd(8, *edges, *(part.width for part in parts))
    sources = [
        column // run * len(parts) + parts.index(part)
        for part, columns in zip(op.parts, op.columns, strict=True)
        for column in columns[::run]
    ]
    return torch.tensor(sources, dtype=torch.int32, device=gpu.device)


def concat(gpu: Gpu, op: Concat, parts: Sequence[torch.Tensor], table: torch.Tensor) -> torch.Tensor:
    """`parts` are the distinct ones, in order."""
    width = op.out.width
    out, run = parts[0].new_empty((len(parts[0]), width)), width // len(table)
    _concat[(len(out), triton.cdiv(width, _BLOCK))](
        out, tuple(parts), table, WIDTHS=tuple(tl.constexpr(part.shape[1]) for part in parts),
        WIDTH=width, RUN=run, BLOCK=_BLOCK // run, **gpu.launch_options,
    )  # fmt: skip
    return out


def gather_rows(gpu: Gpu, out: torch.Tensor, x: torch.Tensor, rows: torch.Tensor) -> None:
    width = x.shape[1]
    _gather_rows[(len(rows), triton.cdiv(width, _BLOCK))](out, x, rows, WIDTH=width, BLOCK=_BLOCK, **gpu.launch_options)


@triton.jit
def _embed(
    out, tokens, sampled, table, groups, super_blocks, high_bits, row_scales, vocab_size, scale, OFFSET: tl.constexpr,
    BLOCK: tl.constexpr, INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, CODE: tl.constexpr,
):  # fmt: skip
    # No PDL here: later kernels read the batch's arrays early, and rely on their copy having ended before this one.
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < INPUTS
    token = row
    if tokens is not None:
        token_id = tl.load(tokens + row)
        if token_id < 0:
            token_id = tl.load(sampled + (-1 - token_id))
        # Failed sampling leaves no token. The engine drops that row's result, but it must read within the table.
        token = tl.minimum(tl.maximum(token_id - OFFSET, 0), vocab_size - 1).to(tl.int64)
    if BITS == 16:
        values = tl.load(table + token * INPUTS + column, inside)
    else:
        PLANE: tl.constexpr = GROUP * BITS // 16
        at = token * (INPUTS * BITS // 16) + column // GROUP * PLANE + column % PLANE
        words, shift = tl.load(table + at, inside, 0), column % GROUP // PLANE * BITS
        group = load_groups(groups, super_blocks, token * (INPUTS // GROUP) + column // GROUP, inside, GROUP)
        if high_bits is None:
            values = dequantize(words, group, shift, BITS, CODE)
        else:
            values = dequantize(six_bit_codes(words, tl.load(high_bits + at, inside, 0), shift), group, 0, 6, CODE)
    if row_scales is not None:
        scale *= tl.load(row_scales + token)
    tl.store(out + row * INPUTS + column, values.to(tl.float32) * scale, inside)


@triton.jit
def _place_features(
    out, x, features, rows, STRIDE: tl.constexpr, WIDTH: tl.constexpr, ADDS: tl.constexpr, BLOCK: tl.constexpr
):
    # No PDL, as in `_embed`: this may be a program's first kernel.
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source, inside = tl.load(rows + row).to(tl.int64) - 1, column < WIDTH
    given = tl.where(inside, source, -1) >= 0
    values = tl.load(features + source * STRIDE + column, given, 0).to(tl.float32)
    if x is not None:
        values += tl.load(x + row * WIDTH + column, inside if ADDS else inside & ~given, 0).to(tl.float32)
    tl.store(out + row * WIDTH + column, values, inside)


@triton.jit
def _normalize(
    out, scales, x, addend, residual, weight, epsilon, bias,
    WEIGHT_RUNS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    launch_dependents(PDL)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    if weight is not None:
        weights = tl.load(weight + tl.program_id(0) % WEIGHT_RUNS * WIDTH + column, inside, 0).to(tl.float32)
    wait_for_previous(PDL)
    stream = tl.load(x + at, inside, 0)
    if addend is not None:
        stream = (stream.to(tl.float32) + tl.load(addend + at, inside, 0).to(tl.float32)).to(stream.dtype)
    values = stream.to(tl.float32)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    if weight is not None:
        values = values * tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon) * weights
    if bias is not None:
        values += tl.load(bias + column, inside, 0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + at, inside, 0).to(tl.float32)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values)), 1e-20) / 448
        tl.store(scales + tl.program_id(0), scale)
        # A matrix's bytes alternate between the halves of a group of 128.
        halves = tl.reshape(to_e4m3(values * (1 / scale)), (BLOCK // 128, 2, 64))
        values = tl.reshape(tl.permute(halves, (0, 2, 1)), (BLOCK,))
    tl.store(out + at, values, inside)
    if addend is not None:
        tl.store(x + at, stream, inside)


@triton.jit
def _multiply(
    out, x, factors, number, residual,
    WIDTH: tl.constexpr, FACTOR_WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    launch_dependents(PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = row * WIDTH + column, column < WIDTH
    wait_for_previous(PDL)
    if factors is None:
        values = number
    elif FACTOR_WIDTH == WIDTH:
        values = activate(tl.load(factors + at, inside, 0).to(tl.float32), ACTIVATION)
    else:
        values = activate(tl.load(factors + row * FACTOR_WIDTH).to(tl.float32), ACTIVATION)
    if x is not None:
        values = tl.load(x + at, inside, 0).to(tl.float32) * values
    if residual is not None:
        values += tl.load(residual + at, inside, 0).to(tl.float32)
    tl.store(out + at, values, inside)


@triton.jit
def _concat(out, parts, table, WIDTHS, WIDTH: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    launch_dependents(PDL)
    row, run = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    lane, inside = tl.arange(0, RUN)[None, :], run < WIDTH // RUN
    source = tl.load(table + run, inside, 0)
    wait_for_previous(PDL)
    for part in tl.static_range(len(parts)):
        own = inside & (source % len(parts) == part)
        values = tl.load(parts[part] + row * WIDTHS[part] + source // len(parts) * RUN + lane, own)
        tl.store(out + row * WIDTH + run * RUN + lane, values, own)


@triton.jit
def _gather_rows(out, x, rows, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    launch_dependents(PDL)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(rows + row).to(tl.int64)
    wait_for_previous(PDL)
    tl.store(out + row * WIDTH + column, tl.load(x + source * WIDTH + column, column < WIDTH), column < WIDTH)
