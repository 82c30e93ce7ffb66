"""Start-up: choose the types, load the weights, measure what a step needs, and give the rest to the KV pool."""

import logging

import torch

from octavo.backends.capacity import StepLimits, fit_capacity, step_limits
from octavo.backends.cuda.adapters import Adapters
from octavo.backends.cuda.executor import CudaExecutor, Runner
from octavo.backends.cuda.gpu import Gpu, find_gpu, is_out_of_memory
from octavo.backends.cuda.graphs import buckets
from octavo.backends.cuda.joins import Joins
from octavo.backends.cuda.matrix import DENSE
from octavo.backends.cuda.model import Model, Numerics
from octavo.backends.cuda.warmup import warm_up
from octavo.backends.cuda.weights import Stack, bytes_needed, choose_bits, load_weights, stored_codings
from octavo.backends.program import Program
from octavo.backends.ranks import Ranks
from octavo.checkpoints.codes import Coding, describe
from octavo.checkpoints.tensors import WeightSource
from octavo.core.errors import StartupError
from octavo.core.executor import Device
from octavo.core.settings import EngineSettings

logger = logging.getLogger(__name__)

_KV_FORMATS = {
    "int8": "int8",
    "int8_per_token_head": "int8",
    "fp8": "e4m3",
    "fp8_e4m3": "e4m3",
    "fp8_per_token_head": "e4m3",
    "fp8_e5m2": "e5m2",
}
_LEAST_GRAPH_ROWS = 512  # smaller steps would spend longer on launches than on work
_SLACK = 64 << 20  # bytes, for what cuBLAS sets up in the thread that serves
_HEADROOM = 256 << 20  # never taken, whatever the share: the driver loads cuBLAS's kernels as steps first need them
_ROUNDING = 2 << 20  # what the allocator may add to a layer's pages


def load(
    program: Program, weights: WeightSource, settings: EngineSettings, model_context: int, ranks: Ranks | None = None
) -> CudaExecutor:
    return load_on(find_gpu(ranks.gpu) if ranks else find_gpu(), program, weights, settings, model_context, ranks)


def load_on(
    gpu: Gpu,
    program: Program,
    weights: WeightSource,
    settings: EngineSettings,
    model_context: int,
    ranks: Ranks | None = None,
) -> CudaExecutor:
    if gpu.real:
        logger.warning("This version of the CUDA backend has not yet run on a GPU; `make gpu-check` tests it")
    numerics = _numerics(settings, weights)
    large = gpu.memory >= 70 << 30 and "A100" not in gpu.name
    rows = 16384 if gpu.memory >= 160 << 30 else 8192 if large else 2048
    sequences = 1024 if large else 256
    if ranks:  # all must warm up and capture steps of the same sizes
        sequences, rows = ranks.least(sequences, rows)
    limits = step_limits(settings, model_context, sequences=sequences, rows=rows, pooling=program.pooling)
    torch.cuda.empty_cache()
    free = gpu.free_memory()
    budget = min(int(settings.gpu_memory_utilization * gpu.memory), free - min(_HEADROOM, free // 32))
    codings = {} if settings.quantization else stored_codings(program, weights)
    _check_weights_fit(gpu, program, codings, settings, numerics, budget)
    joins = Joins(gpu, program, ranks, numerics.invariant) if ranks else None
    try:
        return _start(gpu, program, weights, codings, settings, model_context, numerics, limits, budget, joins)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise StartupError(
            f"{gpu.name} ran out of memory at start, with {free / 1e9:.2f} GB free before loading and steps of "
            f"{limits.rows} tokens and {limits.sequences} sequences: lower --max-num-batched-tokens, --max-num-seqs "
            "or --gpu-memory-utilization, or use --quantization"
        ) from None


def _start(
    gpu: Gpu,
    program: Program,
    source: WeightSource,
    codings: dict[Stack, Coding],
    settings: EngineSettings,
    model_context: int,
    numerics: Numerics,
    limits: StepLimits,
    budget: int,
    joins: Joins | None,
) -> CudaExecutor:
    free = gpu.free_memory()
    bits = choose_bits(program, settings.quantization)
    if settings.quantization and (dense := sum(width == DENSE for width in bits.values()) - len(program.routers)):
        logger.warning("%d matrices are not quantized, because their rows are no multiple of 64 long", dense)
    weights = load_weights(gpu, program, source, bits, codings, numerics.dtype)
    context = settings.max_model_len or model_context
    slots, rank = settings.max_loras, settings.max_lora_rank
    adapters = Adapters(gpu, program, slots, rank, numerics.dtype) if settings.enable_lora else None
    model = Model(gpu, program, weights, numerics, limits, context, settings.block_size, adapters, joins)
    runner = Runner(model, limits, context)
    sizes = [] if settings.enforce_eager else buckets(min(limits.rows, max(limits.logit_rows, _LEAST_GRAPH_ROWS)))

    # A rehearsal on one page. torch keeps what it has allocated, so what is free afterwards is free at the peak.
    model.allocate_pool(1)
    page_bytes = sum(pages.nbytes for pages in model.pool)
    if gpu.real:
        runner.capture(sizes)
        torch.cuda.empty_cache()
    if not gpu.interpreted:
        warm_up(runner)
    peak = free - gpu.free_memory() + _SLACK + _ROUNDING * len(model.pool)
    if peak + page_bytes > budget:
        raise StartupError(
            f"the weights ({bytes_needed(bits, numerics.dtype, codings) / 1e9:.2f} GB) and the work space take "
            f"{peak / 1e9:.2f} GB, which leaves none of the {budget / 1e9:.2f} GB that can be used for KV: raise "
            "--gpu-memory-utilization, lower --max-num-batched-tokens or --max-num-seqs, or use --quantization int4"
        )
    capacity = fit_capacity(
        settings,
        model_context,
        limits,
        page_bytes=page_bytes,
        free_bytes=budget - peak,
        overlaps=True,
        windows=model.groups.windows,
    )

    runner.capture([])
    torch.cuda.empty_cache()
    model.allocate_pool(capacity.pages)
    runner.capture(sizes)
    if gpu.real:
        warm_up(runner)  # takes the work space back, before another process can
        torch.cuda.synchronize(gpu.device)
    return CudaExecutor(
        runner, capacity, Device("cuda", gpu.name, _precision(settings, numerics, codings), numerics.invariant)
    )


def _numerics(settings: EngineSettings, weights: WeightSource) -> Numerics:
    name = {"auto": weights.dtype, "half": "float16", "float": "float32"}.get(settings.dtype, settings.dtype)
    if settings.kv_cache_dtype not in ("auto", name, *_KV_FORMATS):
        raise StartupError(
            f"on a GPU, a 16-bit KV cache has the model's type, which is {name}: "
            f"add --dtype {settings.kv_cache_dtype}, or leave --kv-cache-dtype at auto"
        )
    return Numerics(getattr(torch, name), _KV_FORMATS.get(settings.kv_cache_dtype, "plain"), settings.batch_invariant)


def _precision(settings: EngineSettings, numerics: Numerics, codings: dict[Stack, Coding]) -> str:
    name = str(numerics.dtype).removeprefix("torch.")
    kv = {"plain": name, "int8": "int8"}.get(numerics.kv_format, f"fp8 {numerics.kv_format}")
    weights = f"the checkpoint's {describe(codings.values())}" if codings else settings.quantization or name
    return f"{weights} weights, {name} activations, {kv} KV"


def _check_weights_fit(
    gpu: Gpu, program: Program, codings: dict[Stack, Coding], settings: EngineSettings, numerics: Numerics, budget: int
) -> None:
    sizes = {name: bytes_needed(choose_bits(program, name), numerics.dtype) for name in ("int8", "int4")}
    needed = bytes_needed(choose_bits(program, settings.quantization), numerics.dtype, codings)
    if needed < budget:
        return
    remedies = [f"--quantization {name} needs {size / 1e9:.2f} GB" for name, size in sizes.items() if size < budget]
    remedy = (
        " and ".join(remedies)
        or f"even int4 needs {sizes['int4'] / 1e9:.2f} GB, so use a smaller model or --device cpu"
    )
    raise StartupError(
        f"the weights need {needed / 1e9:.2f} GB, but only {budget / 1e9:.2f} GB of {gpu.name} can be used "
        f"({gpu.free_memory() / 1e9:.2f} of {gpu.memory / 1e9:.2f} GB are free, and --gpu-memory-utilization is "
        f"{settings.gpu_memory_utilization:g}): {remedy}"
    )
