"""Gemma 2 and 3: an RMSNorm before and after both attention and the MLP. Gemma 3 adds QK norms."""

from dataclasses import replace
from functools import partial

from octavo.models.builder import ProgramBuilder
from octavo.models.config import ModelConfig, parse_config
from octavo.models.config_dict import ConfigDict
from octavo.models.family import LANGUAGE_MODEL, Family, WeightsMapper
from octavo.models.gemma_vision import Gemma3Encoder
from octavo.models.layers import embed, lm_head, mlp, rms_norm, self_attention
from octavo.models.program import Outputs
from octavo.models.vision import PATCH_EMBEDDING

_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA2_DEFAULTS = {"sliding_window_pattern": 2, "attn_logit_softcapping": 50, "final_logit_softcapping": 30}
_GEMMA3_DEFAULTS = {
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
    "sliding_window_pattern": 6,
    "rope_local_base_freq": 10_000,
}
_VISION_RENAMES = {
    r"^(model\.)?vision_tower\.(vision_model\.)?": "vision_tower.",
    r"^model\.multi_modal_projector": "multi_modal_projector",
    r"projection_weight$": "projection.weight",
}


def _is_sliding(hf: ConfigDict, layer: int) -> bool:
    return bool((layer + 1) % hf.get_int("sliding_window_pattern"))


def _parse_gemma3(hf: ConfigDict, max_model_len: int | None) -> ModelConfig:
    if bidirectional := hf.get_bool("use_bidirectional_attention"):  # EmbeddingGemma, with half the window on each side
        hf |= {"use_bidirectional_attention": False, "sliding_window": hf.get_int("sliding_window") // 2 + 1}
    config = replace(
        parse_config(hf, max_model_len, rope_theta=1e6, is_sliding=_is_sliding), bidirectional=bidirectional
    )
    # max_position_embeddings already includes the RoPE scaling.
    return replace(config, context=min(config.context, hf.get_int("max_position_embeddings")))


def forward(ops: ProgramBuilder, config: ModelConfig, *, qk_norm: bool = False) -> Outputs:
    x = embed(ops, config, scale=config.hidden_size**0.5)
    both_ways = config.encoder.bidirectional_tokens if config.encoder else 0
    for index, layer in enumerate(config.layers):
        prefix = f"model.layers.{index}"
        h = rms_norm(ops, config, f"{prefix}.input_layernorm", x)
        h = self_attention(
            ops, config, layer, f"{prefix}.self_attn", h, qk_norm=qk_norm, bidirectional_tokens=both_ways
        )
        x = rms_norm(ops, config, f"{prefix}.post_attention_layernorm", h, residual=x)
        h = mlp(ops, config, f"{prefix}.mlp", rms_norm(ops, config, f"{prefix}.pre_feedforward_layernorm", x))
        x = rms_norm(ops, config, f"{prefix}.post_feedforward_layernorm", h, residual=x)
    return lm_head(ops, config, rms_norm(ops, config, "model.norm", x))


FAMILIES = (
    Family(
        "gemma2",
        ("Gemma2ForCausalLM",),
        forward,
        partial(parse_config, is_sliding=_is_sliding),
        defaults=_DEFAULTS | _GEMMA2_DEFAULTS,
        aliases={"hidden_activation": "hidden_act"},
        weights_mapper=lambda config: WeightsMapper(zero_centered=r"norm\.weight$"),
        overflows_float16=True,
    ),
    Family(
        "gemma3_text",
        ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration", "Gemma3TextModel"),
        partial(forward, qk_norm=True),
        _parse_gemma3,
        defaults=_DEFAULTS | _GEMMA3_DEFAULTS,
        aliases={"hidden_activation": "hidden_act"},
        weights_mapper=lambda config: WeightsMapper(
            renames=LANGUAGE_MODEL | _VISION_RENAMES,
            vision=r"^(model\.)?(vision_tower|multi_modal_projector)\.",
            flattened=PATCH_EMBEDDING,
            transposed="mm_input_projection",
            zero_centered=r"(?<!post_layer)norm\.weight$",
        ),
        make_encoder=Gemma3Encoder,
        overflows_float16=True,
    ),
)
