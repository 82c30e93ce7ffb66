"""Loads a program on one GPU, and runs its steps.

Start-up loads the weights, profiles the largest batch, and gives the remaining memory to the KV cache. While serving,
only `result` on what `sample` returns waits for the device.
"""

import functools
import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from octavo.backends.capacity import NOTHING_RESERVED, BatchLimits, Reserved, fit_capacity
from octavo.backends.cuda.cache_access import cache_access
from octavo.backends.cuda.gpu import CudaGraphs, Gpu, buckets, is_out_of_memory, step_memory, usage_reader
from octavo.backends.cuda.inputs import InputBuffers
from octavo.backends.cuda.kernels.matmul import ROW_CLASSES
from octavo.backends.cuda.layout import (
    DENSE,
    FusedWeights,
    always_dense,
    bytes_needed,
    own_bits,
    split_mixed_formats,
    stored_formats,
)
from octavo.backends.cuda.memory import (
    Numerics,
    choose_limits,
    choose_numerics,
    describe_precision,
    unmeasured_bytes,
    usable_memory,
)
from octavo.backends.cuda.model import CudaCollectives, CudaLoRA, CudaModel
from octavo.backends.cuda.sampler import CudaSampler, PendingTokens
from octavo.backends.cuda.weights import load_weights
from octavo.backends.lora import LoRASlots
from octavo.backends.sharding import Communicator
from octavo.config.settings import EngineSettings
from octavo.core.batch import (
    NO_TOKEN,
    BlockTables,
    Floats,
    ForwardBatch,
    LogitEdits,
    SamplerOutput,
    SamplingMetadata,
    TokenBitmasks,
)
from octavo.core.errors import StartupError
from octavo.core.executor import CacheAccess, Capacity, DeviceInfo, DeviceUsage, PendingSamplerOutput
from octavo.loader.weights import QuantFormat, WeightSource
from octavo.models.program import OutputName, Program


class _Step(NamedTuple):
    outputs: dict[OutputName, torch.Tensor]  # empty if no row needs logits
    aux_rows: int  # 0 unless the batch wants its auxiliary hidden states


class CudaModelRunner:
    """A model with its input buffers, CUDA graphs and sampler."""

    def __init__(self, model: CudaModel, limits: BatchLimits, context: int) -> None:
        self.model, self.limits = model, limits
        tables = BlockTables(limits.sequences, context, model.planner.block_size, model.planner.groups)
        program, sizes = model.program, (limits.rows, limits.logit_rows)
        self.input_buffers = InputBuffers(model.gpu, model.planner, *sizes, tables, program.feature_width, model.dtype)
        samples = program.tail and not program.pooling
        self.sampler = CudaSampler(model.gpu, program.output.width if samples else 1, limits.logit_rows)
        self.graphs = CudaGraphs(model.gpu)
        self.slots = LoRASlots(model.adapters.slots, model.adapters.load) if model.adapters else None

    def capture(self, buckets: list[int]) -> None:
        """The graphs hold the addresses of the KV cache and the states, so those must not be allocated again."""
        self.input_buffers.clear()
        body, sampled = self.model.body, self.sampler.sampled
        self.graphs = CudaGraphs(
            self.model.gpu,
            {rows: functools.partial(body, self.input_buffers.arrays(rows), sampled) for rows in buckets},
        )

    def forward(self, batch: ForwardBatch) -> _Step:
        rows, logit_rows = len(batch.tokens), len(batch.logit_rows)
        adapters = self.slots.assign(batch) if self.slots else None
        if self.model.collectives:
            self.model.collectives.begin(batch.tokens, self.sampler.sampled)
        if bucket := self.graphs.bucket(rows):
            self.input_buffers.stage(batch, bucket, adapters)
            self.graphs.replay(bucket)
        else:
            programs = self.input_buffers.stage(batch, rows, adapters)
            self.model.body(self.input_buffers.arrays(rows)._replace(programs=programs), self.sampler.sampled)
        # The tail's few launches are made while the body runs, and for just the rows that need them.
        return _Step(self.model.tail(logit_rows) if logit_rows else {}, rows * batch.wants_aux_hidden_states)

    def sample(self, step: _Step, metadata: SamplingMetadata) -> PendingSamplerOutput:
        """Empties the step, so that its tensors are freed now, however long the caller keeps it."""
        gpu, rows = self.model.gpu, len(metadata.temperature)
        logits, hidden = step.outputs.pop("logits", None), step.outputs.pop("hidden_states", None)
        if self.limits.pooling and logits is not None:  # a classifier's
            logits, hidden = None, logits
        vectors = None if hidden is None else gpu.download_floats(hidden)
        aux = gpu.download_floats(self.model.aux_hidden_states[: step.aux_rows]) if step.aux_rows else None
        if logits is None:
            # Nothing to fetch, but the engine times steps by their results, and must not run far ahead.
            ended = gpu.download(self.sampler.sampled[:1])
            tokens: PendingSamplerOutput = PendingTokens(lambda: np.zeros(rows, ended().dtype))
        else:
            tokens = self.sampler.sample(logits, metadata)
        return _PendingStates(tokens, vectors, aux) if vectors or aux else tokens


@dataclass(frozen=True, slots=True)
class _PendingStates:
    tokens: PendingSamplerOutput
    vectors: Callable[[], Floats] | None
    aux: Callable[[], Floats] | None

    def result(self) -> SamplerOutput:
        vectors, aux = (wait() if wait else None for wait in (self.vectors, self.aux))
        return replace(self.tokens.result(), vectors=vectors, aux_hidden_states=aux)


class CudaExecutor:
    def __init__(
        self, runner: CudaModelRunner, capacity: Capacity, device: DeviceInfo, identity: str | None, numerics: object
    ) -> None:
        self.runner, self.capacity, self.device = runner, capacity, device
        self._identity, self._numerics = identity, numerics
        self._read_usage = usage_reader(runner.model.gpu)

    def submit(self, batch: ForwardBatch) -> object:
        with step_memory():
            return self.runner.forward(batch)

    def sample(self, step: object, metadata: SamplingMetadata) -> PendingSamplerOutput:
        assert isinstance(step, _Step)
        with step_memory():
            return self.runner.sample(step, metadata)

    def cache_access(self) -> CacheAccess:
        return cache_access(self.runner.model, self._identity, self._numerics)

    def usage(self) -> DeviceUsage | None:
        return self._read_usage()

    def close(self) -> None:
        if hasattr(self, "runner"):
            gpu = self.runner.model.gpu
            if gpu.real:
                torch.cuda.synchronize(gpu.device)
            del self.runner
            gc.collect()
            torch.cuda.empty_cache()


def warm_up(runner: CudaModelRunner) -> None:
    """Run every kernel variant and the largest batch, so that serving compiles nothing and has its memory."""
    limits, model, input_buffers = runner.limits, runner.model, runner.input_buffers
    counts = (limits.rows, *(rows + 1 for rows in (1, *ROW_CLASSES)), 1)
    input_buffers.clear()
    for rows in dict.fromkeys(min(rows, limits.rows) for rows in counts):
        model.body(input_buffers.arrays(rows), runner.sampler.sampled)
    for rows in dict.fromkeys(min(rows, limits.logit_rows) for rows in counts):
        if model.program.tail:
            metadata = _warmup_metadata(rows, runner.sampler.vocab_size, bool(model.program.encoder_length))
            runner.sample(_Step(model.tail(rows), 0), metadata)


def _warmup_metadata(rows: int, vocabulary: int, timestamps: bool) -> SamplingMetadata:
    ones, zeros = np.ones(rows, np.float32), np.zeros(rows, np.int32)
    every_row = np.arange(rows, dtype=np.int32)
    return SamplingMetadata(
        temperature=0 * ones,
        top_p=ones,
        top_k=zeros,
        min_p=0 * ones,
        seeds=zeros.astype(np.uint64),
        positions=zeros,
        given=zeros + NO_TOKEN,
        logprobs=zeros + 1,
        edits=LogitEdits(every_row, zeros, ones, ones, ones),
        masks=TokenBitmasks(every_row, np.full((rows, -(-vocabulary // 32)), 0xFFFFFFFF, np.uint32)),
        first_timestamps=zeros if timestamps else None,
    )


logger = logging.getLogger(__name__)

_MIN_GRAPH_ROWS = 512  # smaller steps would spend longer on launches than on work


def load_on(
    gpu: Gpu,
    program: Program,
    weights: WeightSource,
    settings: EngineSettings,
    model_context: int,
    ranks: Communicator | None = None,
    reserved: Reserved = NOTHING_RESERVED,
    main: CudaModel | None = None,
) -> CudaExecutor:
    """`main` is the model that this program runs beside. One with no tail writes to that model's KV cache."""
    if main and settings.dtype == "auto" and not (program.pooling or program.overflows_float16):
        settings = replace(settings, dtype=main.numerics.dtype)  # type: ignore[arg-type]
    if gpu.real and not main:
        logger.warning("This version of the CUDA backend has not yet run on a GPU; `make gpu-check` tests it")
    numerics = choose_numerics(program, settings, weights)
    if not main or main.numerics.dtype != numerics.dtype:
        program = replace(program, shared_weights=frozenset())
    limits = choose_limits(gpu.spec, program, settings, model_context, ranks)
    torch.cuda.empty_cache()
    free = gpu.free_memory()
    budget = min(int(settings.gpu_memory_utilization * gpu.memory), usable_memory(free)) - reserved.bytes
    program = program if settings.quantization else split_mixed_formats(program, weights)
    quant_formats = {} if settings.quantization else stored_formats(program, weights)
    _check_weights_fit(gpu, program, quant_formats, settings, numerics, budget)
    collectives = CudaCollectives(gpu, program, ranks, numerics.invariant) if ranks else None
    try:
        return _start(
            gpu,
            program,
            weights,
            quant_formats,
            settings,
            model_context,
            numerics,
            limits,
            budget,
            collectives,
            reserved,
            main,
        )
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
    quant_formats: dict[FusedWeights, QuantFormat],
    settings: EngineSettings,
    model_context: int,
    numerics: Numerics,
    limits: BatchLimits,
    budget: int,
    collectives: CudaCollectives | None,
    reserved: Reserved,
    main: CudaModel | None,
) -> CudaExecutor:
    free = gpu.free_memory()
    bits, dtype = own_bits(program, settings.quantization), getattr(torch, numerics.dtype)
    dense = sum(width == DENSE for width in bits.values()) - len(always_dense(program))
    if dense and settings.quantization in ("int8", "int4"):
        logger.warning("%d matrices are not quantized, because their input size is not a multiple of 64", dense)
    weights = load_weights(gpu, program, source, bits, quant_formats, dtype, fp8=settings.quantization == "fp8")
    if main:
        weights.matrices.update({(weight,): main.weights.matrices[weight,] for weight in program.shared_weights})
    context = settings.max_model_len or model_context
    slots, rank = settings.max_loras, settings.max_lora_rank
    adapters = CudaLoRA(gpu, program, slots, rank, dtype) if settings.enable_lora else None
    model = CudaModel(gpu, program, weights, numerics, limits, context, settings.block_size, adapters, collectives)
    runner = CudaModelRunner(model, limits, context)
    sizes = [] if settings.enforce_eager else buckets(min(limits.rows, max(limits.logit_rows, _MIN_GRAPH_ROWS)))

    # Profile with one block and state. torch caches its allocations, so what is free afterwards is free at the peak.
    model.allocate_cache(1, 1)
    shared_cache = main.kv_cache if main and not program.tail else None
    block_bytes = 0 if shared_cache else sum(tensor.nbytes for tensor in model.kv_cache) + reserved.block_bytes
    if gpu.real:
        runner.capture(sizes)
        torch.cuda.empty_cache()
    if not gpu.interpreted:
        warm_up(runner)
    peak = free - gpu.free_memory() + unmeasured_bytes(len(model.kv_cache) + len(model.states))
    if peak + block_bytes > budget:
        raise StartupError(
            f"the weights ({bytes_needed(bits, numerics.itemsize, quant_formats) / 1e9:.2f} GB) and the workspace take "
            f"{peak / 1e9:.2f} GB, which leaves none of the {budget / 1e9:.2f} GB that can be used for KV: raise "
            "--gpu-memory-utilization, lower --max-num-batched-tokens or --max-num-seqs, or use --quantization int4"
        )
    capacity = fit_capacity(
        settings,
        model_context,
        limits,
        block_bytes=block_bytes,
        free_bytes=budget - peak,
        overlaps=True,
        windows=model.kv_layout.windows,
        state_bytes=4 * sum(program.state_sizes),
    )

    runner.capture([])
    torch.cuda.empty_cache()
    if shared_cache:
        model.kv_cache = shared_cache
    else:
        model.allocate_cache(capacity.blocks, capacity.states)
    runner.capture(sizes)
    if gpu.real:
        warm_up(runner)  # reserves the workspace again, before another process can
        torch.cuda.synchronize(gpu.device)
    return CudaExecutor(
        runner,
        capacity,
        DeviceInfo(
            "cuda", gpu.name, describe_precision(gpu.spec, settings, numerics, quant_formats), numerics.invariant
        ),
        source.identity,
        (numerics, settings.quantization),
    )


def _check_weights_fit(
    gpu: Gpu,
    program: Program,
    quant_formats: dict[FusedWeights, QuantFormat],
    settings: EngineSettings,
    numerics: Numerics,
    budget: int,
) -> None:
    sizes = {name: bytes_needed(own_bits(program, name), numerics.itemsize) for name in ("int8", "int4")}
    needed = bytes_needed(own_bits(program, settings.quantization), numerics.itemsize, quant_formats)
    if needed < budget:
        return
    hints = [f"--quantization {name} needs {size / 1e9:.2f} GB" for name, size in sizes.items() if size < budget]
    hint = (
        " and ".join(hints) or f"even int4 needs {sizes['int4'] / 1e9:.2f} GB, so use a smaller model or --device cpu"
    )
    raise StartupError(
        f"the weights need {needed / 1e9:.2f} GB, but only {budget / 1e9:.2f} GB of {gpu.name} can be used "
        f"({gpu.free_memory() / 1e9:.2f} of {gpu.memory / 1e9:.2f} GB are free, and --gpu-memory-utilization is "
        f"{settings.gpu_memory_utilization:g}): {hint}"
    )
