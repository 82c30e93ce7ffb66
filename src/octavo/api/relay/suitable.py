"""Which replicas could answer a request."""

from octavo.api.dialect import Dialect
from octavo.api.errors import openai_error
from octavo.api.relay.front import Relay
from octavo.gateway.replica import Replica
from octavo.gateway.ticket import Ticket


def suitable(relay: Relay, dialect: Dialect, ticket: Ticket) -> list[Replica]:
    """Ready or not. Others than octavo can be trusted to speak only OpenAI's API, so they are a last resort."""
    members = relay.fleet.serving(ticket.pool, ticket.model)
    return members if dialect.error is openai_error else [replica for replica in members if replica.native] or members


def author_of(relay: Relay, id: object) -> Replica | None:
    """The replica that gave an earlier answer, and so may have stored it."""
    return relay.authors.get(id.rpartition("_")[2]) if isinstance(id, str) else None
