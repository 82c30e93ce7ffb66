"""Unpacks GGUF's quantized blocks into codes, scales and zero points."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from octavo.loader.weights import MXFP4, QuantFormat, QuantizedWeight, make_quantized_weight

_Bytes = NDArray[Any]  # uint8
_Unpacked = tuple[_Bytes, NDArray[Any], Any]
_MAX_ZERO_POINT = 255
# IQ4's codes stand for these uneven steps, so they are kept as 8-bit codes.
_IQ4_CODES = (np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]) + 128).astype(
    np.uint8
)


def _float16(blocks: _Bytes, at: int) -> NDArray[np.float32]:
    return blocks[:, at : at + 2].copy().view("<f2").astype(np.float32)


def _unpack_bits(raw_bytes: _Bytes, run: int, bits: int) -> _Bytes:
    """In each `run` of bytes, the lowest bits hold the first `run` codes, the bits above them the next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: _Bytes = (raw_bytes.reshape(len(raw_bytes), -1, 1, run) >> shifts) & (2**bits - 1)
    return fields.reshape(len(raw_bytes), -1)


# Each of these takes [blocks, bytes], and returns the codes and each group's scale and zero point.
def _q8_0(blocks: _Bytes) -> _Unpacked:
    return blocks[:, 2:] ^ 0x80, _float16(blocks, 0), 128


def _q4_0(blocks: _Bytes) -> _Unpacked:
    return _unpack_bits(blocks[:, 2:], 16, 4), _float16(blocks, 0), 8


def _q5_0(blocks: _Bytes) -> _Unpacked:
    return _unpack_bits(blocks[:, 6:], 16, 4) | _unpack_bits(blocks[:, 2:6], 1, 1) << 4, _float16(blocks, 0), 16


def _q4_1(blocks: _Bytes) -> _Unpacked:
    return _with_zeros(_unpack_bits(blocks[:, 4:], 16, 4), _float16(blocks, 0), -_float16(blocks, 2), 15)


def _q5_1(blocks: _Bytes) -> _Unpacked:
    codes = _unpack_bits(blocks[:, 8:], 16, 4) | _unpack_bits(blocks[:, 4:8], 1, 1) << 4
    return _with_zeros(codes, _float16(blocks, 0), -_float16(blocks, 2), 31)


def _mxfp4(blocks: _Bytes) -> _Unpacked:
    return _unpack_bits(blocks[:, 1:], 16, 4), (blocks[:, :1].astype(np.int32) << 23).view(np.float32), 0


def _iq4_nl(blocks: _Bytes) -> _Unpacked:
    return _IQ4_CODES[_unpack_bits(blocks[:, 2:], 16, 4)], _float16(blocks, 0), 128


def _iq4_xs(blocks: _Bytes) -> _Unpacked:
    factors = _unpack_bits(blocks[:, 4:8], 1, 4) | _unpack_bits(blocks[:, 2:4], 1, 2) << 4
    return _IQ4_CODES[_unpack_bits(blocks[:, 8:], 16, 4)], _float16(blocks, 0) * (factors.view(np.int8) - 32), 128


def _q2_k(blocks: _Bytes) -> _Unpacked:
    scales, minimums = _float16(blocks, 80) * (blocks[:, :16] & 15), _float16(blocks, 82) * (blocks[:, :16] >> 4)
    return _with_zeros(_unpack_bits(blocks[:, 16:80], 32, 2), scales, minimums, 3)


def _q3_k(blocks: _Bytes) -> _Unpacked:
    codes = _unpack_bits(blocks[:, 32:96], 32, 2) | _unpack_bits(blocks[:, :32], 32, 1) << 2
    factors = _unpack_bits(blocks[:, 96:104], 8, 4) | _unpack_bits(blocks[:, 104:108], 4, 2) << 4
    return codes, _float16(blocks, 108) * (factors.view(np.int8) - 32), 4


def _q4_k(blocks: _Bytes) -> _Unpacked:
    return _with_minimums(blocks, _unpack_bits(blocks[:, 16:], 32, 4), 15)


def _q5_k(blocks: _Bytes) -> _Unpacked:
    return _with_minimums(blocks, _unpack_bits(blocks[:, 48:], 32, 4) | _unpack_bits(blocks[:, 16:48], 32, 1) << 4, 31)


def _q6_k(blocks: _Bytes) -> _Unpacked:
    codes = _unpack_bits(blocks[:, :128], 64, 4) | _unpack_bits(blocks[:, 128:192], 32, 2) << 4
    return codes, _float16(blocks, 208) * blocks[:, 192:208].view(np.int8), 32


def _with_minimums(blocks: _Bytes, codes: _Bytes, top: int) -> _Unpacked:
    """Twelve bytes hold a 6-bit factor of the scale and of the minimum for each of eight groups."""
    low_scales, low_minimums, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = _float16(blocks, 0) * np.hstack([low_scales & 63, rest & 15 | low_scales >> 6 << 4])
    minimums = _float16(blocks, 2) * np.hstack([low_minimums & 63, rest >> 4 | low_minimums >> 6 << 4])
    return _with_zeros(codes, scales, minimums, top)


def _with_zeros(codes: _Bytes, scales: NDArray[np.float32], minimums: NDArray[np.float32], top: int) -> _Unpacked:
    """Convert `code * scale - minimum` to a scale and zero point. `top` is the largest code."""
    grouped = codes.reshape(*scales.shape, -1)
    # A zero point cannot be negative, so the codes of a group that lies on one side of zero are reversed.
    if (one_sided := scales * minimums < 0).any():
        grouped[one_sided] = top - grouped[one_sided]
        minimums[one_sided] -= top * scales[one_sided]
        scales[one_sided] *= -1
    # A nearly constant group has a zero point that is out of range, so it is requantized with a larger scale.
    if (constant := np.abs(minimums) > _MAX_ZERO_POINT * np.abs(scales)).any():
        steps = minimums[constant] / _MAX_ZERO_POINT
        grouped[constant] = np.rint(grouped[constant] * (scales[constant] / steps)[:, None])
        scales[constant] = steps
    return grouped, scales, np.divide(minimums, scales, out=np.zeros_like(scales), where=scales != 0)


class BlockType(NamedTuple):
    quant_format: QuantFormat
    unpack: Callable[[_Bytes], _Unpacked]


BLOCK_TYPES = {
    "Q8_0": BlockType(QuantFormat("whole", 8, 32), _q8_0),
    "Q4_0": BlockType(QuantFormat("whole", 4, 32), _q4_0),
    "Q5_0": BlockType(QuantFormat("whole", 5, 32), _q5_0),
    "Q4_1": BlockType(QuantFormat("fraction", 4, 32), _q4_1),
    "Q5_1": BlockType(QuantFormat("fraction", 5, 32), _q5_1),
    "Q2_K": BlockType(QuantFormat("fraction", 4, 16, k_quant=True), _q2_k),
    "Q3_K": BlockType(QuantFormat("whole", 4, 16, k_quant=True), _q3_k),
    "Q4_K": BlockType(QuantFormat("fraction", 4, 32, k_quant=True), _q4_k),
    "Q5_K": BlockType(QuantFormat("fraction", 5, 32, k_quant=True), _q5_k),
    "Q6_K": BlockType(QuantFormat("whole", 6, 16, k_quant=True), _q6_k),
    "IQ4_NL": BlockType(QuantFormat("whole", 8, 32), _iq4_nl),
    "IQ4_XS": BlockType(QuantFormat("whole", 8, 32), _iq4_xs),
    "MXFP4": BlockType(MXFP4, _mxfp4),
}


def block_size(kind: str) -> tuple[int, int]:
    """How many values and how many bytes a block has."""
    return GGML_QUANT_SIZES[GGMLQuantizationType[kind]]


def unpack_rows(kind: str, rows: _Bytes) -> QuantizedWeight:
    quant_format, unpack = BLOCK_TYPES[kind]
    codes, scales, zeros = unpack(rows.reshape(-1, block_size(kind)[1]))
    scales, zeros = (np.broadcast_to(values, scales.shape).reshape(len(rows), -1) for values in (scales, zeros))
    return make_quantized_weight(quant_format, codes.reshape(len(rows), -1), scales, zeros, quant_format.group)
