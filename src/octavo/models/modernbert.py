"""ModernBERT: a pre-norm encoder with RoPE, a gated MLP, and a sliding window in two layers of three."""

from dataclasses import dataclass, replace

from octavo.core.errors import StartupError
from octavo.models.bert import ENCODER_KINDS
from octavo.models.builder import ProgramBuilder
from octavo.models.config import ModelConfig, parse_config
from octavo.models.config_dict import ConfigDict
from octavo.models.family import EMBEDDING, Family, WeightsMapper
from octavo.models.layers import embedding_table, layer_norm, linear, mlp, self_attention
from octavo.models.program import Outputs, Value

_RENAMES = {
    r"^(embeddings|layers|final_norm)\.": r"model.\1.",
    r"^model\.embeddings\.tok_embeddings\.weight$": EMBEDDING,
    r"\.attn\.Wqkv\.": ".attn.qkv_proj.",
    r"\.attn\.Wo\.": ".attn.o_proj.",
    r"\.mlp\.Wi\.": ".mlp.gate_up_proj.",
    r"\.mlp\.Wo\.": ".mlp.down_proj.",
}


@dataclass(frozen=True, kw_only=True)
class ModernBertConfig(ModelConfig):
    norm_bias: bool
    classifier_bias: bool

    @property
    def needs_float32(self) -> bool:
        """The model turns some full stops into attention sinks, and rounding can change which. Pooling hides that."""
        return bool(self.pooling and self.pooling.type == "all")


def _is_sliding(hf: ConfigDict, layer: int) -> bool:
    return bool(layer % hf.get_int("global_attn_every_n_layers", 3))


def _parse(hf: ConfigDict, max_model_len: int | None) -> ModernBertConfig:
    if (activation := hf.content.get("classifier_activation", "gelu")) != "gelu":
        raise StartupError(f"the classifier_activation {activation!r} is not supported; choose a model with gelu")
    hf |= {"sliding_window": hf.get_int("local_attention", 128) // 2 + 1}  # half of it lies on each side
    config = parse_config(hf, max_model_len, rope_theta=160_000, is_sliding=_is_sliding, causal=False)
    config = replace(config, bidirectional=True)
    return ModernBertConfig(
        **vars(config), norm_bias=hf.get_bool("norm_bias"), classifier_bias=hf.get_bool("classifier_bias")
    )


def _mapper(config: ModernBertConfig) -> WeightsMapper:
    """A masked language model has a `head` too, which embeddings do not use."""
    classifies = config.pooling and config.pooling.labels
    return WeightsMapper(_RENAMES, ignored=None if classifies else r"^(head|decoder)\.")


def forward(ops: ProgramBuilder, config: ModernBertConfig) -> Outputs:
    def norm(prefix: str, x: Value) -> Value:
        return layer_norm(ops, config, prefix, x, bias=config.norm_bias)

    x = norm("model.embeddings.norm", ops.embedding(embedding_table(config)))
    for index, layer in enumerate(config.layers):
        prefix = f"model.layers.{index}"
        h = norm(f"{prefix}.attn_norm", x) if index else x
        x = self_attention(ops, config, layer, f"{prefix}.attn", h, residual=x)
        x = mlp(ops, config, f"{prefix}.mlp", norm(f"{prefix}.mlp_norm", x), residual=x)
    x = norm("model.final_norm", x)
    if not (pooling := config.pooling) or not pooling.labels:
        return {"hidden_states": x}
    x = ops.pool(x) if pooling.type == "mean" else x
    x = linear(ops, {"head.dense": x.width}, x, bias=config.classifier_bias, activation="gelu")
    return {"logits": linear(ops, {"classifier": len(pooling.labels)}, norm("head.norm", x))}


FAMILIES = (
    Family(
        "modernbert",
        tuple(f"ModernBert{kind}" for kind in ENCODER_KINDS),
        forward,
        _parse,
        defaults={"hidden_activation": "gelu", "norm_eps": 1e-5, "local_rope_theta": 10_000},
        aliases={
            "hidden_activation": "hidden_act",
            "norm_eps": "rms_norm_eps",
            "global_rope_theta": "rope_theta",
            "local_rope_theta": "rope_local_base_freq",
        },
        weights_mapper=_mapper,
    ),
)
