"""GLM-4.5 and GLM-4.5-Air: Llama with RoPE on half of each head, and DeepSeek-V3's experts."""

from dataclasses import dataclass

from octavo.models import llama
from octavo.models.builder import ProgramBuilder
from octavo.models.config import ModelConfig, parse_config, sigmoid_moe
from octavo.models.config_dict import ConfigDict
from octavo.models.family import Family, WeightsMapper, extra_layer_mtp, mtp_layers
from octavo.models.program import Outputs
from octavo.models.rope import with_rope_default


@dataclass(frozen=True, kw_only=True)
class Glm4MoeConfig(ModelConfig):
    qk_norm: bool


def _parse(hf: ConfigDict, max_model_len: int | None) -> Glm4MoeConfig:
    config = parse_config(with_rope_default(hf, "partial_rotary_factor", 0.5), max_model_len, read_moe=sigmoid_moe)
    return Glm4MoeConfig(**vars(config), qk_norm=hf.get_bool("use_qk_norm"))


def forward(ops: ProgramBuilder, config: Glm4MoeConfig) -> Outputs:
    return llama.forward(ops, config, qkv_bias=config.attention_bias, qk_norm=config.qk_norm)


FAMILIES = (
    Family(
        "glm4_moe",
        ("Glm4MoeForCausalLM",),
        forward,
        _parse,
        defaults={"rms_norm_eps": 1e-5, "first_k_dense_replace": 1},
        weights_mapper=lambda config: WeightsMapper(ignored=mtp_layers(config)),
        mtp=lambda config: extra_layer_mtp(config, recycles_normed=False),
    ),
)
