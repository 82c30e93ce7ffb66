"""`octavo gateway`: the same routes, authentication and admission control as a model server, in front of replicas."""

import asyncio
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from prometheus_client.core import Metric
from starlette.datastructures import FormData
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo.admission.tenants import Tenant
from octavo.config.server_settings import GatewaySettings
from octavo.core.errors import EngineError, StartupError
from octavo.metrics.prometheus import counter, gauge
from octavo.protocols.base import CAP_HEADER, JSON, ApiProtocol, Endpoint, InferenceEndpoint, requested_model
from octavo.protocols.body import BYTES_ON_THE_LOOP, read_body, read_fields
from octavo.protocols.errors import EXPECTED_ERRORS, HttpError, ascii_json
from octavo.protocols.openai import find_model_card
from octavo.protocols.stream import ResponseStream, note_failure, watch_for_disconnect
from octavo.router.estimate import estimate_audio, estimate_request
from octavo.router.proxy import ProxyRequest
from octavo.router.replicas import parse_upstream
from octavo.router.retry import forward_to_all, forward_to_any, run_with_failover
from octavo.router.router import Router, no_replica
from octavo.server.app import create_app
from octavo.server.auth import ADAPTER_PATHS, require_model, tenant_of
from octavo.server.base import BATCH_LINES_PER_ENGINE, BaseServer, new_context, request_context
from octavo.server.forms import read_audio_form
from octavo.server.http_server import HttpServer, with_defaults
from octavo.server.monitoring import attach_monitoring

logger = logging.getLogger(__name__)

_BATCH_LINES_PER_OTHER_REPLICA = 4  # a server that is not octavo runs them like any request


class Gateway(BaseServer):
    """A server whose models run on replicas."""

    settings: GatewaySettings

    def __init__(self, settings: GatewaySettings) -> None:
        super().__init__(settings, "")
        self.router = Router(settings, self.admission)
        self.replica_pool = self.router.replica_pool

    def check_health(self) -> None:
        if not self.replica_pool.started:
            raise EngineError("the gateway is checking its replicas: try again shortly")

    async def check_serving(self) -> None:
        self.check_ready()
        if not await self.replica_pool.filter_ready(self.replica_pool.matching()):
            raise no_replica()

    async def maintain(self) -> None:
        await asyncio.gather(super().maintain(), self.replica_pool.maintain())

    def batch_window(self) -> int:
        ready = [replica for replica in self.replica_pool.matching() if replica.is_ready]
        engines = sum(replica.is_octavo for replica in ready)
        return BATCH_LINES_PER_ENGINE * engines or _BATCH_LINES_PER_OTHER_REPLICA * len(ready)

    def replicas(self) -> list[dict[str, Any]]:
        return [
            {
                "replica": replica.url,
                "state": "drained" if replica.drained else "down" if replica.problem else "up",
                "problem": replica.problem,
                "kind": "octavo" if replica.is_octavo else "other",
                "weight": replica.weight,
                "pools": sorted(filter(None, replica.pools)),
                "models": list(replica.models),
                "in_flight": len(replica.attempts),
                "outstanding_tokens": replica.outstanding_tokens,
                "requests": replica.num_requests,
            }
            for replica in self.replica_pool.replicas.values()
        ]

    def drain(self, replica: str | None, drained: bool) -> None:
        try:
            found = self.replica_pool.replicas.get(parse_upstream(replica).url) if replica else None
        except StartupError:
            found = None
        if found:
            found.drained = drained
        else:
            super().drain(replica, drained)

    def collect(self) -> Iterator[Metric]:
        yield from super().collect()
        replicas = self.replica_pool.replicas.values()
        for family, name, help, value_of in (
            (gauge, "up", "1 if the replica takes requests.", lambda each: each.is_ready),
            (gauge, "requests_in_flight", "Requests in flight on the replica.", lambda each: len(each.attempts)),
            (gauge, "outstanding_tokens", "Estimated tokens still to compute.", lambda each: each.outstanding_tokens),
            (counter, "requests", "Requests sent to the replica.", lambda each: each.num_requests),
        ):
            yield family(
                f"octavo_replica_{name}", help, "replica", [((each.url,), value_of(each)) for each in replicas]
            )
        failovers = [((kind,), count) for kind, count in self.router.failovers.items()]
        yield counter("octavo_failovers", "Requests that moved to another replica.", "kind", failovers)
        yield gauge("octavo_python_allocations", "Python's live allocations.", "", [((), sys.getallocatedblocks())])

    def handler_for(self, protocol: ApiProtocol, endpoint: Endpoint) -> ASGIApp:
        if isinstance(endpoint, InferenceEndpoint):
            return partial(self._handle_inference, protocol, endpoint)

        async def handle(scope: Scope, receive: Receive, send: Send) -> None:
            await self.check_serving()
            if endpoint.path.startswith("/v1/models"):
                response = self._list_models(tenant_of(scope), scope["path_params"].get("id"))
            else:
                response = await self._pass_through(protocol, Request(scope, receive))
            await response(scope, receive, send)

        return handle

    async def _handle_inference(
        self, protocol: ApiProtocol, endpoint: InferenceEndpoint, scope: Scope, receive: Receive, send: Send
    ) -> None:
        request = Request(scope, receive)
        async with request_context(self, request) as ctx, AsyncExitStack() as resources:
            body: bytes | FormData
            if endpoint.takes_audio:
                body = await read_audio_form(self, request, ctx, resources)
                ctx.start_waiting()
            else:
                body = await read_body(request, self.settings.max_body_bytes, protocol.needs_json_type)
                ctx.fields = await read_fields(body)
            fields = ctx.fields
            ctx.model = name[:200] if (name := requested_model(fields)) else None
            require_model(ctx.tenant, name)
            if (cap := self.admission.max_tokens_cap(ctx)) and endpoint.lengths.cap(fields, cap):
                ctx.headers[CAP_HEADER] = str(cap)
            args = (fields, endpoint, ctx.tenant, cap, self.router.max_model_len(ctx.model))
            if isinstance(body, FormData):
                estimate = estimate_audio(body)
            elif len(body) <= BYTES_ON_THE_LOOP:
                estimate = estimate_request(*args)
            else:
                estimate = await asyncio.to_thread(estimate_request, *args)
            stream = ResponseStream(scope, send, ctx, protocol.stream_type)
            proxy = ProxyRequest(self.router, protocol, endpoint, request, ctx, body, stream)
            watcher = watch_for_disconnect(receive, ctx)
            try:
                if estimate.streaming:
                    stream.keep_alive(self.settings.sse_keep_alive_interval, protocol.keep_alive)
                await self.admission.admit(ctx, estimate.cost)
                last_bytes = await run_with_failover(proxy, estimate.prefix)
            except EXPECTED_ERRORS as error:
                if not stream.opened:
                    raise
                last_bytes = protocol.stream_error(note_failure(ctx, error))
            finally:
                watcher.cancel()
                stream.stop()
        if proxy.streaming or stream.opened:
            await stream.end(last_bytes)
        else:
            await Response(last_bytes, headers=ctx.headers, media_type=proxy.media_type)(scope, receive, send)

    def _list_models(self, tenant: Tenant, model_id: str | None) -> Response:
        """The tenant's models among those of the ready replicas, or the one with this id."""
        ready = [replica for replica in self.replica_pool.matching() if replica.is_ready]
        listed = {name: card for replica in ready for name, card in replica.models.items()}
        cards = [card for name, card in listed.items() if tenant.may_use(name)]
        content = {"object": "list", "data": cards} if model_id is None else find_model_card(model_id, cards)
        return Response(ascii_json(content), media_type=JSON)

    async def _pass_through(self, protocol: ApiProtocol, request: Request) -> Response:
        """Forward a request that runs no model, and so skips admission control."""
        ctx, body = new_context(request), b""
        if ctx.route == "/api/delete":
            raise HttpError(501, "the gateway does not delete models: delete the model on the replica itself")
        if request.method == "POST":
            body = await read_body(request, self.settings.max_body_bytes, protocol.needs_json_type)
            ctx.model = requested_model(await read_fields(body)) if body else None
            require_model(ctx.tenant, ctx.model)
        response_id = next(iter(request.path_params.values()), None)  # a stored response, which one replica holds
        eligible = self.router.eligible_replicas(protocol, ctx, response_id)
        # octavo downloads nothing for a gateway, but an Ollama replica would download any model for any client.
        if ctx.route == "/api/pull" and not (eligible := [replica for replica in eligible if replica.is_octavo]):
            raise HttpError(501, "the gateway does not download models: pull the model on the replica itself")
        if not (ready := await self.replica_pool.filter_ready(eligible)):
            raise no_replica()
        if ctx.route in ADAPTER_PATHS:
            return await forward_to_all(ready, request, ctx, body)
        holder = self.router.responses.replica_of(response_id)
        ready.sort(key=lambda replica: (replica is not holder, replica.outstanding_tokens))
        return await forward_to_any(ready, request, ctx, body, retry_404=bool(response_id))


class GatewayServer(HttpServer):
    """Serves a `Gateway` on a port."""

    def __init__(self, settings: GatewaySettings, make_gateway: Callable[[GatewaySettings], Gateway] = Gateway) -> None:
        settings = with_defaults(settings)
        self.gateway = make_gateway(settings)
        super().__init__(settings)

    def _build(self) -> tuple[Gateway, ASGIApp]:
        gateway = self.gateway
        app = create_app(gateway, gateway.handler_for, attach_monitoring(gateway, gateway.router))
        self.loop.call_soon(lambda: logger.info("The gateway listens on %s, %s", self.url, self.access))
        return gateway, app
