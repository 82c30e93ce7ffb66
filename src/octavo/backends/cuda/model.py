"""Runs a program's ops as kernel launches, with LoRA and tensor parallelism."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from octavo.backends.capacity import BatchLimits, kv_cache_layout
from octavo.backends.cuda.gpu import Gpu
from octavo.backends.cuda.inputs import DeviceBatch
from octavo.backends.cuda.kernels import attention, moe, recurrent, rowwise
from octavo.backends.cuda.kernels.attention import KVCacheTensor, RopeTables, rope_and_cache
from octavo.backends.cuda.kernels.matmul import batched_matmul, linear, sum_splits
from octavo.backends.cuda.kernels.matvec import NormWeights, matvec
from octavo.backends.cuda.kernels.moe import SortedAssignments, grouped_matmul, sort_assignments
from octavo.backends.cuda.layout import FusedWeights, matrices_of, vectors_of
from octavo.backends.cuda.memory import Numerics, max_cascade_rows
from octavo.backends.cuda.weights import Activations, CudaWeights, Matrix
from octavo.backends.lora import RANK_MULTIPLE
from octavo.backends.sharding import Communicator
from octavo.core.batch import Ints
from octavo.core.errors import StartupError
from octavo.core.lora import LoRAAdapter
from octavo.models.program import (
    Activation,
    AllGather,
    AllReduce,
    Attention,
    BatchedLinear,
    CausalConv1d,
    Clamp,
    Collective,
    Concat,
    Embedding,
    Features,
    GatedLinear,
    LayerNorm,
    Linear,
    LinearAttention,
    MoE,
    Multiply,
    Norm,
    Op,
    OutputName,
    Program,
    Value,
    Weight,
    operands_of,
)

_SPLITS = 8  # split-K for LoRA's A matrix, which has too few outputs to fill the GPU


class CudaLoRA:
    """LoRA adapters in slots at fixed addresses. Rows are grouped by slot, as MoE groups them by expert."""

    def __init__(self, gpu: Gpu, program: Program, slots: int, rank: int, dtype: torch.dtype) -> None:
        self._gpu, self.slots, self._rank = gpu, slots, -(-rank // RANK_MULTIPLE) * RANK_MULTIPLE
        self.matrices: dict[FusedWeights, tuple[Matrix, Matrix]] = {}
        stacks = [matrices_of(op)[0] for op in program.ops if isinstance(op, Linear | GatedLinear)]
        lora_targets = program.lora_targets
        for stack in (stack for stack in stacks if stack[0] in lora_targets):
            low_rank, outputs = len(stack) * self._rank, sum(weight.shape[0] for weight in stack)
            down = torch.zeros((slots * low_rank, stack[0].shape[1]), dtype=dtype, device=gpu.device)
            self.matrices[stack] = Matrix(down), Matrix(down.new_zeros((slots * outputs, low_rank)))

    def load(self, slot: int, adapter: LoRAAdapter) -> None:
        for stack, (down, up) in self.matrices.items():
            downs = down.data.view(self.slots, len(stack), self._rank, -1)[slot].zero_()
            ups = up.data.view(self.slots, -1, len(stack), self._rank)[slot].zero_()
            for side, (weight, rows) in enumerate(
                zip(stack, torch.split(ups, [w.shape[0] for w in stack]), strict=True)
            ):
                if own := adapter.matrices.get(weight.name):
                    downs[side, : len(own.down)].copy_(torch.from_numpy(own.down), non_blocking=True)
                    rows[:, side, : len(own.down)].copy_(torch.from_numpy(own.up), non_blocking=True)

    def group(self, row_slots: torch.Tensor) -> SortedAssignments:
        """`row_slots` is [rows, 1], with -1 for a row that has no adapter."""
        return sort_assignments(self._gpu, row_slots, self.slots)

    def apply(
        self,
        stack: FusedWeights,
        x: torch.Tensor,
        out: torch.Tensor,
        groups: SortedAssignments,
        gate: Activation | None,
    ) -> torch.Tensor:
        """Add each row's adapter to the base model's result `out`, and then apply the gate."""
        down, up = self.matrices[stack]
        low_rank = grouped_matmul(self._gpu, Activations(x), down, groups, x.dtype, splits=_SPLITS)
        grouped_matmul(self._gpu, Activations(low_rank), up, groups, out.dtype, add_to=out)
        return sum_splits(self._gpu, out[None], out.dtype, gate=gate) if gate else out


class CudaCollectives:
    """Runs `AllReduce` and `AllGather` on the current stream, so that CUDA graphs capture them."""

    def __init__(self, gpu: Gpu, program: Program, ranks: Communicator, invariant: bool) -> None:
        self._gpu, self._group, self._size = gpu, ranks.device_group(nccl=gpu.real), ranks.shard.size
        self._vocab_range, self._vocab_size = program.vocab_range, program.vocab_size
        # NCCL's summation order depends on the batch size. With two ranks the order cannot matter.
        self._rank_order = invariant and self._size > 2
        self._other_rank: torch.Tensor | None = None  # for each row: whether another rank has its token

    def begin(self, tokens: Ints, sampled: torch.Tensor) -> None:
        """Only rank 0 samples, so it broadcasts its tokens when the batch refers to them."""
        if self._gpu.real:
            torch.cuda.set_device(self._gpu.device)  # each thread has its own
        if tokens.min() < 0:
            self._run("broadcast", c10d.BroadcastOptions(), [sampled])

    def local_token_ids(self, tokens: torch.Tensor, sampled: torch.Tensor) -> torch.Tensor:
        """Map token ids to rows of this rank's embedding, and other ranks' tokens to any valid row."""
        known = torch.where(tokens < 0, sampled.index_select(0, (~tokens).clamp_(min=0)), tokens)
        rows = known.clamp_(0, self._vocab_size - 1) - self._vocab_range.start
        own = rows.clamp(0, len(self._vocab_range) - 1)
        self._other_rank = (own != rows)[:, None]
        return own

    def apply(self, op: Collective, x: torch.Tensor) -> torch.Tensor:
        """Does not add the residual, and may overwrite `x`."""
        if isinstance(op, AllGather):
            padding = max(op.widths) - x.shape[1]
            parts = self._gather(torch.nn.functional.pad(x, (0, padding)) if padding else x)
            return torch.cat([part[:, :width] for part, width in zip(parts, op.widths, strict=True)], 1)
        if isinstance(op, AllReduce) and op.vocab_range:
            assert self._other_rank is not None
            x.masked_fill_(self._other_rank, 0)
        if not self._rank_order:
            self._run("allreduce", c10d.AllreduceOptions(), [x])
            return x
        first, *others = self._gather(x)
        total = first.float()
        for part in others:
            total += part
        return total.to(x.dtype)

    def _gather(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        parts = x.new_empty((self._size * len(x), x.shape[1]))
        self._run("_allgather_base", c10d.AllgatherOptions(), parts, x.contiguous())  # type: ignore[attr-defined]
        return parts.chunk(self._size)

    def _run(self, name: str, options: Any, *tensors: object) -> None:
        options.asyncOp = False
        if (work := getattr(self._group, name)(*tensors, options)) is not None:  # NCCL gives none on our own stream
            work.wait()


@dataclass(frozen=True, slots=True)
class _Stage:
    """An op with its weights on the device."""

    op: Op
    matrices: list[Matrix]
    vectors: list[Any]  # tensors as in `vectors_of`, with None for one that the op lacks; or a `concat_table`
    # Into the next op: a norm into the only matmul that reads it, or a residual add into a norm.
    fuses: bool
    fuses_in_matvec: bool  # a norm that only matmuls read, each of which can apply it to a single row for free
    product: Multiply | None  # the next op, if it only multiplies by this Linear's activation. This stage runs both
    last_reads: tuple[Value, ...]


def _stages(gpu: Gpu, ops: Sequence[Op], kept: Sequence[Value], weights: CudaWeights) -> list[_Stage]:
    readers: dict[Value, list[Op | None]] = defaultdict(list)
    for op in ops:
        for value in operands_of(op):
            readers[value].append(op)
    for value in kept:
        readers[value].append(None)

    stages: list[_Stage] = []
    for op, after in zip_longest(ops, ops[1:]):
        if stages and stages[-1].product is op:
            continue
        own = readers[op.out]
        read_only_next = len(own) == 1 and after is not None and own[0] is after
        if isinstance(op, Norm):
            by_matmuls = (isinstance(each, Linear | GatedLinear) and _residual(each) is not op.out for each in own)
            fuses_in_matvec = op.fusable and bool(own) and all(by_matmuls)
            fuses = fuses_in_matvec and read_only_next
        else:
            fuses, fuses_in_matvec = isinstance(after, Norm) and after.x is op.out, False
        gates = isinstance(op, Linear) and op.activation and read_only_next
        product = after if gates and isinstance(after, Multiply) and after.factor is op.out else None
        ran = [op, product] if product else [op]
        reads = {value for each in ran for value in operands_of(each)} - {op.out}
        last_reads = tuple(value for value in reads if any(readers[value][-1] is each for each in ran))
        matrices = [weights.matrices[stack] for stack in matrices_of(op)]
        vectors = [weights.vectors.get(stack) for stack, _ in vectors_of(op)]
        vectors = [rowwise.concat_table(gpu, op)] if isinstance(op, Concat) else vectors
        if isinstance(op, Attention) and op.position_bias:
            vectors[-1] = attention.bias_by_distance(op, weights.vectors[op.position_bias,])
        if isinstance(op, LayerNorm) and not op.bias:
            vectors[1] = torch.zeros_like(weights.vectors[op.weight,])
        stages.append(_Stage(op, matrices, vectors, fuses, fuses_in_matvec, product, last_reads))
    return stages


def _residual(op: Op | None) -> Value | None:
    return getattr(op, "residual", None)


def _factor(op: Multiply, values: dict[Value, torch.Tensor], vectors: list[torch.Tensor]) -> torch.Tensor | float:
    if isinstance(op.factor, Value):
        return values[op.factor]
    return vectors[0] if isinstance(op.factor, Weight) else op.factor


class CudaModel:
    """The body copies the rows that need logits to buffers at fixed addresses, and the tail starts from those."""

    def __init__(
        self,
        gpu: Gpu,
        program: Program,
        weights: CudaWeights,
        numerics: Numerics,
        limits: BatchLimits,
        context: int,
        block_size: int,
        adapters: CudaLoRA | None,
        collectives: CudaCollectives | None = None,
    ) -> None:
        self.gpu, self.program, self.adapters, self.collectives = gpu, program, adapters, collectives
        self.weights, self.numerics, self.dtype = weights, numerics, getattr(torch, numerics.dtype)
        self._aux = program.outputs.get("aux_hidden_states")
        self._body = _stages(gpu, program.body, (*program.tail_operands, *program.outputs.values()), weights)
        self._tail = _stages(gpu, program.tail, tuple(program.outputs.values()), weights)
        self._head = next((op for op in reversed(program.tail) if not isinstance(op, Collective | Multiply)), None)
        shapes = {op.heads for op in program.attentions}
        if any(heads.size % 2 for heads in shapes):
            raise StartupError("on a GPU, the head size must be even: use --device cpu")
        ropes = {rope: RopeTables.of(gpu, rope, context) for rope in {op.rope for op in program.attentions}}
        self._ropes = {op.out: ropes[op.rope] for op in program.attentions}
        self._tiles = {
            heads: attention.choose_tiles(gpu, heads, self.dtype, numerics.kv_format, numerics.invariant)
            for heads in shapes
            if heads.queries
        }
        self.kv_layout = kv_cache_layout(program, context)
        kinds = numerics.invariant, all(op.causal for op in program.attentions), len(self.kv_layout.windows)
        self.planner = attention.make_planner(gpu, self._tiles, block_size, max_cascade_rows(limits), *kinds)
        size = self.planner.max_partials * max((each.queries * (each.value_size + 4) for each in shapes), default=0)
        self._partials = torch.empty(size, dtype=torch.float32, device=gpu.device)
        self._tail_operands = {
            value: torch.zeros((limits.logit_rows, value.width), dtype=self.dtype, device=gpu.device)
            for value in program.tail_operands
        }
        aux_shape = limits.rows, self._aux.width if self._aux else 0
        self.aux_hidden_states = torch.empty(aux_shape, dtype=self.dtype, device=gpu.device)
        self._tail_lora_slots = torch.zeros((limits.logit_rows, 1), dtype=torch.int32, device=gpu.device)
        self._lora_rows: SortedAssignments | None = None  # the rows that are being run
        self.kv_cache: list[KVCacheTensor] = []
        self.states: list[torch.Tensor] = []  # for each recurrent op

    def allocate_cache(self, num_blocks: int, num_states: int) -> None:
        self.kv_cache, self.states = [], []  # frees the old tensors first
        size, kv_format = self.planner.block_size, self.numerics.kv_format
        for spec in self.kv_layout.tensors:
            self.kv_cache.append(KVCacheTensor.allocate(self.gpu, num_blocks, size, spec, kv_format, self.dtype))
        for state_size in self.program.state_sizes:
            self.states.append(self._partials.new_empty((num_states, state_size)))

    def body(self, batch: DeviceBatch, sampled: torch.Tensor) -> None:
        tokens = self.collectives.local_token_ids(batch.input_ids, sampled) if self.collectives else batch.input_ids
        embed = functools.partial(self._embed, batch, tokens, sampled)
        first = self._body[0]  # its kernel is the one that waits for the batch's arrays
        assert isinstance(first.op, Embedding | Features)
        values = {
            first.op.out: embed(first) if isinstance(first.op, Embedding) else _place_features(first.op, {}, batch)
        }
        if self.adapters:
            self._lora_rows = self.adapters.group(batch.adapters[:, None])
            rowwise.gather_rows(self.gpu, self._tail_lora_slots, batch.adapters[:, None], batch.logit_rows)
        self._run(self._body[1:], values, batch, embed)
        for value, buffer in self._tail_operands.items():
            rowwise.gather_rows(self.gpu, buffer, values[value], batch.logit_rows)
        if self._aux:
            self.aux_hidden_states[: len(batch.positions)].copy_(values[self._aux])

    def tail(self, rows: int) -> dict[OutputName, torch.Tensor]:
        """The outputs of the logit rows. Logits are float32."""
        if self.adapters:
            self._lora_rows = self.adapters.group(self._tail_lora_slots[:rows])
        values = {value: buffer[:rows] for value, buffer in self._tail_operands.items()}
        self._run(self._tail, values)
        return {name: values[value] for name, value in self.program.outputs.items() if value is not self._aux}

    def _run(
        self,
        stages: list[_Stage],
        values: dict[Value, torch.Tensor],
        batch: DeviceBatch | None = None,
        embed: Callable[[_Stage], torch.Tensor] | None = None,
    ) -> None:
        gpu = self.gpu
        single_row = len(next(iter(values.values()))) == 1 and not (self.numerics.invariant or self.adapters)
        norms: dict[Value, NormWeights] = {}  # values that their readers have yet to normalize
        addend: torch.Tensor | None = None  # a residual that the previous op left to a norm
        for stage in stages:
            op, vectors = stage.op, stage.vectors
            residual = values[added] if (added := _residual(op)) else None
            deferred = stage.fuses and not single_row
            match op:
                case Norm():
                    out, norm = values[op.x], NormWeights(vectors[0], op.eps, vectors[1])
                    if stage.fuses_in_matvec if single_row else stage.fuses and not self.adapters:
                        norms[op.out] = norm
                    else:
                        out = rowwise.normalize(gpu, out, norm, addend, groups=op.groups, residual=residual).data
                        addend = None
                case Linear() | GatedLinear() if single_row:
                    out = self._matvec(stage, op, values, norms.get(op.x), residual)
                case Linear() | GatedLinear():
                    out = self._matmul(stage, op, values, norms.get(op.x), addend, None if deferred else residual)
                    addend = residual if deferred else None
                case Collective():
                    assert self.collectives
                    out, addend = self.collectives.apply(op, values[op.x]), residual if deferred else None
                    if residual is not None and not deferred:
                        out += residual
                case Multiply():
                    out = rowwise.multiply(gpu, values[op.x], _factor(op, values, vectors), None, residual)
                case Clamp():
                    out = values[op.x].clamp(*(bound.to(values[op.x].dtype) for bound in vectors))
                    out = rowwise.multiply(gpu, None, out, op.activation) if op.activation else out
                case Concat():
                    out = rowwise.concat(gpu, op, [values[part] for part in dict.fromkeys(op.parts)], vectors[0])
                case BatchedLinear():
                    out = batched_matmul(gpu, values[op.x], *stage.matrices)
                case MoE():
                    experts = moe.Experts._make([*stage.matrices, *vectors])
                    out = moe.fused_moe(gpu, op, values[op.x], values[op.router_logits], residual, experts)
                case Embedding() if embed:
                    out = embed(stage)
                case Features() if batch:
                    out = _place_features(op, values, batch)
                case Attention() if batch:
                    out = self._attend(op, values[op.qkv], batch, *vectors)
                case CausalConv1d() if batch:
                    out = recurrent.causal_conv1d(gpu, op, values[op.x], self.states[op.layer], batch, *vectors)
                case LinearAttention() if batch:
                    states = self.states[op.layer]
                    out = recurrent.linear_attention(gpu, op, values[op.x], values[op.gates], states, batch, *vectors)
                case _:
                    raise NotImplementedError(f"the CUDA backend has no kernel for {type(op).__name__}")
            values[(stage.product or op).out] = out
            for value in stage.last_reads:
                del values[value]

    def _embed(self, batch: DeviceBatch, tokens: torch.Tensor, sampled: torch.Tensor, stage: _Stage) -> torch.Tensor:
        """`tokens` are the rows of a table that is split between ranks."""
        op, [table] = stage.op, stage.matrices
        assert isinstance(op, Embedding)
        whole = table.outputs == self.program.vocab_size
        x = rowwise.embed(batch.input_ids if whole else tokens, sampled, table, self.dtype, op.scale)
        for other, name in zip(stage.vectors, op.inputs[1:], strict=True):
            offset = op.position_offset if name == "positions" else 0
            x += rowwise.embed(getattr(batch, name), sampled, Matrix(other), self.dtype, offset=offset)
        return x

    def _result_type(self, op: Op) -> torch.dtype:
        return torch.float32 if op is self._head or (isinstance(op, Linear) and op.exact) else self.dtype

    def _matvec(
        self,
        stage: _Stage,
        op: Linear | GatedLinear,
        values: dict[Value, torch.Tensor],
        norm: NormWeights | None,
        residual: torch.Tensor | None,
    ) -> torch.Tensor:
        multiply = functools.partial(matvec, self.gpu, values[op.x], *stage.matrices, norm=norm)
        if isinstance(op, GatedLinear):
            return multiply(gate=op.activation)
        bias, dtype = stage.vectors[0], self._result_type(op)
        if (product := stage.product) and product.x.width == op.out.width:
            residual = values[product.residual] if product.residual else None
            return multiply(bias=bias, activation=op.activation, factor=values[product.x], residual=residual)
        if product:
            return self._finish(stage, op, values, multiply(bias=bias, dtype=dtype))
        return _capped(op, multiply(bias=bias, activation=op.activation, residual=residual, dtype=dtype))

    def _matmul(
        self,
        stage: _Stage,
        op: Linear | GatedLinear,
        values: dict[Value, torch.Tensor],
        norm: NormWeights | None,
        addend: torch.Tensor | None,
        residual: torch.Tensor | None,
    ) -> torch.Tensor:
        """residual + the op on norm(x + addend)"""
        x, [matrix], bias = values[op.x], stage.matrices, next(iter(stage.vectors), None)
        gpu, gate, dtype = self.gpu, op.activation if isinstance(op, GatedLinear) else None, self._result_type(op)
        rows = rowwise.operand(gpu, x, matrix, norm, addend)
        if self.adapters and (stack := matrices_of(op)[0]) in self.adapters.matrices:
            assert self._lora_rows
            out = linear(gpu, rows, matrix, dtype, bias, None, self.numerics.invariant)
            out = self.adapters.apply(stack, x, out, self._lora_rows, gate)
        else:
            out = linear(gpu, rows, matrix, dtype, bias, gate, self.numerics.invariant)
        if residual is not None:
            out += residual
        return self._finish(stage, op, values, out) if isinstance(op, Linear) else out

    def _finish(self, stage: _Stage, op: Linear, values: dict[Value, torch.Tensor], y: torch.Tensor) -> torch.Tensor:
        """Apply the activation and the stage's `product` in one pass, or the softcap."""
        if product := stage.product:
            residual = values[product.residual] if product.residual else None
            return rowwise.multiply(self.gpu, values[product.x], y, op.activation, residual)
        return rowwise.multiply(self.gpu, None, y, op.activation) if op.activation else _capped(op, y)

    def _attend(
        self,
        op: Attention,
        qkv: torch.Tensor,
        batch: DeviceBatch,
        q_norm: torch.Tensor | None,
        k_norm: torch.Tensor | None,
        sinks: torch.Tensor | None,
        bias: torch.Tensor | None,
    ) -> torch.Tensor:
        group, tensor = self.kv_layout.layers[op.layer]
        cache = self.kv_cache[tensor]
        rope_and_cache(self.gpu, op, qkv, (q_norm, k_norm), self._ropes[op.out], batch, cache, group)
        if not op.heads.queries:
            return qkv.new_empty((len(qkv), 0))
        tiles, rows = self._tiles[op.heads], self.planner.tile_rows
        return attention.attend(self.gpu, op, qkv, cache, batch, tiles, rows, self._partials, sinks, bias, group)


def _place_features(op: Features, values: dict[Value, torch.Tensor], batch: DeviceBatch) -> torch.Tensor:
    return rowwise.place_features(op, values[op.x] if op.x else None, batch.features, batch.feature_rows)


def _capped(op: Linear, y: torch.Tensor) -> torch.Tensor:
    return y.div_(op.softcap).tanh_().mul_(op.softcap) if op.softcap else y
