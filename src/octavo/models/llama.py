"""Llama 1 to 3, SmolLM 1 and 2, and Phi-3: pre-norm blocks of attention and a gated MLP."""

from functools import partial

from octavo.models.builder import ProgramBuilder
from octavo.models.config import ModelConfig, all_layers_slide, parse_config
from octavo.models.family import Family
from octavo.models.layers import embed, feed_forward, lm_head, rms_norm, self_attention
from octavo.models.program import Outputs


def forward(ops: ProgramBuilder, config: ModelConfig, *, qkv_bias: bool = False, qk_norm: bool = False) -> Outputs:
    """Mistral, Qwen, SmolLM3 and GLM reuse this."""
    x = embed(ops, config)
    for index, layer in enumerate(config.layers):
        prefix = f"model.layers.{index}"
        h = rms_norm(ops, config, f"{prefix}.input_layernorm", x)
        x = self_attention(ops, config, layer, f"{prefix}.self_attn", h, residual=x, qkv_bias=qkv_bias, qk_norm=qk_norm)
        h = rms_norm(ops, config, f"{prefix}.post_attention_layernorm", x)
        x = feed_forward(ops, config, layer, f"{prefix}.mlp", h, residual=x)
        if config.encoder and index < config.encoder.deepstack_layers:
            x = ops.features(x.width, x, first_column=(index + 1) * x.width, adds=True)
    return lm_head(ops, config, rms_norm(ops, config, "model.norm", x))


FAMILIES = (
    Family("llama", ("LlamaForCausalLM", "LlamaModel"), forward),
    Family(
        "phi3",
        ("Phi3ForCausalLM",),
        forward,
        partial(parse_config, is_sliding=all_layers_slide),
        defaults={"rms_norm_eps": 1e-5},
    ),
)
