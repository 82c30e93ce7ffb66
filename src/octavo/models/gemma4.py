"""Gemma 4: Gemma 3's blocks, with two head sizes. Some sizes share KV, add experts or have per-layer embeddings."""

from dataclasses import dataclass, replace

from octavo.core.errors import StartupError
from octavo.models.builder import ProgramBuilder
from octavo.models.config import LayerConfig, ModelConfig, MoEConfig, attention_heads, parse_config, with_layer_types
from octavo.models.config_dict import ConfigDict
from octavo.models.family import LANGUAGE_MODEL, Family, Part, WeightsMapper, split_rows
from octavo.models.gemma_vision import Gemma4Encoder
from octavo.models.layers import (
    attend,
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
from octavo.models.program import AttentionHeads, Outputs, Value, Weight
from octavo.models.rope import read_rope

_DEFAULTS = {
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 10_000},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_VISION_RENAMES = {
    r"^model\.(vision_tower|embed_vision)": r"\1",
    r"^vision_tower\.patch_embedder\.input_proj": "vision_tower.patch_embedding",
    r"^vision_tower\.patch_embedder": "vision_tower",
    r"^(vision_tower\..*)\.linear\.": r"\1.",
}


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(ModelConfig):
    layer_heads: tuple[AttentionHeads, ...]
    shared_layers: tuple[int | None, ...]  # for each layer, the earlier one whose KV it reads, if any
    double_wide_mlp: bool  # in the layers that share KV
    keys_are_values: bool  # in full attention layers, which then have no v_proj
    per_layer_size: int  # of a per-layer embedding, or 0


def _parse(hf: ConfigDict, max_model_len: int | None) -> Gemma4Config:
    hf = with_layer_types(hf, lambda layer: "sliding_attention" if (layer + 1) % 6 else "full_attention")
    hf |= {"layer_types": [*hf.get_list("layer_types")[:-1], "full_attention"], "query_pre_attn_scalar": 1}
    hf |= {"norm_topk_prob": True} if hf.get_bool("enable_moe_block") else {"num_experts": 0}
    if (bidirectional := hf.content.get("use_bidirectional_attention")) in ("vision", "all"):
        hf |= {"use_bidirectional_attention": bidirectional == "all"}  # with "vision", text stays causal
    config = parse_config(hf, max_model_len)
    heads = tuple(attention_heads(_layer_keys(hf, index, layer)) for index, layer in enumerate(config.layers))
    layers = tuple(
        replace(layer, rope=read_rope(hf, layer.type, own.size, 10_000, max_model_len))
        for layer, own in zip(config.layers, heads, strict=True)
    )
    per_layer_size = hf.get_int("hidden_size_per_layer_input", minimum=0)
    if per_layer_size and hf.get_int("vocab_size_per_layer_input", config.vocab_size) != config.vocab_size:
        raise StartupError("vocab_size_per_layer_input must equal vocab_size; choose another model")
    return Gemma4Config(
        **vars(replace(config, layers=layers)),
        layer_heads=heads,
        shared_layers=_shared_layers(hf, [(layer.type, own) for layer, own in zip(layers, heads, strict=True)]),
        double_wide_mlp=hf.get_bool("use_double_wide_mlp"),
        keys_are_values=hf.get_bool("attention_k_eq_v"),
        per_layer_size=per_layer_size,
    )


def _layer_keys(hf: ConfigDict, index: int, layer: LayerConfig) -> ConfigDict:
    """Newer files list each layer's own keys, and older ones have `global` keys for the full attention layers."""
    if listed := hf.section("per_layer_config").content:
        key = next((key for key in listed if key.lstrip("0") == str(index).lstrip("0")), "")
        own = hf.section("per_layer_config").section(key).content
        if others := sorted(own.keys() - {"head_dim", "num_key_value_heads"}):
            raise StartupError(f"{others[0]} is not supported in per_layer_config; choose another model")
        return hf | own
    if layer.sliding_window:
        return hf
    kv_heads = hf.content.get("num_global_key_value_heads") if hf.get_bool("attention_k_eq_v") else None
    return hf | {"head_dim": hf.get_int("global_head_dim")} | ({"num_key_value_heads": kv_heads} if kv_heads else {})


def _shared_layers(hf: ConfigDict, kinds: list[tuple[str, AttentionHeads]]) -> tuple[int | None, ...]:
    """Each of the last layers reads the last unshared layer of its own kind."""
    unshared = len(kinds) - hf.get_int("num_kv_shared_layers", 0, minimum=0, maximum=len(kinds))
    owners = {kind: index for index, kind in enumerate(kinds[:unshared])}
    if owners.keys() != set(kinds):
        raise StartupError("num_kv_shared_layers must leave a layer of each type with its own KV; lower it")
    return tuple(None if index < unshared else owners[kind] for index, kind in enumerate(kinds))


def _mapper(config: Gemma4Config) -> WeightsMapper:
    shared = "|".join(str(index) for index, owner in enumerate(config.shared_layers) if owner is not None)
    slices = split_rows({rf"layers.{index}.\1": config.per_layer_size for index in range(len(config.layers))})
    row_orders = {}
    if isinstance(encoder := config.encoder, Gemma4Encoder):
        row_orders = encoder.row_orders
        if config.per_layer_size:  # an image's tokens have the padding token's per-layer embeddings
            rows = row_orders["embed_tokens_per_layer"] = list(range(config.vocab_size))
            rows[encoder.placeholder_id] = encoder.pad_id
    return WeightsMapper(
        renames=LANGUAGE_MODEL | _VISION_RENAMES,
        vision=r"^(model\.)?((vision|audio)_(tower|embedder)|embed_(vision|audio))\.",
        ignored=rf"\.layers\.({shared})\.self_attn\.[kv]_",
        row_orders=row_orders,
        splits={
            "(per_layer_model_projection)": slices,
            "(embed_tokens_per_layer)": {name: Part(part.indices, axis=1) for name, part in slices.items()},
        },
    )


def _attention(ops: ProgramBuilder, config: Gemma4Config, index: int, prefix: str, x: Value) -> Value:
    layer, shared_layer = config.layers[index], config.shared_layers[index]
    config = replace(config, heads=config.layer_heads[index])
    q, k, v = qkv_widths(config, prefix).items()
    if shared_layer is not None:
        projections, qk_norms = [q], qk_norm_weights(config, prefix)[:1]
    else:
        projections = [q, k, k if config.keys_are_values and not layer.sliding_window else v]
        qk_norms = qk_norm_weights(config, prefix)
    weights = (Weight(f"{name}.weight", (width, x.width)) for name, width in projections)
    biases = tuple(Weight(f"{name}.bias", (width,)) for name, width in projections if config.attention_bias)
    qkv = ops.linear(x, *weights, biases=biases)
    both_ways = config.encoder.bidirectional_tokens if config.encoder and layer.sliding_window else 0
    options = {"qk_norms": qk_norms, "shared_layer": shared_layer, "bidirectional_tokens": both_ways}
    attended = attend(ops, config, layer, qkv, value_norm=True, **options)
    return linear(ops, {f"{prefix}.o_proj": x.width}, attended, bias=config.attention_bias)


def _add_experts(
    ops: ProgramBuilder, config: Gemma4Config, moe: MoEConfig, prefix: str, x: Value, dense: Value
) -> Value:
    """The experts run beside the dense MLP, on the same residual stream `x`."""
    h = ops.rms_norm(x, Weight(f"{prefix}.router.scale", (x.width,)), config.norm_eps)
    logits = ops.multiply(router(ops, moe, f"{prefix}.router.proj", h), x.width**-0.5)
    h = rms_norm(ops, config, f"{prefix}.pre_feedforward_layernorm_2", x)
    scales = Weight(f"{prefix}.router.per_expert_scale", (moe.num_experts,))
    h = experts(ops, config, moe, prefix, h, logits, expert_scales=scales)
    dense = rms_norm(ops, config, f"{prefix}.post_feedforward_layernorm_1", dense)
    return rms_norm(ops, config, f"{prefix}.post_feedforward_layernorm_2", h, residual=dense)


def _per_layer_input(ops: ProgramBuilder, config: Gemma4Config, prefix: str, embedded: Value) -> Value:
    size = config.per_layer_size
    own = ops.embedding(Weight(f"{prefix}.embed_tokens_per_layer.weight", (config.vocab_size, size)), scale=size**0.5)
    h = linear(ops, {f"{prefix}.per_layer_model_projection": size}, embedded, bias=False)
    h = ops.multiply(h, embedded.width**-0.5)
    return ops.multiply(rms_norm(ops, config, "model.per_layer_projection_norm", h, residual=own), 2**-0.5)


def forward(ops: ProgramBuilder, config: Gemma4Config) -> Outputs:
    x = embedded = embed(ops, config, scale=config.hidden_size**0.5)
    for index, layer in enumerate(config.layers):
        prefix = f"model.layers.{index}"
        per_layer_input = _per_layer_input(ops, config, prefix, embedded) if config.per_layer_size else None
        h = _attention(ops, config, index, f"{prefix}.self_attn", rms_norm(ops, config, f"{prefix}.input_layernorm", x))
        x = rms_norm(ops, config, f"{prefix}.post_attention_layernorm", h, residual=x)
        size = config.intermediate_size * (
            2 if config.double_wide_mlp and config.shared_layers[index] is not None else 1
        )
        h = mlp(
            ops, config, f"{prefix}.mlp", rms_norm(ops, config, f"{prefix}.pre_feedforward_layernorm", x), size=size
        )
        if layer.moe:
            h = _add_experts(ops, config, layer.moe, prefix, x, h)
        x = rms_norm(ops, config, f"{prefix}.post_feedforward_layernorm", h, residual=x)
        if per_layer_input:
            gate = {f"{prefix}.per_layer_input_gate": config.per_layer_size}
            h = ops.multiply(linear(ops, gate, x, bias=False, activation=config.activation), per_layer_input)
            h = linear(ops, {f"{prefix}.per_layer_projection": x.width}, h, bias=False)
            x = rms_norm(ops, config, f"{prefix}.post_per_layer_input_norm", h, residual=x)
        x = ops.multiply(x, Weight(f"{prefix}.layer_scalar", (1,)))
    return lm_head(ops, config, rms_norm(ops, config, "model.norm", x))


_GEMMA4 = Family(
    "gemma4_text",
    ("Gemma4ForConditionalGeneration", "Gemma4ForCausalLM"),
    forward,
    _parse,
    defaults=_DEFAULTS,
    aliases={
        "hidden_activation": "hidden_act",
        "top_k_experts": "num_experts_per_tok",
        "expert_intermediate_size": "moe_intermediate_size",
    },
    weights_mapper=_mapper,
    make_encoder=Gemma4Encoder,
    overflows_float16=True,
)

FAMILIES = (
    _GEMMA4,
    replace(
        _GEMMA4,
        model_type="gemma4_unified_text",
        architectures=("Gemma4UnifiedForConditionalGeneration", "Gemma4UnifiedForCausalLM"),
        defaults=_DEFAULTS | {"sliding_window": 1024, "hidden_size_per_layer_input": 0},
        make_encoder=None,
    ),
)
