"""The middleware around every route: HTTP metrics, request ids, the format of errors, and pacing of bursts."""

import asyncio
import re
import secrets
import time
from collections import deque
from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, Summary, generate_latest
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.protocols.errors import ERROR_FORMATTER, ErrorFormatter
from octavo.protocols.stream import RAW_SEND

_PROBE_PATHS = frozenset({"/health", "/ready", "/ping", "/load", "/metrics", "/version"})
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})
_FINE_BUCKETS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 7.5, 10, 30, 60)
_REQUESTS_PER_ITERATION = 16  # of the event loop; a few milliseconds of work


def route_path(scope: Scope) -> str:
    """The request's path without the --root-path prefix."""
    path: str = scope["path"]
    root: str = scope.get("root_path", "")
    return path[len(root) :] if root and path.startswith(root + "/") else path


class HttpMetrics:
    """The series of prometheus-fastapi-instrumentator, which vLLM exports too."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._requests = Counter("http_requests", "HTTP requests.", ("handler", "method", "status"), registry=registry)
        self._sizes = Summary("http_request_size_bytes", "Content-Length of requests.", ("handler",), registry=registry)
        help, labels = "Time from a request's arrival to its last byte.", ("handler", "method")
        self._coarse = Histogram(
            "http_request_duration_seconds", help, labels, buckets=(0.1, 0.5, 1), registry=registry
        )
        self._fine = Histogram("http_request_duration_highr_seconds", help, buckets=_FINE_BUCKETS, registry=registry)

    def observe(self, handler: str, method: str, status: int, size: int, seconds: float) -> None:
        self._requests.labels(handler, method, f"{status // 100}xx").inc()
        self._sizes.labels(handler).observe(size)
        self._coarse.labels(handler, method).observe(seconds)
        self._fine.observe(seconds)

    def render(self) -> bytes:
        return generate_latest(self._registry)


class BurstLimiter:
    """Starts only a few requests per event loop iteration, in order, so that a burst does not stall open streams."""

    def __init__(self) -> None:
        self._started = 0  # in this iteration
        self._waiters: deque[asyncio.Future[None]] = deque()

    async def wait(self) -> None:
        if self._started < _REQUESTS_PER_ITERATION:
            self._count_start()
        else:
            self._waiters.append(waiter := asyncio.get_running_loop().create_future())
            await waiter

    def _count_start(self) -> None:
        if not self._started:
            asyncio.get_running_loop().call_soon(self._next_iteration)
        self._started += 1

    def _next_iteration(self) -> None:
        self._started = 0
        while self._waiters and self._started < _REQUESTS_PER_ITERATION:
            if not (waiter := self._waiters.popleft()).cancelled():
                waiter.set_result(None)
                self._count_start()


class RequestMiddleware:
    """Runs before authentication. Metric labels are only known routes and methods, so clients cannot add series."""

    def __init__(
        self, app: ASGIApp, metrics: HttpMetrics, error_formatters: Mapping[str, ErrorFormatter], *, id_headers: bool
    ) -> None:
        """`error_formatters` has an entry for the path of every route."""
        self._app = app
        self._metrics = metrics
        self._error_formatters: dict[str, ErrorFormatter] = {}
        self._patterns: dict[str, re.Pattern[str]] = {}  # for the routes with path parameters
        for path, formatter in error_formatters.items():
            pattern, route, parameters = compile_path(path)
            self._error_formatters[route] = formatter
            if parameters:
                self._patterns[route] = pattern
        self._id_headers = id_headers
        self._burst_limiter = BurstLimiter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, path, headers = time.monotonic(), route_path(scope), dict(scope["headers"])
        status = 500  # unless a response starts
        route = path if path in self._error_formatters else self._match_route(path)
        if route in self._error_formatters:
            scope[ERROR_FORMATTER] = self._error_formatters[route]
        request_id = headers.get(b"x-request-id")
        if self._id_headers and not request_id:
            request_id = secrets.token_hex(8).encode()

        async def wrapped_send(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if self._id_headers:
                    message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
            await send(message)

        scope[RAW_SEND] = send
        try:
            if path not in _PROBE_PATHS:
                await self._burst_limiter.wait()
            await self._app(scope, receive, wrapped_send)
        finally:
            del scope[RAW_SEND]  # it refers to the scope, and a cycle would keep any unread body
            if path not in _PROBE_PATHS:
                method = scope["method"] if scope["method"] in _METHODS else "other"
                size = int(headers.get(b"content-length", 0))
                self._metrics.observe(route, method, status, size, time.monotonic() - started)

    def _match_route(self, path: str) -> str:
        return next((route for route, pattern in self._patterns.items() if pattern.match(path)), "none")
