"""One tensor parallel rank's part of each weight and LoRA adapter."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo.core.lora import LoRAAdapter, LoRAWeights
from octavo.loader.weights import ALL_ROWS, QuantFormat, QuantizedWeight, Tensor, WeightSource
from octavo.models.family import Shape

Indices = slice | NDArray[np.intp]


@dataclass(frozen=True, slots=True)
class WeightShard:
    """Some outputs (axis 0) or inputs (axis 1) of a tensor."""

    full_shape: Shape
    axis: int
    selection: Indices

    @property
    def indices(self) -> NDArray[np.intp]:
        return np.arange(self.full_shape[self.axis])[self.selection]

    def of(self, data: NDArray[Any]) -> NDArray[Any]:
        return np.ascontiguousarray(data[:, self.selection] if self.axis else data[self.selection])


class ShardedWeights:
    """A `WeightSource` with one rank's shard of each tensor. Tensors that are not in `shards` are replicated."""

    def __init__(self, source: WeightSource, shards: Mapping[str, WeightShard], label: str) -> None:
        self._source, self._shards = source, shards
        self.name, self.dtype = f"{source.name}, {label}", source.dtype
        self.identity = source.identity and f"{source.identity} {label}"
        self.embedding_stays_mapped = source.embedding_stays_mapped  # a shard is a run of its rows

    def read(self, name: str, shape: Shape) -> Tensor:
        if (shard := self._shards.get(name)) is None:
            return self._source.read(name, shape)
        tensor = self._source.read(name, shard.full_shape)
        return Tensor(shard.of(tensor.data), tensor.dtype)

    def quant_format(self, name: str) -> QuantFormat | None:
        quant_format, shard = self._source.quant_format(name), self._shards.get(name)
        if quant_format is None or shard is None or shard.axis == 0:
            return quant_format
        if (stored := _stored_columns(quant_format, shard)) is None:
            return None
        own = replace(quant_format, group=math.gcd(quant_format.group, stored.start, len(stored)), order=b"")
        if own.kind == "e2m1" and own.group != quant_format.group:  # the group size tells MXFP4 from NVFP4
            return None
        return own if own.has_kernel(len(stored)) else None

    def read_quantized(self, name: str, rows: slice = ALL_ROWS) -> QuantizedWeight:
        if (shard := self._shards.get(name)) is None:
            return self._source.read_quantized(name, rows)
        if shard.axis == 0 and isinstance(shard.selection, slice):
            return self._source.read_quantized(name, shard.selection)[rows]
        if shard.axis == 0:
            return self._source.read_quantized(name)[shard.indices[rows]]
        whole = self._source.read_quantized(name, rows)
        quant_format, stored = self.quant_format(name), _stored_columns(whole.quant_format, shard)
        assert quant_format and stored
        # A shard with smaller groups repeats their scales.
        groups = np.arange(stored.start, stored.stop, quant_format.group) // whole.quant_format.group
        codes = np.ascontiguousarray(whole.codes[:, stored.start : stored.stop])
        return replace(whole, quant_format=quant_format, codes=codes, words=whole.words.take(groups, 1))

    def adapter(self, whole: LoRAAdapter) -> LoRAAdapter:
        """Shard LoRA's B matrix for a column parallel layer, and its A matrix for a row parallel one."""

        def shard_lora(name: str, matrices: LoRAWeights) -> LoRAWeights:
            if (shard := self._shards.get(name)) is None:
                return matrices
            down, up = matrices
            return LoRAWeights(shard.of(down), up) if shard.axis else LoRAWeights(down, shard.of(up))

        return replace(whole, matrices={name: shard_lora(name, matrices) for name, matrices in whole.matrices.items()})


def _stored_columns(quant_format: QuantFormat, shard: WeightShard) -> range | None:
    """The stored columns of a shard's inputs, or None unless they are contiguous and in order."""
    stored = shard.indices if quant_format.columns is None else np.argsort(quant_format.columns)[shard.selection]
    return range(int(stored[0]), int(stored[-1]) + 1) if (np.diff(stored) == 1).all() else None
