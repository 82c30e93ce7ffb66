"""The programs that run beside a model, on its first device: its encoder's stages and its drafter."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from octavo.backends.capacity import STATES_PER_SEQUENCE, MemoryRequirements, Reserved
from octavo.backends.encoder import LoadedEncoder
from octavo.backends.encoder_decoder import EncoderDecoderExecutor
from octavo.config.settings import EngineSettings
from octavo.core.batch import ForwardBatch, SamplingMetadata
from octavo.core.executor import (
    Bytes,
    CacheAccess,
    CacheMemory,
    Capacity,
    DeviceUsage,
    Executor,
    PendingSamplerOutput,
    SupportsFailure,
    SupportsOffload,
)
from octavo.core.media import MediaEncoder
from octavo.loader import Checkpoint
from octavo.loader.drafter import DraftModel
from octavo.loader.weights import WeightSource
from octavo.models.program import Program

_RECURRENT_DRAFT_SEQUENCES = 4  # states are large, and drafts pay only in a small batch


class Part(NamedTuple):
    """The first arguments of a backend's `load`."""

    program: Program
    weights: WeightSource
    settings: EngineSettings
    context: int


Measure = Callable[[Program, WeightSource, EngineSettings, int], MemoryRequirements]


class LoadedDrafter(NamedTuple):
    model: DraftModel
    executor: Executor  # has the target's block ids, in one cache group
    target_vocab_size: int


class _JoinedBlocks:
    """A `CacheMemory` whose entries are the model's block, followed by the head's block of the same id."""

    def __init__(self, main: CacheMemory, head: CacheMemory) -> None:
        self._main, self._head = main, head
        self.entry_bytes = main.entry_bytes + head.entry_bytes

    def read(self, ids: list[int]) -> Callable[[], list[Bytes]]:
        main, head = self._main.read(ids), self._head.read(ids)
        return lambda: [np.concatenate(parts) for parts in zip(main(), head(), strict=True)]

    def write(self, ids: list[int], entries: list[Bytes]) -> None:
        self._main.write(ids, [entry[: self._main.entry_bytes] for entry in entries])
        self._head.write(ids, [entry[self._main.entry_bytes :] for entry in entries])


class CompositeExecutor:
    """The model's executor, which also holds the others."""

    def __init__(
        self, main: Executor, encoder: MediaEncoder | None, drafter: LoadedDrafter | None, encoder_settings: str = ""
    ) -> None:
        self.main, self.encoder, self.drafter, self._encoder_settings = main, encoder, drafter, encoder_settings
        self.capacity, self.device = main.capacity, main.device

    @property
    def failure(self) -> str | None:
        return self.main.failure if isinstance(self.main, SupportsFailure) else None

    def submit(self, batch: ForwardBatch) -> object:
        return self.main.submit(batch)

    def sample(self, step: object, metadata: SamplingMetadata) -> PendingSamplerOutput:
        return self.main.sample(step, metadata)

    def cache_access(self) -> CacheAccess:
        assert isinstance(self.main, SupportsOffload)
        access = self.main.cache_access()
        if self.drafter and self.drafter.model.is_head:  # unlike a draft model, it cannot catch up on a restored prefix
            assert isinstance(self.drafter.executor, SupportsOffload)
            head = self.drafter.executor.cache_access()
            fingerprint = access.fingerprint and f"{access.fingerprint} {head.fingerprint}"
            access = CacheAccess(_JoinedBlocks(access.blocks, head.blocks), access.states, fingerprint)
        # A block's hash covers an image's pixels, but not how they were encoded.
        return access._replace(fingerprint=access.fingerprint and access.fingerprint + self._encoder_settings)

    def usage(self) -> DeviceUsage | None:
        return self.main.usage()

    def close(self) -> None:
        for part in (self.encoder, self.drafter and self.drafter.executor, self.main):
            if part:
                part.close()


def reserved_memory(checkpoint: Checkpoint, settings: EngineSettings, measure: Measure) -> Reserved:
    parts = [*_encoder_stages(checkpoint, settings).values(), *_cross_kv(checkpoint, settings)]
    encoder_bytes = sum(_fixed_bytes(measure(*part), part) for part in parts)
    if not checkpoint.drafter:
        return Reserved(encoder_bytes)
    needs = measure(*_drafter(checkpoint, checkpoint.drafter, settings))
    states = STATES_PER_SEQUENCE * _RECURRENT_DRAFT_SEQUENCES * needs.state_bytes
    return Reserved(encoder_bytes, needs.weights + needs.workspace + states, needs.block_bytes)


def load_beside(
    main: Executor,
    encoder_length: int,
    checkpoint: Checkpoint,
    settings: EngineSettings,
    load: Callable[[Part], Executor],
) -> Executor:
    """Returns `main` itself if the model has no other program."""
    encoder, draft_model, capacity = checkpoint.config.encoder, checkpoint.drafter, main.capacity
    with ExitStack() as cleanup:
        cleanup.callback(main.close)

        def start(part: Part) -> Executor:
            executor = load(part)
            cleanup.callback(executor.close)
            return executor

        stages = {name: start(part) for name, part in _encoder_stages(checkpoint, settings).items()}
        loaded = LoadedEncoder(encoder, checkpoint.weights, stages) if encoder else None
        for part in _cross_kv(checkpoint, settings):
            main = EncoderDecoderExecutor(main, start(_sized_like(part, capacity)), encoder_length)
        drafter = None
        if draft_model:
            part = _sized_like(_drafter(checkpoint, draft_model, settings), capacity)
            drafter = LoadedDrafter(draft_model, start(part), checkpoint.config.vocab_size)
        cleanup.pop_all()
    return CompositeExecutor(main, loaded, drafter, checkpoint.config.encoder_settings) if loaded or drafter else main


def _alone(settings: EngineSettings) -> EngineSettings:
    return replace(
        settings,
        tensor_parallel_size=1,
        pipeline_parallel_size=1,
        nnodes=1,
        node_rank=0,
        enable_lora=False,
        kv_cache_memory_bytes=None,
        num_gpu_blocks_override=None,
    )


def _encoder_stages(checkpoint: Checkpoint, settings: EngineSettings) -> dict[str, Part]:
    """An encoder is small and runs on many rows, so 4 bits would cost quality and gain no speed."""
    stages = checkpoint.config.encoder.stages if checkpoint.config.encoder else {}
    shared = replace(_alone(settings), quantization=None, kv_cache_dtype="auto", max_num_seqs=1, enforce_eager=True)
    parts = {}
    for name, (program, rows) in stages.items():
        blocks = -(-rows // settings.block_size)
        own = replace(shared, max_model_len=rows, max_num_batched_tokens=rows, num_gpu_blocks_override=blocks)
        parts[name] = Part(program, checkpoint.weights, own, rows)
    return parts


def _cross_kv(checkpoint: Checkpoint, settings: EngineSettings) -> Iterable[Part]:
    if (encoder := checkpoint.config.encoder) and encoder.cross_kv:
        own = replace(_alone(settings), quantization=None, enforce_eager=True)
        yield Part(encoder.cross_kv, checkpoint.weights, own, checkpoint.config.context)


def _drafter(checkpoint: Checkpoint, drafter: DraftModel, settings: EngineSettings) -> Part:
    context = min(drafter.context, settings.max_model_len or checkpoint.config.context)
    own = replace(_alone(settings), quantization=drafter.quantization_on(settings.device), max_model_len=context)
    shared = drafter.program.shared_weights if settings.world_size == 1 else frozenset()  # a rank has only a part
    return Part(replace(drafter.program, single_cache_group=True, shared_weights=shared), drafter.weights, own, context)


def _sized_like(part: Part, capacity: Capacity) -> Part:
    context = min(part.context, capacity.context)
    settings = replace(
        part.settings,
        max_model_len=context,
        max_num_seqs=_RECURRENT_DRAFT_SEQUENCES if part.program.state_sizes else capacity.sequences,
        max_num_batched_tokens=capacity.rows,
        num_gpu_blocks_override=capacity.blocks,
    )
    return part._replace(settings=settings, context=context)


def _fixed_bytes(needs: MemoryRequirements, part: Part) -> int:
    return needs.weights + needs.workspace + (part.settings.num_gpu_blocks_override or 0) * needs.block_bytes
