"""Tensor parallelism: rewrites a program for one rank, so that models need no code for it.

As in Megatron-LM, attention and recurrent layers are split by heads, and an MLP or expert by its intermediate columns
(column parallel). The next matrix is split by its inputs (row parallel), and an `AllReduce` sums the results.
Embeddings and the LM head are split by vocabulary.

The rewrite goes from the last op to the first. A row parallel matrix needs only some columns of its input, so the op
before it computes only those and asks the same of its own operands. An op that cannot, runs whole on every rank.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from octavo.backends.sharded_weights import Indices, ShardedWeights, WeightShard
from octavo.core.batch import Floats
from octavo.loader.weights import WeightSource
from octavo.models.program import (
    AllGather,
    AllReduce,
    Attention,
    BatchedLinear,
    CausalConv1d,
    Concat,
    Embedding,
    GatedDeltaRule,
    GatedLinear,
    Linear,
    LinearAttention,
    MoE,
    Multiply,
    Norm,
    Op,
    Program,
    SelectiveScan,
    Value,
    Weight,
    operands_of,
)


class TPRank(NamedTuple):
    rank: int
    size: int


class Communicator(Protocol):
    """Collective operations between ranks. All ranks must make the same calls in the same order.

    Returned arrays are valid until the next call. Any call raises `EngineError` once a rank is lost.
    """

    @property
    def shard(self) -> TPRank: ...

    @property
    def gpu(self) -> int:
        """The index of this rank's GPU among those visible to the process."""

    def all_reduce_min(self, *numbers: int) -> list[int]:
        """For each number, the smallest that any rank gave."""

    def all_reduce(self, part: Floats) -> Floats:
        """Sum all ranks' parts in rank order, so that the result does not depend on the batch."""

    def gather(self, part: Floats, widths: Sequence[int], *, everywhere: bool) -> list[Floats]:
        """Collect each rank's columns of the same rows: on all ranks if `everywhere`, and otherwise on rank 0."""

    def send(self, rows: Floats) -> None:
        """Start sending a copy to the next pipeline stage."""

    def receive(self, out: Floats) -> None:
        """Wait for the previous pipeline stage's next `send`."""

    def device_group(self, *, nccl: bool) -> Any:
        """A torch.distributed process group for tensors on the device."""


Columns = NDArray[np.intp]

_ALIGNMENTS = (64, 16, 1)  # in columns, best first. Quantized kernels need 64
_FP8_ALIGNMENT = 128


def valid_tp_sizes(program: Program) -> list[int]:
    """The sizes that split every layer's query heads evenly, and that its cache allows."""
    query_heads = math.gcd(*(op.heads.queries for op in program.attentions))
    sizes = (size for size in range(1, query_heads + 1) if query_heads % size == 0)
    return [size for size in sizes if all(spec.can_shard(size) for spec in program.cache_specs)]


def shard_model(program: Program, weights: WeightSource, shard: TPRank) -> tuple[Program, ShardedWeights]:
    """The size must be one of `valid_tp_sizes`."""
    sharder = _Sharder(program, weights, shard)
    ops = [new for group in reversed(list(map(sharder.split, reversed(program.ops)))) for new in group]
    own = ShardedWeights(weights, sharder.shards, f"rank {shard.rank} of {shard.size}")
    return Program.of(ops, program.outputs, program.pooling, program.vocab_size, program.overflows_float16), own


def _partition(width: int, size: int, alignments: tuple[int, ...] = _ALIGNMENTS) -> list[slice]:
    """Split `width` as evenly as possible, at the largest alignment that leaves no rank empty."""
    alignment = next(alignment for alignment in alignments if width // alignment >= size)
    bounds = [width // alignment * rank // size * alignment for rank in range(size)]
    return list(map(slice, bounds, [*bounds[1:], width]))


def _widths(slices: list[slice]) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in slices)


def _runs(columns: Columns) -> list[range]:
    runs = np.split(columns, np.flatnonzero(np.diff(columns) != 1) + 1)
    return [range(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]


class _Sharder:
    def __init__(self, program: Program, weights: WeightSource, shard: TPRank) -> None:
        self._program, self._weights = program, weights
        self._rank, self._size = shard
        self._producers = {op.out: op for op in program.ops}
        self._num_readers = Counter(value for op in program.ops for value in set(operands_of(op)))
        self._linear_attention_inputs = {op.x for op in program.ops if isinstance(op, LinearAttention)}
        self._wanted: dict[Value, tuple[Value, Columns]] = {}  # the value that replaces it, and the columns in that
        self._slices: list[Op] = []  # cut the current op's operands out of whole values
        self.shards: dict[str, WeightShard] = {}

    def split(self, op: Op) -> list[Op]:
        """The ops that take its place. Its readers must have been split already."""
        self._slices = []
        ops = [self._some_columns(op, *self._wanted[op.out])] if op.out in self._wanted else self._all_columns(op)
        return self._slices + ops

    def _all_columns(self, op: Op) -> list[Op]:
        match op:
            case Embedding():
                tokens, part = _partition(self._program.vocab_size, self._size)[self._rank], Value(op.out.width)
                own = replace(op, out=part, table=self._shard_weight(op.table, 0, tokens))
                return [own, AllReduce(op.out, part, vocab_range=range(tokens.start, tokens.stop))]
            case MoE():
                return self._moe(op)
            case Linear() if (columns := self._own_inputs(op)) is not None:
                return self._row_parallel(op, columns)
            case Linear() if op.out is self._program.output and not self._program.pooling:
                return self._gathered_column_parallel(op)
            case _ if self._has_heads(op.out) and self._can_compute(op, heads := self._own_heads(op.out.width)):
                part = Value(len(heads))
                return [
                    self._some_columns(op, part, heads),
                    AllGather(op.out, part, widths=(part.width,) * self._size),
                ]
        return [op]

    def _has_heads(self, value: Value) -> bool:
        """Whether the value comes from heads or channels that the ranks can share equally."""
        match op := self._producers[value]:
            case Attention():
                return True
            case LinearAttention():
                keys = op.heads.keys
                return op.heads.values % self._size == 0 and (keys % self._size == 0 or self._size % keys == 0)
            case CausalConv1d():
                # One that feeds linear attention is split as that op's heads are, or not at all.
                return value.width % self._size == 0 and value not in self._linear_attention_inputs
            case BatchedLinear():
                return self._has_heads(op.x)
            case Multiply() | Norm():
                return op.residual is None and self._has_heads(op.x)
        return False

    def _own_heads(self, count: int, size: int = 1, offset: int = 0) -> Columns:
        """This rank's columns of `count` heads that start at `offset`. With fewer heads than ranks, it has a copy."""
        first = self._rank * count // self._size
        return offset + np.arange(first * size, (first + max(count // self._size, 1)) * size)

    def _own_inputs(self, op: Linear) -> Columns | None:
        """The columns of x that this rank multiplies, if the op can be row parallel."""
        if len(op.weights) > 1 or op.activation or op.softcap or self._num_readers[op.x] > 1:
            return None
        producer = self._producers[op.x]
        if isinstance(producer, GatedLinear) or (isinstance(producer, Linear) and producer.activation):
            return self._intermediate_columns(op.weights[0])
        return self._own_heads(op.x.width) if self._has_heads(op.x) else None

    def _take(self, value: Value, columns: Columns) -> Value:
        """A value with only these columns."""
        if np.array_equal(columns, np.arange(value.width)):
            return value
        part = Value(len(columns))
        if self._num_readers[value] == 1 and self._can_compute(self._producers[value], columns):
            self._wanted[value] = part, columns
        else:
            runs = tuple(_runs(columns))
            self._slices.append(Concat(part, (value,) * len(runs), runs))
        return part

    def _can_compute(self, op: Op, columns: Columns) -> bool:
        """Whether `_some_columns` can give these columns of the op's result."""
        own_heads = np.array_equal(columns, self._own_heads(op.out.width))
        match op:
            case Linear() | Multiply():
                return op.residual is None
            case Attention() | LinearAttention():
                return own_heads and self._has_heads(op.out)
            case Norm():
                return own_heads and op.residual is None and op.groups % self._size == 0
            case BatchedLinear():
                return own_heads and len(op.weights) % self._size == 0
        return isinstance(op, GatedLinear | CausalConv1d | Concat)

    def _some_columns(self, op: Op, out: Value, columns: Columns) -> Op:
        def rows(weight: Weight) -> Weight:
            return self._shard_weight(weight, 0, columns)

        match op:
            case Linear():
                return self._column_parallel(op, out, columns)
            case GatedLinear():
                return replace(op, out=out, gate=rows(op.gate), up=rows(op.up))
            case Attention():
                return self._attention(op, out)
            case LinearAttention():
                return self._linear_attention(op, out)
            case CausalConv1d():
                return replace(
                    op, out=out, x=self._take(op.x, columns), weight=rows(op.weight), bias=op.bias and rows(op.bias)
                )
            case Multiply():
                factor = op.factor
                if isinstance(factor, Value) and factor.width > 1:
                    factor = self._take(factor, columns)
                return replace(op, out=out, x=self._take(op.x, columns), factor=factor)
            case Norm():
                weight = rows(op.weight) if op.weight.shape == (op.x.width,) else op.weight
                return replace(op, out=out, x=self._take(op.x, columns), weight=weight, groups=op.groups // self._size)
            case BatchedLinear():
                weights = tuple(op.weights[head] for head in self._own_heads(len(op.weights)))
                return BatchedLinear(out, self._take(op.x, self._own_heads(op.x.width)), weights)
        assert isinstance(op, Concat)
        return self._concat(op, out, columns)

    def _attention(self, op: Attention, out: Value) -> Attention:
        queries, kv, size = op.heads.queries, op.heads.kv, op.heads.size
        kv_starts = range(queries * size, op.qkv.width, kv * size)  # of any keys and values
        columns = np.concatenate([self._own_heads(queries, size), *(self._own_heads(kv, size, at) for at in kv_starts)])
        heads = replace(op.heads, queries=queries // self._size, kv=max(kv // self._size, 1))
        sinks = op.sinks and self._shard_weight(op.sinks, 0, self._own_heads(queries))
        bias = op.position_bias and self._shard_weight(op.position_bias, 1, self._own_heads(queries))
        return replace(op, out=out, qkv=self._take(op.qkv, columns), heads=heads, sinks=sinks, position_bias=bias)

    def _linear_attention(self, op: LinearAttention, out: Value) -> LinearAttention:
        heads = op.heads
        keys, values = (heads.keys, heads.key_size), (heads.values, heads.value_size)
        parts = (keys, keys, values) if isinstance(op, GatedDeltaRule) else (values, keys, keys)
        starts = np.cumsum([0, *(count * size for count, size in parts[:-1])])
        x = np.concatenate([self._own_heads(*part, start) for part, start in zip(parts, starts, strict=True)])
        gates = np.concatenate([self._own_heads(heads.values, 1, at) for at in range(0, op.gates.width, heads.values)])
        own = self._own_heads(heads.values)
        if isinstance(op, SelectiveScan):
            op = replace(op, skip=self._shard_weight(op.skip, 0, own))
        return replace(
            op,
            out=out,
            x=self._take(op.x, x),
            gates=self._take(op.gates, gates),
            heads=replace(heads, keys=max(heads.keys // self._size, 1), values=len(own)),
            a_log=self._shard_weight(op.a_log, 0, own),
            dt_bias=self._shard_weight(op.dt_bias, 0, own),
        )

    def _concat(self, op: Concat, out: Value, columns: Columns) -> Concat:
        ends = np.cumsum([len(run) for run in op.columns])
        runs = [
            (value, run)
            for value, whole, end in zip(op.parts, op.columns, ends, strict=True)
            for run in _runs(columns[(end - len(whole) <= columns) & (columns < end)] - end + whole.stop)
        ]
        needed = {
            value: np.unique([column for each, run in runs if each is value for column in run]) for value in dict(runs)
        }
        parts = {value: self._take(value, own) for value, own in needed.items()}
        starts = (int(np.searchsorted(needed[value], run.start)) for value, run in runs)
        own_runs = tuple(range(start, start + len(run)) for start, (_, run) in zip(starts, runs, strict=True))
        return Concat(out, tuple(parts[value] for value, _ in runs), own_runs)

    def _column_parallel(self, op: Linear, out: Value, columns: Columns) -> Linear:
        """The columns must keep the order of the op's weights, and take some of each."""
        bounds = pairwise(np.cumsum([0, *(weight.shape[0] for weight in op.weights)]))
        rows = [columns[(start <= columns) & (columns < stop)] - start for start, stop in bounds]
        weights = tuple(self._shard_weight(weight, 0, own) for weight, own in zip(op.weights, rows, strict=True))
        biases = tuple(self._shard_weight(bias, 0, own) for bias, own in zip(op.biases, rows, strict=False))
        return replace(op, out=out, weights=weights, biases=biases, residual=None)

    def _gathered_column_parallel(self, op: Linear) -> list[Op]:
        slices = _partition(op.out.width, self._size)
        columns = np.arange(op.out.width)[slices[self._rank]]
        part = Value(len(columns))
        return [self._column_parallel(op, part, columns), AllGather(op.out, part, op.residual, _widths(slices))]

    def _row_parallel(self, op: Linear, columns: Columns) -> list[Op]:
        (weight,) = op.weights
        quant_format = self._weights.quant_format(weight.name)
        if quant_format and quant_format.order and self._has_heads(op.x):
            # With act-order, each quantization group has inputs from the heads of all ranks.
            return self._gathered_column_parallel(op)
        part, biases = Value(op.out.width), op.biases if self._rank == 0 else ()
        return [
            Linear(part, self._take(op.x, columns), (self._shard_weight(weight, 1, columns),), biases, None),
            AllReduce(op.out, part, op.residual),
        ]

    def _moe(self, op: MoE) -> list[Op]:
        """Each rank has a part of every expert, so all have the same work whichever experts are chosen."""
        columns, part = [self._intermediate_columns(down) for down in op.downs], Value(op.out.width)

        def shard(weights: tuple[Weight, ...], axis: int = 0) -> tuple[Weight, ...]:
            return tuple(self._shard_weight(weight, axis, own) for weight, own in zip(weights, columns, strict=False))

        own = replace(op, out=part, gates=shard(op.gates), ups=shard(op.ups), downs=shard(op.downs, 1), residual=None)
        own = replace(own, gate_biases=shard(op.gate_biases), up_biases=shard(op.up_biases))
        return [replace(own, down_biases=()) if self._rank else own, AllReduce(op.out, part, op.residual)]

    def _intermediate_columns(self, down: Weight) -> Columns:
        """An MLP's intermediate columns can be in any order, so with act-order a rank takes those stored together."""
        quant_format = self._weights.quant_format(down.name)
        alignments = (_FP8_ALIGNMENT, *_ALIGNMENTS) if quant_format and quant_format.kind == "e4m3" else _ALIGNMENTS
        order = (
            np.arange(down.shape[1]) if quant_format is None or quant_format.columns is None else quant_format.columns
        )
        return order[_partition(down.shape[1], self._size, alignments)[self._rank]].astype(np.intp)

    def _shard_weight(self, weight: Weight, axis: int, indices: Indices) -> Weight:
        if not isinstance(indices, slice) and (np.diff(indices) == 1).all():  # a slice can be read by itself
            indices = slice(int(indices[0]), int(indices[-1]) + 1)
        shard = self.shards[weight.name] = WeightShard(weight.shape, axis, indices)
        return Weight(weight.name, (*weight.shape[:axis], len(shard.indices), *weight.shape[axis + 1 :]))
