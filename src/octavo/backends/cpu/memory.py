"""A model's memory use on CPU. Loading, the model manager and `octavo plan` all use this one calculation."""

import math
import os
from dataclasses import dataclass

from octavo.backends.capacity import (
    KVCacheLayout,
    MemoryRequirements,
    batch_limits,
    kv_cache_layout,
    stage_kv_cache_layout,
)
from octavo.backends.cpu import _native
from octavo.backends.cpu.fusion import FusedOp, fuse, own_ops
from octavo.backends.cpu.lowering import assign_buffers, state_floats, stays_mapped, tensor_block_bytes
from octavo.backends.cpu.weights import CpuPrecision, WeightArena, choose_precision
from octavo.backends.pipeline import split_stages
from octavo.config.settings import EngineSettings
from octavo.core import platform
from octavo.core.batch import Floats
from octavo.core.errors import StartupError
from octavo.loader.weights import WeightSource
from octavo.models.program import Embedding, Program, Recurrent, Value

RUNTIME_BYTES = 256 << 20  # Python, the tokenizer and the server
_MIN_IDLE_BYTES = 2 * 10**9


@dataclass(frozen=True, slots=True)
class CpuLayout:
    """The arena and the buffers use no physical memory until they are written to."""

    program: Program  # the model's, or one pipeline stage's
    ops: list[FusedOp]
    precision: CpuPrecision
    arena: WeightArena
    buffers: dict[Value, Floats]
    kv_layout: KVCacheLayout
    needs: MemoryRequirements


def memory() -> tuple[int, int, int]:
    """The device's total memory, the usable part of it, and the backend's fixed overhead."""
    return platform.usable_memory(), platform.usable_memory(), RUNTIME_BYTES


def memory_requirements(
    program: Program, weights: WeightSource, settings: EngineSettings, model_context: int
) -> MemoryRequirements:
    return memory_requirements_on(platform.usable_memory(), program, weights, settings, model_context)


def memory_requirements_on(
    memory: int,
    program: Program,
    weights: WeightSource,
    settings: EngineSettings,
    model_context: int,
    stage: int | None = None,
) -> MemoryRequirements:
    """For a machine with this processor and the given memory."""
    runtime = _native.Runtime(instruction_set(), 1)
    return plan_layout(runtime, program, weights, settings, model_context, memory, stage).needs


def plan_layout(
    runtime: _native.Runtime,
    program: Program,
    weights: WeightSource,
    settings: EngineSettings,
    model_context: int,
    memory: int,
    stage: int | None = None,
) -> CpuLayout:
    """For the whole program, or for one pipeline `stage` of it."""
    ops, context = fuse(program), settings.max_model_len or model_context
    precision = choose_precision(settings, ops, weights)  # for the whole model, since int4 has one budget of bits
    if stage is None:
        stage, stages, kv_layouts = 0, [program], [kv_cache_layout(program, context)]
    else:
        stages = split_stages(program, settings.pipeline_parallel_size)
        ops, kv_layouts = fuse(stages[stage]), [stage_kv_cache_layout(each, program, context) for each in stages]
    arena = WeightArena(runtime, own_ops(ops, program), precision)
    # Batches beyond a few hundred tokens do not raise throughput, unless there are many threads.
    rows = min(max(512, 64 * (settings.threads or platform.usable_cores())), 2048)
    limits = batch_limits(
        settings, model_context, sequences=256, rows=rows, pooling=program.pooling, min_chunk=program.min_chunk
    )
    buffers = assign_buffers(ops, limits.rows, limits.logit_rows)
    tables = {op.table for op in ops if isinstance(op, Embedding)} - program.shared_weights
    embedding_size = sum(math.prod(table.shape) for table in tables if not stays_mapped(weights, table))
    requirements = MemoryRequirements(
        precision=precision.description,
        weights=arena.memory.nbytes + embedding_size * (4 if weights.dtype == "float32" else 2),
        workspace=sum({id(buffer): buffer.nbytes for buffer in buffers.values()}.values()),  # values share buffers
        # All stages have the same blocks and states, so the stage that needs the most for one decides their number.
        block_bytes=max(
            each.block_bytes(lambda spec: tensor_block_bytes(runtime, spec, precision.cache, settings.block_size))
            for each in kv_layouts
        ),
        windows=kv_layouts[stage].windows,
        limits=limits,
        idle_bytes=max(_MIN_IDLE_BYTES, memory // 10),
        state_bytes=max(4 * sum(state_floats(op) for op in each.body if isinstance(op, Recurrent)) for each in stages),
    )
    return CpuLayout(stages[stage], ops, precision, arena, buffers, kv_layouts[stage], requirements)


def instruction_set() -> str:
    usable = _native.instruction_sets()
    requested = os.environ.get("OCTAVO_ISA", "").strip().lower() or usable[0]
    if requested not in usable:
        raise StartupError(
            f"OCTAVO_ISA is {requested!r}, but this processor supports only {', '.join(usable)}: pick one or unset it"
        )
    return requested
