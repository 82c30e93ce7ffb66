"""Reads and parses JSON request bodies, with limits on their size, memory and parsing time."""

import asyncio
import io
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request

from octavo.core.errors import InvalidRequestError
from octavo.protocols import large_json
from octavo.protocols.errors import HttpError
from octavo.text.messages import IMAGE_PARTS, is_deeper_than

logger = logging.getLogger(__name__)

MAX_NESTING = 64
MAX_VALUES = 2_000_000
MAX_CONTAINERS = 500_000  # the garbage collector visits them all without releasing the GIL
MAX_ITEMS = 32_768  # in a list of messages, tools or texts, which are processed one by one in Python
MAX_COUNTED_BYTES = 8 << 20
MAX_HELD_BYTES = 512 << 20  # by all large bodies together

BYTES_ON_THE_LOOP = 16 << 10  # parsing up to this much is cheaper than switching threads
LARGE_BYTES = 256 << 10  # a smaller body takes no more memory than its socket's buffers

_BYTES_PER_VALUE = 32  # the memory of a parsed value
_PARSER = ThreadPoolExecutor(1, "octavo-body")  # more threads would only use more memory and contend for the GIL
_SCAN_CHUNK_BYTES = 1 << 20
_MAX_LOGGED_FIELDS = 256
_IMAGE_DATA_KEYS = ("image_url", "image", "url", "source", "data")
_Body = TypeVar("_Body", bound=msgspec.Struct)


class RequestMemory:
    """The process's memory budget for large bodies, or for images. A request holds its share until its task ends."""

    def __init__(self, contents: str) -> None:
        self._contents = contents
        self._held: dict[asyncio.Task[Any], int] = {}

    def reserve(self, size: int, limit: int) -> None:
        task = asyncio.current_task()
        assert task
        own = self._held.get(task, 0)
        total = sum(held for holder, held in self._held.items() if not holder.done())  # whose callback may be pending
        if total + size > limit and total > own:
            self._held.pop(task, None)  # now, or all the bodies being read would be rejected together
            raise HttpError(503, f"{self._contents} are using all their memory ({limit} bytes): try again shortly")
        if task not in self._held:
            task.add_done_callback(lambda ended: self._held.pop(ended, None))
        self._held[task] = own + size


_BODY_MEMORY = RequestMemory("large bodies")


async def read_body(request: Request, limit: int, needs_json_type: bool = True) -> bytes:
    # Requiring this type also prevents CSRF: a browser sends it to another origin only after a CORS preflight.
    is_json = request.headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"
    if not is_json and (needs_json_type or "origin" in request.headers):
        raise InvalidRequestError("the body must be JSON, sent with the header `Content-Type: application/json`")
    _check_size(limit, int(request.headers.get("content-length", 0)))
    body = io.BytesIO()  # grows in place, whereas joining the parts would copy them
    try:
        async for part in request.stream():
            size = body.tell() + len(part)
            _check_size(limit, size)
            if size > LARGE_BYTES:
                _BODY_MEMORY.reserve(len(part), MAX_HELD_BYTES)
            body.write(part)
    except ClientDisconnect:
        raise InvalidRequestError("the connection closed before the body was complete") from None
    return body.getvalue()


def _check_size(limit: int, size: int) -> None:
    if size > limit:
        raise HttpError(413, f"the body is larger than {limit} bytes: send less, or raise --max-body-bytes")


def require_countable(size: int, fields: dict[str, Any] | None = None) -> None:
    """Limit text to tokenize where max_model_len does not, since tokenizing takes time in proportion to size.

    The images in `fields` do not count.
    """
    images: list[str] = []
    if size > MAX_COUNTED_BYTES:
        replace_images(fields, images.append)
    if size - sum(map(len, images)) > MAX_COUNTED_BYTES:
        raise HttpError(413, f"a body to tokenize or truncate may have at most {MAX_COUNTED_BYTES} bytes: send less")


def replace_images(value: Any, replacement: Callable[[str], object], in_image: bool = False) -> Any:
    """A copy of a body or a part of one, in any protocol, with each image's URL or base64 replaced."""
    if isinstance(value, list):
        return [replace_images(item, replacement, in_image) for item in value]
    if not isinstance(value, dict):
        return replacement(value) if in_image and isinstance(value, str) else value
    in_image = in_image or value.get("type") in IMAGE_PARTS
    return {
        key: replace_images(item, replacement, key == "images" or (in_image and key in _IMAGE_DATA_KEYS))
        for key, item in value.items()
    }


async def read_fields(body: bytes) -> dict[str, Any]:
    if len(body) <= BYTES_ON_THE_LOOP:
        return parse_object(body)
    if len(body) <= LARGE_BYTES:
        return await asyncio.to_thread(parse_object, body)
    run = asyncio.get_running_loop().run_in_executor
    containers, values = await run(_PARSER, _count_values, body)
    _BODY_MEMORY.reserve(len(body) + values * _BYTES_PER_VALUE, MAX_HELD_BYTES)
    return await run(_PARSER, _parse, body, containers)


def parse_object(body: bytes) -> dict[str, Any]:
    """Returns the body's fields, without those that are null.

    Unlike msgspec, the json module accepts NaN and lone surrogates, so that a later check can name the bad field.
    """
    return _parse(body, _count_values(body)[0])


def _count_values(body: bytes) -> tuple[int, int]:
    """Upper bounds on the numbers of containers and of values. Brackets and commas inside strings count too."""
    containers = commas = 0
    for start in range(0, len(body), _SCAN_CHUNK_BYTES):
        chunk = body[start : start + _SCAN_CHUNK_BYTES]
        containers += chunk.count(b"[") + chunk.count(b"{")
        commas += chunk.count(b",")
        if containers + commas > MAX_VALUES:
            raise HttpError(413, f"the body has more than {MAX_VALUES} commas and brackets: split the request")
    if containers > MAX_CONTAINERS:
        raise HttpError(413, f"the body has more than {MAX_CONTAINERS} opening brackets: split the request")
    return containers, containers + commas


def _parse(body: bytes, containers: int) -> dict[str, Any]:
    try:
        content = json.loads(body) if len(body) <= LARGE_BYTES else large_json.loads(body, MAX_NESTING)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InvalidRequestError("the body must be a JSON object")
    if len(body) > MAX_ITEMS:
        _check_list_lengths(content)
    if containers > MAX_NESTING and is_deeper_than(MAX_NESTING, content):
        raise _too_deep()
    return {name: value for name, value in content.items() if value is not None}


def _check_list_lengths(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if type(value) is list and len(value) > MAX_ITEMS and type(value[0]) is not int:
            problem = f"{name[:64]} has {len(value)} items, but a list of texts or objects may have at most {MAX_ITEMS}"
            raise InvalidRequestError(f"{problem}: send fewer", name[:64])


def _too_deep() -> InvalidRequestError:
    return InvalidRequestError(f"the body is nested more than {MAX_NESTING} levels deep")


def convert(fields: dict[str, Any], kind: type[_Body]) -> _Body:
    known = {name: fields[name] for name in kind.__struct_fields__ if name in fields}
    try:
        return msgspec.convert(known, kind, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at ")
        found = re.search(r"\$\.([\w.]+)", place) or re.search(r"field `(\w+)`", problem)
        param = found[1] if found else None
        raise InvalidRequestError(f"{param or 'the body'} is not valid: {problem}", param) from None
    except UnicodeEncodeError as error:
        param = next((name for name, value in known.items() if ascii(error.object) in ascii(value)), None)
        raise InvalidRequestError(f"{param} contains an unpaired surrogate: send valid Unicode", param) from None


def unread_names(fields: dict[str, Any], body: msgspec.Struct) -> Iterator[str]:
    """The fields that `convert` ignored, as dotted paths."""
    for name, value in fields.items():
        if name not in body.__struct_fields__:
            if value is not None:
                yield name
        elif isinstance(value, dict) and isinstance(inner := getattr(body, name), msgspec.Struct):
            yield from (f"{name}.{rest}" for rest in unread_names(value, inner))


class UnknownFields:
    """Logs a warning for each unknown field, once."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def note(self, names: Iterable[str]) -> None:
        for name in names:
            if name[:64] not in self._logged and len(self._logged) < _MAX_LOGGED_FIELDS:
                self._logged.add(name[:64])
                logger.warning("Requests carry the field %a, which has no effect here", name[:64])
