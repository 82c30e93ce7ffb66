"""/v1/embeddings, /v1/score and /v1/rerank."""

import base64
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from octavo.api.dialects.common.vectors import PooledReply
from octavo.api.serving.call import Call
from octavo.core.errors import InvalidRequestError
from octavo.engine.choice import Choice
from octavo.engine.pooling import PoolingParams

# Fields of vLLM's that would change the result, with the values that would not.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("cache_salt", "instruction", "chat_template_kwargs"), ()),
    **dict.fromkeys(("max_tokens_per_query", "max_tokens_per_doc"), (0,)),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "truncation_side": ("right",),
}


class _Body(msgspec.Struct, kw_only=True):
    model: str | None = None
    user: Any = None
    priority: int = 0
    truncate_prompt_tokens: int | None = None
    use_activation: bool | None = None
    normalize: bool | None = None  # its older name

    def params(self, dimensions: int | None = None) -> PoolingParams:
        activation = self.normalize if self.use_activation is None else self.use_activation
        return PoolingParams(dimensions, activation, self.truncate_prompt_tokens)

    def ranked(self, call: Call, choices: list[Choice]) -> list[Choice]:
        call.intake.prioritize(choices, self.priority)
        return choices


class EmbeddingsBody(_Body, kw_only=True):
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    add_special_tokens: bool = True


class ScoreBody(_Body, kw_only=True):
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


class RerankBody(_Body, kw_only=True):
    query: str
    documents: list[str]
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0  # 0 is all


def _reply(call: Call, id_prefix: str, choices: list[Choice], results: Callable[[], dict[str, Any]]) -> PooledReply:
    def whole() -> dict[str, Any]:
        tokens = sum(len(choice.prompt.token_ids) for choice in choices)
        id = id_prefix + (call.ticket.label or call.ticket.id)
        head = {"id": id, "object": "list", "created": call.created, "model": call.name}
        return head | results() | {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}}

    return PooledReply(choices, whole)


_Kind = TypeVar("_Kind", bound=_Body)


def _parse(call: Call, kind: type[_Kind]) -> _Kind:
    if "messages" in call.fields:
        raise InvalidRequestError("messages is not supported on this route: give the texts as input", "messages")
    return call.read(kind, _UNSUPPORTED)


def embeddings(call: Call) -> PooledReply:
    body, pooler = _parse(call, EmbeddingsBody), call.intake.pooler
    several = isinstance(body.input, list) and not (body.input and isinstance(body.input[0], int))
    params = body.params(body.dimensions)
    choices = pooler.to_embed(body.input if several else [body.input], params, body.add_special_tokens)

    def results() -> dict[str, Any]:
        vectors = pooler.embeddings(choices, params).astype("<f4")
        packed = body.encoding_format == "base64"
        written = [base64.b64encode(vector.tobytes()).decode() for vector in vectors] if packed else vectors.tolist()
        return {
            "data": [{"index": index, "object": "embedding", "embedding": each} for index, each in enumerate(written)]
        }

    return _reply(call, "embd-", body.ranked(call, choices), results)


def score(call: Call) -> PooledReply:
    body, pooler = _parse(call, ScoreBody), call.intake.pooler
    documents = body.texts("documents", "text_2", "data_2", "items")
    choices = pooler.to_score(body.texts("queries", "text_1", "data_1"), documents, body.params())

    def results() -> dict[str, Any]:
        scores = pooler.scores(choices, len(documents) if isinstance(documents, list) else 1, body.params())
        return {"data": [{"index": index, "object": "score", "score": each} for index, each in enumerate(scores)]}

    return _reply(call, "score-", body.ranked(call, choices), results)


def rerank(call: Call) -> PooledReply:
    body, pooler = _parse(call, RerankBody), call.intake.pooler
    choices = pooler.to_score(body.query, body.documents, body.params())

    def results() -> dict[str, Any]:
        scores = pooler.scores(choices, len(body.documents), body.params())
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
        return {
            "results": [
                {"index": i, "document": {"text": body.documents[i]}, "relevance_score": scores[i]} for i in best
            ]
        }

    return _reply(call, "rerank-", body.ranked(call, choices), results)
