"""Keeps one replica alive and in the gateway's fleet."""

import asyncio
import logging
import time
from collections.abc import Callable

from octavo.cluster.launch import Launch, Placer, Running
from octavo.core.errors import StartupError
from octavo.gateway.fleet import Fleet
from octavo.gateway.replica import Replica

logger = logging.getLogger(__name__)

_LOOK_EVERY_S = 0.2
_UNWELL_FOR_S = 10.0  # a replica that fails its checks for so long is replaced
_STEADY_AFTER_S = 60.0  # one that ends sooner waits twice as long as the time before
_LONGEST_PAUSE_S = 30.0


class Keeper:
    def __init__(self, launch: Launch, fleet: Fleet, key: str, is_stopping: Callable[[], bool]) -> None:
        self._launch, self._fleet, self._key, self._is_stopping = launch, fleet, key, is_stopping
        self.index = launch.index
        self.replica: Replica | None = None  # while it is in the fleet
        self.has_served = False
        self.restarts = 0

    async def keep(self, placer: Placer) -> None:
        """Raises `StartupError` if the first start fails, since its cause would fail every later one too."""
        pause = 0.0
        while not self._is_stopping():
            running, began = placer.start(self._launch), time.monotonic()
            try:
                failure = await self._await_ready(running) or await self._watch(running)
            finally:
                running.end()
            if self._is_stopping():
                return
            if not self.has_served:
                raise StartupError(f"replica {self.index} did not start: {failure}")
            pause = 0.0 if time.monotonic() - began > _STEADY_AFTER_S else pause
            logger.error("Replica %d starts again in %g s: %s", self.index, pause, failure)
            await asyncio.sleep(pause)
            pause, self.restarts = min(2 * pause or 1.0, _LONGEST_PAUSE_S), self.restarts + 1

    async def _await_ready(self, running: Running) -> str | None:
        """It joins the fleet only then, or the gateway would warn of every stage of its loading."""
        probe = None
        try:
            while not (failure := running.failure()):
                if probe is None and (url := running.url()):
                    probe = Replica(url=url, key=self._key)
                if probe:
                    await probe.check()
                    if probe.problem is None:
                        self.replica = self._fleet.add(probe.url)
                        return None
                await asyncio.sleep(_LOOK_EVERY_S)
            return failure
        finally:
            if probe:
                await probe.close()

    async def _watch(self, running: Running) -> str:
        replica = self.replica
        assert replica
        try:
            await asyncio.wait([replica.check()])
            self.has_served, well = True, time.monotonic()
            while not (failure := running.failure()):
                if replica.problem is None or self._is_stopping():
                    well = time.monotonic()
                elif time.monotonic() - well > _UNWELL_FOR_S:
                    return replica.problem
                await asyncio.sleep(_LOOK_EVERY_S)
            return failure
        finally:
            self.replica = None
            self._fleet.remove(replica.url)
            self._fleet.router.forget(replica)
