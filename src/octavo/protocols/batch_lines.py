"""OpenAI's JSON Lines format for the requests of a batch and for their results."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from octavo.core.errors import InvalidRequestError
from octavo.core.io_utils import open_text

URLS = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/v1/score", "/v1/rerank"),
    *("/score", "/rerank", "/v2/rerank", "/classify", "/pooling"),
)

_UNDECODED = re.compile("[\udc80-\udcff]")
_PADDING = " \t\n\ufeff\x1a"  # files joined with `cat` keep their byte order marks, and DOS's end marks


@dataclass(frozen=True, slots=True)
class BatchLine:
    """One line of the input file."""

    number: int
    text: str | None  # None if the line is too long
    id: str  # a hash of the run and the request, by which a resumed run recognizes its result

    def fields(self) -> dict[str, Any]:
        if self.text is None:
            raise InvalidRequestError("the line is longer than --max-body-bytes")
        if _UNDECODED.search(self.text):
            raise InvalidRequestError("the line is not UTF-8: save the file as UTF-8")
        try:
            fields = json.loads(self.text)
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"the line is not valid JSON ({error}): write one object on each line") from None
        if not isinstance(fields, dict):
            raise InvalidRequestError("the line must be a JSON object with custom_id, url and body")
        return fields

    @property
    def result_prefix(self) -> bytes:
        return f'{{"id": "{self.id}"'.encode()

    def result(self, custom_id: object, status: int, body: Any) -> bytes:
        response = {"status_code": status, "request_id": self.id.replace("batch_", ""), "body": body}
        return self._encode(custom_id, response, "request_failed", None if status == 200 else _message(status, body))

    def unanswered(self, custom_id: object, code: str, message: str) -> bytes:
        return self._encode(custom_id, None, code, message)

    def _encode(self, custom_id: object, response: dict[str, Any] | None, code: str, problem: str | None) -> bytes:
        error = None if problem is None else {"code": code, "message": problem, "line": self.number}
        content = {"id": self.id, "custom_id": custom_id if _is_id(custom_id) else None, "response": response}
        return json.dumps(content | {"error": error}).encode() + b"\n"


def read_lines(path: str, run: str, max_chars: int) -> Iterator[BatchLine]:
    """Yield the lines that are not blank. Their ids depend on `run`, which names a model or a batch."""
    with open_text(path) as file:
        number = count = 0
        while text := file.readline(max_chars + 1):
            number += 1
            too_long = len(text) > max_chars and not text.endswith("\n")
            rest = text
            while rest and not rest.endswith("\n"):  # skip the rest of a long line
                rest = file.readline(1 << 20)
            text = text.strip(_PADDING)
            if text.strip() or too_long:
                count += 1
                digest = hashlib.sha256(f"{run}\n{count}\n{text}".encode(errors="replace")).hexdigest()
                yield BatchLine(number, None if too_long else text, f"batch_req_{digest[:32]}")


def request_of(fields: dict[str, Any]) -> tuple[str, bytes]:
    """Validate a line's fields, and return its route and its body."""
    url, body = str(fields.get("url")).strip().rstrip("/"), fields.get("body")
    if not _is_id(fields.get("custom_id")):
        raise InvalidRequestError("custom_id is missing: give each line a string that identifies its result")
    if str(fields.get("method", "POST")).strip().upper() != "POST":
        raise InvalidRequestError("method must be POST")
    if url not in URLS:
        raise InvalidRequestError(f"url must be {' or '.join(URLS)}, not {url[:200]}")
    if not isinstance(body, dict):
        raise InvalidRequestError("body must be a JSON object")
    if body.get("stream") not in (None, False):
        raise InvalidRequestError("a batch cannot stream: leave stream out")
    try:
        return url, json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
    except RecursionError:
        raise InvalidRequestError("body is nested too deeply") from None


def _message(status: int, body: Any) -> str:
    try:
        return str(body["error"]["message"])
    except (KeyError, TypeError):  # a replica that is not octavo may have another format
        return f"the request failed with status {status}"


def _is_id(value: object) -> bool:
    return type(value) in (str, int)
