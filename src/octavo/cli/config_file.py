"""Reads `--config`. A plain value is kept as it was typed, so that a key such as 0123 is not taken for a number."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import yaml

from octavo.cli.flags import Flags
from octavo.cli.sources import Assignment, assign
from octavo.core.errors import StartupError
from octavo.core.yaml_files import MOST_CHARACTERS, is_null, read_yaml


def from_file(path: str, flags: Flags, problems: list[str]) -> Iterator[Assignment]:
    try:
        entries = read_yaml(path, partial(_entries, path))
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


def _entries(path: str, loader: Any, documents: list[yaml.Node]) -> list[tuple[int, str, list[str] | None]]:
    entries = []
    for root in documents:
        if not isinstance(root, yaml.MappingNode):
            raise StartupError(f"{path} must have a flag on each line, such as `max-model-len: 4096`")
        for key, value in root.value:
            items = value.value if isinstance(value, yaml.SequenceNode) else [value]
            texts = None if is_null(value) else [_text(loader, item) for item in items]
            entries.append((key.start_mark.line + 1, _text(loader, key), texts))
    return entries


def _text(loader: Any, node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    pieces, length = [], 0
    for piece in json.JSONEncoder(default=str).iterencode(loader.construct_object(node, deep=True)):
        pieces.append(piece)
        if (length := length + len(piece)) > MOST_CHARACTERS:  # aliases can multiply a small file
            raise ValueError("it is too long")
    return "".join(pieces)
