"""A request's body, once its model has been found."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from octavo.api.bodies import convert, unread_names
from octavo.api.catalog import Entry, ServedModel
from octavo.api.service import Service
from octavo.core.adapter import Adapter
from octavo.core.errors import InvalidRequestError
from octavo.engine.intake import Intake
from octavo.gateway.ticket import Ticket

_Body = TypeVar("_Body", bound=msgspec.Struct)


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
    model = await entry.acquire()
    try:
        adapter = service.catalog.adapter(entry, name)
    except BaseException:
        entry.release()
        raise
    call = Call(service, ticket, ticket.fields, size, created, entry, model, adapter, clock() - began)
    ticket.model = call.name
    return call
