"""Anthropic's Messages API."""

from octavo.api.anthropic import messages
from octavo.api.anthropic.reply import broken_stream, error_shape
from octavo.api.dialect import JSON, Asking, Dialect, Generating

DIALECT = Dialect(
    endpoints=(
        Generating(
            path="/v1/messages",
            summary="Answer a conversation, in Anthropic's dialect",
            body=messages.MessagesBody,
            answers={JSON: dict, "text/event-stream": dict},
            prepare=messages.prepare,
        ),
        Asking(
            path="/v1/messages/count_tokens",
            summary="Count the tokens of a conversation",
            body=messages.CountTokensBody,
            answers={JSON: dict[str, int]},
            answer=messages.count_tokens,
        ),
    ),
    error=error_shape,
    broken_stream=broken_stream,
    slow_fields=("tools", "output_config.format", "output_format", "structured_outputs"),
)
