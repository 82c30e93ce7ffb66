"""Quantized safetensors checkpoints: AWQ, GPTQ, compressed-tensors, FP8, MXFP4 and NVFP4.

`quantization_config` only says which layout to expect; bits and group sizes come from each module's tensors. A reader
checks their shapes when the files are opened, and unpacks them on demand.
"""

import logging
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from octavo.core.errors import StartupError
from octavo.core.platform import for_each_chunk
from octavo.loader.files import read_json
from octavo.loader.safetensors import FLOAT_TYPES, SafetensorsWeights, StoredTensor
from octavo.loader.weights import (
    ALL_ROWS,
    E4M3,
    MXFP4,
    NVFP4,
    Index,
    QuantFormat,
    QuantizedWeight,
    Tensor,
    kernel_group_size,
    make_quantized_weight,
    mxfp4_weight,
)
from octavo.models.config import QuantizationConfig
from octavo.models.config_dict import ConfigDict
from octavo.models.family import Shape

# Some tools do not change config.json, and write a separate file.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}

_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_MODELOPT_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
_MODELOPT_ALGORITHMS = (*_MODELOPT_FP8, "MXFP8", "MXFP4", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION")


def read_quantization(folder: Path, hf: ConfigDict) -> QuantizationConfig | None:
    if not (section := next((section for section in _sections(folder, hf) if section.content), None)):
        return None
    given = section.content
    method: Any = str(given.get("quant_method", "modelopt" if "quant_algo" in given else "another tool")).lower()
    if problem := _CHECKS[method](section) if method in _CHECKS else method:
        raise StartupError(
            f"checkpoints quantized with {problem} are not supported; "
            "serve the unquantized model, with --quantization int4 if memory is short"
        )
    group = max(section.get_int("group_size" if "group_size" in given else "q_group_size", 128, minimum=-1), 0)
    zero_offset = int(method == "gptq" and _gptq_format(section) == "gptq")
    is_fp8 = method == "modelopt" and _modelopt_algorithms(section) <= set(_MODELOPT_FP8)
    return QuantizationConfig("fp8" if is_fp8 else method, group, zero_offset)


def _sections(folder: Path, hf: ConfigDict) -> Iterator[ConfigDict]:
    yield from map(hf.section, ("quantization_config", "compression_config", "quantization"))
    for name, method in SIDE_FILES.items():
        if (folder / name).exists():
            yield ConfigDict({"quant_method": method} | read_json(folder / name))


# Each check returns a description of what is unsupported, or None.
def _check_awq(section: ConfigDict) -> str | None:
    given = section.content
    if (version := str(given.get("version", given.get("format", "gemm"))).lower()) != "gemm":
        return f"awq in its {version} layout"
    if str(given.get("backend", "")).lower() == "llm-awq":
        return "awq in llm-awq's layout"
    if (bits := given.get("bits", given.get("w_bit", 4))) != 4:
        return f"awq at {bits} bits"
    return None if section.get_bool("zero_point", True) else "awq without zero points"


def _check_gptq(section: ConfigDict) -> str | None:
    if (layout := _gptq_format(section)) not in ("gptq", "gptq_v2"):
        return f"gptq in its {layout} layout"
    return None if (bits := section.content.get("bits", 4)) in (4, 8) else f"gptq at {bits} bits"


def _gptq_format(section: ConfigDict) -> str:
    return str(section.content.get("checkpoint_format", section.content.get("format", "gptq"))).lower()


def _check_compressed_tensors(section: ConfigDict) -> str | None:
    if section.section("transform_config").content:
        return "compressed-tensors and a transform"
    if section.section("sparsity_config").content.get("format", "dense") != "dense":
        return "compressed-tensors in a sparse layout"
    groups = section.section("config_groups")
    for group in map(groups.section, groups.content):
        if (layout := group.content.get("format", section.content.get("format"))) not in _COMPRESSED_FORMATS:
            return f"compressed-tensors in its {layout} layout"
        weights = group.section("weights").content
        kind = weights.get("type", "int"), weights.get("num_bits", 8)
        if kind not in (("int", 4), ("int", 8), ("float", 4), ("float", 8)):
            return f"compressed-tensors as {kind[0]}{kind[1]}"
    return None


def _check_modelopt(section: ConfigDict) -> str | None:
    unknown = sorted(_modelopt_algorithms(section).difference(_MODELOPT_ALGORITHMS))
    return f"modelopt as {unknown[0]}" if unknown else None


def _modelopt_algorithms(section: ConfigDict) -> set[str]:
    """Of NVIDIA's Model Optimizer, for the model and for any single layers. With none, only the KV cache has scales."""
    section = nested if (nested := section.section("quantization")).content else section
    layers = section.section("quantized_layers")
    return {
        str(each.content.get("quant_algo", "FP8")).upper() for each in (section, *map(layers.section, layers.content))
    }


_CHECKS: dict[str, Callable[[ConfigDict], str | None]] = {
    "awq": _check_awq,
    "gptq": _check_gptq,
    "compressed-tensors": _check_compressed_tensors,
    "fp8": lambda _: None,
    "mxfp4": lambda _: None,
    "modelopt": _check_modelopt,
}


logger = logging.getLogger(__name__)

# The tensors of a quantized module, each with the name that the readers know it by.
_PARTS = {
    **{part: part for part in ("qweight", "qzeros", "scales", "g_idx", "weight", "weight_packed", "weight_shape")},
    **{f"weight_{part}": f"weight_{part}" for part in ("g_idx", "scale", "scale_2", "global_scale", "zero_point")},
    **dict.fromkeys(("weight_scale_inv", "qscale_weight"), "weight_scale"),  # DeepSeek's name, and Mistral's
}
# Stacked experts are not modules, so their tensors differ by a suffix.
_STACKED_PARTS = {"": "weight", "_blocks": "weight", "_scales": "weight_scale", "_scale_inv": "weight_scale"}
_STACKED = re.compile(r"(.*\.experts\.[a-z_]+?_proj)(|_blocks|_scales|_scale_inv)")
_STATIC_SCALE = re.compile(
    r"(\.(input|output|q|k|v|kv|prob)_(scale|zero_point)|\.input_global_scale|[._]activation_scale|\.qscale_act)$"
)
_FLOATS = tuple(FLOAT_TYPES)
_EXPONENTS = ("U8", "F8_E8M0")  # the types of MX scales
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble of an int32 that holds each of its eight outputs
_UNPACK_CHUNK_BYTES = 1 << 15  # so that the temporaries stay in the cache
_TRANSPOSE_CHUNK = 16  # int32 columns: one cache line
_THREAD_CHUNK_WORDS = 1 << 18


def matrix_of(stored: str) -> str:
    """The name of the matrix whose codes or scales a tensor holds. Any other tensor keeps its name."""
    module, _, part = stored.rpartition(".")
    if part in ("qweight", "scales", "weight_packed", "weight_scale", "weight_scale_inv"):
        return f"{module}.weight"
    return stored.removesuffix("_scales") + "_blocks" if part.endswith("_proj_scales") else stored


class _QuantizedModule(NamedTuple):
    shape: Shape
    quant_format: QuantFormat
    read: Callable[[Index], QuantizedWeight]  # takes outputs


class _ModuleTensors:
    """One module's tensors."""

    def __init__(self, tensors: dict[str, StoredTensor]) -> None:
        self._tensors, self.shapes = tensors, {part: stored.shape for part, stored in tensors.items()}

    def matrix(self, part: str) -> tuple[int, int]:
        """The part's shape, or zeros if it is missing or not a matrix."""
        shape = self.shapes.get(part, ())
        return (shape[0], shape[1]) if len(shape) == 2 else (0, 0)

    def has(self, part: str, shape: Shape, *types: str) -> bool:
        return self.shapes.get(part) == shape and all(shape) and self._tensors[part].type in types

    def raw(self, part: str) -> NDArray[Any]:
        return self._tensors[part].map()

    def rows(self, part: str, rows: Index) -> NDArray[Any]:
        return self._tensors[part].map_rows()[rows]

    def floats(self, part: str, select: Callable[[NDArray[Any]], NDArray[Any]]) -> NDArray[np.float32]:
        """Only what `select` takes from the stored values is converted."""
        stored = self._tensors[part]
        if stored.type in _EXPONENTS:
            return (select(stored.map()).astype(np.int32) << 23).view(np.float32)
        return stored.tensor_of(select(stored.map())).to_float32()


def _unpack(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Split each word into its 4-bit or 8-bit fields, lowest first."""
    raw_bytes = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return raw_bytes
    wide = np.empty(raw_bytes.shape, "<u2")
    step = max(_UNPACK_CHUNK_BYTES // raw_bytes.shape[1], 1)
    for start in range(0, len(wide), step):
        chunk = wide[start : start + step]
        chunk[:] = raw_bytes[start : start + step]
        chunk |= chunk << 4
        chunk &= 0x0F0F
    return wide.view(np.uint8)


def _transposed(words: NDArray[Any]) -> NDArray[Any]:
    out = np.empty(words.shape[::-1], words.dtype)
    for start in range(0, len(out), _TRANSPOSE_CHUNK):
        out[start : start + _TRANSPOSE_CHUNK] = words[:, start : start + _TRANSPOSE_CHUNK].T
    return out


def _unpack_awq(words: NDArray[Any]) -> NDArray[np.uint8]:
    """From [inputs, outputs / 8] to [outputs, inputs], in strips that stay in the cache."""
    codes = np.empty((words.shape[1], 8, len(words)), np.uint8)

    def unpack(columns: slice) -> None:
        for start in range(len(codes))[columns][::_TRANSPOSE_CHUNK]:
            strip = slice(start, start + _TRANSPOSE_CHUNK)
            packed = np.ascontiguousarray(words[:, strip].copy().T)
            for output, field in enumerate(_AWQ_ORDER):
                codes[strip, output] = packed >> 4 * field
            codes[strip] &= 15

    for_each_chunk(unpack, len(codes), _TRANSPOSE_CHUNK * max(_THREAD_CHUNK_WORDS // len(words) // _TRANSPOSE_CHUNK, 1))
    return codes.reshape(-1, len(words))


def _read_awq(parts: _ModuleTensors, quantization: QuantizationConfig) -> _QuantizedModule | None:
    """AWQ stores [inputs, outputs], with eight outputs in each int32."""
    (inputs, words), (groups, _) = parts.matrix("qweight"), parts.matrix("qzeros")
    valid = parts.has("qzeros", (groups, words), "I32") and parts.has("scales", (groups, 8 * words), *_FLOATS)
    if not (valid and parts.has("qweight", (inputs, words), "I32") and inputs % groups == 0 and len(parts.shapes) == 3):
        return None
    quant_format = QuantFormat("whole", 4, kernel_group_size(inputs // groups, inputs))

    def by_output(part: str, rows: Index) -> NDArray[np.uint8]:
        wanted: NDArray[np.intp] = np.arange(8 * words)[rows]
        first = wanted.min() // 8
        codes = _unpack_awq(parts.raw(part)[:, first : wanted.max() // 8 + 1])
        return codes if np.array_equal(wanted - 8 * first, np.arange(len(codes))) else codes.take(wanted - 8 * first, 0)

    def read(rows: Index) -> QuantizedWeight:
        codes, zeros = by_output("qweight", rows), by_output("qzeros", rows)
        scales = parts.floats("scales", lambda scales: scales.T[rows])
        return make_quantized_weight(quant_format, codes, scales, zeros, inputs // groups)

    return _QuantizedModule((8 * words, inputs), quant_format, read)


def _read_gptq(parts: _ModuleTensors, quantization: QuantizationConfig) -> _QuantizedModule | None:
    """GPTQ stores [inputs, outputs]. `qweight` is packed along the inputs, and `qzeros` along the outputs."""
    (words, outputs), (groups, zero_words) = parts.matrix("qweight"), parts.matrix("qzeros")
    valid = parts.has("qzeros", (groups, zero_words), "I32") and parts.has("scales", (groups, outputs), *_FLOATS)
    if not (valid and parts.has("qweight", (words, outputs), "I32") and outputs in (4 * zero_words, 8 * zero_words)):
        return None
    bits, inputs = 32 * zero_words // outputs, words * outputs // zero_words
    if not (grouping := _grouping(parts, "g_idx", inputs, groups, quantization.group or inputs)):
        return None
    quant_format = QuantFormat("whole", bits, kernel_group_size(grouping[0], inputs), grouping[1])

    def read(rows: Index) -> QuantizedWeight:
        zeros = (_unpack(parts.raw("qzeros"), bits).T[rows].astype(np.int32) + quantization.zero_offset) % 2**bits
        codes = _sort_columns(_unpack(_transposed(parts.raw("qweight")[:, rows]), bits), quant_format)
        scales = parts.floats("scales", lambda scales: scales.T[rows])
        return make_quantized_weight(quant_format, codes, scales, zeros, grouping[0])

    return _QuantizedModule((outputs, inputs), quant_format, read)


def _read_pack_quantized(parts: _ModuleTensors, quantization: QuantizationConfig) -> _QuantizedModule | None:
    """In compressed-tensors, the weights are packed along the inputs, and the zero points along the outputs."""
    (outputs, words), (_, groups) = parts.matrix("weight_packed"), parts.matrix("weight_scale")
    valid = parts.has("weight_scale", (outputs, groups), *_FLOATS) and parts.has("weight_shape", (2,), "I64", "I32")
    if not (valid and parts.has("weight_packed", (outputs, words), "I32")):
        return None
    inputs, asymmetric = int(parts.raw("weight_shape")[1]), "weight_zero_point" in parts.shapes
    bits = next((bits for bits in (4, 8) if words == -(-inputs * bits // 32)), 0)
    if not bits or (asymmetric and not parts.has("weight_zero_point", (-(-outputs * bits // 32), groups), "I32")):
        return None
    if not (grouping := _grouping(parts, "weight_g_idx", inputs, groups, inputs // groups)):
        return None
    quant_format = QuantFormat("whole", bits, kernel_group_size(grouping[0], inputs), grouping[1])

    def read(rows: Index) -> QuantizedWeight:
        zeros = _unpack(parts.raw("weight_zero_point").T, bits).T[:outputs][rows] if asymmetric else 2 ** (bits - 1)
        codes = _sort_columns(_unpack(parts.raw("weight_packed")[rows], bits)[:, :inputs], quant_format)
        scales = parts.floats("weight_scale", lambda scales: scales[rows])
        return make_quantized_weight(quant_format, codes, scales, zeros, grouping[0])

    return _QuantizedModule((outputs, inputs), quant_format, read)


def _read_8_bit(parts: _ModuleTensors, quantization: QuantizationConfig) -> _QuantizedModule | None:
    """int8 or FP8, with a scale for the matrix, for each output, or for each block. Experts may be stacked."""
    shape, stored = parts.shapes["weight"], parts.shapes.get("weight_scale", (0,))
    stack = shape[:-2]
    own = stored[len(stack) :]
    own = own[::2] if own[1::2] == (1, 1) else own  # ModelOpt's blocks have two more axes
    valid = len(shape) in (2, 3) and stored[: len(stack)] == stack and len(own) < 3
    if not (valid and parts.has("weight", shape, "I8", "F8_E4M3")):
        return None
    if not parts.has("weight_scale", stored, *_FLOATS, *_EXPONENTS) or "weight_scale_2" in parts.shapes:
        return None
    if "weight_zero_point" in parts.shapes and not parts.has("weight_zero_point", stored, "I8"):
        return None
    (outputs, inputs), (row_blocks, groups) = shape[-2:], (*own, 1, 1)[:2]
    # Blocks are 128 by 128, and those at the edges may be partial.
    block_rows, group = (
        128 if count == -(-size // 128) else size // count for size, count in ((outputs, row_blocks), (inputs, groups))
    )
    if not (block_rows and group) or (row_blocks, groups) != (-(-outputs // block_rows), -(-inputs // group)):
        return None
    signed = parts.has("weight", shape, "I8")
    quant_format = QuantFormat("whole" if signed else "e4m3", 8, kernel_group_size(group, inputs))

    def read(rows: Index) -> QuantizedWeight:
        wanted = np.arange(*rows.indices(math.prod(shape[:-1]))) if isinstance(rows, slice) else rows
        blocks: NDArray[np.intp] = wanted // outputs * row_blocks + wanted % outputs // block_rows

        def by_output(values: NDArray[Any]) -> NDArray[Any]:
            return values.reshape(-1, groups)[blocks]

        codes, zeros = parts.rows("weight", rows).view(np.uint8), np.zeros(1)
        if "weight_zero_point" in parts.shapes:
            zeros = by_output(parts.raw("weight_zero_point")).astype(np.float32)
        if signed:
            codes, zeros = codes ^ np.uint8(0x80), zeros + 128
        return make_quantized_weight(quant_format, codes, parts.floats("weight_scale", by_output), zeros, group)

    return _QuantizedModule(shape, quant_format, read)


def _read_fp4(parts: _ModuleTensors, quantization: QuantizationConfig) -> _QuantizedModule | None:
    """Two codes in each byte, the earlier in the low half. Only MXFP4 experts may be stacked.

    ModelOpt multiplies NVFP4 by `weight_scale_2`, and compressed-tensors divides it by `weight_global_scale`.
    """
    packed = "weight" if "weight" in parts.shapes else "weight_packed"
    factors = [part for part in ("weight_scale_2", "weight_global_scale") if part in parts.shapes]
    quant_format, stored = NVFP4 if factors else MXFP4, parts.shapes[packed]
    if len(stored) not in ((2,) if factors else (2, 3)) or len(parts.shapes.keys() - {"weight_shape"}) != 2 + bool(
        factors
    ):
        return None
    groups, rest = divmod(2 * stored[-1], quant_format.group)
    scale_types = ("F8_E4M3",) if factors else _EXPONENTS
    if rest or not (
        parts.has(packed, stored, "U8") and parts.has("weight_scale", (*stored[:-1], groups), *scale_types)
    ):
        return None
    if not all(parts.has(part, (), *_FLOATS) or parts.has(part, (1,), *_FLOATS) for part in factors):
        return None

    def read(rows: Index) -> QuantizedWeight:
        codes, scales = _unpack(parts.rows(packed, rows), 4), parts.rows("weight_scale", rows)
        if not factors:
            return mxfp4_weight(codes, scales)
        factor = parts.floats(factors[0], np.ravel).item()
        if factors[0] == "weight_global_scale":
            factor = 1 / factor if factor else 0.0
        return QuantizedWeight(NVFP4, codes, E4M3.view(np.int32).take(scales), factor)

    return _QuantizedModule((*stored[:-1], 2 * stored[-1]), quant_format, read)


def _grouping(parts: _ModuleTensors, part: str, inputs: int, groups: int, size: int) -> tuple[int, bytes] | None:
    """The size of a group, and `QuantFormat.order`. With act-order, `part` gives each input's group."""
    order = b""
    if part in parts.shapes:
        if not parts.has(part, (inputs,), "I32", "I64"):
            return None
        g_idx = parts.raw(part)
        columns, size = np.argsort(g_idx, kind="stable").astype(np.int32), max(int((g_idx == 0).sum()), 1)
        if not np.array_equal(g_idx[columns], np.arange(inputs) // size):
            return None
        order = columns.tobytes() if (np.diff(columns) < 0).any() else b""
    return (size, order) if size and groups == -(-inputs // size) else None


def _sort_columns(codes: NDArray[np.uint8], quant_format: QuantFormat) -> NDArray[np.uint8]:
    return codes if quant_format.columns is None else codes.take(quant_format.columns, 1)


def _read_module(tensors: dict[str, StoredTensor], quantization: QuantizationConfig) -> _QuantizedModule | None:
    """The reader follows from the tensors, since a checkpoint may mix formats."""
    if len(codes := tensors.keys() & {"qweight", "weight_packed", "weight"}) != 1:
        return None
    if "qweight" in codes:
        reader = _read_awq if quantization.method == "awq" else _read_gptq
    elif tensors[min(codes)].type == "U8":
        reader = _read_fp4
    else:
        reader = _read_8_bit if "weight" in codes else _read_pack_quantized
    return reader(_ModuleTensors(tensors), quantization)


class QuantizedSafetensors:
    """`StoredWeights` that present each quantized module's tensors as one matrix.

    It is named MODULE.weight, or for stacked experts, after the tensor with the codes.
    """

    def __init__(self, shards: SafetensorsWeights, quantization: QuantizationConfig) -> None:
        self._shards = shards
        self.name, self.identity, self.dtype = shards.name, f"{shards.identity} {quantization}", shards.dtype
        self.shapes, self.tensors = shards.shapes, shards.tensors
        if static := [name for name in self.shapes if _STATIC_SCALE.search(name, max(len(name) - 24, 0))]:
            logger.info("Activations and the KV cache use dynamic scales, so %d static scales are ignored", len(static))
        for name in static:
            del self.shapes[name]
        modules: dict[str, list[tuple[str, str]]] = {}
        for name in self.shapes:
            module, _, part = name.rpartition(".")
            if part in _PARTS:
                modules.setdefault(module, []).append((_PARTS[part], name))
            elif stacked := _STACKED.fullmatch(name):
                modules.setdefault(stacked[1], []).append((_STACKED_PARTS[stacked[2]], name))
        self._modules: dict[str, _QuantizedModule] = {}
        for module, names in modules.items():
            if any(self.tensors[name].type not in _FLOATS for _, name in names):
                self._add_module(module, names, quantization)

    def _add_module(self, module: str, names: list[tuple[str, str]], quantization: QuantizationConfig) -> None:
        """`names` has each part and the name of its tensor."""
        matrix = dict(names).get("weight", f"{module}.weight")
        if matrix.endswith("_blocks") and len(shape := self.shapes[matrix]) == 4:  # gpt-oss has an axis for the groups
            self.tensors[matrix] = replace(self.tensors[matrix], shape=(*shape[:2], shape[2] * shape[3]))
        tensors = {part: self.tensors[name] for part, name in names}
        if len(tensors) < len(names) or not (found := _read_module(tensors, quantization)):
            listed = (f"{part} is {stored.type} {list(stored.shape)}" for part, stored in tensors.items())
            files = " and ".join(sorted({str(stored.file.path) for stored in tensors.values()}))
            raise StartupError(
                f"{module} in {files} is not in the layout of {quantization.method} ({', '.join(listed)}): "
                "download or export the model again"
            )
        for _, name in names:
            del self.shapes[name]
        self._modules[matrix], self.shapes[matrix] = found, found.shape

    def quant_format(self, name: str) -> QuantFormat | None:
        return self._modules[name].quant_format if name in self._modules else None

    def read(self, name: str, shape: Shape) -> Tensor:
        if name in self._modules:
            return Tensor(self._modules[name].read(ALL_ROWS).to_float32().reshape(shape), "float32")
        return self._shards.read(name, shape)

    def read_part(self, name: str, rows: Index, columns: slice = ALL_ROWS) -> Tensor | QuantizedWeight:
        if name in self._modules:
            return self._modules[name].read(rows).take_columns(columns)
        return self._shards.read_part(name, rows, columns)
