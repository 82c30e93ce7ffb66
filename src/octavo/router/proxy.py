"""Sends a request to one replica, and relays the response to the client.

An octavo replica responds in the frames of `wire`, which let the gateway count tokens and resume a stream elsewhere.
Any other server's response is passed through unchanged, and is only searched for usage and response ids.
"""

import hashlib
import json
import math
import re
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec
from starlette.datastructures import FormData, UploadFile
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from octavo.admission.context import RequestContext
from octavo.admission.errors import RequestRejected, budget_spent
from octavo.engine.transcription import TOKENS_PER_SECOND
from octavo.protocols.base import CAP_HEADER, JSON, ApiProtocol, InferenceEndpoint, lenient_int
from octavo.protocols.errors import CODE_HEADER, MODEL_NOT_ALLOWED, HttpError
from octavo.protocols.stream import ResponseStream
from octavo.router import wire
from octavo.router.replicas import CONNECTION_ERRORS, Replica
from octavo.router.router import Router

_FORWARDED_HEADERS = ("x-request-id", "tracestate", "x-vllm-priority", "anthropic-version", "anthropic-beta")
_RETURNED_HEADERS = ("content-type", "retry-after", CODE_HEADER)
_MAX_HEADER_BYTES = 4000  # a replica may reject or echo a longer header, which would look like a failed replica
_FILE_CHUNK_BYTES = 256 << 10
_UNSAFE_IN_NAMES = re.compile(r"[^\w.\[\]-]", re.ASCII)  # of a form's parts, which go into headers

_CHAT, _COMPLETIONS, _RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default; some servers lack it, and others drop it if max_tokens is null
_SSE = "text/event-stream"
_STREAM_TYPES = (_SSE, "application/x-ndjson")
_SSE_EVENT = re.compile(rb"(?<![^\n])(?:[^\r\n]+\r?\n)*\r?\n")  # with the blank line that ends it
_USAGE_MARKER = b'_tokens"'  # cannot occur in generated text, where the quote would be escaped

_decode_open_frame = msgspec.msgpack.Decoder(wire.OpenFrame).decode
_decode_end_frame = msgspec.msgpack.Decoder(wire.EndFrame).decode


class ReplicaError(HttpError):
    """An error response from a replica, which the client gets unchanged."""

    def __init__(self, response: aiohttp.ClientResponse, body: bytes) -> None:
        super().__init__(response.status, _error_message(body), headers=returned_headers(response))
        self._body = body

    def response(self, scope: Scope) -> Response:
        return Response(self._body, self.status, self.headers)


class RetryableError(Exception):
    """Another replica might succeed. If none does, the client gets `error`."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@dataclass(slots=True)
class ProxyRequest:
    """An inference request in a gateway, across all the replicas that it is tried on."""

    router: Router
    protocol: ApiProtocol
    endpoint: InferenceEndpoint
    request: Request
    ctx: RequestContext
    body: bytes | FormData
    stream: ResponseStream
    created: int = field(default_factory=lambda: int(time.time()))
    streaming: bool = False  # according to the replica
    media_type: str = JSON  # of a response that is not streamed
    output_sent: bool = False  # the client has part of the output, so the request can be resumed but not restarted
    # For resuming: the encoded metadata of the frames whose payloads the client has received.
    open_frame: bytes = b""
    step_frames: list[bytes] = field(default_factory=list)

    _replica: Replica | None = None
    _outstanding_tokens: int = 0  # this request's part of the replica's load
    _last_chunk_time: float | None = None

    def assign(self, replica: Replica | None, cached_tokens: int = 0) -> None:
        """Take the request's load off its previous replica, and add it to `replica`."""
        self._set_outstanding_tokens(0)
        self._replica, ctx = replica, self.ctx
        if replica:
            ctx.replica = replica.url
            if not self.open_frame:  # a client's own spelling must not add rows to the record of usage
                only_model = next(iter(replica.models)) if len(replica.models) == 1 else "unlisted"
                ctx.served_model = replica.listed_name(ctx.model) or only_model
            if not self.output_sent:  # it starts from scratch
                ctx.output_tokens, ctx.awaits_count = 0, replica.is_octavo
            replica.num_requests += 1
            prefill_tokens = max(0, ctx.prompt_tokens - cached_tokens) + ctx.output_tokens
            self._set_outstanding_tokens(prefill_tokens + self._remaining_output_tokens())

    def add_output(self, tokens: int) -> None:
        self.router.admission.record_output(self.ctx, self.ctx.output_tokens + tokens)
        self._set_outstanding_tokens(self._remaining_output_tokens())
        if self.streaming and (listeners := self.router.itl_listeners):
            previous, self._last_chunk_time = self._last_chunk_time, time.monotonic()
            if previous is not None:
                for listener in listeners:
                    listener(self._last_chunk_time - previous)

    def start_stream(self, media_type: str) -> None:
        self.streaming, self.stream.media_type = True, media_type
        self.stream.keep_alive(self.router.settings.sse_keep_alive_interval, self.protocol.keep_alive)

    def _remaining_output_tokens(self) -> int:
        """An output that has outgrown its estimate will probably continue for a while."""
        return max(self.ctx.expected_tokens - self.ctx.output_tokens, self.ctx.expected_tokens // 8)

    def _set_outstanding_tokens(self, tokens: int) -> None:
        if self._replica and self.ctx.background:
            self._replica.background_tokens += tokens - self._outstanding_tokens
        elif self._replica:
            self._replica.outstanding_tokens += tokens - self._outstanding_tokens
        self._outstanding_tokens = tokens


async def forward(
    replica: Replica,
    request: Request,
    ctx: RequestContext,
    body: bytes | FormData,
    params: wire.GatewayParams | None = None,
) -> aiohttp.ClientResponse:
    """Returns the replica's response if it is a 200, and raises otherwise. The client's API key is never forwarded."""
    query = request.scope["query_string"].decode("latin-1")
    headers = {name: request.headers[name] for name in _FORWARDED_HEADERS if name in request.headers}
    if isinstance(body, bytes):
        headers["content-type"] = JSON
    if ctx.traceparent:
        headers["traceparent"] = ctx.traceparent
    if any(len(text) > _MAX_HEADER_BYTES for text in (query, ctx.route, *headers.values())):
        raise HttpError(431, f"the URL or a forwarded header is longer than {_MAX_HEADER_BYTES} bytes: shorten it")
    if replica.is_octavo:
        headers[wire.PARAMS_HEADER] = (params or _params_for(ctx)).header()
    else:
        headers[wire.RECORDED_HEADER] = "1"
    path = quote(ctx.route) + (f"?{query}" if query else "")
    data = (body or None) if isinstance(body, bytes) else _encode_form(body)
    response = await replica.request(request.method, path, headers, data=data)
    if (status := response.status) == 200:
        return response
    async with response:
        error = ReplicaError(response, await response.read())
    if error.code == MODEL_NOT_ALLOWED:
        error.outcome = MODEL_NOT_ALLOWED
        raise error
    if status in (401, 403) or status >= 500:
        replica.check()
    if status in (401, 403) or status < 400:  # a fault in the setup, which the client cannot fix
        raise RetryableError(HttpError(502, f"a replica returned a {status} to the gateway: tell its operator"))
    raise RetryableError(error) if status in (409, 429) or status >= 500 else error


def _encode_form(form: FormData) -> aiohttp.FormData:
    async def chunks(file: UploadFile) -> AsyncIterator[bytes]:
        await file.seek(0)
        while chunk := await file.read(_FILE_CHUNK_BYTES):
            yield chunk

    encoded = aiohttp.FormData(quote_fields=False)  # some servers do not undo the quoting of `name[]`
    for name, value in form.multi_items():
        if name == "file" and isinstance(value, UploadFile):
            filename = _UNSAFE_IN_NAMES.sub("_", value.filename or "audio")[-255:]
            encoded.add_field(name, chunks(value), filename=filename, content_type="application/octet-stream")
        else:
            encoded.add_field(_UNSAFE_IN_NAMES.sub("_", name), value)
    return encoded


def returned_headers(response: aiohttp.ClientResponse) -> Mapping[str, str]:
    return {name: text for name in _RETURNED_HEADERS if (text := response.headers.get(name, "")) and text.isascii()}


def _params_for(ctx: RequestContext) -> wire.GatewayParams:
    tenant = ctx.tenant
    return wire.GatewayParams(
        wire.VERSION,
        ctx.id,
        tenant.name,
        weight=tenant.weight,
        cache_group=tenant.cache_group,
        key_id=tenant.key_id,
        key_id_of_first=tenant.key_id_of_first,
        since=tenant.since,
        models=tenant.models,
    )


def _error_message(body: bytes) -> str:
    try:
        error = json.loads(body)["error"]
        return str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, KeyError, TypeError, RecursionError):
        return body[:500].decode(errors="replace")


async def proxy_to_octavo(proxy: ProxyRequest, replica: Replica) -> bytes:
    """Relays a stream as it arrives. Returns the last bytes of the response, which the caller must still send."""
    ctx, history, started = proxy.ctx, b"", time.monotonic()
    params = _params_for(ctx)
    params.created, params.max_tokens = proxy.created, proxy.router.admission.max_tokens_cap(ctx)
    params.background = ctx.background
    params.priority = ctx.pool.settings.priority if ctx.pool else None
    if proxy.output_sent:
        history = msgspec.msgpack.encode([msgspec.Raw(proxy.open_frame), list(map(msgspec.Raw, proxy.step_frames))])
        params.history = len(history)
    else:
        proxy.step_frames.clear()
        params.start_within = _seconds_until(ctx.queue_deadline, started)
        params.first_token_within = _seconds_until(ctx.ttft_deadline, started)
    body = history + proxy.body if isinstance(proxy.body, bytes) else proxy.body
    async with await forward(replica, proxy.request, ctx, body, params) as response:
        if response.content_type != wire.MEDIA_TYPE:
            raise aiohttp.ClientPayloadError("the replica is no longer an octavo server")
        end, last_bytes = await _relay_frames(proxy, replica, response.content)
        with suppress(*CONNECTION_ERRORS):  # the output is already complete
            await response.read()  # aiohttp only reuses a connection that has been read to its end
    if end.message is not None:
        error = RequestRejected(end.status, end.outcome, end.message)
        if end.retryable:
            replica.check()
            raise RetryableError(error)
        if not proxy.stream.opened:
            raise error
        ctx.status, ctx.outcome = end.status, end.outcome
    ctx.cached_tokens = end.cached_tokens
    if end.queue_seconds is not None and not history:
        ctx.scheduled = started + end.queue_seconds
    proxy.router.responses.record_replica(ctx, replica)
    return last_bytes


def _seconds_until(deadline: float, now: float) -> float | None:
    return None if deadline == math.inf else deadline - now


async def _relay_frames(
    proxy: ProxyRequest, replica: Replica, content: aiohttp.StreamReader
) -> tuple[wire.EndFrame, bytes]:
    """Returns the END frame, and the payload that has not been sent to the client yet."""
    unpack, header_size, write = wire.FRAME_HEADER.unpack_from, wire.FRAME_HEADER.size, proxy.stream.write
    leftover = b""
    while data := await content.readany():
        data, offset, tokens = leftover + data, 0, 0
        steps: list[bytes] = []
        payload = b""
        while len(data) - offset >= header_size:
            kind, new_tokens, metadata_size, payload_size = unpack(data, offset)
            payload_start = offset + header_size + metadata_size
            if (missing := payload_start + payload_size - len(data)) > 0:
                data += await _read_exactly(content, missing)
            metadata, offset = data[offset + header_size : payload_start], payload_start + payload_size
            if kind == wire.OPEN:
                await _on_open_frame(proxy, replica, metadata)
            elif kind == wire.STEP:
                tokens += new_tokens
                steps.append(metadata)
                payload += data[payload_start:offset]
            else:
                end = _decode_end_frame(metadata)
                if end.message is not None and end.retryable:
                    return end, b""  # the next replica regenerates the steps that arrived with this frame
                if tokens:
                    proxy.add_output(tokens)
                return end, payload + data[payload_start:offset]
        leftover = data[offset:]
        if payload:
            await write(payload)
            proxy.output_sent = True
        # Only after the write, because this task may be cancelled while the client's buffer is full.
        if proxy.streaming:
            proxy.step_frames += steps
        if tokens:
            proxy.add_output(tokens)
    raise aiohttp.ClientPayloadError("the response ended without an END frame")


async def _read_exactly(content: aiohttp.StreamReader, size: int) -> bytes:
    try:
        return await content.readexactly(size)
    except EOFError:
        raise aiohttp.ClientPayloadError("the response ended inside a frame") from None


async def _on_open_frame(proxy: ProxyRequest, replica: Replica, metadata: bytes) -> None:
    ctx, frame = proxy.ctx, _decode_open_frame(metadata)
    ctx.truncate = partial(proxy.router.replica_pool.spawn, _send_truncate, replica, ctx)
    if proxy.endpoint.takes_audio:  # a transcript cannot say that it was cut short
        ctx.truncate = partial(ctx.abort, budget_spent())
    if ctx.outcome == "budget_spent":  # the tenant ran out of tokens between two attempts
        ctx.truncate()
    if not proxy.output_sent:
        proxy.open_frame = b"" if proxy.endpoint.takes_audio else metadata  # a transcript cannot be resumed
        ctx.served_model, proxy.media_type = frame.model or ctx.served_model, frame.media_type
        await proxy.router.admission.correct_prompt_tokens(ctx, frame.prompt_tokens)
        if frame.max_tokens:
            ctx.headers[CAP_HEADER] = str(frame.max_tokens)
        if frame.streaming:
            proxy.start_stream(proxy.protocol.stream_type)


async def _send_truncate(replica: Replica, ctx: RequestContext) -> None:
    with suppress(*CONNECTION_ERRORS):
        (await replica.request("POST", wire.TRUNCATE_PATH, {wire.PARAMS_HEADER: _params_for(ctx).header()})).release()


async def proxy_to_third_party(proxy: ProxyRequest, replica: Replica) -> bytes:
    """As `proxy_to_octavo`, for any other server."""
    ctx, body, overrides = proxy.ctx, proxy.body, dict[str, Any]()
    proxy.open_frame = b""  # its stream cannot be resumed
    if isinstance(body, bytes) and (overrides := _body_overrides(proxy, replica)):
        body = json.dumps(json.loads(body) | overrides).encode()
    async with await forward(replica, proxy.request, ctx, body) as response:
        if response.content_type in _STREAM_TYPES:
            proxy.start_stream(response.content_type)
            ctx.truncate = partial(ctx.abort, budget_spent())
            return await _relay_events(proxy, replica, response, hide_usage="stream_options" in overrides)
        content = await response.read()
        if proxy.endpoint.takes_audio and response.content_type in ("text/plain", "text/vtt"):
            proxy.media_type = response.content_type
    proxy.add_output(0)
    if not _read_usage(ctx, content):
        ctx.output_tokens = ctx.expected_tokens
    _track_response(proxy, replica, content)
    return content


def _body_overrides(proxy: ProxyRequest, replica: Replica) -> dict[str, Any]:
    """The fields of OpenAI's and vLLM's APIs that enforce the cap, isolate tenants and make a stream report usage."""
    ctx, admission = proxy.ctx, proxy.router.admission
    fields, route, lengths = ctx.fields, ctx.route, proxy.endpoint.lengths
    overrides = dict(fields) if CAP_HEADER in ctx.headers else {}  # the cap has been applied to `fields`
    cap, card = admission.max_tokens_cap(ctx), replica.models.get(str(fields.get("model")), {})
    unbounded = proxy.endpoint.generates and lengths.requested_max_tokens(fields) is None
    if cap and unbounded and cap < (lenient_int(card.get("max_model_len")) or cap + 1):
        max_tokens = min(cap, _DEFAULT_COMPLETION_TOKENS) if route == _COMPLETIONS else cap
        overrides |= lengths.with_max_tokens(fields, max_tokens)
        if max_tokens == cap:
            ctx.headers[CAP_HEADER] = str(cap)
    if admission.tenants.has_multiple_clients:
        namespace = ctx.tenant.namespace(str(fields.get("cache_salt", "")))
        overrides["cache_salt"] = hashlib.sha256(namespace.encode(errors="surrogatepass")).hexdigest()
        if route == _RESPONSES:
            overrides["request_id"] = proxy.router.responses.new_id(ctx)
    overrides.pop("stream_options", None)
    options = fields.get("stream_options", {})
    lacks_usage = fields.get("stream") and isinstance(options, dict) and not options.get("include_usage")
    if lacks_usage and route in (_CHAT, _COMPLETIONS):
        overrides["stream_options"] = options | {"include_usage": True}
    return overrides


async def _relay_events(
    proxy: ProxyRequest, replica: Replica, response: aiohttp.ClientResponse, hide_usage: bool
) -> bytes:
    """Relays only whole events, so that an error event can follow. Each counts as one token until usage arrives."""
    ctx, is_sse, leftover, reported_tokens = proxy.ctx, response.content_type == _SSE, b"", None
    needs_id = ctx.route == _RESPONSES
    while data := await response.content.readany():
        events, leftover = leftover + data, b""
        if not events.endswith(b"\n\n" if is_sse else b"\n"):
            end = sum(map(len, _SSE_EVENT.findall(events))) if is_sse else events.rfind(b"\n") + 1
            events, leftover = events[:end], events[end:]
        if tokens := events.count(b"data: {") + events.count(b"data:{") if is_sse else events.count(b"\n"):
            proxy.add_output(tokens)
        if is_sse and _USAGE_MARKER in events:
            for event in _SSE_EVENT.findall(events):
                if _USAGE_MARKER in event and (content := _read_usage(ctx, event.partition(b"data:")[2])):
                    reported_tokens = ctx.output_tokens
                    if hide_usage and content.get("choices") == []:
                        events = events.replace(event, b"")
        needs_id = needs_id and not any(
            _track_response(proxy, replica, event.partition(b"data:")[2]) for event in _SSE_EVENT.findall(events)
        )
        if events:
            await proxy.stream.write(events)
            proxy.output_sent = True
    if reported_tokens is not None:  # events after the usage were not tokens
        ctx.output_tokens = reported_tokens
    return leftover


def _track_response(proxy: ProxyRequest, replica: Replica, text: bytes) -> bool:
    """If `text` is a Responses API object, or an event that holds one, record its owner and its replica."""
    if proxy.ctx.route != _RESPONSES:
        return False
    try:
        content = json.loads(text)
        proxy.router.responses.record_owner(content.get("response", content)["id"], proxy.ctx)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return False
    proxy.router.responses.record_replica(proxy.ctx, replica)
    return True


def _read_usage(ctx: RequestContext, text: bytes) -> dict[str, Any] | None:
    """If `text` is JSON with usage in OpenAI's or Anthropic's format, copy the counts to `ctx` and return the JSON."""
    try:
        content: dict[str, Any] = json.loads(text)
        usage = content.get("usage") or (content.get("response") or content["message"])["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        counts = {
            "prompt_tokens": usage.get("prompt_tokens", usage.get("input_tokens")),
            "output_tokens": usage.get("completion_tokens", usage.get("output_tokens")),
            "cached_tokens": details.get("cached_tokens"),
        }
        if seconds := lenient_int(usage.get("seconds")):  # of audio
            counts["prompt_tokens"] = seconds * TOKENS_PER_SECOND
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    for name, value in counts.items():
        if (count := lenient_int(value)) is not None and 0 <= count < 1 << 40:
            setattr(ctx, name, count)
    return content
