"""/embed and /predict of Hugging Face's Text Embeddings Inference (TEI). Its /rerank shares a path with Cohere's."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from octavo.core.batch import Floats
from octavo.core.errors import InvalidRequestError
from octavo.engine.input_processor import ProcessedInput
from octavo.engine.inputs import EmbeddingInput
from octavo.engine.pooling import PoolingParams, TextPair
from octavo.protocols.base import JSON, ApiCall, ApiProtocol, InferenceEndpoint, ParsedRequest
from octavo.protocols.errors import CODE_HEADER, HttpError, ascii_json, message_with_param
from octavo.protocols.pooling import TeiTruncation, as_batch
from octavo.protocols.writing import PoolingWriter


class TeiEmbedBody(TeiTruncation, kw_only=True):
    inputs: str | list[Any]
    model: str | None = None
    prompt_name: str | None = None
    normalize: bool = True
    dimensions: int | None = None


class TeiPredictBody(TeiTruncation, kw_only=True):
    """`inputs` is a text, a list of one or two texts, or a batch of such lists."""

    inputs: str | list[str | list[str]]
    model: str | None = None
    raw_scores: bool = False


def parse_embed(call: ApiCall) -> ParsedRequest:
    body = call.parse_body(TeiEmbedBody)
    params = body.truncated(PoolingParams(body.dimensions, body.normalize, prompt_name=body.prompt_name))
    source = EmbeddingInput(inputs=as_batch(body.inputs), params=params, chunked=body.truncate is None)
    return ParsedRequest(source, partial(PoolingWriter, call, _vectors))


def _vectors(processed: ProcessedInput) -> Iterable[Any]:
    return (vector.tolist() for vector in processed.embeddings())


def parse_predict(call: ApiCall) -> ParsedRequest:
    body = call.parse_body(TeiPredictBody)
    given = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    several = bool(given) and isinstance(given[0], list)

    def predictions(processed: ProcessedInput) -> Iterable[Any]:
        job = processed.pooling
        assert job
        ranked = map(partial(_best_first, job.config.labels), job.outputs())
        return ranked if several else next(ranked)

    params = body.truncated(PoolingParams(use_activation=not body.raw_scores))
    inputs = list(map(_text_or_pair, given if several else [given]))
    source = EmbeddingInput(inputs=inputs, task="classify", params=params)
    return ParsedRequest(source, partial(PoolingWriter, call, predictions))


def _text_or_pair(given: object) -> str | TextPair:
    match given:
        case [str(text)]:
            return text
        case [str(first), str(second)]:
            return TextPair(first, second)
    raise InvalidRequestError(
        'inputs must be a text, a pair of texts, or a batch such as [["a"], ["b", "c"]]', "inputs"
    )


def _best_first(labels: tuple[str, ...], scores: Floats) -> list[dict[str, Any]]:
    return [{"score": float(scores[index]), "label": labels[index]} for index in (-scores).argsort(kind="stable")]


def format_error(error: HttpError) -> dict[str, Any]:
    kind = "Overloaded" if error.status in (429, 503) else "Validation" if error.status < 500 else "Backend"
    return {"error": message_with_param(error), "error_type": kind}


def _invalid(error: InvalidRequestError) -> HttpError:
    """The remedy for a long text has another name in TEI's bodies."""
    return HttpError(
        422,
        str(error).replace("truncate_prompt_tokens to -1", "truncate to true"),
        error.param,
        {CODE_HEADER: error.code} if error.code else None,
    )


def _endpoint(**fields: Any) -> InferenceEndpoint:
    return InferenceEndpoint(
        response_types={JSON: list}, param_names={"input": "inputs"}, rewrite_error=_invalid, **fields
    )


PROTOCOL = ApiProtocol(
    endpoints=(
        _endpoint(
            path="/embed",
            summary="Embed texts, in TEI's format",
            body=TeiEmbedBody,
            parse=parse_embed,
            tasks=("embed",),
        ),
        _endpoint(
            path="/predict",
            summary="Classify texts or pairs, in TEI's format",
            body=TeiPredictBody,
            parse=parse_predict,
            tasks=("classify", "score"),
        ),
    ),
    error=format_error,
    stream_error=lambda failure: ascii_json(format_error(failure)),
)
