"""Checks an input's sampling parameters against the model and the server's limits, and fills in the defaults."""

import logging
from collections.abc import Iterable
from functools import cache
from numbers import Integral
from typing import Any

import numpy as np

from octavo.config.settings import EngineSettings
from octavo.core.errors import InvalidRequestError
from octavo.core.lora import LoRAAdapter
from octavo.engine.inputs import GenerationInput
from octavo.engine.output_processor import ResolvedParams
from octavo.engine.sampling_params import GREEDY_BELOW, GenerationDefaults, SamplingParams
from octavo.text.prompts import require_token_ids
from octavo.text.tokenizer import require_text

logger = logging.getLogger(__name__)

MAX_CACHE_SALT = 1024
MAX_CHOICES_WITH_LOGPROB_TOKEN_IDS = 16

_MIN_TEMPERATURE = 0.01
_MAX_LOGIT_BIAS = 100.0
_MAX_LISTED_BIASES = 512  # each choice copies the list, so more biases go into one shared table
_TINY, _HUGE = 1e-30, 1e30  # samplers work in float32, where values beyond these would round to zero or overflow


class ParamsResolver:
    def __init__(
        self, defaults: GenerationDefaults, settings: EngineSettings, vocabulary: int, eos_token_id: int | None
    ) -> None:
        self._defaults, self._vocabulary = defaults, vocabulary
        declared = {*defaults.eos_ids, eos_token_id}
        self._eos_ids = frozenset(id for id in declared if id is not None and 0 <= id < vocabulary)
        self._max_logprobs = vocabulary if settings.max_logprobs < 0 else settings.max_logprobs
        self._uses_priority = settings.scheduling_policy == "priority"
        self._warn_once = cache(logger.warning)

    def with_defaults(self, source: GenerationInput) -> SamplingParams:
        if isinstance(source.sampling, SamplingParams):
            source.sampling.validate()  # it may have been changed since it was made
            return source.sampling
        self._num_logprobs(source.sampling.get("logprobs"), source.logprobs_field)  # to fail under the caller's name
        return SamplingParams(**{**self._defaults.sampling, "max_tokens": self._defaults.max_tokens, **source.sampling})

    def resolve(
        self, source: GenerationInput, params: SamplingParams, adapter: LoRAAdapter | None, end_ids: Iterable[int]
    ) -> ResolvedParams:
        """`end_ids` end this input's output as the model's EOS tokens do."""
        salt = source.cache_salt
        if salt is not None and not 0 < len(require_text(salt, "cache_salt")) <= MAX_CACHE_SALT:
            raise InvalidRequestError(f"cache_salt must have 1 to {MAX_CACHE_SALT} characters", "cache_salt")
        stop_ids = frozenset(require_token_ids(params.stop_token_ids or (), self._vocabulary, "stop_token_ids"))
        if not params.ignore_eos:
            stop_ids |= self._eos_ids.union(end_ids)
        logprobs = self._num_logprobs(params.logprobs, source.logprobs_field)
        if params.logprob_token_ids:
            self._check_logprob_token_ids(params.logprob_token_ids, source.num_choices)
            logprobs = self._vocabulary  # samplers report only the top tokens, so `RequestState` picks from all
        return ResolvedParams(
            sampling=self._sampling_fields(params) | {"penalty_window": source.penalty_window},
            n=int(params.n),
            min_tokens=int(params.min_tokens),
            stop_ids=stop_ids,
            logprobs=logprobs,
            prompt_logprobs=self._num_logprobs(params.prompt_logprobs, "prompt_logprobs"),
            cache_salt=salt or "",
            priority=self.priority(source.priority),
            adapter=adapter,
        )

    def priority(self, priority: object) -> int:
        if not (isinstance(priority, Integral) and -(2**63) <= int(priority) < 2**63):
            raise InvalidRequestError("priority must be a 64-bit integer; lower goes first", "priority")
        if priority and not self._uses_priority:
            self._warn_once("Requests carry a priority, which has no effect without --scheduling-policy priority")
        return int(priority) if self._uses_priority else 0

    def _num_logprobs(self, requested: int | None, param: str) -> int | None:
        if requested is None:
            return None
        count = self._vocabulary if requested == -1 else int(requested)
        if not 0 <= count <= self._max_logprobs:
            raise InvalidRequestError(
                f"{param} must be from 0 to {self._max_logprobs} (see --max-logprobs), not {requested}", param
            )
        return min(count, self._vocabulary)

    def _check_logprob_token_ids(self, ids: list[int], num_choices: int) -> None:
        require_token_ids(ids, self._vocabulary, "logprob_token_ids")
        if num_choices > MAX_CHOICES_WITH_LOGPROB_TOKEN_IDS:
            raise InvalidRequestError(
                f"logprob_token_ids takes at most {MAX_CHOICES_WITH_LOGPROB_TOKEN_IDS} choices: split the request",
                "logprob_token_ids",
            )

    def _sampling_fields(self, params: SamplingParams) -> dict[str, Any]:
        """The fields of `SamplingConfig` that all choices share."""
        biases = params.logit_bias or {}
        biased = require_token_ids(biases, self._vocabulary, "logit_bias")
        clamped = (_clamp(bias, -_MAX_LOGIT_BIAS, _MAX_LOGIT_BIAS) for bias in biases.values())
        fields: dict[str, Any] = {
            "presence_penalty": float(params.presence_penalty),
            "frequency_penalty": float(params.frequency_penalty),
            "repetition_penalty": _clamp(params.repetition_penalty, _TINY, _HUGE),
        }
        if len(biased) <= _MAX_LISTED_BIASES:
            fields["logit_bias"] = tuple(sorted(zip(biased, clamped, strict=True)))
        else:
            table = fields["bias_table"] = np.zeros(self._vocabulary, np.float32)
            table[list(biased)] = list(clamped)
        if params.temperature < GREEDY_BELOW:
            return fields
        return fields | {
            "temperature": max(float(params.temperature), _MIN_TEMPERATURE),
            "top_p": _clamp(params.top_p, _TINY, 1),
            "top_k": int(params.top_k) if 0 < params.top_k < self._vocabulary else 0,
            "min_p": float(params.min_p),
        }


def _clamp(value: float, low: float, high: float) -> float:
    return float(min(max(value, low), high))
