"""Loads a program onto the CPU, and runs its steps."""

import math
import os
from dataclasses import dataclass

import numpy as np

from octavo.backends.capacity import fit_capacity, step_limits
from octavo.backends.cpu import _native, platform, weight_cache
from octavo.backends.cpu.adapters import AdapterPacker
from octavo.backends.cpu.arena import Arena
from octavo.backends.cpu.fusion import fuse
from octavo.backends.cpu.joins import Joins
from octavo.backends.cpu.lowering import KVPool, Lowering, assign_buffers, layer_page_bytes
from octavo.backends.cpu.machines import machine_for
from octavo.backends.cpu.packing import pack
from octavo.backends.cpu.precision import choose_precision
from octavo.backends.cpu.sampler import sample
from octavo.backends.groups import cache_groups
from octavo.backends.program import Embed, Program
from octavo.backends.ranks import Ranks
from octavo.backends.slots import AdapterSlots
from octavo.checkpoints.tensors import WeightSource
from octavo.core.errors import EngineError, StartupError
from octavo.core.executor import Capacity, Device
from octavo.core.settings import EngineSettings
from octavo.core.step import Draws, Floats, Samples, StepPlan

_INTERPRETER_BYTES = 256 << 20  # Python, the tokenizer and the server
_LEAST_IDLE_BYTES = 2 * 10**9


@dataclass(frozen=True, slots=True)
class _Done:
    samples: Samples

    def result(self) -> Samples:
        return self.samples


@dataclass(frozen=True, slots=True)
class _Loaded:
    machine: _native.Machine
    program: _native.Program
    slots: AdapterSlots
    results: Floats
    width: int
    joins: Joins | None


class CpuExecutor:
    """Each call does its work before it returns: the compute threads leave no core to overlap with."""

    def __init__(self, loaded: _Loaded, capacity: Capacity, device: Device) -> None:
        self._loaded: _Loaded | None = loaded
        self.capacity, self.device = capacity, device

    def submit(self, plan: StepPlan) -> object:
        loaded, spans = self._open(), (plan.starts, plan.lengths, plan.page_tables)
        tokens = loaded.joins.own_tokens(plan.tokens) if loaded.joins else plan.tokens
        loaded.program.run(tokens, *spans, plan.logit_rows, plan.segment_starts, loaded.slots.assign(plan))
        return plan

    def sample(self, step: object, draws: Draws) -> _Done:
        loaded, rows = self._open(), len(draws.temperature)
        if self.capacity.pooling:
            return _Done(Samples(np.zeros(rows, np.int32), None, loaded.results[:rows, : loaded.width].copy()))
        return _Done(sample(loaded.machine, loaded.results, loaded.width, draws))

    def usage(self) -> None:
        return None

    def close(self) -> None:
        self._loaded = None

    def _open(self) -> _Loaded:
        if self._loaded is None:
            raise EngineError("the model has been unloaded: make a new engine")
        return self._loaded


def load(
    program: Program, weights: WeightSource, settings: EngineSettings, model_context: int, ranks: Ranks | None = None
) -> CpuExecutor:
    isa, threads = _instruction_set(), settings.threads or platform.usable_cores()
    machine, ops = machine_for(isa, threads), fuse(program)
    precision = choose_precision(settings, program, ops, weights)
    arena = Arena(machine, ops, precision)
    # Past a few hundred rows a step is no faster for each row, unless many threads have to share them.
    rows = min(max(512, 64 * threads), 2048)
    limits = step_limits(settings, model_context, sequences=256, rows=rows, pooling=program.pooling)
    buffers = assign_buffers(ops, limits.rows, limits.logit_rows)

    memory = platform.usable_memory()
    work_space = sum({id(buffer): buffer.nbytes for buffer in buffers.values()}.values())
    tables = sum(math.prod(op.table.shape) for op in ops if isinstance(op, Embed))
    fixed = arena.memory.nbytes + tables * (4 if weights.dtype == "float32" else 2) + work_space + _INTERPRETER_BYTES
    allowed = int(memory * settings.gpu_memory_utilization)
    if fixed >= allowed:
        raise StartupError(
            f"the model needs {fixed / 1e9:.1f} GB before any KV, but {settings.gpu_memory_utilization:.0%} of the "
            f"{memory / 1e9:.1f} GB here is {allowed / 1e9:.1f} GB: use --quantization int4, a smaller model, or a "
            "higher --gpu-memory-utilization"
        )
    groups = cache_groups(program, settings.max_model_len or model_context)
    layer_bytes = layer_page_bytes(machine, program.attentions[0], precision.cache, settings.block_size)
    capacity = fit_capacity(
        settings,
        model_context,
        limits,
        page_bytes=layer_bytes * groups.depth,
        windows=groups.windows,
        free_bytes=allowed - fixed,
        idle_bytes=max(_LEAST_IDLE_BYTES, memory // 10),
    )

    # Unquantized weights pack as fast as they would be read.
    cached = (precision.rotated or precision.codings) and weights.identity is not None
    entry = weight_cache.entry_path(weights.identity, isa, ops, list(precision.weights.values()))
    found = bool(cached and weight_cache.read_entry(entry, arena.memory, threads))
    joins = Joins(program, ranks) if ranks else None
    if not (all(ranks.least(found)) if ranks else found):  # ranks pack together or not at all
        pack(machine, ops, weights, arena, precision, joins)
        if cached:
            label = f"{weights.name}\n{precision.description.partition(',')[0]}, {isa}"
            weight_cache.write_entry(entry, arena.memory, threads, label, settings.weight_cache_size)

    places = [_native.allocate(capacity.pages * layer_bytes) for _ in range(groups.depth)]
    pool = KVPool(precision.cache, capacity.page_size, capacity.pages, groups, places)
    lowering = Lowering(machine, weights, arena, pool, buffers, joins)
    native = lowering.lower(ops)
    packer = AdapterPacker(native, lowering, ops if capacity.adapters else (), exact=settings.dtype != "auto")
    slots = AdapterSlots(capacity.adapters, packer.load)
    name = f"{isa}, {threads} thread{'s' * (threads > 1)}, {memory / 1e9:.1f} GB"
    loaded = _Loaded(machine, native, slots, buffers[program.tail[-1].out], program.width, joins)
    return CpuExecutor(loaded, capacity, Device("cpu", name, precision.description, batch_invariant=True))


def _instruction_set() -> str:
    usable = _native.instruction_sets()
    asked = os.environ.get("OCTAVO_ISA", "").strip().lower() or usable[0]
    if asked not in usable:
        raise StartupError(
            f"OCTAVO_ISA is {asked!r}, but this processor runs only {', '.join(usable)}: choose or unset"
        )
    return asked
