"""Per-tenant rate limits: token buckets for tokens and requests per minute, and a cap on concurrent requests.

A request's `Reservation` takes its tokens from those buckets and from the tenant's daily and monthly quotas.
"""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from octavo.admission.context import RequestContext, RequestCost
from octavo.admission.errors import RequestRejected, quota_reserved, retry_after
from octavo.admission.tenants import Tenant
from octavo.admission.usage import QuotaClaim, UsageRecord

# A request with no max_tokens reserves its output in steps. Both are tokens per choice.
_INITIAL_RESERVATION, _RESERVATION_STEP = 128, 64


class Charge(NamedTuple):
    """Negative amounts are refunds."""

    request_id: str
    tokens: int = 0
    requests: int = 0
    slots: int = 0  # 1 takes one of the tenant's `max_concurrent` slots, and -1 releases it
    forced: bool = False  # already spent, so it applies even if it overdraws a bucket
    # Includes `tokens`. Redis checks it against the quotas even if the charge is forced, except at a request's end.
    claim: QuotaClaim | None = None


class Balance(NamedTuple):
    """What remains after a charge. If `exceeded` names a limit, no part of the charge was applied."""

    exceeded: str | None
    tokens: float
    requests: float


@dataclass(slots=True)
class TenantUsage:
    """The field names are keys in /v1/usage and in Redis."""

    requests: int = 0
    refused_requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


@dataclass(slots=True)
class _Buckets:
    updated: float
    # Amounts used, rather than amounts left, so that a changed limit applies at once.
    tokens: float = 0.0
    requests: float = 0.0
    running: set[str] = field(default_factory=set)  # request ids


def has_rate_limit(tenant: Tenant) -> bool:
    return bool(tenant.tokens_per_minute or tenant.requests_per_minute or tenant.max_concurrent)


def needs_reservation(tenant: Tenant) -> bool:
    return has_rate_limit(tenant) or bool(tenant.tokens_per_day or tenant.tokens_per_month)


class RateLimiter:
    """Keeps the buckets in this process. `RedisRateLimiter` shares them between servers."""

    shared: bool | None = None  # whether Redis is reachable; None without --redis

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._buckets: dict[str, _Buckets] = {}  # by tenant name

    async def charge(self, tenant: Tenant, charge: Charge) -> Balance:
        now = self._clock()
        used = self._buckets.setdefault(tenant.name, _Buckets(now))
        minutes, used.updated = (now - used.updated) / 60, now
        max_tokens, max_requests = tenant.tokens_per_minute or 0, tenant.requests_per_minute or 0
        used.tokens = max(0.0, used.tokens - minutes * max_tokens) if max_tokens else 0.0
        used.requests = max(0.0, used.requests - minutes * max_requests) if max_requests else 0.0
        exceeded = None
        if charge.forced:
            pass
        elif charge.slots > 0 and tenant.max_concurrent and len(used.running) >= tenant.max_concurrent:
            exceeded = "max_concurrent"
        elif charge.requests > 0 and max_requests and used.requests + charge.requests > max_requests:
            exceeded = "requests_per_minute"
        elif charge.tokens > 0 and max_tokens and used.tokens + charge.tokens > max_tokens:
            exceeded = "tokens_per_minute"
        if not exceeded:
            used.tokens = max(0.0, used.tokens + charge.tokens) if max_tokens else 0.0
            used.requests = max(0.0, used.requests + charge.requests) if max_requests else 0.0
            if charge.slots > 0:
                used.running.add(charge.request_id)
            elif charge.slots < 0:
                used.running.discard(charge.request_id)
        return Balance(exceeded, max_tokens - used.tokens, max_requests - used.requests)

    async def add_shared_usage(self, tenant: Tenant, usage: TenantUsage) -> None:
        """Add to the totals over all servers, if they are shared."""

    async def shared_usage(self, tenant: Tenant) -> TenantUsage | None:
        return None

    async def maintain(self) -> None:
        """The background task, which runs until the server stops."""


class Reservation:
    """One request's tokens, reserved before they are used. After a successful `acquire`, `settle` must be called."""

    def __init__(self, limiter: RateLimiter, record: UsageRecord, ctx: RequestContext, cost: RequestCost) -> None:
        self._limiter, self._record, self._ctx, self._cost = limiter, record, ctx, cost
        self._reserved = 0
        # These charges run as tasks and may outlive a cancelled caller, so `settle` waits for them.
        self._adjusting: asyncio.Task[Balance] | None = None
        self._extending: asyncio.Task[None] | None = None

    async def dry_run(self) -> None:
        """Raise as `acquire` would, but keep nothing reserved."""
        await self._charge_initial()
        await self.settle(TenantUsage())

    async def acquire(self) -> None:
        ctx = self._ctx
        ctx.reserved_output_tokens, balance = await self._charge_initial()
        ctx.headers |= rate_limit_headers(ctx.tenant, balance)
        if self._limiter.shared is False:
            ctx.headers["x-octavo-budgets"] = "local"

    async def adjust_prompt(self, difference: int) -> None:
        """The prompt is `difference` tokens longer than estimated. Raises if the tenant cannot afford that."""
        ctx, tenant = self._ctx, self._ctx.tenant
        if not difference or (most := self._max_reservation()) == math.inf:
            return
        if ctx.reserved_output_tokens < math.inf:  # shrink the output's reservation, so that the total still fits
            excess = self._reserved + difference - int(most)
            released = max(0, min(excess, int(ctx.reserved_output_tokens) - self._cost.choices))
            ctx.reserved_output_tokens -= released
            difference -= released
        self._adjusting = asyncio.create_task(self._charge(Charge(ctx.id, difference)))
        balance = await asyncio.shield(self._adjusting)
        if balance.exceeded:
            refunded = balance._replace(tokens=balance.tokens + self._reserved)
            raise _rate_limit_error(tenant, self._reserved + difference, refunded)
        ctx.headers |= rate_limit_headers(tenant, balance)

    def extend(self) -> None:
        """Reserve more output tokens in the background. If the tenant has none left, the output is truncated."""
        if not self._extending:
            self._extending = asyncio.create_task(self._extend())

    async def settle(self, usage: TenantUsage) -> None:
        """Charge or refund the difference between what was reserved and what was used, and release the slot."""
        for task in filter(None, (self._adjusting, self._extending)):
            with suppress(RequestRejected):  # `adjust_prompt` has raised it
                await task
        owed = usage.prompt_tokens + usage.completion_tokens - self._reserved
        self._record.reserve(self._ctx, 0)
        claim = self._record.claim(self._ctx.tenant)
        charge = Charge(self._ctx.id, owed, requests=usage.requests - 1, slots=-1, forced=True, claim=claim)
        await self._limiter.charge(self._ctx.tenant, charge)

    def _max_reservation(self) -> float:
        return min(self._ctx.tenant.tokens_per_minute or math.inf, self._record.available(self._ctx))

    def _initial_output_tokens(self) -> float:
        """Infinite if all of max_tokens is reserved up front, so that the reservation never needs extending."""
        cost, limit = self._cost, self._max_reservation()
        if limit == math.inf or not cost.open_ended:
            return math.inf
        initial = max(cost.choices, min(_INITIAL_RESERVATION * cost.choices, limit - cost.prompt_tokens))
        return initial if cost.max_tokens is None or initial < cost.max_tokens * cost.choices else math.inf

    async def _charge_initial(self) -> tuple[float, Balance]:
        """Also returns the output tokens that were reserved."""
        await self._record.wait_until_known(self._ctx.tenant)
        tenant, cost, initial = self._ctx.tenant, self._cost, self._initial_output_tokens()
        output_tokens = int(initial) if initial < math.inf else (cost.max_tokens or 0) * cost.choices
        tokens = cost.prompt_tokens + output_tokens
        balance = await self._charge(Charge(self._ctx.id, tokens, requests=1, slots=1))
        if balance.exceeded:
            raise _rate_limit_error(tenant, tokens, balance)
        return initial, balance

    async def _charge(self, charge: Charge) -> Balance:
        """Raises if a quota cannot cover it. Quotas are reserved before Redis is awaited, so that no two race."""
        ctx, total = self._ctx, self._reserved + charge.tokens
        if charge.tokens > 0:
            self._record.check(ctx, total)
        self._record.reserve(ctx, total)
        balance = await self._limiter.charge(ctx.tenant, charge._replace(claim=self._record.claim(ctx.tenant)))
        if balance.exceeded:
            self._record.reserve(ctx, self._reserved)
        else:
            self._reserved = total
        return balance

    async def _extend(self) -> None:
        ctx = self._ctx
        unreserved = max(0, ctx.output_tokens - ctx.reserved_output_tokens)  # a transcript reports a window at once
        wanted = unreserved + _RESERVATION_STEP * self._cost.choices
        tokens = int(min(wanted, self._record.available(ctx) - self._reserved))
        # The line of a batch overdraws the bucket rather than be cut short, and the next lines wait.
        if tokens > 0 and not (await self._charge(Charge(ctx.id, tokens, forced=ctx.background))).exceeded:
            ctx.reserved_output_tokens += tokens
            self._extending = None
        elif ctx.ended is None:
            ctx.outcome = "budget_spent"
            ctx.truncate()


def rate_limit_headers(tenant: Tenant, balance: Balance) -> dict[str, str]:
    """OpenAI's x-ratelimit-* headers. "reset" is the time until the bucket is full again."""
    headers = {}
    for unit, limit, remaining in (
        ("requests", tenant.requests_per_minute, balance.requests),
        ("tokens", tenant.tokens_per_minute, balance.tokens),
    ):
        if limit:
            headers[f"x-ratelimit-limit-{unit}"] = str(limit)
            headers[f"x-ratelimit-remaining-{unit}"] = str(max(0, int(remaining)))
            headers[f"x-ratelimit-reset-{unit}"] = f"{round(60 * (limit - remaining) / limit, 3):g}s"
    return headers


def _rate_limit_error(tenant: Tenant, tokens: int, balance: Balance) -> RequestRejected:
    """The 429 for a request that needed `tokens`."""
    assert balance.exceeded
    limit, headers = getattr(tenant, balance.exceeded), rate_limit_headers(tenant, balance)
    if tenant.tokens_per_minute and tokens > tenant.tokens_per_minute:
        message = (
            f"this request needs {tokens} tokens for its prompt and output, so it can never fit the limit of "
            f"{tenant.tokens_per_minute} tokens per minute: shorten the prompt, or lower max_tokens"
        )
        return RequestRejected(429, "never_fits", message, headers | {"x-should-retry": "false"})
    if balance.exceeded in ("tokens_per_day", "tokens_per_month"):
        return quota_reserved(balance.exceeded, limit, tokens)
    if balance.exceeded == "max_concurrent":
        seconds, cause = 1.0, f"the limit of {limit} concurrent requests is reached"
    elif balance.exceeded == "requests_per_minute":
        seconds, cause = 60 * (1 - balance.requests) / limit, f"the limit of {limit} requests per minute is reached"
    else:
        seconds, remaining = 60 * (tokens - balance.tokens) / limit, max(0, int(balance.tokens))
        cause = f"this request needs {tokens} tokens, but only {remaining} of {limit} per minute remain"
    headers |= retry_after(seconds)
    return RequestRejected(429, balance.exceeded, f"{cause}: try again in {headers['retry-after']} s", headers)
