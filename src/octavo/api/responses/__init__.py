"""OpenAI's Responses API."""

from octavo.api.dialect import JSON, Dialect, Generating, Plain
from octavo.api.errors import openai_error
from octavo.api.responses import routes
from octavo.api.responses.reply import broken_stream
from octavo.api.responses.schema import ResponsesBody

DIALECT = Dialect(
    endpoints=(
        Generating(
            path="/v1/responses",
            summary="Answer a conversation, or continue a stored one",
            body=ResponsesBody,
            answers={JSON: dict, "text/event-stream": dict},
            prepare=routes.prepare,
        ),
        Plain(path="/v1/responses/{id}", summary="Fetch a stored response", handle=routes.fetch),
        Plain(path="/v1/responses/{id}", summary="Forget a stored response", methods=("DELETE",), handle=routes.forget),
    ),
    error=openai_error,
    broken_stream=broken_stream,
    slow_fields=("tools", "text.format", "structured_outputs", "previous_response_id"),
)
