"""Reads a user's YAML file as nodes, which know their lines and keep each plain value as it was typed."""

import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

import yaml

from octavo.core.errors import StartupError
from octavo.core.text_files import open_text

MOST_CHARACTERS = 1 << 20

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


def _documents(text: str) -> tuple[Any, list[yaml.Node]]:
    loader: Any = yaml.SafeLoader(text)
    documents = []
    while loader.check_node():
        if not is_null(root := loader.get_node()):
            documents.append(root)
    return loader, documents
