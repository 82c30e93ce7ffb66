"""Assigns a buffer to each value, and records the ops on those buffers in a native program."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field
from functools import partial
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from octavo.backends.capacity import KVCacheLayout
from octavo.backends.cpu import _native
from octavo.backends.cpu.fusion import FusedMoE, FusedOp, KeepLogitRows, Matmul, final_ops, reads
from octavo.backends.cpu.weights import WeightArena, padded
from octavo.backends.sharding import Communicator
from octavo.core.batch import Floats, Ints
from octavo.core.platform import for_each_chunk
from octavo.loader.weights import WeightSource
from octavo.models.family import EMBEDDING
from octavo.models.program import (
    Activation,
    AllGather,
    AllReduce,
    Attention,
    CacheSpec,
    CausalConv1d,
    Clamp,
    Collective,
    Concat,
    Embedding,
    Features,
    LayerNorm,
    LinearAttention,
    Multiply,
    Norm,
    Program,
    Receive,
    Recurrent,
    RotaryEmbedding,
    SelectiveScan,
    Send,
    Value,
    Weight,
    weights_of,
)


class CpuCollectives:
    """Runs the ops between ranks on the CPU's buffers, as callbacks from the native program."""

    def __init__(self, program: Program, ranks: Communicator) -> None:
        self.ranks, self.vocab_size, self._vocab_range = ranks, program.vocab_size, program.vocab_range
        self._output = program.output
        self._other_rank = np.zeros(0, np.bool_)  # for each row of the step: whether another rank has its token

    def local_token_ids(self, tokens: Ints) -> Ints:
        """Start a step. Map token ids to rows of this rank's embedding, and other ranks' tokens to row 0."""
        self._other_rank = (tokens < self._vocab_range.start) | (tokens >= self._vocab_range.stop)
        return np.where(self._other_rank, np.int32(0), tokens - np.int32(self._vocab_range.start))

    def bind(self, op: Collective | Send | Receive, buffers: dict[Value, Floats]) -> Callable[[int], None]:
        """Return the op's callback, which takes the number of rows."""
        if isinstance(op, Send | Receive):
            transfer, value = (self.ranks.send, op.x) if isinstance(op, Send) else (self.ranks.receive, op.out)
            columns = buffers[value][:, : value.width]
            return lambda rows: transfer(columns[:rows])
        out, x = buffers[op.out][:, : op.out.width], buffers[op.x][:, : op.x.width]
        residual = buffers[op.residual][:, : op.out.width] if op.residual else None
        if isinstance(op, AllGather):
            return partial(self._all_gather, op, out, x, residual)
        assert isinstance(op, AllReduce)
        return partial(self._all_reduce, op, out, x, residual)

    def _all_reduce(self, op: AllReduce, out: Floats, x: Floats, residual: Floats | None, rows: int) -> None:
        if op.vocab_range:
            x[:rows][self._other_rank] = 0
        _store(out[:rows], self.ranks.all_reduce(x[:rows]), None if residual is None else residual[:rows])

    def _all_gather(self, op: AllGather, out: Floats, x: Floats, residual: Floats | None, rows: int) -> None:
        parts = self.ranks.gather(x[:rows], op.widths, everywhere=op.out is not self._output)
        for part, end in zip(parts, accumulate(op.widths), strict=False):
            columns = np.s_[:rows, end - part.shape[1] : end]
            _store(out[columns], part, None if residual is None else residual[columns])


def _store(out: Floats, values: Floats, residual: Floats | None) -> None:
    if residual is None:
        out[:] = values
    else:
        np.add(residual, values, out=out)


_NO_WINDOW = 1 << 30
_COPY_CHUNK_BYTES = 16 << 20
_READ_AHEAD_BYTES = 128 << 10  # what Linux reads at a page fault, unless it is set to more


def stays_mapped(weights: WeightSource, table: Weight) -> bool:
    """A step reads only its tokens' rows of such a table, so the other rows need no memory."""
    return table.name == EMBEDDING and weights.embedding_stays_mapped


def _read_ahead(weights: WeightSource, table: Weight) -> None:
    """Brings a mapped table into the system's file cache, or the first requests would wait for the disk.

    It uses a mapping of its own, so that the pages do not stay in the process's resident memory.
    """
    mapped = weights.read(table.name, table.shape).data
    mapped.ravel()[:: _READ_AHEAD_BYTES // mapped.itemsize].copy()


def source_of(
    weights: WeightSource, weight: Weight, *, keep_quantized: bool = False, copy: bool = False
) -> _native.Source:
    """Act-order weights are dequantized, unless `keep_quantized` is set.

    A weight that is read during steps needs a `copy`, if its file may be rewritten while the model is served.
    """
    quant_format, words, scale = weights.quant_format(weight.name), None, 1.0
    if quant_format and (keep_quantized or not quant_format.order):
        codes = weights.read_quantized(weight.name)
        data, words, scale = codes.codes, codes.words, codes.scale
        kind = _native.Type[quant_format.kind if quant_format.kind in ("e4m3", "e2m1") else "codes"]
    else:
        tensor = weights.read(weight.name, weight.shape)
        data, kind = tensor.data, _native.Type[tensor.dtype]
    if copy:
        stored, data = data, _native.allocate(data.nbytes).view(data.dtype).reshape(weight.shape)
        # The first touch of new memory takes longer than the copy, and threads can share it.
        rows = max(_COPY_CHUNK_BYTES // stored[0].nbytes, 1)
        for_each_chunk(lambda chunk: np.copyto(data[chunk], stored[chunk]), len(stored), rows)
    return _native.Source(data, kind, words, scale)


def new_buffer(rows: int, width: int) -> Floats:
    # The padding holds a matmul's last, partial panel, and keeps a column's rows out of a single cache set.
    stride = padded(width) + _native.CHUNK + 16
    return _native.allocate(4 * rows * stride).view(np.float32).reshape(rows, stride)


def assign_buffers(ops: Sequence[FusedOp], rows: int, logit_rows: int) -> dict[Value, Floats]:
    """Most ops read all operands but the residual before they write, so the output can reuse an operand's buffer."""
    last_reader = {value: op for op in ops for value in reads(op)}
    buffers: dict[Value, Floats] = {}
    free_buffers: dict[int, list[Floats]] = defaultdict(list)
    final = {id(op) for op in final_ops(ops)}

    def free_operands(op: FusedOp) -> None:
        for value in dict.fromkeys(reads(op)):  # a residual comes last, so it is updated in place
            if last_reader[value] is op:
                free_buffers[value.width].append(buffers[value])

    for op in ops:
        writes_while_reading = isinstance(op, Recurrent | Concat)
        if not writes_while_reading:
            free_operands(op)
        if not isinstance(op, KeepLogitRows):
            free, capacity = free_buffers[op.out.width], logit_rows if id(op) in final else rows
            buffers[op.out] = free.pop() if free else new_buffer(capacity, op.out.width)
        if writes_while_reading:
            free_operands(op)
    return buffers


@dataclass(frozen=True)
class CpuKVCache:
    format: _native.CacheFormat
    block_size: int
    num_blocks: int
    layout: KVCacheLayout
    tensors: Sequence[NDArray[np.uint8]]

    @staticmethod
    def allocate(
        runtime: _native.Runtime, format: _native.CacheFormat, block_size: int, num_blocks: int, layout: KVCacheLayout
    ) -> "CpuKVCache":
        sizes = (num_blocks * tensor_block_bytes(runtime, spec, format, block_size) for spec in layout.tensors)
        return CpuKVCache(format, block_size, num_blocks, layout, [_native.allocate(size) for size in sizes])


def tensor_block_bytes(runtime: _native.Runtime, spec: CacheSpec, format: _native.CacheFormat, block_size: int) -> int:
    head_bytes = runtime.kv_block_bytes(format, spec.head_size, spec.latent > 0)
    return block_size // _native.KERNEL_BLOCK_SIZE * spec.num_kv_heads * head_bytes


def state_floats(op: Recurrent) -> int:
    """`op.state_size`, with the kernels' padding."""
    width = op.heads.value_size if isinstance(op, LinearAttention) else op.x.width
    return op.state_size // width * padded(width)


@dataclass(frozen=True)
class Lowering:
    runtime: _native.Runtime
    weights: WeightSource
    arena: WeightArena
    kv_cache: CpuKVCache
    buffers: dict[Value, Floats]
    collectives: CpuCollectives | None = None
    num_states: int = 0
    tables: dict[Weight, _native.Source] = field(default_factory=dict)  # embeddings; `lower` reads those not given
    state_tensors: list[NDArray[np.uint8]] = field(default_factory=list)  # filled by `lower`

    def lower(self, ops: Sequence[FusedOp]) -> _native.Program:
        cache = self.kv_cache
        program = _native.Program(
            self.runtime, cache.block_size, cache.num_blocks, len(cache.layout.windows), self.num_states
        )
        rope_tables: dict[RotaryEmbedding, Floats] = {}
        for op in ops:
            match op:
                case Embedding():
                    self._embed(program, op)
                case Features():
                    program.features(self.buffers[op.out], self._buffer(op.x), op.out.width, op.first_column, op.adds)
                case Norm():
                    self._norm(program, op)
                case Multiply():
                    self._multiply(program, op)
                case Clamp():
                    bounds = self._read(op.low).item(), self._read(op.high).item()
                    program.clamp(
                        self.buffers[op.out], self.buffers[op.x], op.x.width, *bounds, _activation(op.activation)
                    )
                case Concat():
                    parts = zip(op.parts, op.columns, strict=True)
                    program.concat(self.buffers[op.out], [(self.buffers[x], run.start, len(run)) for x, run in parts])
                case CausalConv1d():
                    self._convolve(program, op)
                case LinearAttention():
                    self._linear_attention(program, op)
                case FusedMoE():
                    self._moe(program, op)
                case Matmul():
                    self._matmul(program, op)
                case Attention():
                    if op.rope not in rope_tables:
                        rope_tables[op.rope] = new_buffer(len(self.buffers[op.qkv]), op.heads.size)
                        program.cos_sin(rope_tables[op.rope], *astuple(op.rope))
                    self._attention(program, op, rope_tables[op.rope])
                case Collective() | Send() | Receive():
                    assert self.collectives
                    program.call(self.collectives.bind(op, self.buffers))
                case KeepLogitRows():
                    program.keep_logit_rows([self.buffers[value] for value in op.values])
                case _:
                    raise NotImplementedError(f"the CPU backend has no kernel for {type(op).__name__}")
        return program

    def _embed(self, program: _native.Program, op: Embedding) -> None:
        for table in weights_of(op):
            if table not in self.tables:
                if mapped := stays_mapped(self.weights, table):
                    _read_ahead(self.weights, table)
                self.tables[table] = source_of(self.weights, table, copy=not mapped)
        positions, token_types = (self.tables[each] if each else None for each in (op.positions, op.token_types))
        program.embed(self.buffers[op.out], self.tables[op.table], op.scale, positions, token_types, op.position_offset)

    def _norm(self, program: _native.Program, op: Norm) -> None:
        weights = np.resize(self._read(op.weight), (op.groups, op.x.width // op.groups))
        out, x, residual = self.buffers[op.out], self.buffers[op.x], self._buffer(op.residual)
        zeros = _pad(np.zeros(op.x.width, np.float32)) if isinstance(op, LayerNorm) else None
        bias = self.vector(op.bias) if op.bias else zeros
        program.norm(out, x, op.x.width, _pad(weights), bias, op.eps, residual, op.groups)

    def _multiply(self, program: _native.Program, op: Multiply) -> None:
        operands, residual = (self.buffers[op.out], self.buffers[op.x], op.x.width), self._buffer(op.residual)
        if isinstance(op.factor, Value):
            program.multiply(*operands, self.buffers[op.factor], op.factor.width, residual=residual)
        else:
            factor = self._read(op.factor).item() if isinstance(op.factor, Weight) else op.factor
            program.multiply(*operands, factor=factor, residual=residual)

    def _matmul(self, program: _native.Program, op: Matmul) -> None:
        out, x, packed = self.buffers[op.out], self.buffers[op.x], self.arena.matmuls[op]
        epilogue = self._buffer(op.residual), _activation(op.activation), op.softcap or 0
        program.linear(out, x, packed.multipliers, _epsilon(op), packed.matrices, *epilogue, op.batched)

    def _moe(self, program: _native.Program, op: FusedMoE) -> None:
        moe, up, down = op.moe, self.arena.matmuls[op.up], self.arena.matmuls[op.down]
        program.experts(
            *(self.buffers[op.out], self.buffers[op.up.x], self.buffers[moe.router_logits], self._buffer(moe.residual)),
            *(up.multipliers, _epsilon(op.up), up.matrices, _activation(moe.activation)),
            *(down.multipliers, down.matrices),
            top_k=moe.routing.top_k,
            renormalize=moe.routing.renormalize,
            sigmoid=moe.routing.scoring == "sigmoid",
            scale=moe.routing.scale,
            groups=moe.routing.num_groups,
            top_groups=moe.routing.top_groups,
            score_bias=self._optional(moe.score_bias),
            expert_scales=self._optional(moe.expert_scales),
        )

    def _attention(self, program: _native.Program, op: Attention, rope_table: Floats) -> None:
        group, tensor = self.kv_cache.layout.layers[op.layer]
        q_norm, k_norm = (*op.qk_norms, None, None)[:2]
        program.attention(
            *(self.buffers[op.out], self.buffers[op.qkv], rope_table),
            *(self.kv_cache.tensors[tensor], self.kv_cache.format),
            *(op.heads.queries, op.heads.kv, op.heads.size, len(op.rope.frequencies)),
            scale=op.scale,
            window=min(op.sliding_window or _NO_WINDOW, _NO_WINDOW),
            cap=op.softcap or 0,
            query_weight=self._optional(q_norm),
            key_weight=self._optional(k_norm),
            value_weight=_pad(np.ones(op.heads.size, np.float32)) if op.value_norm else None,
            epsilon=op.eps,
            causal=op.causal,
            group=group,
            latent=op.heads.latent,
            shares_kv=op.shares_kv,
            sinks=self._optional(op.sinks),
            first_key=op.key_range.start,
            end_key=op.key_range.stop,
            bidirectional_media=op.bidirectional_tokens > 0,
            position_bias=self._position_bias(op, op.position_bias) if op.position_bias else None,
        )

    def _position_bias(self, op: Attention, weight: Weight) -> Floats:
        """For each head, by distance. Both ends repeat for a tile's length, so that a tile reads one run."""
        by_distance = self._read(weight)[list(op.buckets)].T
        return np.ascontiguousarray(np.pad(by_distance, ((0, 0), (_native.TILE_TOKENS,) * 2), "edge"))

    def _convolve(self, program: _native.Program, op: CausalConv1d) -> None:
        taps = self._read(op.weight)[:, 0].T
        buffers = self.buffers[op.out], self.buffers[op.x], self._states(op)
        program.convolve(
            *buffers, op.x.width, len(taps), _pad(taps), self._optional(op.bias), _activation(op.activation)
        )

    def _linear_attention(self, program: _native.Program, op: LinearAttention) -> None:
        skip, dt_limits = (op.skip, op.dt_limits) if isinstance(op, SelectiveScan) else (None, (0, np.inf))
        program.linear_attention(
            *(self.buffers[op.out], self.buffers[op.x], self.buffers[op.gates], self._states(op)),
            *(op.heads.keys, op.heads.values, op.heads.key_size, op.heads.value_size),
            *(self.vector(op.a_log), self.vector(op.dt_bias), self._optional(skip)),
            *dt_limits,
        )

    def vector(self, weight: Weight) -> Floats:
        return _pad(self._read(weight))

    def _optional(self, weight: Weight | None) -> Floats | None:
        return self.vector(weight) if weight else None

    def _read(self, weight: Weight) -> Floats:
        return self.weights.read(weight.name, weight.shape).to_float32()

    def _buffer(self, value: Value | None) -> Floats | None:
        return self.buffers[value] if value else None

    def _states(self, op: Recurrent) -> Floats:
        self.state_tensors.append(_native.allocate(4 * self.num_states * state_floats(op)))
        return self.state_tensors[-1].view(np.float32)


def _pad(rows: Floats) -> Floats:
    """Pad each row as the kernels need, and join them."""
    width = rows.shape[-1]
    return np.pad(rows.reshape(-1, width), ((0, 0), (0, padded(width) - width))).ravel()


def _epsilon(op: Matmul) -> float | None:
    return op.norm.eps if op.norm else None


def _activation(activation: Activation | None) -> _native.Activation:
    return _native.Activation[activation or "none"]
