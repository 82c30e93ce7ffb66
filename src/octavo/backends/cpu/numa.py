"""Keeps threads and the weights that they read on the same NUMA node.

A parallel loop deals its tasks to the threads in order, and a matmul's tasks read its weights in order. So the threads
are pinned to the nodes in order, and each matmul's bytes are placed on the nodes in the same shares.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from octavo.backends.cpu import _native
from octavo.backends.cpu.weights import WeightArena
from octavo.core import platform


class Node(NamedTuple):
    number: int
    cpus: list[int]  # those that the process may use


def nodes_of_threads(threads: int) -> list[Node]:
    """Empty unless the process may use several nodes, and no one of them has a core for every thread."""
    cores = platform.cores_by_node(platform.allowed_cpus())
    if len(cores) < 2 or threads <= max(map(len, cores.values())):
        return []
    nodes = {number: Node(number, [cpu for core in own for cpu in core]) for number, own in cores.items()}
    of_cores = [nodes[number] for number, own in cores.items() for _ in own]
    return [of_cores[thread * len(of_cores) // threads] for thread in range(threads)]


def place_weights(arena: WeightArena, nodes: Sequence[Node]) -> None:
    """`nodes` are the threads'. Call this before the arena is written to."""
    shares = Counter(node.number for node in nodes)
    for memory in arena.regions if shares else ():
        bounds = (len(memory) * count // len(nodes) for count in accumulate(shares.values(), initial=0))
        for node, (start, stop) in zip(shares, pairwise(bounds), strict=True):
            _native.prefer_node(memory[start:stop], node)
