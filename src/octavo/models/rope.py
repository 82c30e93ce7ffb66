"""Rotary position embedding (RoPE): its config in the format of Transformers 4 or 5, and its scaled frequencies."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from octavo.core.errors import StartupError
from octavo.models.config_dict import ConfigDict
from octavo.models.program import RotaryEmbedding

LAYER_TYPES = ("full_attention", "sliding_attention")

_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")
_SECTIONS = ("rope_scaling", "rope_parameters")


@dataclass(frozen=True, slots=True)
class RopeConfig:
    rope_type: str
    pairs: int  # half the number of rotated dimensions
    theta: float
    factor: float
    original_context: int
    context: int  # the longest sequence that it supports
    beta_slow: float  # a pair with fewer rotations over the original context is interpolated by the full factor
    beta_fast: float  # a pair with more is not interpolated
    truncate: bool
    attention_factor: float = 1.0
    divisors: tuple[float, ...] = ()  # of each pair's frequency, for LongRoPE and proportional RoPE
    temperature_beta: float = 0.0  # see `RotaryEmbedding`


@cache
def rotary_embedding(config: RopeConfig) -> RotaryEmbedding:
    unscaled = (config.theta ** (-pair / config.pairs) for pair in range(config.pairs))
    frequencies = (frequency * _frequency_scale(config, pair, frequency) for pair, frequency in enumerate(unscaled))
    period = config.original_context if config.temperature_beta else 1
    return RotaryEmbedding(tuple(frequencies), config.attention_factor, config.temperature_beta, period)


def _frequency_scale(config: RopeConfig, pair: int, frequency: float) -> float:
    if config.divisors:
        return 1 / config.divisors[pair]
    interpolated = _interpolation_weight(config, pair, frequency)
    return 1 - interpolated + interpolated / config.factor


def _interpolation_weight(config: RopeConfig, pair: int, frequency: float) -> float:
    if config.rope_type == "llama3":
        rotations = config.original_context * frequency / math.tau
        return 1 - _ramp(rotations, config.beta_slow, config.beta_fast)
    if config.rope_type == "yarn":
        first, last = (
            config.pairs * math.log(config.original_context / (math.tau * rotations), config.theta)
            for rotations in (config.beta_fast, config.beta_slow)
        )
        if config.truncate:
            first, last = math.floor(first), math.ceil(last)
        return _ramp(pair, max(first, 0), min(last, 2 * config.pairs - 1))
    return float(config.rope_type == "linear")


def _ramp(x: float, start: float, end: float) -> float:
    """0 up to `start`, 1 from `end` on, and linear in between."""
    return min(max((x - start) / (end - start or 0.001), 0.0), 1.0)


def read_rope(
    hf: ConfigDict, layer_type: str, head_size: int, default_theta: float, max_model_len: int | None
) -> RopeConfig:
    """Transformers changes `dynamic` and `longrope` frequencies as a sequence grows, which invalidates cached keys.

    Here they are fixed for `max_model_len`, or for a short context if that is not given.
    """
    params, positions = _rope_parameters(hf, layer_type), hf.get_int("max_position_embeddings")
    rope_type = params.content.get("rope_type", "default")
    if rope_type not in _ROPE_TYPES:
        raise StartupError(f"the rope_type {rope_type!r} is not supported; use one of {', '.join(_ROPE_TYPES)}")
    if rope_type == "default" and params.get_float("factor", 1) != 1:
        raise StartupError("the RoPE config has a factor, but names no rope_type; add one, or remove the factor")
    if (theta := params.get_float("rope_theta", default_theta)) <= 1:
        raise StartupError(f"rope_theta must be above 1, not {theta}")
    fraction = params.get_float("partial_rotary_factor", 1)
    rotary_dim = head_size if rope_type == "proportional" else int(head_size * fraction)
    if rotary_dim % 2 or not 2 < rotary_dim <= head_size:
        raise StartupError(
            "RoPE needs an even number of dimensions, from 4 to the head size, but head_dim and "
            f"partial_rotary_factor give {rotary_dim} of {head_size}"
        )
    original = params.get_int("original_max_position_embeddings", positions)
    implied_factor = {"yarn": positions / original, "longrope": positions / original, "proportional": 1}.get(rope_type)
    factor = 1.0 if rope_type == "default" else params.get_float("factor", implied_factor)
    if rope_type == "llama3":
        slow, fast = params.get_float("low_freq_factor"), params.get_float("high_freq_factor")
    else:
        slow, fast = params.get_float("beta_slow", 1), params.get_float("beta_fast", 32)
    truncate = params.get_bool("truncate", True)
    rope = RopeConfig(rope_type, rotary_dim // 2, theta, factor, original, positions, slow, fast, truncate)
    if params.content.get("llama_4_scaling_beta"):
        rope = replace(rope, temperature_beta=params.get_float("llama_4_scaling_beta"))
    if rope_type == "proportional":  # pairs span the whole head, but only the first ones rotate
        rotated = int(fraction * rope.pairs)
        return replace(rope, divisors=tuple(factor if pair < rotated else math.inf for pair in range(rope.pairs)))

    # Linear scaling and YaRN are often added to a config that still states the unscaled length.
    scaled_context = max(positions, int(original * factor))
    if rope_type == "linear":
        return replace(rope, context=scaled_context)
    if rope_type == "yarn":
        return replace(rope, context=scaled_context, attention_factor=_yarn_attention_factor(params, factor))
    if rope_type == "dynamic" and max_model_len and max_model_len > positions:
        growth = (factor * (max_model_len / positions - 1) + 1) ** (rotary_dim / (rotary_dim - 2))
        return replace(rope, theta=theta * growth, context=max(positions, int(positions * factor)))
    return _longrope(rope, params, max_model_len) if rope_type == "longrope" else rope


def _longrope(rope: RopeConfig, params: ConfigDict, max_model_len: int | None) -> RopeConfig:
    default = math.sqrt(1 + math.log(max(rope.factor, 1), max(rope.original_context, 2)))
    rope = replace(rope, attention_factor=params.get_float("attention_factor", default))
    if max_model_len and max_model_len > rope.original_context:
        return replace(rope, divisors=params.get_floats("long_factor", rope.pairs))
    return replace(rope, divisors=params.get_floats("short_factor", rope.pairs), context=rope.original_context)


def _yarn_attention_factor(params: ConfigDict, factor: float) -> float:
    default = _mscale(factor, 1)
    if params.content.get("mscale") and params.content.get("mscale_all_dim"):
        default = _mscale(factor, params.get_float("mscale")) / _mscale(factor, params.get_float("mscale_all_dim"))
    return params.get_float("attention_factor", default)


def yarn_score_factor(hf: ConfigDict, rope: RopeConfig) -> float:
    """What DeepSeek multiplies its attention scale by."""
    params = _rope_parameters(hf, "full_attention")
    return _mscale(rope.factor, params.get_float("mscale_all_dim")) ** 2 if params.content.get("mscale_all_dim") else 1


def _mscale(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def mrope_axes(hf: ConfigDict, pairs: int, default: list[int]) -> tuple[int, ...]:
    """Qwen's interleaved M-RoPE: frequencies take time, row and column in turn, while their sections last."""
    given = _rope_parameters(hf, "full_attention").get_list("mrope_section", default)
    if list(map(type, given)) != [int] * 3:
        raise StartupError(f"mrope_section must be three whole numbers, not {given!r}")
    return tuple(pair % 3 if pair < 3 * given[pair % 3] else 0 for pair in range(pairs))


def axial_rope(vision: ConfigDict, head_size: int, default_theta: float) -> RotaryEmbedding:
    """For patches: half of the pairs rotate by the first axis, and the others at the same rates by the second."""
    if head_size % 4:
        raise StartupError(f"the vision tower's head size must be a multiple of 4, not {head_size}")
    theta, pairs = _rope_parameters(vision, "full_attention").get_float("rope_theta", default_theta), head_size // 4
    return RotaryEmbedding(
        tuple(theta ** (-pair / pairs) for pair in range(pairs)) * 2, axes=(0,) * pairs + (1,) * pairs
    )


def apply_overrides(content: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Apply --hf-overrides. RoPE has two config formats, and an override in either replaces both."""
    if overrides.keys() & {"rope_theta", *_SECTIONS}:
        rope = _rope_parameters(ConfigDict(content), "full_attention").content
        if rope != _rope_parameters(ConfigDict(content), "sliding_attention").content:
            raise StartupError("RoPE parameters that differ between layers cannot be overridden; edit the file")
        theta = rope.pop("rope_theta", None)
        if any("rope_theta" in ConfigDict(overrides).section(name).content for name in _SECTIONS):
            theta = None
        scaling = None if overrides.keys() & set(_SECTIONS) else rope
        content = content | {"rope_theta": theta, "rope_scaling": scaling, "rope_parameters": None}
    return content | overrides


def _rope_parameters(hf: ConfigDict, layer_type: str) -> ConfigDict:
    """Merge the RoPE keys from the top level, `rope_scaling` and `rope_parameters`, which must agree."""
    top_level = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    # With `rope_local_base_freq` (Gemma 3), keys that are not nested by layer type apply only to full attention.
    local = layer_type == "sliding_attention" and "rope_local_base_freq" in hf.content
    merged = {key: hf.content[key] for key in top_level if key in hf.content and not local}
    for name in _SECTIONS:
        section = hf.section(name)
        if any(each in section.content for each in LAYER_TYPES):
            section = section.section(layer_type)
        elif local:
            continue
        for key, value in section.content.items():
            key = "rope_type" if key == "type" else key
            if (key, value) == ("rope_type", "default"):
                continue  # model cards tell users to add `rope_scaling` to a file that already says this
            if key == "rope_type" and (value == "su" or (value == "yarn" and "long_factor" in section.content)):
                value = "longrope"  # its names in early Phi-3 configs
            if merged.setdefault(key, value) != value:
                raise StartupError(f"{key} is given as both {merged[key]!r} and {value!r}; remove the wrong one")
    return ConfigDict({"rope_theta": hf.content["rope_local_base_freq"]} | merged if local else merged)


def with_rope_default(hf: ConfigDict, key: str, value: Any) -> ConfigDict:
    """A family's default for a key that may stand in any of the RoPE formats."""
    return hf if key in _rope_parameters(hf, "full_attention").content else hf | {key: value}
