"""OpenAI's dialect, with vLLM's additions."""

from octavo.api.dialect import JSON, Dialect, Generating, Plain
from octavo.api.errors import openai_error
from octavo.api.openai import adapters, chat, completions, pooling, tokens
from octavo.api.openai.chat_schema import ChatBody
from octavo.api.openai.models import list_models
from octavo.api.openai.reply import broken_stream
from octavo.api.openai.schema import CompletionBody

_GENERATED = {JSON: dict, "text/event-stream": dict}

DIALECT = Dialect(
    endpoints=(
        Generating(
            path="/v1/completions",
            summary="Continue text or token ids",
            body=CompletionBody,
            answers=_GENERATED,
            prepare=completions.prepare,
        ),
        Generating(
            path="/v1/chat/completions",
            summary="Answer a conversation",
            body=ChatBody,
            answers=_GENERATED,
            prepare=chat.prepare,
        ),
        Generating(
            path="/v1/embeddings",
            summary="Turn texts into vectors",
            body=pooling.EmbeddingsBody,
            prepare=pooling.embeddings,
            writes=False,
        ),
        *(
            Generating(
                path=path, summary="Score pairs of texts", body=pooling.ScoreBody, prepare=pooling.score, writes=False
            )
            for path in ("/score", "/v1/score")
        ),
        *(
            Generating(
                path=path,
                summary="Order documents by a query",
                body=pooling.RerankBody,
                prepare=pooling.rerank,
                writes=False,
            )
            for path in ("/rerank", "/v1/rerank", "/v2/rerank")
        ),
        Plain(path="/v1/models", summary="List the served names", handle=list_models),
        *tokens.ENDPOINTS,
        *adapters.ENDPOINTS,
    ),
    error=openai_error,
    broken_stream=broken_stream,
    slow_fields=(
        *("tools", "response_format", "structured_outputs", "chat_template", "bad_words"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    ),
)
