"""The Redis backend of `shared_responses`."""

import hashlib
import re

from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from octavo.protocols.response_store import MAX_AGE, MAX_BYTES, MAX_RESPONSES

FORMAT_VERSION = 1  # of the keys and values

_TIMEOUT = 1.0

# A response's name is the 64 digits of its owner's hash, and then its id. `count` and `size` rank the owners.
_SCRIPT = """
local prefix, action, name, now = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
local function account(name, count, size)
    local owner = name:sub(1, 64)
    for measure, amount in pairs({count = count, size = size}) do
        redis.call('HINCRBY', prefix .. 'totals', measure, amount)
        if tonumber(redis.call('ZINCRBY', prefix .. measure, amount, owner)) <= 0 then
            redis.call('ZREM', prefix .. measure, owner)
        end
    end
end
local function remove(name)
    local size = redis.call('HGET', prefix .. 'sizes', name)
    if size then account(name, -1, -size) end
    redis.call('HDEL', prefix .. 'sizes', name)
    redis.call('DEL', prefix .. 'value:' .. name)
    redis.call('ZREM', prefix .. 'expiry', name)
    redis.call('ZREM', prefix .. 'owner:' .. name:sub(1, 64), name)
end
if action ~= 'put' then
    if (tonumber(redis.call('ZSCORE', prefix .. 'expiry', name)) or 0) <= now then return false end
    local value = redis.call('GET', prefix .. 'value:' .. name)
    if action == 'remove' then remove(name) end
    return value
end
local value, age = ARGV[5], tonumber(ARGV[6])
for _, expired in ipairs(redis.call('ZRANGEBYSCORE', prefix .. 'expiry', '-inf', ARGV[4], 'LIMIT', 0, 256)) do
    remove(expired)
end
remove(name)
redis.call('SET', prefix .. 'value:' .. name, value, 'EX', age)
redis.call('HSET', prefix .. 'sizes', name, #value)
redis.call('ZADD', prefix .. 'expiry', now + age, name)
redis.call('ZADD', prefix .. 'owner:' .. name:sub(1, 64), now + age, name)
account(name, 1, #value)
for measure, limit in pairs({count = tonumber(ARGV[7]), size = tonumber(ARGV[8])}) do
    while tonumber(redis.call('HGET', prefix .. 'totals', measure)) > limit do
        local largest = redis.call('ZREVRANGE', prefix .. measure, 0, 0)[1]
        local oldest = largest and redis.call('ZRANGE', prefix .. 'owner:' .. largest, 0, 0)[1]
        if not oldest then break end
        remove(oldest)
    end
end
"""


class RedisResponses:
    failures = (RedisError, OSError)

    def __init__(self, url: str, max_responses: int = MAX_RESPONSES, max_bytes: int = MAX_BYTES) -> None:
        self._redis = Redis.from_url(
            re.sub("^valkey", "redis", url),
            socket_timeout=_TIMEOUT,
            socket_connect_timeout=_TIMEOUT,
            retry=Retry(NoBackoff(), 1),  # for a connection that Redis has closed while it was idle
        )
        self._script = self._redis.register_script(_SCRIPT)
        self._limits = max_responses, max_bytes

    def put(self, owner: str, id: str, value: bytes, now: float) -> None:
        self._run("put", owner, id, now, value, MAX_AGE, *self._limits)

    def get(self, owner: str, id: str, remove: bool, cutoff: float) -> bytes | None:
        return self._run("remove" if remove else "get", owner, id, cutoff)

    def close(self) -> None:
        self._redis.close()

    def _run(self, action: str, owner: str, id: str, *more: bytes | float) -> bytes | None:
        name = hashlib.sha256(owner.encode()).hexdigest() + id
        value: bytes | None = self._script(args=[f"octavo:{FORMAT_VERSION}:responses:", action, name, *more])
        return value
