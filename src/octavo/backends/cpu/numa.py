"""Keeps threads and the weights that they read on the same NUMA node.

A parallel loop deals its tasks to the threads in order, and a matmul's tasks read its weights in order. So the threads
are pinned to the nodes in order, and each matmul's bytes are placed on the nodes in the same shares.
"""

from collections import Counter
from itertools import accumulate, pairwise

from octavo.backends.cpu import _native
from octavo.backends.cpu.weights import WeightArena
from octavo.core import platform


def nodes_of_threads(threads: int) -> list[int]:
    """Empty unless the process may use several nodes, and no one of them has a core for every thread."""
    nodes = platform.cores_by_node(platform.allowed_cpus())
    cores = [node for node, own in nodes.items() for _ in own]
    if len(nodes) < 2 or threads <= max(map(len, nodes.values())):
        return []
    return [cores[thread * len(cores) // threads] for thread in range(threads)]


def make_runtime(isa: str, threads: int) -> _native.Runtime:
    cpus = {
        node: [cpu for core in own for cpu in core]
        for node, own in platform.cores_by_node(platform.allowed_cpus()).items()
    }
    return _native.Runtime(isa, threads, [cpus[node] for node in nodes_of_threads(threads)])


def place_weights(arena: WeightArena, threads: int) -> None:
    """Call this before the arena is written to."""
    shares = Counter(nodes_of_threads(threads))
    for memory in arena.regions if shares else ():
        bounds = (len(memory) * count // threads for count in accumulate(shares.values(), initial=0))
        for node, (start, stop) in zip(shares, pairwise(bounds), strict=True):
            _native.prefer_node(memory[start:stop], node)
