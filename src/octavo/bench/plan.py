"""`octavo plan`: how a model divides a device's memory.

It runs the backends' own sizing code on the model's config, so it downloads no weights.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from octavo.backends.capacity import MemoryRequirements
from octavo.backends.cuda import memory as cuda_memory
from octavo.backends.sharding import TPRank, shard_model, valid_tp_sizes
from octavo.config.settings import EngineSettings
from octavo.core import platform
from octavo.core.errors import StartupError, raise_startup_errors
from octavo.core.executor import Capacity, peak_blocks
from octavo.distributed.composite import reserved_memory
from octavo.distributed.devices import choose_device
from octavo.distributed.loading import (
    pipeline_problems,
    quantization_on_load,
    require_room_for_head,
    with_head_if_it_fits,
    with_precision,
)
from octavo.distributed.placement import apply_cpu_env, threads_per_rank_from_env
from octavo.kv.manager import first_block_in_window
from octavo.loader import Checkpoint, open_checkpoint
from octavo.loader.checkpoint import read_served_config
from octavo.loader.drafter import DraftModel
from octavo.loader.files import in_hub_cache, read_json
from octavo.loader.hub import resolve_model
from octavo.loader.quantized import SIDE_FILES
from octavo.loader.speculation import declared_mtp_head, drafter_settings
from octavo.loader.weights import (
    ALL_ROWS,
    MAX_GROUP_SIZE,
    MXFP4,
    NVFP4,
    QuantFormat,
    QuantizedWeight,
    Tensor,
    WeightSource,
    kernel_group_size,
)
from octavo.models import build_program
from octavo.models.config import ModelConfig, QuantizationConfig, TensorType
from octavo.models.config_dict import ConfigDict
from octavo.models.draft_heads import with_aux_hidden_states
from octavo.models.family import LM_HEAD, Shape
from octavo.models.program import GatedLinear, Linear, MoE, Program, weights_of

_CUDA_CONTEXT_BYTES = 512 << 20  # not counted by --gpu-memory-utilization

# In MiB, as nvidia-smi shows them, which is less than the advertised size for some GPUs.
GPU_MEMORY = {
    "A10G": 23028,
    "A100-40GB": 40960,
    "A100-80GB": 81920,
    "B200": 183359,
    "H100": 81559,
    "H200": 143771,
    "L4": 23034,
    "L40S": 46068,
    "RTX-3090": 24576,
    "RTX-4090": 24564,
    "RTX-5090": 32607,
}

_TEXT_MODEL = re.compile(r"(model\\?\.)?language_model(\\?\.model)?|backbone")  # as checkpoints name it
_WITHOUT_FP8 = ("A10G", "A100", "RTX-3090")  # Ampere


@dataclass(frozen=True)
class Hardware:
    """The device that `octavo serve` would use on this machine, unless `gpu` or `memory` describes another."""

    gpu: str | None = None
    memory: int | None = None
    replicas: int = 1


@dataclass(frozen=True)
class ModelSpec:
    """What is known about a model without reading its weights."""

    config: ModelConfig
    program: Program
    weights: WeightSource  # used only for its dtypes and quantization formats
    head: DraftModel | None = None  # for MTP


@dataclass(frozen=True)
class MemoryPlan:
    """How one device's memory is divided. Sizes are in bytes."""

    device: str
    memory: int
    requirements: MemoryRequirements
    reserve: int  # for Python, the tokenizer and the server
    capacity: Capacity
    encoder: int  # the weights and workspace for images or audio
    head: int  # the same for an MTP head, whose keys and values count as the model's
    exact: bool = True

    @property
    def kv_cache_bytes(self) -> int:
        return self.capacity.blocks * self.requirements.block_bytes

    @property
    def states_limit_sequences(self) -> bool:
        return self.capacity.sequences < self.requirements.limits.sequences

    def decode_blocks(self, tokens: int) -> int:
        """The most blocks that a sequence holds while it decodes to this length: when it starts its last block."""
        size, last = self.capacity.block_size, (tokens - 1) // self.capacity.block_size
        return sum(last + 1 - first_block_in_window(last * size, window, size) for window in self.capacity.windows)

    def max_sequences(self, tokens: int) -> int:
        """A prefill also holds a step's blocks beside its sliding windows, so the last sequence needs more."""
        capacity = self.capacity
        if tokens > capacity.context:
            return 0
        prefill_blocks = peak_blocks(tokens, capacity.rows, capacity.windows, capacity.block_size)
        count = (capacity.blocks - prefill_blocks) // self.decode_blocks(tokens) + 1
        return min(count, capacity.sequences) if self.states_limit_sequences else count


def describe_memory(spec: ModelSpec, settings: EngineSettings, hardware: Hardware, lengths: Sequence[int]) -> list[str]:
    """Return the lines to print. Without `lengths`, a few up to the context length are shown."""
    plan = plan_memory(spec, settings, hardware)
    capacity, requirements = plan.capacity, plan.requirements
    per_token = requirements.block_bytes * len(capacity.windows) / capacity.block_size
    total, used = spec.program.num_parameters, spec.program.num_active_parameters
    active = f" ({_format_millions(used)} active)" if used < total else ""
    lines = [
        f"Model       {settings.model}, {_format_millions(total)} parameters{active}",
        f"Device      {plan.device}, {_format_bytes(plan.memory)}{_accuracy_note(plan, hardware)}",
        f"Precision   {requirements.precision}",
        "",
    ]
    counts = {
        "stages": settings.pipeline_parallel_size,
        "ranks": settings.tensor_parallel_size,
        "replicas": hardware.replicas,
    }
    if parts := [f"each of {count} {name}" for name, count in counts.items() if count > 1]:
        lines.append(f"For {' of '.join(parts)}{', at most' * (settings.pipeline_parallel_size > 1)}:")
    lines += [
        f"Weights     {_format_bytes(requirements.weights):>9}",
        f"Workspace   {_format_bytes(requirements.workspace):>9}  for steps of {capacity.rows:,} tokens",
    ]
    if plan.encoder:
        lines.append(f"Encoder     {_format_bytes(plan.encoder):>9}  for images or audio")
    if plan.head:
        lines.append(f"MTP head    {_format_bytes(plan.head):>9}  for speculative decoding")
    if plan.reserve:
        lines.append(f"Reserve     {_format_bytes(plan.reserve):>9}  for the runtime")
    if capacity.states:
        lines.append(
            f"States      {_format_bytes(capacity.states * requirements.state_bytes):>9}  "
            f"{capacity.states:,} for the recurrent layers, at {_format_bytes(requirements.state_bytes)} each"
        )
    lines += [
        f"KV cache    {_format_bytes(plan.kv_cache_bytes):>9}  {capacity.tokens:,} tokens, "
        f"at {_format_bytes(per_token)} each{' or less, with sliding windows' if any(capacity.windows) else ''}",
        "",
        f"{'Tokens':>9}{'KV each':>12}{'Sequences that fit':>21}",
    ]
    defaults = [length for length in (512, 2048, 8192, 32768) if length < capacity.context]
    for length in lengths or [*defaults, capacity.context]:
        count, size = plan.max_sequences(length), plan.decode_blocks(length) * requirements.block_bytes
        note = ""
        if length > capacity.context:
            note = f"  (the context is {capacity.context:,})"
        elif plan.states_limit_sequences and count == capacity.sequences:
            note = "  (limited by the states)"
        elif count > capacity.sequences:
            note = f"  (--max-num-seqs lets {capacity.sequences:,} run)"
        lines.append(f"{length:>9,}{_format_bytes(size):>12}{count:>21,}{note}")
    if settings.enable_lora:
        lines += ["", "The memory for LoRA adapters is not included."]
    if drafter_settings(settings):
        lines += ["", "The memory for the drafter is not included."]
    return lines


def plan_memory(spec: ModelSpec, settings: EngineSettings, hardware: Hardware) -> MemoryPlan:
    """Plan one replica or, if it has several ranks, the largest."""

    def attempt(whole: Checkpoint, settings: EngineSettings) -> MemoryPlan:
        plan = _plan(spec, whole, settings, hardware)
        require_room_for_head(plan.capacity, whole, settings)
        return plan

    whole = Checkpoint(settings.model, Path(), spec.config, {}, spec.weights, None, drafter=spec.head)
    return with_head_if_it_fits(attempt, whole, settings)


def _plan(spec: ModelSpec, whole: Checkpoint, settings: EngineSettings, hardware: Hardware) -> MemoryPlan:
    """`whole` gives the encoder and the head, which are not split between ranks."""
    if settings.quantization and not (quantization_on_load(settings, spec.config) or spec.config.quantization):
        raise StartupError(
            f"--quantization {settings.quantization} names a checkpoint's format, but {settings.model} is not "
            "quantized: plan the quantized checkpoint, or pass int8 or int4"
        )
    settings = with_precision(settings, spec.config)
    if hardware.gpu and settings.device == "cpu":
        raise StartupError("--gpu and --device cpu select different devices: remove one")
    if whole.drafter:
        spec = replace(spec, program=with_aux_hidden_states(spec.program, whole.drafter.target_layers))
    spec, target_gpu = _largest_rank(spec, settings), _target_gpu(hardware)
    other_gpu = hardware.gpu or (hardware.memory and settings.device == "cuda")  # which needs no torch
    device = "cuda" if other_gpu else choose_device(settings.device)
    if settings.pipeline_parallel_size > 1:
        raise_startup_errors(pipeline_problems(spec.program, settings, device))
    if device == "cpu":
        num_workers = hardware.replicas * settings.world_size // settings.nnodes
        return _plan_cpu(spec, whole, settings, hardware.memory, num_workers)
    return _plan_cuda(spec, whole, settings, target_gpu)


def _largest_rank(spec: ModelSpec, settings: EngineSettings) -> ModelSpec:
    if (ranks := settings.tensor_parallel_size) == 1:
        return spec
    if ranks not in (sizes := valid_tp_sizes(spec.program)):
        raise StartupError(
            f"the attention heads of {settings.model} cannot be split {ranks} ways: "
            f"--tensor-parallel-size can be {', '.join(map(str, sizes))}"
        )
    return ModelSpec(spec.config, *shard_model(spec.program, spec.weights, TPRank(ranks - 1, ranks)))


def _target_gpu(hardware: Hardware) -> cuda_memory.GpuSpec | None:
    name = "-".join((hardware.gpu or "GPU").upper().replace("_", " ").removeprefix("NVIDIA").split())
    capability = 80 if name.startswith(_WITHOUT_FP8) else cuda_memory.FP8_CAPABILITY
    if hardware.memory:
        return cuda_memory.GpuSpec(name, capability, hardware.memory)
    if hardware.gpu and name not in GPU_MEMORY:
        raise StartupError(
            f"--gpu {hardware.gpu} is not one of {', '.join(GPU_MEMORY)}: choose one, or add --device-memory"
        )
    return cuda_memory.GpuSpec(name, capability, GPU_MEMORY[name] << 20) if hardware.gpu else None


def _plan_cpu(
    spec: ModelSpec, whole: Checkpoint, settings: EngineSettings, memory: int | None, num_workers: int
) -> MemoryPlan:
    """`memory` overrides this machine's. `num_workers` counts the replicas and ranks that share the machine."""
    from octavo.backends.cpu.memory import RUNTIME_BYTES, memory_requirements_on

    threads = (
        settings.threads or threads_per_rank_from_env(num_workers) or max(platform.usable_cores() // num_workers, 1)
    )
    settings, memory = apply_cpu_env(replace(settings, threads=threads)), memory or platform.usable_memory()
    stages = range(settings.pipeline_parallel_size) if settings.pipeline_parallel_size > 1 else [None]
    requirements = max(
        (memory_requirements_on(memory, spec.program, spec.weights, settings, spec.config.context, n) for n in stages),
        key=lambda each: each.weights + each.workspace,
    )
    allowed = int(memory * settings.gpu_memory_utilization / num_workers)
    reserved = reserved_memory(whole, settings, partial(memory_requirements_on, memory))
    requirements = replace(requirements, block_bytes=requirements.block_bytes + reserved.block_bytes)
    capacity = _fit(requirements, settings, spec.config.context, allowed - RUNTIME_BYTES - reserved.bytes)
    device = f"CPU, {threads} thread{'s' * (threads > 1)}"
    return MemoryPlan(
        device, memory, requirements, RUNTIME_BYTES, capacity, reserved.encoder_bytes, reserved.drafter_bytes
    )


def _plan_cuda(
    spec: ModelSpec, whole: Checkpoint, settings: EngineSettings, gpu: cuda_memory.GpuSpec | None
) -> MemoryPlan:
    """Without a `gpu`, this plans for the local one."""
    if not gpu:
        from octavo.backends.cuda.gpu import find_gpu

        gpu = find_gpu().spec
    context, usable = spec.config.context, cuda_memory.usable_memory(gpu.memory - _CUDA_CONTEXT_BYTES)
    measure = partial(cuda_memory.memory_requirements_on, gpu)
    requirements = measure(spec.program, spec.weights, settings, context)
    reserved = reserved_memory(whole, settings, measure)
    requirements = replace(requirements, block_bytes=requirements.block_bytes + reserved.block_bytes)
    allowed = min(int(settings.gpu_memory_utilization * gpu.memory), usable)
    capacity = _fit(requirements, settings, context, allowed - reserved.bytes)
    return MemoryPlan(
        gpu.name, gpu.memory, requirements, 0, capacity, reserved.encoder_bytes, reserved.drafter_bytes, exact=False
    )


def _fit(requirements: MemoryRequirements, settings: EngineSettings, context: int, allowed: int) -> Capacity:
    if (free := allowed - requirements.weights - requirements.workspace) <= 0:
        raise StartupError(
            f"the model does not fit: the weights need {requirements.weights / 1e9:.2f} GB and the workspace "
            f"{requirements.workspace / 1e9:.2f} GB, but only {max(allowed, 0) / 1e9:.2f} GB is available: try "
            f"--quantization int4, {settings.world_size_flag} over several devices, or a higher "
            "--gpu-memory-utilization"
        )
    return requirements.capacity_within(free, settings, context)


def read_model_spec(settings: EngineSettings) -> ModelSpec:
    if settings.model.lower().endswith(".gguf"):  # the config is in the file's header
        checkpoint = open_checkpoint(settings)
        return ModelSpec(checkpoint.config, build_program(checkpoint.config), checkpoint.weights)
    folder = resolve_model(
        settings.model,
        weights=False,
        tokenizer=False,
        revision=settings.revision,
        download_dir=settings.download_dir,
        token=settings.hf_token,
        overrides=settings.hf_overrides,
    )
    config = read_served_config(folder, settings)
    if (settings.max_model_len or 0) > config.context:
        raise StartupError(
            f"--max-model-len is {settings.max_model_len}, but {settings.model} supports at most {config.context} "
            "tokens: lower it, or leave it out"
        )
    program, quant_formats = build_program(config), {}
    if config.quantization:
        quant_formats = _declared_formats(program, config.quantization, _quantization_section(folder, settings))
    mapped = settings.load_format != "dummy" and in_hub_cache(folder / "config.json")
    weights = _DeclaredWeights(settings.model, config.dtype, quant_formats, mapped)
    head = declared_mtp_head(Checkpoint(settings.model, folder, config, {}, weights, None), settings)
    return ModelSpec(config, program, weights, head)


def _quantization_section(folder: Path, settings: EngineSettings) -> ConfigDict:
    hf = ConfigDict(read_json(folder / "config.json") | (settings.hf_overrides or {}))
    files = (ConfigDict(read_json(folder / name)) for name in SIDE_FILES if (folder / name).exists())
    sections = (*map(hf.section, ("quantization_config", "compression_config")), *files)
    section = next((each for each in sections if each.content), hf)
    return nested if (nested := section.section("quantization")).content else section


def _declared_formats(
    program: Program, quantization: QuantizationConfig, section: ConfigDict
) -> dict[str, QuantFormat]:
    """Quantizers leave out embeddings, the LM head and routers. In gpt-oss, they leave out all but the experts."""
    quant_format, excluded = _declared_format(quantization, section), _excluded_modules(section)
    kinds = MoE if quantization.method == "mxfp4" else MoE | Linear | GatedLinear
    unquantized = {
        LM_HEAD,
        *(weight.name for op in (program.ops[0], *program.exact_linears) for weight in weights_of(op)),
    }
    quant_formats = {}
    for weight in (weight for op in program.ops if isinstance(op, kinds) for weight in weights_of(op)):
        module = weight.name.removesuffix(".weight")
        if len(weight.shape) == 2 and weight.name not in unquantized and not excluded.search(module):
            inputs = weight.shape[1]
            own = replace(quant_format, group=kernel_group_size(quant_format.group or inputs, inputs))
            if own.has_kernel(inputs):
                quant_formats[weight.name] = own
    return quant_formats


def _declared_format(quantization: QuantizationConfig, section: ConfigDict) -> QuantFormat:
    """A group size of 0 means one scale per row. A checkpoint that mixes formats counts as its first."""
    if quantization.method == "fp8":
        return QuantFormat("e4m3", 8, MAX_GROUP_SIZE)
    if quantization.method in ("mxfp4", "modelopt"):
        algorithm = str(section.content.get("quant_algo", quantization.method)).upper()
        return {"MXFP4": MXFP4, "MXFP8": QuantFormat("e4m3", 8, MXFP4.group)}.get(algorithm, NVFP4)
    if quantization.method != "compressed-tensors":
        return QuantFormat("whole", section.get_int("bits", 4), quantization.group)
    groups = section.section("config_groups")
    scheme = groups.section(next(iter(groups.content), "")).section("weights")
    bits, group = scheme.get_int("num_bits", 8), max(scheme.get_int("group_size", 0, minimum=-1), 0)
    return QuantFormat(
        "whole" if scheme.content.get("type") != "float" else "e2m1" if bits == 4 else "e4m3", bits, group
    )


def _excluded_modules(section: ConfigDict) -> re.Pattern[str]:
    """Matches the modules that the config lists as not quantized, by name, glob or `re:` pattern."""
    patterns = []
    for key in ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules"):
        for listed in map(str, section.get_list(key, [])):
            name = _TEXT_MODEL.sub("model", listed)
            glob = re.escape(name).replace(r"\*", ".*")
            patterns.append(f"^(?:{name[3:]})" if name.startswith("re:") else rf"\b{glob}\b")
    try:
        return re.compile("|".join(patterns) or "$^")
    except re.error as error:
        raise StartupError(f"quantization_config lists a pattern that is not valid ({error}): correct it") from None


@dataclass(frozen=True)
class _DeclaredWeights:
    """A `WeightSource` that knows the formats that config.json declares, but has no data."""

    name: str
    dtype: TensorType
    quant_formats: dict[str, QuantFormat]
    embedding_stays_mapped: bool
    identity: None = None

    def quant_format(self, name: str) -> QuantFormat | None:
        return self.quant_formats.get(name)

    def read(self, name: str, shape: Shape) -> Tensor:
        raise KeyError(name)

    def read_quantized(self, name: str, rows: slice = ALL_ROWS) -> QuantizedWeight:
        raise KeyError(name)


def _accuracy_note(plan: MemoryPlan, hardware: Hardware) -> str:
    if hardware.gpu or hardware.memory:
        return " (an estimate for other hardware)"
    return " (this machine)" if plan.exact else " (this machine; the workspace is an estimate)"


def _format_millions(count: int) -> str:
    return f"{count / 1e6:,.{0 if count > 1e7 else 1}f} million"


def _format_bytes(size: float) -> str:
    unit, name = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{size / unit:,.{2 if size < 10 * unit else 1 if size < 100 * unit else 0}f} {name}"
