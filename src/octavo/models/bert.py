"""BERT, RoBERTa, XLM-RoBERTa, DistilBERT and MPNet: post-norm encoders, served for embeddings or as classifiers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from octavo.core.errors import StartupError
from octavo.models.builder import ProgramBuilder
from octavo.models.config import ModelConfig, parse_config
from octavo.models.config_dict import ConfigDict
from octavo.models.family import EMBEDDING, Family, WeightsMapper
from octavo.models.layers import embedding_table, layer_norm, linear
from octavo.models.program import AttentionHeads, Outputs, Weight

# How the names of an encoder's architectures end. A masked language model is served for embeddings.
ENCODER_KINDS = ("Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification")

_RENAMES = {
    r"^(bert|roberta|distilbert|mpnet)\.": "",
    r"^embeddings\.word_embeddings\.weight$": EMBEDDING,
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^(cls|lm_head|vocab_transform|vocab_layer_norm|vocab_projector)\.": r"unused.\1.",
}
# RoBERTa's classifier has a dense layer of its own, which takes the place of BERT's pooler.
_ROBERTA_RENAMES = {
    r"^pooler\.": "unused.",
    r"^classifier\.dense": "pooler.dense",
    r"^classifier\.out_proj": "classifier",
}
_PROJECTIONS = {"q": "self.query", "k": "self.key", "v": "self.value", "o": "output.dense"}
_MPNET_RENAMES = {
    **{rf"\.attn\.{short}\.": f".{name}." for short, name in _PROJECTIONS.items()},
    r"\.attention\.LayerNorm": ".attention.output.LayerNorm",
}
_DISTILBERT_RENAMES = {
    r"^transformer\.": "encoder.",
    **{rf"\.{short}(ut)?_lin\.": f".{name}." for short, name in _PROJECTIONS.items()},
    r"\.sa_layer_norm": ".attention.output.LayerNorm",
    r"\.ffn\.lin1": ".intermediate.dense",
    r"\.ffn\.lin2": ".output.dense",
    r"\.output_layer_norm": ".output.LayerNorm",
}
_MPNET_MAX_DISTANCE = 128


@dataclass(frozen=True, kw_only=True)
class BertConfig(ModelConfig):
    type_vocab_size: int  # 0 if it does not tell the two texts of a pair apart
    position_offset: int  # the row of the position embedding that holds position 0
    relative_buckets: int = 0  # the rows of MPNet's position bias


def _parse_bert(hf: ConfigDict, max_model_len: int | None, position_offset: int = 0, typed: bool = True) -> BertConfig:
    if (kind := hf.content.get("position_embedding_type", "absolute")) != "absolute":
        raise StartupError(f"the position_embedding_type {kind} is not supported; choose a model with absolute ones")
    positions = hf.get_int("max_position_embeddings", minimum=position_offset + 1) - position_offset
    hf = hf | {"max_position_embeddings": positions}
    config = replace(parse_config(hf, max_model_len, rope_theta=None, causal=False), bidirectional=True)
    token_types = hf.get_int("type_vocab_size") if typed else 0
    return BertConfig(**vars(config), type_vocab_size=token_types, position_offset=position_offset)


def _parse_roberta(hf: ConfigDict, max_model_len: int | None) -> BertConfig:
    """RoBERTa numbers its positions from the padding token's id plus one."""
    return _parse_bert(hf, max_model_len, hf.get_int("pad_token_id", 1, minimum=0) + 1)


def _parse_mpnet(hf: ConfigDict, max_model_len: int | None) -> BertConfig:
    buckets = hf.get_int("relative_attention_num_buckets", 32, minimum=32)
    return replace(_parse_bert(hf, max_model_len, 2, typed=False), relative_buckets=buckets)


def _mpnet_bucket(distance: int) -> int:
    """Each direction has 16 buckets: one for each distance under 8, and then two each time the distance doubles."""
    size = abs(distance)
    return 16 * (distance > 0) + (size if size < 8 else min(2 + int(math.log2(size * size)), 15))


def _mapper(config: BertConfig, renames: Mapping[str, str]) -> WeightsMapper:
    """Only a classifier of whole texts uses the pooler."""
    pools = config.pooling and config.pooling.task == "classify"
    return WeightsMapper(
        _RENAMES | dict(renames),
        ignored=r"^unused\." if pools else r"^(unused|pooler)\.",
        skipped_rows={r"position_embeddings\.weight$": config.position_offset},
    )


def forward(ops: ProgramBuilder, config: BertConfig) -> Outputs:
    width, heads = config.hidden_size, AttentionHeads(config.heads.queries, config.heads.queries, config.heads.size)
    positions = Weight("embeddings.position_embeddings.weight", (config.learned_positions, width))
    token_types = Weight("embeddings.token_type_embeddings.weight", (config.type_vocab_size, width))
    relative: dict[str, Any] = {}
    if config.relative_buckets:
        bias = Weight("encoder.relative_attention_bias.weight", (config.relative_buckets, heads.queries))
        distances = range(-_MPNET_MAX_DISTANCE, _MPNET_MAX_DISTANCE + 1)
        relative = {"position_bias": bias, "buckets": tuple(map(_mpnet_bucket, distances))}
    x = ops.embedding(
        embedding_table(config), positions=positions, token_types=token_types if config.type_vocab_size else None
    )
    x = layer_norm(ops, config, "embeddings.LayerNorm", x)
    for index in range(len(config.layers)):
        prefix = f"encoder.layer.{index}"
        qkv = linear(ops, {f"{prefix}.attention.self.{part}": width for part in ("query", "key", "value")}, x)
        h = ops.attention(qkv, heads, rope=None, scale=config.attention_scale, causal=False, **relative)
        x = linear(ops, {f"{prefix}.attention.output.dense": width}, h, residual=x)
        x = layer_norm(ops, config, f"{prefix}.attention.output.LayerNorm", x)
        h = linear(ops, {f"{prefix}.intermediate.dense": config.intermediate_size}, x, activation=config.activation)
        x = linear(ops, {f"{prefix}.output.dense": width}, h, residual=x)
        x = layer_norm(ops, config, f"{prefix}.output.LayerNorm", x)
    if not (pooling := config.pooling) or not pooling.labels:
        return {"hidden_states": x}
    if pooling.task == "classify" and config.family == "distilbert":
        x = linear(ops, {"pre_classifier": width}, ops.pool(x), activation="relu")
    elif pooling.task == "classify":
        x = linear(ops, {"pooler.dense": width}, x, activation="tanh")
    return {"logits": linear(ops, {"classifier": len(pooling.labels)}, x)}


def _family(
    model_type: str,
    names: tuple[str, ...],
    parse: Callable[..., BertConfig],
    renames: Mapping[str, str],
    **aliases: str,
) -> Family:
    return Family(
        model_type,
        tuple(name + kind for name in names for kind in ENCODER_KINDS),
        forward,
        parse,
        defaults={"hidden_act": "gelu", "layer_norm_eps": 1e-12, "type_vocab_size": 2},
        aliases={"layer_norm_eps": "rms_norm_eps", **aliases},
        weights_mapper=partial(_mapper, renames=renames),
    )


FAMILIES = (
    _family("bert", ("Bert",), _parse_bert, {}),
    _family("xlm-roberta", ("XLMRoberta", "Roberta"), _parse_roberta, _ROBERTA_RENAMES),
    _family("mpnet", ("MPNet",), _parse_mpnet, _ROBERTA_RENAMES | _MPNET_RENAMES),
    _family(
        "distilbert",
        ("DistilBert",),
        partial(_parse_bert, typed=False),
        _DISTILBERT_RENAMES,
        dim="hidden_size",
        hidden_dim="intermediate_size",
        n_heads="num_attention_heads",
        n_layers="num_hidden_layers",
        activation="hidden_act",
    ),
)
