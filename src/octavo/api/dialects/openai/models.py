"""/v1/models."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from octavo.api.serving.catalog import Entry
from octavo.api.serving.service import Service
from octavo.api.web.errors import HttpError


async def list_models(service: Service, request: Request) -> Response:
    return JSONResponse({"object": "list", "data": _cards(service)})


async def show_model(service: Service, request: Request) -> Response:
    return JSONResponse(card_named(request.path_params["id"], _cards(service)))


def card_named(name: str, cards: list[dict[str, Any]]) -> dict[str, Any]:
    for card in cards:
        if card["id"] == name:
            return card
    raise HttpError(404, f"the model `{name[:200]}` does not exist: /v1/models lists those that do", "model")


def _cards(service: Service) -> list[dict[str, Any]]:
    service.check_ready()
    cards = []
    for entry in service.catalog.entries:
        card = {
            "object": "model",
            "created": service.created,
            "owned_by": "octavo",
            "root": entry.settings.model,
            "parent": None,
            **_facts(entry),
        }
        cards += [{"id": name} | card for name in entry.names]
        for name, adapter in entry.adapters.loaded.items():
            cards.append({"id": name} | card | {"root": adapter.path, "parent": entry.names[0]})
    return cards


def _facts(entry: Entry) -> dict[str, Any]:
    if model := entry.loaded:
        facts = model.intake.context, model.device.kind, model.device.precision, model.intake.defaults.sampling
    else:
        known = entry.describe()
        facts = known.context, known.device, known.precision, known.sampling_defaults
    return dict(zip(("max_model_len", "device", "precision", "sampling_defaults"), facts, strict=True))
