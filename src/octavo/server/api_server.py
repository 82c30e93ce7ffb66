"""`octavo serve`: an HTTP server for one model or several.

The heavy imports wait until the port is bound, so that a busy port is reported at once.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from octavo.config.server_settings import ServerSettings
from octavo.config.settings import PULLED_MODELS, EngineSettings
from octavo.server.http_server import HttpServer, with_defaults
from octavo.server.model_configs import check_lora_settings, resolve_model_configs

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from octavo.server.model_server import ModelServer

logger = logging.getLogger(__name__)


def serve(
    engine_settings: EngineSettings,
    server_settings: ServerSettings,
    models: Sequence[Mapping[str, Any]] = (),
    memory_budget: int | None = None,
) -> None:
    """Serve until a signal arrives. Raises `StartupError` if the port is busy or a model cannot be served.

    Each item of `models` overrides the settings for one model. With none, `engine_settings.model` is served, and if
    that is `PULLED_MODELS`, whatever is in the Hugging Face cache.
    """
    ApiServer(engine_settings, server_settings, models, memory_budget).run()


class ApiServer(HttpServer):
    """Answers /health with 503 while a thread starts the models."""

    def __init__(
        self,
        engine_settings: EngineSettings,
        server_settings: ServerSettings,
        models: Sequence[Mapping[str, Any]] = (),
        memory_budget: int | None = None,
    ) -> None:
        self._configs = resolve_model_configs(engine_settings, server_settings, models)
        check_lora_settings(self._configs)
        self._memory_budget = memory_budget
        self._serves_pulled = engine_settings.model == PULLED_MODELS
        self._server_settings = with_defaults(self._configs[0].server)
        self.ready = threading.Event()
        super().__init__(self._server_settings)

    def _build(self) -> tuple[ModelServer, ASGIApp]:
        logger.info("Listening on %s; /health answers 503 until startup is complete", self.url)
        from octavo.server.app import create_app
        from octavo.server.model_manager import ModelRegistry
        from octavo.server.model_server import ModelServer
        from octavo.server.monitoring import attach_monitoring
        from octavo.server.pulled_models import PulledModels
        from octavo.server.transcription import handler_for

        self.model_registry = ModelRegistry([] if self._serves_pulled else self._configs)
        pulled = None
        if self._serves_pulled:
            pulled = PulledModels(self.model_registry, self._configs[0].engine, self._server_settings)
        start = (pulled or self.model_registry.manager).start
        self.resources.callback(self.model_registry.manager.close)
        state = ModelServer(self.model_registry, self._server_settings, pulled)
        app = create_app(state, partial(handler_for, state), attach_monitoring(state))
        # Started after the imports above, because two threads that import the same packages can deadlock.
        threading.Thread(target=self._start_models, args=(start,), name="octavo-loader", daemon=True).start()
        return state, app

    def _start_models(self, start: Callable[[int | None], None]) -> None:
        try:
            start(self._memory_budget)
            self.loop.call_soon_threadsafe(self._on_started)
        except BaseException as error:
            self.stop(error)

    def _on_started(self) -> None:
        self.model_registry.manager.attach(self.loop)
        entries = self.model_registry.entries
        names = entries[0].names if len(entries) == 1 else [entry.names[0] for entry in entries]
        self._announce_ready(names or ["no model"])
        self.ready.set()

    def _stop(self) -> None:
        super()._stop()
        self.model_registry.manager.stop_loading()
