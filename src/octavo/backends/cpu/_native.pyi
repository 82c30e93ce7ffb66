import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Ints: TypeAlias = NDArray[np.int32]
_Floats: TypeAlias = NDArray[np.float32]
_Bytes: TypeAlias = NDArray[np.uint8]
_LoraWeights: TypeAlias = tuple[int, _Floats | None, _Bytes, Sequence[_Bytes | None]]

CHUNK: int
KERNEL_BLOCK_SIZE: int
TILE_TOKENS: int

class Type(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    codes = 3
    e4m3 = 4
    e2m1 = 5

class WeightFormat(enum.Enum):
    float32 = 0
    bfloat16 = 1
    int8 = 2
    int4 = 3
    grouped4 = 4
    grouped6 = 5
    grouped8 = 6
    e4m3 = 7
    e2m1 = 8

class Activation(enum.Enum):
    none = 0
    silu = 1
    gelu_tanh = 2
    gelu = 3
    tanh = 4
    sigmoid = 5
    relu2 = 6
    swiglu_oai = 7

class CacheFormat(enum.Enum):
    float32 = 0
    bfloat16 = 1
    int16 = 2
    int8 = 3

def prefer_node(memory: _Bytes, node: int, /) -> None: ...
def allocate(size: int, /) -> _Bytes: ...
def instruction_sets() -> list[str]: ...

class Source:
    def __init__(self, array: NDArray[Any], type: Type, words: _Ints | None = None, scale: float = 1) -> None: ...

class Matrix:
    @property
    def nbytes(self) -> int: ...

class Runtime:
    lanes: int
    def __init__(self, isa: str, threads: int, cpus: Sequence[Sequence[int]] = ()) -> None: ...
    task_counts: list[int] | None
    tuning: dict[str, int]
    def matrix_bytes(self, format: WeightFormat, outputs: int, inputs: int, gated: bool, group: int = 0) -> int: ...
    def kv_block_bytes(self, format: CacheFormat, head_size: int, latent: bool = False) -> int: ...
    def matrix(
        self,
        panels: _Bytes,
        format: WeightFormat,
        outputs: int,
        inputs: int,
        gated: bool,
        bias: _Floats | None,
        group: int = 0,
        order: _Ints | None = None,
    ) -> Matrix: ...
    def pack(self, to: Matrix, weights: Source, up: Source | None, multipliers: _Floats) -> None: ...
    def sample(self, logits: _Floats, vocabulary: int, /, *params_then_outputs: NDArray[Any] | None) -> None: ...

class Program:
    def __init__(
        self, runtime: Runtime, block_size: int, num_blocks: int, groups: int = 1, num_states: int = 0
    ) -> None: ...
    def embed(
        self,
        out: _Floats,
        table: Source,
        scale: float = 1,
        positions: Source | None = None,
        token_types: Source | None = None,
        position_offset: int = 0,
    ) -> None: ...
    def norm(
        self,
        out: _Floats,
        x: _Floats,
        width: int,
        weight: _Floats,
        bias: _Floats | None,
        epsilon: float,
        residual: _Floats | None,
        groups: int,
    ) -> None: ...
    def multiply(
        self,
        out: _Floats,
        x: _Floats,
        width: int,
        y: _Floats | None = None,
        y_width: int = 0,
        factor: float = 1,
        residual: _Floats | None = None,
    ) -> None: ...
    def clamp(
        self, out: _Floats, x: _Floats, width: int, low: float, high: float, activation: Activation, /
    ) -> None: ...
    def concat(self, out: _Floats, parts: Sequence[tuple[_Floats, int, int]], /) -> None: ...
    def cos_sin(
        self,
        out: _Floats,
        frequencies: Sequence[float],
        magnitude: float,
        beta: float = 0,
        period: int = 1,
        axes: Sequence[int] = (),
    ) -> None: ...
    def linear(
        self,
        out: _Floats,
        x: _Floats,
        multipliers: _Floats,
        epsilon: float | None,
        matrices: Sequence[Matrix],
        residual: _Floats | None,
        activation: Activation = ...,
        cap: float = 0,
        batched: bool = False,
    ) -> None: ...
    def experts(
        self,
        out: _Floats,
        x: _Floats,
        logits: _Floats,
        residual: _Floats | None,
        up_multipliers: _Floats,
        epsilon: float | None,
        up: Sequence[Matrix],
        activation: Activation,
        down_multipliers: _Floats,
        down: Sequence[Matrix],
        top_k: int,
        renormalize: bool,
        sigmoid: bool,
        scale: float,
        groups: int,
        top_groups: int,
        score_bias: _Floats | None,
        expert_scales: _Floats | None,
    ) -> None: ...
    def attention(
        self,
        out: _Floats,
        qkv: _Floats,
        cos_sin: _Floats,
        kv_cache: _Bytes,
        format: CacheFormat,
        heads: int,
        kv_heads: int,
        head_size: int,
        rotary_pairs: int,
        scale: float,
        window: int,
        cap: float = 0,
        query_weight: _Floats | None = None,
        key_weight: _Floats | None = None,
        value_weight: _Floats | None = None,
        epsilon: float = 0,
        causal: bool = True,
        group: int = 0,
        latent: int = 0,
        shares_kv: bool = False,
        sinks: _Floats | None = None,
        first_key: int = 0,
        end_key: int = ...,
        bidirectional_media: bool = False,
        position_bias: _Floats | None = None,
    ) -> None: ...
    def convolve(
        self,
        out: _Floats,
        x: _Floats,
        states: _Floats,
        channels: int,
        taps: int,
        weights: _Floats,
        bias: _Floats | None,
        activation: Activation,
    ) -> None: ...
    def linear_attention(
        self,
        out: _Floats,
        x: _Floats,
        gates: _Floats,
        states: _Floats,
        key_heads: int,
        value_heads: int,
        key_size: int,
        value_size: int,
        a_log: _Floats,
        dt_bias: _Floats,
        skip: _Floats | None = None,
        dt_min: float = 0,
        dt_max: float = ...,
    ) -> None: ...
    def features(self, out: _Floats, x: _Floats | None, width: int, first_column: int, adds: bool) -> None: ...
    @property
    def num_ops(self) -> int: ...
    def keep_logit_rows(self, buffers: Sequence[_Floats], /) -> None: ...
    def call(self, function: Callable[[int], None], /) -> None: ...
    def run(
        self,
        tokens: _Ints,
        starts: _Ints,
        lengths: _Ints,
        block_tables: _Ints,
        logit_rows: _Ints,
        token_type_starts: _Ints | None = None,
        adapters: _Ints | None = None,
        state_reads: _Ints | None = None,
        state_writes: _Ints | None = None,
        feature_rows: _Ints | None = None,
        features: _Floats | None = None,
        position_ids: _Ints | None = None,
        last_visible: _Ints | None = None,
        *,
        only_op: int = -1,
    ) -> None: ...
    def set_adapter(self, slot: int, ops: Sequence[_LoraWeights | None], exact: bool, /) -> None: ...
