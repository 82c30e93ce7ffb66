"""The interface between the engine, which schedules steps, and the backend that runs them."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from octavo.core.batch import BlockTables, ForwardBatch, PoolingType, SamplerOutput, SamplingMetadata

Bytes = NDArray[np.uint8]


@dataclass(frozen=True, slots=True)
class Capacity:
    """An executor's limits: the settings, with the device's defaults filled in."""

    block_size: int  # tokens
    blocks: int  # in the KV cache, with ids 0 ... blocks - 1
    max_idle_blocks: int  # past this many unreferenced cached blocks, evict one before touching new memory
    context: int  # max_model_len; never more than the KV cache holds
    sequences: int  # max_num_seqs
    rows: int  # max_num_batched_tokens
    logit_rows: int  # the most tokens in a step that get logits; at least `sequences`
    overlaps: bool  # overlap scheduling: submit a step before reading the previous step's output
    pooling: PoolingType | None = None
    adapters: int = 0  # max_loras: different adapters in a step
    windows: tuple[int | None, ...] = (None,)  # the sliding window of each cache group; a token needs KV in every group
    states: int = 0  # slots for a recurrent model's states, with ids 0 ... states - 1; at least `sequences`
    max_idle_states: int = 0  # like `max_idle_blocks`
    stages: int = 1  # pipeline stages, each of which runs another step; above 1, `overlaps` is set too
    encoder_length: int = 0  # in an encoder-decoder model, the leading positions that hold the encoder's output

    @property
    def tokens(self) -> int:
        """The KV cache's size in tokens, if no block is freed by a sliding window; but at least one context."""
        return max(self.blocks // len(self.windows) * self.block_size, self.context)

    @property
    def whole_prompts(self) -> bool:
        return needs_whole_prompts(self.pooling)

    def block_tables(self) -> BlockTables:
        return BlockTables(self.sequences, self.context, self.block_size, len(self.windows))


def peak_blocks(length: int, step: int, windows: tuple[int | None, ...], block_size: int) -> int:
    """The most blocks that a sequence holds on its way to `length` tokens, with up to `step` of them in a step."""
    whole, step = -(-length // block_size), max(step, 2 * block_size)  # decoding frees blocks a little late
    return sum(min(whole, -(-(window + step - 2) // block_size) + 1) if window else whole for window in windows)


def needs_whole_prompts(pooling: PoolingType | None) -> bool:
    """Whether a prompt must be prefilled in one step, with no chunking and no prefix caching."""
    return pooling in ("mean", "first", "all")


@dataclass(frozen=True, slots=True)
class DeviceInfo:
    """What runs the model, for the log, the metrics and /v1/models."""

    kind: Literal["cpu", "cuda"]
    name: str  # such as "avx512, 8 threads"
    precision: str  # such as "int8 weights, int8 activations, 16-bit KV"
    batch_invariant: bool
    # Identifies the model, if the times of its steps may be reused by a later start on the same device.
    model_key: str | None = None


@dataclass(frozen=True, slots=True)
class DeviceUsage:
    utilization: float  # from 0 to 1
    memory_used: int  # bytes
    memory_total: int


class PendingSamplerOutput(Protocol):
    def result(self) -> SamplerOutput:
        """Wait for the step to end."""


class Executor(Protocol):
    """Runs batches in order, for one thread. Each `submit` is followed by one `sample` before the next.

    With `Capacity.overlaps`, both calls return without waiting for the device, and the order is `submit(n + 1)`,
    `result(n)`, `sample(n + 1)`. The host then works during the forward pass, and sampling still sees every earlier
    token. Any of the three may raise `DeviceMemoryError`.

    With several `Capacity.stages`, that many steps are in flight, and their results are read in order.
    """

    @property
    def capacity(self) -> Capacity: ...

    @property
    def device(self) -> DeviceInfo: ...

    def submit(self, batch: ForwardBatch, /) -> object:
        """Start the forward pass, and return a handle for `sample`."""

    def sample(self, step: object, metadata: SamplingMetadata, /) -> PendingSamplerOutput:
        """Sample a token for each of the step's logit rows. There may be none."""

    def usage(self) -> DeviceUsage | None:
        """The device's load now, if it can be read. Safe to call from any thread."""

    def close(self) -> None: ...


@runtime_checkable
class SupportsFailure(Protocol):
    """An executor that can fail between steps, as one does that loses a rank."""

    @property
    def failure(self) -> str | None:
        """Why no step can run any more. Safe to read from any thread."""


@runtime_checkable
class SupportsPausing(Protocol):
    """An executor whose long passes can be interleaved with another executor's steps."""

    def submit_in_parts(self, batch: ForwardBatch, /) -> Generator[None, None, object]:
        """Like `submit`, but it yields after each op."""


class CacheMemory(Protocol):
    """An executor's KV blocks or state slots, as bytes. Copies are ordered with steps, and on the same thread.

    Both calls may raise `DeviceMemoryError`.
    """

    @property
    def entry_bytes(self) -> int:
        """The size of one block or slot."""

    def read(self, ids: list[int], /) -> Callable[[], list[Bytes]]:
        """Start copying to the host, and return the function that waits for the copies."""

    def write(self, ids: list[int], entries: list[Bytes], /) -> None: ...


class CacheAccess(NamedTuple):
    blocks: CacheMemory
    states: CacheMemory | None
    # Executors with the same fingerprint can use each other's entries. None if the weights have no identity.
    fingerprint: str | None


@runtime_checkable
class SupportsOffload(Protocol):
    """An executor whose KV cache can have lower tiers."""

    def cache_access(self) -> CacheAccess: ...
