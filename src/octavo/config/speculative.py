"""Reads vLLM's --speculative-config."""

import math
import os
from dataclasses import dataclass, replace
from typing import Any, get_args

from octavo.config.settings import EngineSettings, Quantization
from octavo.core.errors import StartupError


@dataclass(frozen=True, slots=True)
class SpeculativeConfig:
    """Upper bounds. The scheduler decides how many draft tokens to verify, from their cost and acceptance rate."""

    method: str = "auto"  # which is "mtp" if the checkpoint has such a head, and otherwise "suffix"
    model: str | None = None  # the drafter's name or folder
    revision: str | None = None
    quantization: str | None = None
    max_model_len: int | None = None
    most_tokens: int = 16
    min_match: int = 2
    max_match: int = 24  # a longer match predicts no better
    max_spec_factor: float = math.inf  # draft tokens per matched token
    min_token_prob: float = 0.1
    max_cached_requests: int = 10_000


# For each of vLLM's keys: the field of SpeculativeConfig, its type, and its minimum and maximum.
_Keys = dict[str, tuple[str, type, float, float]]
_COMMON: _Keys = {"num_speculative_tokens": ("most_tokens", int, 1, 256)}
_DRAFTER: _Keys = _COMMON | {"max_model_len": ("max_model_len", int, 1, 2**31 - 1)}
_DRAFTER_TEXTS = ("model", "revision", "quantization")
OTHER_METHOD_KEYS = ("parallel_drafting", "use_heterogeneous_vocab")  # if true, the drafter is of a kind that we lack
# These change only how fast vLLM drafts. Here a drafter always runs on one device, and shares the target's draws.
_IGNORED = (
    "draft_tensor_parallel_size",
    "draft_sample_method",
    "rejection_sample_method",
    "enforce_eager",
    "kv_cache_dtype",
    "disable_padded_drafter_batch",
    "num_speculative_tokens_per_batch_size",
    "disable_by_batch_size",
    "moe_backend",
    "attention_backend",
    "code_revision",
    "draft_load_config",
    "use_local_argmax_reduction",
    "index_share_for_mtp_iteration",
    "disable_eagle_block_drop",
    *OTHER_METHOD_KEYS,
)
DRAFTER_METHODS = ("draft_model", "mtp", "eagle3")
_METHODS: dict[str, _Keys] = {
    **dict.fromkeys(DRAFTER_METHODS, _DRAFTER),
    "ngram": _COMMON
    | {
        "prompt_lookup_min": ("min_match", int, 1, 256),
        "prompt_lookup_max": ("max_match", int, 1, 256),
    },
    "suffix": _COMMON
    | {
        "suffix_decoding_max_tree_depth": ("max_match", int, 1, 256),
        "suffix_decoding_max_spec_factor": ("max_spec_factor", float, 0, 256),
        "suffix_decoding_min_token_prob": ("min_token_prob", float, 0, 1),
        "suffix_decoding_max_cached_requests": ("max_cached_requests", int, 0, 10**9),
    },
}


def parse_speculative_config(settings: EngineSettings) -> SpeculativeConfig | None:
    """None if speculative decoding is off."""
    if settings.speculative_config is None:
        return SpeculativeConfig() if settings.speculation else None
    given = settings.speculative_config
    config = {key: value for key, value in given.items() if value is not None and key not in _IGNORED}
    method = _pop_method(config)
    fields: dict[str, Any] = {"method": method}
    if method in DRAFTER_METHODS:
        fields |= _pop_drafter(method, config)
    fields |= dict(_read_field(method, key, value) for key, value in config.items())
    if method == "ngram":
        fields["max_cached_requests"] = 0
    speculation = SpeculativeConfig(**fields)
    if speculation.min_match <= speculation.max_match:
        return speculation
    if "min_match" not in fields:
        return replace(speculation, min_match=speculation.max_match)
    if "max_match" not in fields:
        return replace(speculation, max_match=speculation.min_match)
    raise StartupError("--speculative-config: prompt_lookup_min must not exceed prompt_lookup_max")


def _pop_method(config: dict[str, Any]) -> str:
    model = config.get("model")
    if model in ("ngram", "[ngram]", "suffix"):
        default = config.pop("model").strip("[]")
    else:  # as in vLLM, a drafter's name can tell its method
        default = model and ("eagle3" if "eagle3" in str(model).lower() else "draft_model")
    method = config.pop("method", default)
    name = str(method).lower().replace("ngram_gpu", "ngram")
    if name.endswith("_mtp"):  # such as qwen3_next_mtp
        name = "mtp"
    if name not in _METHODS:
        raise StartupError(f"--speculative-config: the method must be one of {', '.join(_METHODS)}, not {method!r}")
    return name


def _pop_drafter(method: str, config: dict[str, Any]) -> dict[str, str]:
    texts = {key: config.pop(key) for key in _DRAFTER_TEXTS if key in config}
    if isinstance(texts.get("model"), os.PathLike):
        texts["model"] = os.fspath(texts["model"])
    if wrong := [key for key, value in texts.items() if not (isinstance(value, str) and value)]:
        raise StartupError(f"--speculative-config: {wrong[0]} must be a name, not {texts[wrong[0]]!r}")
    if "quantization" in texts:
        texts["quantization"] = asked = texts["quantization"].lower()
        if asked not in (known := get_args(Quantization)):
            raise StartupError(f"--speculative-config: quantization must be one of {', '.join(known)}, not {asked!r}")
    if method != "mtp" and "model" not in texts:
        raise StartupError(f'--speculative-config: the method {method} needs "model", the drafter\'s name or folder')
    return texts


def _read_field(method: str, key: str, value: Any) -> tuple[str, Any]:
    if key not in _METHODS[method]:
        keys = ", ".join([*_DRAFTER_TEXTS * (method in DRAFTER_METHODS), *_METHODS[method]])
        raise StartupError(f"--speculative-config: the method {method} has no key {key!r}: it takes {keys}")
    name, kind, low, high = _METHODS[method][key]
    if type(value) not in (int, kind) or not low <= value <= high:
        what = "an integer" if kind is int else "a number"
        raise StartupError(f"--speculative-config: {key} must be {what} from {low} to {high}, not {value!r}")
    return name, value
