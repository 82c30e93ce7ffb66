"""Model definitions: the ops in `program`, and one file for each family.

To add a family, add a module here that lists a `Family` in `FAMILIES`. Nothing else has to be registered.
"""

import pkgutil
import re
from collections.abc import Mapping
from difflib import SequenceMatcher
from functools import cache
from importlib import import_module
from typing import Any

from octavo.core.errors import UnsupportedArchitectureError
from octavo.models.builder import ProgramBuilder
from octavo.models.config import ModelConfig
from octavo.models.family import Family
from octavo.models.layers import dense_modules
from octavo.models.program import Program

# For an architecture whose name resembles none: the families to suggest if a key of its config holds this text.
_SIMILAR_FAMILIES = {
    "kv_lora_rank": ("deepseek_v3",),
    "experts": ("qwen3_5_moe_text", "gpt_oss", "glm4_moe"),
    "state_size": ("granitemoehybrid", "nemotron_h"),
    "": ("qwen3_5_text", "gemma4_text", "llama"),
}


@cache
def families() -> Mapping[str, Family]:
    """Every supported family, by `model_type`."""
    modules = (import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {family.model_type: family for module in modules for family in getattr(module, "FAMILIES", ())}


def find_family(hf_config: Mapping[str, Any]) -> Family:
    """Choose by `architectures` in config.json, or by `model_type` if there is none."""
    known, architectures = families(), hf_config.get("architectures")
    if isinstance(architectures, list) and architectures:
        # Ignore case: the first Llama conversions spell it LLaMAForCausalLM.
        by_architecture = {name.lower(): family for family in known.values() for name in family.architectures}
        name = str(architectures[0])
        found = by_architecture.get(name.lower())
    else:
        name = str(hf_config.get("model_type") or "(not named)")
        found = known.get(name) or known.get(f"{name}_text")  # a multimodal model stands for its language model
    if found is None:
        *others, last = (family.architectures[0] for family in _nearest_families(name, hf_config))
        nearest = f"ones are {', '.join(others)} and {last}" if others else f"one is {last}"
        raise UnsupportedArchitectureError(f"the architecture {name} is not supported; the nearest supported {nearest}")
    return found


def _nearest_families(name: str, hf_config: Mapping[str, Any]) -> list[Family]:
    """Up to three whose names begin alike, or else some of the same kind."""

    def stem(architecture: str) -> str:
        return re.sub(r"For[A-Z].*|(LMHead)?Model$|_", "", architecture[:100]).lower()

    own, stems = stem(name), {key: stem(family.architectures[0]) for key, family in families().items()}
    alike = [key for key, other in stems.items() if own[:5] == other[:5] or other in own]
    alike.sort(key=lambda key: (SequenceMatcher(None, own, stems[key]).ratio(), stems[key]), reverse=True)
    keys = " ".join([*hf_config, *(text if isinstance(text := hf_config.get("text_config"), dict) else ())])
    similar = next(listed for part, listed in _SIMILAR_FAMILIES.items() if part in keys)
    return [families()[key] for key in alike[:3] or similar]


def build_program(config: ModelConfig) -> Program:
    """Run the family's forward pass once, and return the ops that it recorded."""
    family, ops = families()[config.family], ProgramBuilder()
    outputs = family.forward(ops, config)
    if config.pooling and config.pooling.dense:
        outputs = {"hidden_states": dense_modules(ops, config.pooling, outputs["hidden_states"])}
    return ops.build(outputs, config.pooling.type if config.pooling else None, family.overflows_float16)
