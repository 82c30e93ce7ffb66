"""Which replicas could answer a request."""

from octavo.api.relay.front import Relay
from octavo.api.web.dialect import Dialect
from octavo.gateway.replica import Replica
from octavo.gateway.ticket import Ticket


def suitable(relay: Relay, dialect: Dialect, ticket: Ticket) -> list[Replica]:
    """Ready or not. For a dialect that they may not speak, others than octavo are a last resort."""
    members = relay.fleet.serving(ticket.pool, ticket.model)
    return members if dialect.spoken_by_others else [replica for replica in members if replica.native] or members


def author_of(relay: Relay, id: object) -> Replica | None:
    """The replica that gave an earlier answer, and so may have stored it."""
    return relay.authors.get(id.rpartition("_")[2]) if isinstance(id, str) else None
