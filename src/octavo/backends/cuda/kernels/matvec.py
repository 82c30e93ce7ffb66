"""Matrix-vector product for a batch of one token, fused with the norm before it and any elementwise ops after.

This is nearly all of a single request's decode step, and it is memory bound. A program streams a few of the matrix's
rows into registers, and starts loading them before the previous kernel has ended.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octavo.backends.cuda.gpu import Gpu
from octavo.backends.cuda.kernels.common import (
    activate,
    apply_gate,
    launch_dependents,
    load_groups,
    minimum_of,
    scale_of,
    wait_for_previous,
    zero_of,
)
from octavo.backends.cuda.layout import DENSE
from octavo.backends.cuda.weights import Matrix
from octavo.models.program import Activation


class NormWeights(NamedTuple):
    weight: torch.Tensor
    epsilon: float
    bias: torch.Tensor | None = None  # makes it a LayerNorm, which `matvec` does not take


class MatvecTile(NamedTuple):
    outputs: int
    chunks: int  # of 8 words, across a row
    warps: int


def choose_tile(gpu: Gpu, matrix: Matrix) -> MatvecTile:
    chunks = triton.next_power_of_2(triton.cdiv(matrix.data.shape[1], 8))
    if gpu.interpreted:
        return MatvecTile(128, min(chunks, 16), 1)  # the interpreter's cost is per program
    if matrix.bits == DENSE or matrix.high_bits is not None:  # more steps of 6-bit codes would spill registers
        outputs, max_chunks = 4, 256
    else:  # a tall matrix has programs to spare, so each can spread its work on the inputs over more rows
        outputs, max_chunks = (8, 32 * matrix.bits) if matrix.outputs > matrix.inputs else (4, 16 * matrix.bits)
    chunks = min(max(chunks, 32), max_chunks)
    return MatvecTile(outputs, chunks, chunks // 32)


def matvec(
    gpu: Gpu,
    x: torch.Tensor,
    matrix: Matrix,
    *,
    norm: NormWeights | None = None,
    gate: Activation | None = None,
    bias: torch.Tensor | None = None,
    activation: Activation | None = None,
    residual: torch.Tensor | None = None,
    factor: torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """residual + factor * activation(norm(x) @ matrix.T + bias). With a `gate`, it is gate_proj above up_proj."""
    tile = choose_tile(gpu, matrix)
    out = x.new_empty((1, matrix.outputs // (2 if gate else 1)), dtype=dtype)
    norm_weight, epsilon = (matrix.ordered(norm.weight), norm.epsilon) if norm else (None, 0.0)
    _matvec[(triton.cdiv(matrix.outputs, tile.outputs),)](
        out, matrix.ordered(x), norm_weight, matrix.data, *matrix.parts, bias, residual, factor,
        epsilon, WIDTH=out.shape[1], GATE=gate or "", ACTIVATION=activation or "", OUTPUTS=tile.outputs,
        CHUNKS=tile.chunks, num_warps=tile.warps, **matrix.layout, **gpu.launch_options,
    )  # fmt: skip
    return out


@triton.jit
def _rows(lane, WIDTH: tl.constexpr, KEPT: tl.constexpr):
    """The program's rows of the matrix. If there are twice as many as it keeps, the gate's come first."""
    row = tl.program_id(0) * KEPT + lane % KEPT
    if WIDTH % KEPT:
        row = tl.minimum(row, WIDTH - 1)
    return (row + lane // KEPT * WIDTH).to(tl.int64)


@triton.jit
def _fetch(
    weights, groups, super_blocks, high_bits, step, WIDTH: tl.constexpr, KEPT: tl.constexpr, OUTPUTS: tl.constexpr,
    CHUNKS: tl.constexpr, INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """A thread gets one chunk of each row, and a scale and zero point for each `RUN` of its words."""
    WORDS: tl.constexpr = INPUTS * BITS // 16
    word = step * CHUNKS * 8 + tl.arange(0, CHUNKS * 8)[None, :]
    row = _rows(tl.arange(0, OUTPUTS)[:, None], WIDTH, KEPT)
    at = weights + row * WORDS + word
    if RUN < 8:  # a wider load would give a thread other weights than inputs, and a trip through shared memory
        at = tl.max_contiguous(at, [1, RUN])
    words = tl.load(at, word < WORDS, 0, eviction_policy="evict_first")
    group, high = 0, 0
    if high_bits is not None:
        at = tl.max_contiguous(high_bits + row * WORDS + word, [1, RUN])
        high = tl.load(at, word < WORDS, 0, eviction_policy="evict_first")
    if BITS < 16:
        RUNS: tl.constexpr = CHUNKS * 8 // RUN
        flat = tl.arange(0, OUTPUTS * RUNS)  # loaded in two dimensions or as vectors, these would go to other threads
        run = step * RUNS + flat % RUNS
        at = _rows(flat // RUNS, WIDTH, KEPT) * (INPUTS // GROUP) + run // (GROUP * BITS // 16 // RUN)
        group = load_groups(groups, super_blocks, tl.max_contiguous(at, 1), run * RUN < WORDS, GROUP)
        group = tl.reshape(group, (OUTPUTS, RUNS))
    return words, high, group


@triton.jit
def _sums(x, RUN: tl.constexpr):
    return tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // RUN, RUN)), 2)


@triton.jit
def _inputs(x, norm_weight, column, squares, INPUTS: tl.constexpr):
    values = tl.load(x + column, column < INPUTS, 0).to(tl.float32)
    if norm_weight is not None:
        squares += values * values
        values *= tl.load(norm_weight + column, column < INPUTS, 0).to(tl.float32)
    return values, squares


@triton.jit
def _matvec(
    out, x, norm_weight, weights, groups, super_blocks, high_bits, row_scales, bias, residual, factor, epsilon,
    WIDTH: tl.constexpr, GATE: tl.constexpr, ACTIVATION: tl.constexpr, OUTPUTS: tl.constexpr, CHUNKS: tl.constexpr,
    INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, CODE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    launch_dependents(PDL)
    KEPT: tl.constexpr = OUTPUTS // 2 if GATE != "" else OUTPUTS
    STEPS: tl.constexpr = (INPUTS * BITS // 16 + CHUNKS * 8 - 1) // (CHUNKS * 8)
    PLANE: tl.constexpr = GROUP * BITS // 16
    RUN: tl.constexpr = PLANE if BITS < 16 and PLANE < 8 else 8  # words of a chunk that lie in one group
    fetched = _fetch(
        weights, groups, super_blocks, high_bits, 0, WIDTH, KEPT, OUTPUTS, CHUNKS, INPUTS, BITS, GROUP, RUN
    )
    wait_for_previous(PDL)

    total = tl.zeros((OUTPUTS, CHUNKS * 8 // RUN), tl.float32)
    squares = tl.zeros((1, CHUNKS * 8), tl.float32)
    for step in tl.static_range(STEPS):
        words, high, group = fetched
        if step + 1 < STEPS:
            fetched = _fetch(
                weights,
                groups,
                super_blocks,
                high_bits,
                step + 1,
                WIDTH,
                KEPT,
                OUTPUTS,
                CHUNKS,
                INPUTS,
                BITS,
                GROUP,
                RUN,
            )
        word = step * CHUNKS * 8 + tl.arange(0, CHUNKS * 8)[None, :]
        if BITS == 16:
            values, squares = _inputs(x, norm_weight, word, squares, INPUTS)
            total += _sums(words.to(tl.float32) * values, RUN)
        else:
            column = word // PLANE * GROUP + word % PLANE
            fields = words.to(tl.uint16, bitcast=True).to(tl.uint32)
            products = tl.zeros((OUTPUTS, CHUNKS * 8), tl.float32)
            sums = tl.zeros((1, CHUNKS * 8), tl.float32)
            for shift in tl.static_range(0, 16, BITS):
                values, squares = _inputs(x, norm_weight, column + shift // BITS * PLANE, squares, INPUTS)
                if CODE == "e4m3" or CODE == "e4m3_rows":
                    # Moved to a float32's sign and low exponent bits, a code is its value over 2**120.
                    signed = (fields << (24 - shift)).to(tl.int32, bitcast=True) >> 4
                    products += (signed & -0x78100000).to(tl.float32, bitcast=True) * (values * 2.0**61)
                elif CODE == "mxfp4" or CODE == "nvfp4":  # likewise, over 2**126
                    signed = (fields << (28 - shift)).to(tl.int32, bitcast=True) >> 6
                    products += (signed & -0x7E400000).to(tl.float32, bitcast=True) * (values * 2.0**67)
                else:
                    # Masked where it lies and read as a float, a code is the subnormal code * 2**(shift - 149).
                    # So a weight costs one AND and one multiply-add, and the powers of two go to the inputs.
                    codes = (fields & ((2**BITS - 1) << shift)).to(tl.float32, bitcast=True)
                    products += codes * (values * (2.0**90 / 2**shift))
                    sums += values
                    if high_bits is not None:
                        codes = (high.to(tl.uint32) & (3 << shift // 2)).to(tl.float32, bitcast=True)
                        products += codes * (values * (2.0**94 / 2 ** (shift // 2)))
            products = _sums(products, RUN) * 2.0**59
            if CODE == "whole" or CODE == "fraction":
                products -= zero_of(group) * _sums(sums, RUN)
            if CODE == "k":
                total -= minimum_of(group) * _sums(sums, RUN)
            total += scale_of(group, CODE) * products

    result = tl.sum(total, 1)
    if row_scales is not None:
        result *= tl.load(row_scales + _rows(tl.arange(0, OUTPUTS), WIDTH, KEPT))
    if norm_weight is not None:
        result *= tl.rsqrt(tl.sum(tl.sum(squares, 1)) / INPUTS + epsilon)
    if GATE != "":
        gate, up = tl.split(tl.trans(tl.reshape(result, (2, KEPT))))
        result = apply_gate(gate, up, GATE)
    kept = tl.program_id(0) * KEPT + tl.arange(0, KEPT)
    if bias is not None:
        result += tl.load(bias + kept, kept < WIDTH).to(tl.float32)
    result = activate(result, ACTIVATION)
    if factor is not None:
        result *= tl.load(factor + kept, kept < WIDTH).to(tl.float32)
    if residual is not None:
        result += tl.load(residual + kept, kept < WIDTH).to(tl.float32)
    tl.store(out + kept, result, kept < WIDTH)
