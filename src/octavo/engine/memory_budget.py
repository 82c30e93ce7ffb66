"""Divides one memory budget between models. A model's share is fixed, so its context length never changes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from octavo.backends.capacity import MemoryRequirements, least_cache_bytes
from octavo.config.settings import EngineSettings
from octavo.core.errors import StartupError
from octavo.core.io_utils import format_size
from octavo.distributed.devices import choose_device
from octavo.distributed.loading import device_memory

_SWAPPED_KV_FRACTION = 0.25  # of a model's weights and workspace; the KV cache always holds one full context


@dataclass(frozen=True, slots=True)
class DeviceMemory:
    """All values are in bytes."""

    total: int
    free: int
    reserved: int  # the backend subtracts this from its limit, for the runtime itself

    @staticmethod
    def of(device: str) -> "DeviceMemory":
        return DeviceMemory(*device_memory(device))

    def budget(self, requested: int | None, utilization: float) -> int:
        usable = self.free - self.reserved
        if requested and requested > usable:
            raise StartupError(
                f"--memory-budget is {format_size(requested)}, but only {format_size(usable)} can be used here: "
                "lower it, or leave it out"
            )
        return requested or min(int(self.total * utilization), self.free) - self.reserved

    def limit(self, settings: EngineSettings, share: int) -> EngineSettings:
        """Settings with which the backend sizes its KV cache to stay within `share` bytes in all."""
        return replace(settings, gpu_memory_utilization=min((share + self.reserved + 1) / self.total, 1.0))


def apply_memory_budget(settings: EngineSettings, budget: int | None) -> EngineSettings:
    """For a model that has the device to itself."""
    if budget is None:
        return settings
    memory = DeviceMemory.of(choose_device(settings.device))
    return memory.limit(settings, memory.budget(budget, settings.gpu_memory_utilization))


@dataclass(frozen=True, slots=True)
class MemoryDemand:
    """All values are in bytes."""

    fixed: int  # weights and workspace
    min_kv: int  # enough for its longest request
    max_kv: int  # the most that it could use


def memory_demand(
    requirements: MemoryRequirements, settings: EngineSettings, model_context: int, budget: int
) -> MemoryDemand:
    """Raises StartupError unless the model fits the budget by itself."""
    fixed = requirements.weights + requirements.workspace
    if fixed + requirements.block_bytes * len(requirements.windows) > budget:
        raise StartupError(
            f"it needs {format_size(fixed)} without a KV cache, but the budget is {format_size(budget)}: raise "
            "--memory-budget, or use --quantization int4 or a smaller model"
        )
    try:
        alone = requirements.capacity_within(budget - fixed, settings, model_context)
    except StartupError as error:
        raise StartupError(str(error).replace("--gpu-memory-utilization", "--memory-budget")) from None
    min_kv = min(least_cache_bytes(requirements, alone), budget - fixed)
    max_kv = max(requirements.cache_bytes(alone), min_kv)
    if settings.kv_cache_memory_bytes or settings.num_gpu_blocks_override:
        min_kv = max_kv = requirements.cache_bytes(alone)
    elif alone.whole_prompts:  # an encoder frees its blocks after every step
        step_blocks = (alone.rows // alone.block_size + alone.sequences) * len(alone.windows)
        min_kv = max_kv = min(max_kv, max(min_kv, step_blocks * requirements.block_bytes))
    return MemoryDemand(fixed, min_kv, max_kv)


def divide_kv_memory(demands: Sequence[MemoryDemand], budget: int) -> list[int]:
    """The bytes of KV cache for each model. If all fit together, they share the spare memory equally."""
    kv_sizes = [demand.min_kv for demand in demands]
    spare = budget - sum(demand.fixed + demand.min_kv for demand in demands)
    if spare < 0:
        return _divide_for_swapping(demands, budget)
    smallest_first = sorted(range(len(demands)), key=lambda index: demands[index].max_kv - demands[index].min_kv)
    for done, index in enumerate(smallest_first):
        more = min(demands[index].max_kv - demands[index].min_kv, spare // (len(demands) - done))
        kv_sizes[index] += more
        spare -= more
    return kv_sizes


def _divide_for_swapping(demands: Sequence[MemoryDemand], budget: int) -> list[int]:
    kv_sizes = [min(max(demand.min_kv, int(demand.fixed * _SWAPPED_KV_FRACTION)), demand.max_kv) for demand in demands]
    shares = [demand.fixed + kv_size for demand, kv_size in zip(demands, kv_sizes, strict=True)]
    # A model that leaves no room for any other gets all the memory.
    return [
        kv_size if shares[index] + min(shares[:index] + shares[index + 1 :]) <= budget else demand.max_kv
        for index, (demand, kv_size) in enumerate(zip(demands, kv_sizes, strict=True))
    ]
