"""Divides a host's CPUs between ranks or replicas, and reads vLLM's environment variables for placement."""

import logging
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TypeVar

from octavo.config.settings import EngineSettings
from octavo.core import platform
from octavo.core.errors import StartupError

logger = logging.getLogger(__name__)

BIND_VARIABLE = "VLLM_CPU_OMP_THREADS_BIND"
_CPU_LIST = re.compile(r"\d{1,4}(-\d{1,4})?(,\d{1,4}(-\d{1,4})?)*")
_Item = TypeVar("_Item")


def apply_cpu_env(settings: EngineSettings) -> EngineSettings:
    """A variable applies only if no flag decides the same thing."""
    sized = settings.kv_cache_memory_bytes or settings.num_gpu_blocks_override
    if (gibibytes := _number_from_env("VLLM_CPU_KVCACHE_SPACE")) and not sized:
        logger.info("VLLM_CPU_KVCACHE_SPACE sets the KV cache to %g GiB", gibibytes)
        settings = replace(settings, kv_cache_memory_bytes=int(gibibytes * 2**30))
    local_ranks = settings.world_size // settings.nnodes
    if not settings.threads and (threads := threads_per_rank_from_env(local_ranks)):
        settings = replace(settings, threads=threads)
    return settings


def bound_cpus_from_env(ranks: int) -> list[list[int]] | None:
    """The CPUs that VLLM_CPU_OMP_THREADS_BIND lists for each of this host's ranks, if it lists any."""
    value = os.environ.get(BIND_VARIABLE, "").replace(" ", "").lower()
    if value in ("", "auto", "all", "nobind"):
        return None
    if len(lists := value.split("|")) != ranks or not all(map(_CPU_LIST.fullmatch, lists)):
        wanted = "one list of cores such as 0-15,32" if ranks == 1 else f"{ranks} lists of cores such as 0-15|16-31"
        raise StartupError(f"{BIND_VARIABLE} must be {wanted}, not {value!r}")
    return [_parse_cpu_list(text) for text in lists]


def _parse_cpu_list(text: str) -> list[int]:
    ranges = [[int(end) for end in item.split("-")] for item in text.split(",")]
    return sorted({cpu for ends in ranges for cpu in range(min(ends), max(ends) + 1)})


def threads_per_rank_from_env(ranks: int) -> int | None:
    if bound := bound_cpus_from_env(ranks):
        if ranks == 1:
            logger.info("%s gives %d threads, which are not pinned (taskset does that)", BIND_VARIABLE, len(bound[0]))
        return len(bound[0])
    if reserved := int(_number_from_env("VLLM_CPU_NUM_OF_RESERVED_CPU")):
        return max((platform.usable_cores() - reserved) // ranks, 1)
    return None


def threads_per_rank(ranks: int) -> int:
    """The default. It follows a cgroup's CPU quota, which may be less than the affinity mask."""
    return threads_per_rank_from_env(ranks) or max(platform.usable_cores() // ranks, 1)


def host_ip_from_env() -> str | None:
    """The address at which other hosts reach this one."""
    return os.environ.get("VLLM_HOST_IP", "").strip() or None


def _number_from_env(name: str) -> float:
    text = os.environ.get(name, "").strip() or "0"
    if not re.fullmatch(r"\d{1,9}(\.\d+)?", text):
        raise StartupError(f"{name} must be a number, not {text!r}: fix or unset it")
    return float(text)


def partition_cpus(allowed: Collection[int], parts: int) -> list[tuple[int, ...]]:
    """Each part is whole cores of one NUMA node, where its memory is then allocated too, or else whole nodes."""
    if not (nodes := list(platform.cores_by_node(allowed).values())):
        return [()] * parts
    if parts < len(nodes):
        return [tuple(cpu for node in group for core in node for cpu in core) for group in split(nodes, parts)]
    if parts > sum(map(len, nodes)):  # too few cores, so their hardware threads are split too
        nodes = [[[cpu] for core in node for cpu in core] for node in nodes]
    counts = [0] * len(nodes)
    for _ in range(parts):  # each goes to the node where it gets the most cores
        counts[max(range(len(nodes)), key=lambda index: len(nodes[index]) / (counts[index] + 1))] += 1
    return [
        tuple(cpu for core in cores for cpu in core)
        for node, count in zip(nodes, counts, strict=True)
        for cores in split(node, count)
    ]


def split(items: Sequence[_Item], parts: int) -> list[Sequence[_Item]]:
    """Slices of nearly equal length. If there are too few items, some are in several slices."""
    starts = [len(items) * part // parts for part in range(parts)]
    return [items[start : max(len(items) * (part + 1) // parts, start + 1)] for part, start in enumerate(starts)]
