"""Which of a program's weights are fused on a GPU, in what format they are kept, and how many bytes that takes."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain, groupby

from octavo.core.errors import StartupError
from octavo.loader.weights import MAX_GROUP_SIZE, NVFP4, SUPER_BLOCK, QuantFormat, WeightSource
from octavo.models.program import (
    Attention,
    BatchedLinear,
    CausalConv1d,
    Concat,
    Embedding,
    GatedLinear,
    Linear,
    LinearAttention,
    MoE,
    Norm,
    Op,
    Program,
    RotaryEmbedding,
    SelectiveScan,
    Value,
    Weight,
    weights_of,
)

FusedWeights = tuple[Weight, ...]  # concatenated along their first dimension

DENSE = 16  # the `bits` of a matrix that is not quantized, whatever its type
_MAX_MEAN_BITS = 5  # per weight, with --quantization int4


def group_size(inputs: int) -> int | None:
    """None if rows of this length cannot be quantized."""
    return next((size for size in (128, 64) if inputs % size == 0), None)


def matrices_of(op: Op) -> tuple[FusedWeights, ...]:
    match op:
        case Embedding():
            return ((op.table,),)
        case Linear() | BatchedLinear():
            return (op.weights,)
        case GatedLinear():
            return ((op.gate, op.up),)
        case MoE():
            return _by_expert(op.gates, op.ups), op.downs
    return ()


def vectors_of(op: Op) -> tuple[tuple[FusedWeights, bool], ...]:
    """The op's other weights in the order that its kernels take them, and whether each is kept in float32.

    One that the op lacks is an empty tuple.
    """

    def each(*weights: Weight | None, float32: bool) -> tuple[tuple[FusedWeights, bool], ...]:
        return tuple(((weight,) if weight else (), float32) for weight in weights)

    match op:
        case Embedding():
            return each(*weights_of(op)[1:], float32=False)
        case Norm():
            return each(op.weight, op.bias, float32=False)
        case Linear():
            return ((op.biases, False),)
        case MoE():
            biases = (_by_expert(op.gate_biases, op.up_biases), False), (op.down_biases, False)
            return *biases, *each(op.score_bias, op.expert_scales, float32=True)
        case Attention():
            return *each(*(*op.qk_norms, None, None)[:2], float32=False), *each(
                op.sinks, op.position_bias, float32=True
            )
        case CausalConv1d():
            return each(op.weight, op.bias, float32=True)
        case LinearAttention():
            return each(op.a_log, op.dt_bias, op.skip if isinstance(op, SelectiveScan) else None, float32=True)
    return () if matrices_of(op) else each(*weights_of(op), float32=True)


def _by_expert(gates: FusedWeights, ups: FusedWeights) -> FusedWeights:
    return tuple(chain.from_iterable(zip(gates, ups, strict=True))) if gates else ups


def always_dense(program: Program) -> set[FusedWeights]:
    """As in vLLM, MLA's matrices for each head are not quantized either."""
    batched = (op.weights for op in program.ops if isinstance(op, BatchedLinear))
    return {*(op.weights for op in program.exact_linears), *batched}


def choose_bits(program: Program, quantization: str | None) -> dict[FusedWeights, int]:
    """The embedding and the LM head are the most sensitive to 4 bits, so they get 8 if the average allows it."""
    wanted = {None: DENSE, "int8": 8, "int4": 4, "fp8": 8}[quantization]
    stacks = [stack for op in program.ops for stack in matrices_of(op)]
    bits = {stack: wanted if group_size(stack[0].shape[1]) else DENSE for stack in stacks}
    bits |= dict.fromkeys(always_dense(program), DENSE)
    if quantization == "fp8":  # as in vLLM, it leaves the embeddings and the head as they are
        tables = [(op.table,) for op in program.body if isinstance(op, Embedding)]
        unaligned = [stack for stack in stacks if stack[0].shape[1] % MAX_GROUP_SIZE]
        return bits | dict.fromkeys([*tables, stacks[-1], *unaligned], DENSE)
    mixed = bits | {stack: max(bits[stack], 8) for stack in stacks[:1] + stacks[-1:]}
    return mixed if 8 * bytes_needed(mixed, 2) <= _MAX_MEAN_BITS * sum(map(count_weights, bits)) else bits


def own_bits(program: Program, quantization: str | None) -> dict[FusedWeights, int]:
    """Without the matrices that a draft head takes from its target."""
    bits = choose_bits(program, quantization)
    return {stack: width for stack, width in bits.items() if stack[0] not in program.shared_weights}


def split_mixed_formats(program: Program, source: WeightSource) -> Program:
    """A Q4_K_M file has Q and K in 4 bits and V in 6. Fused, all three would need the wider format."""

    def split(op: Op) -> list[Op]:
        if not isinstance(op, Linear) or op.residual:
            return [op]
        formats = [source.quant_format(weight.name) for weight in op.weights]
        if len(set(formats)) == 1 or not any(each and each.k_quant for each in formats):
            return [op]
        parts, first = [], 0
        for _, run in groupby(formats):
            own = slice(first, first := first + len(list(run)))
            out = Value(sum(weight.shape[0] for weight in op.weights[own]))
            parts.append(replace(op, out=out, weights=op.weights[own], biases=op.biases[own]))
        values = tuple(part.out for part in parts)
        return [*parts, Concat(op.out, values, tuple(range(value.width) for value in values))]

    return replace(program, body=tuple(chain.from_iterable(map(split, program.body))))


def stored_formats(program: Program, source: WeightSource) -> dict[FusedWeights, QuantFormat]:
    """For each fused matrix that the checkpoint stores quantized: one format that can hold all its parts."""
    quant_formats, dense = {}, always_dense(program)
    for stack, op in {stack: each for each in program.ops for stack in matrices_of(each)}.items():
        own = [quant_format for weight in stack if (quant_format := source.quant_format(weight.name))]
        if not own or stack in dense:
            continue
        # Integer formats can hold one another, and a float format only itself.
        kinds = {each.order if each.kind in ("whole", "fraction") else each for each in own}
        if len(own) < len(stack) or len(kinds) > 1 or (own[0].order and isinstance(op, Embedding | MoE)):
            raise StartupError(
                f"{stack[0].name} is quantized in a different format or order than the matrices it is fused with, "
                "which the CUDA backend does not support: add --quantization int8 to requantize them"
            )
        if len(set(own)) == 1 and own[0].k_quant and stack[0].shape[1] % SUPER_BLOCK == 0:
            quant_formats[stack] = replace(own[0], bits=4 if own[0].bits == 4 else 6)
            continue
        kind = min(quant_format.kind for quant_format in own)  # "fraction" covers "whole"
        bits = 4 if all(quant_format.bits == 4 for quant_format in own) else 8
        quant_formats[stack] = QuantFormat(kind, bits, min(quant_format.group for quant_format in own), own[0].order)
    return quant_formats


def count_weights(stack: FusedWeights) -> int:
    return sum(math.prod(weight.shape) for weight in stack)


def bytes_needed(
    bits: dict[FusedWeights, int], itemsize: int, quant_formats: Mapping[FusedWeights, QuantFormat] = {}
) -> int:
    """For the matrices, if a weight that is not quantized takes `itemsize` bytes."""
    total = 0
    for stack, width in bits.items():
        count, inputs = count_weights(stack), stack[0].shape[1]
        size, group_bytes = group_size(inputs), 4
        if quant_format := quant_formats.get(stack):
            width, size, group_bytes = quant_format.bits, quant_format.group, 1 if quant_format.kind == "e2m1" else 4
            total += count // inputs * 4 if quant_format == NVFP4 else 0
            if quant_format.k_quant:
                group_bytes, total = 2, total + count // SUPER_BLOCK * 4
        total += count * itemsize if width == DENSE or not size else count * width // 8 + count // size * group_bytes
    return total


def vector_bytes(program: Program, itemsize: int) -> int:
    vectors = dict(vector for op in program.ops for vector in vectors_of(op))
    return sum(count_weights(stack) * (4 if float32 else itemsize) for stack, float32 in vectors.items())


def rope_table_width(rope: RotaryEmbedding) -> int:
    """How many pairs need a cosine and a sine. Three quarters of Gemma 4's have a frequency of 0."""
    turned = (pair + 1 for pair, frequency in enumerate(rope.frequencies) if frequency or rope.attention_factor != 1)
    return max(turned, default=0)
