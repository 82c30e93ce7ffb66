"""Loads a program on the CPU, and runs its steps."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from octavo.backends.capacity import NOTHING_RESERVED, Reserved, fit_capacity, int4_advice
from octavo.backends.cpu import _native, numa, weight_cache
from octavo.backends.cpu.cache_access import cache_access
from octavo.backends.cpu.fusion import Matmul, own_ops
from octavo.backends.cpu.lowering import CpuCollectives, CpuKVCache, Lowering
from octavo.backends.cpu.memory import RUNTIME_BYTES, CpuLayout, instruction_set, plan_layout
from octavo.backends.cpu.packing import LoRAPacker, norm_weight_of, pack, with_other_norm
from octavo.backends.cpu.tuning import tune
from octavo.backends.cpu.weights import PackedMatmul
from octavo.backends.lora import LoRASlots
from octavo.backends.pipeline import stage_of_rank
from octavo.backends.sharding import Communicator
from octavo.config.settings import EngineSettings
from octavo.core import platform
from octavo.core.batch import (
    Floats,
    ForwardBatch,
    LogitEdits,
    LogprobsArrays,
    SamplerOutput,
    SamplingMetadata,
    TokenBitmasks,
)
from octavo.core.errors import EngineError, StartupError
from octavo.core.executor import CacheAccess, Capacity, DeviceInfo, Executor
from octavo.loader.weights import WeightSource
from octavo.models.program import OutputName, Program, Weight

Machines = dict[tuple[str, int], _native.Runtime]

_shared: ContextVar[Machines] = ContextVar("machines")


@contextmanager
def shared_thread_pools(machines: Machines) -> Iterator[None]:
    """Models loaded in this context share the thread pools in `machines`, so they must not run at the same time."""
    token = _shared.set(machines)
    try:
        yield
    finally:
        _shared.reset(token)


def runtime_for(isa: str, threads: int, nodes: Sequence[numa.Node] = ()) -> _native.Runtime:
    machines = _shared.get({})
    if (isa, threads) not in machines:
        machines[isa, threads] = _native.Runtime(isa, threads, [node.cpus for node in nodes])
    return machines[isa, threads]


_INTS, _FLOATS = np.empty(0, np.int32), np.empty(0, np.float32)
_NO_EDITS = LogitEdits(_INTS, _INTS, _FLOATS, _FLOATS, _FLOATS)
_NO_TABLES = _NO_EDITS.stacked_bias_tables(0)
_NO_MASKS = TokenBitmasks(_INTS, np.empty((0, 0), np.uint32))


def sample(runtime: _native.Runtime, logits: Floats, vocab_size: int, metadata: SamplingMetadata) -> SamplerOutput:
    """Sample from the first rows of `logits`, which are overwritten."""
    rows, max_logprobs = len(metadata.temperature), max(metadata.logprobs.tolist(), default=-1)
    edits, masks, table = metadata.edits or _NO_EDITS, metadata.masks or _NO_MASKS, (rows, max(max_logprobs, 0))
    tokens = np.empty(rows, np.int32)
    scores = LogprobsArrays(
        np.zeros(rows, np.float32), np.zeros(rows, np.int32), np.zeros(table, np.int32), np.zeros(table, np.float32)
    )
    runtime.sample(
        logits,
        vocab_size,
        *(metadata.temperature, metadata.top_p, metadata.top_k, metadata.min_p),
        *(metadata.seeds, metadata.positions, metadata.given, metadata.logprobs),
        *(edits.rows, edits.tokens, edits.bias, edits.repetition, edits.penalty),
        *(edits.stacked_bias_tables(vocab_size) if edits.tables else _NO_TABLES),
        *(masks.rows, masks.bits),
        *(tokens, scores.logprobs, scores.ranks, scores.top_ids, scores.top_logprobs),
        metadata.first_timestamps,
    )
    return SamplerOutput(tokens, scores if max_logprobs >= 0 else None)


@dataclass(frozen=True, slots=True)
class _ReadyOutput:
    samples: SamplerOutput

    def result(self) -> SamplerOutput:
        return self.samples


@dataclass(frozen=True, slots=True)
class _LoadedModel:
    runtime: _native.Runtime
    program: _native.Program
    slots: LoRASlots
    results: Floats
    width: int
    outputs: dict[OutputName, Floats]  # without the buffers' padding
    kv_cache: CpuKVCache
    collectives: CpuCollectives | None
    cache_access: Callable[[], CacheAccess]
    # What a draft head can share: the embeddings, and the LM head with the weight of the norm before it.
    tables: dict[Weight, _native.Source]
    lm_head: tuple[PackedMatmul, Floats] | None


class CpuExecutor:
    """Every call is synchronous, because the compute threads leave no core to overlap scheduling with."""

    def __init__(self, loaded: _LoadedModel, capacity: Capacity, device: DeviceInfo) -> None:
        self._loaded: _LoadedModel | None = loaded
        self.capacity, self.device = capacity, device
        self._block_tables = capacity.block_tables()

    def submit(self, batch: ForwardBatch) -> object:
        self._model().program.run(*self._arguments(batch))
        return batch

    def submit_in_parts(self, batch: ForwardBatch) -> Generator[None, None, object]:
        program, arguments = self._model().program, self._arguments(batch)
        for op in range(program.num_ops):
            program.run(*arguments, only_op=op)
            yield
        return batch

    def sample(self, step: object, metadata: SamplingMetadata) -> _ReadyOutput:
        assert isinstance(step, ForwardBatch)
        loaded, rows = self._model(), len(metadata.temperature)
        if self.capacity.pooling:
            vectors = loaded.results[:rows, : loaded.width].copy()
            return _ReadyOutput(SamplerOutput(np.zeros(rows, np.int32), None, vectors))
        output = sample(loaded.runtime, loaded.results, loaded.width, metadata)
        if "hidden_states" in loaded.outputs:
            output = replace(output, vectors=loaded.outputs["hidden_states"][:rows].copy())
        if step.wants_aux_hidden_states:
            output = replace(output, aux_hidden_states=loaded.outputs["aux_hidden_states"][: len(step.tokens)].copy())
        return _ReadyOutput(output)

    def cache_access(self) -> CacheAccess:
        return self._model().cache_access()

    def usage(self) -> None:
        return None

    def close(self) -> None:
        self._loaded = None

    def _arguments(self, batch: ForwardBatch) -> tuple[Any, ...]:
        loaded = self._model()
        self._block_tables.update(batch)
        return (
            loaded.collectives.local_token_ids(batch.tokens) if loaded.collectives else batch.tokens,
            *(batch.starts, batch.lengths, self._block_tables.gather(batch), batch.logit_rows),
            *(batch.segment_starts, loaded.slots.assign(batch), batch.state_reads, batch.state_writes),
            *(batch.features or (None, None)),
            *(batch.position_ids, batch.last_visible),
        )

    def _model(self) -> _LoadedModel:
        if self._loaded is None:
            raise EngineError("the model has been unloaded: create a new engine")
        return self._loaded


def load(
    program: Program,
    weights: WeightSource,
    settings: EngineSettings,
    model_context: int,
    ranks: Communicator | None = None,
    reserved: Reserved = NOTHING_RESERVED,
    beside: Executor | None = None,
) -> CpuExecutor:
    """A program that is loaded `beside` its model shares the threads. One with no tail also shares the KV cache."""
    main = beside._model() if isinstance(beside, CpuExecutor) else None
    isa, threads = instruction_set(), settings.threads or platform.usable_cores()
    nodes = numa.nodes_of_threads(threads)
    runtime, memory = main.runtime if main else runtime_for(isa, threads, nodes), platform.usable_memory()
    stage = stage_of_rank(*ranks.shard) if ranks and settings.pipeline_parallel_size > 1 else None
    layout = plan_layout(runtime, program, weights, settings, model_context, memory, stage)
    # A stage is calibrated on the results of those before it, so its packed weights depend on the whole model.
    whole_model = () if stage is None else (program.ops,)
    program, needs = layout.program, layout.needs
    fixed = needs.weights + needs.workspace + reserved.bytes + RUNTIME_BYTES
    allowed = int(memory * settings.gpu_memory_utilization)
    if fixed >= allowed:
        small = plan_layout(runtime, program, weights, replace(settings, quantization="int4"), model_context, memory)
        advice = int4_advice(settings.model, fixed - needs.weights + small.needs.weights, allowed)
        raise StartupError(
            f"the model needs {fixed / 1e9:.1f} GB before any KV cache, but {settings.gpu_memory_utilization:.0%} of "
            f"the {memory / 1e9:.1f} GB here is {allowed / 1e9:.1f} GB: {advice}, or raise --gpu-memory-utilization"
        )
    capacity = fit_capacity(
        settings,
        model_context,
        needs.limits,
        block_bytes=needs.block_bytes + reserved.block_bytes,
        windows=needs.windows,
        free_bytes=allowed - fixed,
        idle_bytes=needs.idle_bytes,
        state_bytes=needs.state_bytes,
    )

    collectives = CpuCollectives(program, ranks) if ranks else None
    numa.place_weights(layout.arena, nodes)
    _fill_arena(
        runtime,
        layout,
        weights,
        collectives,
        isa=isa,
        threads=threads,
        cache_size=settings.weight_cache_size,
        key=whole_model,
    )

    if main and not program.tail:
        kv_cache = main.kv_cache
    else:
        sizes = capacity.block_size, capacity.blocks
        kv_cache = CpuKVCache.allocate(runtime, layout.precision.cache, *sizes, layout.kv_layout)
    lowering = Lowering(runtime, weights, layout.arena, kv_cache, layout.buffers, collectives, capacity.states)
    last, lm_head = layout.ops[-1], None
    if main:
        lowering.tables.update({table: main.tables[table] for table in program.shared_weights & main.tables.keys()})
    if isinstance(last, Matmul):
        norm_weight = norm_weight_of(last, weights)
        if last not in layout.arena.matmuls:
            assert main and main.lm_head
            layout.arena.matmuls[last] = with_other_norm(*main.lm_head, norm_weight)
        lm_head = layout.arena.matmuls[last], norm_weight
    native = lowering.lower(layout.ops)
    if not main:
        tune(runtime, layout, isa, threads)
    packer = LoRAPacker(native, lowering, layout.ops if capacity.adapters else (), exact=settings.dtype != "auto")
    slots = LoRASlots(capacity.adapters, packer.load)
    name = f"{isa}, {threads} thread{'s' * (threads > 1)}, {memory / 1e9:.1f} GB"
    numerics = isa, settings.dtype, layout.ops, list(layout.precision.weights.values())
    access = partial(cache_access, kv_cache, lowering.state_tensors, capacity.states, weights.identity, numerics)
    results = layout.buffers[program.output]
    outputs = {name: layout.buffers[value][:, : value.width] for name, value in program.outputs.items()}
    loaded = _LoadedModel(
        runtime,
        native,
        slots,
        results,
        program.output.width,
        outputs,
        kv_cache,
        collectives,
        access,
        lowering.tables,
        lm_head,
    )
    # The size tells a model from its MTP head, which has the same checkpoint.
    # Ranks get no key, because their step times depend on the network too.
    model_key = f"{weights.identity} {needs.weights}" if weights.identity and not ranks else None
    device = DeviceInfo("cpu", name, needs.precision, batch_invariant=True, model_key=model_key)
    return CpuExecutor(loaded, capacity, device)


def _fill_arena(
    runtime: _native.Runtime,
    layout: CpuLayout,
    weights: WeightSource,
    collectives: CpuCollectives | None,
    *,
    isa: str,
    threads: int,
    cache_size: int,
    key: tuple[object, ...],
) -> None:
    """Read the packed weights from the weight cache, or pack them. `key` is added to the cache's own."""
    ops, precision, arena = own_ops(layout.ops, layout.program), layout.precision, layout.arena
    # Packing unquantized weights is as fast as reading them from the cache.
    cacheable = bool(precision.rotated or precision.quant_formats) and weights.identity is not None
    # The key includes the ops' repr, so a change to the ops leads to a new entry and never to a misread one.
    entry = weight_cache.entry_path(weights.identity, isa, ops, list(precision.weights.values()), *key)
    cache_hit = cacheable and weight_cache.read_entry(entry, arena.memory, threads)
    if collectives:  # calibration runs collectives, so if one rank packs, all do
        cache_hit = all(collectives.ranks.all_reduce_min(cache_hit))
    if cache_hit:
        return
    pack(runtime, ops, weights, arena, precision, collectives)
    if cacheable:
        label = f"{weights.name}\n{precision.description.partition(',')[0]}, {isa}"
        weight_cache.write_entry(entry, arena.memory, threads, label, cache_size)
