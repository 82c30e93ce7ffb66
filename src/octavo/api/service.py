"""The front of a server, whose models run in this process."""

import time

from octavo.api.catalog import Catalog
from octavo.api.counters import FrontCounters
from octavo.api.front import Front
from octavo.core.server_settings import ServerSettings


class Service(Front):
    settings: ServerSettings
    is_replica = True

    def __init__(self, catalog: Catalog, settings: ServerSettings) -> None:
        name = catalog.entries[0].names[0]
        super().__init__(settings, name)
        self.catalog = catalog
        self.created = int(time.time())
        self.counters = FrontCounters(name)

    def check_health(self) -> None:
        self.catalog.check_health()

    async def metrics(self) -> bytes:
        return self.catalog.metrics() + self.counters.render() + await super().metrics()
