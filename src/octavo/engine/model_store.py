"""Pulls and removes models, for the commands and for Ollama's routes. A pull first checks that the model can run."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from octavo.backends.capacity import int4_advice
from octavo.config.settings import EngineSettings
from octavo.core.errors import StartupError
from octavo.core.io_utils import format_size
from octavo.distributed.devices import choose_device
from octavo.distributed.loading import estimate_memory
from octavo.engine.memory_budget import DeviceMemory
from octavo.loader import open_checkpoint
from octavo.loader.checkpoint import has_model_files
from octavo.loader.hub import DownloadOptions, download_any
from octavo.loader.hub_cache import remove_model
from octavo.loader.hub_names import HubName, parse_hub_name
from octavo.loader.speculation import drafter_settings

logger = logging.getLogger(__name__)


def require_hub_name(model: str) -> HubName:
    """Ollama's own names, such as llama3.2:1b, have a tag but no owner."""
    if (name := parse_hub_name(model)) is None or (name.tag and "/" not in name.repository):
        raise StartupError(
            f"{model[:200]} is not a Hugging Face name: write owner/model, or owner/model:Q4_K_M for a GGUF file"
        )
    return name


def pull(
    settings: EngineSettings,
    must_fit: Literal["as set", "at 4 bits", "no"],
    *,
    command: str = "serve",
    memory_budget: int | None = None,
    on_progress: Callable[[int, int], object] | None = None,
) -> None:
    """Download `settings.model`, or update it. `command` is the subcommand that an error about memory suggests."""

    def check_memory(folder: Path | None, stored_bytes: int) -> None:
        chosen = replace(settings, device=choose_device(settings.device))
        allowed = DeviceMemory.of(chosen.device).budget(memory_budget, settings.gpu_memory_utilization)
        if (needed := _memory_needed(chosen, folder, stored_bytes)) <= allowed:
            return
        at_4_bits = _memory_needed(replace(chosen, quantization="int4"), folder, stored_bytes)
        problem = f"{settings.model} needs {format_size(needed)} of memory, but {format_size(allowed)} can be used here"
        if at_4_bits <= allowed:
            problem += f": {int4_advice(settings.model, at_4_bits, allowed, command)}"
        else:
            problem += ": choose a smaller model or quantization. `octavo pull --force` downloads it anyway"
        if must_fit == "as set" or at_4_bits > allowed:
            raise StartupError(problem)
        logger.warning("%s", problem)

    options = DownloadOptions(
        weights=True,
        tokenizer=settings.tokenizer in (None, settings.model),
        revision=settings.revision,
        download_dir=settings.download_dir,
        token=settings.hf_token,
        overrides=settings.hf_overrides,
        runner=settings.runner,
        resumable=True,
        before_weights=None if must_fit == "no" or settings.tensor_parallel_size > 1 else check_memory,
        on_progress=on_progress,
    )
    download_any(require_hub_name(settings.model), options)
    if (drafter := drafter_settings(settings)) and not has_model_files(drafter):
        pull(drafter, "no", on_progress=on_progress)  # the check above has counted its memory


def _memory_needed(settings: EngineSettings, folder: Path | None, stored_bytes: int) -> int:
    """Without a KV cache. Quantized weights take about as much memory as disk."""
    if folder is None:
        return stored_bytes
    settings = replace(settings, model=str(folder), revision=None, load_format="dummy")
    checkpoint = open_checkpoint(settings)
    if checkpoint.config.quantization:
        return stored_bytes
    requirements = estimate_memory(checkpoint, settings)
    return requirements.weights + requirements.workspace


def remove(model: str, download_dir: str | None) -> None:
    """Remove a model's download, and the weights that were packed from it."""
    from octavo.backends.cpu.weight_cache import cache_folder, list_entries

    name = require_hub_name(model)
    gone = remove_model(name, download_dir)
    for entry in list_entries(cache_folder()):
        path = Path(entry.model)
        if entry.model == str(name) or (path.is_relative_to(gone) and (name.tag or path.suffix != ".gguf")):
            with suppress(OSError):
                entry.path.unlink()
