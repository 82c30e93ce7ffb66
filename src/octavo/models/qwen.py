"""Qwen: Llama with a change to attention that config.json does not mention.

Qwen2 and Qwen2.5 add a bias to q, k and v. Qwen3 and Qwen3-MoE apply RMSNorm to each query and key head.
"""

from functools import partial

from octavo.models.config import all_layers_slide, parse_config
from octavo.models.family import Family
from octavo.models.llama import forward

FAMILIES = (
    Family("qwen2", ("Qwen2ForCausalLM", "Qwen2Model"), partial(forward, qkv_bias=True)),
    Family(
        "qwen3",
        ("Qwen3ForCausalLM", "Qwen3Model", "Qwen3ForSequenceClassification"),
        partial(forward, qk_norm=True),
        defaults={"head_dim": 128},
    ),
    Family(
        "qwen3_moe",
        ("Qwen3MoeForCausalLM",),
        partial(forward, qk_norm=True),
        partial(parse_config, is_sliding=all_layers_slide),
        defaults={"num_experts": 128, "use_sliding_window": False},
        aliases={"num_local_experts": "num_experts"},
    ),
)
