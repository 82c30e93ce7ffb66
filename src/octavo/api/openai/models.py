"""/v1/models."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from octavo.api.catalog import Entry
from octavo.api.service import Service


async def list_models(service: Service, request: Request) -> Response:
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
    return JSONResponse({"object": "list", "data": cards})


def _facts(entry: Entry) -> dict[str, Any]:
    if model := entry.loaded:
        facts = model.intake.context, model.device.kind, model.device.precision, model.intake.defaults.sampling
    else:
        known = entry.describe()
        facts = known.context, known.device, known.precision, known.sampling_defaults
    return dict(zip(("max_model_len", "device", "precision", "sampling_defaults"), facts, strict=True))
