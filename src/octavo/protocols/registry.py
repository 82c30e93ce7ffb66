"""The protocols that octavo serves, and the routes of other servers that it does not."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from octavo.protocols import anthropic, ollama, openai, responses, tei, tgi
from octavo.protocols.errors import ERROR_FORMATTER, HttpError

# Ollama has GET / and TGI has POST /. Errors there take the later format, which the clients of both can read.
PROTOCOLS = (openai.PROTOCOL, responses.PROTOCOL, anthropic.PROTOCOL, ollama.PROTOCOL, tgi.PROTOCOL, tei.PROTOCOL)

_UNSUPPORTED_ROUTES = {
    "speech synthesis or realtime": "/v1/audio/speech /v1/realtime",
    "image": "/v1/images/generations /v1/images/edits",
    "further Responses": """
        /v1/responses/input_tokens /v1/responses/compact /v1/responses/{id}/cancel /v1/responses/{id}/input_items
    """,
    "model-making": "/api/create /api/copy /api/push /api/blobs/{digest}",
    "development": """
        /reset_prefix_cache /reset_mm_cache /reset_encoder_cache /sleep /wake_up /is_sleeping /release_kv_cache_memory
        /collective_rpc /server_info /pause /resume /is_paused /abort_requests /get_world_size /update_weights
        /start_profile /stop_profile
    """,
}


def unsupported_routes() -> list[Route]:
    """These answer 501 rather than 404, so that nobody looks for a typo."""
    return [_not_implemented(path, kind) for kind, paths in _UNSUPPORTED_ROUTES.items() for path in paths.split()]


def _not_implemented(path: str, kind: str) -> Route:
    async def reject(request: Request) -> Response:
        if path.startswith("/api/"):
            request.scope[ERROR_FORMATTER] = ollama.PROTOCOL.error
        raise HttpError(501, f"{path} is not supported: octavo has no {kind} routes. /openapi.json lists those it has")

    return Route(path, reject, methods=["GET", "POST", "DELETE"])
