"""What lets an operator see a server or a gateway."""

from octavo.api.dialect import Plain
from octavo.api.front import Front


def watch(front: Front) -> list[Plain]:
    """Called once, before any model has loaded. Gives the endpoints to add."""
    return []
