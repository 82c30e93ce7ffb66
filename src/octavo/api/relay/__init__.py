"""The standalone gateway: the same gate as a server's, with replicas behind it in place of an engine."""

from octavo.api.relay.front import Relay
from octavo.api.relay.server import Gateway

__all__ = ["Gateway", "Relay"]
