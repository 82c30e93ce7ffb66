"""A model's memory use on a GPU. Loading, the model manager and `octavo plan` all use this one calculation.

Loading measures the workspace; here it is an estimate. Nothing imports torch until it looks for a GPU.
"""

from dataclasses import dataclass
from typing import NamedTuple

from octavo.backends.capacity import BatchLimits, MemoryRequirements, batch_limits, kv_cache_layout
from octavo.backends.cuda.layout import (
    FusedWeights,
    bytes_needed,
    own_bits,
    rope_table_width,
    split_mixed_formats,
    stored_formats,
    vector_bytes,
)
from octavo.backends.sharding import Communicator
from octavo.config.settings import EngineSettings
from octavo.core.errors import StartupError
from octavo.core.executor import needs_whole_prompts
from octavo.loader.weights import QuantFormat, WeightSource, describe_formats
from octavo.models.program import CacheSpec, GatedLinear, MoE, Op, Program, operands_of

FP8_CAPABILITY = 89  # the first with FP8 tensor cores

_KV_FORMATS = {
    "int8": "int8",
    "int8_per_token_head": "int8",
    "fp8": "e4m3",
    "fp8_e4m3": "e4m3",
    "fp8_per_token_head": "e4m3",
    "fp8_e5m2": "e5m2",
}
_SLACK = 64 << 20  # bytes, for what cuBLAS sets up in the thread that serves
_HEADROOM = 256 << 20  # always left free: the driver loads cuBLAS's kernels as steps first need them
_ROUNDING = 2 << 20  # what the allocator may add to each tensor of KV or states
_LOGIT_COPIES = 3  # the head's output, its float32 form and the sampler's scratch
_PARTIALS_PER_ROW = 6  # about what `AttentionPlanner.max_partials` comes to
_MIN_PARTIAL_ROWS = 256


class GpuSpec(NamedTuple):
    name: str
    capability: int
    memory: int


@dataclass(frozen=True, slots=True)
class Numerics:
    dtype: str  # torch's name for it
    kv_format: str  # as in `KVCacheTensor`
    invariant: bool

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2


def memory() -> tuple[int, int, int]:
    """The GPU's total memory, the part of it that is usable now, and the backend's fixed overhead."""
    from octavo.backends.cuda.gpu import find_gpu

    gpu = find_gpu()
    return gpu.memory, usable_memory(gpu.free_memory()), 0


def usable_memory(free: int) -> int:
    return free - min(_HEADROOM, free // 32)


def unmeasured_bytes(cache_tensors: int) -> int:
    """Memory that the profiling run does not show."""
    return _SLACK + _ROUNDING * cache_tensors


def memory_requirements(
    program: Program, weights: WeightSource, settings: EngineSettings, model_context: int
) -> MemoryRequirements:
    from octavo.backends.cuda.gpu import find_gpu

    return memory_requirements_on(find_gpu().spec, program, weights, settings, model_context)


def memory_requirements_on(
    gpu: GpuSpec, program: Program, weights: WeightSource, settings: EngineSettings, model_context: int
) -> MemoryRequirements:
    numerics, context = choose_numerics(program, settings, weights), settings.max_model_len or model_context
    limits = choose_limits(gpu, program, settings, model_context)
    program = program if settings.quantization else split_mixed_formats(program, weights)
    quant_formats = {} if settings.quantization else stored_formats(program, weights)
    kv_layout = kv_cache_layout(program, context)
    matrices = bytes_needed(own_bits(program, settings.quantization), numerics.itemsize, quant_formats)
    row_width = max(map(_row_width, program.ops if needs_whole_prompts(program.pooling) else program.body))
    row_width += program.feature_width + (aux.width if (aux := program.outputs.get("aux_hidden_states")) else 0)
    tail_operands = limits.logit_rows * sum(value.width for value in program.tail_operands)
    activations = (limits.rows * row_width + tail_operands) * numerics.itemsize
    logits = limits.logit_rows * program.output.width * 4 * (1 if program.pooling else _LOGIT_COPIES)
    rope_tables = context * 2 * 4 * sum(map(rope_table_width, {op.rope for op in program.attentions}))
    attention_width = max((op.out.width for op in program.attentions), default=0)
    partials = max(max_cascade_rows(limits), _MIN_PARTIAL_ROWS) * attention_width * 4 * _PARTIALS_PER_ROW
    block_tables = limits.sequences * -(-context // settings.block_size) * len(kv_layout.windows) * 4
    unmeasured = unmeasured_bytes(len(kv_layout.tensors) + len(program.state_sizes))
    return MemoryRequirements(
        describe_precision(gpu, settings, numerics, quant_formats),
        matrices + vector_bytes(program, numerics.itemsize),
        activations + logits + rope_tables + partials + block_tables + unmeasured,
        kv_layout.block_bytes(lambda spec: settings.block_size * _token_bytes(spec, numerics)),
        kv_layout.windows,
        limits,
        state_bytes=4 * sum(program.state_sizes),
    )


def max_cascade_rows(limits: BatchLimits) -> int:
    """As in `AttentionPlanner`. Prompts that run whole share no prefix."""
    return 0 if needs_whole_prompts(limits.pooling) else limits.logit_rows


def _token_bytes(spec: CacheSpec, numerics: Numerics) -> int:
    """In a `KVCacheTensor`."""
    vector = spec.head_size * numerics.itemsize if numerics.kv_format == "plain" else spec.head_size + 4
    return (1 if spec.latent else 2) * spec.num_kv_heads * vector


def choose_limits(
    gpu: GpuSpec, program: Program, settings: EngineSettings, model_context: int, ranks: Communicator | None = None
) -> BatchLimits:
    large = gpu.memory >= 70 << 30 and "A100" not in gpu.name
    rows = 16384 if gpu.memory >= 160 << 30 else 8192 if large else 2048
    sequences = 1024 if large else 256
    if ranks:  # all must warm up and capture steps of the same sizes
        sequences, rows = ranks.all_reduce_min(sequences, rows)
    return batch_limits(
        settings, model_context, sequences=sequences, rows=rows, pooling=program.pooling, min_chunk=program.min_chunk
    )


def choose_numerics(program: Program, settings: EngineSettings, weights: WeightSource) -> Numerics:
    # As in vLLM, a float32 checkpoint runs in 16 bits, and a pooling model prefers float16.
    half = weights.dtype == "float16" or (weights.dtype == "float32" and program.pooling)
    auto = "float16" if half and not program.overflows_float16 else "bfloat16"
    name = {"auto": auto, "half": "float16", "float": "float32"}.get(settings.dtype, settings.dtype)
    if name == "float16" and program.overflows_float16:
        raise StartupError(f"this model's activations overflow --dtype {settings.dtype}: remove it, or give bfloat16")
    if settings.kv_cache_dtype not in ("auto", name, *_KV_FORMATS):
        raise StartupError(
            f"on a GPU, a 16-bit KV cache has the model's type, which is {name}: "
            f"add --dtype {settings.kv_cache_dtype}, or leave --kv-cache-dtype at auto"
        )
    return Numerics(name, _KV_FORMATS.get(settings.kv_cache_dtype, "plain"), settings.batch_invariant)


def describe_precision(
    gpu: GpuSpec, settings: EngineSettings, numerics: Numerics, quant_formats: dict[FusedWeights, QuantFormat]
) -> str:
    name = numerics.dtype
    kv = {"plain": name, "int8": "int8"}.get(numerics.kv_format, f"fp8 {numerics.kv_format}")
    weights = (
        f"the checkpoint's {describe_formats(quant_formats.values())}"
        if quant_formats
        else settings.quantization or name
    )
    fp8 = settings.quantization == "fp8" or any(quant_format.kind == "e4m3" for quant_format in quant_formats.values())
    activations = f"{name} and FP8" if fp8 and gpu.capability >= FP8_CAPABILITY and name != "float32" else name
    return f"{weights} weights, {activations} activations, {kv} KV"


def _row_width(op: Op) -> int:
    """The number of live activations per token during the op: its input, intermediate results and output."""
    if isinstance(op, MoE):
        return op.routing.top_k * (3 * op.ups[0].shape[0] + 2 * op.out.width)
    before_gate = 2 * op.out.width if isinstance(op, GatedLinear) else 0
    return op.out.width + before_gate + sum(value.width for value in set(operands_of(op)))
