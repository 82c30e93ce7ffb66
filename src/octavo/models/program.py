"""A model's forward pass, recorded once as a list of coarse ops that every backend replays.

A `Value` is a matrix with one row for each token in the batch. Weights are only named here: each backend loads them
and chooses their layout.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import chain
from typing import ClassVar, Literal, TypeVar

from octavo.core.batch import PoolingType

# `relu2` is relu(x) squared. `swiglu_oai` is gpt-oss's, and only gates: g * sigmoid(1.702 * g) * (u + 1), where
# g = min(gate, 7) and u = clamp(up, -7, 7). `relu` has no kernel, so only `Program.head` may use it.
Activation = Literal["silu", "gelu", "gelu_tanh", "tanh", "sigmoid", "relu", "relu2", "swiglu_oai"]
# An input holds one integer for each token in the batch, except that "features" is `ForwardBatch.features`.
InputName = Literal["input_ids", "positions", "token_type_ids", "features"]
# The first two are computed for the logit rows, and "aux_hidden_states" for all rows. Beside "logits", either of the
# others must come from an op of its own, which no other op reads.
OutputName = Literal["logits", "hidden_states", "aux_hidden_states"]

ALL_POSITIONS = range(1 << 30)


@dataclass(frozen=True, slots=True)
class Weight:
    """A tensor in the checkpoint. A matrix is [outputs, inputs]."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """The result of an op: [tokens, width]."""

    width: int


Outputs = Mapping[OutputName, Value]


@dataclass(frozen=True, slots=True)
class RotaryEmbedding:
    """RoPE. At position p, dimensions i and i + len(frequencies) of a head rotate by p * frequencies[i].

    Any further dimensions are not rotated.
    """

    frequencies: tuple[float, ...] = ()
    attention_factor: float = 1.0  # multiplies cos and sin
    # Llama 4's attention temperature: queries are multiplied by 1 + beta * ln(1 + p // period).
    temperature_beta: float = 0.0
    temperature_period: int = 1
    axes: tuple[int, ...] = ()  # for each frequency, the axis of `ForwardBatch.position_ids` that gives p; or all 0


@dataclass(frozen=True, slots=True)
class AttentionHeads:
    """With grouped-query attention (GQA), query head h reads KV head h // (queries // kv)."""

    queries: int
    kv: int
    size: int
    latent: int = 0  # with multi-head latent attention (MLA), a key's last so many dimensions are also its value

    @property
    def value_size(self) -> int:
        return self.latent or self.size


@dataclass(frozen=True, slots=True)
class StateHeads:
    """The heads of a recurrent layer. Value head h reads the queries and keys of head h // (values // keys)."""

    keys: int
    values: int
    key_size: int
    value_size: int

    @property
    def key_width(self) -> int:
        return self.keys * self.key_size

    @property
    def value_width(self) -> int:
        return self.values * self.value_size


@dataclass(frozen=True, slots=True)
class Routing:
    """How a token's experts are chosen and weighted, from the router's logits."""

    top_k: int
    renormalize: bool  # whether the top k scores are divided by their sum
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    scale: float = 1.0  # multiplies the weights last
    # The experts form equal groups. Only the `top_groups` whose two best scores have the largest sum are chosen from.
    num_groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True, slots=True)
class CacheSpec:
    """What an attention layer keeps for each token.

    Cache groups, the block size in bytes and the valid tensor parallel sizes are derived from this.
    """

    num_kv_heads: int
    head_size: int
    sliding_window: int | None = None  # None keeps the keys and values of all tokens
    latent: int = 0  # as in `AttentionHeads`; if set, only keys are kept

    def can_shard(self, tp_size: int) -> bool:
        """Each rank holds an equal number of KV heads, or a copy of one."""
        return self.num_kv_heads % tp_size == 0 or tp_size % self.num_kv_heads == 0


@dataclass(frozen=True, slots=True)
class Op:
    out: Value

    # Whether a token's result depends on other tokens. The program's tail starts after the last such op.
    mixes_tokens: ClassVar[bool] = False

    @property
    def cache_spec(self) -> CacheSpec | None:
        return None

    @property
    def state_size(self) -> int:
        """How many float32 values of recurrent state the op keeps for a sequence."""
        return 0

    @property
    def inputs(self) -> tuple[InputName, ...]:
        """The program inputs that the op reads."""
        return ()


@dataclass(frozen=True, slots=True)
class Embedding(Op):
    """out = table[input_ids] * scale + positions[positions - position_offset] + token_types[token_type_ids]"""

    table: Weight
    scale: float = 1.0
    positions: Weight | None = None
    token_types: Weight | None = None
    position_offset: int = 0

    @property
    def inputs(self) -> tuple[InputName, ...]:
        """One for each table, in order."""
        optional: dict[InputName, Weight | None] = {"positions": self.positions, "token_type_ids": self.token_types}
        return "input_ids", *(name for name, table in optional.items() if table)


@dataclass(frozen=True, slots=True)
class Features(Op):
    """out = `ForwardBatch.features` from `first_column` on, in the rows that have any, and x in the others."""

    x: Value | None = None  # None is zeros
    first_column: int = 0
    adds: bool = False  # add the features to x, rather than replace it

    @property
    def inputs(self) -> tuple[InputName, ...]:
        return ("features",)


@dataclass(frozen=True, slots=True)
class Norm(Op):
    x: Value
    weight: Weight
    eps: float
    bias: Weight | None = None
    residual: Value | None = None
    groups: int = 1  # equal runs of columns, each normalized by itself. The weight covers one run or all

    @property
    def fusable(self) -> bool:
        """Whether a backend may fuse it into matmuls that read it."""
        return isinstance(self, RMSNorm) and self.residual is None and self.groups == 1


@dataclass(frozen=True, slots=True)
class RMSNorm(Norm):
    """out = residual + x / rms(x) * weight"""


@dataclass(frozen=True, slots=True)
class LayerNorm(Norm):
    """out = (x - mean(x)) / std(x) * weight + bias. Kernels know it by its bias, so backends pass zeros for none."""


@dataclass(frozen=True, slots=True)
class Multiply(Op):
    """out = residual + x * factor. A `Value` factor has x's width or 1, and a `Weight` holds one number."""

    x: Value
    factor: Value | Weight | float
    residual: Value | None = None


@dataclass(frozen=True, slots=True)
class Clamp(Op):
    """out = activation(min(max(x, low), high)). Each bound holds one number."""

    x: Value
    low: Weight
    high: Weight
    activation: Literal["gelu_tanh"] | None = None


@dataclass(frozen=True, slots=True)
class Concat(Op):
    """out = concatenate(parts[i][:, columns[i]]). A value may be named many times."""

    parts: tuple[Value, ...]
    columns: tuple[range, ...]


@dataclass(frozen=True, slots=True)
class Linear(Op):
    """y = x @ concatenate(weights).T + concatenate(biases), then at most one of residual, activation and softcap."""

    x: Value
    weights: tuple[Weight, ...]
    biases: tuple[Weight, ...]  # empty, or one for each weight
    residual: Value | None  # out = residual + y
    activation: Activation | None = None  # out = activation(y)
    softcap: float | None = None  # out = softcap * tanh(y / softcap)
    # Never quantized: a router or a recurrent gate, which is small and whose rounding errors would spread far.
    exact: bool = False


@dataclass(frozen=True, slots=True)
class BatchedLinear(Op):
    """Each of x's equal runs of columns, such as a head, has its own matrix: out = concatenate(x_i @ weights[i].T)"""

    x: Value
    weights: tuple[Weight, ...]


@dataclass(frozen=True, slots=True)
class GatedLinear(Op):
    """out = activation(x @ gate.T) * (x @ up.T), as in SwiGLU and GeGLU"""

    x: Value
    gate: Weight
    up: Weight
    activation: Activation


@dataclass(frozen=True, slots=True)
class MoE(Op):
    """Mixture of experts: out = residual + the sum of a token's `top_k` expert MLPs, weighted by the router."""

    x: Value
    router_logits: Value
    gates: tuple[Weight, ...]  # empty if an expert is down(activation(up(x)))
    ups: tuple[Weight, ...]
    downs: tuple[Weight, ...]
    activation: Activation
    routing: Routing
    residual: Value | None
    # Each is empty, or has a bias for each expert.
    gate_biases: tuple[Weight, ...] = ()
    up_biases: tuple[Weight, ...] = ()
    down_biases: tuple[Weight, ...] = ()
    score_bias: Weight | None = None  # added to the scores to choose the experts, but not to weight them
    expert_scales: Weight | None = None  # multiplies each expert's routing weight


@dataclass(frozen=True, slots=True)
class Attention(Op):
    """Apply the norms and RoPE, write keys and values to the KV cache, and attend. With no query heads it only writes.

    A causal row sees the positions up to its own, and any other row its whole span. The window and `key_range` narrow
    that, but a row always sees the last position that is left.
    """

    # All query heads, then all key heads, then all value heads. MLA has no value heads, and `shares_kv` only queries.
    qkv: Value
    layer: int  # index in `Program.cache_specs`
    heads: AttentionHeads
    rope: RotaryEmbedding
    scale: float
    sliding_window: int | None  # a row sees only positions less than this far from its own
    softcap: float | None = None  # of the scaled scores, as in `Linear`
    qk_norms: tuple[Weight, ...] = ()  # empty, or the weights of a per-head RMSNorm for the queries and for any keys
    eps: float = 0.0
    causal: bool = True
    value_norm: bool = False  # a per-head RMSNorm with no weight
    sinks: Weight | None = None  # for each query head, one more logit in the softmax. It has no value and no scale
    shares_kv: bool = False  # it writes nothing, and reads what the earlier op with the same `layer` wrote
    key_range: range = ALL_POSITIONS  # tells an encoder's positions (cross-attention) from the decoder's
    # If not 0, a causal row sees up to its `ForwardBatch.last_visible`: the end of an image of at most so many tokens.
    bidirectional_tokens: int = 0
    # As in T5: position_bias[buckets[key position - query position + len(buckets) // 2], head] is added to the scaled
    # score. Larger distances take the first or last bucket.
    position_bias: Weight | None = None
    buckets: tuple[int, ...] = ()

    mixes_tokens: ClassVar[bool] = True

    @property
    def cache_spec(self) -> CacheSpec | None:
        spec = CacheSpec(self.heads.kv, self.heads.size, self.sliding_window, self.heads.latent)
        return None if self.shares_kv else spec

    @property
    def inputs(self) -> tuple[InputName, ...]:
        return ("positions",)


@dataclass(frozen=True, slots=True)
class Recurrent(Op):
    """An op with a float32 state of fixed size for each sequence, which starts as zeros.

    A token's result must not depend on where its span begins or ends, so kernels step token by token.
    """

    x: Value
    layer: int  # index in `Program.state_sizes`

    mixes_tokens: ClassVar[bool] = True


@dataclass(frozen=True, slots=True)
class CausalConv1d(Recurrent):
    """out = activation(bias + a convolution of each column over the latest tokens). The state is the earlier inputs."""

    weight: Weight  # [columns, 1, taps]; the last tap is on the newest token
    bias: Weight | None
    activation: Activation | None

    @property
    def state_size(self) -> int:
        return self.x.width * (self.weight.shape[-1] - 1)


@dataclass(frozen=True, slots=True)
class LinearAttention(Recurrent):
    """Each value head has a state S of [key_size, value_size]. For each token, with its subclass's q, k and u:

    dt = softplus(gate + dt_bias); S *= exp(-exp(a_log) * dt); S += outer(k, u); out = q @ S
    """

    gates: Value  # starts with the gate of each value head
    heads: StateHeads
    a_log: Weight
    dt_bias: Weight

    @property
    def state_size(self) -> int:
        return self.heads.key_size * self.heads.value_width


@dataclass(frozen=True, slots=True)
class GatedDeltaRule(LinearAttention):
    """Gated DeltaNet. x is [q, k, v] and `gates` is [a, b]. u = sigmoid(b) * (v - k @ S), with S after its decay.

    Each head of q and k is first divided by sqrt(sum of squares + 1e-6), and q also by sqrt(key_size).
    """


@dataclass(frozen=True, slots=True)
class SelectiveScan(LinearAttention):
    """Mamba2. x is [v, k, q], which Mamba calls x, B and C. u = dt * v, and `skip * v` is added to the result."""

    skip: Weight  # Mamba's D
    dt_limits: tuple[float, float]  # dt is clamped to these


@dataclass(frozen=True, slots=True)
class Collective(Op):
    """Combines the partial results of tensor parallel ranks. Sharding inserts these; models do not."""

    x: Value
    residual: Value | None = None  # added to the result


@dataclass(frozen=True, slots=True)
class AllReduce(Collective):
    """Sums all ranks' x."""

    vocab_range: range | None = None  # after an embedding: this rank's token ids. Other tokens' rows count as zero


@dataclass(frozen=True, slots=True)
class AllGather(Collective):
    """Concatenates the columns of all ranks' x."""

    widths: tuple[int, ...] = ()  # by rank


@dataclass(frozen=True, slots=True)
class Receive(Op):
    """out = the previous pipeline stage's next `Send`. Cutting a program inserts both; models do not."""


@dataclass(frozen=True, slots=True)
class Send(Op):
    """Gives x to the next pipeline stage. `out` has no columns."""

    x: Value


_Field = TypeVar("_Field")


def _fields_of_type(op: Op, kind: type[_Field]) -> Iterator[_Field]:
    for field in fields(op):
        if field.name != "out":
            content = getattr(op, field.name)
            items = content if isinstance(content, tuple) else (content,)
            yield from (item for item in items if isinstance(item, kind))


def operands_of(op: Op) -> tuple[Value, ...]:
    return tuple(_fields_of_type(op, Value))


def feature_width(ops: Iterable[object]) -> int:
    """How many columns of features the ops read."""
    return max((op.first_column + op.out.width for op in ops if isinstance(op, Features)), default=0)


def weights_of(op: Op) -> tuple[Weight, ...]:
    return tuple(_fields_of_type(op, Weight))


@dataclass(frozen=True, slots=True)
class Program:
    """The `body` runs on all tokens. No op in the `tail` mixes tokens, so it runs only on those that need an output."""

    body: tuple[Op, ...]
    tail_operands: tuple[Value, ...]  # the body's values that the tail reads
    tail: tuple[Op, ...]
    outputs: Outputs
    pooling: PoolingType | None
    vocab_size: int
    overflows_float16: bool = False
    single_cache_group: bool = False  # even sliding window layers keep all keys and values
    head: tuple[Op, ...] = ()  # a chain of ops on the pooled output. The engine runs them, and not a backend
    # A draft head's embedding and LM head, if they are its target's. A backend may use the target's copy of them.
    shared_weights: frozenset[Weight] = frozenset()

    @staticmethod
    def of(
        ops: Sequence[Op], outputs: Outputs, pooling: PoolingType | None, vocab_size: int, overflows_float16: bool
    ) -> "Program":
        aux = outputs.get("aux_hidden_states")
        split = 1 + max(index for index, op in enumerate(ops) if op.mixes_tokens or op.inputs or op.out is aux)
        body, tail = tuple(ops[:split]), tuple(ops[split:])
        needed = {*outputs.values(), *(value for op in tail for value in operands_of(op))} - {aux}
        tail_operands = tuple(op.out for op in body if op.out in needed)
        program = Program(body, tail_operands, tail, outputs, pooling, vocab_size, overflows_float16)
        assert ops[-1].out is program.output, "the backends sample or pool the result of the last op"
        assert tail or program.output is aux
        return program

    @property
    def ops(self) -> tuple[Op, ...]:
        return self.body + self.tail

    @property
    def inputs(self) -> frozenset[InputName]:
        return frozenset(name for op in self.ops for name in op.inputs)

    @property
    def output(self) -> Value:
        """The output that is sampled or pooled, if there is one."""
        return self.outputs.get("logits") or self.outputs.get("hidden_states") or self.outputs["aux_hidden_states"]

    @property
    def min_chunk(self) -> int:
        """How many tokens of one prompt a step must be able to hold."""
        return max((op.bidirectional_tokens for op in self.attentions), default=0)

    @property
    def feature_width(self) -> int:
        return feature_width(self.body)

    @property
    def encoder_length(self) -> int:
        """As in `Capacity`."""
        return max((op.position_offset for op in self.body if isinstance(op, Embedding)), default=0)

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        """One for each layer that keeps keys and values."""
        return tuple(spec for op in self.body if (spec := op.cache_spec))

    @property
    def state_sizes(self) -> tuple[int, ...]:
        """One for each recurrent op."""
        return tuple(op.state_size for op in self.body if isinstance(op, Recurrent))

    @property
    def vocab_range(self) -> range:
        """The token ids in the embedding table. With tensor parallelism, each rank has only some."""
        ranges = (op.vocab_range for op in self.body if isinstance(op, AllReduce) and op.vocab_range)
        return next(ranges, range(self.vocab_size))

    @property
    def lora_targets(self) -> frozenset[Weight]:
        """The matrices that LoRA can adapt. Experts are excluded, and a tied embedding counts only as the LM head."""
        linears = (op for op in self.ops if isinstance(op, Linear | GatedLinear))
        return frozenset(weight for op in linears for weight in weights_of(op) if len(weight.shape) == 2)

    @property
    def attentions(self) -> tuple[Attention, ...]:
        return tuple(op for op in self.body if isinstance(op, Attention))

    @property
    def exact_linears(self) -> tuple[Linear, ...]:
        return tuple(op for op in self.ops if isinstance(op, Linear) and op.exact)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(dict.fromkeys(weight for op in self.ops for weight in weights_of(op)))

    @property
    def num_parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights)

    @property
    def num_active_parameters(self) -> int:
        """Without the experts that a token does not use."""
        unused = 0
        for op in (op for op in self.ops if isinstance(op, MoE)):
            kinds = op.gates, op.ups, op.downs, op.gate_biases, op.up_biases, op.down_biases
            unused += sum(math.prod(weight.shape) for each in kinds for weight in each[op.routing.top_k :])
        return self.num_parameters - unused

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that a checkpoint must hold."""
        return {weight.name: weight.shape for weight in chain(self.weights, *map(weights_of, self.head))}
