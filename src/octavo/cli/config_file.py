"""Reads `--config`. A plain value is kept as it was typed, so that a key such as 0123 is not taken for a number."""

import json
from collections.abc import Callable, Iterator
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
            name = _text(loader, key)
            read = _model_text if name.strip().lstrip("-").lower() == "models" else _text
            entries.append((key.start_mark.line + 1, name, _texts(loader, value, read)))
    return entries


def _texts(loader: Any, node: yaml.Node, read: Callable[[Any, yaml.Node], str]) -> list[str] | None:
    texts, length = [], 0
    for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        texts.append(read(loader, item))
        if (length := length + len(texts[-1])) > MOST_CHARACTERS:
            raise ValueError("it is too long")
    return None if is_null(node) else texts


def _model_text(loader: Any, node: yaml.Node) -> str:
    """A model's own flags are kept as they were typed too."""
    if not isinstance(node, yaml.MappingNode):
        return _text(loader, node)
    loader.flatten_mapping(node)
    own, length = {}, 0
    for key, value in node.value:
        texts = own[_text(loader, key)] = _texts(loader, value, _text)
        if (length := length + sum(map(len, texts or ()))) > MOST_CHARACTERS:
            raise ValueError("it is too long")
    return json.dumps(own)


def _text(loader: Any, node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    pieces, length = [], 0
    for piece in json.JSONEncoder(default=str).iterencode(loader.construct_object(node, deep=True)):
        pieces.append(piece)
        if (length := length + len(piece)) > MOST_CHARACTERS:  # aliases can multiply a small file
            raise ValueError("it is too long")
    return "".join(pieces)
