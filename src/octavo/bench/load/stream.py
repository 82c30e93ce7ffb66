"""Sends one streamed request, and times its chunks."""

from collections.abc import Mapping
from contextlib import suppress
from time import perf_counter
from typing import Any

import aiohttp
import msgspec

from octavo.bench.load.records import Record

_LONGEST_LINE = 16 << 20
_LONGEST_ERROR = 300
_JSON = {"content-type": "application/json"}


class _Delta(msgspec.Struct, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


class _BadStream(Exception):
    pass


async def stream(
    http: aiohttp.ClientSession,
    url: str,
    body: Mapping[str, Any],
    record: Record,
    headers: Mapping[str, str] | None = None,
) -> Record:
    """A failure is never raised: it ends up in `record.error`."""
    record.sent = perf_counter()
    record.scheduled = record.scheduled or record.sent
    try:
        data = msgspec.json.encode(body)
        async with http.post(url, data=data, headers=_JSON | dict(headers or {}), allow_redirects=False) as response:
            record.status, record.response_headers = response.status, response.headers
            if response.status != 200:
                raise _BadStream(await refusal(response))
            await _read(response.content, record)
    except _BadStream as error:
        record.error = str(error)
    except msgspec.DecodeError as error:
        record.error = f"a chunk is not like OpenAI's ({error})"
    except aiohttp.ServerTimeoutError:
        record.error = "timed out"
    except aiohttp.ClientPayloadError:
        record.error = "the connection broke in the middle of the answer"
    except (aiohttp.ClientError, OSError, UnicodeError, RecursionError) as error:
        record.error = _printable(str(error) or type(error).__name__)
    finally:
        record.ended = perf_counter()
    return record


async def refusal(response: aiohttp.ClientResponse) -> str:
    """The status, and what the server said."""
    said: Any = (await response.content.read(1 << 16)).decode(errors="replace")
    with suppress(msgspec.DecodeError, RecursionError):
        said = msgspec.json.decode(said)
    return f"{response.status}: {_message(said) or response.reason}"


async def _read(content: aiohttp.StreamReader, record: Record) -> None:
    rest, finished = b"", False
    async for data in content.iter_any():
        now = perf_counter()
        *lines, rest = (rest + data).split(b"\n")
        if len(rest) > _LONGEST_LINE:
            raise _BadStream(f"a line of the answer is over {_LONGEST_LINE >> 20} MB")
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            if (payload := line[5:].strip()) == b"[DONE]":
                finished = True
                continue
            chunk = _decode(payload or b"{}")
            if chunk.error:
                raise _BadStream(f"the stream failed: {_message(chunk.error)}")
            if chunk.choices:
                finished = finished or bool(chunk.choices[0].finish_reason)
                _take_choice(record, chunk.choices[0], now)
            if chunk.usage:
                _take_usage(record, chunk.usage)
    if not record.arrivals:
        raise _BadStream("the answer was not a stream of tokens")
    if not finished:
        raise _BadStream("the stream ended before the answer did")
    if not record.counted_by_server:
        record.output_tokens = len(record.arrivals)


def _take_choice(record: Record, choice: _Choice, now: float) -> None:
    """As in vLLM's client, a chat's chunk that only names the role or ends the answer is not a token."""
    delta = choice.delta
    said = not delta or delta.content or delta.reasoning or delta.reasoning_content or delta.tool_calls
    unprinted = delta and delta.content == "" and not delta.role  # a special token
    if said or unprinted or (choice.finish_reason and not record.arrivals):
        record.arrivals.append(now)
        record.text += (delta.content if delta else choice.text) or ""


def _take_usage(record: Record, usage: _Usage) -> None:
    record.input_tokens = usage.prompt_tokens or record.input_tokens
    if usage.completion_tokens is not None:
        record.output_tokens, record.counted_by_server = usage.completion_tokens, True
    if usage.prompt_tokens_details:
        record.cached_tokens = usage.prompt_tokens_details.cached_tokens


def _message(said: Any) -> str:
    for key in ("error", "message", "detail"):
        if isinstance(said, dict) and key in said:
            said = said[key]
    return _printable(str(said))


def _printable(text: str) -> str:
    """A server's words go to a terminal, where an escape sequence would act."""
    return "".join(filter(str.isprintable, " ".join(text[:_LONGEST_ERROR].split())))
