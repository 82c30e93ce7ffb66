"""`ProgramBuilder`, which a forward pass is written against. Each call records one op and returns its result."""

from dataclasses import replace
from typing import Any

from octavo.core.batch import PoolingType
from octavo.models.program import (
    Activation,
    Attention,
    AttentionHeads,
    BatchedLinear,
    CausalConv1d,
    Clamp,
    Concat,
    Embedding,
    Features,
    GatedDeltaRule,
    GatedLinear,
    LayerNorm,
    Linear,
    Multiply,
    Op,
    Outputs,
    Program,
    Recurrent,
    RMSNorm,
    RotaryEmbedding,
    SelectiveScan,
    StateHeads,
    Value,
    Weight,
)


class ProgramBuilder:
    """`options` are an op's optional fields."""

    def __init__(self) -> None:
        self._ops: list[Op] = []
        self._head: list[Op] | None = None

    @property
    def ops(self) -> tuple[Op, ...]:
        return tuple(self._ops)

    def add(self, op: Op) -> Value:
        (self._ops if self._head is None else self._head).append(op)
        return op.out

    def pool(self, x: Value) -> Value:
        """The ops that follow are `Program.head`: they see only the text's pooled vector."""
        self._head = self._head or []
        return x

    def embedding(self, table: Weight, **options: Any) -> Value:
        return self.add(Embedding(Value(table.shape[1]), table, **options))

    def features(self, width: int, x: Value | None = None, **options: Any) -> Value:
        return self.add(Features(Value(width), x, **options))

    def rms_norm(self, x: Value, weight: Weight, eps: float, residual: Value | None = None, groups: int = 1) -> Value:
        return self.add(RMSNorm(Value(x.width), x, weight, eps, residual=residual, groups=groups))

    def layer_norm(self, x: Value, weight: Weight, bias: Weight | None, eps: float) -> Value:
        return self.add(LayerNorm(Value(x.width), x, weight, eps, bias))

    def multiply(self, x: Value, factor: Value | Weight | float, residual: Value | None = None) -> Value:
        return self.add(Multiply(Value(x.width), x, factor, residual))

    def clamp(self, x: Value, low: Weight, high: Weight, **options: Any) -> Value:
        return self.add(Clamp(Value(x.width), x, low, high, **options))

    def concat(self, *values: Value, heads: int = 1) -> Value:
        """Join the values head by head."""
        sizes = [value.width // heads for value in values]
        columns = tuple(range(head * size, (head + 1) * size) for head in range(heads) for size in sizes)
        return self.add(Concat(Value(heads * sum(sizes)), values * heads, columns))

    def linear(
        self, x: Value, *weights: Weight, biases: tuple[Weight, ...] = (), residual: Value | None = None, **options: Any
    ) -> Value:
        out = Value(sum(weight.shape[0] for weight in weights))
        return self.add(Linear(out, x, weights, biases, residual, **options))

    def batched_linear(self, x: Value, *weights: Weight) -> Value:
        return self.add(BatchedLinear(Value(sum(weight.shape[0] for weight in weights)), x, weights))

    def gated_linear(self, x: Value, gate: Weight, up: Weight, activation: Activation) -> Value:
        return self.add(GatedLinear(Value(gate.shape[0]), x, gate, up, activation))

    def attention(
        self,
        qkv: Value,
        heads: AttentionHeads,
        rope: RotaryEmbedding | None,
        *,
        scale: float,
        sliding_window: int | None = None,
        shared_layer: int | None = None,
        **options: Any,
    ) -> Value:
        """With `shared_layer`, it reads that layer's keys and values."""
        layer = sum(op.cache_spec is not None for op in self._ops) if shared_layer is None else shared_layer
        out, rope = Value(heads.queries * heads.value_size), rope or RotaryEmbedding()
        shares_kv = shared_layer is not None
        return self.add(Attention(out, qkv, layer, heads, rope, scale, sliding_window, shares_kv=shares_kv, **options))

    def causal_conv1d(self, x: Value, weight: Weight, bias: Weight | None, activation: Activation | None) -> Value:
        return self.add(CausalConv1d(Value(x.width), x, self._num_recurrent, weight, bias, activation))

    def gated_delta_rule(self, qkv: Value, gates: Value, heads: StateHeads, a_log: Weight, dt_bias: Weight) -> Value:
        out = Value(heads.value_width)
        return self.add(GatedDeltaRule(out, qkv, self._num_recurrent, gates, heads, a_log, dt_bias))

    def selective_scan(
        self,
        xbc: Value,
        dt: Value,
        heads: StateHeads,
        a_log: Weight,
        dt_bias: Weight,
        skip: Weight,
        dt_limits: tuple[float, float],
    ) -> Value:
        out = Value(heads.value_width)
        return self.add(SelectiveScan(out, xbc, self._num_recurrent, dt, heads, a_log, dt_bias, skip, dt_limits))

    def build(self, outputs: Outputs, pooling: PoolingType | None = None, overflows_float16: bool = False) -> Program:
        vocab_size = next((op.table.shape[0] for op in self._ops if isinstance(op, Embedding)), 1)
        if self._head:
            outputs = {"hidden_states": self._ops[-1].out}
        program = Program.of(self._ops, outputs, pooling, vocab_size, overflows_float16)
        return replace(program, head=tuple(self._head or ()))

    @property
    def _num_recurrent(self) -> int:
        return sum(isinstance(op, Recurrent) for op in self._ops)
