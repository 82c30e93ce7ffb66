"""Opens a GGUF file so that the rest of octavo sees a Transformers checkpoint."""

import json
import math
import os
import re
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from octavo.core.errors import StartupError
from octavo.loader.gguf_architectures import ROPE_DIVISORS, Conversion, Target, Targets, undo_conversion
from octavo.loader.gguf_blocks import BLOCK_TYPES, block_size, unpack_rows
from octavo.loader.gguf_container import GgufFile, GgufTensor, read_gguf
from octavo.loader.gguf_tokenizer import to_generation_config, to_tokenizer_config, to_tokenizer_json
from octavo.loader.safetensors import fingerprint_files
from octavo.loader.weights import ALL_ROWS, Index, QuantFormat, QuantizedWeight, Tensor
from octavo.models.config import TensorType
from octavo.models.family import Shape


class _Entry(NamedTuple):
    tensor: GgufTensor
    target: Target
    shape: Shape  # as Transformers has it
    quant_format: QuantFormat | None  # None if it is dequantized as it is read


class GgufWeights:
    """The `StoredWeights` in a GGUF file."""

    dtype: TensorType = "bfloat16"

    def __init__(self, file: GgufFile, model: str, conversion: Conversion) -> None:
        self.name, self.identity = model, fingerprint_files(tensor.stored for tensor in file.tensors.values())
        self._entries: dict[str, _Entry] = {}
        for name, tensor in file.tensors.items():
            layer = re.match(r"blk\.(\d{1,9})\.", name)
            if name == ROPE_DIVISORS or (layer and int(layer[1]) in conversion.mtp_layers):
                continue
            for entry in _entries(name, tensor, _targets(name[layer.end() :] if layer else name, conversion.targets)):
                own = f"model.layers.{layer[1]}.{entry.target.name}" if layer else entry.target.name
                if self._entries.setdefault(own, entry) is not entry:
                    raise StartupError(f"it holds {own} twice, once as {name}: convert it again")
        self.shapes = {name: entry.shape for name, entry in self._entries.items()}
        # A tensor that holds several of Transformers' is checked once.
        self.tensors = {name: stored for stored, name in {e.tensor.stored: n for n, e in self._entries.items()}.items()}

    def quant_format(self, name: str) -> QuantFormat | None:
        return self._entries[name].quant_format

    def read(self, name: str, shape: Shape) -> Tensor:
        tensor, target, shape, _ = self._entries[name]
        if len(tensor.shape) > 1:
            whole = _read_rows(tensor, ALL_ROWS if target.rows is None else target.rows).dequantized()
        else:
            whole = _read_rows(tensor, ALL_ROWS).dequantized()
            whole = whole if target.rows is None else Tensor(whole.data[0, target.rows], whole.dtype)
        if target.columns is not None:
            whole = Tensor(whole.data.take(target.columns, 1), whole.dtype)
        if target.convert:
            whole = Tensor(target.convert(whole.to_float32()), "float32")
        return Tensor(whole.data.reshape(shape), whole.dtype)

    def read_part(self, name: str, rows: Index, columns: slice = ALL_ROWS) -> Tensor | QuantizedWeight:
        tensor, target, shape, quant_format = self._entries[name]
        if target.reshape or target.convert or (target.columns is not None and not quant_format):
            whole = self.read(name, shape)
            return Tensor(np.ascontiguousarray(whole.data.reshape(-1, shape[-1])[rows, columns]), whole.dtype)
        rows = rows if target.rows is None else target.rows[rows]
        if target.columns is None:
            return _read_rows(tensor, rows, columns)
        part = _read_rows(tensor, rows)
        assert isinstance(part, QuantizedWeight)
        return part.take_columns(target.columns[columns])


def _read_rows(tensor: GgufTensor, rows: Index, columns: slice = ALL_ROWS) -> Tensor | QuantizedWeight:
    """Only the blocks that hold these columns are unpacked."""
    data = tensor.stored.map_rows()
    if tensor.type not in BLOCK_TYPES:
        return tensor.stored.tensor_of(data[rows, columns])
    (values, size), (start, stop, _) = block_size(tensor.type), columns.indices(tensor.shape[-1])
    part = unpack_rows(tensor.type, data[rows, start // values * size : -(-stop // values) * size])
    skipped = start % values
    return part.take_columns(slice(skipped, skipped + stop - start)) if skipped or stop % values else part


def _targets(name: str, targets: Targets) -> list[Target]:
    """An unknown name is kept, so that it is reported as an unexpected tensor."""
    module, _, part = name.rpartition(".")
    suffix = f".{part}" if name not in targets and part in ("weight", "bias") and module in targets else ""
    found = targets.get(name.removesuffix(suffix), name)
    listed = found if isinstance(found, list) else [found if isinstance(found, Target) else Target(found)]
    return [replace(target, name=target.name + suffix) for target in listed]


def _entries(name: str, tensor: GgufTensor, targets: list[Target]) -> Iterator[_Entry]:
    stored = tensor.shape
    height = math.prod(stored[:-1]) if len(stored) > 1 else stored[0]
    misfit = StartupError(f"{name} has the shape {list(stored)}, which does not fit its metadata: convert it again")
    if size := targets[0].interleaved:
        if size % 2 or height % size:
            raise misfit
        targets = [replace(targets[0], rows=np.arange(height).reshape(-1, size // 2, 2).swapaxes(1, 2).ravel())]
    if targets[0].rows is not None and height != sum(len(target.rows) for target in targets if target.rows is not None):
        raise misfit
    for target in targets:
        shape = stored if target.rows is None else (len(target.rows), *stored[1:][-1:])
        if target.columns is not None and shape[1:] != (len(target.columns),):
            raise misfit
        yield _Entry(tensor, target, target.reshape(shape) if target.reshape else shape, _quant_format(tensor, target))


def _quant_format(tensor: GgufTensor, target: Target) -> QuantFormat | None:
    if tensor.type not in BLOCK_TYPES or target.reshape or target.convert:
        return None
    quant_format = BLOCK_TYPES[tensor.type].quant_format
    if target.columns is not None:  # they can be reordered only in whole groups
        groups = target.columns.reshape(-1, quant_format.group) // quant_format.group
        return quant_format if (groups == groups[:, :1]).all() else None
    return quant_format


def open_gguf(model: str, *, tokenizer: bool) -> tuple[Path, GgufWeights]:
    """Return a temporary folder with the config and tokenizer, and the weights. The folder lives as long as they do."""
    path = Path(os.path.expanduser(model))
    file = read_gguf(path)
    try:
        conversion = undo_conversion(file)
        files = {
            "config.json": json.dumps(conversion.config),
            "generation_config.json": json.dumps(to_generation_config(file.metadata)),
        }
        if tokenizer:
            files |= {
                "tokenizer.json": to_tokenizer_json(file.metadata),
                "tokenizer_config.json": json.dumps(to_tokenizer_config(file.metadata)),
            }
        weights = GgufWeights(file, model, conversion)
    except StartupError as error:
        raise StartupError(f"{path}: {error}") from None
    folder = tempfile.TemporaryDirectory(prefix="octavo-gguf-")
    weakref.finalize(weights, folder.cleanup)
    for name, content in files.items():
        Path(folder.name, name).write_text(content, "utf-8")
    return Path(folder.name), weights
