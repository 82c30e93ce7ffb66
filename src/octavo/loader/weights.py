"""`WeightSource`, through which backends read weights, and the two forms of a weight: `Tensor` and `QuantizedWeight`.

Every quantized checkpoint format is read into one form. Each row is split into groups, and
`weight = (code - zero_point) * scale`. A group's two parameters share one int32: the scale as a float32, whose low
13 bits hold 32 times the zero point. That is exact for 16-bit scales and integer zero points. Other scales change by
less than 1 in 2,000, and other zero points by at most 1/64 of a step. The code of a float format stands for its value,
and its zero point is 0. NVFP4 also has one factor for the whole matrix.
"""

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from octavo.models.config import TensorType
from octavo.models.family import EMBEDDING, Shape

ZERO_MASK, ZERO_STEPS = 0x1FFF, 32
MAX_GROUP_SIZE = 128
SUPER_BLOCK = 256
ALL_ROWS = slice(None)

Index = slice | NDArray[Any]

_MIN_GROUP_SIZE = 16
_INPUT_MULTIPLE = 64  # the kernels need a quantized row's length to be a multiple of this
# A dummy tensor repeats one buffer of random numbers, so that creating it costs only a copy. The length is a prime
# above the largest vocabulary, so that no two rows of a matrix start at the same offset in the buffer.
_RANDOM_BUFFER_SIZE = 262_147


@dataclass(frozen=True, slots=True)
class Tensor:
    """C-contiguous and possibly read-only. numpy has no bfloat16, so that is held as uint16."""

    data: NDArray[Any]
    dtype: TensorType

    @staticmethod
    def of(values: NDArray[np.float32], dtype: TensorType) -> "Tensor":
        """Round to the nearest value of `dtype`."""
        if dtype != "bfloat16":
            return Tensor(values.astype(dtype), dtype)
        return Tensor(((values.astype(np.float32).view(np.uint32) + 0x8000) >> 16).astype(np.uint16), dtype)

    def to_float32(self) -> NDArray[np.float32]:
        if self.dtype == "bfloat16":
            return (self.data.astype(np.uint32) << 16).view(np.float32)
        return self.data.astype(np.float32)

    def dequantized(self) -> "Tensor":
        return self


def _e4m3_values() -> NDArray[np.float32]:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    magnitudes = np.where(exponent, 2.0 ** (exponent - 7) * (1 + mantissa / 8), mantissa / 512)
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


E4M3 = _e4m3_values()
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_CODE_VALUES = {"e4m3": E4M3, "e2m1": E2M1}


@dataclass(frozen=True, slots=True)
class QuantFormat:
    """What is known about a quantized matrix before it is read."""

    # Integer codes with whole or fractional zero points, FP8, or FP4. The scales of FP4 are exactly powers of two in
    # groups of 32 (MXFP4), and exactly e4m3 values in groups of 16 (NVFP4).
    kind: Literal["whole", "fraction", "e4m3", "e2m1"]
    bits: int
    group: int
    order: bytes = b""  # for act-order checkpoints: the input that each stored column belongs to, as int32
    # GGUF's K-quants: in `SUPER_BLOCK` columns, the scales are small multiples of one number, and so are the minimums.
    k_quant: bool = False

    @property
    def columns(self) -> NDArray[np.int32] | None:
        return np.frombuffer(self.order, np.int32) if self.order else None

    def has_kernel(self, inputs: int) -> bool:
        """Whether the backends can multiply by such a matrix without dequantizing it at load."""
        min_group = MAX_GROUP_SIZE if self.kind == "e4m3" else _MIN_GROUP_SIZE
        return self.group >= min_group and inputs % _INPUT_MULTIPLE == 0

    def keeps_groups(self, columns: Sequence[int]) -> bool:
        """Whether these columns are a run of whole groups, which can be cut out without dequantizing."""
        is_run = isinstance(columns, range) and columns.step == 1
        return is_run and not (self.order or columns[0] % self.group or len(columns) % self.group)

    def describe(self) -> str:
        if self.kind == "e2m1":
            return "MXFP4" if self.group == MXFP4.group else "NVFP4"
        return "FP8" if self.kind == "e4m3" else f"{self.bits}-bit"


MXFP4 = QuantFormat("e2m1", 4, 32)
NVFP4 = QuantFormat("e2m1", 4, 16)


@dataclass(frozen=True, slots=True)
class QuantizedWeight:
    quant_format: QuantFormat
    codes: NDArray[np.uint8]  # [outputs, inputs]: one code per byte
    words: NDArray[np.int32]  # [outputs, groups]: each group's scale and zero point
    scale: float = 1.0  # multiplies the whole matrix; only NVFP4 has another value than 1

    def __getitem__(self, rows: Index) -> "QuantizedWeight":
        return replace(self, codes=self.codes[rows], words=self.words[rows])

    def take_columns(self, columns: Index) -> "QuantizedWeight":
        """They must be whole groups."""
        if isinstance(columns, slice) and columns == ALL_ROWS:
            return self
        group = self.quant_format.group
        groups = np.arange(self.codes.shape[1])[columns][::group] // group
        codes = self.codes.reshape(*self.words.shape, group).take(groups, 1).reshape(len(self.codes), -1)
        return replace(self, codes=codes, words=self.words.take(groups, 1))

    def dequantized(self) -> Tensor:
        return Tensor(self.to_float32(), "float32")

    def to_float32(self) -> NDArray[np.float32]:
        grouped = self.codes.reshape(*self.words.shape, -1)
        table = _CODE_VALUES.get(self.quant_format.kind)
        values = grouped.astype(np.float32) if table is None else table[grouped]
        values -= ((self.words & ZERO_MASK) / np.float32(ZERO_STEPS))[..., None]
        values *= ((self.words & ~ZERO_MASK).view(np.float32) * np.float32(self.scale))[..., None]
        matrix, columns = values.reshape(self.codes.shape), self.quant_format.columns
        return matrix if columns is None else np.ascontiguousarray(matrix[:, np.argsort(columns)])


def join_rows(parts: Sequence[Any]) -> Tensor | QuantizedWeight:
    """Concatenate tensors, or quantized weights of one matrix."""
    first: Tensor | QuantizedWeight = parts[0]
    if isinstance(first, Tensor):
        return replace(first, data=np.concatenate([part.data for part in parts]))
    codes, words = np.concatenate([part.codes for part in parts]), np.concatenate([part.words for part in parts])
    return replace(first, codes=codes, words=words)


def mxfp4_weight(codes: NDArray[np.uint8], exponents: NDArray[np.uint8]) -> QuantizedWeight:
    """An MX scale (e8m0) is the exponent field of a float32."""
    return QuantizedWeight(MXFP4, codes, exponents.astype(np.int32) << 23)


def describe_formats(formats: Iterable[QuantFormat]) -> str:
    return " and ".join(sorted({each.describe() for each in formats}))


def kernel_group_size(stored_group: int, inputs: int) -> int:
    """A larger stored group, such as a whole row, is split into groups that repeat its scale and zero point."""
    return math.gcd(stored_group, inputs, MAX_GROUP_SIZE)


def make_quantized_weight(
    quant_format: QuantFormat, codes: NDArray[np.uint8], scales: NDArray[Any], zeros: Any, stored_group: int
) -> QuantizedWeight:
    """`scales` and `zeros` must broadcast to [outputs, stored groups]."""
    outputs, inputs = codes.shape
    bits = np.ascontiguousarray(scales, np.float32).view(np.int32)
    scale_bits = (bits + (ZERO_MASK + 1) // 2) & ~ZERO_MASK  # rounded to nearest
    zero_bits = np.rint(np.multiply(zeros, float(ZERO_STEPS))).astype(np.int32)
    words = np.broadcast_to(scale_bits | zero_bits, (outputs, -(-inputs // stored_group)))
    words = words[:, np.arange(0, inputs, quant_format.group) // stored_group]
    return QuantizedWeight(quant_format, np.ascontiguousarray(codes), np.ascontiguousarray(words))


class WeightSource(Protocol):
    @property
    def name(self) -> str:
        """The model's name, for messages."""

    @property
    def identity(self) -> str | None:
        """A cache key that changes whenever the weights may have. None if they should not be cached."""

    @property
    def dtype(self) -> TensorType:
        """The type of most of the weights."""

    @property
    def embedding_stays_mapped(self) -> bool:
        """Whether `read` maps the token embedding from a file that will not change, so that it needs no copy."""

    def read(self, name: str, shape: Shape) -> Tensor:
        """Memory-map one tensor, or dequantize it. It uses memory only until it is dropped."""

    def quant_format(self, name: str) -> QuantFormat | None:
        """None unless the matrix is stored in a quantized format that has a kernel."""

    def read_quantized(self, name: str, rows: slice = ALL_ROWS) -> QuantizedWeight:
        """Unpack some rows of a matrix that has a `quant_format`."""


class DummyWeights:
    """Random weights for --load-format dummy. They depend on the seed and name, and keep activations near unit size.

    `mxfp4` gives the matrices that are in that format. With `spread_tokens`, the embedding outweighs what the layers
    add to every token alike, which would otherwise send all tokens to the same experts.
    """

    name = "random weights"
    identity = None
    embedding_stays_mapped = False

    def __init__(
        self, dtype: TensorType, seed: int, mxfp4: Mapping[str, Shape] = {}, spread_tokens: bool = False
    ) -> None:
        self.dtype, self._seed, self._mxfp4, self._spread_tokens = dtype, seed, mxfp4, spread_tokens
        self._normal = np.random.default_rng(seed).standard_normal(_RANDOM_BUFFER_SIZE, np.float32)
        self._buffers: dict[tuple[float, float], NDArray[Any]] = {}
        self._codes = np.empty(0, np.uint8)

    def read(self, name: str, shape: Shape) -> Tensor:
        if name in self._mxfp4:
            return self.read_quantized(name).dequantized()
        if len(shape) > 1:
            mean, std = 0.0, 5.0 if name == EMBEDDING and self._spread_tokens else shape[-1] ** -0.5
        elif name.endswith(("_min", "_max")):  # the bounds of a `Clamp`
            mean, std = -2.0 if name.endswith("_min") else 2.0, 0.1
        else:
            mean, std = (0.0, 0.01) if name.endswith("bias") else (1.0, 0.1)
        if (mean, std) not in self._buffers:
            self._buffers[mean, std] = Tensor.of(mean + std * self._normal, self.dtype).data
        buffer = np.roll(self._buffers[mean, std], _random_offset(name))
        data = np.empty(math.prod(shape), buffer.dtype)
        for start in range(0, data.size, _RANDOM_BUFFER_SIZE):
            data[start : start + _RANDOM_BUFFER_SIZE] = buffer[: data.size - start]
        return Tensor(data.reshape(shape), self.dtype)

    def quant_format(self, name: str) -> QuantFormat | None:
        return MXFP4 if name in self._mxfp4 else None

    def read_quantized(self, name: str, rows: slice = ALL_ROWS) -> QuantizedWeight:
        """Each matrix is a window on one buffer of codes, so it costs no copy."""
        outputs, inputs = self._mxfp4[name]
        if not self._codes.size:
            size = max(map(math.prod, self._mxfp4.values())) + _RANDOM_BUFFER_SIZE
            self._codes = np.random.default_rng(self._seed).integers(len(E2M1), size=size, dtype=np.uint8)
        codes = self._codes[_random_offset(name) :][: outputs * inputs].reshape(outputs, inputs)[rows]
        exponent = 127 + math.floor(math.log2(inputs**-0.5 / E2M1.std()))
        return mxfp4_weight(codes, exponent + (codes[:, :: MXFP4.group] & 1))


def _random_offset(name: str) -> int:
    return zlib.crc32(name.encode()) % _RANDOM_BUFFER_SIZE
