"""Matrix multiplication for batches of more than one row. `linear` chooses among cuBLAS and two kernels.

`matmul` serves quantized weights, and dense ones with batch invariance. The weights are its left operand, so that they
are dequantized in registers and a small batch needs little padding. Only split-K changes its summation order.

`persistent_matmul` serves large batches on Hopper, with one program per SM and TMA loads. It is as fast as cuBLAS, and
is used for FP8 and for the MLP's gated matmul, where fusing the activation saves writing the step's largest tensor.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from octavo.backends.cuda.gpu import Gpu
from octavo.backends.cuda.kernels import rowwise
from octavo.backends.cuda.kernels.common import (
    INTERPRETED,
    apply_gate,
    dequantize,
    dot,
    launch_dependents,
    load_groups,
    minimum_of,
    scale_of,
    six_bit_codes,
    swizzle,
    wait_for_previous,
    zero_of,
)
from octavo.backends.cuda.layout import DENSE
from octavo.backends.cuda.weights import Activations, Matrix
from octavo.models.program import Activation


class MatmulTile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    splits: int  # split-K, to fill the GPU with a small batch; the splits are summed in order
    warps: int
    stages: int

    def options(self, matrix: Matrix) -> dict[str, Any]:
        """For a kernel that calls `multiply_tile`."""
        # FP8 with a scale for each group is summed group by group.
        step = matrix.group if matrix.kind == "e4m3" else max(math.gcd(self.inputs, matrix.inputs), 64, matrix.group)
        sizes = {"ROWS": self.rows, "OUTPUTS": self.outputs, "STEP": step, "SPLITS": self.splits}
        # Left to itself, ptxas spills in a small tile to stay within 64 or 128 registers.
        registers = 128 if self.rows <= 32 else 255 if self.warps == 4 else None
        return sizes | matrix.layout | {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": registers}


# The batch sizes at which `choose_tile` changes tiles.
ROW_CLASSES = (8, 32, 128, 1024)


def choose_tile(gpu: Gpu, matrix: Matrix, rows: int, dtype: torch.dtype, invariant: bool) -> MatmulTile:
    if gpu.interpreted:  # the interpreter's cost is per program
        return MatmulTile(32, 512, 128, 1 if invariant or rows > 32 else 2, 1, 1)
    if dtype == torch.float32:
        return MatmulTile(16, 32, 64, 1, 4, 2)
    few, some, many, very_many = ROW_CLASSES
    step = 128 if matrix.bits != DENSE and gpu.capability == 90 else 64  # most cards have less shared memory
    if rows > many and gpu.capability != 90:
        return MatmulTile(64, 128, step, 1, 8, 3)
    if rows > many:
        return MatmulTile(256 if rows > very_many and matrix.bits == DENSE else 128, 128, step, 1, 8, 3)
    waves = triton.cdiv(matrix.outputs, 64) // gpu.multiprocessors
    splits = 1 if invariant or waves >= 4 else min(2 if waves else 4, triton.cdiv(matrix.inputs, 128))
    if rows > some:
        return MatmulTile(64, 64, step, splits, 4, 3)
    # On Hopper, a narrower tile would use different instructions than the others.
    min_rows = 16 if invariant or matrix.fp8 else few
    return MatmulTile(min_rows if rows <= few else some, 64, step, splits, 4, 7 if invariant or waves else 4)


def matmul(
    gpu: Gpu,
    x: Activations,
    matrix: Matrix,
    dtype: torch.dtype,
    *,
    bias: torch.Tensor | None = None,
    gate: Activation | None = None,
    invariant: bool = False,
) -> torch.Tensor:
    """With a `gate`, the matrix is gate_proj above up_proj."""
    rows, outputs = len(x.data), matrix.outputs
    tile = choose_tile(gpu, matrix, rows, x.data.dtype, invariant)
    whole = tile.splits == 1
    width = outputs // 2 if gate and whole else outputs
    out = x.data.new_empty((tile.splits, rows, width), dtype=dtype if whole else torch.float32)
    _matmul[(triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.outputs), tile.splits)](
        out, *x, matrix.operand(x), *matrix.parts, bias if whole else None, rows,
        WIDTH=width, GATE=gate if gate and whole else "", BATCH=1, **tile.options(matrix), **gpu.launch_options,
    )  # fmt: skip
    return out[0] if whole else sum_splits(gpu, out, dtype, bias, gate)


def batched_matmul(gpu: Gpu, x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    """`matrix` stacks a dense matrix for each of x's equal runs of columns."""
    batch, tile = x.shape[1] // matrix.inputs, choose_tile(gpu, matrix, len(x), x.dtype, invariant=True)
    out, width = x.new_empty((len(x), matrix.outputs)), matrix.outputs // batch
    _matmul[(triton.cdiv(len(x), tile.rows) * triton.cdiv(width, tile.outputs), 1, batch)](
        out, x, None, matrix.data, *matrix.parts, None, len(x),
        WIDTH=width, GATE="", BATCH=batch, **tile.options(matrix), **gpu.launch_options,
    )  # fmt: skip
    return out


def sum_splits(
    gpu: Gpu, parts: torch.Tensor, dtype: torch.dtype, bias: torch.Tensor | None = None, gate: Activation | None = None
) -> torch.Tensor:
    """Sums [parts, rows, outputs] in order. A `gate` activates each row's first half, and multiplies by its second."""
    splits, rows, width = len(parts), parts.shape[1], parts.shape[2] // (2 if gate else 1)
    out, block = parts.new_empty((rows, width), dtype=dtype), 2048 if splits == 1 else 512
    _sum_splits[(rows * triton.cdiv(width, block),)](
        out, parts, bias, WIDTH=width, SPLITS=splits, GATE=gate or "", BLOCK=block, **gpu.launch_options
    )
    return out


@triton.constexpr_function
def _unpack_ptx(shift, bits, dtype):
    """PTX for two codes at once: set them into a float's mantissa, and then add $2, multiply by $3 and add $4."""
    pair, one, base = ("bf16x2", 0x3F80, 0x4300) if dtype == tl.bfloat16 else ("f16x2", 0x3C00, 0x6400)
    mask, top_bit = 2**bits - 1, ""
    if bits == 8 and dtype == tl.bfloat16:  # the mantissa has 7 bits, so the eighth chooses between -128 and -256
        mask = 0x7F
        top_bit = "lop3.b32 top, field, 0x00800080, 0xc380c380, 0x6a; fma.rn.bf16x2 code, code, one, top;"
    return f"""{{
        .reg .b32 field, code, top, one;
        mov.b32 one, {one * 0x10001};
        shr.b32 field, $1, {shift};
        lop3.b32 code, field, {mask * 0x10001}, {base * 0x10001}, 0xea;
        {top_bit}
        fma.rn.{pair} code, code, one, $2;
        fma.rn.{pair} $0, code, $3, $4;
    }}"""


@triton.constexpr_function
def _unpack_fp4_ptx(shift, dtype):
    """PTX for two codes at once: move them to a float's sign and lowest exponent bits, and multiply by $2."""
    pair, place, rebias = ("bf16x2", 6, 0x7E80) if dtype == tl.bfloat16 else ("f16x2", 9, 0x7400)  # 2**126, 2**14
    return f"""{{
        .reg .b32 field, code, rebias, zero;
        mov.b32 rebias, {rebias * 0x10001};
        mov.b32 zero, 0x80008000;
        shr.b32 field, $1, {shift};
        and.b32 code, field, 0x00070007;
        shl.b32 code, code, {place};
        shl.b32 field, field, 12;
        lop3.b32 code, field, 0x80008000, code, 0xea;
        fma.rn.{pair} code, code, rebias, zero;
        fma.rn.{pair} $0, code, $2, zero;
    }}"""


@triton.jit
def _dequantize_plane(words, group, SHIFT: tl.constexpr, BITS: tl.constexpr, CODE: tl.constexpr, DTYPE: tl.constexpr):
    if INTERPRETED or CODE == "e4m3" or CODE == "e4m3_rows" or tl.float32 == DTYPE:
        weights = dequantize(words, group, SHIFT, BITS, CODE).to(DTYPE)
    elif CODE == "mxfp4" or CODE == "nvfp4":
        scale = scale_of(group, CODE).to(DTYPE)
        weights = tl.inline_asm_elementwise(
            _unpack_fp4_ptx(SHIFT, DTYPE), "=r,r,r", [words, scale], scale.dtype, True, 2
        )
    else:
        scale = scale_of(group, CODE)
        BASE: tl.constexpr = 1024.0 if tl.float16 == DTYPE else 128.0 if BITS < 8 else -128.0  # comes with each code
        if CODE == "k":
            MIDDLE: tl.constexpr = 2 ** (BITS - 1)
            offset, rest = tl.full(scale.shape, -BASE - MIDDLE, DTYPE), (MIDDLE * scale - minimum_of(group)).to(DTYPE)
        else:
            zero = zero_of(group)
            offset = (-BASE - zero).to(DTYPE)
            rest = ((-BASE - zero - offset.to(tl.float32)) * scale).to(DTYPE)  # of a zero point that is no whole number
        weights = tl.inline_asm_elementwise(
            _unpack_ptx(SHIFT, BITS, DTYPE), "=r,r,r,r,r", [words, offset, scale.to(DTYPE), rest], offset.dtype, True, 2
        )
    return weights


@triton.jit
def _plane(words, high, group, SHIFT: tl.constexpr, BITS: tl.constexpr, CODE: tl.constexpr, DTYPE: tl.constexpr):
    if high is None:
        weights = _dequantize_plane(words, group, SHIFT, BITS, CODE, DTYPE)
    else:
        weights = _dequantize_plane(six_bit_codes(words, high, SHIFT), group, 0, 6, CODE, DTYPE)
    return weights


@triton.jit
def _unpack(words, high, groups, BITS: tl.constexpr, CODE: tl.constexpr, DTYPE: tl.constexpr):
    """From words [outputs, groups, words of a group] to weights [outputs, inputs]. No value changes its thread."""
    first = _plane(words, high, groups, 0, BITS, CODE, DTYPE)
    second = _plane(words, high, groups, BITS, BITS, CODE, DTYPE)
    if BITS == 8:
        planes = tl.permute(tl.join(first, second), (0, 1, 3, 2))
    else:
        third = _plane(words, high, groups, 8, BITS, CODE, DTYPE)
        fourth = _plane(words, high, groups, 12, BITS, CODE, DTYPE)
        planes = tl.permute(tl.join(tl.join(first, second), tl.join(third, fourth)), (0, 1, 4, 3, 2))
    return tl.reshape(planes, (words.shape[0], words.shape[1] * words.shape[2] * 16 // BITS))


@triton.jit
def weight_rows(block, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, GATE: tl.constexpr):
    """The matrix's rows for a block of outputs. A gate's row lies 8 before its partner, which is in the same thread."""
    lane = tl.arange(0, OUTPUTS)[:, None]
    if GATE == "":
        source = tl.minimum(block * OUTPUTS + lane, WIDTH - 1)
    else:
        source = tl.minimum(block * (OUTPUTS // 2) + lane // 16 * 8 + lane % 8, WIDTH - 1) + lane // 8 % 2 * WIDTH
    return source.to(tl.int64)


@triton.jit
def gated(total, block, GATE: tl.constexpr):
    """Applies the gate, if there is one, to a tile of `weight_rows`. Also gives the outputs that the result holds."""
    if GATE != "":
        gate, up = tl.split(tl.permute(tl.reshape(total, (total.shape[0] // 16, 2, 8, total.shape[1])), (0, 2, 3, 1)))
        total = tl.reshape(apply_gate(gate, up, GATE), (total.shape[0] // 2, total.shape[1]))
    return total, block * total.shape[0] + tl.arange(0, total.shape[0])[:, None]


@triton.jit
def multiply_tile(
    x, x_scales, row, live, weights, groups, super_blocks, high_bits, row_scales, source, split, STEP: tl.constexpr,
    SPLITS: tl.constexpr, INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, CODE: tl.constexpr,
):  # fmt: skip
    """The matrix's rows `source` [outputs, 1] times the `live` ones of x's rows `row` [1, rows], over one split."""
    PACKED: tl.constexpr = BITS < 16 and x_scales is None
    WORDS: tl.constexpr = STEP * BITS // 16 if PACKED else STEP
    STEPS: tl.constexpr = (INPUTS + STEP - 1) // STEP
    word, column = tl.arange(0, WORDS)[None, :], tl.arange(0, STEP)[:, None]
    weights += source * (INPUTS * WORDS // STEP) + word
    x += row * INPUTS + column
    total = tl.zeros((source.shape[0], row.shape[1]), tl.float32)
    for step in range(split * STEPS // SPLITS, (split + 1) * STEPS // SPLITS):
        if INPUTS % STEP:
            block = tl.load(weights + step * WORDS, step * STEP + word < INPUTS, 0.0)
            values = tl.load(x + step * STEP, (step * STEP + column < INPUTS) & live, 0.0)
        else:
            block, values = tl.load(weights + step * WORDS), tl.load(x + step * STEP, live, 0.0)
        if BITS == 16:
            total = dot(block, values, total)
        elif PACKED:
            GROUPS: tl.constexpr = STEP // GROUP
            at = (source * STEPS + step) * GROUPS + tl.arange(0, GROUPS)[None, :]
            group = load_groups(groups, super_blocks, at, True, GROUP)
            block, high = tl.reshape(block, (source.shape[0], GROUPS, WORDS // GROUPS)), None
            if high_bits is not None:
                high = tl.reshape(tl.load(high_bits + (source * STEPS + step) * WORDS + word), block.shape)
            total = dot(_unpack(block, high, group[:, :, None], BITS, CODE, values.dtype), values, total)
        elif CODE == "e4m3_rows":
            total = dot(block, values, total)
        else:
            scale = scale_of(tl.load(groups + source * STEPS + step), CODE)
            total += scale * dot(block, values, tl.zeros(total.shape, tl.float32))
    if x_scales is not None:
        if CODE == "e4m3_rows":
            total *= scale_of(tl.load(groups + source * (INPUTS // GROUP)), CODE)
        total *= tl.load(x_scales + row, live, 0)
    if row_scales is not None:
        total *= tl.load(row_scales + source)
    return total


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    out, x, x_scales, weights, groups, super_blocks, high_bits, row_scales, bias, rows, WIDTH: tl.constexpr,
    GATE: tl.constexpr, BATCH: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr,
    SPLITS: tl.constexpr, INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, CODE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    launch_dependents(PDL)
    down, block = swizzle(tl.program_id(0), tl.num_programs(0) // tl.cdiv(rows, ROWS), tl.cdiv(rows, ROWS), 8)
    row, split = down * ROWS + tl.arange(0, ROWS)[None, :], tl.program_id(1)
    source = weight_rows(block, WIDTH, OUTPUTS, GATE)
    wait_for_previous(PDL)
    live, row = row < rows, row.to(tl.int64)
    if BATCH > 1:
        row, source = row * BATCH + tl.program_id(2), source + tl.program_id(2) * WIDTH
    total = multiply_tile(
        x, x_scales, row, live, weights, groups, super_blocks, high_bits, row_scales, source, split,
        STEP, SPLITS, INPUTS, BITS, GROUP, CODE,
    )  # fmt: skip
    if bias is not None:
        total += tl.load(bias + source).to(tl.float32)
    result, output = gated(total, block, GATE)
    tl.store(out + (split * rows + row) * WIDTH + output, result, live & (output < WIDTH))


@triton.jit
def _sum_splits(
    out, parts, bias,
    WIDTH: tl.constexpr, SPLITS: tl.constexpr, GATE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    launch_dependents(PDL)
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row, rows = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.num_programs(0) // BLOCKS
    column = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    wait_for_previous(PDL)
    total, up = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        at = parts + (split * rows + row) * (WIDTH if GATE == "" else 2 * WIDTH) + column
        total += tl.load(at, column < WIDTH, 0).to(tl.float32)
        if GATE != "":
            up += tl.load(at + WIDTH, column < WIDTH, 0).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + column, column < WIDTH, 0).to(tl.float32)
    tl.store(out + row * WIDTH + column, total if GATE == "" else apply_gate(total, up, GATE), column < WIDTH)


_MIN_PERSISTENT_ROWS = 1024  # with fewer, too much of the last wave of tiles is idle


class PersistentTile(NamedTuple):
    rows: int
    outputs: int  # of the matrix. The result is stored in halves, since a gate keeps only half
    band: int
    stages: int


_PERSISTENT_TILE = PersistentTile(128, 256, 16, 4)


def can_use_persistent(gpu: Gpu, x: Activations, matrix: Matrix, gate: Activation | None) -> bool:
    dense = gate is not None and matrix.bits == DENSE and x.data.itemsize == 2
    fp8 = x.scales is not None and matrix.kind == "e4m3_rows"
    aligned = matrix.inputs % 8 == 0 and matrix.outputs % 16 == 0
    return gpu.capability == 90 and len(x.data) >= _MIN_PERSISTENT_ROWS and (dense or fp8) and aligned


def persistent_matmul(
    gpu: Gpu, x: Activations, matrix: Matrix, dtype: torch.dtype, bias: torch.Tensor | None, gate: Activation | None
) -> torch.Tensor:
    tile, sides, step = _PERSISTENT_TILE, 2 if gate else 1, 128 // x.data.itemsize
    rows, width = len(x.data), matrix.outputs // sides
    out = x.data.new_empty((rows, width), dtype=dtype)
    _persistent_matmul[(gpu.multiprocessors,)](
        TensorDescriptor.from_tensor(out, [tile.rows, tile.outputs // 2]),
        TensorDescriptor.from_tensor(x.data, [tile.rows, step]), x.scales,
        TensorDescriptor.from_tensor(matrix.operand(x).view(sides, width, -1), [sides, tile.outputs // sides, step]),
        matrix.groups, bias, rows, width, matrix.inputs, tile.rows, tile.outputs, step, tile.band, gate or "",
        num_warps=8, num_stages=tile.stages, **gpu.launch_options,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _persistent_matmul(
    out, x, x_scales, weights, groups, bias, rows, WIDTH: tl.constexpr, INPUTS: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr, BAND: tl.constexpr, GATE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    launch_dependents(PDL)
    KEPT: tl.constexpr = OUTPUTS if GATE == "" else OUTPUTS // 2
    ACROSS: tl.constexpr = (WIDTH + KEPT - 1) // KEPT
    down = tl.cdiv(rows, ROWS)
    wait_for_previous(PDL)
    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=True):
        row, output = swizzle(tile, ACROSS, down, BAND)
        row, output = row * ROWS, output * KEPT
        total = tl.zeros((ROWS, OUTPUTS), tl.float32)
        for start in range(0, INPUTS, STEP):
            total = dot(x.load([row, start]), weights.load([0, output, start]).reshape(OUTPUTS, STEP).T, total)
        lane = tl.arange(0, OUTPUTS)
        source = tl.minimum(output + lane % KEPT, WIDTH - 1) + lane // KEPT * WIDTH
        if x_scales is not None:
            total *= scale_of(tl.load(groups + source * (INPUTS // 128)), "e4m3_rows")[None, :]
            total *= tl.load(x_scales + tl.minimum(row + tl.arange(0, ROWS), rows - 1))[:, None]
        if bias is not None:
            total += tl.load(bias + source).to(tl.float32)[None, :]
        left, right = tl.split(tl.permute(tl.reshape(total, (ROWS, 2, OUTPUTS // 2)), (0, 2, 1)))
        if GATE != "":
            out.store([row, output], apply_gate(left, right, GATE).to(out.dtype))
        else:
            out.store([row, output], left.to(out.dtype))
            out.store([row, output + OUTPUTS // 2], right.to(out.dtype))


def linear(
    gpu: Gpu,
    x: Activations,
    matrix: Matrix,
    dtype: torch.dtype,
    bias: torch.Tensor | None,
    gate: Activation | None,
    invariant: bool,
) -> torch.Tensor:
    """x @ matrix.T + bias, in `dtype`. With a `gate`, the matrix is gate_proj above up_proj."""
    if not invariant:
        # With so many rows, writing the weights out once costs less than dequantizing them in every tile.
        if matrix.bits != DENSE and x.data.dtype == dtype and len(x.data) > ROW_CLASSES[-1]:
            matrix = Matrix(rowwise.embed(None, None, matrix, dtype))
        if can_use_persistent(gpu, x, matrix, gate) and dtype.itemsize == 2:
            return persistent_matmul(gpu, x, matrix, dtype, bias, gate)
        if matrix.bits == DENSE:
            out = _cublas(gpu, x.data, matrix.data, bias, dtype)
            return sum_splits(gpu, out[None], dtype, gate=gate) if gate else out
    return matmul(gpu, x, matrix, dtype, bias=bias, gate=gate, invariant=invariant)


def _cublas(
    gpu: Gpu, x: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    if dtype == x.dtype:
        return torch.nn.functional.linear(x, weights, bias)
    # Only on a GPU does torch give float32 from 16-bit operands.
    out = torch.mm(x, weights.T, out_dtype=dtype) if gpu.real else x.to(dtype) @ weights.T.to(dtype)
    return out if bias is None else out.add_(bias)
