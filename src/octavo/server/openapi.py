"""The OpenAPI document. Paths and methods come from the endpoints, and bodies from the types that parse them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
from starlette.routing import compile_path

from octavo import __version__
from octavo.protocols.base import FORM, JSON, Endpoint, InferenceEndpoint
from octavo.protocols.errors import ErrorFormatter, HttpError


def document(
    endpoints: Iterable[Endpoint], error_formatters: Mapping[str, ErrorFormatter], needs_key: Callable[[str], bool]
) -> dict[str, Any]:
    """`error_formatters` is keyed by path. For a stream, the schema describes one event."""
    components: dict[str, Any] = {}

    def content(types: dict[str, Any]) -> dict[str, Any]:
        schemas, named = msgspec.json.schema_components(types.values(), ref_template="#/components/schemas/{name}")
        components.update(named)
        return {"content": {media: {"schema": schema} for media, schema in zip(types, schemas, strict=True)}}

    def request_content(body: Any) -> dict[str, Any]:
        if not isinstance(body, tuple):
            return content({JSON: body})
        return {
            "content": {
                JSON: {"schema": {"anyOf": [content({JSON: each})["content"][JSON]["schema"] for each in body]}}
            }
        }

    paths: dict[str, dict[str, Any]] = {}
    for endpoint in endpoints:
        error = _schema_of(error_formatters[endpoint.path](HttpError(400, "")))
        failure = {"description": "An error", "content": {JSON: {"schema": error}}}
        responses = {"200": {"description": "Success"} | content(endpoint.response_types), "default": failure}
        operation: dict[str, Any] = {"summary": endpoint.summary, "responses": responses}
        _, path, parameters = compile_path(endpoint.path)
        if parameters:
            text = {"in": "path", "required": True, "schema": {"type": "string"}}
            operation["parameters"] = [{"name": name} | text for name in parameters]
        if endpoint.body:
            is_form = isinstance(endpoint, InferenceEndpoint) and endpoint.takes_audio
            body = content({FORM: endpoint.body}) if is_form else request_content(endpoint.body)
            operation["requestBody"] = {"required": True} | body
        if needs_key(endpoint.path):
            operation["security"] = [{"key": []}]
        paths.setdefault(path, {}).update({method.lower(): operation for method in endpoint.methods})
    return {
        "openapi": "3.1.0",
        "info": {"title": "octavo", "version": __version__},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _schema_of(error: object) -> dict[str, Any]:
    """Derived from an example error, so that it always matches what the protocol writes."""
    if isinstance(error, dict):
        properties = {name: _schema_of(value) for name, value in error.items()}
        return {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": ["string", "null"] if error is None else "integer" if isinstance(error, int) else "string"}
