"""Lays out the KV cache from the layers' `CacheSpec`s, and sizes it to the free memory. All backends share this."""

import logging
import shlex
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from octavo.config.settings import EngineSettings
from octavo.core.batch import PoolingType
from octavo.core.errors import StartupError
from octavo.core.executor import Capacity, needs_whole_prompts, peak_blocks
from octavo.models.program import CacheSpec, Program

logger = logging.getLogger(__name__)

# Enough for draft tokens and chunked prompt logprobs, even with a small --max-num-seqs.
_MIN_LOGIT_ROWS = 256
MIN_STATES = 4  # one conversation: its running state, and snapshots after its system prompt, prompt and output
STATES_PER_SEQUENCE = 8  # more than its snapshots and drafts can use


@dataclass(frozen=True, slots=True)
class BatchLimits:
    sequences: int
    rows: int
    logit_rows: int
    pooling: PoolingType | None


@dataclass(frozen=True, slots=True)
class MemoryRequirements:
    """A model's memory use on a device, in bytes. It is computed without reading the weights."""

    precision: str
    weights: int
    workspace: int
    block_bytes: int
    windows: tuple[int | None, ...]
    limits: BatchLimits
    idle_bytes: int | None = None  # as in `fit_capacity`
    state_bytes: int = 0  # of one sequence's recurrent state

    def cache_bytes(self, capacity: Capacity) -> int:
        return capacity.blocks * self.block_bytes + capacity.states * self.state_bytes

    def capacity_within(self, cache_bytes: int, settings: EngineSettings, model_context: int) -> Capacity:
        return fit_capacity(
            settings,
            model_context,
            self.limits,
            block_bytes=self.block_bytes,
            free_bytes=cache_bytes,
            windows=self.windows,
            idle_bytes=self.idle_bytes,
            state_bytes=self.state_bytes,
        )


@dataclass(frozen=True, slots=True)
class Reserved:
    """The memory that a model's encoder and drafter will take once they are loaded beside it."""

    encoder_bytes: int = 0
    drafter_bytes: int = 0
    block_bytes: int = 0  # for each block of the model's KV cache

    @property
    def bytes(self) -> int:
        return self.encoder_bytes + self.drafter_bytes


NOTHING_RESERVED = Reserved()


def batch_limits(
    settings: EngineSettings,
    model_context: int,
    *,
    sequences: int,
    rows: int,
    pooling: PoolingType | None = None,
    min_chunk: int = 0,
) -> BatchLimits:
    """The largest batch, given the device's default numbers of `sequences` and `rows` (tokens)."""
    sequences = settings.max_num_seqs or sequences
    chunking = settings.enable_chunked_prefill and not needs_whole_prompts(pooling)
    whole_prompt = 0 if chunking else settings.max_model_len or model_context
    rows = settings.max_num_batched_tokens or max(rows, sequences + min_chunk, whole_prompt)
    if rows <= min_chunk:
        raise StartupError(
            f"a batch must hold more than an image's {min_chunk} tokens, but --max-num-batched-tokens is {rows}: raise "
            "it, or add --language-model-only"
        )
    if rows < whole_prompt:
        raise StartupError(
            f"without chunked prefill a batch must hold a whole prompt, but --max-num-batched-tokens is {rows} and "
            f"the context is {whole_prompt} tokens: raise it, or lower --max-model-len"
        )
    sequences = min(sequences, rows - min_chunk)
    logit_rows = rows if pooling in ("mean", "all") else min(rows, max(sequences, _MIN_LOGIT_ROWS) + min_chunk)
    return BatchLimits(sequences, rows, logit_rows, pooling)


def fit_capacity(
    settings: EngineSettings,
    model_context: int,
    limits: BatchLimits,
    *,
    block_bytes: int,
    free_bytes: int,
    idle_bytes: int | None = None,
    overlaps: bool = False,
    windows: tuple[int | None, ...] = (None,),
    state_bytes: int = 0,
) -> Capacity:
    """Size the KV cache and any recurrent states within `free_bytes`.

    Unless the user set the cache's size, idle blocks take at most `idle_bytes`, and so do idle states.
    """

    def blocks_for(length: int) -> int:
        return peak_blocks(length, limits.rows, windows, settings.block_size)

    block_bytes = max(block_bytes, 1)  # an encoder's stage may have no attention
    free_bytes, sized_by_user = max(free_bytes, 0), settings.num_gpu_blocks_override or settings.kv_cache_memory_bytes
    budget = settings.kv_cache_memory_bytes or free_bytes
    states = 0
    if state_bytes:
        # States get half. They give way to one context's KV, but only down to a quarter if the context can shrink.
        needed_blocks = settings.num_gpu_blocks_override or blocks_for(settings.max_model_len or model_context)
        least = 0 if settings.num_gpu_blocks_override or settings.max_model_len else budget // 4
        share = max(min(budget // 2, budget - needed_blocks * block_bytes), least)
        useful = STATES_PER_SEQUENCE * limits.sequences + (idle_bytes or 0) // state_bytes
        states = max(min(share // state_bytes, useful), MIN_STATES)
    blocks = max(budget - states * state_bytes, 0) // block_bytes
    if settings.num_gpu_blocks_override:
        blocks, hint = settings.num_gpu_blocks_override, "raise --num-gpu-blocks-override"
    elif settings.kv_cache_memory_bytes:
        hint = "raise --kv-cache-memory-bytes"
    else:
        if idle_bytes is not None:  # more could never be used
            blocks = min(blocks, limits.sequences * blocks_for(model_context) + idle_bytes // block_bytes)
        hint = "raise --gpu-memory-utilization, or use --kv-cache-dtype fp8 or --quantization int4"
    if blocks < len(windows):
        state = f" and {states} recurrent states of {state_bytes:,} bytes" if states else ""
        raise StartupError(f"there is not enough memory for one KV cache block of {block_bytes:,} bytes{state}: {hint}")
    if (cache_bytes := blocks * block_bytes + states * state_bytes) > free_bytes:
        raise StartupError(
            f"this KV cache needs {cache_bytes / 1e9:.2f} GB, but only {free_bytes / 1e9:.2f} "
            "GB are free after loading the model: request less, or raise --gpu-memory-utilization"
        )
    context = settings.max_model_len or model_context
    tokens = bisect_right(range(1, context + 1), blocks, key=blocks_for)  # of the longest sequence that fits
    if settings.max_model_len and context > tokens:
        raise StartupError(
            f"--max-model-len is {context}, but the KV cache ({blocks * block_bytes / 1e9:.2f} GB) holds only {tokens} "
            f"tokens: lower it to {tokens}, or {hint}"
        )
    if tokens < context:
        logger.warning(
            "The KV cache limits the context to %d of the model's %d tokens: %s", tokens, model_context, hint
        )
    if sized_by_user or idle_bytes is None:
        idle_bytes = cache_bytes
    return Capacity(
        block_size=settings.block_size,
        blocks=blocks,
        max_idle_blocks=min(blocks, idle_bytes // block_bytes),
        context=tokens,
        # Some states stay free for snapshots, so that the prefix cache works under load too.
        sequences=min(limits.sequences, max(states * 3 // 4, 1)) if states else limits.sequences,
        rows=limits.rows,
        logit_rows=limits.logit_rows,
        overlaps=overlaps,
        pooling=limits.pooling,
        adapters=settings.max_loras if settings.enable_lora else 0,
        windows=windows,
        states=states,
        max_idle_states=min(states, max(idle_bytes // state_bytes, MIN_STATES)) if states else 0,
    )


def int4_advice(model: str, needed: int, allowed: int, command: str = "serve") -> str:
    """For a model that is too large, and that takes `needed` bytes with 4-bit weights."""
    if needed >= allowed:
        return f"even with --quantization int4 it needs {needed / 1e9:.2f} GB, so choose a smaller model"
    line = f"octavo {command} {shlex.quote(model)} --quantization int4"
    return f"with 4-bit weights it needs {needed / 1e9:.2f} GB, so run `{line}`"


def least_cache_bytes(requirements: MemoryRequirements, capacity: Capacity) -> int:
    """The `free_bytes` with which `fit_capacity` still gives this capacity's context."""
    kv_bytes = requirements.block_bytes * peak_blocks(
        capacity.context, capacity.rows, capacity.windows, capacity.block_size
    )
    return kv_bytes + max(MIN_STATES * requirements.state_bytes, kv_bytes // 3 + 1) if capacity.states else kv_bytes


_MAX_FULL_GROUPS = 8  # each group needs a block table; beyond this, a rare kind of layer is padded instead


@dataclass(frozen=True, slots=True)
class KVCacheLayout:
    """Where each layer keeps its keys and values.

    Layers with a sliding window free old blocks and the others do not, so layers with the same window form cache
    groups, each with its own block table. All groups take blocks from one pool, so they share the same tensors: a block
    has a slice in every tensor, and each layer of a group uses a different tensor.
    """

    windows: tuple[int | None, ...]  # each group's sliding window
    tensors: tuple[CacheSpec, ...]  # each tensor's shape
    layers: tuple[tuple[int, int], ...]  # each layer's group and tensor

    @staticmethod
    def scratch(specs: Sequence[CacheSpec]) -> "KVCacheLayout":
        """For passes that keep no keys or values, so that each layer can overwrite the previous one's."""
        shapes = [replace(spec, sliding_window=None) for spec in specs]
        tensors = tuple(dict.fromkeys(shapes))
        return KVCacheLayout((None,), tensors, tuple((0, tensors.index(shape)) for shape in shapes))

    def block_bytes(self, bytes_in_tensor: Callable[[CacheSpec], int]) -> int:
        return sum(map(bytes_in_tensor, self.tensors))


def kv_cache_layout(program: Program, context: int) -> KVCacheLayout:
    specs = program.cache_specs
    if _keeps_no_kv(program) or not specs:
        return KVCacheLayout.scratch(specs)
    by_window = _layers_by_window(specs, 0 if program.single_cache_group else context)
    group_size = max(min(map(len, by_window.values())), -(-len(specs) // _MAX_FULL_GROUPS))
    groups = [
        (window, layers[start : start + group_size])
        for window, layers in by_window.items()
        for start in range(0, len(layers), group_size)
    ]
    return _place_layers(specs, groups)


def stage_kv_cache_layout(stage: Program, whole: Program, context: int) -> KVCacheLayout:
    """Pipeline stages share the block tables, so each deals its own layers out to the whole model's cache groups."""
    if _keeps_no_kv(whole):
        return KVCacheLayout.scratch(stage.cache_specs)
    windows, by_window = kv_cache_layout(whole, context).windows, _layers_by_window(stage.cache_specs, context)
    groups = [
        (window, by_window[window][windows[:group].count(window) :: windows.count(window)])
        for group, window in enumerate(windows)
    ]
    return _place_layers(stage.cache_specs, groups)


def _keeps_no_kv(program: Program) -> bool:
    return needs_whole_prompts(program.pooling) and not any(op.shares_kv for op in program.attentions)


def _layers_by_window(specs: Sequence[CacheSpec], context: int) -> dict[int | None, list[int]]:
    by_window: dict[int | None, list[int]] = defaultdict(list)
    for layer, window in enumerate(spec.sliding_window for spec in specs):
        by_window[window if window and window < context else None].append(layer)
    return by_window


def _place_layers(specs: Sequence[CacheSpec], groups: list[tuple[int | None, list[int]]]) -> KVCacheLayout:
    """`groups` has each cache group's window and layers."""
    tensors: dict[tuple[CacheSpec, int], int] = {}
    placements: dict[int, tuple[int, int]] = {}
    for group, (_, layers) in enumerate(groups):
        used: Counter[CacheSpec] = Counter()
        for layer in layers:
            # Layers of different shapes cannot share a tensor, because their blocks would overlap.
            shape = replace(specs[layer], sliding_window=None)
            placements[layer] = group, tensors.setdefault((shape, used[shape]), len(tensors))
            used[shape] += 1
    windows, shapes = tuple(window for window, _ in groups), tuple(shape for shape, _ in tensors)
    return KVCacheLayout(windows, shapes, tuple(placements[layer] for layer in range(len(specs))))
