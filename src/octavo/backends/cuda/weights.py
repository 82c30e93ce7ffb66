"""Loads a program's weights onto the GPU: fuses the matrices of each op, and quantizes them to 4 or 8 bits.

A quantized row is split into groups, each with a scale and zero point packed as in `loader/weights.py`. Codes are
packed into 16-bit words by planes: with `w` words in a group, field `j` of word `i` holds the group's code `j * w + i`.
Masking consecutive words therefore gives consecutive codes. FP4 keeps its checkpoint's one byte for a group's scale.

GGUF's K-quants keep their two levels: a group has a byte each for its scale and its minimum, and a super-block has a
float16 factor for each. Codes of 6 bits are packed as 4-bit ones, and a byte beside each word holds their high bits.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from octavo.backends.cuda.gpu import Gpu
from octavo.backends.cuda.layout import DENSE, FusedWeights, count_weights, group_size, vectors_of
from octavo.core.io_utils import progress
from octavo.loader.weights import (
    MAX_GROUP_SIZE,
    MXFP4,
    NVFP4,
    SUPER_BLOCK,
    ZERO_MASK,
    ZERO_STEPS,
    QuantFormat,
    QuantizedWeight,
    WeightSource,
)
from octavo.models.program import Program

_CLIP_RATIOS = {4: (1.0, 0.97, 0.94, 0.91, 0.88, 0.85, 0.81, 0.76, 0.7), 8: (1.0,)}
_CHUNK = 1 << 23  # weights quantized at a time, which bounds the scratch memory


class Activations(NamedTuple):
    """The input of a matmul."""

    data: torch.Tensor
    scales: torch.Tensor | None = None  # float32 for each row, if the data are FP8 in the order of a matrix's bytes


@dataclass(frozen=True, slots=True)
class Matrix:
    data: torch.Tensor  # [outputs, inputs], or int16 words [outputs, inputs * bits / 16]
    groups: torch.Tensor | None = None  # [outputs, groups]: int32, or uint8 for FP4, or int16 for K-quants
    bits: int = DENSE
    # "whole", "fraction" or "e4m3" as in `QuantFormat`; "e4m3_rows" if each row has one scale; "mxfp4", "nvfp4" or "k"
    kind: str = "whole"
    order: torch.Tensor | None = None  # for act-order: the input that each column belongs to
    row_scales: torch.Tensor | None = None  # float32, for NVFP4: each of the fused matrices has its own factor
    super_blocks: torch.Tensor | None = None  # int32 [outputs, super-blocks], for K-quants
    high_bits: torch.Tensor | None = None  # uint8, in the shape of `data`

    @property
    def outputs(self) -> int:
        return self.data.shape[0]

    @property
    def inputs(self) -> int:
        return self.data.shape[1] * 16 // self.bits

    @property
    def group(self) -> int:
        return 0 if self.groups is None else self.inputs // self.groups.shape[1]

    @property
    def fp8(self) -> bool:
        return self.kind.startswith("e4m3")

    @property
    def layout(self) -> dict[str, Any]:
        """The constants that describe the matrix to a kernel."""
        return {"INPUTS": self.inputs, "BITS": self.bits, "GROUP": self.group, "CODE": self.kind}

    @property
    def parts(self) -> tuple[torch.Tensor | None, ...]:
        """What a kernel needs besides the data."""
        return self.groups, self.super_blocks, self.high_bits, self.row_scales

    def operand(self, x: Activations) -> torch.Tensor:
        """The data as the kernel reads it. With FP8 activations, the weights are not dequantized."""
        return self.data if x.scales is None else self.data.view(x.data.dtype)

    def ordered(self, x: torch.Tensor) -> torch.Tensor:
        return x if self.order is None else x.index_select(-1, self.order)


def quantize(dense: torch.Tensor, bits: int) -> Matrix:
    outputs, inputs = dense.shape
    size = group_size(inputs)
    assert size is not None
    words = dense.new_empty((outputs, inputs * bits // 16), dtype=torch.int16)
    groups = dense.new_empty((outputs, inputs // size), dtype=torch.int32)
    step = max(1, _CHUNK // inputs)
    for first in range(0, outputs, step):
        rows = slice(first, first + step)
        weights = dense[rows].float().view(-1, inputs // size, size)
        scale, zero = _search(weights, bits, dense.dtype)
        words[rows] = pack(_codes(weights, scale, zero, bits), bits)
        groups[rows] = (scale.view(torch.int32) | zero.int() * ZERO_STEPS).squeeze(2)
    return Matrix(words, groups, bits)


def quantize_fp8(dense: torch.Tensor) -> Matrix:
    outputs, inputs = dense.shape
    words = dense.new_empty((outputs, inputs // 2), dtype=torch.int16)
    # Round up to the precision in which a group's scale is stored.
    scales = (dense.abs().amax(1, keepdim=True).float().clamp(min=1e-20) / 448).view(
        torch.int32
    ) + ZERO_MASK & ~ZERO_MASK
    step = max(1, _CHUNK // inputs)
    for rows in (slice(first, first + step) for first in range(0, outputs, step)):
        codes = (dense[rows] / scales[rows].view(torch.float32)).to(torch.float8_e4m3fn).view(torch.uint8)
        words[rows] = pack(codes.view(len(codes), -1, MAX_GROUP_SIZE), 8)
    return Matrix(words, scales.repeat(1, inputs // MAX_GROUP_SIZE), 8, "e4m3_rows")


def pack(codes: torch.Tensor, bits: int, dtype: torch.dtype = torch.int16) -> torch.Tensor:
    """From [outputs, groups, codes] to [outputs, words]."""
    planes = codes.to(dtype).view(*codes.shape[:2], 8 * dtype.itemsize // bits, -1)
    shifts = torch.arange(0, 8 * dtype.itemsize, bits, dtype=dtype, device=codes.device)[:, None]
    return (planes << shifts).sum(2, dtype=dtype).flatten(1)


def _codes(weights: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor, bits: int) -> torch.Tensor:
    return (weights / scale).round_().add_(zero).clamp_(0, 2**bits - 1)


def _search(weights: torch.Tensor, bits: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Each group's scale and zero point. Clipping its outliers a little often lowers the squared error."""
    top = 2**bits - 1
    low, high = weights.amin(2, keepdim=True).clamp(max=0), weights.amax(2, keepdim=True).clamp(min=0)
    # Kernels multiply by the scale in the activations' type, so it must be exact there.
    exact = torch.bfloat16 if dtype == torch.float32 else dtype
    clip_ratios = torch.tensor(_CLIP_RATIOS[bits], device=weights.device)
    scales = ((high - low) / top * clip_ratios).clamp(min=2.0**-24).to(exact).float()
    zeros = (top / 2 - (high + low) / 2 / scales).round().clamp(0, top)
    errors = [
        _codes(weights, scale, zero, bits).sub_(zero).mul_(scale).sub_(weights).norm(dim=2, keepdim=True)
        for scale, zero in zip(scales.split(1, 2), zeros.split(1, 2), strict=True)
    ]
    best = torch.cat(errors, 2).argmin(2, keepdim=True)
    return scales.gather(2, best), zeros.gather(2, best)


_PACK_CHUNK_ROWS = 2048  # bounds the scratch memory
_FACTOR_CHUNK = 1 << 18  # likewise, in groups


@dataclass(frozen=True, slots=True)
class CudaWeights:
    matrices: dict[FusedWeights, Matrix]
    vectors: dict[FusedWeights, torch.Tensor]


def load_weights(
    gpu: Gpu,
    program: Program,
    source: WeightSource,
    bits: dict[FusedWeights, int],
    quant_formats: Mapping[FusedWeights, QuantFormat],
    dtype: torch.dtype,
    fp8: bool,
) -> CudaWeights:
    matrices = {}
    with progress(sum(len(stack) for stack in bits), "Loading weights", "tensors") as advance:
        # Largest first: each matrix is loaded in full before it is quantized, and memory is least used at the start.
        for stack in sorted(bits, key=count_weights, reverse=True):
            if stack in quant_formats:
                matrices[stack] = read_quantized(gpu, source, stack, quant_formats[stack])
            elif bits[stack] == DENSE:
                matrices[stack] = Matrix(_read(gpu, source, stack, dtype))
            elif fp8:
                matrices[stack] = quantize_fp8(_read(gpu, source, stack, dtype))
            else:
                matrices[stack] = quantize(_read(gpu, source, stack, dtype), bits[stack])
            advance(len(stack))
    wanted = dict(vector for op in program.ops for vector in vectors_of(op) if vector[0])
    vectors = {stack: _read(gpu, source, stack, torch.float32 if wide else dtype) for stack, wide in wanted.items()}
    return CudaWeights(matrices, vectors)


def _read(gpu: Gpu, source: WeightSource, stack: FusedWeights, dtype: torch.dtype) -> torch.Tensor:
    heights = [weight.shape[0] for weight in stack]
    fused = torch.empty((sum(heights), *stack[0].shape[1:]), dtype=dtype, device=gpu.device)
    for weight, part in zip(stack, torch.split(fused, heights), strict=True):
        tensor = source.read(weight.name, weight.shape)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # it is only read
            part.copy_(torch.from_numpy(tensor.data).view(getattr(torch, tensor.dtype)))
    return fused


def empty_matrix(gpu: Gpu, stack: FusedWeights, quant_format: QuantFormat) -> Matrix:
    outputs, inputs = sum(weight.shape[0] for weight in stack), stack[0].shape[1]
    if quant_format.k_quant:
        words = torch.empty((outputs, inputs // 4), dtype=torch.int16, device=gpu.device)
        matrix = Matrix(words, words.new_empty((outputs, inputs // quant_format.group)), 4, "k")
        super_blocks = words.new_empty((outputs, inputs // SUPER_BLOCK), dtype=torch.int32)
        high_bits = torch.empty_like(words, dtype=torch.uint8) if quant_format.bits > 4 else None
        return replace(matrix, super_blocks=super_blocks, high_bits=high_bits)
    kind = {MXFP4: "mxfp4", NVFP4: "nvfp4"}.get(quant_format, quant_format.kind)
    words = torch.empty((outputs, inputs * quant_format.bits // 16), dtype=torch.int16, device=gpu.device)
    group_type = torch.uint8 if quant_format.kind == "e2m1" else torch.int32
    groups = words.new_empty((outputs, inputs // quant_format.group), dtype=group_type)
    order = None if quant_format.columns is None else torch.tensor(quant_format.columns, device=gpu.device)
    row_scales = words.new_empty(outputs, dtype=torch.float32) if kind == "nvfp4" else None
    return Matrix(words, groups, quant_format.bits, kind, order, row_scales)


def read_quantized(gpu: Gpu, source: WeightSource, stack: FusedWeights, quant_format: QuantFormat) -> Matrix:
    matrix, done = empty_matrix(gpu, stack, quant_format), 0
    assert matrix.groups is not None
    for whole in (source.read_quantized(weight.name) for weight in stack):
        for part in (whole[first : first + _PACK_CHUNK_ROWS] for first in range(0, len(whole.codes), _PACK_CHUNK_ROWS)):
            rows, done = slice(done, done + len(part.codes)), done + len(part.codes)
            codes = torch.tensor(part.codes, device=gpu.device).view(len(part.codes), -1, quant_format.group)
            if quant_format.k_quant:
                _store_k_quants(matrix, rows, codes, part)
                continue
            matrix.data[rows] = pack(codes, quant_format.bits)
            words = torch.tensor(part.words.repeat(part.quant_format.group // quant_format.group, 1), device=gpu.device)
            if matrix.row_scales is not None:
                words = words.view(torch.float32).to(torch.float8_e4m3fn).view(torch.uint8)
                matrix.row_scales[rows] = whole.scale
            matrix.groups[rows] = words >> 23 if matrix.kind == "mxfp4" else words
    one_scale = matrix.kind == "e4m3" and bool((matrix.groups == matrix.groups[:, :1]).all())
    return replace(matrix, kind="e4m3_rows") if one_scale else matrix


def _store_k_quants(matrix: Matrix, rows: slice, codes: torch.Tensor, part: QuantizedWeight) -> None:
    assert matrix.groups is not None and matrix.super_blocks is not None
    words = torch.tensor(part.words, device=codes.device).view(-1, SUPER_BLOCK // matrix.group)
    scales = (words & ~ZERO_MASK).view(torch.float32)
    minimums = scales * (words & ZERO_MASK) / ZERO_STEPS
    if matrix.high_bits is not None:
        unused = 6 - part.quant_format.bits  # the kernels are most precise for codes around the middle of their range
        codes, scales = codes << unused, scales / 2**unused
        matrix.high_bits[rows] = pack(codes >> 4, 2, torch.uint8)
    matrix.data[rows] = pack(codes & 15, 4)
    chunks = torch.split(torch.stack([scales, minimums], 2), _FACTOR_CHUNK // words.shape[1])
    factors, multiples = (torch.cat(each) for each in zip(*map(_common_factors, chunks), strict=True))
    matrix.super_blocks[rows] = factors.view(len(codes), -1).view(torch.int32)
    matrix.groups[rows] = multiples.view(len(codes), -1).view(torch.int16)


def _common_factors(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Finds the file's factors again: `values` [super-blocks, groups, 2] are a float16 / 128 times int8 multiples."""
    largest = values.gather(1, values.abs().argmax(1, keepdim=True))
    # Whatever multiple the largest value was in the file, one of these is a multiple of that.
    counts = torch.arange(-128, -64, device=values.device)[:, None, None, None]
    factors = (largest * 128 / counts).half()
    steps = factors.float() / 128
    multiples = (values / steps).nan_to_num_(0).round_().clamp_(-128, 127)
    best = (multiples * steps).sub_(values).abs_().amax(2, keepdim=True).argmin(0, keepdim=True)
    return factors.gather(0, best)[0], multiples.gather(0, best.expand(1, *values.shape))[0].to(torch.int8)
