"""Starts and stops each model's engine, and plans how several models share one device."""

import gc
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from octavo.backends.capacity import MemoryRequirements, int4_advice
from octavo.config.settings import EngineSettings
from octavo.core.errors import StartupError, raise_startup_errors
from octavo.core.events import StatsListener
from octavo.core.executor import Capacity, DeviceInfo, DeviceUsage, Executor
from octavo.core.io_utils import format_size
from octavo.core.platform import return_free_memory
from octavo.distributed import open_executor
from octavo.distributed.devices import choose_device
from octavo.distributed.loading import estimate_memory, with_head_if_it_fits
from octavo.engine.client import AsyncEngineClient
from octavo.engine.core import EngineCore
from octavo.engine.input_processor import InputProcessor
from octavo.engine.lora import load_lora_modules
from octavo.engine.memory_budget import (
    DeviceMemory,
    MemoryDemand,
    apply_memory_budget,
    divide_kv_memory,
    memory_demand,
)
from octavo.engine.probes import probe
from octavo.engine.startup import (
    ModelAssets,
    ModelInfo,
    check_settings,
    load_model,
    make_input_processor,
    model_info,
    open_model,
    preflight,
)
from octavo.engine.time_slicing import TimeSlicer
from octavo.loader import Checkpoint, open_checkpoint
from octavo.loader.weights import WeightSource
from octavo.metrics.engine import EngineMetrics
from octavo.metrics.log import LoggingStatLogger
from octavo.scheduler.cost_model import CostModel
from octavo.server.model_configs import ServedModelConfig

_GPU_WORKSPACE_MARGIN = 1.5  # on a GPU the workspace is only an estimate until the model loads
_OPEN_ENDED_KV_FRACTION = 1 / 8  # of the budget; the KV cache always holds one full context
_OPTIONAL_SETTINGS = {"max_model_len", "enable_lora", "speculative_config"}  # relaxed for a model that they do not suit
_TOKENIZER_BYTES = 64 << 20  # every model keeps its tokenizer in host memory, loaded or not


class LoadedModel:
    """A running engine, with what a request needs to use it."""

    def __init__(self, input_processor: InputProcessor, engine: EngineCore) -> None:
        self.input_processor, self.engine = input_processor, engine
        self.client = AsyncEngineClient(engine)
        self.device: DeviceInfo = engine.executor.device
        self.capacity: Capacity = engine.executor.capacity
        self.check_health = self.client.check_health  # raises EngineError
        self.usage = engine.executor.usage  # thread-safe


class ModelLoader:
    """Loads a model that has the device to itself. The methods block, and only one runs at a time."""

    pinned = True  # loaded at startup and never unloaded
    memory_bytes = 0  # its share of the memory budget
    # These three are set by the first load at the latest, and survive an unload.
    input_processor: InputProcessor
    capacity: Capacity
    metrics: EngineMetrics
    # The model is described from these, because its files may be replaced or deleted while it runs.
    _checkpoint: Checkpoint
    _modified: float

    def __init__(self, config: ServedModelConfig, backend_settings: EngineSettings) -> None:
        """`backend_settings` differ from the user's in --gpu-memory-utilization, which enforces the memory budget."""
        self.settings = replace(backend_settings, gpu_memory_utilization=config.engine.gpu_memory_utilization)
        self._config, self._backend_settings = config, backend_settings
        self._model: LoadedModel | None = None
        self._info: ModelInfo | None = None
        self._closed = False

    @property
    def needs_reload(self) -> bool:
        """Whether the engine has failed and a new one may replace it. Otherwise /health reports the failure."""
        return False

    def check(self) -> None:
        """Raise if a load is sure to fail."""

    def load(self, listeners: Sequence[StatsListener]) -> LoadedModel:
        model = self._model = self._start_engine()
        model.engine.listeners += [self.metrics, *listeners]
        if not (server := self._config.server).disable_log_stats:
            name = None if self.pinned else self._config.names[0]
            model.engine.listeners.append(LoggingStatLogger(model.device, server.log_stats_interval, name))
        if self._closed:  # the server stopped during the load
            self._stop_engine()
        return model

    def unload(self) -> None:
        """Also cleans up after a failed load."""
        self._stop_engine()
        gc.collect()
        if self.settings.device == "cpu":
            return_free_memory()

    def close(self) -> None:
        """May be called during a load."""
        self._closed = True
        self._stop_engine()

    def usage(self) -> DeviceUsage | None:
        model = self._model
        return model.usage() if model else None

    def describe(self) -> ModelInfo:
        if self._info is None:  # computed on demand, to keep it out of the startup time
            assert self._model
            checkpoint = replace(self._checkpoint, check_files=lambda: None)  # the load has checked them
            device = self._model.device.kind
            requirements = estimate_memory(checkpoint, replace(self.settings, device=device))
            self._info = model_info(checkpoint, self.input_processor, requirements, device, self._modified)
        return self._info

    def _start_engine(self) -> LoadedModel:
        self._checkpoint = open_model(self._backend_settings)
        self._modified = self._checkpoint.folder.stat().st_mtime
        self.input_processor, executor = load_model(self._backend_settings, self._checkpoint)
        try:
            load_lora_modules(self.input_processor.adapters, self._config.server)
            self.capacity = executor.capacity
            self.metrics = EngineMetrics(self._config.names[0], self.settings, executor)
            return LoadedModel(self.input_processor, EngineCore(executor, self._backend_settings))
        except BaseException:
            executor.close()
            raise

    def _stop_engine(self) -> None:
        model, self._model = self._model, None
        if model:
            model.client.close()


@dataclass(frozen=True)
class _SharedDevice:
    time_slicer: TimeSlicer = field(default_factory=TimeSlicer)
    cpu_thread_pools: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _CheckedModel:
    config: ServedModelConfig
    settings: EngineSettings  # as `preflight` adjusted them
    assets: ModelAssets
    requirements: MemoryRequirements
    demand: MemoryDemand


class SharedModelLoader(ModelLoader):
    """Loads a model on demand, within a fixed share of a device that other models use too.

    What is small but slow to rebuild survives an unload: the tokenizer, grammars, LoRA adapters and the cost model.
    """

    pinned = False

    def __init__(self, model: _CheckedModel, kv_bytes: int, memory: DeviceMemory, device: _SharedDevice) -> None:
        self._assets, self._requirements, self._device = model.assets, model.requirements, device
        self._checkpoint, self._modified = model.assets.checkpoint, model.assets.checkpoint.folder.stat().st_mtime
        context = self._checkpoint.config.context
        self.capacity = model.requirements.capacity_within(kv_bytes, model.settings, context)
        self.memory_bytes = model.demand.fixed + kv_bytes
        super().__init__(model.config, memory.limit(model.settings, self.memory_bytes))
        self._make_input_processor()
        self.metrics = EngineMetrics(model.config.names[0], self.settings, self, among_others=True)
        self._cost_model: CostModel | None = None

    @property
    def needs_reload(self) -> bool:
        """A failure on a GPU may have corrupted the CUDA context of every model, so only CPU engines are replaced."""
        model = self._model
        return bool(model and model.engine.failure) and self.settings.device == "cpu"

    def check(self) -> None:
        self._reopen_checkpoint()

    def _start_engine(self) -> LoadedModel:
        time_slicer, executor = self._device.time_slicer, None
        try:
            executor = self._open_executor(self._reopen_checkpoint())
            if self._cost_model is None:
                time_slicer.take()
                self._cost_model = probe(executor, time.monotonic)
            self.capacity = executor.capacity
            if self.capacity.context != self.input_processor.context:  # the measured GPU workspace left less room
                self._make_input_processor()
            engine = EngineCore(executor, self._backend_settings, cost=self._cost_model)
            model = LoadedModel(self.input_processor, engine)
        except BaseException:
            if executor:
                executor.close()
            raise
        finally:
            time_slicer.leave()
        model.client.time_slicer = time_slicer
        return model

    def _reopen_checkpoint(self) -> Checkpoint:
        """The files may have changed since the server started."""
        settings, original = self._backend_settings, self._checkpoint
        if original.folder.parent.name == "snapshots" and original.name != str(original.folder):
            settings = replace(settings, revision=original.folder.name)  # the hub's branch may have new commits
        checkpoint = open_checkpoint(settings)
        if checkpoint.config != original.config:
            raise StartupError("its config.json has changed since the server started: restart the server")
        return checkpoint

    def _open_executor(self, checkpoint: Checkpoint) -> Executor:
        time_slicer = self._device.time_slicer
        if self.settings.device == "cuda":
            # Held for the whole load: another model's steps would disturb memory profiling and graph capture.
            time_slicer.take()
            return open_executor(checkpoint, self._backend_settings)
        from octavo.backends.cpu.executor import shared_thread_pools

        def sliced(weights: WeightSource) -> WeightSource:
            return cast(WeightSource, _TimeSlicedWeights(weights, time_slicer))

        with shared_thread_pools(self._device.cpu_thread_pools):
            drafter = checkpoint.drafter and replace(checkpoint.drafter, weights=sliced(checkpoint.drafter.weights))
            checkpoint = replace(checkpoint, weights=sliced(checkpoint.weights), drafter=drafter)
            return open_executor(checkpoint, self._backend_settings)

    def _make_input_processor(self) -> None:
        self.input_processor = make_input_processor(self._assets, self._backend_settings, self.capacity)
        device = self.settings.device
        self._info = model_info(self._checkpoint, self.input_processor, self._requirements, device, self._modified)


class _TimeSlicedWeights:
    """Packing a weight uses the shared compute threads, so each read first waits for a time slice."""

    def __init__(self, weights: WeightSource, time_slicer: TimeSlicer) -> None:
        self._weights, self._time_slicer = weights, time_slicer

    def __getattr__(self, name: str) -> Any:
        if name in (WeightSource.read.__name__, WeightSource.read_quantized.__name__):
            self._time_slicer.take()
        return getattr(self._weights, name)


@dataclass
class ModelPlan:
    budget: int = 0  # bytes
    loaders: list[ModelLoader] = field(default_factory=list)  # empty if there are problems
    facts: list[str] = field(default_factory=list)  # for the log and --dry-run
    problems: list[str] = field(default_factory=list)


def plan_models(configs: Sequence[ServedModelConfig], budget: int | None, *, download: bool) -> ModelPlan:
    """Make a loader for each model, without loading weights.

    A single model is checked as it loads. Several are all checked here, and all their problems are collected.
    """
    first = configs[0].engine
    if len(configs) == 1:
        return ModelPlan(loaders=[ModelLoader(configs[0], apply_memory_budget(first, budget))])
    device = choose_device(first.device)
    memory = DeviceMemory.of(device)
    plan = ModelPlan(memory.budget(budget, first.gpu_memory_utilization))
    if device == "cpu" and not budget:
        plan.budget -= _TOKENIZER_BYTES * (len(configs) - 1)
    models = []
    for config in configs:
        settings = replace(config.engine, device=device)
        report = preflight(settings, download=download, optional=_OPTIONAL_SETTINGS - config.overridden)
        if report.assets:
            with report.attempt():
                models.append(_check_model(config, report.settings, report.assets, plan.budget))
        plan.facts += [f"{config.names[0]}: {fact}" for fact in report.facts]
        plan.problems += [f"{config.names[0]}: {problem}" for problem in report.problems]
    plan.problems = plan.problems or _lora_problems(models)
    if not plan.problems:
        _divide_budget(plan, models, memory)
    return plan


class OpenEndedPlan:
    """For models that come and go. Each gets its share of the budget without regard to the others."""

    def __init__(self, settings: EngineSettings, budget: int | None, num_models: int) -> None:
        raise_startup_errors(check_settings(settings))
        self._device_name, self._device = choose_device(settings.device), _SharedDevice()
        self._memory = DeviceMemory.of(self._device_name)
        self.budget = self._memory.budget(budget, settings.gpu_memory_utilization)
        if self._device_name == "cpu" and not budget:
            self.budget -= min(_TOKENIZER_BYTES * num_models, self.budget // 4)

    def make_loader(self, config: ServedModelConfig) -> ModelLoader:
        """Raises `StartupError` if the model cannot be served. This blocks."""
        settings = replace(config.engine, device=self._device_name)
        report = preflight(settings, optional=_OPTIONAL_SETTINGS)
        raise_startup_errors(report.problems)
        assert report.assets
        model = _check_model(config, report.settings, report.assets, self.budget)
        kv_bytes = min(max(model.demand.min_kv, int(self.budget * _OPEN_ENDED_KV_FRACTION)), model.demand.max_kv)
        return SharedModelLoader(model, kv_bytes, self._memory, self._device)


def _check_model(
    config: ServedModelConfig, settings: EngineSettings, assets: ModelAssets, budget: int
) -> _CheckedModel:
    if config.server.lora_modules and not settings.enable_lora:
        raise StartupError("--lora-modules does nothing while its adapters are off: add --enable-lora")
    load_lora_modules(assets.adapters, config.server)

    def fit(checkpoint: Checkpoint, settings: EngineSettings) -> _CheckedModel:
        return _fit_model(config, settings, assets._replace(checkpoint=checkpoint), budget)

    return with_head_if_it_fits(fit, assets.checkpoint, settings)


def _fit_model(config: ServedModelConfig, settings: EngineSettings, assets: ModelAssets, budget: int) -> _CheckedModel:
    requirements = estimate_memory(assets.checkpoint, settings)
    if settings.device == "cuda":
        requirements = replace(requirements, workspace=int(requirements.workspace * _GPU_WORKSPACE_MARGIN))
    if (needed := requirements.weights + requirements.workspace) > budget:
        small = estimate_memory(assets.checkpoint, replace(settings, quantization="int4"))
        raise StartupError(
            f"it needs {format_size(needed)} without a KV cache, but the budget is {format_size(budget)}: "
            f"{int4_advice(settings.model, small.weights + small.workspace, budget)}, or raise --memory-budget"
        )
    demand = memory_demand(requirements, settings, assets.checkpoint.config.context, budget)
    return _CheckedModel(config, settings, assets, requirements, demand)


def _lora_problems(models: list[_CheckedModel]) -> list[str]:
    uses = Counter(name for model in models for name in (*set(model.config.names), *model.assets.adapters.loaded))
    problems = [
        f"--lora-modules uses the name {name!r}, which is taken: choose another" for name in uses if uses[name] > 1
    ]
    if models[0].config.server.lora_dir and not any(model.settings.enable_lora for model in models):
        problems.append("--lora-dir does nothing while adapters are off: add --enable-lora, for a model that generates")
    return problems


def _divide_budget(plan: ModelPlan, models: list[_CheckedModel], memory: DeviceMemory) -> None:
    device = _SharedDevice()
    for model, kv_bytes in zip(models, divide_kv_memory([each.demand for each in models], plan.budget), strict=True):
        plan.loaders.append(loader := SharedModelLoader(model, kv_bytes, memory, device))
        plan.facts.append(
            f"{model.config.names[0]}: Uses up to {format_size(loader.memory_bytes)} when loaded, "
            f"with a KV cache of {loader.capacity.tokens} tokens"
        )
    all_fit = sum(loader.memory_bytes for loader in plan.loaders) <= plan.budget
    outcome = "holds all models at once" if all_fit else "does not hold all models at once, so they will be swapped"
    plan.facts.append(f"The memory budget of {format_size(plan.budget)} {outcome}")
