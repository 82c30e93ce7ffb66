"""Parses the headers of a GGUF file, or of all its parts.

The `gguf` package's reader is not used, because it takes many seconds over a vocabulary of today's size.
"""

import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGMLQuantizationType

from octavo.core.errors import StartupError
from octavo.loader.files import check_not_lfs_pointer, read_error
from octavo.loader.gguf_blocks import BLOCK_TYPES, block_size
from octavo.loader.safetensors import FLOAT_TYPES, StoredTensor, WeightFile
from octavo.models.config_dict import ConfigDict
from octavo.models.family import Shape

_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")
_MAX_ARRAY_LENGTH = 1 << 21  # the longest arrays in real files, the merges, have well under a million items
_MAX_DIMENSIONS = 4
_STRING_KEYS = ("general.architecture", "tokenizer.ggml.model", "tokenizer.ggml.pre")
_ARRAY_KEYS: dict[str, type | tuple[type, ...]] = {
    "tokenizer.ggml.tokens": str,
    "tokenizer.ggml.merges": str,
    "tokenizer.ggml.token_type": int,
    "tokenizer.ggml.scores": (float, int),
}
_PART_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


class GgufTensor(NamedTuple):
    type: str
    shape: Shape
    stored: StoredTensor  # for a quantized tensor, its bytes


class GgufFile(NamedTuple):
    metadata: ConfigDict
    tensors: dict[str, GgufTensor]


def read_gguf(path: Path) -> GgufFile:
    """`path` may be any part of a split file."""
    given = _read_part(path)
    if (count := given.metadata.get_int("split.count", 1, minimum=0)) <= 1:
        return given
    if not (name := _PART_NAME.fullmatch(path.name)) or int(name[2]) != count:
        raise StartupError(
            f"{path} is one of {count} parts, which must be named like NAME-00001-of-{count:05}.gguf: rename them"
        )
    parts: list[GgufFile] = []
    for index in range(count):
        own = path.with_name(f"{name[1]}-{index + 1:05}-of-{name[2]}{name[3]}")
        parts.append(given if own == path else _read_part(own))
        if [parts[-1].metadata.content.get(f"split.{key}") for key in ("no", "count")] != [index, count]:
            raise StartupError(f"{own} is not part {index + 1} of {count}: download all the parts again")
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    if len(tensors) < sum(len(part.tensors) for part in parts):
        raise StartupError(f"the parts of {path} are from different files: download them all again")
    return GgufFile(parts[0].metadata, tensors)


def _read_part(path: Path) -> GgufFile:
    try:
        source = WeightFile.at(path)
        with source.open() as file:
            check_not_lfs_pointer(path, file.read(64))
            try:
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    return _Parser(source, data).parse()
            except StartupError as error:
                raise StartupError(f"{path}: {error}") from None
    except StartupError:
        raise
    except OSError as error:
        raise read_error(path, error) from None
    except (ValueError, KeyError, OverflowError, struct.error, RecursionError) as error:
        raise StartupError(f"{path}: it is truncated, or is not a GGUF file ({error}): download it again") from None


class _Parser:
    def __init__(self, file: WeightFile, data: mmap.mmap) -> None:
        self._file, self._data, self._at = file, data, 0

    def parse(self) -> GgufFile:
        magic, version, tensor_count, key_count = self._numbers("4sIQQ")
        if magic == b"GGUF" and version >> 24 and not version & 0xFFFFFF:
            raise StartupError("it is big-endian: choose the usual, little-endian file")
        if magic != b"GGUF" or version not in (2, 3):
            raise ValueError("its first bytes are wrong")
        keys = range(self._checked_length(key_count))
        metadata = ConfigDict({self._strings(1)[0]: self._value(*self._numbers("I")) for _ in keys})
        if damaged := [key for key, value in metadata.content.items() if not _has_expected_type(key, value)]:
            raise StartupError(f"its {damaged[0]} is damaged: download or convert it again")
        described = [self._description() for _ in range(self._checked_length(tensor_count))]
        start = self._at + -self._at % metadata.get_int("general.alignment", 32)
        tensors = {name: self._tensor(name, shape, kind, start + offset) for name, shape, kind, offset in described}
        if len(tensors) < len(described):
            raise ValueError("two tensors have the same name")
        return GgufFile(metadata, tensors)

    def _numbers(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return values

    def _checked_length(self, length: int) -> int:
        if length > min(_MAX_ARRAY_LENGTH, len(self._data) - self._at):
            raise ValueError(f"a list has {length:,} items")
        return length

    def _strings(self, count: int) -> list[str]:
        data, size, at, strings = self._data, len(self._data), self._at, []
        for _ in range(count):
            start = at + _LENGTH.size
            if (at := start + _LENGTH.unpack_from(data, at)[0]) > size:
                raise ValueError("a string has no end")
            strings.append(data[start:at].decode())
        self._at = at
        return strings

    def _value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._strings(1)[0] if kind == _STRING else self._numbers(_NUMBERS[kind])[0]
        kind, length = self._numbers("IQ")
        if kind == _ARRAY:
            return [self._value(kind) for _ in range(self._checked_length(length))]
        length = self._checked_length(length)
        return self._strings(length) if kind == _STRING else list(self._numbers(f"{length}{_NUMBERS[kind]}"))

    def _description(self) -> tuple[str, Shape, int, int]:
        """A tensor's name, shape, type and offset."""
        name, (dimensions,) = self._strings(1)[0], self._numbers("I")
        if not 0 < dimensions <= _MAX_DIMENSIONS or not all(shape := self._numbers(f"{dimensions}Q")):
            raise StartupError(f"its {name} is damaged: download or convert it again")
        kind, offset = self._numbers("IQ")
        return name, shape[::-1], kind, offset

    def _tensor(self, name: str, shape: Shape, number: int, offset: int) -> GgufTensor:
        kind = next((each.name for each in GGMLQuantizationType if each == number), f"number {number}")
        if kind in FLOAT_TYPES:
            stored = StoredTensor(self._file, offset, kind, shape)
        elif kind in BLOCK_TYPES:
            values, size = block_size(kind)
            if shape[-1] % values:
                raise ValueError(f"the rows of {name} are not whole blocks")
            stored = StoredTensor(self._file, offset, "U8", (*shape[:-1], shape[-1] // values * size))
        else:
            raise StartupError(
                f"{name} has the type {kind}, but only {', '.join([*FLOAT_TYPES, *BLOCK_TYPES])} are supported: "
                "choose a file such as Q4_K_M or Q8_0"
            )
        if stored.end > len(self._data):
            raise ValueError(f"it ends before {name} does")
        return GgufTensor(kind, shape, stored)


def _has_expected_type(key: str, value: object) -> bool:
    if key in _ARRAY_KEYS:  # the items of a list are all of one type
        return isinstance(value, list) and all(isinstance(item, _ARRAY_KEYS[key]) for item in value[:1])
    return key not in _STRING_KEYS or isinstance(value, str)
