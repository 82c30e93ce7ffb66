"""The record of usage by day, tenant, key and model, and the quotas that are checked against it.

Requests only touch counters in memory. Twice a second, a thread adds those to the SQLite file, and with --redis the
file's changed rows are copied there. A tenant has used what the file holds, plus what is still in memory, plus what
Redis last reported of the other servers. What a server has reserved, or has used but not copied yet, is its
`QuotaClaim`. Redis checks the claims of all servers together, in the call that charges the rate limits.
"""

import asyncio
import itertools
import logging
import math
import secrets
import sqlite3
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, timezone
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from octavo.admission.context import RequestContext
from octavo.admission.errors import RequestRejected, quota_reserved, retry_after
from octavo.admission.tenants import Tenant
from octavo.admission.usage_file import Totals, UsageCounts, UsageFile, UsageKey, UsageRow, periods_of, totals_of
from octavo.config.server_settings import FrontendSettings

if TYPE_CHECKING:
    from octavo.admission.redis_usage import RedisUsage

logger = logging.getLogger(__name__)

_WRITE_INTERVAL = 0.5  # seconds
_ROWS_PER_CALL = 500  # to Redis, which does nothing else while it stores them

_Result = TypeVar("_Result")


def now() -> datetime:
    return datetime.now(timezone.utc)


def _today() -> str:
    return now().date().isoformat()


class Quota(NamedTuple):
    name: str  # its field in the tenants file
    limit: int
    used: int
    resets: datetime


class QuotaClaim(NamedTuple):
    """A server's tokens of one tenant that the totals in Redis do not have yet. It replaces the earlier claim."""

    server: str
    serial: int  # calls to Redis may overtake each other
    tokens: int
    day: str


@dataclass(slots=True)
class _Account:
    """One request in flight."""

    key: UsageKey | None = None  # set when the request is first recorded, so that corrections go to the same row
    recorded: UsageCounts = UsageCounts()
    reserved: int = 0  # tokens, including the recorded ones

    @property
    def unspent(self) -> int:
        return max(0, self.reserved - self.recorded.tokens)


class UsageRecord:
    """Runs on the event loop, except for the constructor and `close`."""

    def __init__(self, settings: FrontendSettings) -> None:
        wants_file = bool(settings.tenants or settings.state_dir)
        self._file = UsageFile.under(settings.state_dir) if wants_file else UsageFile(None)
        self._redis: RedisUsage | None = None
        if settings.redis:
            from octavo.admission import redis_usage

            self._redis = redis_usage.RedisUsage(settings.redis, self._file.source)
        self.write_error: str | None = None  # set while the file cannot be written
        self._thread = ThreadPoolExecutor(1, "octavo-usage")  # the only one that uses the file
        self._accounts: dict[RequestContext, _Account] = {}
        self._unspent: Counter[str] = Counter()  # reserved tokens, by tenant name
        self._unwritten: dict[UsageKey, UsageCounts] = defaultdict(UsageCounts)
        self._own_totals = self._file.totals(_today())  # including what is unwritten
        self._other_totals: Totals = Counter()  # of the other servers
        # Tokens by tenant name since this server started: all, those in the file, and those in Redis.
        self._recorded, self._written, self._shared = Counter[str](), Counter[str](), Counter[str]()
        self._server, self._serials = secrets.token_hex(8), itertools.count(1)
        self._claimants: set[str] = set()  # the tenants that may have a claim in Redis
        self._asked_redis = asyncio.Event()
        self._write_lock, self._share_lock = asyncio.Lock(), asyncio.Lock()

    @property
    def scope(self) -> str:
        return "all servers" if self._redis else "this server" if self._file.path else "this server since it started"

    def begin(self, ctx: RequestContext) -> None:
        if not ctx.recorded_by_gateway:
            self._accounts[ctx] = _Account()

    def end(self, ctx: RequestContext, counts: UsageCounts) -> None:
        if account := self._accounts.get(ctx):
            self._record(ctx, account, counts)
            self.reserve(ctx, 0)
            del self._accounts[ctx]

    def reserve(self, ctx: RequestContext, tokens: int) -> None:
        """Keep this many tokens of the tenant's quotas for the request, in place of its earlier reservation."""
        if account := self._accounts.get(ctx):
            before, account.reserved = account.unspent, tokens
            self._unspent[ctx.tenant.name] += account.unspent - before

    def quotas(self, tenant: Tenant) -> list[Quota]:
        today = now().date()
        next_month = (today.replace(day=1) + timedelta(days=31)).replace(day=1)
        limits = {"tokens_per_day": tenant.tokens_per_day, "tokens_per_month": tenant.tokens_per_month}
        periods = zip(limits.items(), periods_of(today.isoformat()), (today + timedelta(1), next_month), strict=True)
        return [
            Quota(name, limit, self._used(period, tenant), datetime.combine(end, time(), timezone.utc))
            for (name, limit), period, end in periods
            if limit
        ]

    def available(self, ctx: RequestContext) -> float:
        """The most tokens that the request can have in all, under its tenant's quotas."""
        return min((self._available(ctx, quota) for quota in self.quotas(ctx.tenant)), default=math.inf)

    def check(self, ctx: RequestContext, tokens: int) -> None:
        """Raise unless the request can have this many tokens in all."""
        if not (short := [each for each in self.quotas(ctx.tenant) if tokens > self._available(ctx, each)]):
            return
        spent = [each for each in short if tokens > each.limit - each.used]
        quota = (spent or short)[-1]  # the month, if both are short, since it resets last
        if not spent:
            raise quota_reserved(quota.name, quota.limit, tokens)
        remaining, limit = max(0, quota.limit - quota.used), f"{quota.limit} {quota.name.replace('_', ' ')}"
        message = f"this request needs {tokens} tokens, and {remaining} remain of the quota of {limit}"
        message += f": ask for fewer, have the quota raised, or wait until {quota.resets:%Y-%m-%d %H:%M} UTC"
        headers = retry_after((quota.resets - now()).total_seconds()) | {"x-should-retry": "false"}
        raise RequestRejected(429, quota.name, message, headers)

    def claim(self, tenant: Tenant) -> QuotaClaim | None:
        """None unless the tenant has a quota that other servers share."""
        if not (self._redis and (tenant.tokens_per_day or tenant.tokens_per_month)):
            return None
        self._claimants.add(tenant.name)
        return self._claim(tenant.name)

    async def wait_until_known(self, tenant: Tenant) -> None:
        """A server that has just started must hear from Redis what the others have used."""
        if self._redis and (tenant.tokens_per_day or tenant.tokens_per_month):
            await self._asked_redis.wait()

    async def read(self, start: date, end: date) -> AsyncIterator[list[UsageRow]]:
        """The rows of each day, up to this moment. Raises rather than leave any out."""
        try:
            await self._write()
            await self._share()
            for offset in range((end - start).days + 1):
                day = (start + timedelta(offset)).isoformat()
                yield await (self._redis.rows(day) if self._redis else self._in_thread(self._file.rows, day))
        except (sqlite3.Error, ConnectionError) as error:
            store = "Redis" if isinstance(error, ConnectionError) else "the file under --state-dir"
            message = f"usage cannot be read, because {store} has failed: check the server's log, and try again"
            raise RequestRejected(503, "error", message, retry_after(1)) from None

    async def maintain(self) -> None:
        """The background task. Without a file or Redis, the counters are only written when they are read."""
        if self._file.path or self._redis:
            await asyncio.gather(self._keep_writing(), self._keep_sharing())

    def close(self) -> None:
        """Call it after the event loop has stopped."""
        self._thread.shutdown()
        try:
            self._file.add(self._unwritten, _today())
        except sqlite3.Error as error:
            logger.error("The latest usage is lost, because %s cannot be written (%s)", self._file.path, error)
        self._file.close()

    def _claim(self, name: str) -> QuotaClaim:
        tokens = self._unspent[name] + self._recorded[name] - self._shared[name]
        return QuotaClaim(self._server, next(self._serials), tokens, _today())

    def _used(self, period: str, tenant: Tenant) -> int:
        return self._own_totals[period, tenant.name] + self._other_totals[period, tenant.name]

    def _available(self, ctx: RequestContext, quota: Quota) -> float:
        if (account := self._accounts.get(ctx)) is None:
            return math.inf
        return quota.limit - quota.used - self._unspent[ctx.tenant.name] + account.recorded.tokens + account.unspent

    def _record(self, ctx: RequestContext, account: _Account, counts: UsageCounts) -> None:
        """`counts` are the request's totals so far. They fall when a replica corrects a gateway's estimate."""
        if counts == account.recorded:
            return
        if account.key is None:
            model = (ctx.served_model or "").encode(errors="replace").decode()  # SQLite takes only valid Unicode
            account.key = UsageKey(_today(), ctx.tenant.name, ctx.tenant.key_name, model)
        change, before = counts.plus(account.recorded, -1), account.unspent
        account.recorded = counts
        self._unspent[ctx.tenant.name] += account.unspent - before
        self._unwritten[account.key] = self._unwritten[account.key].plus(change)
        self._recorded[ctx.tenant.name] += change.tokens
        for period in periods_of(account.key.day):
            self._own_totals[period, ctx.tenant.name] += change.tokens

    async def _keep_writing(self) -> None:
        while True:
            await asyncio.sleep(_WRITE_INTERVAL)
            with suppress(sqlite3.Error):
                await self._write()

    async def _write(self) -> None:
        async with self._write_lock:
            for ctx, account in self._accounts.items():  # so that a crash does not lose a long response
                if ctx.first_token is not None and not ctx.background:  # a batch's line would run again
                    self._record(ctx, account, UsageCounts(1, ctx.prompt_tokens, ctx.cached_tokens, ctx.output_tokens))
            rows, self._unwritten, recorded = self._unwritten, defaultdict(UsageCounts), self._recorded.copy()
            try:
                totals = await self._in_thread(self._file.add, rows, _today())
            except sqlite3.Error as error:
                for key, counts in rows.items():
                    self._unwritten[key] = self._unwritten[key].plus(counts)
                if not self.write_error:
                    logger.error("Usage stays in memory until %s can be written (%s)", self._file.path, error)
                self.write_error = str(error)
                raise
            totals.update(totals_of(self._unwritten.items()))
            self._own_totals, self._written = totals, recorded
            if self.write_error:
                self.write_error = None
                logger.warning("Usage is written to %s again", self._file.path)

    async def _keep_sharing(self) -> None:
        """Has its own loop, so that a Redis that hangs does not delay the file. The rate limiter logs its failures."""
        if not self._redis:
            return
        try:
            while True:
                with suppress(sqlite3.Error, ConnectionError):
                    await self._share()
                self._asked_redis.set()
                await asyncio.sleep(_WRITE_INTERVAL)
        finally:
            with suppress(sqlite3.Error, ConnectionError):  # this server's file may not outlive it
                await self._write()
                await self._share()
            await self._redis.close()

    async def _share(self) -> None:
        if not self._redis:
            return
        async with self._share_lock:
            written = self._written
            while True:
                since, day = await self._redis.revision(), _today()
                changes = await self._in_thread(self._file.changes, since, _ROWS_PER_CALL, day)
                stored = not changes.rows or await self._redis.store(since, changes.rows)
                if stored and len(changes.rows) < _ROWS_PER_CALL:
                    break
            self._shared = written
            if claims := {name: self._claim(name) for name in self._claimants}:
                self._claimants = {name for name, claim in claims.items() if claim.tokens}
                await self._redis.renew(claims)
            self._other_totals = await self._redis.totals(day) - changes.totals

    async def _in_thread(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """Shielded, because rows that have been handed over must be written even if the caller is cancelled."""
        return await asyncio.shield(asyncio.wrap_future(self._thread.submit(function, *args)))
