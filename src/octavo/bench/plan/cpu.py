"""A model's footprint on CPU. The backend's own arena and buffers are laid out, which costs only address space."""

from octavo.backends.capacity import fit_capacity, step_limits
from octavo.backends.cpu import _native, platform
from octavo.backends.cpu.arena import Arena
from octavo.backends.cpu.executor import _INTERPRETER_BYTES, _LEAST_IDLE_BYTES, _instruction_set
from octavo.backends.cpu.fusion import fuse
from octavo.backends.cpu.lowering import assign_buffers, layer_page_bytes
from octavo.backends.cpu.precision import choose_precision
from octavo.backends.groups import cache_groups
from octavo.bench.plan.footprint import Footprint, room_for_kv
from octavo.bench.plan.outline import Outline
from octavo.core.settings import EngineSettings
from octavo.executors.variables import with_cpu_variables


def cpu_footprint(outline: Outline, settings: EngineSettings, memory: int | None, sharers: int) -> Footprint:
    """`memory` is that of another machine. `sharers` are the replicas and ranks that divide the machine."""
    settings, program, context = with_cpu_variables(settings), outline.program, outline.config.context
    threads = settings.threads or max(platform.usable_cores() // sharers, 1)
    memory = memory or platform.usable_memory()
    machine, ops = _native.Machine(_instruction_set(), 1), fuse(program)
    precision = choose_precision(settings, program, ops, outline.weights)
    rows = min(max(512, 64 * threads), 2048)
    limits = step_limits(settings, context, sequences=256, rows=rows, pooling=program.pooling)
    buffers = assign_buffers(ops, limits.rows, limits.logit_rows)
    work_space = sum({id(buffer): buffer.nbytes for buffer in buffers.values()}.values())
    table = program.vocabulary * outline.config.hidden_size * (4 if outline.weights.dtype == "float32" else 2)
    weights = Arena(machine, ops, precision).memory.nbytes + table
    groups = cache_groups(program, settings.max_model_len or context)
    page_bytes = groups.depth * layer_page_bytes(machine, program.attentions[0], precision.cache, settings.block_size)
    allowed = int(memory * settings.gpu_memory_utilization / sharers)
    capacity = fit_capacity(
        settings,
        context,
        limits,
        page_bytes=page_bytes,
        windows=groups.windows,
        free_bytes=room_for_kv(allowed, weights, work_space + _INTERPRETER_BYTES),
        idle_bytes=max(_LEAST_IDLE_BYTES, memory // 10),
    )
    name = f"CPU, {threads} thread{'s' * (threads > 1)}"
    return Footprint(name, precision.description, memory, weights, work_space, _INTERPRETER_BYTES, page_bytes, capacity)
