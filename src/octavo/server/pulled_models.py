"""For `octavo serve` with no model: keeps the served models in step with the Hugging Face cache.

The cache is read when a request needs that, so a model can be used as soon as `octavo pull` has finished.
"""

import asyncio
import logging
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

from octavo.config.server_settings import ServerSettings
from octavo.config.settings import EngineSettings
from octavo.core.errors import StartupError
from octavo.loader.hub_cache import CachedModel, list_models
from octavo.loader.hub_names import DEFAULT_TAG, HubName
from octavo.server.model_configs import ServedModelConfig
from octavo.server.model_loader import ModelLoader, OpenEndedPlan
from octavo.server.model_manager import ModelEntry, ModelRegistry, run_in_daemon_thread

logger = logging.getLogger(__name__)


class PulledModels:
    def __init__(self, registry: ModelRegistry, engine: EngineSettings, server: ServerSettings) -> None:
        self.engine_settings = engine  # for every model
        self.problems: dict[str, str] = {}  # why a model in the cache is not served, by name
        self._manager, self._server_settings = registry.manager, server
        self._seen: dict[tuple[HubName, Path], ModelEntry | None] = {}
        self._lock = asyncio.Lock()

    def start(self, memory_budget: int | None) -> None:
        """In place of `ModelManager.start`. This blocks."""
        self.memory_budget = memory_budget
        cached = self._cached()
        self._plan = OpenEndedPlan(self.engine_settings, memory_budget, len(cached))
        self._manager.budget = self._plan.budget
        for model in cached.values():
            self._add(model, self._check(model, cached))
        if not self._manager.entries:
            logger.info("There is no model to serve yet: fetch one with `octavo pull MODEL`")

    async def refresh(self) -> None:
        self._manager.check_started()
        await asyncio.shield(self._refresh())  # a client that leaves must not abandon a model's check

    async def _refresh(self) -> None:
        async with self._lock:
            cached = await asyncio.to_thread(self._cached)
            for key in self._seen.keys() - cached.keys():  # removed, or updated to another commit
                self.problems.pop(str(key[0]), None)
                if entry := self._seen.pop(key):
                    self._manager.remove(entry)
            for model in [model for key, model in cached.items() if key not in self._seen]:
                self._add(model, await run_in_daemon_thread(partial(self._check, model, cached)))

    def _cached(self) -> dict[tuple[HubName, Path], CachedModel]:
        models = list_models(self.engine_settings.download_dir)
        return {(model.name, model.path): model for model in models if model.format in ("safetensors", "gguf")}

    def _check(
        self, model: CachedModel, cached: dict[tuple[HubName, Path], CachedModel]
    ) -> tuple[ServedModelConfig, ModelLoader] | str:
        """Returns the problem, if the model cannot be served. Other programs put all sorts of models in the cache."""
        name = str(model.name)
        aliases = [str(model.name._replace(tag=DEFAULT_TAG))] * model.is_default
        if Counter(_short_name(other) for other, _ in cached)[short := _short_name(model.name)] == 1:
            aliases.append(short)
        taken = {each for entry in self._manager.entries if not entry.removed for each in entry.names}
        names = (name, *(alias for alias in aliases if alias not in taken))
        server = replace(self._server_settings, served_model_name=names)
        config = ServedModelConfig(replace(self.engine_settings, model=name), server, frozenset(), has_aliases=True)
        try:
            return config, self._plan.make_loader(config)
        except StartupError as error:
            return str(error)
        except Exception:  # one odd download must not keep the others from being served
            logger.exception("%s could not be checked", name)
            return "the server's log has the details"

    def _add(self, model: CachedModel, checked: tuple[ServedModelConfig, ModelLoader] | str) -> None:
        if isinstance(checked, str):
            logger.warning("%s is not served: %s", model.name, checked)
            self.problems[str(model.name)] = checked
        self._seen[model.name, model.path] = None if isinstance(checked, str) else self._manager.add(*checked)


def _short_name(name: HubName) -> str:
    return str(name).rpartition("/")[2]
