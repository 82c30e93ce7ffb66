"""Rewrites a program's ops as the CPU kernels take them. RMSNorms are fused into the matmuls that read them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from octavo.models.program import (
    Activation,
    BatchedLinear,
    Collective,
    GatedLinear,
    Linear,
    MoE,
    Norm,
    Op,
    Program,
    Value,
    Weight,
    operands_of,
)


@dataclass(frozen=True, slots=True)
class MatmulPart:
    """One packed matrix. If `up` is set, `weight` is the gate of a gated MLP."""

    weight: Weight
    up: Weight | None = None
    biases: tuple[Weight, ...] = ()  # empty, or one for `weight` and one for any `up`

    @property
    def size(self) -> int:
        return self.weight.shape[0] * self.weight.shape[1] * (2 if self.up else 1)


@dataclass(frozen=True, slots=True, eq=False)
class Matmul:
    out: Value
    x: Value  # before the norm
    norm: Norm | None
    parts: tuple[MatmulPart, ...]
    residual: Value | None = None
    activation: Activation | None = None
    softcap: float | None = None
    exact: bool = False
    batched: bool = False  # each part reads its own columns of x

    @property
    def inputs(self) -> int:
        return self.parts[0].weight.shape[1]


@dataclass(frozen=True, slots=True, eq=False)
class FusedMoE:
    """Both matmuls have a part for each expert. The intermediate value has no buffer."""

    out: Value
    moe: MoE
    up: Matmul
    down: Matmul


@dataclass(frozen=True, slots=True)
class KeepLogitRows:
    """Between body and tail: keeps only the rows that need logits."""

    values: tuple[Value, ...]


FusedOp = Op | Matmul | FusedMoE | KeepLogitRows


def fuse(program: Program) -> list[FusedOp]:
    unfusable = {*program.outputs.values(), *(value for op in program.ops for value in _other_operands(op))}
    norms = {op.out: op for op in program.ops if isinstance(op, Norm) and op.fusable and op.out not in unfusable}

    def source(value: Value) -> tuple[Value, Norm | None]:
        return (norms[value].x, norms[value]) if value in norms else (value, None)

    def fused(op: Op) -> FusedOp:
        match op:
            case Linear():
                parts = _parts(op.weights, op.biases)
                return Matmul(op.out, *source(op.x), parts, op.residual, op.activation, op.softcap, op.exact)
            case BatchedLinear():
                return Matmul(op.out, op.x, None, _parts(op.weights, ()), batched=True)
            case GatedLinear():
                return Matmul(op.out, *source(op.x), (MatmulPart(op.gate, op.up),), activation=op.activation)
            case MoE():
                hidden, parts = Value(op.ups[0].shape[0]), _parts(op.ups, op.up_biases)
                if op.gates:
                    pairs = zip(_parts(op.gates, op.gate_biases), parts, strict=True)
                    parts = tuple(MatmulPart(gate.weight, up.weight, gate.biases + up.biases) for gate, up in pairs)
                up = Matmul(hidden, *source(op.x), parts, activation=op.activation)
                return FusedMoE(op.out, op, up, Matmul(op.out, hidden, None, _parts(op.downs, op.down_biases)))
            case _:
                return op

    return [
        *(fused(op) for op in program.body if op.out not in norms),
        KeepLogitRows(tuple(dict.fromkeys(source(value)[0] for value in program.tail_operands))),
        *(fused(op) for op in program.tail if op.out not in norms),
    ]


def _other_operands(op: Op) -> list[Value]:
    """The operands that are not the input of a matmul, which could apply their norm."""
    operands = list(operands_of(op))
    if isinstance(op, Linear | GatedLinear | MoE):
        operands.remove(op.x)
    return operands


def _parts(weights: tuple[Weight, ...], biases: tuple[Weight, ...]) -> tuple[MatmulPart, ...]:
    return tuple(MatmulPart(weight, biases=(bias,) if bias else ()) for weight, bias in zip_longest(weights, biases))


def matmuls_of(ops: Iterable[FusedOp]) -> list[Matmul]:
    inner = (step for op in ops for step in ((op.up, op.down) if isinstance(op, FusedMoE) else (op,)))
    return [op for op in inner if isinstance(op, Matmul)]


def own_ops(ops: Sequence[FusedOp], program: Program) -> list[FusedOp]:
    """Without a draft head's LM head, if that is its target's."""
    return [op for op in ops if not (isinstance(op, Matmul) and op.parts[0].weight in program.shared_weights)]


def final_ops(ops: Sequence[FusedOp]) -> Sequence[FusedOp]:
    """The ops that produce the output, or this rank's part of it."""
    return ops[-2:] if isinstance(ops[-1], Collective) else ops[-1:]


def reads(op: FusedOp) -> tuple[Value, ...]:
    """The op's operands, with the residual last."""
    match op:
        case Matmul():
            return (op.x, op.residual) if op.residual else (op.x,)
        case FusedMoE():
            return tuple(filter(None, (op.moe.router_logits, op.up.x, op.moe.residual)))
        case KeepLogitRows():
            return op.values
        case _:
            return operands_of(op)
