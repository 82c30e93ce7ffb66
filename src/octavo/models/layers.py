"""Layers that several families share. Each takes the prefix of its weights' names."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

from octavo.models.builder import ProgramBuilder
from octavo.models.config import LayerConfig, ModelConfig, MoEConfig, PoolingConfig
from octavo.models.family import EMBEDDING, LM_HEAD
from octavo.models.program import Activation, MoE, Outputs, Value, Weight
from octavo.models.rope import rotary_embedding


class HasNormEps(Protocol):
    """A model's config, or its vision tower's."""

    @property
    def norm_eps(self) -> float: ...


def embedding_table(config: ModelConfig) -> Weight:
    return Weight(EMBEDDING, (config.vocab_size, config.hidden_size))


def embed(ops: ProgramBuilder, config: ModelConfig, scale: float = 1.0) -> Value:
    """The tokens' embeddings, or the encoder's output in the rows of an image."""
    x = ops.embedding(embedding_table(config), scale=scale)
    return ops.features(x.width, x) if config.encoder else x


def rms_norm(ops: ProgramBuilder, config: HasNormEps, prefix: str, x: Value, residual: Value | None = None) -> Value:
    return ops.rms_norm(x, Weight(f"{prefix}.weight", (x.width,)), config.norm_eps, residual)


def layer_norm(ops: ProgramBuilder, config: HasNormEps, prefix: str, x: Value, *, bias: bool = True) -> Value:
    weight = Weight(f"{prefix}.weight", (x.width,))
    return ops.layer_norm(x, weight, Weight(f"{prefix}.bias", (x.width,)) if bias else None, config.norm_eps)


def linear(ops: ProgramBuilder, widths: Mapping[str, int], x: Value, *, bias: bool = True, **options: Any) -> Value:
    """One or more projections of x, concatenated. `widths` maps each one's prefix to its number of outputs."""
    weights = [Weight(f"{prefix}.weight", (width, x.width)) for prefix, width in widths.items()]
    biases = tuple(Weight(f"{prefix}.bias", (width,)) for prefix, width in widths.items() if bias)
    return ops.linear(x, *weights, biases=biases, **options)


def causal_conv1d(
    ops: ProgramBuilder, prefix: str, x: Value, taps: int, *, bias: bool, activation: Activation | None
) -> Value:
    weight = Weight(f"{prefix}.weight", (x.width, 1, taps))
    return ops.causal_conv1d(x, weight, Weight(f"{prefix}.bias", (x.width,)) if bias else None, activation)


def attend(ops: ProgramBuilder, config: ModelConfig, layer: LayerConfig, qkv: Value, **options: Any) -> Value:
    """The attention op, as the config describes it."""
    options.setdefault("causal", not config.bidirectional)
    rope = rotary_embedding(layer.rope) if layer.rope else None
    return ops.attention(
        qkv,
        config.heads,
        replace(rope, axes=config.encoder.rope_axes) if rope and config.encoder else rope,
        scale=config.attention_scale,
        sliding_window=layer.sliding_window,
        softcap=config.attention_softcap,
        eps=config.norm_eps,
        **options,
    )


def qkv_widths(config: ModelConfig, prefix: str) -> dict[str, int]:
    q_width, kv_width = config.heads.queries * config.heads.size, config.heads.kv * config.heads.size
    return {f"{prefix}.q_proj": q_width, f"{prefix}.k_proj": kv_width, f"{prefix}.v_proj": kv_width}


def qk_norm_weights(config: ModelConfig, prefix: str) -> tuple[Weight, ...]:
    return tuple(Weight(f"{prefix}.{name}.weight", (config.heads.size,)) for name in ("q_norm", "k_norm"))


def self_attention(
    ops: ProgramBuilder,
    config: ModelConfig,
    layer: LayerConfig,
    prefix: str,
    x: Value,
    *,
    residual: Value | None = None,
    qkv_bias: bool = False,
    qk_norm: bool = False,
    sinks: bool = False,
    **options: Any,
) -> Value:
    """Llama's attention. With `qkv_bias`, q, k and v have a bias and o has none, whatever the config says."""
    attended = attend(
        ops,
        config,
        layer,
        linear(ops, qkv_widths(config, prefix), x, bias=config.attention_bias or qkv_bias),
        qk_norms=qk_norm_weights(config, prefix) if qk_norm else (),
        sinks=Weight(f"{prefix}.sinks", (config.heads.queries,)) if sinks else None,
        **options,
    )
    o_bias = config.attention_bias and not qkv_bias
    return linear(ops, {f"{prefix}.o_proj": x.width}, attended, bias=o_bias, residual=residual)


def mlp(
    ops: ProgramBuilder, config: ModelConfig, prefix: str, x: Value, residual: Value | None = None, size: int = 0
) -> Value:
    """residual + down(activation(gate(x)) * up(x)), or with relu2, which has no gate, down(activation(up(x)))"""
    gate, up, down = _mlp_weights(prefix, x.width, size or config.intermediate_size)
    if config.activation == "relu2":
        return ops.linear(ops.linear(x, up, activation=config.activation), down, residual=residual)
    return ops.linear(ops.gated_linear(x, gate, up, config.activation), down, residual=residual)


def router(ops: ProgramBuilder, moe: MoEConfig, prefix: str, x: Value, bias: bool = False) -> Value:
    return linear(ops, {prefix: moe.num_experts}, x, bias=bias, exact=True)


def experts(
    ops: ProgramBuilder,
    config: ModelConfig,
    moe: MoEConfig,
    prefix: str,
    x: Value,
    router_logits: Value,
    *,
    residual: Value | None = None,
    bias: bool = False,
    expert_scales: Weight | None = None,
) -> Value:
    """The routed experts, each an `mlp`."""
    weights = [_mlp_weights(f"{prefix}.experts.{i}", x.width, moe.intermediate_size) for i in range(moe.num_experts)]
    gates, ups, downs = zip(*weights, strict=True)
    gates = () if config.activation == "relu2" else gates
    op = MoE(Value(x.width), x, router_logits, gates, ups, downs, config.activation, moe.routing, residual)
    if bias:
        op = replace(op, gate_biases=_biases_of(gates), up_biases=_biases_of(ups), down_biases=_biases_of(downs))
    if moe.routing.scoring == "sigmoid":
        op = replace(op, score_bias=Weight(f"{prefix}.gate.e_score_correction_bias", (moe.num_experts,)))
    return ops.add(replace(op, expert_scales=expert_scales))


def feed_forward(
    ops: ProgramBuilder, config: ModelConfig, layer: LayerConfig, prefix: str, x: Value, residual: Value | None
) -> Value:
    """residual + the layer's MLP, or its routed experts and any shared one."""
    if not (moe := layer.moe):
        return mlp(ops, config, prefix, x, residual)
    out = experts(ops, config, moe, prefix, x, router(ops, moe, f"{prefix}.gate", x), residual=residual)
    return mlp(ops, config, f"{prefix}.shared_experts", x, out, moe.shared_size) if moe.shared_size else out


def _mlp_weights(prefix: str, hidden_size: int, intermediate_size: int) -> tuple[Weight, Weight, Weight]:
    return (
        Weight(f"{prefix}.gate_proj.weight", (intermediate_size, hidden_size)),
        Weight(f"{prefix}.up_proj.weight", (intermediate_size, hidden_size)),
        Weight(f"{prefix}.down_proj.weight", (hidden_size, intermediate_size)),
    )


def _biases_of(weights: tuple[Weight, ...]) -> tuple[Weight, ...]:
    return tuple(Weight(weight.name.removesuffix("weight") + "bias", weight.shape[:1]) for weight in weights)


def dense_modules(ops: ProgramBuilder, pooling: PoolingConfig, x: Value) -> Value:
    x = x if pooling.type == "all" else ops.pool(x)
    for dense in pooling.dense:
        x = linear(ops, {f"{dense.folder}.linear": dense.width}, x, bias=dense.bias, activation=dense.activation)
    return x


def lm_head(ops: ProgramBuilder, config: ModelConfig, x: Value) -> Outputs:
    """The logits, or the final hidden states if the model is served for embeddings."""
    if (pooling := config.pooling) and pooling.answer_tokens:
        x = ops.pool(x)  # the engine keeps only those tokens' rows of the matrix
    elif pooling and pooling.labels:
        return {"logits": linear(ops, {"score": len(pooling.labels)}, x, bias=False)}
    elif pooling:
        return {"hidden_states": x}
    weight = Weight(EMBEDDING if config.tie_word_embeddings else LM_HEAD, (config.vocab_size, x.width))
    return {"logits": ops.linear(x, weight, softcap=config.logit_softcap)}
