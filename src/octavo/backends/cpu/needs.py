"""What a model would take on CPU. The backend's own arena and buffers are laid out, which costs only address space."""

import math

from octavo.backends.capacity import Needs, step_limits
from octavo.backends.cpu import _native, platform
from octavo.backends.cpu.arena import Arena
from octavo.backends.cpu.executor import _INTERPRETER_BYTES, _LEAST_IDLE_BYTES, _instruction_set
from octavo.backends.cpu.fusion import fuse
from octavo.backends.cpu.lowering import assign_buffers, layer_page_bytes
from octavo.backends.cpu.precision import choose_precision
from octavo.backends.groups import cache_groups
from octavo.backends.program import Embed, Program
from octavo.checkpoints.tensors import WeightSource
from octavo.core.settings import EngineSettings


def memory() -> tuple[int, int, int]:
    """The device's memory, how much of it can be taken, and what the backend sets aside of any share."""
    return platform.usable_memory(), platform.usable_memory(), _INTERPRETER_BYTES


def needs(program: Program, weights: WeightSource, settings: EngineSettings, model_context: int) -> Needs:
    machine, ops = _native.Machine(_instruction_set(), 1), fuse(program)
    precision = choose_precision(settings, program, ops, weights)
    rows = min(max(512, 64 * (settings.threads or platform.usable_cores())), 2048)
    limits = step_limits(settings, model_context, sequences=256, rows=rows, pooling=program.pooling)
    buffers = assign_buffers(ops, limits.rows, limits.logit_rows)
    tables = sum(math.prod(op.table.shape) for op in ops if isinstance(op, Embed))
    groups = cache_groups(program, settings.max_model_len or model_context)
    return Needs(
        precision.description,
        Arena(machine, ops, precision).memory.nbytes + tables * (4 if weights.dtype == "float32" else 2),
        sum({id(buffer): buffer.nbytes for buffer in buffers.values()}.values()),
        groups.depth * layer_page_bytes(machine, program.attentions[0], precision.cache, settings.block_size),
        groups.windows,
        limits,
        max(_LEAST_IDLE_BYTES, platform.usable_memory() // 10),
    )
