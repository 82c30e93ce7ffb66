"""Serves speech to text. It is admitted once like any request, and then runs its audio's windows one by one."""

import math
import time
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial

from starlette.datastructures import FormData, UploadFile
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo.admission.context import RequestCost
from octavo.admission.errors import budget_spent
from octavo.engine.input_processor import InputProcessor
from octavo.engine.output_processor import RequestGroup
from octavo.engine.transcription import WindowRequest
from octavo.media.audio import decode_audio
from octavo.protocols.base import ApiProtocol, Endpoint, InferenceEndpoint, requested_model
from octavo.protocols.stream import interruptible, watch_for_disconnect
from octavo.router import wire
from octavo.server import handler
from octavo.server.base import request_context
from octavo.server.failover import FrameWriter
from octavo.server.forms import read_audio_form
from octavo.server.handler import InferenceHandler, Prepared
from octavo.server.model_loader import LoadedModel
from octavo.server.model_server import ModelServer
from octavo.server.offload import offload


def handler_for(server: ModelServer, protocol: ApiProtocol, endpoint: Endpoint) -> ASGIApp:
    """As `handler.handler_for`, but also for the endpoints that take audio."""
    if isinstance(endpoint, InferenceEndpoint) and endpoint.takes_audio:
        return partial(_handle, server, protocol, endpoint)
    return handler.handler_for(server, protocol, endpoint)


async def _handle(
    server: ModelServer, protocol: ApiProtocol, endpoint: InferenceEndpoint, scope: Scope, receive: Receive, send: Send
) -> None:
    request = Request(scope, receive)
    async with request_context(server, request) as ctx, AsyncExitStack() as resources:
        form = await read_audio_form(server, request, ctx, resources)
        resources.callback(watch_for_disconnect(receive, ctx).cancel)
        with interruptible(ctx):
            await server.refresh_model(requested_model(ctx.fields))
        prompt_size = len(ctx.fields.get("prompt", ""))
        transcription = _TranscriptionHandler(server, protocol, endpoint, request, ctx, prompt_size, b"")
        transcription.form, transcription.resources = form, resources
        last = await transcription.run(send)
    await transcription.finish(send, last)


class _TranscriptionHandler(InferenceHandler):
    form: FormData
    resources: AsyncExitStack
    _prepared: Prepared | None = None

    async def _prepare(self, processor: InputProcessor) -> Prepared:
        """Decodes all the audio first, so that its cost is known, and a damaged file is refused before any output."""
        if self._prepared:  # before the model was loaded
            return self._prepared
        ctx, prepared, file = self._ctx, await super()._prepare(processor), self.form["file"]
        assert isinstance(file, UploadFile)
        transcription = prepared.processed.transcription
        assert transcription
        self.resources.callback(transcription.spectrogram.close)
        await self._admission.check_rate_limit(ctx, _cost(1))
        samples = decode_audio(file.file, self._call.server.settings.max_audio_seconds)
        await offload(ctx, partial(transcription.spectrogram.compute, samples), file.size or 0)
        await file.close()
        ctx.start_waiting()
        self._prepared = prepared._replace(cost=_cost(transcription.prompt_tokens))
        return self._prepared

    async def _generate(self, model: LoadedModel | None, prepared: Prepared, frames: FrameWriter | None) -> bytes:
        ctx, stream, writer = self._ctx, self.stream, prepared.writer
        transcription = prepared.processed.transcription
        assert model
        assert transcription
        if stream and frames:
            await stream.write(frames.open(ctx))
        windows = transcription.requests()
        while True:
            window = await offload(ctx, partial(next, windows, None), 0)
            # A transcript has no field to say that it was cut short, so it fails instead.
            ctx.truncate = partial(ctx.abort, budget_spent())
            if ctx.outcome == "budget_spent":
                raise budget_spent()
            tokens = transcription.output_tokens - ctx.output_tokens
            if ctx.scheduled:  # a window has run
                self._admission.record_output(ctx, transcription.output_tokens)
            chunk = writer.progress() if writer.streaming else b""
            chunk = wire.frame(wire.STEP, tokens, None, chunk) if frames else chunk
            if window is None:
                return chunk
            if stream and chunk:
                await stream.write(chunk)
            await self._run_window(model, window)

    async def _run_window(self, model: LoadedModel, window: WindowRequest) -> None:
        ctx, outputs = self._ctx, model.client.output_processor
        (request,) = await self._build_requests([window.state])
        request = replace(request, media=(window.audio,), aux_hidden_states=window.aux_hidden_states)
        if ctx.scheduled:  # only the first window can wait too long
            request = replace(request, arrival=time.monotonic(), queue_deadline=math.inf, ttft_deadline=math.inf)
        group = RequestGroup([window.state], streaming=False)
        ctx.check()
        ctx.on_abort = partial(outputs.abort, group, "aborted")
        try:
            outputs.submit(group, [request])
            await group.changes()
        finally:
            ctx.clear_callbacks()
            outputs.abort(group)
        if group.error:
            raise self._failure(group.error)
        ctx.scheduled = ctx.scheduled or window.state.scheduled


def _cost(prompt_tokens: int) -> RequestCost:
    return RequestCost(prompt_tokens, prompt_tokens, choices=1, max_tokens=None, open_ended=True)
