"""Reads a user's YAML file as nodes, which know their lines and keep each plain value as it was typed."""

import os
import re
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, TypeVar

import yaml

from octavo.core.errors import StartupError
from octavo.core.text_files import open_text

MOST_CHARACTERS = 1 << 20
MOST_NESTING = 64
MOST_VALUES = 1 << 20  # with all that aliases bring in, which can double on each line

_Content = TypeVar("_Content")


def read_yaml(path: str, read: Callable[[Any, list[yaml.Node]], _Content]) -> _Content:
    """`read` takes the loader and the file's documents, without the empty ones."""
    with open_text(os.path.expanduser(path)) as file:
        text = file.read(MOST_CHARACTERS + 1)
    if len(text) > MOST_CHARACTERS:
        raise StartupError(f"{path} is longer than {MOST_CHARACTERS} characters: check that it is the right file")
    try:
        try:
            return read(*_documents(text))
        except yaml.scanner.ScannerError:  # editors leave tabs and no-break spaces where YAML wants spaces
            return read(*_documents(text.replace("\xa0", " ").expandtabs(2)))
    except _PastLimitError as error:
        raise StartupError(f"{path}, {error}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise StartupError(f"{path}, line {line} is not plain text: save the file as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        begun = error.context_mark.line + 1 if error.context_mark else line
        within = f", in what begins on line {begun}" if begun != line else ""
        problem = re.sub(r"(undefined alias|tag handle) .*", r"\1", str(error.problem))  # what follows may be a key
        raise StartupError(f"{path}, line {line} is not valid YAML ({problem}{within}): mend it") from None
    except StartupError:
        raise
    # PyYAML checks neither the size of an escape, nor that a value fits its tag, as in `!!bool maybe`.
    except (ValueError, TypeError, RecursionError, OverflowError, LookupError, AttributeError) as error:
        raise StartupError(f"{path} holds a value that JSON cannot ({error}): mend it") from None


def is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")


class _PastLimitError(Exception):
    def __init__(self, mark: Any, problem: str = f"is nested more than {MOST_NESTING} deep: flatten it") -> None:
        super().__init__(f"line {mark.line + 1} {problem}")


class _Loader(yaml.SafeLoader):
    """Refuses deep nesting early, since the time to scan it, and to follow aliases into it, grows with its square."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._sizes: dict[yaml.Node, tuple[int, int]] = {}  # depth and values, of the lists and mappings so far

    def fetch_more_tokens(self) -> None:
        if self.flow_level + len(self.indents) > MOST_NESTING:
            raise _PastLimitError(self.get_mark())
        super().fetch_more_tokens()

    def compose_sequence_node(self, anchor: Any) -> yaml.SequenceNode:
        node = super().compose_sequence_node(anchor)
        self._measure(node, node.value)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        self._measure(node, chain.from_iterable(node.value))
        return node

    def _measure(self, node: yaml.Node, children: Iterable[yaml.Node]) -> None:
        sizes = [self._sizes.get(child, (0, 1)) for child in children]
        depth = 1 + max((depth for depth, _ in sizes), default=0)
        values = 1 + sum(values for _, values in sizes)
        if depth > MOST_NESTING:
            raise _PastLimitError(node.start_mark)
        if values > MOST_VALUES:
            raise _PastLimitError(node.start_mark, f"has more than {MOST_VALUES} values: use fewer aliases")
        self._sizes[node] = depth, values


def _documents(text: str) -> tuple[Any, list[yaml.Node]]:
    loader: Any = _Loader(text)
    documents = []
    while loader.check_node():
        if not is_null(root := loader.get_node()):
            documents.append(root)
    return loader, documents
