"""Admission: the one way in for requests, to the embedded engine or to replicas, and the one way out."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from octavo.core.errors import InvalidRequestError
from octavo.core.server_settings import FrontSettings, QueueLimits
from octavo.gateway.budgets import Balance, Budgets, Charge, Usage, has_budget, limit_headers, refusal_for
from octavo.gateway.pools import Pool, Turn, pool_for, read_pools
from octavo.gateway.refusal import REJECTIONS, Refusal, expired, overloaded, too_late
from octavo.gateway.tenants import Tenant, Tenants
from octavo.gateway.ticket import Demand, Ticket

logger = logging.getLogger(__name__)

# For each choice of a request that names no length.
FIRST_RESERVE, TOP_UP = 128, 64
_FIRST_GUESS = 256  # at a tenant's usual length of output

_MOST_TENANTS_COUNTED = 10_000  # a gateway's tenants are not in its replicas' files, so nothing else bounds them
_RELOAD_SECONDS = 1.0


@dataclass(slots=True)
class _Held:
    """What must be given back when a ticket closes."""

    choices: int = 0
    queued_tokens: int = 0
    reserved: int | None = None  # tokens; None until the budget has been charged
    in_pool: bool = False
    turn: Turn | None = None
    timer: asyncio.TimerHandle | None = None
    top_up: asyncio.Task[None] | None = None
    recount: asyncio.Task[Balance] | None = None


class Gate:
    """Belongs to the event loop. Each `open` is followed by one `close`, whatever happens between."""

    def __init__(self, settings: FrontSettings) -> None:
        self.tenants = Tenants(settings)
        self.pools = read_pools(settings.pools)
        self.limits = QueueLimits(**{each.name: getattr(settings, each.name) for each in fields(QueueLimits)})
        self.budgets = Budgets()
        if settings.redis:
            from octavo.gateway.shared_budgets import SharedBudgets

            self.budgets = SharedBudgets(settings.redis)
        self.on_open: list[Callable[[Ticket], None]] = []
        self.listeners: list[Callable[[Ticket], None]] = []  # each hears of every ticket as it closes
        self.tickets: dict[Ticket, _Held] = {}
        self.load = 0  # choices that wait or run
        self.queued_tokens = 0
        self.usage: dict[str, Usage] = {}  # by tenant
        self.outcomes: Counter[str] = Counter()
        self._usual_lengths: dict[str, float] = {}
        self.on_idle: Callable[[], None] | None = None

    async def maintain(self) -> None:
        """Runs for as long as the server does, and sleeps unless there is a file or a Redis to watch."""
        await asyncio.gather(self.budgets.maintain(), self._watch_tenants())

    def cap_for(self, ticket: Ticket) -> int | None:
        return min(filter(None, (ticket.tenant.max_tokens, self.limits.max_output_tokens)), default=None)

    def open(self, ticket: Ticket) -> None:
        held = self.tickets[ticket] = _Held()
        _tell(self.on_open, ticket)
        if seconds := self.limits.request_timeout:
            message = f"the request took more than {seconds:g} s (see --request-timeout): ask for fewer tokens"
            timeout = Refusal(504, "request_timeout", message)
            held.timer = asyncio.get_running_loop().call_later(seconds, ticket.interrupt, timeout)

    def require_room(self, choices: int, prompt_tokens: int = 0) -> None:
        """Safe to call from any thread, to refuse a request before work is spent on it."""
        most, most_tokens = self.limits.max_num_queued_reqs, self.limits.max_num_queued_tokens
        if choices > most:
            raise InvalidRequestError(f"n times the number of prompts must be at most {most}, the queue's size", "n")
        if self.load + choices > most:
            raise overloaded("max_num_queued_reqs", f"the queue is full ({most} choices; see --max-num-queued-reqs)")
        if self.queued_tokens and self.queued_tokens + prompt_tokens > most_tokens:  # any request fits an empty queue
            cause = f"the queue is full ({most_tokens} prompt tokens; see --max-num-queued-tokens)"
            raise overloaded("max_num_queued_tokens", cause)

    async def require_budget(self, ticket: Ticket, demand: Demand) -> None:
        """Takes what `admit` would reserve, and gives it back."""
        if has_budget(tenant := ticket.tenant):
            tokens = demand.prompt_tokens + _first_reserve(tenant, demand)
            await self._charge_first(ticket, tokens)
            await self.budgets.charge(tenant, Charge(ticket.id, -tokens, -1, -1, forced=True))

    async def hold(self, ticket: Ticket, demand: Demand, needed: asyncio.Future[Any]) -> None:
        """Wait for something that must come before `admit`. That counts as time and room in the queue."""
        self.require_room(demand.choices)
        self._place(ticket, demand)
        ticket.check()
        self.load += demand.choices
        try:
            await _wait(ticket, needed)
        finally:
            self.load -= demand.choices
            ticket.detach()

    async def admit(self, ticket: Ticket, demand: Demand) -> None:
        """Take room in the queue, the budget and a pool, and wait for the request's turn there."""
        held, tenant, pool = self.tickets[ticket], ticket.tenant, self._place(ticket, demand)
        self.require_room(demand.choices, demand.prompt_tokens)
        pool.require_room()
        held.choices, held.queued_tokens = demand.choices, demand.prompt_tokens
        self.load += held.choices
        self.queued_tokens += held.queued_tokens
        if has_budget(tenant):
            await self._reserve(ticket, held, demand)
        ticket.check()
        held.turn, held.in_pool = pool.enter(tenant, demand.prompt_tokens + ticket.expected_tokens), True
        if held.turn:
            await _wait(ticket, held.turn)

    async def recount(self, ticket: Ticket, prompt_tokens: int) -> None:
        """Correct an estimate of the prompt. Raises if the budget does not cover the difference."""
        held, tenant, more = self.tickets[ticket], ticket.tenant, prompt_tokens - ticket.prompt_tokens
        ticket.prompt_tokens = prompt_tokens
        if more and held.reserved is not None and (budget := tenant.tokens_per_minute):
            if ticket.demand and ticket.allowance < math.inf:  # a first reserve that filled the bucket makes room
                spare = max(0, min(held.reserved + more - budget, int(ticket.allowance) - ticket.demand.choices))
                ticket.allowance, more = ticket.allowance - spare, more - spare
            held.recount = asyncio.create_task(self._reserve_more(ticket, held, more))
            balance = await asyncio.shield(held.recount)
            if balance.short:
                raise refusal_for(tenant, held.reserved + more, balance._replace(tokens=balance.tokens + held.reserved))
            ticket.headers |= limit_headers(tenant, balance)

    def note_output(self, ticket: Ticket, tokens: int) -> None:
        """The request has `tokens` of output by now. Call it at the first, and once `ticket.allowance` is reached."""
        ticket.output_tokens = tokens
        if ticket.first_token is None:
            ticket.first_token = time.monotonic()
            held = self.tickets[ticket]
            self.queued_tokens -= held.queued_tokens
            held.queued_tokens = 0
        if tokens >= ticket.allowance and not (held := self.tickets[ticket]).top_up:
            held.top_up = asyncio.create_task(self._top_up(ticket, held))

    async def close(self, ticket: Ticket) -> None:
        """Safe to call twice. Call it before a response's last byte, so that the next request finds the room free."""
        if ticket.ended is not None:
            return
        ticket.ended, held, tenant = time.monotonic(), self.tickets[ticket], ticket.tenant
        ticket.detach()
        if held.timer:
            held.timer.cancel()
        if held.in_pool and ticket.pool:
            ticket.pool.leave(held.turn)
        self.load -= held.choices
        self.queued_tokens -= held.queued_tokens
        usage = self._count(ticket)
        try:
            for charging in filter(None, (held.recount, held.top_up)):
                await charging
            if held.reserved is not None:
                owed = usage.prompt_tokens + usage.completion_tokens - held.reserved
                await self.budgets.charge(tenant, Charge(ticket.id, owed, usage.requests - 1, -1, forced=True))
            await self.budgets.record(tenant, usage)
        finally:
            del self.tickets[ticket]
            _tell(self.listeners, ticket)
            if self.on_idle and not self.tickets:
                self.on_idle()

    def _place(self, ticket: Ticket, demand: Demand) -> Pool:
        """Give a ticket its pool, and the deadlines that follow from that."""
        expected, limits = min(demand.max_tokens, 1 << 30) if demand.max_tokens is not None else 1 << 30, self.limits
        if demand.open_ended:
            expected = min(expected, round(self._usual_lengths.get(ticket.tenant.name, _FIRST_GUESS)))
        pool = ticket.pool = pool_for(self.pools, demand.longest_prompt, expected)
        ticket.demand, ticket.prompt_tokens = demand, demand.prompt_tokens
        ticket.expected_tokens = expected * demand.choices
        if patience := limits.queue_timeout if pool.settings.queue_timeout is None else pool.settings.queue_timeout:
            ticket.start_by = min(ticket.start_by, ticket.arrival + patience)
        if limits.target_ttft_ms:
            ticket.first_token_by = min(ticket.first_token_by, ticket.arrival + limits.target_ttft_ms / 1000)
        return pool

    async def _charge_first(self, ticket: Ticket, tokens: int) -> Balance:
        balance = await self.budgets.charge(ticket.tenant, Charge(ticket.id, tokens, 1, 1))
        if balance.short:
            raise refusal_for(ticket.tenant, tokens, balance)
        return balance

    async def _reserve(self, ticket: Ticket, held: _Held, demand: Demand) -> None:
        tenant, output = ticket.tenant, _first_reserve(ticket.tenant, demand)
        if output != (demand.max_tokens or 0) * demand.choices:
            ticket.allowance = output
        tokens = demand.prompt_tokens + output
        balance = await self._charge_first(ticket, tokens)
        held.reserved = tokens
        ticket.headers |= limit_headers(tenant, balance)
        if self.budgets.shared is False:
            ticket.headers["x-octavo-budgets"] = "local"

    async def _reserve_more(self, ticket: Ticket, held: _Held, tokens: int) -> Balance:
        balance = await self.budgets.charge(ticket.tenant, Charge(ticket.id, tokens))
        if not balance.short:
            held.reserved = (held.reserved or 0) + tokens
        return balance

    async def _top_up(self, ticket: Ticket, held: _Held) -> None:
        assert ticket.demand
        tokens = TOP_UP * ticket.demand.choices
        if not (await self._reserve_more(ticket, held, tokens)).short:
            ticket.allowance += tokens
            held.top_up = None
        elif ticket.ended is None:
            ticket.outcome = "budget_spent"
            ticket.cut()

    def _count(self, ticket: Ticket) -> Usage:
        """A request costs something only if it was served, or left by its caller once it had a place."""
        name, held = ticket.tenant.name, self.tickets[ticket]
        left = ticket.outcome == "disconnected" and held.in_pool and (not held.turn or not held.turn.cancelled())
        if ticket.first_token is not None or ticket.outcome == "ok" or left:
            usage = Usage(1, 0, ticket.prompt_tokens, ticket.cached_tokens, ticket.output_tokens)
        else:
            usage = Usage(refused_requests=int(ticket.outcome in REJECTIONS))
        self.outcomes[ticket.outcome] += 1
        if name not in self.usage and len(self.usage) >= _MOST_TENANTS_COUNTED:
            name = "other"
        totals = self.usage.setdefault(name, Usage())
        for field in Usage.__slots__:
            setattr(totals, field, getattr(totals, field) + getattr(usage, field))
        if ticket.outcome == "ok" and (demand := ticket.demand) and demand.open_ended and ticket.output_tokens:
            usual = self._usual_lengths.get(name, _FIRST_GUESS)
            self._usual_lengths[name] = usual + (ticket.output_tokens / demand.choices - usual) / 8
        return usage

    async def _watch_tenants(self) -> None:
        while self.tenants.from_file:
            await asyncio.sleep(_RELOAD_SECONDS)
            await self.tenants.refresh()


def _first_reserve(tenant: Tenant, demand: Demand) -> int:
    """Of output. For a request that names no length it is modest, and is topped up as the answer grows."""
    output, budget = (demand.max_tokens or 0) * demand.choices, tenant.tokens_per_minute
    if not budget or not demand.open_ended or demand.max_tokens == 0:
        return output
    modest = max(demand.choices, min(FIRST_RESERVE * demand.choices, budget - demand.prompt_tokens))
    return min(output or modest, modest)


def _tell(listeners: list[Callable[[Ticket], None]], ticket: Ticket) -> None:
    for listener in listeners:
        try:
            listener(ticket)
        except Exception:
            logger.exception("A listener for requests has failed")


async def _wait(ticket: Ticket, turn: asyncio.Future[Any]) -> None:
    deadline = min(ticket.start_by, ticket.first_token_by)
    ticket.on_interrupt = turn.cancel
    await asyncio.wait([turn], timeout=None if deadline == math.inf else max(0, deadline - time.monotonic()))
    ticket.check()
    if not turn.done():
        raise expired() if ticket.start_by <= ticket.first_token_by else too_late()
