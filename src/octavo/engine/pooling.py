"""Embeddings, labels and scores: tokenizing and chunking their inputs, and combining the vectors of the chunks."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, Literal, NamedTuple

import numpy as np

from octavo.core.batch import Floats
from octavo.core.errors import EngineError, InvalidRequestError, UnsuitableModelError
from octavo.engine.output_processor import RequestState
from octavo.engine.pooling_head import Head
from octavo.engine.sampling_params import MAX_CHOICES, MAX_PROMPT_TOKENS
from octavo.models.config import PoolingConfig, PoolingTask
from octavo.text.prompts import Ids, require_token_ids, split_into_chunks, truncate, truncate_pair
from octavo.text.reranker_prompt import FramedPairs, RerankerPrompt
from octavo.text.tokenizer import SpecialTokens, Tokenizer, require_text

MAX_CHARACTERS = 8 << 20  # over all the texts of a call
MAX_VALUES = 1 << 24  # in the results of a call, if each token has its own
_MIN_DOCUMENT_SHARE = 0.25  # of the context; with less, a long document would be cut into many tiny chunks
_LISTS = (list, tuple, np.ndarray)
_USES: dict[PoolingTask, str] = {
    "embed": "use /v1/embeddings or LLM.embed",
    "classify": "use /classify or LLM.classify",
    **dict.fromkeys(("token_embed", "token_classify"), "use /pooling or LLM.encode"),
}


@dataclass
class PoolingParams:
    """`truncate_prompt_tokens` keeps so many tokens of a longer input; -1 keeps as much as fits."""

    dimensions: int | None = None
    use_activation: bool | None = None  # normalize a vector, or turn logits into probabilities (default: the model's)
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None  # the side that is dropped (default: right)
    max_tokens_per_query: int | None = None  # this and the next keep the start of a text to score; 0 is all
    max_tokens_per_doc: int | None = None
    prompt_name: str | None = None  # chooses one of the model's prefixes for a text to embed, such as "query"
    instruction: str | None = None  # tells Qwen3-Reranker what makes a document relevant


class TextPair(NamedTuple):
    """Two texts that a classifier reads together, such as a premise and a hypothesis."""

    first: str
    second: str


class PoolingJob(NamedTuple):
    """The requests of one call. A text has one or, if it is longer than the context, one for each of its chunks."""

    config: PoolingConfig
    head: Head
    texts: list[list[RequestState]]
    params: PoolingParams
    num_queries: int = 0  # the first so many texts are queries, embedded on their own

    def outputs(self) -> Iterator[Floats]:
        """For each text, its embedding or its labels' scores. In the token tasks, each token has a row of them."""
        config, activate = self.config, self.params.use_activation
        if activate is None:
            activate = config.use_activation and config.problem_type != "regression"
        dimensions = self.params.dimensions or config.dimensions
        for text in self.texts:
            if not config.labels:
                yield self._embedding(text, dimensions, activate)
            else:
                [logits] = self._vectors(text)
                yield (
                    _probabilities(logits, config.problem_type == "multi_label_classification") if activate else logits
                )

    def scores(self) -> list[float]:
        """For each document, that of its best chunk: a reranker's own score, or else the cosine of two embeddings."""
        if not self.config.reranks:
            queries = itertools.cycle(self._embedding(text, None, True) for text in self.texts[: self.num_queries])
            pairs = zip(queries, self.texts[self.num_queries :])  # noqa: B905 (the queries repeat)
            return [float((_unit(self._vectors(document)) * query).sum(1).max()) for query, document in pairs]
        sigmoid = self.config.use_activation if self.params.use_activation is None else self.params.use_activation
        best = [float(self._vectors(document)[:, 0].max()) for document in self.texts]
        return [(1 + math.tanh(score / 2)) / 2 for score in best] if sigmoid else best

    def _embedding(self, chunks: list[RequestState], dimensions: int | None, normalize: bool) -> Floats:
        """As in vLLM, the mean of the chunks' embeddings, weighted by their lengths."""
        vectors = self._vectors(chunks)[..., :dimensions]
        vectors = _unit(vectors) if normalize else vectors
        if len(chunks) > 1:
            lengths = np.array([len(chunk.prompt.token_ids) for chunk in chunks], np.float32)
            vectors = np.average(vectors, axis=0, weights=lengths, keepdims=True)
            vectors = _unit(vectors) if normalize else vectors
        vector: Floats = vectors[0]
        return vector

    def _vectors(self, chunks: list[RequestState]) -> Floats:
        vectors = np.array([chunk.vector for chunk in chunks], np.float32)
        if not np.isfinite(vectors).all():
            raise EngineError("the model gave values that are not finite: try --dtype float32")
        for layer in self.head:
            vectors = np.array([layer(vector) for vector in vectors], np.float32)
        return vectors


class InputChunk(NamedTuple):
    token_ids: tuple[int, ...]
    second_segment: int | None = None


class Pooler:
    """Tokenizes the inputs of a pooling model. Thread-safe."""

    def __init__(
        self, config: PoolingConfig, tokenizer: Tokenizer, head: Head, *, vocabulary: int, context: int, width: int
    ) -> None:
        self.config, self.head, self._tokenizer = config, head, tokenizer
        self._vocabulary, self._context, self._width = vocabulary, context, width
        self._prompt = RerankerPrompt(tokenizer) if config.qwen3_prompt else None
        self.reranks = config.reranks

    def require_task(self, task: str | None) -> None:
        if task in (None, own := self.config.task):
            return
        if self.reranks:
            problem = "this model scores pairs of texts and has no embeddings: use score, rerank or classify"
        elif (task, own) == ("token_embed", "embed"):
            problem = """token_embed needs the model to be started with --pooler-config '{"task": "token_embed"}'"""
        else:
            problem = f"this model's task is {own}, not {str(task)[:50]}: {_USES[own]}, or name another model"
        raise UnsuitableModelError(problem, "model")

    def tokenize_inputs(
        self, inputs: Sequence[Any], params: PoolingParams, add_special_tokens: bool, chunked: bool
    ) -> list[list[InputChunk]]:
        """The chunks of each text, pair or list of token ids."""
        self._check(params)
        _check_count(inputs, "input")
        parts = (part for each in inputs for part in (each if isinstance(each, TextPair) else [each]))
        _check_size((require_text(part, "input") for part in parts if not isinstance(part, _LISTS)), "input")
        specials = self._tokenizer.single_special_tokens if add_special_tokens else SpecialTokens()
        prefix, embeds = self._prefix(params.prompt_name), self.config.task == "embed"
        chunked = embeds and (chunked or self.config.chunked)
        limit = (self.config.max_embed_len or MAX_PROMPT_TOKENS) if chunked else self._context

        def chunks(index: int, given: Any) -> list[InputChunk]:
            if isinstance(given, TextPair):
                return self._whole_pair(index, given, params)
            around, given = (specials, prefix + given) if isinstance(given, str) else (SpecialTokens(), given)
            ids = self._read(given, params, around, token_limit=limit)
            if len(ids) + around.length > limit:
                raise _too_long(index, limit, chunked, embeds)
            return self._split(ids, around)

        max_tokens = MAX_VALUES // self._width if self.config.type == "all" else MAX_PROMPT_TOKENS
        return _collect(itertools.starmap(chunks, enumerate(inputs)), "input", max_tokens)

    def tokenize_pairs(
        self, queries: object, documents: object, params: PoolingParams
    ) -> tuple[list[list[InputChunk]], int]:
        """The chunks of each pair or, for an embedding model, of each query and document; and the number of queries."""
        if not self.reranks and (task := self.config.task) != "embed":
            raise UnsuitableModelError(
                f"scores need a reranker or an embedding model: for this one, {_USES[task]}", "model"
            )
        self._check(params)
        if params.prompt_name is not None:
            raise InvalidRequestError("prompt_name is only for embeddings: add the prefix yourself", "prompt_name")
        query_texts, document_texts = _texts(queries, "queries"), _texts(documents, "documents")
        if len(query_texts) not in (1, len(document_texts)):
            raise InvalidRequestError(
                f"give one query, or one for each of the {len(document_texts)} documents", "queries"
            )
        _check_size([*query_texts, *document_texts], "documents")
        specials = self._tokenizer.single_special_tokens
        if self.reranks:
            specials, query_texts, document_texts = self._frame(query_texts, document_texts, params)
        # Lazily, so that no more is tokenized once a limit is passed.
        read = partial(self._read, params=params, specials=specials, paired=self.reranks)
        query_ids = (read(text, first=params.max_tokens_per_query) for text in query_texts)
        document_ids = (read(text, first=params.max_tokens_per_doc) for text in document_texts)
        if self.reranks:
            pairs = zip(itertools.cycle(query_ids), document_ids)
            return _collect((self._pair(*pair, params, specials) for pair in pairs), "documents"), 0
        texts = (self._split(ids, specials) for ids in itertools.chain(query_ids, document_ids))
        return _collect(texts, "documents"), len(query_texts)

    def _prefix(self, name: str | None) -> str:
        prompts = dict(self.config.prompts)
        if name is not None and require_text(name, "prompt_name") not in prompts:
            remedy = f"choose from {', '.join(prompts)}" if prompts else "it has none, so leave it out"
            raise InvalidRequestError(f"prompt_name is not one of the model's prompts: {remedy}", "prompt_name")
        return "" if name is None else prompts[name]

    def _frame(self, firsts: list[str], seconds: list[str], params: PoolingParams) -> FramedPairs:
        if self._prompt:
            return self._prompt.frame(firsts, seconds, params.instruction, self._context)
        return self._tokenizer.pair_special_tokens, firsts, seconds

    def _check(self, params: PoolingParams) -> None:
        if params.instruction is not None and not self._prompt:
            raise InvalidRequestError("instruction is not supported by this model: leave it out", "instruction")
        if params.dimensions is not None and self.config.labels:
            raise InvalidRequestError("dimensions is only for embeddings: leave it out", "dimensions")
        if params.dimensions is not None and not _is_count(params.dimensions, self._width):
            raise InvalidRequestError(f"dimensions must be from 1 to {self._width}", "dimensions")
        keep = params.truncate_prompt_tokens
        if keep is not None and keep != -1 and not _is_count(keep, self._context):
            raise InvalidRequestError(
                f"truncate_prompt_tokens must be -1, or from 1 to {self._context}, not {keep!r}",
                "truncate_prompt_tokens",
            )
        if params.truncation_side not in (None, "left", "right"):
            raise InvalidRequestError("truncation_side must be left or right", "truncation_side")
        for name in ("max_tokens_per_query", "max_tokens_per_doc"):
            if (limit := getattr(params, name)) not in (None, 0) and not _is_count(limit, math.inf):
                raise InvalidRequestError(f"{name} must be a number of tokens, or 0 for all, not {limit!r}", name)

    def _text_budget(self, params: PoolingParams, specials: SpecialTokens, paired: bool) -> int | None:
        """The tokens that truncation leaves for text."""
        if (keep := params.truncate_prompt_tokens) is None:
            return None
        keep = self._context if keep == -1 else keep
        if keep - specials.length < 1 + paired:
            raise InvalidRequestError(
                f"{keep} tokens leave no room for text beside the model's {specials.length} special ones: keep more",
                "truncate_prompt_tokens",
            )
        return keep - specials.length

    def _read(
        self,
        given: Any,
        params: PoolingParams,
        specials: SpecialTokens,
        first: int | None = None,
        token_limit: int = MAX_PROMPT_TOKENS,
        paired: bool = False,
    ) -> Ids:
        """The ids that truncation keeps of a text's `first` tokens. Past `token_limit`, the rest may be missing."""
        room, keep_end = self._text_budget(params, specials, paired), params.truncation_side == "left"
        if not isinstance(given, str):
            return require_token_ids(truncate(given, room, keep_end), self._vocabulary, "input")
        text = given.lower() if self.config.lower_case else given
        from_end = bool(room and keep_end and not first)
        if paired and self._prompt:
            ids = self._prompt.encode(text, first or room or token_limit, from_end)
        else:
            ids = self._tokenizer.encode(text, False, token_limit=first or room or token_limit, from_end=from_end)
        kept = truncate(ids, first or None, False)
        return kept if paired else truncate(kept, room, keep_end)  # a pair is truncated as a whole

    def _split(self, ids: Ids, specials: SpecialTokens) -> list[InputChunk]:
        size = max(self._context - specials.length, 1)
        return [InputChunk(specials.around(chunk)) for chunk in split_into_chunks(ids, size)]

    def _whole_pair(self, index: int, pair: TextPair, params: PoolingParams) -> list[InputChunk]:
        """Labels cannot be combined over chunks, so the pair must fit the context."""
        specials, [first], [second] = self._frame([pair.first], [pair.second], params)
        ids = [self._read(text, params, specials, token_limit=self._context, paired=True) for text in (first, second)]
        if params.truncate_prompt_tokens is None and sum(map(len, ids)) + specials.length > self._context:
            raise _too_long(index, self._context, chunked=False, embeds=False)
        return self._pair(ids[0], ids[1], params, specials)

    def _pair(self, query: Ids, document: Ids, params: PoolingParams, specials: SpecialTokens) -> list[InputChunk]:
        if room := self._text_budget(params, specials, True):
            query, document = truncate_pair(query, document, room, params.truncation_side == "left")
        size = self._context - specials.length - len(query)
        min_size = math.ceil(_MIN_DOCUMENT_SHARE * self._context)
        if size < min(len(document), min_size):
            raise InvalidRequestError(
                f"the query has {len(query)} tokens, which leaves too little of the model's {self._context} for a "
                f"document: shorten it, or set max_tokens_per_query to at most {len(query) + size - min_size}",
                "queries",
            )
        second = specials.second_segment(query)
        return [InputChunk(specials.around(query, chunk), second) for chunk in split_into_chunks(document, size)]


def _collect(
    texts: Iterable[list[InputChunk]], param: str, max_tokens: int = MAX_PROMPT_TOKENS
) -> list[list[InputChunk]]:
    """Consumes `texts` only until a limit is exceeded."""
    collected, count, tokens = [], 0, 0
    for index, chunks in enumerate(texts):
        if not chunks[0].token_ids:
            raise InvalidRequestError(f"input {index} has 0 tokens: give it some, or leave it out", param)
        count, tokens = count + len(chunks), tokens + sum(len(chunk.token_ids) for chunk in chunks)
        if count > MAX_CHOICES or tokens > max_tokens:
            raise InvalidRequestError(
                f"the texts make more than {MAX_CHOICES} chunks of the model's context, or more than "
                f"{max_tokens} tokens: split the request",
                param,
            )
        collected.append(chunks)
    return collected


def _is_count(value: object, limit: float) -> bool:
    return isinstance(value, Integral) and 1 <= int(value) <= limit


def _texts(given: object, param: str) -> list[str]:
    texts = list(given) if isinstance(given, _LISTS) else [given]
    _check_count(texts, param)
    return [require_text(text, param) for text in texts]


def _check_count(inputs: Sequence[Any], param: str) -> None:
    if not 0 < len(inputs) <= MAX_CHOICES:
        raise InvalidRequestError(f"{param} must hold from 1 to {MAX_CHOICES} texts, not {len(inputs)}", param)


def _too_long(index: int, limit: int, chunked: bool, embeds: bool) -> InvalidRequestError:
    flag = """--pooler-config '{"enable_chunked_processing": true}'"""
    reason = f"max_embed_len in --pooler-config is {limit}" if chunked else f"the model takes from 1 to {limit}"
    remedy = "" if chunked or not embeds else f", or start the server with {flag} to embed them in chunks"
    return InvalidRequestError(
        f"input {index} has more than {limit} tokens, but {reason}: shorten it, or set truncate_prompt_tokens to -1 to "
        f"keep the start of long ones{remedy}",
        "input",
    )


def _check_size(texts: Iterable[str], param: str) -> None:
    if sum(map(len, texts)) > MAX_CHARACTERS:
        raise InvalidRequestError(f"the texts have more than {MAX_CHARACTERS} characters: split the request", param)


def _probabilities(logits: Floats, independent: bool) -> Floats:
    """A sigmoid for each label if they are `independent` or there is only one, and otherwise a softmax."""
    if independent or logits.shape[-1] == 1:
        return np.asarray(np.exp(-np.logaddexp(0, -logits)), np.float32)
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True), np.float32)


def _unit(vectors: Floats) -> Floats:
    unit: Floats = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), np.float32(1e-12))
    return unit
