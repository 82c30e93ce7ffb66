"""Presents a checkpoint under the model's names, and reads only the needed part of a fused or stacked tensor."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from octavo.core.errors import StartupError
from octavo.loader.safetensors import StoredTensor
from octavo.loader.weights import ALL_ROWS, Index, QuantFormat, QuantizedWeight, Tensor, join_rows
from octavo.models import families
from octavo.models.config import ModelConfig, TensorType
from octavo.models.family import EMBEDDING, Shape, TensorView, WeightsMapper

_CHUNK_VALUES = 1 << 26  # of a stored matrix, at a time, when only some of its columns are needed


class StoredWeights(Protocol):
    """A checkpoint's tensors under Transformers' names. The rows of stacked experts are numbered through."""

    @property
    def name(self) -> str: ...

    @property
    def identity(self) -> str: ...

    @property
    def dtype(self) -> TensorType: ...

    @property
    def shapes(self) -> Mapping[str, Shape]:
        """A quantized matrix has one entry, with the shape that it stands for."""

    @property
    def tensors(self) -> Mapping[str, StoredTensor]:
        """Where the bytes are."""

    def quant_format(self, name: str) -> QuantFormat | None:
        """Whether or not the format has a kernel."""

    def read(self, name: str, shape: Shape) -> Tensor: ...

    def read_part(self, name: str, rows: Index, columns: slice = ALL_ROWS) -> Tensor | QuantizedWeight:
        """Quantized if the matrix has a `quant_format`, and then `columns` must be whole groups."""


class MappedWeights:
    """A `WeightSource` with the views that the family's `WeightsMapper` gives."""

    def __init__(self, source: StoredWeights, config: ModelConfig, mapper: WeightsMapper | None = None) -> None:
        self.name, self.dtype = source.name, source.dtype
        self._source, self._stored_shapes = source, source.shapes
        self.views: dict[str, TensorView] = {}
        mapper = mapper or families()[config.family].weights_mapper(config)
        # config.json can change how the same files are read, as DeepSeek's `rope_interleave` does.
        self.identity = f"{source.identity} {hashlib.sha256(repr(mapper).encode()).hexdigest()}"
        self.skipped_vision = 0 if config.encoder else sum(map(mapper.is_vision, self._stored_shapes))
        wanted = config.encoder.shapes if config.encoder else {}
        for stored, shape in self._stored_shapes.items():
            for name, view in mapper.map(stored, shape, config):
                if mapper.is_vision(stored) and name not in wanted:
                    continue
                if (first := self.views.setdefault(name, view)) is not view:
                    raise StartupError(
                        f"{self.name} holds both {first.stored_name} and {stored}: export the model again"
                    )

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: view.shape for name, view in self.views.items()}

    @property
    def embedding_stays_mapped(self) -> bool:
        view = self.views.get(EMBEDDING)
        if view is None or view != TensorView(view.stored_name, view.shape):
            return False
        stored = self._source.tensors.get(view.stored_name)
        return stored is not None and stored.can_stay_mapped

    def quant_format(self, name: str) -> QuantFormat | None:
        view = self.views[name]
        if view.transposed or len(view.shape) != 2 or not (stored := self._source.quant_format(view.stored_name)):
            return None
        usable = stored.has_kernel(view.shape[1]) and (view.columns is None or stored.keeps_groups(view.columns))
        return stored if usable else None

    def read_quantized(self, name: str, rows: slice = ALL_ROWS) -> QuantizedWeight:
        view = self.views[name]
        part = self._read_part(view, (view.rows or range(view.shape[0]))[rows], view.columns)
        assert isinstance(part, QuantizedWeight)
        return part

    def read(self, name: str, shape: Shape) -> Tensor:
        if (view := self.views.get(name)) is None or view.shape != shape:
            raise StartupError(f"the checkpoint has no tensor {name} of the shape {list(shape)}")
        if len(shape) == 2 and not view.add_one:
            return self.read_rows(name, ALL_ROWS)
        tensor = self._source.read(view.stored_name, self._stored_shapes[view.stored_name])
        if view.add_one:
            return Tensor(tensor.to_float32() + 1, "float32")
        data = tensor.data if view.expert is None else tensor.data[view.expert]
        return Tensor(np.ascontiguousarray(data if view.rows is None else data[_as_index(view.rows)]), tensor.dtype)

    def read_rows(self, name: str, rows: slice) -> Tensor:
        """Some rows of a matrix, dequantized if need be."""
        view = self.views[name]
        if view.flattened:
            tensor = self._source.read(view.stored_name, self._stored_shapes[view.stored_name])
            return Tensor(tensor.data.reshape(view.shape)[rows], tensor.dtype)
        wanted = (view.rows or range(view.shape[0]))[rows]
        if view.transposed:
            part = self._read_part(view, view.columns or range(view.shape[1]), None).dequantized()
            return Tensor(_transposed(part.data[:, _as_index(wanted)]), part.dtype)
        return self._read_part(view, wanted, view.columns).dequantized()

    def _read_part(
        self, view: TensorView, rows: Sequence[int], columns: Sequence[int] | None
    ) -> Tensor | QuantizedWeight:
        """`rows` and `columns` are those of the stored matrix, or of the view's expert."""
        name = view.stored_name
        height, width = self._stored_shapes[name][-2:]
        first = (view.expert or 0) * height
        if columns is None:
            return self._source.read_part(name, _as_index(rows, first))
        step, quant_format = max(_CHUNK_VALUES // width, 1), self._source.quant_format(name)
        chunks = [_as_index(rows[start : start + step], first) for start in range(0, len(rows), step)]
        if isinstance(run := _as_index(columns), slice) and (not quant_format or quant_format.keeps_groups(columns)):
            return join_rows([self._source.read_part(name, chunk, run) for chunk in chunks])
        wide = (self._source.read_part(name, chunk).dequantized() for chunk in chunks)
        return join_rows([Tensor(np.ascontiguousarray(each.data[:, run]), each.dtype) for each in wide])


def _as_index(indices: Sequence[int], first: int = 0) -> Index:
    """numpy takes a slice without copying."""
    if isinstance(indices, range):
        return slice(first + indices.start, first + indices.stop, indices.step)
    return np.array(indices, np.intp) + first


def _transposed(matrix: np.ndarray) -> np.ndarray:
    """In strips that fit the cache, which is several times faster than numpy's own copy."""
    out = np.empty(matrix.shape[::-1], matrix.dtype)
    for start in range(0, len(matrix), 64):
        out[:, start : start + 64] = matrix[start : start + 64].T
    return out
