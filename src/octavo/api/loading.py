"""How a generating request comes by its model. A load may evict others, so a request to be refused causes none."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from octavo.api.call import Call
from octavo.api.catalog import ServedModel
from octavo.api.dialect import Reply
from octavo.api.ollama.options import seconds_of
from octavo.api.preparing import demand_of
from octavo.gateway.budgets import Charge, has_budget, refusal_for
from octavo.gateway.refusal import expired, too_late
from octavo.gateway.ticket import Demand


@asynccontextmanager
async def with_model(call: Call, prepare: Callable[[], Awaitable[Reply]]) -> AsyncIterator[Reply]:
    """The call's reply, whose model stays loaded meanwhile.

    A call that has to wait is prepared both before and after, since a GPU's first load may shorten the context.
    """
    if call.entry.at_hand:
        model = await call.entry.acquire()
    else:
        demand = demand_of(call, (await prepare()).choices)
        if not demand.choices and _asks_to_unload(call):
            yield await prepare()
            return
        await _require_budget(call, demand)
        model = await _wait_for_model(call, demand)
    try:
        call.model, call.intake = model, model.intake
        yield await prepare()
    finally:
        call.entry.release()


def _asks_to_unload(call: Call) -> bool:
    """As `ollama stop` does."""
    keep = call.fields.get("keep_alive")
    return isinstance(keep, int | float | str) and seconds_of(keep) == 0


async def _require_budget(call: Call, demand: Demand) -> None:
    """Takes the least that admission would reserve, and gives it back."""
    ticket, budgets = call.ticket, call.service.gate.budgets
    if has_budget(tenant := ticket.tenant):
        tokens = demand.prompt_tokens + (0 if demand.open_ended else (demand.max_tokens or 0) * demand.choices)
        if (balance := await budgets.charge(tenant, Charge(ticket.id, tokens, 1, 1))).short:
            raise refusal_for(tenant, tokens, balance)
        await budgets.charge(tenant, Charge(ticket.id, -tokens, -1, -1, forced=True))


async def _wait_for_model(call: Call, demand: Demand) -> ServedModel:
    """The wait counts as time and room in the queue, and ends with whatever ends the request."""
    ticket, gate, began = call.ticket, call.service.gate, time.monotonic()
    ticket.check()
    gate.require_room(demand.choices)
    start_by = min(ticket.start_by, ticket.arrival + (gate.limits.queue_timeout or math.inf))
    deadline = min(start_by, ticket.first_token_by, ticket.arrival + (gate.limits.target_ttft_ms / 1000 or math.inf))
    loading = asyncio.create_task(call.entry.acquire())
    ticket.on_interrupt = loading.cancel
    gate.load += demand.choices
    try:
        await asyncio.wait([loading], timeout=None if deadline == math.inf else max(0, deadline - began))
        ticket.check()
        if not loading.done():
            raise expired() if deadline == start_by else too_late()
    except BaseException:
        if not loading.cancel() and not loading.cancelled() and not loading.exception():
            call.entry.release()
        raise
    finally:
        gate.load -= demand.choices
        ticket.detach()
    call.load_seconds = time.monotonic() - began
    return loading.result()
