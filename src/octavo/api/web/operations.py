"""The routes that servers and gateways answer by themselves: probes, usage, and those of admins."""

import time
from dataclasses import asdict, fields
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from octavo import __version__
from octavo.api.web.auth import tenant_of, terms_of
from octavo.api.web.bodies import convert, parse_object, read_body
from octavo.api.web.dialect import JSON, Plain
from octavo.api.web.errors import HttpError, ascii_json
from octavo.api.web.front import Front
from octavo.core.errors import InvalidRequestError, StartupError
from octavo.core.server_settings import QueueLimits
from octavo.gateway import wire
from octavo.gateway.budgets import Charge, Usage, has_budget, limit_headers
from octavo.gateway.refusal import Refusal
from octavo.gateway.ticket import Ticket

_MOST_BODY_BYTES = 1 << 16
_MOST_LISTED = 10_000
_LIMITS = ("tokens_per_minute", "requests_per_minute", "max_concurrent", "max_tokens", "weight")


class DrainBody(msgspec.Struct, forbid_unknown_fields=True):
    replica: str | None = None  # None is the server that is asked
    drained: bool = True


async def _health(front: Front, request: Request) -> Response:
    front.check_health()
    return Response()


async def _ready(front: Front, request: Request) -> Response:
    await front.check_serving()
    return Response()


async def _load(front: Front, request: Request) -> Response:
    return JSONResponse({"server_load": front.gate.load})


async def _version(front: Front, request: Request) -> Response:
    return JSONResponse({"version": __version__})


async def _usage(front: Front, request: Request) -> Response:
    gate, tenant, headers = front.gate, tenant_of(request.scope), {}
    totals = await gate.budgets.totals(tenant)
    if has_budget(tenant):
        headers = limit_headers(tenant, await gate.budgets.charge(tenant, Charge("")))
    usage = totals or gate.usage.get(tenant.name, Usage())
    content = {
        "object": "usage",
        "tenant": tenant.name,
        "scope": "all servers" if totals else "this server",
        **asdict(usage),
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "in_flight": sum(ticket.tenant.name == tenant.name for ticket in gate.tickets),
        "limits": {name: getattr(tenant, name) for name in _LIMITS},
    }
    return JSONResponse(content, headers=headers)


def _described(ticket: Ticket, now: float) -> dict[str, Any]:
    named = ("id", "label", "route", "model", "replica", "prompt_tokens", "output_tokens")
    return {name: getattr(ticket, name) for name in named} | {
        "tenant": ticket.tenant.name,
        "pool": ticket.pool and ticket.pool.name,
        "state": "waiting" if ticket.first_token is None else "generating",
        "seconds": round(now - ticket.arrival, 3),
    }


async def _requests(front: Front, request: Request) -> Response:
    tickets, now = [ticket for ticket in front.gate.tickets if ticket.ended is None], time.monotonic()
    oldest = [_described(ticket, now) for ticket in tickets[:_MOST_LISTED]]
    return Response(ascii_json({"total": len(tickets), "data": oldest}), media_type=JSON)


async def _cancel(front: Front, request: Request) -> Response:
    id = request.path_params["id"]
    found = [ticket for ticket in front.gate.tickets if ticket.ended is None and ticket.id == id.rpartition("-")[2]]
    if not found:
        raise HttpError(404, "no request with that id waits or runs: /admin/requests lists those that do")
    for ticket in found:
        ticket.interrupt(Refusal(410, "cancelled", "an admin cancelled this request"))
    return JSONResponse({"id": found[0].id, "cancelled": True})


async def _limits(front: Front, request: Request) -> Response:
    return JSONResponse(asdict(front.gate.limits))


async def _change_limits(front: Front, request: Request) -> Response:
    changes = parse_object(await read_body(request, _MOST_BODY_BYTES))
    known = [each.name for each in fields(QueueLimits)]
    if unknown := changes.keys() - known:
        raise InvalidRequestError(f"{min(unknown)[:64]} cannot be changed here; there are {', '.join(known)}")
    if changes.get("max_output_tokens") == 0:
        changes["max_output_tokens"] = None
    try:
        front.gate.limits = QueueLimits(**asdict(front.gate.limits) | changes)
    except StartupError as error:
        raise InvalidRequestError(str(error)) from None
    return await _limits(front, request)


async def _replicas(front: Front, request: Request) -> Response:
    return JSONResponse({"drained": front.drained, "data": front.replicas()})


async def _drain(front: Front, request: Request) -> Response:
    given = parse_object(await read_body(request, _MOST_BODY_BYTES))
    if given.keys() - DrainBody.__struct_fields__:  # a misspelt `replica` would drain the gateway itself
        raise InvalidRequestError("the body takes only replica and drained")
    body = convert(given, DrainBody)
    front.drain(body.replica, body.drained)
    return await _replicas(front, request)


async def _cut(front: Front, request: Request) -> Response:
    if (terms := terms_of(request.scope)) is None:
        raise HttpError(400, "this route is only for an octavo gateway")
    for ticket in list(front.gate.tickets):
        if (ticket.id, ticket.tenant.name) == (terms.id, terms.tenant):
            ticket.outcome = "budget_spent"
            ticket.cut()
    return Response()


ENDPOINTS = (
    Plain(path="/health", summary="Say whether the server is alive and making progress", answers={}, handle=_health),
    Plain(path="/ready", summary="Say whether new requests are taken", answers={}, handle=_ready),
    Plain(path="/ping", summary="The same as /health", answers={}, methods=("GET", "POST"), handle=_health),
    Plain(path="/load", summary="Count the choices that wait or run", answers={JSON: dict[str, int]}, handle=_load),
    Plain(path="/version", summary="The server's version", answers={JSON: dict[str, str]}, handle=_version),
    Plain(path="/v1/usage", summary="The caller's own totals and limits", handle=_usage),
    Plain(path="/admin/requests", summary="List the requests that wait or run", handle=_requests),
    Plain(path="/admin/requests/{id}", summary="Cancel a request", methods=("DELETE",), handle=_cancel),
    Plain(path="/admin/limits", summary="The queue's limits", handle=_limits),
    Plain(path="/admin/limits", summary="Change limits", body=QueueLimits, methods=("PATCH",), handle=_change_limits),
    Plain(path="/admin/replicas", summary="List the replicas", handle=_replicas),
    Plain(path="/admin/drain", summary="Stop or resume new requests", body=DrainBody, methods=("POST",), handle=_drain),
    Plain(path=wire.CUT_PATH, summary="For gateways: end an answer early", answers={}, methods=("POST",), handle=_cut),
)
