"""A model's footprint on an NVIDIA card, which need not be here: its tensors are laid out on torch's meta device."""

from importlib import import_module

from octavo.backends.capacity import Needs, step_limits
from octavo.backends.cuda.gpu import Gpu, find_gpu
from octavo.backends.cuda.kernels.pages import Pages
from octavo.backends.cuda.loading import _HEADROOM, _ROUNDING, _SLACK, _numerics, _precision
from octavo.backends.cuda.needs import _LOGIT_COPIES, _row_width
from octavo.backends.cuda.weights import bytes_needed, choose_bits, stored_codings
from octavo.backends.groups import cache_groups
from octavo.backends.program import Program
from octavo.bench.plan.footprint import Footprint, fit
from octavo.bench.plan.outline import Outline
from octavo.checkpoints.tensors import WeightSource
from octavo.core.settings import EngineSettings

_DRIVER_BYTES = 512 << 20  # the CUDA context, which the share of memory does not count


def cuda_footprint(outline: Outline, settings: EngineSettings, card: tuple[str, int] | None) -> Footprint:
    """`card` is the name and the memory of one that is not here."""
    name, memory = card or ((here := find_gpu()).name, here.memory)
    gpu, context = Gpu(import_module("torch").device("meta"), name, 80, 1, memory), outline.config.context
    found = needs(outline.program, outline.weights, settings, context, gpu)
    allowed = min(int(settings.gpu_memory_utilization * memory), memory - _DRIVER_BYTES - _HEADROOM)
    return Footprint(name, memory, found, 0, fit(found, settings, context, allowed), exact=False)


def needs(program: Program, weights: WeightSource, settings: EngineSettings, context: int, gpu: Gpu) -> Needs:
    """As the backend's `needs`, which knows only the card that is here."""
    numerics, large = _numerics(settings, weights), gpu.memory >= 70 << 30 and "A100" not in gpu.name
    rows = 16384 if gpu.memory >= 160 << 30 else 8192 if large else 2048
    limits = step_limits(settings, context, sequences=1024 if large else 256, rows=rows, pooling=program.pooling)
    codings = {} if settings.quantization else stored_codings(program, weights)
    groups = cache_groups(program, settings.max_model_len or context)
    page = Pages.allocate(gpu, 1, settings.block_size, program.attentions[0].heads, numerics.kv_format, numerics.dtype)
    activations = limits.rows * max(map(_row_width, program.body[1:])) * numerics.dtype.itemsize
    return Needs(
        _precision(settings, numerics, codings),
        bytes_needed(choose_bits(program, settings.quantization), numerics.dtype, codings),
        activations + limits.logit_rows * program.width * 4 * _LOGIT_COPIES + _SLACK + _ROUNDING * groups.depth,
        page.nbytes * groups.depth,
        groups.windows,
        limits,
    )
