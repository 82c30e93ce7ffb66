"""What a model would take of the card. The backend measures its work space as it starts, so that is an estimate."""

from dataclasses import replace

import torch

from octavo.backends.capacity import Needs, step_limits
from octavo.backends.cuda.gpu import find_gpu
from octavo.backends.cuda.kernels.pages import Pages
from octavo.backends.cuda.loading import _HEADROOM, _ROUNDING, _SLACK, _numerics, _precision
from octavo.backends.cuda.weights import bytes_needed, choose_bits, matrices_of, stored_codings
from octavo.backends.groups import cache_groups
from octavo.backends.program import Experts, Op, Program
from octavo.checkpoints.tensors import WeightSource
from octavo.core.settings import EngineSettings

_LOGIT_COPIES = 3  # the head's output, its float32 form and the sampler's scratch


def memory() -> tuple[int, int, int]:
    """The card's memory, how much of it can be taken now, and what the backend sets aside of any share."""
    gpu = find_gpu()
    free = gpu.free_memory()
    return gpu.memory, free - min(_HEADROOM, free // 32), 0


def needs(program: Program, weights: WeightSource, settings: EngineSettings, model_context: int) -> Needs:
    gpu, numerics = replace(find_gpu(), device=torch.device("meta")), _numerics(settings, weights)
    large = gpu.memory >= 70 << 30 and "A100" not in gpu.name
    rows = 16384 if gpu.memory >= 160 << 30 else 8192 if large else 2048
    limits = step_limits(settings, model_context, sequences=1024 if large else 256, rows=rows, pooling=program.pooling)
    codings = {} if settings.quantization else stored_codings(program, weights)
    groups = cache_groups(program, settings.max_model_len or model_context)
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


def _row_width(op: Op) -> int:
    """The numbers that one row has alive during the op: its input, its products and its output."""
    if isinstance(op, Experts):
        return op.chosen * (3 * op.gates[0].shape[0] + 2 * op.out.width)
    return op.out.width + sum(sum(weight.shape[0] for weight in each) + each[0].shape[1] for each in matrices_of(op))
