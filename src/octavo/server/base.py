"""The state that a model server and a gateway share, and how both open and close the context of a request."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, asynccontextmanager
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.types import Scope

from octavo.admission.context import RequestContext
from octavo.admission.controller import AdmissionController
from octavo.admission.errors import RequestRejected, shutting_down
from octavo.admission.metrics import admission_metrics
from octavo.admission.tenants import Tenant
from octavo.config.server_settings import FrontendSettings
from octavo.protocols.body import UnknownFields
from octavo.protocols.errors import HttpError
from octavo.protocols.stream import note_failure
from octavo.server.auth import comes_from_gateway, gateway_params, is_background, tenant_of
from octavo.server.batch_runner import BatchRunner
from octavo.server.cache_misses import CacheMissTracker
from octavo.server.middleware import route_path

BATCH_LINES_PER_ENGINE = 256


class BaseServer(Collector):
    """What the routes work on. The socket and the event loop belong to an `HttpServer`."""

    is_replica = False  # whether a gateway may talk to it in the `wire` protocol

    def __init__(self, settings: FrontendSettings, model_name: str) -> None:
        self.settings = settings
        self.admission = AdmissionController(settings)
        self.unknown_fields = UnknownFields()
        self.cache_misses = CacheMissTracker()  # a gateway records none, since it has no tokenizer
        self.resources = ExitStack()  # closed after the last request has ended
        self.resources.callback(self.admission.usage_record.close)
        self.batches = BatchRunner(self)
        self.stopping = False
        self.drained = False  # by an admin
        self._model_name = model_name
        self.registry = CollectorRegistry()
        self.registry.register(self)

    def check_health(self) -> None:
        """Raises if the process should be restarted, or has not started yet."""

    def check_ready(self) -> None:
        """Raises unless new requests are accepted."""
        if self.stopping:
            raise shutting_down()
        if self.drained:
            raise RequestRejected(503, "drained", "an admin has drained this server: try another")
        self.check_health()

    async def check_serving(self) -> None:
        """For /ready. Raises unless a new request would find something to run on."""
        self.check_ready()

    async def maintain(self) -> None:
        """Runs for as long as the server does."""
        await asyncio.gather(self.admission.maintain(), self.batches.maintain())

    def serves(self, model: str | None) -> bool:
        """False only if a request for this model is sure to fail."""
        return True

    def batch_window(self) -> int:
        """How many lines of batches may be open at once."""
        return BATCH_LINES_PER_ENGINE

    def replicas(self) -> list[dict[str, Any]]:
        return []

    def drain(self, replica: str | None, drained: bool) -> None:
        if replica is not None:
            raise HttpError(404, "no replica has that name: /admin/replicas lists them", "replica")
        self.drained = drained

    def collect(self) -> Iterable[Metric]:
        return admission_metrics(self.admission, self._model_name)

    async def metrics(self) -> bytes:
        return generate_latest(self.registry)


def new_context(request: Request) -> RequestContext:
    scope, headers = request.scope, request.headers
    ctx = RequestContext(tenant_of(scope), route_path(scope), headers.get("x-request-id"), headers.get("traceparent"))
    ctx.recorded_by_gateway = comes_from_gateway(scope)
    ctx.background = is_background(scope)
    if gateway := gateway_params(scope):
        ctx.id = gateway.id
        if gateway.start_within is not None:
            ctx.queue_deadline = ctx.arrival + gateway.start_within
        if gateway.first_token_within is not None:
            ctx.ttft_deadline = ctx.arrival + gateway.first_token_within
    return ctx


async def note_refused_key(server: BaseServer, scope: Scope, tenant: Tenant, error: HttpError) -> None:
    """Counts and logs it as any other rejection, so that an operator sees who still uses an old key."""
    headers = Request(scope).headers
    ctx = RequestContext(tenant, route_path(scope)[:256], headers.get("x-request-id"), headers.get("traceparent"))
    server.admission.open(ctx)
    note_failure(ctx, error)
    await server.admission.close(ctx)


@asynccontextmanager
async def request_context(server: BaseServer, request: Request) -> AsyncIterator[RequestContext]:
    """The context is always closed, with its outcome."""
    ctx = new_context(request)
    server.admission.open(ctx)
    try:
        server.check_ready()
        server.admission.check_capacity(1)  # a full queue is not worth reading a body for
        yield ctx
    except BaseException as error:
        note_failure(ctx, error)
        raise
    finally:
        await server.admission.close(ctx)
        ctx.abort_reason = None  # its traceback leads back to `ctx`, and a cycle would keep the request's body
