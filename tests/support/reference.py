"""An executor in plain numpy. It works row by row, so it is batch-invariant, and it checks what it is given."""

import math
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np

from octavo.backends.capacity import batch_limits, fit_capacity, kv_cache_layout
from octavo.core.batch import NO_STATE, NO_TOKEN, LogprobsArrays, SamplerOutput
from octavo.core.executor import DeviceInfo
from octavo.loader import open_checkpoint
from octavo.models import build_program
from octavo.models.program import (
    Attention,
    BatchedLinear,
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
    Recurrent,
)

_POOL_BYTES = 256 << 20


def open_reference(settings, *, overlaps=False):
    checkpoint = open_checkpoint(settings)
    program = build_program(checkpoint.config)
    checkpoint.require({weight.name: weight.shape for weight in program.weights})
    return ReferenceExecutor(program, checkpoint.weights, settings, checkpoint.config.context, overlaps=overlaps)


class ReferenceExecutor:
    """Takes the arguments of a backend's `load`. `plans` keeps every batch that was submitted."""

    device = DeviceInfo("cpu", "numpy", "float32", batch_invariant=True)

    def __init__(self, program, weights, settings, model_context, *, overlaps=False):
        self.program = program
        self.plans = []
        self.closed = False
        self._weights = {weight: weights.read(weight.name, weight.shape).to_float32() for weight in program.weights}
        self._layout = kv_cache_layout(program, settings.max_model_len or model_context)
        specs = self._layout.tensors
        self.capacity = fit_capacity(
            settings,
            model_context,
            batch_limits(
                settings, model_context, sequences=128, rows=512, pooling=program.pooling, min_chunk=program.min_chunk
            ),
            block_bytes=settings.block_size * sum(2 * 4 * spec.num_kv_heads * spec.head_size for spec in specs),
            free_bytes=_POOL_BYTES,
            overlaps=overlaps,
            windows=self._layout.windows,
            state_bytes=4 * sum(program.state_sizes),
        )
        self._states = [{} for _ in program.state_sizes]  # by slot
        slots = self.capacity.blocks * self.capacity.block_size
        self._kv = [np.zeros((slots, 2, spec.num_kv_heads, spec.head_size), np.float32) for spec in specs]
        self._position_in_slot = np.full(slots, -1)
        self._drawn = None
        self._tables = self.capacity.block_tables()
        self._awaits_sample = False

    def submit(self, batch):
        self._check(batch)
        self.plans.append(batch)
        tokens = np.array([self._drawn[~token] if token < 0 else token for token in batch.tokens])
        assert (tokens < self.program.vocab_size).all(), "a token is outside the vocabulary"
        histories = self._claim_slots(batch)
        values = {"input_ids": tokens, "positions": batch.positions()}
        for op in self.program.body:
            recurrent = isinstance(op, Recurrent)
            values[op.out] = self._recur(op, values, batch) if recurrent else self._run(op, values, batch, histories)
        aux = values[self.program.outputs["aux_hidden_states"]] if batch.wants_aux_hidden_states else None
        values = {value: values[value][batch.logit_rows] for value in self.program.tail_operands}
        for op in self.program.tail:
            values[op.out] = self._run(op, values, batch, histories)
        self._awaits_sample, self._outputs = True, (values.get(self.program.outputs.get("hidden_states")), aux)
        return values.get(self.program.output, np.zeros((0, 1), np.float32))

    def sample(self, step, metadata):
        assert self._awaits_sample, "sample without submit"
        self._awaits_sample = False
        if self.capacity.pooling:
            samples = SamplerOutput(np.zeros(len(step), np.int32), None, step)
        else:
            samples = replace(draw(step, metadata), vectors=self._outputs[0], aux_hidden_states=self._outputs[1])
        self._drawn = np.maximum(samples.tokens, 0)
        return SimpleNamespace(result=lambda: samples)

    def usage(self):
        return None

    def close(self):
        self.closed = True

    def _check(self, batch):
        capacity = self.capacity
        assert not self.closed, "submit after close"
        assert not self._awaits_sample, "two submits without a sample between them"
        for array in (
            batch.tokens,
            batch.starts,
            batch.lengths,
            batch.slots,
            batch.block_table_updates,
            batch.logit_rows,
        ):
            assert array.dtype == np.int32 and array.flags.c_contiguous
        assert len(batch.starts) == len(batch.lengths) == len(set(batch.slots)) <= capacity.sequences
        assert len(np.unique(batch.block_table_updates[:, :2], axis=0)) == len(batch.block_table_updates), (
            "an entry is given twice"
        )
        assert 0 < batch.lengths.sum() == len(batch.tokens) <= capacity.rows
        assert (batch.lengths > 0).all() and (batch.starts + batch.lengths <= capacity.context).all()
        assert len(batch.logit_rows) <= capacity.logit_rows
        assert (np.diff(batch.logit_rows, prepend=-1, append=len(batch.tokens)) > 0).all(), "logit rows must ascend"
        assert capacity.overlaps or (batch.tokens >= 0).all(), "only an overlapping executor takes token references"
        assert (batch.state_reads is not None) == (batch.state_writes is not None) == bool(capacity.states)

    def _claim_slots(self, batch):
        """For each row, the slots [positions, cache groups] of its sequence from position 0 to the end of its span."""
        size, spans, histories = self.capacity.block_size, [], []
        self._tables.update(batch)
        for start, length, table in zip(batch.starts, batch.lengths, self._tables.gather(batch), strict=True):
            positions = np.arange(start + length)
            blocks = table.reshape(-1, len(self.capacity.windows))[positions // size]
            assert ((blocks >= 0) & (blocks < self.capacity.blocks)).all(), "a block is outside the pool"
            slots = blocks * size + positions[:, None] % size
            self._position_in_slot[slots[start:]] = positions[start:, None]
            spans.append((start, slots))
            histories += [slots] * length
        for (start, slots), (group, window) in product(spans, enumerate(self.capacity.windows)):
            seen = np.arange(max(start - window + 1, 0) if window else self.program.encoder_length, len(slots))
            assert (self._position_in_slot[slots[seen, group]] == seen).all(), "a span reads KV never written"
        return histories

    def _run(self, op, values, batch, histories):
        match op:
            case Embedding():
                x = self._weights[op.table][values["input_ids"]] * op.scale
                positions = np.maximum(values["positions"] - op.position_offset, 0)
                return x + self._weights[op.positions][positions] if op.positions else x
            case Features():
                x = values[op.x].copy() if op.x else np.zeros((len(batch.tokens), op.out.width), np.float32)
                if batch.features:
                    rows, given = batch.features
                    x[rows] = given[:, op.first_column :][:, : op.out.width] + (x[rows] if op.adds else 0)
                return x
            case Norm():
                x = values[op.x] - (values[op.x].mean(-1, keepdims=True) if isinstance(op, LayerNorm) else 0)
                x = _rms_norm(x.reshape(len(x), op.groups, op.x.width // op.groups), op.eps).reshape(x.shape)
                out = x * np.resize(self._weights[op.weight], op.x.width) + self._weights.get(op.bias, 0)
                return out + values.get(op.residual, 0)
            case Multiply():
                factor = values.get(op.factor, self._weights.get(op.factor, op.factor))
                return values[op.x] * factor + values.get(op.residual, 0)
            case Clamp():
                return _activate(op.activation, values[op.x].clip(self._weights[op.low], self._weights[op.high]))
            case Concat():
                return np.hstack([values[part][:, columns] for part, columns in zip(op.parts, op.columns, strict=True)])
            case BatchedLinear():
                return np.hstack(list(map(self._times, np.hsplit(values[op.x], len(op.weights)), op.weights)))
            case Linear():
                out = np.concatenate([self._times(values[op.x], weight) for weight in op.weights], axis=1)
                if op.biases:
                    out += np.concatenate([self._weights[bias] for bias in op.biases])
                return _capped(_activate(op.activation, out), op.softcap) + values.get(op.residual, 0)
            case GatedLinear():
                return _gate(op.activation, self._times(values[op.x], op.gate), self._times(values[op.x], op.up))
            case MoE():
                out = np.zeros_like(values[op.x]) + values.get(op.residual, 0)
                for total, x, logits in zip(out, values[op.x], values[op.router_logits], strict=True):
                    for expert, share in zip(*self._route(op, logits), strict=True):
                        total += share * self._expert(op, expert, x[None])[0]
                return out
            case Attention():
                return self._attend(op, values[op.qkv], batch, histories)
        raise NotImplementedError(op)

    def _route(self, op, logits):
        routing, odds = op.routing, np.exp(logits - logits.max())
        scores = odds / odds.sum() if routing.scoring == "softmax" else _activate("sigmoid", logits)
        groups = (scores + self._weights.get(op.score_bias, 0)).reshape(routing.num_groups, -1)
        groups[np.argsort(-np.sort(groups)[:, -2:].sum(1), kind="stable")[routing.top_groups :]] = -np.inf
        chosen = np.argsort(-groups.ravel(), kind="stable")[: routing.top_k]
        shares = scores[chosen] / (scores[chosen].sum() if routing.renormalize else 1) * routing.scale
        return chosen, shares * (self._weights[op.expert_scales][chosen] if op.expert_scales else 1)

    def _expert(self, op, expert, x):
        def project(x, weights, biases):
            return self._times(x, weights[expert]) + (self._weights[biases[expert]] if biases else 0)

        up = project(x, op.ups, op.up_biases)
        hidden = (
            _gate(op.activation, project(x, op.gates, op.gate_biases), up) if op.gates else _activate(op.activation, up)
        )
        return project(hidden, op.downs, op.down_biases)

    def _recur(self, op, values, batch):
        states, out = self._states[op.layer], np.empty((len(batch.tokens), op.out.width), np.float32)
        step = self._linear_attention if isinstance(op, LinearAttention) else self._convolve
        for read, length, end in zip(batch.state_reads, batch.lengths, np.cumsum(batch.lengths), strict=True):
            state = np.zeros(op.state_size, np.float32) if read == NO_STATE else states[read]
            for row in range(end - length, end):
                out[row], state = step(op, values, row, state)
                assert batch.state_writes[row] < self.capacity.states
                states[batch.state_writes[row]] = state
        return out

    def _convolve(self, op, values, row, state):
        inputs = np.vstack([state.reshape(-1, op.x.width), values[op.x][row]])
        out = (inputs * self._weights[op.weight][:, 0].T).sum(0) + self._weights.get(op.bias, 0)
        return _activate(op.activation, out), inputs[1:]

    def _linear_attention(self, op, values, row, state):
        heads, x, gates, delta = op.heads, values[op.x][row], values[op.gates][row], isinstance(op, GatedDeltaRule)
        q, k, v = (
            np.split(x, np.cumsum([heads.key_width] * 2))
            if delta
            else np.split(x, np.cumsum([heads.value_width, heads.key_width]))[::-1]
        )
        q, k = (each.reshape(heads.keys, 1, -1).repeat(heads.values // heads.keys, 0) for each in (q, k))
        v = v.reshape(heads.values, 1, -1)
        dt = np.logaddexp(np.float32(0), gates[: heads.values] + self._weights[op.dt_bias])[:, None, None]
        dt = dt if delta else dt.clip(*op.dt_limits)
        state = state.reshape(heads.values, heads.key_size, -1) * np.exp(
            -np.exp(self._weights[op.a_log])[:, None, None] * dt
        )
        if delta:
            q, k = (each / np.sqrt((each * each).sum(-1, keepdims=True) + 1e-6) for each in (q, k))
            state = state + k.mT * _activate("sigmoid", gates[heads.values :, None, None]) * (v - k @ state)
            return (q @ state).ravel() / heads.key_size**0.5, state
        state = state + k.mT * dt * v
        return (q @ state + self._weights[op.skip][:, None, None] * v).ravel(), state

    def _times(self, x, weight):
        """A stack of one-row products, since BLAS sums in another order for several rows."""
        return (x[:, None, :] @ self._weights[weight].T)[:, 0]

    def _attend(self, op, qkv, batch, histories):
        positions = batch.positions()
        ids = positions[:, None] if batch.position_ids is None else batch.position_ids
        ids = ids[:, op.rope.axes] if op.rope.axes and ids.shape[1] > 1 else ids[:, :1]
        group, tensor = self._layout.layers[op.layer]
        heads, cache, histories = op.heads, self._kv[tensor], [slots[:, group] for slots in histories]
        q, k, v = np.split(qkv.reshape(len(qkv), -1, heads.size), [heads.queries, heads.queries + heads.kv], axis=1)
        if op.qk_norms:
            q = _rms_norm(q, op.eps) * self._weights[op.qk_norms[0]]
            k = _rms_norm(k, op.eps) * self._weights[op.qk_norms[-1]]
        q, k = _rotate(q, ids, op.rope), _rotate(k, ids, op.rope)
        q *= 1 + op.rope.temperature_beta * np.log1p(positions // op.rope.temperature_period)[:, None, None]
        if not op.shares_kv:
            v = k if heads.latent else _rms_norm(v, op.eps) if op.value_norm else v
            cache[[slots[position] for slots, position in zip(histories, positions, strict=True)]] = np.stack(
                [k, v], axis=1
            )
        sinks = self._weights[op.sinks].reshape(heads.kv, -1, 1) if op.sinks else -np.inf
        out = np.empty((len(qkv), op.out.width), np.float32)
        for row, slots in enumerate(histories if heads.queries else ()):
            seen = _visible(op, batch, row, positions[row], len(slots))
            keys, values = cache[slots[seen]].transpose(1, 2, 0, 3)
            scores = _capped(q[row].reshape(heads.kv, -1, heads.size) @ keys.transpose(0, 2, 1) * op.scale, op.softcap)
            if op.position_bias:
                buckets = np.take(op.buckets, seen - positions[row] + len(op.buckets) // 2, mode="clip")
                scores += self._weights[op.position_bias][buckets].T.reshape(scores.shape)
            top = scores.max(-1, keepdims=True)
            weights = np.exp(scores - top)
            weights /= weights.sum(-1, keepdims=True) + np.exp(sinks - top)
            out[row] = (weights @ values[..., -heads.value_size :]).ravel()
        return out


def _visible(op, batch, row, position, span_end):
    window = op.sliding_window or span_end
    last = position if op.causal else min(span_end, position + window) - 1
    if op.bidirectional_tokens and batch.last_visible is not None:
        last = batch.last_visible[row]
    last = min(last, op.key_range.stop - 1)
    return np.arange(min(max(position - window + 1, op.key_range.start), last), last + 1)


def _rms_norm(x, epsilon):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)


def _activate(activation, x):
    if activation is None:
        return x
    if activation == "relu2":
        return np.maximum(x, 0) ** 2
    if activation == "tanh":
        return np.tanh(x)
    if activation == "gelu":
        return x * (1 + np.vectorize(math.erf, otypes=[np.float32])(x / 2**0.5)) / 2
    if activation == "sigmoid":
        return (1 + np.tanh(x / 2)) / 2
    return x * (1 + np.tanh(x / 2 if activation == "silu" else (2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2


def _gate(activation, gate, up):
    if activation != "swiglu_oai":
        return _activate(activation, gate) * up
    gate = np.minimum(gate, 7)
    return gate * _activate("sigmoid", 1.702 * gate) * (up.clip(-7, 7) + 1)


def _capped(x, cap):
    return cap * np.tanh(x / cap) if cap else x


def _rotate(x, positions, rope):
    half = len(rope.frequencies)
    angles = positions[:, None] * np.array(rope.frequencies)
    cos, sin = np.cos(angles) * rope.attention_factor, np.sin(angles) * rope.attention_factor
    a, b, rest = np.split(x, [half, 2 * half], axis=-1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1).astype(np.float32)


def draw(logits, metadata):
    """Sample as `SamplingMetadata` describes. Random draws have the right distribution, but no backend's bits."""
    rows, vocabulary = logits.shape
    assert len(metadata.temperature) == rows, "one draw for each logit row"
    logits = logits.astype(np.float32)
    if metadata.masks is not None:
        allowed = np.unpackbits(metadata.masks.bits.view(np.uint8), axis=1, bitorder="little")[:, :vocabulary]
        logits[metadata.masks.rows] = np.where(allowed, logits[metadata.masks.rows], -np.inf)
    edited = logits if metadata.edits is None else _edit(logits, metadata.edits)
    tokens = np.array([_choose(edited[row], metadata, row) for row in range(rows)], np.int32)
    return SamplerOutput(tokens, _score(logits, tokens, metadata.logprobs) if (metadata.logprobs >= 0).any() else None)


def _edit(logits, edits):
    assert (np.diff(edits.rows) >= 0).all(), "edits must be ordered by row"
    assert len(set(zip(edits.rows, edits.tokens, strict=True))) == len(edits.rows), "one edit for a row and token"
    assert (edits.tokens >= 0).all()
    edited = logits.copy()
    for row, table in edits.tables.items():
        edited[row, : len(table)] += table
    biased = edited[edits.rows, edits.tokens] + edits.bias
    penalized = np.where(biased > 0, biased / edits.repetition, biased * edits.repetition)
    edited[edits.rows, edits.tokens] = penalized - edits.penalty
    return edited


def _choose(logits, metadata, row):
    if not logits.max() > -np.inf:
        return NO_TOKEN
    if metadata.given[row] != NO_TOKEN:
        return metadata.given[row]
    first = 0 if metadata.first_timestamps is None else metadata.first_timestamps[row]
    if first and np.logaddexp.reduce(logits[first:]) > logits[:first].max():
        logits = np.where(np.arange(len(logits)) < first, -np.inf, logits)
    if metadata.temperature[row] == 0:
        return logits.argmax()
    order = np.argsort(-logits, kind="stable")
    weights = np.exp((logits[order].astype(np.float64) - logits.max()) / float(metadata.temperature[row]))
    weights = weights[(weights >= metadata.min_p[row]) & (weights > 0)][: metadata.top_k[row] or None]
    cumulative = np.cumsum(weights)
    cumulative = cumulative[: np.searchsorted(cumulative, float(metadata.top_p[row]) * cumulative[-1]) + 1]
    uniform = np.random.default_rng([int(metadata.seeds[row]), int(metadata.positions[row])]).random()
    return order[np.searchsorted(cumulative, uniform * cumulative[-1])]


def _score(logits, tokens, wanted):
    rows, widest = len(logits), wanted.max()
    assert widest <= logits.shape[1], "more alternatives than the vocabulary"
    scores = LogprobsArrays(
        np.full(rows, np.nan, np.float32),
        np.zeros(rows, np.int32),
        np.full((rows, widest), NO_TOKEN, np.int32),
        np.full((rows, widest), np.nan, np.float32),
    )
    for row in np.flatnonzero((wanted >= 0) & (tokens != NO_TOKEN)):
        shifted = logits[row].astype(np.float64) - logits[row].max()
        logprobs = shifted - np.log(np.exp(shifted).sum())
        top = np.argsort(-logits[row], kind="stable")[: wanted[row]]
        scores.logprobs[row] = logprobs[tokens[row]]
        scores.ranks[row] = 1 + (logits[row] > logits[row, tokens[row]]).sum()
        scores.top_ids[row, : len(top)], scores.top_logprobs[row, : len(top)] = top, logprobs[top]
    return scores
