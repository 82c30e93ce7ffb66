"""Serves one inference request, from its body to its last byte. The protocol only parses and writes.

The steps are: read the body, find the model, parse and process the input, admit it, build the engine's requests, and
write the output. Each step rejects what it can before a more expensive one begins.
"""

import asyncio
import math
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo.admission.context import RequestContext, RequestCost
from octavo.admission.controller import AdmissionController
from octavo.admission.errors import RequestRejected, queue_timed_out, ttft_unreachable
from octavo.core.errors import EngineError, InvalidRequestError
from octavo.core.events import QUEUE_TIMED_OUT, TTFT_REJECTED
from octavo.core.lora import LoRAAdapter
from octavo.core.request import Request as EngineRequest
from octavo.engine.async_images import AsyncImages
from octavo.engine.input_processor import InputProcessor, ProcessedInput, Task
from octavo.engine.inputs import GenerationInput
from octavo.engine.output_processor import RequestGroup, RequestState
from octavo.protocols.base import (
    CAP_HEADER,
    JSON,
    ApiCall,
    ApiProtocol,
    Endpoint,
    HttpEndpoint,
    InferenceEndpoint,
    ResponseWriter,
    TokenizerEndpoint,
    requested_model,
)
from octavo.protocols.body import RequestMemory, read_body, read_fields
from octavo.protocols.errors import EXPECTED_ERRORS, HttpError, model_not_allowed
from octavo.protocols.stream import ResponseStream, interruptible, note_failure, watch_for_disconnect
from octavo.router import wire
from octavo.server.auth import gateway_params, require_model
from octavo.server.base import new_context, request_context
from octavo.server.cache_misses import ChatFingerprint, fingerprint
from octavo.server.failover import FrameWriter, replay
from octavo.server.model_loader import LoadedModel
from octavo.server.model_manager import ModelEntry
from octavo.server.model_server import ModelServer
from octavo.server.offload import MAX_INLINE_CHOICES, offload, run_input_work, run_output_work
from octavo.text.tokenizer import require_text

MAX_OUTPUT_LOGPROBS = 1 << 23  # that the choices of one request hold together, if there are several
MAX_HELD_IMAGE_BYTES = 2 << 30  # by the downloads and the tiles of all requests together

_MAX_WRITE_BYTES = 256 << 10  # after about so many bytes, other requests get a turn on the event loop
_MAX_UNREPORTED_TOKENS = 64  # of a single choice, between two reports to the admission controller
_REPORT_INTERVAL = 0.25  # seconds; the record of usage is only as recent as the last report
_LEAST_COST = RequestCost(prompt_tokens=1, longest_prompt=1, choices=1, max_tokens=1, open_ended=False)
_IMAGE_MEMORY = RequestMemory("images")


def handler_for(server: ModelServer, protocol: ApiProtocol, endpoint: Endpoint) -> ASGIApp:
    """The ASGI app for an endpoint of a server whose models run in this process."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        if isinstance(endpoint, InferenceEndpoint):
            await _handle_inference(server, protocol, endpoint, request, send)
        elif isinstance(endpoint, TokenizerEndpoint):
            await _handle_tokenizer(server, protocol, endpoint, request, send)
        else:
            assert isinstance(endpoint, HttpEndpoint)
            await (await endpoint.handle(server, request))(scope, receive, send)

    return app


async def _handle_inference(
    server: ModelServer, protocol: ApiProtocol, endpoint: InferenceEndpoint, request: Request, send: Send
) -> None:
    gateway, limit = gateway_params(request.scope), server.settings.max_body_bytes
    async with request_context(server, request) as ctx:
        history_size = min(gateway.history, limit) if gateway else 0  # after a failover, it precedes the body
        body = await read_body(request, limit + history_size, protocol.needs_json_type)
        history, body = body[:history_size], body[history_size:]
        watcher = watch_for_disconnect(request.receive, ctx)
        try:
            with interruptible(ctx):
                ctx.fields = await read_fields(body)
                await server.refresh_model(requested_model(ctx.fields))
            handler = InferenceHandler(server, protocol, endpoint, request, ctx, len(body), history)
            last = await handler.run(send)
        finally:
            watcher.cancel()
    await handler.finish(send, last)


async def _handle_tokenizer(
    server: ModelServer, protocol: ApiProtocol, endpoint: TokenizerEndpoint, request: Request, send: Send
) -> None:
    server.check_ready()
    ctx = new_context(request)
    body = await read_body(request, server.settings.max_body_bytes, protocol.needs_json_type)
    watcher = watch_for_disconnect(request.receive, ctx)
    try:
        with interruptible(ctx):
            ctx.fields = await read_fields(body)
            await server.refresh_model(requested_model(ctx.fields))
        entry, adapter = _find_model(server, ctx, endpoint.tasks)
        processor = entry.input_processor
        call = ApiCall(server, ctx, processor, _served_name(entry, adapter), len(body), int(time.time()))
        images = _request_images(ctx, processor)
        call.load_images = images.get
        with endpoint.translating_errors():
            response = await images.supply(
                lambda: offload(ctx, lambda: msgspec.json.encode(endpoint.handle(call, processor)), len(body))
            )
    finally:
        watcher.cancel()
    await _send_body(send, response, {}, JSON)


def _request_images(ctx: RequestContext, processor: InputProcessor) -> AsyncImages:
    reserve = partial(_IMAGE_MEMORY.reserve, limit=MAX_HELD_IMAGE_BYTES)
    namespace = ctx.tenant.namespace(salt if isinstance(salt := ctx.fields.get("cache_salt"), str) else "")
    return AsyncImages(processor, namespace, reserve, partial(interruptible, ctx))


class Prepared(NamedTuple):
    processed: ProcessedInput
    writer: ResponseWriter
    cost: RequestCost
    only_unloads: bool
    fingerprint: ChatFingerprint | None


class InferenceHandler:
    """One request whose body has been read. A stream costs one wake-up and one write for each engine step."""

    def __init__(
        self,
        server: ModelServer,
        protocol: ApiProtocol,
        endpoint: InferenceEndpoint,
        request: Request,
        ctx: RequestContext,
        body_size: int,
        history: bytes,
    ) -> None:
        self.stream: ResponseStream | None = None
        self._media_type = JSON
        self._admission, self._protocol, self._endpoint = server.admission, protocol, endpoint
        self._request, self._ctx, self._history = request, ctx, history
        self._gateway, self._cache_misses = gateway_params(request.scope), server.cache_misses
        self._entry, self._adapter = _find_model(server, ctx, endpoint.tasks)
        ctx.model = ctx.served_model = _served_name(self._entry, self._adapter)
        created = self._gateway.created if self._gateway else int(time.time())
        self._call = ApiCall(server, ctx, self._entry.input_processor, ctx.model, body_size, created)
        self._images = _request_images(ctx, self._entry.input_processor)

    async def run(self, send: Send) -> bytes:
        """Returns the last bytes of the response. Raises on failure, unless the stream has already opened."""
        async with self._loaded_model() as model:
            prepared = await self._prepare(model.input_processor if model else self._entry.input_processor)
            ctx, writer, self._media_type = self._ctx, prepared.writer, prepared.writer.media_type
            frames = FrameWriter(writer, prepared.processed.states) if self._gateway else None
            stream = self.stream = self._make_stream(send, writer)
            last, payload, failure = b"", b"", None
            try:
                await self._admission.admit(ctx, prepared.cost)
                last = await self._generate(model, prepared, frames)
                if not writer.streaming:
                    payload = await run_output_work(ctx, writer.full_response, prepared.processed.states)
            except EXPECTED_ERRORS as error:
                if not (stream and stream.opened):
                    raise
                failure = note_failure(ctx, error)
            finally:
                if stream:
                    stream.stop()
            if writer.streaming:
                payload = writer.end_stream(failure)
            if save := self._call.save:  # before the client can see the end, and refer to this response
                await asyncio.to_thread(save)
            if frames:
                payload = frames.end(ctx, failure, _is_retryable(failure, model), payload)
            return last + payload

    async def finish(self, send: Send, last: bytes) -> None:
        """Call it after the context has closed, so that the client's next request finds the queue free."""
        if self.stream:
            await self.stream.end(await _write_all_but_last(self.stream.write, last))
        else:
            await _send_body(send, last, self._ctx.headers, self._media_type)

    @asynccontextmanager
    async def _loaded_model(self) -> AsyncIterator[LoadedModel | None]:
        """Keeps the model loaded. Yields None for a request that only asks to unload a model which is not loaded."""
        entry = self._entry
        if entry.is_available:
            model = await entry.acquire()
        else:
            # A load may evict other models, so it is not started for a request that is invalid or over its limits.
            # The request is prepared again afterwards, since the first load on a GPU may shorten the context.
            prepared = await self._prepare(entry.input_processor)
            if prepared.only_unloads:
                yield None
                return
            await self._admission.check_rate_limit(self._ctx, prepared.cost)
            model = await self._wait_for_load(prepared.cost)
        try:
            yield model
        finally:
            entry.release()

    async def _wait_for_load(self, cost: RequestCost) -> LoadedModel:
        began = time.monotonic()
        loading = asyncio.create_task(self._entry.acquire())
        try:
            await self._admission.wait_in_queue(self._ctx, cost, loading)
        except BaseException:
            if not loading.done():
                loading.cancel()
            elif not loading.cancelled() and not loading.exception():  # the load finished at the same moment
                self._entry.release()
            raise
        self._call.load_seconds = time.monotonic() - began
        return loading.result()

    async def _prepare(self, processor: InputProcessor) -> Prepared:
        work = partial(self._parse_and_process, processor)
        size = self._call.body_size + len(self._history)
        process = partial(run_input_work, self._ctx, work, size, self._protocol, self._endpoint)
        return await self._images.supply(process, partial(self._admission.check_rate_limit, self._ctx, _LEAST_COST))

    def _parse_and_process(self, processor: InputProcessor) -> Prepared:
        """May run on any thread."""
        call, ctx, priority = self._call, self._ctx, _priority_header(self._request.headers)
        call.model, cap = processor, self._admission.max_tokens_cap(ctx)
        with self._endpoint.translating_errors():
            parsed = self._endpoint.parse(call)
            if parsed.lora:
                self._select_adapter(processor, *parsed.lora)
            source = parsed.input
            if source and priority is not None:
                source.priority = priority
            if isinstance(source, GenerationInput):
                self._admission.check_capacity(source.num_choices)  # a full queue is not worth tokenizing for
            processed = processor.process(source, self._adapter, cap, self._images.get) if source else ProcessedInput()
            writer = parsed.make_writer(processed)
        if processed.capped:
            ctx.headers[CAP_HEADER] = str(cap)
        if self._history:
            replay(writer, processed.states, self._history, processor.vocabulary)
        if parsed.keep_alive is not None:  # last, so that an invalid request changes nothing
            self._entry.set_keep_alive(parsed.keep_alive)
        lengths = [len(state.prompt.token_ids) for state in processed.prompt_states]
        max_tokens = max((state.max_tokens for state in processed.prompt_states), default=0)
        open_ended = self._endpoint.lengths.requested_max_tokens(ctx.fields) is None
        cost = RequestCost(sum(lengths), max(lengths, default=0), len(processed.states), max_tokens, open_ended)
        chat = fingerprint(source, processed) if self._entry.settings.enable_prefix_caching else None
        return Prepared(processed, writer, cost, source is None and parsed.keep_alive == 0, chat)

    def _select_adapter(self, processor: InputProcessor, name: str, param: str) -> None:
        require_model(self._ctx.tenant, name)
        self._adapter = processor.adapters.loaded.get(name)
        if self._adapter is None and name not in self._entry.names:
            raise HttpError(404, f"there is no adapter `{name[:200]}`: /v1/models lists them", param)
        self._ctx.model = self._ctx.served_model = self._call.model_name = _served_name(self._entry, self._adapter)

    def _make_stream(self, send: Send, writer: ResponseWriter) -> ResponseStream | None:
        scope, protocol = self._request.scope, self._protocol
        if self._gateway:  # it gets frames, even of a response that is not streamed
            return ResponseStream(scope, send, self._ctx, wire.MEDIA_TYPE)
        if not writer.streaming:
            return None
        stream = ResponseStream(scope, send, self._ctx, protocol.stream_type)
        stream.keep_alive(self._call.server.settings.sse_keep_alive_interval, protocol.keep_alive)
        return stream

    async def _build_requests(self, states: list[RequestState]) -> list[EngineRequest]:
        ctx, gateway = self._ctx, self._gateway
        assert ctx.pool
        build = partial(
            InputProcessor.build_requests,
            states,
            arrival=ctx.arrival,
            tenant=ctx.tenant.name,
            weight=ctx.tenant.weight,
            cache_namespace=ctx.tenant.namespace,
            priority=gateway.priority if gateway and gateway.priority is not None else ctx.pool.settings.priority,
            queue_deadline=ctx.queue_deadline,
            ttft_deadline=ctx.ttft_deadline,
            background=ctx.background,
        )
        return build() if len(states) <= MAX_INLINE_CHOICES else await asyncio.to_thread(build)

    async def _generate(self, model: LoadedModel | None, prepared: Prepared, frames: FrameWriter | None) -> bytes:
        """Run the admitted requests, and return the chunks of the last step, which are still to be written."""
        ctx, processed = self._ctx, prepared.processed
        unfinished = [state for state in processed.states if not state.finish_reason]  # fewer after a failover
        requests = await self._build_requests(unfinished)
        group = RequestGroup(unfinished, streaming=self.stream is not None)
        ctx.check()
        if model is None:
            return await self._write_output(group, prepared.writer, frames)
        outputs, usage = model.client.output_processor, _UsageReporter(self._admission, ctx, processed, group)
        ctx.on_abort = partial(outputs.abort, group, "aborted")
        ctx.truncate = partial(outputs.finish, group, "length")
        try:
            outputs.submit(group, requests)
            return await self._write_output(group, prepared.writer, frames)
        finally:
            ctx.clear_callbacks()
            usage.close()
            outputs.abort(group)
            if prepared.fingerprint and (prefilled := processed.states[0].first_token_time):
                self._cache_misses.record(ctx, prepared.fingerprint, prefilled)

    async def _write_output(self, group: RequestGroup, writer: ResponseWriter, frames: FrameWriter | None) -> bytes:
        ctx, stream = self._ctx, self.stream
        if stream is None:
            await group.changes()
            if group.error:
                raise self._failure(group.error)
            return b""
        if frames:
            await stream.write(frames.open(ctx))
        elif ctx.queue_deadline == ctx.ttft_deadline == math.inf:  # the scheduler cannot reject it any more
            await stream.open()
        chunk, interval = (frames or writer).chunk, writer.stream_interval
        unwritten: dict[RequestState, None] = {}
        while True:
            changed = unwritten | group.poll() if unwritten else await group.changes()
            if group.error:
                raise self._failure(group.error)
            body, unwritten = bytearray(), {}
            for state in changed:
                if len(body) > _MAX_WRITE_BYTES:
                    unwritten[state] = None
                elif interval == 1 or state.should_emit(interval):
                    body += chunk(state)
            if not (group.unfinished or unwritten):
                return bytes(body)
            if body:
                await stream.write(bytes(body))
            if unwritten:
                await asyncio.sleep(0)

    def _failure(self, error: str) -> Exception:
        if error == QUEUE_TIMED_OUT.error:
            return queue_timed_out()
        if error == TTFT_REJECTED.error:
            return ttft_unreachable()
        return self._ctx.abort_reason or HttpError(500, error)


class _UsageReporter:
    """Reports a request's output tokens to the admission controller, which enforces the tenant's rate limit."""

    def __init__(
        self, admission: AdmissionController, ctx: RequestContext, processed: ProcessedInput, group: RequestGroup
    ) -> None:
        self._admission, self._ctx, self._processed, self._group = admission, ctx, processed, group
        self._reported: dict[RequestState, int] = {}  # the length of each output at its last report
        self._total = 0
        group.threshold, group.on_threshold = 1, self._report

    def close(self) -> None:
        ctx, states = self._ctx, self._processed.states
        self._group.threshold, self._group.on_threshold = math.inf, None
        ctx.output_tokens = sum(len(state.token_ids) - state.num_resumed_tokens for state in states)
        ctx.cached_tokens = sum(state.cached_tokens for state in self._processed.prompt_states)
        ctx.scheduled = min(filter(None, (state.scheduled for state in states)), default=None)

    def _report(self, state: RequestState) -> None:
        """A single choice reports at its first token, at intervals, and whenever its reserved tokens may have run out.

        Several choices may run one after another, so no length of theirs predicts that: they report every change.
        """
        ctx, length = self._ctx, len(state.token_ids)
        self._total += length - self._reported.get(state, state.num_resumed_tokens)
        self._reported[state] = length
        self._admission.record_output(ctx, self._total)
        if len(self._processed.states) == 1:
            seconds = time.monotonic() - (ctx.first_token or ctx.arrival)
            until_due = self._total * _REPORT_INTERVAL / (seconds + _REPORT_INTERVAL)  # tokens, at the pace so far
            left = min(ctx.reserved_output_tokens - self._total, until_due, _MAX_UNREPORTED_TOKENS)
            self._group.threshold = length + max(1, int(left))
        elif state.logprobs and self._total * (1 + len(state.logprobs[-1].top_ids)) > MAX_OUTPUT_LOGPROBS:
            message = (
                f"the choices have more than {MAX_OUTPUT_LOGPROBS} logprobs in all: lower n, max_tokens or logprobs"
            )
            # Deferred, since the output processor is in the middle of this choice's event.
            asyncio.get_running_loop().call_soon(ctx.abort, RequestRejected(400, "invalid", message))


def _find_model(
    server: ModelServer, ctx: RequestContext, tasks: tuple[Task, ...]
) -> tuple[ModelEntry, LoRAAdapter | None]:
    """Loads no model. A request that names none gets the tenant's first model that can do one of `tasks`."""
    model_registry = server.model_registry
    require_text(ctx.fields.get("model", ""), "model")
    name = requested_model(ctx.fields)
    require_model(ctx.tenant, name)
    if name is None and ctx.tenant.models is not None:
        if not (allowed := [entry for entry in model_registry.entries if ctx.tenant.may_use(*entry.names)]):
            raise model_not_allowed(None, ctx.tenant.models)
        return next((each for task in tasks for each in allowed if each.input_processor.task == task), allowed[0]), None
    if name is None:
        if not tasks or len(model_registry.entries) == 1:
            return model_registry.find(None), None
        name = ctx.fields["model"] = model_registry.first_for_tasks(*tasks).names[0]
    entry = model_registry.find(name)
    return entry, model_registry.adapter(entry, name)


def _served_name(entry: ModelEntry, adapter: LoRAAdapter | None) -> str:
    return adapter.name if adapter else entry.names[0]


def _priority_header(headers: Mapping[str, str]) -> int | None:
    """A proxy sets this header, so it overrides the priority in the body."""
    if (priority := headers.get("x-vllm-priority")) is None:
        return None
    if not re.fullmatch(r"[-+]?[0-9]{1,19}", priority):
        raise InvalidRequestError("the priority in the header X-Vllm-Priority must be an integer", "priority")
    return int(priority)


def _is_retryable(failure: HttpError | None, model: LoadedModel | None) -> bool:
    """Whether another replica might succeed where this one failed."""
    if failure and model:
        try:
            model.check_health()
        except EngineError:
            return True
    return failure is not None and failure.status == 503


async def _send_body(send: Send, body: bytes, headers: Mapping[str, str], media_type: str) -> None:
    head = Response(headers={**headers, "content-length": str(len(body))}, media_type=media_type)
    await send({"type": "http.response.start", "status": 200, "headers": head.raw_headers})
    last = await _write_all_but_last(
        lambda part: send({"type": "http.response.body", "body": part, "more_body": True}), body
    )
    await send({"type": "http.response.body", "body": last})


async def _write_all_but_last(write: Callable[[bytes], Awaitable[None]], body: bytes) -> bytes:
    """Write a large body in parts, since copying it in one write would block the event loop."""
    start = 0
    while len(body) - start > _MAX_WRITE_BYTES:
        await write(body[start : (start := start + _MAX_WRITE_BYTES)])
        await asyncio.sleep(0)
    return body[start:]
