"""A model's footprint on an NVIDIA card, which need not be here: its tensors are laid out on torch's meta device.

The backend measures its work space as it starts, so that alone is estimated.
"""

from importlib import import_module

from octavo.backends.capacity import fit_capacity, step_limits
from octavo.backends.cuda.gpu import Gpu, find_gpu
from octavo.backends.cuda.kernels.pages import Pages
from octavo.backends.cuda.loading import _HEADROOM, _ROUNDING, _SLACK, _numerics, _precision
from octavo.backends.cuda.weights import bytes_needed, choose_bits, matrices_of, stored_codings
from octavo.backends.groups import cache_groups
from octavo.backends.program import Experts, Op
from octavo.bench.plan.footprint import Footprint, room_for_kv
from octavo.bench.plan.outline import Outline
from octavo.core.settings import EngineSettings

_DRIVER_BYTES = 512 << 20  # the CUDA context, which the share of memory does not count
_LOGIT_COPIES = 3  # the head's output, its float32 form and the sampler's scratch


def cuda_footprint(outline: Outline, settings: EngineSettings, card: tuple[str, int] | None) -> Footprint:
    """`card` is the name and the memory of one that is not here."""
    name, memory = card or ((here := find_gpu()).name, here.memory)
    gpu = Gpu(import_module("torch").device("meta"), name, 80, 1, memory)
    program, context, numerics = outline.program, outline.config.context, _numerics(settings, outline.weights)
    large = memory >= 70 << 30 and "A100" not in name
    rows = 16384 if memory >= 160 << 30 else 8192 if large else 2048
    limits = step_limits(settings, context, sequences=1024 if large else 256, rows=rows, pooling=program.pooling)
    codings = {} if settings.quantization else stored_codings(program, outline.weights)
    weights = bytes_needed(choose_bits(program, settings.quantization), numerics.dtype, codings)
    groups = cache_groups(program, settings.max_model_len or context)
    page = Pages.allocate(gpu, 1, settings.block_size, program.attentions[0].heads, numerics.kv_format, numerics.dtype)
    activations = limits.rows * max(map(_row_width, program.body[1:])) * numerics.dtype.itemsize
    work_space = activations + limits.logit_rows * program.width * 4 * _LOGIT_COPIES
    runtime, page_bytes = _SLACK + _ROUNDING * groups.depth, page.nbytes * groups.depth
    allowed = min(int(settings.gpu_memory_utilization * memory), memory - _DRIVER_BYTES - _HEADROOM)
    free = room_for_kv(allowed, weights, work_space + runtime)
    capacity = fit_capacity(settings, context, limits, page_bytes=page_bytes, free_bytes=free, windows=groups.windows)
    precision = _precision(settings, numerics, codings)
    return Footprint(name, precision, memory, weights, work_space, runtime, page_bytes, capacity, exact=False)


def _row_width(op: Op) -> int:
    """The numbers that one row has alive during the op: its input, its products and its output."""
    if isinstance(op, Experts):
        return op.chosen * (3 * op.gates[0].shape[0] + 2 * op.out.width)
    return op.out.width + sum(sum(weight.shape[0] for weight in each) + each[0].shape[1] for each in matrices_of(op))
