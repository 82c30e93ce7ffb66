"""The protocols' routes that read or change the server's state: its models, LoRA adapters and stored responses.

None of them loads a model.
"""

import asyncio
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from octavo import __version__
from octavo.core.errors import InvalidRequestError
from octavo.engine.sampling_params import MAX_STOP_STRINGS
from octavo.engine.startup import ModelInfo
from octavo.protocols import ollama, openai, responses, tgi
from octavo.protocols.base import JSON, ApiProtocol, HttpEndpoint
from octavo.protocols.body import convert, parse_object, read_body, read_fields, unread_names
from octavo.protocols.errors import HttpError
from octavo.protocols.ollama_writer import timestamp
from octavo.protocols.openai import find_model_card
from octavo.protocols.parsing import reject_unless
from octavo.protocols.tgi import MAX_BEST_OF
from octavo.server.auth import require_model, tenant_of
from octavo.server.base import BaseServer
from octavo.server.model_manager import ModelEntry, ModelRegistry
from octavo.server.model_server import ModelServer
from octavo.server.pull_routes import PULL_ENDPOINTS
from octavo.text.reasoning_parsers import detect_reasoning_parser


class _ModelName(PathConvertor):
    regex = ".+"  # a name may hold slashes but is never empty, so that /v1/models/ redirects to the list


register_url_convertor("model_name", _ModelName())


async def _list_models(server: ModelServer, request: Request) -> Response:
    await server.refresh_models()
    aliases = not server.pulled or tenant_of(request.scope).models is not None  # its list may hold only an alias
    return JSONResponse({"object": "list", "data": _allowed(request, _openai_cards(server, aliases=aliases), "id")})


async def _show_model(server: ModelServer, request: Request) -> Response:
    await server.refresh_models()
    cards = _allowed(request, _openai_cards(server, aliases=True), "id")
    return JSONResponse(find_model_card(request.path_params["id"], cards))


def _openai_cards(server: ModelServer, *, aliases: bool) -> list[dict[str, Any]]:
    server.check_ready()
    cards = []
    for entry in server.model_registry.entries:
        card = {
            "object": "model",
            "created": server.created,
            "owned_by": "octavo",
            "root": entry.settings.model,
            "parent": None,
            **_openai_details(entry),
        }
        cards += [{"id": name} | card for name in entry.names[: None if aliases else 1]]
        for name, adapter in entry.adapters.loaded.items():
            cards.append({"id": name} | card | {"root": adapter.path, "parent": entry.names[0]})
    return cards


def _allowed(request: Request, cards: list[dict[str, Any]], name_field: str) -> list[dict[str, Any]]:
    tenant = tenant_of(request.scope)
    return [card for card in cards if tenant.may_use(card[name_field])]


def _openai_details(entry: ModelEntry) -> dict[str, Any]:
    device: str
    if model := entry.loaded:
        device, precision = model.device.kind, model.device.precision
    else:
        info = entry.describe()
        device, precision = info.device, info.precision
    return {
        "max_model_len": entry.input_processor.context,
        "max_images": images.max_images if (images := entry.input_processor.images) else 0,
        "device": device,
        "precision": precision,
        "sampling_defaults": entry.input_processor.defaults.sampling,
    }


_MAX_LORA_BODY_BYTES = 1 << 16
_LORA_NAMES_LOCK = threading.Lock()  # adapter names are unique across all models
_Name = Annotated[str, msgspec.Meta(pattern=r"^[^\x00-\x1f\x7f]{1,200}\Z")]


class LoadBody(msgspec.Struct, kw_only=True):
    lora_name: _Name
    lora_path: Annotated[str, msgspec.Meta(min_length=1)]
    load_inplace: bool = False
    base_model_name: str | None = None  # by default, the first model that takes adapters


class UnloadBody(msgspec.Struct, kw_only=True):
    lora_name: _Name


def _load_lora(server: ModelServer, body: LoadBody) -> str:
    model_registry = server.model_registry
    if any(body.lora_name in entry.names for entry in model_registry.entries):
        raise InvalidRequestError("lora_name is a name of the model itself: choose another", "lora_name")
    root = Path(os.path.realpath(os.path.expanduser(server.settings.lora_dir or "")))
    folder = Path(os.path.realpath(root / body.lora_path)) if body.lora_path.isprintable() else root.parent
    # The same error for both cases, so that callers learn nothing about paths outside it.
    if not (folder.is_relative_to(root) and os.path.isdir(folder)):
        raise HttpError(404, "lora_path is not a folder inside --lora-dir: copy the adapter there", "lora_path")
    model_registry.check_health()
    with _LORA_NAMES_LOCK:
        _base_for(model_registry, body).adapters.load(body.lora_name, str(folder), replace=body.load_inplace)
    return f"Success: LoRA adapter '{body.lora_name}' added successfully."


def _base_for(model_registry: ModelRegistry, body: LoadBody) -> ModelEntry:
    owner = next((entry for entry in model_registry.entries if body.lora_name in entry.adapters.loaded), None)
    if not body.base_model_name or len(model_registry.entries) == 1:
        return owner or next(entry for entry in model_registry.entries if entry.settings.enable_lora)
    base = model_registry.find(body.base_model_name)
    if not base.settings.enable_lora:
        raise InvalidRequestError(f"{base.names[0]} takes no adapters: name one with --enable-lora", "base_model_name")
    if owner and owner is not base:
        raise InvalidRequestError(f"{owner.names[0]} has an adapter of that name: choose another", "lora_name")
    return base


def _unload_lora(server: ModelServer, body: UnloadBody) -> str:
    server.model_registry.check_health()
    if not any(entry.adapters.unload(body.lora_name) for entry in server.model_registry.entries):
        raise HttpError(404, f"no adapter is named {body.lora_name!r}: /v1/models lists those loaded", "lora_name")
    return f"Success: LoRA adapter '{body.lora_name}' removed successfully."


_Body = TypeVar("_Body", LoadBody, UnloadBody)


def _lora_endpoint(
    path: str, summary: str, kind: type[_Body], act: Callable[[ModelServer, _Body], str]
) -> HttpEndpoint:
    async def handle(server: ModelServer, request: Request) -> Response:
        if not server.settings.lora_dir:
            raise HttpError(404, f"{path} is off: start the server with --enable-lora and --lora-dir FOLDER")
        fields = parse_object(await read_body(request, _MAX_LORA_BODY_BYTES))
        body = convert(fields, kind)
        server.unknown_fields.note(unread_names(fields, body))
        return PlainTextResponse(await asyncio.to_thread(act, server, body))

    return HttpEndpoint(
        path=path, summary=summary, body=kind, response_types={"text/plain": str}, methods=("POST",), handle=handle
    )


async def _get_response(server: ModelServer, request: Request) -> Response:
    reject_unless(request.query_params.get("stream"), ("false",), "stream")
    tenant, id = tenant_of(request.scope), request.path_params["id"]
    stored = await asyncio.to_thread(server.response_store.get, tenant.owner, id, since=tenant.since)
    return Response(stored.response, media_type=JSON)


async def _delete_response(server: ModelServer, request: Request) -> Response:
    tenant, id = tenant_of(request.scope), request.path_params["id"]
    await asyncio.to_thread(server.response_store.get, tenant.owner, id, since=tenant.since, remove=True)
    return JSONResponse({"id": id, "object": "response", "deleted": True})


# Clients compare this with the releases of Ollama that brought tools, formats and thinking.
_OLLAMA_VERSION = "0.12.0"
_NEVER = "2262-01-01T00:00:00Z"  # within what Go can count in nanoseconds
_OPTIONS = {"repetition_penalty": "repeat_penalty"}


class OllamaModelBody(msgspec.Struct, kw_only=True):
    model: str | None = None
    name: str | None = None  # its older name
    verbose: bool = False


async def _probe(server: ModelServer, request: Request) -> Response:
    server.check_ready()
    return PlainTextResponse("Ollama is running")  # clients look for these words


async def _version(server: ModelServer, request: Request) -> Response:
    return JSONResponse({"version": _OLLAMA_VERSION, "octavo": __version__})


async def _tags(server: ModelServer, request: Request) -> Response:
    server.check_ready()
    await server.refresh_models()
    cards = []
    for entry in server.model_registry.entries:
        info = await asyncio.to_thread(entry.describe)
        hides_aliases = entry.config.has_aliases and tenant_of(request.scope).models is None
        names = entry.names[:1] if hides_aliases else entry.names
        modified = {"modified_at": timestamp(info.modified)}
        cards += [_ollama_card(name, entry, info) | modified for name in (*names, *entry.adapters.loaded)]
    return JSONResponse({"models": _allowed(request, cards, "name")})


async def _ps(server: ModelServer, request: Request) -> Response:
    server.check_ready()
    cards = []
    for entry in server.model_registry.entries:
        if entry.loaded:
            info = await asyncio.to_thread(entry.describe)
            expires = _NEVER if entry.expires is None else timestamp(entry.expires)
            state = {
                "size_vram": info.bytes if info.device == "cuda" else 0,
                "context_length": info.context,
            }
            cards.append(_ollama_card(entry.names[0], entry, info) | state | {"expires_at": expires})
    return JSONResponse({"models": _allowed(request, cards, "name")})


async def _show(server: ModelServer, request: Request) -> Response:
    entry = await _requested_model(server, request)
    info = await asyncio.to_thread(entry.describe)
    config, family = info.config, info.family
    shape = {
        "context_length": info.context,
        "embedding_length": config.hidden_size,
        "block_count": len(config.layers),
    }
    general = {"general.architecture": family, "general.parameter_count": info.parameters}
    defaults = info.sampling_defaults.items() if info.generates else ()
    return JSONResponse(
        {
            "modelfile": "",
            "license": "",
            "template": info.chat_template or "",
            "parameters": "\n".join(f"{_OPTIONS.get(name, name)} {value}" for name, value in defaults),
            "details": _ollama_details(entry, info),
            "model_info": general | {f"{family}.{key}": value for key, value in shape.items()},
            "capabilities": _capabilities(entry, info),
            "modified_at": timestamp(info.modified),
        }
    )


async def _requested_model(server: ModelServer, request: Request) -> ModelEntry:
    server.check_ready()
    fields = await read_fields(await read_body(request, server.settings.max_body_bytes, needs_json_type=False))
    body = convert(fields, OllamaModelBody)
    require_model(tenant_of(request.scope), body.model or body.name)
    await server.refresh_model(body.model or body.name)
    return server.model_registry.find(body.model or body.name)


def _ollama_card(name: str, entry: ModelEntry, info: ModelInfo) -> dict[str, Any]:
    """The digest tells models apart. It is not a checksum of their weights."""
    identity = ascii((entry.settings.model, info.parameters, info.precision, info.modified))
    digest = hashlib.sha256(identity.encode()).hexdigest()
    return {
        "name": name,
        "model": name,
        "size": info.bytes,
        "digest": digest,
        "details": _ollama_details(entry, info),
    }


def _ollama_details(entry: ModelEntry, info: ModelInfo) -> dict[str, Any]:
    count, quantization = info.parameters, info.config.quantization
    return {
        "parent_model": "",
        "format": "gguf" if quantization and quantization.method == "gguf" else "safetensors",
        "family": info.family,
        "families": [info.family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": info.precision.partition(" weights")[0],
    }


def _capabilities(entry: ModelEntry, info: ModelInfo) -> list[str]:
    if not info.generates:
        return ["embedding"]
    if entry.input_processor.task == "transcribe":
        return ["audio"]
    template, settings = info.chat_template, entry.settings
    supported = {
        "completion": True,
        "vision": entry.input_processor.images,
        "tools": template and settings.enable_auto_tool_choice,
        "insert": entry.input_processor.infill,
        "thinking": template and (settings.reasoning_parser or detect_reasoning_parser(template)),
    }
    return [capability for capability, has in supported.items() if has]


def _queue_size(server: BaseServer) -> dict[str, int]:
    return {"max_concurrent_requests": server.admission.limits.max_num_queued_reqs}


async def _tgi_info(server: ModelServer, request: Request) -> Response:
    server.check_ready()
    entry = server.model_registry.first_for_tasks("generate")
    info = await asyncio.to_thread(entry.describe)
    return JSONResponse(
        {
            "model_id": entry.names[0],
            "model_sha": None,
            "model_pipeline_tag": "text-generation" if info.generates else "feature-extraction",
            "max_best_of": MAX_BEST_OF,
            "max_stop_sequences": MAX_STOP_STRINGS,
            "max_input_tokens": info.context - 1,
            "max_total_tokens": info.context,
            "validation_workers": 1,
            "max_client_batch_size": 1,
            "router": "octavo",
            "version": __version__,
            "sha": None,
            "docker_label": None,
        }
    )


# The endpoints that each protocol has in addition to its own.
MODEL_ENDPOINTS: dict[ApiProtocol, tuple[HttpEndpoint, ...]] = {
    openai.PROTOCOL: (
        HttpEndpoint(path="/v1/models", summary="List the served names", handle=_list_models),
        HttpEndpoint(path="/v1/models/{id:model_name}", summary="Describe one of them", handle=_show_model),
        _lora_endpoint("/v1/load_lora_adapter", "Load an adapter from inside --lora-dir", LoadBody, _load_lora),
        _lora_endpoint("/v1/unload_lora_adapter", "Unload an adapter", UnloadBody, _unload_lora),
    ),
    responses.PROTOCOL: (
        HttpEndpoint(path="/v1/responses/{id}", summary="Get a stored response", handle=_get_response),
        HttpEndpoint(
            path="/v1/responses/{id}",
            summary="Delete a stored response",
            methods=("DELETE",),
            handle=_delete_response,
        ),
    ),
    ollama.PROTOCOL: (
        HttpEndpoint(
            path="/", summary="Answer the probe of Ollama's clients", response_types={"text/plain": str}, handle=_probe
        ),
        HttpEndpoint(
            path="/api/version", summary="The level of Ollama's API, and the server's version", handle=_version
        ),
        HttpEndpoint(path="/api/tags", summary="List the served names", handle=_tags),
        HttpEndpoint(path="/api/ps", summary="List the models that are loaded", handle=_ps),
        HttpEndpoint(
            path="/api/show", summary="Describe a model", body=OllamaModelBody, methods=("POST",), handle=_show
        ),
        *PULL_ENDPOINTS,
    ),
    tgi.PROTOCOL: (
        HttpEndpoint(
            path="/info",
            summary="Describe the first model and its limits",
            handle=_tgi_info,
            own_fields=_queue_size,
        ),
    ),
}
