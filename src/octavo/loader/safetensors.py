"""Reads safetensors files, and checks them for corruption.

Each tensor is memory-mapped separately, so that its memory is released when it is dropped.
"""

import contextlib
import hashlib
import json
import math
import mmap
import os
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from octavo.core.errors import StartupError
from octavo.loader.files import check_not_lfs_pointer, in_hub_cache, read_error, read_json
from octavo.loader.weights import ALL_ROWS, Index, Tensor
from octavo.models.config import TensorType
from octavo.models.family import Shape

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

FLOAT_TYPES: dict[str, TensorType] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# All but the first three occur only in quantized checkpoints, and in EAGLE-3's table of token ids, d2t.
_NUMPY_TYPES = {
    "F32": "<f4",
    "F16": "<f2",
    "BF16": "<u2",
    "I64": "<i8",
    "I32": "<i4",
    "I8": "i1",
    "U8": "u1",
    "F8_E4M3": "u1",
    "F8_E8M0": "u1",
}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
# Constant buffers in old checkpoints: RoPE tables, GPT-2's causal mask and BERT's position ids.
_IGNORED_BUFFERS = (
    "rotary_emb.inv_freq",
    "rotary_emb.cos_cached",
    "rotary_emb.sin_cached",
    ".attn.bias",
    ".attn.masked_bias",
    "embeddings.position_ids",
    "t2d",  # EAGLE-3 needs it only for training
)


@dataclass(frozen=True, slots=True)
class WeightFile:
    """A file as it was when its header was read. A load opens it again for each tensor, for up to minutes."""

    path: Path  # as given
    target: Path  # without symbolic links, which may be switched to another release meanwhile
    stat: os.stat_result = field(compare=False)

    @classmethod
    def at(cls, path: Path) -> "WeightFile":
        target = Path(os.path.realpath(path))
        return cls(path, target, target.stat())

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with self.target.open("rb") as file:
            now = os.fstat(file.fileno())
            # Not ctime, which Kubernetes changes whenever another pod mounts the volume.
            if (now.st_size, now.st_mtime_ns) != (self.stat.st_size, self.stat.st_mtime_ns):
                raise StartupError(f"{self.path} changed while it was being loaded: start again")
            yield file


@dataclass(frozen=True, slots=True)
class StoredTensor:
    file: WeightFile
    offset: int
    type: str
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape) * np.dtype(_NUMPY_TYPES[self.type]).itemsize

    @property
    def end(self) -> int:
        return self.offset + self.size

    @property
    def row_size(self) -> int:
        return self.size // math.prod(self.shape[:-1])

    @property
    def can_stay_mapped(self) -> bool:
        """Whether its bytes are aligned floats, in a file that will not change."""
        is_floats = self.type in FLOAT_TYPES and self.offset % np.dtype(_NUMPY_TYPES[self.type]).itemsize == 0
        return is_floats and in_hub_cache(self.file.target)

    def map(self) -> NDArray[Any]:
        """The result may be unaligned."""
        padding = self.offset % mmap.ALLOCATIONGRANULARITY
        try:
            with self.file.open() as file:
                mapping = mmap.mmap(
                    file.fileno(), padding + self.size, offset=self.offset - padding, access=mmap.ACCESS_READ
                )
        except OSError as error:
            raise read_error(self.file.path, error) from None
        return np.frombuffer(mapping, _NUMPY_TYPES[self.type], offset=padding).reshape(self.shape)

    def map_rows(self) -> NDArray[Any]:
        """As a matrix, with the rows of stacked experts numbered through."""
        return self.map().reshape(math.prod(self.shape[:-1]), self.shape[-1])

    def tensor_of(self, data: NDArray[Any]) -> Tensor:
        """`data` is part of this tensor's floats."""
        return Tensor(np.require(data, requirements=("C", "A")), FLOAT_TYPES[self.type])


class SafetensorsWeights:
    """The `StoredWeights` in a folder. Opening it reads and checks only the headers."""

    def __init__(self, folder: Path, model: str, *, packed: bool = False, modules: Iterable[str] = ()) -> None:
        """`modules` are subfolders with further weights, whose names then begin with the subfolder's."""
        self.name = model
        paths = [folder / name for name in shard_names(folder, (path.name for path in folder.iterdir()))]
        self.tensors: dict[str, StoredTensor] = {}
        for path in paths:
            for name, stored in _read_header(path, packed).items():
                if (first := self.tensors.setdefault(name, stored)) is not stored:
                    raise StartupError(f"{name} is in both {first.file.path} and {path}: export the model again")
        for module in modules:
            own = _read_header(folder / module / SINGLE_FILE, False)
            self.tensors |= {f"{module}.{name}": stored for name, stored in own.items()}
        self.identity = fingerprint_files(self.tensors.values())

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: stored.shape for name, stored in self.tensors.items()}

    @property
    def dtype(self) -> TensorType:
        values: Counter[TensorType] = Counter()
        for stored in self.tensors.values():
            if stored.type in FLOAT_TYPES:
                values[FLOAT_TYPES[stored.type]] += math.prod(stored.shape)
        return values.most_common(1)[0][0] if values else "float16"

    def quant_format(self, name: str) -> None:
        return None

    def read(self, name: str, shape: Shape) -> Tensor:
        stored = self._floats(name, shape)
        return stored.tensor_of(stored.map())

    def read_part(self, name: str, rows: Index, columns: slice = ALL_ROWS) -> Tensor:
        stored = self._floats(name, self.tensors[name].shape)
        return stored.tensor_of(stored.map_rows()[rows, columns])

    def _floats(self, name: str, shape: Shape) -> StoredTensor:
        stored = self.tensors.get(name)
        if stored is None or stored.type not in FLOAT_TYPES or stored.shape != shape:
            raise StartupError(f"the checkpoint has no tensor {name} of floats in the shape {list(shape)}")
        return stored


def shard_names(folder: Path, present: Iterable[str]) -> list[str]:
    """Choose the weight files among the file names in `present`. The index, if there is one, must be in `folder`."""
    names = set(present)
    if SINGLE_FILE in names:
        return [SINGLE_FILE]
    consolidated = consolidated_names(names)
    if INDEX_FILE in names:
        files = read_json(folder / INDEX_FILE).get("weight_map")
        if not isinstance(files, dict) or not files or not all(map(_is_file_name, files.values())):
            raise StartupError(f"{folder / INDEX_FILE} must map tensors to files beside it: download it again")
        shards = sorted(set(files.values()))
        return consolidated if consolidated and names.isdisjoint(shards) else shards
    if whole := _complete_set(names, "model") or consolidated:
        return whole
    if shards := sorted(
        name for name in names if name.endswith(".safetensors") and not name.startswith((".", "consolidated-"))
    ):
        return shards
    if pickles := sorted(name for name in names if name.endswith((".bin", ".pt", ".pth", ".ckpt"))):
        raise StartupError(
            f"the weights in {folder} are pickles ({pickles[0]}), which can run code and are never loaded: "
            "convert them to safetensors with Transformers' save_pretrained"
        )
    raise StartupError(f"{folder} has no {SINGLE_FILE}: download the weights, or try --load-format dummy")


def consolidated_names(present: Collection[str]) -> list[str]:
    """Mistral's repositories hold a second copy of the weights in Mistral's format, and vLLM downloads only that."""
    return _complete_set(present, "consolidated")


def _complete_set(present: Collection[str], stem: str) -> list[str]:
    """STEM.safetensors, or all of STEM-00001-of-0000N.safetensors and so on. Empty if any is missing."""
    if f"{stem}.safetensors" in present:
        return [f"{stem}.safetensors"]
    parts = [part for name in present if (part := re.fullmatch(rf"{stem}-\d+-of-(\d+)\.safetensors", name))]
    return sorted(part[0] for part in parts) if all(int(part[1]) == len(parts) for part in parts) else []


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and name == Path(name).name and name not in ("", "..")


def _read_header(path: Path, packed: bool) -> dict[str, StoredTensor]:
    try:
        source = WeightFile.at(path)
        with source.open() as file:
            size = source.stat.st_size
            head = file.read(64)
            check_not_lfs_pointer(path, head)
            length = int.from_bytes(head[:8], "little")
            if length > _MAX_HEADER_BYTES:
                raise StartupError(f"{path} is not a safetensors file: download or convert it again")
            _require_size(path, size, 8 + length)
            file.seek(8)
            header = json.loads(file.read(length))
        tensors = {
            name: _parse_entry(source, 8 + length, name, entry, packed or name == "d2t")
            for name, entry in header.items()
            if name != "__metadata__" and not name.endswith(_IGNORED_BUFFERS)
        }
        end = 8 + length
        for stored in sorted(tensors.values(), key=lambda stored: (stored.offset, stored.size)):
            if stored.offset < end:
                raise ValueError("tensors overlap")
            end = stored.end
    except StartupError:
        raise
    except OSError as error:
        raise read_error(path, error) from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise StartupError(f"the header of {path} is damaged ({error}): download the file again") from None
    _require_size(path, size, end)
    return tensors


def _parse_entry(file: WeightFile, data_offset: int, name: str, entry: dict[str, Any], packed: bool) -> StoredTensor:
    if entry["dtype"] not in (known := _NUMPY_TYPES if packed else FLOAT_TYPES):
        raise StartupError(
            f"{name} in {file.path} has the type {entry['dtype']}, but only {', '.join(known)} are supported"
            f"{'' if packed else ' without a quantization_config'}: serve the unquantized model, with --quantization "
            "int4 if memory is short"
        )
    begin, end = entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (begin, end, *entry["shape"])):
        raise ValueError(f"{name} has an invalid shape or offset")
    stored = StoredTensor(file, data_offset + begin, entry["dtype"], tuple(entry["shape"]))
    if stored.size != end - begin:
        raise ValueError(f"the size of {name} does not fit its shape")
    return stored


def _require_size(path: Path, size: int, needed: int) -> None:
    if size < needed:
        raise StartupError(f"{path} is truncated, at {size:,} of at least {needed:,} bytes: download it again")


def fingerprint_files(tensors: Iterable[StoredTensor]) -> str:
    """Includes ctime because, unlike mtime, a copying tool cannot preserve it."""
    files = dict.fromkeys(stored.file for stored in tensors)
    facts = [(str(file.target), file.stat.st_size, file.stat.st_mtime_ns, file.stat.st_ctime_ns) for file in files]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


_SAMPLES = 64  # spread evenly over a file, plus one at the end of each tensor that must not be zero
_SAMPLE_BYTES = 64
_MIN_CORRUPT_BYTES = 4096  # one disk block
_SCAN_CHUNK_BYTES = 1 << 16


@dataclass(frozen=True)
class VocabPadding:
    """The matrices that have a row for each token, and may be padded with rows of zeros."""

    matrices: Collection[str]
    count_tokens: Callable[[], int]  # slow

    def lacks_rows(self, name: str, stored: StoredTensor, zeros_from: int) -> bool:
        """Whether zeros from this offset to the end cover more than the padding and a few untrained tokens."""
        if name not in self.matrices:
            return False
        rows = stored.shape[0]
        reached = (zeros_from - stored.offset) * rows // stored.size + rows // 64
        return reached < rows and reached < self.count_tokens()


def check_integrity(
    tensors: Mapping[str, StoredTensor], nonzero: Collection[str], vocab_padding: VocabPadding | None = None
) -> None:
    """Raise `StartupError` if a file has zeros where weights should be. Tensors in `nonzero` must not be all zeros.

    A downloader may allocate a file's full size first, so an interrupted download can have the right size and hold
    zeros. Reading every byte would double the start-up time, so each file is only sampled. Intact models have zeros
    too (padded vocabularies, pruned heads and experts), but those are whole rows, which corruption seldom is.
    """
    by_file: dict[WeightFile, list[tuple[str, StoredTensor]]] = {}
    for name, stored in sorted(tensors.items(), key=lambda item: item[1].offset):
        if stored.size:
            by_file.setdefault(stored.file, []).append((name, stored))
    for source, file_tensors in by_file.items():
        try:
            with source.open() as file:
                damaged = next(
                    _ZeroScanner(file.fileno(), file_tensors, nonzero, vocab_padding).corrupt_tensors(), None
                )
        except OSError as error:
            raise read_error(source.path, error) from None
        if damaged:
            raise StartupError(
                f"{source.path} is damaged: it has zeros where the weights of {damaged} should be, probably from an "
                "interrupted download or copy. Get the file again (`hf download` needs --force-download)"
            )


@dataclass(frozen=True)
class _ZeroScanner:
    descriptor: int
    tensors: list[tuple[str, StoredTensor]]  # sorted by offset
    nonzero: Collection[str]
    vocab_padding: VocabPadding | None

    def corrupt_tensors(self) -> Iterator[str]:
        """For each sample that is all zeros, scan back to where the zeros begin."""
        offsets = [stored.offset for _, stored in self.tensors]
        scanned_to = self.tensors[-1][1].end
        for position in sorted(self._sample_ends(), reverse=True):
            while offsets[0] < position <= scanned_to:
                name, stored = self.tensors[bisect_left(offsets, position) - 1]
                end = min(position, stored.end)
                if not self._is_zero(max(end - _SAMPLE_BYTES, stored.offset), end):
                    break
                # A tensor that seems to be pruned is not read in full, since there may be thousands.
                pruned = name not in self.nonzero and self._is_zero(stored.offset, stored.offset + _SAMPLE_BYTES)
                start = stored.offset if pruned else self._start_of_zeros(stored.offset, end)
                if self._is_corrupt(name, stored, start, end):
                    yield name
                position = scanned_to = start
                if start > stored.offset:
                    break

    def _sample_ends(self) -> Iterator[int]:
        size = self.tensors[-1][1].end
        yield from (size * (sample + 1) // _SAMPLES for sample in range(_SAMPLES))
        yield from (stored.end for name, stored in self.tensors if name in self.nonzero)
        with contextlib.suppress(OSError):  # most file systems can report the first hole in a sparse file
            yield os.lseek(self.descriptor, 0, os.SEEK_HOLE) + _SAMPLE_BYTES

    def _is_corrupt(self, name: str, stored: StoredTensor, start: int, end: int) -> bool:
        if start == stored.offset:
            return end == stored.end and name in self.nonzero
        if end == stored.end and self.vocab_padding and self.vocab_padding.lacks_rows(name, stored, start):
            return True
        return self._starts_mid_row(stored, start)

    def _starts_mid_row(self, stored: StoredTensor, start: int) -> bool:
        """Whether a long run of zeros begins inside a row, at columns where the row before has weights."""
        row = stored.row_size
        rest = (stored.offset - start) % row
        if rest < _SAMPLE_BYTES or start - row < stored.offset or not self._is_zero(start, start + _MIN_CORRUPT_BYTES):
            return False
        before = os.pread(self.descriptor, min(rest, _MIN_CORRUPT_BYTES), start - row)
        return before.count(0) < 0.6 * len(before)  # bfloat16 that was saved as float32 has two zero bytes in four

    def _start_of_zeros(self, lower_bound: int, end: int) -> int:
        while end > lower_bound:
            start = max(end - _SCAN_CHUNK_BYTES, lower_bound)
            if not self._is_zero(start, end):
                return start + len(os.pread(self.descriptor, end - start, start).rstrip(b"\0"))
            end = start
        return lower_bound

    def _is_zero(self, start: int, end: int) -> bool:
        data = os.pread(self.descriptor, end - start, start)
        return data == bytes(len(data))
