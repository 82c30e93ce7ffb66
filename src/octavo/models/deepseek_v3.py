"""DeepSeek-V3: multi-head latent attention (MLA), and experts with sigmoid routing.

`kv_b_proj` would expand the latent to each head's key and value. It is applied to the queries and the outputs instead,
so all heads attend to one cached vector for each token: the RoPE key, followed by the latent.
"""

from dataclasses import dataclass, replace

from octavo.models.builder import ProgramBuilder
from octavo.models.config import MAX_HEAD_SIZE, LayerConfig, ModelConfig, parse_config, sigmoid_moe
from octavo.models.config_dict import ConfigDict
from octavo.models.family import Family, Part, WeightsMapper, deinterleaved, extra_layer_mtp, mtp_layers, split_rows
from octavo.models.layers import attend, embedding_table, feed_forward, linear, lm_head, rms_norm
from octavo.models.program import AttentionHeads, Outputs, Value, Weight
from octavo.models.rope import yarn_score_factor

_LATENT_EPS = 1e-6  # these norms ignore rms_norm_eps


@dataclass(frozen=True, kw_only=True)
class DeepseekV3Config(ModelConfig):
    q_rank: int  # 0 if the queries have one projection
    nope_size: int  # a query head's dimensions without RoPE
    rope_size: int
    value_size: int
    rope_interleave: bool


def _parse(hf: ConfigDict, max_model_len: int | None) -> DeepseekV3Config:
    nope_size, rope_size = (hf.get_int(f"qk_{part}_head_dim", maximum=MAX_HEAD_SIZE) for part in ("nope", "rope"))
    config = parse_config(hf | {"head_dim": rope_size}, max_model_len, read_moe=sigmoid_moe)
    latent, rope = hf.get_int("kv_lora_rank", maximum=MAX_HEAD_SIZE - rope_size), config.layers[0].rope
    assert rope
    heads = AttentionHeads(config.heads.queries, 1, rope_size + latent, latent)
    scale = (nope_size + rope_size) ** -0.5 * yarn_score_factor(hf, rope)
    return DeepseekV3Config(
        **vars(replace(config, heads=heads, attention_scale=scale)),
        q_rank=hf.get_int("q_lora_rank", 0, minimum=0),
        nope_size=nope_size,
        rope_size=rope_size,
        value_size=hf.get_int("v_head_dim", maximum=MAX_HEAD_SIZE),
        rope_interleave=hf.get_bool("rope_interleave", True),
    )


def _mapper(config: DeepseekV3Config) -> WeightsMapper:
    heads, rope_size = config.heads.queries, config.rope_size
    queries = split_rows({"q_nope": config.nope_size, "q_rope": rope_size}, heads)
    keys = split_rows({"kv_latent": config.heads.latent, "k_rope": rope_size})
    if config.rope_interleave:
        queries["q_rope"] = Part(deinterleaved(queries["q_rope"].indices, rope_size))
        keys["k_rope"] = Part(deinterleaved(keys["k_rope"].indices, rope_size))
    sizes = {"k_up": config.nope_size, "v_up": config.value_size}
    by_head = split_rows({f"{name}.{head}": size for head in range(heads) for name, size in sizes.items()})
    by_head = {name: part._replace(transposed=name.startswith("k_up")) for name, part in by_head.items()}
    splits = {r"q_(b_)?proj": queries, "kv_a_proj_with_mqa": keys, "kv_b_proj": by_head}
    return WeightsMapper(ignored=mtp_layers(config), splits=splits)


def _latent_attention(
    ops: ProgramBuilder, config: DeepseekV3Config, layer: LayerConfig, prefix: str, x: Value, residual: Value
) -> Value:
    heads, latent, bias = config.heads.queries, config.heads.latent, config.attention_bias

    def compress(projection: str, norm: str, rank: int) -> Value:
        h = linear(ops, {f"{prefix}.{projection}": rank}, x, bias=bias)
        return ops.rms_norm(h, Weight(f"{prefix}.{norm}.weight", (rank,)), _LATENT_EPS)

    def by_head(name: str, h: Value, size: int) -> Value:
        shape = size, h.width // heads
        return ops.batched_linear(h, *(Weight(f"{prefix}.{name}.{head}.weight", shape) for head in range(heads)))

    q = compress("q_a_proj", "q_a_layernorm", config.q_rank) if config.q_rank else x
    q_rope = linear(ops, {f"{prefix}.q_rope": heads * config.rope_size}, q, bias=False)
    q_nope = linear(ops, {f"{prefix}.q_nope": heads * config.nope_size}, q, bias=False)
    queries = ops.concat(q_rope, by_head("k_up", q_nope, latent), heads=heads)
    k_rope = linear(ops, {f"{prefix}.k_rope": config.rope_size}, x, bias=bias)
    h = attend(ops, config, layer, ops.concat(queries, k_rope, compress("kv_latent", "kv_a_layernorm", latent)))
    return linear(
        ops, {f"{prefix}.o_proj": x.width}, by_head("v_up", h, config.value_size), bias=bias, residual=residual
    )


def forward(ops: ProgramBuilder, config: DeepseekV3Config) -> Outputs:
    x = ops.embedding(embedding_table(config))
    for index, layer in enumerate(config.layers):
        prefix = f"model.layers.{index}"
        h = rms_norm(ops, config, f"{prefix}.input_layernorm", x)
        x = _latent_attention(ops, config, layer, f"{prefix}.self_attn", h, residual=x)
        h = rms_norm(ops, config, f"{prefix}.post_attention_layernorm", x)
        x = feed_forward(ops, config, layer, f"{prefix}.mlp", h, residual=x)
    return lm_head(ops, config, rms_norm(ops, config, "model.norm", x))


FAMILIES = (
    Family(
        "deepseek_v3",
        ("DeepseekV3ForCausalLM",),
        forward,
        _parse,
        defaults={"first_k_dense_replace": 3, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5},
        weights_mapper=_mapper,
        mtp=extra_layer_mtp,
    ),
)
