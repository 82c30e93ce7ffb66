"""Draft heads (MTP and EAGLE-3), and the rewrite with which their target gives them its hidden states.

A head is about one layer. From a token and the target's hidden state before it, it guesses the next token.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from octavo.core.errors import StartupError
from octavo.models.builder import ProgramBuilder
from octavo.models.config import LayerConfig, ModelConfig, parse_config
from octavo.models.config_dict import ConfigDict
from octavo.models.family import EMBEDDING, LM_HEAD, Family, WeightsMapper
from octavo.models.layers import attend, linear, mlp, qk_norm_weights, qkv_widths, rms_norm
from octavo.models.program import ALL_POSITIONS, Attention, Concat, Norm, Op, Program, Value, Weight, weights_of

_LAYER = re.compile(r"(?:^h|\blayers)\.(\d+)\.")
_MAX_EAGLE_LAYERS = 16

EAGLE3_MAPPER = WeightsMapper(
    renames={r"^model\.": "", r"^midlayer\.": "layers.0.", r"^embed_tokens\.weight$": EMBEDDING}, ignored="^d2t$"
)


def with_aux_hidden_states(program: Program, layers: Sequence[int]) -> Program:
    """Adds the output "aux_hidden_states": the inputs of these layers, or with none, the result of the final norm.

    It comes from a new op, so the backends fuse all others as before, and the logits do not change.
    """
    ops = list(program.ops)
    final_norm = max(index for index, op in enumerate(ops) if isinstance(op, Norm))
    if layers:
        starts: dict[int, int] = {}  # each layer's first op, by the names of its weights
        for index, op in enumerate(ops):
            if (weights := weights_of(op)) and (match := _LAYER.search(weights[0].name)):
                starts.setdefault(int(match[1]), index)
        starts[len(starts)] = final_norm
        position = max(starts[layer] for layer in layers)
        aux: Op = _joined([ops[starts[layer] - 1].out for layer in layers])
    else:
        position, aux = final_norm, replace(ops[final_norm], out=Value(ops[final_norm].out.width))
    ops.insert(position, aux)
    outputs = {**program.outputs, "aux_hidden_states": aux.out}
    return Program.of(ops, outputs, program.pooling, program.vocab_size, program.overflows_float16)


def _joined(values: Sequence[Value]) -> Concat:
    out = Value(sum(value.width for value in values))
    return Concat(out, tuple(values), tuple(range(value.width) for value in values))


def _head_program(ops: Sequence[Op], vocab_size: int, recycles_normed: bool, overflows_float16: bool) -> Program:
    """`ops` end with the final norm and the LM head. The next draft takes that norm's result, or its input."""
    *layers, norm, logits = ops
    assert isinstance(norm, Norm)
    layers = [replace(op, key_range=ALL_POSITIONS[1:]) if isinstance(op, Attention) else op for op in layers]
    hidden = replace(norm, out=Value(norm.out.width)) if recycles_normed else _joined([norm.x])
    ops = [*layers, hidden, norm, logits]
    return Program.of(ops, {"logits": logits.out, "hidden_states": hidden.out}, None, vocab_size, overflows_float16)


def mtp_program(family: Family, config: ModelConfig, has_experts: bool) -> Program:
    """The family's own forward pass with one attention layer, which reads a projection in place of the embedding."""
    assert family.mtp
    moe = next((layer.moe for layer in config.layers if layer.moe), None) if has_experts else None
    layer = replace(next(layer for layer in config.layers if layer.type == "full_attention"), moe=moe)
    ops = ProgramBuilder()
    embedding, *rest = ops.build(family.forward(ops, replace(config, layers=(layer,), encoder=None))).ops

    ops = ProgramBuilder()
    token = rms_norm(ops, config, "enorm", ops.add(replace(embedding, out=Value(config.hidden_size))))
    state = rms_norm(ops, config, "hnorm", ops.features(config.hidden_size))
    linear(ops, {"eh_proj": config.hidden_size}, ops.concat(token, state), bias=False)
    *stem, projection = ops.ops
    whole = [*stem, replace(projection, out=embedding.out), *rest]
    return _head_program(whole, config.vocab_size, family.mtp(config).recycles_normed, family.overflows_float16)


@dataclass(frozen=True, kw_only=True)
class Eagle3Config(ModelConfig):
    draft_vocab_size: int
    target_hidden_size: int
    target_layers: tuple[int, ...]  # empty for the default ones
    qk_norm: bool
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool
    norm_output: bool


def is_eagle3(content: dict[str, Any]) -> bool:
    """For a config.json. The first heads name Llama as their architecture."""
    if kind := content.get("speculators_model_type"):
        return bool(kind == "eagle3")
    return "draft_vocab_size" in content or "eagle3" in str(content.get("architectures")).lower()


def parse_eagle3(hf: ConfigDict, max_model_len: int | None) -> Eagle3Config:
    """The `speculators` format nests the layer's keys, and has another default for `norm_before_residual`."""
    is_speculators = "speculators_model_type" in hf.content
    hf = hf | hf.section("transformer_layer_config").content | hf.section("eagle_config").content
    if not hf.get_bool("use_aux_hidden_state", True):
        raise StartupError("use_aux_hidden_state is not supported when it is false; choose another head")
    if (kind := hf.content.get("model_type", "llama")) not in ("llama", "qwen3"):
        raise StartupError(f"a head with {kind} layers is not supported; choose one with llama or qwen3 layers")
    hf.get_int("num_hidden_layers", maximum=_MAX_EAGLE_LAYERS)
    config, layers = parse_config(hf, max_model_len), hf.get_list("eagle_aux_hidden_state_layer_ids", [])
    if any(type(layer) is not int for layer in layers):
        raise StartupError(f"eagle_aux_hidden_state_layer_ids must list whole numbers, not {layers!r}")
    return Eagle3Config(
        **vars(config),
        draft_vocab_size=hf.get_int("draft_vocab_size", config.vocab_size),
        target_hidden_size=hf.get_int("target_hidden_size", config.hidden_size),
        target_layers=tuple(layers),
        qk_norm=kind == "qwen3",
        norm_before_residual=hf.get_bool("norm_before_residual", is_speculators),
        norm_before_fc=hf.get_bool("norm_before_fc"),
        fc_norm=hf.get_bool("fc_norm"),
        norm_output=hf.get_bool("norm_output"),
    )


def eagle3_program(config: Eagle3Config, num_states: int, table: Weight, lm_head: Weight | None) -> Program:
    """The features are `num_states` hidden states of the target, and then the head's own. One of the two is zeros."""
    ops, width = ProgramBuilder(), config.target_hidden_size
    token = rms_norm(ops, config, "layers.0.input_layernorm", ops.embedding(table))
    states = ops.features(num_states * width)
    if config.norm_before_fc:
        states = rms_norm(ops, config, "input_norm", states)
    if config.fc_norm:
        parts = (
            ops.add(Concat(Value(width), (states,), (range(i * width, (i + 1) * width),))) for i in range(num_states)
        )
        states = ops.concat(*(rms_norm(ops, config, f"fc_norm.{i}", part) for i, part in enumerate(parts)))
    own = ops.features(config.hidden_size, first_column=states.width)
    x = linear(ops, {"fc": config.hidden_size}, states, bias=False, residual=own)
    state = rms_norm(ops, config, "layers.0.hidden_norm", x)
    x, h = state if config.norm_before_residual else x, ops.concat(token, state)
    for index, layer in enumerate(config.layers):
        h = rms_norm(ops, config, f"layers.{index}.input_layernorm", x) if index else h
        x = _eagle3_layer(ops, config, layer, f"layers.{index}", h, residual=x)
    lm_head = lm_head or Weight(LM_HEAD, (config.draft_vocab_size, x.width))
    ops.linear(rms_norm(ops, config, "norm", x), lm_head)
    # Hidden states from inside a model can be too large for float16.
    return _head_program(ops.ops, table.shape[0], config.norm_output, overflows_float16=config.dtype != "float16")


def _eagle3_layer(
    ops: ProgramBuilder, config: Eagle3Config, layer: LayerConfig, prefix: str, h: Value, residual: Value
) -> Value:
    """Llama's layer, except that `h` may be wider than the residual."""
    attention, bias = f"{prefix}.self_attn", config.attention_bias
    qkv = linear(ops, qkv_widths(config, attention), h, bias=bias)
    h = attend(ops, config, layer, qkv, qk_norms=qk_norm_weights(config, attention) if config.qk_norm else ())
    x = linear(ops, {f"{attention}.o_proj": residual.width}, h, bias=bias, residual=residual)
    return mlp(ops, config, f"{prefix}.mlp", rms_norm(ops, config, f"{prefix}.post_attention_layernorm", x), residual=x)
