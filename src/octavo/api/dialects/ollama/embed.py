"""/api/embed, and the older /api/embeddings."""

from typing import Any

from octavo.api.dialects.common.fields import renaming
from octavo.api.dialects.common.vectors import PooledReply
from octavo.api.dialects.ollama.options import OllamaBody
from octavo.api.dialects.ollama.reply import durations, name_as_asked
from octavo.api.serving.call import Call
from octavo.core.errors import InvalidRequestError
from octavo.engine.choice import Choice
from octavo.engine.pooling import PoolingParams


class OllamaEmbedBody(OllamaBody, kw_only=True):
    input: str | list[str] = ""
    truncate: bool = True
    dimensions: int | None = None


class OllamaEmbeddingsBody(OllamaBody, kw_only=True):
    prompt: str = ""


def embed(call: Call) -> PooledReply:
    body = call.read(OllamaEmbedBody, {"prompt": ("",)})
    params = PoolingParams(body.dimensions or None, True, -1 if body.truncate else None)
    choices = _choices(call, body.input, params, "truncate to true")
    body.keep_model(call)

    def results() -> dict[str, Any]:
        vectors = call.intake.pooler.embeddings(choices, params).tolist() if choices else []
        tokens = sum(len(choice.prompt.token_ids) for choice in choices)
        return {"model": name_as_asked(call), "embeddings": vectors, "prompt_eval_count": tokens} | durations(call)

    return PooledReply(choices, results)


@renaming({"input": "prompt"})
def embeddings(call: Call) -> PooledReply:
    body, params = call.read(OllamaEmbeddingsBody, {"input": ("", [])}), PoolingParams(use_activation=False)
    choices = _choices(call, body.prompt, params, "truncate to true in /api/embed")
    body.keep_model(call)
    return PooledReply(
        choices, lambda: {"embedding": call.intake.pooler.embeddings(choices, params)[0].tolist() if choices else []}
    )


def _choices(call: Call, texts: str | list[str], params: PoolingParams, remedy: str) -> list[Choice]:
    """With no text, the model is only loaded."""
    if not texts:
        return []
    try:
        return call.intake.pooler.to_embed([texts] if isinstance(texts, str) else texts, params)
    except InvalidRequestError as error:
        raise InvalidRequestError(str(error).replace("truncate_prompt_tokens to -1", remedy), error.param) from None
