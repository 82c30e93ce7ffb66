"""Qwen3.5, Qwen3.6 and Qwen3-Next: Gated DeltaNet in most layers, and attention with an output gate in the others."""

from dataclasses import dataclass
from functools import partial

from octavo.models.builder import ProgramBuilder
from octavo.models.config import LayerConfig, ModelConfig, conv_taps, parse_config, state_heads, with_layer_types
from octavo.models.config_dict import ConfigDict
from octavo.models.family import LANGUAGE_MODEL, Family, MTPLayout, Part, WeightsMapper, split_rows
from octavo.models.layers import (
    attend,
    causal_conv1d,
    embed,
    experts,
    linear,
    lm_head,
    mlp,
    qk_norm_weights,
    qkv_widths,
    rms_norm,
    router,
)
from octavo.models.program import Outputs, StateHeads, Value, Weight
from octavo.models.qwen3_vl import QwenEncoder, with_vision
from octavo.models.rope import with_rope_default

_DEFAULTS = {
    "head_dim": 256,
    "image_token_id": 248_056,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_MTP = MTPLayout(
    r"^(model\.)?mtp\.(layers\.0\.|fc\.|norm\.|pre_fc_norm)",
    {
        r"^(model\.)?mtp\.": "model.",
        r"^model\.pre_fc_norm_embedding": "enorm",
        r"^model\.pre_fc_norm_hidden": "hnorm",
        r"^model\.fc\.": "eh_proj.",
    },
)


@dataclass(frozen=True, kw_only=True)
class Qwen35Config(ModelConfig):
    state_heads: StateHeads
    conv_taps: int


def _parse(hf: ConfigDict, max_model_len: int | None) -> Qwen35Config:
    interval = hf.get_int("full_attention_interval", 4)
    hf = with_layer_types(hf, lambda layer: "linear_attention" if (layer + 1) % interval else "full_attention")
    hf = with_rope_default(hf, "partial_rotary_factor", 0.25)
    keys = ("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
    config = parse_config(hf, max_model_len, other_layer_types=("linear_attention",))
    return Qwen35Config(
        **vars(config), state_heads=state_heads(hf, *keys), conv_taps=conv_taps(hf, "linear_conv_kernel_dim")
    )


def _mapper(config: Qwen35Config) -> WeightsMapper:
    heads, state = config.heads, config.state_heads
    group = state.values // state.keys
    # Qwen3-Next fuses these projections, with the rows of each key head together.
    sizes = {"q": state.key_size, "k": state.key_size, "v": group * state.value_size, "z": group * state.value_size}
    q, k, v, z = split_rows(sizes, state.keys).values()
    mapper = WeightsMapper(
        renames=LANGUAGE_MODEL,
        ignored=r"^(model\.)?mtp\.",
        zero_centered=r"(?<!linear_attn\.)norm\.weight$",
        splits={
            "q_proj": split_rows({"q_proj": heads.size, "output_gate": heads.size}, heads.queries),
            "in_proj_qkvz": {"in_proj_qkv": Part([*q.indices, *k.indices, *v.indices]), "in_proj_z": z},
            "in_proj_ba": split_rows({"in_proj_b": group, "in_proj_a": group}, state.keys),
        },
    )
    return with_vision(mapper, config)


def _gated_attention(ops: ProgramBuilder, config: Qwen35Config, layer: LayerConfig, prefix: str, x: Value) -> Value:
    qkv = linear(ops, qkv_widths(config, prefix), x, bias=config.attention_bias)
    attended = attend(ops, config, layer, qkv, qk_norms=qk_norm_weights(config, prefix))
    gate = linear(ops, {f"{prefix}.output_gate": attended.width}, x, bias=config.attention_bias, activation="sigmoid")
    return ops.multiply(attended, gate)


def _gated_delta_net(ops: ProgramBuilder, config: Qwen35Config, prefix: str, x: Value) -> Value:
    heads = config.state_heads
    qkv = linear(ops, {f"{prefix}.in_proj_qkv": 2 * heads.key_width + heads.value_width}, x, bias=False)
    qkv = causal_conv1d(ops, f"{prefix}.conv1d", qkv, config.conv_taps, bias=False, activation="silu")
    gates = linear(ops, {f"{prefix}.in_proj_{name}": heads.values for name in "ab"}, x, bias=False, exact=True)
    a_log, dt_bias = (Weight(f"{prefix}.{name}", (heads.values,)) for name in ("A_log", "dt_bias"))
    out = ops.gated_delta_rule(qkv, gates, heads, a_log, dt_bias)
    out = ops.rms_norm(out, Weight(f"{prefix}.norm.weight", (heads.value_size,)), config.norm_eps, groups=heads.values)
    return ops.multiply(out, linear(ops, {f"{prefix}.in_proj_z": out.width}, x, bias=False, activation="silu"))


def _feed_forward(
    ops: ProgramBuilder, config: Qwen35Config, layer: LayerConfig, prefix: str, x: Value, residual: Value
) -> Value:
    if not (moe := layer.moe):
        return mlp(ops, config, prefix, x, residual)
    shared = mlp(ops, config, f"{prefix}.shared_expert", x, size=moe.shared_size)
    gate = linear(ops, {f"{prefix}.shared_expert_gate": 1}, x, bias=False, activation="sigmoid", exact=True)
    routed = experts(ops, config, moe, prefix, x, router(ops, moe, f"{prefix}.gate", x), residual=residual)
    return ops.multiply(shared, gate, residual=routed)


def forward(ops: ProgramBuilder, config: Qwen35Config) -> Outputs:
    x = embed(ops, config)
    for index, layer in enumerate(config.layers):
        prefix = f"model.layers.{index}"
        h = rms_norm(ops, config, f"{prefix}.input_layernorm", x)
        if layer.type == "linear_attention":
            h = _gated_delta_net(ops, config, f"{prefix}.linear_attn", h)
            x = linear(ops, {f"{prefix}.linear_attn.out_proj": x.width}, h, bias=False, residual=x)
        else:
            h = _gated_attention(ops, config, layer, f"{prefix}.self_attn", h)
            x = linear(ops, {f"{prefix}.self_attn.o_proj": x.width}, h, bias=config.attention_bias, residual=x)
        h = rms_norm(ops, config, f"{prefix}.post_attention_layernorm", x)
        x = _feed_forward(ops, config, layer, f"{prefix}.mlp", h, residual=x)
    return lm_head(ops, config, rms_norm(ops, config, "model.norm", x))


_MOE_DEFAULTS = _DEFAULTS | {"intermediate_size": 5632, "shared_expert_intermediate_size": 512, "norm_topk_prob": True}

FAMILIES = (
    Family(
        "qwen3_5_text",
        ("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"),
        forward,
        _parse,
        defaults=_DEFAULTS,
        weights_mapper=_mapper,
        mtp=lambda config: _MTP,
        make_encoder=partial(QwenEncoder, deepstack=False),
    ),
    Family(
        "qwen3_5_moe_text",
        ("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"),
        forward,
        _parse,
        defaults=_MOE_DEFAULTS | {"num_experts": 256, "num_experts_per_tok": 8},
        weights_mapper=_mapper,
        mtp=lambda config: _MTP,
        make_encoder=partial(QwenEncoder, deepstack=False),
    ),
    Family(
        "qwen3_next",
        ("Qwen3NextForCausalLM",),
        forward,
        _parse,
        defaults=_MOE_DEFAULTS | {"num_experts": 512, "num_experts_per_tok": 10},
        weights_mapper=_mapper,
        mtp=lambda config: _MTP,
    ),
)
