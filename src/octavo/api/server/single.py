"""A server: answers probes while the model loads, and then serves it. Like `host`, it imports little at first."""

from __future__ import annotations

import gc
import logging
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from octavo.api.server.lineup import default_names, line_up
from octavo.api.web.host import Host, with_defaults
from octavo.api.web.process import tune_process
from octavo.core.errors import StartupError
from octavo.core.server_settings import ServerSettings
from octavo.core.settings import EngineSettings

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from octavo.api.serving.catalog import Entry, ServedModel
    from octavo.api.serving.service import Service
    from octavo.core.executor import Executor
    from octavo.engine.bridge import LoopBridge
    from octavo.engine.intake import Intake
    from octavo.observe.metrics import Metrics

logger = logging.getLogger(__name__)


def serve(
    engine_settings: EngineSettings,
    server_settings: ServerSettings,
    models: Sequence[Mapping[str, Any]] = (),
    memory_budget: int | None = None,
) -> None:
    """Serve until a signal arrives. Raises `StartupError` if the port is busy or a model cannot be served.

    With `models`, those are served in place of the settings' model. Each has the settings that differ for it.
    """
    tune_process()
    lineup = line_up(engine_settings, server_settings, models)
    if len(lineup) > 1:
        from octavo.api.server.several import SharedServer

        return SharedServer(lineup, server_settings, memory_budget).run()
    if lineup:
        engine_settings, server_settings = lineup[0].engine, lineup[0].server
    return Server(within_budget(engine_settings, memory_budget), server_settings).run()


def within_budget(settings: EngineSettings, budget: int | None) -> EngineSettings:
    """For a model that has the server to itself."""
    if budget is None:
        return settings
    from octavo.engine.allotment import Memory
    from octavo.executors.devices import choose_device

    memory = Memory.of(choose_device(settings.device))
    return memory.confine(settings, memory.budget(budget, settings.gpu_memory_utilization))


def resolve(settings: ServerSettings, engine: EngineSettings) -> ServerSettings:
    if (settings.lora_modules or settings.lora_dir) and not engine.enable_lora:
        raise StartupError("--lora-modules and --lora-dir do nothing while adapters are off: add --enable-lora")
    check_lora_dir(settings)
    return replace(with_defaults(settings), served_model_name=settings.served_model_name or default_names(engine.model))


def check_lora_dir(settings: ServerSettings) -> None:
    if settings.lora_dir and not os.path.isdir(os.path.expanduser(settings.lora_dir)):
        raise StartupError(f"--lora-dir {settings.lora_dir} is not a folder: make it, or name another")


def service_for(engine_settings: EngineSettings, settings: ServerSettings) -> Service:
    from octavo.api.serving.catalog import Catalog, Entry
    from octavo.api.serving.service import Service

    return Service(Catalog([Entry(engine_settings, settings.served_model_name)]), settings)


def start_engine(
    intake: Intake, executor: Executor, service: Service, resources: ExitStack
) -> tuple[ServedModel, LoopBridge]:
    from octavo.api.dialects.openai.adapters import load_modules
    from octavo.engine.bridge import LoopBridge
    from octavo.engine.loop import Engine
    from octavo.observe.metrics import Metrics

    entry = service.catalog.entries[0]
    bridge = LoopBridge(Engine(executor, entry.settings))
    resources.callback(bridge.runner.close)
    load_modules(intake.adapters, service.settings)
    return put_to_work(bridge, intake, Metrics(entry.names[0], entry.settings, executor), entry, service), bridge


def put_to_work(bridge: LoopBridge, intake: Intake, metrics: Metrics, entry: Entry, service: Service) -> ServedModel:
    from octavo.api.serving.catalog import ServedModel
    from octavo.observe.log import LogLine

    engine, settings = bridge.runner.engine, service.settings
    device, capacity, usage = engine.executor.device, engine.executor.capacity, engine.executor.usage
    engine.listeners += [metrics, *(observe(entry) for observe in service.catalog.observers)]
    if not settings.disable_log_stats:
        name = entry.names[0] if len(service.catalog.entries) > 1 else None
        engine.listeners.append(LogLine(device, settings.log_stats_interval, name))
    return ServedModel(intake, bridge.dispatcher, device, bridge.check_health, metrics, capacity, usage)


class Server(Host):
    def __init__(self, engine_settings: EngineSettings, settings: ServerSettings) -> None:
        self._engine_settings = engine_settings
        self._settings = resolve(settings, engine_settings)
        super().__init__(self._settings)

    def _build(self) -> tuple[Service, ASGIApp]:
        logger.info("Listening on %s; /health answers 503 until the model is loaded", self.url)
        from octavo.api.app import create_app
        from octavo.api.serving.exchange import local_app
        from octavo.api.watching import watch

        service = self._service = service_for(self._engine_settings, self._settings)
        app = create_app(service, partial(local_app, service), watch(service))
        # Only now: two threads that import the same packages can deadlock.
        threading.Thread(target=self._load, name="octavo-loader", daemon=True).start()
        return service, app

    def _load(self) -> None:
        try:
            self.loop.call_soon_threadsafe(self._open, self._start_engine())
        except BaseException as error:
            self.stop(error)

    def _start_engine(self) -> ServedModel:
        from octavo.engine.startup import load_model

        intake, executor = load_model(self._engine_settings)
        model, bridge = start_engine(intake, executor, self._service, self.resources)
        bridge.loop = self.loop
        return model

    def _open(self, model: ServedModel) -> None:
        entry = self._service.catalog.entries[0]
        entry.loaded = model
        gc.freeze()  # what start-up made is here to stay, and would lengthen every full collection
        self.resources.callback(gc.unfreeze)
        logger.info("Ready: serving %s on %s, %s", ", ".join(entry.names), self.url, self.access)
