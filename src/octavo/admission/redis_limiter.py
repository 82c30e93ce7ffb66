"""Rate limits shared between servers through Redis or Valkey. While Redis is down, each server limits locally."""

import asyncio
import logging
import re
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import Any

from redis.asyncio import BlockingConnectionPool, Redis
from redis.exceptions import RedisError

from octavo.admission.rate_limiter import Balance, Charge, RateLimiter, TenantUsage
from octavo.admission.tenants import Tenant
from octavo.admission.usage_file import periods_of
from octavo.core.errors import StartupError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1  # of the keys and values in Redis
RECORD_PREFIX = f"octavo:{FORMAT_VERSION}:record:"  # of the keys of the record of usage

_TIMEOUT = 1.0
_RENEWAL_INTERVAL = 1.0
_LEASE_SECONDS = 15  # the concurrency slots and quota claims of a server that dies are free again after this
_MAX_PENDING_RELEASES = 4096  # slots beyond this stay taken until their leases expire

# A tenant's claims map each server to [serial, tokens, the end of the lease].
CLAIM_FUNCTIONS = f"""
local function store_claim(key, server, serial, tokens)
    if tonumber(serial) > cjson.decode(redis.call('HGET', key, server) or '[0]')[1] then
        local ends = redis.call('TIME')[1] + {_LEASE_SECONDS}
        redis.call('HSET', key, server, string.format('[%s,%s,%d]', serial, tokens, ends))
        redis.call('EXPIRE', key, {_LEASE_SECONDS})
    end
end
local function claims_of_others(key, server, now)
    local claims, sum = redis.call('HGETALL', key), 0
    for i = 1, #claims, 2 do
        local claim = cjson.decode(claims[i + 1])
        if claim[3] < now then redis.call('HDEL', key, claims[i])
        elseif claims[i] ~= server then sum = sum + claim[2] end
    end
    return sum
end
"""
# `RateLimiter.charge` as an atomic script, on Redis's clock. Slots are a sorted set, scored by the end of their lease.
_CHARGE_SCRIPT = """
local buckets_key, slots_key, claims_key, day_key, month_key = unpack(KEYS)
local request_id, tokens, requests, slots = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local forced, max_tokens, max_requests = ARGV[5] == '1', tonumber(ARGV[6]), tonumber(ARGV[7])
local max_slots, lease, time = tonumber(ARGV[8]), tonumber(ARGV[9]), redis.call('TIME')
local server, serial, claim, tenant, per_day, per_month = unpack(ARGV, 10)  -- all nil if the charge has no claim
local now = time[1] + time[2] / 1e6
local stored = redis.call('HMGET', buckets_key, 'tokens', 'requests', 'updated')
local minutes = math.max(0, now - (tonumber(stored[3]) or now)) / 60
local used_tokens = math.max(0, (tonumber(stored[1]) or 0) - minutes * max_tokens)
local used_requests = math.max(0, (tonumber(stored[2]) or 0) - minutes * max_requests)
redis.call('ZREMRANGEBYSCORE', slots_key, '-inf', now)
local exceeded = ''
if server and tokens > 0 and slots >= 0 then
    local claimed = claims_of_others(claims_key, server, now) + claim
    local function exceeds(quota, key) return quota > 0 and (redis.call('HGET', key, tenant) or 0) + claimed > quota end
    if exceeds(tonumber(per_day), day_key) then exceeded = 'tokens_per_day' end
    if exceeds(tonumber(per_month), month_key) then exceeded = 'tokens_per_month' end
end
if forced or exceeded ~= '' then
elseif slots > 0 and max_slots > 0 and redis.call('ZCARD', slots_key) >= max_slots then
    exceeded = 'max_concurrent'
elseif requests > 0 and max_requests > 0 and used_requests + requests > max_requests then
    exceeded = 'requests_per_minute'
elseif tokens > 0 and max_tokens > 0 and used_tokens + tokens > max_tokens then
    exceeded = 'tokens_per_minute'
end
if exceeded == '' then
    used_tokens = max_tokens > 0 and math.max(0, used_tokens + tokens) or 0
    used_requests = max_requests > 0 and math.max(0, used_requests + requests) or 0
    redis.call('HSET', buckets_key, 'tokens', used_tokens, 'requests', used_requests, 'updated', now)
    redis.call('EXPIRE', buckets_key, 86400)
    if slots > 0 and max_slots > 0 then redis.call('ZADD', slots_key, now + lease, request_id) end
    if slots < 0 then redis.call('ZREM', slots_key, request_id) end
    if server then store_claim(claims_key, server, serial, claim) end
end
return {exceeded, tostring(max_tokens - used_tokens), tostring(max_requests - used_requests)}
"""


def connect(url: str) -> Redis:
    try:
        return Redis(connection_pool=BlockingConnectionPool.from_url(re.sub("^valkey", "redis", url)))
    except ValueError:
        raise StartupError("--redis must be a URL such as redis://host:6379/0, rediss://... or unix://...") from None


class RedisRateLimiter(RateLimiter):
    """Every charge is also applied to the local buckets, so that they are up to date if Redis fails."""

    shared = True

    def __init__(self, url: str) -> None:
        super().__init__()
        self._redis = connect(url)
        self._script = self._redis.register_script(CLAIM_FUNCTIONS + _CHARGE_SCRIPT)
        self._leases: dict[str, Tenant] = {}  # the slots that this server holds, by request id
        self._pending_releases: deque[tuple[str, Tenant]] = deque(maxlen=_MAX_PENDING_RELEASES)  # while Redis is down

    async def charge(self, tenant: Tenant, charge: Charge) -> Balance:
        if charge.slots < 0:
            self._leases.pop(charge.request_id, None)
        limits = (tenant.tokens_per_minute or 0, tenant.requests_per_minute or 0, tenant.max_concurrent or 0)
        amounts = (charge.tokens, charge.requests, charge.slots)
        keys = [_key(tenant, "spent"), _key(tenant, "slots")]
        args: list[Any] = [charge.request_id, *amounts, int(charge.forced), *limits, _LEASE_SECONDS]
        if claim := charge.claim:
            keys += [claims_key(tenant.name), *map(totals_key, periods_of(claim.day))]
            quotas = (tenant.tokens_per_day or 0, tenant.tokens_per_month or 0)
            args += [claim.server, claim.serial, claim.tokens, tenant.name, *quotas]
        result = await self._try_redis(lambda: self._script(keys, args)) if self.shared else None
        if result:
            balance = Balance(result[0].decode() or None, float(result[1]), float(result[2]))
            if not balance.exceeded:
                await super().charge(tenant, charge._replace(forced=True))
        else:
            balance = await super().charge(tenant, charge)
            if charge.slots < 0 and tenant.max_concurrent:
                self._pending_releases.append((charge.request_id, tenant))
        if charge.slots > 0 and tenant.max_concurrent and not balance.exceeded:
            self._leases[charge.request_id] = tenant
        return balance

    async def add_shared_usage(self, tenant: Tenant, usage: TenantUsage) -> None:
        if self.shared:
            pipeline = self._redis.pipeline(transaction=False)
            for name, amount in asdict(usage).items():
                if amount:
                    pipeline.hincrby(_key(tenant, "usage"), name, amount)
            await self._try_redis(pipeline.execute)

    async def shared_usage(self, tenant: Tenant) -> TenantUsage | None:
        totals = await self._try_redis(lambda: self._redis.hgetall(_key(tenant, "usage"))) if self.shared else None
        return None if totals is None else TenantUsage(**{name.decode(): int(value) for name, value in totals.items()})

    async def maintain(self) -> None:
        try:
            while True:
                if await self._try_redis(self._renew_leases) and not self.shared:
                    self.shared = True
                    logger.warning("Redis is reachable again, so rate limits are shared again")
                await asyncio.sleep(_RENEWAL_INTERVAL)
        finally:
            await self._redis.aclose(close_connection_pool=True)

    async def _renew_leases(self) -> bool:
        now, _ = await self._redis.time()
        pipeline = self._redis.pipeline(transaction=False)
        pipeline.set(f"octavo:{FORMAT_VERSION}:seen", now, ex=_LEASE_SECONDS)  # a write, so read-only counts as down
        for request_id, tenant in self._leases.items():
            # XX keeps a slot that is released meanwhile from coming back. After an outage, missing leases are added.
            pipeline.zadd(_key(tenant, "slots"), {request_id: now + _LEASE_SECONDS}, xx=bool(self.shared))
        while self._pending_releases:
            request_id, tenant = self._pending_releases.pop()
            pipeline.zrem(_key(tenant, "slots"), request_id)
        await pipeline.execute()
        return True

    async def _try_redis(self, call: Callable[[], Awaitable[Any] | Any]) -> Any:
        """Returns None if Redis fails."""
        try:
            return await asyncio.wait_for(call(), _TIMEOUT)
        except (RedisError, OSError, asyncio.TimeoutError) as error:
            if self.shared:
                cause = str(error) or "timed out"
                logger.warning("Redis is down (%s), so this server applies rate limits locally", cause)
            self.shared = False
            return None


def claims_key(tenant: str) -> str:
    return f"{RECORD_PREFIX}claims:{tenant}"


def totals_key(period: str) -> str:
    return f"{RECORD_PREFIX}totals:{period}"


def _key(tenant: Tenant, kind: str) -> str:
    return f"octavo:{FORMAT_VERSION}:{kind}:{tenant.name}"
