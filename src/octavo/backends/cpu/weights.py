"""Chooses the format of each matrix and of the KV cache, and lays out the packed weights in memory."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from octavo.backends.cpu import _native
from octavo.backends.cpu._native import CacheFormat, WeightFormat
from octavo.backends.cpu.fusion import FusedOp, Matmul, MatmulPart, matmuls_of
from octavo.config.settings import EngineSettings
from octavo.core.batch import Floats
from octavo.core.errors import StartupError
from octavo.loader.weights import QuantFormat, WeightSource, describe_formats
from octavo.models.program import Attention

logger = logging.getLogger(__name__)

_INT4_BITS = 4.25  # 4 bits per weight, and one byte per group of 32
_MAX_MEAN_BITS = 4.97  # 5 with the scales
ROTATED = (WeightFormat.int8, WeightFormat.int4)  # formats that are quantized after a Hadamard rotation
_ACTIVATIONS = {"e4m3": "float32", "e2m1": "int8"}  # for a checkpoint's own codes; integer ones take int16
_CACHE_NAMES = {CacheFormat.int16: "16-bit", CacheFormat.int8: "int8"}


@dataclass(frozen=True)
class CpuPrecision:
    weights: dict[MatmulPart, WeightFormat]
    quant_formats: dict[MatmulPart, QuantFormat]  # for the parts that keep the checkpoint's quantization
    cache: CacheFormat
    description: str

    @property
    def rotated(self) -> bool:
        return any(format in ROTATED for format in self.weights.values())


def choose_precision(settings: EngineSettings, ops: Sequence[FusedOp], source: WeightSource) -> CpuPrecision:
    """--quantization int8 and int4 apply to every matrix, even to one that is already quantized."""
    exact = {part: WeightFormat.float32 for op in matmuls_of(ops) if op.exact for part in op.parts}
    parts = [part for op in matmuls_of(ops) if not op.exact for part in op.parts]
    quant_formats = {
        part: quant_format
        for part in parts
        if not settings.quantization and (quant_format := _stored_format(part, source))
    }
    unquantized = _unquantized_type(settings)
    cache = _cache_format(settings, unquantized)
    if settings.quantization == "int4":
        weights, bits = _int4_formats(parts, ops)
        matmuls = f"int4 weights ({bits:.2f} bits on average), int8 activations"
    else:
        # A CPU has no FP8 arithmetic, and int8 has the same size and is more accurate.
        name = "int8" if settings.quantization else unquantized or "int8"
        weights, matmuls = dict.fromkeys(parts, WeightFormat[name]), f"{name} weights, {name} activations"
        if quant_formats:
            activations = " and ".join(
                sorted({_ACTIVATIONS.get(each.kind, "int16") for each in quant_formats.values()})
            )
            others = f" ({name} where it has none)" * (len(quant_formats) < len(parts))
            stored = describe_formats(quant_formats.values())
            matmuls = f"the checkpoint's {stored} weights{others}, {activations} activations"
    weights |= exact | {part: _native_format(quant_format) for part, quant_format in quant_formats.items()}
    description = f"{matmuls}, {_CACHE_NAMES.get(cache, cache.name)} KV"
    return CpuPrecision(weights, quant_formats, cache, description)


def _stored_format(part: MatmulPart, source: WeightSource) -> QuantFormat | None:
    quant_format = source.quant_format(part.weight.name)
    if part.up and source.quant_format(part.up.name) != quant_format:
        raise StartupError(
            f"{part.weight.name} and {part.up.name} are quantized in different ways, but are fused into one matmul: "
            "add --quantization int8, which requantizes both"
        )
    return quant_format


def _native_format(quant_format: QuantFormat) -> WeightFormat:
    if quant_format.kind in ("e4m3", "e2m1"):
        return WeightFormat[quant_format.kind]
    return WeightFormat[f"grouped{quant_format.bits + quant_format.bits % 2}"]


def _unquantized_type(settings: EngineSettings) -> str | None:
    if settings.dtype in ("float16", "half"):
        logger.info("On CPU, --dtype %s runs as bfloat16", settings.dtype)
    return {"auto": None, "float32": "float32", "float": "float32"}.get(settings.dtype, "bfloat16")


def _cache_format(settings: EngineSettings, unquantized: str | None) -> CacheFormat:
    requested = settings.kv_cache_dtype
    if requested == "auto":
        return CacheFormat[unquantized or "int16"]
    if requested == "bfloat16":
        return CacheFormat.bfloat16
    used = CacheFormat.int16 if requested == "float16" else CacheFormat.int8
    if not requested.startswith("int8"):
        logger.info(
            "On CPU, --kv-cache-dtype %s is stored as %s with a scale for each token and head, which multiplies faster",
            requested,
            used.name,
        )
    return used


def _int4_formats(parts: list[MatmulPart], ops: Sequence[FusedOp]) -> tuple[dict[MatmulPart, WeightFormat], float]:
    """The LM head and the value projections are the most sensitive, so they keep 8 bits while the average allows."""
    into_attention = {op.qkv for op in ops if isinstance(op, Attention)}
    values = [op.parts[-1] for op in ops if isinstance(op, Matmul) and op.out in into_attention]
    formats, bits, total = dict.fromkeys(parts, WeightFormat.int4), _INT4_BITS, sum(part.size for part in parts)
    for part in (parts[-1], *values):
        extra = (8 - _INT4_BITS) * part.size / total
        if bits + extra <= _MAX_MEAN_BITS:
            formats[part], bits = WeightFormat.int8, bits + extra
    return formats, bits


_ALIGNMENT = 64  # bytes, which the kernels require of a matrix


def padded(width: int) -> int:
    return -(-width // _native.CHUNK) * _native.CHUNK


@dataclass(frozen=True, slots=True)
class PackedMatmul:
    multipliers: Floats  # for each input column: the norm's weight divided by the smoothing factor
    matrices: list[_native.Matrix]
    biases: list[Floats | None]


class WeightArena:
    """All packed weights in one allocation, in the order that a step reads them. Packing or the cache fills it."""

    def __init__(self, runtime: _native.Runtime, ops: Sequence[FusedOp], precision: CpuPrecision) -> None:
        def layout(part: MatmulPart) -> tuple[_native.WeightFormat, int, int, bool]:
            return precision.weights[part], part.weight.shape[0], part.weight.shape[1], part.up is not None

        def group(part: MatmulPart) -> int:
            return precision.quant_formats[part].group if part in precision.quant_formats else 0

        def order(part: MatmulPart) -> NDArray[np.int32] | None:
            return precision.quant_formats[part].columns if part in precision.quant_formats else None

        def sizes(op: Matmul) -> list[int]:
            """In bytes: the multipliers, each part's bias, and each part's matrix."""
            biases = [4 * padded(part.weight.shape[0]) * len(part.biases) for part in op.parts]
            matrices = [runtime.matrix_bytes(*layout(part), group(part)) for part in op.parts]
            return [4 * padded(op.inputs), *biases, *matrices]

        matmuls = matmuls_of(ops)
        ends = np.cumsum([-(-size // _ALIGNMENT) * _ALIGNMENT for op in matmuls for size in sizes(op)])
        self.memory: NDArray[np.uint8] = _native.allocate(int(ends.max(initial=0)))
        op_ends = ends[np.cumsum([1 + 2 * len(op.parts) for op in matmuls], dtype=int) - 1]
        self.regions = np.split(self.memory, op_ends[:-1])  # of each matmul
        slices = iter(np.split(self.memory, ends[:-1]))
        self.matmuls: dict[Matmul, PackedMatmul] = {}
        for op in matmuls:
            multipliers, *vectors = (next(slices).view(np.float32) for _ in range(1 + len(op.parts)))
            biases = [vector if vector.size else None for vector in vectors]
            matrices = [
                runtime.matrix(next(slices), *layout(part), bias, group(part), order(part))
                for part, bias in zip(op.parts, biases, strict=True)
            ]
            self.matmuls[op] = PackedMatmul(multipliers, matrices, biases)
