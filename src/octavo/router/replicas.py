"""The replicas behind a gateway: their connections, health checks and discovery by DNS."""

import asyncio
import errno
import io
import logging
import math
import re
import socket
import time
from collections.abc import Callable, Collection, Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp
import msgspec

from octavo.admission.pools import RequestPool
from octavo.config.server_settings import GatewaySettings
from octavo.config.values import check_number
from octavo.core.errors import StartupError
from octavo.router import wire
from octavo.router.policy import ReplicaLoad, RoutingPolicy

logger = logging.getLogger(__name__)

CONNECTION_ERRORS = (aiohttp.ClientError, asyncio.TimeoutError, OSError)

_CHECK_TIMEOUT = 3.0
_MAX_TIMER_DELAY = 0.5  # if a timeout fires later than this, the gateway's own event loop was stalled
_CONNECT_TIMEOUT = aiohttp.ClientTimeout(sock_connect=3)
_MAX_CONNECT_ATTEMPTS = 4  # per request, while the replica passes its health checks
_KEEP_ALIVE_SECONDS = 4  # uvicorn, under both octavo and vLLM, closes an idle connection after 5 s
_MAX_SINGLE_WRITE = 1 << 20
_MISSED_CHECKS_TO_EJECT, _MISSED_CHECKS_TO_FAIL_OVER = 2, 3
_CHECKS_PER_DNS_LOOKUP = 2


class Upstream(NamedTuple):
    url: str
    weight: float = 1.0
    use_dns: bool = False  # every address of the host name is a replica


def parse_upstream(text: str) -> Upstream:
    """Parse a value of --upstream: `[dns+]URL[=WEIGHT]`."""
    url, equals, number = text.strip().partition("=")
    try:
        weight = float(number) if equals else 1.0
    except ValueError:
        weight = math.nan
    url, use_dns = re.subn(r"(?i)^dns\+", "", url.strip())
    if "@" in url:
        raise StartupError("an upstream URL contains a user or password: pass the key with --upstream-api-key")
    try:
        check_number(number, whole=False)
    except ValueError as error:
        raise StartupError(f"the weight of the upstream {url} {error}") from None
    if not 0 <= weight <= 10**6:
        raise StartupError(f"the upstream {url} has the weight {number!r}: give a number from 0 to 1000000")
    if url.startswith("unix:/") and not use_dns:
        return Upstream(url, weight)
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.query
    except ValueError:
        valid = False
    if not valid or re.search(r"[\s,#]", url):
        raise StartupError(f"{url!r} is not an upstream: write http://host:port, dns+http://name:port or unix:/path")
    path = parts.path.rstrip("/").removesuffix("/v1")
    return Upstream(f"{parts.scheme}://{parts.netloc.lower()}{path}", weight, bool(use_dns))


def describe_error(error: BaseException) -> str:
    return getattr(error, "strerror", None) or type(error).__name__


class _ModelListing(msgspec.Struct):
    data: list[dict[str, Any]]


@dataclass(eq=False, kw_only=True)
class Replica(ReplicaLoad):
    """One server behind the gateway: octavo, or any other with OpenAI's API."""

    url: str
    key: str | None = None
    hostname: str | None = None  # for TLS, if the URL holds an address from DNS

    def __post_init__(self) -> None:
        # The request pools that it serves, where None means all that list no upstreams. Empty once it is removed.
        self.pools: set[str | None] = set()
        self.problem: str | None = "it has not been checked yet"  # why it is unhealthy
        self.drained = False
        self.is_octavo = False  # so it supports the `wire` protocol
        self.models: dict[str, dict[str, Any]] = {}  # the entries of its /v1/models, by id
        self.num_requests = 0
        self.attempts: set[asyncio.Task[Any]] = set()  # requests in flight; cancelling one makes it fail over
        self.restarted = False  # its port was closed, so its prefix cache is gone
        self._missed_checks = 0
        self._check_task: asyncio.Task[None] | None = None
        self._session: aiohttp.ClientSession | None = None

    @property
    def is_ready(self) -> bool:
        return self.problem is None and not self.drained and self.weight > 0

    async def request(
        self, method: str, path: str, headers: Mapping[str, str], **options: Any
    ) -> aiohttp.ClientResponse:
        """Retries connect timeouts: in a burst the gateway itself can be too busy, which must not eject the replica."""
        for _ in range(_MAX_CONNECT_ATTEMPTS - 1):
            try:
                return await self._send(method, path, headers, **options)
            except aiohttp.ConnectionTimeoutError:  # nothing has been sent
                await asyncio.wait([self.check()])
                if self.problem:
                    raise
        return await self._send(method, path, headers, **options)

    async def fetch(self, path: str) -> tuple[aiohttp.ClientResponse, bytes]:
        """A GET on the gateway's own behalf."""
        headers = {wire.PARAMS_HEADER: wire.GatewayParams(wire.VERSION, "0" * 16, "gateway").header()}
        async with await self._send("GET", path, headers, timeout=aiohttp.ClientTimeout(_CHECK_TIMEOUT)) as response:
            return response, await response.read()

    def check(self) -> asyncio.Task[None]:
        """Start a health check. Concurrent callers share one task, so none of them may cancel it."""
        if not self._check_task or self._check_task.done():
            self._check_task = asyncio.create_task(self._run_check())
        return self._check_task

    def listed_name(self, model: str | None) -> str | None:
        """The name under which it lists a model, if it does. Ollama's clients append a tag to a name that has none."""
        names = (model, model.removesuffix(":latest")) if model else ()
        return next((name for name in names if name in self.models), None)

    def set_problem(self, problem: str | None) -> None:
        if problem != self.problem and self.pools:
            if problem:
                logger.warning("Replica %s gets no requests: %s", self.url, problem)
            else:
                logger.info("Replica %s is ready (%s)", self.url, "octavo" if self.is_octavo else "OpenAI-compatible")
        self.problem = problem

    async def close(self) -> None:
        if self._check_task:
            self._check_task.cancel()
        if self._session:
            await self._session.close()

    async def _run_check(self) -> None:
        started = time.monotonic()
        try:
            problem, alive = await self._probe()
        except CONNECTION_ERRORS as error:
            if time.monotonic() - started > _CHECK_TIMEOUT + _MAX_TIMER_DELAY:
                return
            # A server with a closed port may still be finishing its requests. One that does not respond is gone.
            alive = getattr(error, "errno", None) in (errno.ECONNREFUSED, errno.ENOENT)
            self.restarted |= alive
            if alive:
                problem = "its port is closed"
            elif self.problem is None and self._missed_checks + 1 < _MISSED_CHECKS_TO_EJECT:
                problem = None
            else:
                problem = f"it does not respond ({describe_error(error)})"
        self._missed_checks = 0 if alive else self._missed_checks + 1
        self.set_problem(problem)
        if self._missed_checks >= _MISSED_CHECKS_TO_FAIL_OVER:
            for attempt in self.attempts:
                attempt.cancel()

    async def _probe(self) -> tuple[str | None, bool]:
        """Returns why it cannot take new requests, and whether it will still finish the ones that it has."""
        models, body = await self.fetch("/v1/models")
        if models.status == 401:
            return "it rejects the gateway's key with a 401 (see --upstream-api-key)", True
        if models.status == 403:
            return "it returns 403: set --upstream-api-key to one of its admin keys, or check its --allowed-hosts", True
        self.is_octavo = models.headers.get(wire.VERSION_HEADER) == str(wire.VERSION)
        if models.status == 200:
            try:
                cards = msgspec.json.decode(body, type=_ModelListing).data
            except (ValueError, RecursionError):
                return "its /v1/models is not a list of models", True
            self.models = {card["id"]: card for card in cards if isinstance(card.get("id"), str)}
            if self.is_octavo:
                return None, True
        health, _ = await self.fetch("/health")
        if health.status >= 500:
            return f"its /health returns {health.status}", False
        ready = models.status == 200 or (models.status == 404 and health.status == 200)
        return None if ready else f"its /v1/models returns {models.status}", True

    async def _send(self, method: str, path: str, headers: Mapping[str, str], **options: Any) -> aiohttp.ClientResponse:
        base = "http://localhost" if self.url.startswith("unix:") else self.url
        if self.hostname and base.startswith("https"):
            options["server_hostname"] = self.hostname
        if isinstance(data := options.get("data"), bytes) and len(data) > _MAX_SINGLE_WRITE:
            options["data"] = io.BytesIO(options["data"])  # sent in chunks, so that other streams are not blocked
        return await self._get_session().request(method, base + path, headers=headers, allow_redirects=False, **options)

    def _get_session(self) -> aiohttp.ClientSession:
        if self._session is None:
            if self.url.startswith("unix:"):
                connector: aiohttp.BaseConnector = aiohttp.UnixConnector(
                    self.url.removeprefix("unix:"), limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS
                )
            else:
                connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
            self._session = aiohttp.ClientSession(
                connector=connector,
                timeout=_CONNECT_TIMEOUT,
                headers={"authorization": f"Bearer {self.key}"} if self.key else None,
                skip_auto_headers=("accept-encoding",),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        if self._session.closed:
            raise aiohttp.ClientConnectionError("the replica has been removed")
        return self._session


class ReplicaPool:
    """All the replicas of a gateway. Runs on the event loop, but replicas may be added before that starts."""

    def __init__(self, settings: GatewaySettings, pools: list[RequestPool]) -> None:
        self._settings = settings
        self.policy = RoutingPolicy(settings.routing)
        self.replicas: dict[str, Replica] = {}  # by URL
        self.started = False  # a replica has become ready, or all of them have been checked once
        self._dns_upstreams: list[tuple[Upstream, str | None]] = []
        self._tasks: set[asyncio.Task[None]] | None = None
        upstreams: list[tuple[str, str | None]] = [(text, None) for text in settings.upstream]
        upstreams += [(text, pool.name) for pool in pools for text in pool.settings.upstreams]
        for text, pool in upstreams:
            if (upstream := parse_upstream(text)).use_dns:
                self._dns_upstreams.append((upstream, pool))
            elif self.add(upstream.url, upstream.weight, pool).weight != upstream.weight:
                raise StartupError(f"the upstream {upstream.url} is listed with two different weights: give it one")

    def add(self, url: str, weight: float = 1.0, pool: str | None = None, hostname: str | None = None) -> Replica:
        if (replica := self.replicas.get(url)) is None:
            key = self._settings.upstream_api_key
            replica = self.replicas[url] = Replica(weight=weight, url=url, key=key, hostname=hostname)
            self.spawn(self._health_loop, replica)
        replica.pools.add(pool)
        return replica

    def remove(self, url: str, pool: str | None = None) -> None:
        """Its requests in flight are allowed to finish."""
        if replica := self.replicas.get(url):
            replica.pools.discard(pool)

    def matching(self, pool: RequestPool | None = None, model: str | None = None) -> list[Replica]:
        """Healthy or not. If no replica lists the model, all match, so that one of them returns the error."""
        if pool is None:
            members = [replica for replica in self.replicas.values() if replica.pools]
        else:
            name = pool.name if pool.settings.upstreams else None
            members = [replica for replica in self.replicas.values() if name in replica.pools]
        return [replica for replica in members if replica.listed_name(model)] or members

    async def filter_ready(self, replicas: Collection[Replica]) -> list[Replica]:
        """If none is ready, check them now: one may have recovered since its last health check."""
        checks = None
        while not (ready := [replica for replica in replicas if replica.is_ready]):
            if checks is None:
                checks = {replica.check() for replica in replicas if replica.problem and not replica.drained}
            if not checks:
                break
            _, checks = await asyncio.wait(checks, return_when=asyncio.FIRST_COMPLETED)
        return ready

    async def scrape(self) -> dict[Replica, str]:
        """The /metrics page of each replica that serves one."""

        async def read(replica: Replica) -> str:
            with suppress(*CONNECTION_ERRORS):
                response, body = await replica.fetch("/metrics")
                return body.decode(errors="replace") if response.status == 200 else ""
            return ""

        replicas = [replica for replica in self.replicas.values() if replica.problem is None or replica.attempts]
        texts = await asyncio.gather(*map(read, replicas))
        return {replica: text for replica, text in zip(replicas, texts, strict=True) if text}

    async def maintain(self) -> None:
        """Run health checks and DNS lookups until cancelled."""
        self._tasks = set()
        try:
            for replica in self.replicas.values():
                self.spawn(self._health_loop, replica)
            found = await asyncio.gather(*(self._discover(*each, None) for each in self._dns_upstreams))
            for (upstream, pool), urls in zip(self._dns_upstreams, found, strict=True):
                self.spawn(self._discovery_loop, upstream, pool, urls)
            await self.filter_ready(list(self.replicas.values()))
            self.started = True
            await asyncio.Future()
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await asyncio.gather(*(replica.close() for replica in self.replicas.values()))

    def spawn(self, function: Callable[..., Coroutine[Any, Any, None]], *args: Any) -> None:
        """Start a background task that is cancelled when the gateway stops. Does nothing before `maintain` runs."""
        if self._tasks is not None:
            task = asyncio.create_task(function(*args))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _health_loop(self, replica: Replica) -> None:
        while replica.pools or replica.attempts:
            await asyncio.wait([replica.check()])
            if replica.restarted and replica.problem is None:
                replica.restarted = False
                self.policy.forget(replica)
            await asyncio.sleep(self._settings.health_interval)
        del self.replicas[replica.url]
        logger.info("Replica %s has been removed", replica.url)
        self.policy.forget(replica)
        await replica.close()

    async def _discovery_loop(self, upstream: Upstream, pool: str | None, urls: set[str]) -> None:
        while True:
            await asyncio.sleep(_CHECKS_PER_DNS_LOOKUP * self._settings.health_interval)
            urls = await self._discover(upstream, pool, urls)

    async def _discover(self, upstream: Upstream, pool: str | None, known: set[str] | None) -> set[str]:
        """Returns the URLs behind a DNS name. If the lookup fails, the known replicas are kept."""
        parts = urlsplit(upstream.url)
        try:
            addresses = await _resolve(str(parts.hostname))
        except (OSError, UnicodeError) as error:
            if known is None:
                logger.warning("Cannot resolve %s yet (%s); the gateway will keep trying", parts.hostname, error)
            return known or set()
        port = f":{parts.port}" if parts.port else ""
        urls = {f"{parts.scheme}://{address}{port}{parts.path}" for address in addresses}
        for url in sorted(urls):
            self.add(url, upstream.weight, pool, parts.hostname)
        for url in (known or set()) - urls:
            self.remove(url, pool)
        return urls


async def _resolve(name: str) -> set[str]:
    """IPv4 addresses if there are any, else IPv6, so that a dual-stack replica does not count twice."""
    found = await asyncio.to_thread(socket.getaddrinfo, name, None, type=socket.SOCK_STREAM)
    ipv4 = {str(address[0]) for family, *_, address in found if family == socket.AF_INET}
    return ipv4 or {f"[{address[0]}]" for *_, address in found}
