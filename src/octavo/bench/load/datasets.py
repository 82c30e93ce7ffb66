"""Reads a user's file of prompts: ShareGPT, JSON, JSON Lines or CSV, told apart by what they hold."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from octavo.bench.load.files import json_values
from octavo.bench.load_settings import MOST_TOKENS
from octavo.bench.texts import read_text
from octavo.core.errors import StartupError

_PROMPT_KEYS = ("prompt", "text", "question", "instruction")
_LENGTH_KEYS = ("output_tokens", "output_len", "max_tokens", "max_completion_tokens")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant", "bing": "assistant"}
_DELIMITERS = "\x1f\t;,|"  # no text has the first, so it stands for a lone column
_LINES_ABOVE_A_HEADER = 20
_WHOLE_NUMBER = re.compile(r"(\d{1,9})(?:[.,]0{1,2})?")
_WITH_EXPONENT = re.compile(r"\d(\.\d{1,9})?[eE]\+?0?\d")
_JSON_START = re.compile(r"\s*(\{|\[\s*[\[\]{\"])")


@dataclass(frozen=True, slots=True)
class Row:
    messages: list[tuple[str, str]]  # role and text
    output_tokens: int | None = None
    sharegpt: bool = False


def read_rows(path: str) -> list[Row]:
    text, rows = read_text(path), []
    is_json = path.lower().endswith((".json", ".jsonl")) or _JSON_START.match(text)
    for place, value in _json_rows(text, path) if is_json else _csv_rows(text, path):
        try:
            rows.append(_row(value))
        except ValueError as error:
            raise StartupError(f"{path}, {place}: {error}") from None
    if not rows:
        raise StartupError(f"{path} holds no prompts: add some")
    if not is_json and _is_a_total(rows[-1], rows[:-1]):
        raise StartupError(f"{path}, {place}: it looks like a spreadsheet's row of totals: remove it")
    return rows


def _json_rows(text: str, path: str) -> Iterator[tuple[str, Any]]:
    for line, value in json_values(text, path):
        if isinstance(value, list):
            yield from ((f"item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _csv_rows(text: str, path: str) -> Iterator[tuple[str, Any]]:
    lines = io.StringIO(text)
    header, delimiter, above = _find_header(lines, path)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells[len(header) :])):
                raise csv.Error("it has more cells than the header")
            if any(map(str.strip, cells)) and list(map(_key, cells)) != header:
                yield f"line {line}", dict(zip(header, cells, strict=False))
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise StartupError(f"{path}, line {line}: {error}; quote whole cells, and double the quotes in them") from None


def _find_header(lines: Iterator[str], path: str) -> tuple[list[str], str, int]:
    """Its names, its delimiter and its line. A lone column has no delimiter, so its prompts may hold commas."""
    for number, line in enumerate(islice(lines, _LINES_ABOVE_A_HEADER), 1):
        for delimiter in _DELIMITERS:
            names = list(map(_key, line.split(delimiter)))
            if set(names) & set(_PROMPT_KEYS):
                return names, delimiter, number
    raise StartupError(f"{path} is neither JSON nor CSV with a column named prompt: add that header")


def _key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip('"').strip().lower())


def _row(value: Any) -> Row:
    fields = _fields({"prompt": value} if isinstance(value, str) else value)
    if isinstance(fields.get("body"), dict):  # a line of a batch file
        fields = _fields(fields["body"])
    length = _length(next((fields[key] for key in _LENGTH_KEYS if fields.get(key) not in (None, "")), ""))
    if isinstance(talk := fields.get("conversations", fields.get("conversation")), list):
        return Row(list(map(_message, talk)), length, sharegpt=True)
    if isinstance(talk := fields.get("messages"), list):
        messages = list(map(_message, talk))
        if not any(role == "user" for role, _ in messages):
            raise ValueError("no message is the user's: add one")
        return Row(messages, length)
    prompt = next((fields[key] for key in _PROMPT_KEYS if key in fields), None)
    if not isinstance(prompt, str) or not prompt.strip():
        raise ValueError("it has no prompt: give it text under prompt, or a list under messages or conversations")
    system = [("system", text)] if isinstance(text := fields.get("system"), str) and text.strip() else []
    return Row([*system, ("user", prompt)], length)


def _fields(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f'it is {type(value).__name__}, where an object such as {{"prompt": "..."}} belongs')
    return {_key(key): item for key, item in value.items()}


def _message(value: Any) -> tuple[str, str]:
    fields = _fields(value)
    role, text = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if isinstance(text, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in text):
        text = "\n".join(part["text"] for part in text)
    if not isinstance(role, str) or not isinstance(text, str):
        raise ValueError("each message needs a role and text, as role and content or as from and value")
    return _ROLES.get(_key(role), _key(role)), text


def _is_a_total(row: Row, others: list[Row]) -> bool:
    named = row.messages[0][1].strip(" :").lower() in ("total", "totals", "sum")
    return named and row.output_tokens == sum(other.output_tokens or 0 for other in others)


def _length(value: Any) -> int | None:
    if not (text := str(value).strip()):
        return None
    if _WITH_EXPONENT.fullmatch(text):
        text = f"{float(text):.2f}"
    if not (match := _WHOLE_NUMBER.fullmatch(text)) or not 1 <= int(match[1]) <= MOST_TOKENS:
        raise ValueError(f"the output's length must be plain digits, from 1 to {MOST_TOKENS}, not {text[:40]!r}")
    return int(match[1])
