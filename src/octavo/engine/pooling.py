"""Embeddings and scores, for `LLM` and the server alike: texts become requests, and vectors become results."""

import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from octavo.checkpoints.pooling import PoolingConfig
from octavo.core.errors import EngineError, InvalidRequestError
from octavo.core.request import Request
from octavo.core.step import Floats
from octavo.engine.choice import Choice
from octavo.engine.sampling_params import MAX_CHOICES, SamplingParams
from octavo.text.prompts import Prompt, require_token_ids
from octavo.text.tokenizer import Tokenizer, require_text, tidy_after_encoding
from octavo.text.truncation import keep_start

MAX_CHARACTERS = 8 << 20  # over all the texts of a call
_TEXTS_AT_ONCE = 256  # the tokenizer's results are many times a text's size
_LISTS = (list, tuple, np.ndarray)
_NO_TEXT = SamplingParams(detokenize=False)


@dataclass
class PoolingParams:
    """`truncate_prompt_tokens` keeps the start of a longer input; -1 keeps as much as fits."""

    dimensions: int | None = None
    use_activation: bool | None = None  # whether to normalize a vector or squash a score (default: as the model says)
    truncate_prompt_tokens: int | None = None


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class ScoringOutput:
    score: float


@dataclass
class EmbeddingRequestOutput:
    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    finished: bool = True


@dataclass
class ScoringRequestOutput:
    request_id: str
    outputs: ScoringOutput
    prompt_token_ids: list[int]
    finished: bool = True


class Pooler:
    """Safe to use from several threads."""

    def __init__(self, config: PoolingConfig, tokenizer: Tokenizer, *, vocabulary: int, context: int, width: int):
        self._config, self._tokenizer = config, tokenizer
        self._vocabulary, self._context, self._width = vocabulary, context, width
        self._serials = itertools.count()

    def to_embed(self, inputs: Sequence[Any], params: PoolingParams, add_special_tokens: bool = True) -> list[Choice]:
        """Each input is a text or a list of token ids."""
        if self._config.reranks:
            raise InvalidRequestError(
                "this model scores pairs of texts and has no embeddings: use score or rerank", "model"
            )
        if params.dimensions is not None and not _is_count(params.dimensions, self._width):
            raise InvalidRequestError(f"dimensions must be from 1 to {self._width}", "dimensions")
        _check_count(inputs, "input")
        texts = [(require_text(each, "input"),) for each in inputs if not isinstance(each, _LISTS)]
        encoded = iter(self._encode(texts, params, add_special_tokens))
        return self._choices(
            [self._from_ids(each, params) if isinstance(each, _LISTS) else next(encoded) for each in inputs]
        )

    def to_score(self, queries: object, documents: object, params: PoolingParams) -> list[Choice]:
        """One query with each document, or as many of both. An embedding model gets two choices for each pair."""
        firsts, seconds = _texts(queries, "queries"), _texts(documents, "documents")
        if len(firsts) not in (1, len(seconds)):
            raise InvalidRequestError(f"give one query, or one for each of the {len(seconds)} documents", "queries")
        if not self._config.reranks:
            return self.to_embed(firsts + seconds, params)
        return self._choices(self._encode(list(zip(itertools.cycle(firsts), seconds)), params, True))

    def embeddings(self, choices: list[Choice], params: PoolingParams) -> Floats:
        vectors = _vectors(choices)[:, : params.dimensions]
        normalize = self._config.normalize if params.use_activation is None else params.use_activation
        return _unit(vectors) if normalize else vectors

    def scores(self, choices: list[Choice], documents: int, params: PoolingParams) -> list[float]:
        """A reranker's own, or else the cosines of the embeddings."""
        vectors = _vectors(choices)
        if not self._config.reranks:
            return list((_unit(vectors[:-documents]) * _unit(vectors[-documents:])).sum(1).tolist())
        squash = self._config.sigmoid if params.use_activation is None else params.use_activation
        return [(1 + math.tanh(score / 2)) / 2 if squash else score for score in vectors[:, 0].tolist()]

    def _limit(self, params: PoolingParams) -> int | None:
        keep = params.truncate_prompt_tokens
        if keep is not None and keep != -1 and not _is_count(keep, self._context):
            raise InvalidRequestError(
                f"truncate_prompt_tokens must be -1, or from 1 to {self._context}, not {keep!r}",
                "truncate_prompt_tokens",
            )
        return self._context if keep == -1 else keep

    def _from_ids(self, ids: Any, params: PoolingParams) -> tuple[Prompt, int | None]:
        return Prompt(require_token_ids(ids[: self._limit(params)], self._vocabulary, "input"), None), None

    def _encode(
        self, texts: Sequence[tuple[str, ...]], params: PoolingParams, special: bool
    ) -> list[tuple[Prompt, int | None]]:
        """For one text or a pair: the prompt, and where its second segment starts."""
        if (characters := sum(len(text) for each in texts for text in each)) > MAX_CHARACTERS:
            raise InvalidRequestError(
                f"the texts have more than {MAX_CHARACTERS} characters: split the request", "input"
            )
        limit, encode, results = self._limit(params), self._tokenizer.backend.encode_batch_fast, []
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            given = texts[first : first + _TEXTS_AT_ONCE]
            cased = [tuple(map(str.lower, each)) for each in given] if self._config.lower_case else given
            inputs = [each if each[1:] else each[0] for each in cased]
            for each, encoding in zip(given, encode(inputs, add_special_tokens=special), strict=True):
                ids, segments = keep_start(encoding, limit)
                second = segments.index(1) if each[1:] and 1 in segments else None
                results.append((Prompt(tuple(ids), each[-1]), second))
        tidy_after_encoding(characters)
        return results

    def _choices(self, prompts: list[tuple[Prompt, int | None]]) -> list[Choice]:
        choices, arrival = [], time.monotonic()
        for index, (prompt, second) in enumerate(prompts):
            if not prompt.token_ids:
                raise InvalidRequestError(f"input {index} has 0 tokens: give it some, or leave it out", "input")
            if len(prompt.token_ids) > self._context:
                raise InvalidRequestError(
                    f"input {index} has {len(prompt.token_ids)} tokens, but the model takes from 1 to {self._context}: "
                    "shorten it, or set truncate_prompt_tokens to -1 to keep the start of long ones",
                    "input",
                )
            request = Request(str(next(self._serials)), prompt.token_ids, 0, arrival=arrival, second_segment=second)
            choices.append(Choice(index, prompt, request, _NO_TEXT, self._tokenizer))
        return choices


def _is_count(value: object, most: int) -> bool:
    return isinstance(value, Integral) and 1 <= int(value) <= most


def _texts(given: object, param: str) -> list[str]:
    texts = list(given) if isinstance(given, _LISTS) else [given]
    _check_count(texts, param)
    return [require_text(text, param) for text in texts]


def _check_count(inputs: Sequence[Any], param: str) -> None:
    if not 0 < len(inputs) <= MAX_CHOICES:
        raise InvalidRequestError(f"{param} must hold from 1 to {MAX_CHOICES} texts, not {len(inputs)}", param)


def _vectors(choices: list[Choice]) -> Floats:
    vectors = np.array([choice.vector for choice in choices], np.float32)
    if not np.isfinite(vectors).all():
        raise EngineError("the model gave values that are not finite: try --dtype float32")
    return vectors


def _unit(vectors: Floats) -> Floats:
    unit: Floats = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))
    return unit
