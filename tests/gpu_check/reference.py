"""What the backend is checked against: the same mathematics in plain torch and float32."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from octavo.backends.cuda.weights import Matrix
from octavo.loader.weights import ZERO_MASK, ZERO_STEPS
from octavo.models.program import (
    Attention,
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
    LinearAttention,
    MoE,
    Multiply,
    Norm,
    Program,
    Routing,
    Value,
    Weight,
    weights_of,
)


class MismatchError(Exception):
    """A check failed."""


class SkippedError(Exception):
    """A part of the check cannot run on this machine."""


def expect(holds: object, claim: str) -> None:
    if not holds:
        raise MismatchError(f"it is not so that {claim}")


def expect_close(got: torch.Tensor, wanted: torch.Tensor, tolerance: float, what: str) -> None:
    """Every row by itself, so that one bad row cannot hide among many. NaN never passes."""
    error = ((got.float() - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max().item()
    expect(error <= tolerance, f"{what} is within {tolerance:g} of the reference (it is off by {error:.2g})")


def dense(matrix: Matrix) -> torch.Tensor:
    if matrix.groups is None:
        return matrix.data.float()
    words = matrix.data.int().view(*matrix.groups.shape, -1)
    codes = torch.cat([(words >> shift) % 2**matrix.bits for shift in range(0, 16, matrix.bits)], 2)
    if matrix.super_blocks is not None:
        return _k_quants(matrix, codes)
    scale, zero = (matrix.groups & ~ZERO_MASK).view(torch.float32), (matrix.groups & ZERO_MASK) / ZERO_STEPS
    values = codes.to(torch.uint8).view(torch.float8_e4m3fn).float() if matrix.fp8 else codes
    weights = ((values - zero[..., None]) * scale[..., None]).flatten(1)
    return weights if matrix.order is None else weights[:, matrix.order.argsort()]


def _k_quants(matrix: Matrix, codes: torch.Tensor) -> torch.Tensor:
    if matrix.high_bits is not None:
        high = matrix.high_bits.view(*matrix.groups.shape, -1)
        codes += 16 * torch.cat([(high >> shift) % 4 for shift in range(0, 8, 2)], 2)
    factors = matrix.super_blocks.view(torch.float16).view(-1, 1, 2).float() / 128
    pairs = (factors * matrix.groups.view(torch.int8).view(len(factors), -1, 2)).view(*matrix.groups.shape, 2)
    return (codes * pairs[..., :1] - pairs[..., 1:]).flatten(1)


def rms_norm(x: torch.Tensor, gain: torch.Tensor, epsilon: float) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x.float(), x.shape[-1:], gain.float(), epsilon)


class Inputs(NamedTuple):
    """What a sequence has besides its tokens, as in `ForwardBatch`."""

    features: torch.Tensor | None = None  # for every row; NaN in those that have none
    position_ids: torch.Tensor | None = None
    last_visible: torch.Tensor | None = None


_TEXT = Inputs()


def attention(
    op: Attention,
    qkv: torch.Tensor,
    first: int = 0,
    gains: Sequence[torch.Tensor] = (),
    sinks: torch.Tensor | None = None,
    kv: dict | None = None,
    bias: torch.Tensor | None = None,
    inputs: Inputs = _TEXT,
) -> torch.Tensor:
    """Over one whole sequence; the result starts at position `first`. `kv` keeps each layer's keys and values."""
    heads, kv = op.heads, {} if kv is None else kv
    q, k, v = qkv.float().view(len(qkv), -1, heads.size).tensor_split([heads.queries, heads.queries + heads.kv], 1)
    if gains:
        q, k = rms_norm(q, gains[0], op.eps), rms_norm(k, gains[-1], op.eps)
    if op.value_norm:
        v = torch.nn.functional.rms_norm(v, v.shape[-1:], eps=op.eps)
    at = torch.arange(len(qkv), device=qkv.device)
    ids = at[:, None] if inputs.position_ids is None else inputs.position_ids[:, list(op.rope.axes or [0])]
    angles = ids[:, None] * torch.tensor(op.rope.frequencies, device=qkv.device)
    cos, sin = angles.cos() * op.rope.attention_factor, angles.sin() * op.rope.attention_factor

    def rotate(x: torch.Tensor) -> torch.Tensor:
        low, high, rest = torch.tensor_split(x, [cos.shape[-1], 2 * cos.shape[-1]], -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)

    if not op.shares_kv:
        own = rotate(k), k[..., -heads.latent :] if heads.latent else v
        earlier = kv.get(op.layer, (own[0][:0], own[1][:0]))  # an encoder's, for the first positions
        kv[op.layer] = [torch.cat([old, new[len(old) :]]) for old, new in zip(earlier, own, strict=True)]
    if not heads.queries:
        return q.flatten(1)
    k, v = kv[op.layer]
    scores = torch.einsum("qhgd,khd->hgqk", torch.unflatten(rotate(q)[first:], 1, (heads.kv, -1)), k) * op.scale
    scores = _capped(scores, op.softcap)
    behind = at[first:, None] - at
    if bias is not None:
        buckets = at.new_tensor(op.buckets)[(len(op.buckets) // 2 - behind).clamp(0, len(op.buckets) - 1)]
        scores += bias[buckets].permute(2, 0, 1).reshape(scores.shape)
    last = inputs.last_visible if op.bidirectional_tokens and inputs.last_visible is not None else at
    hidden = (at > last[first:, None]) & op.causal | (
        (behind if op.causal else behind.abs()) >= (op.sliding_window or len(qkv))
    )
    hidden |= (at >= op.key_range.stop) | (at < op.key_range.start) & (behind != 0)
    scores.masked_fill_(hidden, -torch.inf)
    out = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), v)
    if sinks is not None:
        out *= (scores.logsumexp(-1).permute(2, 0, 1) - sinks.view(heads.kv, -1)).sigmoid()[..., None]
    return out.flatten(1)


def causal_conv1d(op: CausalConv1d, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    taps = weight.shape[-1]
    windows = torch.nn.functional.pad(x.float(), (0, 0, taps - 1, 0)).unfold(0, taps, 1)
    return _activate(op.activation, (windows * weight[:, 0]).sum(2) + (0 if bias is None else bias))


def linear_attention(
    op: LinearAttention, x: torch.Tensor, gates: torch.Tensor, a_log: torch.Tensor, dt_bias: torch.Tensor, skip=None
) -> torch.Tensor:
    heads, delta = op.heads, isinstance(op, GatedDeltaRule)
    widths = [heads.key_width, heads.key_width, heads.value_width]
    q, k, v = x.float().split(widths, 1) if delta else x.float().split(widths[::-1], 1)[::-1]
    q, k = (each.view(len(x), heads.keys, 1, -1).repeat_interleave(heads.values // heads.keys, 1) for each in (q, k))
    v, gates = v.view(len(x), heads.values, 1, -1), gates[..., None, None]
    dt = torch.nn.functional.softplus(gates[:, : heads.values] + dt_bias[:, None, None])
    if delta:
        q, k = (each * (each.square().sum(3, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    else:
        dt = dt.clamp(*op.dt_limits)
    decays, beta = (-a_log.exp()[:, None, None] * dt).exp(), gates[:, heads.values :].sigmoid()
    state, out = v.new_zeros((heads.values, heads.key_size, heads.value_size)), torch.empty_like(v)
    for row in range(len(x)):
        state *= decays[row]
        state += k[row].mT * (beta[row] * (v[row] - k[row] @ state) if delta else dt[row] * v[row])
        out[row] = q[row] @ state
    return (out * heads.key_size**-0.5 if delta else out + skip[:, None, None] * v).flatten(1)


def route(routing: Routing, logits: torch.Tensor, score_bias: torch.Tensor | None, scales: torch.Tensor | None):
    """Each row's weight for every expert."""
    scores = logits.softmax(1) if routing.scoring == "softmax" else logits.sigmoid()
    groups = (scores + (0 if score_bias is None else score_bias)).view(len(scores), routing.num_groups, -1)
    places = groups.topk(2).values.sum(2).argsort(descending=True).argsort()
    chosen = groups.masked_fill(places[..., None] >= routing.top_groups, -torch.inf).flatten(1).topk(routing.top_k)
    weights = scores * torch.zeros_like(scores).scatter_(1, chosen.indices, 1)
    weights /= weights.sum(1, keepdim=True) if routing.renormalize else 1
    return weights * routing.scale * (1 if scales is None else scales)


def results(
    program: Program,
    weights: dict[Weight, torch.Tensor],
    tokens: list[int],
    inputs: Inputs = _TEXT,
    kv: dict | None = None,
) -> dict[str, torch.Tensor]:
    """The program's outputs for every token of one sequence."""

    def read(*stack: Weight) -> torch.Tensor:
        return torch.cat([weights[weight] for weight in stack]) if stack[1:] else weights[stack[0]]

    def project(x: torch.Tensor, matrices: Sequence[Weight], biases: Sequence[Weight], expert: int) -> torch.Tensor:
        return x @ read(matrices[expert]).T + (read(biases[expert]) if biases else 0)

    def mlp(op: MoE, x: torch.Tensor, expert: int) -> torch.Tensor:
        up = project(x, op.ups, op.up_biases, expert)
        gate = project(x, op.gates, op.gate_biases, expert) if op.gates else None
        hidden = _activate(op.activation, up) if gate is None else _gate(op.activation, gate, up)
        return project(hidden, op.downs, op.down_biases, expert)

    values: dict[Value, torch.Tensor] = {}
    kv = {} if kv is None else kv
    for op in program.ops:
        match op:
            case Embedding():
                out = read(op.table)[tokens] * op.scale
                out[op.position_offset :] += read(op.positions)[: len(out) - op.position_offset] if op.positions else 0
                out += read(op.token_types)[0] if op.token_types else 0
            case Features() if inputs.features is None:
                out = values[op.x]
            case Features():
                own, x = inputs.features[:, op.first_column :][:, : op.out.width], values.get(op.x, 0)
                out = torch.where(own.isnan(), x, own + x * op.adds)
            case Norm():
                out = values[op.x] - (values[op.x].mean(1, keepdim=True) if isinstance(op, LayerNorm) else 0)
                out = torch.nn.functional.rms_norm(
                    out.view(len(out), op.groups, -1), [op.x.width // op.groups], eps=op.eps
                )
                out = (out * read(op.weight).view(-1, out.shape[2])).flatten(1) + weights.get(op.bias, 0)
            case Multiply():
                out = values[op.x] * values.get(op.factor, weights.get(op.factor, op.factor))
            case Clamp():
                out = _activate(op.activation, values[op.x].clamp(read(op.low), read(op.high)))
            case Concat():
                out = torch.cat([values[part][:, own] for part, own in zip(op.parts, op.columns, strict=True)], 1)
            case BatchedLinear():
                runs = values[op.x].chunk(len(op.weights), 1)
                out = torch.cat([x @ read(weight).T for x, weight in zip(runs, op.weights, strict=True)], 1)
            case Linear():
                out = values[op.x] @ read(*op.weights).T + (read(*op.biases) if op.biases else 0)
                out = _capped(_activate(op.activation, out), op.softcap)
            case GatedLinear():
                out = _gate(op.activation, values[op.x] @ read(op.gate).T, values[op.x] @ read(op.up).T)
            case MoE():
                shares = route(
                    op.routing, values[op.router_logits], *map(weights.get, (op.score_bias, op.expert_scales))
                )
                out = sum(shares[:, expert, None] * mlp(op, values[op.x], expert) for expert in range(len(op.ups)))
            case Attention():
                gains, sinks = [read(norm) for norm in op.qk_norms], weights.get(op.sinks)
                out = attention(op, values[op.qkv], 0, gains, sinks, kv, weights.get(op.position_bias), inputs)
            case CausalConv1d():
                out = causal_conv1d(op, values[op.x], read(op.weight), weights.get(op.bias))
            case LinearAttention():
                out = linear_attention(op, values[op.x], values[op.gates], *map(read, weights_of(op)))
        residual = getattr(op, "residual", None)
        values[op.out] = out + values[residual] if residual else out
    return {name: values[value] for name, value in program.outputs.items()}


def _activate(activation: str | None, x: torch.Tensor) -> torch.Tensor:
    if activation in ("gelu", "gelu_tanh"):
        return torch.nn.functional.gelu(x, approximate="none" if activation == "gelu" else "tanh")
    if activation == "relu2":
        return x.relu().square()
    return getattr(torch.nn.functional, activation)(x) if activation else x


def _gate(activation: str, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    if activation != "swiglu_oai":
        return _activate(activation, gate) * up
    return gate.clamp(max=7) * (1.702 * gate.clamp(max=7)).sigmoid() * (up.clamp(-7, 7) + 1)


def _capped(x: torch.Tensor, cap: float | None) -> torch.Tensor:
    return cap * (x / cap).tanh() if cap else x
