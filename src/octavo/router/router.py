"""The state that all of a gateway's requests share, and which replicas may serve a request."""

import hashlib
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

from octavo.admission.context import RequestContext
from octavo.admission.controller import AdmissionController
from octavo.admission.errors import RequestRejected, overloaded
from octavo.admission.tenants import Tenant
from octavo.config.server_settings import GatewaySettings
from octavo.protocols.base import ApiProtocol, lenient_int
from octavo.protocols.errors import HttpError, model_not_allowed
from octavo.protocols.response_store import unknown_response
from octavo.router.replicas import Replica, ReplicaPool

_MAX_TRACKED_RESPONSES = 1 << 16


class Router:
    def __init__(self, settings: GatewaySettings, admission: AdmissionController) -> None:
        self.settings = settings
        self.admission = admission
        self.replica_pool = ReplicaPool(settings, admission.pools)
        self.responses = ResponseTracker()
        self.failovers: Counter[str] = Counter(retried=0, resumed=0)  # before and after the first byte
        self.itl_listeners: list[Callable[[float], None]] = []  # called with the seconds between two chunks of a stream

    def eligible_replicas(self, protocol: ApiProtocol, ctx: RequestContext, response_id: object) -> list[Replica]:
        """The replicas that may serve a request, healthy or not. `response_id` is the stored response that it names.

        Only octavo replicas check who owns a stored response, so other servers are never asked for one that may be
        another client's. They are also a last resort for a protocol that they may not support, and for the lines of a
        batch, which they cannot hold back.
        """
        replicas = self.replica_pool.matching(ctx.pool, ctx.model)
        if ctx.tenant.models is not None and ctx.cost:
            # octavo checks the tenant's models itself. Other servers may run any model for a name that they lack.
            replicas = [replica for replica in replicas if replica.is_octavo or replica.listed_name(ctx.model)]
            if not (replicas or ctx.model):
                raise model_not_allowed(None, ctx.tenant.models)
        octavo_replicas = [replica for replica in replicas if replica.is_octavo]
        if len(octavo_replicas) == len(replicas):
            return replicas
        if self.admission.tenants.has_multiple_clients and not self.responses.is_owner(ctx, response_id):
            if octavo_replicas:
                return octavo_replicas
            if response_id is not None:
                raise unknown_response(str(response_id))
            raise HttpError(404, "the gateway cannot tell who owns that item or conversation: send the whole input")
        return replicas if protocol.third_parties_serve_it and not ctx.background else octavo_replicas or replicas

    def max_model_len(self, model: str | None) -> int | None:
        """The largest among the replicas that might serve the model, or None unless they all report one."""
        cards = [card for replica in self.replica_pool.matching(model=model) for card in replica.models.values()]
        lengths = {lenient_int(card.get("max_model_len")) or 0 for card in cards}
        return max(lengths) if lengths and min(lengths) > 0 else None


def no_replica() -> RequestRejected:
    return overloaded("no_replica", "no replica is ready for this request (the gateway's log says why)")


class ResponseTracker:
    """Tracks which replica holds each stored response of the Responses API, and which client owns it.

    Servers other than octavo return a stored response to anyone who has its id, so the gateway checks the owner.
    vLLM lets the gateway choose the id. It holds the time and a hash of the owner, so the check works on any gateway
    and after a restart. That needs no secret: a client that changes either asks for an id that does not exist.
    For servers that choose their own ids, the owners of the latest responses are remembered.
    """

    def __init__(self) -> None:
        self._owners: OrderedDict[str, tuple[str, float]] = OrderedDict()  # `owner` and `since`, by response id
        self._replicas: OrderedDict[str, Replica] = OrderedDict()  # by request id, which ends a response id

    def new_id(self, ctx: RequestContext) -> str:
        return _owned_id(ctx.tenant.owner, f"{_timestamp(time.time())}_{ctx.id}")

    def record_owner(self, response_id: object, ctx: RequestContext) -> None:
        if isinstance(response_id, str) and not _names_owner(response_id, ctx.tenant):
            self._owners.setdefault(response_id, (ctx.tenant.owner, ctx.tenant.since))
            if len(self._owners) > _MAX_TRACKED_RESPONSES:
                self._owners.popitem(last=False)

    def record_replica(self, ctx: RequestContext, replica: Replica) -> None:
        if ctx.route != "/v1/responses" or ctx.fields.get("store") is False:
            return
        self._replicas[ctx.id] = replica
        if len(self._replicas) > _MAX_TRACKED_RESPONSES:
            self._replicas.popitem(last=False)

    def replica_of(self, response_id: object) -> Replica | None:
        return self._replicas.get(response_id.rpartition("_")[2]) if isinstance(response_id, str) else None

    def is_owner(self, ctx: RequestContext, response_id: object) -> bool:
        """Whether the client owns all the stored state that its request refers to."""
        if not ctx.route.startswith("/v1/responses"):
            return True
        if _refers_to_untracked_state(ctx.fields):
            return False
        if not isinstance(response_id, str):
            return response_id is None
        tenant = ctx.tenant
        return _names_owner(response_id, tenant) or self._owners.get(response_id) == (tenant.owner, tenant.since)


def _owned_id(owner: str, ending: str) -> str:
    digest = hashlib.sha256(ascii((owner, ending)).encode()).hexdigest()
    return f"resp_{digest[:32]}_{ending}"


def _names_owner(response_id: str, tenant: Tenant) -> bool:
    ending = response_id.split("_", 2)[-1]
    created = ending.rpartition("_")[0] or _timestamp(0)
    return response_id == _owned_id(tenant.owner, ending) and created >= _timestamp(tenant.since)


def _timestamp(seconds: float) -> str:
    """Of a fixed width, so that two compare as their times do."""
    return f"{int(seconds * 1000):011x}"


def _refers_to_untracked_state(fields: dict[str, Any]) -> bool:
    """Stored items and conversations have ids of their own, whose owners the gateway does not know."""
    items = fields.get("input")
    return "conversation" in fields or (isinstance(items, list) and any(map(_is_item_reference, items)))


def _is_item_reference(item: object) -> bool:
    if not isinstance(item, dict):
        return False
    return item.get("type") == "item_reference" or ("id" in item and not (item.get("type") or item.get("role")))
