"""The record of usage in Redis, which holds a copy of the rows of every server's SQLite file.

A server sends a row's whole counts and never an increment. Sending a row again, after a timeout or a restart,
therefore counts nothing twice, and a Redis that has lost its data is filled again.
"""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any

from redis.exceptions import RedisError

from octavo.admission.redis_limiter import CLAIM_FUNCTIONS, RECORD_PREFIX, claims_key, connect, totals_key
from octavo.admission.usage import QuotaClaim
from octavo.admission.usage_file import Totals, UsageCounts, UsageKey, UsageRow, periods_of

_TIMEOUT = 2.0
_REVISIONS = f"{RECORD_PREFIX}revisions"  # for each source, the revision up to which its rows are here
# In RECORD_PREFIX + "rows:DAY", [source, tenant, key, model] maps to [revision, *counts].
# In RECORD_PREFIX + "totals:PERIOD", a tenant maps to its tokens from all sources.
_STORE_SCRIPT = """
local prefix, source, since = ARGV[1], ARGV[2], tonumber(ARGV[3])
local stored = tonumber(redis.call('HGET', KEYS[1], source)) or 0
if stored < since then return 0 end
for i = 5, #ARGV, 4 do
    local day, tenant, field, value = ARGV[i], ARGV[i + 1], ARGV[i + 2], ARGV[i + 3]
    local rows = prefix .. 'rows:' .. day
    local old, new = cjson.decode(redis.call('HGET', rows, field) or '[0,0,0,0,0]'), cjson.decode(value)
    if new[1] > old[1] then
        local tokens = string.format('%d', new[3] + new[5] - old[3] - old[5])
        redis.call('HSET', rows, field, value)
        redis.call('HINCRBY', prefix .. 'totals:' .. day, tenant, tokens)
        redis.call('HINCRBY', prefix .. 'totals:' .. string.sub(day, 1, 7), tenant, tokens)
    end
end
if tonumber(ARGV[4]) > stored then redis.call('HSET', KEYS[1], source, ARGV[4]) end
return 1
"""
_RENEW_SCRIPT = "for i, key in ipairs(KEYS) do store_claim(key, unpack(ARGV, 3 * i - 2, 3 * i)) end"


class RedisUsage:
    """Every method raises `ConnectionError` if Redis fails."""

    def __init__(self, url: str, source: str) -> None:
        self._redis, self._source = connect(url), source
        self._script = self._redis.register_script(_STORE_SCRIPT)
        self._renew_script = self._redis.register_script(CLAIM_FUNCTIONS + _RENEW_SCRIPT)

    async def revision(self) -> int:
        return int(await _call(self._redis.hget(_REVISIONS, self._source)) or 0)

    async def store(self, since: int, rows: Sequence[tuple[UsageKey, UsageCounts, int]]) -> bool:
        """`rows` follow the revision `since`. Returns False, and stores nothing, if Redis has lost that revision."""
        args: list[Any] = [RECORD_PREFIX, self._source, since, rows[-1][2]]
        for key, counts, revision in rows:
            args += [key.day, key.tenant, json.dumps([self._source, *key[1:]]), json.dumps([revision, *counts])]
        return bool(await _call(self._script([_REVISIONS], args)))

    async def renew(self, claims: Mapping[str, QuotaClaim]) -> None:
        """The claims are by tenant name."""
        args = [part for claim in claims.values() for part in (claim.server, claim.serial, claim.tokens)]
        await _call(self._renew_script(list(map(claims_key, claims)), args))

    async def totals(self, day: str) -> Totals:
        totals: Totals = Counter()
        for period in periods_of(day):
            for tenant, tokens in (await _call(self._redis.hgetall(totals_key(period)))).items():
                totals[period, tenant.decode()] = int(tokens)
        return totals

    async def rows(self, day: str) -> list[UsageRow]:
        """A key occurs once for each source."""
        stored = await _call(self._redis.hgetall(f"{RECORD_PREFIX}rows:{day}"))
        return [
            (UsageKey(day, *json.loads(field)[1:]), UsageCounts(*json.loads(value)[1:]))
            for field, value in stored.items()
        ]

    async def close(self) -> None:
        await self._redis.aclose(close_connection_pool=True)


async def _call(command: Awaitable[Any] | Any) -> Any:
    try:
        return await asyncio.wait_for(command, _TIMEOUT)
    except (RedisError, OSError, asyncio.TimeoutError) as error:
        raise ConnectionError(str(error) or "timed out") from None
