"""A request's body, once its model has been found."""

import asyncio
import math
import time
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo.api.bodies import convert, unread_names
from octavo.api.catalog import Entry, ServedModel
from octavo.api.passage import watch_for_disconnect
from octavo.api.service import Service
from octavo.core.adapter import Adapter
from octavo.core.errors import InvalidRequestError
from octavo.engine.intake import Intake
from octavo.gateway.refusal import expired, too_late
from octavo.gateway.ticket import Ticket

_Body = TypeVar("_Body", bound=msgspec.Struct)
_receive: ContextVar[Receive | None] = ContextVar("receive", default=None)


@dataclass(slots=True)
class Call:
    service: Service
    ticket: Ticket  # with the tenant, the server's id for the request, the caller's label, and its arrival
    fields: dict[str, Any]
    size: int  # of the body, in bytes
    created: int  # in Unix time
    entry: Entry
    model: ServedModel
    adapter: Adapter | None
    load_seconds: float  # that it waited for the model

    @property
    def intake(self) -> Intake:
        return self.model.intake

    @property
    def name(self) -> str:
        """Of the model, for the reply."""
        return self.adapter.name if self.adapter else self.entry.names[0]

    def read(self, kind: type[_Body], unsupported: Mapping[str, tuple[Any, ...]] | None = None) -> _Body:
        """`unsupported` has the fields that would change the result, each with the values that would not."""
        unsupported = unsupported or {}
        for name, value in self.fields.items():
            if name in unsupported and name not in kind.__struct_fields__ and value not in unsupported[name]:
                raise InvalidRequestError(f"{name} is not supported by this server: leave it out", name)
        body = convert(self.fields, kind)
        self.service.unknown_fields.note(name for name in unread_names(self.fields, body) if name not in unsupported)
        return body

    def require_trust(self, template: str | None, param: str = "chat_template") -> None:
        if template and not self.service.settings.trust_request_chat_template:
            raise InvalidRequestError(f"{param} needs the server's --trust-request-chat-template: leave it out", param)

    def require_room(self, choices: int) -> None:
        self.service.gate.require_room(choices)


async def open_call(service: Service, ticket: Ticket, size: int, created: int) -> Call:
    """The model stays loaded until `call.entry.release()`."""
    name = ticket.fields.get("model")
    if name is not None and not isinstance(name, str):
        raise InvalidRequestError("model is not valid: it must be a string", "model")
    entry, clock = service.catalog.find(name), asyncio.get_running_loop().time
    began = clock()
    model = await (entry.acquire() if entry.at_hand else _wait_for(entry, service, ticket))
    try:
        adapter = service.catalog.adapter(entry, name)
    except BaseException:
        entry.release()
        raise
    call = Call(service, ticket, ticket.fields, size, created, entry, model, adapter, clock() - began)
    ticket.model = call.name
    return call


async def _wait_for(entry: Entry, service: Service, ticket: Ticket) -> ServedModel:
    """The wait for a load counts as time in the queue, and ends with whatever ends the request."""
    ticket.check()
    ticket.model, limits, receive = entry.names[0], service.gate.limits, _receive.get()
    start_by = min(ticket.start_by, ticket.arrival + (limits.queue_timeout or math.inf))
    deadline = min(start_by, ticket.first_token_by, ticket.arrival + (limits.target_ttft_ms / 1000 or math.inf))
    loading = asyncio.create_task(entry.acquire())
    watcher = watch_for_disconnect(receive, ticket) if receive else None
    ticket.on_interrupt = loading.cancel
    try:
        await asyncio.wait([loading], timeout=None if deadline == math.inf else max(0, deadline - time.monotonic()))
        ticket.check()
        if not loading.done():
            raise expired() if deadline == start_by else too_late()
    except BaseException:
        if not loading.cancel() and not loading.cancelled() and not loading.exception():
            entry.release()
        raise
    finally:
        ticket.detach()
        if watcher:
            watcher.cancel()
    return loading.result()


def noting_disconnects(app: ASGIApp) -> ASGIApp:
    """Lets a request that waits for its model hear of its client's leaving."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        _receive.set(receive)
        await app(scope, receive, send)

    return answer
