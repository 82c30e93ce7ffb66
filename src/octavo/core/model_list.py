"""The settings of a server that has several models."""

from dataclasses import dataclass

from octavo.core.settings import setting, validate

MOST_MODELS = 256


@dataclass(frozen=True, kw_only=True)
class ModelListSettings:
    models: tuple[str, ...] = setting(
        (),
        "several models, loaded as they are asked for; each is a name, or JSON with `model` and flags of its own",
        group="models",
    )
    memory_budget: int | None = setting(
        None,
        "most memory for the weights, work space and KV of all loaded models (default: by --gpu-memory-utilization)",
        size=True,
        least=1,
    )

    def __post_init__(self) -> None:
        validate(self)
