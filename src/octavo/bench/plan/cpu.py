"""A model's footprint on CPU."""

from dataclasses import replace

from octavo.backends.cpu import needs, platform
from octavo.backends.cpu.executor import _LEAST_IDLE_BYTES
from octavo.bench.plan.footprint import Footprint, fit
from octavo.bench.plan.outline import Outline
from octavo.core.settings import EngineSettings
from octavo.executors.variables import threads_of_each, with_cpu_variables


def cpu_footprint(outline: Outline, settings: EngineSettings, memory: int | None, sharers: int) -> Footprint:
    """`memory` is that of another machine. `sharers` are the replicas and ranks that divide the machine."""
    threads = settings.threads or threads_of_each(sharers) or max(platform.usable_cores() // sharers, 1)
    settings, (here, _, reserve) = with_cpu_variables(replace(settings, threads=threads)), needs.memory()
    found = needs.needs(outline.program, outline.weights, settings, outline.config.context)
    if memory:
        found = replace(found, idle_bytes=max(_LEAST_IDLE_BYTES, memory // 10))
    allowed = int((memory or here) * settings.gpu_memory_utilization / sharers)
    capacity = fit(found, settings, outline.config.context, allowed - reserve)
    return Footprint(f"CPU, {threads} thread{'s' * (threads > 1)}", memory or here, found, reserve, capacity)
