"""The one way in: `LLM`, `AsyncLLM` and every HTTP dialect turn their callers' wishes into requests here."""

import itertools
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from octavo.core.adapter import Adapter
from octavo.core.errors import InvalidRequestError
from octavo.core.request import Request, Sampling
from octavo.core.settings import EngineSettings
from octavo.engine.adapters import Adapters
from octavo.engine.choice import Choice
from octavo.engine.defaults import GenerationDefaults
from octavo.engine.pooling import Pooler
from octavo.engine.sampling_params import GREEDY_BELOW, MAX_CHOICES, SamplingParams
from octavo.engine.steering import Reasoning, Steering
from octavo.text.prompts import Prompt, PromptEncoder, require_token_ids
from octavo.text.style import chat_options
from octavo.text.tokenizer import Tokenizer, require_text

MAX_CACHE_SALT = 1024
# Over all the choices of one call, which each hold their prompt and its scores.
MAX_PROMPT_TOKENS = 1 << 24
MAX_PROMPT_SCORES = 1 << 22
MAX_CHOICES_WITH_SCORED_IDS = 16
# Of a text that is only counted, or cut down before it runs.
MAX_UNCUT_TOKENS = 1 << 20

_COLDEST = 0.01
_LARGEST_BIAS = 100.0
# Samplers work in float32. A value beyond these does what these do, until it overflows or rounds to zero.
_TINY, _HUGE = 1e-30, 1e30


class Intake:
    """Checks requests against the model, and resolves all that they leave open. Safe to use from several threads."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | None,
        defaults: GenerationDefaults,
        settings: EngineSettings,
        *,
        vocabulary: int,
        context: int,
        adapters: Adapters | None = None,
        pooler: Pooler | None = None,
    ) -> None:
        self.adapters = adapters or Adapters()
        self._pooler = pooler
        self.tokenizer = tokenizer
        self.defaults = defaults
        self.context = context
        self.template = template
        self.vocabulary = vocabulary
        self._encoder = partial(
            PromptEncoder,
            tokenizer,
            template,
            vocabulary=vocabulary,
            parse_control_tokens=settings.parse_control_tokens,
            options=chat_options(settings),
        )
        self.prompts = self._encoder(context=context)
        self.steering = Steering(tokenizer, vocabulary, settings)
        declared = {*defaults.eos_ids, tokenizer.eos_token_id}
        self._eos_ids = frozenset(id for id in declared if id is not None and 0 <= id < vocabulary)
        self._max_logprobs = vocabulary if settings.max_logprobs < 0 else settings.max_logprobs
        self._seeds = random.Random(settings.seed)
        self._serials = itertools.count()

    @property
    def pooler(self) -> Pooler:
        if self._pooler is None:
            raise InvalidRequestError(
                "this model generates text: name or serve an embedding model, or add --runner pooling", "model"
            )
        return self._pooler

    @cached_property
    def long_prompts(self) -> PromptEncoder:
        """For prompts that need not fit the context: those that are only counted, or go to `truncate`."""
        return self._encoder(context=max(MAX_UNCUT_TOKENS, self.context))

    def truncate(self, prompt: Prompt, keep: int, side: str | None, max_tokens: int | None) -> Prompt:
        """Drop tokens on `side`. A `keep` of -1 keeps what leaves room for `max_tokens`."""
        if keep == -1:
            keep = max(1, self.context - (max_tokens or 1))
        if not 0 < keep <= self.context:
            raise InvalidRequestError(
                f"truncate_prompt_tokens must be -1, or from 1 to {self.context}, not {keep}", "truncate_prompt_tokens"
            )
        ids, keep = prompt.token_ids, min(keep, self.context - 1)
        if len(ids) <= keep:
            return prompt
        # Unless told otherwise, keep the end, which is what the answer continues.
        side = side or self.tokenizer.config.get("truncation_side", "left")
        return Prompt(ids[:keep] if side == "right" else ids[-keep:], None)

    def prioritize(self, choices: Sequence[Choice], asked: int) -> None:
        priority = self.steering.priority(asked)
        for choice in choices:
            if choice.request.priority != priority:
                choice.request = replace(choice.request, priority=priority)

    def params(self, **given: Any) -> SamplingParams:
        """The given values, then the model's defaults, then the neutral ones."""
        self._require_generation()
        return SamplingParams(**(self.defaults.sampling | given))

    def choices(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        *,
        cache_salt: str | None = None,
        arrival: float | None = None,
        priority: int = 0,
        reasoning: Reasoning | None = None,
        format_param: str = "structured_outputs",
        adapter: Adapter | None = None,
    ) -> list[Choice]:
        """`params.n` choices for each prompt in turn. Nothing runs until they are given to a dispatcher."""
        self._require_generation()
        params.validate()
        if cache_salt is not None and not 0 < len(require_text(cache_salt, "cache_salt")) <= MAX_CACHE_SALT:
            raise InvalidRequestError(f"cache_salt must have 1 to {MAX_CACHE_SALT} characters", "cache_salt")
        sampling = self._sampling(params)
        stop_ids = frozenset(require_token_ids(params.stop_token_ids or (), self.vocabulary, "stop_token_ids"))
        stop_ids |= frozenset() if params.ignore_eos else self._eos_ids
        logprobs = self.alternatives(params.logprobs, "logprobs")
        prompt_logprobs = self.alternatives(params.prompt_logprobs, "prompt_logprobs")
        _check_fan_out(prompts, params.n, prompt_logprobs)
        if params.logprob_token_ids:
            logprobs = self._alternatives_to_score(params.logprob_token_ids, params.n * len(prompts))
        priority = self.steering.priority(priority)
        rules = self.steering.rules(params, reasoning, format_param)
        arrival = time.monotonic() if arrival is None else arrival

        choices: list[Choice] = []
        for prompt in prompts:
            limits = (params.max_tokens, self.defaults.max_tokens_cap, self.context - len(prompt.token_ids))
            max_tokens = int(min(limit for limit in limits if limit is not None))
            seed = self._seeds.getrandbits(64) if params.seed is None or params.seed == -1 else int(params.seed)
            for sample in range(params.n):
                request = Request(
                    id=str(next(self._serials)),
                    prompt_ids=prompt.token_ids,
                    max_tokens=max_tokens,
                    sampling=Sampling(seed=(seed + sample) % 2**64, **sampling),
                    min_tokens=min(int(params.min_tokens), max_tokens),
                    stop_ids=stop_ids,
                    logprobs=logprobs,
                    prompt_logprobs=prompt_logprobs,
                    cache_namespace=cache_salt or "",
                    arrival=arrival,
                    choices=int(params.n),
                    priority=priority,
                    rules=rules,
                    adapter=adapter,
                )
                choices.append(Choice(len(choices), prompt, request, params, self.tokenizer))
        return choices

    def alternatives(self, asked: int | None, param: str) -> int | None:
        """How many alternatives to report at each position."""
        if asked is None:
            return None
        count = self.vocabulary if asked == -1 else int(asked)
        if not 0 <= count <= self._max_logprobs:
            raise InvalidRequestError(
                f"{param} must be from 0 to {self._max_logprobs} (see --max-logprobs), not {asked}", param
            )
        return min(count, self.vocabulary)

    def _require_generation(self) -> None:
        if self._pooler:
            raise InvalidRequestError("this model gives vectors, not text: use embeddings, score or rerank", "model")

    def _alternatives_to_score(self, ids: list[int], choices: int) -> int:
        """Samplers report only the likeliest tokens, so they are asked for all, and `Choice` picks `ids` out."""
        require_token_ids(ids, self.vocabulary, "logprob_token_ids")
        if choices > MAX_CHOICES_WITH_SCORED_IDS:
            raise InvalidRequestError(
                f"logprob_token_ids takes at most {MAX_CHOICES_WITH_SCORED_IDS} choices at once: split the request",
                "logprob_token_ids",
            )
        return self.vocabulary

    def _sampling(self, params: SamplingParams) -> dict[str, Any]:
        """The fields of `Sampling` that all choices share."""
        biases = params.logit_bias or {}
        biased = require_token_ids(biases, self.vocabulary, "logit_bias")
        clamped = (_clamp(bias, -_LARGEST_BIAS, _LARGEST_BIAS) for bias in biases.values())
        edits = {
            "presence_penalty": float(params.presence_penalty),
            "frequency_penalty": float(params.frequency_penalty),
            "repetition_penalty": _clamp(params.repetition_penalty, _TINY, _HUGE),
            "logit_bias": tuple(sorted(zip(biased, clamped, strict=True))),
        }
        if params.temperature < GREEDY_BELOW:
            return edits
        return edits | {
            "temperature": max(float(params.temperature), _COLDEST),
            "top_p": _clamp(params.top_p, _TINY, 1),
            "top_k": int(params.top_k) if 0 < params.top_k < self.vocabulary else 0,
            "min_p": float(params.min_p),
        }


def _check_fan_out(prompts: Sequence[Prompt], n: int, prompt_logprobs: int | None) -> None:
    choices = n * len(prompts)
    tokens = n * sum(len(prompt.token_ids) for prompt in prompts)
    scores = 0 if prompt_logprobs is None or choices == 1 else tokens * (1 + prompt_logprobs)
    for amount, limit, what in (
        (choices, MAX_CHOICES, "choices"),
        (tokens, MAX_PROMPT_TOKENS, "prompt tokens"),
        (scores, MAX_PROMPT_SCORES, "prompt log-probabilities"),
    ):
        if amount > limit:
            raise InvalidRequestError(
                f"n times the prompts makes {amount} {what}, but the limit is {limit}: split the request", "n"
            )


def _clamp(value: float, low: float, high: float) -> float:
    return float(min(max(value, low), high))
