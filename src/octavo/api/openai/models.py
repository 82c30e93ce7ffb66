"""/v1/models."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from octavo.api.service import Service


async def list_models(service: Service, request: Request) -> Response:
    service.check_ready()
    cards = []
    for entry in service.catalog.entries:
        model = entry.ready()
        card = {
            "object": "model",
            "created": service.created,
            "owned_by": "octavo",
            "root": entry.settings.model,
            "parent": None,
            "max_model_len": model.intake.context,
            "device": model.device.kind,
            "precision": model.device.precision,
            "sampling_defaults": model.intake.defaults.sampling,
        }
        cards += [{"id": name} | card for name in entry.names]
        for name, adapter in model.intake.adapters.loaded.items():
            cards.append({"id": name} | card | {"root": adapter.path, "parent": entry.names[0]})
    return JSONResponse({"object": "list", "data": cards})
