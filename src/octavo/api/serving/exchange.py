"""One generating request in a server, from its body to its last byte. A dialect supplies only the words."""

import asyncio
import math
import time
from functools import partial

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo.api.serving.call import Call, open_call
from octavo.api.serving.framing import Frames
from octavo.api.serving.loading import with_model
from octavo.api.serving.preparing import bind, demand_of, prepare
from octavo.api.serving.running import Running
from octavo.api.serving.service import Service
from octavo.api.web.auth import terms_of
from octavo.api.web.bodies import read_body, read_fields
from octavo.api.web.dialect import JSON, Asking, Dialect, Endpoint, Generating, Plain, Reply
from octavo.api.web.errors import FORESEEN, HttpError
from octavo.api.web.lengths import CAP_HEADER
from octavo.api.web.passage import Stream, note_failure, passage, ticket_for, watch_for_disconnect
from octavo.core.errors import EngineError
from octavo.engine.choice import Choice
from octavo.gateway import wire

_SCORES_ON_THE_LOOP = 1024
_CHOICES_ON_THE_LOOP = 256
_FLOATS_IN_A_SCORE = 16  # of a vector, by the time that it takes to write them


def local_app(service: Service, dialect: Dialect, endpoint: Endpoint) -> ASGIApp:
    if isinstance(endpoint, Generating):
        return partial(_generate, service, dialect, endpoint)

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        if isinstance(endpoint, Plain):
            response = await endpoint.handle(service, request)
        else:
            assert isinstance(endpoint, Asking)
            response = await _ask(service, dialect, endpoint, request)
        await response(scope, receive, send)

    return answer


async def _ask(service: Service, dialect: Dialect, endpoint: Asking, request: Request) -> Response:
    service.check_ready()
    ticket = ticket_for(request)
    body = await read_body(request, service.settings.max_body_bytes, dialect.needs_json_type)
    ticket.fields = await read_fields(body)
    call = open_call(service, ticket, len(body), int(time.time()))
    return Response(await asyncio.to_thread(lambda: msgspec.json.encode(endpoint.answer(call))), media_type=JSON)


async def _generate(
    service: Service, dialect: Dialect, endpoint: Generating, scope: Scope, receive: Receive, send: Send
) -> None:
    request, terms = Request(scope, receive), terms_of(scope)
    async with passage(service, request) as ticket:
        resumed = min(terms.history, service.settings.max_body_bytes) if terms else 0
        body = await read_body(request, service.settings.max_body_bytes + resumed, dialect.needs_json_type)
        history, body = body[:resumed], body[resumed:]
        ticket.fields = await read_fields(body)
        if (cap := service.gate.cap_for(ticket)) and endpoint.lengths.cap(ticket.fields, cap):
            ticket.headers[CAP_HEADER] = str(cap)
        call = open_call(service, ticket, len(body), terms.created if terms else int(time.time()))
        call.open_ended = endpoint.lengths.asked(ticket.fields) is None
        make_reply = partial(prepare, call, dialect, endpoint, request.headers, history)
        watcher = watch_for_disconnect(receive, ticket)
        try:
            async with with_model(call, dialect, make_reply) as reply:
                exchange = _Exchange(call, dialect, reply, terms, scope, send)
                last = await exchange.run()
        finally:
            watcher.cancel()
    if exchange.stream:
        await exchange.stream.end(last)
    else:
        await Response(last, headers=ticket.headers, media_type=JSON)(scope, receive, send)


class _Exchange:
    """A stream costs one wake-up and one write for each step."""

    def __init__(
        self, call: Call, dialect: Dialect, reply: Reply, terms: wire.Terms | None, scope: Scope, send: Send
    ) -> None:
        self._call, self._ticket, self._reply, self._terms = call, call.ticket, reply, terms
        self._frames = Frames(reply) if terms else None
        self.stream = None
        if terms:
            self.stream = Stream(scope, send, call.ticket, wire.FRAMES)
        elif reply.streaming:
            self.stream = Stream(scope, send, call.ticket, dialect.stream_type)
            self.stream.keep_alive(call.service.settings.sse_keep_alive_interval, dialect.keep_alive)

    async def run(self) -> bytes:
        """The last bytes of the response. A failure is raised, unless the stream has opened."""
        ticket, stream = self._ticket, self.stream
        last, failure = b"", None
        try:
            await self._call.service.gate.admit(ticket, demand_of(self._call, self._reply.choices))
            if len(self._reply.choices) <= _CHOICES_ON_THE_LOOP:
                bind(ticket, self._reply.choices, self._terms)
            else:
                await asyncio.to_thread(bind, ticket, self._reply.choices, self._terms)
            with Running(self._call, self._reply.choices, streaming=stream is not None) as running:
                if stream:
                    last = await self._follow(running, stream)
                else:
                    await running.finished()
        except FORESEEN as error:
            if not (stream and stream.opened):
                raise
            failure = note_failure(ticket, error)
        finally:
            if stream:
                stream.stop()
        payload = await self._ending(failure)
        if self._frames:
            return last + self._frames.ending(ticket, failure, self._is_movable(failure), payload)
        return last + payload

    async def _follow(self, running: Running, stream: Stream) -> bytes:
        """Write chunks as they come, except for the last, which go out with the ending."""
        ticket, interval = self._ticket, self._reply.stream_interval
        chunk, generation = (self._frames or self._reply).chunk, running.generation
        if self._frames:
            cap = ticket.headers.get(CAP_HEADER)
            await stream.write(self._frames.opening(ticket, int(cap) if cap else None))
        elif ticket.start_by == ticket.first_token_by == math.inf:  # nothing can refuse it any more
            await stream.open()
        while True:
            changed = await generation.changes()
            if generation.error:
                raise running.failure()
            if interval > 1:
                changed = {choice: None for choice in changed if choice.is_due(interval)}
            body = b"".join(map(chunk, changed))
            if not generation.unfinished:
                return body
            if body:
                await stream.write(body)

    async def _ending(self, failure: HttpError | None) -> bytes:
        reply = self._reply
        if reply.streaming:
            return reply.ending(failure)
        if failure:
            return b""
        if len(reply.choices) <= _CHOICES_ON_THE_LOOP and sum(map(_scores, reply.choices)) <= _SCORES_ON_THE_LOOP:
            return reply.whole()
        return await asyncio.to_thread(reply.whole)

    def _is_movable(self, failure: HttpError | None) -> bool:
        """Whether the request failed for a reason that another replica need not have."""
        if failure is None:
            return False
        try:
            self._call.model.check_health()
        except EngineError:
            return True
        return failure.status == 503


def _scores(choice: Choice) -> int:
    """A measure of the work of writing a choice out."""
    request = choice.request
    of_output = len(choice.logprobs) * (1 + (request.logprobs or 0))
    of_prompt = len(choice.prompt_logprobs) * (1 + (request.prompt_logprobs or 0))
    of_vector = 0 if choice.vector is None else len(choice.vector) // _FLOATS_IN_A_SCORE
    return of_output + of_prompt + of_vector
