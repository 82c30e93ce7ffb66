"""From a call to choices that are ready to run, under the terms of their tenant and pool."""

import asyncio
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from octavo.api.serving.call import Call
from octavo.api.serving.framing import replay
from octavo.api.web.bodies import BYTES_ON_THE_LOOP
from octavo.api.web.dialect import Dialect, Generating, Reply
from octavo.api.web.lengths import CAP_HEADER, place_of
from octavo.core.errors import InvalidRequestError
from octavo.engine.choice import Choice
from octavo.gateway import wire
from octavo.gateway.ticket import Demand, Ticket

# These threads mostly wait for a grammar, which can take seconds. In asyncio's small pool they would starve the rest.
_WAITING_ROOM = ThreadPoolExecutor(32, "octavo-grammar")
_BYTES_THAT_MAY_WAIT = 2 << 20  # larger bodies take too much memory to be read by so many threads


async def prepare(
    call: Call, dialect: Dialect, endpoint: Generating, headers: Mapping[str, str], history: bytes
) -> Reply:
    def work() -> Reply:
        reply = endpoint.prepare(call)
        if (priority := headers.get("x-vllm-priority")) is not None:  # a proxy sets it, so it wins over the body
            if not re.fullmatch(r"[-+]?[0-9]{1,19}", priority):
                raise InvalidRequestError("the priority in the header X-Vllm-Priority must be an integer", "priority")
            call.intake.prioritize(reply.choices, int(priority))
        if cap := call.service.gate.cap_for(call.ticket):
            for choice in reply.choices:
                if (request := choice.request).max_tokens > cap:
                    choice.request = replace(request, max_tokens=cap, min_tokens=min(request.min_tokens, cap))
                    call.ticket.headers[CAP_HEADER] = str(cap)
        if history:
            replay(reply, history, call.intake.vocabulary)
        return reply

    if call.size <= _BYTES_THAT_MAY_WAIT and any(_has(call.fields, name) for name in dialect.slow_fields):
        return await asyncio.get_running_loop().run_in_executor(_WAITING_ROOM, work)
    size = call.size * endpoint.lengths.asked_choices(call.fields) + len(history)
    return await asyncio.to_thread(work) if size > BYTES_ON_THE_LOOP or "chat_template" in call.fields else work()


def _has(fields: dict[str, Any], path: str) -> bool:
    holder, name = place_of(fields, path)
    return holder.get(name) is not None


def one_for_each_prompt(choices: list[Choice]) -> list[Choice]:
    return choices[:: choices[0].request.choices] if choices else []


def demand_of(call: Call, choices: list[Choice]) -> Demand:
    lengths = [len(choice.prompt.token_ids) for choice in one_for_each_prompt(choices)]
    most = max((choice.request.max_tokens for choice in choices), default=0)
    return Demand(sum(lengths), max(lengths, default=0), len(choices), most, call.open_ended)


def bind(ticket: Ticket, choices: list[Choice], terms: wire.Terms | None) -> None:
    """Once the ticket has been admitted."""
    assert ticket.pool
    tenant = ticket.tenant
    priority = terms.priority if terms and terms.priority is not None else ticket.pool.settings.priority
    for choice in choices:
        request = choice.request
        choice.request = replace(
            request,
            tenant=tenant.name,
            weight=tenant.weight,
            cache_namespace=tenant.namespace(request.cache_namespace),
            priority=request.priority if priority is None else priority,
            start_by=ticket.start_by,
            first_token_by=ticket.first_token_by,
        )
