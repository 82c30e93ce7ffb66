"""Loads a model onto one device of this process, by itself or as the first of several ranks."""

import gc
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import TypeVar

from octavo.backends.capacity import NOTHING_RESERVED, MemoryRequirements, Reserved
from octavo.backends.pipeline import max_stages
from octavo.backends.sharding import Communicator, valid_tp_sizes
from octavo.config.settings import EngineSettings, Quantization
from octavo.core.errors import DeviceMemoryError, StartupError, install_hint, raise_startup_errors
from octavo.core.executor import Capacity, Executor
from octavo.distributed.composite import CompositeExecutor, Measure, Part, load_beside, reserved_memory
from octavo.distributed.devices import choose_device
from octavo.distributed.placement import apply_cpu_env
from octavo.distributed.ray_utils import require_ray
from octavo.loader import Checkpoint
from octavo.models import build_program
from octavo.models.config import ModelConfig
from octavo.models.draft_heads import with_aux_hidden_states
from octavo.models.program import Program

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_MIN_CONTEXT_BESIDE_HEAD = 32_768  # a head that nobody asked for may shorten the context, but not below this


def open_executor(checkpoint: Checkpoint, settings: EngineSettings) -> Executor:
    return with_head_if_it_fits(_open, checkpoint, settings)


def with_head_if_it_fits(
    attempt: Callable[[Checkpoint, EngineSettings], _Result], checkpoint: Checkpoint, settings: EngineSettings
) -> _Result:
    """Load or plan a model. If that fails with an MTP head that nobody asked for, try again without the head."""
    try:
        return attempt(checkpoint, settings)
    except (StartupError, DeviceMemoryError) as error:
        if not _has_optional_head(checkpoint):
            raise
        reason = str(error)
    gc.collect()
    # The settings change too, because other ranks open the checkpoint from them.
    result = attempt(replace(checkpoint, drafter=None), replace(settings, speculative_config={"method": "suffix"}))
    logger.warning("The MTP head is left out. With it: %s", reason)  # only now is it sure that the head was at fault
    return result


def require_room_for_head(capacity: Capacity, checkpoint: Checkpoint, settings: EngineSettings) -> None:
    wanted = min(settings.max_model_len or checkpoint.config.context, _MIN_CONTEXT_BESIDE_HEAD)
    if _has_optional_head(checkpoint) and capacity.context < wanted and not settings.num_gpu_blocks_override:
        raise StartupError(f"it leaves room for a context of only {capacity.context} tokens")


def _has_optional_head(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.drafter and checkpoint.drafter.optional)


def _open(checkpoint: Checkpoint, settings: EngineSettings) -> Executor:
    if _has_optional_head(checkpoint) and settings.world_size == 1:  # so that the weights are seldom loaded twice
        require_room_for_head(_estimate_capacity(checkpoint, settings), checkpoint, settings)
    with ExitStack() as cleanup:
        executor = _load(checkpoint, settings)
        cleanup.callback(executor.close)
        # A GPU's workspace and other ranks' memory are known only now.
        require_room_for_head(executor.capacity, checkpoint, settings)
        cleanup.pop_all()
    return executor


def _estimate_capacity(checkpoint: Checkpoint, settings: EngineSettings) -> Capacity:
    settings = replace(settings, device=choose_device(settings.device))
    needs = estimate_memory(checkpoint, settings)
    total, usable, overhead = device_memory(settings.device)
    allowed = min(int(total * settings.gpu_memory_utilization), usable) - overhead
    return needs.capacity_within(allowed - needs.weights - needs.workspace, settings, checkpoint.config.context)


def _load(checkpoint: Checkpoint, settings: EngineSettings) -> Executor:
    began = time.monotonic()
    program, settings = prepare_program(checkpoint, settings)
    if settings.load_format == "dummy":
        logger.warning("The weights are random (--load-format dummy), so the output is nonsense")
    settings = replace(settings, device=choose_device(settings.device))
    measure = memory_measure(settings.device)
    reserved = reserved_memory(checkpoint, settings, measure)
    if settings.world_size == 1:
        main = load_backend(Part(program, checkpoint.weights, settings, checkpoint.config.context), reserved=reserved)
    else:
        from octavo.distributed.tensor_parallel.executor import start_ranks

        main = start_ranks(program, checkpoint, settings, reserved)
    load = partial(load_backend, beside=main)
    executor = load_beside(main, program.encoder_length, checkpoint, settings, load)
    device, capacity = executor.device, executor.capacity
    logger.info("%s runs on %s (%s) with %s", checkpoint.name, device.kind, device.name, device.precision)
    logger.info(
        "Loaded in %.1f s. Context: %d tokens. KV cache: %d tokens in blocks of %d. Batch: %d sequences, %d tokens",
        time.monotonic() - began,
        capacity.context,
        capacity.tokens,
        capacity.block_size,
        capacity.sequences,
        capacity.rows,
    )
    if capacity.states:
        logger.info("Recurrent states: %d, for running requests and the prefix cache", capacity.states)
    if isinstance(executor, CompositeExecutor) and (drafter := executor.drafter):
        name, method = drafter.model.name, drafter.model.method
        logger.info("Drafts come from %s (%s), with %s", name, method, drafter.executor.device.precision)
    return executor


def device_memory(device: str) -> tuple[int, int, int]:
    """In bytes: the total, the part of it that is usable now, and the backend's fixed overhead."""
    if device == "cuda":
        from octavo.backends.cuda.memory import memory
    else:
        from octavo.backends.cpu.memory import memory
    return memory()


def memory_measure(device: str) -> Measure:
    if device == "cuda":
        from octavo.backends.cuda.memory import memory_requirements
    else:
        from octavo.backends.cpu.memory import memory_requirements
    return memory_requirements


def estimate_memory(checkpoint: Checkpoint, settings: EngineSettings) -> MemoryRequirements:
    """For the model with its encoder and drafter."""
    assert settings.device != "auto"
    (program, settings), measure = prepare_program(checkpoint, settings), memory_measure(settings.device)
    needs = measure(program, checkpoint.weights, settings, checkpoint.config.context)
    reserved = reserved_memory(checkpoint, settings, measure)
    return replace(
        needs, workspace=needs.workspace + reserved.bytes, block_bytes=needs.block_bytes + reserved.block_bytes
    )


def prepare_program(checkpoint: Checkpoint, settings: EngineSettings) -> tuple[Program, EngineSettings]:
    """Returns the model's program, and the settings for a backend. Raises if the model cannot be served with them."""
    program = build_program(checkpoint.config)
    if program.encoder_length:  # it needs its whole context. vLLM's --max-model-len counts only the decoder's part
        settings = replace(settings, max_model_len=checkpoint.config.context)
    raise_startup_errors(find_incompatibilities(program, checkpoint, settings))
    if checkpoint.drafter and checkpoint.drafter.is_head:
        program = with_aux_hidden_states(program, checkpoint.drafter.target_layers)
    return program, with_precision(settings, checkpoint.config)


def with_precision(settings: EngineSettings, config: ModelConfig) -> EngineSettings:
    """The settings, with the --dtype and --quantization that a backend applies to this model."""
    if config.needs_float32 and settings.dtype == "auto" and not (settings.quantization or config.quantization):
        return replace(settings, dtype="float32")
    return replace(settings, quantization=quantization_on_load(settings, config))


def quantization_on_load(settings: EngineSettings, config: ModelConfig) -> Quantization | None:
    """The format to quantize to while loading. Other values of --quantization only name a checkpoint's format."""
    asked = settings.quantization
    return asked if asked in ("int8", "int4") or (asked == "fp8" and not config.quantization) else None


def find_incompatibilities(program: Program, checkpoint: Checkpoint, settings: EngineSettings) -> list[str]:
    """What keeps this checkpoint from being served with these settings."""
    problems, context = [], checkpoint.config.context
    if settings.max_model_len and settings.max_model_len > context:
        problems.append(
            f"--max-model-len is {settings.max_model_len}, but {checkpoint.name} is made for at most {context} "
            "tokens and writes nonsense past them: lower it, or leave it out"
        )
    asked, stored = settings.quantization, checkpoint.config.quantization
    on_load = quantization_on_load(settings, checkpoint.config)
    if asked and not on_load and not (stored and asked.startswith(stored.method)):
        fact = f"in the format {stored.method}" if stored else "not quantized"
        hint = "leave it out" if stored else "leave it out, or give int4"
        problems.append(f"--quantization {asked} names a checkpoint's format, but {checkpoint.name} is {fact}: {hint}")
    if settings.enable_lora and (checkpoint.config.pooling or program.encoder_length):
        problems.append("--enable-lora is only for models that generate from text: merge the adapter into the model")
    if checkpoint.drafter and settings.pipeline_parallel_size > 1:
        problems.append("--speculative-config: a drafter does not work with --pipeline-parallel-size: remove one")
    if program.encoder_length and settings.world_size > 1:
        problems.append(f"{settings.world_size_flag} does not work for {checkpoint.name}: use --data-parallel-size")
    try:
        checkpoint.require(program.shapes | (checkpoint.config.encoder.shapes if checkpoint.config.encoder else {}))
    except StartupError as error:
        problems.append(str(error))
    return problems + (_rank_problems(program, checkpoint, settings) if settings.world_size > 1 else [])


def pipeline_problems(program: Program, settings: EngineSettings, device: str) -> list[str]:
    problems, size = [], settings.pipeline_parallel_size
    if device == "cuda":
        problems.append(
            "--pipeline-parallel-size does not work on GPUs: use --tensor-parallel-size, or add --device cpu"
        )
    if size > (most := max_stages(program)):
        problems.append(
            f"--pipeline-parallel-size is {size}, but the layers of {settings.model} can be divided into at most "
            f"{most} stage{'s' * (most > 1)}: lower it"
        )
    return problems


def _rank_problems(program: Program, checkpoint: Checkpoint, settings: EngineSettings) -> list[str]:
    problems, size = [], settings.tensor_parallel_size
    if size not in (sizes := valid_tp_sizes(program)):
        heads = program.attentions[0].heads
        problems.append(
            f"--tensor-parallel-size {size} cannot split the {heads.queries} query heads and {heads.kv} KV heads of "
            f"{checkpoint.name}: the sizes that work are {', '.join(map(str, sizes))}"
        )
    if settings.pipeline_parallel_size > 1:
        device = choose_device("auto") if settings.device == "auto" else settings.device
        problems += pipeline_problems(program, settings, device)
    if find_spec("torch") is None:
        problems.append(f"{settings.world_size_flag} needs the distributed extra: {install_hint('distributed')}")
    if settings.distributed_executor_backend == "ray":
        try:
            require_ray()
        except StartupError as error:
            problems.append(str(error))
    return problems


def load_backend(
    part: Part, ranks: Communicator | None = None, reserved: Reserved = NOTHING_RESERVED, beside: Executor | None = None
) -> Executor:
    """Backends are imported only when chosen: one needs torch, and the other the compiled extension."""
    if choose_device(part.settings.device) == "cuda":
        from octavo.backends import cuda

        return cuda.load(*part, ranks, reserved, beside)
    from octavo.backends import cpu

    return cpu.load(*part._replace(settings=apply_cpu_env(part.settings)), ranks, reserved, beside)
