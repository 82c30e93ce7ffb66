"""OpenAI's embeddings, vLLM's classify, pooling and score, and rerank with Cohere's body or TEI's."""

import base64
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from octavo.core.batch import Floats
from octavo.core.errors import InvalidRequestError
from octavo.engine.input_processor import ProcessedInput
from octavo.engine.inputs import EmbeddingInput, ScoreInput
from octavo.engine.pooling import PoolingParams
from octavo.models.config import PoolingTask
from octavo.protocols import large_json
from octavo.protocols.base import JSON, ApiCall, InferenceEndpoint, ParsedRequest, ResponseWriter
from octavo.protocols.writing import PoolingWriter

# Fields of vLLM's and Cohere's that would change the result, with the values that would not.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("cache_salt", "instruction", "chat_template_kwargs", "max_chunks_per_doc"), ()),
    **dict.fromkeys(("max_tokens_per_query", "max_tokens_per_doc"), (0,)),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "rank_fields": ([], ["text"]),
}


class _Body(msgspec.Struct, kw_only=True):
    model: str | None = None
    user: Any = None
    priority: int = 0
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    use_activation: bool | None = None
    normalize: bool | None = None  # its older name

    def params(self, **own: Any) -> PoolingParams:
        return PoolingParams(
            use_activation=self.normalize if self.use_activation is None else self.use_activation,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            **own,
        )


class ClassifyBody(_Body, kw_only=True):
    input: str | list[Any]
    add_special_tokens: bool = True

    def to_input(self, task: PoolingTask | None, **own: Any) -> EmbeddingInput:
        return EmbeddingInput(
            inputs=as_batch(self.input),
            task=task,
            params=self.params(**own),
            add_special_tokens=self.add_special_tokens,
            priority=self.priority,
        )


class EmbeddingsBody(ClassifyBody, kw_only=True):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None

    def encoded(self, values: Floats) -> object:
        if self.encoding_format == "base64":
            return base64.b64encode(values.astype("<f4").tobytes()).decode()
        return values.tolist() if values.ndim == 1 else msgspec.Raw(large_json.dumps(row.tolist() for row in values))


class PoolingBody(EmbeddingsBody, kw_only=True):
    task: PoolingTask | None = None


class TeiTruncation(msgspec.Struct, kw_only=True):
    """The fields that all of TEI's bodies have."""

    truncate: bool | None = None
    truncation_direction: Literal["left", "Left", "right", "Right"] = "right"

    def truncated(self, params: PoolingParams) -> PoolingParams:
        if not self.truncate:
            return params
        left = self.truncation_direction.lower() == "left"
        return replace(params, truncate_prompt_tokens=-1, truncation_side="left" if left else "right")


class _PairsBody(_Body, kw_only=True):
    max_tokens_per_query: int = 0  # 0 is all
    max_tokens_per_doc: int = 0
    instruction: str | None = None

    def to_input(self, queries: str | list[str], documents: str | list[str]) -> ScoreInput:
        params = self.params(
            max_tokens_per_query=self.max_tokens_per_query,
            max_tokens_per_doc=self.max_tokens_per_doc,
            instruction=self.instruction,
        )
        return ScoreInput(queries=queries, documents=documents, params=params, priority=self.priority)


class ScoreBody(_PairsBody, kw_only=True):
    """The fields after the first two are vLLM's other names for them."""

    queries: str | list[str] | None = None
    documents: str | list[str] | None = None
    text_1: str | list[str] | None = None
    text_2: str | list[str] | None = None
    data_1: str | list[str] | None = None
    data_2: str | list[str] | None = None
    items: str | list[str] | None = None

    def texts(self, *names: str) -> str | list[str]:
        given: list[str | list[str]] = [texts for name in names if (texts := getattr(self, name)) is not None]
        if len(given) != 1:
            raise InvalidRequestError(f"give exactly one of {', '.join(names)}", names[0])
        return given[0]


class RerankDocument(msgspec.Struct):
    text: str


class RerankBody(_PairsBody, kw_only=True):
    query: str
    documents: list[str | RerankDocument]
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0  # 0 is all
    return_documents: bool = True


class TeiRerankBody(TeiTruncation, kw_only=True):
    query: str
    texts: list[str]
    model: str | None = None
    raw_scores: bool = False
    return_text: bool = False
    instruction: str | None = None


_Schema = TypeVar("_Schema", bound=_Body)
_Results = Callable[[ProcessedInput], dict[str, Any]]


def as_batch(given: str | list[Any]) -> list[Any]:
    """A list of token ids is one input."""
    return given if isinstance(given, list) and not (given and isinstance(given[0], int)) else [given]


def parse_embeddings(call: ApiCall) -> ParsedRequest:
    body = _parse_body(call, EmbeddingsBody)
    source = body.to_input("embed", dimensions=body.dimensions, prompt_name=body.prompt_name)

    def entry(index: int, vector: Floats) -> dict[str, Any]:
        return {"index": index, "object": "embedding", "embedding": body.encoded(vector)}

    def results(processed: ProcessedInput) -> dict[str, Any]:
        return {"data": starmap(entry, enumerate(processed.embeddings()))}

    return ParsedRequest(source, _writer(call, "embd-", results))


def parse_classify(call: ApiCall) -> ParsedRequest:
    def entries(processed: ProcessedInput) -> Iterator[dict[str, Any]]:
        job = processed.pooling
        assert job
        for index, probs in enumerate(job.outputs()):
            label = job.config.labels[probs.argmax()]
            yield {"index": index, "label": label, "probs": probs.tolist(), "num_classes": len(probs)}

    source = _parse_body(call, ClassifyBody).to_input("classify")
    return ParsedRequest(source, _writer(call, "classify-", lambda processed: {"data": entries(processed)}))


def parse_pooling(call: ApiCall) -> ParsedRequest:
    body = _parse_body(call, PoolingBody)

    def entries(processed: ProcessedInput) -> Iterator[dict[str, Any]]:
        job = processed.pooling
        assert job
        for index, (text, values) in enumerate(zip(job.texts, job.outputs(), strict=True)):
            entry = {"index": index, "object": "pooling", "data": body.encoded(values)}
            if job.config.task == "token_classify":  # vLLM has neither
                entry["tokens"] = list(map(call.model.tokenizer.backend.id_to_token, text[0].prompt.token_ids))
                entry["labels"] = [job.config.labels[best] for best in values.argmax(1)]
            yield entry

    source = body.to_input(body.task, dimensions=body.dimensions, prompt_name=body.prompt_name)
    return ParsedRequest(source, _writer(call, "pool-", lambda processed: {"data": entries(processed)}))


def parse_score(call: ApiCall) -> ParsedRequest:
    body = _parse_body(call, ScoreBody)
    documents = body.texts("documents", "text_2", "data_2", "items")
    source = body.to_input(body.texts("queries", "text_1", "data_1"), documents)

    def results(processed: ProcessedInput) -> dict[str, Any]:
        scores = enumerate(processed.scores())
        return {"data": [{"index": index, "object": "score", "score": score} for index, score in scores]}

    return ParsedRequest(source, _writer(call, "score-", results))


def _best_first(processed: ProcessedInput) -> list[tuple[int, float]]:
    return sorted(enumerate(processed.scores()), key=lambda scored: -scored[1])


def _parse_tei_rerank(call: ApiCall) -> ParsedRequest:
    body = call.parse_body(TeiRerankBody)
    params = body.truncated(PoolingParams(use_activation=not body.raw_scores, instruction=body.instruction))

    def ranks(processed: ProcessedInput) -> Iterator[dict[str, Any]]:
        for index, score in _best_first(processed):
            yield {"index": index, **({"text": body.texts[index]} if body.return_text else {}), "score": score}

    source = ScoreInput(queries=body.query, documents=body.texts, params=params)
    return ParsedRequest(source, partial(PoolingWriter, call, ranks))


def parse_rerank(call: ApiCall, *, also_tei: bool) -> ParsedRequest:
    if also_tei and "texts" in call.ctx.fields and "documents" not in call.ctx.fields:
        return _parse_tei_rerank(call)
    body = _parse_body(call, RerankBody)
    texts = [each if isinstance(each, str) else each.text for each in body.documents]

    def entry(index: int, score: float) -> dict[str, Any]:
        document = {"document": {"text": texts[index]}} if body.return_documents else {}
        return {"index": index, **document, "relevance_score": score}

    def results(processed: ProcessedInput) -> dict[str, Any]:
        return {"results": starmap(entry, _best_first(processed)[: body.top_n or None])}

    return ParsedRequest(body.to_input(body.query, texts), _writer(call, "rerank-", results))


def _parse_body(call: ApiCall, schema: type[_Schema]) -> _Schema:
    if "messages" in call.ctx.fields:
        raise InvalidRequestError("messages is not supported on this route: give the texts as input", "messages")
    return call.parse_body(schema, _UNSUPPORTED)


def _writer(call: ApiCall, id_prefix: str, results: _Results) -> Callable[[ProcessedInput], ResponseWriter]:
    def response(processed: ProcessedInput) -> dict[str, Any]:
        id, tokens = id_prefix + (call.ctx.label or call.ctx.id), processed.num_prompt_tokens
        envelope = {"id": id, "object": "list", "created": call.created, "model": call.model_name}
        return envelope | results(processed) | {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}}

    return partial(PoolingWriter, call, response)


ENDPOINTS = (
    InferenceEndpoint(
        path="/v1/embeddings", summary="Embed texts", body=EmbeddingsBody, parse=parse_embeddings, tasks=("embed",)
    ),
    InferenceEndpoint(
        path="/classify", summary="Classify texts", body=ClassifyBody, parse=parse_classify, tasks=("classify", "score")
    ),
    InferenceEndpoint(
        path="/pooling",
        summary="Get a pooling model's output for each text, or for each token",
        body=PoolingBody,
        parse=parse_pooling,
        tasks=("token_classify", "token_embed", "classify", "embed", "score"),
    ),
    *(
        InferenceEndpoint(
            path=path, summary="Score pairs of texts", body=ScoreBody, parse=parse_score, tasks=("score", "embed")
        )
        for path in ("/score", "/v1/score")
    ),
    *(
        InferenceEndpoint(
            path=path,
            summary="Rank documents by their relevance to a query",
            body=(RerankBody, TeiRerankBody) if also_tei else RerankBody,
            response_types={JSON: dict | list if also_tei else dict},
            parse=partial(parse_rerank, also_tei=also_tei),
            tasks=("score", "embed"),
            param_names={"queries": "query"},
        )
        for path, also_tei in (("/rerank", True), ("/v1/rerank", False), ("/v2/rerank", False))
    ),
)
