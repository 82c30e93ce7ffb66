"""The CPU cores and memory that this process may use. All Linux-specific code is here."""

import ctypes
import math
import os
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_ROOT = Path("/")
_TOPOLOGY = Path("/sys/devices/system/cpu")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def usable_cores(root: Path = _ROOT) -> int:
    """The CPUs in the affinity mask (above eight, only physical cores), limited by the cgroups' CPU quotas."""
    cpus = allowed_cpus() or range(os.cpu_count() or 1)
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    # Hyperthreads add no compute, but they help a few cores to saturate memory bandwidth.
    physical = len({_read(root / topology.format(cpu)) or cpu for cpu in cpus})
    return min(max(physical, min(len(cpus), 8)), math.ceil(usable_cpu_time(root)))


def usable_cpu_time(root: Path = _ROOT) -> float:
    """The most CPU seconds that the process can get in a second."""
    most = float(len(allowed_cpus()) or os.cpu_count() or 1)
    for folder in _cgroup_folders(root, "cpu"):
        limit = (
            _read(folder / "cpu.max") or f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        )
        quota, _, period = limit.partition(" ")
        if quota.isdigit() and period.isdigit():
            most = min(most, int(quota) / int(period))
    return most


def for_each_chunk(work: Callable[[slice], object], length: int, step: int) -> None:
    """For loading: divides `length` rows between a few threads. `work` must mostly release the GIL, as numpy does."""
    chunks = [slice(start, start + step) for start in range(0, length, step)]
    if len(chunks) <= 1:
        work(slice(None))
        return
    with ThreadPoolExecutor(min(usable_cores(), 8), "octavo-loader") as pool:
        list(pool.map(work, chunks))


def allowed_cpus() -> set[int]:
    """Empty where processes cannot be pinned."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()


def cores_by_node(allowed: Collection[int]) -> dict[int, list[list[int]]]:
    """For each NUMA node: its cores, each as a list of hardware threads."""
    nodes: dict[int, dict[str, list[int]]] = {}
    for cpu in sorted(allowed):
        folder = _TOPOLOGY / f"cpu{cpu}"
        node = next((int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")), 0)
        nodes.setdefault(node, {}).setdefault(_read(folder / "topology/thread_siblings_list") or str(cpu), []).append(
            cpu
        )
    return {node: list(cores.values()) for node, cores in nodes.items()}


def cache_root() -> Path:
    home = os.environ.get("VLLM_CACHE_ROOT") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("OCTAVO_CACHE_DIR") or Path(home, "octavo")))


def processor_name() -> str:
    """What identifies the first processor's model. A virtual machine may give several models one name."""
    first = _read(_ROOT / "proc/cpuinfo").partition("\n\n")[0].splitlines()
    return " ".join(line for line in first if line.startswith(("vendor_id", "cpu family", "model", "CPU ")))


def usable_memory(root: Path = _ROOT) -> int:
    """In bytes: the machine's memory, or the tightest limit of the process's cgroups."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for folder in _cgroup_folders(root, "memory"):
        limits = (_read(folder / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes"))
        memory = min([memory, *(int(limit) for limit in limits if limit.isdigit())])
    return memory


def keep_heaps_small() -> None:
    """By default glibc keeps up to 64 MB of freed memory for each thread, such as old request bodies."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, 4 << 20)
        set_option(_M_TRIM_THRESHOLD, 8 << 20)


def return_free_memory() -> None:
    """glibc keeps freed memory for later, where it still counts against the process."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """The process's cgroup and all above it, in versions 1 and 2. In a container only the top may be there."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / level for level in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
