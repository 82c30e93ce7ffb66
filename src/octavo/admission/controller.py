"""Admission control. Every inference request passes through it, on a model server and on a gateway.

A request is opened when it arrives, admitted once its size is known, and closed when it ends. Admission checks the
queue limits, then the tenant's quotas and rate limits, and then waits for a slot in the request's pool.
"""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from octavo.admission.context import RequestContext, RequestCost
from octavo.admission.errors import REJECTION_REASONS, RequestRejected, overloaded, queue_timed_out, ttft_unreachable
from octavo.admission.pools import RequestPool, Waiter, read_pools, select_pool
from octavo.admission.rate_limiter import RateLimiter, Reservation, TenantUsage, needs_reservation
from octavo.admission.tenants import TenantRegistry
from octavo.admission.usage import UsageRecord
from octavo.admission.usage_file import UsageCounts
from octavo.config.server_settings import FrontendSettings, QueueLimits
from octavo.core.errors import InvalidRequestError

logger = logging.getLogger(__name__)

# A request with no max_tokens is expected to be as long as the moving average of its tenant's earlier ones.
_INITIAL_OUTPUT_LENGTH = 256
_MOVING_AVERAGE_WINDOW = 8
_MAX_EXPECTED_TOKENS = 1 << 30
_MAX_TRACKED_TENANTS = 10_000  # a replica learns tenant names from its gateway, so no file bounds their number
_RELOAD_INTERVAL = 1.0

RequestListener = Callable[[RequestContext], None]


@dataclass(slots=True)
class _HeldResources:
    """What a request must release when it closes."""

    choices: int = 0
    queued_tokens: int = 0
    reservation: Reservation | None = None
    in_pool: bool = False
    waiter: Waiter | None = None
    timeout: asyncio.TimerHandle | None = None


class AdmissionController:
    """Runs on the event loop. Every `open` must be followed by a `close`."""

    def __init__(self, settings: FrontendSettings) -> None:
        self.tenants = TenantRegistry(settings)
        self.pools = read_pools(settings.pools)
        self.limits = QueueLimits(**{field.name: getattr(settings, field.name) for field in fields(QueueLimits)})
        self.rate_limiter = RateLimiter()
        if settings.redis:
            from octavo.admission.redis_limiter import RedisRateLimiter

            self.rate_limiter = RedisRateLimiter(settings.redis)
        self.usage_record = UsageRecord(settings)
        self.on_open: list[RequestListener] = []
        self.on_close: list[RequestListener] = []
        self.on_idle: Callable[[], None] | None = None
        self.in_flight: dict[RequestContext, _HeldResources] = {}
        self.load = 0  # choices that are waiting or running
        self.queued_tokens = 0  # prompt tokens of the requests that have no output yet
        self.usage: dict[str, TenantUsage] = {}  # since startup, by tenant name
        self.outcomes: Counter[str] = Counter()
        self._mean_output_lengths: dict[str, float] = {}  # by tenant name

    async def maintain(self) -> None:
        """The background task. It only wakes if there is a tenants file, a --state-dir or a Redis."""
        await asyncio.gather(self.rate_limiter.maintain(), self.usage_record.maintain(), self._watch_tenants_file())

    def max_tokens_cap(self, ctx: RequestContext) -> int | None:
        return min(filter(None, (ctx.tenant.max_tokens, self.limits.max_output_tokens)), default=None)

    def open(self, ctx: RequestContext) -> None:
        held = self.in_flight[ctx] = _HeldResources()
        self.usage_record.begin(ctx)
        _notify(self.on_open, ctx)
        if (seconds := self.limits.request_timeout) and not ctx.background:
            message = f"the request took more than {seconds:g} s (see --request-timeout): ask for fewer tokens"
            error = RequestRejected(504, "request_timeout", message)
            held.timeout = asyncio.get_running_loop().call_later(seconds, ctx.abort, error)

    def check_capacity(self, choices: int, prompt_tokens: int = 0) -> None:
        """Raise if the queue is full. Thread-safe, so that a request can be rejected before it is tokenized."""
        max_choices, max_tokens = self.limits.max_num_queued_reqs, self.limits.max_num_queued_tokens
        if choices > max_choices:
            message = f"n times the number of prompts must be at most {max_choices}, the size of the queue"
            raise InvalidRequestError(message, "n")
        if self.load + choices > max_choices:
            cause = f"the queue is full ({max_choices} choices; see --max-num-queued-reqs)"
            raise overloaded("max_num_queued_reqs", cause)
        if self.queued_tokens and self.queued_tokens + prompt_tokens > max_tokens:  # an empty queue takes any request
            cause = f"the queue is full ({max_tokens} prompt tokens; see --max-num-queued-tokens)"
            raise overloaded("max_num_queued_tokens", cause)

    async def check_rate_limit(self, ctx: RequestContext, cost: RequestCost) -> None:
        """Raise if `admit` would reject the request for its tenant's rate limits. Reserves nothing."""
        if needs_reservation(ctx.tenant):
            await Reservation(self.rate_limiter, self.usage_record, ctx, cost).dry_run()

    async def wait_in_queue(self, ctx: RequestContext, cost: RequestCost, event: asyncio.Future[Any]) -> None:
        """Wait before `admit`, for example for a model to load. The queue's limits and timeouts apply meanwhile."""
        self._enqueue(ctx, cost)
        try:
            ctx.check()
            await _wait_until_deadline(ctx, event)
        finally:
            self._dequeue(self.in_flight[ctx])
            ctx.clear_callbacks()

    async def admit(self, ctx: RequestContext, cost: RequestCost) -> None:
        """Join the queue, reserve tokens from the rate limiter, and wait for a slot in the pool."""
        held, pool = self.in_flight[ctx], self._enqueue(ctx, cost)
        if needs_reservation(ctx.tenant):
            reservation = Reservation(self.rate_limiter, self.usage_record, ctx, cost)
            await reservation.acquire()
            held.reservation = reservation
        ctx.check()
        if ctx.background:  # while it is paused, its slot would keep another request out
            return
        held.waiter = pool.acquire(ctx.tenant, cost.prompt_tokens + ctx.expected_tokens)
        held.in_pool = True
        if held.waiter:
            await _wait_until_deadline(ctx, held.waiter)

    async def correct_prompt_tokens(self, ctx: RequestContext, prompt_tokens: int) -> None:
        """Replace a gateway's estimate with the replica's count. Raises if that exceeds the rate limit."""
        difference = prompt_tokens - ctx.prompt_tokens
        ctx.prompt_tokens, ctx.awaits_count = prompt_tokens, False
        if reservation := self.in_flight[ctx].reservation:
            await reservation.adjust_prompt(difference)

    def record_output(self, ctx: RequestContext, tokens: int) -> None:
        """`tokens` is the total so far. Call this at the first token and from `ctx.reserved_output_tokens` on."""
        ctx.output_tokens = tokens
        if ctx.first_token is None:
            ctx.first_token = time.monotonic()
            held = self.in_flight[ctx]
            self.queued_tokens -= held.queued_tokens
            held.queued_tokens = 0
        if tokens >= ctx.reserved_output_tokens and (reservation := self.in_flight[ctx].reservation):
            reservation.extend()

    async def close(self, ctx: RequestContext) -> None:
        """Idempotent. Call it before the response's last byte, so that the client's next request finds a free slot."""
        if ctx.ended is not None:
            return
        ctx.ended = time.monotonic()
        held = self.in_flight[ctx]
        ctx.clear_callbacks()
        if held.timeout:
            held.timeout.cancel()
        if held.in_pool and ctx.pool:
            ctx.pool.release(held.waiter)
        self._dequeue(held)
        usage = self._record_usage(ctx)
        counts = UsageCounts(usage.requests, usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)
        self.usage_record.end(ctx, counts)
        try:
            if held.reservation:
                await held.reservation.settle(usage)
            if not ctx.recorded_by_gateway:  # a replica may use its gateway's Redis, for stored responses
                await self.rate_limiter.add_shared_usage(ctx.tenant, usage)
        finally:
            del self.in_flight[ctx]
            _notify(self.on_close, ctx)
            if self.on_idle and not self.in_flight:
                self.on_idle()

    def _enqueue(self, ctx: RequestContext, cost: RequestCost) -> RequestPool:
        pool = self._assign_pool(ctx, cost)
        if ctx.background:  # its batch bounds how many are open, so it takes no room in the queue
            self.check_capacity(cost.choices)
            return pool
        self.check_capacity(cost.choices, cost.prompt_tokens)
        pool.check_capacity()
        held = self.in_flight[ctx]
        held.choices, held.queued_tokens = cost.choices, cost.prompt_tokens
        self.load += held.choices
        self.queued_tokens += held.queued_tokens
        return pool

    def _dequeue(self, held: _HeldResources) -> None:
        self.load -= held.choices
        self.queued_tokens -= held.queued_tokens
        held.choices = held.queued_tokens = 0

    def _assign_pool(self, ctx: RequestContext, cost: RequestCost) -> RequestPool:
        """Also sets the deadlines. A request that went through `wait_in_queue` keeps its pool and deadlines."""
        expected = _MAX_EXPECTED_TOKENS if cost.max_tokens is None else min(cost.max_tokens, _MAX_EXPECTED_TOKENS)
        if cost.open_ended:
            expected = min(expected, round(self._mean_output_lengths.get(ctx.tenant.name, _INITIAL_OUTPUT_LENGTH)))
        pool = ctx.pool = ctx.pool or select_pool(self.pools, cost.longest_prompt, expected)
        ctx.cost, ctx.prompt_tokens = cost, cost.prompt_tokens
        ctx.expected_tokens = expected * cost.choices
        if ctx.background:
            return pool
        timeout = self.limits.queue_timeout if pool.settings.queue_timeout is None else pool.settings.queue_timeout
        start = ctx.arrival + ctx.upload_seconds
        if timeout:
            ctx.queue_deadline = min(ctx.queue_deadline, start + timeout)
        if self.limits.target_ttft_ms:
            ctx.ttft_deadline = min(ctx.ttft_deadline, start + self.limits.target_ttft_ms / 1000)
        return pool

    def _record_usage(self, ctx: RequestContext) -> TenantUsage:
        """A request is charged only if it was served, or if its client disconnected after it was admitted."""
        name, held = ctx.tenant.name, self.in_flight[ctx]
        admitted = held.in_pool and not (held.waiter and held.waiter.cancelled()) and not ctx.awaits_count
        served = ctx.first_token is not None or ctx.outcome == "ok" or (ctx.outcome == "disconnected" and admitted)
        if ctx.background:  # a batch's line that fails or is interrupted runs again, and must not be charged twice
            served = ctx.outcome == "ok" or (served and ctx.outcome == "budget_spent")
        if served:
            usage = TenantUsage(1, 0, ctx.prompt_tokens, ctx.cached_tokens, ctx.output_tokens)
        else:
            usage = TenantUsage(refused_requests=int(ctx.outcome in REJECTION_REASONS))
        self.outcomes[ctx.outcome] += 1
        if name not in self.usage and len(self.usage) >= _MAX_TRACKED_TENANTS:
            name = "other"
        totals = self.usage.setdefault(name, TenantUsage())
        for field in TenantUsage.__slots__:
            setattr(totals, field, getattr(totals, field) + getattr(usage, field))
        if ctx.outcome == "ok" and (cost := ctx.cost) and cost.open_ended and ctx.output_tokens:
            mean = self._mean_output_lengths.get(name, _INITIAL_OUTPUT_LENGTH)
            self._mean_output_lengths[name] = mean + (ctx.output_tokens / cost.choices - mean) / _MOVING_AVERAGE_WINDOW
        return usage

    async def _watch_tenants_file(self) -> None:
        while self.tenants.from_file:
            await asyncio.sleep(_RELOAD_INTERVAL)
            await self.tenants.refresh()


def _notify(listeners: list[RequestListener], ctx: RequestContext) -> None:
    for listener in listeners:
        try:
            listener(ctx)
        except Exception:
            logger.exception("A request listener failed")


async def _wait_until_deadline(ctx: RequestContext, event: asyncio.Future[Any]) -> None:
    deadline = min(ctx.queue_deadline, ctx.ttft_deadline)
    ctx.on_abort = event.cancel
    await asyncio.wait([event], timeout=None if deadline == math.inf else max(0, deadline - time.monotonic()))
    ctx.check()
    if not event.done():
        raise queue_timed_out() if ctx.queue_deadline <= ctx.ttft_deadline else ttft_unreachable()
