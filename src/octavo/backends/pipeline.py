"""Pipeline parallelism: cuts a program into stages of consecutive ops, so that models need no code for it.

A stage starts with a `Receive` for each value that crosses the cut before it, and ends with a `Send` for each that
crosses the cut after it. Values cross in float32 and the other ops are unchanged, so the results are the same bits.
"""

import math
from collections import defaultdict
from dataclasses import replace
from itertools import accumulate, pairwise

from octavo.models.program import (
    Attention,
    Embedding,
    Features,
    Norm,
    Op,
    Outputs,
    Program,
    Receive,
    Recurrent,
    Send,
    Value,
    operands_of,
    weights_of,
)

_Cuts = dict[int, tuple[Value, ...]]  # the index of a stage's first op, and the values that cross before it


def stage_of_rank(rank: int, size: int) -> int:
    """Rank 0 runs the last stage, so that logits and sampling stay in the engine's process."""
    return (rank - 1) % size


def max_stages(program: Program) -> int:
    return 1 + len(_by_layer(program, _possible_cuts(program)))


def split_stages(program: Program, count: int) -> list[Program]:
    """`count` must be at most `max_stages`."""
    if count == 1:
        return [program]
    cuts = _possible_cuts(program)
    stages = []
    for start, stop in pairwise([0, *_balanced_cuts(program, cuts, count), len(program.body)]):
        body = (*map(Receive, cuts.get(start, ())), *_renumber_layers(program.body[start:stop]))
        if sends := tuple(Send(Value(0), value) for value in cuts.get(stop, ())):
            no_output: Outputs = {"hidden_states": sends[-1].out}
            stages.append(replace(program, body=body + sends, tail_operands=(), tail=(), outputs=no_output))
        else:
            stages.append(replace(program, body=body))
    return stages


def _possible_cuts(program: Program) -> _Cuts:
    """Where only the residual stream crosses, and any embeddings that later layers read."""
    last_reader = {value: index for index, op in enumerate(program.ops) for value in operands_of(op)}
    last_kv_reader = {op.layer: index for index, op in enumerate(program.body) if isinstance(op, Attention)}
    cuts: _Cuts = {}
    live: list[Op] = []
    kv_read_until = 0
    for index, op in enumerate(program.body[:-1]):
        live = [each for each in (*live, op) if last_reader.get(each.out, 0) > index]
        if isinstance(op, Attention):  # layers that share keys and values stay together
            kv_read_until = max(kv_read_until, last_kv_reader[op.layer])
        computed = [each for each in live if not _embeds(each)]
        # A norm that is parted from its matmuls could not be fused, and would round differently.
        if (
            len(computed) == 1
            and kv_read_until <= index
            and not (isinstance(computed[0], Norm) and computed[0].fusable)
        ):
            cuts[index + 1] = tuple(each.out for each in live)
    return cuts


def _embeds(op: Op) -> bool:
    return isinstance(op, Embedding) or (isinstance(op, Features) and not op.adds)


def _by_layer(program: Program, cuts: _Cuts) -> list[list[int]]:
    """The cuts between each two ops that mix tokens. With at most one from each list, every stage has a layer."""
    mixed = list(accumulate((op.mixes_tokens for op in program.body), initial=0))
    layers: dict[int, list[int]] = defaultdict(list)
    for cut in cuts:
        if 0 < mixed[cut] < mixed[-1]:
            layers[mixed[cut]].append(cut)
    return list(layers.values())


def _balanced_cuts(program: Program, cuts: _Cuts, count: int) -> list[int]:
    """The slowest stage sets the pace, so each gets an equal part of the weights that are multiplied."""
    sizes = (0 if isinstance(op, Embedding) else sum(math.prod(w.shape) for w in weights_of(op)) for op in program.ops)
    before = list(accumulate(sizes, initial=0))
    layers, chosen, done = _by_layer(program, cuts), [], 0
    for remaining in range(count, 1, -1):
        target = done + (before[-1] - done) / remaining
        usable = layers[: len(layers) - (remaining - 2)]  # the later cuts need a layer each
        _, layer, cut = min((abs(before[cut] - target), n, cut) for n, each in enumerate(usable) for cut in each)
        chosen.append(cut)
        layers, done = layers[layer + 1 :], before[cut]
    return chosen


def _renumber_layers(ops: tuple[Op, ...]) -> list[Op]:
    """A stage counts its own layers from 0."""
    attention = min((op.layer for op in ops if isinstance(op, Attention)), default=0)
    recurrent = min((op.layer for op in ops if isinstance(op, Recurrent)), default=0)
    return [
        replace(op, layer=op.layer - (attention if isinstance(op, Attention) else recurrent))
        if isinstance(op, Attention | Recurrent)
        else op
        for op in ops
    ]
