"""Parses and writes large JSON in short calls, so that the event loop keeps running meanwhile.

msgspec and the json module hold the GIL for a whole call, even on another thread. For a body near --max-body-bytes
that stalls every stream and /health for a tenth of a second or more, and a few such bodies in a row for seconds. So
this module hands the parser one small chunk at a time.
"""

import json
import random
import re
from collections.abc import Iterable, Iterator, Mapping
from json.decoder import scanstring  # type: ignore[attr-defined]
from typing import Any

import msgspec

from octavo.core.cancellation import check_cancelled

# In characters. A chunk that ends inside a value is wasted work, so chunks grow only while they parse.
_MIN_CHUNK, _MAX_CHUNK = 512, 32 << 10
_ESCAPE_LENGTH = len(r"\u0000")

_SPACE = re.compile(r"[ \t\n\r]*")
_decode = json.JSONDecoder().raw_decode
_jitter = random.Random()  # so that items of equal size are not all split in the same wrong place


def dumps(content: Mapping[str, Any] | Iterable[Any]) -> bytes:
    """A list or an iterator, also among a mapping's values, is encoded one item at a time."""
    if not isinstance(content, Mapping):
        return b"".join(_array_parts(content))
    parts = [b"{"]
    for position, (name, value) in enumerate(content.items()):
        parts += b"," if position else b"", msgspec.json.encode(name), b":"
        parts += _array_parts(value) if isinstance(value, list | Iterator) else [msgspec.json.encode(value)]
    return b"".join([*parts, b"}"])  # join releases the GIL for a large result


def _array_parts(items: Iterable[Any]) -> list[bytes]:
    parts = [b"["]
    for index, item in enumerate(items):
        check_cancelled()
        parts += b"," if index else b"", msgspec.json.encode(item)
    return [*parts, b"]"]


def loads(body: bytes, max_depth: int) -> Any:
    """Like `json.loads`, but may raise RecursionError beyond `max_depth`."""
    text = body.decode(json.detect_encoding(body), "surrogatepass")
    value, end = _parse_value(text, _skip_space(text, 0), max_depth)
    if (end := _skip_space(text, end)) < len(text):
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def _skip_space(text: str, pos: int) -> int:
    return _SPACE.match(text, pos).end()  # type: ignore[union-attr]


def _expect(delimiter: str, text: str, pos: int) -> int:
    if not text.startswith(delimiter, pos := _skip_space(text, pos)):
        raise json.JSONDecodeError(f"Expecting {delimiter!r} delimiter", text, pos)
    return _skip_space(text, pos + 1)


def _parse_value(text: str, pos: int, depth_left: int) -> tuple[Any, int]:
    if text.startswith(("[", "{"), pos):
        return _parse_container(text, pos, depth_left)
    return _parse_string(text, pos) if text.startswith('"', pos) else _decode(text, pos)


def _parse_container(text: str, pos: int, depth_left: int) -> tuple[Any, int]:
    """Tries to parse the text up to a comma as whole items. If that fails, it parses a single item."""
    if not depth_left:
        raise RecursionError
    opening = text[pos]
    items: Any = [] if opening == "[" else {}
    closing, add = ("]", items.extend) if opening == "[" else ("}", items.update)
    if text.startswith(closing, pos := _skip_space(text, pos + 1)):
        return items, pos + 1
    size = _MIN_CHUNK
    while True:
        cut = max(pos, text.rfind(",", pos, pos + size + _jitter.randrange(size)))
        try:
            parsed, end = _decode(opening + text[pos:cut] + closing)
        except json.JSONDecodeError:
            parsed = None
        if parsed:
            pos, size = pos + end - 2, min(2 * size, _MAX_CHUNK)
        else:
            parsed, pos = _parse_item(opening, text, pos, depth_left - 1)
            size = max(size // 2, _MIN_CHUNK)
        add(parsed)
        if text.startswith(closing, pos := _skip_space(text, pos)):
            return items, pos + 1
        pos = _expect(",", text, pos)


def _parse_item(opening: str, text: str, pos: int, depth_left: int) -> tuple[Any, int]:
    """Returns the item wrapped in a list or a dict."""
    if opening == "[":
        value, end = _parse_value(text, pos, depth_left)
        return [value], end
    if not text.startswith('"', pos):
        raise json.JSONDecodeError("Expecting property name enclosed in double quotes", text, pos)
    name, end = _parse_string(text, pos)
    value, end = _parse_value(text, _expect(":", text, end), depth_left)
    return {name: value}, end


def _parse_string(text: str, start: int) -> tuple[str, int]:
    parts: list[str] = []
    pos, size = start + 1, _MIN_CHUNK
    while pos + size < len(text):
        for length in range(size, size - _ESCAPE_LENGTH, -1):  # until the cut is not inside an escape
            try:
                part, end = scanstring(text[pos : pos + length] + '"', 0)
                break
            except json.JSONDecodeError:
                pass
        else:
            break  # a real syntax error, which the call below reports
        if end <= length:
            return "".join([*parts, part]), pos + end
        if "\ud800" <= part[-1] <= "\udbff" and part[-1] != text[pos + length - 1]:  # half of a surrogate pair
            part, length = part[:-1], length - _ESCAPE_LENGTH
        parts.append(part)
        pos, size = pos + length, min(2 * size, _MAX_CHUNK)
    part, end = scanstring(text, pos)
    return "".join([*parts, part]), end
