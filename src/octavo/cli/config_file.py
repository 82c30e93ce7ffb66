"""Reads `--config`. A plain value is kept as it was typed, so that a key such as 0123 is not taken for a number."""

import json
import os
from collections.abc import Iterator
from typing import Any

import yaml

from octavo.cli.flags import Flags
from octavo.cli.sources import Assignment, assign
from octavo.core.errors import StartupError
from octavo.core.text_files import open_text

_MOST_CHARACTERS = 1 << 20


def from_file(path: str, flags: Flags, problems: list[str]) -> Iterator[Assignment]:
    try:
        entries = _read(path)
    except StartupError as error:
        problems.append(str(error))
        return
    for line, key, texts in entries:
        place = f"{path}, line {line}: "
        try:
            found = assign(flags, "--" + key.strip().lstrip("-"), texts or (), place)
        except ValueError as error:
            problems.append(f"{place}{error}")
            continue
        if found.flag.name == "config":
            problems.append(f"{place}one file cannot name another: merge them")
        elif texts is not None:
            yield found


def _read(path: str) -> list[tuple[int, str, list[str] | None]]:
    with open_text(os.path.expanduser(path)) as file:
        text = file.read(_MOST_CHARACTERS + 1)
    if len(text) > _MOST_CHARACTERS:
        raise StartupError(f"{path} is longer than {_MOST_CHARACTERS} characters: check that it is the file of flags")
    try:
        try:
            return list(_entries(path, text))
        except yaml.scanner.ScannerError:  # editors leave tabs and no-break spaces where YAML wants spaces
            return list(_entries(path, text.replace("\xa0", " ").expandtabs(2)))
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise StartupError(f"{path}, line {line} is not plain text: save the file as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise StartupError(f"{path}, line {line} is not valid YAML ({error.problem}): mend it") from None
    except StartupError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise StartupError(f"{path} holds a value that JSON cannot ({error}): mend it") from None


def _entries(path: str, text: str) -> Iterator[tuple[int, str, list[str] | None]]:
    loader: Any = yaml.SafeLoader(text)
    while loader.check_node():
        if _is_null(root := loader.get_node()):
            continue
        if not isinstance(root, yaml.MappingNode):
            raise StartupError(f"{path} must have a flag on each line, such as `max-model-len: 4096`")
        for key, value in root.value:
            items = value.value if isinstance(value, yaml.SequenceNode) else [value]
            texts = None if _is_null(value) else [_text(loader, item) for item in items]
            yield key.start_mark.line + 1, _text(loader, key), texts


def _is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")


def _text(loader: Any, node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    pieces, length = [], 0
    for piece in json.JSONEncoder(default=str).iterencode(loader.construct_object(node, deep=True)):
        pieces.append(piece)
        if (length := length + len(piece)) > _MOST_CHARACTERS:  # aliases can multiply a small file
            raise ValueError("it is too long")
    return "".join(pieces)
